"""Old names for what is in `langgraph_tables.py`."""

from langgraph_evidence.store.backends import BACKENDS
from langgraph_evidence.store.langgraph_tables import LangGraphTables as Stock
from langgraph_evidence.store.langgraph_tables import missing_tables

__all__ = ["TABLES", "Stock", "missing_tables"]
TABLES = {backend: backend.layout.tables for backend in BACKENDS.values()}
