"""Signing on the approver's own machine, with an OpenSSH key.

A key file needs no OpenSSH installed. The agent and security keys go through `ssh-keygen`.
"""

from __future__ import annotations

import getpass
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

from cryptography.exceptions import InvalidTag, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, padding, rsa
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature

from langgraph_evidence.approval import correction, keys, sshsig
from langgraph_evidence.approval.receipt import (
    MAX_TEXT,
    NAMESPACE,
    Edit,
    Reason,
    Receipt,
    SshSignature,
    Statement,
    Verdict,
)
from langgraph_evidence.approval.request import Request
from langgraph_evidence.approval.show import visible
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import timestamp

_MAX_KEY_BYTES = 65_536


def sign(
    payload: object,
    key: str | os.PathLike[str],
    *,
    verdict: Verdict = "approve",
    reason: str,
    edit: Mapping[str, object] | None = None,
) -> dict[str, Any]:
    """Sign a request, and return the receipt as plain JSON.

    `payload` is a gate's interrupt or its value. `key` is the path of an OpenSSH private key, or
    of the `.pub` file of a key in the SSH agent. The digest is computed from the request's fields.
    `edit` has new values, by dotted path, for fields that the rule makes editable. What is
    approved is then the corrected action.
    """
    request = signable(getattr(payload, "value", payload))
    changes = None if edit in (None, {}) else correction.edit_of(request, edit or {})
    return receipt_for(request, Key(key), verdict, reason, changes)


def receipt_for(
    request: Request, key: Key, verdict: Verdict, reason: str, edit: Edit | None = None
) -> dict[str, Any]:
    if verdict not in get_args(Verdict):
        raise EvidenceError(f"the verdict must be one of: {', '.join(get_args(Verdict))}")
    if edit and verdict != "approve":
        raise EvidenceError("only an approval can carry a correction; nothing was signed")
    why, request = Reason.new(reason), correction.corrected(request, edit) if edit else request
    statement = Statement(
        request=request.id,
        digest=request.digest,
        verdict=verdict,
        time=timestamp(),
        reason=why.digest,
    )
    signature = SshSignature(armored=key.sign(statement.text.encode(), NAMESPACE))
    receipt = Receipt(statement=statement, reason=why, signature=signature, edit=edit)
    document = {"type": receipt.type} | receipt.model_dump(mode="json")
    if len(json.dumps(document, indent=2)) > MAX_TEXT:
        raise EvidenceError(f"the correction makes the receipt longer than {MAX_TEXT:,} characters")
    return document


def signable(payload: Any) -> Request:
    """The request in a payload, provided that it is whole and unchanged."""
    request = Request.from_payload(payload)
    try:
        digest = request.digest
    except ValueError:  # The header holds what JSON cannot, such as NaN in the rule.
        raise EvidenceError("the request is damaged; ask for it again") from None
    if payload.get("digest", digest) != digest:
        raise EvidenceError(
            "the request's fields do not match its digest, so it was changed on the way; "
            "nothing was signed; ask for it again"
        )
    return request


class Key:
    """A key's file. It is read, and its passphrase asked for, once: at the first signature."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or _is_key_text(os.fspath(path)):
            raise EvidenceError("give the path of the key's file, not the key itself")
        self._path = os.path.abspath(os.path.expanduser(path))

    @cached_property
    def _private(self) -> serialization.SSHPrivateKeyTypes | None:
        with open(self._path, "rb") as file:
            return _private_key(file.read(_MAX_KEY_BYTES), self._path)

    def sign(self, message: bytes, namespace: str) -> str:
        """An armored SSHSIG signature."""
        try:
            if self._private is None:
                return _through_ssh_keygen(message, self._path, namespace)
            return _with_key(message, self._private, namespace)
        except OSError as error:
            raise EvidenceError(f"cannot sign with {self._path}: {error.strerror}") from None
        except ValueError as error:
            raise EvidenceError(f"cannot sign with {self._path}: {error}") from None


def sign_bytes(message: bytes, key: str | os.PathLike[str], namespace: str) -> str:
    return Key(key).sign(message, namespace)


def new_key() -> tuple[str, str]:
    """A throwaway key for a demo or a test: the text of its private file, and its public line."""
    key, form = ed25519.Ed25519PrivateKey.generate(), serialization
    private = key.private_bytes(form.Encoding.PEM, form.PrivateFormat.OpenSSH, form.NoEncryption())
    public = key.public_key().public_bytes(form.Encoding.OpenSSH, form.PublicFormat.OpenSSH)
    return private.decode(), public.decode()


def _is_key_text(text: str) -> bool:
    return "\n" in text or "PRIVATE KEY-----" in text


def _private_key(data: bytes, path: str) -> serialization.SSHPrivateKeyTypes | None:
    """None where the private half is elsewhere: in the agent, or in a security key."""
    if b"BEGIN OPENSSH PRIVATE KEY" not in data:
        if b"PRIVATE KEY" in data or b"PuTTY" in data:
            raise ValueError("it is not in OpenSSH's format; convert it with `ssh-keygen -p -f`")
        sshsig.SshKey.parse(data.decode("utf-8-sig", "replace"))
        return None
    try:
        return serialization.load_ssh_private_key(data, None)
    except UnsupportedAlgorithm:
        return None
    except ValueError:
        raise ValueError("the key file is damaged") from None
    except TypeError:  # How `cryptography` says that the key is encrypted.
        pass
    if sys.stdin is None or not sys.stdin.isatty():
        raise ValueError(
            "it has a passphrase, and there is no terminal to ask on; "
            "load it with `ssh-add` and give the path of its .pub file"
        )
    try:
        passphrase = getpass.getpass(f"Passphrase for {visible(path)}: ")
        return serialization.load_ssh_private_key(data, passphrase.encode())
    except (ValueError, TypeError, InvalidTag, EOFError):
        raise ValueError("wrong passphrase") from None


def _with_key(message: bytes, private: serialization.SSHPrivateKeyTypes, namespace: str) -> str:
    line = keys.accepted(private.public_key()).public_bytes(
        serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
    )
    public = sshsig.SshKey.parse(line.decode())
    algorithm, data = public.kind.encode(), sshsig.signed_data(message, namespace)
    if isinstance(private, rsa.RSAPrivateKey):
        algorithm, raw = b"rsa-sha2-512", private.sign(data, padding.PKCS1v15(), hashes.SHA512())
    elif isinstance(private, ec.EllipticCurvePrivateKey):
        der = private.sign(data, ec.ECDSA(keys.CURVE_HASHES[private.curve.name]))
        # Each an mpint: a leading zero byte wherever the top bit is set.
        raw = sshsig.strings(
            *(n.to_bytes(n.bit_length() // 8 + 1) for n in decode_dss_signature(der))
        )
    else:
        assert isinstance(private, ed25519.Ed25519PrivateKey)
        raw = private.sign(data)
    return sshsig.armor(public.blob, namespace, sshsig.strings(algorithm, raw))


def _through_ssh_keygen(message: bytes, path: str, namespace: str) -> str:
    program = shutil.which("ssh-keygen")
    if program is None:
        raise ValueError(
            "the agent and security keys need OpenSSH's ssh-keygen, which is not on PATH; "
            "install it, or give the path of a private key file"
        )
    # On a terminal, its prompts for a touch or a PIN must reach the person at once.
    terminal = os.isatty(2)
    # With DISPLAY set, it asks for a PIN on the terminal only if that is its standard input. So the
    # message goes in a file.
    keyboard = next(filter(os.isatty, (0, 2)), subprocess.DEVNULL)
    with TemporaryDirectory() as directory:
        (file := Path(directory, "message")).write_bytes(message)
        done = subprocess.run(
            [program, "-q", "-Y", "sign", "-n", namespace, "-f", path, file],
            stdin=keyboard,
            stdout=subprocess.DEVNULL,
            stderr=None if terminal else subprocess.PIPE,
            check=False,
        )
        if done.returncode == 0:
            return file.with_suffix(".sig").read_text("ascii")
    said = "see above" if terminal else " ".join(done.stderr.decode(errors="replace").split())
    raise ValueError(
        f"ssh-keygen failed ({visible(said)}); "
        "load the key with `ssh-add`, or plug in the security key"
    )
