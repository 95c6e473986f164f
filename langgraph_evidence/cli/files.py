"""Reading the files that commands take, importing a graph, and writing new files."""

from __future__ import annotations

import inspect
import json
import os
import sys
from contextlib import redirect_stdout
from importlib import import_module
from operator import attrgetter
from typing import Any

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import each_key_once
from langgraph_evidence.staging import staged


def read(path: str, what: str, limit: int) -> bytes:
    """The content of a file, or of stdin for `-`."""
    try:
        if path == "-":
            data = sys.stdin.buffer.read(limit + 1)
        else:
            with open(os.path.expanduser(path), "rb") as file:
                data = file.read(limit + 1)
    except OSError as error:
        raise EvidenceError(f"{path}: cannot read the {what}: {error.strerror}") from None
    if len(data) > limit:
        raise EvidenceError(f"{_name(path)}: a {what} has at most {limit:,} bytes")
    return data


def read_json(path: str, what: str, limit: int) -> Any:
    try:
        return json.loads(read(path, what, limit), object_pairs_hook=each_key_once)
    except RecursionError:
        raise EvidenceError(f"{_name(path)}: nested too deeply to be a {what}") from None
    except ValueError as error:
        raise EvidenceError(f"{_name(path)}: the {what} is not valid JSON: {error}") from None


def _name(path: str) -> str:
    return "stdin" if path == "-" else path


def create(path: str | os.PathLike[str], text: str) -> None:
    """Write a file that does not exist yet."""
    with staged(path, parents=False) as draft:
        draft.write_text(text, "utf-8")


def load_graph(name: str) -> Any:
    """Import `MODULE:GRAPH` or `FILE.py:GRAPH`. If that is a function, return its result."""
    return _load(name, "graph", call=True)


def load_function(name: str) -> Any:
    return _load(name, "function", call=False)


def _load(name: str, what: str, call: bool) -> Any:
    module, _, attribute = name.rpartition(":")
    if not (module and attribute):
        raise EvidenceError(
            f"{name!r} names no {what}; write MODULE:{what.upper()}, such as app:{what}"
        )
    sys.path.insert(0, os.getcwd())
    if module.endswith(".py"):
        folder, module = os.path.split(os.path.abspath(os.path.expanduser(module[:-3])))
        sys.path.insert(0, folder)
    try:
        with redirect_stdout(sys.stderr):  # What the application prints is not our result.
            found = attrgetter(attribute)(import_module(module))
            return found() if call and inspect.isfunction(found) else found
    except (Exception, SystemExit) as error:
        raise EvidenceError(f"cannot load {name}: {type(error).__name__}: {error}") from error
