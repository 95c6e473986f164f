"""Plays seeded programs on LangGraph's savers and on ours. It exits with 1 at any difference."""

import argparse
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

from tests.differential import programs
from tests.differential.compare import NotComparable, Site, differences
from tests.differential.player import SAVERS
from tests.support.keys import Keys
from tests.support.postgres import Cluster


def shrink(site, saver, steps, found):
    """Leave out each step that the failure does not need."""
    for place in reversed(range(len(steps))):
        with suppress(NotComparable):
            if still := differences(site, saver, fewer := steps[:place] + steps[place + 1 :]):
                steps, found = fewer, still
    return steps, found


parser = argparse.ArgumentParser("python -m tests.differential", description=__doc__)
parser.add_argument("--programs", type=int, default=60)
parser.add_argument(
    "--seed", type=int, default=1, help="of the first program; the next has the next"
)
parser.add_argument("--steps", type=int, default=14, help="in each program")
parser.add_argument("--savers", nargs="+", choices=SAVERS, default=SAVERS, help="they take turns")
parser.add_argument("--patience", type=float, default=30, help="seconds until a step is a hang")
parser.add_argument("--shrink", action="store_true", help="shorten each program that fails")
options, started, counts = parser.parse_args(), time.monotonic(), Counter()
os.environ["LANGSMITH_TRACING"] = os.environ["LANGSMITH_TRACING_V2"] = "false"
with ExitStack() as stack:
    directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    keys, policy = Keys(directory), directory / "policy.toml"
    policy.write_text(keys.policy_text(), encoding="utf-8")
    on_postgres = any("postgres" in saver for saver in options.savers)
    server = stack.enter_context(Cluster()).url if on_postgres else None
    site = Site(server, policy, keys.lead.path, options.patience)
    for seed in range(options.seed, options.seed + options.programs):
        saver = options.savers[seed % len(options.savers)]
        steps = programs.make(seed, options.steps)
        try:
            found = differences(site, saver, steps)
        except NotComparable as why:
            counts["do not end on LangGraph's saver"] += 1
            print(f"--seed {seed} --savers {saver}, on LangGraph's saver: {why}", flush=True)
            continue
        counts["differ" if found else "agree"] += 1
        if found:
            steps, found = shrink(site, saver, steps, found) if options.shrink else (steps, found)
            print(f"--seed {seed} --savers {saver}", programs.text(steps), *found, "", sep="\n")
            sys.stdout.flush()
totals = ", ".join(f"{count} {what}" for what, count in counts.items())
print(f"Of {options.programs} programs, {totals} ({time.monotonic() - started:.0f} s)")
sys.exit(bool(counts["differ"] or not counts["agree"]))
