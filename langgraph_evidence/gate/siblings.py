"""Making `ToolNode` finish a message's other calls before it raises a gate's pause.

By itself, it drops the calls that still wait for a thread, and they open no request. It has no
setting for this, so two of its private parts are wrapped. They differ only once a gate has paused.
"""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from langgraph.errors import GraphInterrupt

from langgraph_evidence import compat
from langgraph_evidence.runs import callbacks
from langgraph_evidence.runs.start import is_gate_pause


def _paused_at_gate(error: BaseException) -> bool:
    pauses = error.args[0] if isinstance(error, GraphInterrupt) and error.args else ()
    return any(map(is_gate_pause, pauses))


def _map(executor: Executor, function: Callable[..., Any], *columns: Iterable[Any]) -> list[Any]:
    futures = [executor.submit(function, *row) for row in zip(*columns, strict=False)]
    try:
        return [future.result() for future in futures]
    except BaseException as error:
        for future in () if _paused_at_gate(error) else futures:
            future.cancel()
        raise


@dataclass
class _Gathered:
    """The calls of one message. They all begin before any of them has waited for anything."""

    running: int = 0
    pause: Exception | None = None
    ended: asyncio.Event = field(default_factory=asyncio.Event)


_gathered: dict[tuple[int, ...], _Gathered] = {}  # By node, frame and event loop.


async def _among_siblings(key: tuple[int, ...], call: Callable[[], Any]) -> Any:
    calls = _gathered.setdefault(key, _Gathered())
    calls.running += 1
    try:
        return await call()
    except Exception as error:
        if calls.pause is None and not _paused_at_gate(error):
            raise
        pause = calls.pause = calls.pause or error  # As in `gather`, the first to be raised wins.
    finally:
        calls.running -= 1
        if not calls.running:
            _gathered.pop(key).ended.set()
    await calls.ended.wait()
    raise pause


def _wrap_executor(executor_for: Any) -> Any:
    @contextmanager
    def wrapper(config: Any) -> Iterator[Any]:
        with executor_for(config) as executor:
            in_run = callbacks.here().run
            yield SimpleNamespace(map=functools.partial(_map, executor)) if in_run else executor

    return wrapper


def _wrap_async_call(run_one: Any) -> Any:
    @functools.wraps(run_one)
    async def wrapper(node: object, /, *args: Any, **options: Any) -> Any:
        frame, call = callbacks.here(), functools.partial(run_one, node, *args, **options)
        key = id(node), id(frame), id(asyncio.get_running_loop())
        return await (_among_siblings(key, call) if frame.run else call())

    return wrapper


def install() -> None:
    compat.wrap_tool_node(_wrap_executor, _wrap_async_call)
