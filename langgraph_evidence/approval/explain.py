"""Why each rule does or does not apply to an action. No sentence quotes a value of the action."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import takewhile
from textwrap import shorten

from langgraph_evidence.approval.conditions import judge
from langgraph_evidence.approval.policy_place import quote
from langgraph_evidence.approval.rule import Match, Rule
from langgraph_evidence.approval.show import listed
from langgraph_evidence.record.canonical import Json

_MAX_MISSES, _MAX_CONDITION = 3, 120
_SPACING = re.compile(r"[\s_\u00ad\u200b-\u200f\u2060\ufeff\u2010-\u2015-]")


def explain(rules: Sequence[Rule], name: str, action: Json) -> Iterator[dict[str, Json]]:
    first = None
    for rule in rules:
        if not (rule.names(name) or nearly_names(rule, name)):
            continue
        match = rule.match(name, action)
        if match is None:
            why = _miss(rule, name, action)
        elif first:
            why = f"{match.why or 'it would match'}, but rule {quote(first)} comes first"
        else:
            why = match.why or ("its conditions hold" if rule.when else "it has no conditions")
            limits = "; ".join(limit.terms for limit in match.limits)
            why += f", and it applies while its limits do ({limits})" * bool(limits)
        applies = match is not None and not first
        yield {"rule": rule.name, "band": (match or rule).band, "matched": applies, "why": why}
        first = rule.name if applies and match and not match.limits else first


def _miss(rule: Rule, name: str, action: Json) -> str:
    if not rule.names(name):
        return f"it names {quote(rule.action)}, which differs only in case, spacing or Unicode form"
    unmet = map(str, judge(rule.conditions, action).unmet)
    return f"it needs {listed(shorten(text, _MAX_CONDITION) for text in unmet)}"


def near_misses(rules: Sequence[Rule], name: str, action: Json, match: Match) -> list[str]:
    """Why the last few rules before this one did not apply, of those that would not have denied."""
    missed = [
        rule
        for rule in _before(rules, match)
        if rule.band != "deny" and (rule.names(name) or nearly_names(rule, name))
        if rule.match(name, action) is None
    ]
    return [f"rule {quote(r.name)}: {_miss(r, name, action)}" for r in missed[-_MAX_MISSES:]]


def misspelt(rules: Sequence[Rule], name: str, match: Match) -> Iterator[str]:
    """A warning for each rule of another band that would have come first, but for its spelling."""
    for rule in _before(rules, match):
        if rule.band != (match.observed or match.band) and nearly_names(rule, name):
            yield (
                f"the {rule.band} rule {quote(rule.name)} does not apply to {quote(name)}: "
                f"{_miss(rule, name, None)}"
            )


def _before(rules: Sequence[Rule], match: Match) -> Iterator[Rule]:
    return takewhile(lambda rule: rule.name != match.name, rules)


def nearly_names(rule: Rule, name: str) -> bool:
    return not rule.names(name) and fnmatchcase(_folded(name), _folded(rule.action))


@lru_cache(4096)
def _folded(name: str) -> str:
    return _SPACING.sub("", unicodedata.normalize("NFKC", name).casefold())
