"""Forged parts of long lists and texts. Both verifiers must give the same verdict."""

import json

import pytest

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.decode import Exact, Legible
from langgraph_evidence.record.unproven import Marking
from langgraph_evidence.verify import standalone
from tests.support import exports, shapes

LEAF = {"$text": {"$text": ["ha"]}, "$cat": ["ha"]}


def dumps(node):
    return json.dumps(node, separators=(",", ":"))


@pytest.fixture
def record(record):
    shapes.in_format_2(record.backend.db)
    return record


def doubled(store, tag, times=60):
    node = store(dumps(LEAF[tag]))
    for _ in range(times):
        node = store(dumps({tag: [node, node]}))
    return node


@pytest.mark.parametrize("tag", LEAF)
@pytest.mark.parametrize("as_remainder", [False, True])
def test_a_small_value_that_expands_hugely_is_a_problem(record, tag, as_remainder):
    record.put("t")
    if as_remainder:
        old = record.value('"old"')
        whole = record.value(dumps({tag: [old, part := record.value(dumps(LEAF[tag]))]}))
        record.append("hold", reason=whole).append("unhold", reason=whole)
        record.erase(old["$ref"], dumps({tag: ["[erased]", part]}))
    else:
        record.append("hold", reason=doubled(record.value, tag))
    assert "the same part twice" in record.ledger.verify().problems[0].message
    values = dict(record.backend.sql("SELECT digest, body FROM evidence_values"))
    thread = standalone.Thread(values, set())
    for row in record.rows("erased"):
        thread.add(row.fields)
    assert "the same part twice" in dict(standalone.Order().faults(thread))[None]


@pytest.mark.parametrize("tag", LEAF)
@pytest.mark.parametrize("erased", [False, True])
def test_no_reader_expands_it(tag, erased):
    bodies = {}

    def store(body):
        bodies[digest := f"{len(bodies):064}"] = body
        return {"$ref": digest}

    node = doubled(store, tag)
    node, gone = ({"$ref": "e" * 64}, {"e" * 64: node["$ref"]}) if erased else (node, {})
    for reader in (Exact, Legible, Marking):
        with pytest.raises(EvidenceError, match="the same part twice"):
            reader(bodies, gone).read(node)
    with pytest.raises(standalone.Fault, match="the same part twice"):
        standalone.Thread(bodies, set(), gone).read(node)


@pytest.mark.parametrize(
    ("note", "left", "problem"),
    [
        ("text", {"$text": ["Pay me. [erased]"]}, False),
        ("text", "Pay me. [erased]", False),
        ("text", {"$text": ["Pay me."]}, True),
        ("text", {"$text": ["Pay me.", {"hidden": "[erased]"}]}, True),
        ("list", ["Pay me.", "[erased]"], False),
        ("list", {"$cat": [["Pay me."], ["[erased]"]]}, False),
        ("list", {"$cat": [["Pay me."]]}, True),
        ("list", {"$cat": "[erased]"}, True),
    ],
)
def test_a_remainder_in_the_place_of_a_part_is_marked_or_refused(record, note, left, problem):
    text = "First " + shapes.prose(1, 6000)
    record.put("t", note=text if note == "text" else text.split())
    record.ask("t")
    record.erase('{"$text":["First' if note == "text" else '["First', dumps(left))
    found = record.verdicts().problems()
    if problem:
        assert all("marks no gap" in message for message in found)
        return
    assert found == [None, None]
    [decision] = exports.lines(record.folder, "decisions.jsonl")
    assert "Pay me." in decision["saw"]["state"]["note"]
    assert ("saw.state.note" if note == "text" else "saw.state.note[0]") in decision["unproven"]
    state = record.ledger.state_at("t")
    assert len(state["unproven"]) == len(decision["unproven"])
