"""The guard: whether a receipt counts, and whether a gate may go on.

*Admit* holds a receipt against the stored request, and needs no graph:

1. The signature is good, and its maker was present and verified.
2. It is for this request's digest.
3. The request still takes receipts.
4. The request has not expired.
5. The key belongs to an approver with a role that the rule asks for.
6. That approver did not ask for the action or edit it.

*Pass* runs in the node, with the action and the policy as they are now:

7. The action, context and alternatives still give the request's digest.
8. The same rule still matches, and the request has not expired.
9. Enough different people approved, by steps 1, 2, 5 and 6 again, and nobody rejected.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.receipt import Signed
from langgraph_evidence.approval.request import Request, dotted, walk
from langgraph_evidence.approval.rule import Match
from langgraph_evidence.errors import EvidenceError, ReceiptRefused
from langgraph_evidence.record.canonical import Json, canonical
from langgraph_evidence.record.rows import Row


@dataclass(frozen=True)
class Tally:
    """Who signed, and what that comes to."""

    verdict: str | None
    signers: Mapping[str, Row]
    """The receipts behind the verdict or, while there is none, the approvals so far."""
    refusal: ReceiptRefused | None = None
    """Why a receipt that was admitted no longer counts."""


def signed(row: Row) -> Signed:
    return Signed.model_validate({part: row.fields[part] for part in ("statement", "signature")})


def signer(
    receipt: Signed, case: Case, asked_by: Collection[str], policy: Policy, at: str | None = None
) -> str:
    """The approver whose valid signature this is. `at` is for judging a receipt of the past."""
    key = receipt.check(policy)  # Step 1.
    if (receipt.statement.request, receipt.statement.digest) != (case.id, case.digest):  # Step 2.
        raise ReceiptRefused(
            "action_changed", f"what was signed is not request {case.id} as it is recorded"
        )
    roles = case.header.rule.roles
    if (person := policy.holder(key, at)) is None:  # Step 5.
        raise ReceiptRefused("not_authorized", "the key is not in the policy, or is revoked")
    if roles and not set(roles) & set(policy.approvers[person].roles):
        raise ReceiptRefused("not_authorized", f"{person} lacks the role {' or '.join(roles)}")
    if person in asked_by:  # Step 6.
        raise ReceiptRefused(
            "self_approval", f"{person} asked for or edited this action; someone else must sign"
        )
    return person


def admit(receipt: Signed, case: Case, asked_by: Collection[str], policy: Policy, now: str) -> str:
    """The approver, if the receipt may be filed or is filed and not yet used."""
    if case.header.rule.band not in ("halt", "review"):
        raise ReceiptRefused("already_decided", f"a rule decided request {case.id}, not a person")
    person = signer(receipt, case, asked_by, policy)
    filed = is_filed(receipt, case)
    if filed and case.status == "used":  # Step 3.
        raise ReceiptRefused("already_used", f"request {case.id} was used; nothing ran again")
    if case.status in ("replaced", "withdrawn"):
        raise closure(case)
    if case.status == "used" or (not filed and tally(case, asked_by, policy).verdict):
        raise ReceiptRefused("already_decided", f"request {case.id} was decided already")
    if case.expired(now):  # Step 4.
        raise _expired(case)
    return person


def is_filed(receipt: Signed, case: Case) -> bool:
    return any(
        (known.statement, known.signature) == (receipt.statement, receipt.signature)
        for known in map(signed, case.receipts)
    )


def closure(case: Case) -> ReceiptRefused:
    """The answer to a receipt for a request that is closed."""
    fields = case.closed.fields if case.closed else {}
    if "by" in fields:
        return ReceiptRefused(
            fields["code"], f"request {case.id} was replaced; sign request {fields['by']} to go on"
        )
    why = fields.get("why", "the thread went on")
    return ReceiptRefused("withdrawn", f"request {case.id} was withdrawn ({why}); nothing ran")


def tally(case: Case, asked_by: Collection[str], policy: Policy) -> Tally:
    """Step 9."""
    approvals: dict[str, Row] = {}
    refusal = None
    for row in case.receipts:
        try:
            person = signer(receipt := signed(row), case, asked_by, policy)
        except ReceiptRefused as refused:
            refusal = refused
            continue
        if receipt.statement.verdict != "approve":
            return Tally(receipt.statement.verdict, {person: row})
        approvals.setdefault(person, row)
    enough = len(approvals) >= case.header.rule.quorum
    return Tally("approve" if enough else None, approvals, refusal)


def outdated(
    case: Case, stored: Request, now: Mapping[str, Json], rule: Match, time: str
) -> ReceiptRefused | None:
    """Steps 7 and 8: why the request does not stand for the call that is being made now."""
    try:
        same = replace(stored, sections={**stored.sections, **now}).digest == case.digest
    except EvidenceError:  # A field that the request does not have, or one that was erased.
        same = False
    if not same:
        return ReceiptRefused("action_changed", difference(stored.sections, now))
    if rule != case.header.rule:
        return ReceiptRefused("rule_changed", "the rule for this action changed")
    return _expired(case) if case.expired(time) else None


def _expired(case: Case) -> ReceiptRefused:
    return ReceiptRefused("expired", f"request {case.id} expired at {case.header.expires}")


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
