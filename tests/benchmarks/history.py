"""`history="log"` beside LangGraph's saver: `python -m tests.benchmarks.history [--postgres]`.

The work is an agent with a 3 kB system prompt and, in each turn, two tool results of 2 kB and a
reply of 1 kB. Each saver has a process of its own, so LangGraph's does not pay for our callbacks.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult

CONFIG = {"configurable": {"thread_id": "t"}}
SIZE = """SELECT sum(pg_total_relation_size(oid)) FROM pg_class
WHERE relkind = 'r' AND relnamespace = current_schema()::regnamespace"""


def text(size):
    return os.urandom(size // 2).hex()


class Model(BaseChatModel):
    _llm_type = "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        if messages[-1].type == "tool":
            reply = AIMessage(text(1000))
        else:
            calls = [{"name": "look_up", "args": {"key": n}, "id": text(16)} for n in (1, 2)]
            reply = AIMessage("", tool_calls=calls)
        return ChatResult(generations=[ChatGeneration(message=reply)])


def look_up(key: int) -> str:
    """Look something up."""
    return text(2000)


PROMPT = text(3000)


def agent_on(saver):
    return create_agent(Model(), [look_up], system_prompt=PROMPT, checkpointer=saver)


@contextmanager
def agent(name, db):
    if name == "stock" and "://" in db:
        from langgraph.checkpoint.postgres import PostgresSaver as Saver
    elif name == "stock":
        from langgraph.checkpoint.sqlite import SqliteSaver as Saver
    elif "://" in db:
        from langgraph_evidence.checkpoint.postgres import EvidencePostgresSaver as Saver
    else:
        from langgraph_evidence.checkpoint.sqlite import EvidenceSqliteSaver as Saver
    with Saver.from_conn_string(db, **({} if name == "stock" else {"history": name})) as saver:
        saver.setup()
        yield agent_on(saver)


def timed(work, *args):
    start = time.perf_counter()
    work(*args)
    return time.perf_counter() - start


def turn(graph):
    graph.invoke({"messages": [f"Question {text(20)}"]}, CONFIG, durability="sync")


def on_new_saver(name, db, work):
    """Without the time that it takes to connect and to compile."""
    with agent(name, db) as graph:
        return timed(work, graph)


def megabytes(db, vacuum=False):
    if "://" not in db:
        return os.path.getsize(db) / 1e6
    import psycopg

    with psycopg.connect(db, autocommit=True) as connection:
        if vacuum:
            connection.execute("VACUUM FULL checkpoints, checkpoint_blobs, checkpoint_writes")
        return float(connection.execute(SIZE).fetchone()[0]) / 1e6


def measure(name, job, db):
    if job == "cold":
        return {"each turn on a new saver, s": sum(on_new_saver(name, db, turn) for _ in range(40))}
    with agent(name, db) as graph:
        found = {f"{job} turns, s": sum(timed(turn, graph) for _ in range(int(job)))}
    found[f"{job} turns, MB"] = megabytes(db)
    if job == "40":
        if "://" in db:
            found["40 turns, vacuumed, MB"] = megabytes(db, vacuum=True)
        states = (on_new_saver(name, db, lambda graph: graph.get_state(CONFIG)) for _ in range(9))
        found["get_state on a new saver, s"] = median(states)
        found["the whole history, s"] = on_new_saver(
            name, db, lambda graph: list(graph.get_state_history(CONFIG))
        )
    return found


@contextmanager
def database(cluster):
    if cluster is None:
        with tempfile.TemporaryDirectory() as folder:
            yield str(Path(folder, "bench.db"))
    else:
        from tests.support.postgres import fresh_schema

        with fresh_schema(cluster.url) as url:
            yield url


def compare(options):
    from tests.benchmarks.beside import durable_cluster

    names = ["stock", *options.modes]
    with ExitStack() as stack:
        cluster = stack.enter_context(durable_cluster()) if options.postgres else None
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-m", "tests.benchmarks.history", "--as"]
        workers = {n: stack.enter_context(subprocess.Popen([*command, n], **pipes)) for n in names}

        def run(name, job):
            with database(cluster) as db:
                print(json.dumps([job, db]), file=workers[name].stdin, flush=True)
                return json.loads(workers[name].stdout.readline())

        for name in names:
            run(name, "3")  # It warms up.
        for job in options.jobs:
            rounds = [
                {name: run(name, job) for name in names[:: -1 if n % 2 else 1]}
                for n in range(1 if job == "400" else options.rounds)
            ]
            for what in rounds[0]["stock"]:
                cells = (
                    f"{name} {median(each[name][what] for each in rounds):.4g} "
                    f"({median(each[name][what] / each['stock'][what] for each in rounds):.2f}x)"
                    for name in names
                )
                print(f"{what:30}{'  '.join(cells)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--jobs", nargs="+", default=["40", "cold", "400"])
    parser.add_argument("--modes", nargs="+", default=["log"], choices=["log", "tables"])
    parser.add_argument("--as", dest="name", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.name is None:
        compare(given)
    for line in sys.stdin if given.name else ():
        print(json.dumps(measure(given.name, *json.loads(line))), flush=True)
