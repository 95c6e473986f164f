"""The time in one `act` gate with two limits, beside one with none, after many earlier passes.

One limit is a sum for each customer over 24 hours, and the other a count for each order for ever.
The earlier passes are spread evenly over the last 24 hours, so some leave the window meanwhile.

Only `--real` of them have rows, and `Ledger.count_limits` is timed on those. The rest are only
lines of the index, which is all that a gate reads of them. So these databases do not verify.
"""

import tempfile
import time
from pathlib import Path
from statistics import median, quantiles

from langgraph.graph import START, StateGraph

from langgraph_evidence import Ledger, Policy, gated_interrupt
from langgraph_evidence.record.canonical import later, new_id, timestamp
from langgraph_evidence.requests import meter
from langgraph_evidence.store import limits as index
from langgraph_evidence.store.ops import COMMIT
from langgraph_evidence.store.session import Session
from tests.benchmarks import fill
from tests.benchmarks.beside import durable_cluster
from tests.benchmarks.contender import Steps
from tests.support import postgres
from tests.support.backend import Backend, thread
from tests.support.keys import Keys

DAY, GATES, PER_THREAD, PER_WRITE = 86_400, 200, 20, 10_000
RULES = """
[[rules]]
name = "plain"
action = "plain"
band = "act"

[[rules]]
name = "refund"
action = "refund"
band = "act"
"""
LIMITS = """limits = [
  { per = ["customer"], sum = "amount", max = 1_000_000_000_000, window = "24h" },
  { per = ["order"], max = 1_000_000_000_000 },
]
"""


def limits(options):
    passes, real = options.passes, min(options.real, options.passes)
    shapes = {
        "many keys": lambda n: {"customer": n % -(-passes // 10), "order": n, "amount": 20},
        "one key": lambda n: {"customer": 0, "order": 0, "amount": 20},
    }
    with tempfile.TemporaryDirectory() as directory, durable_cluster() as cluster:
        keys = Keys(Path(directory))
        before, policy = (Policy.from_text(keys.policy_text(RULES + more)) for more in ("", LIMITS))
        for shape, action in shapes.items():
            with postgres.fresh_schema(cluster.url) as url:
                for kind, db in (("sqlite", f"{directory}/{shape}.db"), ("postgres", url)):
                    with Backend(kind, db, policy) as backend:
                        title, clock = f"{kind:9}{shape:10}", _spread(passes)
                        _write_rows(db, before, range(real), action, clock)
                        rate = real / _seconds(Ledger.open(db, policy).count_limits)
                        yield f"{title}{rate:,.0f} passes a second are first counted, of {real:,}"
                        _write_lines(db, policy, range(real, passes), action, clock)
                        yield f"{title}{_gates(backend, action)}, after {passes:,} passes"


def _spread(passes):
    now = timestamp()
    return lambda number: later(now, DAY * (number / passes - 1))


def _seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _write_rows(db, policy, numbers, action, clock):
    def write(txn, numbers):
        yield from ()
        for number in numbers:
            txn.now = clock(number)
            fill.passed(txn, "refund", action(number))

    session = Session.open(db, policy, None)
    for first in range(0, len(numbers), PER_THREAD):
        own = numbers[first : first + PER_THREAD]
        session.write(f"earlier-{first}", lambda txn, own=own: write(txn, own))
    _analyse(db)


def _write_lines(db, policy, numbers, action, clock):
    session = Session.open(db, policy, None)
    backend = session.db.backend
    known = session.read(meter.series_for(backend, session.cipher, "refund", False))

    def line(series, number):
        share, name = series.measure.share(action(number)), f"earlier-{number // PER_THREAD}"
        return series.line(share, name, new_id(), new_id(), clock(number))

    def write(numbers):
        yield backend.lock(index.COUNTING)
        yield [index.put([line(series, n) for n in numbers for series in known]), COMMIT]

    for first in range(0, len(numbers), PER_WRITE):
        session.db.run(write(numbers[first : first + PER_WRITE]))
    _analyse(db)


def _analyse(db):
    if "://" in db:
        postgres.execute(db, "VACUUM ANALYZE")  # As autovacuum would have by now.


def _gates(backend, action):
    """The two gates take turns, each in a new thread. The first on a key sums up its lines."""
    spent = {"plain": [], "refund": []}

    def node(state):
        name, given = [*spent][state["count"] % 2], action(state["count"])
        start = time.perf_counter()
        decision = gated_interrupt(given, name=name)
        spent[name].append((time.perf_counter() - start) * 1000)
        assert decision.rule == name, decision.reason

    graph = StateGraph(Steps).add_node(node).add_edge(START, "node").compile(backend.saver)
    for count in range(2 * GATES):
        graph.invoke({"count": count}, thread(f"now-{count}"), durability="sync")
    plain, limited = spent.values()
    return (
        f"{median(limited):.1f} ms with two limits (first {limited[0]:,.0f}, "
        f"95% under {quantiles(limited[1:], n=20)[-1]:.1f}), {median(plain):.1f} ms with none"
    )
