"""Letting a `@gated` function know that it is a tool's, and answer the model through LangChain.

A function is handed nothing that says so, and other decorators may stand between it and its tool.
So the first use of `@gated` wraps `BaseTool.run` and `arun`. A tool whose function has no gate runs
as it always did.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn
from weakref import WeakSet

from langchain_core.exceptions import ModelError
from langchain_core.tools import BaseTool, ToolException

from langgraph_evidence import compat, errors
from langgraph_evidence.approval.decision import Decision, not_approved
from langgraph_evidence.gate import arguments
from langgraph_evidence.gate.correcting import Validate, with_note
from langgraph_evidence.runs.plan import setting

_gates: WeakSet[Any] = WeakSet()


class NotApproved(errors.NotApproved, ModelError):
    """What gates raise. `ToolRetryMiddleware` retries every error but a `ModelError`."""


class _Refused(NotApproved, ToolException):
    """Raised from a tool's function, so that LangChain turns the refusal into a message."""


@dataclass
class Invocation:
    """One call of a tool whose function is gated."""

    tool: BaseTool
    gate: object
    runner: BaseTool
    """The copy of the tool that makes this call."""
    validate: Validate | None = None
    call: str | None = None
    note: str | None = None

    def tell(self, content: Any, error: ToolException | None = None) -> NoReturn:
        """End the call with an error message, whatever the tool's `response_format`.

        It is raised, so that no decorator on the way takes it for the function's result.
        """
        vars(self.runner)["handle_tool_error"] = lambda _: content
        raise error or ToolException(content)

    def refuse(self, decision: Decision) -> NoReturn:
        text = str(not_approved(decision))
        self.tell(text, _Refused(text, decision))


current: ContextVar[Invocation | None] = ContextVar("evidence_tool", default=None)


def invocation_of(gate: object) -> Invocation | None:
    """None unless this gate is the function of the tool that is running."""
    found = current.get()
    return found if found and found.gate is gate else None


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


@contextmanager
def _running(tool: BaseTool, is_async: bool) -> Iterator[Invocation | None]:
    """If the tool's function is gated, gives the call, with a copy of the tool to run."""

    def parse(given: Any, call: str | None) -> compat.Parsed:
        assert invocation is not None
        invocation.call = call
        invocation.validate = functools.partial(arguments.validated, tool, is_async, given, call)
        try:
            return arguments.received(tool, is_async, given, call)
        except arguments.UnusableArguments as error:
            invocation.tell(arguments.explained(error))

    invocation = None
    if gate := gate_of(tool, is_async):
        compat.check_tools()
        invocation = Invocation(tool, gate, compat.parsing_with(tool, parse))
    with setting(current, invocation):
        yield invocation


def register(gate: object) -> None:
    """Note a function that `@gated` has made."""
    _install()
    _gates.add(gate)


@functools.cache
def _install() -> None:
    original_run, original_arun = BaseTool.run, BaseTool.arun

    @functools.wraps(original_run)
    def run(self: BaseTool, /, *args: Any, **options: Any) -> Any:
        with _running(self, False) as own:
            result = original_run(own.runner if own else self, *args, **options)
            return with_note(result, own.call, own.note) if own else result

    @functools.wraps(original_arun)
    async def arun(self: BaseTool, /, *args: Any, **options: Any) -> Any:
        with _running(self, True) as own:
            result = await original_arun(own.runner if own else self, *args, **options)
            return with_note(result, own.call, own.note) if own else result

    BaseTool.run, BaseTool.arun = run, arun  # type: ignore[method-assign, assignment]
