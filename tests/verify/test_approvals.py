"""What both verifiers make of each order of requests, signatures and passes."""

import re

import pytest

from langgraph_evidence.approval.rule import Match
from langgraph_evidence.record.canonical import canonical
from tests.support import sheets
from tests.support.authenticators import ORIGIN, RELYING_PARTY, Passkey
from tests.support.keys import RULES
from tests.support.sheets import GONE, Sheet, at, rule

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
HUGE, EMAIL = 20_000, {"email": "a@example.com"}
LOOSE = "lte = 50", "lte = 99999"
NO_LEAD = "<lead>", "<stranger>"
MOVED = (', "<lead_spare>"', ""), ('"<deputy>"', '"<deputy>", "<lead_spare>"')
FINANCE, OBSERVE = 'roles = ["finance"]\n', ("personal", "observe = true\npersonal")


def revoked(minute, key="lead"):
    keys = f'keys = ["<{key}>"' + ", " * (key == "lead")
    return keys, f'revoked = [{{ key = "<{key}>", at = {at(minute)} }}]\nkeys = ['


NO_ROLE = [rule("halt", FINANCE), ('lead"\nroles = ["finance"]', 'lead"\nroles = ["support"]')]
BRIEF = rule("halt", FINANCE + 'expires = "1m"')


def large(sheet):
    return sheet.policy.match("refund", {"amount": 400})


def approved(sheet, **options):
    return sheet.ask(**options).sign().decide("lead")


def ends(sheet, *kinds, attempt=1):
    for kind in kinds:
        sheet.note(kind, attempt=attempt)
    return sheet


def twice(sheet):
    return approved(sheet).passes(idempotent=True).passes(2, idempotent=True)


def erased_review(sheet):
    return sheet.ask(name="notify", more=EMAIL).passes().erase("email").note("withdrawn")


def older_yes(sheet, amount=400, root=(("", "c"),), **step):
    """It passes after a checkpoint, and then a no to another call's request."""
    approved(sheet, checkpoints={"in": "d"} | dict(root))
    sheet.add("checkpoint", **{"checkpoint": "e", "run": "later"} | step)
    sheet.ask(amount, place="other").no().requests.pop()
    return sheet.passes()


def yes_and_no(sheet, **call):
    """It passes after a no in its own step. The thread has other steps before and after."""
    approved(sheet.ask(20).add("checkpoint", checkpoint="b"))
    sheet.ask(**call).no().add("checkpoint", checkpoint="e").requests.pop()
    return sheet.passes()


def stopped(sheet, key="lead", verdict="reject"):
    return sheet.sign(key, verdict).decide(key, verdict=verdict).stop(verdict)


def retyped(sheet):
    """Its quorum is a text, and the header that gives its digest stands elsewhere in the row."""
    row = sheet.ask().rows.pop().fields
    header = row["header"] | {"rule": row["header"]["rule"] | {"quorum": "1"}}
    return sheet.add(**row | {"header": header, "other": {"header": row["header"]}})


def restated(sheet):
    """The version that was signed as 1 is stored as true."""
    row = sheet.ask().sign().rows.pop().fields
    return sheet.add(**row | {"statement": row["statement"] | {"v": True}})


@pytest.fixture
def said(keys, tmp_path):
    def said(write, *yours):
        write(sheet := Sheet(keys))
        return sheet, sheet.by_package(*yours), sheet.by_export(tmp_path, *yours)

    return said


SOUND = {
    "an approval": lambda s: ends(approved(s, by=["clerk"]).passes(), "result", "outcome"),
    "two signatures": lambda s: s.ask(HUGE).sign().sign("deputy").decide("lead", "deputy").passes(),
    "a rejection": lambda s: ends(s.ask().no().decide("lead", verdict="reject").stop(), "outcome"),
    "a request for changes": lambda s: stopped(s.ask(), verdict="request_changes"),
    "a no whose key has left": lambda s: (
        s.ask().no().under(NO_LEAD).decide("lead", verdict="reject")
    ),
    "a denial": lambda s: s.ask(name="other").stop("deny"),
    "a review that an erasure withdrew": erased_review,
    "the same, replaced and then signed": lambda s: (
        erased_review(s)
        .note("replaced", by=f"{1:032}")
        .sign("support")
        .ask(name="notify", replaces=0)
    ),
    "a retry after a result that could not be kept": lambda s: (
        approved(s)
        .passes(idempotent=True)
        .note("result", attempt=1, returned=1, lossy=True)
        .passes(2, idempotent=True)
    ),
    "a rule's yes, twice": lambda s: s.ask(20, header={"expires": at(0)}).passes().passes(2),
    "a review": lambda s: stopped(s.ask(name="notify").passes(), "support"),
    "a reopened approval": lambda s: approved(s).note("reopened").decide("lead").passes(),
    "a pass just in time": lambda s: approved(s, header={"expires": at(5)}).passes(),
    "the ends of two attempts": lambda s: ends(ends(twice(s), "result"), "result", attempt=2),
    "the ends of two requests": lambda s: ends(
        ends(s.ask(20).passes(), "result").ask(20).passes(), "result"
    ),
    "a request dated just early enough": lambda s: s.ask(header={"created": at(6)}),
    "a request dated just late enough": lambda s: s.ask(time=at(6), header={"created": at(1)}),
    "a request with its rule's expiry": lambda s: s.under(BRIEF).ask(),
    "a denial in other words": lambda s: s.under(rule("act", "when.b.eq = 1")).ask(
        more={"b": "text"}, rule=s.policy.match("refund", {})
    ),
    "no rule, beside an erasure": lambda s: s.ask(name="other", more=EMAIL).erase("email"),
    "a header elsewhere in the row": lambda s: s.ask(other={"header": {"created": 0}}),
    "a rule about a field named head": lambda s: s.under(rule("act", "when.head.eq = 1")).ask(
        more={"head": 1}
    ),
    "a rule held by a no": lambda s: s.ask().no().ask(20, rule=400),
    "a rule held by a pass": lambda s: (
        approved(s).passes().ask(replaces=0).ask(20, rule=400, replaces=1)
    ),
    "a held rule, beside a shorter expiry": lambda s: (
        s.ask(HUGE)
        .no()
        .under(BRIEF)
        .ask(rule=Sheet(s.keys).policy.match("refund", {"amount": HUGE}))
    ),
    "a denial by a field that is gone": lambda s: (
        s.under(rule("act", "when.email.eq = 1")).ask(more=EMAIL).erase("email")
    ),
    "a pattern": lambda s: s.under(rule("act", 'when.a.glob = "b"')).ask(more={"a": "c"}),
    "a list of values": lambda s: s.under(rule("act", "when.amount.not_in = [400]")).ask(),
    "no list": lambda s: s.under(rule("act", 'when."a.*".eq = 1')).ask(more={"a": {"b": 1}}),
    "no items": lambda s: s.under(rule("act", 'when."a.*".exists = true')).ask(more={"a": 1}),
    "exists first": lambda s: s.under(rule("act", "when.a.exists = true\nwhen.b.eq = 1")).ask(),
    "a row with no policy": lambda s: s.ask().add("refused", request=f"{0:032}"),
    "a held replacement": lambda s: s.ask().no().ask(20).ask(20, rule=400, replaces=1),
    "an empty list": lambda s: s.under(rule("act", 'when."a.*".eq = 1')).ask(more={"a": []}),
    "its items' field": lambda s: s.under(rule("act", 'when."a.*.b".eq = 1')).ask(more={"a": []}),
    "one gate's list": lambda s: s.ask(name="notify").ask().ask(20).declare(names=["refund"]),
    "an asker's name in the action": lambda s: approved(s, more={"to": "finance-lead"}),
}


@pytest.mark.parametrize("name", SOUND)
def test_what_a_gate_can_have_written_is_sound(said, name):
    _, package, export = said(SOUND[name])
    assert package[:2] == export[:2] == ([], [])


RULE, ENTITLED = "does not give this action", "could not sign|"
BROKEN = {
    "another thread": (lambda s: s.ask(header={"thread": "u"}), "another thread"),
    "another log": (lambda s: s.ask(header={"log": "2" * 32}), "another thread"),
    "another history": (lambda s: s.ask(header={"head": "2" * 64}), "another history"),
    "a request dated ahead": (lambda s: s.ask(header={"created": at(7)}), "not dated as"),
    "a request dated back": (lambda s: s.ask(time=at(7), header={"created": at(1)}), "not dated"),
    "a later expiry": (lambda s: s.under(BRIEF).ask(header={"expires": at(3)}), "expires later"),
    "no expiry": (lambda s: s.under(BRIEF).ask(header={"expires": None}), "expires later"),
    "another digest": (lambda s: s.ask(digest="2" * 64), "do not give its digest"),
    "a header that is not as signed": (retyped, "do not give its digest"),
    "a statement of another version": (lambda s: s.ask().sign(says={"v": True}), "form|match"),
    "a statement that is not stored as signed": (restated, "form|match"),
    "a null": (lambda s: s.ask().note("refused", code=None), "null"),
    "a void carry": (lambda s: s.ask().note("carried", task="a", checkpoints={"": "d"}), "form"),
    "replacing nothing": (lambda s: s.ask(replaces=7), "replaces no request"),
    "a looser rule": (lambda s: s.ask(rule=20), RULE),
    "a looser rule again": (lambda s: s.ask(20).ask(rule=20), RULE),
    "a rule whose field is absent": (
        lambda s: s.under(BY_NOTE).ask(rule=s.policy.match("refund", {"note": 1})),
        RULE,
    ),
    "a stricter rule": (lambda s: s.ask(20, rule=400), RULE),
    "a denial for no reason": (lambda s: s.ask(rule=Match(name=None, band="deny")), RULE),
    "a rule held for no reason": (lambda s: s.ask().ask(20, rule=400, replaces=0), RULE),
    "a rule held by another call's pass": (lambda s: approved(s).passes().ask(20, rule=400), RULE),
    "a held rule that is no stricter": (
        lambda s: s.ask().no().under(BRIEF).ask(rule=large(Sheet(s.keys))),
        RULE,
    ),
    "a reason on a rule that allows": (
        lambda s: s.ask(
            20, rule=s.policy.match("refund", {"amount": 20}).model_copy(update={"why": "Signed."})
        ),
        RULE,
    ),
    "a request dated with an offset": (
        lambda s: s.ask(header={"created": at(1).replace("Z", "-23:59")}),
        "not dated as",
    ),
    "a held rule that asks for less": (lambda s: s.ask().no().ask(HUGE, rule=400), RULE),
    "another gate's held rule": (lambda s: s.ask().no().ask(name="notify", rule=large(s)), RULE),
    "a held review": (
        lambda s: (
            (first := s.under(rule("review")).ask().no().policy)
            and s.under().ask(20, rule=first.match("refund", {}))
        ),
        RULE,
    ),
    "a rule that no erased field explains": (
        lambda s: s.ask(rule=Match(name="made up", band="act")).erase("amount"),
        RULE,
    ),
    "a signature where a rule decided": (lambda s: s.ask(20).sign(), "a rule decided"),
    "a stranger": (lambda s: s.ask().sign("stranger"), ENTITLED + "not in the policy"),
    "a stranger as nobody": (
        lambda s: s.ask().sign("stranger", approver=""),
        ENTITLED + "not in the policy",
    ),
    "a key to be revoked": (lambda s: s.under(revoked(50)).ask().sign(), ENTITLED + "is revoked"),
    "another role": (lambda s: s.ask().sign("support"), ENTITLED + "lacks the role"),
    "the asker": (lambda s: s.ask(by=["clerk", "finance-lead"]).sign(), ENTITLED + "asked for"),
    "another's name": (lambda s: s.ask().sign(approver="finance-deputy"), ENTITLED + "key is not"),
    "a signature for another": (lambda s: s.ask().sign(says={"request": "2" * 32}), "was signed"),
    "a signature for other fields": (lambda s: s.ask().sign(says={"digest": "2" * 64}), "signed"),
    "another reason": (lambda s: s.ask().sign(reason=s.value("Other.")), "was signed"),
    "a decision by nobody": (lambda s: s.ask().decide("lead"), "do not come to"),
    "a decision by another": (lambda s: s.ask().sign().decide("deputy"), "do not come to"),
    "a decision on nothing": (lambda s: s.ask().decide(verdict=""), "do not come to"),
    "half a decision": (lambda s: s.ask(HUGE).sign().decide("lead", verdict=""), "not come to"),
    "a yes from a no": (lambda s: s.ask().no().decide("lead"), "do not come to"),
    "two decisions": (lambda s: approved(s).decide("lead"), "a decision already"),
    "reopening nothing": (lambda s: s.ask().note("reopened"), "was not decided"),
    "reopening twice": (lambda s: approved(s).note("reopened").note("reopened"), "not decided"),
    "reopening a pass": (lambda s: approved(s).passes().note("reopened"), "has answered"),
    "reopening a stop": (
        lambda s: s.ask().no().decide("lead", verdict="reject").stop().note("reopened"),
        "has answered",
    ),
    "a denied pass": (lambda s: s.ask(name="other").passes(), "denied or rejected"),
    "a stopped pass": (
        lambda s: stopped(s.ask(name="notify"), "support").passes(),
        "denied or rejected",
    ),
    "a second attempt first": (lambda s: s.ask(20).passes(2), "not numbered"),
    "a late pass": (lambda s: approved(s, header={"expires": at(4)}).passes(), "or expired"),
    "a withdrawn pass": (lambda s: approved(s).note("withdrawn").passes(), "was closed"),
    "a replaced pass": (
        lambda s: (
            approved(s).note("replaced", by=f"{1:032}").ask(replaces=0).passes(request="0" * 32)
        ),
        "was closed",
    ),
    "a second pass": (lambda s: approved(s).passes().passes(2), "used twice"),
    "no signature": (lambda s: s.ask().passes(), "without the signatures"),
    "one person twice": (
        lambda s: s.ask(HUGE).sign().sign("lead_spare").passes(),
        "without the signatures",
    ),
    "a yes and a no": (lambda s: s.ask(HUGE).sign().no("deputy").passes(), "without the signa"),
    "a key that has left": (lambda s: approved(s).under(NO_LEAD).passes(), "without the signa"),
    "a stop by nobody": (lambda s: approved(s).stop(), "stopped the action so"),
    "a stop by a yes": (lambda s: approved(s).stop("approve"), "stopped the action so"),
    "a no as a denial": (lambda s: s.ask().no().stop("deny"), "stopped the action so"),
    "a denial as a no": (lambda s: s.ask(name="other").stop(), "stopped the action so"),
    "a second signature too many": (lambda s: s.ask().sign().sign("deputy"), "decided before"),
    "a no after the pass": (lambda s: approved(s).passes().no("deputy"), "decided before"),
    "a pass with no decision": (lambda s: s.ask().sign().passes(), "no decision names"),
    "a stop with no decision": (lambda s: s.ask().no().stop(), "no decision stands"),
    "a no after a pass whose key has left": (
        lambda s: approved(s).passes().under(NO_LEAD).no("deputy"),
        "decided before",
    ),
    "a pass on another's decision": (
        lambda s: approved(s).under(NO_LEAD).sign("deputy").passes(),
        "no decision names",
    ),
    "a decision on a denial": (
        lambda s: (
            s.under(BY_EMAIL)
            .ask(more=EMAIL, rule=Match(name="large-refund", band="deny", quorum=0))
            .decide()
            .erase("email")
        ),
        "a rule decided|do not come to",
    ),
    "a paid request withdrawn, beside an erasure": (
        lambda s: approved(s, more=EMAIL).passes().note("withdrawn").erase("email"),
        "no gate waits",
    ),
    "a review withdrawn with no erasure": (
        lambda s: s.ask(name="notify").passes().note("withdrawn"),
        "no gate waits",
    ),
    "a review's signature after an erasure": (
        lambda s: erased_review(s).sign("support"),
        "decided before",
    ),
    "a review stopped with no decision": (
        lambda s: s.ask(name="notify").passes().no("support").stop(),
        "no decision stands",
    ),
    "a result and an error": (
        lambda s: s.ask(20).passes().note("result", attempt=1, returned=1, error=2),
        "both returned",
    ),
    "a yes as the request expires": (lambda s: s.ask(header={"expires": at(2)}).sign(), "expired"),
    "a review signed again, under a policy without its signer": (
        lambda s: (
            reviewed(s.under(rule("review", 'roles = ["support", "finance"]')))
            .under(rule("review", FINANCE), ("<support>", "<stranger>"))
            .sign()
        ),
        "decided before",
    ),
    "a result of nothing": (lambda s: ends(s.ask(20), "result"), "no pass stands"),
    "an outcome of nothing": (lambda s: ends(s.ask(20), "outcome"), "no pass stands"),
    "a result of a stop": (lambda s: ends(stopped(s.ask()), "result"), "no pass stands"),
    "a result too early": (lambda s: ends(s.ask(20).passes(), "result", attempt=0), "no pass"),
    "a result too many": (lambda s: ends(s.ask(20).passes(), "result", attempt=2), "no pass"),
    "two results": (lambda s: ends(s.ask(20).passes(), "result", "result"), "another result"),
    "two outcomes": (lambda s: ends(s.ask(20).passes(), "outcome", "outcome"), "another outcome"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_the_row_that_no_gate_can_have_written_is_named(said, name):
    write, message = BROKEN[name]
    sheet, *both = said(write)
    last = max(row.seq for row in sheet.rows if row.request)
    for [(seq, text)] in (each.problems for each in both):
        assert (seq, bool(re.search(message, text))) == (last, True), text


@pytest.mark.parametrize(
    ("yours", "trusted", "since_revoked"),
    [
        ([[]], True, 0),
        ([[NO_LEAD]], False, 0),
        ([[NO_LEAD], []], True, 0),
        ([[revoked(9)], []], False, 0),
        ([[("approvers.finance-lead", "approvers.other")]], False, 0),
        ([[revoked(10)]], True, 1),
        ([[], [revoked(10)]], True, 1),
        ([[revoked(9)]], False, 0),
        ([[], [revoked(9)]], False, 0),
        ([[], [revoked(1, "deputy")]], True, 0),
    ],
)
def test_your_keys_count_at_the_latest_time_so_far(said, yours, trusted, since_revoked):
    _, *both = said(lambda s: s.add("end").ask(time=at(9)).sign().add("end", time=at(50)), *yours)
    for each in both:
        assert [(seq, "your" in text) for seq, text in each.problems] == [(3, True)] * (not trusted)
        assert each.counts["revoked keys"] == since_revoked


AFTER_NO, OUTSIDE, ERASED = "passed_after_rejection", "outside_policy", "erased_field"
BY_EMAIL = rule("act", 'when.email.eq = "a@example.com"', "known") + RULES
BY_ITEMS = rule("act", 'when."to.*".eq = 1')
BY_NOTE = rule("act", "when.note.eq = 1", "noted")


def reviewed(sheet):
    return sheet.ask(name="notify").passes().sign("support").decide("support")


def rejected(sheet, *arguments, **options):
    return sheet.ask(*arguments, **options).no().under(LOOSE)


def mislabelled(sheet, *edits, **options):
    """The row alone calls the note personal, and nothing is left of it."""
    sheet.under(*edits).ask(20, more={"note": 1}, personal=["note"], **options)
    return sheet.erase("note", GONE)


# The sheet, the finding about its last request, and the auditor's policies.
FINDINGS = {
    "a no set aside": (
        lambda s: s.ask().no().decide("lead", verdict="reject").note("reopened"),
        "reopened_rejection",
    ),
    "a moved key": (
        lambda s: (
            s.ask(HUGE).sign().sign("lead_spare").under(*MOVED).decide("lead", "deputy").passes()
        ),
        "moved_key",
    ),
    "a moved key that is not needed": (
        lambda s: s.ask().sign("lead_spare").under(*MOVED).sign().decide("lead").passes(),
        None,
    ),
    "a second pass that the first did not announce": (
        lambda s: approved(s).passes().passes(2, idempotent=True),
        "repeated_pass",
    ),
    "a result after its step": (
        lambda s: ends(s.ask(20).passes().note("outcome", attempt=1, ended="finished"), "result"),
        "late_result",
    ),
    "a result after a failed step": (
        lambda s: ends(s.ask(20).passes().note("outcome", attempt=1, ended="failed"), "result"),
        None,
    ),
    "the earlier of two noes": (lambda s: rejected(s.ask().no(), 401).ask().passes(), AFTER_NO),
    "the first asker by the row's word": (
        lambda s: s.ask(by="a", people=3).erase("asked_by"),
        None,
    ),
    "an asker before that": (lambda s: s.ask(by="a", people=4).erase("asked_by"), ERASED),
    "a mislabelled field that may be absent": (
        lambda s: mislabelled(s, rule("act", "when.note.exists = true")),
        None,
    ),
    "a signature, and no review, where you want one": (
        lambda s: approved(s).passes(),
        OUTSIDE,
        [rule("review", 'roles = ["support"]')],
    ),
    "a review's no": (lambda s: s.ask(name="notify").no("support").passes(), AFTER_NO),
    "the same, erased whole": (
        lambda s: s.ask(name="notify").no("support").passes().erase_all(),
        AFTER_NO,
    ),
    "the same amount as text": (lambda s: rejected(s).ask("400.00").passes(), AFTER_NO),
    "the same by rule": (lambda s: rejected(s).ask(context="other").passes(), AFTER_NO),
    "the same, signed anew": (lambda s: approved(s.ask().no(), replaces=0).passes(), None),
    "a yes from a step before the no": (older_yes, AFTER_NO),
    "the same in a subgraph's loop": (lambda s: older_yes(s, ns="in"), AFTER_NO),
    "the same after an earlier no": (lambda s: older_yes(s.ask().no()), AFTER_NO),
    "a retry on a key that has moved since": (
        lambda s: (
            s.ask()
            .sign("lead_spare")
            .decide("lead")
            .passes(idempotent=True)
            .under(*MOVED)
            .passes(2, idempotent=True)
        ),
        "moved_key",
    ),
    "a yes from before a no to another amount": (lambda s: older_yes(s, 401), None),
    "a yes and a no with an edit between": (lambda s: older_yes(s, source="update"), None),
    "the same with another task's step between": (lambda s: older_yes(s, ns="other"), None),
    "the same with a step that was saved late": (lambda s: older_yes(s, run="r"), None),
    "the same with its own step saved again": (
        lambda s: older_yes(s, checkpoint="c", data=0),
        None,
    ),
    "a yes that names no step": (lambda s: older_yes(s, root={"": None}), AFTER_NO),
    "or no root graph": (lambda s: older_yes(s, root={}), AFTER_NO),
    "a yes and then a no for one call": (yes_and_no, AFTER_NO),
    "the same where one row numbers the call": (lambda s: yes_and_no(s, nth=0), AFTER_NO),
    "the same with a new task id": (lambda s: yes_and_no(s, task="act:1"), AFTER_NO),
    "the same for a second call of its subgraph": (
        lambda s: yes_and_no(s, task="act:0|1|g:0"),
        None,
    ),
    "the same for another tool call": (lambda s: yes_and_no(s, place="other"), None),
    "the same for a second call": (lambda s: yes_and_no(s, nth=1), None),
    "a held action signed outside your reviewers": (
        lambda s: approved(
            s.ask().no().under(rule("review", 'roles = ["support"]')), rule=large(Sheet(s.keys))
        ),
        None,
        [rule("review", 'roles = ["support"]')],
    ),
    "a decision that names a key's next holder": (
        lambda s: s.ask().no("lead_spare").under(*MOVED).decide("deputy", verdict="reject"),
        "moved_key",
    ),
    "a yes in a later step": (
        lambda s: approved(s.ask().no(), checkpoints={"": "d"}).passes(),
        None,
    ),
    "a no under a rule with other roles than yours": (
        lambda s: s.under(rule("halt", 'roles = ["support"]')).ask().no("support"),
        OUTSIDE,
        [],
    ),
    "another amount": (lambda s: rejected(s).ask(401).passes(), None),
    "a field more": (lambda s: rejected(s).ask(more=EMAIL).passes(), None),
    "another gate": (lambda s: rejected(s).ask(name="notify").passes(), None),
    "the same but for an erasure": (
        lambda s: rejected(s, more=EMAIL).erase("email").ask(more=EMAIL).passes(),
        AFTER_NO,
    ),
    "the same but for a later erasure": (
        lambda s: rejected(s, more=EMAIL).ask(more=EMAIL).passes().erase("email"),
        AFTER_NO,
    ),
    "another amount beside an erasure": (
        lambda s: rejected(s, more=EMAIL).erase("email").ask(401).passes(),
        None,
    ),
    "a no that was erased whole": (lambda s: rejected(s).erase_all().ask().passes(), None),
    "a no's replacement": (
        lambda s: s.ask().no().ask(401, replaces=0).ask(20, replaces=1).passes(),
        AFTER_NO,
    ),
    "a yes's replacement": (lambda s: approved(s).ask(20, replaces=0).passes(), None),
    "an erased amount": (lambda s: s.ask().erase("amount"), ERASED),
    "an erased context": (lambda s: s.ask().erase("context"), ERASED),
    "erased alternatives": (lambda s: s.ask(context="x").erase("alternatives"), ERASED),
    "an erased email": (lambda s: s.ask(more=EMAIL).erase("email"), None, [], [("email", "x")]),
    "an email that you do not call personal": (
        lambda s: s.ask(more=EMAIL).erase("email"),
        ERASED,
        [("email", "x")],
    ),
    "an erased asker": (lambda s: s.ask(by=["clerk"]).erase("asked_by"), None),
    "an erased history": (lambda s: s.ask(history=["why"]).erase("history"), None),
    "two erased askers": (lambda s: s.ask(by="ab").erase("asked_by").erase("asked_by"), None),
    "an asker with no path": (lambda s: s.ask(by=["clerk"]).erase("asked_by", GONE), ERASED),
    "an asker behind no proven alternatives": (
        lambda s: (
            s.ask(by="a", personal=["alternatives"]).erase("alternatives", GONE).erase("asked_by")
        ),
        ERASED,
    ),
    "an erasure beside a rule that is sure to match": (
        lambda s: s.ask(20, more=EMAIL).erase("email"),
        None,
        [rule("act", name="first") + rule("deny")],
    ),
    "a personal field that a rule turns on": (
        lambda s: s.under(BY_EMAIL).ask(more=EMAIL).erase("email"),
        None,
    ),
    "an erasure beside a list that a rule turns on": (
        lambda s: s.under(BY_ITEMS).ask(more={"to": [1]} | EMAIL).erase("email"),
        None,
    ),
    "an item of that list": (lambda s: s.under(BY_ITEMS).ask(more={"to": [1, 1]}).erase(0), ERASED),
    "a mislabelled field that its rule turns on": (lambda s: mislabelled(s, BY_NOTE), ERASED),
    "a mislabelled field that an earlier rule turns on": (
        lambda s: mislabelled(s, rule("deny", "when.note.eq = 2", "first") + rule("act")),
        ERASED,
    ),
    "a mislabelled field of a later rule": (
        lambda s: (
            s.under(BY_EMAIL.replace(RULES, BY_NOTE))
            .ask(more=EMAIL | {"note": 1}, personal=["note"])
            .erase("email")
            .erase("note", GONE)
        ),
        None,
    ),
    "a mislabelled field of a denial": (
        lambda s: mislabelled(s, BY_NOTE.replace('"act"', '"deny"')),
        None,
    ),
    "one observed": (lambda s: mislabelled(s, BY_NOTE, ('"act"', '"deny"'), OBSERVE), None),
    "a mislabelled field of another gate's rule": (
        lambda s: (
            s.under(rule("act", "when.note.eq = 1", "first", "x") + BY_EMAIL + BY_NOTE)
            .ask(1, "y", more=EMAIL | {"note": 1}, personal=["note"])
            .erase("email")
            .erase("note", GONE)
        ),
        None,
    ),
    "a mislabelled field that one of yours calls personal": (
        lambda s: mislabelled(s, BY_NOTE),
        None,
        [BY_NOTE],
        [BY_NOTE, ('"iban"', '"iban", "note"')],
    ),
    "a mislabelled field, and one of yours without its rule": (
        lambda s: mislabelled(s, BY_NOTE),
        ERASED,
        [BY_NOTE],
        [],
    ),
    "a mislabelled field, and no rule like it": (lambda s: mislabelled(s, BY_NOTE), None, []),
    "a nested personal field": (
        lambda s: (
            s.under(rule("act", 'when."to.email".ne = ""')).ask(more={"to": EMAIL}).erase("email")
        ),
        None,
    ),
    "a rule's yes that never passed": (lambda s: s.under(LOOSE).ask(), OUTSIDE, []),
    "a review that never passed": (lambda s: s.ask(name="notify"), OUTSIDE, [rule("deny")]),
    "a request that waits": (lambda s: s.ask(), None, [rule("deny")]),
    "a yes by one of yours": (lambda s: s.under(LOOSE).ask().passes(), None, [], [LOOSE]),
    "keys without rules": (lambda s: s.under(LOOSE).ask().passes(), None, [""]),
    "no review where you want one": (lambda s: s.ask(20), OUTSIDE, [rule("review")]),
    "a review as you want it": (lambda s: s.ask(name="notify"), None, [rule("review")]),
    "a signature where you want a review": (lambda s: approved(s).passes(), None, [rule("review")]),
    "a signature where you deny": (lambda s: approved(s).passes(), OUTSIDE, [rule("deny")]),
    "a signature as you want it": (lambda s: approved(s).passes(), None, []),
    "a review by your reviewer": (reviewed, None, []),
    "a review by someone else": (reviewed, OUTSIDE, [rule("review", FINANCE)]),
    "a review where you want none": (reviewed, None, [rule("act")]),
    "a review by a key since revoked": (reviewed, OUTSIDE, [revoked(4, "support")]),
    "a review by a key revoked later": (reviewed, None, [revoked(5, "support")]),
    "a review within your expiry": (reviewed, None, [rule("review", 'expires = "1h"')]),
    "a review's no by someone else": (
        lambda s: s.ask(name="notify").no("support").decide("support", verdict="reject"),
        OUTSIDE,
        [rule("review", FINANCE)],
    ),
    "a no by someone without your role": (lambda s: s.ask().no(), OUTSIDE, NO_ROLE),
    "a no by someone with a role in one of yours": (lambda s: s.ask().no(), None, NO_ROLE, []),
    "a yes that was never used": (approved, None, [rule("deny")]),
    "a key revoked after the pass": (lambda s: approved(s).passes(), None, [revoked(5)]),
    "a signer without your role": (
        lambda s: approved(s).passes(),
        OUTSIDE,
        [rule("halt", 'roles = ["support"]')],
    ),
    "a signer whom one of yours lacks": (
        lambda s: approved(s).passes(),
        None,
        [("approvers.finance-lead", "approvers.other")],
        [],
    ),
    "a signer whom only your file of keys has": (
        lambda s: approved(s).passes(),
        OUTSIDE,
        [("approvers.finance-lead", "approvers.other")],
        [""],
    ),
    "a person of yours with no name or role": (
        lambda s: approved(s).passes(),
        None,
        [("[approvers.finance-deputy]", "[approvers.new]\n[approvers.finance-deputy]")],
    ),
    "less than your quorum": (
        lambda s: approved(s).passes(),
        OUTSIDE,
        [rule("halt", FINANCE + "quorum = 2")],
    ),
    "within your expiry": (
        lambda s: approved(s).passes(),
        None,
        [rule("halt", FINANCE + 'expires = "181s"')],
    ),
    "at your expiry": (
        lambda s: approved(s).passes(),
        OUTSIDE,
        [rule("halt", FINANCE + 'expires = "3m"')],
    ),
    "a key revoked before the pass": (lambda s: approved(s).passes(), OUTSIDE, [revoked(4)]),
    "an erasure that the recorded rule settles": (
        lambda s: s.under(BY_EMAIL).ask(more=EMAIL).erase("email"),
        None,
        [BY_EMAIL],
    ),
    "an erasure that leaves a rule of yours open": (
        lambda s: s.under(LOOSE).ask(more=EMAIL).erase("email"),
        OUTSIDE,
        [BY_EMAIL],
    ),
}


@pytest.mark.parametrize("name", FINDINGS)
def test_both_find_what_a_person_should_look_at(said, name):
    write, code, *yours = FINDINGS[name]
    sheet, package, export = said(write, *yours)
    assert package[:2] == export[:2]
    assert package.unevaluated == export.unevaluated
    expected = {(code, "t", sheet.requests[-1]["request"])} if code else set()
    assert (export.problems, {found[:3] for found in export.findings}) == ([], expected)


@pytest.mark.parametrize(
    ("kind", "fields", "codes"),
    [
        ("adopted", {}, ["unrecorded_steps"]),
        ("adopted", {"trimmed": True}, []),
        ("adopted", {"altered": True}, ["altered_state"]),
        ("run", {"run": "r", "rolled_back": "c"}, ["rolled_back"]),
        ("erased", {"values": [], "unverified": True}, ["erased_unverified"]),
    ],
)
def test_damage_that_a_row_admits_is_found(said, kind, fields, codes):
    def write(sheet):
        sheet.add("adopted").add("checkpoint", checkpoint="c").add("end")
        sheet.add(kind, **fields).add("end")

    _, package, export = said(write)
    assert package[:2] == export[:2]
    assert (export.problems, [code for code, *_ in export.findings]) == ([], codes)


def test_only_a_checkpoint_before_it_makes_an_adoption_a_second_one(said):
    assert [each[:2] for each in said(lambda s: s.add("end").add("adopted"))[1:]] == [([], [])] * 2


def test_another_spelling_of_a_rejected_amount_is_the_same_action(said, monkeypatch):
    def write(sheet):
        rejected(sheet)
        monkeypatch.setattr(sheets, "canonical", lambda x: canonical(x).replace("400]", "400.0]"))
        sheet.ask().passes()

    for each in said(write)[1:]:
        assert (each.problems, [code for code, *_ in each.findings]) == ([], [AFTER_NO])


def test_a_no_that_a_later_decision_sets_aside_is_found(said):
    def write(sheet):
        """The first release passed so. Today's gate then stops the retry."""
        sheet.ask().no("lead_spare").under(*MOVED).sign().decide("lead").passes().stop()

    for each in said(write)[1:]:
        assert [code for code, *_ in each.findings] == ["reopened_rejection", AFTER_NO]
        assert each.problems == []


def test_a_reviewer_is_held_to_the_roles_of_your_halt_rule(said):
    for each in said(reviewed, [rule("halt", FINANCE)])[1:]:
        assert any(text.startswith("support-lead signed") for *_, text in each.findings)


@pytest.mark.parametrize(
    "change",
    [
        ("Finance lead", "The director"),
        ("[approvers.finance-deputy]", "[approvers.ceo]"),
        ('name = "Support lead"\nroles = [', 'name = "Support lead"\nroles = ["finance", '),
    ],
    ids=["a name", "a person", "a role"],
)
@pytest.mark.parametrize("where", ["request", "receipt"])
def test_people_whom_the_log_describes_otherwise_than_you_are_counted(said, change, where):
    def write(sheet):
        if where == "request":
            sheet.under(change).ask().under().sign()
        else:
            sheet.ask().under(change).sign()

    assert [each.counts["other people"] for each in said(write, [])[1:]] == [1, 1]
    assert [each.counts["other people"] for each in said(write, [], [change])[1:]] == [0, 0]
    assert [each.counts["other people"] for each in said(write)[1:]] == [0, 0]


def test_a_person_without_a_name_goes_by_their_id(said):
    nameless = 'name = "Finance lead"', ""
    _, *both = said(lambda s: s.under(nameless).ask(), [nameless])
    assert [each.counts["other people"] for each in both] == [0, 0]


def test_no_finding_takes_the_place_of_an_earlier_one(said):
    def write(sheet):
        for _ in range(2):
            reviewed(sheet.under(LOOSE).ask())
            sheet.ask().erase("context")

    _, package, export = said(write, [rule("review", FINANCE, action="notify")])
    assert package.findings == export.findings
    assert len({request for _, _, request, _ in export.findings}) == 6


def test_each_signer_without_your_role_is_named(said):
    _, package, export = said(lambda s: s.ask().sign().ask().sign(), NO_ROLE)
    assert package.findings == export.findings
    assert [text.split()[0] for *_, text in export.findings] == ["finance-lead"] * 2


def test_each_signature_by_a_key_that_you_have_revoked_since_is_counted(said):
    for each in said(lambda s: approved(approved(s)), [revoked(50)])[1:]:
        assert each.counts["revoked keys"] == 2


def test_a_passkey_that_your_policy_has_no_site_for_is_not_yours(said):
    def write(sheet):
        passkey = Passkey()
        site = f'[passkeys]\nrelying_party = "{RELYING_PARTY}"\norigins = ["{ORIGIN}"]\n'
        enrolled = 'name = "Finance lead"', f'passkeys = ["{passkey.public}"]'
        sheet.under(site + RULES, enrolled).ask().sign(passkey)

    assert [each.problems for each in said(write)[1:]] == [[], []]
    for [(_, text)] in (each.problems for each in said(write, [])[1:]):
        assert text.count("your") == 1


@pytest.mark.parametrize(
    ("path", "unknown"),
    [
        ("to.1", False),
        ("to.01", False),
        ("to.2", True),
        ("to.x", True),
        ("map.0", False),
        ("map.00", True),
    ],
)
def test_a_condition_is_evaluated_if_a_proven_leaf_stands_at_its_path(said, path, unknown):
    def write(sheet):
        sheet.ask(more={"to": [1, 2], "map": {"0": 1}} | EMAIL).erase("email")

    for each in said(write, [rule("act", f'when."{path}".eq = 1')])[1:]:
        assert len(each.unevaluated) == unknown


@pytest.mark.parametrize(
    ("terms", "to", "possible"),
    [
        ('when."to.*".eq = 1', [1, 1], "first mine denial"),
        ('when."to.*".eq = 1', [1, 2], "mine denial"),
        ('when."to.*".eq = 1', [1, "a"], "denial"),
        ('when."to.*".eq = 1', [], "mine denial"),
        ('when."to.*.*".eq = 1', [[1], []], "mine denial"),
        ('when."to.*.a".eq = 1', {"a": 1}, "denial"),
        ('when."to.*".exists = false', {"a": 1}, "mine denial"),
        ("when.to.eq = 1", {"a": 1}, "denial"),
        ("when.to.a.eq = 1", {"a": 1}, "first"),
        ("when.to.eq = 1\nwhen.email.eq = 1", "a", "denial"),
        ("when.to.eq = 1\nwhen.email.exists = true", "a", "mine denial"),
        ('limits = [{ sum = "to", max = 1 }]', "a", "denial"),
        ('when.amount.lt = 1\nlimits = [{ sum = "to", max = 1 }]', "a", "mine"),
    ],
)
def test_beside_an_erasure_a_request_has_a_rule_that_the_rest_allows(said, terms, to, possible):
    def write(sheet):
        denial = (
            sheet.under(rule("act", terms, "first") + rule("act")).policy.rules[0].as_match("?")
        )
        sheet.ask(more={"to": to} | EMAIL, rule=denial if name == "denial" else name).erase("email")

    for name in ("first", "mine", "denial"):
        assert [not each.problems for each in said(write)[1:]] == [name in possible] * 2, name


def test_a_no_is_not_a_signature_that_your_rule_asks_for(said):
    yours = rule("halt", 'roles = ["support"]')
    for each in said(lambda s: s.ask(name="notify").no("support").passes(), [yours])[1:]:
        assert {code for code, *_ in each.findings} == {AFTER_NO, OUTSIDE}


@pytest.mark.parametrize(
    ("write", "counts"),
    [
        (lambda s: approved(approved(s).passes(), by="a"), {"signatures": 2}),
        (lambda s: twice(s).passes(3, idempotent=True), {"signatures": 1, "repeated passes": 2}),
        (lambda s: s.ask(20).passes().passes(2), {}),
        (lambda s: s.ask().ask().erase_all().ask(), {"erased requests": 2}),
        (lambda s: s.ask(by=["a", "b [erased]"]).sign(), {"signatures": 1, "unknown askers": 1}),
        (
            lambda s: s.ask(HUGE, by="ab").sign().sign("deputy").erase("asked_by"),
            {"signatures": 2, "unknown askers": 2},
        ),
    ],
)
def test_what_rests_on_the_logs_word_is_counted(said, write, counts):
    names = "signatures", "repeated passes", "erased requests", "unknown askers"
    for each in said(write)[1:]:
        assert {name: each.counts[name] for name in names if each.counts[name]} == counts


def test_requests_under_a_policy_that_is_not_yours_are_counted(said):
    def write(sheet):
        sheet.ask(20).under(LOOSE).ask(20).ask(20).ask(name="other")

    _, package, export = said(write, [])
    assert (package.counts, export.counts["other rules"]) == ({"requests": 4, "other policy": 3}, 2)
    _, package, export = said(write)
    assert (package.counts, export.counts["other rules"]) == ({"requests": 4}, 0)


def test_a_denial_of_what_your_rule_cannot_judge_is_under_your_rule(said):
    assert said(lambda s: s.ask("much"), [])[2].counts["other rules"] == 0


def test_each_condition_that_could_not_be_evaluated_is_named(said):
    def write(sheet):
        sheet.under(BY_EMAIL).ask(more=EMAIL).ask(more=EMAIL).erase("email")

    for each in said(write, [BY_NOTE])[1:]:
        assert each.unevaluated == [f"request {1:032} of thread 't' (email, note)"]


@pytest.mark.parametrize(
    ("write", "codes"),
    [
        (lambda s: s.ask().withhold("amount"), ["withheld_field"]),
        (lambda s: s.ask().withhold("context"), []),
        (
            lambda s: s.under(BY_EMAIL).ask(more=EMAIL).withhold("email").withhold("context"),
            ["withheld_field"],
        ),
        (lambda s: s.under(BY_EMAIL).ask(more=EMAIL).withhold("email"), []),
        (lambda s: s.ask(20, personal=["amount"]).withhold("amount"), ["withheld_field"]),
        (lambda s: s.ask().withhold("amount").erase("context"), [ERASED, "withheld_field"]),
    ],
)
def test_withholding_is_a_finding_only_where_a_rule_may_turn_on_it(said, write, codes):
    export = said(write)[2]
    assert (export.problems, [code for code, *_ in export.findings]) == ([], codes)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda s: s.ask().withhold("amount", 20), "poses as a whole one"),
        (lambda s: s.ask().erase("amount", 20), "marks no gap"),
        (lambda s: s.ask().erase("amount", ["[erased]"]), "is not a leaf"),
        (lambda s: s.ask().erase("amount", path=["history"]), "out of its place"),
        (lambda s: s.ask(policy="2" * 64), "policy is missing"),
        (lambda s: s.ask(request="2" * 32), "that of another request"),
        (lambda s: s.add("request", request="x", header={"id": "x"}, fields=[]), "id is malformed"),
        (lambda s: s.ask().ask(request="0" * 32), "id is used twice"),
        (lambda s: s.ask(fields=[{"$other": "2" * 64}]), "is no reference"),
        (lambda s: s.ask().passes(request="2" * 32), "that the thread lacks"),
        (lambda s: s.ask().note("replaced", by="2" * 32), "does not follow"),
        (lambda s: s.add("end", time="2030"), "time is malformed"),
        (lambda s: s.add("end", error={"$ref": "2" * 64}), "neither erased nor"),
        (lambda s: s.add("end", error=s.value({"$ref": "2" * 64})), "neither erased nor"),
        (lambda s: s.add("run", run="r").add("run", run="r"), "id is used twice"),
        (lambda s: s.ask().declare(names="refund"), "names are malformed"),
        (lambda s: s.add("end", error=s.value({"$cat": [s.value([1])] * 2})), "same part twice"),
        (lambda s: s.add("unhold"), "was not set"),
        (lambda s: s.ask().add("hold").erase("amount"), "under a legal hold"),
    ],
)
def test_an_export_is_refused_for_what_its_rows_and_values_may_not_be(
    keys, tmp_path, write, message
):
    [(_, text)] = write(Sheet(keys)).by_export(tmp_path).problems
    assert message in text


def test_only_a_receipt_puts_a_file_among_the_signatures(keys):
    sheet = Sheet(keys).ask().sign()
    parts = {part: sheet.rows[-1].fields[part] for part in ("statement", "signature")}
    names = dict(sheet.ask(HUGE).note("refused", **parts).thread().files())
    assert sorted(names) == [f"{0:032}-2.json", f"{0:032}-2.json.sig"]


KEYLESS = ('keys = ["<lead>", "<lead_spare>"]', ""), ('keys = ["<deputy>"]', "")
ALL_REVOKED = [(KEYLESS[0][0], f'revoked = [{{ key = "<stranger>", at = {at(1)} }}]')]


@pytest.mark.parametrize(
    ("write", "yours", "codes"),
    [
        (lambda s: approved(s).passes(), [[NO_LEAD], NO_ROLE], [OUTSIDE] * 2),
        (lambda s: approved(s).passes(), [[NO_LEAD], [""]], []),
        (lambda s: approved(s).passes(), [ALL_REVOKED, NO_ROLE], [OUTSIDE] * 2),
        (lambda s: approved(s).passes(), [KEYLESS, NO_ROLE], []),
        (
            lambda s: s.ask().sign(time=at(50)).decide("lead").passes(),
            [[rule("halt", FINANCE + 'expires = "9m"')]],
            [OUTSIDE],
        ),
        (
            lambda s: s.ask().sign(time=at(12)).decide("lead").passes(),
            [[rule("halt", FINANCE + 'expires = "9m"')]],
            [],
        ),
    ],
    ids=[
        "a key and a role",
        "a file of keys",
        "revoked",
        "only rules",
        "dated back",
        "another clock",
    ],
)
def test_one_policy_must_allow_the_whole_approval(said, write, yours, codes):
    for each in said(write, *yours)[1:]:
        assert (each.problems, [code for code, *_ in each.findings]) == ([], codes)


def test_a_policy_that_gives_a_person_only_a_passkey_lends_no_role_to_their_key(said):
    site = f'[passkeys]\nrelying_party = "{RELYING_PARTY}"\norigins = ["{ORIGIN}"]\n'
    yours = [site + RULES, (KEYLESS[0][0], f'passkeys = ["{Passkey().public}"]')]
    for each in said(lambda s: approved(s).passes(), yours, NO_ROLE)[1:]:
        assert (each.problems, [code for code, *_ in each.findings]) == ([], [OUTSIDE] * 2)
