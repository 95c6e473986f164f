"""`sign`."""

from __future__ import annotations

import json
import os
import re
from typing import Annotated, Any, Literal

import typer

from langgraph_evidence.cli import files, output, prompt, request_text
from langgraph_evidence.cli.options import AsJson, Db, PolicyFile, Yes, open_ledger
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.staging import free

MAX_PAYLOAD_BYTES = 64_000_000

Verdict = Literal["approve", "reject", "request_changes"]
_VERDICTS: tuple[Verdict, ...] = ("approve", "reject", "request_changes")


def command(
    target: Annotated[
        str,
        typer.Argument(
            metavar="REQUEST_OR_FILE",
            help="A request id or a unique prefix of one; or a payload file, or - for stdin.",
        ),
    ],
    key: Annotated[
        str,
        typer.Option(
            "--key",
            metavar="FILE",
            help="An OpenSSH private key, or the .pub file of a key in the SSH agent.",
        ),
    ],
    verdict: Annotated[
        Verdict | None, typer.Option(help="Asked for if left out; with --yes it is approve.")
    ] = None,
    reason: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Why. Asked for if left out.")
    ] = None,
    yes: Yes = False,
    print_only: Annotated[
        bool, typer.Option("--print", help="Print the receipt instead of submitting it.")
    ] = False,
    out: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Write the receipt to a new file instead."),
    ] = None,
    db: Db = None,
    policy: PolicyFile = None,
    as_json: AsJson = False,
) -> None:
    """Show a request in full, and sign a verdict on it.

    Given a request id, it submits the receipt to --db. Given a payload file, it needs no database
    and prints only the receipt on stdout, for `submit`.
    """
    from langgraph_evidence.history.waiting import waiting
    from langgraph_evidence.signing import sign, signable

    # Before any question, so that nobody types a reason in vain.
    if "PRIVATE KEY" in key or not os.path.exists(os.path.expanduser(key)):
        raise EvidenceError("--key names no file; give the path of your OpenSSH key")
    if out is not None:
        free(out)

    ledger = None
    if re.fullmatch(r"[0-9a-fA-F]{1,32}", target) and not os.path.isfile(target):
        ledger = open_ledger(db, policy)
        payload = waiting(ledger._session, target)
    else:
        payload = _one(files.read_json(target, "payload", MAX_PAYLOAD_BYTES))
    request = signable(payload)
    output.note(*request_text.in_full(request), *request_text.warnings(request), "")

    verdict = verdict or ("approve" if yes else _ask_verdict())
    reason = prompt.ask("Reason", "--reason") if reason is None else reason
    prompt.confirm(f"Sign '{verdict}' on request {request.id}?", yes)
    receipt = sign(payload, key, verdict=verdict, reason=reason)

    if out is not None:
        files.create(out, json.dumps(receipt, indent=2) + "\n")
        output.note(f"Wrote {out}. It counts once it is filed with `submit`.")
    elif ledger is None or print_only:
        output.say_json(receipt)
        output.note("Signed. The receipt counts once it is filed with `submit`.")
    else:
        request_text.filed(ledger.submit(receipt), verdict, as_json)


def _one(document: Any) -> Any:
    """A payload stands alone, or in the list that `pending --json` prints."""
    if not isinstance(document, list):
        return document
    if len(document) != 1:
        raise EvidenceError(
            f"the file lists {len(document)} requests; "
            "save just one with `pending --request ID --json`"
        )
    return document[0]


def _ask_verdict() -> Verdict:
    while True:
        answer = prompt.ask(f"Verdict ({', '.join(_VERDICTS)})", "--reason and --yes").lower()
        matches = [each for each in _VERDICTS if each.startswith(answer.replace(" ", "_"))]
        if len(matches) == 1:
            return matches[0]
