import base64

import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from langgraph_evidence import ReceiptRefused
from langgraph_evidence.approval import sshsig
from tests.support.authenticators import PRESENT, VERIFIED, SecurityKey, armored, to_sign, wire


def answer(text, message=b"m", namespace="n", touch_only=()):
    try:
        return sshsig.verify(text, message, namespace, touch_only)
    except ReceiptRefused as refused:
        return refused.code


@pytest.fixture(params=["ed25519", "ecdsa"])
def token(request):
    return SecurityKey(request.param)


@pytest.mark.parametrize(
    ("flags", "touch_only", "accepted"),
    [
        (PRESENT | VERIFIED, False, True),
        (PRESENT, False, False),
        (VERIFIED, False, False),
        (PRESENT, True, True),
        (VERIFIED, True, False),
        (0, True, False),
    ],
)
def test_a_security_key_needs_a_touch_and_a_verified_user(token, flags, touch_only, accepted):
    text = token.signature(b"m", namespace="n", flags=flags)["armored"]
    expected = token.public if accepted else "user_not_verified"
    assert answer(text, touch_only=[token.public] * touch_only) == expected


def test_a_signature_serves_one_message_in_one_namespace(token):
    text = token.signature(b"m", namespace="n")["armored"]
    assert answer(text.replace("\n", "\r\n")) == token.public
    assert answer(text, message=b"m\n") == answer(text, namespace="seal") == "bad_signature"
    relabelled = armored(token.blob, "seal", token.ssh_signature(to_sign(b"m", "n")))
    assert answer(relabelled, namespace="seal") == "bad_signature"


def test_no_byte_can_be_changed_cut_or_added(token):
    begin, *body, end = token.signature(b"m", namespace="n")["armored"].splitlines()
    blob = base64.b64decode("".join(body))
    damaged = [blob + b"\0"]
    for at in range(len(blob)):
        damaged += [blob[:at], blob[:at] + bytes([blob[at] ^ 1]) + blob[at + 1 :]]
    answers = {answer(f"{begin}\n{base64.b64encode(each).decode()}\n{end}") for each in damaged}
    assert answers == {"bad_signature"}


@pytest.mark.parametrize("text", ["", "é", "-----BEGIN SSH SIGNATURE-----END SSH SIGNATURE-----"])
def test_other_text_is_a_bad_signature(text):
    assert answer(text) == "bad_signature"


@pytest.mark.parametrize(
    ("bits", "algorithm", "digest", "accepted"),
    [
        (2048, b"rsa-sha2-256", hashes.SHA256(), True),
        (2048, b"ssh-rsa", hashes.SHA1(), False),
        (1024, b"rsa-sha2-512", hashes.SHA512(), False),
    ],
)
def test_rsa_needs_sha2_and_2048_bits(bits, algorithm, digest, accepted):
    key = rsa.generate_private_key(65537, bits)
    line = key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()
    raw = key.sign(to_sign(b"m", "n"), padding.PKCS1v15(), digest)
    text = armored(base64.b64decode(line.split()[1]), "n", wire(algorithm, raw))
    assert answer(text) == (line if accepted else "bad_signature")
