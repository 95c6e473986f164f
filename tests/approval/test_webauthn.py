import json

import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from langgraph_evidence import EvidenceError, ReceiptRefused
from langgraph_evidence.approval import webauthn
from langgraph_evidence.approval.receipt import Receipt
from tests.approval.samples import a_payload, enrolling
from tests.support.authenticators import ORIGIN, PASSKEYS_TABLE, PRESENT, VERIFIED, Passkey
from tests.support.programs import vectors

PASSKEY = Passkey()
POLICY = enrolling(PASSKEY.public, PASSKEYS_TABLE)


def answer(receipt, policy=POLICY):
    try:
        return policy.holder(Receipt.parse(receipt).check(policy))
    except ReceiptRefused as refused:
        return refused.code


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "lead"),
        ({"a_later_field": 1, "flags": PRESENT | VERIFIED | 0x18}, "lead"),
        ({"flags": PRESENT}, "user_not_verified"),
        ({"flags": VERIFIED}, "user_not_verified"),
        ({"flags": PRESENT | VERIFIED | 0x10}, "bad_signature"),
        ({"type": "webauthn.create"}, "bad_signature"),
        ({"challenge": "AAAA"}, "bad_signature"),
        ({"origin": ORIGIN + ".other.example"}, "bad_signature"),
        ({"origin": [ORIGIN]}, "bad_signature"),
        ({"relying_party": "example.com"}, "bad_signature"),
        ({"crossOrigin": True}, "bad_signature"),
        ({"topOrigin": ORIGIN}, "bad_signature"),
    ],
)
def test_an_assertion_counts_only_when_all_of_it_is_right(options, expected):
    assert answer(PASSKEY.sign(a_payload(), **options)) == expected


@pytest.mark.parametrize("part", ["key", "authenticator_data", "client_data_json", "signature"])
def test_a_replaced_part_is_a_bad_signature(part):
    receipt = PASSKEY.sign(a_payload())
    for other in Passkey().signature(b"m", flags=0x1D)[part], "", "é!", "W1tb" * 2000:
        changed = receipt | {"signature": receipt["signature"] | {part: other}}
        assert answer(changed) == "bad_signature"


def test_a_passkey_needs_the_passkeys_table_and_touch_only_waives_nothing():
    assert answer(PASSKEY.sign(a_payload()), enrolling(PASSKEY.public)) == "not_authorized"
    lenient = enrolling(PASSKEY.public, f"touch_only = true\n{PASSKEYS_TABLE}")
    assert answer(PASSKEY.sign(a_payload(), flags=PRESENT), lenient) == "user_not_verified"


def test_a_key_on_another_curve_cannot_be_enrolled():
    key = ec.generate_private_key(ec.SECP256K1()).public_key()
    with pytest.raises(EvidenceError, match="curve is not supported"):
        webauthn.passkey_line(b"1", der(key))


def der(key):
    return key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)


def enrolled(registration):
    """The passkey line for a registration, whose key is in COSE form (RFC 9053)."""
    from fido2.webauthn import AttestationObject

    data = AttestationObject(bytes.fromhex(registration["attestationObject"])).auth_data
    cose = data.credential_data.public_key
    if cose[1] == 1:
        kind = {6: ed25519.Ed25519PublicKey, 7: ed448.Ed448PublicKey}[cose[-1]]
        key = kind.from_public_bytes(cose[-2])
    elif cose[1] == 2:
        curve = {1: ec.SECP256R1(), 2: ec.SECP384R1(), 3: ec.SECP521R1()}[cose[-1]]
        key = ec.EllipticCurvePublicKey.from_encoded_point(curve, b"\4" + cose[-2] + cose[-3])
    else:
        key = rsa.RSAPublicNumbers(int.from_bytes(cose[-2]), int.from_bytes(cose[-1])).public_key()
    return webauthn.passkey_line(data.credential_data.credential_id, der(key))


def test_the_w3c_vectors_give_the_right_answers():
    pytest.importorskip("fido2")
    suite = json.loads(vectors("webauthn-l3/vectors.json").read_bytes())
    site = webauthn.Site(relying_party=suite["rp_id"], origins=[suite["origin"]])

    def outcome(case, flip):
        sent = {name: bytes.fromhex(text) for name, text in case["authentication"].items()}
        try:
            webauthn.verify(
                enrolled(case["registration"]),
                sent["challenge"],
                site,
                authenticator_data=sent["authenticatorData"],
                client_data_json=sent["clientDataJSON"],
                signature=sent["signature"][:-1] + bytes([sent["signature"][-1] ^ flip]),
            )
        except ReceiptRefused as refused:
            return refused.code
        return "accepted"

    answers = {case["id"]: outcome(case, 0) for case in suite["cases"]}
    verified = ["none-es256-long-credential-id", "tpm-es256"]
    verified += ["packed-es256", "packed-es384", "packed-ed448"]
    # The flags are read after the signature, so `user_not_verified` means that it was good.
    assert answers == (
        dict.fromkeys(answers, "user_not_verified")
        | dict.fromkeys(verified, "accepted")
        | dict.fromkeys(["none-es256-crossOrigin", "none-es256-topOrigin"], "bad_signature")
    )
    assert [outcome(case, 1) for case in suite["cases"]] == ["bad_signature"] * 15
