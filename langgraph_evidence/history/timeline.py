"""The names under which `render/log.py` and `ledger.py` still import these."""

from langgraph_evidence.history.branches import Placed
from langgraph_evidence.history.branches import numbered as branches
from langgraph_evidence.history.prices import recorded_cost as cost

__all__ = ["Placed", "branches", "cost"]
