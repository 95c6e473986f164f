"""One saver in a process of its own, timing the jobs that it reads from standard input.

The stock saver and the peer never import this package, so they do not pay for its callbacks.
"""

import asyncio
import json
import operator
import os
import sys
import tempfile
import time
from contextlib import contextmanager
from typing import Annotated, TypedDict

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, SystemMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.graph import START, MessagesState, StateGraph


class Steps(TypedDict):
    count: int
    items: Annotated[list, operator.add]


def kilobyte():
    return os.urandom(500).hex()


class Replies(BaseChatModel):
    _llm_type = "scripted"

    def _generate(self, messages, stop=None, run_manager=None, **options):
        return ChatResult(generations=[ChatGeneration(message=AIMessage(kilobyte()))])


def looping(saver, steps, grow):
    def step(state):
        return {"count": state["count"] + 1, **({"items": [kilobyte()]} if grow else {})}

    builder = StateGraph(Steps).add_node(step).add_edge(START, "step")
    builder.add_conditional_edges("step", lambda state: "step" if state["count"] < steps else [])
    return builder.compile(checkpointer=saver)


def config():
    return {"configurable": {"thread_id": os.urandom(8).hex()}, "recursion_limit": 10_000}


def counter(saver, grow=False):
    graph = looping(saver, 200, grow)
    return lambda: graph.invoke({"count": 0}, config(), durability="sync")


def growing(saver):
    return counter(saver, grow=True)


def chat(saver):
    model = Replies()

    def reply(state):
        return {"messages": [model.invoke([SystemMessage("Be brief."), *state["messages"]])]}

    builder = StateGraph(MessagesState).add_node(reply).add_edge(START, "reply")
    graph = builder.compile(checkpointer=saver)

    def work():
        same = config()
        for turn in range(60):
            graph.invoke({"messages": [f"Question {turn}"]}, same, durability="sync")

    return work


@contextmanager
def opened(name, url):
    with tempfile.TemporaryDirectory() as directory:
        if name == "ours" and url:
            from langgraph_evidence.checkpoint.postgres import EvidencePostgresSaver as Saver
        elif name == "ours":
            from langgraph_evidence.checkpoint.sqlite import EvidenceSqliteSaver as Saver
        elif url:
            from langgraph.checkpoint.postgres import PostgresSaver as Saver
        else:
            from langgraph.checkpoint.sqlite import SqliteSaver as Saver
        with Saver.from_conn_string(url or f"{directory}/bench.db") as saver:
            saver.setup()
            if name == "peer":
                from langgraph_ledger import TracingCheckpointSaver

                saver = TracingCheckpointSaver(saver, trace_root=directory)
            yield saver


async def pooled(name, url):
    """32 threads of 20 steps at once."""
    from psycopg_pool import AsyncConnectionPool

    if name == "ours":
        from langgraph_evidence.checkpoint.postgres import AsyncEvidencePostgresSaver as Saver
    else:
        from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver as Saver
    options = {"autocommit": True, "prepare_threshold": 0}
    async with AsyncConnectionPool(url, min_size=16, kwargs=options, open=False) as pool:
        await pool.wait()
        await (saver := Saver(pool)).setup()
        graph = looping(saver, 20, grow=False)
        start = time.perf_counter()
        runs = [graph.ainvoke({"count": 0}, config(), durability="sync") for _ in range(32)]
        await asyncio.gather(*runs)
        return time.perf_counter() - start


def seconds(name, job, url):
    if job == "pooled":
        return asyncio.run(pooled(name, url))
    with opened(name, url) as saver:
        work = {"counter": counter, "growing": growing, "chat": chat}[job](saver)
        start = time.perf_counter()
        work()
        return time.perf_counter() - start


if __name__ == "__main__":
    for line in sys.stdin:
        print(seconds(sys.argv[1], *json.loads(line)), flush=True)
