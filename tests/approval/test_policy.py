import base64
import pickle
import re
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from hypothesis import given
from hypothesis import strategies as st

from langgraph_evidence import EvidenceError, Policy
from langgraph_evidence.approval.webauthn import passkey_line
from tests.support.authenticators import PASSKEYS_TABLE, Passkey, SecurityKey, wire
from tests.support.programs import REPOSITORY

LEAD, DEPUTY, OLD, PASSKEY = SecurityKey(), SecurityKey("ecdsa"), SecurityKey(), Passkey()
TEXT = f"""\
personal = ["email"]

{PASSKEYS_TABLE}
[approvers.lead]
name = "Finance lead"
roles = ["finance"]
keys = ["{LEAD.public} lead@example.com", "{OLD.public}"]
passkeys = ["{PASSKEY.public} laptop"]
revoked = [{{ key = "{OLD.public}", at = 2026-01-31T13:00:00+01:00 }}]

[approvers.deputy]
roles = ["finance", "support"]
keys = ["{DEPUTY.public}"]

[[rules]]
name = "small"
action = "refund"
when = {{ amount = {{ gt = 0, lte = 49.99 }} }}
band = "act"

[[rules]]
name = "large"
action = "refund"
band = "halt"
roles = ["finance"]
quorum = 2
expires = "1h30m"
"""


def refusal(tmp_path, text):
    path = tmp_path / "policy.toml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(EvidenceError) as raised:
        Policy.from_file(path)
    assert str(raised.value).startswith(f"{path}: ")
    return str(raised.value)


def test_a_policy_says_who_signs_and_what_halts():
    policy = Policy.from_text(TEXT)
    match = policy.match("refund", {"amount": 50})
    assert (match.band, match.roles, match.quorum, match.expires) == ("halt", ("finance",), 2, 5400)
    assert [one.name for one in policy.approvers.values()] == ["Finance lead", "deputy"]
    assert policy.approvers["lead"].credentials == {PASSKEY.credential_id: PASSKEY.public}
    holders = [policy.holder(key.public) for key in (LEAD, PASSKEY, DEPUTY, SecurityKey())]
    assert holders == ["lead", "lead", "deputy", None]
    assert (policy.personal, policy.warnings) == ({"email"}, ())
    with pytest.raises(TypeError):
        policy.approvers["other"] = policy.approvers["lead"]


@pytest.mark.parametrize(
    ("at", "holder"),
    [(None, None), ("2026-01-31T11:59:59.999999Z", "lead"), ("2026-01-31T12:00:00.000000Z", None)],
)
def test_a_revoked_key_counts_only_for_what_was_filed_earlier(at, holder):
    policy = Policy.from_text(TEXT)
    assert policy.holder(OLD.public, at) == holder
    assert Policy.from_document(policy.document).holder(OLD.public, at) == holder


def test_the_document_is_the_whole_policy_without_key_comments():
    policy = Policy.from_text(TEXT)
    for copy in Policy.from_document(policy.document), pickle.loads(pickle.dumps(policy)):
        assert vars(copy).items() <= vars(policy).items()
        assert copy.digest == policy.digest
    assert "lead@" not in policy.document
    assert Policy.from_text(TEXT.replace("49.99", "50")).digest != policy.digest


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        "# Never paste a PRIVATE KEY here.\n" + TEXT.replace(" = ", "\t=  ").rstrip(),
        TEXT.replace('"1h30m"', '"90 m"').replace('.com"]\n\n', '.COM:443/"]\n\n'),
    ],
    ids=["windows", "layout", "spelling"],
)
def test_how_a_file_is_saved_changes_nothing(tmp_path, saved):
    (tmp_path / "p.toml").write_bytes(saved.encode())
    assert Policy.from_file(tmp_path / "p.toml") == Policy.from_text(TEXT)


MISTAKES = [
    ("quorum", "qourum", "rules #2 ('large').qourum: unknown key; did you mean 'quorum'?"),
    ("[approvers.deputy]", "[aprovers.deputy]", "aprovers: unknown key; did you mean 'approvers'?"),
    ("passkeys =", "passkey =", "approvers.lead.passkey: unknown key; did you mean 'passkeys'?"),
    ("quorum = 2", "personal = []", "belongs at the top of the file"),
    ('["finance"]\nq', '["Finanse"]\nq', "the role 'Finanse'; did you mean 'finance'?"),
    ('["finance"]\nq', '"finance"\nq', "roles: must be a list"),
    ('["finance"]\nq', "[]\nq", "a halt rule must say who signs"),
    ('"halt"', '"hold"', "band: unknown band 'hold'; expected one of: act, deny, halt, review"),
    ('band = "halt"', "", "rules #2 ('large').band: is missing"),
    ('"large"', '"small"', "an earlier rule has this name"),
    ('"refund"', '"refund\u200b"', "'refund\\u200b' has a stray space or an invisible"),
    ("quorum = 2", "quorum = 3", "3 can never be reached; approvers in these roles: 2"),
    ('"]\nquorum = 2', '", "support"]\nquorum = 3', "3 can never be reached"),
    ("quorum = 2", "quorum = 0", "quorum: must be a whole number"),
    ("quorum = 2", "quorum = true", "quorum: must be a whole number"),
    ('"1h30m"', "24", "expires: must be a duration"),
    ('"1h30m"', '"1.5h"', "expires: must be a duration"),
    ('"1h30m"', '"1 month"', "expires: must be a duration"),
    ('"1h30m"', '"0s"', "expires: must be from one second"),
    ("lte =", "lteq =", "when.amount.lteq: unknown operator; did you mean 'lte'?"),
    ("{ gt = 0, lte = 49.99 }", "50", "when.amount: needs an operator"),
    ("{ gt = 0, lte = 49.99 }", "{}", "when.amount: has no condition"),
    ("{ amount", '{ "items[0]"', "such as items.0.price"),
    ("gt = 0", "in = []", "in: is empty"),
    ("gt = 0", 'in = "EUR"', "in: must be a list"),
    ("gt = 0", "eq = 2026-01-01", "eq: must be a number, text in quotes"),
    *(("49.99", typed, "lte: must be a number") for typed in ('"49,99"', '"$50"', "true")),
    *(
        ("49.99", typed, "lte: is not a number that JSON holds exactly")
        for typed in ("nan", "inf", "1e9999999", "9007199254740993", "0.10000000000000000001")
    ),
    ("49.99", "1e" + "9" * 30, "a number is out of range"),
    ("49.99", "49,99", "(at line 21, column"),
    ("quorum = 2", "quorum =\xa02", "look for a no-break space or a curly quote"),
    ("49.99", "0x" + "f" * 900_000, "write its digits in quotes"),
    ("+01:00", "", "revoked #1.at: must be a time with its zone"),
    (DEPUTY.public, LEAD.public, "deputy.keys #1: the same key stands at approvers.lead.keys #1"),
    (DEPUTY.public, OLD.public, "the same key stands at approvers.lead.revoked #1.key"),
    (DEPUTY.public, DEPUTY.public[:-12], "deputy.keys #1: the key is damaged or cut short"),
    (DEPUTY.public, "~/.ssh/id_ed25519.pub", "deputy.keys #1: not a supported public key"),
    (PASSKEY.public, PASSKEY.public[:-8], "lead.passkeys #1: the passkey is damaged"),
    ('party = "', 'party = "https://', "passkeys.relying_party: must be a host name"),
    ("https://approvals", "https://notapprovals", "origins #1: must be on the relying party"),
    ("https://", "http://", "origins #1: must use https"),
    ('name = "Finance lead"', 'touch_only = "false"', "touch_only: must be true or false"),
]


@pytest.mark.parametrize(("old", "new", "said"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_a_mistake_is_an_error_that_names_its_place(tmp_path, old, new, said):
    assert said in refusal(tmp_path, TEXT.replace(old, new))


def test_one_key_in_two_forms_is_not_two_people(tmp_path):
    raw = LEAD.private.public_key()
    spki = raw.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    as_ssh = base64.b64encode(wire(b"ssh-ed25519", raw.public_bytes_raw())).decode()
    for entry in f'keys = ["ssh-ed25519 {as_ssh}"]', f'passkeys = ["{passkey_line(b"1", spki)}"]':
        assert "the same key" in refusal(tmp_path, f"{TEXT}[approvers.third]\n{entry}")


def test_a_short_rsa_key_is_refused(tmp_path):
    key = rsa.generate_private_key(65537, 1024).public_key()
    line = key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()
    assert "has 1024 bits" in refusal(tmp_path, TEXT.replace(DEPUTY.public, line))


@pytest.mark.parametrize("lines", [slice(None), slice(1, -1)], ids=["armored", "bare"])
def test_a_pasted_private_key_is_named_and_never_echoed(tmp_path, keys, lines):
    pasted = Path(keys.lead).read_text().splitlines()[lines]
    message = refusal(tmp_path, TEXT.replace(DEPUTY.public, "\n".join(pasted)))
    assert "line 16: this is a private key" in message
    assert not any(line[:16] in message for line in pasted)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (TEXT.encode("utf-16"), "save it as UTF-8"),
        ("#" * 1_000_001, "at most 1,000,000 characters"),
        ("a = " + "[" * 100_000, "nested deeper"),
        ("a" + ".a" * 400_000 + " = 1", "more than 32 parts"),
        ("[[rules]]\n" * 1_001, "at most 1,000 rules"),
        ('[rules]\nname = "a"', "in double brackets"),
    ],
    ids=["utf-16", "long", "deep", "dotted", "rules", "brackets"],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, text, said):
    assert said in refusal(tmp_path, text)


def test_text_that_is_not_unicode_is_refused():
    with pytest.raises(EvidenceError, match="line 8: this is not valid Unicode"):
        Policy.from_text(TEXT.replace("Finance lead", "\udcff"))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(EvidenceError, match=r"absent\.toml: cannot read the policy"):
        Policy.from_file(tmp_path / "absent.toml")


@given(st.data())
def test_a_value_of_any_type_in_any_place_is_read_or_refused(data):
    found = data.draw(st.sampled_from(list(re.finditer(r"(?m)= (.*)$", TEXT))))
    junk = [
        "1",
        "-1.5",
        "true",
        '""',
        '" "',
        "[]",
        "[1]",
        "[{}]",
        "[[]]",
        "{}",
        "{a={}}",
        "12:00:00",
    ]
    text = TEXT[: found.start(1)] + data.draw(st.sampled_from(junk)) + TEXT[found.end(1) :]
    try:
        policy = Policy.from_text(text)
    except EvidenceError as error:
        message = str(error)
    else:
        assert Policy.from_document(policy.document).warnings == policy.warnings
        return
    assert re.match(r"policy: (personal|passkeys|approvers|rules)", message)


def rules(*pairs):
    return Policy.from_text(
        "".join(
            f'[[rules]]\nname = "r{n}"\naction = "{glob}"\nband = "act"\n'
            + (f"when.v = {{ {tests} }}\n" if tests else "")
            for n, (glob, tests) in enumerate(pairs)
        )
    )


@pytest.mark.parametrize(
    ("first", "second", "dead"),
    [
        (("a", ""), ("a", "lt = 5"), True),
        (("pay*", ""), ("pay_*_now", ""), True),
        (("a", "lte = 100"), ("a", 'gt = 0, lte = "50.00"'), True),
        (("a", 'in = ["x", "y"]'), ("a", 'eq = "x"'), True),
        (("b", ""), ("a", "gt = 50, lt = 10"), True),
        (("b", ""), ("a", 'eq = "x", ne = "x"'), True),
        (("a", "in = [0, 10.5, 20]"), ("a", 'in = ["-0.0", "10.50", 30], lt = 25'), True),
        (("a", "in = [1, 2]"), ("a", "in = [2, 3]"), False),
        (("a", "in = [1, 1.5, 2]"), ("a", "gte = 1, lte = 2"), False),
        (("a", "lt = 5"), ("a", ""), False),
        (("a", "lt = 5"), ("a", "lte = 5"), False),
        (("a", "lte = 5"), ("a", "lt = 6"), False),
        (("a", 'ne = "x"'), ("a", 'ne = "y"'), False),
        (("pay?", ""), ("pay*", ""), False),
        (("b", ""), ("a", "eq = false"), False),
    ],
)
def test_a_rule_that_can_never_match_is_reported(first, second, dead):
    found = rules(first, second).warnings
    assert [text.startswith("rule 'r1' can never match") for text in found] == [True] * dead


TESTS = st.dictionaries(
    st.sampled_from(["eq", "ne", "lt", "lte", "gt", "gte"]), st.integers(0, 3), max_size=2
).map(lambda tests: ", ".join(f"{test} = {operand}" for test, operand in tests.items()))


@given(TESTS.filter(bool), TESTS.filter(bool))
def test_a_rule_is_reported_exactly_when_no_amount_reaches_it(first, second):
    policy = rules(("a", first), ("a", second))
    reached = any(policy.match("a", {"v": n / 2}).name == "r1" for n in range(-2, 9))
    assert reached != any(text.startswith("rule 'r1'") for text in policy.warnings)


def test_revoking_a_needed_key_loads_with_a_warning(tmp_path):
    (tmp_path / "p.toml").write_text(TEXT.replace(f'"{DEPUTY.public}"', ""))
    with pytest.warns(UserWarning, match=r"p\.toml: rule 'large' has a quorum of 2; .* key: 1"):
        assert Policy.from_file(tmp_path / "p.toml").holder(DEPUTY.public) is None


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"halt"', '"act"', "nobody is asked"),
        ('"email"', '"customer.email"', "not a path"),
        (PASSKEYS_TABLE, "", "without a [passkeys] table"),
        (TEXT, "", "every gate denies"),
    ],
    ids=["act", "personal", "passkeys", "empty"],
)
def test_a_setting_that_does_nothing_is_reported(old, new, said):
    [warning] = Policy.from_text(TEXT.replace(old, new)).warnings
    assert said in warning


def test_the_examples_in_the_manual_load_and_decide_as_it_says(tmp_path, monkeypatch):
    page = (REPOSITORY / "docs" / "reference" / "policy.md").read_text(encoding="utf-8")
    page = re.sub(r"ssh-ed25519 AAAA\.\.\.", lambda _: SecurityKey().public, page)
    page = page.replace("passkey CREDENTIAL_ID PUBLIC_KEY", PASSKEY.public)
    first, *others = re.findall(r"(?s)```toml\n(.*?)```", page)
    assert [Policy.from_text(text).warnings for text in (first, *others)] == [()] * 6
    (tmp_path / "policy.toml").write_text(first)
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"(?s)```python\n(.*?)```", page)[1], {})


def test_a_review_rule_without_roles_is_for_everyone(keys):
    policy = Policy.from_text(
        keys.policy_text('[[rules]]\nname = "all"\naction = "*"\nband = "review"')
    )
    assert policy.match("notify", {}).roles == ("finance", "support")
