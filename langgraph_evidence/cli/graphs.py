"""Importing the application's graph, for the commands that need one."""

from __future__ import annotations

import inspect
import os
import sys
from contextlib import redirect_stdout
from importlib import import_module
from operator import attrgetter
from typing import Any

from langgraph_evidence.errors import EvidenceError


def load(name: str) -> Any:
    """`MODULE:GRAPH` or `FILE.py:GRAPH`. A function is called with no arguments."""
    module, _, attribute = name.rpartition(":")
    if not (module and attribute):
        raise EvidenceError(f"{name!r} names no graph; write MODULE:GRAPH, such as app:graph")
    sys.path.insert(0, os.getcwd())
    if module.endswith(".py"):
        folder, module = os.path.split(os.path.abspath(os.path.expanduser(module[:-3])))
        sys.path.insert(0, folder)
    try:
        with redirect_stdout(sys.stderr):  # What the application prints is not our result.
            found = attrgetter(attribute)(import_module(module))
            return found() if inspect.isfunction(found) else found
    except (Exception, SystemExit) as error:
        raise EvidenceError(f"cannot load {name}: {type(error).__name__}: {error}") from error
