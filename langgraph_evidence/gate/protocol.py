"""What happens when a node reaches a gate, in one transaction under the thread's lease.

The pass row commits before the gate returns, and "once" rests on that row alone: a task's id cannot
tell a retry from a second payment, because time travel and other workers reuse it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt

from langgraph_evidence.approval import guard
from langgraph_evidence.approval.case import OPEN, Case
from langgraph_evidence.approval.decision import Decision
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.request import Request
from langgraph_evidence.approval.rule import Match
from langgraph_evidence.checkpoint._langgraph import CONTROL
from langgraph_evidence.checkpoint.plan import Plan
from langgraph_evidence.checkpoint.recorder import StandDown
from langgraph_evidence.checkpoint.replaying import Replayed
from langgraph_evidence.checkpoint.run import has_receipts
from langgraph_evidence.errors import GateError, ReceiptRefused
from langgraph_evidence.gate import _langgraph as lg
from langgraph_evidence.gate.call import Call
from langgraph_evidence.gate.opening import find, open_request
from langgraph_evidence.ledger import inbox
from langgraph_evidence.record.canonical import ERASED, canonical
from langgraph_evidence.record.encode import Typed
from langgraph_evidence.store import read
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op
from langgraph_evidence.store.stock import Stock


@dataclass(frozen=True)
class Answer:
    decision: Decision
    recorded: Typed | None = None
    """The result of a `@gated` function that has run already."""


def meet(call: Call | Replayed, records: bool = False) -> Plan[Answer]:
    """Returns a decision that is on record, or raises: a pause, a refusal or an error.

    A caller that `records` its action's result may be handed that result in place of a pass.
    """
    if isinstance(call, Replayed):
        call.stand_in.stop_at(call)
    try:
        answer = yield from call.run.recorder.alone(
            call.run, lambda txn: _Meeting(txn, call).hold()
        )
        if isinstance(answer, Exception):
            raise answer
    except Exception:
        call.give_back()
        raise
    return answer


def _in_doubt(case: Case) -> ReceiptRefused:
    what = "failed or vanished; the action may have run"
    if case.ended == "finished":  # With durability="exit", or inside a node that is retried.
        what = "finished but was not saved; approving would run the action again"
    return ReceiptRefused(
        "in_doubt",
        f"request {case.id} was let through, and its task {what}. "
        "Check under the same idempotency key",
    )


class _Meeting:
    """Its errors are returned, not raised, so that the rows that explain them commit."""

    def __init__(self, txn: Txn, call: Call) -> None:
        if txn.policy is None:
            raise GateError("a gate needs a policy, and the saver's was taken away")
        self.txn, self.call, self.run = txn, call, call.run
        self.policy: Policy = txn.policy
        self.rule: Match = self.policy.match(call.name, call.sections["action"])

    def hold(self) -> Op[Answer | Exception]:
        txn, call = self.txn, self.call
        if has_receipts(self.run.answers.get(None)):
            lg.take_bare_answer(call.configurable)
        if (yield from self._is_stale()):
            return (yield from self._stand_down())
        if self.rule.band == "halt" and not call.can_pause:
            return GateError(
                f"gate {call.name!r} cannot wait for a signature inside a subgraph that was "
                "compiled with checkpointer=False; leave that argument out. Nothing ran"
            )
        if (case := (yield from find(txn, call))) is None:
            return (yield from self._decide(*(yield from self._open(None))))
        call.execution.met.add(case.id)
        request = yield from txn.see(inbox.load_request(txn.cipher, case))
        if case.passes and ERASED in canonical(request.sections["action"]):
            message = (
                f"request {case.id} was let through here, and part of its action was erased since, "
                "so this call may repeat it. Nothing ran; start again with new input"
            )
            inbox.refuse(txn, case, ReceiptRefused("in_doubt", message), run=self.run.id)
            return GateError(message)
        if case.status in OPEN and case.id not in self.run.opened:
            yield from self._refuse_bare_answer(case)
        if case.used and (again := (yield from self._again(case))):
            return again
        why = guard.outdated(case, request, call.sections, self.rule, txn.now)
        if case.passes and self.rule.band == "halt" and not call.idempotent:
            why = _in_doubt(case)
        elif case.passes and not why and self.rule.band == "halt":
            tally = guard.tally(case, inbox.asked_by(request), self.policy)
            why = None if tally.verdict == "approve" else tally.refusal
        if why:
            case, request = yield from self._open((case, request, self._advised(case, why)))
        return (yield from self._decide(case, request))

    def _is_stale(self) -> Op[bool]:
        """Whether the thread has gone on past this task."""
        stock, checkpoints = (
            Stock(self.txn.dialect, self.txn.cipher, self.txn.thread),
            self.call.checkpoints,
        )
        if (yield from self.txn.see(stock.latest())) > checkpoints[""]:
            return True
        task, innermost = (
            self.call.execution.ns.rpartition(":")[2],
            checkpoints[max(checkpoints, key=lambda ns: (ns.count("|"), len(ns)))],
        )
        return bool(
            (yield from stock.channels_written(list(checkpoints), innermost, task)) - CONTROL
        )

    def _stand_down(self) -> Op[Exception]:
        case = yield from find(self.txn, self.call, adopt=False)
        if case and case.used:
            refusal = StandDown("already_used", f"request {case.id} was used; nothing ran again")
        else:
            refusal = StandDown("withdrawn", "the thread has gone on past this gate; nothing ran")
        inbox.refuse(self.txn, case, refusal, run=self.run.id)
        return refusal

    def _refuse_bare_answer(self, case: Case) -> Op[None]:
        """An answer with no id, to a gate that was waiting, is meant for that gate."""
        answer = self.run.answers.get(None)
        if (
            answer is not None
            and (answer := lg.take_bare_answer(self.call.configurable)) is not None
        ):
            filed = yield from inbox.file(self.txn, answer)
            if filed.refusal:
                inbox.refuse(self.txn, case, filed.refusal, run=self.run.id)
                self.run.refusals[case.id] = filed.refusal

    def _again(self, case: Case) -> Op[Answer | Exception | None]:
        """A gate that has answered before, where the answer needs no second look."""
        if case.result and case.returned and not case.result.fields.get("lossy"):
            values = yield from self.txn.see(read.values_of(self.txn.cipher, [case.result]))
            recorded = values.exact.typed(case.result.fields["returned"])
            return Answer((yield from self._decision(case)), recorded)
        band = case.header.rule.band
        if case.stopped and band == "halt":
            return Answer((yield from self._decision(case)))
        failed = case.result is not None and not case.returned
        once = band == "halt" or case.returned
        if once and not self.call.idempotent and case.ended == "paused" and not failed:
            advice = (
                "Return a result that the saver can store"
                if case.returned
                else "Put the action in a @gated function that does not pause itself"
            )
            message = (
                f"gate {self.call.name!r} was passed, and its node paused later and now runs "
                f"again, which would repeat the action. {advice}, or "
                "pass idempotent=True if what follows the gate is safe to repeat"
            )
            inbox.refuse(self.txn, case, ReceiptRefused("already_used", message), run=self.run.id)
            return GateError(message)
        return None

    def _advised(self, case: Case, why: ReceiptRefused) -> ReceiptRefused:
        if why.code != "action_changed" or self.run.edits or case.rows[-1].kind == "bound":
            return why
        hint = " (if nobody edited it, it differs on every run, like now() or a random id: "
        return ReceiptRefused(why.code, f"{why.message}{hint}compute it in an earlier node)")

    def _open(self, old: tuple[Case, Request, ReceiptRefused] | None) -> Op[tuple[Case, Request]]:
        case, request = yield from open_request(self.txn, self.call, self.rule, old)
        self.run.opened.add(case.id)
        self.call.execution.met.add(case.id)
        if old is not None:
            advice = f"{old[2].message}; nothing ran; sign request {case.id} to go on"
            self.run.refusals[case.id] = ReceiptRefused(old[2].code, advice)
        return case, request

    def _decide(self, case: Case, request: Request) -> Op[Answer | Exception]:
        txn, run, band = self.txn, self.run, self.rule.band
        if band == "halt" and not case.used:
            tally = guard.tally(case, inbox.asked_by(request), self.policy)
            refusal = run.refusals.get(case.id) or (tally.refusal if case.decision else None)
            inbox.settle(txn, case, tally, self.policy)
            if tally.verdict is None:
                payload = inbox.payload(case, request, self.policy, refusal)
                return GraphInterrupt((Interrupt(payload, id=case.id),))
        if band in ("act", "review") or case.verdict == "approve":
            fields = {"policy": txn.policy_digest(), "idempotent": self.call.idempotent or None}
            inbox.note(txn, case, "pass", attempt=len(case.passes) + 1, run=run.id, **fields)
        elif not case.stopped:
            inbox.note(txn, case, "stopped", verdict=case.verdict, run=run.id)
        if band != "deny":
            txn.on_commit.append(
                lambda: self.call.execution.attempts.append((case.id, case.attempt))
            )
        return Answer((yield from self._decision(case)))

    def _decision(self, case: Case) -> Op[Decision]:
        rule = case.header.rule
        verdict: Any = "approve" if case.passes else case.verdict
        approvers = case.approvers if rule.band == "halt" else ()
        reasons = []
        for row in case.receipts:
            if (
                row.fields["approver"] in approvers
                and row.fields["statement"]["verdict"] == verdict
            ):
                reasons.append(
                    (yield from self.txn.see(inbox.text_of(self.txn.cipher, row, "reason")))
                )
        by_rule = f"rule {rule.name!r} {'denies' if verdict == 'deny' else 'allows'} this action"
        return Decision(
            verdict,
            "\n".join(dict.fromkeys(reasons)) or rule.why or by_rule,
            approvers,
            rule.name,
            case.id,
            case.attempt,
            case.opened.fields["key"],
            self.call.sections["action"] if case.passes else None,
        )
