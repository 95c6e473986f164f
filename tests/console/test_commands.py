"""`serve` and `demo --serve`, as their users run them."""

import socket

import httpx

from langgraph_evidence import Ledger, Policy
from langgraph_evidence.cli import main
from langgraph_evidence.console import server
from tests.support.serving import command


def test_a_newcomer_enrols_in_the_demo_approves_a_refund_and_sees_it_paid(tab, tmp_path):
    home = tmp_path / "demo"
    with command("demo", "--serve", "--dir", home, "--port", 0) as served:
        tab.page.goto(f"{served.url}/enrol")
        tab.press("Make a passkey")
        tab.shows("The demo has enrolled you as newcomer")
        tab.page.get_by_role("link", name="Go to the inbox").click()
        tab.page.locator("li", has_text="order-1042").get_by_role("link").click()
        tab.page.get_by_text("All that it was given").click()
        tab.shows("Never refund more than was paid")
        tab.decide()
        tab.shows('Its step set status to "paid"')
        tab.page.close()
    assert served.said.count("The bank paid 480 for order-1042.") == 1
    assert (served.code, "Traceback" in served.said) == (0, False)
    assert Ledger.open(home / "demo.db", Policy.from_file(home / "policy.toml")).verify().ok


def test_serve_is_a_process_of_its_own_that_needs_no_graph(office):
    office.ask(order="A-77")
    options = ("--db", office.backend.db, "--policy", office.policy_file, "--port", 0)
    with command("serve", *options) as served:
        assert "A-77" in httpx.get(served.url, trust_env=False, timeout=20).text
    assert (served.code, "Traceback" in served.said) == (0, False)


def test_serve_asks_for_a_sign_in_off_loopback_and_at_a_public_origin(office, monkeypatch):
    consoles = []
    monkeypatch.setattr(server, "run", lambda console, listener: consoles.append(console))
    usual = ["serve", "--db", office.backend.db, "--policy", str(office.policy_file), "--port", "0"]
    for more in ([], ["--host", "0.0.0.0"], ["--origin", "https://approvals.example.com/"]):
        assert main([*usual, *more]) == 0
    assert [console.always_sign_in for console in consoles] == [False, True, True]


def test_a_taken_port_is_named_before_the_demo_writes_anything(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert main(["demo", "--serve", "--dir", str(tmp_path / "demo"), "--port", port]) == 2
    assert "try another --port" in capsys.readouterr().err
    assert not (tmp_path / "demo").exists()
