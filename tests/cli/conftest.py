from typing import TypedDict

import pytest

from tests.support.backend import Backend, payloads, thread


class State(TypedDict, total=False):
    action: dict
    gate: str
    verdict: str


class App:
    """A one-node application whose gate and action a test chooses."""

    def __init__(self, backend):
        self.backend, self.db, self.ran, self.crash = backend, backend.db, [], False

        async def intake(state):
            return {}

        async def act(state):
            decision = await backend.gate(state["action"], name=state["gate"])
            if decision.approved:
                self.ran.append(decision.action)
                if self.crash:
                    self.crash = False
                    raise ConnectionError
            return {"verdict": decision.verdict}

        self.graph = backend.chain(State, intake, act)

    def ask(self, name="t", gate="refund", **action):
        """The id of the request that the run pauses on, if it does."""
        return self.go({"action": action or {"amount": 400}, "gate": gate}, name)

    def go(self, given=None, name="t"):
        paused = payloads(self.backend.invoke(self.graph, given, thread(name)))
        return paused[0]["request"]["id"] if paused else None

    def resume(self):
        return self.backend.resume_ready(self.graph)


@pytest.fixture
def app(sqlite_path, policy):
    with Backend("sqlite", sqlite_path, policy) as backend:
        yield App(backend)


@pytest.fixture
def any_app(db, policy):
    """On both databases."""
    with Backend("postgres" if "://" in db else "sqlite", db, policy) as backend:
        yield App(backend)
