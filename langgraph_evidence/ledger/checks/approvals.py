"""Checking, row by row, that every pass in a thread had what its rule asked for."""

from __future__ import annotations

from collections import Counter

from langgraph_evidence.approval import guard
from langgraph_evidence.approval.case import Case, Entry
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.ledger.checks.report import Broken
from langgraph_evidence.ledger.export.verify import Fault, check_remainders
from langgraph_evidence.ledger.inbox import asked_by, request_from
from langgraph_evidence.record.rows import Row
from langgraph_evidence.store import read
from langgraph_evidence.store.ops import Op


class Approvals:
    """With a `trusted` policy, a signature counts only if that gives its key to its signer."""

    def __init__(self, values: read.Values, trusted: Policy | None, counts: Counter[str]) -> None:
        self.values, self.trusted, self.counts = values, trusted, counts
        self.cases: dict[str, Case] = {}
        self._askers: dict[str, list[str]] = {}
        self._policies: dict[str, Policy] = {}

    def check(self, row: Row) -> Op[None]:
        if (digest := row.fields.get("policy")) and digest not in self._policies:
            self._policies[digest] = yield from read.policy(digest)
        if row.kind == "request":
            fault = self._request(row)
        elif (case := self.cases.get(row.fields["request"])) is None:
            fault = "it is about a request that the thread does not have"
        else:
            check = {"receipt": self._receipt, "decision": self._decision, "pass": self._pass}
            fault = check[row.kind](row, case) if row.kind in check else None
            case.apply(row)
        if fault:
            raise Broken(row.seq, fault)

    def _request(self, row: Row) -> str | None:
        case, fields = Case.of([row]), row.fields
        header = case.header
        if header.id in self.cases:
            return "the request's id is used twice"
        self.cases[header.id] = case
        position = (fields["request"], fields["log"], row.thread, fields["prev"])
        if (header.id, header.log, header.thread, header.head) != position:
            return "the request was made for another thread or another history"
        if header.digest(case.fields) != case.digest:
            return "the request's fields do not give its digest"
        leaves = {digest: self.values.legible.top({"$ref": digest}) for digest in case.fields}
        proven = [leaves.pop(digest) for digest in list(leaves) if digest in self.values.bodies]
        try:
            check_remainders(proven, list(leaves.values()))
        except Fault as fault:
            return str(fault)
        request = request_from(case, self.values)
        self._askers[header.id] = asked_by(request)
        whole = len(request.salts) == len(case.fields)
        policy = self._policies[fields["policy"]]
        if whole and policy.match(header.name, request.sections["action"]) != header.rule:
            return "the logged policy does not give this action the recorded rule"
        self.counts["requests"] += 1
        self.counts["other policy"] += self.trusted is not None and policy != self.trusted
        return None

    def _receipt(self, row: Row, case: Case) -> str | None:
        receipt, approver = guard.signed(row), row.fields["approver"]
        policy = self._policies[row.fields["policy"]]
        if guard.signer(receipt, case, self._askers[case.id], policy, row.time) != approver:
            return f"the key is not {approver}'s"
        if row.fields["reason"] != {"$ref": receipt.statement.reason}:
            return "the reason is not the one that was signed"
        if self.trusted and self.trusted.holder(receipt.check(self.trusted), row.time) != approver:
            return f"your policy does not give this key to {approver}, or had revoked it by then"
        self.counts["signatures"] += 1
        return None

    def _tally(self, row: Row, case: Case) -> guard.Tally:
        policy = self._policies[row.fields["policy"]]
        return guard.tally(case, self._askers[case.id], policy)

    def _decision(self, row: Row, case: Case) -> str | None:
        tally = self._tally(row, case)
        if (tally.verdict, list(tally.signers)) != (row.fields["verdict"], row.fields["approvers"]):
            return "the signatures do not come to this decision"
        return None

    def _pass(self, row: Row, case: Case) -> str | None:
        band = case.header.rule.band
        if band == "deny" or case.stopped:
            return "an action passed that was denied or rejected"
        if row.fields["attempt"] != len(case.passes) + 1:
            return "the attempts are not numbered in order"
        if band != "halt":
            return None
        if case.closed or case.expired(row.time):
            return "an action passed on a request that was closed or expired"
        if case.passes and not row.fields.get("idempotent"):
            return "one signature was used twice"
        if self._tally(row, case).verdict != "approve":
            return "an action passed without the signatures that its rule asks for"
        return None

    def check_index(self, entries: list[Entry]) -> None:
        listed = {entry.id: entry for entry in entries}
        for case in self.cases.values():
            if listed.pop(case.id, None) != case.entry():
                raise Broken(
                    case.opened.seq, "evidence_requests differs from the rows; run rebuild"
                )
        for request in listed:
            raise Broken(None, f"evidence_requests lists {request}, but its rows are gone")
