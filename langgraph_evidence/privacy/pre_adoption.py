"""Stock rows that the log does not have. They are transcoded into values that are never stored,
so that an erasure treats them exactly as it treats the log."""

from __future__ import annotations

import secrets
from collections import ChainMap
from collections.abc import Iterator, Mapping

import orjson

from langgraph_evidence.privacy.scrub import Kind, Role
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.decode import Exact
from langgraph_evidence.record.encode import Encoder, Typed
from langgraph_evidence.record.state import Projection, StockBlob, StockCheckpoint, StockWrite
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op
from langgraph_evidence.store.stock import Stock

Item = StockCheckpoint | StockBlob | StockWrite
_NOTHING = Typed("null", b"")


class Older:
    def __init__(self, stock: Stock) -> None:
        self._stock = stock
        self._encoder = Encoder(secrets.token_bytes(32), frozenset())
        self._items: list[tuple[Item, str]] = []
        """Each without its content, which is in the value named beside it."""
        self.bodies: dict[str, str] = {}

    def load(self, logged: Projection) -> Op[None]:
        encoder, blobs = self._encoder, logged.blobs()

        def checkpoint(item: StockCheckpoint) -> None:
            if logged.unrecorded(item.ns, item.id):
                document = {
                    "checkpoint": encoder.checkpoint(item.checkpoint),
                    "metadata": encoder.tree(item.metadata),
                }
                form = _NOTHING if isinstance(item.checkpoint, Typed) else dict[str, Json]()
                text = encoder.revise(item.ns, document)
                self._add(item._replace(checkpoint=form, metadata=None), text)

        def other(item: StockWrite | StockBlob) -> None:
            if (
                logged.unrecorded(*item[:2])
                if isinstance(item, StockWrite)
                else item[:3] not in blobs
            ):
                text = encoder.store(f"[{encoder.typed(item.value)}]")
                self._add(item._replace(value=_NOTHING), text)

        if logged.horizon:
            yield from self._stock.checkpoints(checkpoint)
            yield from self._stock.writes(other)
            yield from self._stock.blobs(other)
        self.bodies = {value.digest: value.body for value in encoder.new}

    def _add(self, item: Item, reference: str) -> None:
        self._items.append((item, orjson.loads(reference)["$ref"]))

    def roots(self, keys: frozenset[str]) -> Iterator[tuple[str, Role]]:
        for item, digest in self._items:
            if isinstance(item, StockCheckpoint):
                yield digest, Role(Kind.CHECKPOINT)
            else:
                yield digest, Role(Kind.WRITES, (0,) if item.channel in keys else ())

    def rewrite(self, txn: Txn, cuts: Mapping[str, str | None]) -> Op[None]:
        """`cuts` has what is left of each value that changes."""
        left = {digest: body or '"[erased]"' for digest, body in cuts.items()}
        values, stock = (
            Exact(ChainMap(left, self.bodies), {}),
            txn.tables,
        )
        # Deleting a checkpoint deletes its writes, so nothing is inserted until all are gone.
        for item, _ in self._items:
            if isinstance(item, StockBlob):
                txn.execute(stock.delete_blob(*item[:3]))
            else:
                txn.execute(*stock.delete(*item[:2]))
        for item, digest in self._items:
            node = values.top({"$ref": digest})
            if isinstance(item, StockCheckpoint):
                read = values.typed if isinstance(item.checkpoint, Typed) else values.read
                metadata = values.read(node["metadata"])
                item = item._replace(checkpoint=read(node["checkpoint"]), metadata=metadata)
            else:
                item = item._replace(value=values.typed(node[0]))
            yield [*txn.take(), stock.insert(item)]
