"""What a run's `Command(resume=...)` brings for gates, filed before its checkpoint is loaded.

A resume value is only transport: a receipt is filed for the request that it names, and gates decide
from the log.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple

from langgraph_evidence import compat
from langgraph_evidence.approval import guard
from langgraph_evidence.approval.case import OPEN, Case
from langgraph_evidence.approval.request import is_payload
from langgraph_evidence.errors import ReceiptRefused
from langgraph_evidence.record import channels
from langgraph_evidence.requests import inbox, lifecycle
from langgraph_evidence.runs.run import Run, has_receipts, is_wake
from langgraph_evidence.store import requests
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op


def deliver(txn: Txn, run: Run) -> Op[ReceiptRefused | None]:
    """Returns a refusal if the run has nothing else to do, and no gate is there to show it."""
    if run.for_gates and txn.has_open_requests:  # We hold the lease: no checkpoint is on its way.
        yield from lifecycle.withdraw_unsaved(txn)
    homeless, useful = None, False
    for address, answer in run.answers.items():
        addressee = (yield from txn.query(requests.case(txn.thread, address))) if address else None
        if addressee is None and not has_receipts(answer):
            useful = True  # It is for a plain interrupt(), or for a gate to refuse.
        elif addressee and is_wake(answer):
            if (yield from inbox.unfinished(txn, addressee)):
                useful = True
            else:
                inbox.refuse(txn, addressee, homeless := _spent(addressee), run=run.id)
        else:
            for value in answer if isinstance(answer, list) and answer else [answer]:
                refusal = yield from _file(txn, run, value, address)
                homeless, useful = refusal or homeless, useful or refusal is None
    return None if useful else homeless


def _file(txn: Txn, run: Run, value: object, address: str | None) -> Op[ReceiptRefused | None]:
    filed = yield from inbox.file(txn, value)
    named, refusal = filed.case, filed.refusal
    if refusal is None:
        return None
    if named and refusal.code == "already_used" and (yield from inbox.unfinished(txn, named)):
        return None  # Its task was cut short. What that means, the gate says.
    found = yield from lifecycle.open_cases(txn, requests.with_status(OPEN, txn.thread))
    waiting = {case.id: case for case in found}
    shown = next((id for id in (address, named and named.id, *waiting) if id in waiting), None)
    case = waiting[shown] if shown else named
    other = named.id if named and named.id != shown and shown else None
    inbox.refuse(txn, case, refusal, run=run.id, names=other)
    if shown is None:
        return refusal
    run.refusals[shown] = refusal
    return None


def _spent(case: Case) -> ReceiptRefused:
    return guard.used(case) if case.used else guard.closure(case)


def _pauses(saved: CheckpointTuple) -> Iterator[tuple[str, Any]]:
    """Each interrupt that still waits, with its task."""
    writes = saved.pending_writes or []
    done = {task for task, channel, _ in writes if channel not in channels.CONTROL}
    for task, channel, value in writes:
        if channel == channels.INTERRUPT and task not in done:
            yield from (
                (task, one) for one in (value if isinstance(value, list | tuple) else [value])
            )


def note_pauses(run: Run, saved: CheckpointTuple, is_root: bool) -> None:
    """Tell the run what the tasks of a checkpoint that it loads are waiting for."""
    pauses = list(_pauses(saved))
    for task, pause in pauses:
        if not is_payload(getattr(pause, "value", None)):
            run.questions.setdefault(task, set()).add(getattr(pause, "id", ""))
    if is_root:
        failed = {
            task for task, channel, _ in saved.pending_writes or () if channel == channels.ERROR
        }
        run.resumes = bool(pauses or failed)
        run.only_gates = bool(pauses) and not (run.questions or failed - dict(pauses).keys())
        run.on_branch = saved.metadata.get("source") in ("update", "fork")


def address_receipt(run: Run, saved: CheckpointTuple, configurable: Mapping[str, Any]) -> None:
    """Put a receipt that came without an id under one, until the run ends.

    Left bare, LangGraph would refuse it when several tasks are paused, or hand it to the first
    plain `interrupt()` that asks. It is filed already, so any id will do that LangGraph accepts.
    """
    if run.command is not None and has_receipts(run.answers.get(None)):
        gates = [one.id for _, one in _pauses(saved) if is_payload(getattr(one, "value", None))]
        if gates or not configurable.get(compat.STRICT_RESUME):
            object.__setattr__(run.command, "resume", {(*gates, "0" * 32)[0]: run.resume})


def restore_receipt(run: Run) -> None:
    if run.command is not None and run.command.resume is not run.resume and None in run.answers:
        object.__setattr__(run.command, "resume", run.resume)
