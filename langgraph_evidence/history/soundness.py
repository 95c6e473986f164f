"""The check behind each line of a list: a request's own rows, values and signatures.

Each function returns what is wrong, or None. `verify` checks more, but reads the whole thread.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress

from langgraph_evidence.approval import guard
from langgraph_evidence.approval.case import ANSWERABLE, Case
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.errors import EvidenceError, ReceiptRefused
from langgraph_evidence.record import kinds
from langgraph_evidence.store import read, roster, search
from langgraph_evidence.store.ops import Op
from langgraph_evidence.verify.report import MALFORMED

UNREADABLE = "its rows cannot be read"


class Checker:
    """`trusted` is the reader's policy. If there is one, only its keys count."""

    def __init__(self, trusted: Policy | None) -> None:
        self._trusted, self._logged = trusted, dict[str, Policy]()

    def signatures(self, case: Case) -> Op[str | None]:
        """Whether the signatures are real, and are what the decision and the passes rest on."""
        try:
            if case.header.digest(case.fields) != case.digest:
                return "its fields do not give its digest"
            for row in case.receipts:
                if fault := self._receipt(case, row, (yield from self._policy(row))):
                    return fault
            return (yield from self._decision(case))
        except (EvidenceError, *MALFORMED):
            return UNREADABLE

    def _policy(self, row: kinds.AboutRequest) -> Op[Policy]:
        """The row's policy, with the approvers that the row knew."""
        if self._trusted and not self._logged:
            self._trusted = (yield from roster.now()).under(self._trusted)
        if (digest := str(row.policy)) not in self._logged:
            self._logged[digest] = yield from roster.logged(digest)
        return self._logged[digest].as_of(row.roster, row.time)

    def _receipt(self, case: Case, row: kinds.Receipt, logged: Policy) -> str | None:
        holder, key = None, ""
        with suppress(ReceiptRefused):
            said, key = (receipt := guard.signed(row)).statement, receipt.check(logged)
            current = row in case.current_receipts
            if said.request == case.id and (said.digest == case.digest or not current):
                holder = logged.holder(key)
        if holder != row.approver:
            return f"the signature at row {row.seq} is not {row.approver}'s for this request"
        # While a request can be answered, a key that has left the policy only stops counting.
        trusted = None if case.status in ANSWERABLE else self._trusted
        if trusted and trusted.as_of(row.roster, row.time).holder(key, row.time) != holder:
            return f"the policy does not give {holder} the key that signed at row {row.seq}"
        return None

    def _decision(self, case: Case) -> Op[str | None]:
        if (decision := case.decision) is None:
            unsigned = case.passes and case.header.rule.band in ("halt", "deny")
            return "it was let through with no approval" if unsigned else None
        agreeing = {
            row.approver: row
            for row in case.current_receipts
            if row.statement["verdict"] == decision.verdict and row.approver in decision.approvers
        }
        backed = bool(agreeing) and agreeing.keys() == set(decision.approvers)
        if backed and decision.verdict == "approve":
            backed = not any(guard.missing(case, agreeing, (yield from self._policy(decision))))
        return None if backed else f"no signatures come to the decision at row {decision.seq}"


def values(case: Case, loaded: read.Values) -> str | None:
    """`loaded` has only values that have their hashes."""
    try:
        lost = any(not (each in loaded.bodies or each in loaded.erased) for each in case.all_fields)
    except MALFORMED:
        return UNREADABLE
    return "a field was changed or removed" if lost else None


def changed_rows(cases: Iterable[Case]) -> Op[Mapping[str, str]]:
    """By request, a row of it that no longer has the hash that the next row holds."""
    rows = {(row.thread, row.seq): row for case in cases for row in case.rows}
    wanted = {(thread, seq + 1) for thread, seq in rows} - rows.keys()
    found = {}
    for following in (*rows.values(), *(yield from search.rows_at(sorted(wanted)))):
        with suppress(EvidenceError, LookupError):  # That is the next row's fault.
            if (row := rows[following.thread, following.seq - 1]).hash != following.prev:
                found[str(row.request)] = f"row {row.seq} was changed"
    return found
