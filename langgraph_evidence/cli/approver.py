"""Commands for whoever signs: seeing what waits, and signing or cancelling it."""

from __future__ import annotations

import json
import os
import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

import typer

from langgraph_evidence.approval.show import count, listed, visible
from langgraph_evidence.cli import files, options, output
from langgraph_evidence.cli.options import AsJson, Db, argument, flag, open_ledger, option, optional
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.staging import free

if TYPE_CHECKING:
    from langgraph_evidence.approval.request import Deadline, Request
    from langgraph_evidence.ledger import FrontLedger

MAX_PAYLOAD_BYTES = 64_000_000
_GOES_ON = "The thread goes on when the application's worker, or resume_ready(), picks it up."

Verdict = Literal["approve", "reject", "request_changes"]
_VERDICTS: tuple[Verdict, ...] = get_args(Verdict)


def pending(
    thread: options.AnyThread = None,
    request: str | None = optional("ID", "Only this request. A unique prefix will do."),
    db: Db = None,
    policy: options.PolicyFile = None,
    as_json: AsJson = False,
    role: str | None = optional("NAME", "Only what this role may sign by now."),
    approver: str | None = optional("ID", "Only what this person can still sign."),
    graph: str | None = optional("NAME", "Only what this graph asked."),
    scope: Annotated[
        list[str] | None, option("KEY=VALUE", "Only in this scope. Repeatable.")
    ] = None,
    after: options.After = None,
    limit: Annotated[int | None, option("N", "The size of a page. By default, all.")] = None,
    attention: bool = flag("--attention", "List the requests that are stuck instead."),
) -> None:
    """List what waits for a signature, for whom, and since when.

    With --json, it prints the payloads. A file with one of them is all that `sign` needs.
    """
    from langgraph_evidence.history import queues

    filters: dict[str, Any] = {"role": role, "approver": approver, "graph": graph}
    filters |= {"scope": _scope(scope) if scope else None, "after": after, "limit": limit}
    given = [f"--{name}" for name, value in filters.items() if value is not None]
    if thread is not None and request is not None:
        raise EvidenceError("give a thread or --request, not both")
    if attention and (given or request is not None):
        raise EvidenceError(f"give --attention or {[*given, '--request'][0]}, not both")
    if given and request is not None:
        raise EvidenceError(f"give --request or {given[0]}, not both")
    ledger = open_ledger(db, policy)
    ledger.require_thread(thread)
    if attention:
        stuck = ledger.attention()
        stuck[:] = [item for item in stuck if thread in (None, item["thread"])]
        return output.show(stuck, as_json)
    found = (
        ledger.pending(thread, **filters) if request is None else [ledger.waiting_payload(request)]
    )
    if not found:
        for name in ledger.unknown_names(role, approver):
            output.remark(f"No policy has the {name}.")
    if len(found) == limit:
        last = found[-1]["request"]["id"]
        filters.update(after=last, limit=1)
        if ledger.pending(thread, **filters):
            output.hint_next_page(last)
    if as_json:
        return output.say_json(found)
    edited = ledger.read(queues.edited(thread))
    halted = [each for each in found if each["request"]["rule"]["band"] != "review"]
    reviews = [each for each in found if each["request"]["rule"]["band"] == "review"]
    output.say(f"Waiting for a signature: {len(halted) or 'none'}")
    for payload in halted:
        output.say("", *_summary(payload, edited))
    if reviews:
        output.say("", f"Let through already, and up for review: {len(reviews)}")
    for payload in reviews:
        output.say("", *_summary(payload, edited))


def _scope(pairs: list[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for key, _, value in (pair.partition("=") for pair in pairs):
        if not (key and value) or found.setdefault(key, value) != value:
            raise EvidenceError("give --scope as KEY=VALUE, such as tenant=acme, once for each key")
    return found


def _summary(payload: dict[str, Any], edited: set[str]) -> list[str]:
    from langgraph_evidence.approval.request import Request
    from langgraph_evidence.record import times
    from langgraph_evidence.render import warnings
    from langgraph_evidence.render.blocks import signed_fields
    from langgraph_evidence.render.terms import corrections, deadline, progress, terms

    request = Request.from_payload(payload)
    header, signers = request.header, payload["signed_by"]
    rule = header.rule
    rows = [
        ("gate", f"{visible(header.name)}, under rule {rule.name}"),
        ("thread", visible(header.thread)),
        ("since", times.shown(header.created)),
        *terms(header, deadline(payload)),
        ("for", progress(payload)),
        *([("signed by", ", ".join(signers))] if signers else []),
        *signed_fields(request.marked["action"], ("action",)),
        *corrections(payload),
    ]
    cautions = warnings.lines(request, request.id in edited)
    return [request.id, *output.table(rows, "  "), *(f"  {line}" for line in cautions)]


def sign(
    target: Annotated[
        list[str],
        argument(
            "REQUEST_OR_FILE...",
            "Request ids, or unique prefixes of them; or one payload file, or - for stdin.",
        ),
    ],
    key: Annotated[
        str, option("FILE", "An OpenSSH private key, or the .pub file of a key in the SSH agent.")
    ],
    verdict: Verdict | None = typer.Option(
        None, help="Asked for if left out; with --yes it is approve."
    ),
    reason: str | None = optional("TEXT", "Why. Asked for if left out."),
    changes: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="PATH=VALUE",
            help="Correct an editable field, and approve. Repeatable.",
        ),
    ] = None,
    yes: options.Yes = False,
    print_only: bool = flag("--print", "Print the receipt instead of submitting it."),
    out: str | None = optional("FILE", "Write the receipt to a new file instead."),
    db: Db = None,
    policy: options.PolicyFile = None,
    as_json: AsJson = False,
) -> None:
    """Show a request in full, and sign a verdict on it.

    Given a request id, it submits the receipt to --db. Given a payload file, it needs no database
    and prints only the receipt on stdout, for `submit`. Several ids get one verdict and reason.
    """
    from langgraph_evidence import signing
    from langgraph_evidence.cli import correcting
    from langgraph_evidence.history import queues
    from langgraph_evidence.render import warnings
    from langgraph_evidence.render.terms import corrections, deadline

    # Check the files before any question, so that nobody types a reason in vain.
    require_key(key)
    if out is not None:
        free(out)

    are_ids = all(re.fullmatch(r"[0-9a-fA-F]{1,32}", t) and not os.path.isfile(t) for t in target)
    if target[1:] and not are_ids:
        raise EvidenceError("give request ids or one payload file; nothing was signed")
    if target[1:] and (print_only or out is not None):
        raise EvidenceError("--print and --out take one request, as `submit` takes one receipt")
    if changes and (target[1:] or verdict not in (None, "approve")):
        raise EvidenceError("--set corrects and approves one request; nothing was signed")

    ledger, edited = None, set[str]()
    if are_ids:
        ledger = open_ledger(db, policy, writes=out is None and not print_only)
        by_id = {each["request"]["id"]: each for each in map(ledger.waiting_payload, target)}
        payloads = list(by_id.values())
        edited = ledger.read(queues.edited(None))
    else:
        payloads = [_single_payload(files.read_json(target[0], "payload", MAX_PAYLOAD_BYTES))]
    requests = [signing.signable(payload) for payload in payloads]
    edit = correcting.edit_from(requests[0], changes) if changes else None
    for request, payload in zip(requests, payloads, strict=True):
        shown, own = correcting.preview(request, edit)
        cautions = warnings.lines(request, request.id in edited)
        changed = output.table([*corrections(payload), *own])
        output.remark(*_in_full(shown, deadline(payload)), *changed, *cautions, "")

    verdict = verdict or ("approve" if yes or edit else _ask_verdict())
    reason = output.ask("Reason", "--reason") if reason is None else reason
    which = f"all {len(requests)} requests" if requests[1:] else f"request {requests[0].id}"
    output.confirm(f"Sign '{verdict}' on {which}{', as corrected' * bool(edit)}?", yes)
    own_key = signing.Key(key)
    receipts = [signing.receipt_for(each, own_key, verdict, reason, edit) for each in requests]

    if out is not None:
        files.create(out, json.dumps(receipts[0], indent=2) + "\n")
        output.remark(f"Wrote {out}. It counts once it is filed with `submit`.")
    elif ledger is None or print_only:
        output.say_json(receipts[0])
        output.remark("Signed. The receipt counts once it is filed with `submit`.")
    elif target[1:]:
        _file_all(ledger, receipts, verdict, as_json)
    else:
        _say_filed(ledger.submit(receipts[0]), verdict, as_json)


def require_key(key: str) -> None:
    if "PRIVATE KEY" in key or not os.path.exists(os.path.expanduser(key)):
        raise EvidenceError("--key names no file; give the path of your OpenSSH key")


def _file_all(ledger: FrontLedger, receipts: list[Any], verdict: str, as_json: bool) -> None:
    """If any would be refused, none is filed. Each is then filed in a transaction of its own."""
    filed = []
    try:
        for receipt in receipts:
            ledger.try_receipt(receipt)
        for receipt in receipts:
            filed.append(ledger.submit(receipt))
            if not as_json:
                _say_filed(filed[-1], verdict, as_json)
    except EvidenceError:
        stopped = receipt["statement"]["request"]
        output.remark(f"Stopped at request {stopped}. Filed: {len(filed)} of {len(receipts)}.")
        raise
    if as_json:
        output.say_json(filed)


def _single_payload(document: Any) -> Any:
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
        answer = output.ask(f"Verdict ({', '.join(_VERDICTS)})", "--reason and --yes").lower()
        matches = [each for each in _VERDICTS if each.startswith(answer.replace(" ", "_"))]
        if len(matches) == 1:
            return matches[0]


def _in_full(request: Request, ends: Deadline) -> list[str]:
    """Every field that the digest covers, with the action nearest to the question."""
    from langgraph_evidence.render.blocks import signed_fields
    from langgraph_evidence.render.terms import terms

    document = request.document()
    last = ("asked_by", "history", "alternatives", "context", "action")
    header = {name: value for name, value in document.items() if name not in last}
    lines = [f"Request {request.id}", *output.table(signed_fields(header), "  ")]
    # The scope and the time of expiry stand in the header already.
    wanted = ["escalates", "on expiry", *["expires"] * (ends.time != request.header.expires)]
    if said := [term for term in terms(request.header, ends) if term[0] in wanted]:
        lines += ["", *output.table(said, "  ")]
    for name in last:
        lines += ["", *output.table(signed_fields(request.marked[name], (name,)), "  ")]
    return [*lines, "", f"Digest {request.digest}"]


def submit(
    file: Annotated[str, argument("RECEIPT_FILE", "What `sign` printed, or - for stdin.")],
    db: Db = None,
    policy: options.PolicyFile = None,
    as_json: AsJson = False,
) -> None:
    """File a receipt that was signed elsewhere."""
    from langgraph_evidence.approval.receipt import MAX_TEXT, Receipt

    receipt = files.read_json(file, "receipt", MAX_TEXT)
    payload = open_ledger(db, policy).submit(receipt)
    _say_filed(payload, Receipt.parse(receipt).statement.verdict, as_json)


def _say_filed(payload: dict[str, Any], verdict: str, as_json: bool) -> None:
    """Say where the request stands, now that a receipt with this verdict is filed."""
    from langgraph_evidence.approval.approver import RULE

    if as_json:
        return output.say_json(payload)
    request, signers = payload["request"], payload["signed_by"]
    missing = request["rule"]["quorum"] - len(signers) if verdict == "approve" else 0
    short = [rule for rule in payload.get("corrected", {}).get("rules", ()) if rule["missing"]]
    if short and verdict == "approve":
        needs = (
            f"{count(r['missing'], 'more signature')} from {listed(r['roles'], 'or')}"
            for r in short
        )
        then = f"It waits for {', and '.join(needs)}."
    elif missing > 0:
        then = f"It waits for {count(missing, 'more signature')}."
    elif request["rule"]["band"] == "review":
        then = "The review is closed."
    elif request["rule"]["name"] == RULE:
        then = "It is in effect at every gate." if verdict == "approve" else "Nothing changes."
    else:
        then = f"It is decided. {_GOES_ON}"
    output.say(f"Filed: {verdict} on request {request['id']}, by {', '.join(signers)}.", then)


def cancel(
    request: Annotated[str, argument("REQUEST", "Its id, or a unique prefix.")],
    actor: str | None = optional("ID", "Who cancels it. Asked for if left out."),
    reason: str | None = optional("TEXT", "Why. Asked for if left out."),
    db: Db = None,
    policy: options.PolicyFile = None,
    as_json: AsJson = False,
) -> None:
    """End a request that has not run, with no signature.

    Its action does not run, even if it was approved. The node gets the verdict `cancelled`.
    """
    from langgraph_evidence.history import lookup

    ledger = open_ledger(db, policy, writes=True)
    entry = ledger.read(lookup.request(request, "`pending` lists those that wait"))
    output.remark(f"Request {entry.id} is for {entry.name}, in thread {entry.thread_id}.")
    actor = output.ask("Your id", "--actor") if actor is None else actor
    reason = output.ask("Reason", "--reason") if reason is None else reason
    payload = ledger.cancel(entry.id, actor=actor, reason=reason)
    if as_json:
        return output.say_json(payload)
    waits = [_GOES_ON] if entry.checkpoint else []  # An enrolment has no graph.
    output.say(f"Cancelled: request {entry.id}, with no signature.", *waits)


COMMANDS = (pending, sign, submit, cancel)
