"""One test body for both ways to guard a tool: the middleware, and `@gated` in a `ToolNode`."""

import inspect

import pytest
from langchain.agents import create_agent
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

from langgraph_evidence import gated, sign
from langgraph_evidence.middleware import EvidenceMiddleware
from tests.support.captured import captured
from tests.support.models import ScriptedModel, calls

either_way = pytest.mark.parametrize("way", ["middleware", "decorator"])
sync_and_async = pytest.mark.parametrize("kind", ["sqlite", "async-sqlite"])


def told(result):
    return [(m.status, m.text) for m in result["messages"] if isinstance(m, ToolMessage)]


class Desk:
    """`ran` is for the tools to note what they were given."""

    def __init__(self, backend, keys, way):
        self.backend, self.keys, self.way, self.ran = backend, keys, way, []

    def tool(self, body, *wrappers, sync=False, handle_tool_error=False, **options):
        """A tool from an `async def` or, with `sync`, from a plain function."""
        function = body if sync else self.backend.node(body)
        if not (sync or self.backend.is_async):  # Other decorators would see the `async def`.
            function.__signature__ = inspect.signature(vars(function).pop("__wrapped__"))
        function = gated(function) if self.way == "decorator" else function
        for wrapper in wrappers:
            function = wrapper(function)
        made = tool(body.__name__, description="A tool.", **options)(function)
        made.handle_tool_error = handle_tool_error
        return made

    def start(
        self, tools, *wanted, middleware=(), idempotent=(), config=None, retry=None, **node_options
    ):
        """Have the model make these calls in one message. Returns the run's result."""
        saver, model = self.backend.saver, ScriptedModel(replies=[calls(*wanted), "Done."])
        if self.way == "middleware":
            middleware = [EvidenceMiddleware(idempotent=idempotent), *middleware]
        if middleware:
            self.graph = create_agent(model, tools, middleware=middleware, checkpointer=saver)
        else:
            builder = StateGraph(MessagesState)
            builder.add_node("model", lambda state: {"messages": model.invoke(state["messages"])})
            builder.add_node("tools", ToolNode(tools, **node_options), retry_policy=retry)
            builder.add_edge(START, "model").add_edge("model", "tools")
            self.graph = builder.compile(checkpointer=saver)
        return self.backend.invoke(self.graph, {"messages": [("user", "Go.")]}, config)

    def waiting(self):
        [payload] = self.backend.ledger.pending()
        return payload

    def answer(self, payload=None, verdict="approve"):
        receipt = sign(payload or self.waiting(), self.keys.lead, verdict=verdict, reason="So.")
        return self.backend.resume(self.graph, receipt)

    def rows(self, kind):
        return captured(self.backend, kind)


@pytest.fixture
def desk(backend, keys, way):
    yield Desk(backend, keys, way)
    report = backend.ledger.verify()
    assert report.ok, report.problems
