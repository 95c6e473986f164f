"""Plays the gate against its model for long. At a fault it prints the moves, and exits with 1."""

import argparse
import os
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.machine.play import play
from tests.machine.world import Site
from tests.support.backend import SAVERS
from tests.support.postgres import Cluster

# SQLite's examples cost the least, and the gate's logic is the same on both databases.
MIX = ["sqlite"] * 8 + list(SAVERS)

parser = argparse.ArgumentParser("python -m tests.machine", description=__doc__)
parser.add_argument("--steps", type=int, default=10_000)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--savers", nargs="+", choices=SAVERS, default=MIX)
parser.add_argument("--shrink", action="store_true", help="shorten a failure, which takes minutes")
options, started = parser.parse_args(), time.monotonic()
os.environ["LANGSMITH_TRACING"] = os.environ["LANGSMITH_TRACING_V2"] = "false"
with ExitStack() as stack:
    in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None  # No waiting for a disk.
    directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=in_memory)))
    on_postgres = any(saver.endswith("postgres") for saver in options.savers)
    site = Site(directory, stack.enter_context(Cluster()).url if on_postgres else None)
    counts = play(site, options.savers, options.steps, options.seed, shrink=options.shrink)
for what, count in sorted(counts.items()):
    print(f"{count:9,}  {what}")
seconds = f"{time.monotonic() - started:.0f} s ({time.process_time():.0f} s of CPU)"
print(f"no fault in {counts['steps']:,} steps and {seconds}")
