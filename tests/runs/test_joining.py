"""A step's last writes commit with its checkpoint, and never depend on it."""

import operator
import sqlite3
import threading
from types import SimpleNamespace
from typing import Annotated, TypedDict

import pytest
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from langgraph_evidence.runs import joining, run
from langgraph_evidence.runs.writer import Backlog
from langgraph_evidence.store import metrics
from tests.support.backend import thread


class Count(TypedDict):
    count: Annotated[int, operator.add]


def counting(saver, steps):
    builder = StateGraph(Count).add_node("step", lambda _: {"count": 1}).add_edge(START, "step")
    builder.add_conditional_edges("step", lambda state: "step" if state["count"] < steps else [])
    return builder.compile(checkpointer=saver)


@pytest.fixture
def commits(monkeypatch):
    """The kinds of row in each transaction."""
    seen = []
    monkeypatch.setattr(metrics, "committed", lambda rows: seen.append([kind for kind, _ in rows]))
    return seen


def test_a_step_can_be_one_transaction(backend, commits, monkeypatch):
    monkeypatch.setattr(joining, "TO_BEGIN", 0.2)
    assert (
        backend.invoke(counting(backend.saver, 20), {"count": 0}, durability="sync")["count"] == 20
    )
    assert ["write", "checkpoint"] in commits
    assert sum(kinds.count("write") for kinds in commits) == 21
    assert backend.ledger.verify().ok


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_writes_do_not_wait_for_a_checkpoint_that_is_late(backend, monkeypatch):
    saved, task_saved, seen = threading.Semaphore(0), run.Run.task_saved, []
    monkeypatch.setattr(run.Run, "task_saved", lambda *args: (task_saved(*args), saved.release()))

    def slow(old, new):
        if new:  # The step has ended, and its checkpoint needs this result.
            assert all(saved.acquire(timeout=30) for _ in ("the input", "the step"))
            seen.extend(backend.open().get_tuple(thread()).pending_writes)
        return new

    async def step(state):
        return {"count": 1}

    graph = backend.chain(TypedDict("State", {"count": Annotated[int, slow]}), step)
    backend.invoke(graph, {"count": 0}, durability="sync")
    assert [write[1:] for write in seen] == [("count", 1)]


@pytest.fixture
def waits(monkeypatch):
    """An item for each time that writes have waited."""
    seen, wait = [], joining.Joining.wait
    monkeypatch.setattr(joining.Joining, "wait", lambda *args: (seen.append(1), wait(*args))[1])
    return seen


@pytest.mark.parametrize("kind", ["sqlite"])
def test_writes_wait_in_vain_only_once(backend, waits):
    """With one worker, no checkpoint is saved until the writes are."""
    config = thread() | {"max_concurrency": 1}
    backend.invoke(counting(backend.saver, 5), {"count": 0}, config, durability="sync")
    assert len(waits) == 1


@pytest.mark.parametrize("kind", ["sqlite"])
def test_no_writes_wait_after_a_command_or_a_gate(backend, waits):
    async def pay(state):
        await backend.gate({"amount": 1}, name="refund")

    async def ask(state):
        return {"count": interrupt("How many?")}

    for node, given in [(pay, None), (ask, Command(resume=1))]:
        graph, config = backend.chain(Count, node), thread(node.__name__)
        backend.invoke(graph, {"count": 0}, config, interrupt_before=[] if given else "*")
        waits.clear()
        backend.invoke(graph, given, config)
        assert (waits, backend.get_state(graph, config).next) == ([], ())


@pytest.mark.parametrize("kind", ["sqlite"])
def test_writes_that_cannot_be_stored_do_not_cost_the_run_its_last_row(backend):
    backend.sql(
        "CREATE TRIGGER refuse BEFORE INSERT ON writes BEGIN SELECT RAISE(ABORT, 'no room'); END"
    )
    with pytest.raises(sqlite3.IntegrityError, match="no room"):
        backend.invoke(counting(backend.saver, 1), {"count": 0}, interrupt_before="*")
    assert [row.kind for row in backend.ledger.rows("t")][-1] == "end"


class Unstorable:
    pass


def test_writes_are_kept_if_their_checkpoint_cannot_be_saved(backend, monkeypatch):
    monkeypatch.setattr(joining, "TO_BEGIN", 0.2)

    class State(TypedDict):
        count: Annotated[object, lambda old, new: Unstorable() if new else new]

    async def step(state):
        return {"count": 1}

    with pytest.raises(TypeError, match="serializable"):
        backend.invoke(backend.chain(State, step), {"count": 0}, durability="sync")
    writes = backend.call(backend.saver, "get_tuple", thread()).pending_writes
    assert [write[1:] for write in writes] == [("count", 1)]
    assert [row.kind for row in backend.ledger.rows("t")][-2:] == ["write", "end"]


def test_a_commit_that_is_heard_of_late_does_not_vouch_for_the_next():
    """On a pool, the next transaction can begin before the answer to a commit has come."""
    written = []
    backlog = Backlog(lambda txn: written.append("first"))

    def flush():
        def query(op):
            yield from ()
            return SimpleNamespace(hash="committed")

        head = "rolled back" if written else "committed"
        txn = SimpleNamespace(thread="t", seq=1, head=head, on_commit=[], query=query)
        list(backlog.flush(txn))
        return txn.on_commit

    [late] = flush()
    backlog.waiting.append(lambda txn: written.append("writes"))
    flush()
    late()
    flush()
    assert written == ["first", "writes", "writes"]
