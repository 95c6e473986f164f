"""report.html: one file with no script and nothing to fetch, for reading and for printing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape
from typing import IO, TextIO

from langgraph_evidence.approval.case import OBSERVED
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.show import count, listed, visible
from langgraph_evidence.history import explain
from langgraph_evidence.history.events import Rows
from langgraph_evidence.record import times
from langgraph_evidence.record.canonical import Json, parse
from langgraph_evidence.record.rows import Row
from langgraph_evidence.record.seal import Seal
from langgraph_evidence.record.unproven import Marking
from langgraph_evidence.render import explanation, statuses
from langgraph_evidence.render.blocks import Fields, table_or
from langgraph_evidence.render.display import block, cells, section
from langgraph_evidence.verify.report import Problem
from langgraph_evidence.verify.standalone import Thread

TOLD = 1000  # How many requests are explained in full. No browser prints many more.
_PROBLEMS = 10  # As many as fit on the first screen.
_ENDS = (("from", "since"), ("up to", "until"))
_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Record of decisions</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1b1f24; background: #fff;
  max-width: 56rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1, h2, h3 { line-height: 1.25; break-after: avoid }
h2 { margin-top: 2rem } h3 { font-size: 1rem; margin: 1.4rem 0 .3rem } p { margin: .4rem 0 }
article { border-top: 3px solid; margin-top: 3rem }
.failed { border: 4px solid #b3261e; padding: 0 1rem .6rem } .failed h2 { margin-top: .8rem }
article h2 { margin-top: .8rem }
table { border-collapse: collapse; width: 100%; margin: .5rem 0; font-size: .9rem }
th, td { border: 1px solid #ccd2d9; padding: .2rem .5rem; text-align: left; vertical-align: top;
  white-space: pre-wrap; unicode-bidi: isolate }
th { background: #f2f4f7; font-weight: 600 } thead th, .short { white-space: nowrap }
.fields { table-layout: fixed } .fields th { width: 27% }
@page { margin: 18mm;
  @bottom-right { content: counter(page) " / " counter(pages); font-size: 8pt } }
@media print { body { font-size: 10pt; margin: 0; max-width: none }
  table { font-size: 9pt } p:has(+ table) { break-after: avoid }
  article { break-before: page; margin: 0 } a { color: inherit; text-decoration: none } }
</style></head><body>
<h1>Record of decisions</h1>
"""
_INTRODUCTION = (
    "An automated application has to pass a gate before certain actions. At the gate, a rule "
    "allows the action, denies it, or holds it until people sign. This report tells what was "
    "recorded about each such action. A thread is one conversation or case, and a row is one "
    "entry in its record."
)
_TRUST = (
    "This page is for reading, and proves nothing by itself. The evidence is in the other files "
    "of its folder. To check them, run “python verify.py” there, with keys and a seal that you "
    "obtained separately. FORMAT.md explains each file.",
    "[erased] marks content that was deleted from the record for good. [withheld] and [secret] "
    "mark content that exists, but was left out of this export. The word “unproven” stands "
    "before text that was put in the place of such content: no hash or signature covers it.",
)


class Page:
    """The report. Its summary is known last, so the articles wait in a temporary file."""

    def __init__(self, articles: IO[bytes]) -> None:
        self._articles = articles
        self._contents: list[tuple[str, str, int, int]] = []
        """For each request: its time, its line in the table, its article's offset and length."""
        self._tally: Counter[tuple[str, str]] = Counter()

    def count(self, decision: Json) -> None:
        band = OBSERVED if "observed" in decision["rule"] else decision["rule"]["band"]
        stands = statuses.category(decision["status"], band, decision["verdict"])
        self._tally[visible(decision["name"]), stands] += 1

    def tell(
        self,
        requests: Sequence[str],
        rows: Iterable[Row],
        thread: Thread,
        policy: Callable[[str], Policy],
    ) -> None:
        """Add an article for each request. It can show only what `thread`, as exported, holds."""
        if not (requests := requests[: TOLD - len(self._contents)]):
            return
        found, values = Rows(rows), Marking(thread.bodies, thread.erased, thread.withheld)
        for request in requests:
            named = {row["policy"] for row in thread.cases[request] if "policy" in row}
            told = explain.explain(request, found, values, {name: policy(name) for name in named})
            line = (
                f'<td class="short"><a href="#r{request}">{request[:8]}</a></td>'
                f'<td class="short">{escape(times.shown(told["time"]))}</td>'
            )
            line += cells("td", [visible(told["thread"]), statuses.headline(told)])
            first, *rest = explanation.sections(told)
            parts = [section("h2", *first), *(section("h3", *each) for each in rest)]
            article = f'<article id="r{request}">{"".join(parts)}</article>\n'.encode()
            place = self._articles.tell(), self._articles.write(article)
            self._contents.append((told["time"], f"<tr>{line}</tr>\n", *place))

    def write(
        self,
        out: TextIO,
        manifest: Json,
        counts: Mapping[str, int],
        seal: Seal | None,
        problems: Sequence[Problem],
    ) -> None:
        out.write(_HEAD + _failure(problems))
        out.write(block(_INTRODUCTION) + block(_facts(manifest, counts, seal)))
        tally = [(*key, f"{number:,}") for key, number in sorted(self._tally.items())]
        summary = table_or("No action reached a gate.", ("Action", "Decision", "Requests"), tally)
        out.write(section("h2", "Summary", [summary]))
        out.write(section("h2", "How far to trust this page", _TRUST))
        if tally:
            cut = (
                f"Only {TOLD:,} of the {counts['decisions']:,} requests are told here. All are in "
                "decisions.jsonl. An export of a shorter period or of fewer threads tells the rest."
            )
            out.write(section("h2", "Requests", [cut] if counts["decisions"] > TOLD else []))
            head = cells("th", ("Request", "Asked", "Thread", "Where it stands"))
            lines = "".join(line for _, line, _, _ in sorted(self._contents))
            out.write(f"<table><thead><tr>{head}</tr></thead>{lines}</table>\n")
        for _, _, offset, length in sorted(self._contents):
            self._articles.seek(offset)
            out.write(self._articles.read(length).decode())
        out.write("</body></html>\n")


def _failure(problems: Sequence[Problem]) -> str:
    if not problems:
        return ""
    said = (
        f"The check of this export FAILED, with {count(len(problems), 'problem')}. Do not rely on "
        "what this page tells. Run “python verify.py” in its folder for the whole list."
    )
    lines = [said, *(visible(str(problem)) for problem in problems[:_PROBLEMS])]
    return f'<div class="failed">{section("h2", "This record does not verify", lines)}</div>'


def _facts(manifest: Json, counts: Mapping[str, int], seal: Seal | None) -> Fields:
    ends = [f"{word} {times.shown(manifest[key])}" for word, key in _ENDS if manifest[key]]
    sealed = seal and parse(seal.statement)
    items = {
        "Exported": times.shown(manifest["time"]),
        "Threads": "all" if manifest["chosen"] is None else visible(listed(manifest["chosen"])),
        "Period": " ".join(ends) or "the whole record",
        "Holds": listed(count(counts[f"{noun}s"], noun) for noun in ("thread", "row", "signature")),
        "Withheld": "personal fields and secrets" if manifest["redacted"] else "secrets only",
        "Seal": f"number {sealed['number']}, of {times.shown(sealed['time'])}"
        if sealed
        else "none",
        "Log": manifest["log"],
    }
    return Fields(list(items.items()))
