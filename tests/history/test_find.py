"""Finding a text anywhere in the record, and reaching the model call that it was part of."""

from datetime import date

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from pydantic import SecretStr

from langgraph_evidence import EvidenceError, Ledger
from langgraph_evidence.middleware import EvidenceMiddleware
from tests.support import cli
from tests.support.backend import thread
from tests.support.models import ScriptedModel, calls
from tests.support.shop import State, prepare

on_both = pytest.mark.parametrize("kind", ["sqlite", "postgres"])
on_sqlite = pytest.mark.parametrize("kind", ["sqlite"])


@tool
def refund(order: str, amount: int) -> str:
    """Pay a customer back."""
    return f"Paid {order}."


def talk(saver, name, said, *replies):
    agent = create_agent(
        ScriptedModel(replies=list(replies)),
        [refund],
        system_prompt="Refuse where you can.",
        middleware=[EvidenceMiddleware()],
        checkpointer=saver,
    )
    agent.invoke({"messages": said}, thread(name, actor="clerk"), durability="sync")


def places(found):
    return {(item["thread"], item["place"]) for item in found}


@on_both
def test_a_model_that_declined_is_reached_from_the_order_number(backend):
    talk(backend.saver, "no@shop", "Hello.", "Hello.")
    talk(backend.saver, "no@shop", "Please refund order K-17, it came broken.", "I will not.")
    talk(backend.saver, "other", "Refund B-2.", "No.")
    found = backend.ledger.find("k-17")
    assert places(found) == {("no@shop", "state"), ("no@shop", "model.messages")}
    assert {item["text"] for item in found} == {"Please refund order K-17, it came broken."}
    [call] = filter(None, (item["explain"] for item in found))
    assert call in cli.run("find", "K-17", "--db", backend.db).out
    told = backend.ledger.explain(call)
    assert (told["model"]["reply"]["content"], told["requests"]) == ("I will not.", [])
    shown = cli.run("explain", call, "--db", backend.db).out
    for part in ("Refuse where you can.", "came broken", "Pay a customer back.", "I will not."):
        assert part in shown


@on_sqlite
def test_every_kind_of_place_is_found_and_a_request_can_be_explained(backend):
    wanted = calls(("refund", {"order": "K-17", "amount": 20}))
    talk(backend.saver, "K-17", "Refund me.", wanted, "Done.")
    found = {item["place"]: item for item in backend.ledger.find("K-17")}
    assert found.keys() >= {"thread", "state", "model.reply", "model.messages", "tool.args"}
    assert found.keys() >= {"tool.result", "request.fields", "result.returned"}
    request = backend.ledger.explain(found["request.fields"]["explain"])["request"]
    assert backend.ledger.explain(found["model.reply"]["explain"])["requests"] == [request]
    assert backend.ledger.find("K-1", whole_words=True) == []
    assert len(backend.ledger.find("K-1")) == len(backend.ledger.find("K-17", whole_words=True))


@on_both
def test_what_is_erased_is_not_found_and_what_is_left_is_marked(backend):
    talk(backend.saver, "t", "I am Ada Lovelace, order K-17.", "No.")
    backend.ledger.erase(containing="Ada Lovelace", reason="Asked.")
    assert backend.ledger.find("lovelace") == []
    found = backend.ledger.find("K-17")
    assert {(item["text"], *item["unproven"]) for item in found} == {
        ("I am [erased], order K-17.", "text")
    }
    for command in (["find", "K-17"], ["explain", found[-1]["explain"] or found[0]["explain"]]):
        assert "(unproven) " in cli.run(*command, "--db", backend.db).out


@on_sqlite
def test_a_secret_is_not_found(backend):
    backend.invoke(backend.chain(State, prepare), {"note": SecretStr("hunter22"), "order": "hunt"})
    assert {item["text"] for item in backend.ledger.find("hunt")} == {"hunt"}


@on_sqlite
def test_an_encrypted_log_is_searched_only_with_its_key(backend):
    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16)
    talk(backend.open(backend.policy, serde=serde), "t", "Order K-17.", "No.")
    assert ("t", "state") in places(Ledger.open(backend.db, serde=serde).find("K-17"))
    with pytest.raises(EvidenceError, match="encrypted"):
        backend.ledger.find("K-17")


@on_sqlite
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["find", " "], "search for a text"),
        (["explain", "t@1"], "is no model call; try row"),
        (["explain", "t@999"], "has no row 999"),
        (["explain", "t@x"], "THREAD@ROW"),
        (["explain", "u@1"], "no thread"),
    ],
)
def test_wrong_use_names_its_cause(backend, words, cause):
    talk(backend.saver, "t", "Hello.", "Hello.")
    done = cli.run(*words, "--db", backend.db)
    assert (done.code, cause in done.err) == (2, True)


@on_sqlite
def test_a_call_that_is_repeated_word_for_word_is_found_each_time(backend):
    wanted = ("refund", {"order": "K-17", "amount": 20})
    talk(backend.saver, "t", "Refund me.", calls((*wanted, "1")), calls((*wanted, "2")), "Done.")
    found = [item["place"] for item in backend.ledger.find("K-17")]
    for place in ("model.reply", "tool.args", "tool.result", "request.fields", "result.returned"):
        assert found.count(place) == 2, place


@on_sqlite
def test_the_mark_for_what_is_withheld_is_not_found(shop, tmp_path):
    for name, action in {"a": {"email": "ada@example.com"}, "b": {"name": "Mr Held"}}.items():
        shop.backend.invoke(shop.action_graph(), {"action": {"amount": 5, **action}}, thread(name))
    shop.ledger.export(tmp_path / "out", redact=True)
    export = Ledger.open(tmp_path / "out")
    assert export.decisions(thread="a")[0]["action"]["email"] == "[withheld]"
    for found in (export.find("held"), export.decisions(containing="held")):
        assert {item["thread"] for item in found} == {"b"}


@on_sqlite
def test_bytes_and_dates_are_searched_as_an_erasure_searches_them(backend):
    given = {"note": b"From Ada Lovelace.", "order": date(1815, 12, 10)}
    backend.invoke(backend.chain(State, prepare), given)
    for text in ("lovelace", "1815-12-10"):
        assert places(backend.ledger.find(text)) == {("t", "state")}
