"""A thread's tool calls, each with the requests that it opened.

Rows name the tools, so an erasure hides none. A call with no row, as where capture was off or a
node runs plain functions, is known from the answer that its task wrote.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.request import walk
from langgraph_evidence.history.contract import Contract
from langgraph_evidence.history.explain import tool_name
from langgraph_evidence.history.link import tasks_of
from langgraph_evidence.history.steps import Step, StepTree, Task
from langgraph_evidence.record import channels, kinds
from langgraph_evidence.record.canonical import ERASED, Json
from langgraph_evidence.record.decode import MISSING
from langgraph_evidence.record.rows import Row
from langgraph_evidence.record.unproven import holds, plain

TOOLS, MESSAGES = "tools", "messages"
"""What `create_agent` calls the node that runs tools, and the key of the conversation."""
_AGENT_NODE = re.compile(r"model|tools|.+\.(before|after)_(agent|model)")
# How LangGraph, LangChain and the gate begin their answer to arguments that do not fit.
_BAD_ARGUMENTS = (
    "Error invoking tool ",
    "Tool input validation error",
    "The action did not run: it cannot be put to the policy.",
)
_INVALID = re.compile(r"ValidationError: \d+ validation errors? for (.*)")
_INVALID_FIELD = re.compile(r"\n(\w+)")


@dataclass(eq=False)
class ToolCall:
    tool: str | None
    """None if the record no longer says."""
    id: str | None
    task: str
    """The namespace of the task that made it."""
    row: Row
    failed: bool = False
    began: bool | None = True
    """Whether the tool's own code was reached. None if that is not known."""
    cases: list[Case] = field(default_factory=list)

    @property
    def node(self) -> str:
        return channels.root_task(self.task)[0]


def is_agent(nodes: Iterable[str]) -> bool:
    """Whether these are the nodes of a `create_agent` graph, or the first of them."""
    own = [node for node in nodes if not channels.is_internal(node)]
    return bool(own) and all(map(_AGENT_NODE.fullmatch, own))


class ToolCalls:
    def __init__(self, tree: StepTree, contract: Contract | None) -> None:
        self.tree = tree
        nodes = {task.node for task in tree.tasks} | {n for step in tree.steps for n in step.next}
        self.of_agent = is_agent([*nodes, *(contract.nodes if contract else ())])
        self.nodes = {TOOLS} if self.of_agent else set[str]()
        """The nodes that are known to do nothing but run tools."""
        self.nodes |= {n for n, node in contract.nodes.items() if node.gates} if contract else set()

    @cached_property
    def offered(self) -> dict[str, Json]:
        """By name, the tools that the root graph's models could call, as far as that is proven."""
        found = {}
        own = (row for row in self.tree.rows.of_kind(kinds.Model) if "|" not in (row.task or ""))
        for listed in {str(row.tools): row.tools for row in own}.values():
            for tool in _items(self.tree.values.read(listed)):
                if isinstance(tool, dict) and not holds(tool):
                    found[tool_name(tool)] = tool
        return found

    @cached_property
    def all(self) -> list[ToolCall]:
        """On every branch and in every subgraph, in the order of the log."""
        found = [self._captured(row) for row in self.tree.rows.of_kind(kinds.Tool) if row.task]
        captured = {(call.task, call.id) for call in found}
        answered = (call for task in self.tree.tasks for call in self._from_answers(task))
        found += [call for call in answered if (call.task, call.id) not in captured]
        by_task: defaultdict[str, list[ToolCall]] = defaultdict(list)
        for call in found:
            by_task[call.task].append(call)
        for case in (case for cases in self.tree.cases.values() for case in cases):
            near = [call for task in tasks_of(case) for call in by_task[task]]
            own = [call for call in near if call.id in (None, case.opened.call)]
            if not case.opened.call:  # The node's own code met the gate.
                own = own or [call for call in near if call.row.kind == "write"]
            # Ids can repeat, and a tool can invoke another. The gate's name then tells them apart.
            own = [call for call in own if call.tool == case.header.name] or own
            if not own and case.opened.call:  # The call waits, was stopped, or was cut off.
                own = [ToolCall(self._asker(case), case.opened.call, case.task, case.opened)]
                own[0].began = bool(case.passes)
                found += own
            for call in own:
                call.cases.append(case)
                call.tool = call.tool or case.header.name
        return sorted(found, key=lambda call: call.row.seq)

    def runs_tools(self, node: str) -> bool:
        return node in self.nodes or (node, None) in self._answering

    def made_by(self, task: Task) -> bool:
        """Whether this task's job was to answer a model's tool calls."""
        sent = not isinstance(task.row, kinds.TaskWrites) or channels.PUSH in task.row.path
        by_rows = (task.node, task.id or task.row.run) in self._answering
        return (task.node in self.nodes and sent) or by_rows or bool(self._answers(task))

    def due(self, step: Step, node: str) -> list[tuple[str, str]] | None:
        """The id and tool of each call that is next for a node. None if it runs no tools."""
        if not self.runs_tools(node):
            return None
        answered, last = set(), step.last_change.get(MESSAGES)
        while last:
            for message in reversed([*_messages(self.tree.values.read(last.changed[MESSAGES]))]):
                if message.get("type") == "ai":
                    return [one for one in _calls_in(message) if one[0] not in answered]
                answered.add(str(message.get("tool_call_id")))
            whole = MESSAGES in last.values
            last = None if whole or not last.parent else last.parent.last_change.get(MESSAGES)
        return []

    @cached_property
    def _answering(self) -> set[tuple[str, str | None]]:
        """Each root node that made a call with an id: with the task's id, its run, and None."""
        own = [call for call in self.all if call.id and "|" not in call.task]
        return {
            (c.node, by) for c in own for by in (channels.root_task(c.task)[1], c.row.run, None)
        }

    def _captured(self, row: kinds.Tool) -> ToolCall:
        call = ToolCall(row.name, row.call, row.task or "", row)
        if row.error:
            call.failed, call.began = True, self._raised_inside(row)
        elif row.fields.get("status") == "error":
            result = self.tree.values.read(row.fields.get("result"))
            said = result.get("content") if isinstance(result, dict) else None
            call.failed, call.began = True, _began(said, None)
        return call

    def _raised_inside(self, row: kinds.Tool) -> bool | None:
        """Pydantic raises the same error for a tool's arguments as for data in the tool's code."""
        error = self.tree.values.read(row.error)
        if not (isinstance(error, str) and (invalid := _INVALID.match(error))):
            return _began(error, True)
        named = set(_INVALID_FIELD.findall(error))
        return False if invalid[1] == row.name or named <= self._parameters(row) else None

    def _parameters(self, row: kinds.Tool) -> set[str]:
        """The arguments that a call was given, and those that its tool was offered with."""
        given, tool = self.tree.values.read(row.args), self.offered.get(row.name or "")
        steps = (pair for path, _ in walk(tool) for pair in pairwise(path))
        names = {str(name) for before, name in steps if before == "properties"}
        return names.union(given if isinstance(given, dict) else ())

    def _from_answers(self, task: Task) -> Iterator[ToolCall]:
        run = self.tree.runs.get(task.row.run or "")
        if task.id is None or run is None:
            return
        answers, namespace = self._answers(task), f"{task.node}:{task.id}"
        if not (answers or run.capture) and task.node in self.nodes:
            yield ToolCall(None, None, namespace, task.row, began=None)
        for answer in answers:
            name, id, status = (answer.get(key) for key in ("name", "tool_call_id", "status"))
            id = plain(id) if isinstance(plain(id), str) else None
            name = name or self._proposed(id, task.row)
            if holds([name, status]) or not isinstance(name, str):
                yield ToolCall(None, id, namespace, task.row, began=None)
            elif status != "error":
                yield ToolCall(name, id, namespace, task.row)
            elif not run.capture:  # Under capture, an error with no row is a call turned away.
                yield ToolCall(name, id, namespace, task.row, True, _began(answer["content"], None))

    def _answers(self, task: Task) -> list[Json]:
        """The messages that a task wrote, if they are all answers to tool calls."""
        written = [self.tree.values.read(value) for key, value in task.writes if key == MESSAGES]
        found = list(_messages(written))
        return found if all(message.get("type") == "tool" for message in found) else []

    def _asker(self, case: Case) -> str:
        """The tool whose call opened a request. `@gated` can give its gate another name."""
        gate = case.header.name
        return (
            gate if gate in self.offered else self._proposed(case.opened.call, case.opened) or gate
        )

    def _proposed(self, call: str | None, row: Row) -> str | None:
        """The tool that the last reply before this row called under this id."""
        replies = self._replies.get(call or "", [])
        before = bisect_left(replies, row.seq, key=lambda reply: reply.seq)
        reply = self.tree.values.read(replies[before - 1].reply) if before else None
        names = {name for id, name in _calls_in(reply) if id == call}
        return names.pop() if len(names) == 1 else None

    @cached_property
    def _replies(self) -> dict[str, list[kinds.Model]]:
        found = defaultdict(list)
        for row in self.tree.rows.of_kind(kinds.Model):
            for id in row.tool_calls:
                found[id].append(row)
        return found


def _began(error: Json, otherwise: bool | None) -> bool | None:
    """Whether a call that failed with this text got past the check of its arguments."""
    if not isinstance(error, str) or error in (ERASED, MISSING):
        return None
    return False if error.startswith(_BAD_ARGUMENTS) else otherwise


def _items(value: Json) -> list[Json]:
    return value if isinstance(value, list) else []


def _messages(value: Json) -> Iterator[dict[str, Json]]:
    if isinstance(value, dict) and "content" in value:
        yield value
    for item in _items(value):
        yield from _messages(item)


def _calls_in(message: Json) -> list[tuple[str, str]]:
    """The id and tool of each call that a message proves."""
    calls = _items(message.get("tool_calls")) if isinstance(message, dict) else []
    pairs = [(call.get("id"), call.get("name")) for call in calls if isinstance(call, dict)]
    return [(id, name) for id, name in pairs if isinstance(id, str) and isinstance(name, str)]
