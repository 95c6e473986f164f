"""A rule, and the record of how it matched. A rule that cannot judge an action denies it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Literal, get_args

from pydantic import BaseModel, SerializerFunctionWrapHandler, model_serializer

from langgraph_evidence.approval.conditions import Condition, Tests, judge
from langgraph_evidence.approval.limit import Limit, Measure
from langgraph_evidence.record.canonical import Json, canonical, later

Band = Literal["act", "review", "halt", "deny"]
OnExpiry = Literal["ask_again", "deny"]
_BANDS = get_args(Band)  # From the loosest to the strictest.


class Escalation(BaseModel, frozen=True, extra="forbid"):
    after: int
    """In seconds."""
    roles: tuple[str, ...]


class Match(BaseModel, frozen=True, extra="forbid"):
    """The rule as it matched. Two are equal exactly when they have the same signed form."""

    name: str | None
    """None when no rule matched."""
    action: str | None = None
    when: Json = {}
    band: Band
    roles: tuple[str, ...] = ()
    quorum: int = 1
    expires: int | None = None
    """In seconds."""
    on_expiry: OnExpiry = "ask_again"
    escalate: Escalation | None = None
    limits: tuple[Limit, ...] = ()
    """How much of them is used is not signed, so other traffic voids no signature."""
    editable: tuple[str, ...] = ()
    observed: Literal["review", "halt", "deny"] | None = None
    """The band that `observe` overrode."""
    why: str | None = None
    """Why the action is denied, where no rule says so. Rows keep it, so it quotes no value."""

    @model_serializer(mode="wrap")
    def _signed_form(self, dump: SerializerFunctionWrapHandler) -> Json:
        unset = {"escalate": None, "limits": None, "editable": None, "observed": None}
        return without_defaults(dump(self), on_expiry="ask_again", **unset)

    @property
    def measures(self) -> list[Measure]:
        return [limit.measure(self.action) for limit in self.limits]

    def only_observed(self) -> Match:
        """This rule under `observe`: it lets the action through, and says what it would do."""
        if self.band == "act":
            return self
        waits_not = {"expires": None, "on_expiry": "ask_again", "escalate": None, "editable": ()}
        return self.model_copy(update={"band": "act", "observed": self.band, **waits_not})

    def roles_at(self, created: str, time: str) -> set[str]:
        """Who may sign at `time`, for a request that was `created` then."""
        more = self.escalate
        return {*self.roles, *(more.roles if more and time >= later(created, more.after) else ())}

    def __eq__(self, other: object) -> bool:
        # Python's own comparison would take `eq = true` and `eq = 1` for the same rule.
        return isinstance(other, Match) and self._text() == other._text()

    def __hash__(self) -> int:
        return hash(self._text())

    def covers(self, other: Match, timed: bool = True) -> bool:
        """Whether this rule asks for all that `other` asks for before an action may run.

        Unless `timed`, only who must sign is compared, and not how soon.
        """
        if self.band != other.band:
            return _BANDS.index(self.band) > _BANDS.index(other.band)
        roles = not other.roles or (bool(self.roles) and set(self.roles) <= set(other.roles))
        if more := self.escalate:
            as_late = other.escalate and other.escalate.after <= more.after and other.escalate.roles
            roles &= set(more.roles) <= {*other.roles, *(as_late or ())}
        in_time = not timed or (self.expires or math.inf) <= (other.expires or math.inf)
        return self.band in ("act", "deny") or (roles and in_time and self.quorum >= other.quorum)

    def holding(self, today: Match) -> Match:
        """This earlier rule as it may stand in for today's: with no wider escalation."""
        covers = self.covers(today, timed=False)
        return self if covers else self.model_copy(update={"escalate": None})

    def without_editable(self) -> Match:
        return self.model_copy(update={"editable": ()})

    def held_to(self, earlier: Match) -> Match:
        """Today's rule, or the earlier one if that waits, and is stricter about who signs."""
        earlier = earlier.holding(self)
        stricter = earlier.covers(self, timed=False) and not self.covers(earlier, timed=False)
        return earlier if earlier.band == "halt" and stricter else self

    def _text(self) -> str:
        return canonical(self.model_dump(mode="json"))


NO_MATCH = Match(name=None, band="deny", why="no rule in the policy matches this action")


class Rule(BaseModel, frozen=True, extra="forbid"):
    """One `[[rules]]` table, already checked by the policy's reader."""

    name: str
    action: str
    when: Mapping[str, Tests] = {}
    """By dotted path."""
    band: Band
    roles: tuple[str, ...] = ()
    quorum: int = 1
    expires: int | None = None
    on_expiry: OnExpiry = "ask_again"
    escalate: Escalation | None = None
    remind: int | None = None
    """No part of a `Match`, so that changing it voids no signature."""
    limits: tuple[Limit, ...] = ()
    editable: tuple[str, ...] = ()

    @property
    def conditions(self) -> list[Condition]:
        return [Condition(path, *test) for path, own in self.when.items() for test in own.items()]

    @property
    def measures(self) -> list[Measure]:
        return [limit.measure(self.action) for limit in self.limits]

    def names(self, name: str) -> bool:
        return fnmatchcase(name, self.action)

    def match(self, name: str, action: Json) -> Match | None:
        """None when the rule does not apply. Whether its limits hold is for the caller to find."""
        if not self.names(name):
            return None
        unmet, unusable = judge(self.conditions, action)
        if unmet and not unusable:
            return None
        causes = (unusable, *(each.unusable(action, each.paths) for each in self.measures))
        return self.as_match(next(filter(None, causes), None))

    def as_match(self, unusable: str | None = None) -> Match:
        """With a cause why it cannot be evaluated, it denies."""
        terms = self.model_dump(exclude={"remind"})
        if unusable:
            why = f"rule {self.name} cannot be evaluated: {unusable}"
            terms |= {"band": "deny", "why": why, "limits": (), "editable": ()}
        return Match.model_validate(terms)


def without_defaults(document: Json, **defaults: Json) -> Json:
    """Keys that came with format 2 are signed only if they are set, so older signatures hold."""
    return {
        key: part
        for key, part in document.items()
        if key not in defaults or (part or None) != defaults[key]
    }
