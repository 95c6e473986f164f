"""A graph's shape, from its builder. `get_graph()` will not do: it draws a join as plain edges."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any

from langgraph.graph import StateGraph

from langgraph_evidence import compat
from langgraph_evidence.contract.paths import Shape
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.channels import END, START

# These packages mention `goto` throughout, so their code says nothing about a node.
_FRAMEWORKS = ("langgraph", "langchain", "langchain_core", "langgraph_evidence")


def shape_of(graph: Any) -> Shape:
    builder = compat.builder_of(graph) or graph
    if not isinstance(builder, StateGraph):
        raise EvidenceError(
            f"a contract needs a StateGraph, compiled or not, and this is a {type(graph).__name__}"
        )
    try:
        return _shape(builder)
    except AttributeError as error:
        raise compat.moved(f"{type(error.obj).__name__}.{error.name}") from error


def _shape(builder: Any) -> Shape:
    nodes = {name: spec for name, spec in builder.nodes.items() if not spec.is_error_handler}
    shape = Shape({name: set() for name in (START, *nodes)}, keys=set(builder.channels))
    shape.deferred = {name for name, spec in nodes.items() if spec.defer}
    for source, target in builder.edges:
        shape.next[source].add(target)
        if target in nodes and not (nodes[target].defer or nodes[target].error_handler_node):
            shape.always.setdefault(source, set()).add(target)
    shape.joins = {(frozenset(sources), target) for sources, target in builder.waiting_edges}
    for source, branches in builder.branches.items():
        for branch in branches.values():
            shape.next[source].update((branch.ends or {}).values())
            if branch.ends is None:
                shape.uncertain[source] = "its conditional edge has no path map; give it one"
    for name, spec in nodes.items():
        shape.next[name].update(spec.ends or ())
        handler = builder.nodes.get(spec.error_handler_node)
        if not spec.ends and (_jumps(spec.runnable) or (handler and _jumps(handler.runnable))):
            shape.uncertain[name] = (
                "it uses Command(goto=) undeclared; give add_node its destinations="
            )
    for sources, target in [join for join in shape.joins if join[1] == END]:
        shape.joins.remove((sources, target))
        for source in sources:
            shape.next[source].add(END)
    return shape


def _jumps(runnable: Any, word: str = "goto") -> bool:
    """Whether a node's code names `word`. Nothing is run, so a jump can still go unseen."""
    if builder := compat.builder_of(runnable):
        return any(_jumps(spec.runnable, "PARENT") for spec in builder.nodes.values())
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
