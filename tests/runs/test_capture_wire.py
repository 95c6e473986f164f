"""Real provider clients against a stub on loopback: the record matches what crossed the wire."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import MagicMock

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langsmith import tracing_context

from langgraph_evidence import gated, sign
from langgraph_evidence.middleware import EvidenceMiddleware
from tests.support.backend import payloads, thread
from tests.support.captured import captured
from tests.support.models import ScriptedModel, calls

KEY, HEADER = "0rdinary-looking-credential", "a-private-header-value"
ASK = {"messages": [("user", "Where is order 7?")]}
pytestmark = pytest.mark.parametrize("kind", ["sqlite", "async-sqlite"])


@tool
def lookup(order: int, api_key: str = "") -> str:
    """Find an order."""
    return "Shipped."


def openai_reply(first, stream):
    function = {"name": "lookup", "arguments": '{"order": 7}'}
    call = {"index": 0, "id": "call_7", "type": "function", "function": function}
    message = {"role": "assistant", "content": "" if first else "It shipped."}
    message |= {"tool_calls": [call]} if first else {}
    usage = {"prompt_tokens": 30, "completion_tokens": 5, "total_tokens": 35}
    usage["prompt_tokens_details"] = {"cached_tokens": 10}
    choice = {"index": 0, "finish_reason": "tool_calls" if first else "stop"}
    choice["delta" if stream else "message"] = message
    whole = {"id": f"r{first}", "model": "gpt-stub-1", "choices": [choice], "usage": usage}
    return f"data: {json.dumps(whole)}\n\ndata: [DONE]\n\n" if stream else json.dumps(whole)


def anthropic_reply(first, stream):
    call = {"type": "tool_use", "id": "call_7", "name": "lookup", "input": {"order": 7}}
    block = call if first else {"type": "text", "text": "It shipped."}
    usage = {"input_tokens": 20, "cache_read_input_tokens": 10, "output_tokens": 5}
    stop = {"stop_reason": "tool_use" if first else "end_turn", "stop_sequence": None}
    whole = {"id": f"r{first}", "type": "message", "role": "assistant", "model": "claude-stub-1"}
    if not stream:
        return json.dumps(whole | stop | {"content": [block], "usage": usage})
    empty, delta = (
        ({"input": {}}, {"type": "input_json_delta", "partial_json": '{"order": 7}'})
        if first
        else ({"text": ""}, {"type": "text_delta", "text": "It shipped."})
    )
    events = {
        "message_start": {"message": whole | {"content": [], "usage": usage}},
        "content_block_start": {"index": 0, "content_block": block | empty},
        "content_block_delta": {"index": 0, "delta": delta},
        "content_block_stop": {"index": 0},
        "message_delta": {"delta": stop, "usage": usage},
        "message_stop": {},
    }
    return "".join(
        f"event: {name}\ndata: {json.dumps({'type': name, **data})}\n\n"
        for name, data in events.items()
    )


class Stub(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.received.append((str(self.headers), body))
        reply = openai_reply if "chat/completions" in self.path else anthropic_reply
        status, stream = 200, body.get("stream")
        text = reply(len(self.server.received) == 1, stream)
        if self.server.refuses:
            status, text = 401, json.dumps({"error": {"message": f"{KEY} is no good ({HEADER})"}})
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if stream else "application/json")
        self.send_header("Set-Cookie", HEADER)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Stub) as server:
        server.received, server.refuses = [], False
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["openai", "anthropic"])
def provider(request):
    return request.param


@pytest.fixture
def agent(backend, server, provider):
    if provider == "openai":
        from langchain_openai import ChatOpenAI as Chat
    else:
        from langchain_anthropic import ChatAnthropic as Chat
    model = Chat(
        model="stub",
        base_url=f"http://127.0.0.1:{server.server_port}",
        api_key=KEY,
        temperature=0.25,
        max_tokens=99,
        max_retries=0,
        model_kwargs={"extra_headers": {"X-Tenant": HEADER}},
    )
    return create_agent(model, [lookup], system_prompt="Be brief.", checkpointer=backend.saver)


def assert_no_credential_is_stored(backend):
    stored = b"".join(path.read_bytes() for path in Path(backend.db).parent.glob("app.db*"))
    assert b"Where is order 7?" in stored
    assert KEY.encode() not in stored


@pytest.mark.parametrize("mode", ["values", "messages"])
def test_the_record_matches_the_wire(backend, server, agent, provider, mode):
    backend.call(agent, "stream", ASK, thread(), stream_mode=mode)

    rows = captured(backend, "model")
    assert len(rows) == 2
    for row, (headers, sent) in zip(rows, server.received, strict=True):
        assert (KEY in headers, HEADER in headers) == (True, True)
        assert bool(sent.get("stream")) is (mode == "messages")
        assert (row["model"], row["provider"]) == (sent["model"], provider)
        assert row["tools"] == sent["tools"]
        limit = "max_completion_tokens" if provider == "openai" else "max_tokens"
        assert (row["params"]["temperature"], row["params"][limit]) == (0.25, sent[limit])
        assert sent["temperature"] == 0.25
        assert [said(m) for m in row["system"] + row["messages"]] == heard(sent)
        counts = {"input_tokens": 30, "output_tokens": 5, "total_tokens": 35, "cache_read": 10}
        assert counts.items() <= row["usage"].items()
        assert HEADER not in json.dumps(row)
    assert (rows[0]["tool_calls"], said(rows[0]["reply"])) == (["call_7"], {"order": 7})
    assert said(rows[1]["reply"]) == "It shipped."
    assert_no_credential_is_stored(backend)


def said(message):
    if message.get("tool_calls"):
        return message["tool_calls"][0]["args"]
    content = message["content"]
    return content if isinstance(content, str) else content[0]["text"]


def heard(sent):
    found = [sent["system"]] if "system" in sent else []
    for message in sent["messages"]:
        if "tool_calls" in message:
            found.append(json.loads(message["tool_calls"][0]["function"]["arguments"]))
        elif isinstance(content := message["content"], str):
            found.append(content)
        else:
            found.append(content[0].get("input") or content[0]["content"])
    return found


def test_a_refusal_that_quotes_the_key_is_recorded_without_it(backend, server, agent):
    server.refuses = True
    with pytest.raises(Exception, match=KEY):
        backend.invoke(agent, ASK)
    [row] = captured(backend, "model")
    assert "401" in row["error"]
    assert "[secret] is no good ([secret])" in row["error"]
    assert HEADER not in json.dumps(row)
    assert "is no good" in captured(backend, "error")[0]["data"][0]
    assert_no_credential_is_stored(backend)
    assert backend.ledger.verify().ok


def test_a_tracer_does_not_cut_calls_off_from_their_run(backend, server, keys, monkeypatch):
    monkeypatch.setenv("LANGSMITH_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    client, paid = MagicMock(), []

    @tool
    @gated
    def pay(amount: int) -> str:
        """Pay."""
        paid.append(amount)
        return "paid"

    model = ScriptedModel(replies=[calls(("pay", {"amount": 4}), ("lookup", {"order": 7})), "Ok"])
    middleware = [EvidenceMiddleware()]
    agent = create_agent(model, [pay, lookup], middleware=middleware, checkpointer=backend.saver)
    with tracing_context(enabled=True, client=client):
        [payload] = payloads(backend.invoke(agent, ASK))
        backend.resume(agent, sign(payload, keys.lead, reason="Fine."))
    assert client.create_run.called
    assert (paid, len(captured(backend, "model")), len(captured(backend, "tool"))) == ([4], 2, 1)
