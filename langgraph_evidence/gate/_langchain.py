"""Every private LangChain name that gated tools rely on. If one has moved, no such tool runs."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, StructuredTool, Tool
from langgraph.runtime import Runtime
from langgraph.store.base import BaseStore
from langgraph.types import StreamWriter

from langgraph_evidence.compat import moved, private

Parsed = tuple[tuple[Any, ...], dict[str, Any]]
"""The positional and the keyword arguments that a tool's function is called with."""

_BASE = "langchain_core.tools.base"


def check() -> None:
    """A copy of a tool overrides these names, which is of use only while LangChain reads them."""
    for method, own in (("run", "_run"), ("arun", "_arun")):
        names = inspect.unwrap(getattr(BaseTool, method)).__code__.co_names
        for name in (own, "_to_args_and_kwargs", "handle_tool_error"):
            if name not in names:
                raise moved(f"BaseTool.{method}'s use of {name}")
    for name in ("_to_args_and_kwargs", "_filter_injected_args", "_injected_args_keys"):
        private(BaseTool, name)
    private(_BASE, "_get_runnable_config_param")


def is_injected(annotation: Any) -> bool:
    """Whether LangChain or LangGraph fills in a parameter of this type, and not the model."""
    origin = getattr(annotation, "__origin__", annotation)
    return (
        annotation
        in (RunnableConfig, RunnableConfig | None, StreamWriter, BaseStore, BaseStore | None)
        or origin is Runtime
        or private(_BASE, "_is_injected_arg_type")(annotation)
    )


def changed(tool: BaseTool, **members: object) -> BaseTool:
    """A copy of `tool` with other members. The user's own object never changes."""
    other = copy.copy(tool)
    vars(other).update(members)
    return other


def parsing_with(tool: BaseTool, parse: Callable[[Any, str | None], Parsed]) -> BaseTool:
    """A copy that gets its arguments from `parse`. It calls the original, which may keep state."""
    return changed(tool, _to_args_and_kwargs=parse, _run=tool._run, _arun=tool._arun)


def parse(tool: BaseTool, given: Any, call: str | None) -> Parsed:
    return tool._to_args_and_kwargs(given, call)


def has_own_entry(tool: BaseTool) -> bool:
    homes = (getattr(tool, name).__module__ for name in ("invoke", "ainvoke", "run", "arun"))
    return not all(home.startswith("langchain_core.tools.") for home in homes)


def function_of(tool: BaseTool, is_async: bool) -> Any:
    """The user's function that a call of the tool ends in."""
    method = _method(tool, is_async)
    if _passes_on(method):
        return (getattr(tool, "coroutine", None) if is_async else None) or getattr(
            tool, "func", None
        )
    return method


def _method(tool: BaseTool, is_async: bool) -> Any:
    if isinstance(tool, StructuredTool | Tool) and not tool.coroutine:
        is_async = False  # Its `ainvoke` calls `invoke`.
    own = is_async and private(type(tool), "_arun") is not private(BaseTool, "_arun")
    return private(tool, "_arun" if own else "_run")


def _passes_on(method: Any) -> bool:
    stock = (StructuredTool._run, StructuredTool._arun, Tool._run, Tool._arun)
    return getattr(method, "__func__", None) in stock


def overwritten(tool: BaseTool, is_async: bool) -> set[str]:
    """The keywords that LangChain takes for its own between validation and the function."""
    config_of, method = private(_BASE, "_get_runnable_config_param"), _method(tool, is_async)
    names = {"self", config_of(method), *{"run_manager"}.intersection(parameters(method))}
    if _passes_on(method) and (function := function_of(tool, is_async)):
        names |= {config_of(function), *{"callbacks"}.intersection(parameters(function))}
    return names - {None}


def injected(tool: BaseTool) -> frozenset[str]:
    return tool._injected_args_keys


def without_injected(tool: BaseTool, arguments: dict[str, Any]) -> dict[str, Any]:
    return tool._filter_injected_args(arguments)


def parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return {}
