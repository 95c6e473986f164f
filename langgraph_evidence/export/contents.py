"""What a report tells, gathered thread by thread from the values as they are exported.

Which requests are told in full is chosen last, because the check's findings count in that choice.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from heapq import nsmallest
from typing import NamedTuple

from langgraph_evidence.approval.case import OBSERVED, Case
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.show import visible
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.export import exceptions
from langgraph_evidence.export.articles import Articles
from langgraph_evidence.export.spool import Spool
from langgraph_evidence.history import explain
from langgraph_evidence.history.decisions import described
from langgraph_evidence.history.events import SHORT, Rows, event
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import ERASED, Json
from langgraph_evidence.record.rows import Row
from langgraph_evidence.record.unproven import Marking
from langgraph_evidence.render import statuses
from langgraph_evidence.render.blocks import Fields, Section, lines, time_and_row
from langgraph_evidence.render.rows import sentence
from langgraph_evidence.verify import standalone as verifier
from langgraph_evidence.verify.report import Problem

LISTED = 1000  # How many erasures, and how many exceptions or findings of one kind, get a line.
UNTELLABLE = (EvidenceError, verifier.Fault, *verifier.MALFORMED)


class Listed(NamedTuple):
    item: Json
    """As `Ledger.decisions` gives it."""
    exceptions: dict[str, str]
    """What happened, by the kind of exception."""
    thread: int
    """Its thread's place in the spool."""


class Erasure(NamedTuple):
    when: str
    what: str
    why: str
    by: str


class Contents:
    def __init__(self, spool: Callable[[], Spool], now: str) -> None:
        self._requests, self._threads, self._articles, self._now = spool(), spool(), spool(), now
        self.tally: Counter[tuple[str, str, str]] = Counter()
        self.erasures: list[tuple[str, Erasure]] = []
        self.erasure_count = 0
        self.faults: list[Problem] = []
        self.told: dict[str, tuple[Json, int]] = {}
        """By request, oldest first: its item, and its article's place in the spool."""

    def __iter__(self) -> Iterator[Listed]:
        return (Listed(*each) for each in self._requests)

    def add_erasures(self, rows: Sequence[Row], values: Marking) -> None:
        for row in rows:
            if '"kind":"erased"' in row.body:
                self.erasure_count += 1
                if len(self.erasures) < LISTED:
                    self.erasures.append((row.thread, _erasure(row, values)))

    def add(self, requests: Sequence[str], rows: Sequence[Row], values: Marking) -> None:
        """Some requests of one thread, with the rows that explain them."""
        if not requests:
            return
        cases = {request: Case.of(own) for request, own in Rows(rows).requests.items()}
        passed = exceptions.passes_by_key(cases.values())
        twins = exceptions.twins_among(passed, values)
        doubted = [digest for digest in values.bodies if not values.proves(digest)]
        bodies = [(row.seq, row.body) for row in rows]
        place = self._threads.add([bodies, values.bodies, values.erased, doubted])
        for case in map(cases.__getitem__, requests):
            item, _ = described(case, values, self._now)
            verifier.need(isinstance(item["key"], str | None), "an idempotency key is not text")
            unusual = dict(exceptions.of(case, item, values, passed, twins))
            self._requests.add([item, unusual, place])
            band = OBSERVED if "observed" in item else item["band"]
            stands = statuses.category(item["status"], band, item["verdict"])
            self.tally[visible(item["name"]), stands, statuses.outcome_badge(item).label] += 1

    def fault(self, thread: str, error: Exception) -> None:
        self.faults.append(Problem(thread, None, f"it cannot be told: {verifier.cause(error)}"))

    def tell(
        self, most: int, found: Collection[str | None], policy: Callable[[str], Policy]
    ) -> None:
        """Writes the articles of the requests that matter most. `found` are those with findings."""

        def rank(each: Listed) -> tuple[bool, bool, bool, str]:
            item = each.item
            ordinary = not (each.exceptions or item["request"] in found)
            return not item["signed_by"], ordinary, item["band"] == "act", item["time"]

        chosen = sorted(nsmallest(most, self, rank), key=lambda each: each.item["time"])
        threads, articles, places = defaultdict[int, list[Json]](list), Articles(), {}
        for each in chosen:
            threads[each.thread].append(each.item)
        for place, items in threads.items():
            try:
                for explained, more in self._explained(place, items, policy):
                    article = statuses.headline(explained), articles.html(explained, more)
                    places[explained["request"]] = self._articles.add(article)
            except UNTELLABLE as error:
                self.fault(items[0]["thread"], error)
        for item in (each.item for each in chosen if each.item["request"] in places):
            self.told[item["request"]] = item, places[item["request"]]

    def article(self, request: str) -> Sequence[str]:
        """Its headline, and its HTML."""
        return list(self._articles.at(self.told[request][1]))

    def _explained(
        self, place: int, items: Sequence[Json], policy: Callable[[str], Policy]
    ) -> Iterator[tuple[Json, list[Section]]]:
        bodies, shown, erased, doubted = self._threads.at(place)
        rows = Rows(Row(items[0]["thread"], *each) for each in bodies)
        values = Marking(shown, erased, set(doubted))
        erasures = [_erasure(row, values) for row in rows.of_kind(kinds.Erased)]
        said = [(each.when, f"{each.what} By: {each.by}. Why: {each.why}") for each in erasures]
        more = [Section("What was erased in this thread", [Fields(said)])] if said else []
        for request in (item["request"] for item in items):
            named = {row.policy: policy(row.policy) for row in rows.requests[request] if row.policy}
            explained = explain.explain(request, rows, values, named, now=self._now)
            yield explained, more if more and ERASED in str(explained) else []


def _erasure(row: Row, values: Marking) -> Erasure:
    told = event(row, values, SHORT)
    why, by = (lines(told.pop(key, "not recorded")) for key in ("reason", "actor"))
    return Erasure(time_and_row(told), sentence(told), why, by)
