"""Checking that the rows about a request come in an order in which a gate can write them."""

from __future__ import annotations

from collections.abc import Callable, Container

from langgraph_evidence.approval.guard import NO, filed_as, signed
from langgraph_evidence.record import kinds
from langgraph_evidence.record.rows import Row
from langgraph_evidence.verify.findings import Asked
from langgraph_evidence.verify.report import Finding, need

Count = Callable[[Row, Asked, bool], tuple[str | None, list[str]]]
"""What the earlier receipts come to under a row's policy, as filed or by who holds each key."""


def check(row: Row, asked: Asked, erased: Container[str], count: Count) -> list[Finding]:
    """`asked.case` has the rows before this one."""
    case = asked.case
    halt = case.header.rule.band == "halt"
    counted = (count(row, asked, as_filed) for as_filed in (True, False))
    if case.closed and not case.used:
        need(row.kind in ("refused", "carried", "bound"), "the request was closed before this row")
    match row:
        case kinds.Receipt():
            need(not filed_as(receipt := signed(row), case), "the receipt was filed already")
            takes = case.status != "used" and not all(verdict for verdict, _ in counted)
            need(takes, "the request was decided before this receipt")
            in_time = receipt.statement.verdict in NO or not case.expired(row.time)
            need(in_time, "an approval was filed after the request expired")
        case kinds.Decision() | kinds.Reopened():
            need(halt or case.header.rule.band == "review", "a rule decided the request")
            # This is only a finding, because the first release wrote such rows.
            approves = isinstance(row, kinds.Decision) and row.verdict == "approve"
            if case.verdict in NO or (asked.rejections and approves):
                message = "a person said no, and a later row sets that decision aside"
                return [asked.finding("reopened_rejection", message)]
        case kinds.Pass() if halt and not case.passes:
            decided = case.verdict == "approve" and ("approve", [*case.approvers]) in counted
            need(decided, "no decision names the signatures on which the action passed")
        case kinds.Pass() if halt:
            recorded = case.result and case.returned and not case.result.lossy
            if recorded or not case.passes[0].idempotent:
                message = (
                    "one approval let the action through again, though it had returned or was not "
                    "declared safe to repeat at first"
                )
                return [asked.finding("repeated_pass", message)]
        case kinds.Stopped():
            need(not case.stopped, "the request was stopped already")
            # The first release could pass after a rejection. That pass gets a finding of its own.
            decided = row.verdict == case.verdict or (halt and bool(case.passes))
            need(decided, "no decision stands behind this stop")
        case kinds.Result():
            need(None in (row.returned, row.error), "the action both returned and failed")
        case kinds.Withdrawn() if case.used:
            by_erasure = any(digest in erased for digest in case.fields)
            waits = by_erasure and case.status == "review"
            need(waits, "it withdraws a request at which no gate waits")
    return []
