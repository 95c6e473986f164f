"""Plays random examples until enough steps have been taken."""

import itertools
from collections import Counter

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from tests.machine.machine import GateMachine

SETTINGS = settings(
    derandomize=False,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)


def play(site, savers, steps, first_seed, wanted=(), shrink=False, examples=15, moves=40):
    """Returns what happened, counted. A failure is raised with its moves.

    Until each of the `wanted` has happened it plays on, up to twelve times as long. What a seed
    gives changes with the version of Hypothesis, and with the constants in our source.
    """
    counts = Counter()
    chosen = settings(SETTINGS, phases=[Phase.generate, Phase.shrink]) if shrink else SETTINGS
    chosen = settings(chosen, max_examples=examples, stateful_step_count=moves)
    for batch in itertools.count():
        if counts["steps"] >= steps * (1 if all(counts[what] for what in wanted) else 12):
            return counts
        machine = seed(f"{first_seed}-{batch}")(lambda: GateMachine(site, savers, counts))
        run_state_machine_as_test(machine, settings=chosen)
