"""The arguments that a tool's function will really get, worked out before anyone is asked."""

from __future__ import annotations

from collections.abc import Collection, Container, Mapping
from dataclasses import is_dataclass
from enum import Enum
from numbers import Number
from typing import Any

from langchain_core.tools import BaseTool, Tool
from langgraph.prebuilt import ToolRuntime
from pydantic import BaseModel, PydanticInvalidForJsonSchema

from langgraph_evidence import compat
from langgraph_evidence.approval.action import to_json
from langgraph_evidence.approval.rebuilding import alias, altered
from langgraph_evidence.errors import GateError


class UnusableArguments(GateError):
    """A tool's arguments cannot be put to the policy. The model is told, and may try others."""


def explained(error: GateError) -> str:
    return f"The action did not run: it cannot be put to the policy. Reason: {error}"


def received(tool: BaseTool, is_async: bool, given: Any, call: str | None) -> compat.Parsed:
    """Raises `UnusableArguments`, or whatever the tool's own validation raises."""
    if not isinstance(given, dict):
        return compat.parse_arguments(tool, given, call)
    if tool.args_schema is None and not isinstance(tool, Tool):  # LangChain parses nothing.
        supplied = {
            *given,
            *compat.injected_keys(tool),
            *compat.overwritten_keywords(tool, is_async),
        }
        given = given | _own_defaults(tool, is_async, supplied)
    args, kwargs = compat.parse_arguments(tool, with_defaults(tool, is_async, given), call)
    own = compat.parameters(compat.function_of(tool, is_async))
    for name in sorted(compat.overwritten_keywords(tool, is_async)) if not args else ():
        # A default that LangChain drops does no harm if the function falls back on the same one.
        default = own[name].default if name in own else None
        is_for_function = name in kwargs or name in own
        if (name in given and is_for_function) or kwargs.get(name, default) != default:
            raise _reserved(name)
    return args, kwargs


def validated(
    tool: BaseTool,
    is_async: bool,
    given: Any,
    call: str | None,
    action: dict[str, Any],
    changed: Collection[str],
) -> dict[str, Any]:
    """`action`, once the tool's schema has taken its `changed` arguments together with the rest."""
    if not isinstance(given, dict) or isinstance(tool, Tool):  # It takes a single text.
        return action
    if compat.overrides_invoke(tool):
        parsed = with_defaults(tool, is_async, given | {key: action[key] for key in changed})
        return action | {key: parsed[key] for key in changed if key in parsed}
    schema, new = tool.args_schema, {key: action[key] for key in changed}
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        new = {key if key in given else alias(schema, key): item for key, item in new.items()}
    before, after = (received(tool, is_async, each, call)[1] for each in (given, given | new))
    if dropped := (before.keys() - after.keys()) & action.keys():
        raise altered((key,) for key in sorted(dropped))
    # The schema may work other arguments out from those that changed.
    return action | {
        key: after[key]
        for key in after.keys() & action.keys()
        if key in changed or to_json(after[key]) != to_json(before.get(key))
    }


def with_defaults(tool: BaseTool, is_async: bool, given: dict[str, Any]) -> dict[str, Any]:
    """A copy of `given`. If the tool has a JSON Schema, it is valid and has every default."""
    if not isinstance(schema := tool.args_schema, dict):
        return dict(given)
    from langgraph_evidence.gate import json_schema  # Slow to import, and few programs need it.

    injected = {
        *compat.injected_keys(tool),
        *(k for k, v in given.items() if isinstance(v, ToolRuntime)),
    }
    if isinstance(required := schema.get("required"), list):
        schema = {**schema, "required": [name for name in required if name not in injected]}
    try:
        filled = json_schema.completed(schema, {k: given[k] for k in given if k not in injected})
    except GateError as error:
        raise UnusableArguments(str(error)) from None
    for name in injected.intersection(filled):
        if filled.pop(name) is not None:
            raise _reserved(name)
    return given | filled | _own_defaults(tool, is_async, {*injected, *filled})


def _own_defaults(tool: BaseTool, is_async: bool, but: Container[str]) -> dict[str, Any]:
    """The defaults of the tool's function, for the arguments that the model is told of."""
    found, told_of = {}, offered(tool)
    own = compat.parameters(compat.function_of(tool, is_async))
    if any(each.kind is each.VAR_KEYWORD for each in own.values()):  # It may call its sync twin.
        own = {**compat.parameters(compat.function_of(tool, False)), **own}
    for name, parameter in own.items():
        has_default = parameter.default is not parameter.empty
        if has_default and name in told_of and name not in but:
            try:
                to_json(parameter.default, f"action.{name}")
            except GateError as error:
                if _is_data(parameter.default):
                    raise UnusableArguments(str(error)) from None
                continue  # Any other object is a sentinel, which stands for no value at all.
            found[name] = parameter.default
    return found


def _is_data(value: object) -> bool:
    value = value.value if isinstance(value, Enum) else value
    return isinstance(value, Number | Collection | BaseModel) or is_dataclass(type(value))


def check_none_lost(tool: BaseTool, proposed: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """`given` is what `ToolNode` has made of the `proposed` arguments by injecting its own."""
    for name, value in proposed.items():
        if (name not in given or given[name] is not value) and name in offered(tool):
            raise _reserved(name)


def offered(tool: BaseTool) -> Collection[str]:
    """The names of the arguments that the model is told of."""
    schema = tool.args_schema
    try:
        return schema.get("properties", ()) if isinstance(schema, dict) else tool.args
    except PydanticInvalidForJsonSchema:  # No model can be told of such a tool.
        return ()


def _reserved(name: str) -> UnusableArguments:
    return UnusableArguments(
        f"LangChain keeps the name {name!r} for itself, so the tool would not get that argument; "
        "the tool must give it another name"
    )
