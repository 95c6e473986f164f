"""A security key and a passkey in software. Their signatures are real, and they can misbehave.

    token = SecurityKey()                    # keys = ["<token.public>"]
    token.sign(payload, flags=PRESENT)       # a receipt: touched, but no PIN
    passkey = Passkey()                      # passkeys = ["<passkey.public>"], and PASSKEYS_TABLE
    passkey.sign(payload, verdict="reject", origin="https://other.example")

They build their bytes without the package's own encoders, so that they check them.
"""

import base64
import hashlib
import json
import secrets
import struct

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from langgraph_evidence.approval.receipt import NAMESPACE, Reason, Statement
from langgraph_evidence.approval.request import Request
from langgraph_evidence.approval.webauthn import passkey_line
from langgraph_evidence.record.canonical import timestamp

PRESENT, VERIFIED = 0x01, 0x04
RELYING_PARTY, ORIGIN = "approvals.example.com", "https://approvals.example.com"
PASSKEYS_TABLE = f'[passkeys]\nrelying_party = "{RELYING_PARTY}"\norigins = ["{ORIGIN}"]\n'


def wire(*parts):
    return b"".join(struct.pack(">I", len(part)) + part for part in parts)


def to_sign(message, namespace):
    return b"SSHSIG" + wire(namespace.encode(), b"", b"sha512", hashlib.sha512(message).digest())


def armored(key_blob, namespace, signature):
    blob = b"SSHSIG\0\0\0\1" + wire(key_blob, namespace.encode(), b"", b"sha512", signature)
    body = base64.encodebytes(blob).decode()
    return f"-----BEGIN SSH SIGNATURE-----\n{body}-----END SSH SIGNATURE-----\n"


class _Authenticator:
    def sign(self, payload, *, verdict="approve", reason="Checked.", **options):
        """A receipt for an interrupt payload. `options` go to `signature`."""
        request, why = Request.from_payload(payload), Reason.new(reason)
        statement = Statement(
            request=request.id,
            digest=request.digest,
            verdict=verdict,
            time=timestamp(),
            reason=why.digest,
        )
        return {
            "type": "gated_receipt",
            "statement": statement.model_dump(mode="json"),
            "reason": why.model_dump(mode="json"),
            "signature": self.signature(statement.text.encode(), **options),
        }


class SecurityKey(_Authenticator):
    """An `sk-` SSH key: `ed25519` or `ecdsa`."""

    def __init__(self, algorithm="ed25519", application=b"ssh:"):
        self.application = application
        if algorithm == "ed25519":
            self.kind = b"sk-ssh-ed25519@openssh.com"
            self.private = ed25519.Ed25519PrivateKey.generate()
            parts = [self.private.public_key().public_bytes_raw()]
        else:
            self.kind = b"sk-ecdsa-sha2-nistp256@openssh.com"
            self.private = ec.generate_private_key(ec.SECP256R1())
            point = self.private.public_key().public_bytes(
                Encoding.X962, PublicFormat.UncompressedPoint
            )
            parts = [b"nistp256", point]
        self.blob = wire(self.kind, *parts, application)
        self.public = f"{self.kind.decode()} {base64.b64encode(self.blob).decode()}"

    def ssh_signature(self, data, flags=PRESENT | VERIFIED):
        """What an agent that holds this key would answer."""
        tail = struct.pack(">BI", flags, 7)
        signed = _sha256(self.application) + tail + _sha256(data)
        if isinstance(self.private, ed25519.Ed25519PrivateKey):
            raw = self.private.sign(signed)
        else:
            pair = decode_dss_signature(self.private.sign(signed, ec.ECDSA(hashes.SHA256())))
            raw = wire(*(n.to_bytes(n.bit_length() // 8 + 1) for n in pair))
        return wire(self.kind, raw) + tail

    def signature(self, message, *, flags=PRESENT | VERIFIED, namespace=NAMESPACE):
        signature = self.ssh_signature(to_sign(message, namespace), flags)
        return {"format": "sshsig", "armored": armored(self.blob, namespace, signature)}


class Passkey(_Authenticator):
    """An ES256 passkey, and the browser around it."""

    def __init__(self, relying_party=RELYING_PARTY, origin=ORIGIN):
        self.relying_party, self.origin = relying_party, origin
        self.private = ec.generate_private_key(ec.SECP256R1())
        self.credential_id = secrets.token_bytes(16)
        self.spki = self.private.public_key().public_bytes(
            Encoding.DER, PublicFormat.SubjectPublicKeyInfo
        )
        self.public = passkey_line(self.credential_id, self.spki)

    def signature(self, message, *, flags=PRESENT | VERIFIED, relying_party=None, **client):
        """`client` overrides the client data: `type`, `challenge`, `origin`, `crossOrigin`..."""
        usual = {"type": "webauthn.get", "challenge": _url(_sha256(message)), "origin": self.origin}
        client_data = json.dumps(usual | {"crossOrigin": False} | client).encode()
        party = (relying_party or self.relying_party).encode()
        data = _sha256(party) + struct.pack(">BI", flags, 0)
        signature = self.private.sign(data + _sha256(client_data), ec.ECDSA(hashes.SHA256()))
        return {
            "format": "webauthn",
            "key": self.public,
            "authenticator_data": _url(data),
            "client_data_json": _url(client_data),
            "signature": _url(signature),
        }


def _sha256(data):
    return hashlib.sha256(data).digest()


def _url(data):
    return base64.urlsafe_b64encode(data).decode().rstrip("=")
