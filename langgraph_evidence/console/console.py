"""What one running console has: a record, a policy file, an address and its sign-ins."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.policy_file import read_text
from langgraph_evidence.console.origin import Origin
from langgraph_evidence.console.sign_ins import SignIns
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history.contract import Contract
from langgraph_evidence.ledger import FrontLedger
from langgraph_evidence.record.canonical import Json

logger = logging.getLogger("langgraph_evidence.console")


@dataclass
class Console:
    ledger: FrontLedger
    policy_file: str
    origin: Origin
    always_sign_in: bool = False
    contract: Contract | None = None
    can_see: Callable[[str, dict[str, Json]], bool] | None = None
    """Takes a person's id and a scope. With it, everyone has to sign in."""
    on_enrol: Callable[[str, str], str] | None = None
    """For the demo: takes an approver's id and passkey line, and says what it did with them."""
    sign_ins: SignIns = field(default_factory=SignIns)
    _loaded: tuple[str, Policy] | None = None
    _last_error: str | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def policy(self) -> Policy:
        """The policy in the file now. A broken file raises, and no older policy stands in."""
        with self._lock:
            try:
                policy = self._load()
            except EvidenceError as error:
                if self._loaded and self._last_error != str(error):
                    logger.error("Nobody can sign until the policy is repaired: %s", error)
                self._last_error = str(error)
                raise
            self._last_error = None
            return policy

    def _load(self) -> Policy:
        # Compare the text, because two edits can leave a file with the same time and size.
        text = read_text(self.policy_file)
        if self._loaded is None or self._loaded[0] != text:
            try:
                policy = Policy.from_text(text)
            except EvidenceError as error:
                raise EvidenceError(self.policy_file + str(error).removeprefix("policy")) from None
            for warning in policy.warnings:
                logger.warning("%s: %s", self.policy_file, warning)
            self.sign_ins.keep_only(policy)
            self._loaded = (text, policy)
        return self._loaded[1]
