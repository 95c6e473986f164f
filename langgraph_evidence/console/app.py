"""Putting the console together. Each module under `pages` has a `router`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse, RedirectResponse, Response
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from langgraph_evidence.console.console import Console
from langgraph_evidence.console.context import PageError, Visit, authenticate, require_reader
from langgraph_evidence.console.host_sign_in import Authenticate
from langgraph_evidence.console.oidc import OIDC
from langgraph_evidence.console.origin import Origin
from langgraph_evidence.console.pages import (
    company,
    decisions,
    enrol,
    inbox,
    request,
    sign_in,
    thread,
)
from langgraph_evidence.console.security import SecurityMiddleware
from langgraph_evidence.console.sign_ins import Unavailable
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history.contract import Given, given
from langgraph_evidence.ledger import FrontLedger

RECORD_PAGES = (inbox, request, decisions, thread)
OPEN_PAGES = (sign_in, company, enrol)
"""These need no sign-in, so they show nothing of the record."""
MEDIA_TYPES = {
    ".js": "text/javascript; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".svg": "image/svg+xml",
}


def create_app(
    db: str | os.PathLike[str],
    policy_file: str | os.PathLike[str],
    *,
    origin: str = "http://localhost:8000",
    sign_in: bool = False,
    serde: Any = None,
    contract: Given | None = None,
    can_see: Callable[[str, dict[str, Any]], bool] | None = None,
    authenticate: Authenticate | None = None,
    oidc: OIDC | Mapping[str, str] | None = None,
) -> ASGIApp:
    """The console as an ASGI application, to serve or to mount under any prefix.

    `origin` is where people open it. Reading needs a passkey sign-in unless that is on localhost
    and the visitor is on this machine; with `sign_in`, it always does. `serde` decrypts.
    `contract` names the grid's stages, and shows what is stale.

    In place of passkeys, people can sign in at the provider `oidc`, or with the host application:
    `authenticate`, sync or async, takes the request and gives a person's id or None. `can_see`
    takes that id and a scope, and says whether the person may see what has that scope.
    """
    address = Origin.parse(origin)
    console = Console(FrontLedger.open(db, None, serde), os.fspath(policy_file), address, sign_in)
    console.contract = None if contract is None else given(contract)
    console.restrict(authenticate, can_see, oidc)
    return build(console)


def build(console: Console) -> ASGIApp:
    console.policy()  # Refuse to start on a policy file that cannot be read.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.console = console
    for page in RECORD_PAGES:
        app.include_router(page.router, dependencies=[Depends(require_reader)])
    for page in OPEN_PAGES:
        app.include_router(page.router)
    app.mount("/static", _Files(packages=[("langgraph_evidence.console", "static")]))
    expected = (PageError, Unavailable, EvidenceError, RequestValidationError, HTTPException)
    for kind in (*expected, Exception):
        app.add_exception_handler(kind, _error_response)
    return SecurityMiddleware(app, console.origin)


class _Files(StaticFiles):
    """Windows' registry can call a script text/plain, and a browser then refuses to run it."""

    def file_response(self, full_path: Any, *args: Any, **options: Any) -> Response:
        response = super().file_response(full_path, *args, **options)
        if known := MEDIA_TYPES.get(os.path.splitext(full_path)[1]):
            response.headers["Content-Type"] = known
        return response


async def _error_response(asked: Request, error: Exception) -> Response:
    problem = _problem(error)
    if asked.method != "GET":
        return PlainTextResponse(problem.message, problem.status)
    await authenticate(asked)
    return await run_in_threadpool(_error_page, asked, problem)


def _error_page(asked: Request, problem: PageError) -> Response:
    visit = Visit(asked)
    if problem.status != 401:
        return visit.page("problem.html", problem.status, problem=problem)
    # A page that polls cannot follow a redirect to another site. At a 401, it reloads itself.
    if visit.identity.sign_in_at and "x-seen" not in asked.headers:
        return RedirectResponse(visit.identity.sign_in_at, 303)
    return visit.page("sign_in.html", 401, failure=None, come_back_to=visit.here)


def _problem(error: Exception) -> PageError:
    match error:
        case PageError():
            return error
        case Unavailable():
            message = "The console cannot tell who is signed in. Its own log has the cause."
            return PageError(500, "Something went wrong", message)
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
