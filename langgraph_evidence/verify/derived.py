"""Comparing the request index and the list of askers with the rows that they are made from."""

from __future__ import annotations

from collections.abc import Iterable

from langgraph_evidence.approval.case import Case
from langgraph_evidence.record.encode import Encoder
from langgraph_evidence.requests import index
from langgraph_evidence.requests.askers import Listed
from langgraph_evidence.store import read, requests
from langgraph_evidence.store.cipher import Cipher
from langgraph_evidence.store.ops import Op
from langgraph_evidence.verify.report import Broken


def check(
    cipher: Cipher, thread: str, cases: Iterable[Case], askers: Listed, values: read.Values | None
) -> Op[None]:
    """Without `values`, as in an encrypted thread, fingerprints and askers cannot be checked."""
    _, secret, listed = yield from read.thread_line(thread)
    if secret is None:
        raise Broken(None, "its line in evidence_threads is missing")
    lines = yield from requests.lines(thread)
    encoder = None
    if values is not None and (cipher.active or ":" not in secret):
        key = bytes.fromhex(cipher.reveal(secret) if ":" in secret else secret)
        encoder = Encoder(key, frozenset())
    for case in cases:
        entry, mark = lines.pop(case.id, (None, None))
        if entry != case.entry() or (
            encoder and values and mark != index.mark(encoder, case, values)
        ):
            raise Broken(case.opened.seq, "evidence_requests differs from the rows; run rebuild")
    for request in lines:
        raise Broken(None, f"evidence_requests lists {request}, but its rows are gone")
    if shared := (yield from requests.shared_id(thread)):  # Readers find a request by its id alone.
        raise Broken(None, f"the id of request {shared[0]} is also used in thread {shared[1]!r}")
    if values is not None and not askers.agrees(listed, values):
        raise Broken(None, "evidence_threads.askers differs from the rows; run rebuild")
