"""Resuming threads through an Agent Server, with the assistant and the config that asked."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, get_args
from urllib.parse import urlsplit

from langgraph_sdk import get_sync_client
from langgraph_sdk.errors import (
    ConflictError,
    NotFoundError,
    PermissionDeniedError,
    UnprocessableEntityError,
)

from langgraph_evidence.approval.case import OPEN, Case
from langgraph_evidence.errors import Code, EvidenceError, ReceiptRefused
from langgraph_evidence.gate import owner, waking
from langgraph_evidence.ledger import Ledger
from langgraph_evidence.record import channels
from langgraph_evidence.runs.plan import Plan, Wait
from langgraph_evidence.runs.redact import describe
from langgraph_evidence.runs.writer import Writer
from langgraph_evidence.worker.threads import NOT_RESUMED

TOKEN = "LANGGRAPH_EVIDENCE_SERVER_TOKEN"
"""Holds a bearer token, for a server with its own `auth`. The SDK finds an API key by itself."""
_ADDED_BY_THE_SERVER = ("graph_id", "assistant_id")


class Server:
    def __init__(
        self, url: str, ledgers: Sequence[Any], options_for: waking.OptionsFor | None
    ) -> None:
        if len(ledgers) != 1 or not isinstance(ledgers[0], Ledger):
            raise EvidenceError("with a server, give its ledger: Worker(Ledger.open(db), server=…)")
        try:
            parts, _ = urlsplit(url), urlsplit(url).port
        except ValueError as error:
            raise EvidenceError(f"the server's URL is malformed: {error}") from None
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise EvidenceError("the server's URL must begin with http:// or https://")
        if options_for:
            raise EvidenceError(
                "options_for is not for a server, which keeps each run's config and context"
            )
        session, token = ledgers[0]._session.writable(), os.environ.get(TOKEN)
        self.writer = Writer(session, capture=False, background=session.db, scope=())
        self.holders: Sequence[Any] = [session]
        headers = {"Authorization": f"Bearer {token}"} if token else None
        self._client: Any = get_sync_client(url=url, headers=headers)

    def check(self) -> Plan[None]:
        try:
            yield _blocking(self._client.assistants.search, limit=1)
        except PermissionDeniedError:
            return  # It knows us, and may still let us run threads.
        except Exception as error:
            raise EvidenceError(
                f"cannot use the server: {describe(error)}. It is given the API key in "
                f"LANGGRAPH_API_KEY, and the bearer token in {TOKEN}"
            ) from error

    def resume(self, cases: Sequence[Case]) -> Plan[Any]:
        case, thread = cases[0], cases[0].opened.thread
        try:
            yield _blocking(self._client.threads.get, thread)
        except (NotFoundError, UnprocessableEntityError):
            return NOT_RESUMED  # Another application's, or its id is no UUID.
        asked = yield _blocking(self._run_that_asked, case)
        drawn = yield _blocking(self._client.assistants.get_graph, asked["assistant_id"])
        node = channels.nodes_in(case.task)[0]
        if case.status in OPEN and node not in {each["id"] for each in drawn["nodes"]}:
            yield from waking.strand(self.writer.commit, case, owner.GONE.format(f"node {node!r}"))
            return NOT_RESUMED
        return (yield _blocking(self._run, cases, asked))

    def _run_that_asked(self, case: Case) -> Any:
        thread, checkpoint = case.opened.thread, case.opened.checkpoints[""]
        while True:
            state = self._client.threads.get_state(thread, checkpoint_id=checkpoint)
            made = state["metadata"] or {}
            # An edit is no run, and so has no config.
            if made.get("source") not in ("update", "fork") or not state["parent_checkpoint"]:
                break
            checkpoint = state["parent_checkpoint"]["checkpoint_id"]
        try:
            return self._client.runs.get(thread, made["run_id"])
        except (KeyError, NotFoundError):
            raise EvidenceError(
                "the server does not have the run that asked, so its config is not known; run the "
                "thread there yourself, with no input"
            ) from None

    def _run(self, cases: Sequence[Case], asked: Mapping[str, Any]) -> Any:
        try:
            result = self._client.runs.wait(
                cases[0].opened.thread,
                asked["assistant_id"],
                command={"resume": waking.command(cases).resume},
                multitask_strategy="reject",
                durability="sync",
                raise_error=False,
                **_options_of(asked["kwargs"]),
            )
        except ConflictError:
            raise ReceiptRefused("busy", "the server has another run in this thread") from None
        if isinstance(result, dict) and (error := result.get(channels.ERROR)):
            code, _, message = str(error.get("message")).partition(": ")
            for refusal in get_args(Code):
                if (error.get("error"), code) == ("StandDown", refusal):
                    raise ReceiptRefused(refusal, message)
            raise EvidenceError(f"on the server, {error.get('error')}: {error.get('message')}")
        return result


def _options_of(run: Mapping[str, Any]) -> dict[str, Any]:
    """The server takes `configurable` or `context`, and copies it to the other."""
    config = run.get("config") or {}
    configurable = config.get("configurable") or {}
    kept = {key: config[key] for key in ("recursion_limit", "tags") if key in config}
    own = waking.lasting(run.get("context") or {}, *_ADDED_BY_THE_SERVER)
    if configurable.get("__context_provided__"):
        return {"config": kept, "context": own}
    return {"config": kept | {"configurable": own}}


def _blocking(function: Callable[..., Any], *args: Any, **options: Any) -> Wait:
    call = partial(function, *args, **options)
    return Wait(call, partial(asyncio.to_thread, call))
