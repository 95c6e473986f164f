"""A graph and a policy against a contract. No node runs."""

from __future__ import annotations

import os
from typing import Any

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.policy_place import quote, suggest
from langgraph_evidence.approval.show import listed
from langgraph_evidence.contract import bands
from langgraph_evidence.contract.findings import Findings
from langgraph_evidence.contract.shape import shape_of
from langgraph_evidence.history.contract import Contract, Given, given
from langgraph_evidence.history.paths import Paths, Shape
from langgraph_evidence.record.channels import END, START


def assert_contract(
    graph: Any,
    contract: Given,
    *,
    policy: Policy | str | os.PathLike[str] | None = None,
    allow_unknown: bool = False,
) -> None:
    """Raise `AssertionError`, with every finding, unless graph and policy keep the contract.

    `policy` is by default the saver's. What cannot be known fails too, unless it is allowed.
    """
    __tracebackhide__ = True
    if policy is not None and not isinstance(policy, Policy):
        policy = Policy.from_file(policy)
    found = check(graph, given(contract), policy)
    if not found.ok(allow_unknown):
        raise AssertionError("\n  ".join(["the contract does not hold:", *found.lines()]))


def check(graph: Any, contract: Contract, policy: Policy | None) -> Findings:
    found, shape = Findings(), shape_of(graph)
    if contract.graph not in (None, name := getattr(graph, "name", contract.graph)):
        found.problems.append(
            f"the graph is named {quote(str(name))} and not {quote(contract.graph or '')}, so none "
            "of its threads would be held against the contract"
        )
    _check_edges(shape, contract, found)
    _check_requirements(shape, contract, found)
    _check_tools(shape, contract, found)
    policy = policy or getattr(getattr(graph, "checkpointer", None), "policy", None)
    check_gates(contract, policy, found)
    return found


def check_gates(contract: Contract, policy: Policy | None, found: Findings) -> None:
    for name, node in contract.nodes.items():
        for gate, terms in node.each_gate().items():
            who = listed(node.gates[gate].tools, "or") if node.gates else name
            if policy:
                bands.check(who, gate, terms, policy, found)
            else:
                found.unknown.append(
                    f"whether {who} stays in the {terms.band} band; give the policy"
                )


def _check_tools(shape: Shape, contract: Contract, found: Findings) -> None:
    """A tool that a node lacks may be misspelt, or one that middleware adds during a run."""
    for name, node in contract.nodes.items():
        has = shape.tools.get(name, ())
        for tool in (tool for gate in node.gates.values() for tool in gate.tools):
            if tool not in has and name in shape.next:
                hint = suggest(tool, has) if has else "it is no ToolNode, or has no tools"
                found.unknown.append(f"whether {name} has a tool {quote(tool)}: {hint}")


def _edge_in_words(source: str, target: str) -> str:
    what = "the graph can end" if target == END else f"{target} can run"
    return f"{what} {_after(source)}"


def _after(source: str) -> str:
    return "at the start" if source == START else f"after {source}"


def _check_edges(shape: Shape, contract: Contract, found: Findings) -> None:
    """Where the graph's edges are unknown, this reports so and adds the contract's to `shape`."""
    declared = Shape.of(contract)
    for name in (name for name in shape.next if name not in declared.next):
        found.problems.append(f"{name} can run unchecked: the contract has no such node")
    for name in (name for name in declared.next if name not in shape.next):
        found.problems.append(f"{name} can never run: the graph has no such node")
    real, promised = shape.targets(), declared.targets()
    for name in (name for name in real if name in promised):
        wanted = {target for target in promised[name] if target in real or target == END}
        if not real[name] and wanted - {END}:
            why = "it has no edge, so only an undeclared Command(goto=) leads on; declare the edge"
            shape.uncertain.setdefault(name, why)
        targets = real[name] or (set() if name in shape.uncertain else {END})
        for target in sorted(targets - promised[name]):
            found.problems.append(
                f"{_edge_in_words(name, target)}, which the contract does not allow"
            )
        if name in shape.uncertain:
            found.unknown.append(f"what runs {_after(name)}: {shape.uncertain[name]}")
            shape.next[name] |= wanted - targets
            continue
        for target in sorted(wanted - targets):
            found.problems.append(
                f"the contract says {_edge_in_words(name, target)}, and the graph has no such edge"
            )
    for joins, says in (
        (declared.joins - shape.joins, "{} does not wait for {}, though the contract says it does"),
        (shape.joins - declared.joins, "{} waits for {}, and the contract has no such join"),
    ):
        found.problems += sorted(says.format(node, listed(sorted(group))) for group, node in joins)


def _check_requirements(shape: Shape, contract: Contract, found: Findings) -> None:
    paths, nodes = Paths(shape, contract), contract.nodes
    named = [("the input has", contract.input)]
    named += [(f"{name} produces", node.produces) for name, node in nodes.items()]
    for who, things in named:
        for key in (key for key in things.state if key not in shape.keys):
            found.problems.append(
                f"{who} {key}, which would be dropped: the state has no such key; "
                + suggest(key, shape.keys)
            )
    for name in (name for name in nodes if name in shape.next):
        if name not in paths.before:
            found.unknown.append(f"what {name} starts with: no declared edge leads to it")
            continue
        for thing in (t for t in nodes[name].requires.each() if t not in paths.before[name]):
            what = thing[1] if thing[0] == "state" else f"the {thing[0]}'s {thing[1]}"
            what = f"the artifact {thing[1]}" if thing[0] == "artifact" else what
            makers = [other for other, node in nodes.items() if thing in node.produces.each()]
            if not makers:
                found.problems.append(
                    f"{name} requires {what}, which no node and no input provides"
                )
                continue
            way = " > ".join(["START", *paths.without(thing, name)[1:]])
            found.problems.append(
                f"{name} can run before {listed(makers, 'or')} has produced {what}"
                + (f" ({way})" if way != "START" else "")
            )
