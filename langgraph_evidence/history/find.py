"""Where a text stands in the record: state, prompts, replies, tool calls, requests and reasons.

It reads every value, so it needs no index, and finds nothing that was erased. A value is stored
once and named by many rows, so state and prompts are given once, by the first row that has it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from langgraph_evidence.history import lookup
from langgraph_evidence.history.where import Containing, without_marks
from langgraph_evidence.privacy.finder import Finder, excerpt
from langgraph_evidence.privacy.matches import Texts
from langgraph_evidence.privacy.walker import INDIVISIBLE
from langgraph_evidence.privacy.whole_texts import WholeTexts
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import Json, canonical
from langgraph_evidence.record.decode import REFERENCE, parse_value
from langgraph_evidence.record.rows import Row
from langgraph_evidence.record.unproven import holds
from langgraph_evidence.store import read, search
from langgraph_evidence.store.ops import Op
from langgraph_evidence.store.session import Session

MATCHES = 20
"""How many matches in one text are shown."""
_BATCH = 100  # Threads to a snapshot.
_EVENTS = ("model.reply", "tool.args", "tool.result")
_SPELT_OTHERWISE = ("$bytes", "$opaque", *INDIVISIBLE)


def places(session: Session, text: str, whole_words: bool, thread: str | None) -> Iterator[Json]:
    """The items of `Ledger.find`, thread by thread."""
    Containing.parse(text := str(text))
    if thread is not None:
        session.read(search.existing(thread))
    finder = Finder.of(text.strip(), whole_words)
    threads = list(session.threads()) if thread is None else [thread]
    for start in range(0, len(threads), _BATCH):
        yield from session.read(_in_threads(session, finder, threads[start : start + _BATCH]))


def threads_with(session: Session, text: str, whole_words: bool) -> list[str]:
    return sorted({item["thread"] for item in places(session, text, whole_words, None)})


def _in_threads(session: Session, finder: Finder, threads: Sequence[str]) -> Op[list[Json]]:
    found = []
    for thread in threads:
        with lookup.readable(thread):
            values = yield from read.sound_values(session.cipher, thread)
            bodies = WholeTexts(values.bodies, values.erased).items()
            hits = {d: said for d, body in bodies if (said := _excerpts(finder, d, body))}
            named = finder.finds(thread)
            rows = (yield from read.all_rows(thread)) if hits or named else []
            found += [_item(row, "thread", thread, True) for row in rows[:named]]
            found += _in_rows(rows, values, hits)
    return found


def _excerpts(finder: Finder, digest: str, body: str) -> list[str]:
    if not (finder.finds(body) or any(f'"{word}"' in body for word in _SPELT_OTHERWISE)):
        return []
    (reader := Texts()).walk(parse_value(digest, body))
    return [
        excerpt(text, *span)
        for text in reader.texts * (not reader.may_be_secret)
        for span, _ in zip(finder.matches(without_marks(text)), range(MATCHES), strict=False)
    ]


def _in_rows(rows: Sequence[Row], values: read.Values, hits: dict[str, list[str]]) -> list[Json]:
    visited: defaultdict[str, set[str]] = defaultdict(set)
    found: dict[object, Json] = {}
    for row in rows:
        for field, content in row.fields.items():
            if isinstance(row, kinds.Erased) and field == "values":
                continue  # What an erasure left is found where the erased value stood.
            is_state = isinstance(row, kinds.Stored) and field == "data"
            place = "state" if is_state else f"{row.kind}.{field}"
            seen = set() if row.request or place in _EVENTS else visited[place]
            for digest, proven in _reach(canonical(content), values, seen):
                if digest in hits and values.bodies[digest].startswith('{"$text":'):
                    proven = proven and not holds(values.marking.read({"$ref": digest}))
                for text in hits.get(digest, ()):
                    key = place, text, None if is_state else row.seq
                    found.setdefault(key, _item(row, place, text, proven))
    return list(found.values())


def _reach(text: str, values: read.Values, visited: set[str]) -> Iterator[tuple[str, bool]]:
    """The new values to which a text leads, but for secrets, each with whether it is proven."""
    stack = [(text, True)]
    while stack:
        text, proven = stack.pop()
        for tag, digest in REFERENCE.findall(text):
            if tag != "secret" and digest not in visited:
                visited.add(digest)
                if (left := values.marking.left_of(digest)) and left in values.bodies:
                    own = proven and values.marking.proves(digest)
                    stack.append((values.bodies[left], own))
                    yield left, own


def _item(row: Row, place: str, text: str, proven: bool) -> Json:
    about = {key: getattr(row, key) for key in ("thread", "seq", "time", "node", "request")}
    about["explain"] = f"{row.thread}@{row.seq}" if row.kind == "model" else row.request
    return about | {"place": place, "text": text, "unproven": [] if proven else ["text"]}
