"""A run's first row: who started it, with what, and whether that makes them an asker."""

from __future__ import annotations

import platform
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from typing import Any

from langgraph_evidence import compat
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.encode import Typed, storable
from langgraph_evidence.record.rows import embed
from langgraph_evidence.requests import askers, delivery
from langgraph_evidence.runs import scope
from langgraph_evidence.runs.start import Given, Loaded
from langgraph_evidence.runs.state_rows import rolled_back_to
from langgraph_evidence.store import read, requests
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op


@cache
def versions() -> dict[str, str]:
    packages = ("langgraph", "langchain-core", "langgraph-evidence")
    return {"python": platform.python_version(), **{name: version(name) for name in packages}}


@dataclass
class FirstRow:
    run: str
    graph: str | None
    configurable: Mapping[str, Any]
    given: Given
    loaded: Loaded
    answer: Typed | None
    """With durability="exit", LangGraph never stores an answer that was used, so the row does."""
    capture: bool
    scope_keys: tuple[str, ...]
    asker: str | None = None
    """The run's actor, if they do more than resume. Known once the row is written."""

    def __post_init__(self) -> None:
        self.actor = compat.actor(self.configurable)

    def append(self, txn: Txn) -> Op[None]:
        given, actor = self.given, self.actor
        app, reason = self.configurable.get("app_version"), self.configurable.get("reason")
        starts = new_input = given.kind == "input"
        if app is None and not new_input:  # Whoever resumes a thread seldom has its config.
            for last in (yield from txn.query(read.newest(txn.thread, "run", 1))):
                with suppress(EvidenceError):
                    app = last.fields.get("app_version")
        is_newest = txn.root is not None and txn.root == self.loaded.newest
        back = None if is_newest else (yield from rolled_back_to(txn))
        forks = None if new_input else ((yield from self._forks_from(txn)) or back)
        if given.kind == "none" and actor is not None and not self.loaded.resumes:
            starts = yield from askers.nobody_yet(txn)
        asks = starts or given.ignored or given.edits or bool(forks)
        asks = asks or (yield from self._answers_question(txn))
        if asks:
            self.asker = actor and storable(actor)
            yield from askers.add(txn, actor, anew=new_input)
        own = scope.recorded(
            self.configurable, self.scope_keys, txn.policy.personal if txn.policy else ()
        )
        txn.append(
            "run",
            run=self.run,
            graph=self.graph,
            scope=None if own is None else embed(own),
            given=given.kind,
            edits=given.edits or None,
            forks=forks,
            rolled_back=back,
            asks=None if actor is None else asks,
            actor=txn.value(actor),
            reason=txn.value(None if reason is None else str(reason)),
            answer=txn.value(self.answer),
            unsigned=given.unsigned or None,
            app_version=None if app is None else storable(str(app)),
            versions=versions(),
            capture=None if self.capture else False,
            policy=txn.policy_digest(),
            durability=self.configurable.get(compat.DURABILITY, "async"),
        )

    def _forks_from(self, txn: Txn) -> Op[str | None]:
        """The checkpoint from which this run starts a branch, if it does."""
        if not (chosen := self.configurable.get("checkpoint_id")):
            return None
        latest = yield from txn.query(txn.tables.latest(self.configurable.get("checkpoint_ns", "")))
        # With no answer to deliver, LangGraph forks even at the newest checkpoint.
        forks = str(chosen) != latest or (self.given.resume is None and not self.loaded.on_branch)
        return str(chosen) if forks else None

    def _answers_question(self, txn: Txn) -> Op[bool]:
        """An answer to a plain `interrupt()` is input, and can shape the action like any other."""
        for address, answer in self.given.answers.items():
            if (address is None and answer is None) or delivery.is_for_gate(answer):
                continue
            if address is None:
                return not self.loaded.only_gates
            if not (yield from txn.query(requests.case(txn.thread, address))):
                return True
        return False
