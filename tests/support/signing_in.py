"""Signing in to the console without a browser."""

from langgraph_evidence.approval import webauthn


def assertion(passkey, challenge, **options):
    proof = passkey.signature(b"", challenge=challenge, **options)
    parts = {name: proof[name] for name in ("authenticator_data", "client_data_json", "signature")}
    return {"credential": webauthn.encode(passkey.credential_id), "challenge": challenge, **parts}


def challenge(client):
    return client.post("/sign-in/challenge", json={}).json()["challenge"]


def sign_in(client, passkey, **options):
    return client.post("/sign-in", json=assertion(passkey, challenge(client), **options))


def cookie_of(answer):
    """The header with which another client is the one that has just signed in."""
    given = (each.partition(";")[0] for each in answer.headers.get_list("set-cookie"))
    return {"Cookie": next(each for each in given if each.startswith("evidence_sign_in="))}
