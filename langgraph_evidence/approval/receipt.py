"""The receipt: a statement, the reason behind it, and a signature over the statement.

A statement holds no user content, so its signature still verifies after an erasure. A refusal
from this module never quotes the receipt, as rows keep refusals.
"""

from __future__ import annotations

import hashlib
from datetime import datetime
from functools import lru_cache
from typing import Annotated, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    StrictBool,
    StrictFloat,
    StrictInt,
    StrictStr,
    ValidationError,
    field_validator,
    model_serializer,
)

from langgraph_evidence.approval import sshsig, webauthn
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.request import MAX_PATH
from langgraph_evidence.approval.rule import without_defaults
from langgraph_evidence.errors import EvidenceError, ReceiptRefused
from langgraph_evidence.record.canonical import Json, canonical, new_id, salted, timestamp

RECEIPT_TYPE = "gated_receipt"
NAMESPACE = "langgraph-evidence-receipt"
MAX_REASON = 10_000  # Characters, like the two below.
MAX_PART = 8_192  # Each part of a signature.
MAX_TEXT = 256_000  # A receipt as JSON text.
MAX_KEYS = 8  # In each of its objects.
MAX_CHANGES, MAX_VALUE = 100, 100_000  # The fields of a correction, and the characters of each.

Verdict = Literal["approve", "reject", "request_changes"]
_Hex32 = Annotated[str, Field(strict=True, pattern=r"^[0-9a-f]{32}$")]
_Hex64 = Annotated[str, Field(strict=True, pattern=r"^[0-9a-f]{64}$")]
_Part = Annotated[str, Field(strict=True, max_length=MAX_PART)]


class _Document(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)


class Reason(_Document):
    text: Annotated[str, Field(strict=True, max_length=MAX_REASON, pattern=r"\S")]
    salt: _Hex32

    @classmethod
    def new(cls, text: str) -> Reason:
        try:
            return cls(text=text, salt=new_id())
        except ValidationError:
            raise EvidenceError(
                f"give a reason: valid text that is not blank, of up to {MAX_REASON:,} characters"
            ) from None

    @property
    def digest(self) -> str:
        return salted(self.salt, canonical(self.text))


class Statement(_Document):
    """What is signed."""

    v: Literal[1] = 1
    request: _Hex32
    digest: _Hex64
    verdict: Verdict
    time: Annotated[str, Field(strict=True, max_length=27)]
    """By the signer's clock."""
    reason: _Hex64

    @field_validator("time")
    @classmethod
    def _is_timestamp(cls, time: str) -> str:
        if not time.endswith("Z") or timestamp(datetime.fromisoformat(time)) != time:
            raise ValueError("not a UTC time with microseconds")
        return time

    @property
    def text(self) -> str:
        """The signed bytes, as text."""
        return canonical(self.model_dump(mode="json"))

    @property
    def challenge(self) -> bytes:
        """What a passkey is asked to sign."""
        return hashlib.sha256(self.text.encode()).digest()


class SshSignature(_Document):
    format: Literal["sshsig"] = "sshsig"
    armored: _Part


class PasskeySignature(_Document):
    """An assertion. Its three binary parts are base64url."""

    format: Literal["webauthn"] = "webauthn"
    key: _Part
    authenticator_data: _Part
    client_data_json: _Part
    signature: _Part


class Signed(_Document):
    """What a row keeps of a receipt."""

    statement: Statement
    signature: Annotated[SshSignature | PasskeySignature, Field(discriminator="format")]

    def check(self, policy: Policy) -> str:
        """The key that signed the statement. `Policy.holder` says whose it is, if anyone's."""
        return _signing_key(self.statement, self.signature, policy.passkeys, policy.touch_only)


@lru_cache(64)  # A request's receipts are counted again for each of its later rows.
def _signing_key(
    statement: Statement,
    proof: SshSignature | PasskeySignature,
    site: webauthn.Site | None,
    touch_only: frozenset[str],
) -> str:
    if isinstance(proof, SshSignature):
        return sshsig.verify(proof.armored, statement.text.encode(), NAMESPACE, touch_only)
    if site is None:
        raise ReceiptRefused(
            "not_authorized", "a passkey signed, but the policy has no [passkeys] table"
        )
    try:
        parts = {
            name: webauthn.decode(getattr(proof, name))
            for name in ("authenticator_data", "client_data_json", "signature")
        }
    except ValueError:
        raise ReceiptRefused("bad_signature", "the assertion is not base64url") from None
    return webauthn.verify(proof.key, statement.challenge, site, **parts)


class Change(_Document):
    """A new value for one leaf of the action."""

    path: Annotated[tuple[StrictStr | StrictInt, ...], Field(max_length=MAX_PATH)]
    value: Annotated[StrictStr, Field(max_length=MAX_VALUE)] | StrictBool | StrictInt | StrictFloat
    salt: _Hex32


class Edit(_Document):
    """What turns the request with this digest into the one that the statement names."""

    digest: _Hex64
    changes: Annotated[tuple[Change, ...], Field(min_length=1, max_length=MAX_CHANGES)]


class Receipt(Signed):
    type: Literal["gated_receipt"] = "gated_receipt"
    reason: Reason
    edit: Edit | None = None

    @model_serializer(mode="wrap")
    def _plain_form(self, dump: SerializerFunctionWrapHandler) -> Json:
        return without_defaults(dump(self), edit=None)

    @classmethod
    def parse(cls, value: object) -> Receipt:
        """Read a receipt or its JSON text. This checks its shape and reason, not its signature."""
        if isinstance(value, str | bytes) and len(value) > MAX_TEXT:
            raise _not_a_receipt(f"it is longer than {MAX_TEXT:,} characters")
        if isinstance(value, dict) and (
            len(value) > MAX_KEYS
            or any(isinstance(part, dict) and len(part) > MAX_KEYS for part in value.values())
        ):
            raise _not_a_receipt("it has too many fields")
        try:
            if isinstance(value, str | bytes):
                receipt = cls.model_validate_json(value)
            elif looks_like_receipt(value):
                receipt = cls.model_validate(value)
            else:
                raise _not_a_receipt(_UNTYPED)
        except ValidationError as error:
            raise _not_a_receipt(_fault(error)) from None
        if "type" not in receipt.model_fields_set:
            raise _not_a_receipt(_UNTYPED)
        if receipt.edit and receipt.statement.verdict != "approve":
            raise _not_a_receipt("only an approval can carry a correction")
        if receipt.reason.digest != receipt.statement.reason:
            raise ReceiptRefused("bad_signature", "the reason is not the one that was signed")
        return receipt


def looks_like_receipt(value: object) -> bool:
    kind = value.get("type") if isinstance(value, dict) else None
    return isinstance(kind, str) and kind == RECEIPT_TYPE


_UNTYPED = f'it is not a JSON object with "type": "{RECEIPT_TYPE}"'
_FIELDS = {
    name
    for model in (Receipt, Reason, Statement, SshSignature, PasskeySignature, Edit, Change)
    for name in model.model_fields
}
_FAULTS = {
    "missing": "is missing",
    "extra_forbidden": "has an unknown field",
    "string_too_long": "is too long",
}


def _fault(error: ValidationError) -> str:
    """Only our own field names: pydantic's messages and locations can quote the input."""
    first = error.errors(include_input=False)[0]
    if not first["loc"] or first["loc"] == ("type",):
        return _UNTYPED
    steps = first["loc"][:-1] if first["type"] == "extra_forbidden" else first["loc"]
    place = ".".join(str(step) for step in steps if step in _FIELDS)
    return f"{place or 'it'} {_FAULTS.get(first['type'], 'is malformed')}"


def _not_a_receipt(cause: str) -> ReceiptRefused:
    return ReceiptRefused(
        "not_a_receipt", f"the answer is not a signed receipt ({cause}); make one with `sign`"
    )
