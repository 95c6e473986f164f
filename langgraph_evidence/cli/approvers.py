"""The command with which an admin lists, enrols and revokes approvers."""

from __future__ import annotations

from typing import Annotated, Literal

import typer

from langgraph_evidence.cli import approver, files, options, output
from langgraph_evidence.cli.options import AsJson, Db, argument, open_ledger, option, optional
from langgraph_evidence.errors import EvidenceError

MAX_KEY_BYTES = 16_000


def approvers(
    policy: Annotated[str, option("FILE", "The policy, which has the admins' keys.")],
    do: Annotated[
        Literal["list", "enrol", "revoke"], argument("[list|enrol|revoke]", "By default, list.")
    ] = "list",
    person: Annotated[str | None, argument("ID", "Whom to enrol or revoke.")] = None,
    public_key: str | None = optional(
        "FILE", "Their .pub file or passkey line, or - for stdin. Without it, revoke takes all."
    ),
    roles: Annotated[
        list[str] | None, typer.Option("--role", metavar="NAME", help="To enrol for. Repeatable.")
    ] = None,
    name: str | None = optional("TEXT", "The name that pages show."),
    key: str | None = optional("FILE", "Your own key, to sign the request at once as an admin."),
    reason: str | None = optional("TEXT", "Why, with --key. Asked for if left out."),
    yes: options.Yes = False,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """List who may sign, or ask to enrol or revoke someone.

    A request to enrol or revoke counts once an admin has signed it: with --key, with `sign`, or in
    the console.
    """
    if do == "list":
        if person or public_key or roles or name or key:
            raise EvidenceError("say what to do with that: approvers enrol ID, or revoke ID")
        return output.show(open_ledger(db, policy).approvers(), as_json)
    if person is None:
        raise EvidenceError(f"say whom: approvers {do} ID")
    if do == "revoke" and (roles or name):
        raise EvidenceError("revoke takes keys away; to change roles or a name, enrol again")
    line = None if public_key is None else _line(public_key)
    if key is not None:
        approver.require_key(key)
    ledger = open_ledger(db, policy, writes=True)
    if do == "revoke":
        payload = ledger.revoke(person, line)
    elif line is None:
        raise EvidenceError("give their public key with --public-key FILE; --key is your own")
    else:
        payload = ledger.enrol(person, line, roles=roles or (), name=name)
    id = payload["request"]["id"]
    if key is not None:
        return approver.sign(
            [id], key, "approve", reason, None, yes, False, None, db, policy, as_json
        )
    if as_json:
        return output.say_json(payload)
    output.say(f"Request {id} is open. Nothing changes until an admin signs it: sign {id[:8]}")


def _line(path: str) -> str:
    """The one key in a file. No message quotes it, in case it is a private one."""
    try:
        text = files.read(path, "public key", MAX_KEY_BYTES).decode("utf-8-sig")
    except ValueError:
        raise EvidenceError(f"{path}: the public key is not UTF-8 text; save it as UTF-8") from None
    lines = [line for line in map(str.strip, text.splitlines()) if line and line[0] != "#"]
    if "PRIVATE KEY" in text:
        raise EvidenceError(f"{path}: this is a private key; give the .pub file beside it")
    if len(lines) != 1:
        raise EvidenceError(f"{path}: it has {len(lines)} lines; give one key, on one line")
    return lines[0]


COMMANDS = (approvers,)
