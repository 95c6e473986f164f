"""Findings about requests: the record is consistent, but a person should look at it.

`yours` are the policies that whoever checks has given. `logged` is the one in the log.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

from langgraph_evidence.approval import guard
from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.conditions import EVERY_ITEM, judge, names, respelt
from langgraph_evidence.approval.correction import is_editable
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.request import SECTIONS, Path, assemble
from langgraph_evidence.approval.rule import NO_MATCH, Match
from langgraph_evidence.record.canonical import SKEW, canonical, later
from langgraph_evidence.record.kinds import Receipt, Request
from langgraph_evidence.record.rows import Row
from langgraph_evidence.verify.remainders import Field
from langgraph_evidence.verify.report import Finding

_LATE = "its approval is dated in time, but a signature or an earlier row is dated after it expired"
_EARLY = "its pass or a receipt is dated before a signature that it rests on"
_MISDATED = (
    "its request is dated before an earlier row or after its pass, which moves its deadlines"
)

Way: TypeAlias = Sequence[tuple[Match, bool]]
"""Rules, of which the first whose limits hold applies, each with whether it allows the pass."""


class Possible(NamedTuple):
    rules: list[Match]
    """Each of these rules can have been the first to match."""
    unknown: set[str]
    """The paths whose conditions could not be evaluated. Each may also have denied the action."""


def possible(policy: Policy, name: str, fields: Sequence[Field]) -> Possible:
    """The rules that a policy can have given an action of which only some fields are proven."""
    proven = [(field.path, field.leaf) for field in fields if field.proven]
    action = assemble(proven)["action"]
    if len(proven) == len(fields):
        return Possible(policy.candidates(name, action), set())
    paths = [path[1:] for path, _ in proven if path[0] == "action"]
    rules, unknown = list[Match](), set[str]()
    for rule in (rule for rule in policy.all_rules if rule.names(name)):
        places = {key: _proven_places(key, paths) for key in rule.when}
        # A list may have had more items than are proven.
        hidden = {key for key in places if EVERY_ITEM in key.split(".") or not places[key]}
        known = (c._replace(path=place) for c in rule.conditions for place in places[c.path])
        unmet, unusable = judge(known, action)
        sure = not any("exists" in rule.when[key] for key in hidden)  # That is tried first.
        if not (unmet or unusable):
            sure = not hidden
            for measure in rule.measures:
                shown = tuple(path for path in measure.paths if _proven_places(path, paths))
                unusable = unusable or measure.unusable(action, shown)
                hidden.update({*measure.paths} - {*shown})
        if unusable or not unmet:
            rules.append(rule.as_match(unusable))
            if sure and not rules[-1].limits:
                break
        unknown |= hidden
    else:
        rules.append(NO_MATCH)
    return Possible([*map(policy.in_force, rules)], unknown)


def _proven_places(dotted: str, proven: Sequence[Path]) -> set[str]:
    """This path wherever a proven leaf stands at it, above it or below it, with `*` filled in."""
    keys, found = dotted.split("."), set()
    for path in proven:
        own = [
            str(step) if key == EVERY_ITEM and isinstance(step, int) else key
            for key, step in zip(keys, path, strict=False)
        ]
        for depth, (key, step) in enumerate(zip(own, path, strict=False)):
            if key == EVERY_ITEM:  # No list stands there.
                found.add(".".join([*own[:depth], *keys[depth:]]))
            if not names(key, step):
                break
        else:
            found.add(".".join([*own, *keys[len(own) :]]))
    return found


@dataclass
class Asked:
    """A request with its fields, as far as its thread has been checked."""

    case: Case
    fields: Sequence[Field]
    replaces: Asked | None
    rejections: list[tuple[str, list[str]]] = field(default_factory=list)
    """Each rejection as a `decision` row would state it: the verdict, and who gave it."""
    proposed: Asked | None = None
    """The request as it opened, if `fields` are those of a correction."""
    held_by: Asked | None = None
    """The earlier request whose stricter rule it has."""
    logged_rules: Sequence[Match] = ()
    """Those among which the logged policy's limits chose."""

    def lineage(self) -> Iterator[Asked]:
        earlier: Asked | None = self
        while earlier and (earlier := earlier.replaces):
            yield earlier

    @property
    def forms(self) -> list[Asked]:
        return [self, *filter(None, [self.proposed])]

    @cached_property
    def askers(self) -> list[str]:
        return [each.leaf for each in self.fields if each.proven and each.path[0] == "asked_by"]

    @cached_property
    def action(self) -> dict[Path, str]:
        """The action's proven leaves by path, with each number in one spelling."""
        return {each.path: canonical(respelt(each.leaf)) for each in self._of_the_action}

    @property
    def _of_the_action(self) -> list[Field]:
        return [each for each in self.fields if each.proven and each.path[0] == "action"]

    @cached_property
    def whole(self) -> bool:
        return all(each.proven for each in self.fields)

    @property
    def traits(self) -> dict[object, object]:
        """What is proven of the proposed action. No two attempts at one action differ in any."""
        asked = self.proposed or self
        paths = {"paths": {*asked.action}} if asked.whole else {}
        leaves = ((each.path, canonical(each.leaf)) for each in asked._of_the_action)
        return dict([*leaves, *paths.items(), ("name", self.case.header.name)])

    def under(self, policy: Policy) -> Possible:
        return possible(policy, self.case.header.name, self.fields)

    def finding(self, code: str, message: str) -> Finding:
        return Finding(code, self.case.opened.thread, self.case.id, message)


def same_rule(one: Match, other: Match) -> bool:
    """Ignores `why`, the wording of a denial, because it depends on fields that may be erased."""
    if one.name != other.name:
        return False
    return (one if one.why == other.why else one.model_copy(update={"why": other.why})) == other


def misdated(asked: Asked, yours: Sequence[Policy], passed: str, opened: str) -> list[Finding]:
    """For a pass on signatures. `opened` is the latest time of any row up to the request's."""
    header = asked.case.header
    named = [rule for policy in yours for rule in policy.rules if rule.names(header.name)]
    expires = asked.case.deadline.time or any(rule.expires for rule in named)
    escalates = any(rule.escalate for rule in asked.case.rules) or any(r.escalate for r in named)
    early = escalates and opened > later(header.created, SKEW)
    late = expires and header.created > later(passed, SKEW)
    return [asked.finding("misdated_request", _MISDATED)] if early or late else []


def dated_back(asked: Asked, time: str, signed: str, now: str) -> list[Finding]:
    """For the row of a pass or an approval. `signed` is the latest time that a signer gave, and
    `now` that of any row up to this one."""
    if (expires := asked.case.deadline.time) and max(now, signed) > later(expires, SKEW):
        return [asked.finding("late_approval", _LATE)]
    return [asked.finding("late_approval", _EARLY)] if signed > later(time, SKEW) else []


def erased_fields(asked: Asked, logged: Policy, yours: Sequence[Policy]) -> list[Finding]:
    # A forged policy could call the amount personal, so your policies must name the same keys.
    agreed = not yours or logged.personal <= set().union(*(policy.personal for policy in yours))
    count, past_context = 0, False
    for at, each in enumerate(asked.fields):
        past_context |= each.proven and each.path[0] in SECTIONS[2:]
        # The askers and the history are about people, and may be erased. But an erased field's
        # path is unproven, so a proven field before it must show that the action has ended.
        of_people = past_context and each.path[:1] in (("asked_by",), ("history",))
        of_people &= at >= asked.case.opened.people
        count += each.erased and not (of_people or (each.personal and agreed))
    # No signature covers the mark that a field is personal, so also see what the rules needed.
    if not count and all(each.proven or each.erased for each in asked.fields):
        count = _lacking(asked, yours or [logged])
    message = f"{count} signed field(s) that are not personal were erased"
    return [asked.finding("erased_field", message)] if count else []


def _lacking(asked: Asked, policies: Sequence[Policy]) -> int:
    """How many fields, unproven and not personal, the action must have had to get its rule.

    A condition on an absent field denies. If none of the policies can have given that rule, every
    condition counts that could not be evaluated.
    """
    header, giving, others = asked.case.header, list[int](), list[int]()
    if "deny" in (header.rule.band, header.rule.observed):
        return 0
    paths = [path[1:] for path in asked.action]
    for policy in policies:
        rules, unknown = asked.under(policy)
        gives = any(same_rule(each, header.rule) for each in rules)
        tried = policy.all_rules
        if gives:
            tried = tried[: [rule.name for rule in tried].index(header.rule.name or "") + 1]
        needed = {
            path
            for rule in tried
            if rule.names(header.name) and not any(c.test == "exists" for c in rule.conditions)
            for path in rule.when
            if path in unknown and not _proven_places(path, paths)
        }
        count = sum(policy.personal.isdisjoint(path.split(".")) for path in needed)
        (giving if gives else others).append(count)
    return min(giving or others)


def after_rejection(
    asked: Asked, rejected: Sequence[Asked], checkpoints: Iterable[Row]
) -> list[Finding]:
    """For a request that passes now. `rejected` are the rejected requests of the same gate."""
    if asked.case.header.rule.band == "halt":
        case = asked.case
        since = [old for old in rejected if old.case.receipts[-1].seq > case.opened.seq]
        left = case.left_at(checkpoints) if since else None
        rejected = [old for old in since if case.outranked_by(old.case, case.call, left)]
    if not (which := asked.case.id if asked.rejections else _overridden(asked, rejected)):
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
    while earlier and not earlier.rejections:
        earlier = earlier.replaces
    return earlier.case.id if earlier else None


def _has_role(asked: Asked, receipt: Receipt, rule: Match, policy: Policy) -> bool:
    roles = guard.roles_for(rule, asked.case, receipt.statement["time"], receipt.time)
    person = policy.approvers.get(receipt.approver)
    return person is not None and not roles.isdisjoint(person.roles)


def without_role(
    asked: Asked, yours: Sequence[Policy], receipt: Receipt, has_key: Callable[[Policy], object]
) -> list[Finding]:
    """Checks every signer's role. `outside` sees only approvals that led to a pass."""
    recorded = asked.case.header.rule

    def entitled(policy: Policy) -> bool:
        if asked.case.changes_approvers:  # Only an [enrolment] of yours says who is an admin.
            terms = policy.enrolment
            return terms is not None and _has_role(asked, receipt, terms.rule.as_match(), policy)
        # Whoever wrote the log chose the recorded rule, so prefer the roles that your rule names.
        # Where your rule names none for this band, the recorded roles count.
        rules = [rule for form in asked.forms for rule in form.under(policy).rules]
        rules += _kept(asked, yours)
        rules = [rule for rule in rules if rule.band in ("halt", recorded.band)]
        named = [rule for rule in rules if rule.roles] or [recorded]
        return any(_has_role(asked, receipt, rule, policy) for rule in named)

    if not yours or any(entitled(policy) and has_key(policy) for policy in yours):
        return []
    message = f"{receipt.approver} signed, and no policy of yours gives them a role for this action"
    return [asked.finding("outside_policy", message)]


def ways(
    asked: Asked,
    yours: Sequence[Policy],
    approvals: Callable[[Policy], list[Receipt]],
    time: str,
    reviewed: bool = False,
) -> list[Way]:
    """For each of your policies, whether it lets the action through at `time` with these people.

    If the log says that the action was `reviewed`, or was signed before it ran, a `review` rule
    needs its signatures too.
    """
    header = asked.case.header

    def needs_review(policy: Policy) -> bool:
        """A gate asks for none besides if it waits under another rule: an earlier request's, a
        corrected action's, or the next one because a limit was full."""
        halting = [rule for rule in asked.under(policy).rules if rule.band == "halt"]
        held = any(lets_through(rule, policy) for rule in halting + _kept(asked, yours))
        return reviewed or (header.rule.band == "halt" and not (asked.proposed or held))

    def lets_through(rule: Match, policy: Policy) -> bool:
        if rule.band != "halt" and not (rule.band == "review" and needs_review(policy)):
            return rule.band == "act" or (rule.band == "review" and header.rule.band != "act")
        people = {
            each.approver for each in approvals(policy) if _has_role(asked, each, rule, policy)
        }
        if len(people) < rule.quorum:
            return False
        return not rule.expires or time < later(header.created, rule.expires)

    def way(policy: Policy) -> Way:
        rules, unknown = asked.under(policy)
        if not unknown:
            return [(rule, lets_through(rule, policy)) for rule in rules]
        # Where an erasure leaves several rules possible, the recorded one may settle it.
        recorded = [rule for rule in rules if any(same_rule(rule, r) for r in asked.case.rules)]
        return [(NO_MATCH, all(lets_through(rule, policy) for rule in recorded or rules))]

    def may_correct(policy: Policy) -> bool:
        return any(lets_through(rule, policy) for rule in _correctable(asked, policy, yours))

    return [way(p) if not asked.proposed or may_correct(p) else [(NO_MATCH, False)] for p in yours]


def _kept(asked: Asked, yours: Sequence[Policy]) -> list[Match]:
    """Your halt rules for whichever request holds this one to its rule, whatever today's says.

    That is an earlier request, or this one once it is corrected.
    """
    first = asked.forms[-1]
    while first.held_by:
        first = first.held_by
    emptied = not any(each.proven for each in first.fields)  # It could have had any rule.
    if first is asked or (emptied and any(each.proven for each in asked.fields)):
        return []
    return [rule for each in yours for rule in first.under(each).rules if rule.band == "halt"]


def _correctable(asked: Asked, policy: Policy, yours: Sequence[Policy]) -> list[Match]:
    """The policy's rules for the action as proposed that let an approver change what was changed.

    A request that is held has its holder's rule, which can be from an earlier policy.
    """
    proposed, case = asked.forms[-1], asked.case
    rules, unknown = proposed.under(policy)
    held = [
        rule
        for today in rules
        for rule in (old.holding(today) for old in _kept(asked, yours))
        if rule.covers(today, timed=False) and not today.covers(rule, timed=False)
    ]
    changed = [
        (each.path[1:], each.proven)
        for at, tag in enumerate(case.opened.leaves)
        for each in (form.fields[at] for form in asked.forms)
        if tag != case.leaves[at] and each.path
    ]

    def allows(rule: Match) -> bool:
        editable = rule.band == "halt" and rule.editable
        return bool(editable) and all(is_editable(rule, *each) for each in changed)

    # If it depends on which rule the limits chose, the gate must have chosen among the same rules.
    if not (unknown or all(map(allows, rules)) or rules == proposed.logged_rules):
        rules, held = [], [rule for rule in held if proposed.held_by or len(rules) == 1]
    return [*filter(allows, rules + held)]


def outside(asked: Asked, ways: Sequence[Way]) -> list[Finding]:
    """A finding, unless one of your policies can let the action through, its limits permitting."""
    allowed = not ways or any(allows for way in ways for _, allows in way)
    return [] if allowed else [outside_policy(asked.case.opened)]


def outside_policy(row: Request) -> Finding:
    message = (
        f"{row.header['name']!r} was let through under rule {row.header['rule']['name']!r} of "
        f"policy {row.policy[:12]}; no policy of yours is shown to allow it as it was"
    )
    return Finding("outside_policy", row.thread, row.request, message)
