"""The policies by which a thread's rows are checked, and whose key each of them accepts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

from langgraph_evidence.approval import guard
from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.roster import THREAD
from langgraph_evidence.errors import ReceiptRefused
from langgraph_evidence.record import kinds
from langgraph_evidence.verify.report import need
from langgraph_evidence.verify.seal_file import SealFile, sealed_changes

_UNKNOWN_CHANGE = f"it relies on an enrolment or revocation that thread {THREAD!r} does not prove"


class Policies:
    """`logged` are the log's, by digest. `trusted` are those of whoever checks: if there are any, a
    signature counts only if one of them lists its key.

    Both have the approvers whom the row knew that was last given to `go_by`.
    """

    def __init__(
        self, logged: Mapping[str, Policy], trusted: Sequence[Policy], seals: Sequence[SealFile]
    ) -> None:
        self._logged_today, self._trusted_today, self._seals = logged, trusted, seals
        self.logged, self.trusted = dict(logged), trusted

    @property
    def yours(self) -> list[Policy]:
        """The trusted policies that have rules, and not only keys."""
        return [policy for policy in self.trusted if policy.rules]

    def go_by(self, row: kinds.AboutRequest, now: str) -> None:
        if row.policy is None:
            return
        logged = self._logged_today[row.policy]
        need(logged.knows(row.roster), _UNKNOWN_CHANGE)
        # In the thread of the changes themselves, the rows' order says what came first.
        last = row.seq - 1 if (row.thread, row.kind) == (THREAD, "receipt") else row.roster
        sealed = sealed_changes(self._seals, row.thread, row.seq)
        self.logged[row.policy] = logged.as_of(last, now, sealed)
        self.trusted = [policy.as_of(last, now, sealed) for policy in self._trusted_today]

    def trusted_key(
        self, receipt: kinds.Receipt, now: str, among: Sequence[Policy] = ()
    ) -> str | None:
        """The signer's key, if a trusted policy gives it to them and none has revoked it."""
        for policy in among or self.trusted:
            with suppress(ReceiptRefused):
                key = guard.signed(receipt).check(policy)
                if policy.holder(key, now) == receipt.approver:
                    return None if any(p.has_revoked(key, now) for p in self.trusted) else key
        return None

    def key_under(self, receipt: kinds.Receipt, now: str, policy: Policy) -> str | None:
        """A key that another of your policies has enrolled gets no role from this one.

        Nor does one that it lists, unless this one gives that person no keys at all.
        """
        person = policy.approvers.get(receipt.approver)
        has_keys = person and (person.all_keys or person.revoked)
        others = (one.as_written for one in self.trusted if not (has_keys and one.rules))
        return self.trusted_key(receipt, now, [policy, *others])

    def approvals(self, case: Case, now: str, policy: Policy) -> list[kinds.Receipt]:
        """Those that count under one of your policies: one for each key."""
        found = {}
        for receipt in case.current_receipts:
            key = self.key_under(receipt, now, policy)
            if key and receipt.statement["verdict"] == "approve":
                found[key] = receipt
        return list(found.values())

    def revoked_since(self, key: str) -> bool:
        return any(policy.has_revoked(key, "~") for policy in self._trusted_today)  # At any time.

    def has_other_people(self, logged: Policy) -> bool:
        """Readers take names and roles from the logged policy, and no signature covers those."""
        theirs, *yours = (
            {id: (one.name, {*one.roles}) for id, one in policy.approvers.items()}
            for policy in (logged, *self.yours)
        )
        return bool(yours) and theirs not in yours
