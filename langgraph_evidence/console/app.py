"""Putting the console together. Each module under `pages` has a `router`."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse, Response
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from langgraph_evidence.console.console import Console
from langgraph_evidence.console.context import PageError, Visit, require_reader
from langgraph_evidence.console.origin import Origin
from langgraph_evidence.console.pages import decisions, enrol, inbox, request, sign_in, thread
from langgraph_evidence.console.security import SecurityMiddleware
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history.contract import Given, given
from langgraph_evidence.ledger import FrontLedger

RECORD_PAGES = (inbox, request, decisions, thread)
OPEN_PAGES = (sign_in, enrol)
"""These need no sign-in, so they show nothing of the record."""


def create_app(
    db: str | os.PathLike[str],
    policy_file: str | os.PathLike[str],
    *,
    origin: str = "http://localhost:8000",
    sign_in: bool = False,
    serde: Any = None,
    contract: Given | None = None,
    can_see: Callable[[str, dict[str, Any]], bool] | None = None,
) -> ASGIApp:
    """The console as an ASGI application, to serve or to mount under any prefix.

    `origin` is where people open it. Reading needs a passkey sign-in unless that is on localhost
    and the visitor is on this machine; with `sign_in`, it always does. `serde` decrypts.
    `contract` names the grid's stages, and shows what is stale.
    """
    address = Origin.parse(origin)
    console = Console(FrontLedger.open(db, None, serde), os.fspath(policy_file), address, sign_in)
    console.contract = None if contract is None else given(contract)
    console.can_see, console.always_sign_in = can_see, sign_in or can_see is not None
    return build(console)


def build(console: Console) -> ASGIApp:
    console.policy()  # Refuse to start on a policy file that cannot be read.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.console = console
    for page in RECORD_PAGES:
        app.include_router(page.router, dependencies=[Depends(require_reader)])
    for page in OPEN_PAGES:
        app.include_router(page.router)
    app.mount("/static", StaticFiles(packages=[("langgraph_evidence.console", "static")]))
    for kind in (PageError, EvidenceError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    return SecurityMiddleware(app, console.origin)


def _error_response(asked: Request, error: Exception) -> Response:
    problem = _problem(error)
    if asked.method != "GET":
        return PlainTextResponse(problem.message, problem.status)
    template = "sign_in.html" if problem.status == 401 else "problem.html"
    return Visit(asked).page(template, problem.status, problem=problem)


def _problem(error: Exception) -> PageError:
    match error:
        case PageError():
            return error
        case EvidenceError():
            return PageError(400, "That did not work", getattr(error, "message", str(error)))
        case RequestValidationError():
            first = error.errors()[0]
            return PageError(400, "That cannot be used", f"{first['loc'][-1]}: {first['msg']}")
        case HTTPException():
            return PageError(error.status_code, "No such page", "There is nothing at this address.")
    # The server logs the error itself, whose text can name a host or a user.
    message = "The console failed, or cannot reach its database. Its own log has the cause."
    return PageError(500, "Something went wrong", message)
