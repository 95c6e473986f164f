"""The inbox."""

import re
from functools import partial

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from langgraph_evidence import Policy
from langgraph_evidence.console.pages import inbox as inbox_page
from langgraph_evidence.history import queues
from langgraph_evidence.ledger import FrontLedger
from langgraph_evidence.requests import overview, stuck
from langgraph_evidence.worker import Worker
from tests.console.test_safety import sign_in
from tests.support.backend import thread
from tests.support.graphs import drop_triggers
from tests.support.keys import RULES
from tests.support.office import State, client_of
from tests.support.pages import both_databases, link, words
from tests.support.shop import request_id

TIMED = RULES.replace("quorum = 2", 'quorum = 2\nexpires = "3h"')
ESCALATING = TIMED.replace(
    'name = "payment"', 'name = "payment"\nescalate = { after = "1h", roles = ["support"] }'
)


def listed(answer):
    """The thread of each card, by the queue that it is in."""
    assert answer.status_code == 200, answer.text
    sections = re.findall(r'<section id="(\w+)"(.*?)</section>', answer.text, re.DOTALL)
    found = {name: re.findall(r"in <bdi>(.*?)</bdi>", text) for name, text in sections}
    return {name: threads for name, threads in found.items() if threads}


def card(answer, on):
    [text] = [each for each in answer.text.split("<li>") if f"in <bdi>{on}</bdi>" in each]
    return words(type(answer)(200, text="<main>" + text.partition("</li>")[0]))


def stamp(answer):
    return re.search(r'data-live="(\w+)"', answer.text)[1]


def signed_in(office, passkey, **options):
    client = office.client(sign_in=True, **options)
    sign_in(client, passkey).raise_for_status()
    return client


def asker(office, **options):
    """As `office.ask`, through a saver with these options, and with a tenant."""

    async def refund(state):
        if await office.backend.gate(state["action"]) and office.bank_error:
            raise office.bank_error

    saver = office.backend.open(Policy.from_file(office.policy_file), **options)
    graph = office.backend.chain(State, refund, saver=saver)

    def ask(on, tenant=None, **action):
        given = {"action": {"amount": 400, **action}} if action else None
        office.backend.invoke(graph, given, thread(on, tenant=tenant))
        return next(iter(saver.ledger.pending(on)), None)

    return ask


@pytest.fixture
def one_minute(monkeypatch):
    """A stamp changes every minute, which must not happen in the middle of a test."""
    monkeypatch.setattr(inbox_page, "time", type("Clock", (), {"time": lambda: 0}))


@both_databases
def test_the_inbox_sorts_what_blocks_from_reviews_and_from_what_is_decided(office):
    office.rules = TIMED
    client = office.client()
    office.ledger.submit(office.lead.sign(office.ask(20_000, "huge")))
    office.ledger.submit(office.lead.sign(office.ask(400, "signed")))
    office.ask(20, "small")
    office.ask(1, "told", "notify")

    page = client.get("/")
    assert listed(page) == {"waiting": ["huge"], "review": ["told"], "decided": ["signed"]}
    assert "amount 20000 For finance 1 of 2 signed 2 hours left" in card(page, "huge")
    assert "amount 1 For support 0 of 1 signed No deadline" in card(page, "told")
    assert "amount 400 Approved" in card(page, "signed")

    office.write_policy(without=["finance-lead"])
    page = client.get("/")
    assert listed(page) == {"waiting": ["huge", "signed"], "review": ["told"]}
    assert "0 of 2 signed" in card(page, "huge")


@both_databases
def test_it_opens_on_what_this_person_can_still_sign_most_urgent_first(office, let_pass):
    office.rules = ESCALATING
    lead, support = signed_in(office, office.lead), signed_in(office, office.support)
    office.ask(400, "old")
    office.ask(400, "own", actor="finance-lead")
    office.ask(400, "pay", "payout")
    office.ledger.submit(office.lead.sign(office.ask(20_000, "half")))
    office.ask(20_000, "urgent")
    office.ask(1, "told", "notify")

    page = lead.get("/")
    assert listed(page) == {"waiting": ["urgent", "old", "pay"], "signed": ["half"]}
    assert "<title>(3) Inbox" in page.text
    assert "You signed" in card(page, "half")
    assert "<button" not in page.text.partition("<section")[2]  # Nothing approves several at once.
    everyone = lead.get("/?show=all")
    assert listed(everyone)["waiting"] == ["half", "urgent", "old", "own", "pay"]
    assert "You signed" in card(everyone, "half")
    assert "You can sign" in card(everyone, "old")
    assert "You asked for this" in card(everyone, "own")
    assert listed(lead.get("/?person=support-lead")) == listed(page)

    assert listed(support.get("/")) == {"review": ["told"]}
    assert "Nothing is waiting for you" in words(support.get("/"))
    let_pass(hours=2)
    assert listed(support.get("/")) == {"waiting": ["pay"], "review": ["told"]}


def test_a_local_console_shows_everything_or_a_chosen_person(office):
    client = office.client()
    office.ledger.submit(office.lead.sign(office.ask(20_000, "half")))
    office.ask(1, "told", "notify")
    assert '<option value="finance-lead">Finance lead</option>' in client.get("/").text
    page = client.get("/?person=finance-lead")
    assert listed(page) == {"signed": ["half"]}
    assert "Finance lead signed" in card(page, "half")
    assert listed(client.get("/?person=finance-deputy")) == {"waiting": ["half"]}
    assert "nobody is not an approver" in words(client.get("/?person=nobody"))


def test_why_someone_cannot_sign_and_what_they_can_sign_next(office):
    office.rules = ESCALATING
    office.write_policy()
    policy = Policy.from_file(office.policy_file)
    ledger = FrontLedger.open(office.backend.db, policy)
    pay = request_id(office.ask(400, "pay", "payout", actor="finance-deputy"))
    office.ledger.submit(office.lead.sign(half := office.ask(20_000, "half")))
    urgent = request_id(office.ask(20_000, "urgent"))

    def obstacle(id, person):
        return ledger.shown_request(ledger.read(queues.lookup.request(id))).obstacle(person, policy)

    people = ("finance-lead", "finance-deputy", "support-lead", "nobody")
    assert [obstacle(pay, each) for each in people] == [None, "asked", "not_yet", "unknown_person"]
    assert [obstacle(request_id(half), each) for each in people[:3]] == ["signed", None, "no_role"]
    next_for = partial(ledger.using, queues.next_for)
    assert next_for("finance-lead", None, "") == urgent
    assert next_for("finance-lead", None, urgent) == pay
    assert next_for("finance-lead", lambda case: case.id != pay, urgent) is None
    assert next_for("support-lead", None, "") is next_for(None, None, "") is None


def test_search_and_filters_narrow_every_queue_and_survive_paging(office, monkeypatch):
    monkeypatch.setattr(inbox_page, "INBOX_PAGE", 1)
    client = office.client()
    first = office.ask(400, "a", order="Straße-1", context="hidden")
    office.ask(900, "b", "payout", order="Straße-2", link="x?y=1,5")
    office.ask(700, "long", order="Z", letter="x" * overview.MAX_KEPT + " needle")
    office.ask(1, "c", "notify", order="Straße-3")
    office.ask(2, "d", "notify", order="100%")

    def found(**query):
        return [each[0] for each in listed(client.get("/", params=query)).values()]

    assert found(search=" STRASSE ") == ["a", "c"]
    assert found(search="amount>800") == found(name="payout") == found(rule="payment") == ["b"]
    assert found(search="y=1,5") == ["b"]
    assert found(search="needle") == found(search="amount=700") == found(search="long") == ["long"]
    assert found(search=request_id(first)[:8]) == ["a"]
    assert found(search="%") == found(role="support", search="100") == ["d"]
    assert found(search="hidden") == found(search="order") == found(name="none") == []
    assert found(waiting=2, review=2, decided=2) == ["b", "d"]
    assert found(waiting=99) == ["long", "c"]

    page = client.get("/?search=stra")
    assert "Waiting for a signature 2 of 3" in words(page)
    assert listed(client.get(link(page, "next"))) == {"waiting": ["b"], "review": ["c"]}
    assert "searched for as plain text" in words(client.get("/?search=amount>1,000"))
    typed = '"><b>é\u200cx'
    assert 'value="&#34;&gt;&lt;b&gt;é\u200cx"' in client.get("/", params={"search": typed}).text
    for query in ({"search": "x" * 1001}, {"show": "some"}, {"attention": 0}):
        assert client.get("/", params=query).status_code == 400


def test_a_card_shows_first_what_the_rules_test(office):
    office.rules = RULES.replace(
        'action = "pay*"',
        'action = "pay*"\nwhen = { "items.*.sku" = { ne = "" }, to = { ne = "" } }',
    )
    client, ask = office.client(), partial(office.backend.invoke, office.graph)
    action = {"customer": 7, "email": "a@example.com", "currency": "EUR", "amount": "400.00"}
    ask({"name": "refund", "action": action, "context": None}, thread("refund"))
    office.ask(400, "pay", "payout", items=[{"sku": f"s{n}"} for n in range(9)], to="shop")
    page = client.get("/")
    assert 'amount "400.00" customer 7 email "a@example.com" and 1 more' in card(page, "refund")
    assert re.search(
        r'pay items\[0\].sku "s0" to "shop" items\[1\].* and 5 more', card(page, "pay")
    )


def test_a_changed_rule_and_an_edited_thread_show_on_their_cards(office):
    client = office.client()
    office.ask(400, "edited", "payout")
    office.edit(500, "edited")
    office.ask(20_000, "stricter")
    office.ask(400, "same")
    assert "Rule changed" not in words(client.get("/"))
    office.rules = RULES.replace("quorum = 2", 'quorum = 2\nexpires = "3h"')
    office.write_policy()
    page = client.get("/")
    assert re.search("Rule changed .* applies today's rule", card(page, "stricter"))
    assert re.search("Thread edited amount .* a new request follows", card(page, "edited"))
    assert card(page, "same").endswith("ago")


@both_databases
def test_what_expired_failed_or_is_in_doubt_stays_until_it_is_dealt_with(office, let_pass):
    office.rules = TIMED
    lead, support = signed_in(office, office.lead), signed_in(office, office.support)
    assert listed(lead.get("/")) == {}
    office.bank_error, doubt = ConnectionError("no line"), office.ask(400, "doubt")
    with pytest.raises(ConnectionError):
        office.settle(doubt)
    assert listed(lead.get("/")) == {"attention": ["doubt"]}  # It was never seen open.
    office.bank_error = None
    office.ask(20_000, "expired")
    late = office.ask(20_000, "late")
    for passkey in (office.lead, office.deputy):
        office.ledger.submit(passkey.sign(late))
    office.ledger.submit(office.lead.sign(office.ask(400, "unclaimed")))
    assert listed(lead.get("/"))["decided"] == ["late", "unclaimed"]

    let_pass(hours=4)
    for client in (lead, office.client()):  # One has watched it happen, and one is new.
        page = client.get("/")
        assert listed(page) == {"attention": ["doubt", "unclaimed", "expired", "late"]}
    assert {each["thread"] for each in office.ledger.attention()} == {*listed(page)["attention"]}
    assert "4 requests need attention" in words(page)
    assert re.search("In doubt .* may have run.* Find out whether", card(page, "doubt"))
    assert re.search("Expired .* Nothing ran. The application asks again", card(page, "expired"))
    assert re.search("Approved, but expired .* its time ran out", card(page, "late"))
    assert re.search("Stranded .* nothing has resumed it", card(page, "unclaimed"))
    assert listed(support.get("/")) == {}

    Worker(office.graph, options_for=lambda _: 1 / 0).run_once()
    assert re.search("Failed .*ZeroDivisionError.* Tell whoever", card(lead.get("/"), "unclaimed"))
    Worker(office.graph).run_once()
    page = lead.get("/")
    assert {*listed(page)["waiting"]} == {"doubt", "expired", "late"}
    assert listed(page).keys() == {"waiting"}
    assert "In doubt" in card(page, "doubt")


def test_a_withdrawn_request_needs_attention_once_its_thread_is_left(office, let_pass):
    client = office.client()
    office.ask(400, order="A-secret")
    assert listed(client.get("/?search=secret")) == {"waiting": ["t"]}
    office.ledger.erase(containing="A-secret", reason="Asked to.")
    assert listed(client.get("/")) == {}
    let_pass(minutes=2)
    assert "It was withdrawn (part of it was erased)" in card(client.get("/"), "t")
    assert listed(client.get("/?search=secret")) == {}
    office.ledger.erase(containing="400", whole_words=True, reason="Asked to.")
    office.ask(20)
    assert listed(client.get("/")) == {}


def test_old_trouble_is_found_a_little_at_a_time_and_the_page_says_so(
    office, monkeypatch, let_pass
):
    monkeypatch.setattr(stuck, "_AT_LEAST", 1)
    monkeypatch.setitem(overview._BACKLOG_SECONDS, "first", 0)
    office.bank_error = ConnectionError("no line")
    for on in ("older", "newer"):
        office.ledger.submit(office.lead.sign(office.ask(400, on)))
        with pytest.raises(ConnectionError):
            office.go_on(on)
    let_pass(days=30)
    client = office.client()
    first, second = client.get("/"), client.get("/")
    assert (listed(first), "still being checked" in first.text) == ({"attention": ["newer"]}, True)
    assert listed(second) == {"attention": ["older", "newer"]}
    assert "still being checked" not in second.text


def test_trouble_whose_roles_nobody_holds_is_every_approvers(office, let_pass):
    office.rules = TIMED
    support = signed_in(office, office.support)
    office.ask(20_000)
    let_pass(hours=4)
    assert listed(support.get("/")) == {}
    office.policy_file.write_text(office.policy_file.read_text().replace('"finance"', '"money"'))
    assert listed(support.get("/")) == {"attention": ["t"]}


def test_erased_text_is_neither_shown_nor_found(office):
    client = office.client()
    office.bank_error = ConnectionError("no line")
    with pytest.raises(ConnectionError):
        office.settle(office.ask(who="Customer-77", where="Street-9"))
    for text in ("Customer-77", "Street-9"):
        assert listed(client.get(f"/?search={text}")) == {"attention": ["t"]}
        office.ledger.erase(containing=text, reason="Asked to.")
        assert listed(client.get(f"/?search={text}")) == {}
        assert text not in card(client.get("/"), "t")


def test_an_approval_whose_statement_was_changed_is_not_shown_as_one(office):
    client = office.client()
    office.ledger.submit(office.lead.sign(office.ask()))
    assert listed(client.get("/")) == {"decided": ["t"]}
    drop_triggers(office.backend)
    changed = """replace(body, '"time":"2', '"time":"3')"""
    office.backend.sql(f"UPDATE evidence_rows SET body = {changed} WHERE kind = 'receipt'")
    page = client.get("/")
    assert listed(page) == {"waiting": ["t"]}
    assert "0 of 1 signed" in card(page, "t")


def test_what_a_redacted_export_withholds_is_marked_and_is_no_damage(office, tmp_path):
    office.write_policy()
    office.policy_file.write_text('personal = ["email"]\n' + office.policy_file.read_text())
    asker(office)("t", email="a@example.com")
    assert office.ledger.export(tmp_path / "export", redact=True).ok
    client = client_of(tmp_path / "export", office.policy_file)
    assert re.search("unproven.*withheld.* nobody can sign it", card(client.get("/"), "t"))
    assert listed(client.get("/?person=finance-lead")) == listed(client.get("/?search=held")) == {}


@both_databases
def test_nothing_tells_of_a_scope_that_is_hidden(office, one_minute, let_pass):
    asked = []

    def can_see(person, scope):
        asked.append(scope)
        return scope.get("tenant") == "acme"

    office.rules = TIMED
    client, ask = signed_in(office, office.lead, can_see=can_see), asker(office, scope=("tenant",))
    ask("ours", "acme", order="A-1")
    ask("ours-too", "acme", order="A-2")
    addresses = ("/", "/?show=all", "/?search=B-1", "/?scope=tenant%3Dother", "/?rule=huge-refund")
    before = [client.get(address).text for address in addresses]
    assert listed(client.get("/?scope=tenant%3Dacme")) == {"waiting": ["ours", "ours-too"]}

    office.ask(400, "no-scope")
    ask("theirs", "other", order="B-1", amount=20_000)
    broken = request_id(ask("broken", "other", order="B-1"))
    office.ledger.submit(office.lead.sign(ask("doubt", "other", order="B-1")))
    office.bank_error = ConnectionError("no line")
    with pytest.raises(ConnectionError):
        ask("doubt", "other")
    drop_triggers(office.backend)
    office.backend.sql(f"UPDATE evidence_rows SET body = '{{' WHERE request = '{broken}'")
    assert [client.get(address).text for address in addresses] == before
    asked.clear()
    assert client.get("/", headers={"X-Seen": stamp(client.get("/"))}).status_code == 204
    assert asked.count({"tenant": "acme"}) == 2  # Once for each of the two visits.
    assert listed(office.client().get("/"))["attention"] == ["doubt"]


DAMAGE = {
    "a value": ("values", "replace(body, '777', '778')", "body LIKE '%777%'"),
    "the rule": ("rows", """replace(body, '"quorum":1', '"quorum":0')""", "kind = 'request'"),
    "a time": ("rows", """replace(body, '"created":"', '"created":"x')""", "kind = 'request'"),
    "its fields": ("rows", """replace(body, '"fields":', '"f":')""", "kind = 'request'"),
    "a row": ("rows", "'{'", "kind = 'request'"),
}


@both_databases
def test_a_damaged_request_is_marked_and_spoils_no_other(office):
    watching = office.client()
    for on in (*DAMAGE, "sound"):
        office.ask(400 if on == "sound" else 777, on)
    assert len(listed(watching.get("/"))["waiting"]) == 6
    drop_triggers(office.backend)
    for on, (table, body, where) in DAMAGE.items():
        update = f"UPDATE evidence_{table} SET body = {body} WHERE thread_id = '{on}' AND {where}"
        office.backend.sql(update)
    for client in (watching, office.client()):
        page = client.get("/")
        assert listed(page) == {"waiting": ["sound"], "attention": ["a value", "the rule"]}
        assert "<title>(1) Inbox" in page.text
        assert not re.search("amount 77", words(page))
        assert "Does not verify" in card(page, "a value")
        notice = words(page).partition("cannot be read, and is missing")[2].partition("Waiting")[0]
        assert all(f"{on}:" in notice for on in ("a time", "its fields", "a row"))
        assert listed(client.get("/?search=778")) == {}


def test_an_encrypted_log_an_export_and_a_log_without_the_newer_index_are_searched(
    office, tmp_path
):
    office.ask(400, "plain", order="A-1")
    assert office.ledger.export(tmp_path / "export").ok
    export = client_of(tmp_path / "export", office.policy_file)
    assert listed(export.get("/?search=a-1&person=finance-lead")) == {"waiting": ["plain"]}

    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16)
    asker(office, serde=serde)("secret", order="A-1")
    office.backend.sql("DROP INDEX evidence_requests_open")
    assert listed(office.client(serde=serde).get("/?search=a-1")) == {
        "waiting": ["plain", "secret"]
    }
    without_key = office.client().get("/")
    assert listed(without_key) == {"waiting": ["plain"]}
    assert "secret: this record is encrypted" in words(without_key)


def test_a_poll_is_answered_in_full_only_when_this_persons_inbox_has_changed(office, one_minute):
    client = signed_in(office, office.lead)
    seen = {"X-Seen": stamp(client.get("/"))}
    office.ask(1, "told", "notify")
    assert client.get("/", headers=seen).status_code == 204
    office.ask()
    assert listed(client.get("/", headers=seen)) == {"waiting": ["t"]}


def test_the_inbox_keeps_itself_current_and_keeps_a_half_typed_search(office, tab):
    url = office.serve()
    # Parsed as XML, an empty answer becomes an error page whose inline style breaks the CSP.
    with tab.page.expect_response(lambda answer: answer.status == 204):
        tab.page.goto(url)
    tab.shows("Nothing is waiting")
    tab.page.focus("#search")
    tab.page.keyboard.type("A-")
    office.ask(order="A-77")
    office.ask(on="other", name="payout", order="B-1")
    tab.shows("B-1", "#waiting")
    assert tab.page.title() == "(2) Inbox · Approvals"
    tab.page.click("#filters-title")
    assert "payout" in tab.page.inner_text("#name")  # A kept list has gained the new choice.
    tab.page.focus("#search")
    tab.page.keyboard.type("77\n")
    tab.shows("1 of 2", "#waiting")
    tab.shows("A-77", "#waiting")
