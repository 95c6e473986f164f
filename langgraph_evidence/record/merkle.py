"""Merkle trees as RFC 6962, section 2.1, defines them."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable


def leaf_hash(data: bytes) -> bytes:
    return hashlib.sha256(b"\0" + data).digest()


class Tree:
    """Built from the leaves up. A node with no sibling moves up as it is, which gives the same
    tree as the RFC's split at the largest power of two.
    """

    def __init__(self, leaf_hashes: Iterable[bytes]) -> None:
        self._levels = [level := list(leaf_hashes)]
        while len(level) > 1:
            pairs = zip(level[::2], level[1::2], strict=False)
            parents = [hashlib.sha256(b"\1" + left + right).digest() for left, right in pairs]
            self._levels.append(level := parents + level[2 * len(parents) :])

    @property
    def root(self) -> bytes:
        return self._levels[-1][0] if self._levels[0] else hashlib.sha256().digest()

    def proof(self, index: int) -> list[bytes]:
        """The audit path of a leaf (2.1.1): its sibling at each level that has one."""
        siblings = ((level, (index >> height) ^ 1) for height, level in enumerate(self._levels))
        return [level[sibling] for level, sibling in siblings if sibling < len(level)]


def root_by_proof(leaf: bytes, index: int, size: int, proof: Iterable[bytes]) -> bytes | None:
    """Where an audit path leads, by RFC 9162, section 2.1.3.2. None if it does not fit the tree."""
    if not 0 <= index < size:
        return None
    node, last = leaf, size - 1
    for sibling in proof:
        if last == 0:
            return None
        while index == last and index % 2 == 0:  # With no sibling, a node moves up as it is.
            index, last = index // 2, last // 2
        node = hashlib.sha256(b"\1" + (sibling + node if index % 2 else node + sibling)).digest()
        index, last = index // 2, last // 2
    return node if last == 0 else None
