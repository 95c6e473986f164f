"""`pending`, `sign` and `submit`."""

import json

import pytest

from langgraph_evidence.cli import approver
from tests.support.backend import thread
from tests.support.cli import run


@pytest.fixture
def sign(keys):
    def sign(target, *more, key=keys.lead, **options):
        return run("sign", target, "--key", key, "--reason", "Fine.", "--yes", *more, **options)

    return sign


def saved(app, request):
    return run("pending", "--request", request, "--json", "--db", app.db).out


def receipts(app):
    return [row for row in app.backend.ledger.rows() if row.kind == "receipt"]


def test_signing_by_prefix_runs_the_action_once(any_app, sign):
    request = any_app.ask()
    done = sign(request[:6].upper(), "--db", any_app.db)
    assert done.code == 0
    assert f"approve on request {request}, by finance-lead" in done.out
    any_app.resume()
    again = sign(request, "--db", any_app.db)
    assert (again.code, "decided already" in again.err) == (2, True)
    assert any_app.ran == [{"amount": 400}]


def test_the_offline_round_trip_needs_no_database_to_sign(app, sign, tmp_path, monkeypatch):
    (tmp_path / "request.json").write_text(saved(app, app.ask()))
    monkeypatch.setenv("LANGGRAPH_EVIDENCE_DB", app.db)
    done = sign(tmp_path / "request.json")
    assert done.json["type"] == "gated_receipt"
    assert "action.amount  400" in done.err
    assert receipts(app) == []
    assert run("submit", "-", "--json", stdin=done.out).json["signed_by"] == ["finance-lead"]
    app.resume()
    replay = run("submit", "-", stdin=done.out)
    assert (replay.code, "already_used" in replay.err) == (1, True)
    assert len(app.ran) == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_saved_on_windows_are_read_the_same(app, sign, tmp_path, encoding):
    [payload] = json.loads(saved(app, app.ask(amount=400, to="Zoë")))
    request, receipt = tmp_path / "request.json", tmp_path / "receipt.json"
    request.write_text(json.dumps(payload, ensure_ascii=False, indent=1), encoding, newline="\r\n")
    receipt.write_text(sign(request).out, encoding, newline="\r\n")
    assert run("submit", receipt, "--db", app.db).code == 0
    app.resume()
    assert app.ran == [{"amount": 400, "to": "Zoë"}]


def test_print_and_out_submit_nothing_and_overwrite_nothing(app, sign, tmp_path):
    request, out = app.ask(), tmp_path / "receipt.json"
    assert sign(request, "--db", app.db, "--print").json["statement"]["request"] == request
    assert sign(request, "--db", app.db, "--out", out).out == ""
    first = out.read_text()
    assert sign(request, "--db", app.db, "--out", out).code == 2
    assert (out.read_text(), receipts(app)) == (first, [])
    assert run("submit", out, "--db", app.db).code == 0


def test_a_person_is_asked_for_verdict_reason_and_consent(app, keys):
    args = ("sign", app.ask(), "--key", keys.lead, "--db", app.db)
    assert run(*args, typed="approve\nFine.\n\n").code == 1
    assert run(*args, typed="approve\n").code == 130
    assert receipts(app) == []
    # A blank or ambiguous answer is asked for again.
    assert run(*args, typed="\nre\nrej\n \nToo much.\ny\n").code == 0
    assert (app.resume()["t"]["verdict"], app.ran) == ("reject", [])


@pytest.mark.parametrize(
    ("given", "missing"),
    [(["--yes"], "--reason"), (["--verdict", "approve", "--reason", "Fine."], "--yes")],
)
def test_with_no_terminal_a_question_is_wrong_use(app, keys, given, missing):
    done = run("sign", app.ask(), "--key", keys.lead, "--db", app.db, *given, stdin="y\ny\n")
    assert (done.code, receipts(app)) == (2, [])
    assert f"no terminal to ask on; give {missing}" in done.err


def test_a_refused_receipt_exits_with_1(app, sign, keys):
    done = sign(app.ask(), "--db", app.db, key=keys.support)
    assert (done.code, done.out) == (1, "")
    assert "refused: not_authorized: support-lead lacks the role finance" in done.err


def test_a_quorum_is_counted_aloud(app, sign, keys):
    request = app.ask(amount=20_000)
    assert "waits for 1 more signature." in sign(request, "--db", app.db).out
    assert "finance; 1 of 2 signed" in run("pending", "--db", app.db).out
    assert "It is decided." in sign(request, "--db", app.db, key=keys.deputy).out


def test_an_ambiguous_or_unknown_prefix_signs_nothing(app, sign):
    firsts = []
    while len(set(firsts)) == len(firsts):
        firsts.append(app.ask(str(len(firsts)))[0])
    assert "more than one request" in sign(firsts[-1], "--db", app.db).err
    assert "there is no request" in sign("0" * 32, "--db", app.db).err
    assert "just one" in sign("-", stdin=run("pending", "--db", app.db, "--json").out).err
    assert receipts(app) == []


def test_a_changed_action_is_warned_of(app, sign):
    old = app.ask()
    app.backend.update_state(app.graph, thread(), {"action": {"amount": 4000}})
    new = app.go()
    assert f"sign request {new}" in sign(old, "--db", app.db).err
    for shown in (run("pending", "--db", app.db).out, sign(new, "--db", app.db).err):
        [warning] = [line for line in shown.splitlines() if "WARNING" in line]
        assert "action changed" in warning
        assert "400 -> 4000" in warning


@pytest.mark.parametrize(("crash", "warning"), [(False, "already ran"), (True, "may have run")])
def test_an_earlier_run_is_warned_of(app, sign, crash, warning):
    assert "WARNING" not in sign(app.ask(), "--db", app.db).err
    app.crash = crash
    if crash:
        with pytest.raises(ConnectionError):
            app.resume()
    else:
        app.resume()
    again = app.go() if crash else app.ask()
    assert f"WARNING: This action {warning}" in sign(again, "--db", app.db).err


def test_reviews_are_listed_apart(app, sign):
    assert run("pending", "--db", app.db).out == "Waiting for a signature: none\n"
    app.ask("a", "notify", to="ops")
    halted = app.ask("b")
    waiting, reviews = run("pending", "--db", app.db).out.split("up for review: 1")
    assert (halted in waiting, "notify" in waiting, "notify" in reviews) == (True, False, True)
    [review] = run("pending", "a", "--db", app.db, "--json").json
    assert "cannot stop it" in sign("-", stdin=json.dumps(review)).err
    assert run("pending", "typo", "--db", app.db).code == 2


def test_fields_are_shown_whole_and_as_text(app, sign):
    text, long = "\x1b[2J[bold]x[/bold]\u202e\r\nWARNING: \x9b\\", "word " * 2000
    request = app.ask("t\x1b[31m\nx", amount=400, note=text, long=long, **{"k\x07": 1})
    for shown in (run("pending", "--db", app.db).out, sign(request, "--db", app.db).err):
        assert r'"\u001b[2J[bold]x[/bold]\u202e\r\nWARNING: \u009b\\"' in shown
        assert long in shown
        assert shown.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"amount": 400', '"amount": 40', "changed on the way"),
        ('"amount": 400', '"amount": 40, "amount": 400', "same key twice"),
        ('"amount": 400', '"amount": NaN', "cannot be signed"),
        ('"amount": 400', '"amount": "\\ud800"', "cannot be signed"),
        ('"amount": 400', '"amount": ' + "[" * 100_000, "nested too deeply"),
        ('"when": {}', '"when": NaN', "damaged|changed on the way"),
        ('"when": {}', '"when": ' + "[" * 500 + "]" * 500, "damaged"),
        ('"salts"', '"salt"', "damaged"),
        ("gated_approval", "other", "not an approval request"),
        ("]\n", "", "not valid JSON"),
    ],
    ids=range(10),
)
def test_a_damaged_payload_is_neither_shown_nor_signed(app, sign, old, new, cause):
    done = sign("-", stdin=saved(app, app.ask()).replace(old, new))
    assert (done.code, done.out) == (2, "")
    [line] = done.err.splitlines()
    assert any(each in line for each in cause.split("|"))


def test_oversized_files_are_refused(app, sign, monkeypatch):
    monkeypatch.setattr(approver, "MAX_PAYLOAD_BYTES", 100)
    assert "at most 100 bytes" in sign("-", stdin=saved(app, app.ask())).err
    done = run("submit", "-", "--db", app.db, stdin=" " * 300_000)
    assert (done.code, "at most 256,000 bytes" in done.err) == (2, True)
