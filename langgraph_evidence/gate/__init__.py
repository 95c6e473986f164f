"""The gate: a pause that only a signature ends."""

from langgraph_evidence.gate import siblings, tools

siblings.install()
tools.install()
