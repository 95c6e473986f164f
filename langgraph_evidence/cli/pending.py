"""`pending`."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from langgraph_evidence.cli import output, request_text
from langgraph_evidence.cli.options import (
    AnyThread,
    AsJson,
    Db,
    PolicyFile,
    check_thread,
    open_ledger,
)
from langgraph_evidence.errors import EvidenceError


def command(
    thread: AnyThread = None,
    request: Annotated[
        str | None, typer.Option(metavar="ID", help="Only this request. A unique prefix will do.")
    ] = None,
    db: Db = None,
    policy: PolicyFile = None,
    as_json: AsJson = False,
) -> None:
    """List what waits for a signature, for whom, and since when.

    With --json, it prints the payloads. A file with one of them is all that `sign` needs.
    """
    from langgraph_evidence.history.waiting import waiting

    if thread is not None and request is not None:
        raise EvidenceError("give a thread or --request, not both")
    ledger = open_ledger(db, policy)
    check_thread(ledger, thread)
    found = ledger.pending(thread) if request is None else [waiting(ledger._session, request)]
    if as_json:
        return output.say_json(found)
    halted = [each for each in found if each["request"]["rule"]["band"] != "review"]
    reviews = [each for each in found if each["request"]["rule"]["band"] == "review"]
    output.say(f"Waiting for a signature: {len(halted) or 'none'}")
    for payload in halted:
        output.say("", *_summary(payload))
    if reviews:
        output.say("", f"Let through already, and up for review: {len(reviews)}")
    for payload in reviews:
        output.say("", *_summary(payload))


def _summary(payload: dict[str, Any]) -> list[str]:
    from langgraph_evidence.approval.request import Request
    from langgraph_evidence.approval.show import visible
    from langgraph_evidence.record import times
    from langgraph_evidence.render.blocks import signed_fields

    request = Request.from_payload(payload)
    header, signers = request.header, payload["signed_by"]
    rule = header.rule
    rows = [
        ("gate", f"{visible(header.name)}, under rule {rule.name}"),
        ("thread", visible(header.thread)),
        ("since", times.shown(header.created)),
        *([("expires", times.shown(header.expires))] if header.expires else []),
        ("for", f"{' or '.join(rule.roles)}; {len(signers)} of {rule.quorum} signed"),
        *([("signed by", ", ".join(signers))] if signers else []),
        *signed_fields(request.marked["action"], ("action",)),
    ]
    warnings = [] if rule.band == "review" else request_text.warnings(request)
    return [request.id, *output.table(rows, "  "), *(f"  {line}" for line in warnings)]
