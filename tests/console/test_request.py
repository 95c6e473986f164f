"""What a request's page says, read without a browser."""

import re
from importlib.resources import files

import pytest
from langchain_core.tools import ToolException, tool
from langgraph.graph import MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

from langgraph_evidence import Policy, gated_interrupt, sign
from langgraph_evidence.approval.show import readable
from langgraph_evidence.console.signed_fields import EVENTS
from tests.support.backend import payloads, thread
from tests.support.keys import RULES
from tests.support.models import calls
from tests.support.office import State, path
from tests.support.pages import both_databases, words
from tests.support.shop import ESCALATING, EXPIRING
from tests.support.signing_in import sign_in


@both_databases
def test_a_request_warns_of_a_repeat_and_of_doubt_and_then_gives_the_five_answers(office):
    client = office.client()
    first = office.ask()
    assert "Approving runs it again" not in words(client.get(path(first)))
    office.settle(first, reason="The carrier lost it.")
    page = words(client.get(path(first)))
    assert re.findall(r"\b(\d)\. (?:What|Which|Who|Did)", page) == list("12345")
    assert 'The action went ahead. Its step set status to "paid"' in page
    assert "The carrier lost it." in page
    assert "This action already ran. Approving runs it again" in words(
        client.get(path(office.ask()))
    )

    failing, office.bank_error = office.ask(on="failing"), ConnectionError("no line")
    with pytest.raises(ConnectionError):
        office.settle(failing)
    key = f"idempotency key {office.ledger.decisions(thread='failing')[0]['key']}"
    page, again = (words(client.get(path(each))) for each in (failing, office.go_on("failing")))
    assert ("The action failed" in page, f"effect. Check under the {key}" in page) == (True, True)
    assert ("may have run already" in again, key in again) == (True, True)


def test_rules_reviews_and_withdrawals_each_say_what_became_of_the_action(office):
    client = office.client()
    office.ask(20, "allowed")
    office.ask(20, "denied", "delete")
    office.ask(400, "withdrawn")
    office.ask(5, "withdrawn")
    review = office.ask(1, "reviewed", "notify")
    assert "went ahead already" in words(client.get(path(review)))
    office.ledger.submit(office.support.sign(review, verdict="reject"))
    for name, text in {
        "allowed": "Allowed by rule",
        "denied": "Denied by policy. The action did not run.",
        "withdrawn": "This request was withdrawn. The cause: new input.",
        "reviewed": "The review came afterwards, and did not undo it.",
    }.items():
        request = office.ledger.decisions(thread=name)[-1]["request"]
        assert text in words(client.get(f"/requests/{request[:10]}"))


@both_databases
def test_erased_text_leaves_the_pages_and_its_request_cannot_be_signed(office):
    client = office.client()
    payload = office.ask(context={"email": "buyer@example.com"})
    addresses = ("/", path(payload), "/thread?id=t&at=4", "/decisions")
    assert "buyer@example.com" in words(client.get(path(payload)))
    office.ledger.erase(containing="buyer@example.com", reason="Asked to.")
    for address in addresses:
        assert "buyer@example.com" not in words(client.get(address))
    assert "[erased]" in words(client.get(path(payload)))
    assert 'data-does="sign"' not in client.get(path(payload)).text


def signed_in(office, passkey, **options):
    client = office.client(sign_in=True, **options)
    assert sign_in(client, passkey).status_code == 204
    return client


def test_whoever_cannot_sign_is_told_why_and_gets_no_form(office):
    office.rules = RULES.replace(*ESCALATING)
    lead, support = signed_in(office, office.lead), signed_in(office, office.support)
    own, huge = office.ask(actor="finance-lead"), office.ask(20_000, "huge")
    for client, payload, why in (
        (lead, own, "You cannot sign, because you asked for or edited this action."),
        (support, own, "You cannot sign yet. This needs the role finance, and yours counts from 2"),
        (support, huge, "this needs the role finance, which you do not have."),
    ):
        answer = client.get(path(payload))
        assert (why in words(answer), "<textarea" in answer.text) == (True, False)
    assert path(huge) in lead.get(path(own)).text
    assert "Finance lead asked for or edited" in words(office.client().get(path(own)))
    refused = lead.post("/receipts", json=office.lead.sign(own))
    assert refused.text == (
        "Your verdict did not count: finance-lead asked for or edited this action; "
        "someone else must sign."
    )


@both_databases
def test_a_second_approval_is_not_filed_and_a_no_after_an_approval_is(office):
    client = signed_in(office, office.lead)
    payload, other = office.ask(20_000), office.ask(on="other")
    first = office.lead.sign(payload)
    for receipt, filed in ((first, "yes"), (first, "yes"), (office.lead.sign(payload), "no")):
        assert client.post("/receipts", json=receipt).headers["x-filed"] == filed
    assert office.ledger.submit(office.lead.sign(payload))["signed_by"] == ["finance-lead"]
    assert (len(office.rows("receipt")), office.rows("refused")) == (1, [])
    answer = client.get(path(payload))
    assert "You signed; one more person is needed. Next request" in words(answer)
    assert (path(other) in answer.text, 'value="approve"' in answer.text) == (True, False)

    client.post("/receipts", json=office.lead.sign(payload, verdict="reject")).raise_for_status()
    assert "You signed; you rejected it." in words(client.get(path(payload)))
    assert office.ledger.verify().ok


def test_an_approval_that_a_colleague_or_the_policy_overtook_is_told_so(office, keys):
    office.rules = RULES.replace("quorum = 2", 'quorum = 2\neditable = ["amount"]')
    office.rules += f'[approvers.editor]\nroles = ["finance"]\nkeys = ["{keys.lead.public}"]\n'
    client = signed_in(office, office.lead)
    corrected, rejected = (office.ask(20_000, name) for name in "ab")
    for payload in (corrected, rejected):
        office.ledger.submit(office.lead.sign(payload))
    office.ledger.submit(sign(corrected, keys.lead, reason="Less.", edit={"amount": 15_000}))
    office.ledger.submit(office.deputy.sign(rejected, verdict="reject"))
    assert "Your approval no longer counts. An approver corr" in words(client.get(path(corrected)))
    assert "but it was then rejected by Finance deputy." in words(client.get(path(rejected)))
    stale = client.post("/receipts", json=office.lead.sign(corrected))
    assert "did not count: an approver corrected this request first. Read" in stale.text

    # Having approved does not keep a person from correcting.
    office.ledger.submit(
        sign(office.pending("a"), keys.lead, reason="No.", edit={"amount": 12_000})
    )
    assert office.pending("a")["request"]["action"] == {"amount": 12_000}


def test_a_changed_rule_an_edit_and_an_approval_out_of_time_show(office, let_pass):
    office.rules = RULES.replace(*EXPIRING)
    client = office.client()
    changed, edited, late = office.ask(20_000, "a"), office.ask(on="t"), office.ask(on="c")
    for payload in (edited, late):
        office.ledger.submit(office.lead.sign(payload))
    office.edit(4000)
    office.rules = office.rules.replace("gte = 10000", "gte = 15000")
    office.write_policy()
    assert "Rule changed." in words(client.get(path(changed)))
    assert "Thread edited." in words(client.get(path(edited)))
    let_pass(hours=2)
    assert "Approved, but it ran out of time." in words(client.get(path(late)))


def test_a_reason_is_ordinary_text_and_a_signed_field_hides_nothing(office):
    client = office.client()
    text = "می\u200cشد 👩\u200d💻 ❤\ufe0f C:\\new"
    office.settle(first := office.ask(), verdict="reject", reason=f"{text} \u202e")
    decided = words(client.get(path(first)))
    assert (decided.count(f"{text} \\u202e"), "\\u200" in decided) == (2, False)
    assert f'Reason: "{text} \\u202e"' in words(client.get("/thread?id=t"))
    again = words(client.get(path(office.ask(note=text))))
    assert f"Reason given: {text} \\u202e" in again
    assert again.count("می\\u200cشد 👩\\u200d💻 ❤\\ufe0f C:\\\\new") >= 2
    assert ("History A request was rejected" in again, "#1 what" in again) == (True, False)
    office.settle(second := office.pending())
    done = words(client.get(path(second)))
    assert (done.count("rejected"), "What happened 20" in done) == (1, True)


@pytest.mark.parametrize(
    "hidden", ["a\u200db", "4\u200f0", "a\ufe0f", "😀\U000e0041", "\x1b", "\u2066"]
)
def test_a_reason_shows_what_ordinary_writing_has_no_use_for(hidden):
    assert "\\u" in readable(hidden)


def test_the_browser_reads_history_by_the_same_words():
    script = files("langgraph_evidence.console").joinpath("static/digest.js").read_text()
    table = script.partition("const EVENTS")[2].partition("]);")[0]
    assert {code: text for text, code in re.findall(r'\["(.*)", "(.*)"]', table)} == EVENTS


def test_a_tools_error_is_no_green_banner(office):
    @tool
    def refund(amount: int) -> str:
        """Pay money back."""
        gated_interrupt({"amount": amount}, name="refund")
        if amount == 13:
            raise ToolException("the bank said no")
        return "paid"

    builder = StateGraph(MessagesState).add_node(
        "tools", ToolNode([refund], handle_tool_errors=True)
    )
    graph = builder.set_entry_point("tools").compile(office.backend.saver)
    client = office.client()
    for amount, banner in ((12, "good"), (13, "bad")):
        graph.invoke({"messages": [calls(("refund", {"amount": amount}))]}, thread(str(amount)))
        [decision] = office.ledger.decisions(thread=str(amount))
        answer = client.get(f"/requests/{decision['request']}")
        assert f'class="notice {banner}" id="outcome"' in answer.text
    assert "The action failed. It was let through, and its tool gave an error." in words(answer)


def test_a_request_that_may_not_be_seen_is_like_none_and_so_is_the_rest_of_its_thread(office):
    async def refund(state):
        await office.backend.gate({"amount": state["action"]})
        return {"status": "a secret"}

    client = signed_in(office, office.lead, can_see=lambda _, scope: scope == {"tenant": "ours"})
    saver = office.backend.open(Policy.from_file(office.policy_file), scope=("tenant",))
    graph = office.backend.chain(State, refund, saver=saver)

    def ask(on, tenant, amount):
        return payloads(graph.invoke({"action": amount}, thread(on, tenant=tenant)))[0]

    theirs, ours = ask("t", "theirs", 7777), ask("u", "ours", 400)
    hidden, absent = path(theirs), "/requests/" + "0" * 32
    for cut in (None, 18, 16):
        one, other = (words(client.get(each[:cut]), 404) for each in (hidden, absent))
        assert one.replace(hidden[10:cut], absent[10:cut]) == other
    receipt = office.lead.sign(theirs)
    unknown = receipt | {"statement": receipt["statement"] | {"request": "0" * 32}}
    one, other = (client.post("/receipts", json=each) for each in (receipt, unknown))
    assert (one.status_code, one.text) == (404, other.text)
    assert office.rows("receipt") + office.rows("refused") == []

    client.post("/receipts", json=office.lead.sign(ours)).raise_for_status()
    office.backend.resume_ready(graph)
    answer = client.get(path(ours)[:18])
    assert ("a secret" in answer.text, "No other request waits" in answer.text) == (True, True)

    office.ledger.submit(office.deputy.sign(theirs, verdict="reject"))
    office.backend.resume_ready(graph)
    shared = ask("t", "ours", 500)
    assert not re.search(f"7777|{hidden}|/thread\\?", client.get(path(shared)).text)
    client.post("/receipts", json=office.lead.sign(shared)).raise_for_status()
    office.backend.resume_ready(graph)
    page = words(client.get(path(shared)))
    assert ("not yours to see" in page, "a secret" in page) == (True, False)
