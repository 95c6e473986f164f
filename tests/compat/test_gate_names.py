"""The private LangGraph names that the gate relies on. These fail first when one of them moves."""

from typing import Annotated

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import InjectedToolCallId
from langgraph._internal._constants import CONFIG_KEY_REPLAY_STATE
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import InjectedState, ToolRuntime
from langgraph.runtime import Runtime
from langgraph.types import Command, interrupt

from langgraph_evidence import compat
from tests.support.backend import payloads, thread
from tests.support.shop import State


def test_a_node_can_see_its_saver_and_take_a_bare_answer_away_from_interrupt():
    seen = []

    def ask(state, config):
        configurable = config["configurable"]
        seen.append(
            (type(configurable[compat.CHECKPOINTER]), compat.take_bare_answer(configurable))
        )
        interrupt("Which colour?")

    graph = StateGraph(State).add_node(ask).add_edge(START, "ask").compile(InMemorySaver())
    graph.invoke({}, thread())
    assert payloads(graph.invoke(Command(resume="stray"), thread())) == ["Which colour?"]
    assert seen == [(InMemorySaver, None), (InMemorySaver, "stray")]


def test_time_travel_is_marked_in_the_config():
    assert compat.REPLAY_STATE == CONFIG_KEY_REPLAY_STATE


def test_injected_parameters_are_told_from_those_that_the_model_fills_in():
    injected = [RunnableConfig, Runtime, Runtime[dict], ToolRuntime, ToolRuntime[dict, dict]]
    injected += [Annotated[dict, InjectedState], Annotated[str, InjectedToolCallId]]
    assert [hint for hint in injected if not compat.is_injected(hint)] == []
    assert not any(map(compat.is_injected, [int, dict, list[str], Annotated[int, "An amount."]]))
