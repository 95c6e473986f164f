"""One thread's page: its check and its seal, the order of its rows, and what a row opens to."""

import re
import threading
from threading import Event
from typing import TypedDict

from langchain.agents import create_agent
from langchain_core.tools import ToolException, tool
from langgraph.types import Command

from langgraph_evidence import gated_interrupt
from langgraph_evidence.checkpoint.sqlite import EvidenceSqliteSaver
from tests.support.backend import thread
from tests.support.graphs import drop_triggers
from tests.support.models import ScriptedModel, calls
from tests.support.office import client_of
from tests.support.pages import both_databases, words
from tests.support.waiting import eventually


def marked(answer, mark):
    """The numbers of the rows that carry this text."""
    rows = re.findall(r'<li id="row-(\d+)"(.*?)</a>', answer.text, re.DOTALL)
    return [int(seq) for seq, text in rows if mark in text]


@both_databases
def test_the_newest_seal_is_checked_and_later_rows_are_not_vouched_for(office, keys, tmp_path):
    payload, client = office.ask(), office.client()
    office.ask(on="gone")
    page = client.get("/thread?id=t")
    assert "No seal covers this thread yet" in words(page)
    assert "notice good" not in page.text
    office.ledger.seal(keys.stranger, tmp_path / "seal")
    page, sealed = client.get("/thread?id=t"), len(list(office.ledger.rows("t")))
    assert "covers every row" in words(page)
    assert "notice good" in page.text

    office.settle(payload)
    page, last = client.get("/thread?id=t"), len(list(office.ledger.rows("t")))
    assert f"covers the rows up to row {sealed}." in words(page)
    assert "notice good" not in page.text
    assert sorted(marked(page, "Not sealed")) == [*range(sealed + 1, last + 1)]

    drop_triggers(office.backend)
    # No other hash covers a thread's last row.
    change = "UPDATE evidence_rows SET body = replace(body, 'paused', 'finished')"
    office.backend.sql(f"{change} WHERE thread_id = 'gone' AND kind = 'end'")
    assert office.ledger.verify("gone").ok
    page = client.get("/thread?id=gone")
    assert "was rewritten" in words(page)
    assert marked(page, "Does not verify") == [sealed]
    office.backend.sql("DELETE FROM evidence_rows WHERE thread_id = 'gone'")
    assert f"Row {sealed} is gone, and seal 1" in words(client.get("/thread?id=gone"))
    office.backend.sql("""UPDATE evidence_seals SET leaves = replace(leaves, '"gone"', '"x"')""")
    assert "copy of the newest seal does not verify" in words(client.get("/thread?id=t"))


def test_an_export_of_one_thread_shows_its_seal(office, keys, tmp_path):
    office.settle(office.ask(order="A-17"))
    office.ask(on="other")
    office.ledger.seal(keys.stranger, tmp_path / "seal")
    office.ledger.export(tmp_path / "out", threads="t")
    client = client_of(tmp_path / "out", office.policy_file)
    assert "covers every row" in words(client.get("/thread?id=t"))
    for address in ("/decisions?search=a-17", "/decisions/rates"):
        assert "Finance lead" in words(client.get(address))
    assert "Last row t " in words(client.get("/threads?search=a-17"))


def test_the_warning_stays_in_view_and_leads_to_the_damaged_row(office, tab):
    for _ in range(4):
        office.ask(5)
    drop_triggers(office.backend)
    office.backend.sql("UPDATE evidence_rows SET body = '{' WHERE seq = 30")
    tab.page.set_viewport_size({"width": 360, "height": 600})
    tab.page.goto(f"{office.serve()}/thread?id=t")
    tab.page.get_by_role("link", name="Row 30", exact=True).press("Enter")
    tab.page.wait_for_url("**#row-30")
    assert "Does not verify This row cannot be read." in " ".join(tab.text("#row-30").split())
    warning, row = (tab.page.locator(each).bounding_box() for each in ("#check", "#row-30"))
    assert warning["y"] == 0
    assert warning["height"] < row["y"] < 600
    assert tab.page.evaluate("document.documentElement.scrollWidth") == 360


class Counted(TypedDict):
    total: int


def test_rows_read_as_things_happened_and_an_edit_names_its_editor(office, monkeypatch):
    model, last_step_began, put = ScriptedModel(), Event(), EvidenceSqliteSaver.put

    def slow_put(saver, config, checkpoint, metadata, *rest):
        assert metadata["step"] < 0 or last_step_began.wait(30)
        return put(saver, config, checkpoint, metadata, *rest)

    async def first(state):
        return {"total": 1}

    async def pay(state):
        model.invoke("Pay?")
        await office.backend.gate({"amount": 5}, name="refund")
        return {"total": 2}

    async def last(state):
        model.invoke("Done?")
        last_step_began.set()
        return {"total": 3}

    monkeypatch.setattr(EvidenceSqliteSaver, "put", slow_put)
    graph = office.backend.chain(Counted, first, pay, last)
    graph.invoke({"total": 0}, thread())
    graph.update_state(thread(actor="clerk"), {"total": 7}, as_node="pay")
    graph.invoke(Command(update={"total": 8}), thread(actor="manager"))
    happened = (
        "started on new input.*The input set total.*Next: first.*Step first set.*Next: pay.*"
        "in step pay replied.*rule small-refund.*The gate let.*Step pay, which.*Step pay set.*"
        "Next: last.*in step last replied.*Step last set.*State was saved.*The run finished.*"
        "clerk set total by hand.*State was edited by clerk.*resumed with an edit.*"
        r"The caller set total \(actor: manager\).*in step last replied"
    )
    assert not re.search(happened, " ".join(row["text"] for row in office.ledger.log("t")))
    page = office.client().get("/thread?id=t")
    assert re.search(happened, words(page))
    times = re.findall(r'datetime="([^"]*)" data-show="clock"', page.text)
    assert times == sorted(times)


def test_a_models_row_opens_to_its_prompt_and_reply_and_a_tools_error_is_red(office):
    @tool
    def refund(amount: int) -> str:
        """Pay money back."""
        gated_interrupt({"amount": amount}, name="refund")
        raise ToolException("the bank hung up")

    refund.handle_tool_error = True
    model = ScriptedModel(replies=[calls(("refund", {"amount": 5})), "<b>Sorry</b>."])
    agent = create_agent(
        model, [refund], system_prompt="Be kind.", checkpointer=office.backend.saver
    )
    agent.invoke({"messages": "Refund my order."}, thread("a@1"))
    client, [call] = office.client(), office.rows("tool")
    page = client.get("/thread", params={"id": "a@1", "at": office.rows("model")[-1].seq})
    assert re.search(r"Be kind\..*Refund my order\..*What did it reply.*<b>Sorry</b>", words(page))
    assert marked(page, '<span class="badge bad">Error') == [call.seq]
    assert '<span class="badge bad">ran, and its tool failed' in client.get("/decisions").text

    drop_triggers(office.backend)
    office.backend.sql("UPDATE evidence_rows SET body = '{' WHERE kind = 'tool'")
    assert [item["outcome"] for item in office.ledger.decisions()] == ["ran"]


def test_the_failure_of_another_call_with_the_same_id_is_not_listed_as_this_ones(office):
    passed = threading.Event()

    @tool
    def refund(amount: int) -> str:
        """Pay money back."""
        gated_interrupt({"amount": amount}, name="refund")
        passed.set()
        eventually(lambda: office.rows("tool"))
        return "Paid."

    @tool
    def look_up() -> str:
        """Find the order."""
        eventually(passed.is_set)
        raise ToolException("the shop hung up")

    look_up.handle_tool_error = True
    reply = calls(("refund", {"amount": 5}, "same"), ("look_up", {}, "same"))
    model = ScriptedModel(replies=[reply, "Done."])
    agent = create_agent(model, [refund, look_up], checkpointer=office.backend.saver)
    agent.invoke({"messages": "Refund my order."}, thread("a@1"))
    assert [row.fields.get("status") for row in office.rows("tool")] == ["error", None]
    [item] = office.ledger.decisions()
    assert (item["outcome"], "tool_failed" in item) == ("ran", False)
