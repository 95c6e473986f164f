"""A case is one request and all that has happened to it, worked out from its rows alone."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from langgraph_evidence.approval.request import Deadline, Header
from langgraph_evidence.approval.rule import Match
from langgraph_evidence.record import kinds
from langgraph_evidence.record.rows import Row

Status = Literal["waiting", "decided", "review", "used", "replaced", "withdrawn"]
OPEN = ("waiting", "decided")
"""A gate is paused on such a request."""
ANSWERABLE = (*OPEN, "review")
"""Such a request can still take a receipt, or lose a signer to a change of policy."""
OBSERVED = "observe"
UNSIGNED = ("expired", "cancelled")
"""The verdicts with which a request that needed signatures ends without them."""


class Decided(NamedTuple):
    verdict: str
    approvers: tuple[str, ...]
    time: str


class Entry(NamedTuple):
    """A case in brief, as the index keeps it."""

    id: str
    thread_id: str
    seq: int
    time: str
    name: str
    rule: str | None
    band: str
    status: Status
    expires: str | None
    verdict: str | None
    approvers: str
    """Their ids, one a line, with a line break at both ends."""
    decided: str | None
    checkpoint: str
    place: str
    task: str


def call_key(task: str, place: str, nth: int) -> object:
    """Tells a gate call from an identical one in its step. An edit changes the ids in `task`."""
    return re.sub(":[^|]*", "", task), place, nth


def _digests(row: kinds.Request | kinds.Receipt) -> list[str]:
    return [digest for tag in row.leaves for digest in tag.values()]


@dataclass
class Case:
    opened: kinds.Request
    rows: list[Row] = field(default_factory=list)
    receipts: list[kinds.Receipt] = field(default_factory=list)
    corrections: list[kinds.Receipt] = field(default_factory=list)
    """The receipts that changed the action. `header`, `fields` and `digest` follow the last."""
    decision: kinds.Decision | None = None
    decided: Decided | None = None
    """What the `decision` row says. `counted` replaces it with a fresh count of the signatures."""
    cancelled: kinds.Cancelled | None = None
    passes: list[kinds.Pass] = field(default_factory=list)
    stopped: kinds.Stopped | None = None
    """The gate returned any verdict but an approval."""
    result: kinds.Result | None = None
    """What a `@gated` function returned or raised at the last attempt."""
    outcome: kinds.Outcome | None = None
    """How the task of the last attempt ended. None while it runs, or if its process died."""
    closed: kinds.Replaced | kinds.Withdrawn | None = None
    """The request was replaced or withdrawn."""
    checkpoints: dict[str, str] = field(default_factory=dict)
    """Where the request stands: a checkpoint id for each namespace down to its task."""
    task: str = ""
    loose: bool = False
    """`update_state` has discarded the request's task. The next task at that gate takes it over."""

    @classmethod
    def of(cls, rows: Sequence[Row]) -> Case:
        if not isinstance(rows[0], kinds.Request):
            raise TypeError(f"row {rows[0].seq} opens no request")
        case = cls(rows[0])
        for row in rows:
            case.apply(row)
        return case

    @classmethod
    def live(cls, rows: Sequence[Row]) -> Case:
        """The case without any row that no gate can have written.

        Otherwise a forged `pass` row would make the request look used, and block its real answer.
        """
        case = cls.of(rows[:1])
        for row in rows[1:]:
            if case._can_follow(row):
                case.apply(row)
        return case

    def _can_follow(self, row: Row) -> bool:
        rule = self.header.rule
        match row.kind:
            case "request":
                return False
            case "receipt" if isinstance(row, kinds.Receipt) and row.corrects:
                with suppress(LookupError, TypeError, ValueError, AttributeError):
                    return self.can_be_corrected and not self.expired(row.time) and self.fits(row)
                return False
            case "pass":
                return rule.band != "halt" or len(self.receipts) >= rule.quorum
            case "decision" | "reopened":
                return not self.cancelled
            case "cancelled":
                return self.can_be_cancelled
            case "stopped":
                return rule.band == "deny" or bool(self.receipts or self.ending_at(row.time))
            case "result":
                return bool(self.passes)
        return True

    @property
    def can_be_corrected(self) -> bool:
        """No correction follows a no: it would leave the no without its request."""
        said = (row.fields.get("statement") for row in self.receipts)
        objected = any(isinstance(one, dict) and one.get("verdict") != "approve" for one in said)
        return bool(self.header.rule.editable) and self.status == "waiting" and not objected

    def fits(self, row: kinds.Receipt) -> bool:
        """Whether this correction's fields give the digest that it approves."""
        header = self.header.model_copy(update={"corrects": self.digest})
        signed = row.statement["verdict"], row.statement["digest"], len(row.leaves)
        further = row.also is None or Match.model_validate(row.also).band == "halt"
        return further and signed == ("approve", header.digest(_digests(row)), len(self.leaves))

    @property
    def can_be_cancelled(self) -> bool:
        waits = self.header.rule.band == "halt" and self.status in OPEN
        return waits and self.verdict in (None, "approve")

    def ending_at(self, time: str) -> str | None:
        """The verdict that needs no signature, if one is due. A person's no comes before it."""
        if self.passes or self.header.rule.band != "halt":
            return None
        if self.verdict in UNSIGNED:
            return self.verdict
        denies = self.deadline.denies and not self.closed
        return "expired" if denies and self.expired(time) else None

    def counted(self, verdict: str | None, signers: Mapping[str, Row]) -> Case:
        """A copy with this verdict and these signers, whatever its `decision` row says."""
        if self.cancelled:
            return self
        if verdict is None:
            return replace(self, decided=None)
        if (verdict, tuple(signers)) == (self.verdict, self.approvers):
            return self
        time = max((row.time for row in signers.values()), default=self.opened.time)
        return replace(self, decided=Decided(verdict, tuple(signers), time))

    def apply(self, row: Row) -> None:
        self.rows.append(row)
        match row:
            case kinds.Request() | kinds.Bound():
                self.checkpoints, self.task, self.loose = dict(row.checkpoints), row.task, False
            case kinds.Carried():
                self.checkpoints[row.ns], self.loose = row.checkpoint, True
            case kinds.Receipt():
                self.receipts.append(row)
                if row.corrects:
                    self.corrections.append(row)
                    vars(self).pop("header", None)
            case kinds.Decision():
                self.decision = row
                self.decided = Decided(str(row.verdict), tuple(row.approvers), row.time)
            case kinds.Cancelled():
                self.cancelled, self.decided = row, Decided("cancelled", (), row.time)
            case kinds.Reopened():
                self.decision = self.decided = None
            case kinds.Pass():
                self.passes.append(row)
                self.result = self.outcome = None
            case kinds.Stopped():
                self.stopped = row
                if row.fields.get("verdict") == "expired":
                    self.decided = Decided("expired", (), row.time)
            case kinds.Result() if row.attempt == self.attempt:
                self.result = row
            case kinds.Outcome() if row.attempt == self.attempt:
                self.outcome = row
            case kinds.Replaced() | kinds.Withdrawn():
                self.closed = row

    @cached_property
    def header(self) -> Header:
        if not self.corrections:
            return Header.model_validate(self.opened.header)
        digests = [self.opened.digest, *(row.statement["digest"] for row in self.corrections)]
        return Header.model_validate({**self.opened.header, "corrects": digests[-2]})

    @property
    def as_proposed(self) -> Case:
        """The request as it opened, before any correction."""
        return Case.of([self.opened]) if self.corrections else self

    @property
    def also(self) -> Match | None:
        """The rule of the corrected action, if that asks for more."""
        further = self.corrections[-1].also if self.corrections else None
        return Match.model_validate(further) if further else None

    @property
    def rules(self) -> list[Match]:
        """Each must have its quorum."""
        return [self.header.rule, *filter(None, [self.also])]

    def roles_at(self, time: str) -> set[str]:
        return {role for rule in self.rules for role in rule.roles_at(self.header.created, time)}

    @property
    def current_receipts(self) -> list[kinds.Receipt]:
        """Those for the request as it now stands."""
        start = self.corrections[-1].seq if self.corrections else 0
        return [row for row in self.receipts if row.seq >= start]

    @property
    def id(self) -> str:
        return self.header.id

    @property
    def digest(self) -> str:
        last = self.corrections[-1:]
        return str(last[0].statement["digest"] if last else self.opened.digest)

    @property
    def leaves(self) -> Sequence[Mapping[str, str]]:
        return (self.corrections[-1] if self.corrections else self.opened).leaves

    @property
    def fields(self) -> list[str]:
        """The digest of each field, which is also the name of the value that discloses it."""
        return _digests(self.corrections[-1] if self.corrections else self.opened)

    @property
    def all_fields(self) -> list[str]:
        """Also those that a correction has replaced."""
        rows: list[kinds.Request | kinds.Receipt] = [self.opened, *self.corrections]
        return list(dict.fromkeys(digest for row in rows for digest in _digests(row)))

    @property
    def attempt(self) -> int:
        return max(len(self.passes), 1)

    @property
    def used(self) -> bool:
        return bool(self.passes or self.stopped)

    @property
    def changes_approvers(self) -> bool:
        return "change" in self.opened.fields

    @property
    def returned(self) -> bool:
        return self.result is not None and self.result.returned is not None

    @property
    def drew(self) -> dict[str, int]:
        """How many `interrupt()`, `@task` and subgraph calls its last attempt made."""
        last = self.result or self.outcome
        return dict(last.drew or {}) if last else {}

    @property
    def ended(self) -> str | None:
        """`finished`, `paused` or `failed`."""
        return self.outcome.ended if self.outcome else None

    @property
    def status(self) -> Status:
        withdrawn = self.closed is not None and self.closed.kind == "withdrawn"
        if self.header.rule.band == "review" and not (self.decided or withdrawn):
            return "review"
        if self.used or (self.decided and self.changes_approvers):  # No gate has to take those.
            return "used"
        if self.closed:
            return "withdrawn" if withdrawn else "replaced"
        return "decided" if self.decided else "waiting"

    @property
    def verdict(self) -> str | None:
        if self.decided:
            return self.decided.verdict
        return {"act": "approve", "deny": "deny"}.get(self.header.rule.band)

    @property
    def band(self) -> str:
        """For lists, which must tell what `observe` let through from what a rule allowed."""
        return OBSERVED if self.header.rule.observed else self.header.rule.band

    @property
    def approvers(self) -> tuple[str, ...]:
        return self.decided.approvers if self.decided else ()

    @property
    def call(self) -> object:
        return call_key(self.opened.task, self.opened.place, self.opened.nth)

    def outranked_by(self, other: Case, call: object, left: int | None) -> bool:
        """Whether a no to the other request, for the same action, outranks an approval of this one.

        It does if it came later, and was either for this very `call` or came after the thread had
        `left` this request's step. People can sign anew for what was rejected before, and identical
        calls in one step are each decided alone.
        """
        answered = other.receipts[-1].seq if other.receipts and other.id != self.id else 0
        return answered > self.opened.seq and (other.call == call or answered > (left or answered))

    def left_at(self, checkpoints: Iterable[Row]) -> int | None:
        """The first of these rows that shows the thread in a later step than this request's.

        An edit begins no step, and the request's own run can save earlier steps late. Appended
        rows can move a request, but cannot take such a row away.
        """
        opened = self.opened
        for row in checkpoints:
            if isinstance(row, kinds.Checkpoint) and row.source != "update":
                ours = not row.ns or row.ns in opened.checkpoints
                other = ours and opened.checkpoints.get(row.ns) != row.checkpoint
                if other and row.seq > opened.seq and row.run != opened.run:
                    return row.seq
        return None

    def expired(self, now: str) -> bool:
        return (end := self.deadline.time) is not None and now >= end

    @property
    def deadline(self) -> Deadline:
        return self.header.deadline(self.also)

    def entry(self) -> Entry:
        header = self.header
        return Entry(
            id=header.id,
            thread_id=self.opened.thread,
            seq=self.opened.seq,
            time=header.created,
            name=header.name,
            rule=header.rule.name,
            band=self.band,
            status=self.status,
            expires=self.deadline.time,
            verdict=self.verdict,
            approvers="\n".join(("", *self.approvers, "")),
            decided=self.decided.time if self.decided else None,
            checkpoint=self.checkpoints[""],
            place=self.opened.place,
            task="" if self.loose else self.task,
        )
