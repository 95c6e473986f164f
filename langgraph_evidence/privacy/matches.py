"""What a search finds in a thread's values, for a person to judge before anything is erased."""

from __future__ import annotations

from base64 import b64decode
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from langgraph_evidence.privacy.contents import DAMAGE
from langgraph_evidence.privacy.finder import Finder, excerpt
from langgraph_evidence.privacy.walker import Role, Use, Walker
from langgraph_evidence.privacy.words import widened
from langgraph_evidence.record.canonical import ERASED, Json
from langgraph_evidence.record.decode import REFERENCES, SECRET, parse_value

EXCERPTS = 5


@dataclass
class Match:
    text: str
    """The whole words in which the text was found: `ada@example.com` for `da@example.com`."""
    count: int
    """How often it is stored. A message that many checkpoints share is stored once."""
    threads: list[str]
    excerpts: list[str]
    """The first few different surroundings."""


def merged(matches: Iterable[Match]) -> list[Match]:
    """One for each text, the commonest first."""
    found: dict[str, Match] = {}
    threads: dict[str, set[str]] = {}
    for match in matches:
        total = found.setdefault(match.text, Match(match.text, 0, [], []))
        total.count += match.count
        total.excerpts = sorted({*total.excerpts, *match.excerpts})[:EXCERPTS]
        threads.setdefault(match.text, set()).update(match.threads)
    for text, total in found.items():
        total.threads = sorted(threads[text])
    return sorted(found.values(), key=lambda match: (-match.count, match.text))


def in_values(
    finder: Finder, thread: str, bodies: Iterable[tuple[str, str]], uses: Mapping[str, Use]
) -> Iterator[Match]:
    """Each match in these values, which are given with their digests. No secret is quoted."""
    for digest, body in bodies:
        reader, use = Texts(), uses.get(digest, Use(Role.DATA))
        try:
            reader.value(parse_value(digest, body), use)
        except DAMAGE:
            reader.texts = [body]
        for text in filter(finder.finds, reader.texts):
            if use.role == Role.SECRET or reader.may_be_secret:
                yield Match(SECRET, 1, [thread], [])
            else:
                yield from in_text(finder, thread, text)


def in_text(finder: Finder, thread: str, text: str) -> Iterator[Match]:
    for start, end in finder.matches(text):
        words, around = "".join(widened(text, start, end)), excerpt(text, start, end)
        yield Match(words, 1, [thread], [around] * (around != words))


class Texts(Walker):
    """Collects the keys and leaves of one value, spelt as an erasure searches them."""

    keys, mark = frozenset[str](), ERASED

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.may_be_secret = False

    def key(self, key: str) -> str:
        self.texts.append(key)
        return key

    def scalar(self, value: Json) -> Json:
        self.texts.append(str(value))
        return value

    def personal(self, node: Json) -> Json:
        return self.walk(node)

    def tagged(self, tag: str, inner: Json, role: Role) -> Json:
        if tag in ("$bytes", "$opaque"):
            text = b64decode(inner if tag == "$bytes" else inner[1]).decode(errors="replace")
            self.may_be_secret |= tag == "$opaque" and "Secret" in text
            self.texts.append(text)
        elif tag not in REFERENCES:
            self.walk(inner, role)
        return {tag: inner}
