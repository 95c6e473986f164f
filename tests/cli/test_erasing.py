"""`erase` and `hold`."""

import re

from tests.support.cli import run
from tests.support.erasing import EMAIL, places


def test_erase_shows_what_will_go_and_asks(any_app):
    request = any_app.ask(amount=400, email=EMAIL)
    erase = ("erase", "--containing", EMAIL, "--db", any_app.db)
    assert run(*erase, "--yes").code == 2
    erase += ("--reason", "Asked.")
    assert run(*erase).code == 2
    declined = run(*erase, typed="n\n")
    assert (declined.code, f"withdraws request {request[:8]}" in declined.err) == (1, True)
    preview = run(*erase, "--dry-run", "--json")
    assert places(any_app.db, EMAIL)
    assert preview.json["threads"][0]["withdrawn"] == [request]
    done = run(*erase, typed="y\n")
    assert (done.code, done.out.splitlines()[0]) == (0, "Erased from 1 thread:")
    assert places(any_app.db, EMAIL) == []
    assert run(*erase, "--yes").out == "Erased nothing.\n"


def test_erase_lists_what_matched_and_says_what_remains(app):
    for name, email in (("t", f"n{EMAIL}"), ("u", EMAIL)):
        app.ask(name, amount=400, note=f"Write\x1b to {email} today")
    erase = ("erase", "--containing", EMAIL, "--reason", "Asked.", "--db", app.db)
    asking, trial = run(*erase, typed="n\n"), run(*erase, "--dry-run")
    for shown, done in ((asking.err, asking), (trial.out, trial)):
        assert re.search(rf'matched: "n{EMAIL}", \d+ times? in 1 thread\n', shown)
        assert f"    Write\\u001b to n{EMAIL} today\n" in shown
        assert "--whole-words leaves those alone" in done.err
    erase += ("--whole-words", "--actor", "privacy-desk")
    assert run(*erase, "--dry-run").err == ""
    found = run(*erase, "--dry-run", "--json").json
    assert [(each["text"], each["threads"]) for each in found["matches"]] == [(EMAIL, ["u"])]
    done = run(*erase, "--yes").out
    assert f'matched: "{EMAIL}"' in done
    assert f'remains: "n{EMAIL}"' in done
    assert all(f"remains: {sentence}" in done for sentence in found["stays"])
    assert "remains: Backups" in done
    assert "(actor: privacy-desk)" in run("log", "u", "--db", app.db).out


def test_a_hold_names_who_set_it(app):
    app.ask(amount=10)
    assert run("hold", "--actor", "counsel", "--db", app.db).code == 2
    assert run("hold", "t", "--reason", "Case 12", "--actor", "counsel", "--db", app.db).code == 0
    assert run("hold", "--db", app.db).out.endswith("  counsel  Case 12\n")


def test_a_hold_is_listed_and_makes_erase_fail(app):
    app.ask(amount=10)
    erase = ("erase", "--thread", "t", "--reason", "Closed.", "--db", app.db)
    assert run("hold", "t", "--db", app.db).code == 2
    assert run("hold", "typo", "--reason", "Case 12", "--db", app.db).code == 2
    assert run("hold", "t", "--reason", "Case\x1b 12", "--db", app.db).code == 0
    assert "Case\\u001b 12" in run("hold", "--db", app.db).out
    blocked = run(*erase, "--yes")
    assert (blocked.code, "NOT ERASED: thread 't'" in blocked.out) == (1, True)
    assert run(*erase, typed="y\n").code == 1
    assert run("hold", "t", "--lift", "--reason", "Settled", "--db", app.db, "--json").json == []
    assert run(*erase, "--before", "90d", "--yes").out == "Erased nothing.\n"
    assert "the whole thread" in run(*erase, "--yes").out
