"""The manifest: what a replay will do, on disk before it does any of it."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history.state import Point
from langgraph_evidence.ledger import Ledger
from langgraph_evidence.record import channels, kinds
from langgraph_evidence.record.canonical import Json, timestamp
from langgraph_evidence.replay.recording import Recording, place_of
from langgraph_evidence.runs.first_row import versions
from langgraph_evidence.staging import staged

MODES = ("inspect", "checkpoint_resume", "fresh_run")
UNKNOWN = "unknown"


@dataclass
class Options:
    """The arguments of `replay`, checked, and with the saver's ledger and policy filled in."""

    graph: Any
    thread: str
    mode: str
    manifest: str | os.PathLike[str]
    same: Any
    at: Point
    models: str
    doubles: Mapping[str, Any]
    ledger: Ledger
    policy: Policy | None
    config: Mapping[str, Any]
    context: Any
    plan: bool

    def __post_init__(self) -> None:
        saver: Any = getattr(self.graph, "checkpointer", None)
        if not isinstance(ledger := self.ledger or getattr(saver, "ledger", None), Ledger):
            raise EvidenceError("give a graph on an evidence saver, or ledger=Ledger.open(...)")
        self.ledger, self.doubles, self.config = ledger, self.doubles or {}, self.config or {}
        self.policy = self.policy or getattr(saver, "policy", None) or ledger._session.policy
        if self.mode not in MODES:
            raise EvidenceError(f"{self.mode!r} is no mode; use one of {', '.join(MODES)}")
        if self.models not in ("restored", "fresh"):
            raise EvidenceError(f'models must be "restored" or "fresh", not {self.models!r}')
        if not (self.policy is None or isinstance(self.policy, Policy)):
            raise EvidenceError("policy must be a Policy; for a file, use Policy.from_file(path)")
        if not isinstance(self.doubles, Mapping) or not all(map(callable, self.doubles.values())):
            raise EvidenceError("doubles must be a dict from the name of a gate to a function")
        if self.mode == "inspect":
            if self.same not in (None, "decisions"):
                raise EvidenceError("inspect runs nothing, so it can only compare decisions")
        elif not hasattr(self.graph, "stream_channels_asis"):
            raise EvidenceError(f"{self.mode} needs a compiled graph")
        elif self.same not in ("decisions", "actions") and not self.keys:
            raise EvidenceError(
                "choose beforehand what must be the same: decisions, actions, or a list of keys"
            )
        elif self.mode == "checkpoint_resume" and self.at is None:
            raise EvidenceError("checkpoint_resume needs the point to start at; `log` lists them")

    @property
    def serde(self) -> Any:
        return getattr(self.graph.checkpointer, "serde", None) or JsonPlusSerializer()

    @property
    def keys(self) -> list[str]:
        return list(map(str, self.same)) if isinstance(self.same, list | tuple | set) else []


def describe(options: Options, recording: Recording) -> dict[str, Json]:
    runs, until, nodes = recording.runs, recording.until, recording.nodes_run
    app = options.config.get("configurable", {}).get("app_version")
    why = "the end of this branch"
    if until:
        is_input = isinstance(until, kinds.Run) and until.given == "input"
        why = "a new input" if is_input else "a manual edit"
        why += f" at row {until.seq}; what follows is not replayed"
    manifest = {
        "v": 1,
        "written": timestamp(),
        "mode": options.mode,
        "thread": recording.thread,
        "from": {"checkpoint": recording.start.checkpoint, "row": recording.start.seq},
        "until": {"checkpoint": recording.end.checkpoint, "row": recording.end.seq, "why": why},
        "runs": [run.run for run in runs],
        "input": recording.state["input"],
        "criterion": {"values": options.keys} if options.keys else options.same,
        "recorded": {
            "steps": UNKNOWN if nodes is None else nodes,
            "model_calls": UNKNOWN
            if any(not run.capture for run in runs)
            else [place_of(row.task) for row in recording.model_calls],
            "actions": [
                {
                    "request": action.case.id,
                    "name": action.case.header.name,
                    "band": action.case.header.rule.band,
                    "verdict": action.case.verdict,
                }
                for action in recording.actions
            ],
        },
        "erased": recording.erased_at_start() + recording.erased_later(),
        "application": _then_and_now((run.app_version for run in runs), app and str(app)),
        "policy": _then_and_now(
            (run.policy for run in runs), options.policy and options.policy.digest
        ),
        "libraries": _then_and_now((run.versions for run in runs), versions()),
    }
    if options.mode == "inspect":
        return manifest | {"models": "not called", "restores": {}, "can_run": []}
    restoring = [row.seq for row in recording.model_calls if row.reply]
    return manifest | {
        "models": options.models,
        "restores": {
            "state": [*(recording.state["values"] or ()), *recording.state["unreduced"]],
            "model_rows": restoring if options.models == "restored" else [],
            "result_rows": [
                action.result[0].seq
                for action in recording.actions
                if action.result
                if action.case.header.name not in options.doubles
            ],
            "answer_rows": [run.seq for run in recording.answering],
        },
        "can_run": [node for node in options.graph.nodes if node != channels.START],
        "doubles": sorted(options.doubles),
        "gated_actions": "never called: a double or the recorded result stands in. "
        "A bare gate stops the replay",
        "ungated_code": "runs for real, as does a model call outside LangChain or the run",
        "store": "none"
        if options.graph.store is None
        else "read as it is today; writes stay in memory",
        "cache": "neither read nor written",
        "context": {"then": UNKNOWN, "now": "none" if options.context is None else "given"},
    }


def _then_and_now(then: Iterable[Json], now: Json) -> Json:
    distinct = {json.dumps(item): item or UNKNOWN for item in then}
    return {"then": list(distinct.values()) or [UNKNOWN], "now": now or UNKNOWN}


def write(manifest: Json, path: str | os.PathLike[str]) -> None:
    with staged(path) as draft:
        draft.touch(mode=0o600)  # The manifest holds the thread's input, which may be private.
        with draft.open("w") as file:
            print(json.dumps(manifest, indent=2), file=file, flush=True)
            os.fsync(file.fileno())
