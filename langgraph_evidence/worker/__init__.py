"""The worker: it goes on with every thread whose request is decided, expired or in doubt, and
tells people about requests."""

from langgraph_evidence.worker.loop import Worker
from langgraph_evidence.worker.notice import Webhook

__all__ = ["Webhook", "Worker"]
