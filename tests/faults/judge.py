"""What must hold after any faults. Payments and signatures are as the outside world saw them."""

import re
from collections import Counter

from tests.faults.app import GATES, LIMIT, LIMITED, NOTE, REPEATABLE, customer_of, verdict_for


def payments_and_signatures(payments, signatures, passes):
    """`passes` are the log's: (thread, request, attempt)."""
    approved = {s[:4] for s in signatures if s.verdict == "approve"}
    passed = {(name, request) for name, request, _ in passes}
    used = Counter(s[:3] for s in approved if (s[0], s[3]) in passed)
    for payment, count in Counter(payments).items():
        if payment.request is None:
            if count > used[payment[:3]]:
                yield f"{payment} was made {count} times on {used[payment[:3]]} signatures"
        elif payment[:4] not in approved and not (payment.by_rule and payment.gate == LIMITED):
            yield f"{payment} lacks its signature"
        elif (payment.thread, payment.request, payment.attempt) not in passes:
            yield f"{payment} is not on record"
    by_request = {}
    for payment in payments:
        by_request.setdefault(payment.request, []).append(payment)
    by_request.pop(None, None)
    for request, made in by_request.items():
        # Where repeats are allowed, the bank tells them by their key.
        repeats = made[0].gate == REPEATABLE or made[0].by_rule
        if len({p.key for p in made} if repeats else made) > 1:
            yield f"the signature on {request} paid twice: {made}"


def within_the_limit(payments, emptied):
    """A retry counts once. What was paid in a thread that was erased whole no longer counts."""
    actions = {(p.thread, p.key, p.amount) for p in payments if p.by_rule}
    by_customer = {}
    for name, _, amount in sorted(actions):
        if name not in emptied:
            by_customer.setdefault(customer_of(name), []).append((name, amount))
    for made in by_customer.values():
        if (total := sum(amount for _, amount in made)) > LIMIT:
            yield f"the rule paid one customer {total}, over its limit of {LIMIT}: {made}"


def nothing_left_out(seed, threads, payments):
    paid = {payment[:2] for payment in payments}
    for name in threads:
        for gate in GATES:
            if verdict_for(seed, name, gate) == "approve" and (name, gate) not in paid:
                yield f"{name} finished without {gate}"


def only_expected_errors(errors, removed):
    """A fault may fail a call with the database's own error, or by removing what it had read."""
    for error in errors:
        gone = error.name == "EmptyInputError" or "erased after it was read" in error.message
        if not (error.of_database or (gone and error.thread in removed)):
            yield f"a worker met {error.name} in {error.thread}: {error.message}"


def erased_stays_erased(erased, tables):
    """`tables` is all that the database holds, by table."""
    for table, content in tables.items():
        for note in sorted(erased & {note.decode() for note in re.findall(NOTE, content)}):
            yield f"{note} was erased, and is in {table}"


def rebuild_changes_nothing(before, after):
    """Each thread's checkpoints as the saver lists them, before and after `rebuild`."""
    for name in before:
        if before[name] != after[name]:
            counts = f"{len(before[name])} checkpoints before, {len(after[name])} after"
            yield f"rebuild changed {name} ({counts})"


def rebuild_brings_nothing_back(before, after):
    """All that the database holds, before and after `rebuild`."""
    for table in after:
        for note in set(re.findall(NOTE, after[table])) - set(re.findall(NOTE, before[table])):
            yield f"rebuild brought {note.decode()} back to {table}"
