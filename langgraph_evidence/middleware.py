"""The policy applied to every tool call of a `create_agent` agent. It needs the extra `agents`.

The gate stands behind all other middleware, wherever this one is listed, and behind the tool's own
validation: the action is the arguments that the tool's function is about to receive.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from langchain.agents.middleware import AgentMiddleware, ToolCallRequest
from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, StructuredTool, Tool
from langgraph.errors import GraphInterrupt

from langgraph_evidence.approval.action import plain
from langgraph_evidence.approval.decision import not_approved
from langgraph_evidence.checkpoint import watch
from langgraph_evidence.checkpoint.plan import Plan, Step, adrive, drive
from langgraph_evidence.checkpoint.recorder import StandDown
from langgraph_evidence.checkpoint.run import Run
from langgraph_evidence.errors import EvidenceError, GateError, NotApproved
from langgraph_evidence.gate import decorator
from langgraph_evidence.gate.call import Call

__all__ = ["EvidenceMiddleware"]

# The tool calls that have paused or stood down, each with the namespace of its agent.
_stopped: WeakKeyDictionary[Run, set[tuple[str, object]]] = WeakKeyDictionary()


class EvidenceMiddleware(AgentMiddleware[Any, Any]):
    """Runs a tool only as the saver's policy allows. Otherwise the model is told why not.

    `idempotent` names the tools that are safe to repeat, so that one signature also covers retries.
    """

    def __init__(self, *, idempotent: Collection[str] = ()) -> None:
        super().__init__()
        if not isinstance(idempotent, list | tuple | set | frozenset) or not all(
            isinstance(name, str) for name in idempotent
        ):
            raise EvidenceError('idempotent must be a list of tool names, such as ["refund"]')
        self._idempotent = frozenset(idempotent)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Any) -> Any:
        return drive(self._around(request, handler, drive))

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Any) -> Any:
        return await adrive(self._around(request, handler, adrive))

    def wrap_model_call(self, request: Any, handler: Any) -> Any:
        _check_no_pause_was_lost()
        return handler(request)

    async def awrap_model_call(self, request: Any, handler: Any) -> Any:
        _check_no_pause_was_lost()
        return await handler(request)

    def _around(
        self, request: ToolCallRequest, handler: Any, driver: Callable[[Plan[Any]], Any]
    ) -> Plan[Any]:
        """Run the middleware after this one, with the gate in place of their last step."""
        rest, execute = _split(handler)
        stops: list[Exception] = []

        def last(final: ToolCallRequest) -> Plan[Any]:
            if stops:
                raise stops[0]
            try:
                return (yield Step.of(lambda: execute(self._guarded(final, driver))))
            except (GraphInterrupt, StandDown, GateError) as stop:
                stops.append(stop)
                raise

        run, agent = _agent_here()
        stopped = _stopped.setdefault(run, set()) if run else set()
        stopped.discard((agent, request.tool_call["id"]))
        try:
            result = yield Step.of(lambda: rest(request, lambda final: driver(last(final))))
        except Exception:
            if not stops:
                raise
        if not stops:
            return result
        # Raised whatever the others made of it: to them it may have looked like the tool's error.
        if not isinstance(stops[0], GateError):
            stopped.add((agent, request.tool_call["id"]))
        raise stops[0]

    def _guarded(
        self, request: ToolCallRequest, driver: Callable[[Plan[Any]], Any]
    ) -> ToolCallRequest:
        if (tool := request.tool) is None:  # The model made the name up, and is told so.
            return request
        # Our own copy: nobody else can change it between the signature and the call.
        call = request.tool_call.copy()
        call["args"] = copy.deepcopy(call["args"])
        method, idempotent = "invoke" if driver is drive else "ainvoke", self._idempotent

        def invoke(given: Mapping[str, Any], config: Any = None) -> Plan[Any]:
            siblings = getattr(request.runtime, "tools", None) or ()
            token = watch.screen.set(_Screen(siblings, method, tool.name, given["id"]))
            try:
                plan = _gate(tool, method, call["args"], given, config, tool.name in idempotent)
                return (yield from plan)
            finally:
                watch.screen.reset(token)

        guarded = _with(tool, **{method: lambda *given: driver(invoke(*given))})
        return request.override(tool=guarded, tool_call=call)


class _Screen:
    """Keeps a model from reaching a guarded tool by way of a sub-agent that has no gate."""

    def __init__(self, tools: Iterable[BaseTool], method: str, name: str, call: object) -> None:
        outer = watch.screen.get()
        self.tools: list[BaseTool] = [*tools, *(outer.tools if isinstance(outer, _Screen) else ())]
        self.method, self.own = method, (name, call)

    def __call__(self, name: object, call: object) -> None:
        if call is None or (name, call) == self.own:
            return
        if any(tool.name == name and not _is_gated(tool, self.method) for tool in self.tools):
            raise GateError(
                f"a sub-agent called {name!r}, which the agent above it has under the policy; it "
                "did not run. Give that sub-agent an EvidenceMiddleware too"
            )


def _gate(
    tool: BaseTool,
    method: str,
    proposed: Mapping[str, Any],
    given: Mapping[str, Any],
    config: Any,
    idempotent: bool,
) -> Plan[Any]:
    """`given` is the tool call, with what LangGraph injects added to the `proposed` arguments."""

    def tell(text: object) -> ToolMessage:
        return ToolMessage(str(text), name=tool.name, tool_call_id=given["id"], status="error")

    def calling(target: BaseTool) -> Step:
        return Step.of(lambda: getattr(target, method)(given, config))

    if _has_own_entry(tool):  # It may do anything with its input, so the input is the action.
        target, received = tool, dict(given["args"])
    elif _is_gated(tool, method):
        try:
            return (yield calling(tool))
        except NotApproved as refusal:
            return tell(refusal)
    else:
        target, parsed = _parsed_once(tool, given)
        if parsed is None:  # The tool reports its invalid arguments in its usual way.
            return (yield calling(target))
        received = parsed
    try:
        action = plain(_not_injected(tool, received, proposed, given["args"]))
    except GateError as error:
        return tell(f"The action did not run: it cannot be put to the policy. Reason: {error}")
    call = Call.here(action, tool.name, idempotent=idempotent, tool_call=given["id"])
    return (yield from decorator.perform(call, calling(target), lambda no: tell(not_approved(no))))


def _agent_here() -> tuple[Run | None, str]:
    frame = watch.here()
    return frame.run, frame.execution.ns.rpartition("|")[0] if frame.execution else ""


def _check_no_pause_was_lost() -> None:
    run, agent = _agent_here()
    if run and any(agent == where for where, _ in list(_stopped.get(run, ()))):
        raise GateError(
            "a tool call had to stop, and a middleware listed before EvidenceMiddleware caught "
            "that as an error. List EvidenceMiddleware first, or let GraphBubbleUp through"
        )


# What follows relies on private parts of LangChain. A test fails when one of them moves.


def _split(handler: Any) -> tuple[Callable[[Any, Any], Any], Callable[[Any], Any]]:
    """The middleware after this one, as one wrapper, and the step that executes the tool."""
    module, name = getattr(handler, "__module__", None), getattr(handler, "__name__", None)
    if module == "langgraph.prebuilt.tool_node":
        return lambda request, execute: execute(request), handler
    if (module, name) == ("langchain.agents.factory", "call_inner"):
        cells = dict(zip(handler.__code__.co_freevars, handler.__closure__, strict=True))
        if cells.keys() == {"inner", "execute"}:
            return cells["inner"].cell_contents, cells["execute"].cell_contents
    raise GateError(
        "EvidenceMiddleware cannot find the step that executes the tool; nothing ran. List it "
        "directly in create_agent(middleware=[...]), or upgrade langgraph-evidence"
    )


def _with(tool: BaseTool, **methods: object) -> BaseTool:
    """A copy of `tool` with other methods. The user's own object never changes."""
    changed = copy.copy(tool)
    vars(changed).update(methods)
    return changed


def _has_own_entry(tool: BaseTool) -> bool:
    homes = (getattr(tool, name).__module__ for name in ("invoke", "ainvoke", "run", "arun"))
    return not all(home.startswith("langchain_core.tools.") for home in homes)


def _is_gated(tool: BaseTool, method: str) -> bool:
    """Whether the function that will run has a gate of its own."""
    function: Any = tool._run
    if method == "ainvoke" and type(tool)._arun is not BaseTool._arun:
        function = tool._arun
    if type(tool) is StructuredTool or type(tool) is Tool:
        function = (tool.coroutine if method == "ainvoke" else None) or tool.func

    def is_gate(candidate: object) -> bool:
        return getattr(candidate, "__globals__", None) is vars(decorator)

    return is_gate(inspect.unwrap(function, stop=is_gate))


def _parsed_once(
    tool: BaseTool, given: Mapping[str, Any]
) -> tuple[BaseTool, dict[str, Any] | None]:
    """A tool that will receive exactly the arguments returned with it, or fail to parse them.

    Parsing twice could give two answers: validators and default factories are code.
    """
    try:
        args, kwargs = tool._to_args_and_kwargs(dict(given["args"]), given["id"])
    except Exception as error:
        failure = error

        def fail(*_: object) -> None:
            raise failure

        return _with(tool, _to_args_and_kwargs=fail), None
    pinned = _with(
        tool,
        _to_args_and_kwargs=lambda *_: (args, dict(kwargs)),
        _run=tool._run,  # Bound to the original, which may keep state.
        _arun=tool._arun,
    )
    names = [*tool.args, *map(str, range(len(args)))] if args else []
    return pinned, {**dict(zip(names, args, strict=False)), **kwargs}


def _not_injected(
    tool: BaseTool, received: dict[str, Any], proposed: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Whatever a model or a middleware supplied is part of the action, under any name."""
    supplied = {key for key in given if key in proposed and given[key] is proposed[key]}
    ordinary = tool._filter_injected_args(received).keys() - given.keys()
    return {key: value for key, value in received.items() if key in supplied or key in ordinary}
