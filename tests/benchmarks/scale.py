"""Reading a large record on SQLite: a fifth of its rows are about gates, the rest are steps."""

import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median
from unittest import mock

from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langgraph_evidence import Ledger
from langgraph_evidence.checkpoint.sqlite import EvidenceSqliteSaver
from langgraph_evidence.runs import state_rows
from langgraph_evidence.verify import processes
from langgraph_evidence.verify.one_thread import check_record
from tests.benchmarks.alone import apart, peak_megabytes
from tests.benchmarks.fill import fill
from tests.support.backend import sql

STEPS = 500  # In each thread; a step is two rows.


def build(directory, rows):
    db, serde = str(directory / "big.db"), JsonPlusSerializer()
    fill(db, directory / "policy.toml", decisions=rows // 20, waiting=50)
    session = Ledger.open(db)._session

    def steps(txn):
        config = {"configurable": {"thread_id": txn.thread, "checkpoint_ns": ""}}
        for step in range(STEPS):
            stored = EvidenceSqliteSaver._intercepted(serde)
            checkpoint = {
                **empty_checkpoint(),
                "channel_values": {"count": step},
                "channel_versions": {"count": f"{step:032}.0.{step:016}"},
            }
            config = stored.put(config, checkpoint, {"source": "loop", "step": step}, {})
            stored.put_writes(config, [("count", step + 1)], checkpoint["id"])
            yield from state_rows.add_checkpoint(txn, stored.checkpoints[0], (), ())
            state_rows.add_writes(txn, stored.writes, None, "step")
            txn.execute(*stored.statements())

    missing = rows - sql(db, "SELECT count(*) FROM evidence_rows")[0][0]
    for number in range(-(-missing // (2 * STEPS))):
        session.write(f"steps-{number}", steps)
    return db


def measured(job, db):
    ledger, out = Ledger.open(db), Path(db).with_name("export")
    start = time.perf_counter()
    if job == "chains and values":
        session = ledger._session
        for thread in session.threads():
            session.read(check_record(session.log, thread, Counter()))
    elif job == "verify":
        assert ledger.verify().ok
    else:
        ledger.export(out)
    return time.perf_counter() - start, peak_megabytes()


def checked(db, cores):
    with mock.patch.object(processes, "cores", return_value=cores):
        ledger, start = Ledger.open(db), time.perf_counter()
        report = ledger.verify()
    return time.perf_counter() - start, report


def checking(options):
    """A whole `verify`, in one process and on every core."""
    with tempfile.TemporaryDirectory() as directory:
        db, reports = apart(build, Path(directory), options.checked), []
        for cores in (1, processes.cores(), processes.cores()):
            took, report = apart(checked, db, cores)
            reports.append(report)
            assert report.ok
            assert report == reports[0]
            rows = report.counts["rows"]
            yield f"{rows:,} rows on {cores} core(s): {took:.1f} s, {rows / took:,.0f} a second"


def queries(db):
    ledger = Ledger.open(db)
    [(request,)] = sql(db, "SELECT id FROM evidence_requests WHERE band = 'halt' LIMIT 1")
    for name, call in {
        "pending (100 requests)": ledger.pending,
        "explain": lambda: ledger.explain(request),
        "a page of decisions": ledger.decisions,
    }.items():
        times = []
        for _ in range(5):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        yield f"{name}: {median(times) * 1000:.1f} ms"


def scale(options):
    for wanted in (options.rows // 10, options.rows):
        with tempfile.TemporaryDirectory() as directory:
            db = apart(build, Path(directory), wanted)
            [(rows,)] = sql(db, "SELECT count(*) FROM evidence_rows")
            for job in ("chains and values", "verify", "export"):
                took, peak = apart(measured, job, db)
                figures = f"{took:.1f} s, {rows / took:,.0f} a second, {peak:.0f} MB"
                yield f"{rows:,} rows, {job}: {figures}"
            yield from (f"{rows:,} rows, {line}" for line in queries(db))
