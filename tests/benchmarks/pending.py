"""How quickly `Ledger.pending` returns a page, with 10,000 requests open.

    python -m tests.benchmarks.pending [--postgres] [--open N] [--closed N] [--page N]

Each request has a thread of its own. It exits with 1 if any median is 50 ms or more. CPU time is
this process's and, on Postgres, that of the server's processes too. The first search by
graph or scope is slower, as it reads every open request's row.
"""

import argparse
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from langgraph_evidence import Ledger, Policy
from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.request import Header, Request
from langgraph_evidence.record.canonical import later, new_id
from langgraph_evidence.record.encode import Value
from langgraph_evidence.record.rows import embed
from langgraph_evidence.store import requests
from langgraph_evidence.store.session import Session
from tests.support import postgres
from tests.support.backend import Backend
from tests.support.keys import Keys

TARGET_MS, TIMES, RARE = 50, 15, 1000
RULES = """
[[rules]]
name = "refund"
action = "refund"
band = "halt"
roles = ["finance"]
expires = "24h"
escalate = { after = "8h", roles = ["support"] }

[[rules]]
name = "reply"
action = "reply"
band = "halt"
roles = ["support"]

[[rules]]
name = "look-up"
action = "look_up"
band = "act"
"""


def ask(txn, number, name):
    """As a gate would. One request in `RARE` has another rule, graph and tenant."""
    rare = number % RARE == RARE - 1 and name == "refund"
    name = "reply" if rare else name
    header = Header(
        id=new_id(),
        log=txn.log_id,
        thread=txn.thread,
        name=name,
        rule=txn.policy.match(name, {}),
        created=txn.now,
        expires=later(txn.now, 86_400),
        head=txn.head,
        scope={"tenant": "rare" if rare else f"tenant-{number % 20}"},
    )
    action = {"order": f"A-{number}", "amount": number, "email": f"{number}@example.com"}
    rest = {"context": {"why": "Late."}, "alternatives": [], "asked_by": ["clerk"], "history": []}
    request = Request.new(header, {"action": action, **rest})
    txn.use_newest_format()
    row = txn.append(
        "request",
        name,
        header.id,
        header=embed(header.model_dump(mode="json")),
        fields=[
            txn.salted(Value(leaf.digest, leaf.salt, leaf.body), "email" in leaf.path)
            for leaf in request.leaves
        ],
        digest=request.digest,
        policy=txn.policy_digest(),
        graph="replies" if rare else "refunds",
        checkpoints={"": new_id()},
        nth=0,
        **{key: new_id() for key in ("key", "run", "task", "place")},
    )
    case = Case.of([row])
    if name == "look_up":
        case.apply(txn.append("pass", name, case.id, attempt=1, policy=txn.policy.digest))
    requests.add(txn, case, new_id())


def fill(db, policy, closed, waiting):
    with Backend("postgres" if "://" in db else "sqlite", db):
        session = Session.open(db, policy, None)

    def write(txn, numbers, name):
        yield from ()
        for number in numbers:
            ask(txn, number, name)

    for first in range(0, closed, 100):
        session.write(new_id(), lambda txn, n=first: write(txn, range(n, n + 100), "look_up"))
    for number in range(waiting):
        session.write(new_id(), lambda txn, n=number: write(txn, [n], "refund"))


def cpu_seconds(pids):
    others = 0
    for pid in pids:
        with suppress(OSError):  # Its connection has closed. The median leaves that sample out.
            others += int(Path(f"/proc/{pid}/schedstat").read_text().split()[0])
    return time.process_time() + others / 1e9


def measure(db, waiting, size):
    ledger, slow, pids = Ledger.open(db), False, []
    middle = ledger.decisions(status="waiting", limit=waiting // 2)[-1]["request"]
    if "://" in db:
        query = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'client backend'"
        pids = [pid for (pid,) in postgres.execute(db, f"{query} AND pid <> pg_backend_pid()")]
    pages = {
        "first page": {},
        "middle page": {"after": middle},
        "role, most": {"role": "finance"},
        "role, few": {"role": "support"},
        "approver, most": {"approver": "finance-lead"},
        "approver, few": {"approver": "support-lead"},
        "graph, most": {"graph": "refunds"},
        "graph, few": {"graph": "replies"},
        "scope, 1 in 20": {"scope": {"tenant": "tenant-7"}},
        "scope, few": {"scope": {"tenant": "rare"}},
        "scope, none": {"scope": {"tenant": 42}},
    }
    print(f"{'page':18} found  first  fastest  median   CPU  (ms, {TIMES} times)")
    for name, filters in pages.items():
        wall, cpu = [], []
        for _ in range(TIMES):
            used, start = cpu_seconds(pids), time.perf_counter()
            found = ledger.pending(limit=size, **filters)
            wall.append((time.perf_counter() - start) * 1000)
            cpu.append((cpu_seconds(pids) - used) * 1000)
        median, used = statistics.median(wall), statistics.median(cpu)
        slow |= median >= TARGET_MS
        print(f"{name:18}{len(found):6}{wall[0]:7.0f}{min(wall):9.0f}{median:8.0f}{used:6.0f}")
    return slow


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--postgres", action="store_true", help="use a throwaway cluster")
    parser.add_argument("--open", type=int, default=10_000)
    parser.add_argument("--closed", type=int, default=10_000)
    parser.add_argument("--page", type=int, default=50)
    options = parser.parse_args()
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        db = stack.enter_context(postgres.Cluster()).url if options.postgres else f"{home}/big.db"
        fill(db, Policy.from_text(Keys(home).policy_text(RULES)), options.closed, options.open)
        if options.postgres:
            postgres.execute(db, "VACUUM ANALYZE")  # As autovacuum would have by now.
        return int(measure(db, options.open, options.page))


if __name__ == "__main__":
    sys.exit(main())
