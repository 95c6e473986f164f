import pytest

from tests.support.cli import run
from tests.support.refunds import TEXT, Desk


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
