"""Removing text from bytes in a way that leaves them loadable. Nothing is ever unpickled."""

from __future__ import annotations

import pickle
import pickletools
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from langgraph_evidence.privacy.finder import Finder
from langgraph_evidence.record.canonical import ERASED

_SCALARS = ("str", "bytes", "bytearray", "int", "float")


def as_text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def overwritten(data: bytes, finder: Finder) -> bytes:
    """For an unknown format, which may state lengths: each mark is as long as what it hides."""

    def mark(found: str) -> str:
        size = len(as_bytes(found))
        return (ERASED if size >= len(ERASED) else "").ljust(size, "*")

    return as_bytes(finder.replace(as_text(data), mark))


def repickled(data: bytes, change: Callable[[Any], Any]) -> bytes:
    """A pickle with `change` applied to each text, number and bytes in it, except class names.

    Raises `ValueError` if it is not a pickle.
    """
    ops = list(pickletools.genops(data))
    pushes = [at for at, (op, _, _) in enumerate(ops) if op.name not in ("MEMOIZE", "FRAME")]
    names = {
        name
        for n, at in enumerate(pushes)
        if ops[at][0].name == "STACK_GLOBAL"
        for name in pushes[n - 2 : n]
    }
    spans = pairwise([*(start for _, _, start in ops), len(data)])
    parts, changed = [], False
    for at, ((op, old, _), (start, end)) in enumerate(zip(ops, spans, strict=True)):
        plain = at not in names and any(kind.name in _SCALARS for kind in op.stack_after)
        if plain and (new := change(old)) is not old and new != old:
            raw = new.encode(errors="surrogatepass") if isinstance(new, str) else new
            code = pickle.BINUNICODE8 if isinstance(new, str) else pickle.BINBYTES8
            parts.append(code + len(raw).to_bytes(8, "little") + raw)
            changed = True
        elif op.name != "FRAME":  # Frames are optional, and state lengths that may have changed.
            parts.append(data[start:end])
    return b"".join(parts) if changed else data
