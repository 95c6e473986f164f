"""`approvers`, as an admin uses it."""

import pytest

from tests.support.cli import run

pytestmark = pytest.mark.parametrize("kind", ["sqlite"])


@pytest.fixture
def approvers(shop, team, tmp_path):
    (policy := tmp_path / "policy.toml").write_text(team.text)
    return lambda *args, **given: run(
        "approvers", *args, "--db", shop.backend.db, "--policy", policy, **given
    )


def test_an_admin_enrols_lists_and_revokes(shop, team, approvers):
    new = ("newcomer", "--public-key", f"{team.new.path}.pub", "--role", "finance")
    done = approvers(
        "enrol", *new, "--name", "New Colleague", "--key", team.admin, typed="Hired.\ny\n"
    )
    assert (done.code, "It is in effect at every gate." in done.out) == (0, True), done
    assert team.new.public in done.err
    [line] = [line for line in approvers().out.splitlines() if "newcomer" in line]
    assert all(
        part in line for part in ("New Colleague", "finance", "1 SSH key", "signed by admin")
    )

    asked = approvers("revoke", "newcomer")
    assert "Nothing changes until an admin signs it" in asked.out
    assert "newcomer" in team.roles()
    signing = ("--key", team.second, "--reason", "Left.", "--yes", "--db", shop.backend.db)
    assert run("sign", asked.out.split()[-1], *signing).code == 0
    assert "1 revoked key; cannot sign" in approvers("list").out
    [gone] = [one for one in approvers("--json").json if one["id"] == "newcomer"]
    assert [change["by"] for change in gone["changes"]] == ["admin", "second-admin"]
    assert shop.audit(team.text) == []


def test_a_key_file_is_read_as_people_save_it(team, approvers, tmp_path):
    line, file = team.new.public, tmp_path / "key.pub"

    def ask(content):
        file.write_bytes(content)
        return approvers("enrol", "newcomer", "--public-key", file, "--role", "ops", "--json")

    saved = [line, f"\ufeff{line} a comment\r\n\r\n", f"# mine\n  {line}  \n"]
    assert len({ask(text.encode()).json["request"]["id"] for text in saved}) == 1
    for content, cause in [
        (team.new.path.read_bytes(), "this is a private key"),
        (line.encode("utf-16"), "not UTF-8"),
        (f"{line}\n{team.other.public}".encode(), "it has 2 lines"),
        (b"", "it has 0 lines"),
        (line[:-9].encode(), "damaged or cut short"),
        (b"x" * 20_000, "at most 16,000 bytes"),
    ]:
        done = ask(content)
        assert (done.code, cause in done.err) == (2, True), done


def test_wrong_use_opens_no_request(shop, team, approvers):
    public = ("--public-key", f"{team.new.path}.pub")
    for args, cause in [
        (("enrol",), "say whom"),
        (("list", "newcomer"), "say what to do"),
        (("enrol", "newcomer", "--role", "ops"), "--public-key FILE"),
        (("enrol", "newcomer", *public, "--role", "ops", "--key", "nowhere"), "names no file"),
        (("revoke", "nobody"), "no approver 'nobody'"),
        (("revoke", "finance-lead", *public), "no such key"),
        (("revoke", "finance-lead", "--role", "finance"), "enrol again"),
    ]:
        done = approvers(*args)
        assert (done.code, cause in done.err) == (2, True), done
    assert list(shop.ledger.rows()) == []
