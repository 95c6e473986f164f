"""Seals: a signed Merkle root over the newest row of every thread, to be kept somewhere else.

A seal is JSON Lines: the signed statement, and then a leaf for each thread. Leaves are salted and
stand in the order of their hashes, so one leaf's proof tells nothing of the other threads.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import orjson

from langgraph_evidence.record.canonical import FORMAT, canonical, new_id, parse, sha256
from langgraph_evidence.record.merkle import Tree, leaf_hash
from langgraph_evidence.record.rows import Row, row_body

SEAL_TYPE = "evidence_seal"
NAMESPACE = "langgraph-evidence-seal"


class Seal(NamedTuple):
    """The first line of a seal."""

    statement: str
    """The signed text."""
    signature: str
    timestamp: str | None = None
    """An RFC 3161 response for the statement, in base64."""

    @classmethod
    def parse(cls, line: str) -> Seal:
        fields = parse(line)
        return cls(canonical(fields["statement"]), fields["signature"], fields.get("timestamp"))

    @property
    def line(self) -> str:
        parts = self._asdict() | {"statement": orjson.Fragment(self.statement)}
        return row_body({"type": SEAL_TYPE, **parts})

    @property
    def digest(self) -> str:
        return sha256(self.statement)


def leaf(head: Row) -> str:
    fields = {"thread": head.thread, "seq": head.seq, "time": head.time, "hash": head.hash}
    return row_body({**fields, "salt": new_id()})


def hashed(text: str) -> bytes:
    return leaf_hash(text.encode())


def root(leaves: Iterable[str]) -> str:
    return Tree(map(hashed, leaves)).root.hex()


def statement(log: str, number: int, time: str, leaves: Sequence[str], before: Seal | None) -> str:
    return canonical(
        {
            "v": FORMAT,
            "log": log,
            "number": number,
            "time": time,
            "threads": len(leaves),
            "root": root(leaves),
            "previous": before and before.digest,
        }
    )


def proofs(leaves: Iterable[str], threads: Container[str]) -> Iterator[str]:
    """The leaves of these threads, each with what ties it to the root."""
    tree = Tree(map(hashed, leaves := list(leaves)))
    for index, text in enumerate(leaves):
        if (fields := parse(text))["thread"] in threads:
            # A leaf from a partial export has its proof, which these few leaves would not give.
            yield row_body({"index": index, "proof": [h.hex() for h in tree.proof(index)]} | fields)
