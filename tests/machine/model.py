"""What one gate in one thread must do, written from the docs and not from the code.

It imports nothing of the package. It is told what people did, and which action the node brought to
the gate, and says what has to come of it. Where the docs leave a choice, it names what is allowed.
"""

from dataclasses import dataclass, field, replace
from itertools import takewhile
from math import inf

from tests.machine.policy import Policy, Roster, Rule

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
    replaces: "Request | None" = field(default=None, repr=False)
    id: str | None = None
    approvals: list[tuple[str, str, int]] = field(default_factory=list)
    """Each key, whose it was when it signed, and the request's age then."""
    corrections: list[int] = field(default_factory=list)
    """The amounts that approvers have put in the place of `amount`."""
    editors: list[tuple[str, str, int]] = field(default_factory=list)
    """Those approvers, as in `approvals`."""
    also: Rule | None = None
    """The corrected amount's rule, if that asks for more."""
    ended: str | None = None
    """`cancelled` or `expired`."""
    no: str | None = None
    no_by: tuple[str, int] | None = None
    """The key that said no, and the request's age then."""
    passes: int = 0
    roster: Roster | None = field(default=None, repr=False)
    """As it was at the last pass."""
    stopped: bool = False
    returned: bool = False
    reviewed: bool = False
    closed: str | None = None
    """The code with which it was replaced, or `withdrawn`."""

    @property
    def used(self):
        return bool(self.passes or self.stopped)

    @property
    def signed_amount(self):
        return [self.amount, *self.corrections][-1]

    @property
    def rules(self):
        return [self.rule, self.also] if self.also else [self.rule]

    @property
    def soonest(self):
        return min(self.rules, key=lambda rule: rule.minutes or inf)

    def is_for(self, amount):
        return amount in (self.amount, self.signed_amount)

    def lineage(self):
        return [self, *(self.replaces.lineage() if self.replaces else ())]

    def has_quorum(self, policy, approvals):
        """Each rule needs its own. One person can count for both."""
        return all(
            len({policy.signer(key, [rule], age) for key, _, age in approvals} - self.barred)
            >= rule.quorum
            for rule in self.rules
        )

    @property
    def barred(self):
        return {None, *self.askers}


@dataclass(frozen=True, eq=False)
class Receipt:
    request: Request
    key: str
    verdict: str
    minute: int
    document: dict = field(repr=False)
    saw: int = 0
    """How many corrections the request had as its signer saw it."""
    amount: int | None = None
    """What it corrects the amount to."""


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


def further(own, rule):
    """The rule of a corrected amount, if it asks for more signatures or allows less time."""
    sooner = rule.band == "halt" and (rule.minutes or inf) < (own.minutes or inf)
    return rule if sooner or not at_least_as_strict(own, rule) else None


class Model:
    def __init__(self, idempotent):
        self.idempotent, self.policy, self.minute = idempotent, Policy(), 0
        self.requests, self.here, self.at_gate = [], [], False
        self.filed, self.turns, self.dodged = {}, [], []
        self.cut_off = []
        """This turn's requests that waited when an erasure withdrew them."""
        self.passed = {}
        """The minute of each action's last pass in any thread, by its first try and its amount."""

    # Where the thread stands.

    def start(self, actor, newest_checkpoint):
        self.turns.append((newest_checkpoint, {actor}))
        self.arrive()
        self.dodged, self.cut_off = [], []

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
                if self._ending(request):  # Its node is still to be told.
                    continue
                self.cut_off += [request] * (self.status(request) in OPEN)
                if self.status(request) in OPEN or self.in_review(request):
                    request.closed = "withdrawn"

    # What the signatures come to.

    def expired(self, request):
        minutes = request.soonest.minutes
        return minutes is not None and self.minute >= request.opened + minutes

    def age(self, request, signed=inf):
        """For an escalation. The signer's clock may be five minutes behind."""
        return min(self.minute, signed + 5) - request.opened

    def _counting(self, request):
        """A key that has changed hands stands for nobody: its new holder signed nothing."""
        return [
            (key, person, age)
            for key, person, age in request.approvals
            if self.policy.signer(key, request.rules, age) == person
        ]

    def signers(self, request):
        return {person for _, person, _ in self._counting(request)}

    def verdict(self, request):
        enough = request.has_quorum(self.policy, self._counting(request))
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
        age, known = (
            self.filed.get(receipt, self.age(request, receipt.minute)),
            receipt in self.filed,
        )
        corrects = bool(receipt.amount) and not known
        person = self.policy.signer(receipt.key, [request.rule] if corrects else request.rules, age)
        signs = receipt.saw + (bool(receipt.amount) and known)
        reasons = {
            "action_changed": signs != len(request.corrections),
            "not_editable": corrects and self._bars(self.today(receipt.amount, request), request),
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

    def _bars(self, rule, request):
        late = rule.band == "halt" and self.age(request) >= (rule.minutes or inf)
        return late or rule.band == "deny"

    def file(self, receipt):
        request, age = receipt.request, self.age(receipt.request, receipt.minute)
        if receipt not in self.filed and receipt.amount:
            request.corrections.append(receipt.amount)
            request.approvals = []
            request.also = further(request.rule, self.today(receipt.amount, request))
        # Brought again, it adds nothing, least of all for its key's next holder.
        if receipt not in self.filed and receipt.verdict == "approve":
            person = self.policy.signer(receipt.key, request.rules, age)
            request.approvals.append((receipt.key, person, age))
            request.editors += request.approvals * bool(receipt.amount)
        elif receipt not in self.filed:
            request.no, request.no_by = receipt.verdict, (receipt.key, age)
        self.filed.setdefault(receipt, age)
        request.reviewed = request.rule.band == "review" and bool(self.verdict(request))

    def cancel(self, request):
        """Whether that is accepted."""
        if request.rule.band == "halt" and self.status(request) in OPEN and not request.no:
            request.ended = "cancelled"
        return request.ended == "cancelled"

    # Limits.

    def others(self, amount, request):
        """What else has passed. An action counts once, so its own earlier attempts are left out."""
        own = request and request.first_try, amount
        return [(action[1], minute) for action, minute in self.passed.items() if action != own]

    def today(self, amount, request=None, kept=None):
        """The first rule whose limits hold. What is with people under `kept` stays with them."""
        others, rules = self.others(amount, request), self.policy.matches(amount)
        with_room = [rule for rule in rules if rule.has_room(amount, others, self.minute)]
        first = with_room[0]
        if not kept or kept.band != "halt" or first.band == "deny":
            return first
        otherwise = rules[-1] if rules[-1].band == "deny" else first
        among = with_room if first.band == "halt" else rules
        halting = [r for r in among if r.band == "halt" and at_least_as_strict(r, first)]
        return min(halting, key=lambda rule: rule.name != kept.name, default=otherwise)

    def meet_elsewhere(self, amount):
        """The rule that a new thread gets for this amount."""
        rule = self.today(amount)
        if rule.band in ("act", "review"):
            self.passed[object(), amount] = self.minute
        return rule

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
        rule = self._rule_for(amount, same, goes_on=True)
        for review in self.here[::-1] if rule.band in ("act", "review") else ():
            if review.no and (review.rule.band, review.amount) == ("review", amount):
                return self._answer(review, review.no, "a person said no in review")
        if same.returned:
            return self._open(amount, order, same, "in_doubt")
        # What a rule let through is repeated, until the rule for it asks for people.
        if self._doubtful(same) or (same.passes and rule.band == "halt" and not self.idempotent):
            return self._open(amount, order, same, "in_doubt")
        if same.order != order:
            return self._open(amount, order, same, "action_changed")
        if same.rule != rule:
            return self._open(amount, order, same, "rule_changed")
        if self.expired(same):
            return self._open(amount, order, same, "expired")
        if same.corrections and (code := self._voids_correction(same)):
            return self._open(amount, order, same, code)
        if same.rule.band == "halt" and same.passes and not self.verdict(same):
            return self._open(amount, order, same, "not_authorized")
        return self._decide(same)

    def _voids_correction(self, request):
        """The corrected amount is judged anew, and is held by any no to that amount."""
        amount, also = request.signed_amount, request.also
        noes = [each for each in self.requests if each.no and each.is_for(amount)]
        rule = self._held(self.today(amount, request, also), amount, noes)
        if any(self.policy.signer(k, [request.rule], age) != p for k, p, age in request.editors):
            return "not_authorized"
        if rule.band == "deny":
            return "not_editable"
        return "rule_changed" if further(request.rule, rule) != also else None

    def _ending(self, request):
        late = request.soonest.denies and self.expired(request)
        return request.ended or ("expired" if late and not (request.passes or request.no) else None)

    def _has_ended(self, request):
        request.ended = self._ending(request)
        return bool(request.ended)

    def _backed(self, request):
        """Whether its signatures count under today's policy, or under the one that it opened in."""
        policies = (
            replace(each, roster=each.roster and request.roster)  # None without [enrolment].
            for each in (self.policy, request.policy)
        )
        enough = any(request.has_quorum(policy, request.approvals) for policy in policies)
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
        if outcome == "paid":
            request.passes, request.roster = request.passes + 1, self.policy.roster
        request.stopped |= outcome != "paid"
        if outcome == "paid":
            self.passed[request.first_try, request.signed_amount] = self.minute
        return Expected(outcome, why, request)

    def _open(self, amount, order, old, code):
        rule = self._rule_for(amount, old)
        request = Request(amount, order, rule, self.minute, set(self.askers), self.policy)
        request.replaces = self._follows(amount, old)
        tries = [each for each in self.here if each.amount == amount]
        request.first_try = tries[0] if tries else request
        request.held = rule != self.today(amount, request, rule)
        request.in_doubt = any(self._doubtful(each) for each in tries)
        request.cause = code if self.here else None
        if old:
            old.closed = code
        self.requests.append(request)
        self.here.append(request)
        return self._decide(request)

    def _follows(self, amount, old):
        """Going back to an action that was let through goes on from its request."""
        return old or next((r for r in self.here[::-1] if r.amount == amount and r.passes), None)

    def _rank(self, request, amount):
        """Those that today's approvers signed come first, and the last one for this action."""
        signed = request.has_quorum(self.policy, request.approvals)
        if request.no:
            key, age = request.no_by
            signed |= self.policy.signer(key, request.rules, age) not in request.barred
        same, at = request.is_for(amount), self.requests.index(request)
        return not signed, not same, -at if signed and same else at

    def _rule_for(self, amount, old, goes_on=False):
        """Today's rule, or the strictest of those under which the action is held.

        Unless `old` is a request that `goes_on`, the rule is for one that replaces it.
        """
        last = self._follows(amount, old)
        lineage = last.lineage() if last else []
        tried = next((each for each in self.here if each.amount == amount), None)
        cut_off = [each for each in self.cut_off if each.is_for(amount)]
        own = [*takewhile(lambda each: each.amount == amount, lineage), *cut_off[::-1]]
        kept = next((each.rule for each in own if each.rule.band != "deny"), None)
        fresh, rule = self.today(amount, tried), self.today(amount, tried, kept)
        if goes_on and old.corrections and old.rule in self.policy.matches(amount):
            rule = old.rule  # Its limits judge the amount that would run.

        def holds(earlier):
            here, same = earlier in self.here, earlier.amount == amount
            if earlier in [*lineage, *cut_off] and earlier.corrections:
                return True
            since = here and old in self.here[: self.here.index(earlier)] and old.amount == amount
            told = earlier.used and not (since and old.passes)
            if here and not (same or earlier.closed or told or earlier is old):
                # Its edit was undone: the gate is back at an action that it let through.
                return earlier.no and earlier.is_for(amount)
            if earlier.no:
                return earlier.is_for(amount) or here or earlier in self.dodged
            return same and here and self._doubtful(earlier)

        fresh, rule = (self._held(r, amount, filter(holds, self.requests)) for r in (fresh, rule))
        return fresh if (fresh.band, rule.band) == ("halt", "deny") else rule

    def _held(self, rule, amount, holding):
        for earlier in sorted(holding, key=lambda each: self._rank(each, amount)):
            both = earlier.no and earlier.amount != amount
            both = both and earlier.also in earlier.policy.matches(amount)
            also = [replace(earlier.also, editable=False)] if both else []
            for old_rule in [*also, earlier.rule]:
                if not at_least_as_strict(old_rule, rule):  # It brings no escalation of its own.
                    old_rule = replace(old_rule, escalates=None)
                if old_rule.band == "halt" and stricter(old_rule, rule):
                    rule = old_rule
        return rule
