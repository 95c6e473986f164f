"""What a request's rows come to."""

import pytest

from langgraph_evidence.approval.case import ANSWERABLE, OPEN, Case, Entry, call_key
from langgraph_evidence.record.canonical import canonical
from langgraph_evidence.record.rows import Row
from tests.approval.paper import EXPIRY, Paper, at
from tests.support.shop import DENYING

DECISION = {"verdict": "reject", "approvers": ["a", "b"]}


@pytest.mark.parametrize(
    ("name", "kinds", "status"),
    [
        ("pay", "", "waiting"),
        ("pay", "decision", "decided"),
        ("pay", "decision reopened", "waiting"),
        ("pay", "decision pass", "used"),
        ("pay", "stopped replaced", "used"),
        ("pay", "decision replaced", "replaced"),
        ("pay", "withdrawn", "withdrawn"),
        ("notify", "pass", "review"),
        ("notify", "pass replaced", "review"),
        ("notify", "pass decision", "used"),
        ("notify", "pass withdrawn", "used"),
    ],
)
def test_status(keys, name, kinds, status):
    paper = Paper(keys, name=name)
    for kind in kinds.split():
        paper.add(kind, **DECISION)
    assert paper.case.status == status
    assert (status in OPEN) == (status in ("waiting", "decided"))
    assert (status in ANSWERABLE) == (status in ("waiting", "decided", "review"))


def test_without_a_decision_only_a_rule_gives_a_verdict(keys):
    papers = Paper(keys, 40), Paper(keys, "no number"), Paper(keys), Paper(keys, name="notify")
    assert [paper.case.verdict for paper in papers] == ["approve", "deny", None, None]
    paper = Paper(keys).add("decision", **DECISION)
    assert paper.case.decision.seq == 2
    assert paper.add("reopened").case.decision is None


def test_a_result_and_an_outcome_belong_to_the_last_attempt(keys):
    paper = Paper(keys, 40)
    assert paper.case.attempt == 1
    case = paper.passed("failed", returned=1).case
    assert (case.attempt, case.returned, case.ended) == (1, True, "failed")
    case = paper.passed().add("result", attempt=1).add("outcome", attempt=1, ended="paused").case
    assert (case.attempt, case.result, case.outcome, case.returned) == (2, None, None, False)


def test_nothing_has_happened_to_a_new_request(keys):
    case = Paper(keys).case
    assert {case.decision, case.decided, case.stopped, case.result, case.outcome} == {None}
    assert (case.returned, case.drew) == (False, {})


def test_what_an_attempt_drew_is_in_its_result_or_else_in_its_outcome(keys):
    paper = Paper(keys, 40).passed().add("outcome", attempt=1, ended="paused", drew={"call": 1})
    assert paper.case.drew == {"call": 1}
    assert paper.add("result", attempt=1, drew={"call": 2}).case.drew == {"call": 2}
    assert paper.passed(returned=1).case.drew == {}


def test_rows_that_no_gate_can_have_written_are_left_out(keys):
    def kept(paper):
        return [row.seq for row in Case.live(paper.rows).rows]

    paper = Paper(keys, 20_000).add("stopped").signed().passed(returned=1).signed("deputy")
    assert kept(paper) == [1, 3, 6]
    assert kept(paper.passed(returned=1).add("stopped").add("request")) == [1, 3, 6, 7, 8, 9]
    assert kept(Paper(keys, 40).add("stopped").passed()) == [1, 3]
    assert kept(Paper(keys, "no number").add("stopped")) == [1, 2]


def test_only_what_waits_and_has_neither_run_nor_been_rejected_is_cancelled(keys):
    no, yes = DECISION, DECISION | {"verdict": "approve"}
    can = Paper(keys), Paper(keys).add("decision", **yes)
    cannot = Paper(keys).add("decision", **no), Paper(keys).signed().passed(), Paper(keys, 40)
    for paper in (*can, *cannot):
        assert (Case.live(paper.add("cancelled").rows).verdict == "cancelled") == (paper in can)


@pytest.mark.parametrize("kind", ["decision", "reopened"])
def test_nothing_undoes_a_cancellation(keys, kind):
    case = Case.live(Paper(keys).add("cancelled").add(kind, **DECISION).rows)
    assert case.decided == case.counted("approve", {}).decided == ("cancelled", (), at(2))


@pytest.mark.parametrize(("time", "decided"), [(at(29), None), (EXPIRY, ("expired", (), EXPIRY))])
def test_a_row_ends_a_request_as_expired_only_from_its_deadline(keys, time, decided):
    paper = Paper(keys, edits=[DENYING]).add("stopped", verdict="expired", time=time)
    assert Case.live(paper.rows).decided == decided


def test_a_request_to_change_approvers_is_used_once_it_is_decided(keys):
    paper = Paper(keys, row={"change": {}})
    assert (paper.case.status, paper.add("decision", **DECISION).case.status) == ("waiting", "used")


def test_lists_tell_what_was_only_observed_from_what_a_rule_allowed(keys):
    edits = [("personal =", "observe = true\npersonal =")]
    assert [Paper(keys, n, edits=edits).case.entry().band for n in (40, 400)] == ["act", "observe"]


def test_a_call_is_known_by_its_nodes_its_place_and_its_number_but_not_by_task_ids(keys):
    call = Paper(keys, row={"nth": 1}).case.call
    assert call == call_key("refund:edited", "here", 1)
    others = [("pay:1", "here", 1), ("refund:1", "there", 1), ("refund:1", "here", 0)]
    assert call not in [call_key(*other) for other in others]


def test_signatures_overrule_the_decision_row(keys):
    paper = Paper(keys).signed().signed("deputy").add("decision", **DECISION)
    case, signers = paper.case, dict(zip("ab", paper.rows[1:], strict=False))
    assert case.counted("reject", signers).decided == ("reject", ("a", "b"), at(4))
    assert case.counted("approve", signers).decided == ("approve", ("a", "b"), at(3))
    assert case.counted("approve", {}).decided == ("approve", (), at(1))
    assert case.counted(None, signers).decided is None


def test_the_index_entry_follows_a_request_from_task_to_task(keys):
    paper = Paper(keys)
    entry = Entry(
        *(paper.request.id, "t", 1, at(0), "refund", "large-refund", "halt", "waiting", EXPIRY),
        *(None, "\n", None, "first", "here", "refund:1"),
    )
    assert paper.case.entry() == entry
    paper.add("carried", ns="", checkpoint="edited")
    assert paper.case.entry() == entry._replace(checkpoint="edited", task="")
    paper.add("bound", checkpoints={"": "next"}, task="refund:2").add("decision", **DECISION)
    decided = {"status": "decided", "verdict": "reject", "approvers": "\na\nb\n", "decided": at(4)}
    assert paper.case.entry() == entry._replace(checkpoint="next", task="refund:2", **decided)
    assert paper.case.fields == [leaf.digest for leaf in paper.request.leaves]


@pytest.mark.parametrize(
    ("step", "left"),
    [
        ({}, 5),
        ({"source": "update"}, None),
        ({"ns": "other"}, None),
        ({"ns": "inner"}, 5),
        ({"run": "own"}, None),
        ({"checkpoint": "first"}, None),
        ({"seq": 1}, None),
    ],
)
def test_a_request_is_left_at_the_next_step_of_another_run(keys, step, left):
    fields = {"v": 1, "kind": "checkpoint", "time": at(5), "checkpoint": "next", "run": "r"} | step
    paper = Paper(keys, row={"checkpoints": {"": "first", "inner": "first"}})
    assert paper.case.left_at([Row("t", step.get("seq", 5), canonical(fields))]) == left


@pytest.mark.parametrize(
    ("same_call", "left", "outranked"),
    [(True, None, True), (False, None, False), (False, 1, True), (False, 3, False)],
)
def test_only_a_no_for_its_call_or_from_a_later_step_outranks_an_approval(
    keys, same_call, left, outranked
):
    yes, no = Paper(keys).signed().case, Paper(keys).signed(verdict="reject").case
    assert yes.outranked_by(no, no.call if same_call else (), left) is outranked
    assert not no.outranked_by(no, no.call, 1)
