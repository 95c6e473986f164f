"""Keeping a gate's stop, which is a pause or an order to stand down, from getting lost.

A stop travels as an exception, and any code on its way can catch it. So each run notes its stops. A
stop is raised again when its task would end without it, and when something starts in the gate's
place, such as a fallback. Work that was running concurrently with the gate goes on.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from langgraph.errors import GraphBubbleUp, GraphDrained, GraphInterrupt, ParentCommand

from langgraph_evidence import compat
from langgraph_evidence.errors import GateError, ReceiptRefused
from langgraph_evidence.runs.execution import Execution

# These packages catch an exception only to pass it on.
_FRAMEWORKS = ("asyncio", "concurrent", "langchain_core", "langgraph", "langgraph_evidence")


class Pause(GraphInterrupt):
    """Its text leaves the payload out, because error handlers show that text to a model."""

    def __str__(self) -> str:
        return "paused at a gate"

    def __repr__(self) -> str:
        return f"GraphInterrupt({str(self)!r})"  # Tracers know a pause by this name.


class StandDown(ReceiptRefused, GraphBubbleUp):
    """Ends a run that must not go on. LangGraph neither stores nor retries a bubble-up."""


class CannotPause(GateError, GraphBubbleUp):
    """Fails a run. LangGraph gives a bubble-up to no retry policy and to no error handler."""


@dataclass(eq=False)
class Stop:
    error: GraphBubbleUp
    gate: str
    execution: Execution
    occurrence: object
    """Equal for a call that is tried again in the same execution."""
    drop_writes: Callable[[], None]
    """Discards what the outermost task around the gate has written."""
    mark: object = field(default_factory=object)
    """Stands for this stop in contexts, which can outlive the run and must not keep it alive."""


class Stops:
    """One run's stops, each noted for its task and for the tasks that it is nested in."""

    def __init__(self) -> None:
        self.lost: GraphBubbleUp | None = None
        """What the run must fail with, because a stop came when its task had finished."""
        self._lock = threading.RLock()
        self._within: dict[Execution, dict[object, Stop]] = {}  # Nested stops too, by their marks.
        self._own: dict[tuple[Execution, object], Stop] = {}  # By execution and occurrence.
        self._by_path: dict[tuple[Execution | None, object], Execution] = {}
        self._from_tasks: dict[Execution, list[BaseException]] = defaultdict(list)

    def add(self, stop: Stop) -> object:
        """Returns the stop's mark."""
        _hide_payload(stop.error)
        with self._lock:
            if earlier := self._own.get((stop.execution, stop.occurrence)):
                stop.mark = earlier.mark
            self._own[stop.execution, stop.occurrence] = stop
            for execution in stop.execution.outwards():
                self._within.setdefault(execution, {})[stop.mark] = stop
                self._by_path[execution.outer, execution.path] = execution
                if execution.ended == "finished":
                    self.lost = self.lost or _too_late(stop, execution)
        return stop.mark

    def answered(self, execution: Execution, occurrence: object) -> None:
        """A call that had stopped was tried again, and this time its gate answered."""
        with self._lock:
            if stop := self._own.get((execution, occurrence)):
                self._forget(stop)

    def _forget(self, stop: Stop) -> None:
        del self._own[stop.execution, stop.occurrence]
        for execution in stop.execution.outwards():
            del self._within[execution][stop.mark]

    def _of(self, execution: Execution | None) -> list[Stop]:
        if execution not in self._within:
            return []
        with self._lock:
            return list(self._within[execution].values())

    def holds(self, execution: Execution | None) -> bool:
        return execution is not None and bool(self._within.get(execution))

    def task_starts(self, execution: Execution) -> None:
        """Forget a retried task's stops, and refuse an error handler that would go round a gate."""
        if not self._within:
            return
        with self._lock:
            earlier = self._by_path.get((execution.outer, execution.path))
            for stop in self._of(earlier) if earlier and earlier.ns == execution.ns else ():
                self._forget(stop)
            failed = self._by_path.get((execution.outer, compat.handled_path(execution.path)))
            if failed and failed.ended == "failed" and (stops := self._of(failed)):
                stop = stops[0]
                if isinstance(stop.error, GraphInterrupt):
                    stop.error = CannotPause(
                        f"gate {stop.gate!r} paused while something else in node {failed.node!r} "
                        "failed, and the node's error handler would go on without it. This action "
                        "did not run. Running the thread again runs the handler, and withdraws the "
                        "request; move the gated call to a node without the call that failed"
                    )
                raise stop.error

    def check(
        self,
        execution: Execution,
        marks: tuple[object, ...],
        falls_back: bool,
        occurrence: object = None,
    ) -> None:
        """Raise the stop again if the code that starts now follows it, and is not concurrent.

        `marks` are the stops in that code's context. The gate call that stopped may itself be tried
        again, which `occurrence` tells.
        """
        with self._lock:
            within = self._within.get(execution, {})
            again = self._own.get((execution, occurrence))
            after = any(mark in within for mark in marks)
            # A `@task` leaves no mark in its caller's context.
            from_tasks = () if execution.ended else self._from_tasks.get(execution, ())
            after = after or any(map(_reached_application, from_tasks))
            if within and not again and (after or falls_back):
                raise _to_raise_again(self._of(execution))

    def carried(self, execution: Execution | None, error: BaseException) -> object:
        """The mark of a stop, if `error` is on its way out of `execution` because of one."""
        if not (self.holds(execution) and _comes_of_a_stop(error)):
            return None
        _hide_payload(error)  # A subgraph gathers its pauses in a new exception.
        with self._lock:
            return next(reversed(self._within.get(execution, {})), None)  # type: ignore[arg-type]

    def task_ends(self, execution: Execution, error: BaseException | None) -> BaseException | None:
        """What the task must end with. That is `error`, unless a stop would be lost by it."""
        with self._lock:
            if stops := self._of(execution):
                error = _error_to_end_with(stops, error)
                if execution.outer is None and isinstance(error, GraphBubbleUp):
                    stops[0].drop_writes()
                elif (
                    execution.outer
                    and isinstance(error, GraphBubbleUp)
                    and compat.is_task_call(execution.path)
                ):
                    self._from_tasks[execution.outer].append(error)
            finished = error is None or isinstance(error, ParentCommand)
            paused = isinstance(error, GraphInterrupt | GraphDrained)
            execution.ended = "finished" if finished else "paused" if paused else "failed"
        return error


def caught_by_fallbacks(error: BaseException) -> bool:
    return _module_reached(error) == compat.FALLBACKS_MODULE


def _error_to_end_with(stops: list[Stop], error: BaseException | None) -> BaseException:
    again = _to_raise_again(stops)
    if error is None or isinstance(error, ParentCommand):
        return again
    if isinstance(error, GraphInterrupt | GraphDrained):
        return error if isinstance(again, GraphInterrupt) else again
    if isinstance(error, GraphBubbleUp) or not isinstance(error, Exception):
        return error
    # A failure that has nothing to do with the gate is not hidden. The request still waits.
    from_stop = _comes_of_a_stop(error) or any(_caught(stop.error) for stop in stops)
    return again if from_stop else error


def _to_raise_again(stops: list[Stop]) -> GraphBubbleUp:
    for stop in stops:
        if not isinstance(stop.error, GraphInterrupt):
            return stop.error
    return Pause(tuple({one.id: one for stop in stops for one in stop.error.args[0]}.values()))


def _too_late(stop: Stop, finished: Execution) -> GraphBubbleUp:
    return CannotPause(
        f"gate {stop.gate!r} stopped after {finished.node!r} had finished without waiting for it, "
        "so no signature can make it go on. This action did not run. Wait for the result of "
        "every task that has a gate"
    )


def _hide_payload(error: BaseException) -> None:
    if type(error) is GraphInterrupt:
        error.__class__ = Pause


def _comes_of_a_stop(error: BaseException) -> bool:
    """True of a stop, of an error raised while handling one, and of a group of those."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(_comes_of_a_stop, error.exceptions))
    return any(
        isinstance(one, GraphBubbleUp) and not isinstance(one, ParentCommand)
        for one in _causes(error)
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _module_reached(error: BaseException) -> str:
    """The module of the outermost function that `error` has got to."""
    return error.__traceback__.tb_frame.f_globals.get("__name__", "") if error.__traceback__ else ""


def _reached_application(error: BaseException) -> bool:
    """Whether the error has got to the application's own code or fallbacks, and no further."""
    package = _module_reached(error).partition(".")[0]
    return bool(package and package not in _FRAMEWORKS) or caught_by_fallbacks(error)


def _caught(error: BaseException) -> bool:
    """Whether the application's function that the error got to went on afterwards."""
    reached = error.__traceback__
    went_on = reached is not None and reached.tb_frame.f_lasti != reached.tb_lasti
    return caught_by_fallbacks(error) or (went_on and _reached_application(error))
