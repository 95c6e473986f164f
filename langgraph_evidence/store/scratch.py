"""Mappings for the work on one thread. Those of a large thread are kept out of memory."""

from __future__ import annotations

import errno
import pickle
import sqlite3
import weakref
from collections.abc import Iterator, MutableMapping
from functools import cached_property
from itertools import count
from typing import Any

import orjson
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from langgraph_evidence.record.state import NewMap
from langgraph_evidence.store.ops import Op, ask

LARGE = 20_000_000
"""The characters of rows and values from which a thread counts as large."""


def maps_for(thread: str, besides: int = 0) -> Op[NewMap]:
    """`besides` is the size of whatever else will be kept with the thread's rows and values."""
    size = "(SELECT coalesce(sum(length(body)), 0) FROM {} WHERE thread_id = ?)".format
    query = f"SELECT {size('evidence_rows')} + {size('evidence_values')}"
    [(found,)] = yield from ask(query, thread, thread)
    return Scratch if found + besides >= LARGE else dict


class Scratch(MutableMapping[Any, Any]):
    """A `dict` in a nameless temporary file. Keys are ids and names: texts, numbers, flat tuples.

    Values are encrypted under a key that only this object has, so no content stays on the disk.
    """

    def __init__(self) -> None:
        self._cipher, self._nonces, self._length = AESGCM(AESGCM.generate_key(256)), count(), 0

    @cached_property
    def _file(self) -> sqlite3.Connection:
        conn = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, conn.close)
        conn.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA secure_delete = OFF; PRAGMA cache_size = -2000;"
            "CREATE TABLE map (key UNIQUE, value)"
        )
        return conn

    def _run(self, statement: str, *params: object) -> sqlite3.Cursor:
        try:
            return self._file.execute(statement, params)
        except sqlite3.Error as error:
            # Not an `EvidenceError`, which a check would take for a fault of the record.
            why = (
                f"a large thread needs a temporary file ({error}); set TMPDIR to a folder with room"
            )
            raise OSError(errno.EIO, why) from error

    def _sealed(self, value: Any) -> bytes:
        nonce = next(self._nonces).to_bytes(12)
        return nonce + self._cipher.encrypt(nonce, pickle.dumps(value), None)

    def _open(self, data: bytes | None) -> Any:
        # The cipher proves that this object pickled it.
        return data and pickle.loads(self._cipher.decrypt(data[:12], data[12:], None))

    def __setitem__(self, key: Any, value: Any) -> None:
        data = None if value is None else self._sealed(value)
        if self._run("INSERT OR IGNORE INTO map VALUES (?, ?)", _packed(key), data).rowcount:
            self._length += 1
        else:
            self._run("UPDATE map SET value = ? WHERE key = ?", data, _packed(key))

    def __getitem__(self, key: Any) -> Any:
        if (value := self.get(key, self)) is self:
            raise KeyError(key)
        return value

    def get(self, key: Any, default: Any = None) -> Any:
        query = "SELECT value FROM map WHERE key = ?"
        found = self._length and self._run(query, _packed(key)).fetchone()
        return self._open(found[0]) if found else default

    def __contains__(self, key: Any) -> bool:
        query = "SELECT 1 FROM map WHERE key = ?"
        return bool(self._length and self._run(query, _packed(key)).fetchone())

    def __delitem__(self, key: Any) -> None:
        if not self._run("DELETE FROM map WHERE key = ?", _packed(key)).rowcount:
            raise KeyError(key)
        self._length -= 1

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        for (key,) in self._run("SELECT key FROM map ORDER BY rowid") if self else ():
            yield _unpacked(key)

    def items(self) -> Iterator[tuple[Any, Any]]:  # type: ignore[override]
        for key, data in self._run("SELECT * FROM map ORDER BY rowid") if self else ():
            yield _unpacked(key), self._open(data)

    def values(self) -> Iterator[Any]:  # type: ignore[override]
        return (value for _, value in self.items())


def _packed(key: Any) -> str | bytes:
    hash(key)  # Refuse what a `dict` would.
    return key if type(key) is str else orjson.dumps(key)


def _unpacked(stored: str | bytes) -> Any:
    key = stored if isinstance(stored, str) else orjson.loads(stored)
    return tuple(key) if type(key) is list else key
