"""The worker: it goes on with every thread whose request is decided, expired or in doubt."""

from langgraph_evidence.worker.loop import Worker

__all__ = ["Worker"]
