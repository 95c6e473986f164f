"""What a replay found, and how that is shown."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

from langgraph_evidence.approval.conditions import number
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.rule import Match
from langgraph_evidence.approval.show import visible
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.render import display
from langgraph_evidence.render.blocks import Fields, Section, literal, table_or
from langgraph_evidence.replay.matching import changes
from langgraph_evidence.replay.recording import Action


class Note(NamedTuple):
    """One thing that a replay restored, ran, or found to differ."""

    kind: str
    place: str
    detail: str


@dataclass(frozen=True)
class Replay:
    """True only if a criterion was checked and met. `passed` is None if none was checked."""

    manifest: dict[str, Json]
    passed: bool | None
    summary: str
    restored: Sequence[Note] = field(default_factory=list)
    ran: Sequence[Note] = field(default_factory=list)
    discrepancies: Sequence[Note] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.passed is True

    def _repr_html_(self) -> str:
        return display.html(sections(self))


def terms(rule: Match) -> Json:
    """What a rule decides, as opposed to how it is worded or whether `observe` is on."""
    return {"band": rule.observed or rule.band, "roles": sorted(rule.roles), "quorum": rule.quorum}


def rule_now(policy: Policy, name: str, action: Json, then: Action | None) -> Match:
    """A replay counts no totals. Limits hold unless the action alone, or the record, says not."""

    def is_over(rule: Match) -> bool:
        for limit in rule.limits:
            share = limit.measure(rule.action).share(action)
            if share and not limit.holds(Decimal(0), share.amount):
                return True
        return any(_as_tight(rule, old) for old in (then.over if then else ()) if old.limits)

    return next(rule for rule in policy.candidates(name, action) if not is_over(rule))


def _as_tight(rule: Match, other: Match) -> bool:
    """Whether all that is within the limits of `rule` is within those of `other`."""
    return all(
        any(
            (own.measure(rule.action), own.window) == (limit.measure(other.action), limit.window)
            and limit.holds(Decimal(0), number(own.max) or Decimal(0))
            for own in rule.limits
        )
        for limit in other.limits
    )


def rule_findings(place: str, action: Action, now: Match) -> Iterator[Note]:
    case, then = action.case, action.case.header.rule
    change = f"was {_decides(then)}, and is now {_decides(now)}"
    if not _as_tight(then, now):
        why = "They differ from those on record, and a replay counts no totals: use a backtest"
        yield Note("stop", place, f"{change} if its limits hold. {why}")
        return
    if terms(then) != terms(now):
        yield Note("decision", place, change)
    elif then != now:
        old, new = (rule.model_dump(mode="json") for rule in (then, now))
        yield from (Note("rule", place, change) for change in changes(old, new, "rule"))
    if now.band != "halt" and bool(case.passes) == (now.band == "deny"):
        if case.passes:
            yield Note("action", place, "was let through, and is denied now")
        else:
            yield Note("action", place, "did not run, and would run now")


def _decides(rule: Match) -> str:
    who = f" for {rule.quorum} of {literal(list(rule.roles))}" if rule.roles else ""
    by = f"rule {literal(rule.name)}" if rule.name else "no rule"
    return f"{rule.observed or rule.band}{who} by {by}{' (observed only)' * bool(rule.observed)}"


def sections(result: Replay) -> list[Section]:
    manifest = result.manifest
    if result.passed is None:
        head = [(key.replace("_", " "), literal(value)) for key, value in manifest.items()]
    else:
        head = [(key, literal(manifest[key])) for key in ("from", "until", "criterion", "models")]
    title = f"Replay of thread {literal(manifest['thread'])}: {manifest['mode']}"
    found = [Section(title, [Fields(head)])]
    lists = {"Restored": result.restored, "Ran": result.ran, "Discrepancies": result.discrepancies}
    for heading, items in lists.items() if result.passed is not None else ():
        rows = [(kind, visible(place), detail) for kind, place, detail in items]
        found.append(Section(heading, [table_or("None.", ("Kind", "Where", "What"), rows)]))
    verdict = {True: "Passed", False: "Failed", None: "Not checked"}[result.passed]
    return [*found, Section(verdict, [result.summary])]
