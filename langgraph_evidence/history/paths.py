"""Which nodes are sure to have run before another, whichever way a run goes.

A join guarantees all of its sources, and alternatives only what they share. Nodes that start
together finish together, so each also guarantees the other. Loops settle at the greatest fixpoint.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Collection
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
    """Where START and each node lead, other than through a join."""
    joins: set[Trigger] = field(default_factory=set)
    always: dict[str, set[str]] = field(default_factory=dict)
    """The part of `next` that is sure to finish in the very next step."""
    deferred: set[str] = field(default_factory=set)
    uncertain: dict[str, str] = field(default_factory=dict)
    """Nodes that may lead elsewhere too, and why that cannot be known."""
    keys: set[str] = field(default_factory=set)
    tools: dict[str, list[str]] = field(default_factory=dict)
    """The tools of each `ToolNode`."""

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
        self._triggers: dict[str, list[Trigger]] = defaultdict(list)
        plain = [(frozenset([a]), b) for a, targets in shape.next.items() for b in sorted(targets)]
        for trigger in (*plain, *shape.joins):
            for source in trigger[0] if trigger[1] != END else ():
                self._triggers[source].append(trigger)
        self.before: dict[str, set[Fact]] = {START: set()}
        """What is sure to hold when each node starts. A node that no path reaches is left out."""
        self._together, self._after = {START: {START}}, {START: self._makes[START]}
        todo = {START: None}
        while todo:
            del todo[source := next(iter(todo))]
            todo |= {
                trigger[1]: None for trigger in self._triggers[source] if self._narrow(*trigger)
            }

    def _narrow(self, sources: frozenset[str], node: str) -> bool:
        """Keep only what also holds if these sources start the node. True if that changed any."""
        if not sources <= self._after.keys():
            return False
        facts = set[Fact]().union(*(self._after[source] for source in sources))
        # Which source of a join finishes last is not known.
        together = set.intersection(*(self._follow(self._together[source]) for source in sources))
        if node in self._shape.deferred:  # It waits until nothing else is left to run.
            while more := self._follow(together) - together:
                together |= more
            facts, together = facts | self._made(together), set()
        facts &= self.before.get(node, facts)
        together = (together | {node}) & self._together.get(node, together | {node})
        if (facts, together) == (self.before.get(node), self._together.get(node)):
            return False
        self.before[node], self._together[node] = facts, together
        self._after[node] = facts | self._made(together)
        return True

    def _follow(self, nodes: Collection[str]) -> set[str]:
        return set[str]().union(*(self._shape.always.get(node, ()) for node in nodes))

    def _made(self, nodes: Collection[str]) -> set[Fact]:
        return set[Fact]().union(*(self._makes[node] for node in nodes))

    def without(self, fact: Fact, node: str) -> list[str]:
        """A shortest way from START to `node` on which `fact` is not assured, if there is one."""
        came_from: dict[str, str] = {START: START}
        queue = deque([START])
        while queue and node not in came_from:
            for sources, target in self._triggers[source := queue.popleft()]:
                lacking = all(fact not in self._after.get(one, {fact}) for one in sources)
                if lacking and target not in came_from:
                    came_from[target] = source
                    queue.append(target)
        way = [node] if node in came_from else []
        while way and way[-1] != START:
            way.append(came_from[way[-1]])
        return way[::-1]
