"""How gates and savers learn that the code calling them is a replay."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

from langchain_core.callbacks import BaseCallbackHandler

from langgraph_evidence.record.canonical import Json
from langgraph_evidence.runs.plan import Plan


class GateDouble(BaseCallbackHandler):
    """Answers in place of the gates. A handler, so that it also travels in a node's config."""

    def stop_at(self, call: Replayed) -> NoReturn:
        """Answer a call of `gated_interrupt`."""
        raise NotImplementedError

    def perform(
        self,
        call: Replayed,
        refuse: Callable[[Any], Any],
        failed: Callable[[Any], Any],
        noted: Callable[[str], None],
    ) -> Plan[Any]:
        """Answer for a guarded function, which is not passed in and so cannot run.

        For an error that a tool reported, `failed` returns or raises what the tool's caller got.
        `noted` takes what a model was told of an approver's correction.
        """
        raise NotImplementedError


class Replayed(NamedTuple):
    """A call of a gate in a replay. It has no run and no log, so no request can come of it."""

    double: GateDouble
    task: str
    name: str
    sections: Mapping[str, Json]
    tool_call: str | None
    whole_tool: bool
    """The gate stands around a tool, and not around the tool's function."""


current: ContextVar[GateDouble | None] = ContextVar("evidence_replay", default=None)


def find_double(callbacks: Any) -> GateDouble | None:
    """A thread that was handed a node's config has its callbacks, though not its context."""
    handlers = getattr(callbacks, "handlers", callbacks) or ()
    return current.get() or next((one for one in handlers if isinstance(one, GateDouble)), None)
