"""Running the `put` of LangGraph's saver against a cursor that collects statements and runs none.

So state is serialised once, by LangGraph's code. The log's rows are derived from those very bytes,
and the statements then run in the log's transaction.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple, cast

from langgraph.checkpoint.base import BaseCheckpointSaver, ChannelVersions, Checkpoint
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from langgraph_evidence.compat import OwnCursor, moved
from langgraph_evidence.record import pointers
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.state import TableBlob, TableCheckpoint, TableItem, TableWrite
from langgraph_evidence.runs import serialising
from langgraph_evidence.store.backends import BACKENDS
from langgraph_evidence.store.cipher import Cipher
from langgraph_evidence.store.ops import Sql

_INSERT = re.compile(r"\s*INSERT (?:OR \w+ )?INTO (\w+) \(([^)]*)\)")
_TABLES = {table for backend in BACKENDS.values() for table in backend.layout.tables}


@lru_cache(32)
def _parse(text: str) -> tuple[str, list[str], str | None]:
    """The table, the columns, and what happens to a row that is there already."""
    found = _INSERT.match(text)
    if not found or found[1] not in _TABLES:
        raise moved(f"the statements of LangGraph's saver ({text.strip()[:60]} cannot be recorded)")
    conflict = "replace" if "OR REPLACE" in text else "update" if "DO UPDATE" in text else None
    return found[1], found[2].split(", "), conflict


class Apart(NamedTuple):
    """Text that LangGraph's Postgres saver is to store as a blob, and not in every checkpoint."""

    text: str


class _Dumping(NamedTuple):
    serde: Any

    def dumps_typed(self, content: object) -> tuple[str, bytes]:
        return serialising.dumps(self.serde, content.text if type(content) is Apart else content)


class _Insert(NamedTuple):
    text: str
    rows: list[tuple[dict[str, Any], TableItem]]
    """Each row's parameters by column, and the row as the log sees it."""


class Intercepted(OwnCursor, BaseCheckpointSaver[str]):
    """Mixed into LangGraph's sync saver, in place of its connection. Holds what one call wrote."""

    def __init__(self, serde: Any) -> None:
        # With LangGraph's encrypting serializer, only what goes into its tables is encrypted.
        self._encrypts_later = type(serde) is EncryptedSerializer
        self._dumper = serde.serde if self._encrypts_later else serde
        self.serde = cast(Any, _Dumping(self._dumper))
        self._cipher = Cipher(serde)
        self._inserts: list[_Insert] = []
        self.checkpoints: list[TableCheckpoint] = []
        self.blobs: list[TableBlob] = []
        self.writes: list[TableWrite] = []
        self.conflict: str | None = None

    def set_apart(
        self, checkpoint: Checkpoint, new_versions: ChannelVersions
    ) -> tuple[Checkpoint, ChannelVersions]:
        """What to `put`, so that all large content can be replaced by pointers."""
        return checkpoint, new_versions

    def statements(self, logged: Json = None) -> list[Sql]:
        """Given the `data` of the log's row, they store pointers in place of large content."""
        return [
            Sql(text, [self._params(*row, at, logged) for at, row in enumerate(rows)], True, True)
            for text, rows in self._inserts
        ]

    def _params(self, given: dict[str, Any], item: TableItem, at: int, logged: Json) -> list[Any]:
        content = pointers.content(item)
        if logged and pointers.is_large(item):
            if isinstance(item, TableCheckpoint):
                content = pointers.to_checkpoint(logged)
            elif isinstance(item, TableBlob):
                content = pointers.to_blob(logged, item.channel)
            else:
                content = pointers.to_write(logged, at)
        elif content and self._encrypts_later and content.type != "empty":
            content = self._cipher.hide_typed(content)
        else:
            return [*given.values()]
        column = next(name for name in ("checkpoint", "blob", "value") if name in given)
        return [*(given | {"type": content.type, column: content.data}).values()]

    @contextmanager
    def cursor(self, *_: Any, **__: Any) -> Iterator[Any]:
        yield self

    _own_cursor = cursor

    def json(self, stored: Any) -> Any:
        """Parse the parameter for a JSON column, and make sure that just this text is stored."""
        return json.loads(stored)

    def execute(self, text: str, params: Sequence[Any]) -> None:
        self.executemany(text, [params])

    def executemany(self, text: str, rows: Iterable[Sequence[Any]]) -> None:
        table, columns, self.conflict = _parse(text)
        named = (dict(zip(columns, params, strict=True)) for params in rows)
        if taken := [(given, self._take(table, given)) for given in named]:
            self._inserts.append(_Insert(text, taken))

    def _take(self, table: str, given: dict[str, Any]) -> TableItem:
        ns, reveal = given["checkpoint_ns"], self._cipher.reveal_typed
        if table == "checkpoints":
            stored = given["checkpoint"]
            stored = reveal(given["type"], stored) if "type" in given else self.json(stored)
            key = (ns, given["checkpoint_id"], given["parent_checkpoint_id"])
            self.checkpoints.append(TableCheckpoint(*key, stored, self.json(given["metadata"])))
            return self.checkpoints[-1]
        value = reveal(given["type"], given.get("blob", given.get("value")))
        if table == "checkpoint_blobs":
            self.blobs.append(TableBlob(ns, given["channel"], str(given["version"]), value))
            return self.blobs[-1]
        task = (given["checkpoint_id"], given["task_id"], given["idx"], given["task_path"])
        self.writes.append(TableWrite(ns, *task, given["channel"], value))
        return self.writes[-1]
