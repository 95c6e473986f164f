import re

import pytest
from langgraph.graph import START, StateGraph

from tests.support.backend import thread
from tests.support.cli import run
from tests.support.refunds import TEXT, Desk, State


def test_a_cell_opens_its_row_and_a_stale_thread_has_a_banner(office, keys, policy, tab, tmp_path):
    (contract := tmp_path / "contract.toml").write_text(TEXT.replace("Risk check", "<b>Risk</b>"))
    office.backend.saver.policy = policy
    Desk(office.backend, keys).fill()
    tab.page.goto(office.serve(contract=contract))
    tab.page.get_by_role("link", name="Grid").click()
    tab.shows("<b>Risk</b>")
    assert tab.page.locator("[data-status=stale]").count() == 2
    tab.page.set_viewport_size({"width": 375, "height": 700})
    assert tab.page.evaluate("document.documentElement.scrollWidth") == 375
    tab.page.locator("[data-status=stale] a").first.click()
    tab.shows("price changed after Quote ran, so amount is stale; run Quote again.")
    assert "Step quote set amount" in tab.text("li[aria-current]")


def test_the_grid_needs_no_contract_and_is_paged(office, monkeypatch):
    monkeypatch.setattr("langgraph_evidence.console.pages.thread.GRID_THREADS", 1)
    office.ask(on="a")
    office.ask(5, on="b")
    client = office.client()
    first, second = client.get("/grid").text, client.get("/grid?after=a").text
    assert 'data-status="waiting"' in first
    assert "/grid?after=a" in first
    assert 'data-status="done"' in second
    assert 'rel="next"' not in second
    assert office.client(sign_in=True).get("/grid").status_code == 401


@pytest.mark.parametrize("body", ["'{'", """replace(body, '"checkpoint', '"chuckpoint')"""])
def test_a_damaged_or_erased_thread_leaves_the_others_in_the_grid_and_the_inbox(office, body):
    for name in ("damaged", "sound"):
        office.ask(on=name)
    office.ask(5, on="erased")
    office.ledger.erase(thread="erased", reason="Asked to.")
    office.backend.sql("DROP TRIGGER evidence_rows_no_update")
    office.backend.sql(f"UPDATE evidence_rows SET body = {body} WHERE thread_id = 'damaged'")

    done = run("grid", "--db", office.backend.db, "--json")
    cells = {one["thread"]: one["cells"]["refund"]["status"] for one in done.json["threads"]}
    assert cells == {"erased": "deleted", "sound": "waiting"}
    assert (done.code, [one["thread"] for one in done.json["unreadable"]]) == (1, ["damaged"])
    client = office.client()
    for address in ("/grid", "/"):
        page = client.get(address).text
        assert ("sound" in page, "cannot be read" in page, "id=damaged" in page) == (True,) * 3
    assert 'data-status="deleted"' in client.get("/grid").text
    assert "does not verify" in client.get("/thread?id=damaged").text


def test_the_page_names_a_hidden_payment_and_a_gate_that_was_walked_round(office, keys, policy):
    client = office.client()
    office.backend.saver.policy = policy
    desk = Desk(office.backend, keys)
    desk.run({"price": 5}, "<forked>")
    desk.edit({"amount": 90}, "<forked>", **desk.before("check", "<forked>"))
    desk.run({"price": 200}, "round")
    desk.edit({"status": "paid"}, "round", as_node="pay")
    page = client.get("/grid").text
    assert "&lt;forked&gt;</bdi></a>: refund (amount=10) ran on a branch that the thread" in page
    assert "update_state went round the gate refund (amount=400)." in page
    for shown in ('data-status="other_branch"', 'data-status="bypassed"', "ran on another branch"):
        assert shown in page


def test_no_page_is_blank(office, tmp_path):
    (contract := tmp_path / "contract.toml").write_text(f'graph = "other"\n{TEXT}')
    office.ask(5)
    office.backend.saver.delete_thread("t")
    assert "Deleted" in office.client().get("/grid").text.partition("</tbody>")[0]
    assert "The list ends before this page." in office.client().get("/grid?after=t").text
    assert "Left out: 1 thread of another" in office.client(contract=contract).get("/grid").text


def test_a_wide_grid_prints_whole_and_on_one_sheet(office, tab):
    nodes = [(f"stage_number_{number}", lambda _: {}) for number in range(12)]
    builder = StateGraph(State).add_sequence(nodes).add_edge(START, nodes[0][0])
    builder.compile(office.backend.saver).invoke({}, thread())
    tab.page.goto(office.serve() + "/grid")
    assert len(re.findall(rb"/Type /Page\b", tab.page.pdf(format="A6", landscape=True))) == 1
    tab.page.emulate_media(media="print")
    tab.page.set_viewport_size({"width": 1000, "height": 700})
    last = tab.page.locator("td").last.bounding_box()
    assert last["x"] + last["width"] <= 1000
