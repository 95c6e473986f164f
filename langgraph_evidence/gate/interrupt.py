"""The gate as a call inside a node."""

from __future__ import annotations

from collections.abc import Iterable

from langgraph_evidence.approval.decision import Decision
from langgraph_evidence.gate.call import Call
from langgraph_evidence.gate.protocol import decide
from langgraph_evidence.runs.plan import adrive, drive


def gated_interrupt(
    action: object,
    *,
    name: str | None = None,
    context: object = None,
    alternatives: Iterable[object] = (),
    idempotent: bool = False,
) -> Decision:
    """Put `action` under the policy, and pause until it is signed if the policy says so.

    Call it in the node that acts. `name` is what rules match, by default the node's. `context` and
    `alternatives` are shown to the approver and signed too. `idempotent` declares that what follows
    is safe to repeat, so that one signature also covers retries.
    """
    return drive(decide(Call.here(action, name, context, alternatives, idempotent))).decision


async def agated_interrupt(
    action: object,
    *,
    name: str | None = None,
    context: object = None,
    alternatives: Iterable[object] = (),
    idempotent: bool = False,
) -> Decision:
    """`gated_interrupt` for async nodes."""
    call = Call.here(action, name, context, alternatives, idempotent)
    return (await adrive(decide(call))).decision
