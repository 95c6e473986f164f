"""Reading msgpack a piece at a time, so that bytes which are known need not be unpacked."""

from __future__ import annotations

from typing import Any

import ormsgpack

LIST, MAP = (0x90, 0xDC), (0x80, 0xDE)
"""The first byte of a short one, and of one whose length takes two bytes."""
_PACKING = ormsgpack.OPT_NON_STR_KEYS | ormsgpack.OPT_REPLACE_SURROGATES
_NOT_EXACT = "not in the form that ormsgpack writes"


def pack(data: Any) -> bytes:
    return ormsgpack.packb(data, option=_PACKING)


def unpack(packed: bytes | memoryview, hook: Any = ormsgpack.Ext) -> Any:
    return ormsgpack.unpackb(packed, ext_hook=hook, option=ormsgpack.OPT_NON_STR_KEYS)


def exactly(packed: bytes) -> Any:
    """Unpack, provided that packing gives the same bytes back."""
    data = unpack(packed)
    if pack(data) != packed:
        raise ValueError(_NOT_EXACT)
    return data


def header(kind: tuple[int, int], count: int) -> bytes:
    if count < 16:
        return bytes([kind[0] + count])
    size = 2 if count < 65536 else 4
    return bytes([kind[1] + (size == 4)]) + count.to_bytes(size)


class Cursor:
    """A place in msgpack. It raises `ValueError` at anything that `pack` would write otherwise."""

    def __init__(self, data: bytes) -> None:
        self.data, self.view, self.at = data, memoryview(data), 0

    def skip(self, known: bytes) -> bool:
        """Move past these bytes, if they come next."""
        if found := self.data.startswith(known, self.at):
            self.at += len(known)
        return found

    def enter(self, kind: tuple[int, int], least: int = 0) -> int | None:
        """Move into a list or map that has at least so many items, and return their number."""
        first, at = self.data[self.at], self.at + 1
        if first & 0xF0 == kind[0]:
            count = first & 0x0F
        elif first & 0xFE == kind[1]:
            count = int.from_bytes(self.data[at : at + (4 if first & 1 else 2)])
        else:
            return None
        return count if count >= least and self.skip(header(kind, count)) else None

    def peek(self) -> tuple[Any, bytes]:
        """What comes next, and its bytes."""
        data = unpack(self.view[self.at :])
        return data, pack(data)

    def take(self) -> tuple[Any, bytes]:
        data, packed = self.peek()
        if not self.skip(packed):
            raise ValueError(_NOT_EXACT)
        return data, packed

    def take_items(self, count: int) -> list[Any]:
        start = header(LIST, count)
        items: list[Any] = unpack(start + self.view[self.at :])
        if not self.skip(pack(items)[len(start) :]):
            raise ValueError(_NOT_EXACT)
        return items

    def finish(self) -> None:
        if self.at != len(self.data):
            raise ValueError(_NOT_EXACT)
