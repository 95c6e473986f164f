import re

import pytest

from langgraph_evidence import Policy
from tests.support.cli import run


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("option", [[], ["--key"]])
def test_the_starter_policy_halts_everything_for_the_key(keys, option):
    assert run("init", *option, f"{keys.lead.path}.pub").code == 0
    policy = Policy.from_file("policy.toml")
    assert (policy.holder(keys.lead.public), policy.warnings) == ("first-approver", ())
    assert policy.match("anything", {}).band == "halt"


def test_its_commented_examples_work(keys, here):
    run("init", "-", stdin=keys.lead.public)
    text = re.sub(r"(?m)^# (?=\[\[|\w+ = )", "", (here / "policy.toml").read_text())
    policy = Policy.from_text(text)
    assert policy.match("refund", {"amount": 5}).band == "act"
    assert policy.match("refund", {"amount": 500}).expires == 86_400


def test_comments_and_names_stay_text(keys, here):
    (here / "k.pub").write_text(f'\r\n{keys.lead.public} me@pc"]\\\r\n\r\n', "utf-8-sig")
    assert run("init", "k.pub", "--approver", 'Zoë "a.b"]', "--out", "p.toml").code == 0
    assert Policy.from_file("p.toml").holder(keys.lead.public) == 'Zoë "a.b"]'
    assert "me@pc" not in (here / "p.toml").read_text("utf-8")


def test_nothing_is_overwritten(keys, here):
    (here / "policy.toml").write_text("mine")
    assert run("init", f"{keys.lead.path}.pub").code == 2
    assert (here / "policy.toml").read_text() == "mine"


def test_what_is_not_one_public_key_is_refused_and_not_quoted(keys, here):
    private = keys.lead.path.read_text()
    for done, cause in [
        (run("init", keys.lead), "is a private key"),
        (run("init", private), "error: "),
        (run("init", "--key", private), "not the key itself"),
        (run("init", "-", stdin=f"{keys.lead.public}\n{keys.deputy.public}"), "just one key"),
        (run("init", "-", stdin=keys.lead.public[:-8]), "cut short"),
        (run("init", "-"), "not a supported public key"),
        (run("init", "absent.pub"), "No such file"),
        (run("init"), "give one public key"),
    ]:
        assert (done.code, cause in done.err) == (2, True), done.err
        assert private.splitlines()[1] not in done.err
    assert list(here.iterdir()) == []
