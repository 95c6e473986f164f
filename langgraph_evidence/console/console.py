"""What one running console has: a record, a policy file, an address and its sign-ins."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.policy_file import read_text
from langgraph_evidence.console.host_sign_in import Authenticate
from langgraph_evidence.console.oidc import OIDC, Provider
from langgraph_evidence.console.origin import Origin
from langgraph_evidence.console.sign_ins import SignIns, logger
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history.contract import Contract
from langgraph_evidence.ledger import FrontLedger
from langgraph_evidence.record.canonical import Json

__all__ = ["CanSee", "Console", "logger"]

CanSee = Callable[[str, dict[str, Json]], bool]


@dataclass
class Console:
    ledger: FrontLedger
    policy_file: str
    origin: Origin
    always_sign_in: bool = False
    contract: Contract | None = None
    can_see: CanSee | None = None
    """Takes a person's id and a scope. With it, everyone has to sign in."""
    authenticate: Authenticate | None = None
    provider: Provider | None = None
    on_enrol: Callable[[str, str], str] | None = None
    """For the demo: takes an approver's id and passkey line, and says what it did with them."""
    sign_ins: SignIns = field(init=False)
    _loaded: tuple[str, Policy] | None = None
    _last_error: str | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __post_init__(self) -> None:
        self.sign_ins = SignIns(self.ledger, self.origin.name)

    @property
    def company_sign_in(self) -> bool:
        """Whether the company says who a visitor is. A passkey then signs nobody in."""
        return self.authenticate is not None or self.provider is not None

    def restrict(
        self,
        authenticate: Authenticate | None,
        can_see: CanSee | None,
        oidc: OIDC | Mapping[str, str] | None,
    ) -> None:
        """Say who gets in and what they see. With any of the three, everyone has to sign in."""
        if authenticate is not None and oidc is not None:
            raise EvidenceError("give authenticate or oidc, not both")
        for name, function in (("authenticate", authenticate), ("can_see", can_see)):
            if function is not None and not callable(function):
                raise EvidenceError(f"{name} must be a function")
        if inspect.iscoroutinefunction(can_see):
            raise EvidenceError("can_see must be a plain function, not an async one")
        self.authenticate, self.can_see = authenticate, can_see
        self.provider = None if oidc is None else Provider(_settings(oidc))
        self.always_sign_in |= self.company_sign_in or can_see is not None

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
            self._loaded = (text, policy)
        return self._loaded[1]


def _settings(oidc: OIDC | Mapping[str, str]) -> OIDC:
    try:
        return oidc if isinstance(oidc, OIDC) else OIDC(**oidc)
    except TypeError:
        keys = ", ".join(each.name for each in fields(OIDC))
        raise EvidenceError(f"oidc must be an OIDC, or a dict of its fields: {keys}") from None
