"""What is mutated, and which tests may catch it. No other file here names a path."""

from typing import NamedTuple

PACKAGE = "langgraph_evidence"
# Forks would share the tests' Postgres schemas, and fail there whatever the mutant.
_OTHER_MODES = "postgres or async"
_SLOW = "second_worker or writers_write"
# A mutant lives in one process, so a test that starts others would not see it there.
_OTHER_PROCESSES = (
    "process or after_a_kill or leaves_early or needs_only_cryptography or ssh_keygen "
    "or approve_and_reject_at_once or a_race_for"
)
_IN_NO_OTHER_MODE = "beside_a_repeated_pause or pause_was_never_stored"
QUICK = f"not ({_OTHER_MODES} or {_SLOW} or {_OTHER_PROCESSES}) or {_IN_NO_OTHER_MODE}"
_BOTH_VERIFIERS = (
    "verify/test_approvals.py verify/test_sequences.py verify/test_corrected_requests.py "
    "verify/test_recount.py verify/test_verifier_timing.py verify/test_verifier_enrolments.py"
)


class Target(NamedTuple):
    files: str
    tests: str


TARGETS = {
    "guard": Target(
        "approval/guard.py approval/ruling.py approval/case.py",
        "approval/test_guard.py approval/test_ruling.py approval/test_case.py "
        "approval/test_corrected_cases.py approval/test_timing.py",
    ),
    "gate": Target(
        "gate/protocol.py requests/finding.py requests/opening.py",
        "gate requests replay/test_replay.py forgeries/test_placement.py",
    ),
    "money": Target(
        "approval/correction.py approval/rebuilding.py approval/limit.py approval/totals.py",
        "approval/test_correction.py approval/test_limit.py approval/test_totals.py",
    ),
    "rules": Target(
        "approval/conditions.py approval/explain.py approval/policy_rules.py",
        "approval/test_rule.py approval/test_conditions.py approval/test_policy.py "
        "approval/test_timing.py",
    ),
    "checks": Target(
        "verify/approvals.py verify/policies.py verify/findings.py "
        "verify/corrections.py verify/limits.py",
        _BOTH_VERIFIERS,
    ),
    "verify": Target(
        "verify/standalone.py",
        f"{_BOTH_VERIFIERS} "
        + " ".join(
            f"verify/test_verifier_{part}.py"
            for part in ("decisions", "folder", "keys", "report", "rules", "seals", "values")
        ),
    ),
}
