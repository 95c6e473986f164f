"""`Notices`: what a worker calls, once or for as long as it runs."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeAlias

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.runs.plan import Plan
from langgraph_evidence.runs.writer import Writer

Notify: TypeAlias = Mapping[str, Any]


def load(path: str | None) -> Notify | None:
    if path:
        raise EvidenceError("notice is not built yet")
    return None


class Notices:
    def __init__(self, writer: Writer, notify: Notify | None, console_url: str | None) -> None:
        if notify:
            raise EvidenceError("notice is not built yet")

    def once(self) -> Plan[None]:
        yield from ()

    @contextmanager
    def running(self) -> Iterator[None]:
        yield

    @asynccontextmanager
    async def arunning(self) -> AsyncIterator[None]:
        yield
