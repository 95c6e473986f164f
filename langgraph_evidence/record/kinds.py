"""Every kind of row, with the fields that code reads by name. docs/format.md lists them all.

`Row(thread, seq, body)` gives the class of the body's kind. A field with a default may be left out.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias

from langgraph_evidence.errors import Code, EvidenceError
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.rows import Row

Ref: TypeAlias = Json
"""Refers to a value, as `{"$ref": digest}` does."""


# Runs and state.


class Run(Row, kind="run"):
    run: str
    given: Literal["input", "command", "none"] | None = None
    graph: str | None = None
    edits: bool = False
    forks: str | None = None
    rolled_back: str | None = None
    actor: Ref = None
    asks: bool | None = None
    reason: Ref = None
    answer: Ref = None
    unsigned: bool = False
    app_version: str | None = None
    versions: Mapping[str, str] | None = None
    durability: str | None = None
    capture: bool = True


class End(Row, kind="end"):
    ended: Literal["finished", "paused", "failed", "refused", "stopped"]
    error: Ref = None


class Stored(Row):
    """Repeats something that was stored in LangGraph's tables."""

    checkpoint: str
    data: Ref
    ns: str = ""
    adopted: bool = False


class Checkpoint(Stored, kind="checkpoint"):
    parent: str | None = None
    step: int | None = None
    source: Literal["input", "loop", "update", "fork"] | None = None
    fork: bool = False
    rolled_back: str | None = None
    next: Sequence[str] = ()
    unsaved: int = 0
    actor: Ref = None
    reason: Ref = None


class TaskWrites(Stored):
    task: str
    writes: Sequence[tuple[int, str]]
    path: str = ""
    conflict: Literal["replace", "update"] | None = None
    unsigned: bool = False


class Write(TaskWrites, kind="write"): ...


class Error(TaskWrites, kind="error"): ...


class Pause(TaskWrites, kind="pause"): ...


class Answer(TaskWrites, kind="answer"): ...


class Adopted(Row, kind="adopted"):
    checkpoint: str
    horizon: str | None = None
    ns: str = ""
    altered: bool = False
    trimmed: bool = False

    @property
    def takes_over(self) -> bool:
        """Otherwise the row only says how a checkpoint was found when it was loaded."""
        return not (self.altered or self.trimmed)


class Deleted(Row, kind="deleted"): ...


class Pruned(Row, kind="pruned"):
    kept: Sequence[tuple[str, str, str | None]]
    kept_writes: Sequence[tuple[str, str]]
    counters: Sequence[tuple[str, str, str]] = ()


# Model and tool calls.


class Captured(Row):
    task: str | None = None
    started: str | None = None
    error: Ref = None
    lossy: bool = False


class Model(Captured, kind="model"):
    model: str | None = None
    system: Ref = None
    messages: Ref = None
    tools: Ref = None
    params: Ref = None
    reply: Ref = None
    others: Ref = None
    tool_calls: Sequence[str] = ()
    usage: Mapping[str, int] | None = None
    manual: bool = False


class Tool(Captured, kind="tool"):
    name: str | None = None
    call: str | None = None
    args: Ref = None


# Gates.


class AboutRequest(Row):
    """Its `request` names one. Only a `refused` row can do without."""

    roster: int = 0
    """With `policy`: the last enrolment or revocation that its writer knew of."""


class Request(AboutRequest, kind="request"):
    request: str
    policy: str
    header: Mapping[str, Json]
    leaves: Sequence[Mapping[str, str]] = Row.named("fields")
    digest: str
    key: str
    checkpoints: Mapping[str, str]
    task: str
    place: str
    nth: int = 0
    call: str | None = None
    replaces: str | None = None
    graph: str | None = None
    shape: Mapping[str, Json] | None = None
    context: bool = False
    config: Ref = None
    unkept: Sequence[str] = ()
    marks: Mapping[str, Sequence[int]] | None = None
    classes: Mapping[str, Sequence[int]] | None = None
    whole: Sequence[int] = ()
    people: int = 0
    change: Mapping[str, Json] | None = None
    """Of a request to enrol or revoke: its action, where no erasure or encryption reaches it."""


class Receipt(AboutRequest, kind="receipt"):
    """A gate must get past a forged one that lacks its policy or its approver."""

    policy: str = ""
    approver: str = ""
    statement: Mapping[str, Json]
    signature: Mapping[str, Json]
    reason: Ref
    leaves: Sequence[Mapping[str, str]] = Row.named("fields")
    also: Mapping[str, Json] | None = None

    @property
    def corrects(self) -> bool:
        """Then it has `leaves`: the request's fields from here on."""
        return "fields" in self.fields


class Decision(AboutRequest, kind="decision"):
    policy: str
    verdict: str
    approvers: list[str]


class Explained(AboutRequest):
    code: Code
    message: Ref = None


class Reopened(Explained, kind="reopened"): ...


class Refused(Explained, kind="refused"): ...


class Replaced(Explained, kind="replaced"):
    by: str


class Withdrawn(AboutRequest, kind="withdrawn"):
    why: str = "the thread went on"


class Cancelled(AboutRequest, kind="cancelled"):
    """Nobody signed it: `actor` is the caller's word."""

    actor: Ref
    reason: Ref


class Notified(AboutRequest, kind="notified"):
    event: str
    type: str
    role: str
    destination: str


SINCE_FORMAT_2 = (Cancelled.KIND, Notified.KIND, "archived")


class Pass(AboutRequest, kind="pass"):
    policy: str
    attempt: int
    idempotent: bool = False
    totals: Mapping[str, Ref] | None = None

    @property
    def counted(self) -> str:
        """Its place among the passes that a limit counts, which may follow a faster clock's."""
        return str(self.fields.get("counted", self.time))


class Stopped(AboutRequest, kind="stopped"):
    verdict: str


class AttemptEnd(AboutRequest):
    attempt: int
    error: Ref = None
    drew: Mapping[str, int] | None = None


class Result(AttemptEnd, kind="result"):
    returned: Ref = None
    reported: Ref = None
    lossy: bool = False


class Outcome(AttemptEnd, kind="outcome"):
    ended: Literal["finished", "paused", "failed"]


class Carried(AboutRequest, kind="carried"):
    request: str
    ns: str
    checkpoint: str


class Bound(AboutRequest, kind="bound"):
    task: str
    checkpoints: Mapping[str, str]


# Erasure.


class Upkeep(Row):
    """Its reason and actor can outlive all else in the thread. `actor` is the caller's word."""

    reason: Ref = None
    actor: Ref = None
    unrecorded: bool = False


class Erased(Upkeep, kind="erased"):
    values: Sequence[tuple[str, Ref]]
    scope: Literal["thread", "personal", "text"] | None = None
    before: str | None = None
    unverified: bool = False
    blamed: int | None = None


class Hold(Upkeep, kind="hold"): ...


class Unhold(Upkeep, kind="unhold"): ...


# Archives.


class Archived(Row, kind="archived"):
    """All that is left of its thread. The rows before it are in the export that it names."""

    archive: str
    first: str
    last: str
    passes: Sequence[tuple[str, str]]
    """The gate's name and the `counted` time of each."""


class IsArchived(EvidenceError):
    def __init__(self, row: Archived) -> None:
        super().__init__(row)
        self.row = row

    def __str__(self) -> str:
        return (
            f"thread {self.row.thread!r} was archived on {self.row.time[:10]}, to the folder with "
            f"the fingerprint {str(self.row.fields.get('archive'))[:12]}. To read it, give that "
            "folder as --db; to go on, use a new thread"
        )
