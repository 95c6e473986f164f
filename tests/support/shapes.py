"""State in the shapes that agents have. Each job is a graph, and the input of each of its turns."""

import random
from typing import Any, TypedDict

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.graph import START, StateGraph

from tests.support.backend import sql

WINDOW, FILES, EMBEDDINGS = 500, 200, 300
_WORDS = [random.Random(n).randbytes(2 + n % 3).hex() for n in range(2000)]


def prose(seed, size=1000):
    return " ".join(random.Random(str(seed)).choices(_WORDS, k=size // 7))


def message(seed):
    return HumanMessage(prose(seed), id=str(seed))


# Each shape gives the next state from the one before, which is None at first.


def window(old, turn):
    old = old or [message(-n - 1) for n in range(WINDOW)]
    return [*old[1:], message(turn)]


def summarising(old, turn):
    """The first message sums up, and is written anew at each turn."""
    return [message(f"summary {turn}"), *(old or [])[1:], message(turn)]


def early_key(old, turn):
    return (old or {}) | {"plan": prose(f"plan {turn}"), f"note {turn}": prose(turn)}


def growing_text(old, turn):
    return (old or "") + prose(turn) + "\n"


def edited_text(old, turn):
    at = random.Random(turn).randrange(len(old or "") + 1)
    return (old or "")[:at] + prose(turn) + (old or "")[at:]


def files(old, turn):
    old = old or {f"src/file_{n}.py": prose(-n - 1, 2000) for n in range(FILES)}
    return old | {f"src/file_{turn * 7 % FILES}.py": prose(turn, 2000)}


def embeddings(old, turn):
    draw = random.Random(turn).random
    return old or [[draw() for _ in range(1536)] for _ in range(EMBEDDINGS)]


class Replies(BaseChatModel):
    _llm_type = "scripted"

    def _generate(self, messages, stop=None, run_manager=None, **options):
        return ChatResult(generations=[ChatGeneration(message=AIMessage("Noted."))])


class State(TypedDict, total=False):
    turn: int
    held: Any


def graph(saver, shape):
    """Its one node changes the state. Messages and text are also a model's prompt."""
    model = Replies()

    def step(state):
        held = shape(state.get("held"), state["turn"])
        if shape in (window, summarising, growing_text, edited_text):
            model.invoke(held)
        return {"held": held}

    return StateGraph(State).add_node(step).add_edge(START, "step").compile(checkpointer=saver)


def in_format_2(db):
    """As if the log had used something that release 0.1.0 would misread."""
    sql(db, "UPDATE evidence_meta SET format = 2")
