"""Warnings about a valid policy. Nothing here decides anything, and no warning is a guess."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Decimal, localcontext
from fnmatch import fnmatchcase
from itertools import pairwise

from langgraph_evidence.approval.approver import Approver
from langgraph_evidence.approval.policy_place import quote
from langgraph_evidence.approval.rule import Rule, Tests, holds, number
from langgraph_evidence.approval.webauthn import Site
from langgraph_evidence.record.canonical import Json, canonical

MAX_COMPARED = 200  # Longer `in` lists are only compared for being the same.


def dead_rules(rules: Sequence[Rule]) -> Iterator[str]:
    """Rules that contradict themselves, or that one earlier rule covers."""
    for position, rule in enumerate(rules):
        never = f"rule {quote(rule.name)} can never match"
        example = {path: next(_passing(tests, {}), None) for path, tests in rule.when.items()}
        if impossible := [path for path, value in example.items() if value is None]:
            yield f"{never}: no value of {impossible[0]} meets all its conditions"
            continue
        for earlier in rules[:position]:
            if _covers(earlier, rule, example):
                yield f"{never}: {quote(earlier.name)} comes first and covers it; swap them"
                break


def idle_settings(
    rules: Sequence[Rule],
    approvers: Mapping[str, Approver],
    personal: Collection[str],
    site: Site | None,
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
        if rule.band in ("review", "halt") and signers < rule.quorum:
            yield f"{name} has a quorum of {rule.quorum}; its approvers with a key: {signers}"


def _covers(earlier: Rule, rule: Rule, example: Mapping[str, Json]) -> bool:
    return (
        earlier.when.keys() <= rule.when.keys()
        and _glob_covers(earlier.action, rule.action)
        # One example settles most pairs cheaply.
        and all(_passes(example[path], tests) for path, tests in earlier.when.items())
        and all(_implies(rule.when[path], tests) for path, tests in earlier.when.items())
    )


def _glob_covers(wide: str, narrow: str) -> bool:
    literal = set(narrow).isdisjoint("*?[")
    stars_only = set(wide).isdisjoint("?[") and "[" not in narrow
    return wide in ("*", narrow) or ((literal or stars_only) and fnmatchcase(narrow, wide))


def _implies(narrow: Tests, wide: Tests) -> bool:
    if len(_operands(narrow)) + len(_operands(wide)) > MAX_COMPARED:
        return canonical(narrow) == canonical(wide)
    return all(_passes(value, wide) for value in _passing(narrow, wide))


def _passing(tests: Tests, others: Tests) -> Iterator[Json]:
    """Values that pass `tests`: one from each range that `tests` and `others` can tell apart."""
    if "in" in tests:
        rest = {test: operand for test, operand in tests.items() if test != "in"}
        return (value for value in map(_as_text, tests["in"]) if _passes(value, rest))
    named = _operands(tests) + _operands(others)
    points = sorted({point for point in map(number, named) if point is not None}) or [Decimal(0)]
    with localcontext(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN):
        edges = [points[0] - 1, *points, points[-1] + 1]
        between = [format((low + high) * Decimal("0.5"), "f") for low, high in pairwise(edges)]
    unnamed = "?" + "".join(each for each in named if isinstance(each, str))
    values = [*map(_as_text, named), *between, unnamed, True, False]
    return (value for value in values if _passes(value, tests))


def _as_text(value: Json) -> Json:
    """A number as a decimal string, which can be compared with both numbers and text."""
    point = number(value)
    return value if point is None else format(point, "f")


def _operands(tests: Tests) -> list[Json]:
    return [*tests.get("in", ()), *(operand for test, operand in tests.items() if test != "in")]


def _passes(value: Json, tests: Tests) -> bool:
    return all(holds(value, test, operand) for test, operand in tests.items())
