"""Whether a policy keeps a gate in its declared band, for every action that the gate may see.

Conditions only compare a field with constants, so a few values of each field stand for all of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import product
from math import prod

from langgraph_evidence.approval.conditions import number, satisfies
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.policy_lint import NOT_PROBED, operands, probes
from langgraph_evidence.approval.policy_place import quote
from langgraph_evidence.approval.rule import Rule
from langgraph_evidence.contract.findings import Findings
from langgraph_evidence.history.contract import Terms
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.render.blocks import literal

MAX_TRIALS = 200_000


def check(name: str, action: str, terms: Terms, policy: Policy, found: Findings) -> None:
    """`name` is the node or the tool, and `action` the name of its gate."""
    gate, rules = f"{name}'s gate {quote(action)}", []
    for rule in policy.rules:
        if fnmatchcase(action, rule.action):
            rules.append(rule)
            if not (rule.when or rule.limits):
                break
    if policy.observe and terms.weaker("act"):
        found.problems.append(f"{name} can act with nobody asked: the policy has observe = true")
    if (examples := _examples(rules)) is None:
        examples = {rule.name: "" for rule in rules}
        if rules[-1].when or rules[-1].limits:
            found.unknown.append(
                f"whether every action at {gate} meets a rule: there are too many conditions to "
                "try, or some with glob or exists; end its rules with one that has none"
            )
    reachable = [rule for rule in rules if rule.name in examples]
    weaker = [rule for rule in reachable if terms.weaker(rule.band)]
    for rule in weaker:
        how = "unsigned" if terms.band == "halt" else "unreviewed"
        says = f"{name} can act {how}: rule {quote(rule.name)} puts {quote(action)} in "
        says += f"the {rule.band} band"
        if not (rule.when or rule.limits):
            found.problems.append(f"{says}, with no condition")
        elif rule.name not in terms.except_rules:
            found.problems.append(
                f"{says}{examples[rule.name]}; if that is meant, add it to {name}'s except_rules"
            )
    for stray in sorted(set(terms.except_rules) - {rule.name for rule in weaker}):
        found.problems.append(
            f"{name} excepts rule {quote(stray)}, and the policy has no such rule that lets "
            f"{quote(action)} through"
        )
    for lack in (lack for rule in reachable for lack in terms.lacks(rule)):
        found.problems.append(f"{name} can act on weaker approval than the contract asks: {lack}")
    asking = {rule.name for rule in reachable if terms.asks(rule)}
    for wanted, least in terms.quorum.items() if isinstance(terms.quorum, dict) else ():
        if wanted not in asking:
            found.problems.append(
                f"{name} can act without the quorum of {least} in rule {quote(wanted)}: no such "
                f"rule asks anyone at {gate}; was it deleted, or does an earlier rule hide it?"
            )
    if not any(rule.band != "deny" and not terms.weaker(rule.band) for rule in reachable):
        found.problems.append(
            f"no {terms.band} rule applies to {gate}, so what is not let through is denied and "
            "nobody is asked; was an approval rule deleted?"
        )
    elif None in examples:
        found.problems.append(
            f"no rule applies to {gate}{examples[None]}, so it is denied and nobody is asked; "
            "restore the rule that was deleted, or write a deny rule if that is meant"
        )


def _examples(rules: Sequence[Rule]) -> dict[str | None, str] | None:
    """An example action for each rule that can apply, and under None one that meets no rule.

    Returns None if the combinations cannot all be tried.
    """
    if any(each.test in NOT_PROBED for rule in rules for each in rule.conditions):
        return None
    named: dict[str, list[Json]] = {}
    for rule in rules:
        for path, tests in rule.when.items():
            named.setdefault(path, []).extend(operands(tests))
    tried = {path: list(dict.fromkeys(probes(own))) for path, own in named.items()}
    if prod(map(len, tried.values())) * sum(map(len, named.values())) > MAX_TRIALS:
        return None
    examples: dict[str | None, str] = {}
    for values in product(*tried.values()):
        action, over = dict(zip(tried, values, strict=True)), ""
        for rule in rules:
            outcomes = {satisfies(action[path], *test) for path, *test in rule.conditions}
            if None in outcomes:
                break  # A field has the wrong type for a condition, so the action is denied.
            if False not in outcomes:
                examples.setdefault(rule.name, _when(action))
                if not rule.limits:
                    break
                over = f" over the limits of rule {quote(rule.name)}"
        else:
            examples.setdefault(None, over + _when(action))
    return examples


def _when(action: dict[str, str | bool]) -> str:
    def spelt(value: str | bool) -> str:
        if isinstance(value, str) and value.startswith("?"):
            return "something else"
        return literal(value) if number(value) is None else str(value)

    shown = " and ".join(f"{path} is {spelt(value)}" for path, value in action.items())
    return f" when, for example, {shown}" if shown else ""
