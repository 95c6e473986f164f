"""`can_see` on the reviewers' pages: what is hidden answers like what does not exist."""

import re

import pytest

from langgraph_evidence import Ledger, Policy
from langgraph_evidence.console.pages import decisions as decision_pages
from langgraph_evidence.console.pages import thread as thread_pages
from langgraph_evidence.history import candidates
from tests.benchmarks.fill import fill
from tests.support.backend import sql, thread
from tests.support.graphs import drop_triggers
from tests.support.office import State
from tests.support.pages import both_databases, link, requests_in, words
from tests.support.reviewing import lines_in, threads_in, visitor

LISTS = (
    "/decisions",
    "/decisions?search=A-1",
    "/decisions?search=Finance",
    "/decisions.csv",
    "/decisions/rates",
    "/threads",
    "/threads?search=A-1",
    "/grid",
)


def acme(scope):
    return scope.get("tenant") == "acme"


@pytest.fixture
def tenants(office):
    """The office with a saver that has a scope. It gives a function that starts a run."""
    saver = office.backend.open(office.backend.saver.policy, scope=("tenant",))

    async def decline(state):
        return {"status": "declined"}

    office.graph.checkpointer = saver
    ungated = office.backend.chain(State, decline, saver=saver)

    def run(on, amount=None, **config):
        given = {"name": "refund", "action": {"amount": amount, "order": "A-1"}, "context": None}
        context = config.pop("context", None)
        (office.graph if amount else ungated).invoke(given, thread(on, **config), context=context)
        return office.pending(on)

    return run


@both_databases
def test_nothing_of_another_tenant_changes_any_page(office, tenants, monkeypatch):
    monkeypatch.setattr(decision_pages, "PAGE", 1)
    monkeypatch.setattr(thread_pages, "THREADS", 2)
    monkeypatch.setattr(thread_pages, "GRID_THREADS", 2)
    office.settle(tenants("ours", 400, tenant="acme"))
    tenants("declined", context={"tenant": "acme"})
    client = visitor(office.backend.db, office.policy_file, acme)
    assert threads_in(client.get("/threads")) == ["declined", "ours"]
    assert "Finance lead 1 100.0%" in words(client.get("/decisions/rates"))
    assert [one["thread"] for one in lines_in(client.get("/decisions.csv"))] == ["ours"]
    assert "This thread verifies" in words(client.get("/thread?id=declined"))
    hidden = ("theirs", "their-chat", "nobodys", "damaged")
    addresses = [*LISTS, *(f"/thread?id={name}{at}" for name in hidden for at in ("", "&at=999"))]
    addresses += ["/threads?after=theirs", "/grid?after=theirs"]

    def answers():
        return {
            each: (page.status_code, page.text) for each in addresses if (page := client.get(each))
        }

    before = answers()
    office.settle(theirs := tenants("theirs", 400, tenant="globex"))
    tenants("their-chat", tenant="globex")
    tenants("nobodys")
    office.settle(tenants("damaged", 400, tenant="globex"))
    drop_triggers(office.backend)
    office.backend.sql("UPDATE evidence_rows SET body = '{' WHERE thread_id = 'damaged'")
    assert "From the 2 requests" in words(office.client().get("/decisions/rates"))
    assert answers() == before
    id = theirs["request"]["id"]
    for cursor in (id, id[:6]):
        absent = client.get("/decisions?after=zzz").text.replace("zzz", cursor)
        assert client.get(f"/decisions?after={cursor}").text == absent


def test_a_thread_of_two_tenants_needs_both_and_one_of_none_counts_as_empty(office, tenants):
    tenants("shared", 5, tenant="acme")
    tenants("shared", tenant="globex")
    tenants("resumed", tenant="acme")
    tenants("resumed")
    tenants("nobodys")

    def seen(allows):
        return threads_in(visitor(office.backend.db, office.policy_file, allows).get("/threads"))

    assert seen(acme) == ["resumed"]
    assert seen(bool) == ["resumed", "shared"]
    assert seen(lambda scope: not scope) == ["nobodys"]
    page = visitor(office.backend.db, office.policy_file, acme).get("/decisions")
    assert len(requests_in(page)) == 1
    assert "/thread?" not in page.text


def test_a_runs_scope_never_fails_it_and_leaves_the_log_in_format_1(office, tenants):
    odd = [["acme"], "", "x" * 201, "\ud800", 1.5]
    for number, value in enumerate([7, 2**60, '\u00fc"}', *odd]):
        tenants(f"t{number}", context={"tenant": value})
    tenants("u-conflict", tenant="acme", context={"tenant": "globex"})
    office.graph.checkpointer.policy = Policy.from_text(
        'personal = ["tenant"]\n' + office.policy_file.read_text()
    )
    tenants("v-personal", tenant="someone@example.com")
    tenants("w-none")
    usable = [{"tenant": each} for each in (7, str(2**60), '\u00fc"}')]
    assert [row.fields.get("scope") for row in office.rows("run")] == [*usable, *[{}] * 7, None]
    assert office.backend.sql("SELECT format FROM evidence_meta") == [(1,)]
    assert office.ledger.verify().ok


def test_a_threads_check_names_no_other_thread(office, tenants, tmp_path):
    id = tenants("ours", 400, tenant="acme")["request"]["id"]
    tenants("theirs", 400, tenant="globex")
    office.ledger.export(tmp_path / "out")
    page = words(visitor(tmp_path / "out", office.policy_file, acme).get("/thread?id=ours"))
    assert "This thread verifies" in page
    assert not re.search("Checked just now|whole export", page)
    office.backend.sql(f"UPDATE evidence_requests SET id = '{id}'")
    page = words(visitor(office.backend.db, office.policy_file, acme).get("/thread?id=ours"))
    assert "also used in another thread" in page
    assert "theirs" not in page


def test_a_small_tenant_is_found_with_the_index_of_scopes_and_without(db, tmp_path, monkeypatch):
    """The threads have requests and receipts but no runs or states, like `~approvers`."""
    monkeypatch.setattr(candidates, "_AT_ONCE", 4)
    monkeypatch.setattr(decision_pages, "PAGE", 3)
    ours = [{"tenant": "acme"}, {"tenant": "acme", **dict.fromkeys("abc", "}" * 200)}, None]
    scopes = [*ours, *({"tenant": f"other-{n}"} for n in range(7))]
    fill(db, policy := tmp_path / "policy.toml", 20, 0, 2, scope=scopes.__getitem__)
    wanted = [one["request"] for one in Ledger.open(db).decisions()][-6:]
    client = visitor(db, policy, lambda scope: acme(scope) or not scope)
    for _ in ("with", "without"):
        first = client.get("/decisions")
        assert requests_in(first) + requests_in(client.get(link(first, "next"))) == wanted
        for address in ("/threads", "/grid"):
            assert sorted(threads_in(client.get(address))) == [f"customer-{n}" for n in range(3)]
        assert requests_in(client.get("/decisions?search=A-1")) == wanted[4:5]
        assert "From the 3 requests" in words(client.get("/decisions/rates"))
        assert "This thread verifies" in words(client.get("/thread?id=customer-1&at=1"))
        sql(db, "DROP INDEX IF EXISTS evidence_rows_scope")
