"""What happens to an open request when its thread moves.

`update_state` carries it to the new checkpoint. Anything else that leaves its gate withdraws it.
"""

from __future__ import annotations

from langgraph_evidence.approval.case import OPEN, Case, Entry
from langgraph_evidence.record import kinds
from langgraph_evidence.record.channels import nodes_in
from langgraph_evidence.requests.inbox import note
from langgraph_evidence.requests.places import Places
from langgraph_evidence.store import requests
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op

_WHY = {"input": "new input", "fork": "a fork", "update": "update_state went round the gate"}


def open_cases(txn: Txn, found: Op[list[Entry]]) -> Op[list[Case]]:
    """Of the requests that the index points to, those that are open by their rows."""
    cases = yield from requests.cases(
        txn.thread, [entry.id for entry in (yield from txn.query(found))]
    )
    return [case for case in cases if case.status in OPEN]


def withdraw(txn: Txn, found: Op[list[Entry]], why: str) -> Op[None]:
    for case in (yield from open_cases(txn, found)):
        note(txn, case, "withdrawn", why=why)


def withdraw_left_behind(txn: Txn) -> Op[None]:
    """Withdraw what `update_state` carried along and the edited run did not come back to."""
    for case in (yield from open_cases(txn, requests.without_task(txn.thread))):
        if case.loose:
            note(txn, case, "withdrawn", why="the edited run did not come back to it")


def withdraw_unsaved(txn: Txn) -> Op[None]:
    """Withdraw the requests whose checkpoint was lost in a crash.

    Resuming for one of them would run the graph without its input.
    """
    latest = yield from txn.query(txn.tables.latest())
    for case in (yield from open_cases(txn, requests.open_beyond(txn.thread, latest))):
        if case.checkpoints[""] > latest:
            note(txn, case, "withdrawn", why="its checkpoint was never saved")


def catch_up(txn: Txn) -> Op[None]:
    """Withdraw the requests that the thread left while the index did not list them as open."""
    latest = yield from txn.query(txn.tables.latest())
    for case in (yield from open_cases(txn, requests.with_status(OPEN, txn.thread))):
        if case.checkpoints[""] < latest:
            note(txn, case, "withdrawn", why="the thread went on")


def after_checkpoint(txn: Txn, row: kinds.Checkpoint, root: str | None) -> Op[None]:
    """`root` is the root checkpoint that the thread stood at before this one was written."""
    ns, checkpoint, source = row.ns, row.checkpoint, "fork" if row.fork else row.source or ""
    cases: list[Case] = []
    # An edit also leaves behind a request whose checkpoint its run has yet to save.
    if txn.has_open_requests and (not ns or source == "fork"):
        cases += yield from open_cases(txn, requests.with_status(OPEN, txn.thread))
    if source == "update" and root is not None:
        cases += yield from txn.query(Places(txn.thread).all_at(root))
    for case in {case.id: case for case in cases}.values():
        # Ids sort by time. A checkpoint can be written after a request that follows it.
        if case.checkpoints.get(ns, checkpoint) >= checkpoint:
            continue
        follows = source == "update" and case.checkpoints[ns] == row.parent
        if follows and _node(case, ns) in row.next:
            if case.passes or not case.closed:  # A pass stays with its gate, whatever came later.
                note(txn, case, "carried", ns=ns, checkpoint=checkpoint)
        elif case.status in OPEN:
            note(txn, case, "withdrawn", why=_WHY.get(source, "the thread went on"))


def _node(case: Case, ns: str) -> str:
    """The node of the graph at `ns` that the gate is in."""
    return nodes_in(case.task)[ns.count("|") + 1 if ns else 0]
