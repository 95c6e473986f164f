"""The harness as a command. It exits with 1 if anything that must hold does not."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from tests.faults import harness

parser = argparse.ArgumentParser("python -m tests.faults", description=harness.__doc__)
parser.add_argument("database", choices=harness.MIX)
parser.add_argument("--faults", type=int, default=100)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--minutes", type=float, default="inf", help="strike for no longer than this")
options, started = parser.parse_args(), time.monotonic()
with tempfile.TemporaryDirectory() as directory:
    outcome = harness.run(
        options.database, options.faults, options.seed, Path(directory), options.minutes
    )
for title in ("faults", "counts", "refusals"):
    print(f"{title}:", ", ".join(f"{n} {what}" for what, n in getattr(outcome, title).items()))
for problem in outcome.problems:
    print("problem:", problem)
print(f"{len(outcome.problems)} problems in {time.monotonic() - started:.0f} s")
sys.exit(bool(outcome.problems))
