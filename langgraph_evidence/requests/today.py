"""Whether a request is decided, under the policy as it is today. Every list and page asks here.

The rows say what the signatures came to when they were last counted. The policy can have changed
since, and the gate would count again.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from langgraph_evidence.approval import guard
from langgraph_evidence.approval.case import ANSWERABLE, Case, Entry
from langgraph_evidence.approval.guard import Facts
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import timestamp
from langgraph_evidence.requests.fields import request_from
from langgraph_evidence.store import read, requests, roster
from langgraph_evidence.store.cipher import Cipher
from langgraph_evidence.store.ops import Op


def facts_of(cipher: Cipher, cases: Sequence[Case]) -> Op[list[Facts]]:
    """All that the guard decides from, for these requests of one thread."""
    if not cases:
        return []
    digests = [digest for case in cases for digest in case.all_fields]
    values, logged = (yield from read.values(cipher, cases[0].opened.thread, digests)), {}
    for digest in {digest for case in cases for digest in guard.policies_needed(case)}:
        with suppress(EvidenceError):  # The guard fails closed on a policy that it is not given.
            logged[digest] = yield from roster.logged(digest)
    known, now = values.bodies.keys() | values.erased.keys(), timestamp()
    return [
        Facts(
            case,
            request_from(case, values),
            logged,
            not known.issuperset(case.all_fields),
            now,
            request_from(case.as_proposed, values) if case.corrections else None,
        )
        for case in cases
    ]


def facts(cipher: Cipher, case: Case) -> Op[Facts]:
    return (yield from facts_of(cipher, [case]))[0]


def policy_for(case: Case, given: Policy | None) -> Op[Policy]:
    """The given policy or, for a ledger that has none, the last that was logged in the thread."""
    if given is not None:
        return (yield from roster.current(given))
    rows = [*case.rows, *(yield from read.newest(case.opened.thread, "run", 1))]
    last = max((row for row in rows if row.policy), key=lambda row: row.seq)
    return (yield from roster.logged(str(last.policy)))


def recount(cipher: Cipher, policy: Policy | None, case: Case) -> Op[Case]:
    """The case with the status, verdict and approvers that its gate would find now."""
    if case.status not in ANSWERABLE:
        return case
    if not case.receipts:
        return case.counted(None, {})
    found, policy = (yield from facts(cipher, case)), (yield from policy_for(case, policy))
    tally = guard.decide(found, policy)
    return case.counted(tally.verdict, tally.signers)


def restated(cipher: Cipher, policy: Policy | None) -> Op[dict[str, tuple[Entry, Entry]]]:
    """The index entries that are out of date under this policy, each with a corrected one."""
    found = {}
    for entry in (yield from requests.with_receipts()):
        with suppress(EvidenceError):  # A damaged request is reported where it is shown.
            case = yield from recount(cipher, policy, (yield from requests.case_of(entry)))
            if (now := case.entry()) != entry:
                found[entry.id] = entry, now
    return found
