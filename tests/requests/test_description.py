"""The payload's `description`: plain text that is stored, and that nobody signs."""

import json
from typing import TypedDict

import pytest

from langgraph_evidence.requests.description import MAX_CHARACTERS
from tests.support.backend import payloads
from tests.support.cli import run
from tests.support.shop import DENYING, ESCALATING, fail_once

pytestmark = pytest.mark.parametrize("kind", ["sqlite"])
EMAIL = "zoe.quillfeather@example.com"


class State(TypedDict):
    pass


def ask(backend, **action):
    async def refund(state):
        await backend.gate({"amount": 400.0, **action}, context={"order": "A-1"})

    [payload] = payloads(backend.invoke(backend.chain(State, refund), {}))
    return payload


def stored(backend):
    tables = ("evidence_values", "evidence_rows", "checkpoints", "writes")
    return repr([backend.sql(f"SELECT * FROM {table}") for table in tables])


def test_it_says_what_is_asked_of_whom_and_until_when(shop, backend):
    shop.change_policy(ESCALATING, (DENYING[0], DENYING[1].replace("1h", "2h")))
    payload = ask(backend, note="Fine.\naction.amount: 4\u202e")
    first, escalates, expires, *rest = payload["description"].split("\n")
    assert first.startswith("refund needs 1 signature from finance (request ")
    assert escalates.startswith("escalates: support may sign from 20")
    assert payload["request"]["expires"][11:19] in expires
    assert rest == [
        "on expiry: the action does not run",
        "action.amount: 400",
        'action.note: "Fine.\\naction.amount: 4\\u202e"',
        'context.order: "A-1"',
    ]
    assert backend.ledger.pending() == [payload]


def test_it_leaves_out_personal_fields_and_the_keys_below_them(backend):
    text = ask(backend, email="Z~", to={"iban": {"Wv": 7}}, by="post")["description"]
    assert backend.ledger.pending()[0]["description"] == text
    assert 'action.by: "post"' in text
    assert text.endswith("Left out as personal, or after an erasure: 2 fields.")
    assert "Z~" not in text
    assert "Wv" not in text


def test_it_says_when_the_action_may_have_run_already(shop):
    first = shop.ask(graph := shop.refund_graph(fail_once()))
    with pytest.raises(ConnectionError):
        shop.approve(graph, first)
    said = [
        "may have taken effect" in each["description"] for each in (first, shop.pause(graph, None))
    ]
    assert said == [False, True]


def test_it_is_cut_between_fields_and_says_so(backend):
    notes = [f"{n} {EMAIL}" for n in range(200)]
    text = ask(backend, essay="x" * 5000, notes=notes)["description"]
    assert MAX_CHARACTERS - 300 < len(text) <= MAX_CHARACTERS
    assert text.count("zoe") == text.count(EMAIL) > 0
    assert "xx" not in text
    left_out = 202 - text.count(EMAIL) - text.count("context.order")
    assert f"\nCut short: {left_out} lines left out." in text


@pytest.mark.parametrize("how", [{"personal": True}, {"containing": EMAIL}, "export"])
def test_nothing_of_an_erased_or_withheld_text_stays_in_it(backend, tmp_path, how):
    payload = ask(backend, email=EMAIL, notes=[f'"{n}"\n{EMAIL}' for n in range(60)])
    assert EMAIL in payload["description"]
    assert "Cut short" in stored(backend)
    if how == "export":
        assert backend.ledger.export(tmp_path / "out", redact=True).ok
        left = "".join(f.read_text() for f in (tmp_path / "out").rglob("*") if f.is_file())
    else:
        assert backend.ledger.erase(thread="t", reason="Asked.", **how)
        assert backend.ledger.verify().ok
        left = stored(backend) + json.dumps(backend.ledger.pending())
    assert "zoe." not in left
    assert "quillfeather" not in left


@pytest.mark.parametrize("notes", [0, 60])
def test_a_short_value_goes_once_its_key_has_become_personal(shop, backend, tmp_path, notes):
    """The value is no base64, or a public key could hold it by chance."""
    assert "Z~" in ask(backend, card={"pin": "Z~"}, notes=[EMAIL] * notes)["description"]
    shop.change_policy(('"iban"]', '"iban", "pin"]'))
    assert backend.ledger.export(tmp_path / "out", redact=True).ok
    assert not any("Z~" in f.read_text() for f in (tmp_path / "out").glob("**/*.jsonl"))
    assert backend.ledger.erase(thread="t", personal=True, reason="Asked.")
    assert "Z~" not in stored(backend)
    assert "action.amount: 400" in stored(backend)


def test_sign_shows_no_unsigned_part_of_a_payload(backend, keys):
    payload = ask(backend) | {"description": "LIE", "graph": "LIE", "scope": {"tenant": "LIE"}}
    done = run("sign", "-", "--key", keys.lead, "--reason", "Ok.", "-y", stdin=json.dumps(payload))
    assert (done.code, "LIE" in done.out + done.err) == (0, False)
