"""Comparing one thread with the database's own copy of its newest seal.

Whoever can rewrite the log can also replace that copy, so the result names the key that signed it.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import parse
from langgraph_evidence.record.seal import Seal
from langgraph_evidence.store import archive, read, schema, seals, search
from langgraph_evidence.store.ops import Op
from langgraph_evidence.verify.report import MALFORMED, Problem
from langgraph_evidence.verify.seal_file import SealFile

_INVALID = "the database's copy of the newest seal does not verify; run verify with your own copy"


class Sealed(NamedTuple):
    seal: SealFile | None = None
    rows: int = 0
    """How many of the thread's rows it names. Its hash covers them if their chain verifies."""
    problem: Problem | None = None


def check(thread: str) -> Op[Sealed]:
    try:
        if (first := (yield from seals.newest())[1]) is None:
            return Sealed()
        seal = _checked(first, tuple((yield from seals.newest_leaves())))
    except (EvidenceError, *MALFORMED):
        return Sealed(problem=Problem("", None, _INVALID))
    if seal.log != (yield from schema.log_id()):
        return Sealed(problem=Problem("", None, f"{seal.name} is of another log"))
    seq, expected = seal.heads.get(thread, (0, ""))
    if (left := (yield from archive.row_of(thread))) and seq < left.seq:
        return Sealed(seal)  # Its sealed rows are not here.
    if seq and (row := (yield from read.row(thread, seq))) is None:
        return Sealed(
            seal, seq, Problem(thread, None, f"row {seq} is gone, and {seal.name} has it")
        )
    if seq and row and row.hash != expected:
        fault = f"it, or a row before it, was rewritten: it is not the row that {seal.name} has"
        return Sealed(seal, seq, Problem(thread, seq, fault))
    old = yield from search.row_at(thread, seal.earliest)
    # An export of some threads has only their leaves, and cannot show that the seal lacks a thread.
    if old and seal.precedes(thread, old.seq):
        fault = f"it is dated before {seal.name}, which does not cover it: it was written later"
        return Sealed(seal, seq, Problem(thread, old.seq, fault))
    return Sealed(seal, seq)


@lru_cache(1)
def _checked(first: Seal, leaves: tuple[str, ...]) -> SealFile:
    """A seal has a leaf for every thread, and each must be hashed."""
    return SealFile(first, [*map(parse, leaves)], None)
