"""Checking, row by row, that each request got the right rule and the signatures it needed."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import chain

from langgraph_evidence.approval import guard
from langgraph_evidence.approval.approver import RULE
from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.request import Header
from langgraph_evidence.approval.roster import THREAD, wish_of
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import ERASED, SKEW, canonical, later
from langgraph_evidence.record.rows import Row
from langgraph_evidence.requests.fields import disclosed
from langgraph_evidence.store.read import Values
from langgraph_evidence.verify import findings
from langgraph_evidence.verify.corrections import corrected, unchecked
from langgraph_evidence.verify.findings import Asked, same_rule
from langgraph_evidence.verify.limits import Recount
from langgraph_evidence.verify.order import OrderCheck
from langgraph_evidence.verify.policies import Policies
from langgraph_evidence.verify.remainders import fields_of
from langgraph_evidence.verify.report import Finding, need

_NEVER = "~"  # It sorts after every time.
_TYPES: dict[str, type] = dict.fromkeys(
    ("key", "run", "call", "task", "place", "ns", "checkpoint"), str
)
_TYPES |= {"attempt": int, "nth": int, "people": int, "roster": int, "checkpoints": dict}
_OF_SIGNING = ("receipt", "decision", "reopened")
_OF_A_CHANGE = ("receipt", "decision", "refused", "cancelled", "withdrawn", "notified")
_LATE_RESULT = "its result was recorded after its step had finished"
_SET_ASIDE = "a person said no, and another row sets that decision aside"
_MOVED = "it counts a key for someone who got that key after it had signed"
_BORROWED = (
    "it has the idempotency key of a request for another action, so a limit takes it for a retry"
)
_AHEAD = "its pass is counted well after its own time, which changes the order in which limits fill"
_REPEATED = (
    "one approval let the action through again, though it had returned or was not "
    "declared safe to repeat at first"
)


def _check_times(header: Header, time: str) -> None:
    """Readers show the header's times, but a seal vouches only for the time of the row."""
    dated = later(time, -SKEW) <= header.created <= later(time, SKEW)
    dated = dated and later(header.created, 0) == header.created  # No offset from UTC.
    need(dated, "the request is not dated as its row is")
    need(
        header.expires is None or later(header.expires, 0) == header.expires,
        "its expiry is malformed",
    )
    if span := header.rule.expires:
        end = later(header.created, span)
        need((header.expires or _NEVER) <= end, "the request expires later than its rule allows")


class Approvals:
    """Checks one thread's requests."""

    def __init__(
        self,
        values: Values,
        order: OrderCheck,
        policies: Policies,
        counts: Counter[str],
        recount: Recount,
    ) -> None:
        self.values, self.order, self.counts, self.recount = values, order, counts, recount
        self.policies, self.logged = policies, policies.logged
        self.requests: dict[str, Asked] = {}
        self.findings: list[Finding] = []
        self.unevaluated: list[str] = []
        self._objected: dict[str, list[Asked]] = defaultdict(list)
        """By gate, the requests that someone rejected or corrected."""
        self._rejected: dict[str, list[Asked]] = defaultdict(list)
        self._replaced: dict[str, set[str]] = defaultdict(set)
        self._by_key: dict[str, dict[object, object]] = defaultdict(dict)
        """For each idempotency key, all that is proven of the action that passed with it."""
        self._last_signed: dict[str, str] = {}
        self._opened: dict[str, str] = {}
        """For each request, the latest time of any row up to its own."""
        self._attempt_ends: set[tuple[str, str, int]] = set()
        self._counted: dict[bool, guard.Tally] = {}
        """The tallies for the row that is being checked."""

    def _go_by(self, row: kinds.AboutRequest, now: str) -> None:
        self._counted = {}
        self.policies.go_by(row, now)

    def check(self, row: Row, now: str) -> None:
        """`now` is the latest time of any row or seal so far, so that backdating gains nothing."""
        typed = (type(row.fields[key]) is _TYPES[key] for key in _TYPES.keys() & row.fields.keys())
        need(all(typed), "it does not have the recorded form")
        if isinstance(row, kinds.AboutRequest):
            self._go_by(row, now)
        if isinstance(row, kinds.Request):
            self._request(row)
            self._opened[row.request] = now
            return
        asked = self.requests[str(row.request)]
        need(
            row.kind in _OF_A_CHANGE or not asked.case.changes_approvers,
            "no gate takes this request",
        )
        if asked.case.changes_approvers and row.kind in ("cancelled", "withdrawn"):
            need(not asked.case.receipts, "it calls off a change of approvers that was answered")
        match row:
            case kinds.Receipt():
                asked = self._correction(row, asked)
                self._receipt(row, asked, now)
            case kinds.Decision():
                self._decision(row, asked)
                if row.verdict == "approve":
                    self._weigh_review(row, asked, now)
            case kinds.Reopened():
                need(asked.case.decision, "it reopens a request that was not decided")
                need(not asked.case.used, "it reopens a request that its gate has answered")
            case kinds.Pass():
                self._pass(row, asked)
                self._weigh_pass(row, asked, now)
            case kinds.Stopped():
                denied = asked.case.header.rule.band == "deny"
                verdicts = ["deny"] if denied else [verdict for verdict, _ in asked.rejections]
                unsigned = not verdicts and row.verdict == asked.case.ending_at(row.time)
                need(
                    unsigned or row.verdict in verdicts,
                    "no rule and no signature stopped the action so",
                )
            case kinds.Cancelled():
                waits = asked.case.can_be_cancelled and not asked.rejections
                need(waits, "it cancels a request at which no gate waits for an answer")
            case kinds.Bound():
                need("" in row.checkpoints, "it does not have the recorded form")
            case kinds.Replaced():
                self._replaced[row.by].add(asked.case.id)
            case kinds.Result() | kinds.Outcome():
                self._end(row, asked.case)
        self._check_sequence(row, asked)
        asked.case.apply(row)

    def finish(self) -> None:
        """Readers count the receipts themselves, so leaving out a `decision` row hides nothing."""
        for asked in self.requests.values():
            case = asked.case
            if asked.rejections and case.verdict == "approve":
                self.findings.append(asked.finding("reopened_rejection", _SET_ASIDE))
            if case.receipts and not (case.decided or asked.rejections):
                self._go_by(case.receipts[-1], now := self._last_signed[case.id])
                people = {
                    row.approver for row in case.receipts if self.policies.trusted_key(row, now)
                }
                logged, _ = self._tally(case.receipts[-1], asked, as_filed=True)
                if logged == "approve" or len(people) >= case.header.rule.quorum:
                    self._weigh_review(case.receipts[-1], asked, now)

    def _request(self, row: kinds.Request) -> None:
        case = Case.of([row])
        header, policy = case.header, self.logged[row.policy]
        place = (row.log, row.thread, row.prev)
        signed_for = (header.log, header.thread, header.head)
        need(signed_for == place, "the request was made for another thread or another history")
        _check_times(header, row.time)
        digest = header.digest(case.fields)
        signed = canonical(header.model_dump(mode="json"))  # Reading it can convert a type.
        as_signed = canonical(row.header) == signed and f'"header":{signed}' in row.body
        as_signed &= header.corrects is None
        need(as_signed and digest == case.digest, "the request's fields do not give its digest")
        enrols = row.thread == THREAD and header.rule.name == RULE
        if enrols or case.changes_approvers:
            as_signed = bool(enrols and policy.enrolment and wish_of(row))
            need(as_signed, "its change of approvers is not the one that is signed")
        old = self.requests.get(row.replaces or "")
        need(old or row.replaces is None, "it replaces no request of the thread")
        linked = self._replaced.pop(case.id, set()) <= {row.replaces}
        need(linked, "it does not name the request that it is said to replace")
        asked = Asked(case, fields_of(row, self.values, policy.personal), old)
        self.requests[case.id] = asked
        unknown = self._rule(asked, policy)
        self.counts["requests"] += 1
        trusted = self.policies.trusted
        self.counts["other policy"] += bool(trusted) and policy not in trusted
        self.counts["other people"] += self.policies.has_other_people(policy)
        if header.rule.band in ("act", "review"):  # The rule itself lets the action through.
            ways = findings.ways(asked, self.policies.yours, lambda _: [], row.time)
            self.findings += findings.outside(asked, ways)
        if row.seq < self.order.emptied_at:
            self.counts["erased requests"] += 1
        else:
            self._report_undisclosed(asked, policy, unknown)

    def _report_undisclosed(self, asked: Asked, policy: Policy, unknown: set[str]) -> None:
        if not (asked.whole or asked.case.changes_approvers):
            self.findings += findings.erased_fields(asked, policy, self.policies.yours)
            if paths := unknown.union(*(asked.under(each).unknown for each in self.policies.yours)):
                place = f"request {asked.case.id} of thread {asked.case.opened.thread!r}"
                if (text := f"{place} ({', '.join(sorted(paths))})") not in self.unevaluated[-1:]:
                    self.unevaluated.append(text)

    def _correction(self, row: kinds.Receipt, asked: Asked) -> Asked:
        if not row.corrects:
            need(row.also is None, "it does not have the recorded form")
            return asked
        opening, policy = self.logged[asked.case.opened.policy], self.logged[row.policy]
        before = asked
        asked = self.requests[asked.case.id] = corrected(asked, row, self.values, opening, policy)
        self._objected[asked.case.header.name].append(asked)
        if row.seq > self.order.emptied_at:
            self.findings += unchecked(before, asked, row)
            self._report_undisclosed(asked, opening, asked.under(policy).unknown)
        return asked

    def _rule(self, asked: Asked, policy: Policy) -> set[str]:
        """Checks the recorded rule. Returns the paths whose conditions could not be evaluated."""
        rule, (rules, unknown) = asked.case.header.rule, asked.under(policy)
        asked.logged_rules = rules
        denies = (rule.band, rule.observed) == (
            ("act", "deny") if policy.observe else ("deny", None)
        )
        given = any(same_rule(rule, each) for each in rules) or (unknown and denies)
        # After a rejection, or an attempt of unknown outcome, a gate keeps a stricter earlier rule.
        held = any(rule.covers(r, timed=False) and not r.covers(rule, timed=False) for r in rules)
        if held and rule.band == "halt":
            asked.held_by = next(self._holders(asked), None)
        fits = (given or asked.held_by) and (rule.why is None or denies)
        need(fits, "the logged policy does not give this action the recorded rule")
        return unknown

    def _holders(self, asked: Asked) -> Iterator[Asked]:
        """The rejected requests, and the signed ones that it replaces, whose rule it has.

        Each is in the form that got that rule: as proposed, or as corrected.
        """
        # An erasure withdraws a corrected request, so that nothing replaces it.
        objected = self._objected[asked.case.header.name]
        earlier = (each for each in objected if each.rejections or each.case.closed)
        replaced = (each for each in asked.lineage() if each.case.passes or each.case.corrections)
        for each in chain(earlier, replaced):
            forms = [(each.case.header.rule, each.forms[-1])]
            if each.rejections and (also := each.case.also):
                forms.append((also.without_editable(), self.requests[each.case.id]))
            for old, form in forms:
                if asked.case.header.rule in (old, old.model_copy(update={"escalate": None})):
                    yield form

    def _receipt(self, row: kinds.Receipt, asked: Asked, now: str) -> None:
        receipt, approver, case = guard.signed(row), row.approver, asked.case
        signable = case.header.rule.band in ("halt", "review")
        need(signable, "a rule decided the request, not a person")
        # No time is passed, because a gate refuses a revoked key whatever the date of revocation.
        policy = self.logged[row.policy]
        signer = guard.signer(receipt, case, asked.askers, policy, row.time, None, row.corrects)
        as_signed = (
            canonical(row.fields[k]) == canonical(v) for k, v in receipt.model_dump().items()
        )
        need(all(as_signed), "it does not have the recorded form")
        need(signer == approver, f"the key is not {approver}'s")
        signed_reason = {"$ref": receipt.statement.reason}
        need(row.reason == signed_reason, "the reason is not the one that was signed")
        if self.policies.trusted:
            refusal = f"your policy does not give this key to {approver}, or had revoked it by then"
            need(key := self.policies.trusted_key(row, now), refusal)
            self.counts["revoked keys"] += self.policies.revoked_since(key or "")
        self.findings += findings.without_role(
            asked, self.policies.yours, row, partial(self.policies.key_under, row, now)
        )
        self.counts["other people"] += self.policies.has_other_people(policy)
        self.counts["signatures"] += 1
        self._last_signed[case.id] = now
        all_known = disclosed(case, self.values.marking).all_askers
        self.counts["unknown askers"] += not all_known or ERASED in canonical(asked.askers)
        if receipt.statement.verdict not in guard.NO:
            self.findings += findings.dated_back(asked, row.time, receipt.statement.time, now)
        else:
            asked.rejections.append((receipt.statement.verdict, [approver]))
            self._objected[case.header.name].append(asked)
            if case.opened.seq > self.order.emptied_at:
                self._rejected[case.header.name] += asked.forms

    def _tally(self, row: Row, asked: Asked, as_filed: bool) -> tuple[str | None, list[str]]:
        """Without `as_filed`, a key counts for its holder now, as in the first release."""
        if (tally := self._counted.get(as_filed)) is None:
            policy = self.logged[str(row.policy)]
            tally = guard.tally(asked.case, asked.askers, policy, as_filed=as_filed, now=row.time)
            self._counted[as_filed] = tally
        return tally.verdict, list(tally.signers)

    def _tallies(self, row: Row, asked: Asked) -> Iterator[tuple[str | None, list[str]]]:
        return (self._tally(row, asked, as_filed) for as_filed in (True, False))

    def _decision(self, row: kinds.Decision, asked: Asked) -> None:
        recorded = row.verdict, row.approvers
        # A rejection that was valid when it was filed stays valid under any later policy.
        backed = recorded in asked.rejections or recorded in self._tallies(row, asked)
        need(backed, "the signatures do not come to this decision")
        need(not asked.case.decision, "the request has a decision already")
        need(not asked.case.stopped, "it decides a request that its gate has answered")
        if recorded not in (*asked.rejections, self._tally(row, asked, as_filed=True)):
            self.findings.append(asked.finding("moved_key", _MOVED))

    def _pass(self, row: kinds.Pass, asked: Asked) -> None:
        case, attempt = asked.case, row.attempt
        band = case.header.rule.band
        stopped = case.stopped or case.cancelled
        need(band != "deny" and not stopped, "an action passed that was denied or rejected")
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

    def _weigh_pass(self, row: kinds.Pass, asked: Asked, now: str) -> None:
        header, rejected = asked.case.header, self._rejected[asked.case.header.name]
        signed = max((receipt.statement["time"] for receipt in asked.case.receipts), default="")
        last = max(now, signed)
        if header.rule.band == "halt":
            opened = self._opened[header.id]
            self.findings += findings.misdated(asked, self.policies.yours, row.time, opened)
            self.findings += findings.dated_back(asked, row.time, signed, now)
        self.findings += findings.after_rejection(asked, rejected, self.order.checkpoints.values())
        # A pass that is dated back still came after its signatures, and after the rows before it.
        time = max(row.time, later(last, -SKEW))
        ways = findings.ways(
            asked, self.policies.yours, partial(self.policies.approvals, asked.case, now), time
        )
        self.findings += findings.outside(asked, ways)
        known = self._by_key[asked.case.opened.key]
        if sum(known.setdefault(name, trait) != trait for name, trait in asked.traits.items()):
            self.findings.append(asked.finding("borrowed_key", _BORROWED))
        if row.counted > later(row.time, SKEW):
            self.findings.append(asked.finding("limit_total", _AHEAD))
        self.recount.add(row, asked, self.values, self.logged[row.policy], ways)
        if band := header.rule.observed:
            message = f"{header.name!r} was let through by observe, where its rule says {band}"
            self.findings.append(asked.finding("observed", message))

    def _weigh_review(self, row: Row, asked: Asked, now: str) -> None:
        """A reviewed action has no later `pass` row, so its signatures are weighed here."""
        if asked.case.header.rule.band == "review":
            approvals = partial(self.policies.approvals, asked.case, now)
            ways = findings.ways(asked, self.policies.yours, approvals, row.time, reviewed=True)
            self.findings += findings.outside(asked, ways)

    def _end(self, row: kinds.AttemptEnd, case: Case) -> None:
        end = (case.id, row.kind, row.attempt)
        if end[2] in range(1, len(case.passes) + 1):
            need(end not in self._attempt_ends, f"the attempt has another {row.kind} already")
        else:  # A task whose action was rejected has an outcome too, without a pass.
            rejected = end[1:] == ("outcome", 1) and case.stopped and case.verdict != "deny"
            need(rejected, f"no pass stands behind this {row.kind}")
        self._attempt_ends.add(end)

    def _check_sequence(self, row: Row, asked: Asked) -> None:
        """Whether a gate can write this row next. `asked.case` has the rows before it."""
        case = asked.case
        halt = case.header.rule.band == "halt"
        counted = self._tallies(row, asked)
        if case.closed and not case.used:
            need(
                row.kind in ("refused", "carried", "bound", "notified"),
                "the request was closed before this row",
            )
        if case.cancelled:
            need(row.kind not in _OF_SIGNING, "the request was cancelled before this row")
        match row:
            case kinds.Receipt():
                receipt = guard.signed(row)
                need(not guard.filed_as(receipt, case), "the receipt was filed already")
                takes = case.status != "used" and not all(verdict for verdict, _ in counted)
                need(takes, "the request was decided before this receipt")
                in_time = receipt.statement.verdict in guard.NO or not case.expired(row.time)
                need(in_time, "an approval was filed after the request expired")
            case kinds.Decision() | kinds.Reopened():
                need(halt or case.header.rule.band == "review", "a rule decided the request")
                # This is only a finding, because the first release wrote such rows.
                approves = isinstance(row, kinds.Decision) and row.verdict == "approve"
                if case.verdict in guard.NO or (asked.rejections and approves):
                    self.findings.append(asked.finding("reopened_rejection", _SET_ASIDE))
            case kinds.Pass() if halt and not case.passes:
                decided = case.verdict == "approve" and ("approve", [*case.approvers]) in counted
                need(decided, "no decision names the signatures on which the action passed")
            case kinds.Pass() if halt:
                recorded = case.result and case.returned and not case.result.lossy
                if recorded or not case.passes[0].idempotent:
                    self.findings.append(asked.finding("repeated_pass", _REPEATED))
            case kinds.Stopped():
                need(not case.stopped, "the request was stopped already")
                # The first release could pass after a rejection. That pass gets its own finding.
                decided = row.verdict in (case.verdict, "expired") or (halt and bool(case.passes))
                need(decided, "no decision stands behind this stop")
            case kinds.Result():
                need(None in (row.returned, row.error), "the action both returned and failed")
                ends = (each for each in case.rows if isinstance(each, kinds.Outcome))
                if (row.attempt, "finished") in ((end.attempt, end.ended) for end in ends):
                    self.findings.append(asked.finding("late_result", _LATE_RESULT))
            case kinds.Withdrawn() if case.used:
                by_erasure = any(digest in self.values.erased for digest in case.fields)
                waits = by_erasure and case.status == "review"
                need(waits, "it withdraws a request at which no gate waits")
