"""Rows are typed by kind, and damage never makes one pass for a row of no interest."""

import pytest

from langgraph_evidence import EvidenceError
from langgraph_evidence.approval import guard
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import canonical
from langgraph_evidence.record.rows import Row
from tests.approval.paper import Paper


def row(kind):
    return Row("t", 1, canonical({"v": 1, "kind": kind, "time": "2030"}))


@pytest.mark.parametrize("kind", Row.KINDS)
def test_a_row_has_the_class_of_its_kind_and_can_always_be_asked_for_its_request(kind):
    assert (type(row(kind)), row(kind).request) == (Row.KINDS[kind], None)


def test_an_unreadable_row_cannot_be_skipped_by_its_class():
    broken, same = (Row("t", 1, row("run").body[:-1]) for _ in range(2))
    assert {broken} == {same} != {row("run")}
    with pytest.raises(EvidenceError, match="row 1 of thread 't' is not a row"):
        isinstance(broken, kinds.Run | kinds.Checkpoint)


def test_a_replacement_that_names_no_request_reads_as_a_withdrawal(keys):
    assert guard.closure(Paper(keys).add("replaced").case).code == "withdrawn"
