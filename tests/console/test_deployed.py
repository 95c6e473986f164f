"""The main journey as a team runs it: Postgres, two consoles, nginx with TLS, and a browser."""

from contextlib import ExitStack

import pytest

from langgraph_evidence.console import create_app
from tests.support import deployed, serving
from tests.support.office import path
from tests.support.waiting import eventually

pytestmark = pytest.mark.parametrize("kind", ["postgres"])


@pytest.fixture
def context_options():
    return {"ignore_https_errors": True}  # The test signs its own certificate.


@pytest.fixture
def port(office):
    port = deployed.free_port()
    office.move_to(f"https://{deployed.HOST}:{port}")
    return port


@pytest.fixture
def stack():
    with ExitStack() as opened:
        yield opened


def start(stack, office, **options):
    app = create_app(office.backend.db, office.policy_file, origin=office.origin, **options)
    return int(stack.enter_context(serving.in_thread(lambda _: app)).rpartition(":")[2])


def test_in_chromium_with_the_company_sign_in(
    office, provider, tab, port, stack, tmp_path, monkeypatch
):
    settings, first, page = provider.register(office.origin), deployed.free_port(), tab.page
    monkeypatch.setenv("LANGGRAPH_EVIDENCE_OIDC_SECRET", settings["client_secret"])
    line = ["serve", "--db", office.backend.db, "--policy", office.policy_file, "--port", first]
    line += ["--origin", office.origin, "--oidc-issuer", provider.issuer]
    process = stack.enter_context(ExitStack())
    process.enter_context(serving.command(*line, "--oidc-client-id", settings["client_id"]))
    consoles = [first, start(stack, office, oidc=settings)]
    answered = stack.enter_context(deployed.nginx(tmp_path, port, consoles))
    address = office.origin + path(office.ask(order="A-77"))
    tab.hold(office.lead)

    def sign_in():
        page.get_by_role("link", name="Sign in with your company account").press("Enter")
        page.get_by_placeholder("sub").fill("finance-lead")
        tab.press("Authorize")
        page.wait_for_url(address)
        tab.shows("A-77")

    page.goto(address)
    assert "A-77" not in tab.text()
    sign_in()
    assert (tab.signatures_made, office.work()) == (0, {})
    [cookie] = page.context.cookies(office.origin)
    assert (cookie["secure"], cookie["httpOnly"]) == (True, True)

    page.get_by_label("Reason").fill("Matches the return.")
    office.backend.sql("DELETE FROM evidence_sign_ins WHERE person = 'finance-lead'")
    sign_in()  # The open page notices by itself that the sign-in has ended.
    assert page.get_by_label("Reason").input_value() == "Matches the return."
    assert {f"127.0.0.1:{each}" for each in consoles} <= set(answered.read_text().split())

    process.close()  # The other console goes on with the same sign-in.
    page.goto(office.origin)
    page.locator(f'main a[href="{address.removeprefix(office.origin)}"]').first.click()
    page.locator("html.ready").wait_for()
    tab.decide()
    eventually(office.work)
    assert office.paid == [{"amount": 400, "order": "A-77"}]
    page.goto(f"{office.origin}/decisions?q=A-77")
    tab.shows("Finance lead", "main table")
    assert office.ledger.verify().ok

    tab.press("Sign out")
    tab.shows("Sign in with your company account")


def test_in_firefox_with_a_passkey_sign_in(office, port, stack, tmp_path):
    browser = stack.enter_context(deployed.firefox(tmp_path, office.lead))
    consoles = [start(stack, office, sign_in=True) for _ in range(2)]
    stack.enter_context(deployed.nginx(tmp_path, port, consoles))
    payload = office.ask(order="A-77", note="Größe 42 \N{PACKAGE}")

    def find(xpath):
        return browser.find_element("xpath", f"/html[contains(@class, 'ready')]{xpath}")

    browser.get(office.origin)
    find("//button[. = 'Sign in with a passkey']").click()
    find(f"//main//a[@href = '{path(payload)}']").click()
    find("//textarea[@name = 'reason']").send_keys("Matches the return.")
    assert office.work() == {}
    find("//button[. = 'Approve']").click()
    eventually(office.work)
    assert [action["order"] for action in office.paid] == ["A-77"]

    browser.get(f"{office.origin}/decisions?q=A-77")
    assert "Finance lead" in find("//main").text
    find("//button[. = 'Sign out']").click()
    find("//button[. = 'Sign in with a passkey']")
    assert office.ledger.verify().ok
