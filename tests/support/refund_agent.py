"""A `create_agent` agent that looks an order up and refunds it, and calls what it is told to."""

from langchain.agents import create_agent
from langchain_core.tools import tool

from langgraph_evidence import gated, sign
from langgraph_evidence.middleware import EvidenceMiddleware
from tests.support.backend import thread
from tests.support.keys import RULES
from tests.support.models import ScriptedModel, calls

AGENT_RULES = RULES + '[[rules]]\nname = "lookups"\naction = "lookup"\nband = "act"\n'
NODES = """\
start = ["model"]
[nodes.model]
next = ["END", "model", "tools"]
[nodes.tools]
next = ["model"]
"""
PLAIN_GATE = NODES + 'gate = "refund"\nexcept_rules = ["small-refund"]\n'
NAMED_GATES = NODES + '[nodes.tools.gates.refund]\nexcept_rules = ["small-refund"]\n'
LOOKUP = ("lookup", {"order": "A-1"})


def refund(amount):
    return "refund", {"amount": amount}


class RefundAgent:
    def __init__(self, backend, keys, make_policy, **saver_options):
        self.backend, self.keys, self.paid, self._todo = backend, keys, [], []
        self.saver = backend.open(make_policy(keys.policy_text(AGENT_RULES)), **saver_options)
        self.ledger, self.while_paying = self.saver.ledger, lambda: None
        self.build()

    def build(self, guard="middleware", tool_name="refund", **options):
        """`guard` is `middleware`, `gated` (the gate `refund` on that one tool), or None."""

        def lookup(order: str) -> str:
            """Fetch an order."""
            return f"{order} is from someone@example.com"

        def pay(amount: int) -> str:
            """Pay money back."""
            self.paid.append(amount)
            self.while_paying()
            if amount == 13:
                raise ConnectionError("the bank hung up")
            return f"paid {amount}"

        pays = gated(name="refund")(pay) if guard == "gated" else pay
        model = ScriptedModel(replies=[lambda _: self._todo.pop(0) if self._todo else "Done."])
        self.graph = create_agent(
            model,
            [tool(lookup), tool(tool_name)(pays)],
            middleware=[EvidenceMiddleware()] * (guard == "middleware"),
            checkpointer=self.saver,
            **options,
        )
        return self

    def ask(self, on, *turns):
        """Each turn is a tool call, a list of them, or any other reply. Their ids repeat."""
        turns = [[turn] if isinstance(turn, tuple) else turn for turn in turns]
        self._todo = [calls(*turn) if isinstance(turn, list) else turn for turn in turns]
        return self.run({"messages": "Refund my order."}, on, actor="clerk")

    def run(self, given, on, **config):
        return self.backend.invoke(self.graph, given, thread(on, **config))

    def decide(self, on, verdict="approve"):
        for payload in self.ledger.pending(on):
            receipt = sign(payload, self.keys.lead, verdict=verdict, reason="Checked.")
            self.backend.resume(self.graph, receipt)

    def edit(self, on, messages, as_node=None, **config):
        given = {"messages": messages}
        return self.backend.update_state(self.graph, thread(on, **config), given, as_node=as_node)

    def first_model_call(self, on):
        """The config of the checkpoint before it."""
        row = next(row for row in self.ledger.rows(on) if row.fields.get("next") == ["model"])
        return {"checkpoint_ns": "", "checkpoint_id": row.fields["checkpoint"]}
