"""Asking the host application who a visitor is. An answer that is not an id lets nobody in."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeAlias

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from langgraph_evidence.console.sign_ins import logger

Authenticate: TypeAlias = Callable[[Request], str | Awaitable[str | None] | None]


@dataclass(frozen=True)
class Answer:
    person: str | None = None
    sign_in_at: str | None = None
    """Where the host sends someone who is not signed in."""
    failed: bool = False


async def ask(authenticate: Authenticate, request: Request) -> Answer:
    try:
        # A plain function may block. An async one only makes its coroutine in that thread.
        person: object = await run_in_threadpool(authenticate, request)
        if inspect.isawaitable(person):
            person = await person
        if not isinstance(person, str | None):
            raise TypeError(f"give a person's id as text, or None, not {type(person).__name__}")
        return Answer(person or None)
    except Exception as error:
        # This is how a FastAPI application turns a visitor away, or sends them to its own sign-in.
        if isinstance(error, HTTPException) and error.status_code in (302, 303, 307, 401, 403):
            headers = {name.lower(): value for name, value in (error.headers or {}).items()}
            return Answer(sign_in_at=headers.get("location"))
        logger.exception("authenticate failed, so the visitor was not let in")
        return Answer(failed=True)
