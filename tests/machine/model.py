"""What one gate in one thread must do, written from the docs and not from the code.

It imports nothing of the package. It is told what people did, and which action the node brought to
the gate, and says what has to come of it. Where the docs leave a choice, it names what is allowed.
"""

from dataclasses import dataclass, field, replace
from math import inf

from tests.machine.policy import Policy, Rule

OPEN = ("waiting", "decided", "review")
STRICTNESS = {"act": 0, "review": 1, "halt": 2, "deny": 3}


@dataclass(eq=False)
class Request:
    amount: int
    order: str | None
    rule: Rule
    opened: int
    askers: set[str]
    policy: Policy = field(repr=False)
    """The one in force when it opened."""
    first_try: "Request | None" = field(default=None, repr=False)
    """The first request for this action at this gate, whose idempotency key this one keeps."""
    in_doubt: bool = False
    held: bool = False
    cause: str | None = None
    """Why it follows another request at its gate, as a refusal code."""
    id: str | None = None
    approvals: list[tuple[str, str, bool]] = field(default_factory=list)
    """Each key, whose it was when it signed, and whether the request had escalated by then."""
    ended: str | None = None
    """`cancelled` or `expired`."""
    no: str | None = None
    no_by: tuple[str, bool] | None = None
    """The key that said no, and whether the request had escalated by then."""
    passes: int = 0
    stopped: bool = False
    returned: bool = False
    reviewed: bool = False
    closed: str | None = None
    """The code with which it was replaced, or `withdrawn`."""

    @property
    def used(self):
        return bool(self.passes or self.stopped)


@dataclass(frozen=True, eq=False)
class Receipt:
    request: Request
    key: str
    verdict: str
    minute: int
    document: dict = field(repr=False)


@dataclass
class Expected:
    outcome: str
    why: str
    request: Request


def at_least_as_strict(rule, other):
    """Whether all signatures that satisfy `rule` also satisfy `other`."""
    if rule.band != other.band:
        return STRICTNESS[rule.band] > STRICTNESS[other.band]
    as_late = other.escalates and other.escalates <= (rule.escalates or 0)
    if rule.escalates and not (as_late or "audit" in other.roles):
        return False
    return rule.quorum >= other.quorum and set(rule.roles) <= set(other.roles)


def stricter(rule, other):
    return at_least_as_strict(rule, other) and not at_least_as_strict(other, rule)


class Model:
    def __init__(self, idempotent):
        self.idempotent, self.policy, self.minute = idempotent, Policy(), 0
        self.requests, self.here, self.at_gate = [], [], False
        self.filed, self.turns, self.dodged = {}, [], []

    # Where the thread stands.

    def start(self, actor, newest_checkpoint):
        self.turns.append((newest_checkpoint, {actor}))
        self.arrive()
        self.dodged = []

    def fork(self, actor, checkpoint, drops_input=False):
        """Those who asked from that checkpoint's turn on are askers again."""
        turn = max(n for n, (before, _) in enumerate(self.turns) if before < checkpoint)
        turn = max(turn - drops_input, 0)
        self.askers.update(*(askers for _, askers in self.turns[turn:]))
        self.ask(actor)

    def ask(self, actor):
        self.askers.update({actor} - {None})

    @property
    def askers(self):
        return self.turns[-1][1]

    def arrive(self):
        """The gate is met afresh: no earlier request counts here."""
        self.leave()
        self.at_gate = True

    def leave(self, finished=False):
        """The node has finished, or the thread has gone elsewhere.

        A no with which the node has not finished holds for the rest of this turn.
        """
        self.dodged += [r for r in self.here if r.no and not (finished and r is self.here[-1])]
        for request in self.here:
            if not (request.used or request.closed):
                request.closed = "withdrawn"
        self.here, self.at_gate = [], False

    def erase_orders(self):
        """A request that has lost a signed field can no longer be compared, or signed."""
        for request in self.requests:
            if request.order not in (None, "[erased]"):
                request.order = "lost"
                if self.status(request) in OPEN or self.in_review(request):
                    request.closed = "withdrawn"

    # What the signatures come to.

    def expired(self, request):
        minutes = request.rule.minutes
        return minutes is not None and self.minute >= request.opened + minutes

    def escalated(self, request, signed=None):
        """The signer's clock may be five minutes behind."""
        start = request.opened + (request.rule.escalates or inf)
        return self.minute >= start and (signed is None or signed >= start - 5)

    def signers(self, request):
        """A key that has changed hands stands for nobody: its new holder signed nothing."""
        return {
            person
            for key, person, escalated in request.approvals
            if self.policy.signer(key, request.rule, escalated) == person
        }

    def verdict(self, request):
        enough = len(self.signers(request)) >= request.rule.quorum
        return request.no or request.ended or ("approve" if enough else None)

    def in_review(self, request):
        """Until a receipt completes it, a review's signatures are counted under today's policy."""
        over = request.reviewed or request.closed == "withdrawn"
        return request.rule.band == "review" and not over

    def status(self, request):
        if request.used:
            return "review" if self.in_review(request) and not self.verdict(request) else "used"
        if request.closed:
            return "withdrawn" if request.closed == "withdrawn" else "replaced"
        return "decided" if self.verdict(request) else "waiting"

    def open(self):
        return [request for request in self.requests if self.status(request) in OPEN]

    def paused(self):
        return any(not (request.used or request.closed) for request in self.here)

    def pending(self):
        return [
            request
            for request in self.requests
            if self.status(request) in ("waiting", "review") and not self.expired(request)
        ]

    def ready(self):
        return [request for request in self.requests if self.status(request) == "decided"]

    # Receipts.

    def objections(self, receipt):
        """Every code with which the receipt may be refused. With none, it must be admitted."""
        request, status = receipt.request, self.status(receipt.request)
        escalated = self.filed.get(receipt, self.escalated(request, receipt.minute))
        person = self.policy.signer(receipt.key, request.rule, escalated)
        known = receipt in self.filed
        reasons = {
            "already_used": status == "used" and not self.in_review(request),
            "already_decided": not known
            and (status in ("decided", "used") or request.ended == "cancelled"),
            "not_authorized": person is None,
            "self_approval": dict(self.policy.holders).get(receipt.key) in request.askers,
            "expired": self.expired(request)
            and (receipt.verdict == "approve" or request.ended == "expired"),
        }
        closed = {request.closed} if request.closed and not self.in_review(request) else set()
        return closed | {code for code, applies in reasons.items() if applies}

    def file(self, receipt):
        request, escalated = receipt.request, self.escalated(receipt.request, receipt.minute)
        # Brought again, it adds nothing, least of all for its key's next holder.
        if receipt not in self.filed and receipt.verdict == "approve":
            person = self.policy.signer(receipt.key, request.rule, escalated)
            request.approvals.append((receipt.key, person, escalated))
        elif receipt not in self.filed:
            request.no, request.no_by = receipt.verdict, (receipt.key, escalated)
        self.filed.setdefault(receipt, escalated)
        request.reviewed = request.rule.band == "review" and bool(self.verdict(request))

    def cancel(self, request):
        """Whether that is accepted."""
        if request.rule.band == "halt" and self.status(request) in OPEN and not request.no:
            request.ended = "cancelled"
        return request.ended == "cancelled"

    # The gate.

    def meet(self, amount, order):
        """What the gate must do with this action. A request that it has to open has no id yet."""
        live = [request for request in self.here if not request.closed]
        same = next((r for r in live[::-1] if r.amount == amount), None)
        unused = next((request for request in live if request.ended or not request.used), None)
        if same is None:
            # Going back to an action that was let through retries it. If an erasure has withdrawn
            # what replaced its request, the gate no longer connects it with the one that waits.
            ran = [n for n, r in enumerate(self.here) if r.amount == amount and r.passes]
            if ran and any(r.closed == "withdrawn" for r in self.here[ran[-1] :]):
                unused = None
            if unused and self._has_ended(unused):
                return self._answer(unused, unused.ended, "it has ended, whatever it has become")
            return self._open(amount, order, unused, "action_changed")
        if same.returned and self._backed(same):  # Also a review that was rejected afterwards.
            return Expected("replayed", "its result is on record", same)
        if same.no and same is not self.here[-1]:
            # Edited away and back. That is an edit like any other, so it is held and asked anew.
            return self._open(amount, order, unused, "action_changed")
        if same.no:
            return self._answer(same, same.no, "a person said no")
        if self._has_ended(same):
            return self._answer(same, same.ended, "it has ended without signatures")
        for review in self.here[::-1] if self._rule_for(amount).band in ("act", "review") else ():
            if review.no and (review.rule.band, review.amount) == ("review", amount):
                return self._answer(review, review.no, "a person said no in review")
        if same.returned:
            return self._open(amount, order, same, "in_doubt")
        if self._doubtful(same):
            return self._open(amount, order, same, "in_doubt")
        if same.order != order:
            return self._open(amount, order, same, "action_changed")
        if same.rule != self._rule_for(amount):
            return self._open(amount, order, same, "rule_changed")
        if self.expired(same):
            return self._open(amount, order, same, "expired")
        if same.rule.band == "halt" and same.passes and not self.verdict(same):
            return self._open(amount, order, same, "not_authorized")
        return self._decide(same)

    def _has_ended(self, request):
        if request.rule.denies and self.expired(request) and not (request.passes or request.no):
            request.ended = request.ended or "expired"
        return bool(request.ended)

    def _backed(self, request):
        """Whether its signatures count under today's policy, or under the one that it opened in."""
        people = (
            {policy.signer(key, request.rule, late) for key, _, late in request.approvals}
            for policy in (self.policy, request.policy)
        )
        enough = any(len(each - {None, *request.askers}) >= request.rule.quorum for each in people)
        return enough or request.rule.band != "halt"

    def _doubtful(self, request):
        """Of a request at this gate, where a node that had finished would no longer be."""
        passed = request.rule.band == "halt" and request.passes
        return passed and not (request.returned or self.idempotent)

    def _decide(self, request):
        if request.rule.band == "deny":
            return self._answer(request, "deny", "the policy denies it")
        if request.rule.band != "halt":
            return self._answer(request, "paid", "a rule allows it")
        if self.verdict(request):
            return self._answer(request, "paid", "it has its signatures")
        why = "it is held" if request.held else "its signatures are short"
        return Expected("paused", "it is in doubt" if request.in_doubt else why, request)

    def _answer(self, request, outcome, why):
        request.passes += outcome == "paid"
        request.stopped |= outcome != "paid"
        return Expected(outcome, why, request)

    def _open(self, amount, order, old, code):
        rule = self._rule_for(amount, old)
        request = Request(amount, order, rule, self.minute, set(self.askers), self.policy)
        request.held = request.rule != self.policy.match(amount)
        tries = [each for each in self.here if each.amount == amount]
        request.first_try = tries[0] if tries else request
        request.in_doubt = any(self._doubtful(each) for each in tries)
        request.cause = code if self.here else None
        if old:
            old.closed = code
        self.requests.append(request)
        self.here.append(request)
        return self._decide(request)

    def _rank(self, request, amount):
        """Those that today's approvers signed come first, and the last one for this action."""

        def people(signatures):
            found = {self.policy.signer(key, request.rule, late) for key, *_, late in signatures}
            return found - {None, *request.askers}

        signed = len(people(request.approvals)) >= request.rule.quorum
        signed |= bool(request.no and people([request.no_by]))
        same, at = request.amount == amount, self.requests.index(request)
        return not signed, not same, -at if signed and same else at

    def _rule_for(self, amount, old=None):
        """Today's rule, or the strictest of those under which the action is held."""
        rule = self.policy.match(amount)
        for earlier in sorted(self.requests, key=lambda each: self._rank(each, amount)):
            same, here = earlier.amount == amount, earlier in self.here
            if here and not (same or earlier.closed or earlier.used or earlier is old):
                continue  # Its edit was undone: the gate is back at an action that it let through.
            holds = (earlier.no and (same or here or earlier in self.dodged)) or (
                same and here and self._doubtful(earlier)
            )
            old_rule = earlier.rule
            if not at_least_as_strict(old_rule, rule):  # It brings no escalation of its own.
                old_rule = replace(old_rule, escalates=None)
            if holds and old_rule.band == "halt" and stricter(old_rule, rule):
                rule = old_rule
        return rule
