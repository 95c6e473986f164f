"""How quickly the console's pages answer with 100,000 decisions in the database.

    python -m tests.benchmarks.console [--postgres] [--decisions N]

It starts `serve`, asks for each page over HTTP, and exits with 1 if the median of the inbox or of
a search is 200 ms or more.
"""

import argparse
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import httpx

from langgraph_evidence import Ledger
from tests.benchmarks.fill import fill
from tests.support import postgres
from tests.support.serving import command

TARGET_MS, TIMES = 200, 15


def measure(db, policy_file):
    [newest] = Ledger.open(db).decisions(verdict="reject", limit=1)
    pages = {
        "inbox": "/",
        "search: newest": "/decisions",
        "search: an id": f"/decisions?search={newest['request'][:8]}",
        "search: the oldest thread": "/decisions?search=customer-0",
        "search: no match": "/decisions?search=nothing-like-this",
        "search: filters, no match": "/decisions?approver=duty-manager&verdict=reject",
        "approval rates": "/decisions/rates",
        "request": f"/requests/{newest['request']}",
        "thread": f"/thread?id={newest['thread']}",
    }
    slow = False
    with (
        command("serve", "--db", db, "--policy", policy_file, "--port", 0) as served,
        httpx.Client(base_url=served.url, trust_env=False) as client,
    ):
        print(f"{'page':28}{'fastest':>8}{'median':>8}{'slowest':>9}  (ms, {TIMES} times)")
        for name, path in pages.items():
            times = []
            for _ in range(TIMES):
                start = time.perf_counter()
                client.get(path).raise_for_status()
                times.append((time.perf_counter() - start) * 1000)
            median = statistics.median(times)
            slow |= name.startswith(("inbox", "search")) and median >= TARGET_MS
            print(f"{name:28}{min(times):8.0f}{median:8.0f}{max(times):9.0f}")
    return slow


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--postgres", action="store_true", help="use a throwaway cluster")
    parser.add_argument("--decisions", type=int, default=100_000)
    options = parser.parse_args()
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        db = stack.enter_context(postgres.Cluster()).url if options.postgres else home / "big.db"
        start = time.perf_counter()
        fill(db, home / "policy.toml", options.decisions)
        if options.postgres:
            postgres.execute(db, "VACUUM ANALYZE")  # As autovacuum would have by now.
        print(f"{options.decisions:,} decisions, written in {time.perf_counter() - start:.0f} s")
        return int(measure(db, home / "policy.toml"))


if __name__ == "__main__":
    sys.exit(main())
