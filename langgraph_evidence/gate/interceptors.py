"""Checking that the interceptors of `langchain-mcp-adapters` send what was signed.

They run inside the tool's function, and so behind the gate, where they can change the call or send
it twice. One more, added as the last, sees what is about to be sent.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

from langgraph_evidence import compat
from langgraph_evidence.approval import guard
from langgraph_evidence.approval.action import to_json
from langgraph_evidence.approval.exact import original
from langgraph_evidence.errors import GateError
from langgraph_evidence.record.canonical import canonical


def supervised(function: Any, once: bool) -> Any:
    """`function` with its interceptors checked. With `once`, they may not repeat the call."""
    inner = inspect.unwrap(function)
    name, interceptors = compat.mcp_tool(inner) or ("", [])
    if not interceptors:
        return function
    if inner is not function:
        raise GateError(
            f"the interceptors of MCP tool {name!r} cannot be checked beneath another decorator; "
            "the call was not sent. Move that decorator's work into middleware"
        )

    @functools.wraps(function)
    async def call(runtime: object = None, **arguments: Any) -> Any:
        last = _FinalCheck(name, arguments, once)
        checked = compat.with_interceptors(inner, [*interceptors, last])
        try:
            result = await checked(runtime, **arguments)
        except Exception:
            if last.refusal is None:
                raise
        if last.refusal:  # Even if another interceptor caught it.
            raise last.refusal
        return result

    return call


class _FinalCheck:
    def __init__(self, name: str, arguments: dict[str, Any], once: bool) -> None:
        self.signed = {"tool": name, "action": to_json(arguments)}
        self.once, self.sent = once, False
        self.refusal: GateError | None = None

    async def __call__(self, request: Any, handler: Any) -> Any:
        try:
            self._check({"tool": request.name, "action": to_json(request.args)})
        except GateError as error:
            self.refusal = error
            raise
        self.sent = True
        return await handler(request)

    def _check(self, now: dict[str, Any]) -> None:
        if canonical(now) != canonical(self.signed) or original(now) != original(self.signed):
            raise GateError(
                f"an MCP interceptor changed the call behind the gate "
                f"({guard.difference(self.signed, now)}), and that call was not sent. "
                "Make the change in middleware, so that it is signed"
            )
        if self.sent and self.once:
            raise GateError(
                "an MCP interceptor tried to send a signed call again. It was sent once, and may "
                "have run. Retry in middleware, or declare the tool idempotent"
            )
