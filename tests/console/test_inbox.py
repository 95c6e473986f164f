"""The inbox."""

import re
import time

from langgraph_evidence.record.canonical import timestamp
from tests.support.keys import RULES
from tests.support.pages import both_databases, words


@both_databases
def test_the_inbox_sorts_what_blocks_from_reviews_and_from_what_is_decided(office):
    office.rules = RULES.replace("quorum = 2", 'quorum = 2\nexpires = "3h"')
    client = office.client()
    office.ledger.submit(office.lead.sign(office.ask(20_000, "huge")))
    office.ledger.submit(office.lead.sign(office.ask(400, "signed")))
    office.ask(20, "small")
    office.ask(1, "told", "notify")

    waiting, review, decided = re.split("For review|Decided, not yet", words(client.get("/")))
    assert "in huge amount 20000 For finance 1 of 2 signed 2 hours left" in waiting
    assert "in told amount 1 For support 0 of 1 signed No deadline" in review
    assert "in signed amount 400 Approved" in decided
    assert "small" not in waiting + review + decided

    office.write_policy(without=["finance-lead"])
    assert "0 of 2 signed" in words(client.get("/"))


def test_an_expired_request_leaves_the_inbox_and_cannot_be_signed(office):
    office.rules = RULES.replace("quorum = 2", 'quorum = 2\nexpires = "1s"')
    client = office.client()
    office.ask(20_000)
    [request] = office.ledger.decisions()
    while timestamp() <= request["expires"]:
        time.sleep(0.05)
    assert "Nothing is waiting" in words(client.get("/"))
    page = words(client.get(f"/requests/{request['request']}"))
    assert "This request has expired" in page
    assert "Your decision" not in page


def test_the_inbox_keeps_itself_current(office, tab):
    url = office.serve()
    # Parsed as XML, an empty answer becomes an error page whose inline style breaks the CSP.
    with tab.page.expect_response(lambda answer: answer.status == 204):
        tab.page.goto(url)
    tab.shows("Nothing is waiting")
    office.ask(order="A-77")
    tab.shows("A-77", "#waiting")
    assert tab.page.title() == "(1) Inbox · Approvals"
