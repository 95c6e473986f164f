"""Checking, row by row, that each request had its rule, and each answer what it takes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta

from langgraph_evidence.approval import guard
from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.request import Header
from langgraph_evidence.approval.rule import Match
from langgraph_evidence.errors import ReceiptRefused
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import ERASED, canonical, timestamp
from langgraph_evidence.record.rows import Row
from langgraph_evidence.requests.fields import disclosed
from langgraph_evidence.store.read import Values
from langgraph_evidence.verify import findings, sequence
from langgraph_evidence.verify.findings import Asked, same_rule
from langgraph_evidence.verify.order import OrderCheck
from langgraph_evidence.verify.remainders import fields_of
from langgraph_evidence.verify.report import Finding, need
from langgraph_evidence.verify.seal_file import SKEW

_NEVER = "~"  # It sorts after every time.
_MOVED = "it counts a key for someone who got that key after it had signed"


def _check_times(header: Header, time: str) -> None:
    """Lists go by the header's times, and a seal bounds only the row's."""
    written = datetime.fromisoformat(time)
    dated = timestamp(written - SKEW) <= header.created <= timestamp(written + SKEW)
    need(dated, "the request is not dated as its row is")
    if span := header.rule.expires:
        end = timestamp(datetime.fromisoformat(header.created) + timedelta(seconds=span))
        need((header.expires or _NEVER) <= end, "the request expires later than its rule allows")


class Approvals:
    """One thread's. With `trusted` policies, a signature counts only by a key that they have.

    The requests before row `order.emptied` were erased with all else in the thread.
    """

    def __init__(
        self,
        values: Values,
        order: OrderCheck,
        logged: Mapping[str, Policy],
        trusted: Sequence[Policy],
        counts: Counter[str],
    ) -> None:
        self.values, self.logged = values, logged
        self.emptied, self._checkpoints = order.emptied, order.checkpoints
        self.trusted, self.counts = trusted, counts
        self.yours = [policy for policy in trusted if policy.rules]
        """The others only give keys."""
        self.requests: dict[str, Asked] = {}
        self.findings: list[Finding] = []
        self.unevaluated: list[str] = []
        self._halts: dict[str, set[Match]] = defaultdict(set)
        self._rejected: dict[str, list[Asked]] = defaultdict(list)
        self._replaced: dict[str, set[str]] = defaultdict(set)
        self._ends: set[tuple[str, str, int]] = set()

    def check(self, row: Row, now: str) -> None:
        """`now` is the latest time of any row so far: no row is older than those before it."""
        if isinstance(row, kinds.Request):
            self._request(row)
            return
        asked = self.requests[str(row.request)]
        match row:
            case kinds.Receipt():
                self._receipt(row, asked, now)
            case kinds.Decision():
                self._decision(row, asked)
                self._weigh_review(row, asked, now)
            case kinds.Reopened():
                self._reopened(asked)
            case kinds.Pass():
                self._pass(row, asked)
                self._weigh_pass(row, asked, now)
            case kinds.Stopped():
                denied = asked.case.header.rule.band == "deny"
                verdicts = ["deny"] if denied else [verdict for verdict, _ in asked.noes]
                backed = row.verdict in verdicts
                need(backed, "no rule and no signature stopped the action so")
            case kinds.Replaced():
                self._replaced[row.by].add(asked.case.id)
            case kinds.Result() | kinds.Outcome():
                self._end(row, asked.case)
        self.findings += sequence.check(row, asked, self.values.erased, self._tally)
        asked.case.apply(row)

    def _request(self, row: kinds.Request) -> None:
        case = Case.of([row])
        header, policy = case.header, self.logged[row.policy]
        place = (row.log, row.thread, row.prev)
        signed_for = (header.log, header.thread, header.head)
        need(signed_for == place, "the request was made for another thread or another history")
        _check_times(header, row.time)
        digest = header.digest(case.fields)
        need(digest == case.digest, "the request's fields do not give its digest")
        old = self.requests.get(row.replaces or "")
        need(old or row.replaces is None, "it replaces no request of the thread")
        linked = self._replaced.pop(case.id, set()) <= {row.replaces}
        need(linked, "it does not name the request that it is said to replace")
        asked = Asked(case, fields_of(case, self.values, policy.personal), old)
        self.requests[case.id] = asked
        unknown = self._rule(asked, policy)
        self.counts["requests"] += 1
        self.counts["other policy"] += bool(self.trusted) and policy not in self.trusted
        if header.rule.band in ("act", "review"):  # It is a yes, with or without its pass.
            self.findings += findings.outside(asked, self.yours, (), row.time)
        if row.seq < self.emptied:
            self.counts["erased requests"] += 1
        elif not asked.whole:
            self.findings += findings.erased_fields(asked, policy, self.yours)
            if paths := unknown.union(*(asked.under(each).unknown for each in self.yours)):
                listed = ", ".join(sorted(paths))
                self.unevaluated.append(f"request {case.id} of thread {row.thread!r} ({listed})")

    def _rule(self, asked: Asked, policy: Policy) -> set[str]:
        """Returns the paths whose conditions could not be evaluated."""
        rule, earlier = asked.case.header.rule, self._halts[asked.case.header.name]
        rules, unknown = asked.under(policy)
        given = any(same_rule(rule, each) for each in rules) or (unknown and rule.band == "deny")
        # After a rejection, or in doubt, a gate goes on asking under the earlier request's rule.
        held = rule in earlier and any(rule.covers(each, timed=False) for each in rules)
        need(given or held, "the logged policy does not give this action the recorded rule")
        if rule.band == "halt":
            earlier.add(rule)
        return unknown

    def _receipt(self, row: kinds.Receipt, asked: Asked, now: str) -> None:
        receipt, approver, case = guard.signed(row), row.approver, asked.case
        need(
            case.header.rule.band in ("halt", "review"), "a rule decided the request, not a person"
        )
        # With no time given: a gate takes no key that its policy revokes, whatever the clock says.
        signer = guard.signer(receipt, case, asked.askers, self.logged[row.policy])
        need(signer == approver, f"the key is not {approver}'s")
        signed_reason = {"$ref": receipt.statement.reason}
        need(row.reason == signed_reason, "the reason is not the one that was signed")
        if self.trusted:
            refusal = f"your policy does not give this key to {approver}, or had revoked it by then"
            need(self._trusts(row, now), refusal)
            self.counts["revoked keys"] += not self._trusts(row, _NEVER)
        self.findings += findings.without_role(asked, self.yours, approver)
        self.counts["signatures"] += 1
        all_known = disclosed(case, self.values.marking).all_askers
        self.counts["unknown askers"] += not all_known or ERASED in canonical(asked.askers)
        if receipt.statement.verdict in guard.NO:
            asked.noes.append((receipt.statement.verdict, [approver]))
            if case.opened.seq > self.emptied:
                self._rejected[case.header.name].append(asked)

    def _trusts(self, receipt: kinds.Receipt, now: str) -> bool:
        """One trusted policy must give the signer this key, and none may have revoked it."""
        for policy in self.trusted:
            with suppress(ReceiptRefused):
                key = guard.signed(receipt).check(policy)
                if policy.holder(key, now) == receipt.approver:
                    return all(
                        now < revoked.at
                        for other in self.trusted
                        for approver in other.approvers.values()
                        for revoked in approver.revoked
                        if revoked.key == key
                    )
        return False

    def _tally(self, row: Row, asked: Asked, as_filed: bool) -> tuple[str | None, list[str]]:
        """Not `as_filed` is how the first release counted: by whoever holds each key now."""
        policy = self.logged[str(row.policy)]
        tally = guard.tally(asked.case, asked.askers, policy, as_filed=as_filed)
        return tally.verdict, list(tally.signers)

    def _decision(self, row: kinds.Decision, asked: Asked) -> None:
        recorded = row.verdict, row.approvers
        counted = (self._tally(row, asked, as_filed) for as_filed in (True, False))
        # A no that counted when it was filed counts for good.
        backed = recorded in asked.noes or (recorded[0] and recorded in counted)
        need(backed, "the signatures do not come to this decision")
        need(not asked.case.decision, "the request has a decision already")
        if recorded not in (*asked.noes, self._tally(row, asked, as_filed=True)):
            self.findings.append(asked.finding("moved_key", _MOVED))

    def _reopened(self, asked: Asked) -> None:
        need(asked.case.decision, "it reopens a request that was not decided")
        need(not asked.case.used, "it reopens a request that its gate has answered")

    def _pass(self, row: kinds.Pass, asked: Asked) -> None:
        case, attempt = asked.case, row.attempt
        band = case.header.rule.band
        need(band != "deny" and not case.stopped, "an action passed that was denied or rejected")
        need(attempt == len(case.passes) + 1, "the attempts are not numbered in order")
        if band != "halt":
            return
        closed = case.closed or case.expired(row.time)
        need(not closed, "an action passed on a request that was closed or expired")
        need(attempt == 1 or row.idempotent, "one signature was used twice")
        self.counts["repeated passes"] += attempt > 1
        if self._tally(row, asked, as_filed=True)[0] != "approve":
            enough = self._tally(row, asked, as_filed=False)[0] == "approve"
            need(enough, "an action passed without the signatures that its rule asks for")
            self.findings.append(asked.finding("moved_key", _MOVED))

    def _weigh_pass(self, row: Row, asked: Asked, now: str) -> None:
        rejected = self._rejected[asked.case.header.name]
        self.findings += findings.after_rejection(asked, rejected, self._checkpoints)
        self.findings += findings.outside(asked, self.yours, self._approvers(asked, now), row.time)

    def _weigh_review(self, row: kinds.Decision, asked: Asked, now: str) -> None:
        """Its action has passed already, so no pass will put these signatures to your policies."""
        if (asked.case.header.rule.band, row.verdict) == ("review", "approve"):
            approvers = self._approvers(asked, now)
            self.findings += findings.outside(asked, self.yours, approvers, row.time, reviewed=True)

    def _approvers(self, asked: Asked, now: str) -> set[str]:
        return {
            receipt.approver
            for receipt in asked.case.receipts
            if receipt.statement["verdict"] == "approve" and self._trusts(receipt, now)
        }

    def _end(self, row: kinds.AttemptEnd, case: Case) -> None:
        end = (case.id, row.kind, row.attempt)
        if end[2] in range(1, len(case.passes) + 1):
            need(end not in self._ends, f"the attempt has another {row.kind} already")
        else:  # A task that was told no also comes to an end.
            told_no = end[1:] == ("outcome", 1) and case.stopped and case.verdict != "deny"
            need(told_no, f"no pass stands behind this {row.kind}")
        self._ends.add(end)
