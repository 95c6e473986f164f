"""Which rule a call gets: from the policy, its limits, and what people said to earlier requests."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from langgraph_evidence.approval import explain, ruling
from langgraph_evidence.approval.guard import Facts
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.rule import Match
from langgraph_evidence.approval.ruling import Ask
from langgraph_evidence.record.canonical import Json, new_id
from langgraph_evidence.requests import finding
from langgraph_evidence.requests.lookups import Lookups
from langgraph_evidence.requests.meter import Meter
from langgraph_evidence.requests.shares import Series
from langgraph_evidence.store import limits
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op


class Correction(NamedTuple):
    """How the action stands that an approver has put in the call's place."""

    rule: Match
    meter: Meter
    objections: list[Facts]
    own_rule: Match
    """For the corrected request. Limits judge what would run, and not what was proposed."""


class Choice(NamedTuple):
    rule: Match
    meter: Meter
    key: str
    """The idempotency key."""
    correction: Correction | None


def choose(
    txn: Txn,
    policy: Policy,
    series: Sequence[Series],
    ask: Ask,
    lineage: Sequence[Facts],
    objections: Sequence[Facts],
    cut_off: Sequence[Facts],
) -> Op[Choice]:
    """It leaves the keys of the limits locked, so their totals hold until the commit."""
    same = (f.case.opened.key for f in lineage if ask.repeats(f) and not ask.swap(f))
    key = next(same, None) or new_id()
    own = next((facts for facts in lineage[:1] if ask.repeats(facts)), None)
    corrected = own if own and own.case.corrections and not own.partly_erased else None
    asks = [ask, ask.corrected(corrected)] if corrected else [ask]
    meters = [Meter(series, policy, ask.name, a.sections["action"], txn.thread, key) for a in asks]
    yield from txn.query(limits.lock_keys(txn.backend, {k for one in meters for k in one.keys}))
    for meter in meters:
        yield from txn.query(meter.read(txn.now))
    rules = (f.case.header.rule for f in (*takewhile(ask.repeats, lineage), *reversed(cut_off)))
    kept = next((rule for rule in rules if rule.band != "deny"), None)
    earlier = [*lineage, *cut_off]
    rule = ruling.rule_for(ask, policy, earlier, objections, meters[0].rule(kept))
    if kept and rule.band == "deny":  # Chosen afresh, it may yet go to people.
        fresh = ruling.rule_for(ask, policy, earlier, objections, meters[0].rule(None))
        rule = fresh if fresh.band == "halt" else rule
    own_rule = rule
    if not corrected:
        return Choice(rule, meters[0], key, None)
    if (asked := corrected.case.header.rule) in meters[0].candidates:
        own_rule = ruling.rule_for(ask, policy, earlier, objections, asked)
    noes = yield from finding.objections(txn, Lookups(), asks[1])
    further = ruling.rule_for(asks[1], policy, (), noes, meters[1].rule(corrected.case.also))
    return Choice(rule, meters[0], key, Correction(further, meters[1], noes, own_rule))


def reason(policy: Policy, name: str, action: Json, rule: Match, meter: Meter) -> str:
    """Why a rule, and no person, has decided. A denial names the rules that nearly applied."""
    verbs = {"deny": "denies", "halt": "holds", "review": "reviews" if rule.observed else "allows"}
    verb = verbs.get(rule.observed or rule.band, "allows")
    said = rule.why or f"rule {rule.name!r} {verb} this action"
    if rule.observed:
        return f"observe lets this action through, although {said}"
    return denial(policy, name, action, rule, meter.words(rule)) if rule.band == "deny" else said


def denial(policy: Policy, name: str, action: Json, rule: Match, used: Sequence[str]) -> str:
    """`used` has the words for each limit that kept an earlier rule from applying."""
    said = rule.why or f"rule {rule.name!r} denies this action"
    misses = [*used, *explain.near_misses(policy.rules, name, action, rule)]
    return f"{said}. Near misses: {'; '.join(misses)}" if misses else said


def warn_of_spelling(policy: Policy | None, name: str, action: Json) -> None:
    if policy and any(explain.nearly_names(rule, name) for rule in policy.rules):
        for message in explain.misspelt(policy.rules, name, policy.match(name, action)):
            warnings.warn(message, RuntimeWarning, stacklevel=1)
