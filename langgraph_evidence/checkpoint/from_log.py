"""Following pointers into the log while LangGraph's saver reads its tables.

The saver's own code does the reading, so filters, order and `DeltaChannel` are as on that saver.
Its serializer is called in the middle of a query, where the log cannot be read. So it first only
notes the pointers. Their values are then fetched, and the saver reads again. Nothing is kept from
one call of the saver to the next.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from langgraph_evidence.record import pointers
from langgraph_evidence.record.encode import Typed
from langgraph_evidence.runs.plan import Plan, Wait
from langgraph_evidence.runs.writer import Writer
from langgraph_evidence.store import read


def _thread(config: RunnableConfig) -> str:
    return str(config["configurable"]["thread_id"])


@lru_cache(32)
def _with_own_serde(kind: Any) -> Any:
    return type(kind)(kind.__name__, (kind,), {"__slots__": ["serde"], "__del__": lambda _: None})


class FromLog:
    """Takes the serializer's place for one call of a saver."""

    def __init__(self, writer: Writer, serde: Any) -> None:
        self._writer, self._serde = writer, serde
        self._values = read.Values()
        self._fetched: set[str] = set()
        self._wanted: set[str] = set()
        self._deferred: list[tuple[RunnableConfig, set[str]]] = []

    def reader(self, saver: Any) -> Any:
        """The saver, reading through this. Unlike a copy, it shares all its other attributes."""
        reader = object.__new__(_with_own_serde(saver.__class__))
        reader.__dict__, reader.serde = saver.__dict__, self
        return reader

    def dumps_typed(self, content: object) -> Any:
        return self._serde.dumps_typed(content)

    def loads_typed(self, stored: tuple[str, bytes]) -> Any:
        if stored[0] == pointers.IN_LOG:
            pointer = Typed(stored[0], bytes(stored[1]))
            if (digest := pointers.digest_of(pointer)) not in self._fetched:
                self._wanted.add(digest)
            elif not self._wanted:
                found = pointers.follow(pointer, self._values.exact)
                # Another serializer that has a cipher may not read what is in the clear.
                as_is = type(self._serde) is EncryptedSerializer
                stored = found if as_is else self._writer.session.cipher.hide_typed(found)
        # Once something is missing, the result will be thrown away.
        return {} if self._wanted or self._deferred else self._serde.loads_typed(stored)

    def read(self, config: RunnableConfig, call: Callable[[], Any]) -> Plan[Any]:
        """Call a method of the `reader`, until it has had all that it needs."""
        log = self._writer.session.log
        while True:
            if self._wanted:
                self._fetched, self._wanted = self._fetched | self._wanted, set()
                fetch = read.values(log.cipher, _thread(config), self._fetched)
                self._values = yield from self._writer.ask(log.read(fetch))
            found = yield Wait.of(call)
            if not self._wanted:
                return found

    def get(
        self, config: RunnableConfig, get: Callable[[RunnableConfig], Any]
    ) -> Plan[CheckpointTuple | None]:
        """Stays with the checkpoint that it first finds: a run may save faster than this reads."""
        while True:
            found: CheckpointTuple | None = yield Wait.of(partial(get, config))
            if found is None or not self._wanted:
                return found
            found = yield from self.read(config, partial(get, found.config))
            if isinstance(found, CheckpointTuple):  # Or else it was deleted meanwhile.
                return found

    def defers(self, saved: CheckpointTuple) -> bool:
        """In a list, whether this checkpoint is left to `deferred`: all from the first pointer."""
        if self._wanted or self._deferred:
            self._deferred.append((saved.config, self._wanted))
            self._wanted = set()
        return bool(self._deferred)

    def deferred(
        self, get: Callable[[RunnableConfig], Any]
    ) -> Iterator[Plan[CheckpointTuple | None]]:
        """A plan to read each of those. A checkpoint may have been deleted since it was listed."""
        deferred, self._deferred = self._deferred, []
        for _, neighbours in groupby(deferred, lambda item: _thread(item[0])):
            configs, digests = zip(*neighbours, strict=True)
            self._fetched, self._wanted = set(), set[str]().union(*digests)
            for config in configs:
                yield self.read(config, partial(get, config))
