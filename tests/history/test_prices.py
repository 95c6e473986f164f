from decimal import Decimal

import pytest
from langgraph.graph import MessagesState

from langgraph_evidence import EvidenceError
from langgraph_evidence.history.prices import Prices
from tests.support.backend import Backend, thread
from tests.support.cli import run
from tests.support.models import ScriptedModel

TEXT = 'currency = "USD"\n[models."scripted-1"]\ninput = 2.50\noutput = 10\ncache_read = "0.1"\n'


@pytest.fixture
def write(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "prices.toml").write_bytes(text.encode(encoding))
        return tmp_path / "prices.toml"

    return write


@pytest.mark.parametrize("saved", [TEXT, "\ufeff" + TEXT.replace("\n", "\r\n")])
def test_cost_is_exact_and_cached_tokens_have_their_own_price(write, saved):
    prices = Prices.from_file(write(saved))
    usage = {"input_tokens": 1000, "output_tokens": 30, "cache_read": 600, "cache_creation": 100}
    assert prices.cost("scripted-1", usage) == Decimal("0.00136")
    assert prices.cost("scripted-1-mini", usage) is None
    assert prices.cost("scripted-1", None) is None
    assert prices.cost("scripted-1", {"input_tokens": 5}) is None
    assert prices.cost("scripted-1", usage | {"cache_read": 2000}) is None


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("output", "ouptut", "did you mean 'output'"),
        ("output = 10\n", "", "output: is missing"),
        ('currency = "USD"\n', "", "currency: is missing"),
        ('"scripted-1"', "gpt-4.1", "put a name with a dot in quotes"),
        ('"scripted-1"', '"scripted-1 "', "stray space"),
        ("2.50", "2,50", "line 3"),
        ("2.50", '"$2.50"', "input: must be a plain number"),
        ("2.50", "true", "input: must be a plain number"),
        ("2.50", "-1", "input: must be from 0"),
        ("2.50", "nan", "input: must be from 0"),
        ("2.50", "1e-999999", "input: must be from 0"),
        (TEXT, "", "lists no model"),
    ],
)
def test_a_mistake_in_the_file_is_named(write, old, new, message):
    with pytest.raises(EvidenceError, match=f"prices.toml: .*{message}"):
        Prices.from_file(write(TEXT.replace(old, new)))


def test_a_file_that_cannot_be_read_is_called_a_price_file(write, tmp_path):
    with pytest.raises(EvidenceError, match="cannot read the price file"):
        Prices.from_file(tmp_path / "none.toml")
    with pytest.raises(EvidenceError, match="the price file is not UTF-8"):
        Prices.from_file(write(TEXT, "utf-16"))


def test_what_has_no_price_or_was_not_captured_is_unknown_and_never_zero(db, write):
    async def ask(state, config):
        ScriptedModel(model=config["configurable"]["model"]).invoke("three words here")

    prices = write(TEXT)
    with Backend("postgres" if "://" in db else "sqlite", db) as backend:
        graph, ledger = backend.chain(MessagesState, ask), backend.ledger
        for name, model in [("a", "scripted-1"), ("a", "scripted-1"), ("b", "unlisted")]:
            backend.invoke(graph, {"messages": []}, thread(name, model=model))
        blind = backend.chain(MessagesState, ask, saver=backend.open(capture=False))
        backend.invoke(blind, {"messages": []}, thread("c", model="scripted-1"))

        assert ledger.cost(prices, "a")["cost"] == "0.000035"
        assert ledger.cost(prices, until="1h")["calls"] == 0
        assert [ledger.cost(prices, name)["cost"] for name in "bc"] == [None, None]
        whole = ledger.cost(prices)
    assert (whole["cost"], whole["known"], whole["unknown"]) == (None, "0.000035", 1)
    assert [line["input_tokens"] for line in whole["models"]] == [6, 3]
    printed = run("cost", "--prices", prices, "--db", db).out
    assert "Total: unknown; 0.000035 USD for 2 priced calls" in printed
    assert "Capture was off in 1 run." in printed
