"""Finding the request that a gate call belongs to, and opening a new one."""

from __future__ import annotations

from datetime import datetime, timedelta

from langgraph_evidence.approval.case import OPEN, Case
from langgraph_evidence.approval.request import Header, Request
from langgraph_evidence.approval.rule import Match
from langgraph_evidence.checkpoint.run import askers
from langgraph_evidence.errors import ReceiptRefused
from langgraph_evidence.gate.call import Call
from langgraph_evidence.ledger import inbox
from langgraph_evidence.ledger.index import fingerprint
from langgraph_evidence.record.canonical import ERASED, Json, canonical, new_id, timestamp
from langgraph_evidence.record.encode import Value
from langgraph_evidence.record.rows import embed
from langgraph_evidence.store import requests
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op

MAX_HISTORY = 10


def find(txn: Txn, call: Call, adopt: bool = True) -> Op[Case | None]:
    """This occurrence's request or, failing that, the one whose action it has changed."""
    task, checkpoints = call.execution.ns, call.checkpoints
    found = yield from txn.see(requests.at_place(txn.thread, checkpoints[""], call.place, task))
    own = [(entry, mark) for entry, mark in found if entry.task]
    if adopt and not own:
        # After update_state. Of several turns of a loop in a subgraph, adopt only the first.
        first = None
        for entry, mark in found:
            case = yield from txn.see(requests.case_of(entry))
            if case.task == (first := first or case.task):
                inbox.note(txn, case, "bound", task=task, checkpoints=embed(checkpoints))
                own.append((entry, mark))
    wanted = fingerprint(txn, call.name, call.sections["action"])
    for entry, mark in reversed(own):
        if mark == wanted:
            case = yield from txn.see(requests.case_of(entry))
            if case.opened.fields["nth"] == call.nth and (case.used or not case.closed):
                return case
    for entry, mark in own:  # It ran, and what it was can no longer be told: it may be this call.
        if mark == ERASED and (case := (yield from txn.see(requests.case_of(entry)))).passes:
            return case
    for entry, _ in own:
        if entry.status in OPEN and entry.id not in call.execution.met:
            return (yield from txn.see(requests.case_of(entry)))
    return None


def open_request(
    txn: Txn, call: Call, rule: Match, old: tuple[Case, Request, ReceiptRefused] | None = None
) -> Op[tuple[Case, Request]]:
    """`old` is the request that this one replaces, and why."""
    id, key, action = new_id(), new_id(), call.sections["action"]
    mark = fingerprint(txn, call.name, action)
    asked_by, history = (yield from askers(txn)), []
    if old is not None:
        case, request, why = old
        # Whoever asked stays barred, or an editor could hand the action back to them.
        asked_by = [*inbox.asked_by(request), *asked_by]
        history = [*_history(request), _event(case, why.code, txn.now, why.message)]
        if canonical(request.sections["action"]) == canonical(action):
            key = case.opened.fields["key"]
        inbox.note(txn, case, "replaced", by=id, code=why.code, message=txn.value(why.message))
    if rule.band in ("halt", "review"):
        history = (yield from _earlier(txn, call.name, mark)) + history
    events = {event["request"]: event for event in history}  # The later word on each counts.
    history = sorted(events.values(), key=lambda event: str(event["time"]))[-MAX_HISTORY:]
    expires = rule.expires and datetime.fromisoformat(txn.now) + timedelta(seconds=rule.expires)
    header = Header(
        id=id,
        log=txn.log_id,
        thread=txn.thread,
        name=call.name,
        rule=rule,
        created=txn.now,
        expires=timestamp(expires) if expires else None,
        head=txn.head,
    )
    sections = {**call.sections, "asked_by": list(dict.fromkeys(asked_by)), "history": history}
    request, personal = Request.new(header, sections), txn.encoder.personal
    row = txn.append(
        "request",
        call.execution.node,
        id,
        header=embed(header.model_dump(mode="json")),
        fields=[
            txn.salted(
                Value(leaf.digest, leaf.salt, leaf.body), not personal.isdisjoint(leaf.path[1:])
            )
            for leaf in request.leaves
        ],
        digest=request.digest,
        policy=txn.policy_digest(),
        key=key,
        replaces=old and old[0].id,
        run=call.run.id,
        graph=call.run.graph,
        checkpoints=embed(call.checkpoints),
        task=call.execution.ns,
        place=call.place,
        call=call.tool_call,
        nth=call.nth,
    )
    requests.add(txn, case := Case.of([row]), mark)
    return case, request


def _earlier(txn: Txn, name: str, mark: str) -> Op[list[Json]]:
    """The round that was sent back just before, and the last times that this action ran."""
    history = []
    for entry in (yield from txn.see(requests.latest_named(txn.thread, name))):
        if entry.verdict in ("reject", "request_changes"):
            case = yield from txn.see(requests.case_of(entry))
            history += _history((yield from txn.see(inbox.load_request(txn.cipher, case))))
            reason = yield from txn.see(inbox.text_of(txn.cipher, case.receipts[-1], "reason"))
            history.append(_event(case, entry.verdict, entry.decided or entry.time, reason))
    for entry in (yield from txn.see(requests.latest_alike(txn.thread, mark))):
        if (case := (yield from txn.see(requests.case_of(entry)))).passes:
            if case.returned or (case.result is None and case.ended in ("finished", "paused")):
                what, detail = "ran", "this action already ran in this thread"
            else:
                what, detail = "in_doubt", "this action was let through before, and may have run"
            history.append(_event(case, what, case.passes[-1].time, detail))
    return history


def _history(request: Request) -> list[Json]:
    events = request.sections["history"]
    whole = {"request", "what", "time", "detail"}
    return [e for e in events if isinstance(e, dict) and e.keys() == whole]


def _event(case: Case, what: str, time: str, detail: str) -> dict[str, str]:
    return {"request": case.id, "what": what, "time": time, "detail": detail}
