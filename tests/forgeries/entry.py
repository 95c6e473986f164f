"""What a line of the table says."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Verdict:
    """`problem`, `finding` or `nothing`: from `Ledger.verify`, and from an export's verify.py."""

    database: str
    export: str
    why: str = ""
    """The reason, wherever a verifier says nothing."""


PROBLEM, FINDING = Verdict("problem", "problem"), Verdict("finding", "finding")


def undetectable(why):
    return Verdict("nothing", "nothing", why)


@dataclass(frozen=True)
class Fooled:
    """The gate pays `amount`, which it should not, and `why` says why no gate could know."""

    amount: float
    why: str


@dataclass(frozen=True)
class Forgery:
    title: str
    """Its first word says what is done to the subject: append or add, change, drop, edit."""
    scene: Callable
    sealed: Verdict
    """Given the auditor's policy, and a seal from before the forgery."""
    unsealed: Verdict
    """Given the policy alone, as for rows that are newer than the last seal."""
    forge: Callable
    may_pay: float | None = None
    """A payment that is truly signed and still due. Nothing else may be paid."""
    fooled: Fooled | None = None
    careful: bool = True
    once_signed: float | None = None
    """If given, an approver then signs what waits, and only this may be paid."""

    @property
    def verb(self):
        return self.title.split()[0].rstrip(",:")
