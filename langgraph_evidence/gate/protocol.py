"""What happens when a node reaches a gate, in one transaction under the thread's lease.

1. Stand down if the thread has gone on past this task.
2. Find the request that this call belongs to, if it has one yet.
3. Choose the rule, from the policy, its limits, and what people said to earlier requests.
4. Have `approval/ruling.py` rule on the request.
5. Open a new request if there is none, or if the ruling is that it does not cover this call.
6. Record the ruling and carry it out: wait, pass, stop, or hand back a recorded result.

The pass row commits before the gate returns, and "once" rests on that row alone: a task's id cannot
tell a retry from a second payment, because time travel and other workers reuse it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt

from langgraph_evidence import compat
from langgraph_evidence.approval import exact, guard, ruling
from langgraph_evidence.approval.action import to_json
from langgraph_evidence.approval.case import OPEN, Case
from langgraph_evidence.approval.classes import classes_as_signed, classes_in
from langgraph_evidence.approval.correction import differences, for_model, name_of
from langgraph_evidence.approval.decision import Decision
from langgraph_evidence.approval.guard import Facts, Tally
from langgraph_evidence.approval.limit import Measure
from langgraph_evidence.approval.ruling import Ask, Go, Refuse
from langgraph_evidence.errors import GateError, ReceiptRefused
from langgraph_evidence.gate import choosing, scope
from langgraph_evidence.gate.call import Call
from langgraph_evidence.gate.choosing import Choice
from langgraph_evidence.gate.correcting import Checked, Unchecked, Validate
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import timestamp
from langgraph_evidence.record.channels import CONTROL
from langgraph_evidence.record.encode import Typed
from langgraph_evidence.requests import askers, finding, inbox, meter
from langgraph_evidence.requests.delivery import has_receipts
from langgraph_evidence.requests.meter import Meter
from langgraph_evidence.requests.opening import open_request
from langgraph_evidence.requests.shares import count_earlier
from langgraph_evidence.runs.plan import Plan
from langgraph_evidence.runs.replaying import Replayed
from langgraph_evidence.runs.stops import StandDown
from langgraph_evidence.store import read, roster
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op

_ANSWER_AGAIN = (
    "The answer to the question inside the action cannot be kept: send it again with the receipt, "
    "as Command(resume={request_id: receipt, question_id: answer}), or declare idempotent=True"
)


@dataclass(frozen=True)
class GateResult:
    decision: Decision
    recorded: Typed | None = None
    """The result of a guarded function that has run already."""
    failed: bool = False
    """Whether that result is the report of an error."""
    drew: Mapping[str, int] = field(default_factory=dict)
    """The numbers that a skipped function drew when it ran. See `positions.py`."""
    corrected: Any = None
    """If an approver corrected the action, what the guarded function is to be given."""
    note: str | None = None
    """Tells a model of that correction."""


class _Uncounted(NamedTuple):
    """Limits for which earlier passes have to be counted first, in transactions of their own."""

    measures: set[Measure]


_Answer: TypeAlias = GateResult | Exception | Unchecked | _Uncounted


def decide(
    call: Call | Replayed, records_result: bool = False, validate: Validate | None = None
) -> Plan[GateResult]:
    """Returns a decision that is on record, or raises: a pause, a refusal or an error.

    A caller that records its action's result may be handed that result in place of a pass.
    """
    if isinstance(call, Replayed):
        call.double.stop_at(call)
    writer, checked = call.run.writer, None

    def work(txn: Txn) -> Op[_Answer]:
        return _Gate(txn, call, records_result, checked).decide()

    with call.deciding():
        choosing.warn_of_spelling(writer.session.policy, call.name, call.sections["action"])
        if pause := _pause_again(call):
            raise pause
        while not isinstance(answer := (yield from call.run.write_with_lease(work)), GateResult):
            if isinstance(answer, Exception):
                raise answer
            if isinstance(answer, Unchecked):
                checked = answer.check(call.action, validate)
                continue
            while not (yield from writer.ask(count_earlier(writer.session.log, answer.measures))):
                pass
    return answer


def _pause_again(call: Call) -> GraphInterrupt | None:
    """The pause that is stored, if the call, the policy and the request are as they were then."""
    run, here = call.run, call.occurrence()
    case, policy = run.gates.unanswered.take(here), run.writer.session.policy
    if not (case and policy and case.opened.policy == policy.digest) or case.expired(timestamp()):
        return None
    pause = run.loaded.pauses.at_gates.get(case.id)
    if pause is None or here.checkpoints[""] != run.loaded.newest:
        return None
    if scope.of(call.configurable, run.writer.scope) != (case.header.scope or {}):
        return None
    match pause.value:
        case {"request": dict(asked), "digest": case.digest, "refused": None}:
            if all(asked.get(name) == part for name, part in call.sections.items()):
                here.met.add(case.id)
                return GraphInterrupt((pause,))
    return None


class _Gate:
    """One call of a gate. Errors are returned, not raised, so that their rows commit."""

    def __init__(self, txn: Txn, call: Call, records: bool, checked: Checked | None) -> None:
        if txn.policy is None:
            raise GateError("a gate needs a policy, and the saver's was taken away")
        self.txn, self.call, self.run, self.here = txn, call, call.run, call.occurrence()
        self.policy, self.notes, self.checked = txn.policy, call.run.gates, checked
        self.ask = Ask(
            txn.log_id,
            txn.thread,
            call.name,
            call.sections,
            txn.now,
            call.idempotent,
            records,
            classes_in(call.action),
            scope=scope.of(call.configurable, call.run.writer.scope),
        )
        self.tried: Case | None = None
        """The request on which this action was last let through here."""

    def decide(self) -> Op[_Answer]:
        txn, call = self.txn, self.call
        yield from txn.require_no_gap()
        self.policy = yield from txn.query(roster.current(self.policy))
        series = yield from txn.query(meter.series_for(txn.backend, txn.cipher, call.name, True))
        if measures := meter.uncounted(self.policy, call.name, series):
            return _Uncounted(measures)
        if has_receipts(self.run.given.bare_answer):  # It is filed, and no answer to a question.
            compat.take_bare_answer(call.configurable)
        if stale := (yield from self._why_stale()):  # Step 1.
            return (yield from self._stand_down(stale))
        # Before `_find_request` changes the form of the action.
        objections = yield from finding.objections(txn, self.here.lookups, self.ask)
        facts = yield from self._find_request()  # Step 2.
        if facts and (alien := ruling.out_of_scope(self.ask, self.run.writer.scope, facts.case)):
            inbox.refuse(
                txn, facts.case, refusal := StandDown("wrong_scope", alien), run=self.run.id
            )
            return refusal
        ask, lineage = self.ask, (yield from finding.lineage(txn, facts))
        self.tried = next((f.case for f in lineage if f.case.passes and ask.may_repeat(f)), None)
        bypassed = yield from finding.bypassed(txn, self.here, ask, lineage)
        held = [*objections, *bypassed]
        cut_off = yield from finding.cut_off(txn, self.here, ask)  # Step 3.
        choice = yield from choosing.choose(txn, self.policy, series, ask, lineage, held, cut_off)
        correction = choice.correction
        rule = correction.own_rule if correction else choice.rule
        if rule.band == "halt" and not call.can_pause:
            return GateError(
                f"gate {call.name!r} cannot wait for a signature inside a subgraph that was "
                "compiled with checkpointer=False; leave that argument out. The action did not run"
            )
        objections += correction.objections if correction else []
        later = yield from finding.outranking(txn, self.here, facts, objections)
        ruled = None
        if facts:  # Step 4.
            ruled = ruling.rule_on(
                ask, facts, rule, self.policy, later, correction and correction.rule
            )
        if facts and correction and isinstance(ruled, Go) and ruled.what in ("pass", "wait"):
            if self.checked is None or self.checked.digest != facts.case.digest:
                return Unchecked(ask, facts)
            if fault := self.checked.fault:
                unusable = f"its correction cannot be used under rule {rule.name!r}: {fault}"
                ruled = Refuse("ask_again", ReceiptRefused("not_editable", unusable))
        if stop := ruling.rejected_review(ask, lineage, rule, ruled, self.policy):
            facts, ruled = stop
        if facts and isinstance(ruled, Refuse) and ruled.what == "fail":
            inbox.refuse(txn, facts.case, ruled.why, run=self.run.id)
            return GateError(ruled.why.message)
        if facts is None or isinstance(ruled, Refuse):  # Step 5.
            why = ruled.why if isinstance(ruled, Refuse) else None
            facts = yield from self._open(choice, lineage, why, cut_off)
            ruled = ruling.rule_on(ask, facts, choice.rule, self.policy)
        assert isinstance(ruled, Go), "a new request is for this very call"
        used = correction.meter if correction and facts.case.corrections else choice.meter
        answer = yield from self._carry_out(facts, ruled, used)  # Step 6.
        used.keep_totals(txn)
        return answer

    def _why_stale(self) -> Op[str | None]:
        """Why this task may not act, if the thread has gone on past it."""
        txn, checkpoints = self.txn, self.call.checkpoints
        gone = "the thread has gone on"
        if (latest := (yield from txn.query(txn.tables.latest()))) > checkpoints[""]:
            # Ids sort by time. With a slow clock, new checkpoints sort before the loaded one.
            behind = "this worker's clock is behind that of the worker which saved the thread"
            return behind if latest == self.run.loaded.newest else gone
        task = self.call.execution.task_id
        innermost = checkpoints[max(checkpoints, key=lambda ns: (ns.count("|"), len(ns)))]
        written = yield from txn.tables.channels_written(list(checkpoints), innermost, task)
        return gone if written - CONTROL else None

    def _stand_down(self, why: str) -> Op[Exception]:
        facts = yield from finding.find(
            self.txn, self.notes.places, self.here, self.ask, adopt=False
        )
        case = facts.case if facts else None
        if case and case.used:
            refusal = StandDown("already_used", guard.used(case).message)
        else:
            refusal = StandDown("withdrawn", f"{why}, so the run stopped at gate {self.ask.name!r}")
        inbox.refuse(self.txn, case, refusal, run=self.run.id)
        return refusal

    def _find_request(self) -> Op[Facts | None]:
        met = self.call.execution.met
        if facts := (yield from finding.find(self.txn, self.notes.places, self.here, self.ask)):
            self.ask = replace(
                ruling.in_signed_form(self.ask, facts, self.policy), retry=facts.case.id in met
            )
            if self.ask.classes and facts.case.opened.marks:
                classes = classes_as_signed(self.call.action, self.ask.sections["action"])
                self.ask = replace(self.ask, classes=classes)
            met.add(facts.case.id)
            yield from self._refuse_bare_answer(facts.case)
        return facts

    def _refuse_bare_answer(self, case: Case) -> Op[None]:
        """An answer with no id, to a gate that was waiting, is meant for that gate."""
        run = self.run
        waited = (
            case.status in OPEN and case.id not in self.notes.opened and not run.loaded.questions
        )
        if waited and run.given.bare_answer is not None:
            if (answer := run.given.take_misdirected()) is None:
                answer = compat.take_bare_answer(self.call.configurable)
            if answer is not None and (why := (yield from inbox.file(self.txn, answer)).refusal):
                inbox.refuse(self.txn, case, why, run=run.id)
                self.notes.refusals[case.id] = why

    def _open(
        self, choice: Choice, lineage: list[Facts], why: ReceiptRefused | None, cut_off: list[Facts]
    ) -> Op[Facts]:
        old = lineage[0].case if lineage else None
        if old and why and why.code == "action_changed":
            why = self._with_likely_cause(old, why)
        txn, notes = self.txn, self.notes
        scope.check(self.ask.scope, self.run.writer.scope, self.policy)
        asked_by = yield from self._askers()
        rule, used, key, _ = choice
        facts = yield from open_request(
            txn, self.policy, self.here, self.ask, asked_by, rule, lineage, why, key, used, cut_off
        )
        notes.opened.add(id := facts.case.id)
        self.call.execution.met.add(id)
        if old and why:
            refusal = guard.replaced(why.code, why.message, self.tried is not None, id)
            if old.passes and rule.band == "halt" and not (yield from self._keep_answers()):
                refusal = ReceiptRefused(why.code, f"{refusal.message}. {_ANSWER_AGAIN}")
            notes.refusals[id] = refusal
        return facts

    def _askers(self) -> Op[list[str]]:
        txn, notes, run = self.txn, self.notes, self.run
        if notes.askers is None:
            loaded = None if run.given.kind == "input" else run.loaded.root
            # Add this run's own asker, whom the rows omit if another run has begun a new turn.
            own = filter(None, [run.first_row.asker])
            found = [*(yield from askers.current(txn, run.id, loaded)), *own]
        else:
            found = notes.askers + (yield from txn.query(askers.since(txn, notes.askers_at)))
        notes.askers = list(dict.fromkeys(found))
        txn.on_commit.append(partial(setattr, notes, "askers_at", txn.seq))
        return notes.askers

    def _with_likely_cause(self, case: Case, why: ReceiptRefused) -> ReceiptRefused:
        if self.run.given.edits or isinstance(case.rows[-1], kinds.Bound):
            return why
        hint = " (if nobody edited it, it differs on every run, like now() or a random id: "
        return ReceiptRefused(why.code, f"{why.message}{hint}compute it in an earlier node)")

    def _keep_answers(self) -> Op[bool]:
        """Before pausing, keep the answer just given to an `interrupt()` that follows this gate.

        Returns False if it cannot be kept, because the question came from a subgraph or a `@task`.
        """
        txn, ns, configurable = self.txn, self.call.execution.ns, self.call.configurable
        questions = self.run.loaded.questions
        if not (asked := questions.get(self.call.execution.task_id)):
            return True
        # The tasks around this one, whose ids are in `ns`, are paused on its question too.
        inner = any(other not in ns and ids & asked for other, ids in questions.items())
        if inner or (yield from txn.query(txn.tables.latest(ns))):
            return False
        compat.keep_answers(configurable, compat.take_bare_answer(configurable))
        return True

    def _carry_out(self, facts: Facts, go: Go, used: Meter) -> Op[GateResult | Exception]:
        txn, run, case = self.txn, self.run, facts.case
        if go.what == "replay":
            assert case.result is not None
            values = yield from txn.query(read.values_of(txn.cipher, [case.result]))
            recorded = values.exact.typed(case.result.returned or case.result.reported)
            result = yield from self._result(facts, go.tally, used)
            return replace(result, recorded=recorded, failed=not case.returned, drew=case.drew)
        refusal = self.notes.refusals.get(case.id) or (go.tally.refusal if case.decision else None)
        if case.header.rule.band == "halt" and not case.used:
            inbox.settle(txn, case, go.tally, self.policy)
        if go.what == "wait":
            payload = inbox.payload(facts, go.tally, self.policy, refusal)
            return GraphInterrupt((Interrupt(payload, id=case.id),))
        if go.what == "pass":
            fields = {**txn.under(self.policy), "idempotent": self.call.idempotent or None}
            fields |= used.count(txn, case.id)
            inbox.note(txn, case, "pass", attempt=len(case.passes) + 1, run=run.id, **fields)
        elif not case.stopped:
            inbox.note(txn, case, "stopped", verdict=go.tally.verdict, run=run.id)
        # After a stop that follows a pass, how this task ends says nothing about that attempt.
        if go.what == "pass" or not (case.passes or go.tally.verdict == "deny"):
            attempt = (case.id, case.attempt)
            txn.on_commit.append(lambda: self.call.execution.attempts.append(attempt))
        drew = self.tried.drew if self.tried and go.what == "stop" else {}
        return replace((yield from self._result(facts, go.tally, used)), drew=drew)

    def _result(self, facts: Facts, tally: Tally, used: Meter) -> Op[GateResult]:
        txn, case, rule, reasons = self.txn, facts.case, facts.case.header.rule, []
        verdict: Any = tally.verdict
        for row in tally.signers.values():
            reasons.append((yield from txn.query(inbox.text_of(txn.cipher, row, row.reason))))
        if verdict == "expired":
            reasons.append(guard.expired(case).message)
        elif verdict == "cancelled" and (cancel := case.cancelled):
            reasons.append((yield from txn.query(inbox.text_of(txn.cipher, cancel, cancel.reason))))
        action = exact.in_order(facts.action, self.ask.sections["action"])
        decision = Decision(
            verdict,
            "\n".join(dict.fromkeys(map(str, reasons)))
            or choosing.reason(self.policy, self.ask.name, action, rule, used),
            tuple(tally.signers),
            rule.name,
            case.id,
            case.attempt,
            case.opened.key,
            exact.original(action) if verdict == "approve" else None,
            self.tried is not None,
            observed=rule.observed,
        )
        if not (case.corrections and decision):
            return GateResult(decision)
        before, after = facts.action, facts.signed_action
        corrected = self.checked and self.checked.action
        decision = replace(
            decision,
            _action=exact.original(to_json(corrected)) if self.checked else after,
            edited=tuple(name_of(path) for path, _, _ in differences(before, after)),
        )
        note = for_model(before, after, decision.reason) if decision.edited else None
        return GateResult(decision, corrected=corrected, note=note)
