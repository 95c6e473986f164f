"""How often and how quickly people approve, which shows where signing has become a habit."""

from __future__ import annotations

from collections import defaultdict
from datetime import datetime
from statistics import median
from typing import NamedTuple, cast

from langgraph_evidence.record import kinds, times
from langgraph_evidence.store import requests
from langgraph_evidence.store.ops import Op

SAMPLE = 5_000  # Only the newest requests count, so that a long record is no slower.
QUICK_SECONDS, HABIT_SIGNATURES, HABIT_RATE = 30, 20, 0.98


class Rate(NamedTuple):
    name: str
    signatures: int
    approved: float
    seconds: float
    """The median, from the request to the filing of the receipt."""
    quick: float

    @property
    def habit(self) -> bool:
        return self.signatures >= HABIT_SIGNATURES and self.approved >= HABIT_RATE


class Rates(NamedTuple):
    requests: int
    tables: dict[str, list[Rate]]
    """One by `approver`, and one by `rule`."""


def since(when: times.When | None) -> Op[Rates]:
    signatures = yield from requests.signatures(times.span(when, None)[0], SAMPLE)
    groups: dict[tuple[str, str], list[tuple[bool, float]]] = defaultdict(list)
    for signature in signatures:
        receipt = cast(kinds.Receipt, signature.receipt)
        wait = datetime.fromisoformat(receipt.time) - datetime.fromisoformat(signature.asked)
        for key in (("approver", receipt.approver), ("rule", signature.rule)):
            groups[key].append((receipt.statement["verdict"] == "approve", wait.total_seconds()))
    tables: dict[str, list[Rate]] = defaultdict(list)
    for (table, name), group in sorted(groups.items()):
        approvals, waits = zip(*group, strict=True)
        total, quick = len(group), sum(wait < QUICK_SECONDS for wait in waits)
        tables[table] += [Rate(name, total, sum(approvals) / total, median(waits), quick / total)]
    return Rates(len({signature.receipt.request for signature in signatures}), tables)
