"""Approvers at work, in a real browser."""

import subprocess
import sys
from datetime import datetime, timedelta

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from langgraph_evidence import Ledger, sign
from tests.support.keys import RULES
from tests.support.office import path
from tests.support.shop import EDITABLE, limited


def open_request(office, tab, passkey=None, **action):
    url = office.serve()
    tab.hold(passkey or office.lead)
    tab.page.goto(url + path(office.ask(**action)))


def test_a_newcomer_enrols_and_approves_by_keyboard_with_no_restart(office, tab, tmp_path):
    url, page = office.serve(), tab.page
    bare = '[approvers.a]\nroles = ["finance", "support"]\n[approvers.b]\nroles = ["finance"]\n'
    office.policy_file.write_text(bare + RULES)
    page.goto(f"{url}/enrol")
    page.get_by_label("Your approver id").fill(" head of.finance ")
    page.keyboard.press("Enter")
    tab.shows("Your passkey is made")
    assert office.policy_file.read_text() == bare + RULES

    lines = "\n".join(page.locator("#steps pre").all_inner_texts())
    office.policy_file.write_text(f"{bare}{RULES}\n{lines.replace('[]', str(['finance']))}")
    office.ask()
    page.goto(url)
    tab_to(page, "a.whole")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    tab_to(page, "#reason")
    page.keyboard.type("Geprüft ✓\nTwice.")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    tab.shows("The application has yet to pick this up")
    assert office.paid == []

    office.work()
    tab.shows('Its step set status to "paid"')
    assert office.paid == [{"amount": 400}]
    [signer] = office.ledger.explain(page.url.rpartition("/")[2])["answered"]["signers"]
    assert (signer["approver"], signer["reason"]) == ("head of.finance", "Geprüft ✓\nTwice.")
    report = Ledger.open(office.backend.db, office.backend.saver.policy).verify()
    assert (report.problems, report.counts["signatures"]) == ([], 1)
    office.ledger.export(folder := tmp_path / "export")
    checked = subprocess.run(
        [sys.executable, "-I", folder / "verify.py", folder],
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (checked.returncode, "signatures: 1." in checked.stdout) == (0, True), checked


def tab_to(page, selector):
    for _ in range(20):
        page.keyboard.press("Tab")
        if page.evaluate("wanted => document.activeElement.matches(wanted)", selector):
            return
    pytest.fail(f"the keyboard does not reach {selector}")


def test_a_rejection_and_a_request_for_changes_reach_the_graph_with_their_reasons(office, tab):
    url = office.serve()
    tab.hold(office.lead)
    for button, verdict in (("Reject", "reject"), ("Request changes", "request_changes")):
        tab.page.goto(url + path(office.ask(on=verdict)))
        tab.decide(button, " \n ")
        tab.shows("Give a reason")
        tab.decide(button, "Too much.")
        tab.shows("yet to pick this up")
        assert office.work()[verdict]["status"] == f"{verdict}: Too much."
    assert (office.paid, len(office.rows("receipt"))) == ([], 2)


def test_a_quorum_needs_two_people(office, tab):
    open_request(office, tab, amount=20_000)
    other = office.ask(on="other")
    tab.decide(reason="First look.")
    tab.shows("You signed; one more person is needed.")
    assert tab.page.get_by_role("link", name="Next request").get_attribute("href") == path(other)
    tab.decide(reason="Second look.")
    tab.shows("You have approved this request already, so this approval was not filed")
    assert (tab.text("#tally"), len(office.rows("receipt")), office.work()) == ("1 of 2", 1, {})

    tab.hold(office.deputy)
    tab.decide()
    tab.shows("You signed; nobody else is needed.")
    assert "did not count" not in tab.text()
    office.work()
    assert office.paid == [{"amount": 20_000}]


def test_nothing_is_approved_without_user_verification(office, tab):
    open_request(office, tab)
    tab.authenticator("setUserVerified", isUserVerified=False)
    tab.decide()
    tab.shows("No passkey answered")

    # A device that signs all the same is caught by the guard.
    tab.authenticator("setUserVerified", isUserVerified=True)
    tab.authenticator("setResponseOverrideBits", isBadUV=True)
    tab.decide()
    tab.shows("did not confirm that its user was present and verified")
    assert [row.fields["code"] for row in office.rows("refused")] == ["user_not_verified"]
    assert (office.work(), office.rows("receipt")) == ({}, [])


def test_a_key_revoked_while_the_page_is_open_is_refused(office, tab):
    tab.page.route(lambda _: True, no_news)
    open_request(office, tab)
    office.write_policy(without=["finance-lead"])
    tab.decide(reason="Kept.")
    tab.shows("is not in the policy, or is revoked")
    assert tab.page.get_by_label("Reason").input_value() == "Kept."
    assert [row.fields["code"] for row in office.rows("refused")] == ["not_authorized"]
    assert office.work() == {}


def no_news(route):
    """As if the signature came before the page's next look."""
    route.fulfill(status=204) if "x-seen" in route.request.headers else route.continue_()


def test_an_action_that_changes_while_its_page_is_open_does_not_run(office, tab):
    open_request(office, tab)
    tab.page.get_by_label("Reason").fill("400 is right.")
    office.edit(4000)
    tab.shows("This thread was edited after the request was made")
    assert tab.page.evaluate("document.activeElement.value") == "400 is right."
    tab.press("Approve")
    tab.shows("yet to pick this up")

    office.work()
    tab.page.reload()
    tab.shows("no signature on this request can run it")
    assert office.paid == []
    tab.page.get_by_role("link", name="Open the new request").click()
    tab.shows("This action changed after it was first requested")
    assert tab.text(".changes tbody").split() == ["action.amount", "400", "4000"]
    assert tab.text("#signed .history b") == "The action changed"

    # Its history is in words, and is among the signed fields all the same.
    tab.page.route(lambda _: True, no_news)
    refuses_each(tab, HISTORY_ALTERATIONS)
    tab.decide("Reject")
    tab.page.wait_for_selector("form:not([aria-busy=true])")
    assert office.rows("receipt")[-1].statement["verdict"] == "reject"


HISTORY_ALTERATIONS = [
    "$('[data-event=what]').textContent = 'The rule changed'",
    "$('[data-event=detail]').textContent = '\"nothing changed\"'",
    "$('[data-event=time]').textContent = '1 Jan 2020, 00:00:00 UTC'",
    "$('[data-event=request]').textContent = '00000000'",
    "$('.events li').hidden = true",
    "$('.events li').remove()",
]


def refuses_each(tab, alterations):
    tab.page.wait_for_selector("html.ready")
    tab.page.evaluate("window.$ = s => document.querySelector(s); window.sound = $('main')")
    for alteration in alterations:
        tab.page.evaluate(
            f"$('main').replaceWith(sound.cloneNode(true)); {alteration};"
            "$('#reason').value = 'Fine.'; $('#approve').click()"
        )
        tab.shows("What this page shows is not the recorded request")
    tab.page.evaluate("$('main').replaceWith(sound)")


AWKWARD = {
    "numbers": [0.1, 1e-7, 1e-6, 5e-324, 2**53 - 1, -(2**53) + 1, 100.0, -0.0, 0.1 + 0.2, 1e15],
    "keys": {"": 1, "a.b": 2, "[0]": 3, "0": 4, '"]\\': 5, "__proto__": 6, "€ \u202e": 7, "a/~": 8},
    "texts": ["", " ", "  two  spaces ", "None", "400", "null", "a\r\nb\tc\n", "\\u0041\\n", '"'],
    "unseen": "\0\x7f\x85\xa0\xad\u200b\u2028\u202e\u3164\ufe0f\ufeff\U000e0041",
    "scripts": "e\u0301 é שלום 12 ß İ 👩\u200d💻",
    "empty": [[], {}, None, [[]], True, False],
    "markup": "</dd><script>document.title = 'run'</script><img src=x onerror=alert(1)>&amp;",
}


def test_awkward_fields_are_displayed_exactly_enough_to_be_signed(office, tab):
    # These keys sort one way by code point, another by UTF-16, and a third in a JavaScript object.
    when = 'when = { 10.eq = 1e-7, 9.eq = "€", "😀".eq = 1, "\\ufb33".eq = 1 }'
    office.rules = (
        f'[[rules]]\nname = "r \\\\ 1"\naction = "*"\n{when}\nband = "halt"\nroles = ["finance"]'
    )
    action = {**AWKWARD, "10": 1e-7, "9": "€", "😀": 1, "\ufb33": 1}
    name = ' <b>"t"</b>\\  \u202e/..?#\n'
    open_request(office, tab, on=name, name="pay <i>", context="None", **action)
    assert "\\u202e" in tab.text()
    assert not set(AWKWARD["unseen"]) & set(tab.text())
    assert tab.page.locator("main :is(script, img, i, b)").count() == 0

    tab.decide(reason="<i>Fine</i> \u202e")
    tab.shows("<i>Fine</i> \\u202e", ".signers")
    assert tab.page.locator("main :is(script, img, i)").count() == 0
    office.work()
    assert office.paid == [{"amount": 400, **action}]
    tab.page.locator("[data-header=thread]").click()
    tab.shows("This thread verifies")
    assert tab.page.locator("main :is(script, img, i)").count() == 0


ALTERATIONS = [
    "$('.action dd').textContent = '40'",
    "$('.action dd').textContent = '400.00000000000000001'",
    "$('.action dd').textContent = '\"400\"'",
    "$('.action dt').textContent = 'discount'",
    "$('.action dd').hidden = true",
    "$('.action dd').innerHTML = '40<span hidden>0</span>'",
    "$('.action dd').remove()",
    "$('.action h3').textContent = 'Context'",
    "$('.context dl').append($('.action dt'), $('.action dd'))",
    "$('h1').textContent = 'notify'",
    "$('[data-header=thread]').textContent = 'other'",
    "$('#header').textContent = $('#header').textContent.replace('halt', 'review')",
]


def test_a_page_whose_display_was_altered_refuses_to_sign(office, tab):
    tab.page.route(lambda _: True, no_news)
    tab.page.add_init_script("trustedTypes.createPolicy('default', {createHTML: text => text})")
    open_request(office, tab, order="A-1")
    refuses_each(tab, ALTERATIONS)
    assert tab.signatures_made == 0

    tab.decide()
    tab.page.wait_for_selector("form:not([aria-busy=true])")
    assert len(office.rows("receipt")) == 1
    assert tab.signatures_made > 0


def test_a_mounted_console_signs_in_signs_and_signs_out(office, tab):
    url = office.serve(lambda app: Starlette(routes=[Mount("/ops/ok", app)]), sign_in=True)
    tab.hold(office.lead)
    tab.page.goto(f"{url}/ops/ok{path(office.ask(order='A-77'))}")
    assert "A-77" not in tab.page.content()
    tab.press("Sign in with a passkey")
    tab.shows("A-77")
    assert office.rows("receipt") == []

    tab.decide()
    tab.shows("yet to pick this up")
    links = tab.page.locator("a[href^='/']").evaluate_all("all => all.map(a => a.pathname)")
    assert links
    assert all(link.startswith("/ops/ok/") for link in links)
    tab.press("Sign out")
    tab.shows("Only people named in the policy")


def test_a_second_approver_sees_a_correction_and_a_limit_and_signs(office, tab, keys):
    small, large = limited('{ sum = "amount", max = 10 }'), EDITABLE
    office.rules = RULES.replace(*small).replace(*large)
    office.rules += f'[approvers.editor]\nroles = ["finance"]\nkeys = ["{keys.lead.public}"]\n'
    url = office.serve()
    office.ask(8, on="earlier")
    payload = office.ask(20)
    office.ledger.submit(sign(payload, keys.lead, reason="All of it.", edit={"amount": 20_000}))
    tab.hold(office.deputy)
    tab.page.goto(url + path(payload))
    tab.shows("stands at 8 of 10")
    assert tab.page.locator("#correction td").all_inner_texts() == ["action.amount", "20", "20000"]
    assert "2 signatures from finance" in tab.page.inner_text("#also")
    tab.decide("Approve", "Agreed.")
    tab.shows("The application has yet to pick this up")
    office.work()
    assert office.paid == [{"amount": 8}, {"amount": 20_000}]


def test_a_verdict_given_before_the_script_has_come_loses_no_reason(office, tab):
    open_request(office, tab)
    held, address = [], tab.page.url
    tab.page.route("**/console.js", lambda route: held.append(route))
    tab.page.reload(wait_until="commit")
    tab.page.get_by_label("Reason").fill("Too early.")
    tab.page.get_by_role("button", name="Reject", exact=True).press("Enter")
    assert (tab.page.url, tab.page.get_by_label("Reason").input_value()) == (address, "Too early.")
    held[0].continue_()
    tab.press("Reject")
    tab.shows("yet to pick this up")


def test_an_approver_corrects_fields_and_signs_exactly_what_is_shown(office, tab):
    editable = 'editable = ["amount", "note", "lines", "items.*.price", "rush"]'
    office.rules = RULES.replace(EDITABLE[0], f"{EDITABLE[0]}\n{editable}")
    action = {"order": "A-1", "note": "old", "lines": "a\r\nb", "items": [{"price": 2.5}]}
    open_request(office, tab, **action, rush=False)
    page, field = tab.page, lambda name: tab.page.get_by_label(name, exact=True)
    assert (field("order").count(), page.locator("#your-correction").is_hidden()) == (0, True)
    for typed, fault in {"1,000": "a number", "2.5": "a whole number", "9" * 17: "digits"}.items():
        field("amount").fill(typed)
        tab.decide()
        tab.shows(fault, "#refusal")
    tab.press("Undo the correction")
    assert field("amount").input_value() == "400"

    field("amount").fill(" 0300.0")
    field("amount").press("Enter")  # That must not approve.
    field("note").fill("new  \u202e👩\u200d💻")
    field("items[0].price").fill("1.10")
    field("rush").select_option("true")
    page.reload()
    page.wait_for_selector("#your-correction td")
    assert page.locator("#your-correction td").all_inner_texts() == [
        *("amount", "400", "300"),
        *("note", '"old"', '"new  \\u202e👩\\u200d💻"'),
        *("items[0].price", "2.5", "1.1"),
        *("rush", "false", "true"),
    ]
    for alteration in (
        "row.cells[2].textContent = '30'",
        "row.cells[1].textContent = '40'",
        "row.cells[0].textContent = 'order'",
        "row.hidden = true",
        "row.remove()",
    ):
        page.evaluate(f"{{ const row = document.querySelector('#decide tbody tr'); {alteration} }}")
        tab.press("Approve")
        tab.shows("What this page shows is not the recorded request")
        field("amount").fill("300")
    assert tab.signatures_made == 0

    tab.press("Approve")
    tab.shows("You corrected it and signed; nobody else is needed.")
    office.work()
    new = {"amount": 300, "note": "new  \u202e👩\u200d💻", "items": [{"price": 1.1}], "rush": True}
    assert office.paid == [action | new]
    assert (office.ledger.verify().problems, page.evaluate("localStorage.length")) == ([], 0)


def test_a_colleagues_correction_is_not_signed_or_undone_unread(office, tab, keys):
    office.rules = RULES.replace("quorum = 2", 'quorum = 2\neditable = ["amount"]')
    office.rules += f'[approvers.editor]\nroles = ["finance"]\nkeys = ["{keys.lead.public}"]\n'
    open_request(office, tab, amount=20_000)
    tab.page.get_by_label("Reason").fill("20,000 is right.")
    office.ledger.submit(sign(office.pending(), keys.lead, reason="No.", edit={"amount": 90_000}))
    tab.shows("An approver has corrected this action")
    tab.press("Approve")
    tab.shows("corrected this request while you had it open")
    assert (tab.page.get_by_label("amount").input_value(), tab.signatures_made) == ("90000", 0)
    tab.decide(reason="So is 90,000.")
    tab.shows("nobody else is needed")
    office.work()
    assert office.paid == [{"amount": 90_000}]


def sign_in(tab, passkey):
    tab.hold(passkey)
    tab.press("Sign in with a passkey")
    tab.shows("What you sign")
    tab.page.wait_for_selector("html.ready")


def test_a_typed_reason_survives_until_it_is_old_or_someone_else_signs_in(office, tab):
    url, page = office.serve(sign_in=True), tab.page
    page.goto(url + path(office.ask()))
    sign_in(tab, office.lead)
    (reason := page.get_by_label("Reason")).fill("Half a thought")

    # A refresh keeps the caret too.
    reason.evaluate("field => field.setSelectionRange(5, 6)")
    office.edit(400)
    tab.shows("This thread was edited")
    page.keyboard.type("my")
    assert reason.input_value() == "Half my thought"

    page.route(lambda _: True, lambda route: route.abort())  # As while the console restarts.
    tab.shows("The console is not answering", "body")
    page.unroute_all()
    page.context.clear_cookies()
    sign_in(tab, office.lead)
    assert reason.input_value() == "Half my thought"
    office.policy_file.write_text("qourum = 2")
    tab.shows("The policy file has a mistake")
    office.write_policy()
    page.reload()
    page.wait_for_selector("html.ready")
    assert reason.input_value() == "Half my thought"

    tab.press("Sign out")
    sign_in(tab, office.deputy)
    assert (reason.input_value(), page.evaluate("localStorage.length")) == ("", 0)
    reason.fill("Yesterday's")
    page.add_init_script("{ const now = Date.now; Date.now = () => now() + 25 * 3600 * 1000 }")
    page.goto(url)
    page.wait_for_selector("html.ready")
    assert page.evaluate("localStorage.length") == 0


def test_a_verdict_that_came_too_late_is_said_not_to_count_until_that_is_dismissed(office, tab):
    tab.move_to("Asia/Kathmandu")
    tab.page.route(lambda _: True, no_news)
    open_request(office, tab)
    office.settle(office.pending(), office.deputy, reason="می\u200cشد ❤\ufe0f")
    tab.decide("Reject", "Too much.")
    tab.shows("Your verdict did not count. Finance deputy decided first: it was approved.")
    tab.page.unroute_all()
    tab.shows("Too much.", "#not-counted")
    tab.page.reload()
    tab.shows("Your verdict did not count", "#not-counted")
    assert tab.text(".signers .text") == "می\u200cشد ❤\ufe0f"

    filed = datetime.fromisoformat(office.rows("receipt")[0].time) + timedelta(hours=5.75)
    assert f"{filed:%H:%M} GMT+5:45" in tab.text(".signers")
    assert (f"{filed:%H:%M:%S} GMT+5:45" in tab.text(), "UTC" in tab.text()) == (True, False)
    tab.press("Dismiss")
    tab.page.reload()
    tab.page.wait_for_selector("html.ready")
    assert "did not count" not in tab.text()


def test_a_verdict_whose_answer_was_lost_is_not_said_not_to_count(office, tab):
    def lose_the_answer(route):
        route.fetch()
        route.abort()

    open_request(office, tab)
    tab.page.route("**/receipts", lose_the_answer)
    tab.decide()
    tab.shows("You signed; nobody else is needed.")
    assert "did not count" not in tab.text()
