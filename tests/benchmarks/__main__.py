"""All benchmarks: `python -m tests.benchmarks [PART ...]`. docs/performance.md has the method."""

import argparse

from tests.benchmarks import alone, beside, large, limits, scale, where, worker

PARTS = {
    "sqlite": beside.sqlite,
    "postgres": beside.postgres,
    "pool": beside.pool,
    "size": alone.size,
    "gate": alone.gate,
    "limits": limits.limits,
    "memory": alone.memory,
    "help": alone.start_up,
    "scale": scale.scale,
    "checking": scale.checking,
    "large": large.memory,
    "writers": large.writers,
    "wake": worker.wake,
    "idle": worker.idle,
    "drain": worker.drain,
    "profile": where.profile,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
parser.add_argument("--rounds", type=int, default=9)
parser.add_argument("--rows", type=int, default=1_000_000, help="for scale")
parser.add_argument("--checked", type=int, default=150_000, help="rows, for checking")
parser.add_argument("--long", type=int, default=200_000, help="rows in a thread, for large")
parser.add_argument("--only", default="", help="for large: the cases with this in their name")
parser.add_argument("--threads", type=int, default=50_000, help="for memory")
parser.add_argument("--requests", type=int, default=5000, help="for drain; 2 and 20 times for idle")
parser.add_argument("--passes", type=int, default=1_000_000, help="earlier passes, for limits")
parser.add_argument("--real", type=int, default=20_000, help="how many of those have rows")
options = parser.parse_args()
if unknown := set(options.parts) - PARTS.keys():
    parser.error(f"no such part: {', '.join(sorted(unknown))}")
for part in options.parts or PARTS:
    for line in PARTS[part](options):
        print(f"{part:9}{line}", flush=True)
