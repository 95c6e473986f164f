"""The stretch of a thread that a replay is held against, read from a log whose chain holds.

It starts at one checkpoint and runs through pauses and resumes, up to the next input or manual
edit. What a person changed by hand is never made again: a replay can start after it instead.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from langgraph_evidence import compat
from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.request import is_payload
from langgraph_evidence.approval.show import label
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history.state import Point
from langgraph_evidence.ledger import Ledger
from langgraph_evidence.record import channels, unproven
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
    case: Case
    sections: dict[str, Json]

    @property
    def result(self) -> tuple[Row, str] | None:
        """The row and the field with what the caller was given: a result, or a tool's error."""
        row = self.case.result
        for name in ("returned", "reported"):
            if row and name in row.fields:
                return row, name
        return None


def place_of(task: str) -> str:
    """A task's namespace without its ids, which no two runs share: `research/model`."""
    return "/".join(part.partition(":")[0] for part in task.split("|"))


def _id(row: Row) -> str:
    return str(row.fields["checkpoint"])


class Recording:
    def __init__(self, ledger: Ledger, thread: str, at: Point, from_input: bool) -> None:
        self.thread, session = thread, ledger._session
        point = ledger.state_at(thread, at)
        rows = session.read(read.all_rows(thread))  # First: the thread may grow meanwhile.
        try:
            self.values = session.read(
                one_thread.check_record(session.log, thread, Counter())
            ).values
        except Broken as broken:
            raise EvidenceError(
                f"the log of thread {thread!r} is broken ({broken.message}); run verify"
            ) from None
        self.rows = rows
        self.projection = Projection(self.values.exact)
        self._runs = {row.fields["run"]: row for row in self._of("run")}
        self._saved = {_id(row): row for row in self._of("checkpoint") if "ns" not in row.fields}
        if not self._saved or (at is not None and point["config"] is None):
            raise EvidenceError(f"thread {thread!r} has no checkpoint there; `log` lists them")
        for row in self.rows:  # The evidence outlives the stock tables.
            if row.kind not in ("deleted", "pruned"):
                self.projection.apply(row)
        named = max(self._saved)
        if at is not None:
            where = point["config"]["configurable"]
            named = where.get("checkpoint_map", {}).get("", where["checkpoint_id"])
        if named not in self._saved:
            raise EvidenceError(f"checkpoint {named} of the root graph was never saved")
        line = self.ancestors(self._saved[named])
        self.start = self._input_of(line) if from_input else line[-1]
        if self.values.legible.top(self.start.fields["data"]) == ERASED:
            raise EvidenceError(f"thread {thread!r} was erased, so nothing is left to replay")
        self.state = ledger.state_at(thread, self.start.seq)
        self._follow({_id(row) for row in line})

    def _of(self, *kinds: str) -> list[Row]:
        return [row for row in self.rows if row.kind in kinds]

    def ancestors(self, row: Row) -> list[Row]:
        """The root checkpoints that lead to this one, and then itself."""
        line = [row]
        while parent := self._saved.get(line[-1].fields.get("parent", "")):
            line.append(parent)
        return line[::-1]

    def _opened_by(self, row: Row) -> Row | None:
        """The run whose first saved checkpoint this is."""
        parent, run = self._saved.get(row.fields.get("parent", "")), row.fields.get("run")
        return None if parent and parent.fields.get("run") == run else self._runs.get(run)

    def _input_of(self, line: list[Row]) -> Row:
        for row in reversed(line):
            if row.fields.get("source") == "input":
                return row
            if (run := self._opened_by(row)) and run.fields["given"] == "input":
                break
        raise EvidenceError(
            f"the input of this run of thread {self.thread!r} is not on record, as with "
            'durability="exit" or a thread older than the log; resume or inspect from a checkpoint'
        )

    def _break(self, row: Row) -> Row | None:
        """The row at which someone stepped in to bring this checkpoint or write about."""
        if row.fields.get("source") == "update":
            return row
        if row.kind == "checkpoint":
            run = self._opened_by(row)
            return (
                run if run and (run.fields["given"] == "input" or "edits" in run.fields) else None
            )
        run = self._runs.get(row.fields.get("run"))
        return (
            run
            if run and "edits" in run.fields and row.fields["task"] == channels.NULL_TASK
            else None
        )

    def _follow(self, preferred: set[str]) -> None:
        children, writes = defaultdict(list), defaultdict(list)
        for row in self._saved.values():
            children[row.fields.get("parent")].append(row)
        for row in self.rows:
            if "writes" in row.fields and "ns" not in row.fields:
                writes[_id(row)].append(row)
        self.chain, self._writes = [self.start], []
        while True:
            here = _id(self.chain[-1])
            edited = any(map(self._break, writes[here]))
            onward = [row for row in children[here] if not (edited or self._break(row))]
            if not onward:
                break
            self.chain.append(max(onward, key=lambda row: (_id(row) in preferred, row.seq)))
            if self.chain[-1].fields.get("source") != "fork":  # Or they are another branch's.
                self._writes += writes[here]
        breaks = filter(None, map(self._break, children[here] + writes[here]))
        self.until = min(breaks, key=lambda row: row.seq, default=None)
        self._limit = self.until.seq if self.until else self.rows[-1].seq + 1
        last = [row for row in writes[here] if row.seq < self._limit]
        self.end, self.end_began = self.chain[-1], bool(last)
        self._writes = sorted(self._writes + last, key=lambda row: row.seq)
        self._tasks = {row.fields["task"] for row in self._writes}
        ids = {row.fields.get("run") for row in self.chain[1:] + self._writes}
        self.runs = [run for id, run in self._runs.items() if id in ids]
        # Such a run saves nothing of the tasks in its middle, and is never entered there.
        self._whole = {r.fields["run"] for r in self.runs if r.fields["durability"] == "exit"}
        self._whole.discard(self.start.fields.get("run"))

    def _inside(self, row: Row) -> bool:
        task = row.fields.get("task", "").partition("|")[0].rpartition(":")[2]
        return row.seq < self._limit and (
            task in self._tasks or row.fields.get("run") in self._whole
        )

    @property
    def supersteps(self) -> int:
        loops = [row for row in self.chain[1:] if row.fields.get("source") == "loop"]
        return sum(1 + row.fields.get("unsaved", 0) for row in loops)

    def steps(self) -> list[str] | None:
        """The root graph's nodes that ran. None if that is not known."""
        # The path of a `@task` holds that of the node which called it.
        own = [row for row in self._writes if row.fields.get("path", "").count("__pregel_") == 1]
        named = {row.fields["task"]: row.node for row in own}
        nodes = [node for node in named.values() if node and node != "__start__"]
        return None if self._whole else nodes

    def model_calls(self) -> list[Row]:
        """A task that paused ran again from its top, and only its last run shaped the state."""
        rows = [row for row in self._of("model") if self._inside(row)]
        last = {row.fields.get("task"): row.fields["run"] for row in rows}
        rows = [row for row in rows if last[row.fields.get("task")] == row.fields["run"]]
        return sorted(rows, key=lambda row: row.fields.get("started", row.time))

    def actions(self) -> list[Action]:
        about = defaultdict(list)
        for row in self.rows:
            if row.request and row.seq < self._limit:
                about[row.request].append(row)
        cases = [Case.of(rows) for rows in about.values() if any(map(self._inside, rows))]
        return [
            Action(case, dict(request_from(case, self.values).sections))
            for case in cases
            if case.used or case.status != "replaced"
        ]

    def answering(self) -> list[Row]:
        """The runs that brought an answer which was no receipt."""
        return [run for run in self.runs if "answer" in run.fields]

    def answers(self, serde: Any) -> list[tuple[str, Any, list[Any]]]:
        """The root node, the question and the answer, if any, of each plain `interrupt()`."""
        waiting: dict[str, list[tuple[str, Any]]] = {}
        found: dict[str, tuple[str, Any, list[Any]]] = {}
        for row in sorted(self._writes + self.answering(), key=lambda row: row.seq):
            if row.kind == "pause":
                position = [to for _, to in row.fields["writes"]].index(channels.INTERRUPT)
                asked = self.load(serde, self.values.exact.top(row.fields["data"])[position])
                plain = [one for one in asked if not is_payload(one.value)]
                waiting[row.fields["task"]] = [(row.node or "", one) for one in plain]
                for one in plain:
                    found.setdefault(one.id, (row.node or "", one.value, []))
            elif row.kind == "write":
                waiting.pop(row.fields["task"], None)
            elif row.kind == "run" and not self.erased_in(row, "answer"):
                given = self.load(serde, row.fields["answer"])
                for node, one in (item for items in waiting.values() for item in items):
                    if not compat.is_resume_map(given):
                        found[one.id] = node, one.value, [given]
                    elif one.id in given:
                        found[one.id] = node, one.value, [given[one.id]]
        return list(found.values())

    def load(self, serde: Any, node: Json) -> Any:
        return serde.loads_typed(self.values.exact.typed(node))

    def erased_in(self, row: Row, *names: str) -> list[str]:
        if not self.values.erased:
            return []
        content = {name: self.values.marking.read(row.fields.get(name)) for name in names}
        return [f"row {row.seq} ({row.kind}): {path}" for path in _erased(content)]

    def erased_at_start(self) -> list[str]:
        parts = {"input": "input", "state": "values", "history": "unreduced"}
        state = unproven.marked(self.state)
        content = {name: state[key] for name, key in parts.items()}
        return list(_erased(content)) if self.values.erased else []

    def erased_later(self) -> list[str]:
        rows = self.model_calls() + self.answering()
        rows += [action.case.result for action in self.actions() if action.case.result]
        names = ("system", "messages", "reply", "answer", "returned", "reported")
        found = [path for row in rows for path in self.erased_in(row, *names)]
        for action in self.actions() if self.values.erased else ():
            paths = _erased({"action": action.sections["action"]})
            found += [f"row {action.case.opened.seq} (request): {path}" for path in paths]
        return found


def _erased(content: Json) -> Iterator[str]:
    """What stands in an erased value's place is unproven, also if it does not say so itself."""
    leaves = list(blocks.walk(content, ()))
    paths = [path for path, leaf in leaves if ERASED in str(leaf) or ERASED in str(path[-1])]
    return map(label, paths or [path for path, leaf in leaves if unproven.holds(leaf)])
