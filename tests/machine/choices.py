"""What the moves choose from. A value that is listed twice comes up twice as often."""

from hypothesis import strategies as st

from tests.machine.policy import ROLES, Limit

one_of = st.sampled_from

AMOUNTS = one_of([80, 5000, 80, 5000, 400, 20])
ASKERS = one_of(["clerk", "ann", "bob"])
"""Never cat or dan, so that two people are always left who can sign."""
ACTORS = st.none() | ASKERS
ROUTES = one_of(["resume", "bare", "by id", "submit"])
NOES = one_of(["reject", "request_changes"])
CRASHES = one_of(["fails while paying", "dies while paying", "fails afterwards", "dies afterwards"])
MISHAPS = st.none() | CRASHES
EDITS = one_of([{"amount": 20}, {"note": "n"}, {"amount": 80}, {"amount": 5000}, {"order": "B"}])
JUNK = one_of([True, "yes", {"approved": True}, {"type": "gated_receipt"}, ["approve"]])
AGO = one_of([0, 0, 0, 1, 1, 2, 3, 5])
"""Counts back from the newest of something."""

CORRECTIONS = one_of([20, 60, 80, 400, 5000, 5000])
"""Down, to amounts that are also asked for, and up into a stricter rule."""
LIMITS = one_of(
    [
        *((Limit(most, minutes),) for most in (50, 100, 500, 6000) for minutes in (None, 60)),
        (Limit(1, alike=True),),
        (Limit(2, 60, alike=True), Limit(500, 20)),
    ]
)
LIMIT_CHANGES = (
    st.tuples(st.just("limits"), LIMITS)
    | st.tuples(st.just("limits of"), one_of([0, 0, 1, 2]), LIMITS)
    | one_of([("limits", ()), ("resize the limits",)])
)
OBSERVE = ("observe or enforce",)
LOOSENINGS = one_of(
    [("act limit", 100), ("act limit", 500), ("band", "act"), ("band", "review"), OBSERVE]
)
RULE_CHANGES = one_of(
    [
        *(("act limit", limit) for limit in (50, 10)),
        *(("band", band) for band in ("halt", "deny")),
        *(("quorum", quorum) for quorum in (1, 2)),
        *(("roles", roles) for roles in (("finance",), ("audit",), ROLES)),
        *(("minutes", minutes) for minutes in (None, 30, 60)),
        *(("denies", denies) for denies in (True, False)),
        *(("escalates", minutes) for minutes in (None, 20)),
        *(("editable", editable) for editable in (True, False)),
        ("rename the rule",),
        ("remove or restore the rule",),
        ("edit another rule",),
    ]
)
PEOPLE_CHANGES = (
    st.tuples(one_of(["revoke or restore key", "remove or restore key"]), AGO)
    | st.tuples(st.just("give key"), AGO, AGO)
    | st.tuples(st.just("take or give role"), AGO, one_of(["finance", "finance", "audit"]))
)
OTHER_CHANGES = one_of([("wait", 70), ("wait", 20), ("restart the worker",)])
CHANGES = LOOSENINGS | RULE_CHANGES | PEOPLE_CHANGES | OTHER_CHANGES | LIMIT_CHANGES
LIMIT_EDITS = one_of(
    [
        *(f"DELETE FROM evidence_{table}" for table in ("measures", "shares", "totals")),
        *(f"UPDATE evidence_measures SET {to}" for to in ("secret = 'abc'", "seq = 0")),
        *(f"UPDATE evidence_shares SET {to}" for to in ("amount = '1'", "time = '2000'")),
        *(f"UPDATE evidence_shares SET {c} = 'x'" for c in ("measure", "thread_id", "request")),
        *(f"UPDATE evidence_shares SET {c} = {c} || 'x'" for c in ("key", "share")),
        *(f"UPDATE evidence_totals SET {to}" for to in ("total = '0'", "since = '2999'")),
    ]
)
INDEX_EDITS = one_of(
    [
        *(f"evidence_requests SET status = '{s}'" for s in ("waiting", "decided", "withdrawn")),
        *(f"evidence_requests SET {c} = 'x'" for c in ("fingerprint", "place", "task")),
        *(f"evidence_requests SET {c} = ''" for c in ("task", "checkpoint")),
        "evidence_requests SET status = 'decided', verdict = 'approve'",
        "evidence_threads SET askers = NULL",
    ]
)
