"""Recording a model that was reached without LangChain."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.runs import callbacks, capture, redact

_COUNTS = (*capture.TOKENS, *capture.DETAILS)


def record_model_call(
    *,
    model: str,
    messages: object,
    reply: object = None,
    error: BaseException | str | None = None,
    provider: str | None = None,
    system: object = None,
    tools: object = None,
    params: Mapping[str, object] | None = None,
    usage: Mapping[str, int] | None = None,
    tool_calls: Iterable[str] = (),
) -> bool:
    """Record a model call that has just ended, from a sync or an async node or tool.

    `tool_calls` are the ids that the reply proposed. What is left out shows as unknown. Returns
    False, having done nothing, outside a run on an evidence saver that captures.
    """
    problem = None
    if (reply is None) == (error is None):
        problem = "give either reply= or error="
    if usage is not None and not _is_usage(usage):
        usage, problem = None, f"usage must be a dict of whole numbers under {', '.join(_COUNTS)}"
    ids = [tool_calls] if isinstance(tool_calls, str) else list(tool_calls or ())
    if not all(isinstance(id, str) for id in ids):
        ids, problem = [], "tool_calls must be the ids of the calls, as text"
    if site := callbacks.here().site:
        draft = capture.DraftRow(site, "model", {"manual": True})
        draft.fields.update(model=capture.label(model), provider=capture.label(provider))
        draft.fields["usage"] = dict(usage) if usage else None
        if reply is not None:
            draft.fields["tool_calls"] = list(map(capture.label, ids)) or capture.proposed(reply)
        draft.keep_settings(**_given(tools=tools, params=params))
        if isinstance(error, BaseException):
            error = redact.describe(error, draft.hidden)
        elif error is not None:
            error = redact.scrub(str(error), None, draft.hidden)
        system = [system] if isinstance(system, str) else system
        draft.keep(**_given(system=system, messages=messages, reply=reply, error=error))
        site.capture.finish(draft)
    if problem:
        raise EvidenceError(f"{problem}{'; the rest of the call was recorded' if site else ''}")
    return site is not None


def _given(**contents: object) -> dict[str, object]:
    return {name: content for name, content in contents.items() if content is not None}


def _is_usage(usage: object) -> bool:
    return isinstance(usage, Mapping) and all(
        name in _COUNTS and capture.is_count(count) for name, count in usage.items()
    )
