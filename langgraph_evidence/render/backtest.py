"""A backtest in words. Like actions share a line, so that a long log still fits on a screen."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from langgraph_evidence.approval.show import count, listed, visible
from langgraph_evidence.record import times
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.render.blocks import Block, Section, Table, nonempty, table_or

_ASSUMED = (
    "Toward a limit, an action that would halt counts as people decided it, or as approved at once "
    "if nobody was asked."
)
_SLOW = "A limit on a halt rule fills only with approvals, so slower ones can mean more signatures."
_WORKLOADS = {
    "recorded_signatures": "recorded",
    "signatures": "would be",
    "slow_signatures": "if each takes a day",
}


def sections(result: Json) -> list[Section]:
    damaged = [
        f"Thread {visible(one['thread'])}: {visible(one['why'])}" for one in result["damaged"]
    ]
    left_out = Section("Left out, as they cannot be read", damaged)
    if not result["actions"]:
        hint = "" if result["since"] else " With --since, tool calls that met no gate are read too."
        return nonempty(
            Section("Backtest", [f"No action is on record in the period.{hint}"]), left_out
        )
    bands = [
        (band, f"{number:,}", f"{result['bands'].get(band, 0):,}")
        for band, number in result["recorded"].items()
        if number or band in result["bands"]
    ]
    rules = [
        (
            visible(one["rule"] or "(none)"),
            one["band"],
            f"{one['actions']:,}",
            visible(one["why"] or ""),
        )
        for one in result["rules"]
    ]
    width = 4 if any(why for *_, why in rules) else 3
    changed = _grouped(result["changed"], lambda one: (_terms(one["was"]), _terms(one["now"])))
    unjudged = _grouped(result["not_judged"], lambda one: (visible(one["needs"]),))
    unproven = ("actions", "name", "needed, and erased or unproven", "the first")
    return nonempty(
        Section("Backtest", [*_about(result), Table(("band", "recorded", "would be"), bands)]),
        Section(
            "By rule",
            [Table(("rule", "band", "actions", "why")[:width], [r[:width] for r in rules])],
        ),
        Section(
            f"Changed: {len(result['changed']):,}",
            [table_or("None.", ("actions", "name", "was", "would be", "the first"), changed)],
        ),
        Section("Signatures", list(_signatures(result))),
        Section(
            f"Not judged: {len(result['not_judged']):,}",
            [Table(unproven, unjudged)] * bool(unjudged),
        ),
        left_out,
        Section("Warnings", [*map(visible, result["warnings"])]),
    )


def _about(result: Json) -> Iterator[str]:
    period = f"from {times.shown(result['first'])} to {times.shown(result['last'])}"
    yield f"{count(result['actions'], 'action')}, {period}."
    if calls := result["tool_calls"]:
        yield f"That includes {count(calls, 'tool call')} that met no gate."
    if result["observe_ignored"]:
        yield "The policy has observe on. This is what it would do without."


def _signatures(result: Json) -> Iterator[Block]:
    rows = []
    for label, own in ((label, result[key]) for key, label in _WORKLOADS.items() if result[key]):
        busiest = f"{own['on_busiest_day']:,} on {own['busiest_day']}" if own["total"] else ""
        rows.append((label, f"{own['total']:,}", f"{own['per_day']:,g}", busiest))
    yield Table(("", "in all", "a day", "busiest day"), rows)
    if result["limited"] and result["bands"]["halt"]:
        yield f"{_ASSUMED} {_SLOW}" if result["slow_signatures"] else _ASSUMED


def _terms(terms: Json) -> str:
    who = f" for {terms['quorum']} of {listed(terms['roles'], 'or')}" if terms["roles"] else ""
    rule = "" if terms["band"] == "ungated" else f" ({terms['rule'] or 'no rule'})"
    return visible(f"{terms['band']}{who}{rule}")


def _grouped(items: Sequence[Json], cells: Callable[[Json], tuple[str, ...]]) -> list[list[str]]:
    """A line for each name and `cells`, with how many there are and where to find the first."""
    numbers: Counter[tuple[str, ...]] = Counter()
    first: dict[tuple[str, ...], Json] = {}
    for one in items:
        numbers[key := (visible(one["name"]), *cells(one))] += 1
        first.setdefault(key, one)
    return [[f"{number:,}", *key, _where(first[key])] for key, number in numbers.most_common()]


def _where(one: Json) -> str:
    if one["request"]:
        return f"request {one['request'][:8]}"
    return f"thread {visible(one['thread'])}, row {one['seq']}"
