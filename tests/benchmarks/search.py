"""How quickly `Ledger.decisions` searches actions, with 100,000 decisions on record.

    python -m tests.benchmarks.search [--postgres] [--decisions N] [--per-thread N] [--db FILLED]

It exits with 1 if the median of any search of fields is 200 ms or more. CPU time is this process's
and, on Postgres, that of the server's processes too.
"""

import argparse
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from langgraph_evidence import Ledger
from tests.benchmarks.fill import fill
from tests.benchmarks.pending import cpu_seconds
from tests.support import postgres

TARGET_MS, TIMES = 200, 7
PAGES = {
    "no filter": {},
    "amount>500": {"where": ["amount>500"]},
    "amount>4998": {"where": ["amount>4998"]},
    "order=a-1": {"where": ["order=a-1"]},
    "both": {"where": ["amount>500", "order=A-2"]},
    "containing a-777": {"containing": "a-777"},
    "containing nothing": {"containing": "M\u00fcller"},
    "outcome ran": {"outcome": "ran"},
    "outcome in doubt": {"outcome": "in_doubt"},
    "signed by": {"signed_by": "finance-lead"},
}


def measure(db):
    ledger, slow, pids = Ledger.open(db), False, []
    ledger.decisions()
    if "://" in db:
        query = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'client backend'"
        pids = [pid for (pid,) in postgres.execute(db, f"{query} AND pid <> pg_backend_pid()")]
    print(f"{'page':20} found  median   CPU  (ms, {TIMES} times)")
    for name, filters in PAGES.items():
        wall, cpu = [], []
        for _ in range(TIMES):
            used, start = cpu_seconds(pids), time.perf_counter()
            found = ledger.decisions(**filters)
            wall.append((time.perf_counter() - start) * 1000)
            cpu.append((cpu_seconds(pids) - used) * 1000)
        median = statistics.median(wall)
        slow |= median >= TARGET_MS and bool(filters.keys() & {"where", "containing"})
        print(f"{name:20}{len(found):6}{median:8.0f}{statistics.median(cpu):6.0f}")
    return slow


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--postgres", action="store_true", help="use a throwaway cluster")
    parser.add_argument("--decisions", type=int, default=100_000)
    parser.add_argument("--per-thread", type=int, default=20)
    parser.add_argument("--db", help="a database that is filled already")
    options = parser.parse_args()
    if options.db:
        return int(measure(options.db))
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        db = stack.enter_context(postgres.Cluster()).url if options.postgres else f"{home}/big.db"
        fill(db, home / "policy.toml", options.decisions, per_thread=options.per_thread)
        if options.postgres:
            postgres.execute(db, "VACUUM ANALYZE")  # As autovacuum would have by now.
        return int(measure(db))


if __name__ == "__main__":
    sys.exit(main())
