"""What LangGraph's tables hold from before a thread was first recorded, and the log lacks.

It is encoded as values that are never stored, so that an erasure can treat it just like the log.
"""

from __future__ import annotations

import secrets
from collections import ChainMap
from collections.abc import Iterator, Mapping

import orjson

from langgraph_evidence.privacy.walker import Role, Use
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.decode import Exact
from langgraph_evidence.record.encode import Encoder, Typed
from langgraph_evidence.record.state import Projection, TableBlob, TableCheckpoint, TableWrite
from langgraph_evidence.store.langgraph_tables import LangGraphTables
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op

Item = TableCheckpoint | TableBlob | TableWrite
_NOTHING = Typed("null", b"")


class PreAdoption:
    def __init__(self, tables: LangGraphTables) -> None:
        self._tables = tables
        self._encoder = Encoder(secrets.token_bytes(32), frozenset())
        self._items: list[tuple[Item, str]] = []
        """Each item without its content, and the digest of the value that holds that content."""
        self.bodies: dict[str, str] = {}

    def load(self, logged: Projection) -> Op[None]:
        encoder, blobs = self._encoder, logged.blobs()

        def checkpoint(item: TableCheckpoint) -> None:
            if logged.unrecorded(item.ns, item.id):
                document = {
                    "checkpoint": encoder.checkpoint(item.checkpoint),
                    "metadata": encoder.tree(item.metadata),
                }
                form = _NOTHING if isinstance(item.checkpoint, Typed) else dict[str, Json]()
                text = encoder.revise(item.ns, document)
                self._add(item._replace(checkpoint=form, metadata=None), text)

        def write_or_blob(item: TableWrite | TableBlob) -> None:
            is_write = isinstance(item, TableWrite)
            if logged.unrecorded(*item[:2]) if is_write else item[:3] not in blobs:
                text = encoder.store(f"[{encoder.typed(item.value)}]")
                self._add(item._replace(value=_NOTHING), text)

        if logged.horizon:
            yield from self._tables.checkpoints(checkpoint)
            yield from self._tables.writes(write_or_blob)
            yield from self._tables.blobs(write_or_blob)
        self.bodies = {value.digest: value.body for value in encoder.new}

    def _add(self, item: Item, reference: str) -> None:
        self._items.append((item, orjson.loads(reference)["$ref"]))

    def uses(self, keys: frozenset[str]) -> Iterator[tuple[str, Use]]:
        for item, digest in self._items:
            if isinstance(item, TableCheckpoint):
                yield digest, Use(Role.CHECKPOINT)
            else:
                yield digest, Use(Role.WRITES, (0,) if item.channel in keys else ())

    def rewrite(self, txn: Txn, removals: Mapping[str, str | None]) -> Op[None]:
        """Writes the items back, with what `removals` leaves of each value that changes."""
        left = {digest: body or '"[erased]"' for digest, body in removals.items()}
        values, tables = Exact(ChainMap(left, self.bodies), {}), txn.tables
        # Deleting a checkpoint deletes its writes, so nothing is inserted until all are gone.
        for item, _ in self._items:
            if isinstance(item, TableBlob):
                txn.execute(tables.delete_blob(*item[:3]))
            else:
                txn.execute(*tables.delete(*item[:2]))
        for item, digest in self._items:
            node = values.top({"$ref": digest})
            if isinstance(item, TableCheckpoint):
                read = values.typed if isinstance(item.checkpoint, Typed) else values.read
                metadata = values.read(node["metadata"])
                item = item._replace(checkpoint=read(node["checkpoint"]), metadata=metadata)
            else:
                item = item._replace(value=values.typed(node[0]))
            yield [*txn.take(), tables.insert(item)]
