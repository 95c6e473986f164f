"""What a replay found, and how that is shown."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.rule import Match
from langgraph_evidence.approval.show import visible
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.render import display
from langgraph_evidence.render.blocks import Fields, Section, literal, table_or
from langgraph_evidence.replay.matching import changes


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
    """What a rule decides, as opposed to how it is worded."""
    return {"band": rule.band, "roles": sorted(rule.roles), "quorum": rule.quorum}


def rule_now(policy: Policy, name: str, action: Json, over: Collection[str | None]) -> Match:
    """A replay has no other traffic. A rule's limits hold unless the action was `over` them."""
    candidates = policy.candidates(name, action)
    return next(rule for rule in candidates if not (rule.limits and rule.name in over))


def rule_findings(place: str, case: Case, now: Match) -> Iterator[Note]:
    then = case.header.rule
    if terms(then) != terms(now):
        yield Note("decision", place, f"was {_decides(then)}, and is now {_decides(now)}")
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
    return f"{rule.band}{who} by {f'rule {literal(rule.name)}' if rule.name else 'no rule'}"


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
