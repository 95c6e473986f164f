"""Checking, row by row, that every pass in a thread had what its rule asked for.

Signatures are checked here with the gate's own code, and in an export's verifier with its own. What
takes no signature to check, such as a rule's conditions, is that verifier's `Requests` for both.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache

from langgraph_evidence.approval import guard
from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.errors import ReceiptRefused
from langgraph_evidence.ledger.export.verify import Requests, need, usable
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.rows import Row
from langgraph_evidence.record.strict import parse


@lru_cache(32)
def as_json(policy: Policy) -> Json:
    """The policy as an export's verifier takes it."""
    return usable(parse(policy.document))


class Approvals:
    """With `trusted` policies, a signature counts only if they give its key to its signer."""

    def __init__(
        self, requests: Requests, logged: Mapping[str, Policy], trusted: Sequence[Policy]
    ) -> None:
        self.requests, self.logged, self.trusted = requests, logged, trusted
        self.counts = requests.audit.counts
        self.cases: dict[str, Case] = {}

    def check(self, row: Row, now: str) -> None:
        """`now` is the latest time of any row so far: no row is older than those before it."""
        if row.kind == "request":
            self._request(row)
            return
        case = self.cases[row.fields["request"]]
        if row.kind == "receipt":
            self._receipt(row, case, now)
        elif row.kind == "decision":
            self._decision(row, case)
        elif row.kind == "pass":
            self._pass(row, case)
        still_trusted = (each.fields for each in case.receipts if self._trusts(each, now))
        self.requests.follow(row.fields, still_trusted)
        case.apply(row)

    def _request(self, row: Row) -> None:
        case, fields = Case.of([row]), row.fields
        header, policy = case.header, self.logged[fields["policy"]]
        self.cases[header.id] = case
        position = (fields["log"], row.thread, fields["prev"])
        signed_for = (header.log, header.thread, header.head)
        need(signed_for == position, "the request was made for another thread or another history")
        digest = header.digest(case.fields)
        need(digest == case.digest, "the request's fields do not give its digest")
        self.requests.open(fields, as_json(policy))
        self.counts["requests"] += 1
        self.counts["other policy"] += bool(self.trusted) and policy not in self.trusted

    def _askers(self, case: Case) -> list[str]:
        return self.requests.cases[case.id].askers

    def _receipt(self, row: Row, case: Case, now: str) -> None:
        receipt, approver = guard.signed(row), row.fields["approver"]
        # With no time given: a gate takes no key that its policy revokes, whatever the clock says.
        signer = guard.signer(receipt, case, self._askers(case), self.logged[row.fields["policy"]])
        need(signer == approver, f"the key is not {approver}'s")
        signed_reason = {"$ref": receipt.statement.reason}
        need(row.fields["reason"] == signed_reason, "the reason is not the one that was signed")
        if self.trusted:
            refusal = f"your policy does not give this key to {approver}, or had revoked it by then"
            need(self._trusts(row, now), refusal)
            self.counts["revoked keys"] += not self._trusts(row, "~")  # After every time.

    def _trusts(self, row: Row, now: str) -> bool:
        """One trusted policy must give the signer this key, and none may have revoked it."""
        for policy in self.trusted:
            with suppress(ReceiptRefused):
                key = guard.signed(row).check(policy)
                if policy.holder(key, now) == row.fields["approver"]:
                    return all(
                        now < revoked.at
                        for other in self.trusted
                        for approver in other.approvers.values()
                        for revoked in approver.revoked
                        if revoked.key == key
                    )
        return False

    def _tally(self, row: Row, case: Case) -> guard.Tally:
        return guard.tally(case, self._askers(case), self.logged[row.fields["policy"]])

    def _decision(self, row: Row, case: Case) -> None:
        recorded = row.fields["verdict"], row.fields["approvers"]
        if recorded not in self.requests.cases[case.id].noes:  # A no that counted once stands.
            tally = self._tally(row, case)
            backed = tally.verdict and recorded == (tally.verdict, list(tally.signers))
            need(backed, "the signatures do not come to this decision")

    def _pass(self, row: Row, case: Case) -> None:
        band, attempt = case.header.rule.band, row.fields["attempt"]
        need(band != "deny" and not case.stopped, "an action passed that was denied or rejected")
        need(attempt == len(case.passes) + 1, "the attempts are not numbered in order")
        if band == "halt":
            closed = case.closed or case.expired(row.time)
            need(not closed, "an action passed on a request that was closed or expired")
            need(attempt == 1 or row.fields.get("idempotent"), "one signature was used twice")
            enough = self._tally(row, case).verdict == "approve"
            need(enough, "an action passed without the signatures that its rule asks for")
