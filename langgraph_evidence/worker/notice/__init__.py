"""Notice: telling a rule's roles about its requests, and recording who was told."""

from langgraph_evidence.worker.notice.notices import Notices, Notify, load

__all__ = ["Notices", "Notify", "load"]
