"""A reconciliation in words: the verdict, each difference, and how the two sides were read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from langgraph_evidence.approval.show import count, listed, quoted, visible
from langgraph_evidence.history.comparison import DIFFERENCES
from langgraph_evidence.record import times
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.render.blocks import Block, Fields, Section, Table, nonempty
from langgraph_evidence.render.decisions import verdict_and_by
from langgraph_evidence.render.statuses import OUTCOMES

_HEADINGS = {
    "paid_without_pass": "Paid with no pass",
    "passed_not_paid": "Passed and not paid",
    "paid_twice": "Paid twice",
    "in_doubt": "In doubt",
    "ran_without_consent": "Let through, although a reviewer or a rule was against it",
}
_DOUBTS = {
    "no_end": "An attempt failed or has no recorded end, and may have taken effect. Check it by "
    "its idempotency key.",
    "unreadable": "A field is erased, withheld or missing in the record, so only the rest was "
    "compared. Check it by its idempotency key.",
    "other_attempt": "The file has the fields of another attempt than the one that ran. Check it "
    "by its idempotency key.",
    "other_period": "It was also let through in another period, and may have been paid in both. "
    "Check it by its idempotency key.",
    "several_gates": "More than one gate was asked with these fields. Say with --name which pays.",
}
_SKIPPED = {
    "title": "above the header",
    "header": "the header again",
    "note": "no amount",
    "total": "a total, which adds up",
}


def sections(found: Json) -> list[Section]:
    """`found` is what `Ledger.reconcile` returned."""
    counts = found["counts"]
    differences = sum(counts[kind] for kind in DIFFERENCES)
    summary = (
        f"{count(counts['payments'], 'payment')} in the file, "
        f"{count(counts['actions'], 'action')} let through, {counts['matched']:,} matched."
    )
    verdict = count(differences, "difference") if differences else "No differences"
    rows = [
        (str(one["line"]), _SKIPPED[one["why"]], visible(one["text"]))
        for one in found["file"]["skipped"]
    ]
    return nonempty(
        Section(verdict, [summary]),
        *(
            Section(
                f"{heading}: {counts[kind]:,}",
                [block for entry in found[kind] for block in _entry(kind, entry)],
            )
            for kind, heading in _HEADINGS.items()
        ),
        Section("Lines that are no payments", [Table(("line", "why", "text"), rows)] * bool(rows)),
        Section("What was compared", [*_file(found["file"]), *_record(found["record"])]),
    )


def _entry(kind: str, entry: Json) -> Iterator[Block]:
    paid = f"paid on {_lines(entry['lines'])}" if entry["lines"] else "not in the file"
    passed = count(entry["actions"], "action") if entry["actions"] else "nothing"
    said = [f"{_fields(entry['fields'])}: {paid}; {passed} let through."]
    if kind == "in_doubt":
        said.append(_DOUBTS[entry["why"]])
    if entry.get("maybe_erased"):
        said.append("It may be an action under 'In doubt' whose fields cannot be read.")
    if lines := entry.get("related_lines"):
        said.append(f"Compare {_lines(lines)}.")
    yield " ".join(said)
    requests = [("request", one) for one in entry["requests"]]
    requests += [("see request", one) for one in entry.get("related", ())]
    if requests:
        yield Fields(
            [
                (f"{word} {visible(one['request'][:12])}", _request(one, entry))
                for word, one in requests
            ]
        )


def _request(item: Json, entry: Json) -> str:
    verdict, by = verdict_and_by(item)
    signed = f" by {by}" if by not in ("-", "observe") else ""
    about = f"{item['name']}: {OUTCOMES[item['outcome']].label}, {verdict}{signed}"
    parts = [visible(about)]
    if item["fields"] != entry["fields"]:
        parts.append(f"for {_fields(item['fields'])}")
    if item["before_correction"]:
        parts.append(f"corrected from {_fields(item['before_correction'])}")
    if passed := item["passed"]:
        again = f"{len(passed):,} times, last " * (len(passed) > 1)
        parts.append(f"passed {again}{times.shown(passed[-1])}")
    if item["outside_period"]:
        parts.append("outside the period")
    return "; ".join([*parts, f"idempotency key {visible(item['key'] or 'unknown')}"])


def _fields(fields: Mapping[str, str | None]) -> str:
    return " ".join(
        f"{visible(path)}={'(unknown)' if text is None else quoted(text)}"
        for path, text in fields.items()
    )


def _lines(numbers: list[int]) -> str:
    return f"line{'s' * (len(numbers) > 1)} {listed(numbers)}"


def _file(file: Json) -> Iterator[str]:
    for path, column in file["columns"].items():
        how = "as amounts" if path in file["amounts"] else "as text"
        how += ", with the file's signs reversed" * (path in file["negated"])
        yield f"Column {quoted(column)} with the field {visible(path)}, {how}."
    if file["currencies"]:
        yield f"Currency marks were not compared: {visible(listed(file['currencies']))}."
    if spans := [f"{first} to {last}" for first, last in file["joined"]]:
        yield f"Quotation marks join these lines into one: {listed(spans)}."


def _record(record: Json) -> Iterator[str]:
    ends = [f" {end} {times.shown(record[end])}" for end in ("since", "until") if record[end]]
    yield f"Actions let through{''.join(ends)}: {_by_gate(record['gates'])}."
    if record["left_out"]:
        yield f"Requests left out, as they lack a field: {_by_gate(record['left_out'])}."


def _by_gate(counts: Mapping[str, int]) -> str:
    return listed([f"{visible(name)} ({number:,})" for name, number in counts.items()] or ["none"])
