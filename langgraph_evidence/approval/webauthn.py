"""Checking a passkey's assertion (WebAuthn Level 3, section 7.2).

User verification is required, and an assertion made inside another site's frame is refused. The
signature counter is not checked: synced passkeys leave it at zero, and a statement passes once.
"""

from __future__ import annotations

import base64
import hashlib
from dataclasses import dataclass
from functools import lru_cache

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from pydantic import BaseModel, Field, ValidationError

from langgraph_evidence.approval import keys
from langgraph_evidence.errors import EvidenceError, ReceiptRefused

PREFIX = "passkey"
MAX_CREDENTIAL_ID = 1023
_BACKUP_ELIGIBLE, _BACKED_UP = 0x08, 0x10


class Site(BaseModel, frozen=True, extra="forbid"):
    """The policy's `[passkeys]` table: where approvers sign."""

    relying_party: str
    origins: tuple[str, ...]


class _ClientData(BaseModel, strict=True):
    type: str
    challenge: str
    origin: str
    cross_origin: bool = Field(False, alias="crossOrigin")
    top_origin: str | None = Field(None, alias="topOrigin")


def encode(data: bytes) -> str:
    """Base64url without padding, as WebAuthn writes bytes."""
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def decode(text: str) -> bytes:
    return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)


@dataclass(frozen=True)
class Passkey:
    credential_id: bytes
    public: keys.PublicKey

    @classmethod
    @lru_cache(256)
    def parse(cls, line: str) -> Passkey:
        """Read `passkey CREDENTIAL_ID PUBLIC_KEY [comment]`. The ValueError never quotes it."""
        prefix, credential, body, *_ = [*line.split(), "", "", ""]
        if prefix != PREFIX:
            raise ValueError(f"not a passkey line, which reads '{PREFIX} CREDENTIAL_ID PUBLIC_KEY'")
        try:
            credential_id = decode(credential)
            public = serialization.load_der_public_key(decode(body))
        except (ValueError, UnsupportedAlgorithm):
            raise ValueError("the passkey is damaged or cut short; copy its line again") from None
        if not 0 < len(credential_id) <= MAX_CREDENTIAL_ID:
            raise ValueError(f"a credential id has 1 to {MAX_CREDENTIAL_ID} bytes")
        return cls(credential_id, keys.accepted(public))

    @property
    def line(self) -> str:
        """Without a comment: the name under which a policy knows the key."""
        return f"{PREFIX} {encode(self.credential_id)} {encode(keys.spki(self.public))}"


def passkey_line(credential_id: bytes, spki_der: bytes) -> str:
    """The entry for an approver's `passkeys`, from what the browser returns on enrolment."""
    try:
        return Passkey.parse(f"{PREFIX} {encode(credential_id)} {encode(spki_der)}").line
    except ValueError as error:
        raise EvidenceError(f"this passkey cannot be enrolled: {error}") from None


def verify(
    key: str,
    challenge: bytes,
    site: Site,
    *,
    authenticator_data: bytes,
    client_data_json: bytes,
    signature: bytes,
) -> str:
    """The line of the passkey that answered `challenge`. Whether to trust it is for the caller."""
    try:
        passkey = Passkey.parse(key)
        _check_client(client_data_json, challenge, site)
        flags = _flags(authenticator_data, site)
        signed = authenticator_data + hashlib.sha256(client_data_json).digest()
        if not keys.verifies(passkey.public, signature, signed):
            raise ValueError("it does not match what was signed")
    except ValueError as error:
        message = f"the passkey signature is not valid: {error}"
        raise ReceiptRefused("bad_signature", message) from None
    if not (flags & keys.USER_PRESENT and flags & keys.USER_VERIFIED):
        raise ReceiptRefused(
            "user_not_verified",
            "the passkey did not confirm that its user was present and verified; "
            "sign again with a PIN or biometric",
        )
    return passkey.line


def _check_client(client_data_json: bytes, challenge: bytes, site: Site) -> None:
    try:
        client = _ClientData.model_validate_json(client_data_json)
    except ValidationError:
        raise ValueError("its client data cannot be read") from None
    if client.type != "webauthn.get":
        raise ValueError("it is not an assertion")
    if client.challenge != encode(challenge):
        raise ValueError("it answers another challenge")
    if client.origin not in site.origins:
        raise ValueError("it was made at an origin that the policy does not list")
    if client.cross_origin or client.top_origin is not None:
        raise ValueError("it was made inside a frame of another site")


def _flags(authenticator_data: bytes, site: Site) -> int:
    """The data starts with the relying party's hash (32 bytes), flags (1) and a counter (4)."""
    if len(authenticator_data) < 37:
        raise ValueError("its authenticator data is cut short")
    if authenticator_data[:32] != hashlib.sha256(site.relying_party.encode()).digest():
        raise ValueError("it was made for another relying party")
    flags = authenticator_data[32]
    if flags & _BACKED_UP and not flags & _BACKUP_ELIGIBLE:
        raise ValueError("its backup flags contradict each other")
    return flags
