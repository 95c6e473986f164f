"""A request, put together from the values that hold its fields."""

from __future__ import annotations

from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.request import Request, assemble, pointer
from langgraph_evidence.store import read
from langgraph_evidence.store.cipher import Cipher
from langgraph_evidence.store.ops import Op


def request_from(case: Case, values: read.Values) -> Request:
    """The request, with whatever is left of its fields."""
    leaves, salts = [], {}
    for digest in case.fields:
        leaf = values.legible.top({"$ref": digest})
        if isinstance(leaf, list):
            leaves.append((tuple(leaf[0]), leaf[1]))
            if digest in values.salts:
                salts[pointer(leaf[0])] = values.salts[digest]
    return Request(case.header, assemble(leaves), salts)


def load_request(cipher: Cipher, case: Case) -> Op[Request]:
    return request_from(case, (yield from read.values(cipher, case.opened.thread, case.fields)))
