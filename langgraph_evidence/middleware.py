"""The policy applied to every tool call of a `create_agent` agent. It needs the extra `agents`.

The gate stands behind all other middleware, wherever this one is listed, and behind the tool's own
validation: the action is the arguments that the tool's function is about to receive.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NoReturn

from langchain.agents.middleware import AgentMiddleware, ToolCallRequest
from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool
from langgraph.errors import GraphInterrupt

from langgraph_evidence import compat
from langgraph_evidence.approval.action import to_json, with_signed_text
from langgraph_evidence.approval.decision import Decision, not_approved
from langgraph_evidence.errors import EvidenceError, GateError, NotApproved
from langgraph_evidence.gate import arguments, interceptors, tools
from langgraph_evidence.gate.call import Call
from langgraph_evidence.gate.correcting import with_note
from langgraph_evidence.gate.performing import Guarded, perform
from langgraph_evidence.runs import callbacks
from langgraph_evidence.runs.execution import Execution
from langgraph_evidence.runs.plan import Plan, Wait, adrive, drive, setting
from langgraph_evidence.runs.stops import StandDown

__all__ = ["EvidenceMiddleware"]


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

    # These two do nothing. They stay because they are public, and a subclass may call them.
    def wrap_model_call(self, request: Any, handler: Any) -> Any:
        return handler(request)

    async def awrap_model_call(self, request: Any, handler: Any) -> Any:
        return await handler(request)

    def _around(
        self, request: ToolCallRequest, handler: Any, driver: Callable[[Plan[Any]], Any]
    ) -> Plan[Any]:
        """Run the middleware after this one, with the gate in place of their last step."""
        rest, execute = compat.split_handler(handler)
        stops: list[Exception] = []

        def last(final: ToolCallRequest) -> Plan[Any]:
            if stops:
                raise stops[0]
            try:
                return (yield Wait.of(lambda: execute(self._guarded(final, driver))))
            except (GraphInterrupt, StandDown, GateError) as stop:
                stops.append(stop)
                raise

        try:
            result = yield Wait.of(lambda: rest(request, lambda final: driver(last(final))))
        except Exception:
            if not stops:
                raise
        if not stops:
            return result
        # Other middleware may have caught the stop, taking it for an error of the tool.
        raise stops[0]

    def _guarded(
        self, request: ToolCallRequest, driver: Callable[[Plan[Any]], Any]
    ) -> ToolCallRequest:
        if (tool := request.tool) is None:  # The model made the name up, and is told so.
            return request
        compat.check_tools()
        siblings = compat.tools_of_node(request.runtime) if request.runtime else ()
        # Our own copy: nobody else can change it between the signature and the call.
        call = request.tool_call.copy()
        call["args"] = copy.deepcopy(call["args"])
        method, idempotent = "invoke" if driver is drive else "ainvoke", self._idempotent

        def invoke(given: Mapping[str, Any], config: Any = None) -> Plan[Any]:
            check = _SubAgentCheck(siblings or (), method == "ainvoke", tool.name, given["id"])
            with setting(callbacks.tool_check, check):
                plan = _gate(tool, method, call["args"], given, config, tool.name in idempotent)
                return (yield from plan)

        guarded = compat.tool_with(tool, **{method: lambda *given: driver(invoke(*given))})
        return request.override(tool=guarded, tool_call=call)


class _SubAgentCheck:
    """Keeps a model from reaching a guarded tool by way of a sub-agent that has no gate."""

    def __init__(self, tools: Iterable[BaseTool], is_async: bool, name: str, call: object) -> None:
        outer = callbacks.tool_check.get()
        inherited = outer.tools if isinstance(outer, _SubAgentCheck) else ()
        self.tools: list[BaseTool] = [*tools, *inherited]
        self.is_async, self.own, self.task = is_async, (name, call), callbacks.here().execution

    def __call__(self, name: object, call: object, task: Execution | None) -> None:
        # A model chooses the id of its call, and can repeat ours or give none. Code that invokes a
        # tool gives none either, and does not stand in an agent's own node for tools.
        by_code = call is None and (task is self.task or not task or task.node != "tools")
        if by_code or ((name, call) == self.own and task is self.task):
            return
        if any(tool.name == name and not tools.gate_of(tool, self.is_async) for tool in self.tools):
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
    is_async, own_invoke = method == "ainvoke", compat.overrides_invoke(tool)

    def tell(content: Any) -> ToolMessage:
        return ToolMessage(content, name=tool.name, tool_call_id=given["id"], status="error")

    def run(target: BaseTool, args: Mapping[str, Any] = given["args"]) -> Any:
        return getattr(target, method)({**given, "args": args}, config)

    try:
        arguments.check_none_lost(tool, proposed, given["args"])
    except arguments.UnusableArguments as error:
        return tell(arguments.explained(error))
    if not own_invoke and tools.gate_of(tool, is_async):
        try:
            return (yield Wait.of(lambda: run(tool)))
        except NotApproved as refusal:
            return tell(str(refusal))
    # Parsed once, since twice could give two answers: validators and default factories are code.
    args: tuple[Any, ...] = ()
    try:
        if own_invoke:  # Such a tool may do anything with its input, so that is the action.
            kwargs = arguments.with_defaults(tool, is_async, given["args"])
        else:
            args, kwargs = arguments.received(tool, is_async, given["args"], given["id"])
    except arguments.UnusableArguments as error:
        return tell(arguments.explained(error))
    except Exception as error:  # The tool reports its invalid arguments in its usual way.
        if own_invoke:
            raise
        failing = compat.parsing_with(tool, functools.partial(_fail, error))
        return (yield Wait.of(lambda: run(failing)))
    names = [*tool.args, *map(str, range(len(args)))][: len(args)] if args else []
    received = {**dict(zip(names, args, strict=True)), **kwargs}
    action = _not_injected(tool, received, proposed, given["args"])
    try:
        to_json(action)
    except GateError as error:
        return tell(arguments.explained(error))

    def act(decision: Decision, corrected: Any) -> Any:
        signed = received | (corrected or with_signed_text(action, decision.action))
        if own_invoke:
            return run(tool, signed)
        target, function = tool, getattr(tool, "coroutine", None)
        once = bool(decision.approvers) and not idempotent
        if (supervised := interceptors.supervised(function, once)) is not function:
            target = compat.tool_with(tool, coroutine=supervised)
        parsed = tuple(map(signed.get, names)), {key: signed[key] for key in kwargs}
        return run(compat.parsing_with(target, lambda *_: parsed))

    call = Call.here(action, tool.name, idempotent=idempotent, tool_call=given["id"])
    validate = functools.partial(arguments.validated, tool, is_async, given["args"], given["id"])
    guarded = Guarded(act, lambda no: tell(str(not_approved(no))), tool, tell, validate)
    return with_note((yield from perform(call, guarded)), given["id"], guarded.note)


def _fail(error: Exception, *_: object) -> NoReturn:
    raise error


def _not_injected(
    tool: BaseTool, received: dict[str, Any], proposed: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Whatever a model, a middleware or a default supplied is in the action, under any name."""
    supplied = {key for key in given if key in proposed and given[key] is proposed[key]}
    is_json = isinstance(tool.args_schema, dict)
    defaults = (
        received if is_json else compat.without_injected(tool, received)
    ).keys() - given.keys()
    # LangChain filters these two names, even where they are fields of the tool's own.
    defaults |= {key for key in ("callbacks", "run_manager") if received.get(key) is not None}
    return {key: value for key, value in received.items() if key in supplied or key in defaults}
