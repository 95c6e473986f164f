"""The gate around a function: its arguments are the action, and its result is recorded."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection
from contextlib import suppress
from types import GenericAlias, SimpleNamespace
from typing import Any, NoReturn, TypeVar, Unpack, get_args, get_origin, get_type_hints, overload

from langchain_core.callbacks import BaseCallbackManager, BaseRunManager
from langchain_core.tools import InjectedToolArg
from pydantic import PydanticUserError, TypeAdapter

from langgraph_evidence import compat
from langgraph_evidence.approval import guard
from langgraph_evidence.approval.action import is_data, to_json, with_signed_text
from langgraph_evidence.approval.decision import Decision, not_approved
from langgraph_evidence.approval.rebuilding import check_kept
from langgraph_evidence.errors import GateError
from langgraph_evidence.gate import arguments, interceptors, tools
from langgraph_evidence.gate.call import Call
from langgraph_evidence.gate.correcting import flattening
from langgraph_evidence.gate.performing import Guarded, perform
from langgraph_evidence.record.canonical import canonical
from langgraph_evidence.runs.plan import Plan, adrive, drive, setting

F = TypeVar("F", bound=Callable[..., Any])
_MANAGERS = (BaseCallbackManager, BaseRunManager)  # LangChain hands these over by name.


@overload
def gated(function: F, /) -> F: ...
@overload
def gated(*, name: str | None = None, idempotent: bool = False) -> Callable[[F], F]: ...
def gated(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    idempotent: bool = False,
) -> Any:
    """Run a function only as the policy allows, and once for each decision.

    Without approval it raises `NotApproved`. Beneath `@tool`, the model is told instead.
    """
    if function is None:
        return functools.partial(gated, name=name, idempotent=idempotent)
    if not inspect.isroutine(function):
        raise GateError("@gated goes on a function, beneath @tool or @task; name it with name=")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise GateError("@gated cannot guard a generator, whose work would outlast the call")
    signature = inspect.signature(function)
    receiver = _receiver(function, signature)
    rest = next((k for k, one in signature.parameters.items() if one.kind is one.VAR_KEYWORD), "")
    hints = functools.cache(lambda: _hints(function, signature))
    injected = functools.cache(lambda: {k for k, one in hints().items() if compat.is_injected(one)})

    def validate(action: Any, changed: Collection[str]) -> Any:
        for key in hints().keys() & changed:
            hint, given, own = hints()[key], {key: action[key]}, signature.parameters[key]
            if own.kind is own.VAR_POSITIONAL:
                hint = GenericAlias(tuple, (hint, ...))
            elif own.kind is own.VAR_KEYWORD:
                hint = get_args(hint)[0] if get_origin(hint) is Unpack else _by_name(hint)
            with suppress(PydanticUserError):  # Pydantic cannot check this annotation.
                check_kept(given, TypeAdapter(_by_name(hint)).validate_python(given))
        return action

    def plan(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan[Any]:
        bound, invocation = signature.bind(*args, **kwargs), tools.invocation_of(gate)
        bound.apply_defaults()
        # Nothing supplies a plain `InjectedToolArg`. If the schema offers it, the model does.
        by_hand = {k for k in injected() if _by_hand(hints()[k]) and is_data(bound.arguments[k])}
        offered = arguments.offered(invocation.tool) if invocation and by_hand else ()
        left_out = injected() - by_hand.intersection(offered)
        action = {
            key: value
            for key, value in bound.arguments.items()
            if key not in left_out and not isinstance(value, _MANAGERS)
            if not (key == receiver and _is_receiver(key, value))
        }
        if invocation:
            try:
                to_json(action)
            except GateError as error:
                invocation.tell(arguments.explained(error))
        call = Call.here(action, name or function.__name__, idempotent=idempotent)

        def act(decision: Decision, corrected: Any) -> Any:
            # The gate waited for the database, and other code may hold these same objects.
            now = {"action": to_json(action)}
            if canonical(now["action"]) != canonical(call.sections["action"]):
                raise GateError(
                    f"{guard.difference(call.sections, now)} while the gate was deciding; "
                    "the action did not run. Give each call its own copy of its arguments"
                )
            target = interceptors.supervised(function, bool(decision.approvers) and not idempotent)
            if (signed := corrected or with_signed_text(action, decision.action)) is action:
                return target(*args, **kwargs)
            bound.arguments.update(signed)
            return target(*bound.args, **bound.kwargs)

        if invocation is None:
            return (yield from perform(call, Guarded(act, _raise, validate=validate)))
        with setting(tools.current, None):  # A recursive call is no call of the tool.
            checked = invocation.validate and flattening(invocation.validate, rest, action)
            guarded = Guarded(act, invocation.refuse, invocation.tool, invocation.tell, checked)
            try:
                return (yield from perform(call, guarded))
            finally:
                invocation.note = guarded.note

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return drive(plan(args, kwargs))

    async def awrapper(*args: Any, **kwargs: Any) -> Any:
        return await adrive(plan(args, kwargs))

    gate = functools.wraps(function)(awrapper if inspect.iscoroutinefunction(function) else wrapper)
    tools.register(gate)
    return gate


def _raise(decision: Decision) -> NoReturn:
    raise not_approved(decision)


def _hints(function: Callable[..., Any], signature: inspect.Signature) -> dict[str, Any]:
    names, hints = getattr(inspect.unwrap(function), "__globals__", {}), {}
    for key, parameter in signature.parameters.items():
        # One by one: a name may be one that only a type checker, or an enclosing function, sees.
        with suppress(NameError):
            alone = SimpleNamespace(__annotations__={key: parameter.annotation})
            hints.update(get_type_hints(alone, names, include_extras=True))
    return {key: hint for key, hint in hints.items() if hint is not inspect.Parameter.empty}


def _by_name(hint: Any) -> Any:
    return GenericAlias(dict, (str, hint))


def _by_hand(hint: Any) -> bool:
    return any(InjectedToolArg in (mark, type(mark)) for mark in getattr(hint, "__metadata__", ()))


def _receiver(function: Callable[..., Any], signature: inspect.Signature) -> str | None:
    """The parameter that may be a method's `self` or `cls`, which is no part of the action."""
    in_class = function.__qualname__.rpartition(".")[0].rpartition(".")[2] not in ("", "<locals>")
    first = next(iter(signature.parameters), None)
    return (
        first if in_class and not inspect.ismethod(function) and first in ("self", "cls") else None
    )


def _is_receiver(name: str, value: object) -> bool:
    """A static method can have a parameter of that name too, such as a ticket's class."""
    return isinstance(value, type) or (name == "self" and type(value).__module__ != "builtins")
