"""The guard's second half, and the only source of an approval: what a gate may do now.

It runs in the node, with the action and the policy as they are now. Steps 1 to 6 are in `guard`.
A row that records a pass or a result can make it stricter, and never stands in for step 11.

7.  An action that has returned is not run again: its caller gets the recorded result.
8.  A person's no stands, whatever the policy, the keys or the clock have done since. So does a
    cancellation, and an expiry under a rule that denies.
9.  A signature that was used is not used again, unless the action is safe to repeat.
10. The call still gives the request's digest, under the same rule, and in time. A correction
    changes only editable fields, and asks for the signatures of the corrected action's rule too.
11. The rule allows the action, or enough different people approved it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from langgraph_evidence.approval import correction, exact, guard
from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.classes import Classes, swapped
from langgraph_evidence.approval.conditions import respelt
from langgraph_evidence.approval.guard import NO, Facts, Tally
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.request import Scope, dotted, walk
from langgraph_evidence.approval.rule import Match
from langgraph_evidence.errors import Code, EvidenceError, ReceiptRefused
from langgraph_evidence.record.canonical import ERASED, Json, canonical


@dataclass(frozen=True)
class Ask:
    """One call of a gate, as it is being made."""

    log: str
    thread: str
    name: str
    sections: Mapping[str, Json]
    """The action, the context and the alternatives."""
    time: str
    idempotent: bool = False
    records: bool = False
    """Whether the caller records its action's result, and can take a recorded one instead."""
    classes: Classes = field(default_factory=dict)
    retry: bool = False
    """Whether this execution of the node has met the call's request before."""
    scope: Scope = field(default_factory=dict)

    def as_signed(self, facts: Facts) -> Ask:
        """This call, with each value that a checkpoint has altered back in its signed form."""
        marks = facts.case.opened.marks
        stored = facts.proposed.sections
        return replace(self, sections=exact.as_signed(stored, marks, self.sections))

    def corrected(self, facts: Facts) -> Ask:
        """This call, with the action that an approver has put in its place."""
        return replace(self, sections={**self.sections, "action": facts.signed_action})

    def repeats(self, facts: Facts) -> bool:
        """Whether the request in `facts` was for exactly this action."""
        return canonical(facts.action) == canonical(self.as_signed(facts).sections["action"])

    def swap(self, facts: Facts) -> str | None:
        """Says which class this call has in the place of one that the request had, if any."""
        return swapped(facts.case.opened.classes, self.classes)

    def may_repeat(self, facts: Facts, as_spelt: bool = False) -> bool:
        """Like `repeats`, but also as corrected, respelt, or by what an erasure has left."""
        now = leaves(self.as_signed(facts).sections["action"], as_spelt)
        return any(
            bool(left := leaves(form, as_spelt)) and left <= now
            if ERASED in canonical(form) or not facts.all_proven
            else leaves(form, as_spelt) == now
            for form in (facts.action, facts.signed_action)[: 1 + bool(facts.case.corrections)]
        )


def leaves(action: Json, as_spelt: bool = False) -> set[str]:
    """Each field of an action with its path, except those that an erasure has touched."""
    texts = (canonical([path, leaf if as_spelt else respelt(leaf)]) for path, leaf in walk(action))
    return {text for text in texts if ERASED not in text}


@dataclass(frozen=True)
class Go:
    """The gate returns, or waits. Only `pass` lets the action run."""

    what: Literal["pass", "replay", "stop", "wait"]
    tally: Tally


@dataclass(frozen=True)
class Refuse:
    """The request cannot answer this call. A new one can, or the gate has to fail."""

    what: Literal["ask_again", "fail"]
    why: ReceiptRefused


def in_signed_form(ask: Ask, facts: Facts, policy: Policy) -> Ask:
    """`ask.as_signed`, unless that would put the call under a looser rule.

    No signature covers the marks that say how to put a value back, so a forged request could use
    them to choose the rule.
    """
    if not facts.case.opened.marks:
        return ask
    restored = ask.as_signed(facts)
    own, other = (policy.match(ask.name, each.sections["action"]) for each in (ask, restored))
    # With a `why`, no rule could judge the call as it came, like a named tuple without names.
    waits = other.band == "halt" and (own.why is not None or other.covers(own, timed=False))
    return restored if other == own or waits else ask


def out_of_scope(ask: Ask, keys: Iterable[str], case: Case) -> str | None:
    """Why this run may not go on with the request at all. `keys` are those that the saver signs."""
    signed = case.header.scope or {}
    for key in sorted(signed.keys() & keys):
        if canonical(ask.scope.get(key)) != canonical(signed[key]):
            brought = "another" if key in ask.scope else "no"
            return (
                f"request {case.id} is for {key} {signed[key]!r}, and this run has {brought} "
                f"{key}; the action did not run. Resume with the config and context that asked"
            )
    return None


def rule_for(
    ask: Ask,
    policy: Policy,
    replaced: Iterable[Facts],
    others: Iterable[Facts],
    today: Match | None = None,
) -> Match:
    """The policy's rule for this call, unless an earlier request holds it to a stricter one.

    `replaced` are this gate's own requests so far. A no to any of `others` holds this call too.
    `today` is the policy's rule once its limits are taken into account.
    """
    held = [
        facts
        for facts in replaced
        if guard.objection(facts, policy)
        or facts.case.corrections  # Whoever corrects an action has said no to it as it was.
        or (facts.case.passes and not ask.idempotent and ask.may_repeat(facts))
    ]
    held += [facts for facts in others if guard.objection(facts, policy)]

    def rank(facts: Facts) -> tuple[bool, bool, int]:
        signed = guard.tally(facts.case, facts.asked_by, policy).verdict is not None
        same, seq = ask.may_repeat(facts, as_spelt=True), facts.case.opened.seq
        return not signed, not same, -seq if signed and same else seq

    # Of rules that name different roles the first wins. Anyone who can append rows can make up a
    # request, so those that today's approvers signed come first, and the last for this very action.
    held.sort(key=rank)
    rule = today or policy.match(ask.name, ask.sections["action"])
    for earlier in (each for facts in held for each in _kept_rules(ask, facts, policy)):
        rule = rule.held_to(earlier)
    return rule


def _kept_rules(ask: Ask, facts: Facts, policy: Policy) -> list[Match]:
    """A no to a correction first keeps the rule that it needed, except for what was proposed.

    That rule is the word of whoever filed the correction. So it counts only if the policy under
    which the gate opened the request can give it to this call, and it makes nothing editable.
    """
    case, opening = facts.case, facts.logged.get(facts.case.opened.policy)
    if not (case.also and opening and guard.objection(facts, policy)) or ask.repeats(facts):
        return [case.header.rule]
    given = case.also in opening.candidates(ask.name, ask.sections["action"])
    return [case.also.without_editable(), case.header.rule] if given else [case.header.rule]


def rule_on(
    ask: Ask,
    facts: Facts,
    rule: Match,
    policy: Policy,
    newer: Iterable[Facts] = (),
    corrected: Match | None = None,
) -> Go | Refuse:
    """`facts` are those of the call's request, and `rule` is what `rule_for` gave.

    `newer` are requests for this action whose no, if they have one, outranks an approval of it.
    `corrected` is what `rule_for` gave for the action as an approver has corrected it.
    """
    case, tally = facts.case, guard.decide(facts, policy)
    if case.passes and facts.partly_erased:
        return _refuse(
            "fail",
            "in_doubt",
            f"request {case.id} was let through here, and part of its action was erased since, so "
            "this call may repeat it. It was not run again; start again with new input",
        )
    if case.passes and ask.repeats(facts) and (swap := ask.swap(facts)):
        return _refuse("ask_again", "action_changed", swap)  # It was another action that ran.
    if ask.records and _has_result(case, ask) and ask.repeats(facts):  # Step 7.
        backing = _backing(facts, policy)
        return Go("replay", backing) if backing else _in_doubt(facts)
    if tally.verdict in NO and ask.repeats(facts):  # Step 8.
        return Go("stop", tally)
    # Also if the action has changed, or a rule could let through what it has become.
    if tally.verdict not in NO and (ending := case.ending_at(ask.time)):
        return Go("stop", Tally(ending))
    if case.passes and not ask.idempotent and (spent := _spent(ask, facts, rule)):  # Step 9.
        return spent
    if outdated := _outdated(ask, facts, rule):  # Step 10.
        return outdated
    if case.corrections and (unsound := _unsound_correction(facts, corrected, policy)):
        return unsound
    if rule.band != "halt":  # Step 11.
        return Go("stop", Tally("deny")) if rule.band == "deny" else Go("pass", Tally("approve"))
    for other in newer:  # Step 8 again: appended rows can move an older approval to this gate.
        if guard.objection(other, policy):
            message = f"a person has since said no to this action, in request {other.case.id}"
            return _refuse("ask_again", "withdrawn", message)
    if tally.verdict == "approve":
        return Go("pass", tally)
    if not case.used:
        return Go("wait", tally)
    # A request that was used takes no more receipts, so waiting on it would never end.
    short = f"the signatures on request {case.id} no longer make its quorum"
    return Refuse("ask_again", tally.refusal or ReceiptRefused("not_authorized", short))


def rejected_review(
    ask: Ask, lineage: Iterable[Facts], rule: Match, ruled: Go | Refuse | None, policy: Policy
) -> tuple[Facts, Go] | None:
    """Step 8 for a retry: a review takes a no even after another request has replaced it."""
    if rule.band in ("act", "review") and not (isinstance(ruled, Go) and ruled.what != "pass"):
        for facts in lineage:
            reviewed = facts.case.header.rule.band == "review" and ask.repeats(facts)
            if reviewed and (no := guard.objection(facts, policy)):
                return facts, Go("stop", no)
    return None


def _refuse(what: Literal["ask_again", "fail"], code: Code, message: str) -> Refuse:
    return Refuse(what, ReceiptRefused(code, message))


def _has_result(case: Case, ask: Ask) -> bool:
    if (result := case.result) is None:
        return False
    # An error that the model was told is handed out again when a sibling's pause reruns the node.
    told = result.reported is not None and case.ended == "paused" and not (case.closed or ask.retry)
    return told or (case.returned and not result.lossy)


def _backing(facts: Facts, policy: Policy) -> Tally | None:
    """The signatures or the rule behind the last pass, even if a key has since left the policy."""
    case, header = facts.case, facts.case.header
    opening = facts.logged.get(case.opened.policy)
    if header.rule.band != "halt":
        allowed = opening and header.rule in opening.candidates(header.name, facts.action)
        return Tally("approve") if allowed and header.rule.band != "deny" else None
    roster = case.passes[-1].roster
    for each in filter(None, (policy, opening)):
        each = each.as_of(roster) if each.knows(roster) else each
        tally = guard.tally(case, facts.asked_by, each, case.passes[-1].time)
        if tally.verdict == "approve":
            return tally
    return None


def _spent(ask: Ask, facts: Facts, rule: Match) -> Refuse | None:
    """Why a request that was let through cannot let this call through as well."""
    case = facts.case
    # If the node paused after its action, every resume would come back here and ask again, so the
    # program has to change. A `@gated` function that paused inside itself can simply ask again.
    ran = case.returned if ask.records else case.header.rule.band == "halt"
    if ran and case.ended == "paused":
        advice = (
            "Return a result that the saver can store"
            if ask.records
            else "Put the action in a @gated function"
        )
        return _refuse(
            "fail",
            "already_used",
            f"gate {ask.name!r} was passed, and its node paused later and now runs again, which "
            f"would repeat the action. {advice}, or pass idempotent=True if what follows the gate "
            "is safe to repeat",
        )
    return _in_doubt(facts) if rule.band == "halt" else None


def _in_doubt(facts: Facts) -> Refuse:
    case, what = facts.case, "failed or vanished; the action may have run"
    if case.ended == "finished":  # With durability="exit", or inside a node that is retried.
        what = "finished but was not saved; approving would run the action again"
    elif case.ended == "paused" and case.result is None:
        what = "paused inside the action; approving runs the action again from its start"
    return _refuse(
        "ask_again",
        "in_doubt",
        f"request {case.id} was let through, and its task {what}. "
        f"Check under the idempotency key {case.opened.key}",
    )


def _outdated(ask: Ask, facts: Facts, rule: Match) -> Refuse | None:
    case, stored = facts.case, facts.proposed
    here = stored.header.model_copy(update={"log": ask.log, "thread": ask.thread, "name": ask.name})
    try:
        digest = replace(stored, header=here, sections={**stored.sections, **ask.sections}).digest
    except EvidenceError:  # A field that the request does not have, or one that was erased.
        digest = None
    if digest != case.opened.digest:
        return _refuse(
            "ask_again", "action_changed", guard.difference(stored.sections, ask.sections)
        )
    for path in exact.retyped(stored.sections, case.opened.marks, ask.sections):
        return _refuse("ask_again", "action_changed", f"{dotted(path)} changed its type")
    if swap := ask.swap(facts):
        return _refuse("ask_again", "action_changed", swap)
    if ask.scope.keys() != (case.header.scope or {}).keys():
        return _refuse("ask_again", "action_changed", "the application now signs another scope")
    if rule != case.header.rule:
        return _refuse("ask_again", "rule_changed", "the rule for this action changed")
    if case.expired(ask.time):
        return Refuse("ask_again", guard.expired(case))
    if case.closed:
        return _refuse("ask_again", "withdrawn", f"request {case.id} was closed")
    return None


def _unsound_correction(facts: Facts, rule: Match | None, policy: Policy) -> Refuse | None:
    case = facts.case
    try:
        whole = facts.request.digest == case.digest
    except EvidenceError:
        whole = False
    if not whole or rule is None:
        return _refuse("ask_again", "action_changed", "part of its correction is gone")
    if fault := correction.overreach(facts.proposed, facts.request):
        return _refuse("ask_again", "not_editable", f"its correction is not allowed: {fault}")
    if None in guard.correctors(facts, policy):
        return _refuse("ask_again", "not_authorized", "no approver of today signed its correction")
    if rule.band == "deny":
        return _refuse("ask_again", "not_editable", "the policy now denies the corrected action")
    if correction.further_rule(case.header.rule, rule) != case.also:
        changed = f"the corrected action now falls under rule {rule.name!r}"
        return _refuse("ask_again", "rule_changed", changed)
    return None
