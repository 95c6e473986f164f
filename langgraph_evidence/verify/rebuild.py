"""Making LangGraph's tables and the indexes again from the rows, a thread at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable

from langgraph_evidence.record.kinds import IsArchived
from langgraph_evidence.requests import index, lifecycle, shares
from langgraph_evidence.store import limits, schema
from langgraph_evidence.store.langgraph_tables import missing_tables
from langgraph_evidence.store.log import DamagedSecret, Txn
from langgraph_evidence.store.ops import Op
from langgraph_evidence.store.session import Session
from langgraph_evidence.verify.database import chosen
from langgraph_evidence.verify.one_thread import blaming, check_record
from langgraph_evidence.verify.report import Broken, Problem, Report, some
from langgraph_evidence.verify.tables import replace_pointers, restore, went_on_without

_KEPT = (
    "Thread(s) {} have checkpoints or writes that the log lacks. Those were kept, and the others "
    "are whole again for LangGraph's saver. Another rebuild would remove them."
)
_CUT = "Checkpoints or writes that the log lacks were removed from thread(s) {}."


def count_limits(session: Session) -> None:
    """Count earlier passes for the session's policy, as the first gate under it otherwise would."""
    measures = session.policy.measures if session.policy else ()
    while measures and not session.db.run(shares.count_earlier(session.log, measures)):
        pass


def rewrite_each(
    session: Session,
    threads: Iterable[str],
    work: Callable[[Txn], Op[None]],
    report: Report,
    done: str,
) -> None:
    """Each thread in a transaction of its own. One that is damaged or archived is left alone."""
    for each in threads:
        try:
            session.write(each, work)
        except Broken as broken:
            report.problems.append(Problem(each, broken.seq, f"{broken.message}; not {done}"))
        except IsArchived:
            report.counts["archived threads"] += 1
        except DamagedSecret as error:
            report.problems.append(Problem(each, None, f"not {done}: {error}"))


def rebuild_all(session: Session, thread: str | None) -> Report:
    report, threads = Report(), chosen(session, thread)
    kept, cut = list[str](), list[str]()

    def rebuild(txn: Txn) -> Op[None]:
        if long_write := txn.backend.long_write:
            yield long_write
        checked = yield from check_record(session.log, txn.thread, Counter())
        with blaming(None):
            went_on = yield from went_on_without(txn, checked.projection)
            if went_on and (yield from replace_pointers(txn, checked.projection)):
                txn.on_commit.append(lambda: kept.append(repr(txn.thread)))
            else:
                yield from restore(txn, checked.projection)
                txn.on_commit.append(lambda: cut.extend([repr(txn.thread)] * went_on))
            index.reindex(txn, checked.about_requests, checked.values)
            yield from lifecycle.catch_up(txn)
            checked.askers.restore(txn, checked.values)
            cases = index.cases(checked.about_requests).values()
            yield from shares.restore(session.log, txn, cases, checked.values.bodies)
        report.counts.update(threads=1, checkpoints=len(checked.projection.checkpoints))

    if session.read(missing_tables(session.db.backend)):
        session.db.backend.restore_langgraph_tables(session.db)
    if session.read(schema.missing_limit_tables(session.db.backend)):
        session.db.run(schema.setup(session.db.backend))
    rewrite_each(session, threads, rebuild, report, "rebuilt")
    report.notes += [
        text.format(some(names)) for text, names in ((_KEPT, kept), (_CUT, cut)) if names
    ]
    if thread is None:
        if session.read(limits.in_use(session.db.backend)):
            session.db.run(limits.clear(session.db.backend))
        count_limits(session)
    return report
