"""Who may sign today: the policy's people, with those who were enrolled or revoked."""

from __future__ import annotations

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.store import roster
from langgraph_evidence.store.ops import Op


def listed(given: Policy | None) -> Op[list[dict[str, Json]]]:
    if given is None:
        raise EvidenceError("listing the approvers needs the policy, which has the admins' keys")
    policy = yield from roster.current(given)
    changes: dict[str, list[Json]] = {person: [] for person in policy.approvers}
    for change in policy.changes:
        for person in change.people:
            changes[person].append(
                {"request": change.request, "time": change.time, "by": change.by}
            )
    return [
        {
            "id": person,
            **approver.model_dump(mode="json", exclude={"touch_only"}),
            "in_policy": person in policy.as_written.approvers,
            "changes": changes[person],
        }
        for person, approver in sorted(policy.approvers.items())
    ]
