"""Going on with a thread from outside its run: with which graph, and with which config."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from inspect import isawaitable
from typing import Any, TypeAlias
from uuid import UUID

from langchain_core.runnables import RunnableConfig
from langgraph.types import Command

from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.show import listed
from langgraph_evidence.errors import GateError
from langgraph_evidence.gate import owner
from langgraph_evidence.record import channels
from langgraph_evidence.record.canonical import ERASED, Json
from langgraph_evidence.record.encode import storable
from langgraph_evidence.record.rows import embed
from langgraph_evidence.requests import delivery, due, inbox
from langgraph_evidence.runs.plan import Plan, Wait
from langgraph_evidence.runs.run import Run
from langgraph_evidence.runs.writer import Work, Writer
from langgraph_evidence.store import read
from langgraph_evidence.store.log import Txn

OptionsFor: TypeAlias = Callable[[dict[str, Json]], Any]
"""From a request's payload to keywords for `invoke`. For async graphs it may be a coroutine."""
_POSITION = ("checkpoint_id", "checkpoint_ns", channels.CHECKPOINT_MAP)
_OF_ONE_RUN = {"thread_id", "run_id", "actor", "reason", "app_version"}
_OF_A_CHECKPOINT = ("source", "step", "writes")
_LIBRARIES = ("__", "checkpoint_", "langgraph_")
_IN_METADATA = ("lc_", "ls_")
_KEPT = (str, int, float, UUID)


@dataclass(frozen=True)
class Options:
    """What a caller wants for `invoke`. Of the same key, the later source here wins."""

    shared: RunnableConfig | None = None
    """For many threads, so it gives way to what each was asked with."""
    own: RunnableConfig | None = None
    keywords: Mapping[str, Any] = field(default_factory=dict)
    options_for: OptionsFor | None = None

    def for_request(self, graph: Any, writer: Writer, case: Case) -> Plan[dict[str, Any]]:
        asked = yield from _asked_with(graph, writer, case)
        kept = {"configurable": {k: v for k, v in asked.items() if ERASED not in f"{k}{v}"}}
        found: Mapping[str, Any] = {}
        if self.options_for:
            session = writer.session
            _, payload = yield from writer.ask(inbox.shown(session.cipher, session.policy, case))
            call = partial(self.options_for, payload)
            found = (yield Wait(call, partial(_result_of, call))) or {}
            if not isinstance(found, Mapping):
                raise GateError("options_for must return a dict of keywords, such as config=")
        config = for_thread(case.opened.thread, self.shared, kept, self.own, found.get("config"))
        keywords = {**self.keywords, **found, "config": config}
        lost = [key for key in (*case.opened.unkept, *asked) if key not in config["configurable"]]
        had = ["a context"] * (case.opened.context and keywords.get("context") is None)
        if had := had + [f"{key!r} in its config" for key in lost]:
            message = (
                f"the run that asked for request {case.id} had {listed(had)}, which this one "
                "lacks; give that for each thread with options_for="
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return keywords


async def _result_of(call: Callable[[], Any]) -> Any:
    return await result if isawaitable(result := call()) else result


def for_thread(thread: str, *configs: Mapping[str, Any] | None) -> Any:
    """A config for the thread's newest state, even if one of these is an earlier snapshot's."""
    merged: dict[str, Any] = {}
    configurable: dict[str, Any] = {}
    for config in filter(None, configs):
        merged |= config
        configurable |= config.get("configurable", {})
    kept = {key: value for key, value in configurable.items() if key not in _POSITION}
    return merged | {"configurable": kept | {"thread_id": thread}}


def notes_of(run: Run, txn: Txn) -> dict[str, Json]:
    """What a request's row must have, so that its thread can be resumed as this run would."""
    given = run.first_row.configurable
    own = lasting(given) | {key: given[key] for key in run.writer.scope if key in given}
    kept = {k: v for k, v in own.items() if isinstance(v, _KEPT) and run.serialise({k: v})}
    return {
        "shape": run.root_graph and embed(owner.Shape.of(run.root_graph)._asdict()),
        "context": run.runtime.context is not None or None,
        "config": txn.value(run.serialise(kept)) if kept else None,
        "unkept": sorted(storable(k) for k in own if own[k] is not None and k not in kept) or None,
    }


def lasting(given: Mapping[Any, Any], *left_out: str) -> dict[str, Any]:
    """The application's own keys, which a later run of the thread should have too."""
    keys = (key for key in given if isinstance(key, str) and key not in (*_OF_ONE_RUN, *left_out))
    return {key: given[key] for key in keys if not key.startswith(_LIBRARIES)}


def _asked_with(graph: Any, writer: Writer, case: Case) -> Plan[dict[str, Any]]:
    """The asking run's keys, over those of the run that saved the checkpoint.

    The first release recorded none, and a run that only asks again may have brought none.
    """
    place = {"thread_id": case.opened.thread, "checkpoint_id": case.opened.checkpoints[""]}
    config: Any = {"configurable": place}
    found: dict[str, Any] = {}
    while config and (saved := (yield Wait.method(graph.checkpointer, "get_tuple", config))):
        own = lasting(saved.metadata, *_OF_A_CHECKPOINT)
        found = {
            key: value
            for key, value in own.items()
            if isinstance(value, _KEPT) and not key.startswith(_IN_METADATA)
        }
        # An edit has the config of whoever made it.
        config = saved.metadata.get("source") in ("update", "fork") and saved.parent_config
    if reference := case.opened.config:
        loading = read.values(writer.session.cipher, case.opened.thread, reference.values())
        stored = (yield from writer.ask(loading)).exact.typed(reference)
        own = graph.checkpointer.serde.loads_typed(stored)
        found |= own if isinstance(own, dict) else {}
    return found


def command(cases: Sequence[Case]) -> Command[Any]:
    """Tells these requests' gates that the log has news for them."""
    return Command(resume={case.id: delivery.WAKE for case in cases})


def wake(graph: Any, writer: Writer, cases: Sequence[Case], options: Options) -> Plan[Any]:
    keywords = yield from options.for_request(graph, writer, cases[0])
    return (yield Wait.method(graph, "invoke", command(cases), **keywords))


def owner_of(writer: Writer, case: Case, candidates: Sequence[owner.Candidate]) -> Plan[Any]:
    """The graph that is to go on with this request, or None. Records it if it is stranded."""
    found = yield from writer.ask(owner.find(case, candidates))
    if found.graph and case.opened.shape is None:  # Go by the nodes that have run in the thread.
        config = for_thread(case.opened.thread)
        saved = yield Wait.method(found.graph.checkpointer, "get_tuple", config)
        ran = saved.checkpoint["versions_seen"] if saved else ()
        if not all(node in found.graph.nodes or channels.is_internal(node) for node in ran):
            return None
    if found.stranded:
        yield from strand(writer.write, case, found.stranded)
    return found.graph


def strand(write: Callable[[str, Work[None]], Plan[None]], case: Case, why: str) -> Plan[None]:
    """Record, once, why no graph may go on with this request."""
    if not due.is_stranded(case):
        report = partial(due.report, request=case.id, code="stranded", message=why)
        yield from write(case.opened.thread, report)
