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
