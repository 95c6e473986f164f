"""Checking that a correction changes only what its rule allows, and got the signers it needs."""

from __future__ import annotations

from langgraph_evidence.approval import correction
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.rule import Match
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import canonical
from langgraph_evidence.store.read import Values
from langgraph_evidence.verify.findings import Asked
from langgraph_evidence.verify.remainders import fields_of
from langgraph_evidence.verify.report import Finding, need

_OVERREACH = "its correction changes what its rule does not let an approver change"
_UNCHECKED = "its correction changes a field that is not shown, and does not seem to be editable"


def corrected(
    asked: Asked, row: kinds.Receipt, values: Values, opening: Policy, policy: Policy
) -> Asked:
    """The request as this receipt corrects it. The policies are those of the two rows."""
    case, rule = asked.case, asked.case.header.rule
    need(case.can_be_corrected, "it corrects a request that takes no correction")
    need(case.fits(row), "the corrected fields do not give the digest that was signed")
    fields = fields_of(row, values, opening.personal)
    changed = [at for at, tag in enumerate(row.leaves) if tag != case.leaves[at]]
    need(changed, "its correction changes nothing")
    for old, new in ((asked.fields[at], fields[at]) for at in changed):
        need(old.personal == new.personal, _OVERREACH)
        if shown := [each for each in (old, new) if each.proven]:
            path, before, after = shown[0].path, shown[0].leaf, shown[-1].leaf
            in_place = path == shown[-1].path and path[0] == "action"
            need(in_place and not correction.fault_of(rule, path[1:], before, after), _OVERREACH)
    now = Asked(case, fields, asked.replaces, asked.rejections, asked.proposed or asked)
    also = Match.model_validate(row.also) if row.also is not None else None
    as_written = also is None or canonical(also.model_dump(mode="json")) == canonical(row.also)
    allowed = (each for each in now.under(policy).rules if each.band != "deny")
    fits = also in (correction.further_rule(rule, each) for each in allowed)
    need(as_written and fits, "the logged policy asks for more for the corrected action")
    return now


def unchecked(before: Asked, after: Asked, row: kinds.Receipt) -> list[Finding]:
    """If neither form of a changed field is proven, only its unproven path is left to go by."""
    case, found = before.case, []
    for old, new, was, now in zip(
        before.fields, after.fields, case.leaves, row.leaves, strict=True
    ):
        if was != now and not (old.proven or new.proven):
            in_place = old.path == new.path and old.path[:1] == ("action",)
            if not (in_place and correction.is_editable(case.header.rule, old.path[1:], False)):
                found.append(after.finding("unchecked_correction", _UNCHECKED))
    return found
