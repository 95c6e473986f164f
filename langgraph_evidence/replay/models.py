"""Getting between a chat model and its provider, for which LangChain has no hook.

The first replay wraps three methods of `BaseChatModel`. Outside a replay they do what they did. A
call that gets past them is not marked as served, and the player's callback then stops it.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from langchain_core.globals import get_llm_cache
from langchain_core.messages import SystemMessage
from langchain_core.outputs import ChatResult

from langgraph_evidence import compat
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.replay.matching import comparable
from langgraph_evidence.runs import redact, replaying

SERVED = "evidence_served"


def prompt(model: object, messages: Sequence[object], tools: object, params: Any) -> Json:
    """All that a reply depends on. Whether it was streamed is no part of that."""
    lead = next((n for n, m in enumerate(messages) if not isinstance(m, SystemMessage)), None)
    lead = len(messages) if lead is None else lead
    params = {key: value for key, value in params.items() if key not in ("stream", "tools")}
    content = {"system": messages[:lead], "messages": messages[lead:], "tools": tools or []}
    return comparable({"model": model, **content, "params": params})


def prompt_now(messages: Sequence[object], about: Mapping[str, Any]) -> Json:
    """The prompt from a callback's keywords, in the form in which it would be recorded."""
    params = dict(about.get("invocation_params") or {})
    name, _ = compat.model_and_provider(about)
    tools = redact.settings(params.pop("tools", None) or [], [])
    return prompt(name and str(name), messages, tools, redact.settings(params, []))


def _prepared(model: Any, callbacks: Any, options: dict[str, Any]) -> Any:
    player: Any = replaying.find_double(callbacks)
    if player is None or not (player.restores or model.cache or get_llm_cache()):
        return model

    def serve(*_: Any, run_manager: Any, **__: Any) -> ChatResult:
        result: ChatResult = player.reply(run_manager.run_id)
        return result

    async def aserve(*args: Any, **kwargs: Any) -> ChatResult:
        return serve(*args, **kwargs)

    def live(*_: Any, **__: Any) -> None:
        player.give_up(compat.MODEL_HOOK)

    model = copy.copy(model)
    vars(model)["cache"] = False  # A replay neither reads the model's cache nor fills it.
    if player.restores:
        compat.serve_replies(model, serve, aserve, live)
        options["metadata"] = {**(options.get("metadata") or {}), SERVED: True}
    return model


def _generating(original: Callable[..., Any]) -> Callable[..., Any]:
    def generate(
        self: Any, messages: Any, stop: Any = None, callbacks: Any = None, **more: Any
    ) -> Any:
        model = _prepared(self, callbacks, more)
        return original(model, messages, stop, callbacks, **more)

    return generate


def _agenerating(original: Callable[..., Any]) -> Callable[..., Any]:
    async def agenerate(*args: Any, **options: Any) -> Any:
        return await _generating(original)(*args, **options)

    return agenerate


def _streaming(original: Callable[..., Any]) -> Callable[..., Any]:
    def should_stream(*args: Any, **options: Any) -> Any:
        restores = getattr(replaying.current.get(), "restores", False)
        return not restores and original(*args, **options)

    return should_stream


@functools.cache
def install() -> None:
    compat.wrap_chat_models(_generating, _agenerating, _streaming)
