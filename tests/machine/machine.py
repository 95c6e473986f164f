"""The moves. Each does one thing to the real world and tells the model; the judge compares.

To add a move, write a `@rule` that ends in `self.run(...)` if it can make the node run, and teach
the model what it means. A new kind of policy change is a line in choices.py and a case in
`Policy.changed`. The model changes only for a reason that the docs give.
"""

import sys
from dataclasses import replace
from datetime import timedelta

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from langgraph.types import Command

from tests.machine.choices import (
    ACTORS,
    AGO,
    AMOUNTS,
    ASKERS,
    CHANGES,
    CORRECTIONS,
    CRASHES,
    EDITS,
    INDEX_EDITS,
    JUNK,
    LIMIT_CHANGES,
    LIMIT_EDITS,
    LIMITS,
    LOOSENINGS,
    MISHAPS,
    NOES,
    OBSERVE,
    PEOPLE_CHANGES,
    ROUTES,
    one_of,
)
from tests.machine.judge import Judge, require
from tests.machine.model import Model, Receipt
from tests.machine.policy import NEW_KEYS, OWNERS, PEOPLE, ROLES, Policy, Roster, back
from tests.machine.world import THREAD, Setup, World

when_open = precondition(lambda self: self.model.open())
when_at_the_gate = precondition(lambda self: self.model.at_gate)
when_waiting = precondition(lambda self: self.model.paused() and self.model.pending())
when_signed = precondition(lambda self: self.receipts)


class GateMachine(RuleBasedStateMachine):
    def __init__(self, site, savers, counts):
        super().__init__()
        self.site, self.savers, self.counts, self.world = site, savers, counts, None

    @initialize(
        saver=one_of(range(12)),
        durability=one_of(["sync", "async", "exit"]),
        decorated=st.booleans(),
        idempotent=st.booleans(),
        retries=one_of([False, False, False, True]),
        many=one_of([1, 50]),
        amount=AMOUNTS,
        actor=ASKERS,
    )
    def begin(self, saver, amount, actor, **options):
        setup = Setup(self.savers[saver % len(self.savers)], **options)
        self.model = Model(setup.idempotent)
        self.world = World(self.site, setup, self.model.policy)
        self.judge = Judge(self.world, self.model, self.counts)
        self.receipts, self.policies, self.idle = [], [], False
        self.world.open()
        self.counts.update(["examples", f"examples on {setup.saver}"])
        self.new_input(amount, actor)

    def run(self, act, mishap=None, *, wakes=True):
        due = self.model.at_gate and wakes
        call = self.world.observe(act, mishap)
        self.judge.call(call)
        require(not due or (call.meetings and not call.refused), "the node did not run", call)
        return call

    def on_a_new_branch(self, mishap):
        """Only under "sync" is a new branch sure to be saved before its worker dies."""
        if mishap and self.world.setup.durability != "sync":
            return mishap.replace("dies", "fails")
        return mishap

    @rule()
    def do_nothing(self):
        """Hypothesis pads examples with its simplest rule. This one is free, and is no step."""
        self.idle = True

    # Running the graph.

    @rule(amount=AMOUNTS, actor=ASKERS, mishap=MISHAPS)
    def new_input(self, amount, actor, mishap=None):
        self.model.start(actor, max((id for id, _ in self.world.checkpoints(1)), default=""))
        given = {"amount": amount, "order": "A"}
        self.run(lambda: self.world.invoke(given, actor), self.on_a_new_branch(mishap))

    @precondition(lambda self: self.world.can_leave_a_stream())
    @rule(amount=AMOUNTS, actor=ASKERS)
    def leave_a_stream_at_its_pause(self, amount, actor):
        self.model.start(actor, max((id for id, _ in self.world.checkpoints(1)), default=""))
        self.run(lambda: self.world.stream_to_the_pause({"amount": amount, "order": "A"}, actor))

    @precondition(lambda self: not self.model.at_gate)
    @rule(actor=ASKERS)
    def ask_again(self, actor):
        self.new_input(self.model.requests[-1].amount, actor)

    @when_at_the_gate
    @rule(actor=ACTORS, mishap=MISHAPS)
    def wake(self, actor=None, mishap=None):
        self.run(lambda: self.world.invoke(None, actor), mishap)

    @when_at_the_gate
    @rule(mishap=MISHAPS)
    def resume_ready(self, mishap=None):
        ready = bool(self.model.ready())
        call = self.run(self.world.resume_ready, mishap, wakes=ready)
        require(ready or not call.meetings, "resume_ready ran what was not ready", call)

    @rule(mishap=MISHAPS)
    def run_the_worker(self, mishap=None):
        """It may be backing off, but then the request needs attention."""
        model = self.model
        at_rest = model.policy.observe and model.here and model.here[-1] in model.pending()
        at_rest = at_rest and model.paused()
        call = self.run(self.world.run_the_worker, mishap, wakes=False)
        require(not (at_rest and call.meetings), "observe has set off what was waiting", call)
        waiting = [r for r in model.open() if r.rule.band == "halt" and model.expired(r)]
        listed = {item["request"] for item in self.world.ledger.attention()}
        left = [request for request in model.ready() + waiting if request.id not in listed]
        require(not left or mishap, "a request waits unseen", left)

    @rule(ago=AGO, work=st.booleans())
    def cancel(self, ago, work):
        request = back(self.model.requests, ago)
        accepted = self.world.cancel(request.id)
        require(accepted == self.model.cancel(request), "cancel disagrees", request)
        if work:
            self.run_the_worker()

    # Signing.

    def eligible_keys(self, request):
        """One key for each person who may sign and has not."""
        signer, age = self.model.policy.signer, self.model.age(request)
        people = {signer(key, request.rules, age): key for key in reversed([*OWNERS, *NEW_KEYS])}
        out = {None, *request.askers, *self.model.signers(request)}
        return [
            people[person] for person in ("fay", *PEOPLE) if person in people and person not in out
        ]

    def sign(self, request, key, verdict, amount=None):
        payload = self.judge.payloads[request.id]
        document = self.world.sign(payload, key, verdict, amount)
        saw = len(payload["corrected"]["by"]) if "corrected" in payload else 0
        self.receipts.append(
            Receipt(request, key, verdict, self.model.minute, document, saw, amount)
        )
        return self.receipts[-1]

    def deliver(self, receipt, route, actor=None, mishap=None, update=None):
        world, model, request = self.world, self.model, receipt.request
        if receipt.amount:  # Until earlier passes are counted, only the gate can apply a limit.
            world.ledger.count_limits()
        new, codes = receipt not in model.filed, self.judge.receipt(receipt)
        admitted = not codes and request in model.here and request.rule.band == "halt"
        if route == "submit":
            call = world.observe(lambda: world.ledger.submit(receipt.document))
        elif route == "resume":
            call = world.observe(lambda: world.resume(receipt.document, actor), mishap)
            require(call.meetings or not admitted, "the node did not run", call)
        else:
            answer = {request.id: receipt.document} if route == "by id" else receipt.document
            command = Command(resume=answer, update=update)
            call = world.observe(lambda: world.invoke(command, actor), mishap)
            require(call.meetings or not (admitted or model.paused()), "the node did not run", call)
        self.judge.call(call)
        # A `Command` shows its refusal in the pause, so there is none if the run has gone on.
        heard = route in ("submit", "resume") or (model.paused() and not request.closed)
        # Nor is an expired receipt refused if a rule of today has just let its action through.
        heard = heard and not (codes == {"expired"} and any(met.paid for met in call.meetings))
        self.judge.refusal(call, codes | {request.closed} - {None}, must=codes and new and heard)

    @when_open
    @rule(who=AGO, route=ROUTES, actor=ACTORS, mishap=MISHAPS)
    def approve(self, who, route, actor=None, mishap=None):
        request = self.model.open()[-1]
        key = back(self.eligible_keys(request)[::-1] or ["stranger"], who)
        self.deliver(self.sign(request, key, "approve"), route, actor, mishap)

    @when_open
    @rule(route=ROUTES, mishap=MISHAPS)
    def approve_in_full(self, route, mishap):
        request = self.model.open()[-1]
        for key in self.eligible_keys(request):
            if self.model.verdict(request) or request not in self.model.open():
                break
            self.deliver(self.sign(request, key, "approve"), route, None, mishap)
            self.judge.inbox()

    @when_open
    @rule(verdict=NOES, route=ROUTES, mishap=MISHAPS)
    def say_no(self, verdict, route, mishap):
        request = self.model.open()[-1]
        key = (self.eligible_keys(request) or ["stranger"])[0]
        self.deliver(self.sign(request, key, verdict), route, None, mishap)

    def editable(self):
        """The request that waits, if it can be brought under a rule that allows corrections."""
        if not self.model.open()[-1].rule.editable:
            self.change(("editable", True), wake=True)
            self.judge.inbox()
        return next((each for each in self.model.open() if each.rule.editable), None)

    def correction(self, request, amount, who=0):
        key = back(self.eligible_keys(request)[::-1] or ["stranger"], who)
        return self.sign(request, key, "approve", amount + (amount == request.signed_amount))

    @when_waiting
    @rule(amount=CORRECTIONS, who=AGO, route=ROUTES, mishap=MISHAPS, in_full=st.booleans())
    def correct(self, amount, who=0, route="submit", mishap=None, in_full=False):
        if request := self.editable():
            self.deliver(self.correction(request, amount, who), route, None, mishap)
            self.judge.inbox()
        if in_full and self.model.open():
            self.approve_in_full(route, mishap)

    @precondition(lambda self: self.judge.payloads)
    @rule(ago=AGO, key=one_of(list(OWNERS)), verdict=st.just("approve") | NOES, route=ROUTES)
    def sign_anything(self, ago, key, verdict, route):
        shown = [each for each in self.model.requests if each.id in self.judge.payloads]
        self.deliver(self.sign(back(shown, ago), key, verdict), route)

    @when_signed
    @rule(ago=AGO, route=ROUTES, mishap=MISHAPS)
    def replay_receipt(self, ago, route, mishap):
        self.deliver(back(self.receipts, ago), route, None, mishap)

    @when_at_the_gate
    @rule(answer=JUNK, by_id=st.booleans(), actor=ACTORS)
    def answer_junk(self, answer, by_id, actor):
        """With no request waiting to show the refusal, the run may be turned away instead."""
        paused, newest = self.model.paused(), self.model.requests[-1]
        if not (paused and self.world.shows_a_pause()):
            actor = None  # It might then be the answer to a question, which asks.
        command = Command(resume={newest.id: answer} if by_id else answer)
        call = self.run(lambda: self.world.invoke(command, actor), wakes=paused)
        still_waits = paused and self.model.status(newest) == "waiting"
        self.judge.refusal(call, {"not_a_receipt"}, must=still_waits)

    # Editing and travelling.

    @rule(
        values=EDITS, actor=ACTORS, as_node=one_of(["prepare"] * 5 + ["refund"]), wake=st.booleans()
    )
    def update_state(self, values, actor, as_node, wake):
        self.world.update_state(values, actor, as_node)
        self.model.ask(actor)
        if as_node == "refund":
            self.model.leave()
        elif not self.model.at_gate:
            self.model.arrive()
        if wake:
            self.wake()

    @when_at_the_gate
    @rule(values=EDITS, actor=ACTORS, ago=st.none() | AGO)
    def update_by_command(self, values, actor, ago):
        self.model.ask(actor)  # Even if the run is turned away: the attempt is on record.
        if ago is None or not self.receipts:
            self.run(lambda: self.world.invoke(Command(update=values), actor))
        else:
            self.deliver(back(self.receipts, ago), "bare", actor, update=values)

    @rule(ago=st.integers(0, 7), actor=ACTORS, values=st.none() | EDITS, mishap=MISHAPS)
    def fork(self, ago, actor, values, mishap):
        recent = self.world.checkpoints(ago + 1)
        (checkpoint, source), newest = recent[-1], len(recent) == 1
        if newest and (values or source in ("update", "fork")):
            return  # LangGraph makes no branch of these: they are `update_state` and `wake`.
        drops_input = bool(values) and "__start__" in self.world.next_nodes(checkpoint)
        self.model.fork(actor, checkpoint, drops_input)
        self.model.leave()
        if values:
            # The thread's first checkpoint holds nothing yet.
            values = {"amount": self.model.requests[-1].amount, "order": "A"} | values
            self.world.update_state(values, actor, "prepare", checkpoint)
            self.model.arrive()
            self.wake(None, mishap)
            return
        if self.world.next_nodes(checkpoint):
            self.model.arrive()
        self.run(lambda: self.world.invoke(None, actor, checkpoint), self.on_a_new_branch(mishap))

    @when_signed
    @rule(ago=st.integers(1, 7), which=AGO, actor=ACTORS)
    def travel_with_a_receipt(self, ago, which, actor):
        """Whoever tries this has asked. From before the gate, LangGraph starts a new branch."""
        receipt, recent = back(self.receipts, which), self.world.checkpoints(ago + 1)
        if len(recent) == 1:
            return
        checkpoint, command = recent[-1][0], Command(resume=receipt.document)
        self.judge.receipt(receipt)
        call = self.world.observe(lambda: self.world.invoke(command, actor, checkpoint))
        self.model.fork(actor, checkpoint)
        if self.world.checkpoints(1) != recent[:1]:
            self.model.leave()
            if call.meetings:
                self.model.arrive()
        self.judge.call(call)

    # The world around the gate.

    @precondition(lambda self: self.model.requests[-1].order in ("A", "B"))
    @rule()
    def erase_personal_fields(self):
        self.world.ledger.erase(thread=THREAD, personal=True, reason="Retention.")
        self.model.erase_orders()

    @when_at_the_gate
    @rule(edit=INDEX_EDITS, then=one_of(["wake", "replay", "ask again"]))
    def edit_the_index(self, edit, then):
        """The lists may miss a request until the index is rebuilt. The gate must not care."""
        self.world.backend.sql(f"UPDATE {edit} WHERE thread_id = '{THREAD}'")
        if then == "replay" and self.receipts:
            self.deliver(self.receipts[-1], "resume")
        elif then == "ask again":
            self.ask_again("ann")
        else:
            self.wake()
        self.world.ledger.rebuild(THREAD)

    @precondition(lambda self: any(rule.limits for rule in self.model.policy.rules))
    @rule(edit=LIMIT_EDITS, amount=AMOUNTS)
    def edit_the_limits_and_rebuild(self, edit, amount):
        """A gate trusts these tables, so none runs between the edit and the rebuilding."""
        self.world.backend.sql(edit)
        problems = self.world.ledger.rebuild().problems
        require(not problems, "the index of limits cannot be rebuilt", problems)
        self.refund_elsewhere(amount)

    @rule(amount=AMOUNTS, racers=one_of([1, 1, 3]))
    def refund_elsewhere(self, amount, racers=1):
        self.judge.elsewhere(amount, self.world.refund_elsewhere(amount, racers))

    @rule(change=CHANGES, wake=st.booleans())
    def change(self, change, wake=False):
        policy = self.model.policy
        match change:
            case "wait", minutes:
                self.model.minute += minutes
                self.world.ahead += timedelta(minutes=minutes)
            case ("restart the worker",):
                self.world.restart()
            case _:
                signed = [receipt.key for receipt in self.receipts]
                policy = policy.changed(change, self.model.requests[-1].amount, signed)
        self.set_policy(policy, wake)

    @precondition(lambda self: self.policies)
    @rule(ago=AGO, wake=st.booleans())
    def restore_policy(self, ago, wake):
        self.set_policy(back(self.policies, ago), wake)

    def set_policy(self, policy, wake=False, roster=None):
        policy = replace(policy, roster=roster or self.model.policy.roster)
        if policy != self.model.policy and policy.loads():
            self.policies.append(self.model.policy)
            self.model.policy = policy
            self.world.set_policy(policy)
        if wake and self.model.at_gate:
            self.wake()

    @rule(key=one_of(NEW_KEYS), roles=one_of([("finance",), ("finance",), ("audit",), ROLES]))
    def enrol(self, key, roles):
        old = self.roster()
        new = replace(old, enrolled=old.enrolled | {key}, roles=roles)
        self.change_approvers("fay", key, roles, key not in old.gone and new)

    @rule(key=one_of([None, None, *NEW_KEYS, "bob-1"]), wake=st.booleans())
    def revoke(self, key, wake=False):
        """With no key, all of the newcomer's. One that the file has revoked can be revoked too."""
        old, policy = self.roster(), self.model.policy
        holders = dict(policy.holders) | dict.fromkeys(old.enrolled, "fay")
        keys = ({key} & holders.keys() if key else old.enrolled) - old.gone
        new = keys and replace(old, gone=old.gone | keys)
        self.change_approvers(holders.get(key, "fay"), key, (), new)
        self.set_policy(self.model.policy, wake)

    def roster(self):
        self.set_policy(self.model.policy, roster=self.model.policy.roster or Roster())
        return self.model.policy.roster

    def change_approvers(self, person, key, roles, expected):
        done = self.world.change_approvers(person, key, roles)
        require(done == bool(expected), "the approvers changed otherwise", person, key, roles)
        self.set_policy(self.model.policy, roster=expected or None)
        self.counts["enrolments" if roles else "revocations"] += done

    # Several moves in one. By chance alone, these sequences would be rare.

    @when_open
    @rule(denies=st.booleans(), route=ROUTES)
    def let_a_request_wait(self, denies, route):
        """Until it has expired under a rule that denies, or until it has escalated."""
        for setting in [("minutes", 30), ("denies", True) if denies else ("escalates", 20)]:
            self.change(setting)
        self.run_the_worker()
        self.judge.inbox()
        self.change(("wait", 31 if denies else 21))
        if denies:
            self.run_the_worker()
        elif self.model.open():
            self.deliver(self.sign(self.model.open()[-1], "eve-1", "approve"), route)

    @when_open
    @rule(route=ROUTES, crash=CRASHES, change=st.none() | CHANGES)
    def approve_crash_and_retry(self, route, crash, change):
        self.approve_in_full(route, crash)
        if route == "submit":
            self.resume_ready(crash)
        self.change(change or ("wait", 0), wake=True)

    @when_open
    @rule(
        verdict=NOES,
        route=ROUTES,
        mishap=MISHAPS,
        change=LOOSENINGS | CHANGES,
        edit=st.none() | EDITS,
    )
    def say_no_and_try_again(self, verdict, route, mishap, change, edit):
        self.say_no(verdict, route, mishap)
        self.change(change)
        if not self.model.at_gate:
            self.ask_again("clerk")
        elif edit:
            self.update_state(edit, "clerk", "prepare", wake=True)
        else:
            self.wake()

    @when_waiting
    @rule(amount=CORRECTIONS, route=ROUTES, change=LOOSENINGS | CHANGES)
    def say_no_to_a_correction_and_ask_for_it(self, amount, route, change):
        self.change(("quorum", 2), wake=True)
        self.judge.inbox()
        if self.model.open():
            self.correct(amount)
        if self.model.open():
            self.say_no("reject", route, None)
        self.change(change)
        self.new_input(amount, "clerk")

    @when_open
    @rule()
    def approve_what_a_rule_now_allows(self):
        """Its sender must not be told that nothing ran."""
        asked = self.model.open()[-1]
        self.change(("act limit", asked.amount))
        self.approve(0, "resume")
        last = self.model.requests[-1]
        self.counts["paid by a newer rule"] += last.replaces is asked and bool(last.passes)

    @when_open
    @rule(key=one_of(NEW_KEYS), verdict=st.just("approve") | NOES, route=ROUTES, mishap=MISHAPS)
    def join_sign_and_leave(self, key, verdict, route, mishap):
        self.enrol(key, ROLES)
        self.deliver(self.sign(self.model.open()[-1], key, verdict), route, None, mishap)
        self.judge.inbox()
        self.revoke(None, wake=True)

    @when_open
    @rule(route=ROUTES, change=PEOPLE_CHANGES)
    def approve_on_both_sides_of_a_change(self, route, change):
        before = self.model.policy
        self.approve(0, "submit")
        self.change(change)
        self.judge.inbox()
        if self.model.open():
            self.approve(0, route)
        self.set_policy(before)

    @when_waiting
    @rule(
        amount=CORRECTIONS,
        late=st.just("approve") | NOES | CORRECTIONS,
        again=st.none() | CORRECTIONS,
        route=ROUTES,
    )
    def correct_past_another_signer(self, amount, late, again, route):
        """With a quorum of two, so that the request still waits when the stale receipt comes."""
        self.change(("quorum", 2), wake=True)
        self.judge.inbox()
        if not (self.model.open() and (request := self.editable())):
            return
        key = (self.eligible_keys(request) or ["stranger"])[-1]
        corrects = isinstance(late, int)
        stale = self.correction(request, late, 1) if corrects else self.sign(request, key, late)
        self.correct(amount)
        self.deliver(stale, route)
        self.judge.inbox()
        if again and request in self.model.open():
            self.correct(again, route=route)

    @when_waiting
    @rule(
        amount=CORRECTIONS,
        before=st.none() | LIMIT_CHANGES | st.just(("band of", 2, "deny")),
        after=st.none() | LOOSENINGS | CHANGES,
        traffic=st.none() | AMOUNTS,
        route=ROUTES,
        mishap=MISHAPS,
    )
    def correct_and_go_on(self, amount, before, after, traffic, route, mishap):
        self.change(before or ("wait", 0), wake=True)
        self.judge.inbox()
        if self.model.open():
            self.correct(amount)
        self.change(after or ("wait", 0))
        self.judge.inbox()
        if traffic:
            self.refund_elsewhere(traffic)
        if self.model.open():
            self.approve_in_full(route, mishap)
        self.change(("wait", 0), wake=True)

    @rule(
        limits=LIMITS,
        amount=one_of([20, 20, 80, 400]),
        mishap=MISHAPS,
        then=st.just(("wait", 70)) | LIMIT_CHANGES,
    )
    def use_up_a_limit(self, limits, amount, mishap, then):
        for change in [("act limit", max(amount, 50)), ("limits of", 0, limits)]:
            self.change(change)
        self.refund_elsewhere(amount, racers=3)
        self.new_input(amount, "clerk", mishap)
        self.judge.inbox()
        self.change(then, wake=True)

    @rule(amount=AMOUNTS, work=st.booleans())
    def observe_for_a_while(self, amount, work):
        before = self.model.policy
        self.change(OBSERVE, wake=not work)
        self.run_the_worker() if work else self.new_input(amount, "clerk")
        self.set_policy(before)

    # What holds after every move, and at the end.

    @invariant()
    def the_inbox_agrees_with_the_gate(self):
        if not self.idle:
            self.counts["steps"] += 1
            self.judge.inbox()
        self.idle = False

    def finish(self):
        """Whatever has happened, signatures bring the thread to its end."""
        self.set_policy(Policy())
        if self.model.at_gate:
            self.wake()
            self.judge.inbox()
        if self.model.at_gate:
            self.approve_in_full("resume", None)
        require(not self.world.next_nodes(), "the thread cannot be finished")
        self.judge.inbox()
        sampled = len(self.model.requests) % 4 == 0
        self.counts["exports checked"] += sampled
        problems = self.world.problems(with_export=sampled)
        require(not problems, "an honest record does not verify", problems)

    def teardown(self):
        if self.world:
            with self.world.stack:
                if not sys.exception():  # Otherwise the example has failed, or was cut short.
                    self.finish()
