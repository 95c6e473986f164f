"""Notice: telling a rule's roles about its requests, and recording who was told.

`lookout` finds the notices that are owed, and an `outbox` for each destination sends them.
"""

from langgraph_evidence.worker.notice.destinations import Notify
from langgraph_evidence.worker.notice.notices import Notices
from langgraph_evidence.worker.notice.senders import Webhook
from langgraph_evidence.worker.notice.settings import load

__all__ = ["Notices", "Notify", "Webhook", "load"]
