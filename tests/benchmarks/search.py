"""How quickly `Ledger.decisions` and the console search, with 100,000 decisions on record.

    python -m tests.benchmarks.search [--postgres] [--decisions N] [--per-thread N]
        [--db FILLED --policy ITS_POLICY]

It exits with 1 if the median of any search for a text or a field is 200 ms or more. CPU time is
this process's and, on Postgres, that of the server's processes too.
"""

import argparse
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from langgraph_evidence import Ledger
from tests.benchmarks.fill import fill
from tests.benchmarks.pending import cpu_seconds
from tests.support import postgres
from tests.support.pages import requests_in
from tests.support.reviewing import visitor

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
ADDRESSES = [
    "/decisions",
    "/decisions?search=A-777",
    "/decisions?search=A-61",
    "/decisions?search=nothing-like-this",
    "/decisions?search=deputy",
    "/threads",
    "/threads?search=A-777",
    "/decisions/rates",
]
VISITORS = {
    "everything": None,
    "one tenant of 20": lambda scope: scope == {"tenant": "tenant-7"},
    "one old thread": lambda scope: scope == {"tenant": "small"},
}


def scope_of(thread):
    return {"tenant": "small" if thread == 3 else f"tenant-{thread % 20}"}


def searches(db, policy_file):
    """Each with its name, whether it has the target, and a function that counts what it finds."""
    ledger = Ledger.open(db)
    for name, filters in PAGES.items():
        aimed = bool(filters.keys() & {"where", "containing"})
        yield name, aimed, lambda filters=filters: len(ledger.decisions(**filters))
    for who, allows in VISITORS.items():
        print(f"The console, for someone who sees {who}")
        client = visitor(db, policy_file, allows)

        def found(address, client=client):
            answer = client.get(address).raise_for_status()
            return len(requests_in(answer)) or answer.text.count('<th scope="row">')

        for address in ADDRESSES:
            yield address, "search" in address, partial(found, address)


def server_processes(db):
    query = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'client backend'"
    found = postgres.execute(db, f"{query} AND pid <> pg_backend_pid()") if "://" in db else []
    return [pid for (pid,) in found]


def measure(db, policy_file):
    slow = False
    print(f"{'page':36} found  median   CPU  first  (ms, {TIMES} times)")
    for name, aimed, search in searches(db, policy_file):
        wall, cpu, pids = [], [], server_processes(db)
        for _ in range(TIMES):
            used, start = cpu_seconds(pids), time.perf_counter()
            found = search()
            wall.append((time.perf_counter() - start) * 1000)
            cpu.append((cpu_seconds(pids) - used) * 1000)
        median = statistics.median(wall)
        slow |= median >= TARGET_MS and aimed
        print(f"{name:36}{found:6}{median:8.0f}{statistics.median(cpu):6.0f}{wall[0]:7.0f}")
    return slow


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--postgres", action="store_true", help="use a throwaway cluster")
    parser.add_argument("--decisions", type=int, default=100_000)
    parser.add_argument("--per-thread", type=int, default=20)
    parser.add_argument("--db", help="a database that is filled already")
    parser.add_argument("--policy", help="the policy file that was written with it")
    options = parser.parse_args()
    if options.db:
        return int(measure(options.db, options.policy))
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        db = stack.enter_context(postgres.Cluster()).url if options.postgres else f"{home}/big.db"
        fill(
            db,
            home / "policy.toml",
            options.decisions,
            per_thread=options.per_thread,
            scope=scope_of,
        )
        if options.postgres:
            postgres.execute(db, "VACUUM ANALYZE")  # As autovacuum would have by now.
        return int(measure(db, home / "policy.toml"))


if __name__ == "__main__":
    sys.exit(main())
