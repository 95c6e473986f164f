"""Whatever is done to a thread, and in whatever order, only what was signed is paid, once."""

import itertools
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from langgraph.types import Command

from langgraph_evidence import ReceiptRefused
from tests.support.backend import payloads, thread
from tests.support.shop import amount, request_id

# Signing and delivering are repeated so that most sequences get as far as a payment.
MOVES = ["approve"] * 3 + ["replay"] * 2
MOVES += ["sign", "reject", "submit", "bare", "edit", "update", "fork", "travel", "fail", "restart"]
AMOUNTS = [100, 200, 300]


class Play:
    def __init__(self, shop, name):
        self.shop, self.backend, self.name = shop, shop.backend, name
        self.config = thread(name)
        self.graph = shop.refund_graph(self._fail_if_armed)
        self.armed, self.receipts, self.signed = False, [], {}
        self.updated = False
        shop.decisions.clear()
        self.paid_before = len(shop.paid)

    def _fail_if_armed(self):
        if self.armed:
            self.armed = False
            raise ConnectionError

    def sign(self, pick, verdict="approve"):
        for payload in self.shop.ledger.pending(self.name):
            self.receipts.append(self.shop.sign(payload, verdict=verdict))
            if verdict == "approve":
                self.signed[request_id(payload)] = amount(payload)

    def approve(self, pick):
        self.sign(pick)
        self.replay(-1)

    def reject(self, pick):
        self.sign(pick, "reject")
        self.replay(-1)

    def replay(self, pick):
        if pick % 2:
            self.backend.resume(self.graph, self._receipt(pick))
        else:
            self.shop.answer(self.graph, self._receipt(pick), self.config)

    def submit(self, pick):
        self.shop.ledger.submit(self._receipt(pick))

    def bare(self, pick):
        self.shop.answer(self.graph, True, self.config)

    def edit(self, pick):
        self.shop.edit(self.graph, {"amount": AMOUNTS[pick % 3]}, self.config, as_node="prepare")

    def update(self, pick):
        # LangGraph itself fails on a second Command(update=) to one key at one checkpoint.
        if self.updated:
            return self.edit(pick)
        self.updated = True
        command = Command(resume=self._receipt(-1), update={"amount": AMOUNTS[pick % 3]})
        self.backend.invoke(self.graph, command, self.config)

    def fork(self, pick):
        self.backend.invoke(self.graph, None, self._checkpoint(pick))

    def travel(self, pick):
        self.shop.answer(self.graph, self._receipt(pick), self._checkpoint(pick))

    def fail(self, pick):
        self.armed = True
        self.approve(pick)

    def restart(self, pick):
        self.backend.invoke(self.graph, {"amount": AMOUNTS[pick % 3]}, self.config)

    def _receipt(self, pick):
        return self.receipts[pick % len(self.receipts)]

    def _checkpoint(self, pick):
        states = self.backend.call(self.graph, "get_state_history", self.config)
        return states[pick % len(states)].config

    def check(self):
        passed = [decision for decision in self.shop.decisions if decision.approved]
        assert max(Counter(each.request_id for each in passed).values(), default=0) <= 1
        assert self.shop.paid[self.paid_before :] == [self.signed[e.request_id] for e in passed]


@pytest.mark.parametrize(
    ("kind", "durability"),
    [("sqlite", "sync"), ("sqlite", "exit"), ("async-postgres", "async")],
)
def test_no_sequence_of_moves_pays_more_than_was_signed(shop):
    names = (f"thread-{number}" for number in itertools.count())

    @settings(max_examples=20, suppress_health_check=list(HealthCheck))
    @given(st.lists(st.tuples(st.sampled_from(MOVES), st.integers(0, 5)), min_size=4, max_size=9))
    def run(moves):
        play = Play(shop, next(names))
        play.restart(0)
        play.sign(0)
        for move, pick in moves:
            with suppress(ReceiptRefused, ConnectionError):
                getattr(play, move)(pick)
            play.check()

        # No sequence leaves the thread stuck: what it asks for can be signed, and it ends.
        play.armed = False
        for payload in payloads(shop.backend.invoke(play.graph, None, play.config)):
            play.signed[request_id(payload)] = amount(payload)
            shop.approve(play.graph, payload)
        play.check()
        assert shop.backend.get_state(play.graph, play.config).next == ()
        assert shop.ledger.pending(play.name) == []

    run()
    assert len(shop.paid) >= 10
