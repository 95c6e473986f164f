import asyncio
import gc
import threading
from contextvars import copy_context

import pytest
from langchain.agents import create_agent
from langchain_core.caches import InMemoryCache
from langchain_core.language_models import FakeListLLM
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.graph import MessagesState
from langgraph.types import Command, RetryPolicy, interrupt

from langgraph_evidence import EvidenceError, record_model_call
from langgraph_evidence.runs import callbacks, capture
from tests.support.backend import thread
from tests.support.captured import captured, restored
from tests.support.models import ScriptedModel, calls

HELLO = {"messages": [("user", "Hello there")]}
sqlite = pytest.mark.parametrize("kind", ["sqlite"])
sync_and_async = pytest.mark.parametrize("kind", ["sqlite", "async-sqlite"])


@tool
def lookup(order: int) -> str:
    """Find an order."""
    return f"order {order} cost 400"


@pytest.fixture(autouse=True)
def _nothing_is_left_behind():
    before = set(callbacks._frames), set(capture._open)
    yield
    assert (set(callbacks._frames) - before[0], set(capture._open) - before[1]) == (set(), set())


def texts(messages):
    return [message["content"] for message in messages]


def test_an_agents_calls_are_recorded_with_no_setup(backend):
    model = ScriptedModel(replies=[calls(("lookup", {"order": 7})), "It cost 400."])
    agent = create_agent(model, [lookup], system_prompt="Be brief.", checkpointer=backend.saver)
    state = backend.invoke(agent, HELLO)

    first, second = captured(backend, "model")
    assert (first["node"], first["model"], first["provider"]) == ("model", "scripted-1", "scripted")
    assert (texts(first["system"]), texts(first["messages"])) == (["Be brief."], ["Hello there"])
    assert first["tools"][0]["function"]["parameters"]["properties"] == {
        "order": {"type": "integer"}
    }
    assert first["params"]["temperature"] == 0.0
    assert first["usage"] == {"input_tokens": 4, "output_tokens": 1, "total_tokens": 5}
    assert (first["tool_calls"], second["tool_calls"]) == (["call-1"], [])
    assert first["started"] <= first["finished"] <= second["started"]
    assert first["run"] == captured(backend, "run")[0]["run"]
    [used] = captured(backend, "tool")
    assert (used["name"], used["call"], used["attempt"]) == ("lookup", "call-1", 1)
    assert (used["args"], used["result"]["content"]) == ({"order": 7}, "order 7 cost 400")
    assert first["seq"] < used["seq"] < second["seq"]
    assert (
        restored(backend, second, "system") + restored(backend, second, "messages") == model.seen[1]
    )
    assert restored(backend, second, "reply") == state["messages"][-1]
    assert backend.ledger.verify().ok


@sync_and_async
def test_other_savers_and_capture_off_record_no_calls(backend):
    async def ask(state):
        await backend.acall(ScriptedModel(), "invoke", "Hi")
        await backend.acall(lookup, "invoke", {"order": 1})
        return {"messages": str(record_model_call(model="m", messages=[], reply="Hi"))}

    for saver in (InMemorySaver(), backend.open(capture=False)):
        result = backend.invoke(backend.chain(MessagesState, ask, saver=saver), HELLO)
        assert result["messages"][-1].content == "False"
    assert captured(backend, "model") == captured(backend, "tool") == []
    backend.invoke(backend.chain(MessagesState, ask), HELLO)
    assert [run.get("capture") for run in captured(backend, "run")] == [False, None]


@sync_and_async
@pytest.mark.parametrize(("mode", "streamed"), [("values", 0), ("messages", 1)])
def test_capture_does_not_change_whether_a_model_streams(backend, mode, streamed):
    model = ScriptedModel(replies=["One two three"])
    agent = create_agent(model, checkpointer=backend.saver)
    backend.call(agent, "stream", HELLO, thread(), stream_mode=mode)
    assert model.streamed == streamed
    [row] = captured(backend, "model")
    assert (row["reply"]["content"], row["usage"]["output_tokens"]) == ("One two three", 3)


@sqlite
def test_the_record_has_what_was_sent_and_not_what_it_became(backend):
    async def ask(state):
        prompt = [HumanMessage("before")]
        reply = ScriptedModel(replies=["said"]).invoke(prompt)
        prompt[0].content = reply.content = "after"

    backend.invoke(backend.chain(MessagesState, ask), HELLO)
    [row] = captured(backend, "model")
    assert (texts(row["messages"]), row["reply"]["content"]) == (["before"], "said")


@sqlite
def test_the_log_grows_in_step_with_a_chat_whose_system_prompt_changes(backend):
    model = ScriptedModel(replies=[lambda messages: f"answer-{len(messages)}-" + "a" * 300])

    async def ask(state):
        now = SystemMessage(f"This is message {len(state['messages'])}.")
        return {"messages": model.bind_tools([lookup]).invoke([now, *state["messages"]])}

    graph, sizes = backend.chain(MessagesState, ask), []
    for turn in range(30):
        backend.invoke(graph, {"messages": [("user", f"question-{turn}-" + "q" * 300)]})
        sizes += backend.sql("SELECT sum(length(body)) FROM evidence_values")[0]
    assert sizes[29] - sizes[19] < 1.15 * (sizes[19] - sizes[9])
    for text in ("question-3-", "answer-8-", "Find an order"):
        assert backend.sql(f"SELECT count(*) FROM evidence_values WHERE body LIKE '%{text}%'") == [
            (1,)
        ]
    links = backend.sql("""SELECT count(*) FROM evidence_values WHERE body LIKE '{"$join"%'""")
    assert links[0][0] < 60  # One for each message: state and prompts share them.


@sync_and_async
def test_errors_and_attempts_are_recorded(backend):
    model, tries = ScriptedModel(replies=[ConnectionError("overloaded"), "Fine."]), []

    @tool
    def flaky() -> str:
        """Fails once."""
        tries.append(1)
        if len(tries) == 1:
            raise ConnectionError("no route")
        return "ok"

    async def ask(state):
        await backend.acall(model, "invoke", "Hi")
        call = {"type": "tool_call", "name": "flaky", "args": {}, "id": "c"}
        await backend.acall(flaky, "invoke", call)

    retry = RetryPolicy(initial_interval=0, jitter=False)
    backend.invoke(backend.chain(MessagesState, ask, retry_policy=retry), HELLO)
    errors = [row.get("error") for row in captured(backend, "model")]
    assert errors == ["ConnectionError: overloaded", None, None]
    attempts = [(row["attempt"], row.get("error")) for row in captured(backend, "tool")]
    assert attempts == [(1, "ConnectionError: no route"), (2, None)]


@sync_and_async
def test_calls_in_subgraphs_batches_and_under_their_own_callbacks_are_recorded(backend):
    model = ScriptedModel()
    inner = create_agent(model)

    async def outer(state):
        await backend.acall(inner, "invoke", {"messages": "nested"})
        await backend.acall(model, "batch", ["a", "b"])
        await backend.acall(model, "invoke", "alone", {"callbacks": []})
        chain = RunnableLambda(str.upper) | model
        await backend.acall(chain, "invoke", "chained", {"callbacks": []})

    backend.invoke(backend.chain(MessagesState, outer), HELLO)
    rows = {texts(row["messages"])[0]: row for row in captured(backend, "model")}
    nodes = {text: row["node"] for text, row in rows.items()}
    assert nodes == {"nested": "model"} | dict.fromkeys(["a", "b", "alone", "CHAINED"], "outer")
    assert rows["nested"]["task"].startswith(rows["a"]["task"] + "|model:")


@sqlite
def test_a_text_model_is_recorded(backend):
    async def ask(state):
        FakeListLLM(responses=["world"]).invoke("hello")

    backend.invoke(backend.chain(MessagesState, ask), HELLO)
    [row] = captured(backend, "model")
    assert (row["messages"], row["reply"], row.get("usage")) == (["hello"], "world", None)


@sqlite
def test_a_cached_reply_is_recorded_and_costs_no_tokens(backend):
    model = ScriptedModel(cache=InMemoryCache())

    async def ask(state):
        model.invoke("Hi")
        model.invoke("Hi")

    backend.invoke(backend.chain(MessagesState, ask), HELLO)
    rows = captured(backend, "model")
    assert [(row.get("cached"), row["usage"]["total_tokens"]) for row in rows] == [
        (None, 2),
        (True, 0),
    ]
    assert rows[1]["reply"]["content"] == "Done."


@sqlite
def test_what_cannot_be_serialised_is_marked_and_the_rest_is_kept(backend):
    class Unprintable(Exception):
        def __str__(self):
            raise ValueError

    loop = {"name": "loop"}
    loop["self"] = loop

    @tool
    def odd(given: object) -> dict:
        """Returns a lock."""
        return {"lock": threading.Lock(), "loop": loop, "huge": 10**30, "fine": 1}

    async def ask(state):
        odd.invoke({"given": object()})
        model = ScriptedModel(model="m\ud800", replies=[calls(("x", {}, "\udc00")), Unprintable()])
        model.invoke([HumanMessage("Hi", additional_kwargs={"lock": threading.Lock()})], o=loop)
        with pytest.raises(Unprintable):
            model.invoke("Hi")

    backend.invoke(backend.chain(MessagesState, ask), HELLO)
    [used], (asked, failed) = captured(backend, "tool"), captured(backend, "model")
    assert used["lossy"] is asked["lossy"] is True
    assert used["args"] == {"given": "[unrecorded: object]"}
    assert (used["result"]["lock"], used["result"]["fine"]) == ("[unrecorded: lock]", 1)
    assert texts(asked["messages"]) == ["Hi"]
    assert failed["error"] == "Unprintable: [unrecorded: Unprintable]"
    assert backend.ledger.verify().ok


@sqlite
def test_a_paused_tool_is_recorded_when_it_ends(backend):
    @tool
    def ask_user() -> str:
        """Asks."""
        return interrupt("Which?")

    model = ScriptedModel(replies=[calls(("ask_user", {})), "Done."])
    agent = create_agent(model, [ask_user], checkpointer=backend.saver)
    backend.invoke(agent, HELLO)
    assert captured(backend, "tool") == []
    backend.invoke(agent, Command(resume="That one."))
    assert [row["result"]["content"] for row in captured(backend, "tool")] == ["That one."]


@sqlite
@pytest.mark.parametrize("durability", ["exit"])
def test_a_call_is_on_record_before_the_gate_after_it_passes(backend):
    async def refund(state):
        ScriptedModel().invoke("Hi")
        assert await backend.gate({"amount": 5})
        return {"messages": str(len(captured(backend, "model")))}

    assert backend.invoke(backend.chain(MessagesState, refund), HELLO)["messages"][-1].text == "1"


@sqlite
def test_rows_do_not_pile_up_in_a_node_that_makes_many_calls(backend):
    async def ask(state):
        for number in range(capture.MAX_WAITING + 3):
            record_model_call(model="m", messages=[], reply=str(number))
        return {"messages": str(len(captured(backend, "model")))}

    result = backend.invoke(backend.chain(MessagesState, ask), HELLO, durability="sync")
    assert int(result["messages"][-1].text) == capture.MAX_WAITING
    replies = [int(row["reply"]) for row in captured(backend, "model")]
    assert replies == list(range(capture.MAX_WAITING + 3))


@sqlite
def test_a_stream_that_is_closed_early_keeps_what_had_arrived(backend):
    async def ask(state):
        stream = ScriptedModel(replies=["One two three"]).stream("Hi")
        next(stream), next(stream)
        stream.close()

    backend.invoke(backend.chain(MessagesState, ask), HELLO)
    [row] = captured(backend, "model")
    assert (row["error"], row["partial"]["content"]) == ("GeneratorExit: ", "One two")
    assert "reply" not in row


@pytest.mark.parametrize("kind", ["async-sqlite"])
def test_a_cancelled_run_records_the_call_that_it_was_in(backend):
    class Stuck(ScriptedModel):
        async def _agenerate(self, *args, **options):
            reached.set()
            await asyncio.Event().wait()

    reached, agent = asyncio.Event(), create_agent(Stuck(), checkpointer=backend.saver)

    async def cancel():
        task = asyncio.create_task(agent.ainvoke(HELLO, thread()))
        await reached.wait()
        task.cancel()
        await asyncio.wait([task])

    backend.wait(cancel())
    row = captured(backend, "model")[0]
    assert (texts(row["messages"]), "error" in row) == (["Hello there"], True)


@sync_and_async
def test_calls_that_outlive_their_run_are_recorded(backend):
    began, go, workers = threading.Event(), threading.Event(), []

    def slowly(messages):
        began.set()
        go.wait(10)
        return "Late."

    def background():
        ScriptedModel(replies=[slowly]).invoke("first")
        (RunnableLambda(str.upper) | ScriptedModel()).invoke("second")
        record_model_call(model="m", messages=[{"content": "third"}], reply="Hi")

    async def start(state):
        workers.append(threading.Thread(target=copy_context().run, args=[background]))
        workers[0].start()
        began.wait(10)

    backend.invoke(backend.chain(MessagesState, start), HELLO)
    [cut] = captured(backend, "model")
    assert (cut["unfinished"], cut["error"]) == (True, capture.UNFINISHED)
    gc.collect(0)
    go.set()
    workers[0].join(10)
    late = captured(backend, "model")[1:]
    assert [texts(row["messages"]) for row in late] == [["first"], ["SECOND"], ["third"]]
    assert {(row["late"], row["run"], row["node"]) for row in late} == {(True, cut["run"], "start")}
    assert (late[0]["started"], late[0]["reply"]["content"]) == (cut["started"], "Late.")
    assert backend.ledger.verify().ok


@pytest.mark.parametrize("kind", ["async-sqlite"])
def test_a_task_that_outlives_its_run_on_the_loop_is_recorded(backend):
    go, tasks = asyncio.Event(), []

    async def background():
        await go.wait()
        await ScriptedModel().ainvoke("afterwards")

    async def start(state):
        tasks.append(asyncio.create_task(background()))

    async def release():
        go.set()
        await tasks[0]
        await asyncio.gather(*capture._writing)

    backend.invoke(backend.chain(MessagesState, start), HELLO)
    backend.wait(release())
    assert [(row["late"], row["node"]) for row in captured(backend, "model")] == [(True, "start")]


@sqlite
def test_a_late_call_that_cannot_be_recorded_is_logged(backend, caplog):
    contexts = []

    async def start(state):
        contexts.append(copy_context())

    backend.invoke(backend.chain(MessagesState, start), HELLO)
    backend.saver.conn.close()
    assert contexts[0].run(ScriptedModel().invoke, "Hi").content == "Done."
    assert "could not be recorded" in caplog.text


@sqlite
def test_a_call_after_a_run_is_not_taken_for_part_of_it_and_nothing_is_retained(backend):
    gc.collect()
    before = len(callbacks._ended_frames)
    backend.invoke(create_agent(ScriptedModel(), checkpointer=backend.saver), HELLO)
    ScriptedModel().invoke("Unrelated")
    assert len(captured(backend, "model")) == 1
    gc.collect()
    assert len(callbacks._ended_frames) <= before


@sync_and_async
def test_a_model_reached_without_langchain_takes_one_call(backend):
    async def ask(state):
        assert record_model_call(
            model="local-7b",
            system="Be brief.",
            messages=[{"role": "user", "content": "Hi"}],
            params={"seed": 1, "api_key": "plain-credential"},
            reply={"text": "Hello"},
            usage={"input_tokens": 3, "output_tokens": 1},
            tool_calls=["c1"],
        )
        record_model_call(model="local-7b", messages=[], error=TimeoutError("slow"))
        record_model_call(model="local-7b", messages=[], reply=AIMessage("Hi"))

    backend.invoke(backend.chain(MessagesState, ask), HELLO)
    row, failed, _ = captured(backend, "model")
    assert (row["manual"], row["node"], row["tool_calls"]) == (True, "ask", ["c1"])
    assert (row["system"], row["reply"]) == (["Be brief."], {"text": "Hello"})
    assert row["params"] == {"seed": 1, "api_key": "[secret]"}
    assert row["usage"] == {"input_tokens": 3, "output_tokens": 1}
    assert "tools" not in row
    assert failed["error"] == "TimeoutError: slow"


@sqlite
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"reply": "Hi", "usage": {"prompt_tokens": 3}}, "usage must be"),
        ({"reply": "Hi", "usage": {"input_tokens": "3"}}, "usage must be"),
        ({"reply": "Hi", "tool_calls": [{"id": "c", "args": "private"}]}, "ids of the calls"),
        ({}, "either reply= or error="),
    ],
)
def test_a_wrong_report_is_an_error_and_the_call_is_kept(backend, given, message):
    async def ask(state):
        record_model_call(model="m", messages=["Hi"], **given)

    with pytest.raises(EvidenceError, match=message):
        backend.invoke(backend.chain(MessagesState, ask), HELLO)
    [row] = captured(backend, "model")
    assert (row["messages"], row.get("usage"), row.get("tool_calls") or []) == (["Hi"], None, [])


@pytest.mark.parametrize("kind", ["async-sqlite"])
@pytest.mark.parametrize("version", ["v2", "v3"])
@pytest.mark.filterwarnings("ignore:.*astream_events")
def test_calls_under_an_event_stream_are_recorded(backend, version):
    model = ScriptedModel(replies=[calls(("lookup", {"order": 7})), "It cost 400."])
    agent = create_agent(model, [lookup], checkpointer=backend.saver)

    async def consume():
        events = agent.astream_events(HELLO, thread(), version=version)
        async for _ in await events if version == "v3" else events:
            pass

    backend.wait(consume())
    first, second = captured(backend, "model")
    assert (model.streamed, first["tool_calls"]) == (2, ["call-1"])
    assert restored(backend, second, "reply").text == "It cost 400."
    assert second["usage"]["output_tokens"] == 3


@sqlite
def test_calls_are_encrypted_with_the_rest(backend):
    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 32)
    backend.saver = backend.open(serde=serde)
    agent = create_agent(ScriptedModel(), system_prompt="Be brief.", checkpointer=backend.saver)
    backend.invoke(agent, HELLO)
    assert texts(captured(backend, "model")[0]["system"]) == ["Be brief."]
    assert backend.sql("SELECT count(*) FROM evidence_values WHERE body LIKE '%brief%'") == [(0,)]
