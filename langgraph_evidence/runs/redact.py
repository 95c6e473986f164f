"""Keeping credentials out of a model's parameters and out of the text of errors.

Only plain data is allowed in: a client or any other object is named by its type and never printed.
In plain data, any value whose key names a credential is hidden, at any depth.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from typing import Any

from pydantic import BaseModel

from langgraph_evidence.record.decode import SECRET

MAX_DEPTH = 64
SHORTEST = 8  # A shorter credential cannot be told from an ordinary word.

_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|credential|authoriz|cookie|header|bearer|apikey"
    r"|(^|_)(auth|jwt|dsn)(_|$)|(token|(^|_)key|api_keys|key_id|signature|connection_string)$"
)
_WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[^A-Za-z0-9]")
# Each pattern begins with a literal, and cannot back up over what follows it.
_IN_URL = re.compile(
    r"(://)[^\s/@]++(?=@)|([?&][\w-]{0,32}?(?:key|token|secret|sig|signature|password)=)[^\s&'\"]+",
    re.IGNORECASE,
)
_KEY = r"(?:sk-|gsk_|hf_|xai-|AIza|AKIA|ghp_)[\w*-]{16,}"
_IS_KEY = re.compile(rf"{_KEY}|(?:Bearer|Basic) [\w.~+/=-]{{16,}}")
_IN_TEXT = re.compile(
    rf"\b{_KEY}|(?i:(\bBearer )[\w.~+/=-]{{8,}}"
    r"|((?:api[_-]?key|authorization|password|secret|[_-]token|cookie)\\?['\"]?[:=] ?b?\\?['\"]?)"
    r"(?:(?:Bearer|Basic) )?[^\s'\"\\,;&)}]{8,})"
)


@lru_cache(4096)
def is_credential(name: str) -> bool:
    return bool(_NAME.search(_WORD_BREAK.sub("_", name).lower()))


def settings(data: Any, hidden: list[str], names: bool = False, above: tuple[int, ...] = ()) -> Any:
    """A plain copy of parameters or tools, without credentials. Those are added to `hidden`.

    `names` says that the keys name a schema's arguments. `above` holds the ids of the containers.
    """
    if isinstance(data, Enum):
        data = data.value
    if isinstance(data, str):
        if _IS_KEY.fullmatch(data):
            hidden.append(data)
            return SECRET
        return _IN_URL.sub(_mask, data) if "://" in data else str.__str__(data)
    if data is None or isinstance(data, int | float):
        return data
    if len(above) < MAX_DEPTH and id(data) not in above:
        above = (*above, id(data))
        if isinstance(data, list | tuple):
            return [settings(item, hidden, False, above) for item in data]
        if isinstance(data, Mapping):
            return {key: _member(key, item, hidden, names, above) for key, item in data.items()}
        if isinstance(data, type) and issubclass(data, BaseModel):  # A format for the reply.
            with suppress(Exception):
                return settings(data.model_json_schema(), hidden, False, above)
        elif _is_provider_setting(data):
            return settings(data.model_dump(exclude_none=True), hidden, False, above)
    return SECRET if hasattr(data, "get_secret_value") else unrecorded(data)


def _is_provider_setting(data: object) -> bool:
    """Some integrations hand over tools and options as their SDK's own models."""
    return isinstance(data, BaseModel) and ".types" in type(data).__module__


def _member(key: object, item: Any, hidden: list[str], names: bool, above: tuple[int, ...]) -> Any:
    # A schema may describe an argument called `api_key`. That is a name, and the model saw it.
    declared = names and isinstance(item, Mapping)
    number = item is None or isinstance(item, int | float)
    if isinstance(key, str) and not declared and not number and is_credential(key):
        hidden.extend(_texts(item))
        return SECRET
    return settings(item, hidden, not declared and key in ("properties", "$defs"), above)


def _texts(data: Any, depth: int = 0) -> list[str]:
    if hasattr(data, "get_secret_value"):
        data = data.get_secret_value()
    if isinstance(data, str):
        return [data]
    items = data.values() if isinstance(data, Mapping) else data if type(data) is list else ()
    return [text for item in items for text in _texts(item, depth + 1)] if depth < 3 else []


def unrecorded(data: object) -> str:
    return f"[unrecorded: {type(data).__name__}]"


def _mask(found: re.Match[str]) -> str:
    return f"{found[1] or found[2] or ''}{SECRET}"


def scrub(text: str, error: BaseException | None, hidden: Iterable[str] = ()) -> str:
    """An error's text without the credentials of its request or of the environment."""
    known = [*hidden, *(value for name, value in os.environ.items() if is_credential(name))]
    cause = error
    for _ in range(8):
        with suppress(Exception):  # Most errors have no request, and httpx's raise if asked.
            headers = cause.request.headers.items()  # type: ignore[union-attr]
            known += [value for name, value in headers if is_credential(name)]
        cause = cause and (cause.__cause__ or cause.__context__)
    bare = {value.removeprefix("Bearer ").removeprefix("Basic ") for value in known}
    for value in sorted(bare, key=len, reverse=True):
        if len(value) >= SHORTEST:
            text = text.replace(value, SECRET)
    return _IN_TEXT.sub(_mask, _IN_URL.sub(_mask, text))


def describe(error: BaseException, hidden: Iterable[str] = ()) -> str:
    try:
        text = str(error)
    except Exception:
        text = unrecorded(error)
    return f"{type(error).__name__}: {scrub(text, error, hidden)}"


def stored(error: object) -> object:
    """A task's error for a checkpoint. Serializers keep its `repr`, which may hold credentials."""
    if not isinstance(error, BaseException):
        return error
    text = repr(error)
    return error if (clean := scrub(text, error)) == text else clean
