import copy
import json

import pytest

from langgraph_evidence import ReceiptRefused
from langgraph_evidence.approval.receipt import Receipt, Signed, looks_like_receipt
from langgraph_evidence.record.canonical import canonical, salted
from tests.approval.samples import a_payload, enrolling
from tests.support.authenticators import PRESENT, SecurityKey

TOKEN = SecurityKey()
POLICY = enrolling(TOKEN.public)
RECEIPT = TOKEN.sign(a_payload(), reason="Matches the return.")
PLACES = [(name,) for name in RECEIPT] + [
    (name, key) for name in ("statement", "reason", "signature") for key in RECEIPT[name]
]


def changed(place, value):
    receipt = copy.deepcopy(RECEIPT)
    (receipt[place[0]] if len(place) == 2 else receipt)[place[-1]] = value
    return receipt


def refusal(value):
    with pytest.raises(ReceiptRefused) as raised:
        Receipt.parse(value).check(POLICY)
    return raised.value


def test_a_receipt_reads_the_same_as_an_object_and_as_text():
    receipt = Receipt.parse(RECEIPT)
    assert receipt == Receipt.parse(json.dumps(RECEIPT, indent=2))
    assert receipt.model_dump(mode="json") == RECEIPT
    assert receipt.statement.text == canonical(RECEIPT["statement"])
    assert receipt.statement.reason == salted(receipt.reason.salt, '"Matches the return."')
    assert looks_like_receipt(RECEIPT)


def test_what_a_row_keeps_verifies_without_the_reason():
    kept = Receipt.parse(RECEIPT).model_dump_json(include={"statement", "signature"})
    assert "Matches" not in kept
    assert POLICY.holder(Signed.model_validate_json(kept).check(POLICY)) == "lead"


def test_touch_only_waives_verification_for_that_approver_alone():
    touched = TOKEN.sign(a_payload(), flags=PRESENT)
    assert (
        Receipt.parse(touched).check(enrolling(TOKEN.public, "touch_only = true")) == TOKEN.public
    )
    with pytest.raises(ReceiptRefused, match="user_not_verified"):
        Receipt.parse(touched).check(enrolling(TOKEN.public, "[approvers.b]\ntouch_only = true"))


@pytest.mark.parametrize(
    ("place", "value"),
    [
        (("statement", "request"), "0" * 32),
        (("statement", "digest"), "0" * 64),
        (("statement", "verdict"), "reject"),
        (("statement", "time"), "2020-01-01T00:00:00.000000Z"),
        (("reason", "text"), "Another reason."),
        (("reason", "salt"), "0" * 32),
    ],
)
def test_an_altered_receipt_is_a_bad_signature(place, value):
    assert refusal(changed(place, value)).code == "bad_signature"


@pytest.mark.parametrize(
    "value",
    [
        *(True, None, "yes", "\ud800", b"\xff", {"approved": True}, [RECEIPT]),
        json.dumps({name: part for name, part in RECEIPT.items() if name != "type"}),
        json.dumps(RECEIPT) + " " * 256_000,
        "[" * 100_000,
        RECEIPT | dict.fromkeys(range(1000)),
        changed(("statement", "v"), 2),
        changed(("statement", "time"), "2026-13-01T00:00:00.000000Z"),
        changed(("statement", "time"), "2026-01-01T00:00:00Z"),
        changed(("statement", "request"), "0" * 32 + "\n"),
        changed(("reason", "text"), " \n"),
        changed(("reason", "text"), "x" * 10_001),
        changed(("signature", "armored"), "x" * 8_193),
    ],
    ids=lambda value: type(value).__name__,
)
def test_anything_else_is_not_a_receipt(value):
    assert refusal(value).code == "not_a_receipt"


@pytest.mark.parametrize("place", [*PLACES, ("private",), ("reason", "private")], ids=".".join)
def test_a_refusal_never_quotes_the_receipt(place):
    cycle = []
    cycle.append(cycle)
    for value in "private", "private\ud800", {"private": 1}, b"private", None, 1.5, cycle:
        refused = refusal(changed(place, value))
        assert refused.code in ("not_a_receipt", "bad_signature")
        assert "private" not in str(refused)
