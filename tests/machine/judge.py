"""Holds what the real gate did against the model. Each `require` names a promise."""

import re
from collections import Counter
from math import inf

from tests.machine.world import THREAD

NOTHING_RAN = re.compile("nothing ran(?! again)|did not run", re.IGNORECASE)
NOT_AGAIN = re.compile("(ran|run) again")


class Broken(AssertionError):
    def __init__(self, promise, details):
        super().__init__(f"{promise}: {details}")
        self.promise = promise


def require(holds, promise, *details):
    if not holds:
        raise Broken(promise, details)


class Judge:
    def __init__(self, world, model, counts):
        self.world, self.model, self.counts = world, model, counts
        self.payloads, self.keys, self.explained, self.spent = {}, {}, {}, set()
        self.bank = {}
        """When each action was last seen to be paid, by what stands for its key, and its amount."""

    def receipt(self, receipt):
        """Files it in the model if it must be admitted. Returns the codes that may refuse it."""
        objections = self.model.objections(receipt)
        if not objections:
            self.counts["corrections"] += bool(receipt.amount) and receipt not in self.model.filed
            self.model.file(receipt)
        self.counts["stale receipts"] += (
            objections == {"action_changed"} and not receipt.request.closed
        )
        self.counts["corrections denied"] += objections == {"not_editable"}
        self.counts["receipts refused" if objections else "receipts admitted"] += 1
        return objections

    def refusal(self, call, codes, must):
        """The sender hears one of these codes, or why the gate has just asked anew."""
        heard = call.code()
        require(heard or not must, f"not refused, though {min(codes, default='')}", call)
        allowed = codes | {request.cause for request in self.model.here[-1:]}
        allowed |= {"in_doubt" for request in self.model.here[-1:] if request.in_doubt}
        require(not heard or heard in allowed, f"refused as {heard}", call, codes)

    def call(self, call):
        """Follow each execution of the node."""
        expected = [self._meeting(met) for met in call.meetings if met.outcome != "stood down"]
        paid = [each.request for each in expected if each.outcome == "paid"]
        for text in call.messages():
            require(
                not (paid and NOTHING_RAN.search(text)), "said that nothing ran, and paid", text
            )
            repeated = any(request.passes > 1 for request in paid)
            require(not (repeated and NOT_AGAIN.search(text)), "said not again, and paid", text)

    def _meeting(self, met):
        model = self.model
        require(model.at_gate, "the node ran in a thread that had left it", met)
        expected = model.meet(met.amount, met.order)
        request = expected.request
        if met.paid:
            self._backed(met, request)
        require(
            met.outcome == expected.outcome, f"{met.outcome}, though {expected.why}", met, request
        )
        self.counts[met.outcome] += 1
        if met.payload:
            self._identify(request, met.payload["request"]["id"])
            self._keep(request, met.payload)
            self._signed_by(met.payload, request)
        if met.decision is not None:
            self._identify(request, met.decision.request_id)
        if met.paid:
            self._payment(met, request)
        request.returned |= met.returned
        if met.finished:
            model.leave(finished=True)
        return expected

    def elsewhere(self, amount, got):
        """`got` has, for each other thread, the name of its rule and whether it paid."""
        rules = [self.model.meet_elsewhere(amount) for _ in got]
        for rule in self.model.policy.matches(amount):  # A limit fills before the next is tried.
            for _ in range(got.count((rule.name, True))):
                self._within_limits(rule, (object(), amount))
        due = Counter((rule.name, rule.band in ("act", "review")) for rule in rules)
        require(Counter(got) == due, "other threads got the wrong rules", got, due)
        self.counts["races for the last of a limit"] += len(due) > 1

    def _has_room(self, rule, action):
        others = [(other[1], minute) for other, minute in self.bank.items() if other != action]
        return rule.has_room(action[1], others, self.model.minute)

    def _within_limits(self, rule, action):
        require(self._has_room(rule, action), "a rule paid over its limit", rule, self.bank)
        self.bank[action] = self.model.minute
        self.counts["paid under a limit"] += bool(rule.limits)

    def _backed(self, met, own):
        """The promises in their plainest form, which no refinement of the model can loosen."""
        model, action = self.model, (own.first_try, met.paid)
        rules = model.policy.matches(met.paid)
        rule = next(rule for rule in rules if self._has_room(rule, action))
        # A held or a corrected action may have been signed under a rule that is not its own.
        # So may one that stayed with people, although a rule would now let it through.
        stayed = own.rule.band == "halt" and rule.band in ("act", "review")
        self._within_limits(rule if own.corrections or own.held or stayed else own.rule, action)
        here = [request for request in model.here if request.amount == met.amount]
        require(not here or not here[-1].no, "what was rejected ran", met, here)
        require(not here or not here[-1].ended, "what was cancelled or expired ran", met, here)
        if rule.band in ("act", "review"):
            return
        require(rule.band == "halt", "what the policy denies ran", met)
        for request in here[::-1]:
            receipts = [r for r in model.filed if r.request is request and r.verdict == "approve"]
            form = len(request.corrections) if request.signed_amount == met.paid else None
            keys = {r.key for r in receipts if r.saw + bool(r.amount) == form}
            people = {model.policy.signer(key, [rule], model.age(request)) for key in keys}
            people -= request.barred
            if len(people) >= rule.quorum and (model.idempotent or request not in self.spent):
                self.spent.add(request)
                return
        raise Broken("paid without the signatures", (met, here))

    def _keep(self, request, payload):
        """Only a whole request can be signed. After an erasure, people have their older copy."""
        if "unproven" not in payload:
            self.payloads[request.id] = payload

    def _identify(self, request, found):
        if request.id is None:
            reused = [each for each in self.model.requests if each.id == found]
            require(not reused, "an old request stood in for a new one", request, reused)
            request.id = found
        require(request.id == found, "asked anew with no cause", request)

    def _payment(self, met, request):
        require(met.paid == request.signed_amount, "paid another amount than was signed", met)
        self.counts["paid as corrected"] += bool(request.corrections)
        self.counts["paid under two rules"] += bool(request.also)
        self.counts["paid by observe"] += bool(request.rule.observed)
        if request.rule.band == "halt":
            self.counts["paid on signatures"] += 1
            self.counts["paid on two signatures"] += request.rule.quorum > 1
            self.counts["paid again under one key"] += request.passes > 1
            self.counts["paid after escalation"] += any(
                age >= (request.rule.escalates or inf) for *_, age in request.approvals
            )
        if met.decision is None:
            return
        require(met.decision.attempt == request.passes, "the attempt is miscounted", met)
        require(bool(met.decision.edited) == (met.paid != request.amount), "edited is wrong", met)
        require(met.decision.observed == request.rule.observed, "observed is wrong", met)
        if request.rule.band == "halt":
            signers = self.model.signers(request)
            require(set(met.decision.approvers) == signers, "other approvers are named", met)
        origin = request.first_try
        owner = self.keys.setdefault(met.decision.idempotency_key, origin)
        require(owner is origin, "two actions share an idempotency key", request, owner)
        require(len(self.keys) == len(set(self.keys.values())), "a retry has a new key", request)

    def _signed_by(self, payload, request):
        signers, shown = self.model.signers(request), payload["request"]["action"]["amount"]
        require(shown == request.signed_amount, "another amount is put to approvers", payload)
        if not (request.no or request.ended):
            require(
                set(payload["signed_by"]) == signers,
                "signed_by is wrong",
                payload["signed_by"],
                request,
            )

    def inbox(self):
        """The lists say what the gate would do, and each new request is the one that was due."""
        ledger, model = self.world.ledger, self.model
        listed = ledger.decisions(thread=THREAD, limit=10_000)
        listed = sorted(listed, key=lambda item: item["seq"])
        require(
            len(listed) == len(model.requests), "other requests were opened", listed, model.requests
        )
        for item, request in zip(listed, model.requests, strict=True):
            self._identify(request, item["request"])
            self._standing("decisions", item, request)
        for name in ("pending", "ready"):
            payloads, due = getattr(ledger, name)(THREAD), getattr(model, name)()
            found = [payload["request"]["id"] for payload in payloads]
            require(found == [each.id for each in due], f"{name}() is wrong", found, due)
            for payload, request in zip(payloads, due, strict=True):
                self._keep(request, payload)
                self._signed_by(payload, request)
        for request in model.requests:  # Explaining is dear, so only what has changed.
            standing = (model.status(request), model.verdict(request), request.passes)
            if self.explained.get(request) != standing:
                told = self._explain(request)
                if request not in self.explained:
                    self._opened(request, told["could_stop"]["shown"])
                self.explained[request] = standing

    def _standing(self, reader, item, request):
        status = self.model.status(request)
        require(item["status"] == status, f"{reader} has a wrong status", item, status, request)
        if status in ("waiting", "decided"):
            verdict = self.model.verdict(request)
            require(item["verdict"] == verdict, f"{reader} has a wrong verdict", item, request)

    def _explain(self, request):
        told = self.world.ledger.explain(request.id)
        self._standing("explain", {key: told[key] for key in ("status", "verdict")}, request)
        attempts = told["happened"]["attempts"]
        require(len(attempts) == request.passes, "explain miscounts the passes", attempts, request)
        return told

    def _opened(self, request, shown):
        rule = request.rule
        self.counts["requests"] += 1
        self.counts["held"] += request.held
        self.counts["in doubt"] += request.in_doubt
        self.counts["over a limit"] += any(e["what"] == "over_limit" for e in shown["history"])
        require(
            shown["action"] == {"amount": request.signed_amount}, "another action is shown", shown
        )
        found = shown["rule"]
        same = (found.get("name"), found["band"]) == (rule.name, rule.band)
        same &= found.get("observed") == rule.observed
        if rule.roles:
            same &= (set(found["roles"]), found["quorum"]) == (set(rule.roles), rule.quorum)
        require(same, "a request is under the wrong rule", found, request)
        askers = set(shown["asked_by"])
        require(askers >= request.askers, "an asker may approve", askers, request)
        require(askers <= request.askers, "someone who did not ask is barred", askers, request)
        warned = any(entry["what"] == "in_doubt" for entry in shown["history"])
        due = request.in_doubt and rule.band != "deny"  # Nobody is asked about a denial.
        require(warned or not due, "a doubt is not shown", shown, request)
