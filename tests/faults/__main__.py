"""The harness as a command. It exits with 1 if anything that must hold does not."""

import argparse
import itertools
import os
import sys
import tempfile
import time
from pathlib import Path

from tests.faults import harness

KINDS = sorted(set(itertools.chain(*harness.MIX.values())))
parser = argparse.ArgumentParser("python -m tests.faults", description=harness.__doc__)
parser.add_argument("database", choices=harness.MIX)
parser.add_argument("--faults", type=int, default=100)
parser.add_argument("--round", type=int, default=250, help="faults on each new database")
parser.add_argument("--seed", type=int, default=1, help="of the first round; the next has the next")
parser.add_argument("--minutes", type=float, default="inf", help="strike for no longer than this")
parser.add_argument("--without", nargs="+", choices=KINDS, default=(), metavar="FAULT")
parser.add_argument("--worker", action="store_true", help="only a Worker resumes threads")
options, started, total = parser.parse_args(), time.monotonic(), harness.Outcome()
os.environ["LANGSMITH_TRACING"] = os.environ["LANGSMITH_TRACING_V2"] = "false"
for seed in itertools.count(options.seed):
    faults = min(options.round, options.faults - total.faults.total())
    minutes = options.minutes - (time.monotonic() - started) / 60
    if faults <= 0 or minutes <= 0:
        break
    with tempfile.TemporaryDirectory() as home:
        outcome = harness.run(
            options.database, faults, seed, Path(home), minutes, options.without, options.worker
        )
    for problem in outcome.problems:
        print(f"problem with seed {seed}:", problem)
    if outcome.rows:
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl", delete=False) as file:
            print(*outcome.rows, sep="\n", file=file)
        print("the rows of these threads are in", file.name)
    total.problems += outcome.problems
    for title in ("faults", "counts", "refusals"):
        (sums := getattr(total, title)).update(getattr(outcome, title))
        print(f"{title}:", ", ".join(f"{n} {what}" for what, n in sorted(sums.items())))
    so_far = f"{total.faults.total()} faults and {time.monotonic() - started:.0f} s"
    print(f"{len(total.problems)} problems in {so_far}\n", flush=True)
sys.exit(bool(total.problems))
