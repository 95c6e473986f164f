"""Every screen gives an approver the same warnings."""

import html
import json
import re
from contextlib import suppress

import pytest

from langgraph_evidence.approval.request import Request
from langgraph_evidence.render import warnings
from tests.support.cli import run
from tests.support.keys import RULES
from tests.support.office import path


def plain(office):
    office.ask()


def edited(office):
    office.ask()
    office.edit(4000)


def action_changed(office):
    edited(office)
    office.go_on()


def rule_changed(office):
    office.ask()
    office.rules = RULES.replace("large-refund", "big-refund")
    office.write_policy()
    office.go_on()


def ran(office):
    office.settle(office.ask())
    office.ask()


def in_doubt(office):
    office.bank_error = ConnectionError()
    with suppress(ConnectionError):
        office.settle(office.ask())
    office.go_on()


def rejected(office, verdict="reject"):
    office.settle(office.ask(), verdict=verdict, reason="Too <b>much</b>.")
    office.ask()


def sent_back(office):
    rejected(office, "request_changes")


def review(office):
    office.ask(1, name="notify")


def repeated_review(office):
    review(office)
    review(office)


def in_text(shown):
    return re.findall(r"WARNING: (.*)", shown)


def in_the_console(page):
    notices = re.findall(r'<div class="notice warning.*?</div>', page, re.S)
    return [" ".join(html.unescape(re.sub(r"<[^>]*>", " ", one)).split()) for one in notices]


@pytest.mark.parametrize(
    ("situation", "expected"),
    [
        (plain, []),
        (edited, ["This thread was edited after the request was made. Your signature runs only"]),
        (action_changed, ["This action changed after it was first requested."]),
        (rule_changed, ["The rule changed after an earlier request."]),
        (ran, ["This action already ran. Approving runs it again."]),
        (in_doubt, ["This action may have run already. Check before you approve it again."]),
        (rejected, ["An earlier request was rejected. Reason given: Too <b>much</b>."]),
        (sent_back, ["An earlier request was sent back. Reason given: Too <b>much</b>."]),
        (review, ["This action went ahead already. Your answer is recorded"]),
        (repeated_review, ["This action went ahead already.", "The same action was let through"]),
    ],
)
def test_every_screen_shows_the_same_warnings(office, keys, situation, expected):
    client = office.client()
    situation(office)
    payload, db = office.pending(), ("--db", office.backend.db)
    request = payload["request"]["id"]
    signing = ("--key", keys.lead, "--reason", "Fine.", "--yes", "--print")
    screens = {
        "console": in_the_console(client.get(path(payload)).text),
        "pending": in_text(run("pending", "--request", request, *db).out),
        "sign": in_text(run("sign", request, *signing, *db).err),
        "notebook": in_text(html.unescape(payload._repr_html_())),
    }
    if situation is not edited:  # A payload file cannot know what happened after it was made.
        screens["sign a file"] = in_text(run("sign", "-", *signing, stdin=json.dumps(payload)).err)
    for screen, shown in screens.items():
        assert len(shown) == len(expected), (screen, shown)
        assert all(map(str.startswith, shown, expected)), (screen, shown)

    inbox = client.get("/").text.partition(f'id="r{request}"')[2].partition("</li>")[0]
    found = warnings.about(Request.from_payload(payload), situation is edited)
    assert re.findall(r'class="badge \w+">(.*?)<', inbox) == [w.label for w in found if w.label]


def test_a_payload_that_expired_on_its_way_is_warned_of(office, keys, monkeypatch):
    office.rules = RULES.replace("quorum = 2", 'quorum = 2\nexpires = "3h"')
    office.write_policy()
    payload = office.ask(20_000)
    monkeypatch.setattr(warnings, "timestamp", lambda: payload["request"]["expires"])
    signed = run("sign", "-", "--key", keys.lead, "--reason", "Ok", "-y", stdin=json.dumps(payload))
    for shown in (signed.err, payload._repr_html_()):
        assert "WARNING: This request has expired, so its receipt will be refused." in shown
