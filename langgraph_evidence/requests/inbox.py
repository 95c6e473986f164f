"""Requests as approvers meet them: listing them, and filing a receipt."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import orjson

from langgraph_evidence.approval import guard
from langgraph_evidence.approval.case import ANSWERABLE, OPEN, UNSIGNED, Case
from langgraph_evidence.approval.guard import Facts
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.receipt import Receipt
from langgraph_evidence.approval.request import PAYLOAD_TYPE, Leaf
from langgraph_evidence.errors import EvidenceError, ReceiptRefused
from langgraph_evidence.record.canonical import Json, canonical, timestamp
from langgraph_evidence.record.decode import references
from langgraph_evidence.record.encode import Value
from langgraph_evidence.record.kinds import Ref
from langgraph_evidence.record.rows import Row, embed
from langgraph_evidence.record.unproven import holds
from langgraph_evidence.requests import admission, description, today
from langgraph_evidence.store import gate_rows, metrics, read, requests, roster
from langgraph_evidence.store.cipher import Cipher, NeedsKey
from langgraph_evidence.store.log import Log, Txn
from langgraph_evidence.store.ops import Op


class Filed(NamedTuple):
    """What became of one receipt."""

    case: Case | None
    refusal: ReceiptRefused | None = None


def text_of(cipher: Cipher, row: Row, reference: Ref) -> Op[Json]:
    """The value that one of this row's fields refers to."""
    if reference is None:
        return None
    digests = references(orjson.dumps(reference).decode())
    return (yield from read.values(cipher, row.thread, digests)).legible.read(reference)


def payload(
    facts: Facts, tally: guard.Tally, policy: Policy | None, refusal: ReceiptRefused | None = None
) -> dict[str, Json]:
    """What a gate pauses with. `signed_by` has only those who still count.

    A signature covers only `request`. The rest is for convenience.
    """
    case, request, corrected = facts.case, facts.request, None
    if case.corrections:
        approvals = {} if tally.verdict in guard.NO else tally.signers
        short = guard.missing(case, approvals, policy, facts.now) if policy else []
        corrected = {
            "by": guard.correctors(facts, policy) if policy else [None] * len(case.corrections),
            "proposed": facts.action if _is_proven(facts) else None,
            "expires": case.deadline.time,
            "on_expiry": "deny" if case.deadline.denies else "ask_again",
            "rules": [
                {"name": rule.name, "roles": list(rule.roles), "quorum": rule.quorum, "missing": n}
                for rule, n in zip(case.rules, short, strict=False)
            ],
        }
    return {
        "type": PAYLOAD_TYPE,
        "request": request.document(),
        "salts": dict(request.salts),
        "digest": case.digest,
        "refused": refusal and {"code": refusal.code, "message": refusal.message},
        "signed_by": list(tally.signers),
        "graph": case.opened.graph,
        "scope": dict(case.header.scope or {}),
        "description": description.describe(case, request),
        **({"corrected": corrected} if corrected else {}),
        **({"unproven": request.unproven} if request.unproven else {}),
    }


def _is_proven(facts: Facts) -> bool:
    """Whether the action as proposed is neither partly erased nor partly withheld."""
    return not (facts.partly_erased or holds(facts.proposed.marked["action"]))


def shown(cipher: Cipher, policy: Policy | None, case: Case) -> Op[tuple[Case, dict[str, Json]]]:
    """A request as it stands under today's policy, and its payload."""
    facts = yield from today.facts(cipher, case)
    return counted(facts, (yield from today.policy_for(case, policy)) if case.receipts else None)


def counted(facts: Facts, policy: Policy | None) -> tuple[Case, dict[str, Json]]:
    """As `shown`, with all at hand. Only a request without receipts can do without a policy."""
    case = facts.case
    tally = guard.decide(facts, policy) if policy and case.receipts else guard.Tally(None)
    if case.status in ANSWERABLE:
        case = case.counted(tally.verdict, tally.signers)
    return case, payload(facts, tally, policy)


def ready(cipher: Cipher, policy: Policy | None, thread: str | None) -> Op[list[dict[str, Json]]]:
    """A decided request stays listed past its expiry: its thread must wake to ask again."""
    found = []
    for entry in (yield from requests.with_receipts(thread)):
        with unless_damaged(entry.id):
            case, item = yield from shown(cipher, policy, (yield from requests.case_of(entry)))
            found += [item] * (case.status == "decided")
    return found


@contextmanager
def unless_damaged(request: str) -> Iterator[None]:
    """One damaged request must not hide the others in a list."""
    try:
        yield
    except NeedsKey:
        raise
    except EvidenceError as error:
        warnings.warn(f"request {request} is left out: {error}", RuntimeWarning, stacklevel=1)


def note(txn: Txn, case: Case, kind: str, **fields: Json) -> Row:
    """Add a row to a case, and keep the index in step."""
    before = case.entry()
    case.apply(row := txn.append(kind, case.opened.node, case.id, **fields))
    requests.update(txn, before, case.entry())
    return row


def store_field(txn: Txn, leaf: Leaf, personal: bool) -> Mapping[str, str]:
    return txn.salted(Value(leaf.digest, leaf.salt, leaf.body), personal)


def refuse(txn: Txn, case: Case | None, refusal: ReceiptRefused, **fields: Json) -> None:
    fields.update(code=refusal.code, message=txn.value(refusal.message))
    if case is None:
        txn.append("refused", **fields)
    else:
        note(txn, case, "refused", **fields)


def settle(txn: Txn, case: Case, tally: guard.Tally, policy: Policy) -> None:
    """Record what the receipts come to under `policy`, unless that is recorded already."""
    if case.cancelled or tally.verdict in UNSIGNED:
        return
    if case.decision and (tally.verdict, tuple(tally.signers)) != (case.verdict, case.approvers):
        other = ReceiptRefused("not_authorized", "the signatures come to another decision now")
        why, under = tally.refusal or other, txn.under(policy)
        note(txn, case, "reopened", code=why.code, message=txn.value(why.message), **under)
    if tally.verdict and not case.decision:
        signers, under = list(tally.signers), txn.under(tally.policy or policy)
        note(txn, case, "decision", verdict=tally.verdict, approvers=signers, **under)
        band, asked = case.header.rule.band, case.header.created
        txn.on_commit.append(partial(metrics.decided, band, tally.verdict, asked, txn.now))


def recount(txn: Txn, request: str) -> Op[None]:
    """Record what an open request's receipts come to now, for ledgers that have no policy."""
    case = yield from txn.query(requests.case(txn.thread, request))
    if case and case.status in OPEN and txn.policy:
        facts = yield from today.facts(txn.cipher, case)
        policy = yield from txn.query(roster.current(txn.policy))
        settle(txn, case, guard.decide(facts, policy), policy)


def unfinished(txn: Txn, case: Case) -> Op[bool]:
    """Whether the thread still stands at this gate, with the gate's task yet to be completed."""
    if case.status in OPEN:
        return True
    if case.closed or case.header.rule.band != "halt" or case.ended in ("finished", "paused"):
        return False
    latest = yield from txn.query(txn.tables.latest())
    return latest == case.checkpoints[""]


def cut_short(case: Case) -> Op[bool]:
    """Whether its gate answered a run that then failed or vanished, and nothing has come since."""
    answers = [row.seq for row in (*case.passes, case.stopped) if row]
    if case.closed or case.header.rule.band != "halt" or not answers:
        return False
    thread = case.opened.thread
    # A sibling's pause can end the run first, and LangGraph then drops the task's error.
    if (failed := case.outcome) and failed.ended == "failed":
        last = yield from read.last_root_checkpoint(thread)
        at_gate = last and last.fields.get("checkpoint") == case.checkpoints[""]
        if at_gate and not (yield from gate_rows.ran_again(thread, failed.seq)):
            return True
    return not (yield from gate_rows.ended_well(thread, max(answers)))


def file(txn: Txn, value: object) -> Op[Filed]:
    """Admit a receipt and record it. A refusal is returned: where it belongs, the caller knows."""
    case = None
    yield from txn.require_no_gap()
    try:
        receipt = Receipt.parse(value)
        case = yield from txn.query(requests.case(txn.thread, receipt.statement.request))
        if case is None:
            if txn.policy is not None:
                receipt.check(txn.policy)
            raise ReceiptRefused(
                "unknown_request", f"this thread has no request {receipt.statement.request}"
            )
        admit = admission.admit(txn.backend, txn.cipher, txn.policy, case, receipt, txn.now)
        facts, policy, person, successor, also, repeats = yield from txn.query(admit)
    except ReceiptRefused as refusal:
        return Filed(case, refusal)
    fields = None
    if successor:
        if case.decision:  # It no longer counts, or the correction would have been refused.
            settle(txn, case, guard.decide(facts, policy), policy)
        fields = [
            old if leaf.digest in old.values() else store_field(txn, leaf, "$personal" in old)
            for leaf, old in zip(successor.leaves, case.leaves, strict=True)
        ]
        facts = replace(facts, request=successor, before_correction=facts.proposed)
    if not repeats and not (yield from _is_filed(txn, receipt, facts, policy)):
        reason = Value(receipt.reason.digest, receipt.reason.salt, canonical(receipt.reason.text))
        note(
            txn,
            case,
            "receipt",
            approver=person,
            statement=embed(receipt.statement.model_dump(mode="json")),
            signature=embed(receipt.signature.model_dump(mode="json")),
            reason=txn.salted(reason),
            **txn.under(policy),
            fields=fields,
            also=also and embed(also.model_dump(mode="json")),
        )
    facts = replace(facts, logged={**facts.logged, policy.digest: policy})
    settle(txn, case, guard.decide(facts, policy), policy)
    yield from txn.query(admission.require_in_effect(case, policy))
    return Filed(case)


def _is_filed(txn: Txn, receipt: Receipt, facts: Facts, policy: Policy) -> Op[bool]:
    """A no is filed only if gates can find and count it: its row may be a doctored copy."""
    filed = guard.filed_as(receipt, facts.case) is not None
    if not filed or receipt.statement.verdict not in guard.NO:
        return filed
    found = facts.case.id in (yield from gate_rows.objected_to(txn.thread))
    no = guard.objection(facts, policy)
    return found and no is not None and no.policy is not None  # Without one, it went unchecked.


def locate(value: object) -> Op[str]:
    """The thread whose request a receipt names."""
    return (yield from _named(Receipt.parse(value))).opened.thread


def _named(receipt: Receipt) -> Op[Case]:
    request = receipt.statement.request
    for case in (yield from requests.cases(None, [request])):
        return case
    raise ReceiptRefused("unknown_request", f"this database has no request {request}")


def try_receipt(log: Log, policy: Policy | None, value: object) -> Op[None]:
    case = yield from _named(receipt := Receipt.parse(value))
    yield from admission.admit(log.backend, log.cipher, policy, case, receipt, timestamp())


def submit(txn: Txn, value: object) -> Op[dict[str, Json] | ReceiptRefused]:
    filed = yield from file(txn, value)
    if filed.refusal:
        refuse(txn, filed.case, filed.refusal)
        return filed.refusal
    assert filed.case is not None
    return (yield from txn.query(shown(txn.cipher, txn.policy, filed.case)))[1]
