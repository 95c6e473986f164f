"""A person who may sign, their keys, and how people join and leave."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from pydantic import BaseModel

from langgraph_evidence.approval.rule import Rule
from langgraph_evidence.approval.webauthn import Passkey

RULE = "[enrolment]"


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
    def all_keys(self) -> tuple[str, ...]:
        return self.keys + self.passkeys

    @property
    def credentials(self) -> dict[bytes, str]:
        """The line of each passkey, by its credential id."""
        return {Passkey.parse(line).credential_id: line for line in self.passkeys}


class Enrolment(BaseModel, frozen=True, extra="forbid"):
    """The policy's `[enrolment]` table."""

    roles: tuple[str, ...]
    """Whose signature enrols or revokes."""
    grants: tuple[str, ...]

    @property
    def rule(self) -> Rule:
        """The rule of every request to enrol or revoke. It comes before the policy's own."""
        return Rule(name=RULE, action="approvers:*", band="halt", roles=self.roles)


class Change(NamedTuple):
    """A signed enrolment or revocation that is in effect."""

    seq: int
    """With `time`, that of the row which holds the admin's signature."""
    time: str
    request: str
    by: str
    people: Mapping[str, Approver]
    """Those whom it changes, as they stand afterwards."""
    void: bool = False
    """An enrolment that the policy does not count, and that only takes roles away."""
    ends: frozenset[str] = frozenset()
    """The keys that it revokes, also those that this policy gives to nobody."""
