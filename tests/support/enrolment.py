"""A shop whose policy has an admin and `[enrolment]`, and a way to forge rows for it."""

import tempfile
from pathlib import Path

from langgraph_evidence import Ledger, Policy, sign
from langgraph_evidence.approval import roster
from langgraph_evidence.approval.receipt import Receipt
from langgraph_evidence.approval.request import Header
from langgraph_evidence.export import checking
from langgraph_evidence.record.canonical import canonical, new_id
from langgraph_evidence.record.encode import Value
from langgraph_evidence.record.rows import embed
from langgraph_evidence.requests import opening
from langgraph_evidence.signing import Key as SigningKey
from langgraph_evidence.signing import receipt_for
from tests.support.keys import RULES, Key

ENROLMENT = '[enrolment]\nroles = ["admin"]\ngrants = ["finance", "ops"]\n'


class Team:
    def __init__(self, shop, folder):
        self.shop, self.ledger, self.folder = shop, shop.ledger, folder
        self.admin, self.second, self.new, self.other = (
            Key.create(folder / name) for name in ("admin", "second", "new", "other")
        )
        self.text = self.change_policy()

    def change_policy(self, *edits, rules=RULES):
        admins = (("admin", self.admin), ("second-admin", self.second))
        people = "".join(
            f'[approvers.{id}]\nroles = ["admin"]\nkeys = ["{key.public}"]\n' for id, key in admins
        )
        return self.shop.change_policy(*edits, rules=people + ENROLMENT + rules)

    def sign(self, payload, key=None, verdict="approve"):
        receipt = sign(payload, key or self.admin, verdict=verdict, reason="As asked by HR.")
        return self.ledger.submit(receipt)

    def enrol(self, person="newcomer", key=None, roles=("finance",), by=None):
        return self.sign(self.ledger.enrol(person, (key or self.new).public, roles=roles), by)

    def revoke(self, person="newcomer", key=None, by=None):
        return self.sign(self.ledger.revoke(person, key and key.public), by)

    def roles(self):
        """Of those who have a key."""
        people = self.ledger.approvers()
        return {one["id"]: one["roles"] for one in people if one["keys"] or one["passkeys"]}

    def check(self, *texts, **exporting):
        """The reports of both verifiers, given these policies."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        policies = [*map(Policy.from_text, texts or [self.text])]
        ledger = Ledger.open(self.shop.backend.db, serde=self.shop.backend.saver.serde)
        ledger.export(folder / "out", **exporting)
        return ledger.verify(policies=policies), checking.check(folder / "out", policies)

    def forge(self, wish, key=None, by="admin", policy=None, decided=True, **fields):
        """Append a request, and with a `key` its approval, as anyone with INSERT can."""

        def work(txn):
            logged = policy or txn.policy
            place = {"log": txn.log_id, "thread": txn.thread, "head": txn.head, "created": txn.now}
            rule, name = (
                (logged.enrolment or txn.policy.enrolment).rule.as_match(),
                roster.NAMES[type(wish)],
            )
            place |= {"id": (id := new_id()), "name": name, "rule": rule, "expires": None}
            request = roster.request_for(Header(**place | fields.pop("header", {})), wish)
            row = {"run": "", "checkpoints": {"": ""}, "task": name, "place": name, "key": id}
            row |= {"change": embed(wish.model_dump(mode="json")), **opening.store(txn, request)}
            txn.append("request", None, id, policy=txn.policy_digest(logged), **row | fields)
            if key:
                file(
                    txn,
                    receipt_for(request, SigningKey(key), "approve", "Forged.", None),
                    by,
                    logged,
                )
            if decided:
                said = {"verdict": "approve", "approvers": [by], "policy": logged.digest}
                txn.append("decision", None, id, **said)
            yield from ()

        self.write(roster.THREAD, work)

    def write(self, thread, work):
        """As the application would, with the index kept in step."""
        self.ledger._session.write(thread, work)
        self.ledger.rebuild(thread)


def file(txn, receipt, by, policy, node=None, **fields):
    """Append a receipt that nothing has admitted."""
    parsed = Receipt.parse(receipt)
    reason = Value(parsed.reason.digest, parsed.reason.salt, canonical(parsed.reason.text))
    fields |= {part: embed(receipt[part]) for part in ("statement", "signature")}
    fields |= {"approver": by, "reason": txn.salted(reason), "policy": txn.policy_digest(policy)}
    txn.append("receipt", node, parsed.statement.request, **fields)
