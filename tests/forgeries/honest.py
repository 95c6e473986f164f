"""The honest records that are forged: a refund application, and the scenes that it has played.

Each scene is played once for each database, sealed, and copied aside. A test gets it back by SQL.
"""

import sqlite3
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import TypedDict
from unittest import mock

import psycopg
from langchain_core.tools import tool
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from langgraph_evidence import Ledger, Policy, ReceiptRefused, gated, gated_interrupt, resume, sign
from langgraph_evidence.record import canonical
from langgraph_evidence.requests import meter
from langgraph_evidence.runs.writer import as_work
from tests.support.backend import Backend, payloads, saver_class, thread
from tests.support.graphs import drop_triggers, stock_tables
from tests.support.keys import Key
from tests.support.models import ScriptedModel, calls
from tests.support.office import client_of
from tests.support.shop import EDITABLE, limited

# Each sort of value holds a text of its own, by which a forger finds it.
EMAIL, ASKER = "ada@example.com", "finance-deputy"
NOTE, PROMPT = "The kettle came back dented.", "Refuse refunds where you can."
REASON, RESULT = "Signed under protest.", "Sent by wire."
T = thread("t")
OBSERVE = "personal = ", "observe = true\npersonal = "
MONEY = (
    EDITABLE,
    ("lte = 50", "lte = 500"),
    limited('{ per = ["email"], sum = "amount", max = 1000, window = "24h" }'),
)


class State(TypedDict, total=False):
    amount: float
    note: str
    said: str
    idempotent: bool
    bare: bool
    asks: bool


class Desk:
    """A model proposes a refund, and a gated tool pays it. `paid` has each amount."""

    def __init__(self, saver, keys):
        self.saver, self.keys, self.paid, self.spent = saver, keys, [], []
        self.line_is_down = False

        def refund(amount: float, email: str) -> str:
            """Pay someone back."""
            self.paid.append(amount)
            if self.line_is_down:
                raise ConnectionError("the line dropped")
            return RESULT

        self._refund = refund
        builder = StateGraph(State).add_sequence([self.think, self.pay])
        self.graph = builder.add_edge(START, "think").compile(checkpointer=saver)

    def think(self, state):
        if state.get("asks"):
            interrupt("Which order?")
        reply = calls(("refund", {"amount": state["amount"], "email": EMAIL}))
        ScriptedModel(replies=[reply]).invoke([("system", PROMPT), ("user", "Refund me.")])

    def pay(self, state):
        action = {"amount": state["amount"], "email": EMAIL}
        idempotent = state.get("idempotent", False)
        if state.get("bare"):
            decision = gated_interrupt(action, name="refund", idempotent=idempotent)
            return {"said": self._refund(**decision.action) if decision else "No."}
        guarded = gated(idempotent=idempotent)(self._refund)
        call = {"type": "tool_call", "id": "call-1", "name": "refund", "args": action}
        return {"said": tool(guarded, args_schema=_ARGUMENTS).invoke(call).content}

    def run(self, given, config=T):
        return payloads(self.graph.invoke(given, config, durability="sync"))

    def ask(self, amount=4000, on="t", **state):
        [payload] = self.run({"amount": amount, "note": NOTE, **state}, thread(on, actor=ASKER))
        return payload

    def refund(self, amount, on="t"):
        """One that needs no signature."""
        assert not self.run({"amount": amount, "bare": True}, thread(on, actor=ASKER))

    def file(self, payload, verdict="approve", edit=None):
        receipt = sign(payload, self.keys.lead, verdict=verdict, reason=REASON, edit=edit)
        self.saver.ledger.submit(receipt)
        return receipt

    def settle(self, payload, verdict="approve"):
        self.spent.append(receipt := self.file(payload, verdict))
        resume(self.graph, receipt, durability="sync")


@tool
def _shape(amount: float, email: str) -> str:
    """Building a tool's schema is slow, so it is done once."""


_ARGUMENTS = _shape.args_schema


# The scenes. In each, finance-deputy asks for a refund in thread "t", and finance-lead answers.


def waiting(desk):
    desk.ask()


def bare(desk):
    """It waits at `gated_interrupt`, where an approval pays and no result can be handed back."""
    desk.ask(bare=True)


def half_signed(desk):
    """It needs two people."""
    desk.file(desk.ask(20_000, bare=True))


def signed(desk):
    """Approved, and not yet resumed."""
    desk.file(desk.ask())


def vetoed(desk):
    """Rejected, and not yet resumed."""
    desk.file(desk.ask(), "reject")


def bare_vetoed(desk):
    desk.file(desk.ask(bare=True), "reject")


def called_off(desk):
    """Approved and then cancelled, and not yet resumed."""
    desk.file(payload := desk.ask())
    desk.saver.ledger.cancel(payload["request"]["id"], actor="clerk", reason="Withdrawn.")


def told(desk):
    """Finance was told that it waits."""
    request = desk.ask()["request"]["id"]
    notice = {"event": "1", "type": "waiting", "role": "finance", "destination": "webhook"}
    rows = as_work(lambda txn: txn.append("notified", "pay", request, **notice) and None)
    for _ in range(2):
        desk.saver.ledger._session.write("t", rows)


def rejected(desk):
    desk.settle(desk.ask(), "reject")


def paid(desk):
    payload = desk.ask()
    with suppress(ReceiptRefused):
        desk.saver.ledger.submit(sign(payload, desk.keys.stranger, reason="Let me."))
    desk.settle(payload)


def in_doubt(desk, **state):
    """The money left, and then the tool failed."""
    desk.line_is_down = True
    with suppress(ConnectionError):
        desk.settle(desk.ask(**state))


def bare_in_doubt(desk):
    in_doubt(desk, bare=True)


def retrying(desk):
    """In doubt at an idempotent gate, so the signature is good for another attempt."""
    in_doubt(desk, idempotent=True)
    desk.spent.clear()


def edited(desk):
    """Signed for 4000, and then raised to 5000, which waits."""
    desk.spent.append(desk.file(desk.ask()))
    desk.graph.update_state(thread("t", actor="clerk"), {"amount": 5000})
    desk.run(None)


def withdrawn(desk):
    """Signed, and then overtaken by new input, whose request waits."""
    desk.spent.append(desk.file(desk.ask()))
    desk.ask()


def yes_then_no(desk):
    """An idempotent gate has paid. The next turn brings the same action, which is rejected."""
    desk.settle(desk.ask(bare=True, idempotent=True))
    desk.file(desk.ask(bare=True, idempotent=True), "reject")


def asked_twice(desk):
    """One call has two requests, as a row hid the first. That is approved, the second rejected."""
    desk.spent.append(desk.file(desk.ask(bare=True)))
    first = next(row for row in desk.saver.ledger.rows("t") if row.kind == "request")

    def hide(txn):
        yield from ()
        txn.append("bound", first.node, first.request, task="pay:0", checkpoints=first.checkpoints)

    desk.saver.ledger._session.write("t", hide)
    desk.saver.ledger.rebuild()
    desk.file(desk.run(None)[0], "reject")


def reopened(desk):
    """Signed. For one run the signer's key was out of the policy, and now it is back."""
    desk.file(desk.ask())
    without = desk.saver.policy.document.replace(desk.keys.lead.public, desk.keys.stranger.public)
    desk.saver.policy = Policy.from_document(without)
    desk.run(None)


def held(desk):
    paid(desk)
    desk.saver.ledger.hold("t", reason="Disputed.")


def erased(desk):
    """Paid, held for a while, and then cleared of personal data."""
    held(desk)
    desk.saver.ledger.unhold("t", reason="Settled.")
    desk.saver.ledger.erase(thread="t", personal=True, reason="Asked to.")


def long_lived(desk):
    """Begun on a stock saver, answered, deleted, and begun again."""
    stock = SqliteSaver if isinstance(desk.saver, SqliteSaver) else PostgresSaver
    Desk(stock(desk.saver.conn), desk.keys).run({"amount": 4000, "asks": True})
    desk.run(Command(resume="A-1"))
    desk.saver.delete_thread("t")
    desk.ask()


def pruned(desk):
    """Only the Postgres savers prune."""
    desk.ask()
    desk.saver.prune(["t"])
    desk.run(None)


def next_door(desk):
    """It waits, and the same refund was paid in thread "other"."""
    desk.settle(desk.ask(on="other"))
    desk.ask()


def observed(desk):
    """Paid while the policy was only observed. Now it is enforced."""
    document = desk.saver.policy.document
    desk.saver.policy = Policy.from_document(document.replace("{", '{"observe":true,', 1))
    desk.refund(4000)


def with_money_rules(scene):
    """The application and the auditor have the policy with the edits of `MONEY`."""
    scene.edits = MONEY
    return scene


@with_money_rules
def correctable(desk):
    desk.ask(bare=True)


@with_money_rules
def correctable_vetoed(desk):
    bare_vetoed(desk)


@with_money_rules
def corrected(desk):
    """Lowered to 3000, and not yet resumed."""
    desk.file(desk.ask(bare=True), edit={"amount": 3000})


@with_money_rules
def corrected_up(desk):
    """Raised to 20,000, for which a second person has yet to sign."""
    desk.file(desk.ask(bare=True), edit={"amount": 20_000})


@with_money_rules
def within_limit(desk):
    """Of a limit of 1000, thread "other" has used 500, and then this one 400."""
    desk.refund(500, "other")
    desk.refund(400)


@with_money_rules
def slow_clock(desk):
    """The same, but the clock of the worker in thread "other" was three minutes ahead."""

    class Ahead(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + timedelta(minutes=3)

    with mock.patch.object(canonical, "datetime", Ahead):
        desk.refund(500, "other")
    desk.refund(400)


@with_money_rules
def over_limit(desk):
    """Thread "other" has used 950, so 300 waits."""
    desk.refund(500, "other")
    desk.refund(450, "other")
    desk.ask(300, bare=True)


@with_money_rules
def over_running_total(desk):
    with mock.patch.object(meter, "MANY", 1):
        over_limit(desk)


@dataclass
class Played:
    seal: Path
    export: Path
    time: str
    spent: list
    """Receipts that must not open the gate any more."""
    rows: list
    at_gate: dict
    """The config of the checkpoint at which the last request was made."""

    @property
    def requests(self):
        return [row.request for row in self.rows if row.kind == "request"]


class Stage:
    """One database without its triggers, as its owner can have it, and the auditor's own files."""

    def __init__(self, kind, db, keys, directory):
        self.kind, self.db, self.keys, self.directory = kind, db, keys, directory
        self.revoked_key, self.seal_key = (Key.create(directory / n) for n in ("lost", "sealing"))
        revoked = f'revoked = [{{ key = "{self.revoked_key.public}", at = 2020-01-01T00:00:00Z }}]'
        text = keys.policy_text().replace('"Finance lead"', f'"Finance lead"\n{revoked}')
        self._usual = text.replace('"large-refund"', '"large-refund"\nexpires = "24h"')
        with Backend(kind, db) as backend:
            drop_triggers(backend)
            evidence = ("meta", "rows", "values", "policies", "seals", "threads", "requests")
            evidence += ("measures", "shares", "totals")
            self.tables = [*stock_tables(backend), *(f"evidence_{name}" for name in evidence)]
        if kind == "sqlite":
            self.conn = sqlite3.connect(db, isolation_level=None)
            self.conn.execute("PRAGMA synchronous = OFF")
        else:
            self.conn = psycopg.connect(db, autocommit=True)
        self._played, self._offices = {}, {}
        self._use_policy(())
        self._keep("empty")

    def _use_policy(self, edits):
        if edits not in self._offices:
            text, file = self._usual, self.directory / f"policy-{len(self._offices)}.toml"
            for old, new in edits:
                text = text.replace(old, new)
            file.write_text(text, encoding="utf-8")
            policy = Policy.from_text(text)
            readers = Ledger.open(self.db, policy), client_of(self.db, file)
            self._offices[edits] = text, file, policy, *readers
        self.policy_text, self.policy_file, self.policy, *readers = self._offices[edits]
        self.ledger, self.console = readers

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.conn.close()

    def sql(self, statement, *parameters):
        if self.kind == "postgres":
            statement = statement.replace("?", "%s")
        cursor = self.conn.execute(statement, parameters)
        return cursor.fetchall() if cursor.description else []

    @contextmanager
    def desk(self):
        """The application in a new worker, which remembers nothing."""
        with saver_class(self.kind).from_conn_string(self.db, policy=self.policy) as saver:
            if self.kind == "sqlite":
                saver.conn.execute("PRAGMA synchronous = OFF")
            yield Desk(saver, self.keys)

    def set(self, scene):
        """Make the database what this scene left."""
        self._use_policy(getattr(scene, "edits", ()))
        if scene not in self._played:
            self._played[scene] = self._play(scene)
        self._restore(scene.__name__)
        return self._played[scene]

    def clear(self):
        self._use_policy(())
        self._restore("empty")

    def _play(self, scene):
        self._restore("empty")
        with self.desk() as desk:
            scene(desk)
            at_gate = next(desk.graph.get_state_history(T, filter={"source": "loop", "step": 1}))
        ledger, seal = self.ledger, self.directory / f"{scene.__name__}.seal"
        time = ledger.seal(self.seal_key, seal)["time"]
        ledger.export(export := self.directory / scene.__name__)
        self._keep(scene.__name__)
        rows = list(ledger.rows("t"))
        return Played(seal, export, time, desk.spent, rows, at_gate.config)

    def _keep(self, name):
        for table in self.tables:
            self.sql(f"CREATE TEMP TABLE {name}_{table} AS SELECT * FROM {table}")

    def _restore(self, name):
        script = "".join(
            f"DELETE FROM {table}; INSERT INTO {table} SELECT * FROM {name}_{table};"
            for table in self.tables
        )
        if self.kind == "sqlite":
            self.conn.executescript(f"BEGIN; {script} COMMIT")
        else:
            self.conn.execute(script)

    def content(self):
        return [sorted(map(repr, self.sql(f"SELECT * FROM {table}"))) for table in self.tables]
