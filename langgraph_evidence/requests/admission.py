"""Whether a receipt may be filed, and what a correction in it comes to. Nothing here writes."""

from __future__ import annotations

from typing import NamedTuple

from langgraph_evidence.approval import correction, guard
from langgraph_evidence.approval.approver import RULE
from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.guard import Facts
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.receipt import Receipt
from langgraph_evidence.approval.request import Request
from langgraph_evidence.approval.roster import THREAD, Enrol, wish_of
from langgraph_evidence.approval.rule import Match
from langgraph_evidence.errors import EvidenceError, ReceiptRefused
from langgraph_evidence.requests import meter, today
from langgraph_evidence.store import roster
from langgraph_evidence.store.backend import Backend
from langgraph_evidence.store.cipher import Cipher
from langgraph_evidence.store.ops import Op


class Admitted(NamedTuple):
    facts: Facts
    policy: Policy
    person: str
    successor: Request | None = None
    """The request as this receipt corrects it."""
    also: Match | None = None
    repeats: bool = False
    """The person's approval counts already, so this one adds nothing and is not to be filed."""


def admit(
    backend: Backend, cipher: Cipher, given: Policy | None, case: Case, receipt: Receipt, now: str
) -> Op[Admitted]:
    """Raises `ReceiptRefused`."""
    policy, facts = (
        (yield from today.policy_for(case, given)),
        (yield from today.facts(cipher, case)),
    )
    edit = None if guard.filed_as(receipt, case) else receipt.edit
    person = guard.admit(receipt, facts, policy, now, correcting=edit is not None)
    approves = receipt.statement.verdict == "approve"
    if approves and (fault := (yield from fault_of_change(case, policy))):
        raise ReceiptRefused("not_authorized", f"request {case.id} cannot be approved: {fault}")
    if edit is None:
        repeats = approves and person in guard.decide(facts, policy).signers
        return Admitted(facts, policy, person, repeats=repeats)
    successor = correction.corrected(facts.request, edit)
    if successor.digest != receipt.statement.digest:
        raise ReceiptRefused("bad_signature", "the correction is not the one that was signed")
    if not case.counted(None, {}).can_be_corrected:
        raise ReceiptRefused("already_decided", f"request {case.id} takes no correction any more")
    correction.check_whole(facts.request, case.opened.whole, edit.changes)
    name, action = case.header.name, successor.sections["action"]
    rule, over = policy.match(name, action), []
    series = (yield from meter.series_for(backend, cipher, name, False)) if rule.limits else []
    if rule.limits and not meter.uncounted(policy, name, series):  # The gate checks them again.
        used = meter.Meter(series, policy, name, action, case.opened.thread, case.opened.key)
        yield from used.read(now)
        over = used.words(rule := used.rule())
    if rule.band == "deny":
        causes = "; ".join([*over, rule.why or f"rule {rule.name!r} denies it"])
        raise ReceiptRefused("not_editable", f"the corrected action would be denied: {causes}")
    also = correction.further_rule(case.header.rule, rule)
    if (end := case.header.deadline(also).time) and now >= end:
        late = f"the corrected action falls under rule {rule.name!r}, whose time ended at {end}"
        raise ReceiptRefused("not_editable", late)
    return Admitted(facts, policy, person, successor, also)


def fault_of_change(case: Case, policy: Policy) -> Op[str | None]:
    """For a request to enrol or revoke: why an admin's approval of it would not count."""
    if case.opened.thread != THREAD or not (
        case.changes_approvers or case.header.rule.name == RULE
    ):
        return None
    people = yield from roster.now()
    if (wish := wish_of(case.opened)) is None or case.header.log != people.log:
        return "its row does not hold what it shows; run verify"
    if policy.enrolment is None or policy.enrolment.rule.as_match() != case.header.rule:
        return "the policy's [enrolment] has changed since it was asked for; ask again"
    if not isinstance(wish, Enrol):
        from_files = {*wish.keys} - people.enrolled_keys(policy, wish.approver)
        for other in {*map(policy.holder, from_files)} - {wish.approver, None}:
            return f"one of its keys is now {other}'s; ask again"
        listed = policy.as_written.approvers.get(wish.approver) if wish.leaves else None
        more = listed and {*policy.approvers[wish.approver].all_keys} & {*listed.all_keys}
        if more and not more <= {*wish.keys}:
            return f"the policy has given {wish.approver} another key since; ask again"
        return None
    if not {*wish.roles} <= {*policy.enrolment.grants}:
        return "it asks for a role that is not in grants"
    return people.fault(policy, wish, case.opened.seq)


def require_in_effect(case: Case, policy: Policy) -> Op[None]:
    """Planted rows can keep a receipt from counting, and its admin must not think that it does."""
    if case.changes_approvers and case.verdict and wish_of(case.opened):
        people = yield from roster.now()
        done = (one.request for one in people.under(policy).changes if not one.void)
        if not (case.id in done if case.verdict == "approve" else case.digest in people.rejected):
            raise EvidenceError(
                f"no gate would count this answer to request {case.id}, so nothing was filed. "
                "Run verify; until the record is sound, revoke keys in the policy file"
            )
