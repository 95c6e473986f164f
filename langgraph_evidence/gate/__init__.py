"""The gate: a pause that only a signature ends."""

from langgraph_evidence.approval import decision
from langgraph_evidence.gate import siblings, tools

siblings.install()
decision.error_class = tools.NotApproved
