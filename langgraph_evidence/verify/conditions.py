"""Which rules a policy can have given an action of which only some fields are proven."""

from __future__ import annotations

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.request import Path, assemble
from langgraph_evidence.approval.rule import NO_MATCH, Match
from langgraph_evidence.verify.remainders import Field


class Possible(NamedTuple):
    rules: list[Match]
    """Each of these rules can have been the first to match."""
    unknown: set[str]
    """The paths whose conditions could not be evaluated. Each may also have denied the action."""


def possible(policy: Policy, name: str, fields: Sequence[Field]) -> Possible:
    proven = [(field.path, field.leaf) for field in fields if field.proven]
    action = assemble(proven)["action"]
    if len(proven) == len(fields):
        return Possible([policy.match(name, action)], set())
    paths = [path[1:] for path, _ in proven if path[0] == "action"]
    found = Possible([], set())
    for rule in (rule for rule in policy.rules if fnmatchcase(name, rule.action)):
        known = {key: tests for key, tests in rule.when.items() if _is_proven(key, paths)}
        match = rule.model_copy(update={"when": known}).match(name, action)
        if match is not None:
            found.rules.append(match.model_copy(update={"when": rule.model_dump()["when"]}))
            if match.why or len(known) == len(rule.when):
                return found
        found.unknown.update(rule.when.keys() - known)
    found.rules.append(NO_MATCH)
    return found


def _is_proven(dotted: str, proven: Sequence[Path]) -> bool:
    """Whether a proven leaf stands at this path, above it or below it."""

    def same(key: str, step: str | int) -> bool:
        is_index = isinstance(step, int) and re.fullmatch("[0-9]{1,9}", key)
        return (int(key) if is_index else key) == step

    return any(all(map(same, dotted.split("."), path)) for path in proven)
