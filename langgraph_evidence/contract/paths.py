"""Which nodes are sure to have run before another, whichever way a run goes.

A join guarantees all of its sources, and alternatives only what they share. Nodes that start
together finish together, so each also guarantees the other. Loops settle at the greatest fixpoint.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from langgraph_evidence.history.contract import Contract, Thing
from langgraph_evidence.record.channels import END, START

Trigger = tuple[frozenset[str], str]
"""The nodes that must all finish, and the node that then starts."""
Fact = Thing | str
"""Something that was produced, or the name of a node that ran."""


@dataclass
class Shape:
    next: dict[str, set[str]]
    """From START and from each node, other than through a join."""
    joins: set[Trigger] = field(default_factory=set)
    always: dict[str, set[str]] = field(default_factory=dict)
    """The part of `next` that is sure to finish in the very next step."""
    deferred: set[str] = field(default_factory=set)
    open: dict[str, str] = field(default_factory=dict)
    """Nodes that may lead elsewhere too, and why that cannot be known."""
    keys: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, contract: Contract) -> Shape:
        shape = cls({START: set(contract.start)})
        shape.next |= {name: set(node.next) for name, node in contract.nodes.items()}
        for name, node in contract.nodes.items():
            for group in node.joins:
                shape.joins.add((frozenset(group), name))
                for source in group:
                    shape.next[source].discard(name)
        return shape

    def targets(self) -> dict[str, set[str]]:
        """Where each node leads, joins included."""
        found = {name: set(targets) for name, targets in self.next.items()}
        for sources, target in self.joins:
            for source in sources:
                found[source].add(target)
        return found


class Paths:
    def __init__(self, shape: Shape, contract: Contract) -> None:
        self._shape = shape
        self._makes: dict[str, set[Fact]] = {name: {name} for name in shape.next}
        self._makes[START].update(contract.input.each())
        for name in contract.nodes.keys() & shape.next.keys():
            self._makes[name].update(contract.nodes[name].produces.each())
        self._from: dict[str, list[Trigger]] = defaultdict(list)
        plain = [(frozenset([a]), b) for a, targets in shape.next.items() for b in sorted(targets)]
        for trigger in (*plain, *shape.joins):
            for source in trigger[0] if trigger[1] != END else ():
                self._from[source].append(trigger)
        self.before: dict[str, set[Fact]] = {START: set()}
        """Without the nodes that no path reaches."""
        self._with, self._after = {START: {START}}, {START: self._makes[START]}
        todo = {START: None}
        while todo:
            del todo[source := next(iter(todo))]
            todo |= {trigger[1]: None for trigger in self._from[source] if self._narrow(*trigger)}

    def _narrow(self, sources: frozenset[str], node: str) -> bool:
        if not sources <= self._after.keys():
            return False
        facts = set[Fact]().union(*(self._after[source] for source in sources))
        # Which source of a join finishes last is not known.
        beside = set.intersection(*(self._follow(self._with[source]) for source in sources))
        if node in self._shape.deferred:  # It waits until nothing else is left to run.
            while more := self._follow(beside) - beside:
                beside |= more
            facts, beside = facts | self._made(beside), set()
        facts &= self.before.get(node, facts)
        beside = (beside | {node}) & self._with.get(node, beside | {node})
        if (facts, beside) == (self.before.get(node), self._with.get(node)):
            return False
        self.before[node], self._with[node] = facts, beside
        self._after[node] = facts | self._made(beside)
        return True

    def _follow(self, nodes: Collection[str]) -> set[str]:
        return set[str]().union(*(self._shape.always.get(node, ()) for node in nodes))

    def _made(self, nodes: Collection[str]) -> set[Fact]:
        return set[Fact]().union(*(self._makes[node] for node in nodes))

    def without(self, fact: Fact, node: str) -> list[str]:
        """A shortest way from START to `node` on which `fact` is not assured, if there is one."""
        came: dict[str, str] = {START: START}
        queue = deque([START])
        while queue and node not in came:
            for sources, target in self._from[source := queue.popleft()]:
                lacking = all(fact not in self._after.get(one, {fact}) for one in sources)
                if lacking and target not in came:
                    came[target] = source
                    queue.append(target)
        return _back(came, node) if node in came else []


def _back(came: Mapping[str, str], node: str) -> list[str]:
    way = [node]
    while way[-1] != START:
        way.append(came[way[-1]])
    return way[::-1]
