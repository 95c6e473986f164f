"""The guard's first half: whether a receipt counts, and what a request's receipts come to.

It needs no graph, so the command line and the console use it too. `ruling` has the second half.

1. The signature is good, and its maker was present and verified.
2. It is for this request's digest.
3. The request still takes receipts.
4. The request has not expired. A no is taken later too: it can only stop the action.
5. The key belongs to an approver with a role that the rule asks for, or had escalated to.
6. That approver did not ask for the action or edit it.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

from pydantic import ValidationError

from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.receipt import Signed
from langgraph_evidence.approval.request import Request, dotted, walk
from langgraph_evidence.approval.rule import Match
from langgraph_evidence.errors import Code, ReceiptRefused
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import ERASED, SKEW, Json, canonical, later

_NEVER = "~"  # It sorts after every time.
NO = ("reject", "request_changes")


@dataclass(frozen=True)
class Facts:
    """All that the guard decides from: a request's rows, its fields, and `policies_needed`."""

    case: Case
    request: Request
    logged: Mapping[str, Policy]
    damaged: bool = False
    """A field is gone or was changed, and no erasure accounts for that."""
    now: str = _NEVER
    """When the rows were read. A row that is dated later brings no escalation forward."""
    before_correction: Request | None = None

    @property
    def proposed(self) -> Request:
        """As the gate opened it. `request` is as it stands now, perhaps corrected."""
        return self.before_correction or self.request

    @property
    def action(self) -> Json:
        """As the node brought it."""
        return self.proposed.sections["action"]

    @property
    def signed_action(self) -> Json:
        return self.request.sections["action"]

    @property
    def partly_erased(self) -> bool:
        return ERASED in canonical([self.action, self.before_correction and self.signed_action])

    @property
    def all_proven(self) -> bool:
        """Otherwise the action may have had more: a remainder can claim any place."""
        counts = {len(self.request.salts), len(self.proposed.salts), len(self.case.fields)}
        return len(counts) == 1

    @property
    def asked_by(self) -> list[str]:
        return asked_by(self.proposed)


@dataclass(frozen=True)
class Tally:
    """Who signed, and what that comes to."""

    verdict: str | None
    signers: Mapping[str, kinds.Receipt] = field(default_factory=dict)
    """The receipts behind the verdict or, while there is none, the approvals so far."""
    refusal: ReceiptRefused | None = None
    """Why a receipt that was admitted no longer counts."""
    policy: Policy | None = None
    """The policy that a no was admitted under."""


def asked_by(request: Request) -> list[str]:
    askers = request.sections["asked_by"]
    return askers if isinstance(askers, list) else []


def policies_needed(case: Case) -> set[str]:
    """The logged policies under which a no, a correction or a pass with a result is judged."""
    opening = [case.opened.policy] if case.result or case.corrections else []
    return {str(policy) for policy in (*opening, *(row.policy for row in _objections(case)))}


def _objections(case: Case) -> list[kinds.Receipt]:
    found = []
    for row in case.receipts:
        with suppress(ReceiptRefused):
            found += [row] * (signed(row).statement.verdict in NO)
    return found


@lru_cache(64)
def signed(row: kinds.Receipt) -> Signed:
    parts = {part: row.fields.get(part) for part in ("statement", "signature")}
    try:
        return Signed.model_validate(parts)
    except ValidationError:
        raise ReceiptRefused("not_a_receipt", f"row {row.seq} holds no signed statement") from None


def signer(
    receipt: Signed,
    case: Case,
    asked_by: Collection[str],
    policy: Policy,
    filed: str,
    at: str | None = None,
    correcting: bool = False,
) -> str:
    """The approver whose valid signature this is. `at` is for judging a key of the past.

    If the receipt is `correcting` the request, the caller compares its digest with the correction.
    """
    key, said = receipt.check(policy), receipt.statement  # Step 1.
    if said.request != case.id or not (correcting or said.digest == case.digest):  # Step 2.
        since = "; an approver has corrected it, so look at it again" * bool(case.corrections)
        raise ReceiptRefused(
            "action_changed", f"what was signed is not request {case.id} as it is recorded{since}"
        )
    rules = case.rules[: 1 if correcting else None]
    roles = sorted({role for rule in rules for role in roles_for(rule, case, said.time, filed)})
    if (person := policy.holder(key, at)) is None:  # Step 5.
        raise ReceiptRefused("not_authorized", "the key is not in the policy, or is revoked")
    if roles and not set(roles) & set(policy.approvers[person].roles):
        raise ReceiptRefused("not_authorized", f"{person} lacks the role {' or '.join(roles)}")
    if person in asked_by:  # Step 6.
        raise ReceiptRefused(
            "self_approval", f"{person} asked for or edited this action; someone else must sign"
        )
    return person


def roles_for(rule: Match, case: Case, signed: str, filed: str) -> set[str]:
    """Who may give a receipt. For an escalation, the signer's clock must roughly agree."""
    if rule.escalate and signed < later(case.header.created, rule.escalate.after - SKEW):
        return set(rule.roles)
    return rule.roles_at(case.header.created, filed)


def admit(receipt: Signed, facts: Facts, policy: Policy, now: str, correcting: bool = False) -> str:
    """The approver, if the receipt may be filed or is filed and not yet used."""
    case = facts.case
    if case.header.rule.band not in ("halt", "review"):
        raise ReceiptRefused("already_decided", f"a rule decided request {case.id}, not a person")
    filed, counted = filed_as(receipt, case), decide(facts, policy)
    if filed and counted.verdict in NO and filed in counted.signers.values():
        [person] = counted.signers
    else:
        time = filed.time if filed else now
        person = signer(receipt, case, facts.asked_by, policy, time, correcting=correcting)
    if case.verdict == "expired":  # Step 3.
        raise expired(case)
    if case.cancelled and not filed:
        raise ReceiptRefused("already_decided", f"request {case.id} was cancelled")
    if filed and case.status == "used":
        raise used(case)
    if case.status in ("replaced", "withdrawn"):
        raise closure(case)
    if case.status == "used" or (not filed and counted.verdict):
        raise ReceiptRefused("already_decided", f"request {case.id} was decided already")
    if case.expired(now) and receipt.statement.verdict not in NO and counted.verdict not in NO:
        raise expired(case)  # Step 4.
    return person


def filed_as(receipt: Signed, case: Case) -> kinds.Receipt | None:
    """The row that holds this receipt already."""
    parts = receipt.model_dump(mode="json", include={"statement", "signature"})
    return next((row for row in case.receipts if parts.items() <= row.fields.items()), None)


def used(case: Case) -> ReceiptRefused:
    return ReceiptRefused("already_used", f"request {case.id} was used, and cannot be used again")


def expired(case: Case) -> ReceiptRefused:
    what = f"expired at {case.deadline.time}"
    if (decision := case.decision) and decision.verdict == "approve" and not case.passes:
        what = f"was approved by {', '.join(decision.approvers)}, but {what} before it was used"
    return ReceiptRefused("expired", f"request {case.id} {what}")


def replaced(code: Code, why: str, tried: bool, by: str) -> ReceiptRefused:
    """What to tell whoever answered a request whose gate has asked again."""
    ran = "it was not run again" if tried else "this action did not run"
    return ReceiptRefused(code, f"{why}; {ran}; sign request {by} to go on")


def closure(case: Case) -> ReceiptRefused:
    """The answer to a receipt for a request that is closed."""
    if isinstance(row := case.closed, kinds.Replaced) and "by" in row.fields:
        return ReceiptRefused(
            row.code, f"request {case.id} was replaced; sign request {row.by} to go on"
        )
    why = row.why if isinstance(row, kinds.Withdrawn) else "the thread went on"
    return ReceiptRefused("withdrawn", f"request {case.id} was withdrawn ({why})")


def decide(facts: Facts, policy: Policy) -> Tally:
    """Whether a request is decided, under today's policy. The gate and every list go by this.

    An approval counts while its signer may sign. A no counts for good if it counted when it came.
    """
    for row in _objections(facts.case):
        receipt, then = signed(row), facts.logged.get(str(row.policy))
        if then is not None and then.knows(row.roster):
            with suppress(ReceiptRefused):
                then = then.as_of(row.roster)
                person = signer(receipt, facts.case, facts.asked_by, then, row.time)
                return Tally(receipt.statement.verdict, {person: row}, policy=then)
        # If it cannot be checked any more, it stands: in doubt, the action does not run. No hash in
        # its row fixes the changes of approvers, so one may have been slipped in among them since.
        if then is None or row.roster:
            return Tally(receipt.statement.verdict, {str(row.approver): row})
    if facts.case.cancelled:
        return Tally("cancelled")
    return tally(facts.case, facts.asked_by, policy, as_filed=True, now=facts.now)


def objection(facts: Facts, policy: Policy) -> Tally | None:
    """The no that decides a request, if one does. Without one, no signature is checked."""
    if _objections(facts.case) and (counted := decide(facts, policy)).verdict in NO:
        return counted
    return None


def tally(
    case: Case,
    asked_by: Collection[str],
    policy: Policy,
    at: str | None = None,
    as_filed: bool = False,
    now: str = _NEVER,
) -> Tally:
    """What the receipts come to under one policy, by steps 1, 2, 5 and 6, counted by person.

    With `as_filed`, a key that has gone to someone else since it signed counts for nobody.
    """
    approvals: dict[str, kinds.Receipt] = {}
    refusal = None
    for row in case.current_receipts:
        try:
            person = signer(receipt := signed(row), case, asked_by, policy, min(row.time, now), at)
        except ReceiptRefused as refused:
            refusal = refused
            continue
        if as_filed and person != row.approver:
            refusal = ReceiptRefused("not_authorized", f"a key that signed is now {person}'s")
            continue
        if receipt.statement.verdict != "approve":
            return Tally(receipt.statement.verdict, {person: row})
        approvals.setdefault(person, row)
    enough = not any(missing(case, approvals, policy, now))
    return Tally("approve" if enough else None, approvals, refusal)


def correctors(facts: Facts, policy: Policy) -> list[str | None]:
    """Who made each correction, or None if that does not count today: it may be made up."""

    def of(row: kinds.Receipt) -> str | None:
        with suppress(ReceiptRefused):
            filed = min(row.time, facts.now)
            person = signer(signed(row), facts.case, facts.asked_by, policy, filed, correcting=True)
            return person if person == row.approver else None
        return None

    return [*map(of, facts.case.corrections)]


def missing(
    case: Case, approvals: Mapping[str, kinds.Receipt], policy: Policy, now: str = _NEVER
) -> list[int]:
    """How many more people each of the request's rules needs. One person can count for both."""

    def counts(rule: Match, person: str, row: kinds.Receipt) -> bool:
        roles = roles_for(rule, case, row.statement["time"], min(row.time, now))
        return not roles or not roles.isdisjoint(policy.approvers[person].roles)

    signed = [sum(counts(rule, *each) for each in approvals.items()) for rule in case.rules]
    return [max(max(rule.quorum, 1) - n, 0) for rule, n in zip(case.rules, signed, strict=True)]


def difference(old: Mapping[str, Json], new: Mapping[str, Json]) -> str:
    """Names the fields that differ. Only numbers are quoted: text may be personal."""
    before = dict(walk({name: old[name] for name in new}))
    after = dict(walk(dict(new)))
    changes = []
    for path in before | after:
        name = dotted(path).removeprefix("action.")
        if path not in before or path not in after:
            changes.append(f"{name} was {'added' if path in after else 'removed'}")
        elif canonical(was := before[path]) != canonical(now := after[path]):
            numbers = all(type(value) in (int, float) for value in (was, now))
            changes.append(f"{name} changed ({was} -> {now})" if numbers else f"{name} changed")
    more = f" and {len(changes) - 10} more" if len(changes) > 10 else ""
    return ", ".join(changes[:10]) + more if changes else "part of the request was erased"
