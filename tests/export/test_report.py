import csv
import html
import re

import pytest
from langgraph.graph import StateGraph
from pydantic import SecretStr

from langgraph_evidence import Policy, gated_interrupt, resume, sign
from langgraph_evidence.export import contents, page
from tests.support.backend import payloads, thread
from tests.support.browser import launched
from tests.support.cli import run
from tests.support.exports import EMAIL, SECRET, Desk, State, check, lines, problems, resum
from tests.support.graphs import drop_triggers
from tests.support.keys import RULES
from tests.support.models import ScriptedModel
from tests.support.refund_agent import LOOKUP, RefundAgent, refund


def report(desk, out, **options):
    assert desk.ledger.export(out, **options).ok
    return (out / "report.html").read_text("utf-8")


def table(text, heading):
    """The first table under a heading, as a dict for each line."""
    found = text.partition(f">{heading}</h")[2].partition("</table>")[0]
    head, *rows = (
        [
            html.unescape(re.sub("<[^>]*>", "", cell))
            for cell in re.findall("<t[dh]\\b.*?</t[dh]>", row)
        ]
        for row in found.split("<tr>")[1:]
    )
    return [dict(zip(head, row, strict=True)) for row in rows]


def sheet(folder):
    with (folder / "decisions.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def under(desk, rules):
    desk.backend.saver.policy = Policy.from_text(desk.keys.policy_text(rules))
    return Desk(desk.backend, desk.keys)


def failing(desk, name, amount, retry=False, idempotent=True):
    errors = [ConnectionError("the line dropped")]

    def act(state):
        gated_interrupt({"amount": amount}, name="refund", idempotent=idempotent)
        if errors:
            raise errors.pop()

    graph = StateGraph(State).add_node(act).set_entry_point("act")
    graph = graph.compile(checkpointer=desk.backend.saver)

    def go_on(given):
        for payload in payloads(graph.invoke(given, thread(name))):
            resume(graph, sign(payload, desk.keys.lead, reason="Fine."))

    with pytest.raises(ConnectionError):
        go_on({})
    if retry:
        go_on(None)
    return desk.ledger.decisions(thread=name)[0]


def in_doubt(desk, name, amount):
    """The rows of a process that died between its gate and its end."""
    payload = desk.ask(name, amount=amount)
    desk.ledger.submit(sign(payload, desk.keys.lead, reason="Fine."))
    desk.forge(name, "pass", payload["request"]["id"], attempt=1)
    return desk.ledger.decisions(thread=name)[0]


def test_the_report_opens_with_each_kind_of_exception(any_desk, tmp_path):
    desk = under(any_desk, RULES.replace('"large-refund"', '"large-refund"\neditable = ["amount"]'))
    desk.ask("routine", amount=1)
    desk.answer(desk.ask("blocked", amount=900), verdict="reject")
    lost, failed = in_doubt(desk, "lost", 401), failing(desk, "failed", 2)
    repeated = failing(desk, "repeated", 3, retry=True)
    desk.answer(desk.ask("corrected", amount=600), edit={"amount": 500})
    desk.ask("raised", amount=404)
    desk.graph.update_state(thread("raised"), {"action": {"amount": 4040}})
    desk.graph.invoke(None, thread("raised"))
    desk.ask("reviewed", gate="notify", amount=5)
    [review] = desk.ledger.pending("reviewed")
    desk.ledger.submit(sign(review, desk.keys.support, verdict="reject", reason="Not <ours>."))
    text = report(desk, tmp_path / "out")

    assert re.search("<h2>(.*?)</h2>", text)[1] == "Exceptions"
    expected = {
        "In doubt": {"401": f"no end is recorded. Check the system that it .* {lost['key']}"},
        "Failed": {"2": f"may have taken effect.* {failed['key']}.*the line dropped"},
        "Edited": {"500": "finance-lead corrected .* from 600 to 500", "404": "404 -> 4040"},
        "Repeated": {"3": f"2 times: failed, then ran.* {repeated['key']}"},
        "Run and then rejected": {"5": "support-lead signed .*: reject.*Not <ours>"},
    }
    for kind, said in expected.items():
        found = {line["Amount"]: line["What happened"] for line in table(text, kind)}
        assert found.keys() == said.keys()
        assert all(re.search(said[amount], found[amount]) for amount in said), found
    outcomes = {line["Amount"]: line["Outcome"] for line in table(text, "Requests")}
    assert outcomes == {
        **dict.fromkeys(("1", "3", "500", "5"), "ran"),
        **dict.fromkeys(("900", "404"), "did not run"),
        "401": "in doubt",
        "2": "failed",
        "4040": "waiting",
    }
    assert {line["action.amount"]: line["outcome"] for line in sheet(tmp_path / "out")} == outcomes


def test_an_action_that_was_asked_again_and_passed_again_is_repeated(desk, tmp_path):
    failing(desk, "t", 400, retry=True, idempotent=False)
    repeated = table(report(desk, tmp_path / "out"), "Repeated")
    assert len({line["Request"] for line in repeated}) == 2
    assert all("2 times: failed, then ran" in line["What happened"] for line in repeated)


def test_a_payment_made_again_after_a_fork_is_repeated_but_not_a_lookup(
    desk, make_policy, tmp_path
):
    agent = RefundAgent(desk.backend, desk.keys, make_policy)
    agent.ask("t", LOOKUP, refund(5))
    agent.run(None, "t", **agent.first_model_call("t"))
    agent.ask("t", LOOKUP, refund(5), refund(6))
    [again] = table(report(desk, tmp_path / "out"), "Repeated")
    assert (agent.paid, again["Amount"]) == ([5, 5, 6], "5")
    assert "which reads the same, was let through before" in again["What happened"]


def test_a_quiet_record_says_that_it_has_no_exceptions(filled):
    text = (filled.export / "report.html").read_text("utf-8")
    assert "In doubt: none. Failed: none. Edited: none. Repeated: none. Run and then" in text
    assert ">Erasures<" not in text


def test_explain_says_the_outcome_and_the_key_where_it_must_be_checked(desk):
    desk.ask("ran", amount=1)
    desk.ask("denied", gate="unheard-of")
    desk.ask("waits")
    in_doubt(desk, "lost", 400), failing(desk, "failed", 2)
    said = {"ran": "It ran.", "denied": "It did not run.", "waits": "It is waiting."}
    said |= {"lost": "It is in doubt.", "failed": "It was let through and then failed."}
    for item in desk.ledger.decisions():
        out = run("explain", item["request"], "--db", desk.backend.db).out
        assert out.splitlines()[2].strip().startswith(said.pop(item["thread"]))
        assert (item["key"] in out) == (item["thread"] in ("lost", "failed"))
    assert not said


def test_the_index_shows_the_action_and_only_a_whole_amount(desk, tmp_path):
    desk.ask("a", amount=12.5, currency="EUR", order="<A-1>")
    desk.ask("b", amount_cents=1250, items=[{"amount": 7}])
    desk.ask("c", order="A-3")
    index = table(report(desk, tmp_path / "out"), "Requests")
    assert [line["Amount"] for line in index] == ["12.5 EUR", "amount_cents=1250", ""]
    assert 'order="<A-1>"' in index[0]["Action"]
    assert index[0]["Decision"] == "The action refund was allowed by rule."


def test_the_cap_keeps_signed_requests_exceptions_and_findings(desk, tmp_path, monkeypatch):
    for number in range(3):
        desk.ask(f"a-routine-{number}", amount=1)
    desk.ask("b-waiting")
    failing(desk, "c-failed", 2)
    desk.ask("d-finding", amount=3, note="Zebedee")
    desk.ledger.erase(containing="Zebedee", reason="Asked.")
    desk.answer(desk.ask("e-signed"))
    desk.answer(desk.ask("f-signed"), verdict="reject")
    by_rank = ["e-signed", "f-signed", "c-failed", "d-finding", "b-waiting", "a-routine-0"]
    for most in (1, 2, 4, 6):
        monkeypatch.setattr(page, "TOLD", most)
        text = report(desk, out := tmp_path / str(most))
        assert [line["Thread"] for line in table(text, "Requests")] == sorted(by_rank[:most])
        assert f"Of those left out, {'none' if most > 1 else 1} had a signature" in text
        assert [line["Amount"] for line in table(text, "Failed")] == ["2"]
        [finding] = table(text, "Findings")
        assert (finding["Thread"], finding["Code"]) == ("d-finding", "erased_field")
        assert set(re.findall('href="#(.*?)"', text)) == set(re.findall(' id="(.*?)"', text))
        assert len(sheet(out)) == 8


def test_a_long_list_of_one_kind_says_that_it_is_cut(desk, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "LISTED", 1)
    monkeypatch.setattr(contents, "LISTED", 1)
    for name in "ab":
        failing(desk, name, 2)
        desk.ask(name * 2, amount=3, note="Zebedee")
    desk.ledger.erase(containing="Zebedee", reason="Asked.")
    text = report(desk, tmp_path / "out")
    assert [len(table(text, kind)) for kind in ("Failed", "Findings", "Erasures")] == [1, 1, 1]
    assert text.count("Only 1 of 2 of one kind") == 3


def test_the_report_says_when_why_and_by_whom_something_was_erased(desk, tmp_path):
    desk.ask("gated", amount=1, email=EMAIL)
    desk.ask("untouched", amount=2, email="kept@example.com")
    desk.put("ungated", note="x")
    desk.ledger.erase(thread="gated", personal=True, reason="Ticket <7>, from kept@example.com")

    def with_actor(txn):
        yield from ()
        txn.append("erased", values=[], reason=txn.refer('"Old."'), actor=txn.refer('"dpo"'))

    desk.ledger._session.write("ungated", with_actor)
    text = report(desk, tmp_path / "out")
    first, second = table(text, "Erasures")
    [row] = [row for row in desk.ledger.rows("gated") if row.kind == "erased"]
    assert first["When"] == f"{row.time[:10]} {row.time[11:19]} UTC (row {row.seq})"
    assert first["What"].startswith("Personal data was erased")
    assert (first["Why"], first["By"]) == ("Ticket <7>, from kept@example.com", "not recorded")
    assert (second["Thread"], second["Why"], second["By"]) == ("ungated", "Old.", "dpo")
    assert ["Ticket &lt;7&gt;" in part for part in text.split("<article")[1:]] == [True, False]
    redacted = report(desk, tmp_path / "redacted", redact=True)
    assert table(redacted, "Erasures")[0]["Why"] == "(unproven) Ticket <7>, from [withheld]"


def test_what_a_model_was_given_is_printed_once(desk, tmp_path):
    model = ScriptedModel()
    rules, opening = "Be fair. " * 20, "It broke. " * 20

    def act(state):
        model.invoke([("system", rules), ("user", opening), *state["note"]])
        gated_interrupt({"amount": 1}, name="refund")

    graph = StateGraph(State).add_node(act).set_entry_point("act")
    graph = graph.compile(checkpointer=desk.backend.saver)
    for name, more in (("z", []), ("y", ["And the lid."])):
        graph.invoke({"note": more}, thread(name))
    text = report(desk, tmp_path / "out")
    first, second = text.split("<article")[1:]
    assert (first.count(rules), first.count(opening)) == (1, 1)
    assert (rules in second, opening in second, "And the lid." in second) == (False, False, True)
    assert second.count(f'href="#r{desk.ledger.decisions(thread="z")[0]["request"]}"') == 2


def test_an_agents_requests_share_their_printed_pages(desk, tmp_path):
    for number in range(6):
        desk.chat(f"chat-{number}")
    report(desk, tmp_path / "out")
    with launched() as browser:
        tab = browser.new_page()
        tab.goto((tmp_path / "out" / "report.html").as_uri())
        assert 2 <= len(re.findall(rb"/Type /Page\b", tab.pdf(format="A4"))) <= 6


def test_the_spreadsheet_shows_nothing_withheld_and_holds_no_formula(desk, tmp_path):
    desk.put("secret", token=SecretStr(SECRET))
    desk.ask("t", amount=7, email=EMAIL, note="=1+1", auth=f"Bearer {SECRET}")
    report(desk, tmp_path / "plain"), report(desk, tmp_path / "redacted", redact=True)
    [plain], [redacted] = sheet(tmp_path / "plain"), sheet(tmp_path / "redacted")
    assert (plain["action.email"], plain["action.note"]) == (EMAIL, "'=1+1")
    assert plain["action.auth"] == "(unproven) Bearer [withheld]"
    assert redacted == plain | {"action.email": "(unproven) [withheld]"}
    assert plain["request"] == lines(tmp_path / "plain", "decisions.jsonl")[0]["request"]


def test_a_request_that_cannot_be_listed_is_still_exported(desk, tmp_path):
    desk.ask("t")
    drop_triggers(desk.backend)
    desk.backend.sql(
        """UPDATE evidence_rows SET body = replace(body, '"key":', '"key":5,"kez":')"""
    )
    assert not desk.ledger.export(out := tmp_path / "out").ok
    assert len(lines(out, "decisions.jsonl")) == 1
    assert "does not verify" in (out / "report.html").read_text("utf-8")


def test_the_spreadsheet_is_under_the_sums_and_an_export_may_lack_it(folder):
    changed = [("", "decisions.csv is missing, or differs from SHA256SUMS")]
    path, sums = folder / "decisions.csv", folder / "SHA256SUMS"
    path.write_bytes(path.read_bytes().replace(b"400", b"4"))
    assert problems(folder) == changed
    resum(folder)
    path.unlink()
    assert problems(folder) == changed
    sums.write_text(re.sub(r".*decisions\.csv\n", "", sums.read_text()))
    assert check(folder)["ok"]
    path.write_text("planted")
    assert problems(folder) == changed
