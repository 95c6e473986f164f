"""Reading the small files that commands take, and writing new ones without overwriting any."""

from __future__ import annotations

import json
import os
import sys
from typing import Any

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.strict import each_key_once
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


def create(path: str | os.PathLike[str], text: str, mode: int = 0o666) -> None:
    """Write a file that does not exist yet."""
    with staged(path, parents=False) as draft:
        draft.touch(mode)
        draft.write_text(text, "utf-8")
