"""Every private LangChain name that gated tools rely on. A test fails when one moves."""

from __future__ import annotations

import sys
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.tools.base import _is_injected_arg_type
from langgraph.runtime import Runtime
from langgraph.store.base import BaseStore
from langgraph.types import StreamWriter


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
