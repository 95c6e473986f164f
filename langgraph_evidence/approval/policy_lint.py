"""Warnings about a valid policy. Nothing here decides anything, and no warning is a guess."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from decimal import Decimal, localcontext
from fnmatch import fnmatchcase
from itertools import pairwise

from langgraph_evidence.approval.approver import Approver
from langgraph_evidence.approval.conditions import (
    EXACT,
    LISTS,
    Tests,
    number,
    respelt,
    satisfies,
)
from langgraph_evidence.approval.policy_place import quote
from langgraph_evidence.approval.rule import Rule
from langgraph_evidence.approval.webauthn import Site
from langgraph_evidence.record.canonical import Json

OBSERVING = "observe is on: every action is let through with no signature, whatever its rule says"
NOT_PROBED = ("glob", "exists")
"""The operators for which a few values cannot stand for all."""


def dead_rules(rules: Sequence[Rule]) -> Iterator[str]:
    """Rules that contradict themselves, or that one earlier rule covers."""
    before: list[tuple[Rule, dict[str, _Allowed]]] = []
    for rule in rules:
        never = f"rule {quote(rule.name)} can never match"
        # Leaving a condition out only widens a rule, so what is said of it stays true.
        probed = {
            path: {test: operand for test, operand in tests.items() if test not in NOT_PROBED}
            for path, tests in rule.when.items()
        }
        when = {path: _Allowed(tests) for path, tests in probed.items() if tests}
        if impossible := [path for path, allowed in when.items() if not allowed.examples]:
            yield f"{never}: no value of {impossible[0]} meets all its conditions"
            continue
        for earlier, wider in before:
            if _glob_covers(earlier.action, rule.action) and all(
                path in when and when[path].within(allowed) for path, allowed in wider.items()
            ):
                yield f"{never}: {quote(earlier.name)} comes first and covers it; swap them"
                break
        if probed == rule.when and not rule.limits:
            before.append((rule, when))


def idle_settings(
    rules: Sequence[Rule],
    approvers: Mapping[str, Approver],
    personal: Collection[str],
    site: Site | None,
    grants: Collection[str],
) -> Iterator[str]:
    """Settings that do less than they seem to."""
    if not (rules or approvers or personal):
        yield "the policy is empty, so every gate denies"
    for key in sorted(personal):
        if "." in key:
            yield f"personal: {quote(key)} is taken as one key, not a path; name the last key alone"
    if site is None and any(approver.passkeys for approver in approvers.values()):
        yield "passkeys are enrolled, but none can sign without a [passkeys] table"
    able = [set(one.roles) for one in approvers.values() if one.keys or one.passkeys]
    for rule in rules:
        name = f"rule {quote(rule.name)}"
        if rule.band == "act" and (rule.roles or rule.expires):
            yield f"{name} is in the act band: nobody is asked, whatever its roles and expiry"
        # Not an error: revoking the last key must never keep a policy from loading.
        signers = sum(not roles.isdisjoint(rule.roles) for roles in able)
        short = signers < rule.quorum and set(rule.roles).isdisjoint(grants)
        if rule.band in ("review", "halt") and short:
            yield f"{name} has a quorum of {rule.quorum}; its approvers with a key: {signers}"


def _glob_covers(wide: str, narrow: str) -> bool:
    literal = set(narrow).isdisjoint("*?[")
    stars_only = set(wide).isdisjoint("?[") and "[" not in narrow
    return wide in ("*", narrow) or ((literal or stars_only) and fnmatchcase(narrow, wide))


class _Allowed:
    """The values that pass the conditions on one field."""

    def __init__(self, tests: Tests) -> None:
        self.tests = {test: operand for test, operand in tests.items() if test != "in"}
        self.named = operands(tests)
        self.listed = "in" in tests or "eq" in tests
        """Whether `examples` holds every value that passes."""
        tried = map(respelt, tests.get("in", [tests.get("eq")]))
        self.examples = set(filter(self._passes, tried if self.listed else probes(self.named)))

    def within(self, other: _Allowed) -> bool:
        if other.listed and self.listed:
            return self.examples <= other.examples
        return all(map(other.allows, self.examples)) and (
            self.listed
            or all(map(other.allows, filter(self.allows, probes(self.named + other.named))))
        )

    def allows(self, value: str | bool) -> bool:
        return value in self.examples if self.listed else self._passes(value)

    def _passes(self, value: str | bool) -> bool:
        return all(satisfies(value, test, operand) for test, operand in self.tests.items())


def operands(tests: Tests) -> list[Json]:
    return [each for test, one in tests.items() for each in (one if test in LISTS else [one])]


def probes(operands: Sequence[Json]) -> list[str | bool]:
    """One value from each range that conditions with these operands can tell apart."""
    points = sorted({point for point in map(number, operands) if point is not None} | {Decimal(0)})
    with localcontext(EXACT):
        edges = [points[0] - 1, *points, points[-1] + 1]
        between = [format((low + high) * Decimal("0.5"), "f") for low, high in pairwise(edges)]
    unnamed = "?" + "".join(each for each in operands if isinstance(each, str))
    return [*map(respelt, [*operands, *between, 0]), unnamed, True, False]
