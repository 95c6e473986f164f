"""Every screen and report gives a signed verdict its own words, and never another's."""

import re

import pytest

from langgraph_evidence.approval.case import Case
from langgraph_evidence.render import statuses
from tests.support.cli import run
from tests.support.office import path
from tests.support.shop import fail_once


def badges(page):
    return set(re.findall(r'class="badge (\w+)">(.*?)<', page))


@pytest.mark.parametrize(
    ("verdict", "words", "badge", "outcome"),
    [
        ("approve", "approved", ("good", "Approved"), "The action went ahead."),
        ("reject", "rejected", ("bad", "Rejected"), "The action did not run."),
        (
            "request_changes",
            "sent back for changes",
            ("warn", "Changes requested"),
            "The action did not run.",
        ),
    ],
)
def test_every_reader_is_told_the_verdict_that_was_signed(
    office, tmp_path, verdict, words, badge, outcome
):
    client, payload = office.client(), office.ask()
    office.settle(payload, verdict=verdict, reason="So.")
    assert len(office.paid) == (verdict == "approve")
    request, db = payload["request"]["id"], ("--db", office.backend.db)

    headline = f"The action refund was {words} by finance-lead."
    assert headline in run("explain", request, *db).out
    assert f"Request {request[:8]} was {words} by finance-lead." in run("log", "t", *db).out
    assert re.search(rf" {words} +finance-lead ", run("decisions", *db).out)

    assert run("export", "--out", tmp_path / "audit", *db).code == 0
    report = (tmp_path / "audit" / "report.html").read_text("utf-8")
    assert headline in report
    assert f">{words} by signature<" in report

    page = client.get(path(payload)).text
    listed = badges(client.get("/decisions").text)
    assert badges(page) == listed - {("good", "ran")} == {badge}
    assert outcome in page.partition('id="outcome"')[2].partition("</div>")[0]


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_review_that_stopped_a_retry_does_not_say_that_nothing_ran(shop, keys):
    graph = shop.refund_graph(fail_once(), name="notify")
    with pytest.raises(ConnectionError):
        shop.backend.invoke(graph, {"amount": 5})
    shop.ledger.submit(shop.sign(shop.waiting(), keys.support, "reject"))
    assert (shop.backend.invoke(graph, None)["status"], shop.paid) == ("reject", [5])
    case = Case.of([row for row in shop.ledger.rows() if row.request])
    assert statuses.outcome(case, expired=False).label == "The action failed."
