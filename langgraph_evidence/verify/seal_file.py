"""Reading a seal file, and checking its signature and its Merkle root. It needs no database."""

from __future__ import annotations

import hashlib
import os
import re
from base64 import b64decode, b64encode
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from langgraph_evidence.approval import sshsig
from langgraph_evidence.approval.roster import THREAD
from langgraph_evidence.errors import EvidenceError, ReceiptRefused
from langgraph_evidence.record import merkle, seal
from langgraph_evidence.record.canonical import (
    FORMAT,
    SKEW,
    Json,
    RepeatedKey,
    canonical,
    later,
    parse,
)
from langgraph_evidence.verify.report import MALFORMED, Contradiction, need

File = str | os.PathLike[str]


class NewestRow(NamedTuple):
    seq: int
    hash: str


class _AnyKey:
    """Lets every security key sign without its PIN, because seals are made on a schedule."""

    def __contains__(self, key: object) -> bool:
        return True


class SealFile:
    """Raises unless the signature is good and the leaves belong to the signed root."""

    def __init__(self, first: seal.Seal, leaves: list[Json], keys: list[str] | None) -> None:
        key = sshsig.verify(first.signature, first.statement.encode(), seal.NAMESPACE, _AnyKey())
        need(keys is None or key in keys, "it was not signed by your sealing key")
        statement = parse(first.statement)
        need(statement["v"] == FORMAT, "it is in a newer format")
        _check_root(statement, leaves)
        self.heads = {leaf["thread"]: NewestRow(leaf["seq"], leaf["hash"]) for leaf in leaves}
        need(len(self.heads) == len(leaves), "a thread stands twice")
        self.first = first
        self.name = f"seal {statement['number']:d} of {statement['time']}"
        self.log: str = statement["log"]
        self.number: int = statement["number"]
        self.previous: str | None = statement["previous"]
        self.time: str = later(statement["time"], 0)
        self.earliest = later(statement["time"], -SKEW)
        """A row that the seal does not cover cannot honestly be dated before this."""
        self.whole: bool = len(self.heads) == statement["threads"]
        """Whether `heads` has every thread of the seal."""
        fingerprint = b64encode(hashlib.sha256(b64decode(key.split()[1])).digest()).decode()
        self.signed_by = f"SHA256:{fingerprint.rstrip('=')}"

    def precedes(self, thread: str, seq: int) -> bool:
        """Whether this seal shows that the row was written after it."""
        return seq > self.heads[thread].seq if thread in self.heads else self.whole


def sealed_changes(seals: Iterable[SealFile], thread: str, seq: int) -> int:
    """The last row of the approvers' thread that these seals show to be older than a row."""
    older = (seal for seal in seals if THREAD in seal.heads and seal.precedes(thread, seq))
    return max((seal.heads[THREAD].seq for seal in older), default=0)


def _check_root(statement: Json, leaves: list[Json]) -> None:
    signed, without_proof = statement["root"], []
    for leaf in leaves:
        index, proof = leaf.pop("index", None), leaf.pop("proof", None)
        if proof is None:
            without_proof.append(canonical(leaf))
        else:
            path, node = [*map(bytes.fromhex, proof)], seal.hashed(canonical(leaf))
            root = merkle.root_by_proof(node, index, statement["threads"], path)
            need(root and root.hex() == signed, "a proof does not lead to the signed root")
    rooted = not without_proof or seal.root(without_proof) == signed
    need(rooted, "its leaves do not give the signed root")


def sealing_keys(path: File) -> list[str]:
    if not (keys := re.findall(r"\S+ AAAA\S+", _text(path))):
        raise EvidenceError(f"{path} holds no public key; give the sealing key's .pub file")
    return keys


def read(path: File, keys: list[str] | None) -> SealFile:
    """Raises `Contradiction` for an invalid seal, and `EvidenceError` for any other file."""
    first, *leaves = _text(path).strip().split("\n")
    if f'"{seal.SEAL_TYPE}"' not in first:
        raise EvidenceError(f"{path} is not a seal; give the file that `seal --out` wrote")
    try:
        return SealFile(seal.Seal.parse(first), [*map(parse, leaves)], keys)
    except (Contradiction, RepeatedKey) as error:
        cause = str(error)
    except ReceiptRefused as refusal:
        cause = refusal.message
    except MALFORMED:
        cause = "it does not have the recorded form"
    raise Contradiction(f"{path}: {cause}")


def _text(path: File) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise EvidenceError(f"cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise EvidenceError(f"cannot read {path}: it is not UTF-8 text") from None
