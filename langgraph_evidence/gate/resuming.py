"""Going on from a gate: with a receipt in hand, or with the receipts that others have filed."""

from __future__ import annotations

from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig

from langgraph_evidence.approval import guard
from langgraph_evidence.approval.case import OPEN, Case
from langgraph_evidence.errors import GateError, ReceiptRefused
from langgraph_evidence.gate import owner, waking
from langgraph_evidence.gate.call import writer_of
from langgraph_evidence.gate.waking import Options, OptionsFor, for_thread
from langgraph_evidence.record import channels, kinds
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.requests import delivery, inbox, today
from langgraph_evidence.runs.plan import Plan, Wait, adrive, drive
from langgraph_evidence.runs.writer import Writer
from langgraph_evidence.store import requests
from langgraph_evidence.store.cipher import Cipher
from langgraph_evidence.store.log import Txn
from langgraph_evidence.store.ops import Op


def resume(
    graph: Any,
    receipt: Json,
    config: RunnableConfig | None = None,
    *,
    options_for: OptionsFor | None = None,
    **options: Any,
) -> Any:
    """File a receipt, find its thread, and go on. Returns what `invoke` returns.

    Raises `ReceiptRefused` if the receipt does not count. The run gets the `configurable` keys of
    the run that asked, then `config` and `options`, then `options_for(payload)`.
    """
    return drive(_resume(graph, receipt, Options(None, config, options, options_for)))


async def aresume(
    graph: Any,
    receipt: Json,
    config: RunnableConfig | None = None,
    *,
    options_for: OptionsFor | None = None,
    **options: Any,
) -> Any:
    """`resume` for async graphs."""
    return await adrive(_resume(graph, receipt, Options(None, config, options, options_for)))


def resume_ready(
    graph: Any,
    config: RunnableConfig | None = None,
    *,
    options_for: OptionsFor | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Go on with this graph's threads whose requests were decided elsewhere.

    Returns what `invoke` returned, by thread id. A thread that another worker has is skipped. If
    runs fail, the others still get their turn, and then the first error is raised. `config` does
    not override the `configurable` keys that a thread was asked with.
    """
    return drive(_resume_ready(graph, Options(config, None, options, options_for)))


async def aresume_ready(
    graph: Any,
    config: RunnableConfig | None = None,
    *,
    options_for: OptionsFor | None = None,
    **options: Any,
) -> dict[str, Any]:
    """`resume_ready` for async graphs."""
    return await adrive(_resume_ready(graph, Options(config, None, options, options_for)))


def _resume(graph: Any, receipt: Json, options: Options) -> Plan[Any]:
    writer, candidate = writer_of(graph.checkpointer), owner.Candidate.of(graph)
    named = (options.own or {}).get("configurable", {}).get("thread_id")
    thread = (yield from writer.ask(inbox.locate(receipt))) if named is None else str(named)

    def file(txn: Txn) -> Op[inbox.Filed]:
        case, refusal = yield from delivery.file(txn, receipt)
        if case and (found := (yield from owner.find(case, [candidate], True))).graph is None:
            raise GateError(
                f"request {case.id} cannot go on here: {found.stranded}"
                if found.stranded
                else f"request {case.id} is from node {channels.nodes_in(case.task)[0]!r} of "
                "another graph; resume the one that asked or, if it was renamed, use "
                "Command(resume=receipt)"
            )
        if refusal:
            inbox.refuse(txn, case, refusal)
        return inbox.Filed(case, refusal)

    case, refusal = yield from writer.write(thread, file)
    # An expired request's thread is woken, so that it asks again or ends.
    if refusal and not (case and refusal.code == "expired" and case.status in OPEN):
        raise refusal
    assert case is not None
    if case.header.rule.band == "review":  # Its action has run; there is nothing to wake.
        return (yield Wait.method(graph, "get_state", for_thread(thread, options.own))).values
    result = yield from waking.wake(graph, writer, [case], options)
    if refusal := (yield from writer.ask(_why_not_used(writer.session.cipher, case, refusal))):
        raise refusal
    return result


def _why_not_used(
    cipher: Cipher, before: Case, refusal: ReceiptRefused | None
) -> Op[ReceiptRefused | None]:
    """Why the gate did not use the request's receipts. None if it did, or ran without them."""
    case = yield from requests.case_of(before.entry())
    for row in case.rows[len(before.rows) :]:
        if isinstance(row, kinds.Pass | kinds.Stopped):
            return guard.expired(case) if case.verdict == "expired" else None
        if isinstance(row, kinds.Withdrawn):
            return guard.closure(case)
        if isinstance(row, kinds.Replaced):
            code, why = row.code, (yield from inbox.text_of(cipher, row, row.message))
            new = yield from requests.case(case.opened.thread, row.by)
            if new and new.passes:  # Today's rule needs no signature.
                return None
            if new and new.stopped:
                return ReceiptRefused(code, f"{why}; the policy now denies this action")
            return guard.replaced(code, why, bool(case.passes), row.by)
    return refusal


def _resume_ready(graph: Any, options: Options) -> Plan[dict[str, Any]]:
    writer, candidate = writer_of(graph.checkpointer), owner.Candidate.of(graph)
    results, errors = {}, []
    signed = yield from writer.ask(requests.with_receipts())
    for thread in dict.fromkeys(entry.thread_id for entry in signed if entry.status in OPEN):
        try:
            cases = yield from _decided_requests(writer, thread)
            if cases and (yield from waking.owner_of(writer, cases[0], [candidate])):
                results[thread] = yield from waking.wake(graph, writer, cases, options)
        except ReceiptRefused:
            continue  # The refusal is on record.
        except Exception as error:
            error.add_note(f"While resuming thread {thread!r}")
            errors.append(error)
    if errors:
        raise errors[0]
    return results


def _decided_requests(writer: Writer, thread: str) -> Plan[list[Case]]:
    cipher, policy, found = writer.session.cipher, writer.session.policy, []
    for entry in (yield from writer.ask(requests.with_receipts(thread))):
        case = yield from writer.ask(requests.case_of(entry))
        now = yield from writer.ask(today.recount(cipher, policy, case))
        if now.status != case.status:
            yield from writer.write(thread, partial(inbox.recount, request=case.id))
        if now.status == "decided":
            found.append(case)
    return found
