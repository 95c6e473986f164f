"""Personal keys inside JSON and Python-repr text."""

import ast
import json
from dataclasses import dataclass
from datetime import date
from pprint import pformat

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.tools import tool

from langgraph_evidence import Ledger, sign
from langgraph_evidence.middleware import EvidenceMiddleware
from langgraph_evidence.privacy import embedded
from tests.privacy.test_erase import State, both, keep, one
from tests.support.backend import payloads, thread
from tests.support.erasing import places
from tests.support.exports import check, everything
from tests.support.models import ScriptedModel, calls

KEYS = frozenset({"iban", "straße"})


def cover(text):
    return embedded.cover(text, KEYS, lambda leaves: None, "[erased]")


def without(data):
    if isinstance(data, dict):
        return {key: "[erased]" if key in KEYS else without(item) for key, item in data.items()}
    return [without(item) for item in data] if isinstance(data, list) else data


leaves = (
    st.text("aé日😀\"'\\/\n :{[", min_size=1).map("x{}y".format) | st.integers() | st.booleans()
)
data = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3)
        | st.dictionaries(st.sampled_from([*sorted(KEYS), "k", "my iban"]), inner, min_size=1)
    ),
    max_leaves=6,
)
CODECS = [
    (json.dumps, json.loads),
    (lambda item: json.dumps(item, indent=1, ensure_ascii=False), json.loads),
    (repr, ast.literal_eval),
]


@settings(max_examples=200, derandomize=True)
@given(data, st.lists(st.sampled_from(CODECS), min_size=1, max_size=3))
def test_only_the_personal_values_change_and_each_layer_still_parses(item, codecs):
    left = item
    for write, _ in codecs:
        left = write({"in": left})
    left = cover(f"Here's the \"record: {left} That's all.")
    assert cover(left) == left
    left = left.removeprefix("Here's the \"record: ").removesuffix(" That's all.")
    for _, read in reversed(codecs):
        left = read(left)["in"]
    assert left == without(item)


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ('{"n": 1, "iban": "DE89 37', '{"n": 1, "iban": "[erased]'),
        ('"iban": ["DE89", (cut) Now pay 40.', '"iban": "[erased]" Now pay 40.'),
        ("Payee(iban='DE89', n=1)", "Payee(iban='[erased]', n=1)"),
        ('["iban=1234 n=1"]', """["iban='[erased]' n=1"]"""),
        (repr({"iban": date(1815, 12, 10), "n": 1}), "{'iban': '[erased]', 'n': 1}"),
        ("{'iban': <Bank.A: 'a'>, 'straße': b'x'}", "{'iban': '[erased]', 'straße': b'[erased]'}"),
        (json.dumps({"straße": 'A "B"\nC'}), json.dumps({"straße": "[erased]"})),
        (repr(json.dumps({"iban": 'A "B", C'})), repr(json.dumps({"iban": "[erased]"}))),
        *(
            (repr(json.dumps({"iban": value, "n": "a"})), repr('{"iban": "[erased]", "n": "a"}'))
            for value in ('Ada ("Addy") King', '"Mill", 14 Linden', '{"a": ["b"], "c": "d"}')
        ),
        (json.dumps({"iban": "DE89\\", "n": ["a"]}), '{"iban": "[erased]", "n": ["a"]}'),
        (pformat({"straße": "O'Neil\nThe Old Mill, Linden"}, width=25), "{'straße': '[erased]'}"),
        ("{'iban': [<Bank(id=1)>, <built-in function len>, u'DE89']}", "{'iban': '[erased]'}"),
        ("{'straße': 'O'Connell St'}", "{'straße': '[erased]'}"),
        ('{"iban": {"type": "string", "value": "DE89"}}', '{"iban": "[erased]"}'),
        ('{"iban": {"title": "Iban", "type": "string"}}', None),
        ('{"iban": null, "straße": "", "columns": ["iban", "n"]}', None),
        ('{"ask": "iban=", "my_iban": "a"} The "iban": it is needed.', None),
    ],
)
def test_what_counts_as_a_personal_value(text, left):
    assert cover(text) == (left or text)


@dataclass
class Payee:
    iban: str


PLACES = ("result", "repr", "nested", "prompt", "arguments", "question")
IBANS = {place: f"DE89-{place}-0532" for place in PLACES}


def paused_agent(backend):
    """Each IBAN stands under its key only inside a text."""

    @tool
    def notify() -> dict:
        """Look the customer up."""
        more = {"payee": repr(Payee(IBANS["repr"])), "raw": json.dumps({"iban": IBANS["nested"]})}
        return {"order": "A-1", "iban": IBANS["result"], **more}

    @tool
    def refund(amount: int) -> str:
        """Pay."""
        return f"Paid {amount}."

    first = calls(("notify", {}))
    broken = {"name": "refund", "args": f'{{"iban": "{IBANS["arguments"]}', "id": "cut"}
    first.additional_kwargs["tool_calls"] = [{"function": broken}]
    replies = [first, calls(("refund", {"amount": 400}, "call-2"), text=f"To {IBANS['result']}.")]
    agent = create_agent(
        ScriptedModel(replies=[*replies, AIMessage("Done.")], by_turn=True),
        [notify, refund],
        system_prompt=f"Here's the customer: { {'iban': IBANS['prompt']} }. Be fair.",
        middleware=[EvidenceMiddleware()],
        checkpointer=backend.saver,
    )
    question = f'My details are {{"iban": "{IBANS["question"]}"}}, thanks.'
    [payload] = payloads(agent.invoke({"messages": [question]}, thread()))
    return agent, payload


@both
def test_keys_in_tool_results_arguments_and_prompts_are_withheld_and_erased(
    backend, keys, tmp_path
):
    agent, payload = paused_agent(backend)
    assert all(places(backend.db, iban) for iban in IBANS.values())
    backend.ledger.export(out := tmp_path / "out", redact=True)
    assert ("de89-" in everything(out), "a-1" in everything(out)) == (False, True)
    assert check(out)["ok"]

    result = backend.ledger.erase(thread="t", personal=True, reason="Asked.")

    assert (result.remaining, places(backend.db, "DE89-")) == ({}, [])
    assert backend.ledger.erase(thread="t", personal=True, reason="Again.").threads == []
    messages = backend.resume(agent, sign(payload, keys.lead, reason="Fine."))["messages"]
    assert json.loads(messages[2].text) == {
        "order": "A-1",
        "iban": "[erased]",
        "payee": "Payee(iban='[erased]')",
        "raw": '{"iban": "[erased]"}',
    }
    assert [message.text for message in messages[3:]] == ["To [erased].", "Paid 400.", "Done."]
    report = backend.ledger.verify()
    assert (report.problems, report.findings) == ([], [])


@one
def test_a_later_key_reaches_short_values_and_bytes_in_their_own_place(
    backend, make_policy, tmp_path
):
    graph = backend.chain(State, keep)
    backend.invoke(graph, {"data": ['{"age": 41, "n": 41}', b'{"age": 42}', "Room 41"]})
    ledger = Ledger.open(backend.db, make_policy('personal = ["age"]'))
    ledger.export(out := tmp_path / "out", redact=True)
    withheld = ['{"age": "[withheld]", "n": 41}', "[withheld]", "Room 41"]
    assert json.dumps(withheld, separators=(",", ":")) in (out / "values.jsonl").read_text()
    ledger.erase(thread="t", personal=True, reason="Asked.")
    left = ['{"age": "[erased]", "n": 41}', b'{"age": "[erased]"}', "Room 41"]
    assert backend.get_state(graph).values["data"] == left


@one
def test_a_text_chooses_among_the_fields_in_a_text(backend):
    graph, rows = backend.chain(State, keep), [{"iban": "DE89 1111"}, {"iban": "DE89 2222"}]
    backend.invoke(graph, {"data": json.dumps(rows)})
    backend.ledger.erase(containing="1111", personal=True, reason="Asked.")
    assert json.loads(backend.get_state(graph).values["data"]) == [{"iban": "[erased]"}, rows[1]]


def test_a_short_value_in_a_text_is_withheld_where_it_recurs(desk, tmp_path):
    desk.put("t", note=['{"email": "Zed"}', "Ask Zed."])
    desk.ledger.export(out := tmp_path / "out", redact=True)
    assert "Ask [withheld]." in (out / "values.jsonl").read_text()
