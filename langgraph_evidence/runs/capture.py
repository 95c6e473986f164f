"""The rows for model calls and tool calls.

Content is serialised when its event happens, because nodes change objects in place. It gets the
bytes that a checkpoint would hold, so a message is stored once. Rows wait in the run's backlog.
"""

from __future__ import annotations

import asyncio
import logging
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple
from uuid import UUID
from weakref import WeakKeyDictionary

from langchain_core.messages import BaseMessage, SystemMessage, ToolMessage
from langchain_core.outputs import LLMResult
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.errors import GraphBubbleUp, ParentCommand

from langgraph_evidence import compat
from langgraph_evidence.record.canonical import SAFE_INTEGER, Json, timestamp
from langgraph_evidence.record.encode import Typed
from langgraph_evidence.runs import redact, serialising
from langgraph_evidence.runs.plan import Plan, adrive, drive
from langgraph_evidence.runs.run import Run
from langgraph_evidence.runs.writer import Rows, as_work
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op

MAX_WAITING = 64  # Each waiting row holds a whole prompt, so this many are written at once.
UNFINISHED = "the run ended before this call did"
TOKENS = ("input_tokens", "output_tokens", "total_tokens")
DETAILS = {
    "cache_read": "input_token_details",
    "cache_creation": "input_token_details",
    "reasoning": "output_token_details",
}

_serde = JsonPlusSerializer()
_logger = logging.getLogger("langgraph_evidence")
_open: dict[UUID, DraftRow] = {}
# LangChain holds a call's id for as long as the call can still end, and no longer.
_outlived: WeakKeyDictionary[UUID, DraftRow] = WeakKeyDictionary()
_writing: set[asyncio.Task[None]] = set()


class CallSite(NamedTuple):
    """Where calls are made. It may outlive its run, and does not keep the run alive."""

    capture: Capture
    node: str | None = None
    task: str | None = None


@dataclass(eq=False)
class DraftRow:
    """The row for a call, while the call is under way."""

    site: CallSite
    kind: str
    fields: dict[str, Json] = field(default_factory=lambda: {"started": timestamp()})
    contents: dict[str, Typed] = field(default_factory=dict)
    hidden: list[str] = field(default_factory=list)
    """Credentials that were kept out of the parameters, and that an error may quote."""

    def keep(self, **contents: object) -> None:
        for name, content in contents.items():
            if (typed := _dump(content)) is None:
                typed = _dump(_with_markers(content, set())) or _dump(redact.unrecorded(content))
                self.fields["lossy"] = True
            assert typed is not None
            self.contents[name] = typed

    def keep_settings(self, **contents: object) -> None:
        for name, content in contents.items():
            try:
                content = redact.settings(content, self.hidden)
            except Exception:
                content, self.fields["lossy"] = redact.unrecorded(content), True
            self.keep(**{name: content})

    def as_rows(self, **more: Json) -> Rows:
        site, kind, fields, contents = self.site, self.kind, self.fields | more, dict(self.contents)

        def append(txn: Txn) -> None:
            refs = {name: txn.value(typed) for name, typed in contents.items()}
            txn.append(kind, site.node, None, run=site.capture.id, task=site.task, **fields, **refs)

        return append


def _dump(content: object) -> Typed | None:
    try:
        return Typed(*serialising.dumps(_serde, content))
    except Exception:
        return None


def _with_markers(content: Any, seen: set[int], depth: int = 0) -> object:
    """`content` with a marker for each part that cannot be serialised."""
    if _dump(content):
        return content
    if id(content) not in seen and depth < redact.MAX_DEPTH:
        seen.add(id(content))
        if isinstance(content, BaseMessage):
            fields = {key: _with_markers(part, seen, depth + 1) for key, part in content}
            return content.model_copy(update=fields)
        if isinstance(content, dict):
            return {key: _with_markers(part, seen, depth + 1) for key, part in content.items()}
        if isinstance(content, list | tuple):
            return [_with_markers(part, seen, depth + 1) for part in content]
    return redact.unrecorded(content)


def label(name: object) -> str | None:
    """A name or an id as text that a row can hold."""
    return None if name is None else str(name).encode(errors="replace").decode()


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value <= SAFE_INTEGER


class Capture:
    """One run's calls."""

    def __init__(self, run: Run) -> None:
        self.run: Run | None = run
        self.id, self.thread, self.writer = run.id, run.thread, run.writer
        self._continuity = run.continuity
        self.attempts: Counter[object] = Counter()
        self._calls: dict[UUID, DraftRow] = {}
        self._lock = threading.RLock()  # The collector may close a stream while this is held.

    def begin(self, id: UUID, draft: DraftRow) -> None:
        with self._lock:
            if self.run:
                _open[id] = self._calls[id] = draft
            elif isinstance(id, UUID):
                _outlived[id] = draft

    def finish(self, draft: DraftRow | None, id: UUID | None = None, wait: bool = True) -> None:
        """End a call. The garbage collector, which may hold any lock, must not `wait` to write."""
        with self._lock:
            if id is not None:
                self._calls.pop(id, None)
                if _open.pop(id, None) is None and isinstance(id, UUID):
                    _outlived.pop(id, None)
            if draft is None:
                return
            draft.fields["finished"] = timestamp()
            if run := self.run:
                run.backlog.waiting.append(draft.as_rows())
        if run is None:
            self._start(self._write_late(draft.as_rows(late=True)), wait)
        elif wait and len(run.backlog.waiting) >= MAX_WAITING:
            self._start(_write_backlog(run), wait)

    def close(self) -> None:
        """The run ends. A call that goes on is recorded as it stands, and again if it ends."""
        with self._lock:
            run, self.run = self.run, None
            while run and self._calls:
                id = next(iter(self._calls))
                draft = self._calls.pop(id)
                if isinstance(id, UUID):
                    _outlived[id] = draft
                del _open[id]
                so_far = DraftRow(draft.site, draft.kind, dict(draft.fields), dict(draft.contents))
                so_far.keep(error=UNFINISHED)
                run.backlog.waiting.append(so_far.as_rows(unfinished=True))

    def _write_late(self, rows: Rows) -> Plan[None]:
        def unless_erased(txn: Txn) -> Op[None]:
            if not (yield from self._continuity.was_erased(txn)):  # It may repeat what was erased.
                yield from as_work(rows)(txn)

        try:
            yield from self.writer.write(self.thread, unless_erased)
        except Exception:
            _logger.exception("a call that outlived run %s could not be recorded", self.id)

    def _start(self, plan: Plan[None], wait: bool) -> None:
        if loop := self.writer.loop_here():
            _writing.add(task := loop.create_task(adrive(plan)))
            task.add_done_callback(_writing.discard)
        elif self.writer.loop_has_stopped():
            _logger.error("a call outlived run %s and its event loop; it is not recorded", self.id)
        elif wait:
            drive(plan)
        else:
            self.writer.later(plan)


def _write_backlog(run: Run) -> Plan[None]:
    with suppress(Exception):  # The run keeps its rows, and fails if its next write fails too.
        yield from run.write(as_work())


def _draft(id: UUID) -> DraftRow | None:
    return _open.get(id) or (_outlived.get(id) if _outlived and isinstance(id, UUID) else None)


def model_started(
    site: CallSite, id: UUID, messages: Sequence[object], about: Mapping[str, Any]
) -> None:
    """`about` holds the keyword arguments of the callback."""
    draft, params = DraftRow(site, "model"), dict(about.get("invocation_params") or {})
    model, provider = compat.model_and_provider(about)
    draft.fields.update(model=label(model), provider=label(provider))
    system = len([*takewhile(lambda message: isinstance(message, SystemMessage), messages)])
    draft.keep(system=messages[:system], messages=messages[system:])
    draft.keep_settings(tools=params.pop("tools", None) or [], params=params)
    site.capture.begin(id, draft)


def model_ended(id: UUID, result: LLMResult | None, error: BaseException | None = None) -> None:
    if (draft := _draft(id)) is None:
        return
    choices = result.generations[0] if result and result.generations else []
    replies = [getattr(choice, "message", choice.text) for choice in choices]
    usage = usage_of(getattr(replies[0], "usage_metadata", None)) if replies else None
    if error is not None:
        draft.keep(error=redact.describe(error, draft.hidden))
        # A failed request's "reply" is the HTTP response, headers and all. A stream's is a chunk.
        if choices and choices[0].type == "ChatGenerationChunk":
            draft.keep(partial=replies[0])
    else:
        draft.keep(reply=replies[0] if replies else None)
        draft.keep(**({"others": replies[1:]} if replies[1:] else {}))
        draft.fields["tool_calls"] = [id for reply in replies for id in proposed(reply)]
        if replies and compat.is_from_cache(replies[0]):  # Its tokens were spent earlier.
            usage, draft.fields["cached"] = dict.fromkeys(TOKENS, 0), True
    draft.fields["usage"] = usage
    draft.site.capture.finish(draft, id, wait=not isinstance(error, GeneratorExit))


def proposed(reply: object) -> list[str | None]:
    calls = getattr(reply, "tool_calls", None) if isinstance(reply, BaseMessage) else None
    return [label(call["id"]) for call in calls or () if call.get("id") is not None]


def usage_of(usage: Mapping[str, Any] | None) -> dict[str, int] | None:
    if not usage:
        return None
    counts = {name: usage.get(name) for name in TOKENS}
    counts |= {name: (usage.get(group) or {}).get(name) for name, group in DETAILS.items()}
    return {name: count for name, count in counts.items() if count is not None and is_count(count)}


def tool_started(site: CallSite, id: UUID, name: object, call: object, args: object) -> None:
    draft = DraftRow(site, "tool")
    draft.fields.update(name=label(name), call=label(call), attempt=1)
    if call is not None:
        draft.fields["attempt"] += site.capture.attempts[_attempt_key(draft)]
    draft.keep(args=args)
    site.capture.begin(id, draft)


def _attempt_key(draft: DraftRow) -> object:
    return draft.site.task, draft.fields["call"], draft.fields["name"]


def tool_ended(id: UUID, result: object, error: BaseException | None = None) -> None:
    if (draft := _draft(id)) is None:
        return
    capture = draft.site.capture
    if isinstance(error, ParentCommand):
        result, error = error.args[0], None
    if isinstance(error, GraphBubbleUp):  # A pause has a row of its own, and the call comes again.
        return capture.finish(None, id)
    if error is not None:
        draft.keep(error=redact.describe(error))
    else:
        draft.keep(result=result)
        if isinstance(result, ToolMessage) and result.status == "error":
            draft.fields["status"] = "error"
    capture.attempts[_attempt_key(draft)] += 1
    capture.finish(draft, id)
