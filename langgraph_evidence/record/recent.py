"""What an encoder has encoded lately, within a limit. It only saves time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from langgraph_evidence.record.cuts import Parts

_COUNT, _BYTES = 32, 2_000_000


class Kept(NamedTuple):
    """Some bytes and their text. A list or a text also has its parts, and a map its `pairs`."""

    packed: bytes = b""
    text: str = ""
    parts: Parts | None = None
    items: int = 0
    pairs: Mapping[str, tuple[str, str]] = {}
    """For each key that holds a string: that string, and the pair's text."""


class Recent:
    """Holds 2 MB, and three times its largest entry besides."""

    def __init__(self) -> None:
        self._kept: dict[object, tuple[Kept, int]] = {}
        self.weight = 0

    def take(self, key: object) -> Kept | None:
        """It is taken out, so that parts to which an addition failed are not used again."""
        kept, weight = self._kept.pop(key, (None, 0))
        self.weight -= weight
        return kept

    def keep(self, key: object, kept: Kept) -> None:
        self.take(key)
        weight = len(kept.packed) + (kept.parts.weight if kept.parts else 0)
        weight += sum([len(string) + 300 for string, _ in kept.pairs.values()])
        self._kept[key] = kept, weight
        self.weight += weight
        if len(self._kept) > _COUNT:
            self.take(next(iter(self._kept)))
        if self.weight > _BYTES:
            most = _BYTES + 3 * max(weight for _, weight in self._kept.values())
            while self.weight > most:
                self.take(next(iter(self._kept)))
