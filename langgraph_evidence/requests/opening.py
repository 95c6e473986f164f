"""Opening a request, with who asked for it and what went before it."""

from __future__ import annotations

from collections.abc import Sequence

from langgraph_evidence.approval import correction, exact, guard
from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.guard import Facts
from langgraph_evidence.approval.outcome import attempts
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.request import Header, Request
from langgraph_evidence.approval.rule import Match
from langgraph_evidence.approval.ruling import Ask
from langgraph_evidence.errors import ReceiptRefused
from langgraph_evidence.record.canonical import Json, later, new_id
from langgraph_evidence.record.rows import embed
from langgraph_evidence.record.unproven import holds
from langgraph_evidence.requests import askers, finding, inbox
from langgraph_evidence.requests.finding import Occurrence
from langgraph_evidence.requests.index import fingerprint
from langgraph_evidence.requests.lookups import Lookups
from langgraph_evidence.requests.meter import EVENTS, Meter
from langgraph_evidence.store import read, requests
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op

MAX_HISTORY = 10


def open_request(
    txn: Txn,
    policy: Policy,
    here: Occurrence,
    ask: Ask,
    asked_by: Sequence[str],
    rule: Match,
    lineage: Sequence[Facts],
    why: ReceiptRefused | None,
    key: str,
    meter: Meter,
    cut_off: Sequence[Facts],
) -> Op[Facts]:
    """Write a new request. With `why`, it replaces the first of `lineage` for that reason.

    `cut_off` are the requests for its action that an erasure withdrew.
    """
    id = new_id()
    mark = fingerprint(txn.encoder, ask.name, ask.sections["action"])
    history, replaces = [], None
    if why is not None:
        old, replaces = lineage[0], lineage[0].case.id
        # Keep the earlier askers. Otherwise a colleague's trivial edit would let the original asker
        # approve their own request.
        asked_by = [*(yield from askers.of_request(txn, old)), *asked_by]
        history = [
            *_history(old.request),
            *_correction(old),
            _event(old.case, why.code, txn.now, why.message),
        ]
        inbox.note(txn, old.case, "replaced", by=id, code=why.code, message=txn.value(why.message))
    if rule.band in ("halt", "review"):
        history = (yield from _earlier(txn, here.lookups, policy, ask, mark)) + history
        history += [event for facts in cut_off for event in _correction(facts)]
    # Keep one event for whether a request ran: a later "ran" or "in_doubt" replaces an earlier one.
    events = {(e["request"], "ran" if e["what"] == "in_doubt" else e["what"]): e for e in history}
    history = sorted(events.values(), key=lambda event: str(event["time"]))[-MAX_HISTORY:]
    history += yield from txn.query(meter.history(rule, id))
    expires = later(txn.now, rule.expires) if rule.expires else None
    header = Header(
        id=id,
        log=txn.log_id,
        thread=txn.thread,
        name=ask.name,
        rule=rule,
        created=txn.now,
        expires=expires,
        head=txn.head,
        scope=ask.scope or None,
    )
    if ask.scope:
        txn.use_newest_format()
    shown, marks = exact.without_types(ask.sections)
    sections = {**shown, "asked_by": list(dict.fromkeys(asked_by)), "history": history}
    request = Request.new(header, sections)
    row = txn.append(
        "request",
        here.node,
        id,
        **store(txn, request),
        marks=marks and embed(marks),
        classes=embed(ask.classes) if ask.classes else None,
        whole=(rule.editable and correction.whole_numbers(request)) or None,
        **txn.under(policy),
        key=key,
        replaces=replaces,
        run=here.run,
        graph=here.graph,
        **(here.for_waking(txn) if rule.band == "halt" else {}),
        checkpoints=embed(here.checkpoints),
        task=here.task,
        place=here.place,
        call=here.tool_call,
        nth=here.nth,
    )
    requests.add(txn, case := Case.of([row]), mark)
    return Facts(case, request, {})


def store(txn: Txn, request: Request) -> dict[str, Json]:
    """Store a request's fields, and return what its row says of them."""
    leaves, personal = request.leaves, txn.encoder.personal
    return {
        "header": embed(request.header.model_dump(mode="json")),
        "fields": [
            inbox.store_field(txn, leaf, not personal.isdisjoint(leaf.path[1:])) for leaf in leaves
        ],
        "people": next(n for n, leaf in enumerate(leaves) if leaf.path[0] == "asked_by"),
        "digest": request.digest,
    }


def _earlier(txn: Txn, lookups: Lookups, policy: Policy, ask: Ask, mark: str) -> Op[list[Json]]:
    """The history for a new request: the last no at this gate, and this action's earlier fate."""
    last, alike = yield from finding.earlier(txn, ask, mark)
    history = []
    for facts in filter(None, [*(yield from finding.objections(txn, lookups, ask)), last]):
        if no := guard.objection(facts, policy):
            [row] = no.signers.values()
            values = yield from read.values_of(txn.cipher, [row])
            reason = str(values.marking.read(row.reason))
            history += _history(facts.request) if facts is last else []
            history.append(_event(facts.case, str(no.verdict), row.time, reason))
    return history + [_ran(facts.case) for facts in alike if facts.case.passes][-3:]


def _ran(case: Case) -> dict[str, str]:
    time = case.passes[-1].time
    if attempts(case)[-1] == "ran":
        return _event(case, "ran", time, "this action already ran in this thread")
    key = f"check under the idempotency key {case.opened.key}"
    return _event(case, "in_doubt", time, f"it was let through before, and may have run; {key}")


def _history(request: Request) -> list[Json]:
    """An earlier request's history. Unproven text keeps its mark, or the next signature would
    vouch for it."""
    events, whole = request.marked["history"], {"request", "what", "time", "detail"}
    return [
        event | {"detail": str(event["detail"])}
        for event in (events if isinstance(events, list) else ())
        if isinstance(event, dict) and event.keys() == whole and not holds(event | {"detail": ""})
        if event["what"] not in EVENTS  # They are worked out anew.
    ]


def _correction(facts: Facts) -> list[Json]:
    """A correction ends with its request, so the next approver is told of it."""
    if not facts.case.corrections:
        return []
    last = facts.case.corrections[-1]
    detail = guard.difference({"action": facts.action}, {"action": facts.signed_action})
    return [_event(facts.case, "corrected", last.time, detail)]


def _event(case: Case, what: str, time: str, detail: str) -> dict[str, str]:
    return {"request": case.id, "what": what, "time": time, "detail": detail}
