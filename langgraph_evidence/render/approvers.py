"""The list of approvers, in words."""

from __future__ import annotations

from langgraph_evidence.approval.show import count, visible
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.times import shown
from langgraph_evidence.render.blocks import Section, table_or


def sections(found: Json) -> list[Section]:
    rows = [
        (
            visible(one["id"]),
            visible(one["name"]),
            ", ".join(one["roles"]),
            _keys(one),
            _source(one),
        )
        for one in found
    ]
    return [
        Section("Approvers", [table_or("None.", ("id", "name", "roles", "keys", "from"), rows)])
    ]


def _keys(one: Json) -> str:
    kinds = (("keys", "SSH key"), ("passkeys", "passkey"), ("revoked", "revoked key"))
    parts = [count(len(one[kind]), noun) for kind, noun in kinds if one[kind]]
    return (
        ", ".join(parts) + "; cannot sign" * (not (one["keys"] or one["passkeys"]))
        if parts
        else "none"
    )


def _source(one: Json) -> str:
    parts = ["the policy"] * one["in_policy"]
    for last in one["changes"][-1:]:
        parts.append(
            f"request {last['request'][:8]}, signed by {last['by']}, {shown(last['time'])}"
        )
    return visible("; ".join(parts))
