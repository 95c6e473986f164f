"""One call of a gate: what it asks for, and where in a run it stands."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp

from langgraph_evidence import compat
from langgraph_evidence.approval.action import to_json
from langgraph_evidence.errors import GateError
from langgraph_evidence.gate import waking
from langgraph_evidence.record import channels
from langgraph_evidence.record.canonical import Json, canonical, sha256
from langgraph_evidence.requests.finding import Occurrence
from langgraph_evidence.runs import callbacks, replaying
from langgraph_evidence.runs.execution import Execution
from langgraph_evidence.runs.replaying import Replayed
from langgraph_evidence.runs.run import Run
from langgraph_evidence.runs.stops import CannotPause, Stop
from langgraph_evidence.runs.writer import Writer


def find_writer(saver: object) -> Writer | None:
    """An evidence saver is known by its attribute, because the Agent Server wraps savers."""
    return getattr(getattr(saver, "_evidence", None), "writer", None)


def writer_of(saver: object) -> Writer:
    if (writer := find_writer(saver)) is None:
        raise GateError(
            "a gate needs an evidence saver; compile the graph with "
            "checkpointer=EvidenceSqliteSaver(..., policy=...) or one of its three siblings"
        )
    if writer.session.policy is None:
        raise GateError("a gate needs a policy; give the saver policy=Policy.from_file(...)")
    return writer


def _named(name: str | None, node: str | None) -> str:
    name = node if name is None else name
    if not (isinstance(name, str) and name and name.isprintable()):
        raise GateError("a gate's name must be printable text")
    return name


def _sections(action: object, context: object, alternatives: Iterable[object]) -> dict[str, Json]:
    if isinstance(alternatives, str | Mapping):
        raise GateError("alternatives must be a list of the other things that could be done")
    if not isinstance(alternatives, set | frozenset):
        alternatives = list(alternatives)
    return {
        "action": to_json(action),
        "context": to_json(context, "context"),
        "alternatives": to_json(alternatives, "alternatives"),
    }


@dataclass(frozen=True)
class Call:
    run: Run
    execution: Execution
    configurable: Mapping[str, Any]
    tool_call: str | None
    name: str
    sections: Mapping[str, Json]
    """The action, the context and the alternatives."""
    action: object
    """The action as it was given."""
    idempotent: bool
    key: tuple[str | None, str, str]
    """Equal for identical calls."""
    nth: int
    """How many identical calls this execution has made before."""

    @classmethod
    def here(
        cls,
        action: object,
        name: str | None,
        context: object = None,
        alternatives: Iterable[object] = (),
        idempotent: bool = False,
        tool_call: str | None = None,
    ) -> Call | Replayed:
        """The call that the running code is making."""
        try:
            config = get_config()
        except RuntimeError:
            raise GateError(
                "a gate works only inside a running graph; this action did not run"
            ) from None
        configurable, frame = config.get("configurable", {}), callbacks.frame_of(config)
        if double := replaying.find_double(config.get("callbacks")):
            about = config.get("metadata", {})
            task, node = compat.task_of(about)[:2] if compat.in_task(configurable) else ("", None)
            name, sections = _named(name, node), _sections(action, context, alternatives)
            return Replayed(double, task, name, sections, tool_call or frame.call, bool(tool_call))
        if not compat.in_task(configurable):  # As in an edge function that update_state calls.
            raise GateError(
                "a gate works only inside a running graph's task; this action did not run"
            )
        writer = writer_of(configurable[compat.CHECKPOINTER])
        run, execution = frame.run, frame.execution
        if run is None or execution is None or run is not callbacks.run_of(config):
            raise GateError(
                "this gate is cut off from its run; pass on the node's config['callbacks'], "
                "and give a graph with a thread of its own a config of its own"
            )
        assert run.writer is writer
        compat.check_task(config, (each.ns for each in execution.outwards()))
        name, sections = _named(name, execution.node), _sections(action, context, alternatives)
        tool_call = tool_call or frame.call
        key = (tool_call, name, sha256(canonical(sections["action"])))
        with execution.lock:
            nth = execution.calls[key]
            execution.calls[key] += 1
        return cls(
            run, execution, configurable, tool_call, name, sections, action, idempotent, key, nth
        )

    @contextmanager
    def deciding(self) -> Iterator[None]:
        """Wraps the gate's decision, so that a stop is noted and cannot be lost."""
        stops, occurrence = callbacks.stops_of(self.run), (self.key, self.nth)
        self.execution.deciding.add(token := object())
        try:
            callbacks.check_not_stopped(callbacks.here(), occurrence)
            tasks = list(compat.tasks(self.configurable))
            try:
                self._keep_out_of_caches([*tasks, *compat.tasks(self.run.outer_configurable)])
                yield
            except GraphBubbleUp as error:
                drop = tasks[-1].drop_writes if tasks else lambda: None
                stop = Stop(error, self.name, self.execution, occurrence, drop)
                callbacks.stopped(stops.add(stop))
                raise
        except Exception:
            self.allow_retry()
            raise
        finally:
            self.execution.deciding.discard(token)
        stops.answered(self.execution, occurrence)

    def _keep_out_of_caches(self, tasks: list[compat.RunningTask]) -> None:
        """A cached result would answer for the gate, in any thread, with no request at all.

        The gate's own task is kept out of the cache. A cached task around it is refused, because it
        can finish, and be cached, in a later run that never reaches the gate.
        """
        if tasks:
            tasks[0].keep_out_of_cache()
        if further_out := next((task for task in tasks[1:] if task.cached), None):
            raise CannotPause(
                f"gate {self.name!r} is inside {further_out.name!r}, whose cache_policy would give "
                "its result to later calls without a gate. This action did not run. Cache only "
                "nodes and tasks that have no gate inside them"
            )

    def allow_retry(self) -> None:
        """The call failed, so an identical one after it is a retry and not a second action."""
        with self.execution.lock:
            if self.execution.calls[self.key] == self.nth + 1:
                self.execution.calls[self.key] = self.nth

    @property
    def can_pause(self) -> bool:
        """Under checkpointer=False every run has new tasks, so no receipt would find its gate."""
        if self.configurable.get(compat.REPLAY_STATE):  # Time travel loads subgraphs another way.
            return True
        # By id, because a @task has a namespace of its own at its caller's checkpoint.
        ids, task = self.checkpoints, self.execution.ns
        saved = {id for ns, id in ids.items() if not ns or ns in self.run.loaded.namespaces}
        return all(id in saved for ns, id in ids.items() if task.startswith(f"{ns}|"))

    @property
    def checkpoints(self) -> dict[str, str]:
        return dict(self.configurable[channels.CHECKPOINT_MAP])

    def occurrence(self) -> Occurrence:
        return Occurrence(
            run=self.run.id,
            graph=self.run.graph,
            for_waking=partial(waking.notes_of, self.run),
            node=self.execution.node,
            task=self.execution.ns,
            checkpoints=self.checkpoints,
            place=sha256(repr((self.execution.place, self.tool_call, self.name)))[:32],
            tool_call=self.tool_call,
            nth=self.nth,
            met=self.execution.met,
            edited=self.run.given.edits,
            lookups=self.run.gates.lookups,
        )
