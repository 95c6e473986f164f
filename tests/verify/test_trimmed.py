"""LangGraph's tables after a team's own clean-up job."""

import operator
import threading
from typing import Annotated, TypedDict

import pytest
from langchain_core.runnables.config import ContextThreadPoolExecutor
from langgraph.channels import DeltaChannel
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from tests.support.backend import TIMEOUT, thread
from tests.support.erasing import EMAIL, places
from tests.support.graphs import extend, stock_content, stock_tables
from tests.support.trimming import remove, trim
from tests.support.waiting import eventually

pytestmark = pytest.mark.parametrize("kind", ["sqlite", "postgres"])
NEWEST = "checkpoint_id = (SELECT max(checkpoint_id) FROM checkpoints WHERE checkpoint_ns = '')"
OLDEST = "checkpoint_id = (SELECT min(checkpoint_id) FROM checkpoints)"


class Notes(TypedDict, total=False):
    notes: Annotated[list, operator.add]


class Deltas(TypedDict, total=False):
    notes: Annotated[list, DeltaChannel(extend, snapshot_frequency=5)]


def note(state):
    return {"notes": ["seen"]}


def ask(state):
    return {"notes": [interrupt("Go on?")]}


def graph_of(saver, *nodes, schema=Notes):
    steps = [(f"step{number}", node) for number, node in enumerate(nodes)]
    return StateGraph(schema).add_sequence(steps).add_edge(START, "step0").compile(saver)


def sound(backend):
    report = backend.ledger.verify()
    assert (report.problems, report.findings) == ([], [])
    return report


def keys(backend):
    writes = stock_tables(backend)[1]
    return [
        sorted(backend.sql("SELECT checkpoint_id, parent_checkpoint_id FROM checkpoints")),
        sorted(backend.sql(f"SELECT checkpoint_id, task_id, idx FROM {writes}")),
        [len(rows) for rows in stock_content(backend).values()],
    ]


@pytest.mark.parametrize("null_parents", [False, True])
def test_old_checkpoints_are_counted_and_an_erasure_does_not_put_them_back(backend, null_parents):
    graph = graph_of(backend.saver, note, note, ask)
    graph.invoke({"notes": [EMAIL]}, thread())
    trim(backend, null_parents)
    report, before = sound(backend), keys(backend)
    assert report.counts["trimmed checkpoints"] == 3
    assert any(text.startswith("3 checkpoint(s) were trimmed") for text in report.notes)

    result = backend.ledger.erase(containing=EMAIL, reason="Asked.")

    assert (result.ok, result.unverified, places(backend.db, EMAIL)) == (True, [], [])
    assert keys(backend) == before
    done = graph.invoke(Command(resume="yes"), thread())
    assert done["notes"] == ["[erased]", "seen", "seen", "yes"]
    assert sound(backend).counts["trimmed checkpoints"] == 3


@pytest.mark.parametrize("how", [{"containing": EMAIL}, {"thread": "t"}])
def test_an_idle_thread_may_go_whole_and_start_again(backend, how):
    graph = graph_of(backend.saver, graph_of(True, note))
    graph.invoke({"notes": [EMAIL]}, thread())
    remove(backend, "t")
    assert sound(backend).counts["trimmed threads"] == 1
    assert backend.ledger.erase(**how, reason="Asked.").unverified == []
    assert (places(backend.db, EMAIL), backend.sql("SELECT 1 FROM checkpoints")) == ([], [])
    assert graph_of(backend.saver, note).invoke({"notes": []}, thread())["notes"] == ["seen"]
    assert sound(backend).counts["trimmed threads"] == 0


def test_a_thread_in_which_a_gate_waits_is_not_idle(backend):
    async def refund(state):
        await backend.gate({"amount": 400})

    backend.invoke(backend.chain(Notes, refund), {"notes": []})
    remove(backend, "t")
    assert "the thread needs it" in backend.ledger.verify().problems[0].message


def test_what_changes_the_next_step_or_a_checkpoint_that_is_left_is_a_problem(backend):
    graph_of(backend.saver, note, note, ask).invoke({"notes": [EMAIL]}, thread())
    writes = stock_tables(backend)[1]
    edits = {
        f"DELETE FROM checkpoints WHERE {NEWEST}": "the thread needs it",
        f"DELETE FROM {writes} WHERE {NEWEST}": "the thread needs it",
        f"DELETE FROM {writes} WHERE {OLDEST} AND channel = 'notes'": "other writes",
        f"UPDATE checkpoints SET parent_checkpoint_id = NULL WHERE {NEWEST}": "differs",
        f"UPDATE checkpoints SET metadata = '{{}}' WHERE {OLDEST}": "differs",
    }
    if backend.is_postgres:
        for end in ("min", "max"):
            version = f"SELECT {end}(version) FROM checkpoint_blobs WHERE channel = 'notes'"
            edits[f"DELETE FROM checkpoint_blobs WHERE version = ({version})"] = "still uses it"
    for edit, message in edits.items():
        backend.sql(edit)
        [problem] = backend.ledger.verify().problems
        assert message in problem.message, edit
        assert backend.ledger.rebuild().ok


@pytest.mark.parametrize(
    ("inner", "needed"),
    [(graph_of(None, note), False), (graph_of(None, ask), True), (graph_of(True, note), True)],
    ids=["finished", "paused", "keeps its state"],
)
def test_a_subgraphs_checkpoints_may_go_once_nothing_reads_them(backend, inner, needed):
    graph_of(backend.saver, inner).invoke({"notes": []}, thread())
    trim(backend)
    sound(backend)
    for table in stock_tables(backend):
        backend.sql(f"DELETE FROM {table} WHERE checkpoint_ns != ''")
    assert backend.ledger.verify().ok != needed


def test_a_delta_channel_needs_its_checkpoints_back_to_the_last_snapshot(backend):
    graph = graph_of(backend.saver, *[note] * 6, schema=Deltas)
    whole, verdicts = graph.invoke({"notes": ["first"]}, thread()), []
    while len(backend.sql("SELECT 1 FROM checkpoints")) > 1:
        for table in reversed(stock_tables(backend)[:2]):
            backend.sql(f"DELETE FROM {table} WHERE {OLDEST}")
        verdicts.append(backend.ledger.verify().ok)
        assert verdicts[-1] == (graph.get_state(thread()).values == whole)
    assert set(verdicts) == {True, False}


@pytest.mark.parametrize("how", ["run", "edit", "copy"])
def test_a_thread_that_was_rolled_back_goes_on_as_a_fork(shop, backend, tmp_path, how):
    graph, own = shop.refund_graph(), thread(actor="finance-lead")
    shop.ask(graph, 4000, own)
    paused = backend.get_state(graph).config["configurable"]["checkpoint_id"]
    backend.invoke(graph, {"amount": 1}, thread(actor="bob"))
    for table in stock_tables(backend)[:2]:
        backend.sql(f"DELETE FROM {table} WHERE checkpoint_id > '{paused}'")
    if how == "edit":
        shop.edit(graph, {"note": "again"}, thread(actor="bob"))
    elif how == "copy":
        shop.edit(graph, None, thread(actor="bob"), as_node="__copy__")
    asked = shop.pause(graph, None, thread(actor="bob"))
    assert shop.refused(graph, shop.sign(asked)).code == "self_approval"
    backend.invoke(graph, {"amount": 1})
    for report in (backend.ledger.verify(), backend.ledger.export(tmp_path / "export")):
        assert {finding.code for finding in report.findings} == {"rolled_back"}


def test_a_finished_subgraph_beside_a_paused_one_is_needed(backend):
    finished = threading.Event()

    def after_the_other(state):
        assert finished.wait(TIMEOUT)
        return note(state)

    first, second = graph_of(None, after_the_other, ask), graph_of(None, note)

    def both(state):
        with ContextThreadPoolExecutor() as threads:
            paused = threads.submit(first.invoke, {})
            eventually(lambda: backend.sql("SELECT 1 FROM checkpoints WHERE checkpoint_ns != ''"))
            second.invoke({})
            finished.set()
            return paused.result()

    backend.invoke(graph_of(backend.saver, both), {})
    sound(backend)
    for table in stock_tables(backend):
        backend.sql(f"DELETE FROM {table} WHERE checkpoint_ns LIKE '%|1'")
    assert "needs it to go on" in str(backend.ledger.verify().problems)


def test_checkpoints_that_are_put_back_after_a_deletion_are_noted(backend):
    graph = graph_of(backend.saver, note)
    backend.invoke(graph, {})
    for table in stock_tables(backend):
        backend.sql(f"CREATE TABLE old_{table} AS SELECT * FROM {table}")
    backend.saver.delete_thread("t")
    for table in stock_tables(backend):
        backend.sql(f"INSERT INTO {table} SELECT * FROM old_{table}")
    backend.invoke(graph_of(backend.open(), note), {})
    assert "went on without the log" in str(backend.ledger.verify().notes)
