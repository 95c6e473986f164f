"""For the console's tests: a refund graph, three people with passkeys, and their policy file."""

from contextlib import ExitStack
from typing import Any, TypedDict

import pytest
from starlette.testclient import TestClient

from langgraph_evidence import Policy
from langgraph_evidence.console import create_app
from tests.support import serving
from tests.support.authenticators import Passkey
from tests.support.backend import thread
from tests.support.keys import RULES

LOCAL, HERE = "http://localhost:8000", ("127.0.0.1", 50000)
PEOPLE = {
    "finance-lead": ("Finance lead", "finance"),
    "finance-deputy": ("Finance deputy", "finance"),
    "support-lead": ("Support lead", "support"),
}


class State(TypedDict, total=False):
    name: str
    action: Any
    context: Any
    status: str


@pytest.fixture
def kind():
    """For a conftest.py to import with `office`: one saver is enough to fill a page."""
    return "sqlite"


@pytest.fixture
def office(backend, tmp_path):
    with ExitStack() as stack:
        yield Office(backend, tmp_path / "policy.toml", stack)


class Office:
    def __init__(self, backend, policy_file, stack):
        self.backend, self.policy_file, self._stack = backend, policy_file, stack
        self.paid, self.bank_error, self.rules = [], None, RULES
        self.passkeys = {person: Passkey("localhost", LOCAL) for person in PEOPLE}
        self.lead, self.deputy, self.support = self.passkeys.values()
        self.ledger = backend.ledger
        self.move_to(LOCAL)

        async def refund(state):
            options = {"name": state["name"], "context": state["context"]}
            decision = await backend.gate(state["action"], **options)
            if not decision:
                return {"status": f"{decision.verdict}: {decision.reason}"}
            self.paid.append(decision.action)
            if self.bank_error:
                raise self.bank_error
            return {"status": "paid"}

        self.graph = backend.chain(State, refund)

    def move_to(self, origin):
        self.origin, self.party = origin, origin.split("//")[1].partition(":")[0]
        for passkey in self.passkeys.values():
            passkey.origin, passkey.relying_party = origin, self.party
        self.write_policy()

    def write_policy(self, without=()):
        """`without` are the people whose passkeys are left out."""
        tables = [f'[passkeys]\nrelying_party = "{self.party}"\norigins = ["{self.origin}"]']
        for person, (name, role) in PEOPLE.items():
            lines = [] if person in without else [self.passkeys[person].public]
            tables += [f'[approvers.{person}]\nname = "{name}"\nroles = ["{role}"]']
            tables += [f"passkeys = {lines}"]
        self.policy_file.write_text("\n".join([*tables, self.rules]), encoding="utf-8")
        self.backend.saver.policy = Policy.from_text(self.policy_file.read_text("utf-8"))

    def client(self, origin=LOCAL, **options):
        self.move_to(origin)
        return client_of(self.backend.db, self.policy_file, origin, **options)

    def serve(self, wrap=lambda app: app, **options):
        def make(origin):
            self.move_to(origin)
            return wrap(create_app(self.backend.db, self.policy_file, origin=origin, **options))

        return self._stack.enter_context(serving.in_thread(make))

    def ask(self, amount=400, on="t", name="refund", context=None, actor="support-agent", **more):
        """Start a run, and return the thread's newest pending payload, if it has one."""
        given = {"name": name, "action": {"amount": amount, **more}, "context": context}
        self.backend.invoke(self.graph, given, thread(on, actor=actor))
        return self.pending(on)

    def pending(self, on="t"):
        return next(reversed(self.ledger.pending(on)), None)

    def edit(self, amount, on="t"):
        self.backend.update_state(self.graph, thread(on), {"action": {"amount": amount}})

    def go_on(self, on="t"):
        self.backend.invoke(self.graph, None, thread(on))
        return self.pending(on)

    def work(self):
        """One turn of the application's worker."""
        self.backend.saver.policy = Policy.from_text(self.policy_file.read_text("utf-8"))
        return self.backend.resume_ready(self.graph)

    def settle(self, payload, passkey=None, **options):
        self.ledger.submit((passkey or self.lead).sign(payload, **options))
        return self.work()

    def rows(self, kind):
        return [row for row in self.ledger.rows() if row.kind == kind]


def client_of(db, policy_file, origin=LOCAL, client=HERE, **options):
    """The console without a browser, as its own pages would call it."""
    app = create_app(db, policy_file, origin=origin, **options)

    async def visited(scope, receive, send):  # Starlette 0.40's TestClient takes no address.
        await app(scope | {"client": client}, receive, send)

    return TestClient(visited, origin, headers={"Origin": origin})


def path(payload):
    return f"/requests/{payload['request']['id']}"
