"""What an erasure is asked to do, and what it reports."""

from __future__ import annotations

from dataclasses import dataclass, field

from langgraph_evidence.approval.receipt import Reason
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.privacy.matches import Match
from langgraph_evidence.record import times
from langgraph_evidence.record.canonical import ERASED, timestamp
from langgraph_evidence.record.encode import storable
from langgraph_evidence.verify.report import Problem

MIN_TEXT, MAX_TEXT = 3, 10_000  # Bytes of UTF-8, so that a name of two Han characters will do.
MAX_ACTOR = 1000


@dataclass(frozen=True)
class Selection:
    reason: str
    thread: str | None = None
    containing: str | None = None
    before: str | None = None
    personal: bool = False
    whole_words: bool = False
    actor: str | None = None
    began: str = field(default_factory=timestamp, compare=False)
    """A lease that was in force then counts: on SQLite, the erasure keeps it from being renewed."""
    approvers: frozenset[str] = frozenset()
    """Of every logged policy. Their ids stay where they asked."""

    @classmethod
    def checked(
        cls,
        thread: object,
        containing: str | None,
        before: times.When | None,
        personal: bool,
        reason: str,
        whole_words: bool = False,
        actor: str | None = None,
    ) -> Selection:
        if thread is None and containing is None and before is None:
            raise EvidenceError("say what to erase: a thread, a text it contains, or a time before")
        if whole_words and containing is None and not personal:
            raise EvidenceError("whole words narrow the search for a text; give the text as well")
        if (cutoff := None if before is None else times.parse(before)) and cutoff > timestamp():
            raise EvidenceError(f"{times.shown(cutoff)} is in the future; give a time that is past")
        thread = None if thread is None else str(thread)
        text = None if containing is None else _text(str(containing))
        why, who = Reason.new(reason).text, checked_actor(actor)
        return cls(why, thread, text, cutoff, personal, whole_words, who)

    @property
    def whole(self) -> bool:
        return self.containing is None and not self.personal

    def what_stays(self) -> list[str]:
        """For someone who must tell a person what is still held about them."""
        if self.whole:
            content = "Nothing that was said or stored in these threads can be read any more."
        elif not self.personal:
            content = (
                "All else in these threads stays. That includes other facts about the same person, "
                "and this text where it is reworded, split up or encoded."
            )
        else:
            content = (
                f"Only the policy's personal fields{' that hold this text' * bool(self.containing)}"
                ", and copies of them in the same thread, are erased. All else stays, such as "
                "messages, amounts, and personal data under other keys or only in running text."
            )
        return [
            content,
            "The log still shows that each thing happened: the thread's id, the times, the names "
            "of steps and tools, the rules, who signed, and their verdicts.",
            "It also keeps when this erasure was made, its reason, and its actor if one is given.",
            *["Other threads are not searched."] * bool(self.thread is not None or self.before),
            "Backups, earlier exports, receipts that approvers kept, LangGraph's store and other "
            "systems are not reached.",
        ]


def checked_actor(actor: str | None) -> str | None:
    """Who erases or holds. It is the caller's word, and may be left out."""
    if actor is None:
        return None
    if not (isinstance(actor, str) and 0 < len(actor.strip()) <= MAX_ACTOR):
        raise EvidenceError(f"actor must be text of 1 to {MAX_ACTOR:,} characters")
    return storable(actor.strip())


def _text(given: str) -> str:
    text = given.strip()
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise EvidenceError("the text to erase is not valid Unicode") from None
    if not MIN_TEXT <= size <= MAX_TEXT:
        raise EvidenceError(f"the text to erase must have {MIN_TEXT} to {MAX_TEXT:,} bytes")
    if ERASED in text:
        raise EvidenceError(
            f"{ERASED} marks what is gone already; give the text before or after it"
        )
    return text


@dataclass(frozen=True)
class Erased:
    """What one thread loses."""

    thread: str
    whole: bool
    values: int
    older: int
    """Values in LangGraph's tables that the log lacks, such as older ones. 0 if it goes whole."""
    withdrawn: tuple[str, ...]
    """The ids of the pending requests that lose a field."""


@dataclass
class Erasure:
    """True if everything that was asked for and can be erased is gone, or in a preview would be."""

    threads: list[Erased] = field(default_factory=list)
    blocked: list[Problem] = field(default_factory=list)
    """Threads that should have been erased, and were left as they are."""
    kept: list[Problem] = field(default_factory=list)
    """Threads that an erasure by age skips, such as those with a pending request."""
    remaining: dict[str, list[str]] = field(default_factory=dict)
    """By thread, the places that still hold the text. The key "" is for the log as a whole."""
    uncleared: str | None = None
    """Why the database may still hold copies outside its tables."""

    unverified: list[Problem] = field(default_factory=list)
    """Threads that were erased although they did not verify, each with its first problem."""
    matches: list[Match] = field(default_factory=list)
    """What goes from `threads`, if a text was given."""
    spared: list[Match] = field(default_factory=list)
    """Where that text stays, as part of a longer word or outside the personal fields."""
    stays: list[str] = field(default_factory=list)
    """In sentences, what an erasure of this kind leaves. Empty if nothing is erased."""

    @property
    def ok(self) -> bool:
        return not (self.blocked or self.uncleared)

    def __bool__(self) -> bool:
        return self.ok

    def add(self, other: Erasure) -> None:
        self.threads += other.threads
        self.blocked += other.blocked
        self.kept += other.kept
        self.unverified += other.unverified
        self.matches += other.matches
        self.spared += other.spared
        self.remaining |= other.remaining


class Blocked(EvidenceError):
    """The one thread that was named cannot be erased."""

    def __init__(self, erasure: Erasure) -> None:
        super().__init__(erasure)
        self.erasure = erasure

    def __str__(self) -> str:
        return f"{self.erasure.blocked[0]}; nothing was erased"
