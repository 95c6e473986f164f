"""A request's terms in words. They stand beside the payload's description, which uses them too."""

from __future__ import annotations

from langgraph_evidence.approval.request import Deadline, Request
from langgraph_evidence.approval.show import listed, visible
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.render.blocks import side_by_side
from langgraph_evidence.requests.description import needed, on_expiry, roles_now, terms

__all__ = ["corrections", "deadline", "needed", "on_expiry", "progress", "roles_now", "terms"]


def progress(payload: Json) -> str:
    """Who may sign, and how many have. After a correction, that can be for two rules."""
    header = Request.from_payload(payload).header
    own = roles_now(header), len(payload["signed_by"]), header.rule.quorum
    rules = payload.get("corrected", {}).get("rules", ())[1:] and payload["corrected"]["rules"]
    parts = [(r["roles"], r["quorum"] - r["missing"], r["quorum"]) for r in rules] or [own]
    texts = (f"{listed(roles or ['nobody'], 'or')}; {n} of {all} signed" for roles, n, all in parts)
    return visible(". And for ".join(texts))


def deadline(payload: Json) -> Deadline:
    """As signed, unless a correction's rule is said to bring it forward."""
    signed, corrected = (
        Request.from_payload(payload).header.deadline(),
        payload.get("corrected", {}),
    )
    if (end := corrected.get("expires")) and end < (signed.time or "~"):
        return Deadline(end, corrected["on_expiry"] == "deny")
    return signed


def corrections(payload: Json) -> list[tuple[str, str]]:
    """What was proposed in the place of each corrected field. No signature covers this."""
    if (proposed := (corrected := payload.get("corrected", {})).get("proposed")) is None:
        return []
    changed = side_by_side(proposed, payload["request"]["action"]).rows
    people = (person or "nobody whose signature counts" for person in corrected["by"])
    by = visible(listed(dict.fromkeys(people)))
    return [("corrected", f"{at} from {old} to {new}, by {by}") for at, old, new in changed]
