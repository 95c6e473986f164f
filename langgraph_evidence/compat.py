"""Stopping when a private name of LangGraph, LangChain or the Agent Server is not where it was.

Going on without it would leave rows out of the record, or a check undone, and nothing would show.
"""

from __future__ import annotations

from contextlib import suppress
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from langgraph_evidence.errors import GateError

_PACKAGES = (
    "langgraph",
    "langgraph-prebuilt",
    "langgraph-checkpoint",
    "langgraph-checkpoint-sqlite",
    "langgraph-checkpoint-postgres",
    "langgraph-api",
    "langchain",
    "langchain-core",
)


class Unsupported(GateError):
    """A `GateError`, so that whatever keeps those from a model keeps this from it too."""


def moved(name: str) -> Unsupported:
    """The error for a private name that is missing, or no longer does what it did."""
    installed = []
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            installed.append(f"{package} {version(package)}")
    return Unsupported(
        f"langgraph-evidence {version('langgraph-evidence')} relies on {name}, and has stopped "
        f"because that is missing or has changed in what is installed: {', '.join(installed)}. "
        "Upgrade langgraph-evidence, or go back to the versions that worked"
    )


def private(owner: object, name: str) -> Any:
    """An attribute of an object, a class, or the module whose dotted name `owner` is."""
    try:
        return getattr(import_module(owner) if isinstance(owner, str) else owner, name)
    except (ImportError, AttributeError) as error:
        home = owner if isinstance(owner, str) else getattr(owner, "__name__", type(owner).__name__)
        raise moved(f"{home}.{name}") from error
