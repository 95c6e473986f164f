"""Acting behind a gate: once for each pass, and with the result or the failure on record."""

from __future__ import annotations

import asyncio
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, ToolException
from langgraph.errors import GraphBubbleUp
from langgraph.types import Command

from langgraph_evidence.approval.decision import Decision
from langgraph_evidence.errors import GateError
from langgraph_evidence.gate import positions
from langgraph_evidence.gate.call import Call
from langgraph_evidence.gate.correcting import Validate
from langgraph_evidence.gate.protocol import decide
from langgraph_evidence.record.encode import Typed
from langgraph_evidence.runs.plan import Plan, Wait
from langgraph_evidence.runs.redact import describe
from langgraph_evidence.runs.replaying import Replayed
from langgraph_evidence.runs.writer import Rows, as_work
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op


@dataclass(eq=False)
class Guarded:
    """The function or tool behind a gate, and how its caller learns that it did not run."""

    act: Callable[[Decision, Any], Any]
    """Its second argument is the action as an approver corrected it, if one did."""
    refuse: Callable[[Decision], Any]
    tool: BaseTool | None = None
    tell: Callable[[Any], Any] | None = None
    """For a tool: ends its call with an error message that has this content."""
    validate: Validate | None = None
    note: str | None = None
    """Set by the gate: what a model is to be told of a correction."""

    def failed(self, call: str | None, reported: Any) -> Any:
        """Report a recorded failure again. In a replay, its tool call may have a new id."""
        if call and isinstance(reported, ToolMessage):
            return reported.model_copy(update={"tool_call_id": call})
        if not (isinstance(reported, dict) and "told" in reported):
            return reported
        if self.tell is None:
            raise ToolException(reported["told"])
        return self.tell(reported["told"])


def perform(call: Call | Replayed, guarded: Guarded) -> Plan[Any]:
    """Act once if the gate allows it. When the node runs again, it gets the recorded result."""
    if isinstance(call, Replayed):
        failed = functools.partial(guarded.failed, call.tool_call)
        noted = functools.partial(setattr, guarded, "note")
        return (yield from call.double.perform(call, guarded.refuse, failed, noted))
    call.run.gates.acting.add(guarded)
    try:
        return (yield from _perform(call, guarded))
    finally:
        call.run.gates.acting.discard(guarded)


def _perform(call: Call, guarded: Guarded) -> Plan[Any]:
    run, answer = call.run, (yield from decide(call, True, guarded.validate))
    guarded.note = answer.note
    positions.skip(call.configurable, answer.drew)
    if not (decision := answer.decision):
        if guarded.tool:  # Whatever retries a tool on any error must get the same answer.
            call.allow_retry()
        return guarded.refuse(decision)
    if answer.recorded is not None:
        recorded = run.serde.loads_typed(answer.recorded)
        if not answer.failed:
            return recorded
        call.allow_retry()
        return guarded.failed(call.tool_call, recorded)
    drawn = call.execution.drew[decision.request_id] = Counter()
    try:
        with positions.counting(call.configurable, drawn):
            result = yield Wait.of(lambda: guarded.act(decision, answer.corrected))
    except GraphBubbleUp:
        raise
    except asyncio.CancelledError as error:  # As by a timeout. It cannot wait for a commit.
        run.backlog.waiting.append(
            _failure_row(call, decision, error, _for_model(guarded.tool, error))
        )
        raise
    except Exception as error:
        row = _failure_row(call, decision, error, _for_model(guarded.tool, error))
        yield from run.write(as_work(row))
        raise
    if reported := _reported_error(result, call.tool_call):
        row = _failure_row(call, decision, reported, result)
    elif typed := run.serialise(result):
        row = _result_row(call, decision, {"returned": typed})
    else:  # It ran, and that must be on record. It just cannot be handed out again.
        row = _result_row(call, decision, {"returned": repr(result)}, lossy=True)
    yield from run.write(as_work(row))
    return result


def _failure_row(call: Call, decision: Decision, error: BaseException, reported: object) -> Rows:
    call.allow_retry()
    typed = None if reported is None else call.run.serialise(reported)
    return _result_row(call, decision, {"error": describe(error), "reported": typed})


def _result_row(
    call: Call, decision: Decision, contents: dict[str, Typed | str | None], **fields: Any
) -> Rows:
    def append(txn: Txn) -> Op[None]:
        run, node, request = call.run, call.execution.node, decision.request_id
        if not (yield from run.continuity.has_attempt(txn, run.id, request, decision.attempt)):
            return
        refs = {name: txn.value(content) for name, content in contents.items()}
        drew = call.execution.drew[request] or None
        txn.append("result", node, request, attempt=decision.attempt, drew=drew, **refs, **fields)

    return append


def _reported_error(result: object, call: str | None) -> ToolException | None:
    """The error that a result reports. Among several messages, only the call's own count."""
    for message in _messages(result):
        own = isinstance(result, ToolMessage) or message.get("tool_call_id") == call
        if own and message.get("status") == "error":
            return ToolException(message.get("content") or "the tool reported an error")
    return None


def _messages(value: object, in_command: bool = False, depth: int = 4) -> Iterator[dict[str, Any]]:
    """The tool messages in a result. At most they are in a list, in an update, in `Command`s."""
    if depth < 0:
        return
    if isinstance(value, ToolMessage):
        yield {"tool_call_id": value.tool_call_id, "status": value.status, "content": value.text}
    elif isinstance(value, Command):
        yield from _messages(value.update, True, depth - 1)
    elif in_command and isinstance(value, dict) and "tool_call_id" in value:
        yield value
    elif isinstance(value, list | tuple) or (in_command and isinstance(value, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _messages(item, in_command, depth - 1)


def _for_model(tool: BaseTool | None, error: BaseException) -> dict[str, Any] | None:
    """What the model is to hear of this error if another call's pause makes the node run again.

    Only the error's type is given, unless the tool's `handle_tool_error` lets the model see more.
    """
    if tool is None or isinstance(error, GateError):
        return None
    if isinstance(error, ToolException) and (handler := tool.handle_tool_error):
        with suppress(Exception):
            said = handler(error) if callable(handler) else handler
            return {"told": str(error) if said is True else said}
    return {"told": f"The tool failed with {type(error).__name__}, and may have had its effect."}
