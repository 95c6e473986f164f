"""A small application for the gate's tests: a refund graph, and a bank that counts payments."""

import json
import tempfile
import warnings
from pathlib import Path
from typing import TypedDict

import pytest
from langgraph.types import Command

from langgraph_evidence import Ledger, Policy, ReceiptRefused, gated, sign
from langgraph_evidence.export import checking
from langgraph_evidence.record.canonical import timestamp
from tests.support.backend import payloads, thread
from tests.support.keys import RULES

LOOSER = ("lte = 50", "lte = 100")
EXPIRING = ('name = "large-refund"', 'name = "large-refund"\nexpires = "1h"')
DENYING = (EXPIRING[0], f'{EXPIRING[1]}\non_expiry = "deny"')
ESCALATING = (EXPIRING[0], EXPIRING[0] + '\nescalate = { after = "1h", roles = ["support"] }')
EDITABLE = (EXPIRING[0], EXPIRING[0] + '\neditable = ["amount"]')
LEAD_LOSES_ROLE = (
    ('"Finance lead"\nroles = ["finance"]', '"Finance lead"\nroles = ["support"]'),
    # Or no quorum of two could be reached, and the policy would be refused.
    ('"Support lead"\nroles = ["support"]', '"Support lead"\nroles = ["finance"]'),
)


def limited(*limits):
    """For `change_policy`: these limits on the rule for small refunds."""
    return 'name = "small-refund"', f'name = "small-refund"\nlimits = [{", ".join(limits)}]'


class State(TypedDict, total=False):
    amount: int
    order: str
    note: str
    status: str
    why: str


class Proposed(TypedDict):
    action: dict


class Effects:
    """What happened in the world. It is a file, so that it outlives a killed process."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()

    def add(self, kind, value):
        with self.path.open("a") as file:
            file.write(json.dumps([kind, value]) + "\n")

    def of(self, wanted):
        lines = map(json.loads, self.path.read_text().splitlines())
        return [value for kind, value in lines if kind == wanted]


class Shop:
    def __init__(self, backend, keys, effects):
        self.backend, self.keys, self.effects = backend, keys, effects
        self.ledger = backend.ledger
        self.decisions, self.policy_changed = [], False

    # The application.

    def pay(self, decision):
        self.effects.add("paid", decision.action["amount"])
        self.effects.add("key", decision.idempotency_key)
        self.effects.add("attempt", decision.attempt)

    @property
    def paid(self):
        return self.effects.of("paid")

    def refund_node(self, after_paying=None, **gate_options):
        async def refund(state):
            decision = await self.backend.gate(
                {"amount": state["amount"]},
                context={"order": state.get("order", "A-1")},
                **gate_options,
            )
            self.decisions.append(decision)
            if not decision.approved:
                return {"status": decision.verdict, "why": decision.reason}
            self.pay(decision)
            if after_paying:
                after_paying()
            return {"status": "paid"}

        return refund

    def refund_graph(self, after_paying=None, *, saver=None, retry=None, **gate_options):
        """prepare -> refund -> confirm."""

        async def confirm(state):
            self.effects.add("confirmed", state["status"])

        refund = self.refund_node(after_paying, **gate_options)
        return self.backend.chain(State, prepare, refund, confirm, saver=saver, retry_policy=retry)

    def action_graph(self, after_paying=lambda: None, saver=None, **gate_options):
        """One node, which puts the state's `action` to the gate `refund`."""

        async def refund(state):
            self.decisions.append(await self.backend.gate(state["action"], **gate_options))
            if self.decisions[-1]:
                self.pay(self.decisions[-1])
                after_paying()

        return self.backend.chain(Proposed, refund, saver=saver)

    def gated_payment(self, then=lambda: None, **options):
        """A `@gated` function of the saver's kind, for a node to await."""

        async def pay(amount: int) -> str:
            self.effects.add("paid", amount)
            then()
            return f"paid {amount}"

        guarded = gated(**options)(self.backend.node(pay))
        return lambda amount: self.backend.result(guarded(amount))

    # The people around it.

    def ask(self, graph, amount=400, config=None):
        """Start a run, and return the one request that it pauses on."""
        return self.pause(graph, {"amount": amount}, config)

    def pause(self, graph, given, config=None):
        [payload] = payloads(self.backend.invoke(graph, given, config))
        return payload

    def sign(self, payload, key=None, verdict="approve", reason="Matches the return.", edit=None):
        return sign(payload, key or self.keys.lead, verdict=verdict, reason=reason, edit=edit)

    def approve(self, graph, payload, key=None):
        return self.backend.resume(graph, self.sign(payload, key))

    def answer(self, graph, value, config=None):
        return self.backend.invoke(graph, Command(resume=value), config)

    def refusal(self, graph, value, config=None):
        """The code with which an answer pauses the run again."""
        return self.pause(graph, Command(resume=value), config)["refused"]["code"]

    def refused(self, graph, receipt):
        """The error that `resume` raises."""
        with pytest.raises(ReceiptRefused) as caught:
            self.backend.resume(graph, receipt)
        return caught.value

    def edit(self, graph, values, config=None, **options):
        return self.backend.update_state(graph, config or thread(), values, **options)

    def change_policy(self, *edits, rules=RULES):
        """The usual policy, with each `(old, new)` of its text replaced. With none, as it was."""
        text = self.keys.policy_text(rules)
        for old, new in edits:
            assert old in text
            text = text.replace(old, new)
        self.backend.saver.policy, self.policy_changed = Policy.from_text(text), True
        return text

    def waiting(self):
        """The one pending request."""
        [payload] = self.ledger.pending()
        return payload

    def audit(self, *policies, **exporting):
        """The codes of the findings on which both verifiers agree, given these policies' texts."""
        folder = Path(tempfile.mkdtemp(dir=self.effects.path.parent))
        files = [folder / f"{n}.toml" for n in range(len(policies))]
        for file, text in zip(files, policies, strict=True):
            file.write_text(text, encoding="utf-8")
        ledger = Ledger.open(self.backend.db, serde=self.backend.saver.serde)
        with warnings.catch_warnings(action="ignore"):
            database = ledger.verify(policies=files)
        ledger.export(folder / "out", **exporting)
        export = checking.check(folder / "out", files, (), None, None)
        assert (database.problems, export.problems) == ([], [])
        assert set(database.findings) == set(export.findings)
        return sorted(finding.code for finding in export.findings)

    def rows(self, kind, name="t"):
        return [row for row in self.ledger.rows(name) if row.kind == kind]


async def prepare(state):
    return {"status": "prepared"}


def request_id(payload):
    return payload["request"]["id"]


def amount(payload):
    return payload["request"]["action"]["amount"]


def history(payload):
    return [entry["what"] for entry in payload["request"]["history"]]


def revoke_lead(policy_text, keys):
    """The policy with finance-lead's first key revoked as of now."""
    entry = f'revoked = [{{ key = "{keys.lead.public}", at = {timestamp()} }}]'
    return policy_text.replace(f'keys = ["{keys.lead.public}", ', f"{entry}\nkeys = [")


def fail_once(error=ConnectionError):
    errors = [error("the line dropped")]

    def fail():
        if errors:
            raise errors.pop()

    return fail


def append(shop, request, kind, **fields):
    """A well-chained row that the library did not write, as anyone with INSERT can add."""

    def work(txn):
        yield from ()
        values = {name: txn.value(fields.pop(name)) for name in ("returned",) if name in fields}
        txn.append(kind, None, request, policy=txn.policy_digest(), **fields, **values)

    shop.ledger._session.write("t", work)
