"""Which of an action's fields a card in the inbox has room for."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from langgraph_evidence.approval.conditions import names, number
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.request import Path, walk
from langgraph_evidence.approval.rule import Match, Rule
from langgraph_evidence.history.queues import Shown
from langgraph_evidence.record.unproven import plain
from langgraph_evidence.render.blocks import signed_fields

USUAL, MOST = 3, 6
"""A card has the usual number of fields, or more if rules test that many."""


class Brief(NamedTuple):
    fields: list[tuple[str, str]]
    more: int


def brief(item: Shown, policy: Policy | None) -> Brief:
    """First what its own rule tests, then what other rules for the action test, then numbers.

    The other rules count because a catch-all rule tests nothing: the amount that brought an action
    there is tested by the rules before it.
    """
    action, name = item.request.marked["action"], item.case.header.name
    others = [rule for rule in policy.rules if rule.names(name)] if policy else []
    rules: list[Match | Rule] = [*item.case.rules, *others]
    tested = list(dict.fromkeys(path for rule in rules for path in _paths(rule)))
    ranks, taken = list[tuple[int, int, int]](), Counter[int]()
    for place, leaf in walk(action):
        which = next((n for n, path in enumerate(tested) if _covers(path, place)), None)
        if which is None:
            ranks.append((1, number(plain(leaf)) is None, 0))
        else:  # Each tested path gets a place before a long list gets a second one.
            ranks.append((0, taken[which], which))
            taken[which] += 1
    fields, room = signed_fields(action), min(max(taken.total(), USUAL), MOST)
    chosen = sorted(range(len(fields)), key=ranks.__getitem__)[:room]
    return Brief([fields[at] for at in chosen], len(fields) - len(chosen))


def _paths(rule: Match | Rule) -> list[str]:
    limited = (path for limit in rule.limits for path in (limit.sum, *limit.per) if path)
    return [*(rule.when if isinstance(rule.when, dict) else ()), *limited, *rule.editable]


def _covers(path: str, place: Path) -> bool:
    keys = path.split(".")
    return len(keys) <= len(place) and all(map(names, keys, place))
