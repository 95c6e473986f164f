"""What an export was asked to hold. Its manifest, its report and its verifier all say so."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from langgraph_evidence.approval.roster import THREAD
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import find
from langgraph_evidence.privacy.finder import Finder
from langgraph_evidence.privacy.withhold import SHORTEST, WITHHELD, Withholder
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.store import archive, search
from langgraph_evidence.store.session import Session

OTHERS_DATA = (
    "This export has every selected thread in which the text was found, whole. So it may hold "
    "other people's data: read it before you pass it on. Threads that do not have the text are "
    "not in it, even if they are about the same person."
)


@dataclass(frozen=True)
class Scope:
    chosen: list[str] | None
    since: str | None
    until: str | None
    names: list[str] | None
    """The gates whose requests are listed. They choose no threads, so the check sees the rest."""
    containing: str | None
    whole_words: bool

    @classmethod
    def checked(
        cls,
        threads: str | Iterable[str] | None,
        since: str | None,
        until: str | None,
        names: str | Iterable[str] | None,
        containing: str | None,
        whole_words: bool,
    ) -> Scope:
        if whole_words and containing is None:
            raise EvidenceError("whole words need a text to search for: give --containing too")
        if (gates := _distinct(names)) == []:
            raise EvidenceError("name at least one gate, or leave `names` out for all")
        text = None if containing is None else str(containing).strip()
        return cls(_distinct(threads), since, until, gates, text, bool(whole_words))

    @property
    def whole(self) -> bool:
        """Whether it has every thread."""
        return (self.chosen, self.since, self.until, self.containing) == (None,) * 4

    def searched(self, session: Session) -> Scope:
        """With only those threads chosen that hold the text, if there is one."""
        for thread in self.chosen or ():
            session.read(search.existing(thread))
        if self.containing is None:
            return self
        found = set(find.threads_with(session, self.containing, self.whole_words))
        if not (chosen := sorted(found if self.chosen is None else found & {*self.chosen})):
            raise EvidenceError("there is nothing to export: no selected thread holds this text")
        return replace(self, chosen=chosen)

    def threads(self, session: Session) -> list[str]:
        if not (self.since or self.until):
            found = list(session.threads()) if self.chosen is None else self.chosen
        else:
            active = set(session.read(search.threads_between(self.since, self.until)))
            active.update(
                row.thread
                for row in session.read(archive.archived())
                if row.last >= (self.since or "") and row.first <= (self.until or "~")
            )
            found = sorted(active if self.chosen is None else active.intersection(self.chosen))
        if not found:
            raise EvidenceError("there is nothing to export: no thread has a row in this selection")
        # Any thread's signatures can rest on an enrolment, or be void after a revocation.
        return sorted({*found, THREAD}) if session.read(search.row_at(THREAD)) else found

    def withholder(self, personal: frozenset[str]) -> Withholder:
        """A redacted export takes the text that was searched for as personal too."""
        if not personal or self.containing is None:
            return Withholder(personal)
        if len(self.containing) < SHORTEST:
            raise EvidenceError(
                f"a redacted export withholds the text, so give at least {SHORTEST} characters"
            )
        return _AlsoWithholding(personal, Finder.of(self.containing, self.whole_words))

    def declared(self, withholder: Withholder) -> dict[str, Json]:
        """Its part of the manifest. The text can be personal, or quote a secret."""
        said: dict[str, Json] = {"chosen": self.chosen, "since": self.since, "until": self.until}
        if self.names:
            said["names"] = self.names
        if self.containing:
            said["containing"] = WITHHELD if withholder.keys else withholder.cover(self.containing)
            said["whole_words"] = self.whole_words
        return said


class _AlsoWithholding(Withholder):
    def __init__(self, keys: frozenset[str], also: Finder) -> None:
        super().__init__(keys)
        self._also = also

    def cover(self, text: str) -> str:
        parts = super().cover(text).split(WITHHELD)
        return WITHHELD.join(self._also.replace(part, lambda _: WITHHELD) for part in parts)


def _distinct(given: str | Iterable[str] | None) -> list[str] | None:
    several = [given] if isinstance(given, str) else given
    return None if several is None else sorted(set(map(str, several)))
