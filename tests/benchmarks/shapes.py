"""State in the shapes that agents have: time beside the stock saver, and the log's growth.

python -m tests.benchmarks.shapes [--postgres] [--rounds N] [JOB ...]
"""

import argparse
import tempfile
import time
from contextlib import ExitStack, contextmanager
from statistics import median

from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver

from tests.benchmarks.beside import durable_cluster
from tests.benchmarks.contender import config
from tests.support import shapes
from tests.support.backend import saver_class, sql
from tests.support.postgres import fresh_schema

TURNS = {"embeddings": 8, "files": 30, "window": 10}
TURNS |= dict.fromkeys(["summarising", "early_key", "growing_text", "edited_text"], 50)
_SIZE = """SELECT (SELECT sum(length(body)) FROM evidence_rows)
    + (SELECT sum(length(body) + 96) FROM evidence_values)"""


@contextmanager
def database(server):
    if server:
        with fresh_schema(server) as url:
            yield url
    else:
        with tempfile.TemporaryDirectory() as directory:
            yield f"{directory}/bench.db"


def run(job, format, server):
    """Seconds, CPU seconds, and the bytes that a turn after the first adds to the log.

    With no `format` it is the stock saver. The first state is given as input, and that is timed.
    """
    shape, same, first = getattr(shapes, job), config(), 0
    given = {"held": shape(None, 0)}
    stock, ours = (PostgresSaver, "postgres") if server else (SqliteSaver, "sqlite")
    with (
        database(server) as db,
        (saver_class(ours) if format else stock).from_conn_string(db) as saver,
    ):
        saver.setup()
        if format == 2:
            shapes.in_format_2(db)
        graph, spent = shapes.graph(saver, shape), [0.0, 0.0]
        for turn in range(1, TURNS[job] + 1):
            start = time.perf_counter(), time.process_time()
            graph.invoke({"turn": turn, **given}, same, durability="sync")
            spent[0] += time.perf_counter() - start[0]
            spent[1] += time.process_time() - start[1]
            if given and format:
                [(first,)] = sql(db, _SIZE)
            given = {}
        [(last,)] = sql(db, _SIZE) if format else [(0,)]
    return *spent, float(last - first) / (TURNS[job] - 1)


def compare(job, rounds, server):
    found = [{format: run(job, format, server) for format in (0, 1, 2)} for _ in range(rounds)]
    line = f"{job:13}{TURNS[job]:3} turns  stock {median(each[0][0] for each in found):.2f} s"
    for format in (1, 2):
        wall, cpu = (median(each[format][n] / each[0][n] for each in found) for n in (0, 1))
        size = median(each[format][2] for each in found) / 1000
        line += f"  format {format}: {wall:.2f}x (CPU {cpu:.2f}x) {size:5.1f} kB a turn"
    return line


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=[*TURNS], metavar="JOB", help=", ".join(TURNS))
    parser.add_argument("--postgres", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with ExitStack() as stack:
        server = stack.enter_context(durable_cluster()).url if options.postgres else None
        run("early_key", 2, server)  # It warms up.
        for job in options.jobs:
            print(compare(job, options.rounds, server), flush=True)
