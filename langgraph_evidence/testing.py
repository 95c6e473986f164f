"""For your own tests: approvers whose keys exist only while the test does."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from langgraph_evidence.approval.guard import asked_by
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.receipt import Verdict
from langgraph_evidence.approval.request import Request
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record import channels
from langgraph_evidence.signing import new_key, sign

__all__ = ["ThrowawayApprover"]

_HALT_ALL = {
    "approvers": {"test-approver": {"name": "Test approver", "roles": ["test"]}},
    "rules": [{"name": "halt-all", "action": "*", "band": "halt", "roles": ["test"]}],
}


class ThrowawayApprover:
    """Signs for a `policy` of its own, which halts every action.

    Given your policy or its path, `policy` has your rules and people, each with a throwaway key in
    place of their own. So no receipt made here counts under the policy that you deploy.
    """

    def __init__(self, policy: Policy | str | os.PathLike[str] | None = None) -> None:
        if policy is not None and not isinstance(policy, Policy):
            policy = Policy.from_file(policy)
        document = json.loads(policy.document if policy else json.dumps(_HALT_ALL))
        directory = Path(tempfile.mkdtemp(prefix="langgraph-evidence-"))
        weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        self._keys: dict[str, Path] = {}
        for number, (person, entry) in enumerate(document["approvers"].items()):
            self._keys[person] = path = directory / str(number)
            # Someone whose keys are all revoked cannot sign in production, so not here either.
            keyless = policy and not (entry["keys"] or entry["passkeys"])
            private, public = new_key()
            path.write_text(private, "ascii")
            entry.update(keys=[] if keyless else [public], passkeys=[], revoked=[])
        self.policy = Policy.from_document(json.dumps(document))

    def sign(
        self,
        paused: object,
        *,
        verdict: Verdict = "approve",
        reason: str = "Signed in a test.",
        by: str | None = None,
        edit: Mapping[str, object] | None = None,
    ) -> dict[str, Any]:
        """A receipt for what `invoke` returned, or for one interrupt or its payload.

        `by` is an approver's id. By default it is the first who may sign and has not yet.
        """
        payload = _payload(paused)
        person = self._eligible(payload) if by is None else by
        if person not in self._keys:
            raise EvidenceError(f"{person!r} is not one of the approvers: {', '.join(self._keys)}")
        return sign(payload, self._keys[person], verdict=verdict, reason=reason, edit=edit)

    def _eligible(self, payload: Any) -> str:
        request = Request.from_payload(payload)
        short = (rule for rule in payload.get("corrected", {}).get("rules", ()) if rule["missing"])
        roles = set(next((rule["roles"] for rule in short), request.header.rule.roles))
        barred = {*asked_by(request), *payload.get("signed_by", ())}
        for person, approver in self.policy.approvers.items():
            if approver.keys and person not in barred and (not roles or roles & {*approver.roles}):
                return person
        raise EvidenceError(f"no approver is left who may sign {request.header.name!r}")


def _payload(paused: Any) -> Any:
    if hasattr(paused, "interrupts"):  # A state snapshot, or the output of `version="v2"`.
        found = paused.interrupts
    elif isinstance(paused, Mapping) and not {"request", "salts"} <= paused.keys():
        found = paused.get(channels.INTERRUPT, ())
    else:
        return getattr(paused, "value", paused)
    if not found:
        raise EvidenceError("the run did not pause, so there is nothing to sign")
    if len(found) > 1:
        raise EvidenceError(f"the run paused in {len(found)} places; pass one of its interrupts")
    return found[0].value
