"""A LangGraph checkpointer that keeps a decision log, and a gate that needs a signature."""

from importlib import import_module
from typing import TYPE_CHECKING

from langgraph_evidence.errors import EvidenceError, GateError, NotApproved, ReceiptRefused

if TYPE_CHECKING:
    from langgraph_evidence.approval.decision import Decision
    from langgraph_evidence.approval.policy import Policy
    from langgraph_evidence.gate.decorator import gated
    from langgraph_evidence.gate.interrupt import agated_interrupt, gated_interrupt
    from langgraph_evidence.gate.resuming import aresume, aresume_ready, resume, resume_ready
    from langgraph_evidence.ledger import Ledger
    from langgraph_evidence.runs.manual import record_model_call
    from langgraph_evidence.signing import sign

__all__ = [
    "Decision",
    "EvidenceError",
    "GateError",
    "Ledger",
    "NotApproved",
    "Policy",
    "ReceiptRefused",
    "agated_interrupt",
    "aresume",
    "aresume_ready",
    "gated",
    "gated_interrupt",
    "record_model_call",
    "resume",
    "resume_ready",
    "sign",
]

# Imported on first use: approvers and auditors should not wait for LangGraph to load.
_HOMES = {
    "Decision": "approval.decision",
    "Ledger": "ledger",
    "Policy": "approval.policy",
    "agated_interrupt": "gate.interrupt",
    "aresume": "gate.resuming",
    "aresume_ready": "gate.resuming",
    "gated": "gate.decorator",
    "gated_interrupt": "gate.interrupt",
    "record_model_call": "runs.manual",
    "resume": "gate.resuming",
    "resume_ready": "gate.resuming",
    "sign": "signing",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
