"""Each way in which a well-chained record can contradict itself, against both verifiers."""

import json
from base64 import b64encode

import pytest

from langgraph_evidence.record.canonical import canonical
from langgraph_evidence.signing import sign_bytes
from langgraph_evidence.verify import standalone as verifier
from tests.support.exports import EMAIL, lines
from tests.support.keys import RULES
from tests.support.records import from_now

pytestmark = pytest.mark.filterwarnings("ignore:.*has a quorum of 2")
OTHER = "f" * 32
SMALL, LARGE, HUGE = {"amount": 20}, {"amount": 400}, {"amount": 20_000}
LEAD = ["finance-lead"]
EXPIRING = RULES.replace('name = "large-refund"', 'name = "large-refund"\nexpires = "1h 30m"')


def assert_both(verdicts, message):
    """Where the two have words of their own, `message` has the database's and the export's."""
    wanted = message if isinstance(message, tuple) else (message, message)
    for found, words in zip(verdicts.problems(), wanted, strict=True):
        assert words in (found or "no problem")


def approved(r):
    return r.request(LARGE).signed(r.keys.lead)


def paid(r, **fields):
    return approved(r).approved().note("pass", attempt=1, **fields)


def refused(r):
    return r.request(LARGE).signed(r.keys.lead, verdict="reject")


def stopped(r, approver="finance-lead"):
    r.note("decision", verdict="reject", approvers=[approver])
    return r.note("stopped", verdict="reject")


def revoking(r, year):
    entry = f'revoked = [{{ key = "{r.keys.deputy.public}", at = {year}-01-01T00:00:00Z }}]\n'
    return r.keys.policy_text().replace('name = "Finance deputy"\n', entry)


def under_another_header(r):
    """The signed header stands first in the row's text, and the one that readers use after it."""

    def retype(text):
        row = json.loads(text)
        return canonical(row | {"a": {"header": row["header"]}, "header": row["header"] | NAMED})

    return r.request(LARGE, "payment", retype=retype)


def with_null(name):
    return lambda text: canonical(json.loads(text) | {name: None})


NAMED = {"name": "payroll"}
UNSIGNED = "without the signatures that its rule asks for"
CLOSED, UNDECIDED = "closed or expired", "do not come to this decision"
NOT_THEIRS = "could not sign this with this key"
ROWS = {
    "a repeated key": (
        lambda r: r.request(SMALL).append("end", lambda text: text.replace("{", '{"v":1,', 1)),
        ("not readable", "repeats a key"),
    ),
    "a value with a repeated key": (
        lambda r: r.request(SMALL).value('[{"a":1,"\\u0061":2}]'),
        ("same key twice", "repeats a key"),
    ),
    "a value that is not JSON": (
        lambda r: r.request(SMALL).value("NaN"),
        ("cannot be read", "recorded form"),
    ),
    "a field that is null": (
        lambda r: r.request(SMALL).append("end", with_null("error")),
        "one of its fields is null",
    ),
    "a request that is null": (
        lambda r: r.request(SMALL).append("refused", with_null("request")),
        "one of its fields is null",
    ),
    "a request that replaces null": (
        lambda r: r.request(SMALL, retype=with_null("replaces")),
        "one of its fields is null",
    ),
    "an unknown kind": (lambda r: r.request(SMALL).append("other"), "no kind"),
    "a pass of no request": (lambda r: r.request(SMALL).append("pass", attempt=1), "no kind"),
    "a hold of a request": (lambda r: r.request(SMALL).note("hold"), "no kind"),
    "writes in another kind": (lambda r: r.request(SMALL).append("end", writes=[]), "no kind"),
    "a time in a zone": (
        lambda r: r.request(SMALL).append("end", time="2999-01-01T00:00:00.000000+23:00"),
        "time is malformed",
    ),
    "a run twice": (
        lambda r: r.request(SMALL).append("run", run=r.rows("run")[0].fields["run"], given="none"),
        "run's id is used twice",
    ),
    "a policy that is not logged": (
        lambda r: r.request(SMALL).append("end", policy="0" * 64),
        "is missing",
    ),
    "a hold lifted that was not set": (lambda r: r.request(SMALL).append("unhold"), "was not set"),
    "a row of an unknown request": (
        lambda r: r.request(SMALL).note("withdrawn", request=OTHER),
        "that the thread lacks",
    ),
    "a request twice": (lambda r: r.request(SMALL).request(SMALL, request=r.last), "used twice"),
    "another header's id": (lambda r: r.request(SMALL, header={"id": OTHER}), "another request"),
    "another log": (lambda r: r.request(SMALL, header={"log": OTHER}), "another history"),
    "another thread": (lambda r: r.request(SMALL, header={"thread": "u"}), "another history"),
    "another head": (lambda r: r.request(SMALL, header={"head": "0" * 64}), "another history"),
    "another digest": (lambda r: r.request(SMALL, digest="0" * 64), "do not give its digest"),
    "two headers": (under_another_header, "do not give its digest"),
    "a field that no check would see": (
        lambda r: r.request(SMALL, retype=lambda text: text.replace('"$ref":', '"$ref": ', 1)),
        "spaced or escaped",
    ),
    "a field that is a secret": (
        lambda r: r.request(SMALL, retype=lambda text: text.replace('"$ref"', '"$secret"', 1)),
        "no reference",
    ),
    "a remainder with a third part": (
        lambda r: r.request(SMALL).erase('[["context"]', '[["context"],60,"[erased]"]'),
        "besides its path and leaf",
    ),
    "an id that is no file name": (
        lambda r: r.request(SMALL, retype=lambda text: text.replace(OTHER, "../x"), request=OTHER),
        ("column differs", "id is malformed"),
    ),
    "one path twice": (
        lambda r: r.request(SMALL, leaves=lambda all: [(("action", "amount"), 9), *all]),
        "out of its place",
    ),
    "one path twice, with a mark in it": (
        lambda r: r.request(
            {"[withheld]": 1}, leaves=lambda all: [(("action", "[withheld]"), 9), *all]
        ),
        "out of its place",
    ),
    "a section left out": (
        lambda r: r.request(SMALL, leaves=lambda all: list(all)[:-1]),
        "out of its place",
    ),
    "replacing nothing": (lambda r: r.request(SMALL, replaces=OTHER), "replaces no request"),
    "replaced by nothing": (lambda r: r.request(LARGE).note("replaced", by=OTHER), "not follow"),
    "a stranger's key": (
        lambda r: r.request(LARGE).signed(r.keys.stranger),
        ("not in the policy", NOT_THEIRS),
    ),
    "a colleague's key": (
        lambda r: r.request(LARGE).signed(r.keys.deputy),
        ("is not finance-lead's", NOT_THEIRS),
    ),
    "another role": (
        lambda r: r.request(LARGE).signed(r.keys.support, "support-lead"),
        ("lacks the role", NOT_THEIRS),
    ),
    "the asker's own": (
        lambda r: r.request(LARGE, asked_by=["clerk", *LEAD]).signed(r.keys.lead),
        ("asked for or edited", NOT_THEIRS),
    ),
    "a key that the logged policy revokes, however late": (
        lambda r: r.request(LARGE).signed(r.keys.deputy, "finance-deputy", under=revoking(r, 2999)),
        ("is revoked", NOT_THEIRS),
    ),
    "another reason": (
        lambda r: r.request(LARGE).signed(r.keys.lead, reason=r.value('"Other."')),
        ("reason is not the one", "with this reason"),
    ),
    "a decision by nobody": (
        lambda r: r.request(LARGE).note("decision", verdict="approve", approvers=LEAD),
        UNDECIDED,
    ),
    "a decision by someone else": (
        lambda r: approved(r).note("decision", verdict="approve", approvers=["finance-deputy"]),
        UNDECIDED,
    ),
    "a decision of nothing": (
        lambda r: r.request(LARGE).note(
            "decision", approvers=[], retype=lambda text: text[:-1] + ',"verdict":null}'
        ),
        "one of its fields is null",
    ),
    "a no turned into a yes": (
        lambda r: refused(r).note("decision", verdict="approve", approvers=LEAD),
        UNDECIDED,
    ),
    "reopened twice": (
        lambda r: (
            approved(r)
            .note("decision", verdict="approve", approvers=LEAD)
            .note("reopened")
            .note("reopened")
        ),
        "was not decided",
    ),
    "a pass with no receipt": (lambda r: r.request(LARGE).note("pass", attempt=1), UNSIGNED),
    "a pass on one person's two keys": (
        lambda r: (
            r.request(HUGE).signed(r.keys.lead).signed(r.keys.lead_spare).note("pass", attempt=1)
        ),
        UNSIGNED,
    ),
    "a pass on a no and a yes": (
        lambda r: refused(r).signed(r.keys.deputy, "finance-deputy").note("pass", attempt=1),
        "decided before this receipt",
    ),
    "a pass of what is denied": (
        lambda r: r.request(SMALL, "unheard-of").note("pass", attempt=1),
        "denied or rejected",
    ),
    "a pass after a stop": (
        lambda r: stopped(
            r.request(SMALL, "notify").signed(r.keys.support, "support-lead", "reject"),
            "support-lead",
        ).note("pass", attempt=1),
        "denied or rejected",
    ),
    "a pass out of order": (lambda r: r.request(SMALL).note("pass", attempt=2), "in order"),
    "a second pass": (lambda r: paid(r).note("pass", attempt=2), "used twice"),
    "a pass when withdrawn": (
        lambda r: approved(r).note("withdrawn").note("pass", attempt=1),
        CLOSED,
    ),
    "a pass when replaced": (
        lambda r: (
            approved(r)
            .note("replaced", by=OTHER)
            .note("pass", attempt=1)
            .request(LARGE, request=OTHER)
        ),
        CLOSED,
    ),
    "a pass as it expires": (
        lambda r: (
            r.request(LARGE, under=r.keys.policy_text(EXPIRING))
            .signed(r.keys.lead)
            .note("pass", attempt=1, time=r.rows("request")[-1].fields["header"]["expires"])
        ),
        CLOSED,
    ),
    "a stop by nobody": (lambda r: r.request(LARGE).note("stopped", verdict="reject"), "stopped"),
    "a stop by no rule": (lambda r: r.request(LARGE).note("stopped", verdict="deny"), "stopped"),
    "a stop that approves": (lambda r: approved(r).note("stopped", verdict="approve"), "stopped"),
    "a result with no pass": (lambda r: approved(r).note("result", attempt=1), "no pass stands"),
    "a result of a stop": (
        lambda r: stopped(refused(r)).note("result", attempt=1),
        "no pass stands",
    ),
    "an outcome of another attempt": (
        lambda r: paid(r).note("outcome", attempt=2),
        "no pass stands",
    ),
    "two results": (
        lambda r: paid(r).note("result", attempt=1).note("result", attempt=1),
        "another result",
    ),
    "two outcomes": (
        lambda r: paid(r).note("outcome", attempt=1).note("outcome", attempt=1),
        "another outcome",
    ),
}


@pytest.mark.parametrize("name", ROWS)
def test_a_row_that_contradicts_the_record_is_a_problem(record, name):
    forge, message = ROWS[name]
    record.put("t")
    forge(record)
    assert_both(record.verdicts(), message)


def test_what_a_gate_may_write_is_no_problem(record, keys):
    paid(record, idempotent=True).note("result", attempt=1).note(
        "outcome", attempt=1, ended="failed"
    )
    record.note("pass", attempt=2, idempotent=True).note("result", attempt=2)
    record.request(SMALL, "unheard-of").note("stopped", verdict="deny")
    record.request({"amount": "lots"}).note("stopped", verdict="deny")
    record.request(HUGE).signed(keys.deputy, "finance-deputy", "request_changes")
    no = {"verdict": "request_changes", "approvers": ["finance-deputy"]}
    record.note("decision", revoking(record, 2001), **no).note("stopped", verdict=no["verdict"])
    record.note("outcome", attempt=1, ended="finished")
    renamed = keys.policy_text().replace("approvers.finance-lead", "approvers.chief")
    approved(record).note("decision", renamed, verdict="approve", approvers=["chief"])
    verdicts = record.verdicts()
    assert verdicts.findings() == [("moved_key", record.last)]
    assert verdicts.noted("1 time(s) an approved action")
    assert [report.counts["signatures"] for report in verdicts] == [3, 3]


WRONG_RULE = "does not give this action the recorded rule"


@pytest.mark.parametrize("hidden", ["nothing", "erased", "withheld"])
@pytest.mark.parametrize(("amount", "like"), [(50_000, SMALL), (50_000, LARGE), ("lots", LARGE)])
def test_conditions_are_evaluated_on_what_is_disclosed(record, hidden, amount, like):
    record.request({"amount": amount, "email": EMAIL}, rule=like)
    if hidden == "erased":
        record.erase('[["action","email"]', '[["action","email"],"[erased]"]')
    assert_both(record.verdicts(redact=hidden == "withheld"), WRONG_RULE)


def test_a_field_that_is_not_there_meets_no_condition(record):
    assert_both(record.request({"total": 20}, rule=SMALL).verdicts(), WRONG_RULE)


@pytest.mark.parametrize(
    ("earlier", "name", "action", "today", "holds"),
    [
        (LARGE, "refund", SMALL, RULES, True),
        (HUGE, "refund", LARGE, RULES, True),
        (LARGE, "refund", HUGE, RULES, False),
        (LARGE, "refund", {"amount": "lots"}, RULES, False),
        (LARGE, "payment", SMALL, RULES, False),
        (LARGE, "refund", LARGE, EXPIRING, False),
        (LARGE, "refund", LARGE, RULES.replace('["finance"]\n\n', '["support"]\n\n'), False),
        (SMALL, "refund", LARGE, RULES, False),
    ],
)
def test_a_request_can_be_held_under_an_earlier_rule_that_asks_for_more(
    record, keys, policy, earlier, name, action, today, holds
):
    rule = policy.match("refund", earlier)
    record.request(earlier)
    if rule.band == "halt":
        record.signed(keys.lead, verdict="reject")
    record.request(action, name, rule=rule, under=keys.policy_text(today))
    assert_both(record.verdicts(), "no problem" if holds else WRONG_RULE)


MARK = "[erased]"
UNSEEN = [
    "A lie.",
    {"$patch": ["A lie.", {MARK: 0}]},
    {"$patch": [{"text": "A lie.", "x": MARK}, {"x": 1}]},
    {"$patch": [{"text": "A lie."}, {MARK: {"$drop": 1}}]},
    {"$ext": [0, [MARK, MARK, "A lie.", MARK]]},
    {"$ext": [0, {"$join": [[MARK], ["x", "A lie."]]}]},
    {"$ext": [7, "A lie.", MARK]},
    {"$join": [["A lie."], MARK]},
    ["A lie.", {"$secret": MARK}],
    ["A lie.", {"$bytes": ""}],
    ["A lie.", {"$opaque": [MARK, ""]}],
    "A lie. [withheld]",
]
SEEN = [
    {MARK: 1},
    {"$patch": [{"a": 1}, {"b": MARK}]},
    {"$patch": [{"checkpoint": 1, "metadata": {}}, {"metadata": {"$edit": {MARK: {"$drop": 1}}}}]},
    {"$ext": [0, ["module", "Class", {"text": MARK}]]},
    {"$ext": [1, ["module", "Class", [MARK]]]},
    {"$ext": [7, [MARK]]},
    {"$join": [["a"], [MARK]]},
    {"$join": [[MARK], ["a"]]},
    {"$map": [[MARK, 1]]},
    {"$bytes": b64encode(MARK.encode()).decode()},
    {"$opaque": ["unknown", b64encode(b"a***").decode()]},
]


@pytest.mark.parametrize("left", UNSEEN, ids=json.dumps)
def test_a_remainder_needs_a_mark_that_a_reader_sees(record, left):
    assert_both(approved(record).erase('"Seen."', json.dumps(left)).verdicts(), "marks no gap")


def test_a_mark_counts_wherever_erasure_puts_one(record):
    for left in SEEN:
        approved(record).erase('"Seen."', json.dumps(left))
    assert record.verdicts().findings() == []


def test_a_remainder_cannot_borrow_the_mark_of_another_value(record):
    left = json.dumps(["A lie.", approved(record).value(json.dumps(MARK))], separators=",:")
    assert_both(record.erase('"Seen."', left).verdicts(), "marks no gap")


def endless_list(r, reason):
    r.erase(reason, canonical({"$join": [{"$ref": reason}, [MARK]]}))


def leading_back(r, reason):
    r.erase(reason, f'["{MARK}",{{"$ref":"{reason}"}}]')


@pytest.mark.parametrize(
    ("forge", "message"),
    [
        (lambda r, reason: r.append("hold").erase(reason), "under a legal hold"),
        (lambda r, reason: r.append("hold").append("unhold").erase(reason), "no problem"),
        (lambda r, reason: r.erase(reason, delete=False), "is still there"),
        (lambda r, reason: r.erase(reason).erase(reason, f'"A lie. {MARK}"'), "erased twice"),
        (lambda r, _: r.append("erased", values=[["0" * 64, {"$ref": MARK}]]), "no reference"),
        (leading_back, "in a circle"),
        (endless_list, "in a circle"),
    ],
)
def test_an_erasure_has_one_reading_and_respects_a_hold(record, forge, message):
    forge(approved(record), record.find('"Seen."'))
    assert_both(record.verdicts(), message)


ORDER = {"amount": 400, "email": EMAIL, "lines": ["a", "b"], "to": {"city": "X", "zip": "Y"}}
MOVED = "out of its place"


@pytest.mark.parametrize(
    ("gone", "path", "leaf", "message"),
    [
        (["amount"], ["action", "amount"], {"value": 60, "note": MARK}, "not a leaf"),
        (["amount"], ["action", "amount"], [60, MARK], "not a leaf"),
        (["amount"], ["context", "amount"], MARK, MOVED),
        (["amount"], ["elsewhere", "amount"], MARK, MOVED),
        (["amount"], ["action", "iban"], MARK, MOVED),
        (["amount"], ["action", "to", "street"], MARK, MOVED),
        (["amount"], ["action", MARK, 10**9], 1, MOVED),
        (["amount"], ["action", "amount", 1], MARK, MOVED),
        (["amount"], ["action", "amount", False], MARK, MOVED),
        (["email"], ["action", "approved"], MARK, MOVED),
        (["lines", 0], ["action", "lines", 2], MARK, MOVED),
        (["lines", 1], ["action", "lines", 2], MARK, MOVED),
        (["lines", 1], ["action", "lines", "more"], MARK, MOVED),
        (["to", "zip"], ["action", "to", "city"], MARK, MOVED),
        (["to", "zip"], ["action", "amount"], MARK, MOVED),
        (["to", "zip"], ["action", "to", MARK], {}, "no problem"),
        (["email"], ["action", MARK], MARK, "no problem"),
    ],
)
def test_what_is_left_of_a_field_stays_one_leaf_in_its_place(record, gone, path, leaf, message):
    start = canonical([["action", *gone]])[:-1]
    assert_both(record.request(ORDER).erase(start, canonical([path, leaf])).verdicts(), message)


def test_a_remainder_meets_no_condition(record):
    record.request({"amount": 20}, rule=LARGE)
    record.erase('[["action","amount"]', f'[["action","amount"],"400 {MARK}"]')
    verdicts = record.verdicts()
    assert verdicts.findings() == [("erased_field", record.last)]
    assert verdicts.noted(f"request {record.last} of thread 't' (amount)")


def test_a_revocation_in_any_policy_counts_from_the_latest_time_so_far(record, keys):
    record.request(LARGE).signed(keys.deputy, "finance-deputy", time="2001-01-01T00:00:00.000000Z")
    old, revoked = keys.policy_text(), ("had revoked it", "your keys do not let")
    lacking = old.replace(keys.deputy.public, keys.stranger.public)
    assert_both(record.verdicts(lacking), revoked)
    assert_both(record.verdicts(old, revoking(record, 2002)), revoked)
    assert not record.verdicts(lacking, old).noted("you have revoked")
    later = record.verdicts(old, revoking(record, 2999))
    assert later.problems() == [None, None]
    assert later.noted("1 signature(s) are by a key that you have revoked")


@pytest.mark.parametrize("sealed", [True, False])
def test_a_row_cannot_be_older_than_a_seal_that_lacks_it(record, sealed):
    record.put("t" if sealed else "other")
    seal = record.seal()
    record.put("t")
    record.append("end", time=from_now(minutes=-4))
    assert record.verdicts(seals=[seal]).problems() == [None, None]
    record.append("end", time=from_now(minutes=-6)).append("end", time=from_now(days=-1))
    verdicts, seq = record.verdicts(seals=[seal]), record.rows()[-2].seq
    for report in verdicts:
        assert {(problem.thread, problem.seq) for problem in report.problems} == {("t", seq)}
        assert "it was written later" in report.problems[0].message
    assert record.ledger.verify("t", seal=seal).problems == verdicts.database.problems
    assert not record.ledger.export(record.path(), threads="t")  # By the seal that it carries.
    assert record.verdicts(seals=[record.seal()]).problems() == [None, None]


def test_part_of_a_seal_says_nothing_of_the_threads_that_it_leaves_out(record):
    record.put("other")
    record.request(SMALL).append("end", time=from_now(days=-1)).seal()
    record.ledger.export(part := record.path(), threads="other")
    for report in record.verdicts(seals=[part / "seal.jsonl"]):
        assert ["lacks the leaves" in problem.message for problem in report.problems] == [True]


def test_a_seal_is_checked_leaf_by_leaf(record):
    for name in "tuvwx":
        record.put(name)
    record.seal()
    record.ledger.export(part := record.path(), threads=[*"tuvwx"])
    first, *leaves = lines(part, "seal.jsonl")
    newer = first["statement"] | {"v": 2}
    signature = sign_bytes(canonical(newer).encode(), record.keys.stranger, verifier.SEALS)
    text = canonical(first["statement"]).encode()
    as_receipt = sign_bytes(text, record.keys.stranger, verifier.RECEIPTS)
    one, last = leaves[0], leaves[-1]
    bare = [{key: leaf[key] for key in leaf.keys() - {"index", "proof"}} for leaf in leaves]
    for documents, message in [
        ([first, *leaves], "no problem"),
        ([first, one, one], "stands twice"),
        ([first, one | {"seq": 1}], "does not lead"),
        ([first, one | {"index": 1}], "does not lead"),
        ([first, last | {"index": 5}], ("does not lead", "outside the tree")),
        ([first, one | {"proof": one["proof"] * 2}], ("does not lead", "too long")),
        ([first, one | {"proof": one["proof"][:-1]}], ("does not lead", "recorded form")),
        ([first | {"statement": newer, "signature": signature}], "newer format"),
        ([first | {"signature": as_receipt}], ("for the namespace", "another purpose")),
        ([first, *bare], "no problem"),
        ([first, *bare[1:]], "do not give the signed root"),
    ]:
        (seal := record.path()).write_text("\n".join(map(json.dumps, documents)))
        assert_both(record.verdicts(seals=[seal]), message)
    seal.write_text(json.dumps(first).replace("{", '{"type":1,', 1))
    assert_both(record.verdicts(seals=[seal]), ("same key twice", "repeats a key"))
