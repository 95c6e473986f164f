"""Making a passkey."""

from tests.support.authenticators import ORIGIN, Passkey
from tests.support.pages import words


def test_enrolment_gives_the_lines_that_fit_and_tells_strangers_nothing(office):
    def lines(client, person, key=None):
        _, credential, public_key = (key or Passkey()).public.split()
        new = {"person": person, "credential": credential, "public_key": public_key}
        answer = client.post("/enrol", json=new)
        return [step["lines"] for step in answer.json()] if answer.is_success else answer.text

    key, local = Passkey(), office.client()
    assert lines(local, "finance-lead", key) == [f'"{key.public}"']
    office.write_policy(without=["support-lead"])
    assert lines(local, "support-lead", key) == [f'passkeys = ["{key.public}"]']
    assert lines(local, 'a"]')[0].startswith('[approvers."a\\"]"]\n')
    assert "invisible character" in lines(local, "a\nb")
    assert "Passkeys work only at" in words(local.get("/enrol", headers={"Host": "127.0.0.1:8000"}))
    [table] = lines(office.client(ORIGIN), "finance-lead")
    assert table.startswith("[approvers.finance-lead]\nroles = []\n")
