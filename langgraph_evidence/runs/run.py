"""A run: one call of `invoke` or `stream` on a root graph, while it lasts."""

from __future__ import annotations

import asyncio
import platform
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import orjson
from langgraph.errors import GraphInterrupt
from langgraph.types import Command

from langgraph_evidence import compat
from langgraph_evidence.approval.receipt import MAX_TEXT, looks_like_receipt
from langgraph_evidence.approval.request import is_payload
from langgraph_evidence.errors import ReceiptRefused
from langgraph_evidence.record.canonical import new_id
from langgraph_evidence.record.encode import Typed
from langgraph_evidence.requests import askers
from langgraph_evidence.requests.places import Places
from langgraph_evidence.runs.execution import Execution
from langgraph_evidence.runs.redact import describe as describe
from langgraph_evidence.store import erase, lease, read, requests
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op

if TYPE_CHECKING:
    from langgraph_evidence.checkpoint.recorder import Recorder

WAKE = {"type": "gated_wake"}
"""Sent under a request's id to say that the log has news for it."""

Note = Callable[[Txn], Op[None] | None]
"""Rows that can wait for the run's next transaction."""


@cache
def versions() -> dict[str, str]:
    packages = ("langgraph", "langchain-core", "langgraph-evidence")
    return {"python": platform.python_version(), **{name: version(name) for name in packages}}


def has_receipts(value: object) -> bool:
    values = value if isinstance(value, list) else [value]
    return bool(values) and all(map(_is_receipt, values))


def _is_receipt(value: object) -> bool:
    """Also as the JSON text that `langgraph-evidence sign` prints."""
    if isinstance(value, str | bytes) and len(value) <= MAX_TEXT:
        with suppress(orjson.JSONDecodeError):
            value = orjson.loads(value)
    return looks_like_receipt(value)


class Run:
    def __init__(
        self, recorder: Recorder, serde: Any, config: Mapping[str, Any], name: str, inputs: object
    ) -> None:
        configurable = config["configurable"]
        self.recorder, self.serde = recorder, serde
        self.id = new_id()[:16]
        self.thread = str(configurable["thread_id"])
        self.graph = None if config.get("run_name") else name
        self.runtime = configurable[compat.RUNTIME]
        self.token = lease.token(self.id)
        self.in_step = False
        """Whether the log is known to have the state that this run began with."""
        self.leased = self.interrupted = self.has_next = False
        self.step = -2
        self.began_at: str | None = None
        """The checkpoint that it loaded, if that was the thread's newest."""
        self.generation: erase.Generation | None = None
        """The thread's, just before this run loaded it."""
        self.nodes: dict[str, str] = {}
        """By task id, until the task's writes are recorded."""
        self.loaded: set[str] = set()
        """The namespaces whose checkpoints were asked for."""
        self.opened: set[str] = set()
        self.places = Places(self.thread)
        self.asker: str | None = None
        """Its actor, if they do more than resume."""
        self.askers: list[str] | None = None
        """Who asked for this run's work, once a gate has needed to know."""
        self.questions: dict[str, set[str]] = {}
        """By task, the ids of the plain `interrupt()` calls that it was paused on when loaded."""
        self.asks_more = False
        """Whether it has paused on a plain `interrupt()`, behind which a gate may still wait."""
        self.only_gates = False
        """Whether gates were all that the loaded checkpoint was waiting for."""
        self.resumes = False
        """Whether the checkpoint that it loaded had a task that paused or failed."""
        self.on_branch = False
        """Whether that checkpoint was made by a fork or an edit."""
        self.acting: set[object] = set()
        """The `@gated` calls that are under way."""
        self.refusals: dict[str, ReceiptRefused] = {}
        """What to tell each request's approver in this run's pause."""
        self.command = inputs if isinstance(inputs, Command) else None
        self.resume = self.command and self.command.resume
        self.answers: dict[str | None, object] = (
            dict(self.resume) if compat.is_resume_map(self.resume) else {None: self.resume}  # type: ignore[arg-type]
        )
        self.for_gates = any(map(_for_gate, self.answers.values()))
        self.notes: deque[Note] = deque([self._start(configurable, inputs)])
        self._unsure: tuple[int, str, list[Note]] | None = None

    def _start(self, configurable: Mapping[str, Any], inputs: object) -> Note:
        command = inputs if isinstance(inputs, Command) else None
        given = "command" if command else "none" if inputs is None else "input"
        edits = self.edits = command is not None and bool(command.update or command.goto)
        actor, app = compat.actor(configurable), configurable.get("app_version")
        reason = configurable.get("reason")
        # Kept here too: with durability="exit", LangGraph never stores an answer that was used.
        plain = self.resume is not None and not all(map(_for_gate, self.answers.values()))
        answer = self._frozen(self.resume) if plain else None

        def note(txn: Txn) -> Op[None]:
            forks = None if given == "input" else (yield from self._forks(txn, configurable))
            starts = given == "input"
            if given == "none" and actor is not None and not self.resumes:
                starts = yield from askers.nobody_yet(txn)
            asks = starts or edits or bool(forks) or (yield from self._answers_a_question(txn))
            if asks:
                self.asker = actor
                yield from askers.add(txn, actor, anew=given == "input")
            txn.append(
                "run",
                run=self.id,
                graph=self.graph,
                given=given,
                edits=edits or None,
                forks=forks,
                asks=None if actor is None else asks,
                actor=txn.value(actor),
                reason=txn.value(None if reason is None else str(reason)),
                answer=answer and txn.refer(txn.encoder.typed(answer)),
                unsigned=plain or None,
                app_version=None if app is None else str(app),
                versions=versions(),
                capture=None if self.recorder.capture else False,
                policy=txn.policy_digest(),
                durability=configurable.get(compat.DURABILITY, "async"),
            )

        return note

    def _forks(self, txn: Txn, configurable: Mapping[str, Any]) -> Op[str | None]:
        """The checkpoint from which this run starts a branch, if it does."""
        if not (addressed := configurable.get("checkpoint_id")):
            return None
        stock = txn.tables
        latest = yield from txn.query(stock.latest(configurable.get("checkpoint_ns", "")))
        # With no answer to deliver, LangGraph forks even at the newest checkpoint.
        forks = str(addressed) != latest or (self.resume is None and not self.on_branch)
        return str(addressed) if forks else None

    def _answers_a_question(self, txn: Txn) -> Op[bool]:
        """An answer to a plain `interrupt()` is input, and can shape the action like any other."""
        for address, answer in self.answers.items():
            if answer is None or _for_gate(answer):
                continue
            if address is None:
                return not self.only_gates
            if not (yield from txn.query(requests.case(self.thread, address))):
                return True
        return False

    def _frozen(self, value: object) -> Typed:
        try:
            stored = self.serde.dumps_typed(value)
        except TypeError:
            stored = self.serde.dumps_typed(repr(value))
        return self.recorder.session.cipher.reveal_typed(*stored)

    def was_erased(self, txn: Txn) -> Op[bool]:
        """Whether the thread was erased after this run loaded it."""
        if self.generation is None or self.generation.secret == txn.secret:
            return False
        now = yield from txn.query(erase.generation(self.thread))
        if now.erasures != self.generation.erasures:
            return True
        self.generation = now
        return False

    def flush(self, txn: Txn) -> Op[None]:
        """Write the waiting notes exactly once, even if an earlier commit's answer was lost."""
        if self._unsure:
            seq, expected, notes = self._unsure
            row = (yield from txn.query(read.row(txn.thread, seq))) if seq else None
            if row is None or row.hash != expected:
                self.notes.extendleft(reversed(notes))
            self._unsure = None
        if self.notes:
            notes = [self.notes.popleft() for _ in range(len(self.notes))]
            self._unsure = (0, "", notes)
            for note in notes:
                yield from note(txn) or ()
            self._unsure = (txn.seq, txn.head, notes)
            txn.on_commit.append(self._flushed)

    def _flushed(self) -> None:
        self._unsure, self.in_step = None, True

    async def calls_ended(self) -> None:
        """When one of several gathered calls pauses, its task ends while the others still act."""
        while self.acting:
            await asyncio.sleep(0.005)

    def stepped(self, step: int, has_next: bool) -> None:
        self.step, self.has_next = step, has_next

    def task_ended(self, execution: Execution, ended: str, error: BaseException | None) -> None:
        self.interrupted |= ended == "paused"
        if isinstance(error, GraphInterrupt):
            self.asks_more |= not all(is_payload(pause.value) for pause in error.args[0])
        text = describe(error) if error and ended == "failed" else None

        def note(txn: Txn) -> None:
            for request, attempt in execution.attempts:
                fields: dict[str, Any] = {
                    "attempt": attempt,
                    "ended": ended,
                    "error": txn.value(text),
                }
                fields["drew"] = execution.drew.get(request) or None
                txn.append("outcome", execution.node, request, run=self.id, **fields)

        if execution.attempts:
            self.notes.append(note)


def _for_gate(answer: object) -> bool:
    return has_receipts(answer) or is_wake(answer)


def is_wake(answer: object) -> bool:
    return type(answer) is dict and answer.keys() == WAKE.keys() and answer == WAKE
