"""Reading a seal file, and checking its signature and its Merkle root. It needs no database."""

from __future__ import annotations

import hashlib
import os
import re
from base64 import b64decode, b64encode
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from langgraph_evidence.approval import sshsig
from langgraph_evidence.errors import EvidenceError, ReceiptRefused
from langgraph_evidence.record import merkle, seal
from langgraph_evidence.record.canonical import FORMAT, Json, canonical
from langgraph_evidence.record.strict import RepeatedKey, parse
from langgraph_evidence.verify.order import SKEW, later
from langgraph_evidence.verify.report import MALFORMED, Contradiction, need

File = str | os.PathLike[str]


class NewestRow(NamedTuple):
    seq: int
    hash: str


@dataclass(frozen=True)
class SealFile:
    first: seal.Seal
    name: str
    log: str
    number: int
    previous: str | None
    earliest: str
    """A row that the seal does not cover cannot honestly be dated before this."""
    heads: dict[str, NewestRow]
    whole: bool
    """Whether `heads` has every thread of the seal."""
    signed_by: str


class _AnyKey:
    """Lets every security key sign without its PIN, because seals are made on a schedule."""

    def __contains__(self, key: object) -> bool:
        return True


def sealing_keys(path: File) -> list[str]:
    if not (keys := re.findall(r"\S+ AAAA\S+", _text(path))):
        raise EvidenceError(f"{path} holds no public key; give the sealing key's .pub file")
    return keys


def read(path: File, keys: Collection[str] | None) -> SealFile:
    """Raises `Contradiction` for an invalid seal, and `EvidenceError` for any other file."""
    first, *leaves = _text(path).strip().split("\n")
    if f'"{seal.SEAL_TYPE}"' not in first:
        raise EvidenceError(f"{path} is not a seal; give the file that `seal --out` wrote")
    try:
        return _checked(seal.Seal.parse(first), [*map(parse, leaves)], keys)
    except (Contradiction, RepeatedKey) as error:
        cause = str(error)
    except ReceiptRefused as refusal:
        cause = refusal.message
    except MALFORMED:
        cause = "it does not have the recorded form"
    raise Contradiction(f"{path}: {cause}")


def _checked(first: seal.Seal, leaves: Sequence[Json], keys: Collection[str] | None) -> SealFile:
    key = sshsig.verify(first.signature, first.statement.encode(), seal.NAMESPACE, _AnyKey())
    need(keys is None or key in keys, "it was not signed by your sealing key")
    statement, without_proof = parse(first.statement), []
    need(statement["v"] == FORMAT, "it is in a newer format")
    for leaf in leaves:
        index, proof = leaf.pop("index", None), leaf.pop("proof", None)
        if proof is None:
            without_proof.append(canonical(leaf))
        else:
            path, node = [*map(bytes.fromhex, proof)], seal.hashed(canonical(leaf))
            root = merkle.root_by_proof(node, index, statement["threads"], path)
            need(
                root and root.hex() == statement["root"], "a proof does not lead to the signed root"
            )
    rooted = not without_proof or seal.root(without_proof) == statement["root"]
    need(rooted, "its leaves do not give the signed root")
    heads = {leaf["thread"]: NewestRow(leaf["seq"], leaf["hash"]) for leaf in leaves}
    need(len(heads) == len(leaves), "a thread stands twice")
    fingerprint = b64encode(hashlib.sha256(b64decode(key.split()[1])).digest()).decode()
    return SealFile(
        first,
        name=f"seal {statement['number']:d} of {statement['time']}",
        log=statement["log"],
        number=statement["number"],
        previous=statement["previous"],
        earliest=later(statement["time"], -SKEW),
        heads=heads,
        whole=len(heads) == statement["threads"],
        signed_by=f"SHA256:{fingerprint.rstrip('=')}",
    )


def _text(path: File) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise EvidenceError(f"cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise EvidenceError(f"cannot read {path}: it is not UTF-8 text") from None
