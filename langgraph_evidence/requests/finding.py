"""Finding the request that a gate call belongs to, and those that bear on it, from the rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from langgraph_evidence.approval.case import OPEN, UNSIGNED, Case, call_key
from langgraph_evidence.approval.guard import NO, Facts
from langgraph_evidence.approval.ruling import Ask, leaves
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.rows import embed
from langgraph_evidence.requests import inbox, today
from langgraph_evidence.requests.lookups import Lookups, Tip
from langgraph_evidence.requests.places import Places
from langgraph_evidence.store import gate_rows, read, requests
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op

RECENT = 25
"""How many of a thread's last requests are compared with a new one without the index's help."""


@dataclass(frozen=True)
class Occurrence:
    """Where in a run a gate is called: all that finding and opening its request need to know."""

    run: str
    graph: str | None
    for_waking: Callable[[Txn], Mapping[str, Json]]
    """The fields of a request's row that say with which graph and config to resume it."""
    node: str
    task: str
    checkpoints: Mapping[str, str]
    """A checkpoint id for each namespace down to the task."""
    place: str
    """Names the gate without the ids that change when `update_state` makes a new checkpoint."""
    tool_call: str | None
    nth: int
    """How many identical calls this attempt at the task has made before."""
    met: set[str]
    """The requests that this attempt's earlier gate calls belong to."""
    edited: bool
    """Whether the run began by editing the state."""
    lookups: Lookups
    """Shared by the run's gates."""


def find(
    txn: Txn, places: Places, here: Occurrence, ask: Ask, adopt: bool = True
) -> Op[Facts | None]:
    """This occurrence's request or, failing that, the one whose action it has changed."""
    root = here.checkpoints[""]
    there = yield from txn.query(places.at(root, here.place, here.task, Tip.of(txn)))
    own = [case for case in there if not case.loose]
    if adopt and not own:
        # After update_state. Of several turns of a loop in a subgraph, adopt only the first.
        own = [case for case in there if case.task == there[0].task]
        for case in own:
            inbox.note(txn, case, "bound", task=here.task, checkpoints=embed(here.checkpoints))
    found = yield from txn.query(today.facts_of(txn.cipher, own))
    unmet = {f.case.id: f for f in found if f.case.id not in here.met and _carries_on(f.case)}
    for facts in reversed(found):
        case = facts.case
        live = case.used or not case.closed
        if live and case.opened.nth == here.nth and ask.repeats(facts):
            # If the action was changed and changed back, the request in between still waits.
            return unmet.get((yield from _last_replacement(case)), facts)
    for facts in found:  # An erased action that ran may be this very call.
        if facts.case.passes and facts.partly_erased:
            return facts
    return next(
        (f for f in unmet.values() if not _belongs_to_another_call(f.case, own, here)), None
    )


def _last_replacement(case: Case) -> Op[str]:
    while isinstance(case.closed, kinds.Replaced) and "by" in case.closed.fields:
        later = yield from requests.case(case.opened.thread, case.closed.by)
        if later is None or later.opened.seq <= case.opened.seq:
            break
        case = later
    return case.id


def _belongs_to_another_call(case: Case, cases: list[Case], here: Occurrence) -> bool:
    """Whether a call that runs beside this one has yet to come for this request.

    That is so if it waited together with one that has just been answered, and nobody edited.
    """
    if here.edited or case.rows[-1].kind == "bound":
        return False
    answered = (each for each in cases if each.used and each.id in here.met)
    return any(
        case.opened.seq < _answered_at(each) and each.opened.seq < _answered_at(case)
        for each in answered
    )


def _answered_at(case: Case) -> int:
    return next((row.seq for row in case.rows if row.kind in ("pass", "stopped")), read.END)


def _carries_on(case: Case) -> bool:
    """Whether a call with another action carries on from this request."""
    return case.status in OPEN or (
        bool(case.stopped) and case.verdict in (*NO, *UNSIGNED) and not case.closed
    )


def lineage(txn: Txn, facts: Facts | None) -> Op[list[Facts]]:
    """A request, the one that it replaced, and so on."""
    earlier: dict[str, Case] = {}
    id = facts.case.opened.replaces if facts else None
    while (
        id and id not in earlier and (case := (yield from txn.query(requests.case(txn.thread, id))))
    ):
        earlier[id], id = case, case.opened.replaces
    return [facts, *(yield from today.facts_of(txn.cipher, [*earlier.values()]))] if facts else []


def objections(txn: Txn, lookups: Lookups, ask: Ask) -> Op[list[Facts]]:
    """The thread's requests for this action to which someone has said no."""
    ids = yield from lookups.ids(txn, gate_rows.objected_to)
    return (yield from _alike(txn, ask, ids))


def outranking(
    txn: Txn, here: Occurrence, own: Facts | None, others: list[Facts]
) -> Op[list[Facts]]:
    """Those of the others whose no would outrank an approval of this call's own request."""
    last = max((row.seq for facts in others for row in facts.case.receipts), default=0)
    if own is None or last < (case := own.case).opened.seq:
        return []
    left = case.left_at((yield from gate_rows.checkpoints(txn.thread, case.opened.seq, last)))
    call = call_key(here.task, here.place, here.nth)
    return [facts for facts in others if case.outranked_by(facts.case, call, left)]


def bypassed(txn: Txn, here: Occurrence, ask: Ask, lineage: list[Facts]) -> Op[list[Facts]]:
    """This turn's requests of the same name whose no an edit or a fork has kept from their node.

    An edit can move a call anywhere, as by a new id or another position among `Send`s. So such a no
    holds every call, except one that had asked for just this action before the no was given.
    """
    thread = txn.thread
    if not (ids := (yield from here.lookups.ids(txn, gate_rows.objected_and_unsettled))):
        return []
    cases = yield from requests.cases(thread, ids)
    asked = min((f.case.opened.seq for f in lineage if ask.repeats(f)), default=read.END)
    cases = [
        case
        for case in cases
        if case.header.name == ask.name and any(row.seq < asked for row in case.receipts[:1])
        if case.closed or not (case.stopped and case.id in here.met)
    ]
    if not cases:
        return []
    first = cases[0].opened.seq
    turn = (yield from gate_rows.last_input(thread, first, running=here.run)) or 0
    edit = yield from gate_rows.last_edit(thread, first)

    def kept_from_its_node(case: Case) -> bool:
        # A fork is on record only when its checkpoint is saved, which can be after this gate.
        left = not case.stopped and case.checkpoints[""] != here.checkpoints[""]
        return case.opened.seq > turn and (bool(case.closed) or left or edit > case.opened.seq)

    return (yield from today.facts_of(txn.cipher, list(filter(kept_from_its_node, cases))))


def cut_off(txn: Txn, here: Occurrence, ask: Ask) -> Op[list[Facts]]:
    """This turn's requests for this action that were with people when an erasure withdrew them."""
    if not (ids := (yield from here.lookups.ids(txn, gate_rows.withdrawn_by_erasure))):
        return []
    turn = (yield from gate_rows.last_input(txn.thread, 0, running=here.run)) or 0
    found = [facts for facts in (yield from _alike(txn, ask, ids)) if facts.case.opened.seq > turn]
    return [facts for facts in found if facts.case.header.rule.band == "halt"]


def earlier(txn: Txn, ask: Ask, fingerprint: str) -> Op[tuple[Facts | None, list[Facts]]]:
    """The last request of this name if someone said no to it, and recent ones for this action."""
    ids = yield from txn.query(gate_rows.last_requests(txn.thread, RECENT))
    ids += [entry.id for entry in (yield from requests.latest_alike(txn.thread, fingerprint))]
    alike = yield from _alike(txn, ask, ids)
    named = [id for id in ids[:RECENT] if txn.actions.get(id, ("",))[0] == ask.name][-1:]
    named = named or [
        entry.id for entry in (yield from requests.latest_named(txn.thread, ask.name))
    ]
    last = [c for c in (yield from requests.cases(txn.thread, named)) if c.verdict in NO]
    return next(iter((yield from today.facts_of(txn.cipher, last))), None), alike


def _alike(txn: Txn, ask: Ask, ids: list[str]) -> Op[list[Facts]]:
    """Of these requests, those for this action.

    `txn.actions` spares rereading the requests that are known to be for other actions.
    """
    if not ids:
        return []
    known = txn.actions
    if len(known) > 4 * (len(ids) + RECENT):
        known = txn.actions = {id: known[id] for id in ids if id in known}
    now = set(map(hash, leaves(ask.sections["action"])))
    ids = [i for i in ids if i not in known or (known[i][0] == ask.name and known[i][1] <= now)]
    found = yield from today.facts_of(txn.cipher, (yield from requests.cases(txn.thread, ids)))
    for facts in found:
        # An action with marks can come back in another form, and an editable one be corrected.
        varies = facts.case.opened.marks is not None or facts.case.header.rule.editable
        sure = () if varies else leaves(facts.action)
        known[facts.case.id] = facts.case.header.name, frozenset(map(hash, sure))
    return [f for f in found if f.case.header.name == ask.name and ask.may_repeat(f)]
