"""Letting a `@gated` function know that it is a tool's, and answer the model through LangChain.

A function is handed nothing that says so, and other decorators may stand between it and its tool.
So the first use of `@gated` wraps `BaseTool.run` and `arun`. A tool whose function has no gate runs
as it always did.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn
from weakref import WeakSet

from langchain_core.exceptions import ModelError
from langchain_core.tools import BaseTool, ToolException

from langgraph_evidence import compat, errors
from langgraph_evidence.approval.decision import Decision, not_approved
from langgraph_evidence.gate import arguments

_gates: WeakSet[Any] = WeakSet()


class NotApproved(errors.NotApproved, ModelError):
    """What gates raise. `ToolRetryMiddleware` retries every error but a `ModelError`."""


class _Refused(NotApproved, ToolException):
    """On its way from a tool's function to LangChain, which makes a message of it."""


@dataclass
class Invocation:
    """One call of a tool whose function is gated."""

    tool: BaseTool
    gate: object
    runner: BaseTool
    """The copy of the tool that makes this call."""

    def tell(self, content: Any, error: ToolException | None = None) -> NoReturn:
        """End the call with an error message, whatever the tool's `response_format`.

        It is raised, so that no decorator on the way takes it for the function's result.
        """
        vars(self.runner)["handle_tool_error"] = lambda _: content
        raise error or ToolException(content)

    def refuse(self, decision: Decision) -> NoReturn:
        text = str(not_approved(decision))
        self.tell(text, _Refused(text, decision))


_current: ContextVar[Invocation | None] = ContextVar("evidence_tool", default=None)


def invocation_of(gate: object) -> Invocation | None:
    """None unless this gate is the function of the tool that is running."""
    found = _current.get()
    return found if found and found.gate is gate else None


@contextmanager
def within(invocation: Invocation | None) -> Iterator[None]:
    token = _current.set(invocation)
    try:
        yield
    finally:
        with suppress(ValueError):  # The collector closes an abandoned call in another context.
            _current.reset(token)


def gate_of(tool: BaseTool, is_async: bool) -> object:
    """The gate of the function that will run, beneath any other decorators. None if it has none."""
    function = compat.function_of(tool, is_async)
    while True:
        function = inspect.unwrap(function, stop=lambda f: _is_gate(f) or inspect.ismethod(f))
        if isinstance(function, functools.partial):
            function = function.func
        elif inspect.ismethod(function):
            function = function.__func__
        else:
            return function if _is_gate(function) else None


def _is_gate(function: object) -> bool:
    return inspect.isfunction(function) and function in _gates


def check() -> None:
    compat.check_tools()
    compat.check_tool_node()


def _begin(tool: BaseTool, is_async: bool) -> Invocation | None:
    if (gate := gate_of(tool, is_async)) is None:
        return None
    check()

    def parse(given: Any, call: str | None) -> compat.Parsed:
        try:
            return arguments.received(tool, is_async, given, call)
        except arguments.Unfit as error:
            invocation.tell(arguments.explained(error))

    invocation = Invocation(tool, gate, compat.parsing_with(tool, parse))
    return invocation


@contextmanager
def _running(tool: BaseTool, is_async: bool) -> Iterator[BaseTool]:
    with within(invocation := _begin(tool, is_async)):
        yield invocation.runner if invocation else tool


def register(gate: object) -> None:
    """Note a function that `@gated` has made."""
    _install()
    _gates.add(gate)


@functools.cache
def _install() -> None:
    stock_run, stock_arun = BaseTool.run, BaseTool.arun

    @functools.wraps(stock_run)
    def run(self: BaseTool, /, *args: Any, **options: Any) -> Any:
        with _running(self, False) as tool:
            return stock_run(tool, *args, **options)

    @functools.wraps(stock_arun)
    async def arun(self: BaseTool, /, *args: Any, **options: Any) -> Any:
        with _running(self, True) as tool:
            return await stock_arun(tool, *args, **options)

    BaseTool.run, BaseTool.arun = run, arun  # type: ignore[method-assign, assignment]
