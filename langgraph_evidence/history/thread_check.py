"""Whether one thread verifies and how far it is sealed, in words that one visitor may read."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.store import search
from langgraph_evidence.store.session import Session
from langgraph_evidence.verify import newest_seal
from langgraph_evidence.verify.newest_seal import Sealed
from langgraph_evidence.verify.report import Problem, Report

_OTHER_THREAD = re.compile(r"(?<=is also used in )thread .*", re.DOTALL)


class ThreadCheck(NamedTuple):
    last: int
    """The number of the thread's last row, or 0 if only a seal still has the thread."""
    report: Report
    sealed: Sealed


def check(session: Session, thread: str, verify: Callable[[str], Report]) -> ThreadCheck | None:
    """None if there is no such thread. `verify` is the ledger's, which also knows exports."""
    if not search.storable(thread):
        return None
    sealed, last = session.read(newest_seal.check(thread)), session.read(search.row_at(thread))
    if last is None and not sealed.rows:
        return None
    try:
        report = verify(thread) if last else Report()
    except EvidenceError as error:
        report = Report([Problem(thread, None, f"it could not be checked: {error}")])
    blamed = {each.seq for each in report.problems if each.seq}
    if sealed.problem and sealed.problem.seq not in blamed:
        report.problems.append(sealed.problem)
    return ThreadCheck(last.seq if last else 0, report, sealed)


def without_others(report: Report, thread: str) -> Report:
    """The report with nothing in it about other threads. An export's is about its whole folder."""
    problems = [
        replace(each, message=_OTHER_THREAD.sub("another thread", each.message))
        if each.thread == thread
        else Problem("", None, "something that all threads rest on is damaged; run verify")
        for each in report.problems
    ]
    if report.counts["threads"] <= 1:
        return replace(report, problems=problems)
    return Report(problems, findings=[each for each in report.findings if each.thread == thread])
