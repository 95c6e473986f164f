"""What people are shown of scopes, escalations, and requests that end without a signature."""

import re

import pytest

from langgraph_evidence import Policy
from langgraph_evidence.worker import Worker
from tests.console.test_signing import no_news
from tests.support.backend import payloads, thread
from tests.support.cli import run
from tests.support.keys import RULES
from tests.support.office import State, path
from tests.support.shop import request_id

TIMED = RULES.replace(
    'name = "large-refund"',
    'name = "large-refund"\nexpires = "3h"\non_expiry = "deny"\n'
    'escalate = { after = "1h", roles = ["support"] }',
)


def words(html):
    return " ".join(re.sub("<[^>]*>", " ", html).split())


def ask_in_scope(office, **scope):
    async def refund(state):
        await office.backend.gate({"amount": 400})

    saver = office.backend.open(Policy.from_file(office.policy_file), scope=tuple(scope))
    graph = office.backend.chain(State, refund, saver=saver)
    return payloads(office.backend.invoke(graph, {}, thread(**scope)))[0]


def test_the_inbox_and_the_page_show_the_terms(office, let_pass):
    office.rules = TIMED
    client = office.client()
    payload = ask_in_scope(office, tenant="acme")
    inbox, page = words(client.get("/").text), words(client.get(path(payload)).text)
    assert 'tenant " acme "' in inbox
    assert "For finance And support in 59 minutes" in inbox
    assert "left Then the action does not run" in inbox
    assert "1 from finance Escalation support may sign from" in page
    assert "On expiry The action does not run" in page
    let_pass(hours=2)
    assert "For finance or support 0 of 1" in words(client.get("/").text)
    assert "1 from finance or support" in words(client.get(path(payload)).text)
    assert "for finance or support to sign" in client.get("/grid").text


def test_an_escalated_role_signs_unless_the_scope_on_the_page_was_altered(office, tab, let_pass):
    office.rules = TIMED
    url = office.serve()
    let_pass(hours=-2)
    payload = ask_in_scope(office, tenant='ac"me', région=12345)
    let_pass(hours=0)
    tab.page.route(lambda _: True, no_news)
    tab.hold(office.support)
    tab.page.goto(url + path(payload))
    tab.page.evaluate("window.$ = s => document.querySelector(s); window.sound = $('main')")
    for alteration in (
        "$('#scope dd').textContent = '\"other\"'",
        "$('#scope dt').textContent = 'user'",
        "$('#scope').hidden = true; $('#scope').style.display = 'none'",
        "$('#scope').remove()",
    ):
        tab.page.evaluate(
            f"$('main').replaceWith(sound.cloneNode(true)); {alteration};"
            "$('#reason').value = 'Fine.'; $('#approve').click()"
        )
        tab.shows("What this page shows is not the recorded request")
    assert tab.signatures_made == 0
    tab.page.evaluate("$('main').replaceWith(sound)")
    tab.decide()
    tab.page.wait_for_selector("form:not([aria-busy=true])")
    assert [ready["signed_by"] for ready in office.ledger.ready()] == [["support-lead"]]


@pytest.mark.parametrize(
    ("steps", "outcome", "cell"),
    [
        ("expire", "This request has expired. Nothing ran.", "Waiting the request expired"),
        ("expire work", "Expired. The action did not run.", "Expired"),
        (
            "approve expire",
            "Approved, but it ran out of time. Nothing ran.",
            "but the request expired",
        ),
        ("approve expire work", "Approved, but it ran out of time. The action did not", "Expired"),
        ("cancel", "Cancelled. The application has yet to pick this up.", "Cancelled"),
        ("approve cancel expire work", "Cancelled. The action did not run.", "Cancelled"),
        ("approve fail", "Approved. The application could not go on with it", "not yet run"),
        ("approve rename", "Approved. The application could not go on with it", "not yet run"),
    ],
)
def test_every_reader_tells_how_a_request_ended(office, let_pass, tmp_path, steps, outcome, cell):
    office.rules = TIMED
    client, ledger = office.client(), office.ledger
    id = request_id(payload := office.ask())

    async def renamed(state):
        return {}

    do = {
        "approve": lambda: ledger.submit(office.lead.sign(payload)),
        "expire": lambda: let_pass(hours=4),
        "cancel": lambda: ledger.cancel(id, actor="clerk", reason="Withdrawn."),
        "work": lambda: Worker(office.graph).run_once(),
        "fail": lambda: Worker(office.graph, options_for=lambda _: 1 / 0).run_once(),
        "rename": lambda: Worker(office.backend.chain(State, renamed)).run_once(),
    }
    for step in steps.split():
        do[step]()
    assert outcome in words(client.get(path(payload)).text)
    grid = words(client.get("/grid").text.partition("<tbody>")[2].partition("</tbody>")[0])
    assert grid.endswith(cell)
    assert ledger.export(tmp_path / "export").ok
    told = [words((tmp_path / "export" / "report.html").read_text())]
    for address in ("/", "/decisions", "/decisions/rates", "/threads", "/thread?id=t"):
        told.append(words(client.get(address).raise_for_status().text))
    for command in (("log", "t"), ("explain", id), ("grid",), ("decisions",)):
        done = run(*command, "--db", office.backend.db)
        assert done.code == 0
        told.append(" ".join(done.out.split()))
    for untrue in ("was refused", "damaged", "expired, with no", "cancelled rule", "expired rule"):
        assert untrue not in " ".join(told)
    assert "rejected" not in told[-2]
    assert ("Approved, but expired" in told[2]) == (steps == "approve expire")
