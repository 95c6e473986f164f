"""The threads that a visitor may see: a page of them, newest first, and whether each is sound."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import decisions, lookup, scopes, where
from langgraph_evidence.history.scopes import Sight
from langgraph_evidence.history.where import Containing
from langgraph_evidence.record.canonical import Json, parse
from langgraph_evidence.store import field_search, search
from langgraph_evidence.store.session import Session

_AT_ONCE = 60


class Seen:
    """Keeps the threads that a visitor may see. It reads only as many as are asked for."""

    def __init__(self, session: Session, sight: Sight | None) -> None:
        self._session, self._sight = session, sight
        self._likely = session.read(sight.likely_threads(session.db.backend)) if sight else None

    def among(self, names: Iterable[str]) -> Iterator[str]:
        likely = (name for name in names if self._likely is None or name in self._likely)
        if self._sight is None:
            yield from likely
            return
        while some := list(islice(likely, _AT_ONCE)):
            yield from self._session.read(scopes.visible(some, self._sight.scope))


def newest(
    session: Session,
    text: str,
    after: str | None,
    before: str | None,
    limit: int,
    sight: Sight | None,
) -> list[dict[str, Json]]:
    """Items as from `Ledger.threads`, by the time of their last row.

    `text` is part of a thread's id or of an action in it. For the next page, pass the last item's
    `thread` as `after`, and its `last` as `before`: that thread may have gone on since.
    """
    wanted, seen = Containing.parse(text) if text else None, Seen(session, sight)
    places = sorted(session.read(search.last_active()), reverse=True)
    if after is not None and before is None:
        known = {name: time for time, name in places}
        before = next((known[name] for name in seen.among(known.keys() & {after})), None)
    names = [
        name for time, name in places if before is None or (time, name) < (before, after or "")
    ]
    found = seen.among(_holding(session, names, wanted) if wanted else names)
    extents = session.read(search.extents_of(list(islice(found, limit))))
    return session.read(lookup.recounted(session, extents))


def _holding(session: Session, names: Sequence[str], wanted: Containing) -> Iterator[str]:
    if not search.storable(wanted.text):
        return
    test = wanted.test(session.db.backend)
    maybe = session.read(field_search.threads_with(test))
    by_id = {name for name in names if wanted.text in where.fold(name)}
    likely = (name for name in names if name in by_id or name in maybe)
    while some := list(islice(likely, _AT_ONCE)):
        found = by_id.intersection(some)
        for thread, _, body in session.read(field_search.fields(some, test)):
            with suppress(ValueError, TypeError):  # It is no field, or a damaged one.
                found.update([thread] * wanted.holds([parse(body)]))
        for thread in set(session.read(field_search.unindexed(some))) - found:
            query = decisions.Query.checked(thread=thread, containing=wanted.typed)
            with suppress(EvidenceError):  # Its key is not at hand.
                found.update([thread] * len(session.read(decisions.page(session, query, None, 1))))
        yield from (name for name in some if name in found)


def first_unsound(session: Session, thread: str) -> Json | None:
    """The newest of the thread's requests that does not verify, as `decisions` lists it."""
    listed = decisions.every(session, decisions.Query.checked(thread=thread))
    return next((item for item in listed if "problem" in item), None)
