"""Keeping a task's later calls in their places when a guarded function is not run again.

LangGraph numbers a task's `interrupt()`, `@task` and subgraph calls as they come, and finds their
saved answers by those numbers. A function that is skipped must still use up those that it drew.
Otherwise the next call gets its answer, and the last one looks new and runs a second time.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from langgraph_evidence import compat
from langgraph_evidence.runs.plan import setting

MAX_DRAWN = 1_000_000
_counting: ContextVar[tuple[Callable[[object], None], ...]] = ContextVar("drawn", default=())
_wrapping = threading.Lock()


class _ObservedCounter:
    """One of LangGraph's counters. Concurrent calls share it, and each counts its own draws."""

    def __init__(self, draw: Callable[[], int]) -> None:
        self._draw = draw

    def __call__(self) -> int:
        for count in _counting.get():
            count(self)
        return self._draw()


@contextmanager
def counting(configurable: Mapping[str, Any], drawn: Counter[str]) -> Iterator[None]:
    """Count into `drawn` the numbers that the code inside takes from this task's counters."""
    kinds: dict[object, str] = {}
    with _wrapping:
        for kind, counter in compat.counters(configurable).items():
            if not isinstance(counter, _ObservedCounter):
                compat.set_counter(configurable, kind, counter := _ObservedCounter(counter))
            kinds[counter] = kind

    def count(counter: object) -> None:
        if counter in kinds:
            drawn[kinds[counter]] += 1

    with setting(_counting, (*_counting.get(), count)):
        yield


def skip(configurable: Mapping[str, Any], drawn: Mapping[str, int]) -> None:
    """Use up the numbers that a function drew when it ran."""
    for kind, counter in compat.counters(configurable).items():
        numbers = [counter() for _ in range(min(drawn.get(kind, 0), MAX_DRAWN))]
        if numbers and kind == "interrupt":
            compat.pass_over_answers(configurable, numbers[-1] + 1)
