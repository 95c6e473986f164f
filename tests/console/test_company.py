"""Company sign-in: at an OpenID Connect provider, or with the host application."""

import base64
import hashlib
import html
import re
import socket
import sys
import time
from urllib.parse import parse_qsl, urlsplit

import pytest
from fastapi import FastAPI, HTTPException
from starlette.testclient import TestClient

from langgraph_evidence import EvidenceError
from langgraph_evidence.console import OIDC, create_app, oidc, server
from langgraph_evidence.console.app import build
from langgraph_evidence.console.pages import company
from tests.support.authenticators import ORIGIN
from tests.support.cli import run
from tests.support.office import path
from tests.support.pages import requests_in, words
from tests.support.signing_in import cookie_of, sign_in

DISCOVERY = "/.well-known/openid-configuration"


def button(answer):
    return html.unescape(re.search(r'href="([^"]*/sign-in/company[^"]*)"', answer.text)[1])


def leave(client, page="/"):
    """Open a page and press its button. Returns the address at the provider."""
    return client.get(button(client.get(page)), follow_redirects=False).headers["location"]


def arrive(client, provider, person="finance-lead", page="/"):
    return client.get(provider.answer(leave(client, page), sub=person))


def refused(client, answer, status=400):
    said = words(answer, status)
    assert client.get("/").status_code == 401
    return said


@pytest.fixture
def client(office, provider):
    client = office.client(ORIGIN, oidc=(settings := OIDC(**provider.register(ORIGIN))))
    client.settings = settings
    return client


def test_a_person_signs_in_comes_back_to_their_page_and_has_approved_nothing(office, provider):
    settings, payload = provider.register(ORIGIN), office.ask()
    first, second, third = (office.client(ORIGIN, oidc=settings) for _ in range(3))
    page = f"{path(payload)}?from=a%26b+%C3%A9"
    address = leave(first, page)
    second.cookies = first.cookies  # The callback reaches another process.
    back = second.get(provider.answer(address, sub="finance-lead"), follow_redirects=False)
    assert back.headers["location"] == ORIGIN + page
    for cookie in back.headers.get_list("set-cookie"):
        assert {"HttpOnly", "Secure", "SameSite=lax"} <= set(cookie.split("; "))
    assert "Finance lead" in third.get(page, headers=cookie_of(back)).text
    assert (office.rows("receipt"), office.work()) == ([], {})

    hashed = hashlib.sha256(provider.last_verifier.encode()).digest()
    asked = dict(parse_qsl(urlsplit(address).query))
    assert asked["code_challenge"] == base64.urlsafe_b64encode(hashed).decode().rstrip("=")
    assert (asked["scope"], settings["client_secret"] in address) == ("openid", False)

    unsigned = office.lead.sign(payload) | {"signature": office.deputy.signature(b"other")}
    assert second.post("/receipts", json=unsigned).status_code >= 400
    assert office.work() == {}
    assert second.post("/receipts", json=office.lead.sign(payload)).is_success
    office.work()
    assert office.paid == [{"amount": 400}]

    for other in ({"oidc": settings | {"claim": "email"}}, {"oidc": provider.register(ORIGIN)}, {}):
        assert office.client(ORIGIN, **other).get("/", headers=cookie_of(back)).status_code == 401
    second.post("/sign-out", json={})
    assert third.get("/", headers=cookie_of(back)).status_code == 401


def test_a_passkey_signs_nobody_in_where_the_company_does(office, client):
    earlier = cookie_of(sign_in(office.client(ORIGIN), office.lead))
    assert office.client(ORIGIN).get("/sign-in/company").status_code == 404
    for console in (client, office.client(ORIGIN, authenticate=lambda request: None)):
        assert console.get("/", headers=earlier).status_code == 401
        assert console.post("/sign-in/challenge", json={}).status_code == 403


def test_a_state_counts_once_for_a_while_and_in_the_browser_that_began(
    client, provider, monkeypatch
):
    callback = provider.answer(address := leave(client), sub="finance-lead")
    attempt = {"Cookie": "; ".join(f"{name}={value}" for name, value in client.cookies.items())}
    for wrong in ("state=", "state=%FF", "state=AAAA", "other="):
        assert "another browser" in refused(client, client.get(re.sub("state=.*", wrong, callback)))
    client.cookies.clear()
    leave(client)  # Another browser, with an attempt of its own.
    assert "another browser" in refused(client, client.get(callback))

    assert client.get(callback, headers=attempt).status_code == 200
    client.post("/sign-out", json={})
    provider.behave(claims={"nonce": dict(parse_qsl(urlsplit(address).query))["nonce"]})
    again = provider.answer(re.sub("nonce=", "nonce=new", address), sub="finance-lead")
    assert "used already" in refused(client, client.get(again, headers=attempt))

    provider.behave()
    monkeypatch.setattr(company, "ATTEMPT_SECONDS", -1)
    late = client.get("/sign-in/company", follow_redirects=False)
    attempt = {"Cookie": late.headers.get_list("set-cookie")[-1].partition(";")[0]}
    callback = provider.answer(late.headers["location"], sub="finance-lead")
    assert "too long" in refused(client, client.get(callback, headers=attempt))


def test_an_id_token_that_is_wrong_in_any_way_signs_nobody_in(client, provider, caplog):
    faults = [
        ("nonce", {"nonce": "another"}),
        ("nonce", {"nonce": None, "nonce_supported": False}),
        ("expired", {"exp": int(time.time()) - 3600}),
        ("expired", {"exp": int(time.time()) - 5}),
        ("aud", {"aud": "another-client"}),
        ("aud", {"aud": "another-client", "azp": client.settings.client_id}),
        ("iss", {"iss": "https://other.example.com"}),
        ("printable", {"sub": "finance-lead\u202e"}),
    ]
    for cause, claims in faults:
        provider.behave(claims=claims)
        caplog.clear()
        assert "could not be accepted" in refused(client, arrive(client, provider))
        assert re.search(f"A sign-in at .* failed: .*{cause}", caplog.text)

    provider.behave(signer="stranger")
    refused(client, arrive(client, provider))
    assert "bad_signature" in caplog.text
    unsigned = {"id_token_signing_alg_values_supported": ["RS256", "none"]}
    provider.behave(signer="nobody", changes={DISCOVERY: unsigned})
    refused(client, arrive(client, provider))
    provider.behave(changes={"/oauth2/token": {"id_token": None}})
    refused(client, arrive(client, provider))
    provider.behave(claims={"sub": "finance-deputy"})
    assert "Finance deputy" in arrive(client, provider).text


def test_a_provider_that_is_set_up_wrongly_or_declines_is_explained(
    office, client, provider, caplog
):
    declined = client.get(provider.answer(address := leave(client, "/grid"), action="deny"))
    refused(client, declined)  # This provider leaves the state out of a refusal.
    state = dict(parse_qsl(urlsplit(address).query))["state"]
    declined = client.get("/sign-in/callback", params={"state": state, "error": "<b>no"})
    assert "was cancelled" in refused(client, declined, 403)
    assert button(declined).endswith("next=%2Fgrid")

    for change in (
        {"issuer": "https://other.example"},
        {"authorization_endpoint": "http://a.test"},
    ):
        provider.behave(changes={DISCOVERY: change})
        refused(client, client.get("/sign-in/company", follow_redirects=False))
    provider.behave()
    wrong = office.client(ORIGIN, oidc=provider.register(ORIGIN, client_secret="not-the-secret"))
    refused(wrong, arrive(wrong, provider))
    assert ("invalid_client" in caplog.text, "not-the-secret" in caplog.text) == (True, False)

    provider.behave(
        changes={DISCOVERY: {"token_endpoint_auth_methods_supported": ["client_secret_post"]}}
    )
    posting = office.client(ORIGIN, oidc=provider.register(ORIGIN, "client_secret_post"))
    assert arrive(posting, provider).status_code == 200


def test_a_provider_that_is_down_stops_only_new_sign_ins(office, provider, monkeypatch):
    settings = provider.register(ORIGIN)
    inside, outside = (office.client(ORIGIN, oidc=settings) for _ in range(2))
    arrive(inside, provider)
    callback = provider.answer(leave(outside, "/grid"), sub="finance-deputy")
    provider.behave(down=True)
    for address in (callback, "/sign-in/company?next=/grid"):
        answer = outside.get(address)
        assert "not answering" in refused(outside, answer, 503)
    assert inside.get("/").status_code == 200
    provider.behave(down=False)
    address = outside.get(button(answer), follow_redirects=False).headers["location"]
    assert outside.get(provider.answer(address, sub="finance-deputy")).url == f"{ORIGIN}/grid"

    monkeypatch.setattr(oidc, "TIMEOUT_SECONDS", 0.05)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        issuer = f"http://127.0.0.1:{port.getsockname()[1]}"
        client = office.client(ORIGIN, oidc=settings | {"issuer": issuer})
        assert "not answering" in refused(client, client.get("/sign-in/company"), 503)
        port.listen()  # Now it takes the connection, and says nothing.
        assert "not answering" in refused(client, client.get("/sign-in/company"), 503)


def test_the_chosen_claim_is_the_id_and_an_email_must_be_verified(office, provider):
    def person(claim, **claims):
        provider.http.put("/users/248289", json=claims)
        client = office.client(ORIGIN, oidc=provider.register(ORIGIN, claim=claim))
        answer = arrive(client, provider, "248289")
        return answer.status_code == 200 and answer.text

    email = "newcomer@example.com"
    assert "248289" in person("sub", email=email)
    assert "Finance lead" in person("preferred_username", preferred_username="finance-lead")
    assert not person("preferred_username")
    assert not person("email", email=email)
    assert not person("email", email=email, email_verified=False)
    thin = {"email_verified": None}  # Some providers say that only in the user's info.
    provider.behave(claims=thin)
    assert email in person("email", email=email, email_verified=True)
    provider.behave(claims=thin, changes={"/userinfo": {"sub": "someone-else"}})
    assert not person("email", email=email, email_verified=True)


def test_under_a_prefix_tabs_come_back_to_their_own_pages_and_never_to_another_site(
    office, provider
):
    office.move_to(ORIGIN)
    host, base = FastAPI(), f"{ORIGIN}/approvals"
    options = {"origin": ORIGIN, "oidc": provider.register(base)}
    host.mount("/approvals", create_app(office.backend.db, office.policy_file, **options))
    client = TestClient(host, ORIGIN, follow_redirects=False)

    def back(address):
        return client.get(provider.answer(address, sub="finance-lead")).headers["location"]

    tabs = [leave(client, f"/approvals/decisions?q={number}") for number in range(6)]
    assert len(client.cookies) == 4
    assert [back(tabs[n]) for n in (5, 3)] == [f"{base}/decisions?q={n}" for n in (5, 3)]
    for page in ("https://other.example", "//other.example", "@other.example", "/?" + "a" * 5000):
        begun = client.get("/approvals/sign-in/company", params={"next": page})
        assert back(begun.headers["location"]) == f"{base}/"


def from_header(request):
    return request.headers.get("x-person")


async def from_header_later(request):
    return from_header(request)


@pytest.mark.parametrize("authenticate", [from_header, from_header_later])
def test_the_host_says_who_a_visitor_is_also_on_this_machine(office, authenticate):
    client, payload = office.client(authenticate=authenticate), office.ask()
    for nobody in ({}, {"X-Person": ""}):
        assert "Sign in to the application" in words(client.get("/", headers=nobody), 401)
    assert client.post("/receipts", json=office.lead.sign(payload)).status_code == 401
    client.headers["X-Person"] = "not-in-the-policy"
    assert client.get(path(payload)).status_code == 200
    client.headers["X-Person"] = "finance-lead"
    assert all("Finance lead" in client.get(page).text for page in ("/", "/nowhere"))
    assert "sign out of the application" in client.post("/sign-out", json={}).text
    assert office.rows("receipt") == []
    assert client.post("/receipts", json=office.lead.sign(payload)).is_success
    office.policy_file.write_text("qourum = 2")
    assert "qourum" not in words(client.get("/"), 503)


def test_a_host_that_fails_or_gives_no_id_lets_nobody_in(office, caplog):
    def authenticate(request):
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    client, payload = office.client(authenticate=authenticate), office.ask(on="secret-thread")
    for outcome in (KeyError("internal"), EvidenceError("internal"), True, {"id": "a"}):  # noqa: B007
        answer = client.get(path(payload))
        assert (answer.status_code, re.search("secret-thread|internal", answer.text)) == (500, None)
        assert client.post("/receipts", json=office.lead.sign(payload)).status_code == 500
    assert ("KeyError" in caplog.text, office.rows("receipt")) == (True, [])

    outcome = HTTPException(403)
    assert client.get("/").status_code == 401
    outcome = HTTPException(303, headers={"Location": "/login?next=/"})
    assert client.get("/", follow_redirects=False).headers["location"] == "/login?next=/"
    assert client.get("/", headers={"X-Seen": "a stamp"}).status_code == 401


def test_a_can_see_that_fails_or_must_be_awaited_hides_what_it_was_asked_about(office, caplog):
    payload = office.ask()
    for can_see in (lambda _, scope: scope["tenant"], lambda *_: from_header_later(None)):
        caplog.clear()
        client = office.client(authenticate=lambda request: "finance-lead", can_see=can_see)
        assert requests_in(client.get("/")) == []
        assert caplog.text.count("can_see failed") == 1
        assert client.get(path(payload)).status_code == 404
        assert client.post("/receipts", json=office.lead.sign(payload)).status_code >= 400
    assert office.rows("receipt") == []


def test_settings_that_cannot_work_are_refused_at_the_start(office, monkeypatch):
    good = {"issuer": "https://login.example.com", "client_id": "console", "client_secret": "s3"}
    for cause, options in [
        ("not both", {"oidc": good, "authenticate": from_header}),
        ("must be a function", {"authenticate": "finance-lead"}),
        ("not an async one", {"can_see": from_header_later}),
        ("https URL", {"oidc": good | {"issuer": "http://login.example.com"}}),
        ("https URL", {"oidc": good | {"issuer": "login.example.com"}}),
        ("needs client_secret", {"oidc": good | {"client_secret": None}}),
        ("dict of its fields", {"oidc": good["issuer"]}),
    ]:
        with pytest.raises(EvidenceError, match=cause):
            office.client(**options)
    assert "s3" not in repr(OIDC(**good))
    monkeypatch.setitem(sys.modules, "authlib.integrations.starlette_client", None)
    with pytest.raises(EvidenceError, match=r"langgraph-evidence\[sso\]"):
        office.client(oidc=good)


def test_serve_takes_the_secret_from_the_environment_and_can_see_from_a_file(
    office, provider, tmp_path, monkeypatch
):
    consoles, settings = [], provider.register(ORIGIN)
    monkeypatch.setattr(server, "run", lambda console, listener: consoles.append(console))
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delenv("LANGGRAPH_EVIDENCE_OIDC_SECRET", raising=False)
    (file := tmp_path / "who_sees.py").write_text("rule = lambda p, _: p == 'lead'\nnothing = None")
    usual = ["serve", "--db", office.backend.db, "--policy", office.policy_file, "--port", 0]
    at = ["--origin", ORIGIN, "--oidc-issuer", f"{provider.issuer}/"]
    whole = [*at, "--oidc-client-id", settings["client_id"], "--can-see", f"{file}:rule"]
    for cause, more in {
        "LANGGRAPH_EVIDENCE_OIDC_SECRET": whole,
        "needs --oidc-client-id": at,
        "need --oidc-issuer": ["--oidc-claim", "email"],
        "is not a function": ["--can-see", f"{file}:nothing"],
    }.items():
        done = run(*usual, *more)
        assert (done.code, cause in done.err) == (2, True)

    monkeypatch.setenv("LANGGRAPH_EVIDENCE_OIDC_SECRET", settings["client_secret"])
    done = run(*usual, *whole, "--oidc-claim", "nickname")
    assert f"{ORIGIN}/sign-in/callback" in done.err
    assert settings["client_secret"] not in done.err + done.out
    payload = office.ask()
    for nickname, status in {"lead": 200, "other": 404}.items():
        provider.http.put("/users/7", json={"nickname": nickname})
        client = TestClient(build(consoles[0]), ORIGIN)
        assert arrive(client, provider, "7", path(payload)).status_code == status
