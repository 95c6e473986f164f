"""The export's verifier on its own: which key signed, and whose it is at a given time."""

import base64
import hashlib
import time

import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from langgraph_evidence.signing import sign_bytes
from langgraph_evidence.verify import standalone as verifier
from langgraph_evidence.verify.standalone import RECEIPTS, Fault, Signer, WrongUse
from tests.support.authenticators import (
    ORIGIN,
    PRESENT,
    RELYING_PARTY,
    Passkey,
    SecurityKey,
    armored,
    to_sign,
    wire,
)
from tests.support.keys import Key

KEY, OTHER, PASSKEY = "ssh-ed25519 AAAA", "ssh-ed25519 BBBB", "passkey id spki"
SITE = hashlib.sha256(RELYING_PARTY.encode()).digest(), ORIGIN


def day(number):
    return f"2030-01-{number:02}T00:00:00.000000Z"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "keys").write_text(text)
        return verifier.read_keys(tmp_path / "keys")

    return read


def days(*yours, person="lead", signer=None):
    """The days from the 1st to the 5th on which your files let this person sign."""
    signer = signer or Signer(KEY)
    return [n for n in range(1, 6) if verifier.trusted(yours, person, signer, day(n))]


ALWAYS = [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("line", "valid"),
    [
        (f"lead {KEY} a comment", ALWAYS),
        (f'"deputy,lead" {KEY}', ALWAYS),
        (f"Xlead {KEY}\nlead {OTHER}", []),
        (f"  # lead {KEY}", []),
        (f'lead valid-after="20300102Z",VALID-BEFORE="203001040000Z" {KEY}', [2, 3]),
        (f'lead valid-before="20300102Z" {KEY}\nlead valid-after="20300104Z" {KEY}', [1, 2, 4, 5]),
        (f'lead valid-before="20300102Z" {KEY}\nlead {OTHER}', [1]),
        (f'lead namespaces="git,langgraph-*" {KEY}', ALWAYS),
        (f'lead namespaces="*,!{RECEIPTS}" {KEY}', []),
        (f'lead namespaces="git" {KEY}', []),
        (f"lead cert-authority {KEY}", []),
    ],
)
def test_allowed_signers_is_read_as_openssh_reads_it(read, line, valid):
    assert days(read(line)) == valid


@pytest.mark.skipif(not hasattr(time, "tzset"), reason="the zone cannot be set here")
def test_a_time_without_a_z_is_local(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EAST-2")
        time.tzset()
        try:
            found = [verifier.ssh_time(text, "") for text in ("2030010202", "20300102z")]
            found.append(verifier.later("2030-01-02T01:00:00+01:00", 0))
        finally:
            patch.undo()
            time.tzset()
    assert found == [day(2)] * 3


def test_a_key_ends_at_its_earliest_revocation_in_any_file(read):
    def revoking(key, at, person="lead"):
        return read(f'[approvers.{person}]\nrevoked = [{{ key = "{key} old", at = {day(at)} }}]')

    plain = read(f'approvers.lead.keys = ["{KEY} a comment"]')
    assert days(plain) == days(plain, revoking(OTHER, 1)) == ALWAYS
    assert days(read(f'approvers.lead.keys = ["{KEY}"]\nended = ["{KEY}"]')) == ALWAYS
    assert days(plain, person="deputy") == days(revoking(OTHER, 5)) == []
    assert days(revoking(KEY, 3)) == days(plain, revoking(KEY, 3, "deputy")) == [1, 2]
    assert days(plain, read(f'lead valid-before="20300103Z" {KEY}')) == [1, 2]
    assert not verifier.holds_key(revoking(KEY, 3), "lead", Signer(KEY), day(3))


@pytest.mark.parametrize(
    ("touch_only", "signer", "counts"),
    [
        (False, Signer(KEY, 5), True),
        (False, Signer(KEY, 1), False),
        (False, Signer(KEY, 4), False),
        (True, Signer(KEY, 1), True),
        (True, Signer(KEY, 4), False),
        (True, Signer(PASSKEY, 0x1D, SITE), True),
        (True, Signer(PASSKEY, 1, SITE), False),
        (True, Signer("passkey id other", 5, SITE), False),
        (True, Signer(PASSKEY, 5, (b"another party", ORIGIN)), False),
        (True, Signer(PASSKEY, 5, (SITE[0], "https://other.example")), False),
    ],
)
def test_a_signer_is_present_verified_and_on_the_policys_site(read, touch_only, signer, counts):
    person = f'[approvers.lead]\nkeys = ["{KEY}"]\npasskeys = ["{PASSKEY} phone"]\n'
    person += "touch_only = true\n" * touch_only
    site = f'relying_party = "{RELYING_PARTY.upper()}"\norigins = ["{ORIGIN.upper()}:443/"]'
    assert days(read(f"{person}[passkeys]\n{site}"), signer=signer) == ALWAYS * counts
    assert days(read(person), signer=signer) == ALWAYS * (counts and not signer.site)


RULE = '[[rules]]\nname = "r"\naction = "*"\n'
HALT = f'{RULE}band = "halt"\nroles = ["a"]\n'


@pytest.mark.parametrize(
    "text",
    [
        "lead",
        "[[rules",
        RULE,
        f'{RULE}band = "halt"',
        f'{RULE}band = "review"',
        f'{RULE}band = "maybe"\nroles = ["a"]',
        f'{RULE}band = "halt"\nroles = "a"',
        '[[rules]]\nname = "r"\naction = 1\nband = "act"',
        f"{HALT}quorom = 2",
        f"{HALT}quorum = 0",
        f"{HALT}quorum = 1.5",
        f'{HALT}expires = "1h and more"',
        f"{HALT}when.amount.about = 1",
        f"{HALT}when.eq = 1",
        f"observe = 1\n{HALT}",
        f'{HALT}[enrolment]\nroles = "a"\ngrants = []',
        f'{HALT}escalate = {{ after = "1h", roles = "b" }}',
        f'{HALT}editable = "a"',
        *(f"{HALT}limits = [{{ {terms} }}]" for terms in ("max = 0", "max = 1, most = 1")),
        *(f"{HALT}limits = [{{ max = 1, {terms} }}]" for terms in ('per = "a"', 'sum = "a.*"')),
        f'[approvers.lead]\nrevoked = [{{ key = "{KEY}", at = 2030-01-01T00:00:00 }}]',
    ],
)
def test_a_slip_in_your_file_is_wrong_use(read, text):
    with pytest.raises(WrongUse, match="is no policy"):
        read(text)


def test_a_policy_needs_no_approver_and_a_rule_may_have_every_key(read):
    more = 'remind = "1s"\nescalate = { after = "1s", roles = ["b"] }\non_expiry = "deny"\n'
    more += "limits = []\neditable = []"
    [rule] = read(f'{HALT}quorum = 2\nexpires = "1s"\nwhen.a.eq = 1\n{more}')["rules"]
    assert (rule["quorum"], rule["expires"], rule["when"]) == (2, 1, {"a": {"eq": 1}})


def test_a_file_that_is_not_text_is_wrong_use(tmp_path):
    (tmp_path / "keys").write_bytes(b"\xff")
    with pytest.raises(WrongUse, match="not UTF-8"):
        verifier.read_keys(tmp_path / "keys")


def test_a_rule_is_read_into_the_form_that_a_request_records(read):
    more = 'expires = "1w 1d 1h 1m 1s"\nwhen = { "a.b" = { ne = 1, in = [2] }, c.d.gte = 3 }\n'
    policy = read(
        f'approvers.lead.roles = ["b", "a"]\napprovers.other = {{}}\n{HALT}{more}'
        f'{RULE}band = "review"\n{RULE}band = "deny"'
    )
    plain = {"name": "r", "action": "*", "when": {}, "roles": [], "quorum": 1, "expires": None}
    when = {"a.b": {"ne": 1, "in": [2]}, "c.d": {"gte": 3}}
    assert policy["personal"] == []
    assert policy["rules"] == [
        plain | {"band": "halt", "roles": ["a"], "expires": 694_861, "when": when},
        plain | {"band": "review", "roles": ["a", "b"]},
        plain | {"band": "deny"},
    ]


@pytest.fixture(scope="session")
def rsa_keys():
    return {size: rsa.generate_private_key(65537, size) for size in (1024, 2048)}


def by_rsa(private, algorithm, hashing):
    line = private.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
    raw = private.sign(to_sign(b"statement", RECEIPTS), padding.PKCS1v15(), hashing)
    return armored(base64.b64decode(line.split()[1]), RECEIPTS, wire(algorithm, raw))


def assert_signs_only_the_statement(signature, key):
    assert verifier.ssh_signer(signature, "statement", RECEIPTS).key == key
    with pytest.raises(Fault, match="does not match"):
        verifier.ssh_signer(signature, "another", RECEIPTS)
    with pytest.raises(Fault, match="another purpose"):
        verifier.ssh_signer(signature, "statement", verifier.SEALS)


@pytest.mark.parametrize("curve", [None, ec.SECP256R1, ec.SECP384R1, ec.SECP521R1])
def test_each_kind_of_key_file_signs_one_text_for_one_purpose(tmp_path, curve):
    key = Key.create(tmp_path / "key", curve and ec.generate_private_key(curve()))
    assert_signs_only_the_statement(sign_bytes(b"statement", key, RECEIPTS), key.public)


def test_an_rsa_key_signs_with_either_hash_and_has_2048_bits(rsa_keys):
    line = rsa_keys[2048].public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()
    for name, hashing in ((b"rsa-sha2-256", hashes.SHA256()), (b"rsa-sha2-512", hashes.SHA512())):
        assert_signs_only_the_statement(by_rsa(rsa_keys[2048], name, hashing), line)
        with pytest.raises(Fault, match="too short"):
            verifier.ssh_signer(by_rsa(rsa_keys[1024], name, hashing), "statement", RECEIPTS)


def test_an_rsa_passkey_signs_with_sha256(rsa_keys):
    public = (
        rsa_keys[2048].public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    )
    raw = rsa_keys[2048].sign(b"data", padding.PKCS1v15(), hashes.SHA256())
    key = f"passkey id {base64.urlsafe_b64encode(public).decode()}"
    assert verifier.check_signature(key, raw, b"data") is None


@pytest.mark.parametrize("algorithm", ["ed25519", "ecdsa"])
def test_a_security_key_reports_its_flags(algorithm):
    signature = (token := SecurityKey(algorithm)).signature(b"statement", flags=PRESENT)
    assert_signs_only_the_statement(signature["armored"], token.public)
    assert verifier.receipt_signer(signature, "statement") == Signer(token.public, PRESENT)


def test_an_ssh_signature_has_exactly_the_parts_of_its_format():
    token, purpose = SecurityKey(), RECEIPTS.encode()
    data = b"SSHSIG" + wire(purpose, b"", b"sha256", hashlib.sha256(b"statement").digest())

    def signer(version=b"\1", reserved=b"", rest=b"", stray=""):
        parts = wire(token.blob, purpose, reserved, b"sha256", token.ssh_signature(data))
        body = base64.b64encode(b"SSHSIG\0\0\0" + version + parts + rest).decode()
        return verifier.ssh_signer(f"-----A-----{stray}{body}-----Z-----", "statement", RECEIPTS)

    assert signer().key == token.public
    for fault in ({"version": b"\2"}, {"reserved": b"x"}, {"rest": b"x"}):
        with pytest.raises(Fault, match="not an SSH signature"):
            signer(**fault)
    with pytest.raises(ValueError, match="base64"):
        signer(stray="!")


def test_a_passkey_signs_its_flags_and_site_outside_any_frame(keys):
    signature = (passkey := Passkey()).signature(b"statement", flags=PRESENT)
    assert verifier.receipt_signer(signature, "statement") == Signer(passkey.public, PRESENT, SITE)
    for forged, message in [
        (signature | {"key": Passkey().public}, "does not match"),
        (signature | {"key": keys.lead.public}, "no passkey"),
        (passkey.signature(b"another"), "something else"),
        (passkey.signature(b"statement", type="webauthn.create"), "no assertion"),
        (passkey.signature(b"statement", crossOrigin=True), "in a frame"),
        (passkey.signature(b"statement", topOrigin="https://other.example"), "in a frame"),
        (passkey.signature(b"statement", flags=0x15), "backup flags"),
    ]:
        with pytest.raises(Fault, match=message):
            verifier.receipt_signer(forged, "statement")
    commented = signature | {"key": f"{passkey.public} laptop"}
    assert verifier.receipt_signer(commented, "statement").key == passkey.public
    with pytest.raises(ValueError, match="base64"):
        verifier.receipt_signer(
            signature | {"signature": f"!!!!{signature['signature']}"}, "statement"
        )
