"""Replaying all that a graph ran in a period. No failure reaches another replay."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeAlias

from langgraph_evidence.approval.show import count, visible
from langgraph_evidence.compat import Unsupported
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import ERASED
from langgraph_evidence.render import display
from langgraph_evidence.render.blocks import Section, Table, nonempty, table_or
from langgraph_evidence.replay import inputs, running
from langgraph_evidence.replay.manifest import Options
from langgraph_evidence.replay.matching import UNREACHED
from langgraph_evidence.replay.result import Note, Replay
from langgraph_evidence.runs.plan import Plan, Wait
from langgraph_evidence.runs.redact import describe
from langgraph_evidence.staging import staged
from langgraph_evidence.store.cipher import NeedsKey

Progress: TypeAlias = Callable[[int, int], None]
_STATUSES = {
    "same": "the same",
    "changed": "changed",
    "failed": "could not be compared",
    "empty": "with nothing to compare",
    "planned": "planned",
}
_LEFT_OUT = {
    "other_graph": "of other graphs",
    "erased": "erased",
    "idle": "in which nothing ran in the period",
}
_UNSEEN = (
    "request {} is in no stretch that can be replayed: it is on an abandoned branch, or in the "
    "step that a Command edited"
)
_UNWRITTEN = "a compared key was written in a step that a Command edited, which is not replayed"
_UNCALLED = "this model call is in the step that a Command edited, which cannot be replayed"


class Outcome(NamedTuple):
    """What came of replaying one stretch of a thread."""

    thread: str
    row: int | None
    """Where it starts, which `replay` takes as `at`. None if the whole thread is not replayed."""
    status: str
    notes: Sequence[Note] = ()
    """What changed, or why it could not be compared."""
    manifest: str | None = None


@dataclass(frozen=True)
class Replays:
    """True only if something was compared, nothing changed and nothing failed."""

    outcomes: Sequence[Outcome]
    left_out: dict[str, list[str]]
    """The ids of the threads, for each reason."""
    passed: bool | None
    summary: str

    def __bool__(self) -> bool:
        return self.passed is True

    def _repr_html_(self) -> str:
        return display.html(sections(self))


def run(
    options: Options,
    period: tuple[str | None, str | None],
    threads: Collection[str] | None,
    progress: Progress | None,
) -> Plan[Replays]:
    """`options` are those of every replay, and their `manifest` is a new folder."""

    def read() -> inputs.Found:
        return inputs.find(options.ledger._session, options.graph, *period, threads)

    if isinstance(threads, str):
        raise EvidenceError("threads must be a list of ids")
    if options.same == "decisions" and options.policy is None:
        raise EvidenceError(running.NO_POLICY)
    running.check(options)
    found: inputs.Found = yield Wait(read, lambda: asyncio.to_thread(read))
    with staged(options.manifest) as draft:
        draft.mkdir(mode=0o700)
    outcomes = [_failure(thread, None, why) for thread, why in found.refused]
    unseen = dict(found.requests)
    for done, start in enumerate(found.starts):
        if progress:
            progress(done, len(found.starts))
        thread, row = start.thread, start.row
        path = Path(options.manifest).expanduser() / f"{done + 1}.json"
        mode = "checkpoint_resume" if options.graph and not start.is_input else options.mode
        try:
            result = yield from running.replay(
                replace(options, thread=thread, mode=mode, at=row, manifest=path)
            )
        except (Unsupported, NeedsKey):  # These would fail every other replay too.
            raise
        except Exception as error:
            why = str(error) if isinstance(error, EvidenceError) else describe(error)
            outcomes.append(_failure(thread, row, why))
        else:
            outcomes.append(Outcome(thread, row, *_judge(options, result), str(path)))
            for action in result.manifest["recorded"]["actions"]:
                unseen.pop((thread, action["request"]), None)
    if progress:
        progress(len(found.starts), len(found.starts))
    raised = {one.thread for one in outcomes if one.manifest is None}  # These have failed already.
    outcomes += (
        _failure(thread, row, _UNSEEN.format(id[:8]))
        for (thread, id), row in unseen.items()
        if thread not in raised
    )
    outcomes += (_failure(thread, row, _UNCALLED) for thread, row in found.model_calls)
    compared = () if isinstance(options.same, str) else options.same or ()
    for thread, row, keys in found.writes:
        outcomes += [_failure(thread, row, _UNWRITTEN)] * (not keys.isdisjoint(compared))
    numbers = Counter(one.status for one in outcomes)
    passed = bool(numbers["same"]) and not (numbers["changed"] or numbers["failed"])
    left_out = {why: found.left_out[why] for why in _LEFT_OUT}
    summary = " ".join(_summary(outcomes, left_out))
    return Replays(outcomes, left_out, None if options.plan else passed, summary)


def _failure(thread: str, row: int | None, why: str) -> Outcome:
    return Outcome(thread, row, "failed", [Note("error", "", visible(why))])


def _judge(options: Options, result: Replay) -> tuple[str, list[Note]]:
    """What a replay did not get to is not known to have changed."""
    if result.passed is not False:
        return "same" if result.passed else "planned", []
    notes = result.discrepancies
    stops = [one for one in notes if one.kind in ("stop", "error", "erased")]
    unset = (running.UNRECORDED, running.UNWRITTEN)  # A stretch may end before a key is set.
    changes = [one for one in running.failing(options, notes) if one.detail not in unset]
    erased = result.manifest["erased"] or [one.place for one in changes if ERASED in one.detail]
    if erased and options.mode != "inspect":  # Any other note could quote what was erased.
        return "failed", [
            Note("erased", path, "was erased, and is not compared") for path in erased
        ]
    if options.keys and stops:
        changes = []
    unknown = [one for one in changes if one.detail.endswith(UNREACHED)]
    if changes := [one for one in changes if one not in unknown]:
        return "changed", changes
    return ("failed", stops or unknown) if stops or unknown else ("empty", [])


def _summary(outcomes: Sequence[Outcome], left_out: dict[str, list[str]]) -> Iterator[str]:
    numbers, threads = Counter(one.status for one in outcomes), {one.thread for one in outcomes}
    parts = ", ".join(f"{numbers[key]:,} {said}" for key, said in _STATUSES.items() if numbers[key])
    if outcomes:
        yield f"{count(len(outcomes), 'replay')} in {count(len(threads), 'thread')}: {parts}."
    else:
        yield "There is nothing to replay in the period."
    sizes = {_LEFT_OUT[why]: len(ids) for why, ids in left_out.items() if ids}
    if said := [f"{count(size, 'thread')} {why}" for why, size in sizes.items()]:
        yield f"Left out: {', '.join(said)}."


def sections(result: Replays) -> list[Section]:
    def rows(status: str) -> list[tuple[str, ...]]:
        return [
            (visible(one.thread), str(one.row or ""), visible(place), detail.replace("\n", " "))
            for one in result.outcomes
            if one.status == status
            for _, place, detail in one.notes
        ]

    changed, failed = rows("changed"), rows("failed")
    verdict = {True: "Passed", False: "Failed", None: "Not checked"}[result.passed]
    table = table_or("None.", ("Thread", "Row", "Where", "What"), changed)
    return nonempty(
        Section("Changed", [table] * (result.passed is not None)),
        Section("Not compared", [Table(("Thread", "Row", "Where", "Why"), failed)] * bool(failed)),
        Section(verdict, [result.summary]),
    )
