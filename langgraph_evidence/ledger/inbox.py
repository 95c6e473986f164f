"""Requests as approvers meet them: listing them, and filing a receipt."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import orjson

from langgraph_evidence.approval import guard
from langgraph_evidence.approval.case import OPEN, Case
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.receipt import Receipt
from langgraph_evidence.approval.request import PAYLOAD_TYPE, Request, assemble, pointer
from langgraph_evidence.errors import ReceiptRefused
from langgraph_evidence.record.canonical import Json, canonical, timestamp
from langgraph_evidence.record.decode import references
from langgraph_evidence.record.encode import Value
from langgraph_evidence.record.rows import Row, embed
from langgraph_evidence.store import metrics, read, requests
from langgraph_evidence.store.cipher import Cipher
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op
from langgraph_evidence.store.stock import Stock


@dataclass(frozen=True)
class Filed:
    """What became of one receipt."""

    case: Case | None
    refusal: ReceiptRefused | None = None


def request_from(case: Case, values: read.Values) -> Request:
    """The request, with whatever is left of its fields."""
    leaves, salts = [], {}
    for digest in case.fields:
        leaf = values.legible.top({"$ref": digest})
        if isinstance(leaf, list):
            leaves.append((tuple(leaf[0]), leaf[1]))
            if digest in values.salts:
                salts[pointer(leaf[0])] = values.salts[digest]
    return Request(case.header, assemble(leaves), salts)


def load_request(cipher: Cipher, case: Case) -> Op[Request]:
    return request_from(case, (yield from read.values(cipher, case.opened.thread, case.fields)))


def asked_by(request: Request) -> list[str]:
    askers = request.sections["asked_by"]
    return askers if isinstance(askers, list) else []


def text_of(cipher: Cipher, row: Row, name: str) -> Op[Json]:
    """The value that a row refers to under `name`."""
    if (reference := row.fields.get(name)) is None:
        return None
    digests = references(orjson.dumps(reference).decode())
    return (yield from read.values(cipher, row.thread, digests)).legible.read(reference)


def payload(
    case: Case, request: Request, policy: Policy | None, refusal: ReceiptRefused | None = None
) -> dict[str, Json]:
    """What a gate pauses with. Given a policy, `signed_by` has only those who still count."""
    if policy is None:
        signers = list(dict.fromkeys(row.fields["approver"] for row in case.receipts))
    else:
        signers = list(guard.tally(case, asked_by(request), policy).signers)
    return {
        "type": PAYLOAD_TYPE,
        "request": request.document(),
        "salts": dict(request.salts),
        "digest": case.digest,
        "refused": refusal and {"code": refusal.code, "message": refusal.message},
        "signed_by": signers,
    }


def payloads(
    cipher: Cipher, policy: Policy | None, statuses: tuple[str, ...], thread: str | None
) -> Op[list[dict[str, Json]]]:
    now, found = timestamp(), []
    for entry in (yield from requests.with_status(statuses, thread)):
        # A decided request stays listed past its expiry: its thread must wake to ask again.
        if entry.status == "decided" or entry.expires is None or now < entry.expires:
            case = yield from requests.case_of(entry)
            found.append(payload(case, (yield from load_request(cipher, case)), policy))
    return found


def note(txn: Txn, case: Case, kind: str, **fields: Json) -> Row:
    """Add a row to a case, and keep the index in step."""
    before = case.entry()
    case.apply(row := txn.append(kind, case.opened.node, case.id, **fields))
    if (entry := case.entry()) != before:
        requests.update(txn, entry)
    return row


def refuse(txn: Txn, case: Case | None, refusal: ReceiptRefused, **fields: Json) -> None:
    fields.update(code=refusal.code, message=txn.value(refusal.message))
    if case is None:
        txn.append("refused", **fields)
    else:
        note(txn, case, "refused", **fields)


def settle(txn: Txn, case: Case, tally: guard.Tally, policy: Policy) -> None:
    """Record what the receipts come to under `policy`, unless that is recorded already."""
    if case.decision and (tally.verdict, tuple(tally.signers)) != (case.verdict, case.approvers):
        refusal = tally.refusal or ReceiptRefused("not_authorized", "the policy's keys changed")
        note(txn, case, "reopened", code=refusal.code, message=txn.value(refusal.message))
    if tally.verdict and not case.decision:
        signers, digest = list(tally.signers), txn.policy_digest(policy)
        note(txn, case, "decision", verdict=tally.verdict, approvers=signers, policy=digest)
        band, asked = case.header.rule.band, case.header.created
        txn.on_commit.append(partial(metrics.decided, band, tally.verdict, asked, txn.now))


def unfinished(txn: Txn, case: Case) -> Op[bool]:
    """Whether the thread still stands at this gate, with the gate's task yet to be completed."""
    if case.status in OPEN:
        return True
    if case.closed or case.header.rule.band != "halt" or case.ended in ("finished", "paused"):
        return False
    latest = yield from txn.see(Stock(txn.dialect, txn.cipher, txn.thread).latest())
    return latest == case.checkpoints[""]


def file(txn: Txn, value: object) -> Op[Filed]:
    """Admit a receipt and record it. A refusal is returned: where it belongs, the caller knows."""
    case = None
    try:
        receipt = Receipt.parse(value)
        case = yield from txn.see(requests.case(txn.thread, receipt.statement.request))
        if case is None:
            if txn.policy is not None:
                receipt.check(txn.policy)
            raise ReceiptRefused(
                "unknown_request", f"this thread has no request {receipt.statement.request}"
            )
        policy = txn.policy or (yield from txn.see(read.policy(case.opened.fields["policy"])))
        askers = asked_by((yield from txn.see(load_request(txn.cipher, case))))
        person = guard.admit(receipt, case, askers, policy, txn.now)
    except ReceiptRefused as refusal:
        return Filed(case, refusal)
    if not guard.is_filed(receipt, case):
        reason = Value(receipt.reason.digest, receipt.reason.salt, canonical(receipt.reason.text))
        note(
            txn,
            case,
            "receipt",
            approver=person,
            statement=embed(receipt.statement.model_dump(mode="json")),
            signature=embed(receipt.signature.model_dump(mode="json")),
            reason=txn.salted(reason),
            policy=txn.policy_digest(policy),
        )
    settle(txn, case, guard.tally(case, askers, policy), policy)
    return Filed(case)


def locate(value: object) -> Op[str]:
    """The thread whose request a receipt names."""
    request = Receipt.parse(value).statement.request
    if (entry := (yield from requests.find(request))) is None:
        raise ReceiptRefused("unknown_request", f"this database has no request {request}")
    return entry.thread_id


def submit(txn: Txn, value: object) -> Op[dict[str, Json] | ReceiptRefused]:
    filed = yield from file(txn, value)
    if filed.refusal:
        refuse(txn, filed.case, filed.refusal)
        return filed.refusal
    assert filed.case is not None
    return payload(
        filed.case, (yield from txn.see(load_request(txn.cipher, filed.case))), txn.policy
    )
