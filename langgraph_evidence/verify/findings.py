"""What is consistent in a thread's requests, and still needs a person to look at it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from fnmatch import fnmatchcase
from functools import cached_property

from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.request import SECTIONS, Path
from langgraph_evidence.approval.rule import Match
from langgraph_evidence.record.canonical import canonical, timestamp
from langgraph_evidence.record.rows import Row
from langgraph_evidence.verify.conditions import Possible, possible
from langgraph_evidence.verify.remainders import Field
from langgraph_evidence.verify.report import Finding


@dataclass
class Asked:
    """A request with its fields, as far as its thread has been checked."""

    case: Case
    fields: Sequence[Field]
    replaces: Asked | None
    noes: list[tuple[str, list[str]]] = field(default_factory=list)
    """Each as a `decision` row would have it: the verdict, and who gave it."""

    @cached_property
    def askers(self) -> list[str]:
        return [each.leaf for each in self.fields if each.proven and each.path[0] == "asked_by"]

    @cached_property
    def action(self) -> dict[Path, str]:
        """Its proven leaves."""
        leaves = (each for each in self.fields if each.proven and each.path[0] == "action")
        return {each.path: canonical(each.leaf) for each in leaves}

    @cached_property
    def whole(self) -> bool:
        return all(each.proven for each in self.fields)

    def under(self, policy: Policy) -> Possible:
        return possible(policy, self.case.header.name, self.fields)

    def finding(self, code: str, message: str) -> Finding:
        return Finding(code, self.case.opened.thread, self.case.id, message)


def same_rule(one: Match, other: Match) -> bool:
    """`why` only puts a denial into words, and those depend on fields that may be gone."""
    return one.model_copy(update={"why": other.why}) == other


def erased_fields(asked: Asked, logged: Policy, yours: Sequence[Policy]) -> list[Finding]:
    # A policy that nobody approved could call the amount personal.
    agreed = not yours or logged.personal <= set().union(*(policy.personal for policy in yours))
    count, past_context = 0, False
    for each in asked.fields:
        past_context |= each.proven and each.path[0] in SECTIONS[2:]
        # Who asked, and the reasons in the history, are about people. Only a proven field before
        # it shows that this one really stood so far back.
        of_people = past_context and each.path[:1] in (("asked_by",), ("history",))
        count += each.erased and not (of_people or (each.personal and agreed))
    # No signature covers the row's word that a field is personal, so the rules are asked too.
    if not count and all(each.proven or each.erased for each in asked.fields):
        lacking = (_lacking(asked, policy) for policy in yours or [logged])
        count = min((len(paths) for paths in lacking if paths is not None), default=0)
    message = f"{count} signed field(s) that are not personal were erased"
    return [asked.finding("erased_field", message)] if count else []


def _lacking(asked: Asked, policy: Policy) -> set[str] | None:
    """The fields, unproven and not personal, that the action must have had to get its rule.

    A condition on an absent field denies. None if this policy cannot have given that rule.
    """
    header, (rules, unknown) = asked.case.header, asked.under(policy)
    if header.rule.band == "deny" or not any(same_rule(each, header.rule) for each in rules):
        return None
    tried = policy.rules[: [rule.name for rule in policy.rules].index(header.rule.name or "") + 1]
    paths = {path for rule in tried if fnmatchcase(header.name, rule.action) for path in rule.when}
    return {path for path in paths & unknown if policy.personal.isdisjoint(path.split("."))}


def after_rejection(
    asked: Asked, rejected: Sequence[Asked], checkpoints: Sequence[Row]
) -> list[Finding]:
    """For a request that passes now. `rejected` are those of its name that a person said no to."""
    if asked.case.header.rule.band == "halt":
        # People can sign anew for what was rejected. Only a no in a later step outranks them.
        later = [old for old in rejected if old.case.receipts[-1].seq > asked.case.opened.seq]
        left = later and asked.case.left_at(checkpoints)
        rejected = [old for old in later if left and old.case.receipts[-1].seq > left]
    if not (which := asked.case.id if asked.noes else _overridden(asked, rejected)):
        return []
    message = f"the action was let through after a person said no to request {which}"
    return [asked.finding("passed_after_rejection", message)]


def _overridden(asked: Asked, rejected: Sequence[Asked]) -> str | None:
    for old in rejected:
        shared = old.action.keys() & asked.action.keys()
        if old.whole and asked.whole:
            if old.action == asked.action:
                return old.case.id
        elif all(old.action[path] == asked.action[path] for path in shared):
            return f"{old.case.id}, which is the same in all that is disclosed"
    earlier = None if asked.case.header.rule.band == "halt" else asked.replaces
    while earlier and not earlier.noes:
        earlier = earlier.replaces
    return earlier.case.id if earlier else None


def without_role(asked: Asked, yours: Sequence[Policy], person: str) -> list[Finding]:
    """A no, or a yes that is never used, has no pass at which `outside` would weigh it."""
    recorded = asked.case.header.rule

    def entitled(policy: Policy) -> bool:
        # Whoever wrote the log chose the recorded rule, so yours counts wherever it names roles.
        # An action that was held waits for people even where your rule asks only for a review.
        rules = [rule for rule in asked.under(policy).rules if rule.band in ("halt", recorded.band)]
        wanted = {role for rule in rules for role in rule.roles}
        held = policy.approvers[person].roles if person in policy.approvers else ()
        return not (wanted or set(recorded.roles)).isdisjoint(held)

    if not yours or any(map(entitled, yours)):
        return []
    message = f"{person} signed, and no policy of yours gives them a role for this action"
    return [asked.finding("outside_policy", message)]


def outside(
    asked: Asked,
    yours: Sequence[Policy],
    approvers: Collection[str],
    time: str,
    reviewed: bool = False,
) -> list[Finding]:
    """Unless one of your policies would have let the action through then, with these approvers.

    Once it is said to be `reviewed`, a `review` rule needs its signatures too.
    """
    header = asked.case.header

    def lets_through(rule: Match, policy: Policy) -> bool:
        if rule.band != "halt" and not (reviewed and rule.band == "review"):
            return rule.band == "act" or (rule.band == "review" and header.rule.band != "act")
        people = [policy.approvers[person] for person in approvers if person in policy.approvers]
        if sum(not set(rule.roles).isdisjoint(person.roles) for person in people) < rule.quorum:
            return False
        span = rule.expires and timedelta(seconds=rule.expires)
        return not span or time < timestamp(datetime.fromisoformat(header.created) + span)

    def allows(policy: Policy) -> bool:
        rules = asked.under(policy).rules
        # Where an erasure leaves several rules possible, the recorded one may settle it.
        recorded = [rule for rule in rules if same_rule(rule, header.rule)]
        return all(lets_through(rule, policy) for rule in recorded or rules)

    if not yours or any(map(allows, yours)):
        return []
    message = (
        f"{header.name!r} was let through under rule {header.rule.name!r} of policy "
        f"{asked.case.opened.policy[:12]}; no policy of yours is shown to allow it as "
        "it was"
    )
    return [asked.finding("outside_policy", message)]
