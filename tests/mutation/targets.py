"""What is mutated, and which tests may catch it. No other file here names a path."""

from typing import NamedTuple

PACKAGE = "langgraph_evidence"
QUICK = "not postgres and not async and not exit and not test_properties"
"""One saver and one durability mode. The others run the same code, and take longer."""
OTHER_PROCESSES = {"workers"}
"""Fixtures whose processes would run the code without its mutant, and outlive each trial."""


class Target(NamedTuple):
    files: str
    tests: str


TARGETS = {
    "guard": Target(
        "approval/guard.py approval/ruling.py approval/case.py",
        "approval/test_guard.py approval/test_ruling.py approval/test_case.py",
    ),
    "gate": Target(
        "gate/protocol.py gate/finding.py gate/opening.py",
        "gate",
    ),
}
