"""A request in the terminal: the whole of it before signing, and what became of a receipt."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from langgraph_evidence.cli import output

if TYPE_CHECKING:
    from langgraph_evidence.approval.request import Request

_WARNINGS = {
    "action_changed": "The action changed after an earlier request",
    "rule_changed": "The rule changed after an earlier request",
    "ran": "This action already ran, and approving runs it again",
    "in_doubt": "This action may have run already; check before you approve",
}


def in_full(request: Request) -> list[str]:
    """Every field that the digest covers, with the action nearest to the question."""
    from langgraph_evidence.approval.show import fields
    from langgraph_evidence.render.blocks import signed_fields

    document = request.document()
    last = ("asked_by", "history", "alternatives", "context", "action")
    header = {name: value for name, value in document.items() if name not in last}
    lines = [f"Request {request.id}", *output.table(fields(header), "  ")]
    for name in last:
        lines += ["", *output.table(signed_fields(request.marked[name], (name,)), "  ")]
    return [*lines, "", f"Digest {request.digest}"]


def warnings(request: Request) -> list[str]:
    """What a person must not overlook."""
    from langgraph_evidence.record.canonical import timestamp
    from langgraph_evidence.record.unproven import plain

    history, found = request.marked["history"], []
    for event in history if isinstance(history, list) else ():
        if isinstance(event, dict) and (text := _WARNINGS.get(str(plain(event.get("what"))))):
            found.append(f"{text} ({event.get('detail')}).")
    if request.header.rule.band == "review":
        found.append("This action was let through already. You review it; you cannot stop it.")
    if request.header.expires is not None and request.header.expires <= timestamp():
        found.append("This request has expired, so its receipt will be refused.")
    return [f"WARNING: {text}" for text in dict.fromkeys(found)]


def filed(payload: dict[str, Any], verdict: str, as_json: bool) -> None:
    """Say where the request stands, now that a receipt with this verdict is filed."""
    if as_json:
        return output.say_json(payload)
    request, signers = payload["request"], payload["signed_by"]
    missing = request["rule"]["quorum"] - len(signers) if verdict == "approve" else 0
    if missing > 0:
        then = f"It waits for {output.count(missing, 'more signature')}."
    elif request["rule"]["band"] == "review":
        then = "The review is closed."
    else:
        then = "It is decided. The thread goes on when the application calls resume_ready()."
    output.say(f"Filed: {verdict} on request {request['id']}, by {', '.join(signers)}.", then)
