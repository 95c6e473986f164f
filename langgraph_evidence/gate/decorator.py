"""The gate around a function: its arguments are the action, and its result is recorded."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, TypeVar, get_type_hints, overload

from langchain_core.messages import ToolMessage
from langgraph.errors import GraphBubbleUp

from langgraph_evidence.approval import guard
from langgraph_evidence.approval.action import plain
from langgraph_evidence.approval.decision import Decision, not_approved
from langgraph_evidence.checkpoint.plan import Plan, Step, adrive, drive
from langgraph_evidence.checkpoint.replaying import Replayed
from langgraph_evidence.checkpoint.run import describe
from langgraph_evidence.errors import GateError
from langgraph_evidence.gate import _langchain as lc
from langgraph_evidence.gate.call import Call
from langgraph_evidence.gate.protocol import meet
from langgraph_evidence.record.canonical import canonical
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op

F = TypeVar("F", bound=Callable[..., Any])


def perform(call: Call | Replayed, act: Step, refuse: Callable[[Decision], Any]) -> Plan[Any]:
    """Act once if the gate allows it. When the node runs again, it gets the recorded result."""
    if isinstance(call, Replayed):
        return (yield from call.stand_in.perform(call, refuse))
    call.run.acting.add(act)
    try:
        return (yield from _perform(call, act, refuse))
    finally:
        call.run.acting.discard(act)


def _perform(call: Call, act: Step, refuse: Callable[[Decision], Any]) -> Plan[Any]:
    run, cipher = call.run, call.run.recorder.session.cipher
    answer = yield from meet(call, records=True)
    if not answer.decision:
        return refuse(answer.decision)
    if answer.recorded is not None:
        return run.serde.loads_typed(answer.recorded)

    def record(content: Callable[[Txn], dict[str, Any]]) -> Plan[None]:
        def work(txn: Txn) -> Op[None]:
            yield from ()
            node, decision = call.execution.node, answer.decision
            txn.append(
                "result", node, decision.request_id, attempt=decision.attempt, **content(txn)
            )

        return run.recorder.write(run.thread, run, work)

    try:
        result = yield act
    except GraphBubbleUp:
        raise
    except Exception as error:
        call.give_back()
        text = describe(error)
        yield from record(lambda txn: {"error": txn.value(text)})
        raise
    try:
        typed = cipher.reveal_typed(*run.serde.dumps_typed(result))
    except TypeError:  # It ran, and that must be on record. It just cannot be handed out again.
        yield from record(lambda txn: {"returned": txn.value(repr(result)), "lossy": True})
    else:
        yield from record(lambda txn: {"returned": txn.refer(txn.encoder.typed(typed))})
    return result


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

    Without approval it raises `NotApproved`. Directly beneath `@tool`, the model is told instead.
    """
    if function is None:
        return functools.partial(gated, name=name, idempotent=idempotent)
    if not inspect.isroutine(function):
        raise GateError("@gated goes on a function, beneath @tool or @task; name it with name=")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise GateError("@gated cannot guard a generator, whose work would outlast the call")
    signature = inspect.signature(function)
    injected = functools.cache(lambda: _injected(function, signature))

    def plan(args: tuple[Any, ...], kwargs: dict[str, Any], as_tool: bool) -> Plan[Any]:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        action = {key: value for key, value in bound.arguments.items() if key not in injected()}
        call = Call.here(action, name or function.__name__, idempotent=idempotent)

        def refuse(decision: Decision) -> ToolMessage | str:
            error = not_approved(decision)
            if not as_tool:
                raise error
            if call.tool_call is None:
                return str(error)
            return ToolMessage(str(error), tool_call_id=call.tool_call, status="error")

        def act() -> Any:
            # The gate waited for the database, and other code may hold these same objects.
            now = {"action": plain(action)}
            if canonical(now["action"]) != canonical(call.sections["action"]):
                raise GateError(
                    f"{guard.difference(call.sections, now)} while the gate was deciding; "
                    "nothing ran. Give each call its own copy of its arguments"
                )
            return function(*args, **kwargs)

        return perform(call, Step.of(act), refuse)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return drive(plan(args, kwargs, lc.called_by_tool()))

    async def awrapper(*args: Any, **kwargs: Any) -> Any:
        return await adrive(plan(args, kwargs, lc.called_by_tool()))

    return functools.wraps(function)(awrapper if inspect.iscoroutinefunction(function) else wrapper)


def _injected(function: Callable[..., Any], signature: inspect.Signature) -> set[str]:
    """The parameters that are no part of the action."""
    names, hints = getattr(inspect.unwrap(function), "__globals__", {}), {}
    for key, parameter in signature.parameters.items():
        # One by one: a name may be one that only a type checker, or an enclosing function, sees.
        with suppress(NameError):
            alone = SimpleNamespace(__annotations__={key: parameter.annotation})
            hints.update(get_type_hints(alone, names, include_extras=True))
    in_class = function.__qualname__.rpartition(".")[0].rpartition(".")[2] not in ("", "<locals>")
    first = list(signature.parameters)[: in_class and not inspect.ismethod(function)]
    method = {"self", "cls"}.intersection(first)
    return method | {key for key, hint in hints.items() if lc.is_injected(hint)}
