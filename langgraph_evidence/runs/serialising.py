"""LangGraph's own bytes, sooner: most of its time on a long thread goes on dumping messages.

A message of LangChain's that holds only plain data dumps as its attributes, so those are packed
directly. Nothing is remembered of a message, so a change made in place is seen like any other.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import ormsgpack
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from ormsgpack import Ext, packb

from langgraph_evidence import compat

_HOOK, _OPTIONS = compat.msgpack_settings()
_PLAIN = _OPTIONS | ormsgpack.OPT_PASSTHROUGH_SUBCLASS
"""With these, anything that pydantic might dump in a way of its own raises `TypeError`."""
_envelopes: dict[type, tuple[int, str, str, str]] = {}
"""By class of message, what LangGraph puts around its fields."""


def is_stock(serde: Any) -> bool:
    """Whether it dumps with LangGraph's own code: not overridden, and not patched."""
    home = getattr(serde.dumps_typed, "__globals__", {})
    return bool(home.get("__name__") == JsonPlusSerializer.__module__)


def dumps(serde: Any, content: object) -> tuple[str, bytes]:
    """What `serde.dumps_typed(content)` gives."""
    if is_stock(serde) and _HOOK and _OPTIONS and type(content) in (dict, list):
        with suppress(TypeError):  # The serializer has a fallback, or the right error.
            return "msgpack", packb(content, default=_extension, option=_OPTIONS)
    kind, data = serde.dumps_typed(content)
    return kind, data


def _extension(item: Any) -> Any:
    if (envelope := _envelopes.get(type(item))) is None or item.__pydantic_extra__:
        return _learn(item)
    code, module, name, method = envelope
    try:
        return Ext(code, packb((module, name, item.__dict__, method), None, _PLAIN))
    except TypeError:
        return _HOOK(item)


def _learn(item: Any) -> Any:
    """The first message of each class goes through LangGraph, and shows whether the two agree."""
    theirs, kind = _HOOK(item), type(item)
    if kind.__module__.startswith("langchain_core.messages."):
        with suppress(TypeError, ValueError):
            packed = packb(theirs)
            code, inner = ormsgpack.unpackb(packed, ext_hook=lambda *parts: parts)
            module, name, _, method = ormsgpack.unpackb(inner)
            if packb((module, name, item.__dict__, method), None, _PLAIN) == inner:
                _envelopes[kind] = (code, module, name, method)
    return theirs
