"""The fronts' way to a request's terms, which all come from its signed header."""

from langgraph_evidence.requests.description import on_expiry, roles_now, terms

__all__ = ["on_expiry", "roles_now", "terms"]
