"""The public keys that are trusted to sign, whether they come as SSH keys or as passkeys."""

from __future__ import annotations

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, padding, rsa

PublicKey = (
    ed25519.Ed25519PublicKey | ed448.Ed448PublicKey | ec.EllipticCurvePublicKey | rsa.RSAPublicKey
)

# The same two bits in an `sk-` signature and in a passkey's authenticator data.
USER_PRESENT = 0x01
USER_VERIFIED = 0x04

# SSH (RFC 5656, 6.2.1) and COSE (RFC 9053, 2.1) pair curves and hashes alike.
CURVE_HASHES = {
    "secp256r1": hashes.SHA256(),
    "secp384r1": hashes.SHA384(),
    "secp521r1": hashes.SHA512(),
}
RSA_BITS = range(2048, 16384 + 1)


def accepted(key: object) -> PublicKey:
    """The key, or a ValueError that says why it may not sign."""
    if not isinstance(key, PublicKey):
        raise ValueError("this kind of key is not supported; use Ed25519, ECDSA or RSA")
    if isinstance(key, rsa.RSAPublicKey) and key.key_size not in RSA_BITS:
        raise ValueError(f"this RSA key has {key.key_size} bits; 2048 to 16384 are accepted")
    if isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name not in CURVE_HASHES:
        raise ValueError("this curve is not supported; use P-256, P-384 or P-521")
    return key


def spki(key: PublicKey) -> bytes:
    """One encoding per key, however it was written."""
    return key.public_bytes(
        serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    )


def verifies(
    key: PublicKey, signature: bytes, data: bytes, rsa_hash: hashes.HashAlgorithm | None = None
) -> bool:
    """An ECDSA signature is DER. RSA is PKCS #1 v1.5, by default over SHA-256."""
    try:
        if isinstance(key, rsa.RSAPublicKey):
            key.verify(signature, data, padding.PKCS1v15(), rsa_hash or hashes.SHA256())
        elif isinstance(key, ec.EllipticCurvePublicKey):
            key.verify(signature, data, ec.ECDSA(CURVE_HASHES[key.curve.name]))
        else:
            key.verify(signature, data)
    except InvalidSignature:
        return False
    return True
