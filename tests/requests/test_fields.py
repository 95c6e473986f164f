"""What may stand in the place of a request's field."""

import itertools

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from langchain_core.messages import HumanMessage

from langgraph_evidence.approval.request import walk
from langgraph_evidence.record.canonical import parse
from langgraph_evidence.requests import fields
from langgraph_evidence.store import requests
from tests.support import remainders
from tests.support.backend import payloads, thread
from tests.support.exports import EMAIL, State, quickly

ACTION = {"amount": 4000, "items": ["kettle"], "note": "urgent"}
GAP = "[erased]"
_names = itertools.count()


@pytest.fixture
def kind():
    return "sqlite"


def ask(backend, context=None, name="t", actor="clerk"):
    async def refund(state):
        await backend.gate(ACTION, context=context)

    result = backend.invoke(backend.chain(State, refund), {"note": 1}, thread(name, actor=actor))
    return payloads(result)[0]["request"]["id"]


def as_the_gate_reads_it(backend, request):
    session = backend.ledger._session
    case = session.read(requests.case("t", request))
    return session.read(fields.load_request(session.cipher, case))


@pytest.mark.parametrize(
    "remainder",
    [
        [["action", "amount"], GAP],
        [["action", "amount", GAP], 60],
        [["action"], {"amount": 60, "note": GAP}],
        [["action"], GAP],
        [["action", "note"], {"amount": 60, "why": GAP}],
        [["action", "note"], [GAP]],
        [["action", 0], GAP],
        [["action", "items", GAP], 1],
        [["action", "items", 10**9], GAP],
        [["action", "items", -1], GAP],
        [["action", "items", True], GAP],
        [["action", ["note"]], GAP],
        [["rule"], GAP],
        [[], GAP],
        [["action", "note"], "fine", GAP],
        "A sentence of the forger's own. [erased]",
    ],
    ids=str,
)
def test_a_remainder_counts_only_as_one_leaf_in_a_free_place(backend, remainder):
    request = ask(backend)
    remainders.replace_field(backend.ledger, ["action", "note"], remainder)
    told = backend.ledger.explain(request)
    assert told["chose"]["action"] == {"amount": 4000, "items": ["kettle"]}
    assert (told["could_stop"]["undisclosed"], told["unproven"]) == ({GAP: 1}, [])
    action = as_the_gate_reads_it(backend, request).sections["action"]
    assert action == {"amount": 4000, "items": ["kettle"], GAP: GAP}


def test_a_remainder_without_a_gap_is_marked_and_a_gate_never_sees_it(backend):
    request = ask(backend)
    remainders.replace_field(backend.ledger, ["action", "amount"], [["action", "amount"], 60])
    told = backend.ledger.explain(request)
    assert told["chose"]["action"]["amount"] == 60
    assert told["unproven"] == ["chose.action.amount", "could_stop.shown.action.amount"]
    found = as_the_gate_reads_it(backend, request)
    assert (found.sections["action"]["amount"], found.unproven) == (GAP, ["request.action.amount"])


@pytest.mark.parametrize("remainder", [[["asked_by", 0], "nobody"], [["history", 0], GAP], GAP])
def test_nobody_is_called_free_to_sign_once_an_asker_is_replaced(backend, remainder):
    request = ask(backend, actor="finance-lead")
    remainders.replace_field(backend.ledger, ["asked_by", 0], remainder)
    people = backend.ledger.explain(request)["could_stop"]["people"]
    assert [one["barred"] for one in people] == [None, None]


OTHER = "bob@example.com"
words = st.sampled_from(
    [EMAIL, EMAIL.upper(), OTHER, f"{EMAIL} {OTHER}", GAP, "[withheld]", "email"]
)
contexts = st.recursive(
    words | st.none() | st.just(12345),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=4),
    max_leaves=6,
)


@settings(max_examples=10, suppress_health_check=list(HealthCheck))
@given(context=contexts)
def test_honest_erasure_and_redaction_leave_only_what_counts(backend, tmp_path, context):
    name, ledger = f"t{next(_names)}", backend.ledger
    context = {"email": EMAIL, EMAIL: {}, "more": context}
    request = ask(backend, context, name)
    for number, text in enumerate([None, EMAIL, OTHER]):
        assert text is None or ledger.erase(thread=name, containing=text, reason="Asked to.")
        could_stop = ledger.explain(request)["could_stop"]
        assert could_stop["undisclosed"] == {}
        assert len([*walk(could_stop["shown"]["context"])]) == len([*walk(context)])
        assert ledger.verify(name).ok
        ledger.export(out := tmp_path / f"{name}-{number}", threads=name, redact=True)
        assert quickly(out) == []


def test_keys_that_are_withheld_stay_distinct(backend, tmp_path):
    ask(backend, {"email": [EMAIL, OTHER]})
    salts = backend.ledger.pending()[0]["salts"].items()
    hidden = [salt for path, salt in salts if "email" in path]
    note = {"by salt": dict.fromkeys(hidden, 1), "by address": {EMAIL: 1, OTHER: 2}}

    async def keep(state):
        return {"note": note}

    backend.invoke(backend.chain(State, keep), {"note": 0})
    backend.ledger.export(out := tmp_path / "out", redact=True)
    text = (out / "values.jsonl").read_text()
    assert all(map(parse, text.splitlines()))
    assert '{"[withheld]":1,"[withheld] 2":1}' in text
    assert '{"[withheld]":1,"[withheld] 2":2}' in text


def test_a_personal_text_that_is_part_of_a_class_name_withholds_no_object(backend, tmp_path):
    async def keep(state):
        return {"note": HumanMessage("Hello.")}

    backend.invoke(backend.chain(State, keep), {"email": "core"})
    backend.ledger.export(out := tmp_path / "out", redact=True)
    assert "langchain_[withheld]" not in (out / "values.jsonl").read_text()
    assert quickly(out) == []
