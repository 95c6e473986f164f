"""SSHSIG, the format of `ssh-keygen -Y sign` (OpenSSH's PROTOCOL.sshsig and PROTOCOL.u2f).

Stricter than `ssh-keygen -Y verify`, which ignores whether a security key was touched and its user
verified. Certificates, SHA-1 and short RSA keys are refused.
"""

from __future__ import annotations

import base64
import hashlib
import textwrap
from collections.abc import Container
from dataclasses import dataclass

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric.utils import encode_dss_signature

from langgraph_evidence.approval import keys
from langgraph_evidence.errors import ReceiptRefused

KEY_TYPES = (
    "ssh-ed25519",
    "ecdsa-sha2-nistp256",
    "ecdsa-sha2-nistp384",
    "ecdsa-sha2-nistp521",
    "ssh-rsa",
    "sk-ssh-ed25519@openssh.com",
    "sk-ecdsa-sha2-nistp256@openssh.com",
)
_RSA_HASHES = {b"rsa-sha2-256": hashes.SHA256(), b"rsa-sha2-512": hashes.SHA512()}
_MAGIC = b"SSHSIG"
_PREAMBLE = _MAGIC + (1).to_bytes(4)
_BEGIN, _END = "-----BEGIN SSH SIGNATURE-----", "-----END SSH SIGNATURE-----"


def strings(*parts: bytes) -> bytes:
    """Each part after its length (RFC 4251, 5)."""
    return b"".join(len(part).to_bytes(4) + part for part in parts)


def split(data: bytes, count: int, tail: int = 0) -> list[bytes]:
    """Exactly `count` strings. Exactly `tail` more bytes must follow them."""
    parts, start = [], 0
    for _ in range(count):
        end = start + 4 + int.from_bytes(data[start : start + 4])
        parts.append(data[start + 4 : end])
        start = end
    if start + tail != len(data):
        raise ValueError("its length is wrong")
    return parts


@dataclass(frozen=True)
class SshKey:
    kind: str
    blob: bytes
    public: keys.PublicKey
    application: bytes | None
    """Set for a security key (`sk-`), which signs it along with the message."""

    @classmethod
    def parse(cls, line: str) -> SshKey:
        """Read a line of a `.pub` file. The ValueError never quotes it."""
        kind, body, *_ = [*line.split(), "", ""]
        if kind not in KEY_TYPES:
            raise ValueError(
                "not a supported public key; use the line in the .pub file of an Ed25519, ECDSA, "
                "RSA or sk- key, not a path or a certificate"
            )
        try:
            blob = base64.b64decode(body, validate=True)
            public = serialization.load_ssh_public_key(f"{kind} {body}".encode())
        except (ValueError, NotImplementedError, UnsupportedAlgorithm):
            raise ValueError("the key is damaged or cut short; copy its line again") from None
        application = None
        if kind.startswith("sk-"):
            application = split(blob, 4 if "ecdsa" in kind else 3)[-1]
        return cls(kind, blob, keys.accepted(public), application)

    @classmethod
    def from_blob(cls, blob: bytes) -> SshKey:
        kind = blob[4 : 4 + int.from_bytes(blob[:4])].decode("ascii", "replace")
        return cls.parse(f"{kind} {base64.b64encode(blob).decode()}")

    @property
    def line(self) -> str:
        """Type and key, without a comment: the name under which a policy knows the key."""
        return f"{self.kind} {base64.b64encode(self.blob).decode()}"


def signed_data(message: bytes, namespace: str, hash_name: bytes = b"sha512") -> bytes:
    """What the key signs. The namespace keeps a signature from serving another purpose."""
    digest = hashlib.new(hash_name.decode(), message).digest()
    return _MAGIC + strings(namespace.encode(), b"", hash_name, digest)


def armor(key_blob: bytes, namespace: str, signature: bytes) -> str:
    """The text of a signature over `signed_data(message, namespace)`."""
    blob = _PREAMBLE + strings(key_blob, namespace.encode(), b"", b"sha512", signature)
    return "\n".join([_BEGIN, *textwrap.wrap(base64.b64encode(blob).decode(), 70), _END, ""])


def verify(armored: str, message: bytes, namespace: str, touch_only: Container[str] = ()) -> str:
    """The line of the key that signed `message`. Whether to trust that key is for the caller.

    A security key must report a touch and, unless its line is in `touch_only`, a PIN or biometric.
    """
    try:
        key, flags = _check(_unarmor(armored), message, namespace)
    except ValueError as error:
        raise ReceiptRefused("bad_signature", f"the SSH signature is not valid: {error}") from None
    if flags is not None and not flags & keys.USER_PRESENT:
        raise ReceiptRefused("user_not_verified", "the security key signed without a touch")
    if flags is not None and not flags & keys.USER_VERIFIED and key.line not in touch_only:
        raise ReceiptRefused(
            "user_not_verified",
            "the security key asked for no PIN or biometric; use a key made with "
            "`ssh-keygen -O verify-required`, or give its approver `touch_only = true`",
        )
    return key.line


def _unarmor(armored: str) -> bytes:
    text = armored.strip()
    if not (text.isascii() and text.startswith(_BEGIN) and text.endswith(_END)):
        raise ValueError("it is not an armored SSHSIG")
    blob = base64.b64decode("".join(text[len(_BEGIN) : -len(_END)].split()), validate=True)
    if not blob.startswith(_PREAMBLE):
        raise ValueError("it is not SSHSIG version 1")
    return blob.removeprefix(_PREAMBLE)


def _check(body: bytes, message: bytes, namespace: str) -> tuple[SshKey, int | None]:
    """The key that signed and, for a security key, its flags."""
    key_blob, signed_for, reserved, hash_name, signature = split(body, 5)
    if signed_for != namespace.encode():
        raise ValueError(f"it was not made for the namespace {namespace}")
    if reserved or hash_name not in (b"sha256", b"sha512"):
        raise ValueError("it uses an unknown hash or a reserved field")
    key = SshKey.from_blob(key_blob)
    data, flags = signed_data(message, namespace, hash_name), None
    if key.application is None:
        algorithm, raw = split(signature, 2)
    else:
        algorithm, raw = split(signature, 2, tail=5)  # One byte of flags and a counter.
        flags = signature[-5]
        data = _sha256(key.application) + signature[-5:] + _sha256(data)
    if algorithm not in (_RSA_HASHES if key.kind == "ssh-rsa" else [key.kind.encode()]):
        raise ValueError("its algorithm is SHA-1 or does not fit its key")
    if "ecdsa" in key.kind:
        r, s = (int.from_bytes(part, signed=True) for part in split(raw, 2))
        if r <= 0 or s <= 0:
            raise ValueError("it is malformed")
        raw = encode_dss_signature(r, s)
    if not keys.verifies(key.public, raw, data, _RSA_HASHES.get(algorithm)):
        raise ValueError("it does not match what was signed")
    return key, flags


def _sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
