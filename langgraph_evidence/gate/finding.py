"""Finding the request that a gate call belongs to, and those that bear on it, from the rows."""

from __future__ import annotations

from langgraph_evidence.approval.case import OPEN, Case
from langgraph_evidence.approval.guard import NO, Facts
from langgraph_evidence.approval.ruling import Ask
from langgraph_evidence.gate.call import Call
from langgraph_evidence.ledger import inbox, today
from langgraph_evidence.record.canonical import ERASED, canonical
from langgraph_evidence.record.rows import embed
from langgraph_evidence.store import requests, turns
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op


def find(txn: Txn, call: Call, ask: Ask, adopt: bool = True) -> Op[Facts | None]:
    """This occurrence's request or, failing that, the one whose action it has changed."""
    task, checkpoints = call.execution.ns, call.checkpoints
    there = yield from txn.see(call.run.places.at(checkpoints[""], call.place, task))
    own = [case for case in there if not case.loose]
    if adopt and not own:
        # After update_state. Of several turns of a loop in a subgraph, adopt only the first.
        own = [case for case in there if case.task == there[0].task]
        for case in own:
            inbox.note(txn, case, "bound", task=task, checkpoints=embed(checkpoints))
    found = yield from txn.see(today.facts_of(txn.cipher, own))
    for facts in reversed(found):
        case = facts.case
        live = case.used or not case.closed
        if live and case.opened.fields["nth"] == call.nth and ask.repeats(facts):
            return facts
    for facts in found:  # It ran, and what it was can no longer be told: it may be this call.
        if facts.case.passes and ERASED in canonical(facts.action):
            return facts
    unmet = [facts for facts in found if facts.case.id not in call.execution.met]
    return next((facts for facts in unmet if _unspent(facts.case)), None)


def _unspent(case: Case) -> bool:
    """Whether a call with another action carries on from this request."""
    return case.status in OPEN or (bool(case.stopped) and case.verdict in NO and not case.closed)


def lineage(txn: Txn, facts: Facts | None) -> Op[list[Facts]]:
    """A request, the one that it replaced, and so on."""
    earlier: dict[str, Case] = {}
    id = facts and facts.case.opened.fields.get("replaces")
    while (
        id and id not in earlier and (case := (yield from txn.see(requests.case(txn.thread, id))))
    ):
        earlier[id], id = case, case.opened.fields.get("replaces")
    return [facts, *(yield from today.facts_of(txn.cipher, [*earlier.values()]))] if facts else []


def objections(txn: Txn, name: str) -> Op[list[Facts]]:
    """The thread's requests of this name to which someone has said no."""
    cases = yield from requests.cases(
        txn.thread, (yield from txn.see(turns.objected_to(txn.thread)))
    )
    return (yield from today.facts_of(txn.cipher, [c for c in cases if c.header.name == name]))
