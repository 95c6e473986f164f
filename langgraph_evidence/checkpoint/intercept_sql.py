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
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver

from langgraph_evidence.compat import OwnCursor, moved
from langgraph_evidence.record.state import TableBlob, TableCheckpoint, TableWrite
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


class Intercepted(OwnCursor, BaseCheckpointSaver[str]):
    """Mixed into LangGraph's sync saver, in place of its connection. Holds what one call wrote."""

    def __init__(self, serde: Any) -> None:
        self.serde, self._cipher = serde, Cipher(serde)
        self.statements: list[Sql] = []
        self.checkpoints: list[TableCheckpoint] = []
        self.blobs: list[TableBlob] = []
        self.writes: list[TableWrite] = []
        self.conflict: str | None = None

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
        if rows := list(rows):
            self.statements.append(Sql(text, rows, many=True, native=True))
        for params in rows:
            item = dict(zip(columns, params, strict=True))
            ns, data = item["checkpoint_ns"], item.get("blob", item.get("value"))
            if table == "checkpoints":
                stored = item["checkpoint"]
                if "type" in item:
                    stored = self._cipher.reveal_typed(item["type"], stored)
                else:
                    stored = self.json(stored)
                key = (ns, item["checkpoint_id"], item["parent_checkpoint_id"])
                self.checkpoints.append(TableCheckpoint(*key, stored, self.json(item["metadata"])))
                continue
            value = self._cipher.reveal_typed(item["type"], data)
            if table == "checkpoint_blobs":
                self.blobs.append(TableBlob(ns, item["channel"], str(item["version"]), value))
            else:
                task = (item["checkpoint_id"], item["task_id"], item["idx"], item["task_path"])
                self.writes.append(TableWrite(ns, *task, item["channel"], value))
