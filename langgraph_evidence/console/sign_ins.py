"""Who is signed in. Kept in memory, so a restart signs everyone out."""

from __future__ import annotations

import hmac
import secrets
import threading
import time
from typing import NamedTuple

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.errors import EvidenceError

CHALLENGE_SECONDS = 300
SIGN_IN_SECONDS = 8 * 3600
# A statement's hash has 32 bytes and a challenge from here has more, so neither is ever the other.
_PURPOSE = b"langgraph-evidence sign-in "


class _SignIn(NamedTuple):
    person: str
    key: str
    until: float


class SignIns:
    def __init__(self) -> None:
        self._secret = secrets.token_bytes(32)
        self._by_token: dict[str, _SignIn] = {}
        self._answered: dict[bytes, float] = {}
        self._lock = threading.Lock()

    def challenge(self) -> bytes:
        """A challenge carries its own MAC and expiry, so asking for one costs no memory."""
        until = int(time.time()) + CHALLENGE_SECONDS
        return self._with_mac(_PURPOSE + secrets.token_bytes(16) + until.to_bytes(8))

    def _with_mac(self, text: bytes) -> bytes:
        return text + hmac.digest(self._secret, text, "sha256")

    def begin(self, challenge: bytes, person: str, key: str) -> str:
        """The token for someone whose key has signed `challenge`, which counts only once."""
        now, until = time.time(), int.from_bytes(challenge[-40:-32])
        ours = hmac.compare_digest(challenge, self._with_mac(challenge[:-32]))
        with self._lock:
            if not ours or until <= now or challenge in self._answered:
                raise EvidenceError("this sign-in took too long or was used already; try again")
            self._answered = {seen: end for seen, end in self._answered.items() if end > now}
            self._by_token = {t: one for t, one in self._by_token.items() if one.until > now}
            self._answered[challenge] = until
            token = secrets.token_urlsafe(32)
            self._by_token[token] = _SignIn(person, key, now + SIGN_IN_SECONDS)
        return token

    def person(self, token: str, policy: Policy) -> str | None:
        found = self._by_token.get(token)
        if found and found.until > time.time() and policy.holder(found.key) == found.person:
            return found.person
        return None

    def end(self, token: str) -> None:
        with self._lock:
            self._by_token.pop(token, None)

    def keep_only(self, policy: Policy) -> None:
        """End the sign-ins whose keys have left. Putting a key back does not revive them."""
        with self._lock:
            self._by_token = {t: one for t, one in self._by_token.items() if self.person(t, policy)}
