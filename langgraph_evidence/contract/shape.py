"""A graph's shape, from its builder. `get_graph()` will not do: it draws a join as plain edges."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any

from langgraph.graph import StateGraph
from langgraph.prebuilt import ToolNode

from langgraph_evidence import compat
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history.paths import Shape
from langgraph_evidence.record.channels import END, START

# These packages mention `goto` throughout, so their code says nothing about a node.
_FRAMEWORKS = ("langgraph", "langchain", "langchain_core", "langgraph_evidence")


def shape_of(graph: Any) -> Shape:
    builder = compat.builder_of(graph) or graph
    if not isinstance(builder, StateGraph):
        raise EvidenceError(
            f"a contract needs a StateGraph, compiled or not, and this is a {type(graph).__name__}"
        )
    layout = compat.layout_of(builder)
    nodes = {name: spec for name, spec in layout.nodes.items() if not spec.is_error_handler}
    shape = Shape({name: set() for name in (START, *nodes)}, keys=layout.channels)
    shape.deferred = {name for name, spec in nodes.items() if spec.deferred}
    for source, target in layout.edges:
        shape.next[source].add(target)
        if target in nodes and not (nodes[target].deferred or nodes[target].error_handler):
            shape.always.setdefault(source, set()).add(target)
    shape.joins = {(frozenset(sources), to) for sources, to in layout.joins if to != END}
    for source in (source for sources, to in layout.joins if to == END for source in sources):
        shape.next[source].add(END)
    for source, path_map in layout.branches:
        shape.next[source].update((path_map or {}).values())
        if path_map is None:
            shape.uncertain[source] = "its conditional edge has no path map; give it one"
    for name, spec in nodes.items():
        shape.next[name].update(spec.destinations)
        if isinstance(spec.runnable, ToolNode):
            shape.tools[name] = compat.names_of_tools(spec.runnable)
        involved = filter(None, (spec, layout.nodes.get(spec.error_handler or "")))
        if not spec.destinations and any(_jumps(one.runnable) for one in involved):
            why = "it uses Command(goto=) undeclared; give add_node its destinations="
            shape.uncertain[name] = why
    return shape


def _jumps(runnable: Any, word: str = "goto") -> bool:
    """Whether a node's code names `word`. Nothing is run, so a jump can still go unseen."""
    if builder := compat.builder_of(runnable):
        inner = compat.layout_of(builder).nodes.values()
        return any(_jumps(spec.runnable, "PARENT") for spec in inner)
    todo, seen = compat.functions_of(runnable), set()
    while todo:
        function = todo.pop()
        if isinstance(function, partial):
            todo += [function.func, *function.args]
        elif inspect.ismethod(function):
            todo.append(function.__func__)
        elif not inspect.isfunction(function):
            todo += [type(function).__call__] if inspect.isfunction(type(function).__call__) else []
        elif function not in seen:
            seen.add(function)
            todo.append(getattr(function, "__wrapped__", None))
            if str(function.__module__).partition(".")[0] in _FRAMEWORKS:
                continue
            if word in (names := set(_names(function.__code__))):
                return True
            near = [function.__globals__.get(str(name)) for name in names]
            for cell in function.__closure__ or ():
                with suppress(ValueError):  # A variable that has no value yet.
                    near.append(cell.cell_contents)
            todo += filter(inspect.isfunction, near)
    return False


def _names(code: CodeType) -> Iterator[object]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
        elif isinstance(constant, tuple):  # The keywords of a call.
            yield from constant
