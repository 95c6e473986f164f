"""Who is signed in. Every process of a console gives the same answer, also after a restart."""

from __future__ import annotations

import hmac
import logging
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import sign_ins as stored
from langgraph_evidence.ledger import FrontLedger
from langgraph_evidence.record.canonical import sha256

logger = logging.getLogger("langgraph_evidence.console")

CHALLENGE_SECONDS = 300
SIGN_IN_SECONDS = 8 * 3600
# A statement's hash has 32 bytes and a challenge from here has more, so neither is ever the other.
_PURPOSE = b"langgraph-evidence sign-in "
_PASSKEY = "passkey "


class StaleChallenge(EvidenceError):
    def __init__(self) -> None:
        super().__init__("this sign-in took too long or was used already; try again")


class Unavailable(Exception):
    """The sign-ins cannot be reached. The cause can name a host or a user, so no page shows it."""


class SignIns:
    """A sign-in counts only at `host`, and only while its proof does.

    The proof is a passkey's line, or `provider` for a console with a company sign-in.
    """

    def __init__(self, ledger: FrontLedger, host: str) -> None:
        self._ledger, self._host = ledger, host
        self._opened: stored.Table | None = None
        self._passkeys: set[tuple[str, str]] | None = None
        self._checked: Policy | None = None
        self._lock = threading.Lock()

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._opened = None  # The table may have been dropped, and is then made again.
            logger.error("The sign-ins cannot be reached: %s", error)
            raise Unavailable from error

    def _table(self) -> stored.Table:
        with self._lock:
            self._opened = self._opened or self._ledger.using(stored.open_table, logger.warning)
            return self._opened

    def _exist(self) -> bool:
        """Asked before reading, so that a console at which nobody signs in writes nothing."""
        return self._opened is not None or self._ledger.using(stored.exist)

    def challenge(self, seconds: int | None = None) -> bytes:
        """A challenge carries its own MAC and expiry, so asking for one stores nothing."""
        until = int(time.time()) + (seconds or CHALLENGE_SECONDS)
        return self._with_mac(_PURPOSE + secrets.token_bytes(16) + until.to_bytes(8))

    def _with_mac(self, text: bytes) -> bytes:
        with self._reaching():
            return text + hmac.digest(self._table().secret, text + self._host.encode(), "sha256")

    def require_fresh(self, challenge: bytes) -> None:
        ours = hmac.compare_digest(challenge, self._with_mac(challenge[:-32]))
        if not ours or int.from_bytes(challenge[-40:-32]) <= time.time():
            raise StaleChallenge

    def begin(self, challenge: bytes, person: str, proof: str) -> str:
        """The token for someone who has answered `challenge`, which counts only once."""
        self.require_fresh(challenge)
        token, expires = secrets.token_urlsafe(32), int(time.time()) + SIGN_IN_SECONDS
        new = stored.SignIn(_id(token), self._host, person, proof, expires)
        with self._reaching():
            if self._table().add(new, sha256(challenge.hex())):
                return token
        raise StaleChallenge

    def person(self, token: str, policy: Policy, provider: str | None) -> str | None:
        with self._reaching():
            if provider is None:
                self._keep_only(policy)
            found = self._get(token)
        if not found or found.host != self._host or found.expires <= time.time():
            return None
        holds = found.proof == provider if provider else policy.holder(found.proof) == found.person
        return found.person if holds else None

    def end(self, token: str) -> None:
        with self._reaching():
            if found := self._get(token):
                self._table().remove([found.id])

    def _get(self, token: str) -> stored.SignIn | None:
        return self._table().get(_id(token)) if token and self._exist() else None

    def _keep_only(self, policy: Policy) -> None:
        """End the sign-ins whose passkeys have left. Putting one back does not revive them."""
        if policy is self._checked:
            return
        held = {
            (person, line)
            for person, approver in policy.approvers.items()
            for line in approver.passkeys
            if policy.holder(line) == person
        }
        if held != self._passkeys and self._exist():
            table = self._table()
            by_passkey = (one for one in table.at(self._host) if one.proof.startswith(_PASSKEY))
            table.remove([one.id for one in by_passkey if (one.person, one.proof) not in held])
        self._passkeys, self._checked = held, policy


def _id(token: str) -> str:
    return sha256(f"token {token!a}")
