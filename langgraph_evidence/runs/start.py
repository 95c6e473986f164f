"""What a run starts from: what its caller gave it, and what its checkpoint was waiting for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, cast

from langgraph.checkpoint.base import CheckpointTuple
from langgraph.types import Command

from langgraph_evidence import compat
from langgraph_evidence.approval.request import is_payload
from langgraph_evidence.record import channels
from langgraph_evidence.requests.delivery import WAKE, Answers, is_for_gate
from langgraph_evidence.runs.pauses import StoredPauses


class Given:
    """What the caller passed to `invoke` or `stream`."""

    def __init__(self, inputs: object) -> None:
        self._command = command = inputs if isinstance(inputs, Command) else None
        self.kind = "command" if command else "none" if inputs is None else "input"
        self.ignored = False
        """Whether it was input that LangGraph dropped. That begins no turn."""
        self.edits = command is not None and bool(command.update or command.goto)
        self.resume = resume = cast(Any, command and command.resume)
        self.answers: Answers = dict(resume) if compat.is_resume_map(resume) else {None: resume}
        self.bare_answer = self.answers.get(None)
        """An answer that came without the id of an interrupt."""
        for_gate = list(map(is_for_gate, self.answers.values()))
        self.for_gates = any(for_gate)
        self.unsigned = self.resume is not None and not all(for_gate)
        self._for_a_gate: object = None

    def keep_from_questions(self, saved: CheckpointTuple, only_gates: bool, strict: bool) -> None:
        """Take out of the command what is meant for a gate.

        LangGraph would hand it to a plain `interrupt()`, whose answer would then have no asker. It
        also refuses a bare answer when several tasks are paused. Receipts are filed already, so a
        wake-up under any well-formed id will do in their place.
        """
        gates = [pause.id for _, pause in _pauses(saved) if is_gate_pause(pause)]
        if self._command is None or (strict and None in self.answers and not gates):
            return
        if only_gates and self.bare_answer is not None:
            kept, self._for_a_gate = {}, None if self.for_gates else self.bare_answer
        else:
            kept = {to: one for to, one in self.answers.items() if not is_for_gate(one)}
        if len(kept) < len(self.answers):
            address = gates[0] if gates else compat.UNUSED_INTERRUPT_ID
            compat.set_resume(self._command, {address: WAKE, **kept})

    def take_misdirected(self) -> object:
        """Once: a bare answer that was no receipt, though only gates were waiting."""
        answer, self._for_a_gate = self._for_a_gate, None
        return answer

    def restore_command(self) -> None:
        if self._command and self._command.resume is not self.resume:
            compat.set_resume(self._command, self.resume)


@dataclass
class Loaded:
    """What the saver found in the checkpoints that it loaded for a run."""

    namespaces: set[str] = field(default_factory=set)
    """Those for which a checkpoint was asked for."""
    questions: dict[str, set[str]] = field(default_factory=dict)
    """By task, the ids of the plain `interrupt()` calls that it was paused on."""
    newest: str | None = None
    """The id of the root checkpoint, unless the caller chose which one to load."""
    root: str = ""
    """The id of the root checkpoint."""
    in_log: bool = False
    """Whether the log is known to have that checkpoint."""
    resumes: bool = False
    """Whether the root checkpoint had a task that paused or failed."""
    only_gates: bool = False
    """Whether gates were all that it was waiting for."""
    on_branch: bool = False
    """Whether it was made by a fork or an edit."""
    pauses: StoredPauses = field(default_factory=StoredPauses)

    def note(self, saved: CheckpointTuple, is_root: bool) -> None:
        self.pauses.note(saved)
        pauses = list(_pauses(saved))
        for task, pause in pauses:
            if not is_gate_pause(pause):
                self.questions.setdefault(task, set()).add(getattr(pause, "id", ""))
        if is_root:
            self.root = saved.config["configurable"]["checkpoint_id"]
            failed = {task for task, to, _ in saved.pending_writes or () if to == channels.ERROR}
            self.resumes = bool(pauses or failed)
            self.only_gates = bool(pauses) and not (self.questions or failed - dict(pauses).keys())
            self.on_branch = saved.metadata.get("source") in ("update", "fork")


def is_gate_pause(interrupt: object) -> bool:
    return is_payload(getattr(interrupt, "value", None))


def _pauses(saved: CheckpointTuple) -> Iterator[tuple[str, Any]]:
    """Each interrupt that still waits, with its task."""
    writes = saved.pending_writes or []
    done = {task for task, channel, _ in writes if channel not in channels.CONTROL}
    for task, channel, value in writes:
        if channel == channels.INTERRUPT and task not in done:
            for interrupt in value if isinstance(value, list | tuple) else [value]:
                yield task, interrupt
