"""A person whom the policy names, and their keys."""

from __future__ import annotations

from pydantic import BaseModel

from langgraph_evidence.approval.webauthn import Passkey


class Revoked(BaseModel, frozen=True, extra="forbid"):
    key: str
    at: str


class Approver(BaseModel, frozen=True, extra="forbid"):
    """Keys stand without their comments, which often hold an email address."""

    name: str
    roles: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    """The SSH keys that may sign now. Like `passkeys`, it holds no revoked key."""
    passkeys: tuple[str, ...] = ()
    revoked: tuple[Revoked, ...] = ()
    touch_only: bool = False
    """Whether a touch is enough for this person's `sk-` keys."""

    @property
    def credentials(self) -> dict[bytes, str]:
        """The line of each passkey, by its credential id."""
        return {Passkey.parse(line).credential_id: line for line in self.passkeys}
