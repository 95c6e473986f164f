"""One worker of an application, written against release 0.1.0 so that either release can run it.

As a script, it reads a call from each line and answers with a line, both in JSON.
"""

import json
import operator
import sys
from contextlib import ExitStack
from typing import Annotated, TypedDict

from langgraph.graph import START, StateGraph
from langgraph.types import Send

import langgraph_evidence
from langgraph_evidence import Policy, gated_interrupt, resume, resume_ready, sign
from tests.format_1.app import build
from tests.support.backend import Backend, payloads, thread


class Batch(TypedDict):
    amounts: list
    done: Annotated[list, operator.add]


def build_batch(saver, paid):
    def pay(amount):
        if gated_interrupt({"amount": amount}):
            paid.append(amount)
        return {"done": [amount]}

    builder = StateGraph(Batch).add_node(pay)
    builder.add_conditional_edges(START, lambda state: [Send("pay", n) for n in state["amounts"]])
    return builder.compile(checkpointer=saver, name="batch")


class Worker:
    def __init__(self):
        self._stack = ExitStack()

    def code(self):
        return langgraph_evidence.__file__

    def start(self, kind, db, policy):
        """Open the database and run `setup()`, as the application does when it starts."""
        self.stop()
        self._backend = self._stack.enter_context(Backend(kind, db, Policy.from_file(policy)))
        self._ledger, self._paid, saver = self._backend.ledger, [], self._backend.saver
        self._graphs = {"refund": build(saver, self._paid), "pay": build_batch(saver, self._paid)}

    def stop(self):
        self._stack.close()

    def ask(self, name, given):
        graph = self._graphs["pay" if "amounts" in given else "refund"]
        return payloads(graph.invoke(given, thread(name)))

    def sign(self, amount, key):
        """A receipt for the request that waits with this amount."""
        requests = {one["request"]["action"].get("amount"): one for one in self._waiting()}
        return sign(requests[amount], key, reason="Checked.")

    def submit(self, receipt):
        self._ledger.submit(receipt)

    def resume(self, gate, receipt):
        resume(self._graphs[gate], receipt)

    def resume_ready(self):
        for graph in self._graphs.values():
            resume_ready(graph)

    def edit(self, name):
        self._graphs["refund"].update_state(thread(name), {"amount": 1})

    def delete(self, name):
        self._backend.saver.delete_thread(name)

    def erase(self, name):
        self._ledger.erase(thread=name, reason="Asked for.")

    def paid(self):
        return sorted(self._paid)

    def waiting(self):
        """The id of each request that waits for a signature before its action."""
        return sorted(one["request"]["id"] for one in self._waiting())

    def problems(self):
        return [str(problem) for problem in self._ledger.verify().problems]

    def _waiting(self):
        return [one for one in self._ledger.pending() if one["request"]["rule"]["band"] == "halt"]


if __name__ == "__main__":
    worker = Worker()
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            answer = {"result": getattr(worker, name)(*arguments)}
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer), flush=True)
