"""Every private LangGraph name that the gate relies on. A test fails when one of them moves."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.tools.base import _is_injected_arg_type
from langgraph.runtime import Runtime
from langgraph.store.base import BaseStore
from langgraph.types import StreamWriter

CHECKPOINTER = "__pregel_checkpointer"
SCRATCHPAD = "__pregel_scratchpad"
REPLAY_STATE = "__pregel_replay_state"


def take_bare_answer(configurable: Mapping[str, Any]) -> object:
    """Use up the value of `Command(resume=value)`, so that no `interrupt()` gets it."""
    return configurable[SCRATCHPAD].get_null_resume(True)


def called_by_tool() -> bool:
    """Whether the caller is a tool's function. In a helper of one, a refusal must be raised."""
    return str(sys._getframe(2).f_globals.get("__name__")).startswith("langchain_core.tools.")


def is_injected(annotation: Any) -> bool:
    """Whether LangChain or LangGraph fills in a parameter of this type, and not the model."""
    origin = getattr(annotation, "__origin__", annotation)
    return (
        annotation
        in (RunnableConfig, RunnableConfig | None, StreamWriter, BaseStore, BaseStore | None)
        or origin is Runtime
        or _is_injected_arg_type(annotation)
    )
