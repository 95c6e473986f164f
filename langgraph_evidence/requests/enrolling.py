"""Asking to enrol or revoke an approver. An admin then signs that request like any other."""

from __future__ import annotations

from collections.abc import Collection

from langgraph_evidence.approval import roster as pure
from langgraph_evidence.approval.approver import Enrolment
from langgraph_evidence.approval.case import Case, Status
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.policy_place import Place, quote, suggest
from langgraph_evidence.approval.request import Header
from langgraph_evidence.approval.roster import THREAD, Enrol, Revoke
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import Json, new_id
from langgraph_evidence.record.rows import embed
from langgraph_evidence.requests import admission, inbox, opening
from langgraph_evidence.requests.index import fingerprint
from langgraph_evidence.store import read, requests, roster
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op

MAX_WAITING = 3
"""How many enrolments of one person can wait at once."""


def enrol(
    txn: Txn, approver: str, key: str, roles: Collection[str], name: str | None
) -> Op[dict[str, Json]]:
    """Without `roles` or a `name`, someone who is known already keeps theirs."""
    policy, terms = yield from _policy(txn)
    old = policy.approvers.get(person := Place(approver, "approver").word())
    for other in policy.approvers:
        if not old and other.casefold() == person.casefold():
            raise EvidenceError(
                f"there is an approver {quote(other)}; spell the id as they have it"
            )
    try:
        line = pure.parse_key(Place(key, "key").text()).line
    except ValueError as error:
        raise EvidenceError(str(error)) from None
    wanted = {*roles} or {*(old.roles if old else ())}
    shown = (old.name if old else person) if name is None else Place(name.strip(), "name").word()
    wish = Enrol(approver=person, name=shown, roles=tuple(sorted(wanted)), key=line)
    if fault := (yield from txn.query(roster.now())).fault(policy, wish, txn.seq + 1):
        raise EvidenceError(fault)
    for role in wanted.difference(terms.grants):
        raise EvidenceError(f"{quote(role)} is not in grants; {suggest(role, terms.grants)}")
    if not wanted:
        raise EvidenceError(f"name at least one role, of: {', '.join(terms.grants)}")
    return (yield from _open(txn, policy, terms, wish))


def revoke(txn: Txn, approver: str, key: str | None) -> Op[dict[str, Json]]:
    """With a `key`, the person keeps their other ones."""
    policy, terms = yield from _policy(txn)
    own = yield from txn.query(_keys_ever(policy, approver))
    if not own and approver not in policy.approvers:
        raise EvidenceError(f"there is no approver {quote(approver)}; `approvers` lists them")
    try:
        keys = own if key is None else (pure.parse_key(key).line,)
    except ValueError as error:
        raise EvidenceError(str(error)) from None
    if not keys or not {*keys} <= {*own}:
        raise EvidenceError(f"{approver} has no {'such ' * bool(key)}key that counts")
    wish = Revoke(approver=approver, keys=keys, leaves=key is None)
    return (yield from _open(txn, policy, terms, wish))


def _keys_ever(policy: Policy, person: str) -> Op[tuple[str, ...]]:
    """Those that no signed revocation has ended: the enrolled ones, and any that are nobody else's.

    An earlier policy or an edit of the file could make any of them count again.
    """
    keys = set[str]()
    for each in (policy, *(yield from read.readable_policies())):
        if entry := each.approvers.get(person):
            keys |= {*entry.all_keys, *(revoked.key for revoked in entry.revoked)}
    keys = {key for key in keys if policy.holder(key) in (person, None)}
    keys |= (yield from roster.now()).enrolled_keys(policy, person)
    return tuple(sorted(keys - policy.ended))


def about(approver: str, statuses: tuple[Status, ...]) -> Op[list[tuple[Case, Enrol | Revoke]]]:
    """The requests about this person, oldest first."""
    entries = yield from requests.with_status(statuses, THREAD)
    cases = yield from requests.cases(THREAD, [entry.id for entry in entries])
    found = ((case, pure.wish_of(case.opened)) for case in cases if case.status in statuses)
    own = [(case, wish) for case, wish in found if wish and wish.approver == approver]
    return sorted(own, key=lambda pair: pair[0].opened.seq)


def _policy(txn: Txn) -> Op[tuple[Policy, Enrolment]]:
    if txn.policy is None or txn.policy.enrolment is None:
        raise EvidenceError("enrolling and revoking need a policy with an [enrolment] table")
    return (yield from txn.query(roster.current(txn.policy))), txn.policy.enrolment


def _open(txn: Txn, policy: Policy, terms: Enrolment, wish: Enrol | Revoke) -> Op[dict[str, Json]]:
    """Asking twice gives the request that waits already."""
    yield from txn.require_no_gap()
    rule, others = terms.rule.as_match(), []
    for old, asked in (yield from txn.query(about(wish.approver, ("waiting",)))):
        if (yield from txn.query(admission.fault_of_change(old, policy))):
            inbox.note(txn, old, "withdrawn", why="it could no longer be approved")
        else:
            others.append((old, asked))
    case = next((old for old, asked in others if asked == wish), None)
    if case is None and isinstance(wish, Enrol) and len(others) >= MAX_WAITING:
        raise EvidenceError(
            f"{len(others)} requests about {wish.approver} wait already; an admin must answer one"
        )
    if case is None:
        id, name, action = new_id(), pure.NAMES[type(wish)], wish.model_dump(mode="json")
        place = {"log": txn.log_id, "thread": THREAD, "head": txn.head, "created": txn.now}
        header = Header.model_validate(dict(place, id=id, name=name, rule=rule, expires=None))
        fields = opening.store(txn, pure.request_for(header, wish)) | txn.under(policy)
        in_no_graph = {"run": "", "checkpoints": {"": ""}, "task": name, "place": name, "key": id}
        row = txn.append("request", None, id, change=embed(action), **fields, **in_no_graph)
        requests.add(txn, case := Case.of([row]), fingerprint(txn.encoder, name, action))
    return (yield from txn.query(inbox.shown(txn.cipher, policy, case)))[1]
