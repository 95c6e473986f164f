"""Verifying and rebuilding a whole database, one thread at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.requests import lifecycle
from langgraph_evidence.requests.index import reindex
from langgraph_evidence.store import read, schema, search
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op
from langgraph_evidence.store.session import Session
from langgraph_evidence.store.stock import missing_tables
from langgraph_evidence.verify import one_thread
from langgraph_evidence.verify.report import Broken, Problem, Report
from langgraph_evidence.verify.tables import restore


def verify_all(session: Session, thread: str | None, trusted: Sequence[Policy]) -> Report:
    verification = one_thread.Verification(session.log, trusted, report := Report())
    session.read(schema.log_id())
    stock = not (missing := session.read(missing_tables(session.db.dialect)))
    if thread is not None:
        session.read(search.existing(thread))
    for each in session.threads() if thread is None else [thread]:
        session.read(verification.thread(each, stock))
    if missing:
        report.problems.append(Problem("", None, f"table {missing[0]} is missing; run rebuild"))
    if thread is None:
        tables = ("evidence_threads", "evidence_requests")
        known = {
            each for table in tables for each in session.read(read.threads_without_rows(table))
        }
        report.problems += [
            Problem(each, 1, "every row of the thread is missing") for each in sorted(known)
        ]
        if stock:
            unrecorded = session.read(read.threads_without_rows("checkpoints"))
            report.counts["unrecorded threads"] = len(unrecorded)
    verification.finish()
    return report


def rebuild_all(session: Session, thread: str | None) -> Report:
    report = Report()

    def rebuild(txn: Txn) -> Op[None]:
        checked = yield from one_thread.check_record(session.log, txn.thread, Counter())
        with one_thread.blaming(None):
            yield from restore(txn, checked.projection)
            reindex(txn, checked.about_requests, checked.values)
            yield from lifecycle.catch_up(txn)
            checked.askers.restore(txn, checked.values)
        report.counts.update(threads=1, checkpoints=len(checked.projection.checkpoints))

    session.read(schema.log_id())
    if thread is not None:
        session.read(search.existing(thread))
    if session.read(missing_tables(session.db.dialect)):
        session.create_stock_tables()
    for each in session.threads() if thread is None else [thread]:
        try:
            session.write(each, rebuild)
        except Broken as broken:
            report.problems.append(Problem(each, broken.seq, f"{broken.message}; not rebuilt"))
    return report
