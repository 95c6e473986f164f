"""Who may read, what is refused, and what happens when the policy file changes."""

import mimetypes
import re
import time

import pytest
from fastapi import FastAPI
from starlette.testclient import TestClient

from langgraph_evidence import EvidenceError
from langgraph_evidence.approval import webauthn
from langgraph_evidence.approval.receipt import Statement
from langgraph_evidence.console import app, create_app, sign_ins
from tests.support.authenticators import ORIGIN, PRESENT, Passkey
from tests.support.office import LOCAL, client_of, path
from tests.support.programs import REPOSITORY
from tests.support.signing_in import assertion, challenge, sign_in


def test_every_route_of_the_record_needs_a_sign_in_at_a_public_origin(office):
    client = office.client(ORIGIN)
    payload = office.ask(on="secret-thread")
    routes = [route for page in app.RECORD_PAGES for route in page.router.routes]
    assert len(routes) >= 7
    for route in routes:
        [method] = route.methods
        address = re.sub(r"\{.*\}", payload["request"]["id"], route.path)
        body = office.lead.sign(payload) if method == "POST" else None
        answer = client.request(method, address, params={"id": "secret-thread"}, json=body)
        assert (answer.status_code, "secret-thread" in answer.text) == (401, False), route.path
    assert "finance-deputy" not in client.get("/enrol").text
    assert office.rows("receipt") == []

    cookie = sign_in(client, office.lead).headers["set-cookie"]
    assert {"HttpOnly", "Secure", "SameSite=lax"} <= set(cookie.split("; "))
    assert "secret-thread" in client.get("/").text


def test_a_local_console_asks_others_than_this_machine_to_sign_in(office):
    assert office.client().get("/").status_code == 200
    assert office.client(client=("192.0.2.7", 1)).get("/").status_code == 401
    assert office.client().get("/", headers={"X-Forwarded-For": "192.0.2.7"}).status_code == 401
    assert office.client(sign_in=True).get("/").status_code == 401


def test_a_sign_in_needs_a_verified_user_a_known_key_and_a_fresh_challenge(office, monkeypatch):
    elsewhere = challenge(office.client("https://other.example.com"))
    client, lead = office.client(ORIGIN), office.lead
    refused = [
        sign_in(client, Passkey()),
        sign_in(client, lead, flags=PRESENT),
        sign_in(client, lead, origin="https://other.example.com"),
        sign_in(client, lead, crossOrigin=True),
        client.post("/sign-in", json=assertion(lead, elsewhere)),
        client.post("/sign-in", json=assertion(lead, "")),
        client.post("/sign-in", json=assertion(lead, "not base64!")),
    ]
    with monkeypatch.context() as patch:
        patch.setattr(sign_ins, "CHALLENGE_SECONDS", -1)
        refused.append(sign_in(client, lead))
    assert {answer.status_code for answer in refused} == {400}
    assert client.get("/").status_code == 401

    once = assertion(lead, challenge(client))
    assert [client.post("/sign-in", json=once).status_code for _ in range(2)] == [204, 400]


def test_a_sign_in_is_no_approval_and_an_approval_is_no_sign_in(office):
    client = office.client(ORIGIN)
    receipt = office.lead.sign(office.ask())
    signed = webauthn.encode(Statement(**receipt["statement"]).challenge)
    assert client.post("/sign-in", json=assertion(office.lead, signed)).status_code == 400

    asked = challenge(client)
    assert len(webauthn.decode(asked)) > 32
    assert client.post("/sign-in", json=assertion(office.lead, asked)).status_code == 204
    receipt["signature"] = office.lead.signature(b"", challenge=asked)
    assert "answers another challenge" in client.post("/receipts", json=receipt).text
    assert office.work() == {}


def test_a_sign_in_ends_with_its_key_with_time_and_on_signing_out(office, monkeypatch):
    client = office.client(ORIGIN)
    sign_in(client, office.lead)
    office.write_policy(without=["finance-deputy"])
    assert client.get("/").status_code == 200
    office.write_policy(without=["finance-lead"])
    assert client.get("/").status_code == 401
    office.write_policy()
    assert client.get("/").status_code == 401

    cookie = sign_in(client, office.lead).headers["set-cookie"].partition(";")[0]
    client.post("/sign-out", json={})
    assert client.get("/", headers={"Cookie": cookie}).status_code == 401

    cookie = sign_in(client, office.lead).headers["set-cookie"].partition(";")[0]
    assert client.get("/", headers={"Cookie": cookie}).status_code == 200
    later = time.time() + sign_ins.SIGN_IN_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert client.get("/", headers={"Cookie": cookie}).status_code == 401


@pytest.mark.parametrize("mistake", ["qourum = 2", "[[", None])
def test_a_broken_policy_stops_signing_and_says_so(office, mistake):
    client = office.client()
    payload, sound = office.ask(), office.policy_file.read_text()
    if mistake:
        office.policy_file.write_text(f"{sound}\n{mistake}")
    else:
        office.policy_file.unlink()
    for address in ("/", path(payload), "/enrol", "/decisions", "/thread?id=t"):
        page = client.get(address).text
        assert "The policy file has a mistake" in page
        assert str(office.policy_file) in page
        assert "data-does" not in page
    assert client.post("/receipts", json=office.lead.sign(payload)).status_code == 503
    assert office.rows("receipt") == []

    office.policy_file.write_text(sound)
    assert client.post("/receipts", json=office.lead.sign(payload)).status_code == 204


def test_a_broken_policy_closes_a_public_console_and_quotes_nothing(office, caplog):
    client = office.client(ORIGIN)
    office.ask(on="secret-thread")
    sign_in(client, office.lead)
    office.policy_file.write_text("qourum = 2")
    answer = client.get("/")
    assert (answer.status_code, "policy file has a mistake" in answer.text) == (503, True)
    assert not re.search("secret-thread|qourum", answer.text + client.get("/enrol").text)
    assert "qourum" in caplog.text


def test_only_the_consoles_own_host_is_answered(office):
    local, public = office.client(), office.client(ORIGIN)
    for host in ("localhost:8000", "127.0.0.1:8000", "[::1]:9000", "LOCALHOST"):
        assert local.get("/", headers={"Host": host}).status_code == 200
    for host in ("other.example", "localhost.other.example", "localhost:8000@other.example", ""):
        assert local.get("/", headers={"Host": host}).status_code == 421
    assert public.get("/enrol", headers={"Host": "approvals.example.com:443"}).status_code == 200
    assert public.get("/enrol", headers={"Host": "localhost"}).status_code == 421


def test_the_health_path_answers_under_any_host_and_never_varies(office):
    client, host = office.client(ORIGIN), FastAPI()
    host.mount("/approvals", create_app(office.backend.db, office.policy_file, origin=ORIGIN))
    answers = [client.get("/healthz", headers={"Host": name}) for name in ("10.0.0.7:8000", "")]
    answers.append(TestClient(host).get("/approvals/healthz"))
    office.policy_file.unlink()
    office.backend.sql("DROP TABLE evidence_meta")
    answers.append(client.get("/healthz"))
    [(status, text, headers)] = {(a.status_code, a.text, str(a.headers)) for a in answers}
    assert (status, text, "example.com" in headers) == (200, "ok", False)
    assert client.head("/healthz", headers={"Host": "pod"}).status_code == 200
    for address in ("/healthz/", "/static/healthz", "/healthz/..%2F"):
        assert client.get(address, headers={"Host": "pod"}).status_code == 421


def test_scripts_and_styles_keep_their_types_whatever_the_machine_says(office, monkeypatch):
    types = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
    mimetypes.init()
    for suffix in types:  # As Windows' registry can have it.
        monkeypatch.setitem(mimetypes.types_map, suffix, "text/plain")
    assert mimetypes.guess_type("a.js")[0] == "text/plain"
    client = client_of(office.backend.db, office.policy_file)
    for file in (REPOSITORY / "langgraph_evidence/console/static").iterdir():
        answer = client.get(f"/static/{file.name}")
        assert answer.headers["content-type"].partition(";")[0] == types[file.suffix]


def test_a_post_must_be_small_json_from_the_consoles_own_page(office):
    client = office.client()
    receipt = office.lead.sign(office.ask())
    for origin in ("https://other.example", "http://localhost:9000", "null", ""):
        assert client.post("/receipts", json=receipt, headers={"Origin": origin}).status_code == 403
    assert client.post("/receipts", data={"a": "b"}).status_code == 415
    as_json = {"Content-Type": "application/json"}
    assert (
        client.post("/receipts", content=iter([b" " * 300_000]), headers=as_json).status_code == 413
    )
    for body in (b"", b"{", b"[]", b"{}", b"\xff", b"[" * 100_000, b'{"type": "\\ud800"}'):
        for address in ("/receipts", "/enrol", "/sign-in"):
            assert client.post(address, content=body, headers=as_json).status_code == 400
    assert office.rows("receipt") == []


def test_every_answer_forbids_framing_and_other_sources(office):
    client = TestClient(office.client().app, LOCAL, False)
    answers = [client.get(address) for address in ("/", "/static/digest.js", "/docs", "/?a=%00")]
    office.backend.sql("ALTER TABLE evidence_requests RENAME COLUMN status TO other")
    answers.append(client.get("/"))
    assert [answer.status_code for answer in answers] == [200, 200, 404, 400, 500]
    assert "Something went wrong" in answers[-1].text
    for answer in answers:
        rules = answer.headers["content-security-policy"]
        assert {"default-src 'none'", "frame-ancestors 'none'"} <= set(rules.split("; "))
        assert "unsafe" not in rules
        assert answer.headers["cache-control"] == "no-store"


def test_a_console_that_cannot_work_does_not_start(office):
    db = office.backend.db
    for origin, cause in {
        "http://127.0.0.1:8000": "IP address",
        "http://approvals.example.com": "must use https",
        "approvals.example.com": "a scheme",
    }.items():
        with pytest.raises(EvidenceError, match=cause):
            create_app(db, office.policy_file, origin=origin)
    office.policy_file.write_text("rule = 1")
    with pytest.raises(EvidenceError, match=r"policy\.toml: rule: unknown key"):
        create_app(db, office.policy_file)
