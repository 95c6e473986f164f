"""RFC 3161 timestamps: an authority's signed statement that a seal existed at a certain time."""

from __future__ import annotations

import hashlib
import http.client
import os
import re
import urllib.request
from base64 import b64decode, b64encode
from importlib.metadata import version
from pathlib import Path

from cryptography import x509

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import timestamp

try:
    import rfc3161_client as tsp
except ImportError as error:
    raise EvidenceError("timestamps need the extra langgraph-evidence[timestamps]") from error

# Another package may have brought a release below the extra's floor. Some accept a changed token.
_installed = version("rfc3161-client")
if [int(number) for number in re.findall(r"\d+", _installed)] < [1, 0, 7]:
    raise EvidenceError(
        f"timestamps need rfc3161-client 1.0.7 or newer, not {_installed}; "
        "install the extra langgraph-evidence[timestamps]"
    )

TIMEOUT, MAX_BYTES = 30, 1_000_000
_CERTIFICATES_TAG = 0xA0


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
        raw = _with_sorted_certificates(raw)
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
        raw = _with_sorted_certificates(b64decode(token, validate=True))
        response = tsp.decode_timestamp_response(raw)
        tsp.VerifierBuilder(roots=roots).build().verify_message(response, statement.encode())
    except (ValueError, x509.InvalidVersion, tsp.VerificationError):
        return None
    return timestamp(response.tst_info.gen_time)


def _with_sorted_certificates(response: bytes) -> bytes:
    """Many authorities send their chain from leaf to root, and the parser insists on DER's order.

    No signature covers that order (RFC 5652, section 5.4). This judges nothing: what it cannot
    follow is left for the parser to refuse.
    """
    try:
        _status, token = _members(response)
        _type, content = _members(token)
        [signed_data] = _members(content)
        [chain] = (field for field in _members(signed_data) if field[0] == _CERTIFICATES_TAG)
        certificates = _members(chain)
    except (ValueError, IndexError):
        return response
    return response.replace(b"".join(certificates), b"".join(sorted(certificates)), 1)


def _members(element: bytes) -> list[bytes]:
    """The DER elements directly inside this one, each with its tag and length."""
    members, (at, end) = [], _content_span(element, 0)
    while at < end:
        _, after = _content_span(element, at)
        members.append(element[at:after])
        at = after
    return members


def _content_span(data: bytes, at: int) -> tuple[int, int]:
    """Where the content of the element at `at` starts and ends (X.690, section 8.1.3)."""
    start, length = at + 2, data[at + 1]
    if length >= 0x80:
        start += length - 0x80
        length = int.from_bytes(data[at + 2 : start])
    return start, start + length
