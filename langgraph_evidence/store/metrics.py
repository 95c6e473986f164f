"""OpenTelemetry metrics, and a log line for each refusal. Without the extra `otel`, only the line.

Counts come from rows that have committed. Attributes are bands, verdicts, codes and kinds: never
user content.
"""

from __future__ import annotations

import logging
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from langgraph_evidence.errors import GateError, ReceiptRefused
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import Json, timestamp
from langgraph_evidence.record.rows import Row
from langgraph_evidence.store.backend import Database
from langgraph_evidence.store.ops import Op, ask

_logger = logging.getLogger("langgraph_evidence")
_logger.addHandler(logging.NullHandler())
_REFUSALS = (kinds.Refused, kinds.Replaced, kinds.Reopened)
_PENDING = """
SELECT m.log, r.band, count(r.id), min(r.time) FROM evidence_meta m
LEFT JOIN evidence_requests r
    ON r.status IN ('waiting', 'review') AND (r.expires IS NULL OR r.expires > ?)
GROUP BY m.log, r.band
"""
_WHY = ("in_doubt", "expired", "failing", "stranded")
Attention = Callable[[], Op[list[dict[str, Json]]]]
_watched: weakref.WeakKeyDictionary[Database, Attention | None] = weakref.WeakKeyDictionary()


class _Instruments:
    def __init__(self, api: Any) -> None:
        meter, self._observation = api.get_meter("langgraph_evidence"), api.Observation

        def histogram(name: str, about: str, bounds: list[float]) -> Any:
            try:
                return meter.create_histogram(
                    name, "s", about, explicit_bucket_boundaries_advisory=bounds
                )
            except TypeError:  # OpenTelemetry before 1.30, which another package may have brought.
                return meter.create_histogram(name, "s", about)

        self.rows = meter.create_counter("evidence.rows", "{row}", "Rows committed")
        self.failures = meter.create_counter("evidence.write.failures", "", "Failures to record")
        self.requests = meter.create_counter("evidence.requests", "{request}", "Requests opened")
        self.verdicts = meter.create_counter("evidence.verdicts", "{request}", "Requests decided")
        self.refusals = meter.create_counter("evidence.refusals", "{refusal}", "Refusals")
        self.resumes = meter.create_counter(
            "evidence.worker.runs", "{run}", "Runs that workers began"
        )
        quick = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5]
        slow = [5.0, 15, 60, 300, 900, 3600, 14400, 86400, 259200]
        self.duration = histogram("evidence.write.duration", "Time to commit rows", quick)
        self.signing = histogram("evidence.time_to_sign", "From request to decision", slow)
        meter.create_observable_gauge(
            "evidence.pending", [lambda _: self._gauge(0)], "{request}", "Waiting for a signature"
        )
        meter.create_observable_gauge(
            "evidence.pending.age", [lambda _: self._gauge(1)], "s", "Age of the oldest of those"
        )
        meter.create_observable_gauge(
            "evidence.attention", [lambda _: self._stuck()], "{request}", "Requests that are stuck"
        )

    def _stuck(self) -> list[Any]:
        return [
            self._observation(whys.count(why), {"log": log, "why": why})
            for log, whys in _attention().items()
            for why in _WHY
        ]

    def _gauge(self, which: int) -> list[Any]:
        return [
            self._observation(figures[which], {"log": log, "band": band})
            for (log, band), figures in _pending().items()
        ]


def _pending() -> dict[tuple[str, str], tuple[int, float]]:
    """By log and band: how many requests wait, and for how many seconds the oldest has."""
    found: dict[tuple[str, str], tuple[int, float]] = {}
    for db in list(_watched):
        try:
            lines = db.run(ask(_PENDING, timestamp()))
        except Exception as error:  # Closed, or not set up yet. A zero would mislead.
            _logger.debug("cannot count pending requests: %s", type(error).__name__)
            continue
        found |= {(lines[0][0], band): (0, 0) for band in ("halt", "review")}
        now = datetime.now(UTC)
        for log, band, count, oldest in lines:
            if count:
                found[log, band] = (count, (now - datetime.fromisoformat(oldest)).total_seconds())
    return found


def _attention() -> dict[str, list[str]]:
    """By log: the `why` of each request that needs attention."""
    found = {}
    for db, attention in list(_watched.items()):
        try:
            [(log,)] = db.run(ask("SELECT log FROM evidence_meta"))
            if attention and log not in found:
                found[log] = [item["why"] for item in db.run(attention())]
        except Exception as error:  # As in `_pending`.
            _logger.debug("cannot count what needs attention: %s", type(error).__name__)
    return found


try:
    from opentelemetry import metrics as _api

    _otel: _Instruments | None = _Instruments(_api)
except ImportError:
    _otel = None


def watch(db: Database, attention: Attention | None = None) -> None:
    """Report on this database for as long as `db` is in use. `attention` must not refer to it."""
    _watched[db] = attention


@contextmanager
def writing() -> Iterator[None]:
    """Time a write, or count its failure."""
    start = time.perf_counter()
    try:
        yield
    except Exception as error:
        if _otel and not isinstance(error, GateError | ReceiptRefused):
            _otel.failures.add(1, {"error.type": type(error).__name__})
        raise
    if _otel:
        _otel.duration.record(time.perf_counter() - start)


def committed(rows: Iterable[tuple[str, Row]]) -> None:
    for kind, row in rows:
        if isinstance(row, _REFUSALS):
            line = "refused (%s): thread %r, request %s"
            _logger.warning(line, row.code, row.thread, row.request)
        if not _otel:
            continue
        _otel.rows.add(1, {"kind": kind})
        if isinstance(row, _REFUSALS):
            _otel.refusals.add(1, {"code": row.code})
        elif isinstance(row, kinds.Request):
            band = row.header["rule"]["band"]
            _otel.requests.add(1, {"band": band})
            if verdict := {"act": "approve", "deny": "deny"}.get(band):
                _otel.verdicts.add(1, {"band": band, "verdict": verdict})
        elif kind == "cancelled":
            _otel.verdicts.add(1, {"band": "halt", "verdict": "cancelled"})
        elif isinstance(row, kinds.Stopped) and row.verdict == "expired":
            _otel.verdicts.add(1, {"band": "halt", "verdict": "expired"})


def decided(band: str, verdict: str, asked: str, answered: str) -> None:
    if _otel:
        took = datetime.fromisoformat(answered) - datetime.fromisoformat(asked)
        _otel.verdicts.add(1, {"band": band, "verdict": verdict})
        _otel.signing.record(took.total_seconds(), {"band": band, "verdict": verdict})


def resumed(why: str) -> None:
    if _otel:
        _otel.resumes.add(1, {"why": why})
