"""RFC 3161 timestamps: an authority's signed statement that a seal existed at a certain time."""

from __future__ import annotations

import hashlib
import http.client
import os
import urllib.request
from base64 import b64decode, b64encode
from pathlib import Path

from cryptography import x509

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import timestamp

try:
    import rfc3161_client as tsp
except ImportError as error:
    raise EvidenceError("timestamps need the extra langgraph-evidence[timestamps]") from error

TIMEOUT, MAX_BYTES = 30, 1_000_000


def fetch(url: str, statement: str) -> str:
    """The authority's response, in base64. The authority sees only the statement's hash."""
    if not url.lower().startswith(("http://", "https://")):
        raise EvidenceError("the timestamp authority's address must start with http:// or https://")
    data = statement.encode()
    query = tsp.TimestampRequestBuilder(data, tsp.HashAlgorithm.SHA256).build()
    headers = {"Content-Type": "application/timestamp-query"}
    try:
        request = urllib.request.Request(url, query.as_bytes(), headers)
        with urllib.request.urlopen(request, timeout=TIMEOUT) as answer:
            raw = answer.read(MAX_BYTES)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise _failed(f"did not answer ({error})") from error
    try:
        response = tsp.decode_timestamp_response(raw)
        if response.status != tsp.PKIStatus.GRANTED:
            raise _failed(f"refused (status {response.status})")
        token = response.tst_info
    except ValueError as error:
        raise _failed("did not answer with an RFC 3161 response") from error
    if (token.nonce, token.message_imprint.message) != (query.nonce, hashlib.sha256(data).digest()):
        raise _failed("answered another request")
    return b64encode(raw).decode()


def _failed(cause: str) -> EvidenceError:
    return EvidenceError(f"the timestamp authority {cause}; no seal was made")


def check(token: str, statement: str, authority: str | os.PathLike[str]) -> str | None:
    """The token's time. None unless it is for this statement, and by this root certificate."""
    try:
        roots = x509.load_pem_x509_certificates(Path(authority).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise EvidenceError(f"cannot read {os.fspath(authority)} as PEM certificates") from error
    try:
        response = tsp.decode_timestamp_response(b64decode(token, validate=True))
        tsp.VerifierBuilder(roots=roots).build().verify_message(response, statement.encode())
    except (ValueError, tsp.VerificationError):
        return None
    return timestamp(response.tst_info.gen_time)
