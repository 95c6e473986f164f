"""The stretch of a thread that a replay is compared with, read from a log whose chain is intact.

It starts at one checkpoint and runs through pauses and resumes, up to the next input or manual
edit. What a person changed by hand is never made again: a replay can start after it instead.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from langgraph_evidence import compat
from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.request import is_payload
from langgraph_evidence.approval.rule import Match
from langgraph_evidence.approval.show import label
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history.branches import BranchTree, root_checkpoints, root_writes
from langgraph_evidence.history.events import Rows
from langgraph_evidence.history.state import Point
from langgraph_evidence.ledger import Ledger
from langgraph_evidence.record import channels, kinds, unproven
from langgraph_evidence.record.canonical import ERASED, Json
from langgraph_evidence.record.rows import Row
from langgraph_evidence.record.state import Projection
from langgraph_evidence.render import blocks
from langgraph_evidence.requests.fields import request_from
from langgraph_evidence.store import read
from langgraph_evidence.verify import one_thread
from langgraph_evidence.verify.report import Broken


@dataclass(eq=False)
class Action:
    """A recorded request, with its action, context and alternatives."""

    case: Case
    sections: dict[str, Json]
    over: list[Match]
    """The rules that it would have got, but for their limits."""

    @property
    def limits_used(self) -> list[str]:
        """What the gate said of those limits."""
        history = self.sections["history"]
        events = (one for one in history if isinstance(one, dict))
        return [str(one.get("detail")) for one in events if one.get("what") == "over_limit"]

    @property
    def result(self) -> tuple[kinds.Result, str] | None:
        """The row and the field with what the caller was given: a result, or a tool's error."""
        row = self.case.result
        if row is None or not (row.returned or row.reported):
            return None
        return row, "returned" if row.returned else "reported"


def place_of(task: str | None) -> str:
    """A task's namespace without the ids, which differ in every run: `research/model`."""
    return "/".join(channels.nodes_in(task or ""))


class Recording:
    def __init__(self, ledger: Ledger, thread: str, at: Point, from_input: bool) -> None:
        self.thread, session = thread, ledger._session
        point = ledger.state_at(thread, at)
        # Read the rows before the check, so that it covers them even if the thread grows.
        rows = session.read(read.all_rows(thread))
        try:
            checked = session.read(one_thread.check_record(session.log, thread, Counter()))
        except Broken as broken:
            if session.read(read.sound_values(session.cipher, thread)).doubted:
                what = f"the export withholds values of thread {thread!r}"
                raise EvidenceError(f"{what}; replay it from the database") from None
            raise EvidenceError(
                f"the log of thread {thread!r} is broken ({broken.message}); run verify"
            ) from None
        self.values = checked.values
        self._rows, self.tree = Rows(rows), BranchTree(root_checkpoints(rows))
        logged = {row.policy for row in self._rows.of_kind(kinds.Request)}
        self._policies = {digest: session.read(read.policy(digest)) for digest in logged}
        self._runs: dict[str | None, kinds.Run] = {r.run: r for r in self._rows.of_kind(kinds.Run)}
        if not self.tree.by_id or (at is not None and point["config"] is None):
            raise EvidenceError(f"thread {thread!r} has no checkpoint there; `log` lists them")
        self.projection = Projection(self.values.exact)
        for row in rows:
            # What was removed from LangGraph's tables can still be replayed from the log.
            if row.kind not in ("deleted", "pruned"):
                self.projection.apply(row)
        named = max(self.tree.by_id)
        if at is not None:
            where = point["config"]["configurable"]
            named = where.get(channels.CHECKPOINT_MAP, {}).get("", where["checkpoint_id"])
        if named not in self.tree.by_id:
            raise EvidenceError(f"checkpoint {named} of the root graph was never saved")
        path = self.tree.path_to(self.tree.by_id[named])
        self.start = self._input_of(path) if from_input else path[-1]
        if self.values.legible.top(self.start.data) == ERASED:
            raise EvidenceError(f"thread {thread!r} was erased, so nothing is left to replay")
        self.state = ledger.state_at(thread, self.start.seq)
        self._follow(rows, {row.checkpoint for row in path})

    def _opened_by(self, row: kinds.Checkpoint) -> kinds.Run | None:
        """The run whose first saved checkpoint this is."""
        parent = self.tree.parent(row)
        return None if parent and parent.run == row.run else self._runs.get(row.run)

    def _input_of(self, path: list[kinds.Checkpoint]) -> kinds.Checkpoint:
        for row in reversed(path):
            if row.source == "input":
                return row
            if (run := self._opened_by(row)) and run.given == "input":
                break
        raise EvidenceError(
            f"the input of this run of thread {self.thread!r} is not on record, as with "
            'durability="exit" or a thread older than the log; resume or inspect from a checkpoint'
        )

    def _intervention(self, row: kinds.Checkpoint | kinds.TaskWrites) -> Row | None:
        """The row of the new input or the manual edit that caused this checkpoint or write."""
        if isinstance(row, kinds.TaskWrites):
            run = self._runs.get(row.run)
            return run if run and run.edits and row.task == channels.NULL_TASK else None
        if row.source == "update":
            return row
        run = self._opened_by(row)
        return run if run and (run.given == "input" or run.edits) else None

    def _follow(self, rows: list[Row], preferred: set[str]) -> None:
        """Walk from the start to the end. At a fork, take a preferred child, or else the newest."""
        writes, self.end, self.supersteps = root_writes(rows), self.start, 0
        followed: list[kinds.Checkpoint] = []
        self._writes: list[kinds.TaskWrites] = []
        while True:
            children, here = self.tree.children(self.end), writes[self.end.checkpoint]
            onward = [row for row in children if not self._intervention(row)]
            if not onward or any(map(self._intervention, here)):
                break
            self.end = max(onward, key=lambda row: (row.checkpoint in preferred, row.seq))
            followed.append(self.end)
            self.supersteps += 1 + self.end.unsaved if self.end.source == "loop" else 0
            if self.end.source != "fork":  # The writes before a fork belong to the other branch.
                self._writes += here
        interventions = [*map(self._intervention, children), *map(self._intervention, here)]
        self.until = min(filter(None, interventions), key=lambda row: row.seq, default=None)
        self._limit = self.until.seq if self.until else rows[-1].seq + 1
        # `update_state` leaves writes here too, outside any run.
        last = [row for row in here if row.seq < self._limit and (row.run or row.adopted)]
        self.end_began = bool(last)
        """Whether a task had started at the last checkpoint."""
        self._writes = sorted(self._writes + last, key=lambda row: row.seq)
        self._tasks = {row.task for row in self._writes}
        ids = {row.run for row in (*followed, *self._writes)}
        self.runs = [run for id, run in self._runs.items() if id in ids]
        self.answering = [run for run in self.runs if run.answer]
        """The runs that brought an answer other than a receipt."""
        # A run that saves only on exit logs no writes of its tasks, so all of its rows count.
        self._unsaved_runs = {run.run for run in self.runs if run.durability == "exit"}
        self._unsaved_runs -= {self.start.run}

    def _contains(self, row: Row) -> bool:
        task = row.task if isinstance(row, kinds.Model | kinds.Request | kinds.Bound) else None
        _, id = channels.root_task(task or "")
        return row.seq < self._limit and (id in self._tasks or row.run in self._unsaved_runs)

    @cached_property
    def nodes_run(self) -> list[str] | None:
        """The root graph's nodes that ran. None if that is not known."""
        by_task = {row.task: row.node for row in self._writes if channels.is_step_task(row.path)}
        nodes = [node for node in by_task.values() if node and node != channels.START]
        return None if self._unsaved_runs else nodes

    @cached_property
    def model_calls(self) -> list[kinds.Model]:
        """A task that paused ran again from its top, and only its last run shaped the state."""
        rows = list(filter(self._contains, self._rows.of_kind(kinds.Model)))
        last_run = {row.task: row.run for row in rows}
        rows = [row for row in rows if row.run == last_run[row.task]]
        return sorted(rows, key=lambda row: row.started or row.time)

    @cached_property
    def actions(self) -> list[Action]:
        about = ([r for r in rows if r.seq < self._limit] for rows in self._rows.requests.values())
        cases = [Case.of(rows) for rows in about if any(map(self._contains, rows))]
        return [self._action(case) for case in cases if case.used or case.status != "replaced"]

    def _action(self, case: Case) -> Action:
        header, sections = case.header, dict(request_from(case.as_proposed, self.values).sections)
        rules = self._policies[case.opened.policy].candidates(header.name, sections["action"])
        names = [rule.name for rule in rules]
        over = rules[: names.index(header.rule.name)] if header.rule.name in names else []
        return Action(case, sections, over)

    def signed_action(self, case: Case) -> Json:
        return request_from(case, self.values).sections["action"]

    def answers(self, serde: Any) -> list[tuple[str, Any, list[Any]]]:
        """The root node, the question and the answer, if any, of each plain `interrupt()`."""
        waiting: dict[str, list[tuple[str, Any]]] = {}
        found: dict[str, tuple[str, Any, list[Any]]] = {}
        for row in sorted([*self._writes, *self.answering], key=lambda row: row.seq):
            if isinstance(row, kinds.Pause):
                position = [channel for _, channel in row.writes].index(channels.INTERRUPT)
                asked = self.load(serde, self.values.exact.top(row.data)[position])
                plain = [one for one in asked if not is_payload(one.value)]
                waiting[row.task] = [(row.node or "", one) for one in plain]
                for one in plain:
                    found.setdefault(one.id, (row.node or "", one.value, []))
            elif isinstance(row, kinds.Write):
                waiting.pop(row.task, None)
            elif isinstance(row, kinds.Run) and not self.erased_in(row, "answer"):
                given = self.load(serde, row.answer)
                for node, one in (item for items in waiting.values() for item in items):
                    if not compat.is_resume_map(given):
                        found[one.id] = node, one.value, [given]
                    elif one.id in given:
                        found[one.id] = node, one.value, [given[one.id]]
        return list(found.values())

    def load(self, serde: Any, node: Json) -> Any:
        return serde.loads_typed(self.values.exact.typed(node))

    def erased_in(self, row: Row, *names: str) -> list[str]:
        """The erased parts of those of these fields that the row has."""
        if not self.values.erased:
            return []
        content = {name: self.values.marking.read(getattr(row, name, None)) for name in names}
        return [f"row {row.seq} ({row.kind}): {path}" for path in _erased_paths(content)]

    def erased_at_start(self) -> list[str]:
        parts = {"input": "input", "state": "values", "history": "unreduced"}
        state = unproven.marked(self.state)
        content = {name: state[key] for name, key in parts.items()}
        return list(_erased_paths(content)) if self.values.erased else []

    def erased_later(self) -> list[str]:
        rows: list[Row] = [*self.model_calls, *self.answering]
        rows += [action.case.result for action in self.actions if action.case.result]
        names = ("system", "messages", "reply", "answer", "returned", "reported")
        found = [path for row in rows for path in self.erased_in(row, *names)]
        for action in self.actions if self.values.erased else ():
            paths = _erased_paths({"action": action.sections["action"]})
            found += [f"row {action.case.opened.seq} (request): {path}" for path in paths]
        return found


def _erased_paths(content: Json) -> Iterator[str]:
    """The leaves that say they are erased or, if none does, those that an erasure put there."""
    leaves = list(blocks.walk(content, ()))
    paths = [path for path, leaf in leaves if ERASED in str(leaf) or ERASED in str(path[-1])]
    return map(label, paths or [path for path, leaf in leaves if unproven.holds(leaf)])
