"""A large record, made quickly: requests with real rows, values and passkey signatures.

    fill("big.db", Path("policy.toml"), decisions=100_000)

The rows go through `Txn` with no graph, so the threads verify but have no checkpoints.
"""

import random
from datetime import UTC, datetime, timedelta

from langgraph_evidence import Policy
from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.receipt import Reason, Statement
from langgraph_evidence.approval.request import Header, Request
from langgraph_evidence.record.canonical import canonical, new_id, timestamp
from langgraph_evidence.record.encode import Value
from langgraph_evidence.record.rows import embed
from langgraph_evidence.requests.index import fingerprint
from langgraph_evidence.store import requests
from langgraph_evidence.store.session import Session
from tests.support.authenticators import PASSKEYS_TABLE, Passkey
from tests.support.backend import Backend

RULES = """
[[rules]]
name = "small-refund"
action = "refund"
when = { amount = { lte = 50 } }
band = "act"

[[rules]]
name = "large-refund"
action = "refund"
band = "halt"
roles = ["finance"]

[[rules]]
name = "notice"
action = "notify"
band = "review"
roles = ["finance"]
"""
# By approver: the share that they approve, and their usual seconds to sign.
HABITS = {"finance-lead": (0.85, 900), "finance-deputy": (0.7, 2400), "duty-manager": (1.0, 6)}


def fill(
    db, policy_file, decisions=100_000, waiting=500, per_thread=20, days=365, seed=0, scope=None
):
    """Set up an empty database, write `policy_file`, and add `decisions` closed requests.

    Half are allowed by rule and half are signed. Then come `waiting` requests that block, and as
    many for review. `scope` gives a thread's scope from its number.
    """
    keys = {person: Passkey() for person in HABITS}
    people = (
        f'[approvers.{person}]\nroles = ["finance"]\npasskeys = ["{key.public}"]\n'
        for person, key in keys.items()
    )
    policy_file.write_text("\n".join((PASSKEYS_TABLE, *people, RULES)), encoding="utf-8")
    policy = Policy.from_file(policy_file)
    with Backend("postgres" if "://" in str(db) else "sqlite", str(db)):
        session = Session.open(db, policy, None)
    chance, total = random.Random(seed), decisions + 2 * waiting
    start, step = datetime.now(UTC) - timedelta(days=days), timedelta(days=days) / total

    def write(txn, numbers):
        for number in numbers:
            txn.now, closed = timestamp(start + step * number), number < decisions
            name = "notify" if not closed and number % 2 else "refund"
            amount = chance.randint(1, 50) if closed and number % 2 else chance.randint(51, 5000)
            action = {"order": f"A-{number}", "amount": amount}
            case = _open(txn, name, action, scope and scope(number // per_thread))
            if closed and case.header.rule.band == "halt":
                _sign(txn, case, keys, chance)
            if case.verdict == "reject":
                _note(txn, case, "stopped", verdict="reject")
            elif closed or name == "notify":
                _note(txn, case, "pass", attempt=1, policy=policy.digest)
                _note(txn, case, "outcome", attempt=1, ended="finished")
            requests.add(txn, case, fingerprint(txn.encoder, name, action))
        yield from ()

    for first in range(0, total, per_thread):
        numbers = range(first, min(first + per_thread, total))
        session.write(f"customer-{first // per_thread}", lambda txn, n=numbers: write(txn, n))
    return policy


def passed(txn, name, action):
    """Write a request that a rule lets through, and its pass."""
    case = _open(txn, name, action)
    _note(txn, case, "pass", attempt=1, policy=txn.policy.digest)
    _note(txn, case, "outcome", attempt=1, ended="finished")
    requests.add(txn, case, fingerprint(txn.encoder, name, action))


def _note(txn, case, kind, **fields):
    case.apply(txn.append(kind, "refund", case.id, **fields))


def _open(txn, name, action, scope=None):
    if scope:
        txn.use_newest_format()
    header = Header(
        id=new_id(),
        log=txn.log_id,
        thread=txn.thread,
        name=name,
        rule=txn.policy.match(name, action),
        created=txn.now,
        expires=None,
        head=txn.head,
        scope=scope,
    )
    sections = {"context": None, "alternatives": [], "asked_by": ["support-agent"], "history": []}
    request = Request.new(header, {"action": action, **sections})
    row = txn.append(
        "request",
        "refund",
        header.id,
        header=embed(header.model_dump(mode="json")),
        fields=[txn.salted(Value(leaf.digest, leaf.salt, leaf.body)) for leaf in request.leaves],
        digest=request.digest,
        policy=txn.policy_digest(),
        key=new_id(),
        run=new_id(),
        checkpoints={"": new_id()},
        task=f"refund:{new_id()}",
        place=new_id(),
        nth=0,
    )
    return Case.of([row])


def _sign(txn, case, keys, chance):
    person = chance.choice(list(keys))
    share, seconds = HABITS[person]
    verdict = "approve" if chance.random() < share else "reject"
    wait = timedelta(seconds=seconds * chance.uniform(0.5, 1.5))
    txn.now, reason = timestamp(datetime.fromisoformat(txn.now) + wait), Reason.new("Checked.")
    statement = Statement(
        request=case.id, digest=case.digest, verdict=verdict, time=txn.now, reason=reason.digest
    )
    _note(
        txn,
        case,
        "receipt",
        approver=person,
        statement=embed(statement.model_dump(mode="json")),
        signature=embed(keys[person].signature(statement.text.encode())),
        reason=txn.salted(Value(reason.digest, reason.salt, canonical(reason.text))),
        policy=txn.policy.digest,
    )
    _note(txn, case, "decision", verdict=verdict, approvers=[person], policy=txn.policy.digest)
