import pytest

from tests.support.cli import run


def test_each_command_prints_words_and_the_ledgers_own_json(any_app, keys):
    app, ledger = any_app, any_app.backend.ledger
    request = app.ask("order-7")
    seq = ledger.explain(request)["seq"]
    run(
        "sign",
        request,
        "--key",
        keys.lead,
        "--verdict",
        "approve",
        "--reason",
        "Fine.",
        "--yes",
        "--db",
        app.db,
    )
    app.resume()
    for args, result, words in [
        (["explain", request[:6]], ledger.explain(request), "approved by finance-lead"),
        (["log", "ord"], ledger.log("order-7"), 'approve. Reason: "Fine."'),
        (
            ["log", "ord", "--kind", "pass,receipt"],
            ledger.log("order-7", kinds=["pass", "receipt"]),
            "through",
        ),
        (["threads"], ledger.threads(), "order-7"),
        (["decisions", "ord", "--since", "1h"], ledger.decisions(), request[:12]),
        (["state", "ord", "--at", seq], ledger.state_at("order-7", seq), "action.amount  400"),
        (["diff", "ord", seq], ledger.diff("order-7", seq), '+ verdict  "approve"'),
        (
            ["config", "ord", "--at", seq],
            ledger.state_at("order-7", seq)["config"],
            "checkpoint_id",
        ),
    ]:
        assert run(*args, "--db", app.db, "--json").json == result
        done = run(*args, "--db", app.db)
        assert (done.code, words in done.out) == (0, True), done
        assert ("Taking ord for thread order-7." in done.err) == ("ord" in args)


def test_a_page_says_how_to_get_the_next(app):
    older, newer = app.ask("a b"), app.ask("c")
    assert f"--after {newer}" in run("decisions", "--limit", 1, "--db", app.db).err
    done = run("decisions", "--limit", 1, "--after", newer, "--db", app.db, "--json")
    assert ([item["request"] for item in done.json], done.err) == ([older], "")
    assert "--after 'a b'" in run("threads", "--limit", 1, "--db", app.db).err


def test_an_exact_thread_id_wins_over_a_longer_one(app):
    app.ask("order-1", amount=100), app.ask("order-12", amount=1200)
    assert run("state", "order-1", "--db", app.db, "--json").json["values"]["action"] == {
        "amount": 100
    }
    assert "more than one thread" in run("state", "order", "--db", app.db).err


def test_no_text_can_steer_the_terminal_or_pose_as_a_line(app):
    text = "x\x1b[2J\u202e\nWhat happened"
    request = app.ask(text, amount=400, **{text: text})
    for args in (
        ["explain", request],
        ["state", "x"],
        ["diff", "x", 2],
        ["threads"],
        ["decisions"],
    ):
        done = run(*args, "--db", app.db)
        assert "x\\u001b[2J\\u202e\\nWhat happened" in done.out
        assert (done.out + done.err).replace("\n", "").isprintable()
        assert done.out.splitlines().count("What happened") == (args[0] == "explain")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["explain", "zz"], "there is no request 'zz'"),
        (["explain", "zz", "--prices", "none.toml"], "cannot read the price file"),
        (["log", "nope"], "there is no thread 'nope'"),
        (["log", "t", "--last", "0"], "from 1 to 10,000"),
        (["log", "t", "--since", "31/12/2026"], "the year must come first"),
        (["state", "t", "--at", "9" * 40], "there is no checkpoint"),
        (["config", "t", "--at", "1"], "No state had been saved by row 1"),
        (["decisions", "--verdict", "approved"], "use one of approve, reject"),
        (["threads", "--after", "\udcff"], "not valid text"),
    ],
)
def test_wrong_use_names_its_cause(app, args, cause):
    app.ask()
    done = run(*args, "--db", app.db)
    assert (done.code, done.out, cause in done.err) == (2, "", True), done
