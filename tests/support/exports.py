"""A log with some of everything in it, and ways to look at its exports."""

import hashlib
import json
from pathlib import Path
from typing import TypedDict

from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command
from pydantic import SecretStr

from langgraph_evidence import gated, sign
from langgraph_evidence.verify import standalone as verifier
from tests.support.backend import payloads, thread
from tests.support.cli import run
from tests.support.models import ScriptedModel, calls

EMAIL, SECRET = "zoë.customer@example.com", "sk-live-0123456789"
ODD_ID = '../"odd"\u2028<b>é\\'


class State(TypedDict, total=False):
    action: dict
    gate: str
    email: str
    token: SecretStr
    note: object


class Desk:
    """Two applications on a sync saver: a plain gate, and an agent with a gated tool."""

    def __init__(self, backend, keys):
        self.backend, self.keys, self.ledger = backend, keys, backend.ledger

        async def act(state):
            if "action" in state:
                await backend.gate(state["action"], name=state["gate"], alternatives=["wait"])
            return {}

        self.graph = backend.chain(State, act)

    def put(self, name, **state):
        return self.backend.invoke(self.graph, state, thread(name, actor="clerk"))

    def ask(self, name, gate="refund", **action):
        paused = payloads(self.put(name, action=action or {"amount": 400}, gate=gate))
        return paused[0] if paused else None

    def answer(self, payload, key=None, reason="Matches the return.", **options):
        return self.deliver(payload, sign(payload, key or self.keys.lead, reason=reason, **options))

    def deliver(self, payload, receipt):
        config = thread(payload["request"]["thread"])
        self.backend.invoke(self.graph, Command(resume=receipt), config)
        return receipt

    def agent(self):
        @tool
        @gated
        def refund(amount: int, email: str) -> str:
            """Pay someone back."""
            return f"paid {amount} to {email}"

        reply = calls(("refund", {"amount": 400, "email": EMAIL}))
        raw = {"id": "call-1", "function": {"arguments": json.dumps(reply.tool_calls[0]["args"])}}
        reply.additional_kwargs["tool_calls"] = [raw]
        model = ScriptedModel(replies=[reply, "Done."], by_turn=True).bind_tools([refund])

        def think(state):
            return {"messages": [model.invoke([("system", "Be fair."), *state["messages"]])]}

        builder = StateGraph(MessagesState).add_node(think).add_node("tools", ToolNode([refund]))
        builder.add_edge(START, "think").add_conditional_edges("think", tools_condition)
        return builder.add_edge("tools", "think").compile(checkpointer=self.backend.saver)

    def chat(self, name="chat"):
        """A refund that a model proposes and a person approves. Returns payload and receipt."""
        graph, said = self.agent(), [("user", f"I am {EMAIL.upper()}. Refund my <b>kettle</b>.")]
        [payload] = payloads(graph.invoke({"messages": said}, thread(name)))
        receipt = sign(payload, self.keys.lead, reason=f"Rang {EMAIL} to be sure.")
        graph.invoke(Command(resume=receipt), thread(name))
        return payload, receipt

    def fill(self):
        self.chat()
        self.ask("small", amount=20)
        self.ask("denied", gate="unheard-of")
        self.answer(self.ask(ODD_ID), verdict="reject")
        huge = self.ask("huge", amount=20_000, rate=1e-7)
        self.answer(huge)
        self.answer(huge, self.keys.deputy)
        self.ask("waiting")
        self.put("secret", token=SecretStr(SECRET), note=f"Bearer {SECRET}")
        return self

    def forge(self, name, kind, request, **fields):
        """A well-chained row, as a compromised application could append it."""

        def work(txn):
            yield from ()
            txn.append(kind, "act", request, policy=txn.policy_digest(), **fields)

        self.ledger._session.write(name, work)


def lines(folder, name):
    return [json.loads(line) for line in (folder / name).read_bytes().splitlines()]


def everything(folder):
    """All the data of an export as one text, in lower case."""
    ours = ("verify.py", "FORMAT.md")
    files = [path for path in folder.rglob("*") if path.is_file() and path.name not in ours]
    return "\n".join(path.read_text(errors="replace") for path in files).lower()


def check(folder, *options):
    """What `verify --export` finds."""
    done = run("verify", "--export", folder, "--json", *options)
    assert done.code == (0 if done.json["ok"] else 1)
    return done.json


def problems(folder, *options):
    return [(found["thread"], found["message"]) for found in check(folder, *options)["problems"]]


def quickly(folder):
    """The same without the command line around it, for the tests that try many changes."""
    return [message for _, _, message in verifier.Check(folder, (), (), None).problems]


def resum(folder):
    """Write SHA256SUMS anew, as anyone who changes an export can."""
    sums = [
        f"{hashlib.sha256(Path(folder, name).read_bytes()).hexdigest()}  {name}\n"
        for name in verifier.FILES
    ]
    (folder / "SHA256SUMS").write_text("".join(sums))


def checked(folder, *seals, seal_key=None):
    return verifier.Check(folder, (), seals, seal_key)


def rewrite(folder, name, change):
    """`change` gets the file's lines as a list of texts, and changes it."""
    texts = (folder / name).read_bytes().decode().split("\n")[:-1]
    change(texts)
    (folder / name).write_bytes("".join(f"{text}\n" for text in texts).encode())
    resum(folder)


def relist(folder, at, **changes):
    def change(texts):
        entry = json.loads(texts[at]) | changes
        del entry["check"]
        texts[at] = verifier.dump(entry | {"check": verifier.sha256(verifier.canonical(entry))})

    rewrite(folder, "threads.jsonl", change)


def redeclare(folder, **changes):
    manifest = json.loads((folder / "manifest.json").read_bytes())
    (folder / "manifest.json").write_text(json.dumps(manifest | changes))
    resum(folder)
