"""Which graph a request belongs to, when several share a database and deploys change them.

A name settles it. Unnamed graphs are told apart by their shape, which the request's row records.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from langgraph_evidence import compat
from langgraph_evidence.approval.case import Case
from langgraph_evidence.record import channels
from langgraph_evidence.record.canonical import Json, sha256
from langgraph_evidence.record.encode import storable
from langgraph_evidence.requests.due import BY_HAND, UNNAMED
from langgraph_evidence.store import gate_rows
from langgraph_evidence.store.ops import Op

GONE = (
    "its graph no longer has the {}. Add that under its old name until the thread has gone on, or "
    "give the thread new input, which withdraws the request"
)


class Shape(NamedTuple):
    nodes: list[str]
    """A subgraph's are written as `outer|inner`."""
    tools: list[str]
    state: str
    """A short digest of the state's keys."""
    code: str
    """A short digest of all that, the names of the nodes' functions, and an agent's prompt."""

    @classmethod
    def of(cls, graph: Any) -> Shape:
        nodes = dict(sorted(_nodes(graph), key=itemgetter(0)))
        tools = sorted({storable(name) for n in nodes.values() for name in compat.tool_names(n)})
        state = _digest(sorted(filter(channels.is_state_key, graph.channels)))
        parts = [*map(storable, nodes)], tools, state
        return cls(*parts, _digest([parts, *map(compat.code_of, nodes.values())]))

    def within(self, other: Shape) -> bool:
        return {*self.nodes} <= {*other.nodes} and {*self.tools} <= {*other.tools}

    def resembles(self, other: Shape) -> bool:
        if self.tools or other.tools:  # All agents have the same nodes and state.
            return not {*self.tools}.isdisjoint(other.tools)
        return self.state == other.state or not {*self.nodes}.isdisjoint(other.nodes)


def _digest(data: object) -> str:
    return sha256(ascii(data))[:12]


def _nodes(graph: Any) -> Iterator[tuple[str, Any]]:
    for name, node in getattr(graph, "nodes", {}).items():  # A remote graph has none.
        if not channels.is_internal(name):
            yield name, node
            for inner in node.subgraphs:
                yield from ((f"{name}|{path}", each) for path, each in _nodes(inner))


class Candidate(NamedTuple):
    graph: Any
    name: str
    shape: Shape

    @classmethod
    def of(cls, graph: Any) -> Candidate:
        return cls(graph, storable(graph.get_name()), Shape.of(graph))


class Owner(NamedTuple):
    """With neither, the request is some other graph's."""

    graph: Any = None
    stranded: str | None = None
    """Why none of the graphs may go on with a request that could be theirs, and what to do."""


def find(case: Case, candidates: Sequence[Candidate], chosen: bool = False) -> Op[Owner]:
    """`chosen` says that a person has picked the graph, so that a likeness is enough."""
    name, asked = case.opened.graph, _recorded(case.opened.shape)
    named = name not in (None, UNNAMED)
    found = [each for each in candidates if name in (None, each.name)]
    if name == UNNAMED:  # The graph may have been given its name since.
        found = [each for each in candidates if each.shape == asked] or found
    if asked is None:  # Release 0.1.0 recorded none.
        found = [each for each in found if named or not _missing(case, asked, each)]
    elif not named:
        found = [each for each in found if each.shape.resembles(asked)]
    found = [each for each in found if each.shape == asked] or found
    if not found:
        return Owner()
    if not (able := [each for each in found if not _missing(case, asked, each)]):
        hint = "" if named else ". If it is another graph's, give each graph a name"
        return Owner(stranded=GONE.format(_missing(case, asked, found[0])) + hint)
    if asked and not (named or chosen or able[0].shape == asked):
        # Any similar graph can be the one that asked, changed or named since.
        if len(similar := [each for each in candidates if each.shape.resembles(asked)]) > 1:
            able = similar
        else:  # A graph that was asking before this request opened is no later version.
            shape = able[0].shape
            older = yield from gate_rows.asked_before("code", shape.code, case.opened.time)
            able = able if (asked.within(shape) or shape.within(asked)) and not older else []
    if len(able) == 1:
        return Owner(able[0].graph)
    doubt = (
        "several graphs could have asked"
        if able
        else "a similar graph asked, or this one before a change"
    )
    return Owner(stranded=f"{doubt}. {BY_HAND}")


def _recorded(shape: Json) -> Shape | None:
    return shape and Shape(*(shape[part] for part in Shape._fields))


def _missing(case: Case, asked: Shape | None, candidate: Candidate) -> str | None:
    """What the gate stands in, and this graph lacks. A run would then end without the action."""
    path = channels.nodes_in(case.task)
    for node in ("|".join(path[:depth]) for depth in range(1, len(path) + 1)):
        known = node == path[0] or (asked and node in asked.nodes)
        if known and node not in candidate.shape.nodes:
            return f"node {node!r}"
    tool = case.header.name
    if asked and case.opened.call and tool in asked.tools and tool not in candidate.shape.tools:
        return f"tool {tool!r}"
    return None
