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
    monkeypatch.setattr("langgraph_evidence.console.pages.grid.THREADS", 1)
    office.ask(on="a")
    office.ask(5, on="b")
    client = office.client()
    first, second = client.get("/grid").text, client.get("/grid?after=a").text
    assert 'data-status="waiting"' in first
    assert "/grid?after=a" in first
    assert 'data-status="done"' in second
    assert 'rel="next"' not in second
    assert office.client(sign_in=True).get("/grid").status_code == 401
