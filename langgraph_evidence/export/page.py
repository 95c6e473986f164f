"""report.html: one file with no script and nothing to fetch, for reading and for printing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from typing import TextIO

from langgraph_evidence.approval.show import count, listed, visible
from langgraph_evidence.export.amount import amount_of
from langgraph_evidence.export.articles import link
from langgraph_evidence.export.contents import LISTED, Contents
from langgraph_evidence.export.exceptions import KINDS
from langgraph_evidence.export.scope import OTHERS_DATA
from langgraph_evidence.record import times
from langgraph_evidence.record.canonical import Json, parse
from langgraph_evidence.record.seal import Seal
from langgraph_evidence.record.unproven import marked
from langgraph_evidence.render.blocks import Fields, Table, literal, table_or
from langgraph_evidence.render.decisions import brief
from langgraph_evidence.render.display import block, cells, section
from langgraph_evidence.render.statuses import outcome_badge
from langgraph_evidence.verify.report import Finding, Problem, Report, some

TOLD = 1000  # How many requests are explained in full. No browser prints many more.
_PROBLEMS = 10  # As many as fit on the first screen.
_ENDS = (("from", "since"), ("up to", "until"))
_ABOUT = ("Request", "Asked", "Action", "Amount")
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
.notice { border: 2px solid; padding: .3rem .6rem }
:is(.index, .exceptions) td:nth-child(2) { width: 7em; min-width: 7em }
:is(.index, .exceptions) td:nth-child(3) { width: 28% }
.index td:nth-child(5), .findings td:nth-child(3) { white-space: nowrap }
.index td:nth-child(n+6) { width: 15% } td { min-width: 3em }
@page { margin: 14mm;
  @bottom-right { content: counter(page) " / " counter(pages); font-size: 8pt } }
@media print { body { font-size: 8.5pt; line-height: 1.25; margin: 0; max-width: none }
  h2 { font-size: 11pt; margin: 10pt 0 2pt } h3 { font-size: 8.5pt; margin: 4pt 0 1pt }
  p { margin: 2pt 0 } table { font-size: 8pt; margin: 2pt 0 } th, td { padding: 1pt 3pt }
  .index { font-size: 7pt } article tr { break-inside: auto }
  tr { break-inside: avoid } a { color: inherit; text-decoration: none }
  .articles { columns: 2; column-gap: 6mm; margin-top: 10pt; font-size: 8pt }
  article { border-top-width: 2px; margin: 0 0 8pt } article h2 { font-size: 8.5pt; margin: 3pt 0 }
  article h3 { font-size: 8pt } article p { display: inline; margin: 0 }
  article .fields, article .fields tbody { display: block; margin: 0 }
  article .fields tr { display: inline-block; vertical-align: top; margin-right: 4pt;
    border-left: 2px solid #aab2bb; padding-left: 2pt }
  article .fields th, article .fields td { display: inline; border: 0; padding: 0 }
  article .fields th { margin-right: 3pt; background: none } }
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


_FINDINGS = (
    "A finding is consistent with the rest of the record, but a person should look at it. These "
    "were made without your keys, policies and seals: a check with those may find more."
)


def write(out: TextIO, contents: Contents, manifest: Json, seal: Seal | None, done: Report) -> None:
    """`done` has the export's counts, and what its check found."""
    out.write(_HEAD + _failure(done.problems) + _notices(manifest, done.counts["archived threads"]))
    out.writelines(_exceptions(contents, done.findings))
    out.write(
        section("h2", "About this export", [_INTRODUCTION, _facts(manifest, done.counts, seal)])
    )
    tally = [(*key, f"{number:,}") for key, number in sorted(contents.tally.items())]
    columns = ("Action", "Decision", "Outcome", "Requests")
    out.write(section("h2", "Summary", [table_or("No action reached a gate.", columns, tally)]))
    out.write(_erasures(contents) + section("h2", "How far to trust this page", _TRUST))
    if tally:
        out.write(section("h2", "Requests", _left_out(contents, done.counts["decisions"])))
        out.write(_table("index", (*_ABOUT, "Outcome", "Decision", "Thread"), _index(contents)))
    out.write('<div class="articles">\n')
    out.writelines(contents.article(request)[1] for request in contents.told)
    out.write("</div></body></html>\n")


def _notices(manifest: Json, archived: int) -> str:
    said = [OTHERS_DATA] * ("containing" in manifest)
    if archived:
        said.append(
            f"{archived:,} thread(s) were archived before this export was made. Their decisions "
            "are not here: ask for the archives' folders."
        )
    if names := manifest.get("names"):
        said.append(
            f"Only the requests for {visible(listed(names))} are listed here, also among the "
            "exceptions. The folder's rows hold the others too."
        )
    return "".join(f'<div class="notice">{block(text)}</div>\n' for text in said)


def _exceptions(contents: Contents, findings: Sequence[Finding]) -> Iterator[str]:
    lines: dict[str, list[tuple[str, str]]] = {kind: [] for kind in KINDS}
    counts = Counter[str]()
    for item, exceptions, _ in contents:
        counts.update(exceptions.keys())
        for kind, what in exceptions.items():
            if counts[kind] <= LISTED:
                lines[kind].append((item["time"], _about(contents, item) + cells("td", [what])))
    totals = [f"{kind}: {counts[kind] or 'none'}." for kind in KINDS]
    yield section(
        "h2", "Exceptions", [" ".join([*totals, f"Findings: {len(findings) or 'none'}."])]
    )
    for kind in filter(counts.get, KINDS):
        yield section("h3", kind, _beyond(counts[kind], "All requests are in decisions.csv."))
        yield _table(
            "exceptions", (*_ABOUT, "What happened"), (row for _, row in sorted(lines[kind]))
        )
    if findings:
        yield from _findings(contents, findings)


def _findings(contents: Contents, findings: Sequence[Finding]) -> Iterator[str]:
    counts, lines = Counter[str](), []
    for each in sorted(findings, key=lambda each: each.code):
        counts[each.code] += 1
        if counts[each.code] <= LISTED:
            texts = map(visible, (each.thread or "", each.code, each.message))
            lines.append(_request(contents, each.request or "") + cells("td", texts))
    cut = _beyond(max(counts.values()), "“python verify.py” prints all findings.")
    yield section("h3", "Findings", [_FINDINGS, *cut])
    yield _table("findings", ("Request", "Thread", "Code", "What was found"), lines)


def _erasures(contents: Contents) -> str:
    if not contents.erasures:
        return ""
    rows = sorted((when, visible(thread), *rest) for thread, (when, *rest) in contents.erasures)
    cut = _beyond(contents.erasure_count, "All erasures are in rows.jsonl.")
    return section("h2", "Erasures", [*cut, Table(("When", "Thread", "What", "Why", "By"), rows)])


def _beyond(number: int, where: str) -> list[str]:
    return [f"Only {LISTED:,} of {number:,} of one kind are listed. {where}"] * (number > LISTED)


def _left_out(contents: Contents, requests: int) -> list[str]:
    if requests == len(contents.told):
        return []
    rest = (each.item for each in contents if each.item["request"] not in contents.told)
    signed = sum(bool(item["signed_by"]) for item in rest)
    return [
        f"Only {len(contents.told):,} of the {requests:,} requests are told here. Signed requests "
        "and exceptions come before the others, and what a rule allowed comes last. "
        f"Of those left out, {signed or 'none'} had a signature. All are in decisions.csv and "
        "decisions.jsonl. An export of a shorter period, of fewer threads or of one action "
        "(--name) tells the rest."
    ]


def _index(contents: Contents) -> Iterator[str]:
    for request, (item, _) in contents.told.items():
        became = outcome_badge(item).label, contents.article(request)[0]
        yield _about(contents, item) + cells("td", [*became, visible(item["thread"])])


def _table(name: str, columns: Sequence[str], lines: Iterable[str]) -> str:
    rows = "".join(f"<tr>{line}</tr>\n" for line in lines)
    return f'<table class="{name}"><thead><tr>{cells("th", columns)}</tr></thead>{rows}</table>\n'


def _request(contents: Contents, request: str) -> str:
    name = link(request) if request in contents.told else escape(visible(request[:8]))
    return f'<td class="short">{name}</td>'


def _about(contents: Contents, item: Json) -> str:
    """The cells under `_ABOUT`."""
    action = marked(item)["action"]
    texts = (
        times.shown(item["time"]),
        f"{visible(item['name'])}: {brief(action)}",
        amount_of(action),
    )
    return _request(contents, item["request"]) + cells("td", texts)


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
    threads = "all" if manifest["chosen"] is None else visible(listed(manifest["chosen"]))
    if text := manifest.get("containing"):
        how = " as whole words" * manifest["whole_words"]
        threads = f"chosen for holding {literal(text)}{how}: {visible(some(manifest['chosen']))}"
    withheld = "personal fields and secrets" if manifest["redacted"] else "secrets only"
    items = {
        "Exported": times.shown(manifest["time"]),
        "Threads": threads,
        "Actions": visible(listed(manifest.get("names", ["all"]))),
        "Period": " ".join(ends) or "the whole record",
        "Holds": listed(count(counts[f"{noun}s"], noun) for noun in ("thread", "row", "signature")),
        "Withheld": "nothing, not even secrets" if manifest.get("in_clear") else withheld,
        "Seal": f"number {sealed['number']}, of {times.shown(sealed['time'])}"
        if sealed
        else "none",
        "Log": manifest["log"],
    }
    return Fields(list(items.items()))
