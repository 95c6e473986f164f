"""The player answers for gates, models and people in one replay, and notes what it hands out."""

from __future__ import annotations

import inspect
import json
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast
from uuid import UUID

from langchain_core.messages import ToolMessage, message_chunk_to_message
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt

from langgraph_evidence import compat
from langgraph_evidence.approval import exact
from langgraph_evidence.approval.correction import for_model
from langgraph_evidence.approval.decision import Decision
from langgraph_evidence.approval.rule import Match
from langgraph_evidence.compat import Unsupported, moved
from langgraph_evidence.gate.choosing import denial
from langgraph_evidence.record import channels, kinds
from langgraph_evidence.record.canonical import Json, canonical, new_id
from langgraph_evidence.render.blocks import literal
from langgraph_evidence.replay import models
from langgraph_evidence.replay.manifest import Options
from langgraph_evidence.replay.matching import RecordedItems, changes, comparable, text
from langgraph_evidence.replay.recording import Action, Recording, place_of
from langgraph_evidence.replay.result import Note, rule_findings, rule_now, terms
from langgraph_evidence.runs import replaying
from langgraph_evidence.runs.plan import Plan, Wait
from langgraph_evidence.runs.replaying import Replayed

T = TypeVar("T")
_NOT_SHOWN = "[not shown, as part of the thread is erased]"
register_configure_hook(replaying.current, inheritable=True)


class Player(replaying.GateDouble):
    run_inline = raise_error = True

    def __init__(self, options: Options, recording: Recording) -> None:
        self.options, self.recording = options, recording
        self.serde, self.restores = options.serde, options.models == "restored"
        self.restored: list[Note] = []
        self.ran: list[Note] = []
        self.found: list[Note] = []
        self.stops: dict[str, str] = {}
        """Why a task was stopped, by the id of the interrupt that did it."""
        self.unsupported: Unsupported | None = None
        """Kept for the end of the replay, because a node may catch it."""
        self.compared = 0
        self.prompts = RecordedItems[kinds.Model]("prompt")
        self.actions = RecordedItems[Action]("action")
        self.questions = RecordedItems[list[Any]]("question")
        self._lock = threading.RLock()
        self._tasks: dict[UUID | None, str] = {}
        self._root: UUID | None = None
        self._calls: dict[str, Counter[str]] = defaultdict(Counter)
        self._memo: dict[object, Any] = {}
        self._replies: dict[UUID, tuple[str, kinds.Model | None]] = {}
        for row in recording.model_calls:
            if row.reply and not row.manual:
                self.prompts.add(place_of(row.task), self._prompt(row), row)
        for action in recording.actions:
            place = gate_place(action.case.task, action.case.header.name)
            self.actions.add(place, {"action": action.sections["action"]}, action)
        for node, question, answer in recording.answers(self.serde):
            self.questions.add(node, {"question": comparable(question)}, answer)

    def _prompt(self, row: kinds.Model) -> Json:
        names = ("system", "messages", "tools", "params")
        if self.recording.erased_in(row, *names):
            return {"prompt": "[erased]"}
        system, messages, tools, params = (self._load(row, name) for name in names)
        return models.prompt(row.model, [*system, *messages], tools, params)

    def _load(self, row: kinds.Model | kinds.Result, name: str) -> Any:
        return self.recording.load(self.serde, getattr(row, name))

    def quote_unrecorded(self, content: Json) -> str:
        """What is not on record may hold the very value that was erased."""
        return _NOT_SHOWN if self.recording.values.erased else literal(content)

    def _key(self, task: str, *content: Json) -> object:
        """Identifies a call, and stays the same when its task runs again from the top."""
        with self._lock:
            self._calls[task][key := text(content)] += 1
            return task, key, self._calls[task][key]

    def _once(self, key: object, make: Callable[[], T]) -> T:
        with self._lock:
            if key not in self._memo:
                self._memo[key] = make()
            result: T = self._memo[key]
            return result

    def _note_once(self, key: object, notes: list[Note], *note: str) -> None:
        self._once(key, lambda: notes.append(Note(*note)))

    def _stop(self, place: str, why: str, kind: str | None = "stop") -> NoReturn:
        """Stop a task with a pause, so that parallel tasks finish and nothing is retried.

        The stop is noted first, because a node may catch the exception.
        """
        self.stops[id := new_id()] = f"{place}: {why}"
        if kind:
            self._note_once((place, why), self.found, kind, place, why)
        raise GraphInterrupt((Interrupt(f"the replay stops here: {why}", id=id),))

    def give_up(self, name: str) -> NoReturn:
        """Fail, because a private name of LangGraph or LangChain no longer does what it did."""
        self.unsupported = moved(name)
        raise self.unsupported

    def on_chain_start(self, *_: Any, run_id: UUID, **about: Any) -> None:
        task = (about.get("metadata") or {}).get(compat.TASK_NS, "")
        self._root = self._root or run_id
        if not task and about.get("parent_run_id") == self._root:
            self.give_up(f"{compat.TASK_NS!r} in a task's metadata")
        self._tasks[run_id] = task
        if task and task != self._tasks.get(about.get("parent_run_id"), task):
            with self._lock:
                self._calls[task] = Counter()
                if channels.nodes_in(task)[-1] != channels.START:
                    self._note_once(task, self.ran, "node", place_of(task), "ran")

    def on_llm_start(self, serialized: Any, prompts: Any, *, run_id: UUID, **about: Any) -> None:
        metadata, now = about.get("metadata") or {}, models.prompt_now(prompts, about)
        place = place_of(task := metadata.get(compat.TASK_NS, ""))
        if self.restores and not metadata.get(models.SERVED):
            self._stop(place, "this kind of model call cannot be restored; use fresh models")
        key = self._key(task, now)
        row = self._once(key, lambda: self.prompts.take(place, now))
        if not self.restores:
            self.ran.append(Note("model", place, f"called {now['model'] or 'a model'}"))
            return
        if row and not self._is_complete(row, "reply"):
            row = None
        if row:
            self._note_once(row, self.restored, "model", place, f"the reply of row {row.seq}")
        self._replies[run_id] = place, row

    def on_chat_model_start(self, serialized: Any, messages: Any, **about: Any) -> None:
        self.on_llm_start(serialized, messages[0], **about)

    def on_llm_end(self, *_: Any, run_id: UUID, **about: Any) -> None:
        if run_id in self._replies:  # The model replied without asking `reply`.
            self.give_up(compat.MODEL_HOOK)

    def _is_complete(self, row: kinds.Model | kinds.Result, name: str) -> bool:
        if row.lossy and (
            row.kind == "result"
            or "[unrecorded: " in text(self.recording.values.legible.read(getattr(row, name)))
        ):
            return False
        return not self.recording.erased_in(row, name)

    def reply(self, run_id: UUID) -> ChatResult:
        place, row = self._replies.pop(run_id)
        if row is None:
            self._stop(place, "no whole reply to this prompt is on record, and models are restored")
        replies = [self._load(row, "reply")]
        replies += self._load(row, "others") if row.others else []
        messages = map(message_chunk_to_message, replies)
        return ChatResult(generations=[ChatGeneration(message=message) for message in messages])

    def answer(self, node: str, pause: Interrupt) -> list[Any] | None:
        """The recorded answer to a plain `interrupt()`, in a list since it may be anything."""
        question = {"question": comparable(pause.value)}
        if found := self._once(pause.id, lambda: self.questions.take(node, question)):
            what = "an unsigned answer to interrupt()"
            self._note_once((pause.id, "answer"), self.restored, "answer", node, what)
        return found

    def _compare_call(self, call: Replayed) -> tuple[object, str, Match, Action | None]:
        place, action = gate_place(call.task, call.name), call.sections["action"]
        if (policy := self.options.policy) is None:
            self._stop(place, "there is no policy to apply; give one")
        key = self._key(call.task, call.name, action)

        def compare() -> tuple[Match, Action | None]:
            # Compare in the canonical form that a request holds, in which 20.0 is 20.
            now = {name: json.loads(canonical(part)) for name, part in call.sections.items()}
            then = self.actions.take(place, {"action": now["action"]})
            rule = rule_now(policy, call.name, action, then)
            shown = literal(action) if then else self.quote_unrecorded(action)
            self.ran.append(Note("request", place, f"{shown} falls in {rule.band}"))
            if then:
                self.compared += 1
                self.found += rule_findings(place, then, rule)
                for name in ("context", "alternatives"):
                    changed = changes(then.sections[name], now[name], name)
                    self.found += (Note("context", place, change) for change in changed)
            return rule, then

        return key, place, *self._once(key, compare)

    def stop_at(self, call: Replayed) -> NoReturn:
        self._stop(self._compare_call(call)[1], "a bare gate approves nothing in a replay", None)

    def perform(
        self,
        call: Replayed,
        refuse: Callable[[Any], Any],
        failed: Callable[[Any], Any],
        noted: Callable[[str], None],
    ) -> Plan[Any]:
        key, place, rule, then = self._compare_call(call)
        if rule.band == "deny":
            assert self.options.policy is not None
            used = then.limits_used if then and then.case.header.rule == rule else []
            why = denial(self.options.policy, call.name, call.sections["action"], rule, used)
            return refuse(Decision("deny", why, (), rule.name, "", 1, ""))
        if rule.band == "halt":
            asked = then and then.case.header.rule
            if not (then and asked) or asked.observed or terms(asked) != terms(rule):
                self._stop(place, "this needs a signature, and none on record is for it")
            if not then.case.used:
                self._stop(place, "it waits for a signature, as it does on record", None)
            verdict = f"{then.case.verdict}, request {then.case.id}"
            self._note_once((key, "verdict"), self.restored, "verdict", place, verdict)
            if not then.case.passes:
                return refuse(self._decision(then))
            if then.case.corrections:
                signed = self.recording.signed_action(then.case)
                noted(for_model(then.sections["action"], signed, self._decision(then).reason))
                call = call._replace(sections={**call.sections, "action": signed})
        if (key, "result") not in self._memo:
            self._memo[key, "result"] = yield from self._result(call, place, then)
        field, result = self._memo[key, "result"]
        if field == "reported":
            return failed(result)
        if not call.whole_tool:
            return result
        if isinstance(result, ToolMessage):  # A fresh model gives its calls new ids.
            return result.model_copy(update={"tool_call_id": call.tool_call})
        return compat.tool_message(result, call.tool_call, call.name)

    def _result(self, call: Replayed, place: str, then: Action | None) -> Plan[tuple[str, Any]]:
        """What the function gave, and whether it `returned` that or `reported` it as an error."""
        if double := self.options.doubles.get(call.name):
            arguments = exact.original(call.sections["action"])

            async def later() -> Any:
                result = double(**arguments)
                return await result if inspect.isawaitable(result) else result

            self.ran.append(Note("double", place, "stood in for the function"))
            return "returned", (yield Wait(lambda: double(**arguments), later))
        row, field = (then and then.result) or (None, "")
        if row is None or not self._is_complete(row, field):
            self._stop(place, "no whole result of this action is on record; give a test double")
        self.restored.append(Note("result", place, f"the result of row {row.seq}"))
        return field, self._load(row, field)

    def _decision(self, then: Action) -> Decision:
        case, verdict = then.case, cast(Any, then.case.verdict)
        reasons = dict.fromkeys(
            self.recording.values.legible.read(row.reason)
            for row in case.current_receipts
            if row.approver in case.approvers and row.statement["verdict"] == verdict
        )
        rule = case.header.rule.name
        return Decision(verdict, "\n".join(reasons), case.approvers, rule, case.id, 1, "")


def gate_place(task: str, name: str) -> str:
    return f"{place_of(task)} [{name}]"
