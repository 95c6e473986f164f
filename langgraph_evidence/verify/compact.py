"""Putting pointers in place of the history in LangGraph's tables, once it matches the log."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from langgraph_evidence.record import pointers
from langgraph_evidence.record.encode import Typed
from langgraph_evidence.record.state import Projection, TableBlob, TableCheckpoint, TableWrite
from langgraph_evidence.store.cipher import NO_KEY, NeedsKey
from langgraph_evidence.store.langgraph_tables import LangGraphTables
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op, Sql
from langgraph_evidence.store.pages import ROWS
from langgraph_evidence.store.session import Session
from langgraph_evidence.verify.database import chosen, threads_without_rows
from langgraph_evidence.verify.one_thread import blaming, check_record
from langgraph_evidence.verify.rebuild import rewrite_each
from langgraph_evidence.verify.report import Report
from langgraph_evidence.verify.tables import compare

_ANY = Typed("null", b"")


def compact_all(session: Session, thread: str | None) -> Report:
    """Each thread in a transaction of its own, under its lock."""
    report, threads, backend = Report(), chosen(session, thread), session.db.backend

    def compact(txn: Txn) -> Op[None]:
        if long_write := txn.backend.long_write:
            yield long_write
        checked = yield from check_record(session.log, txn.thread, Counter())
        if checked.encrypted:
            raise NeedsKey(NO_KEY)
        before = yield from txn.tables.size()
        with blaming(None):
            yield from compare(txn.tables, checked.projection, Counter(), idle=True)
        txn.use_newest_format()
        for count, statement in enumerate(_pointing(txn.tables, checked.projection), 1):
            txn.execute(statement)
            if count % ROWS == 0:
                yield txn.take()
        freed = before - (yield from txn.query(txn.tables.size()))
        txn.on_commit.append(lambda: report.counts.update({"threads": 1, "freed bytes": freed}))

    rewrite_each(session, threads, compact, report, "compacted")
    if thread is None and (older := threads_without_rows(session, ["checkpoints"])):
        report.notes.append(f"{len(older)} thread(s) are older than the log, and were left whole.")
    if freed := report.counts["freed bytes"]:
        report.notes.append(f"{freed / 1e6:,.1f} MB of history are now read from the log.")
        try:
            session.db.run(backend.return_space())
        except backend.error as why:
            report.notes.append(
                f"The database will use that space again, and keeps its size: {why}."
            )
    return report


def _pointing(tables: LangGraphTables, logged: Projection) -> Iterator[Sql]:
    """The root graph's newest checkpoint stays whole, so that a run starts without the log."""
    head = max((key for key in logged.checkpoints if not key[0]), default=None)
    seen = logged.new_map()
    if head:
        seen.update((("", name, at), None) for name, (at, _) in logged.view(head).blobs().items())
    for key, saved in logged.checkpoints.items():
        if key != head and not tables.has_blobs:
            item = TableCheckpoint(*key, None, _ANY, None)
            yield tables.point(item, pointers.to_checkpoint(saved.data))
        for channel, (version, _) in logged.view(key).blobs().items():
            if (blob := (key[0], channel, version)) not in seen:
                seen[blob] = None
                yield tables.point(TableBlob(*blob, _ANY), pointers.to_blob(saved.data, channel))
    for place, write in logged.writes.items():
        # LangGraph's own saver takes no lock, and replaces the writes that have a negative index.
        if place[3] >= 0 and place[:2] != head and not logged.unrecorded(*place[:2]):
            row = TableWrite(*place, write.path, write.channel, _ANY)
            yield tables.point(row, pointers.to_write(write.data, write.position))
