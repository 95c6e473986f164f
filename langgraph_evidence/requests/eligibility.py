"""Why a person cannot sign a request, for lists and pages. The guard judges the receipt itself."""

from __future__ import annotations

from collections.abc import Collection
from typing import Literal, NamedTuple

from langgraph_evidence.approval import guard
from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.request import Request

Obstacle = Literal[
    "closed", "expired", "erased", "unknown_person", "signed", "asked", "not_yet", "no_role"
]
"""`erased`: a field is gone, and a request can only be signed whole. `asked`: this person asked for
the action or edited it. `not_yet`: their role may sign once the request has escalated."""


class Eligibility(NamedTuple):
    """Who may sign one request at one moment. It is worked out once, and asked for many people."""

    obstacle_for_all: Obstacle | None
    roles: Collection[str]
    eventual_roles: Collection[str]
    """With those that an escalation will add."""
    asked_by: Collection[str]
    signers: Collection[str]

    @classmethod
    def of(cls, case: Case, request: Request, signers: Collection[str], now: str) -> Eligibility:
        """`case` and `signers` are as counted under today's policy."""
        obstacle: Obstacle | None = None
        if case.status not in ("waiting", "review"):
            obstacle = "closed"
        elif case.expired(now):
            obstacle = "expired"
        elif len(request.salts) != len(case.fields):
            obstacle = "erased"
        roles = case.roles_at(now)
        added = (role for rule in case.rules if rule.escalate for role in rule.escalate.roles)
        return cls(obstacle, roles, {*roles, *added}, guard.asked_by(request), signers)

    def obstacle(self, person: str | None, policy: Policy | None) -> Obstacle | None:
        if self.obstacle_for_all:
            return self.obstacle_for_all
        if not (own := roles_of(policy, person)) and not (policy and person in policy.approvers):
            return "unknown_person"
        if person in self.signers:
            return "signed"
        if person in self.asked_by:
            return "asked"
        if self.roles and own.isdisjoint(self.roles):
            return "no_role" if own.isdisjoint(self.eventual_roles) else "not_yet"
        return None


def roles_of(policy: Policy | None, person: str | None) -> frozenset[str]:
    approver = policy.approvers.get(person) if policy and person else None
    return frozenset(approver.roles if approver else ())
