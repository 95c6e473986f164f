"""Really renaming LangGraph's private names, as a later release might."""

import sys
from importlib.metadata import version

import pytest

from langgraph_evidence import EvidenceError

CONSTANTS = "langgraph._internal._constants"


def rename(monkeypatch, constant, only_where_used=False):
    """Give a constant another value in each of LangGraph's modules that has it."""
    value = getattr(sys.modules[CONSTANTS], constant)
    for name, module in list(sys.modules.items()):
        theirs = name.startswith("langgraph.") and not (only_where_used and name == CONSTANTS)
        if theirs and vars(module).get(constant) == value:
            monkeypatch.setattr(module, constant, f"{value}_renamed")
    return value


def rename_in_metadata(monkeypatch, key):
    """LangGraph spells these keys out where it makes a task, so they are changed on the way."""
    from langgraph.pregel import _algo

    def merge_configs(*configs, merge=_algo.merge_configs):
        merged = merge(*configs)
        merged["metadata"] = {
            f"{name}_renamed" if name == key else name: value
            for name, value in merged["metadata"].items()
        }
        return merged

    monkeypatch.setattr(_algo, "merge_configs", merge_configs)


def stops(name):
    """Expects the error that names what moved, and the versions that are installed."""
    versions = [f"{package} {version(package)}" for package in ("langgraph", "langchain-core")]
    return pytest.raises(
        EvidenceError, check=lambda error: all(part in str(error) for part in (name, *versions))
    )
