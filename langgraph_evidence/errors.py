"""Every error of the package. A message says what happened and what to do next.

EvidenceError
├── GateError        a gate is set up or used wrongly; its action did not run
├── NotApproved      a `@gated` function was rejected or denied
└── ReceiptRefused   a receipt does not open this gate; `code` says why
"""

from __future__ import annotations

from typing import Any, Literal

Code = Literal[
    "not_a_receipt",
    "bad_signature",
    "unknown_request",
    "not_authorized",
    "self_approval",
    "user_not_verified",
    "action_changed",
    "rule_changed",
    "not_editable",
    "wrong_scope",
    "expired",
    "already_decided",
    "already_used",
    "in_doubt",
    "withdrawn",
    "busy",
    "failing",
    "stranded",
]


class EvidenceError(Exception):
    """The base of all errors, and the error for input that cannot be used."""


class GateError(EvidenceError):
    """A gate cannot work as it was set up or called."""


class NotApproved(EvidenceError, RuntimeError):
    """A `@gated` function did not run. `decision` holds the verdict and the reason.

    It is a `RuntimeError` because LangGraph's `RetryPolicy` retries any class it does not know.
    """

    def __init__(self, message: str, decision: Any = None) -> None:
        super().__init__(message)
        self.decision = decision


class ReceiptRefused(EvidenceError):
    """A receipt was not accepted, or the run that brought it had to stand down."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(code, message)
        self.code: Code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"
