"""`pending` with its filters, `cancel`, and `sign` with several ids."""

import pytest

from tests.support.backend import thread
from tests.support.cli import run
from tests.support.shop import DENYING, ESCALATING, request_id


@pytest.fixture
def signing(app, keys):
    return lambda *more, **how: run("sign", *more, "--key", keys.lead, "--db", app.db, **how)


def receipts(app):
    return [row for row in app.backend.ledger.rows() if row.kind in ("receipt", "refused")]


@pytest.mark.parametrize("kind", ["sqlite"])
def test_pending_filters_pages_and_shows_the_terms(shop, backend, keys, let_pass):
    shop.change_policy(ESCALATING, (DENYING[0], DENYING[1].replace("1h", "3h")))
    graph = shop.refund_graph(saver=backend.open(backend.saver.policy, scope=("tenant",)))
    ids = [request_id(shop.ask(graph, config=thread(f"t{n}", tenant=n % 2))) for n in range(3)]

    def listed(*flags):
        done = run("pending", "--db", backend.db, "--json", *flags)
        return [ids.index(request_id(payload)) for payload in done.json], done.err

    assert listed("--scope", "tenant=0", "--limit", 1) == (
        [0],
        f"There are more: add --after {ids[0]}\n",
    )
    assert listed("--scope", "tenant=0", "--limit", 1, "--after", ids[0]) == ([2], "")
    for nothing in (("--role", "support"), ("--approver", "support-lead"), ("--graph", "other")):
        assert listed(*nothing) == ([], "")
    assert listed("--role", "finanse") == ([], "No policy has the role 'finanse'.\n")
    assert listed("--approver", "lead") == ([], "No policy has the approver 'lead'.\n")
    let_pass(hours=2)
    text = " ".join(run("pending", "t1", "--db", backend.db, "--role", "support").out.split())
    signed = run("sign", ids[1], "--key", keys.lead, "--db", backend.db, typed="a\nOk.\nn\n").err
    notebook = backend.ledger.pending("t1")._repr_html_()
    assert "scope.tenant 1 " in text
    assert "for finance or support; 0 of 1" in text
    for shown in (text, signed, notebook):
        for words in ("scope.tenant", "support may sign from 20", "the action does not run"):
            assert words in shown


@pytest.mark.parametrize(
    "flags",
    [
        ("--scope", "acme"),
        ("--scope", "a=1", "--scope", "a=2"),
        ("--attention", "--role", "finance"),
        ("--request", "7f", "--limit", 1),
        ("--limit", 0),
    ],
)
def test_pending_names_a_flag_that_it_cannot_follow(app, flags):
    done = run("pending", "--db", app.db, *flags)
    assert (done.code, flags[0].lstrip("-") in done.err) == (2, True)


def test_pending_lists_what_needs_attention(app, keys, signing):
    assert "Nothing." in run("pending", "--attention", "--db", app.db).out
    app.ask("waits")
    signing(id := app.ask("<b>"), "--reason", "Ok.", "-y")
    app.crash = True
    with pytest.raises(ConnectionError):
        app.go(name="<b>")
    text = run("pending", "--attention", "--db", app.db).out
    assert f"{id[:12]}  <b>     in_doubt  its action was let through" in text
    assert run("pending", "--attention", "--json", "--db", app.db).json[0]["request"] == id
    assert run("pending", "waits", "--attention", "--json", "--db", app.db).json == []
    assert "&lt;b&gt;" in app.backend.ledger.attention()._repr_html_()


def test_cancel_stops_an_approved_action(app, signing):
    signing(id := app.ask(), "--reason", "Ok.", "-y")
    assert "give --actor" in run("cancel", id[:8], "--db", app.db).err
    done = run("cancel", id[:8], "--db", app.db, typed="clerk\nThe order was withdrawn.\n")
    assert (done.code, "worker" in done.out) == (0, True)
    assert "was cancelled" in signing(id).err
    assert (app.resume()["t"]["verdict"], app.ran) == ("cancelled", [])
    assert "(actor: clerk)" in run("log", "t", "--db", app.db).out


def test_cancel_refuses_what_has_run(app, signing):
    signing(id := app.ask(), "--reason", "Ok.", "-y")
    app.resume()
    done = run("cancel", id, "--actor", "clerk", "--reason", "No.", "--db", app.db)
    assert (done.code, "nothing was cancelled" in done.err) == (2, True)


def test_sign_shows_each_request_in_full_and_asks_once(app, signing):
    first, second = app.ask("a", amount=401), app.ask("b", amount=402)
    done = signing(first, second[:8], first[:8], "--json", typed="approve\nBoth fine.\ny\n")
    shown, _, asked = done.err.partition("Verdict")
    assert [shown.count(f"action.amount  {n}") for n in (401, 402)] == [1, 1]
    assert "Sign 'approve' on all 2 requests?" in asked
    assert [request_id(payload) for payload in done.json] == [first, second]
    app.resume()
    assert sorted(action["amount"] for action in app.ran) == [401, 402]


@pytest.mark.parametrize("bad", ["unknown", "decided", "another role's", "file", "--print"])
def test_one_bad_id_signs_nothing(app, signing, bad):
    good, other = app.ask("a"), app.ask("b")
    if bad == "decided":
        signing(other, "--reason", "Ok.", "-y")
    elif bad == "another role's":
        app.ask("c", "notify")
        other = request_id(app.backend.ledger.pending("c")[0])
    more = {"unknown": ["f" * 32], "file": ["-"], "--print": [other, bad]}.get(bad, [other])
    before = receipts(app)
    done = signing(good, *more, "--reason", "Ok.", "-y")
    assert (done.code, done.out) == (1 if bad == "another role's" else 2, "")
    assert receipts(app) == before
