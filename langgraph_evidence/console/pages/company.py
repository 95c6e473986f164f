"""Signing in at the company's provider. It lets a person read, and approves nothing."""

from __future__ import annotations

import secrets
from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse, Response
from starlette.exceptions import HTTPException

from langgraph_evidence.approval import webauthn
from langgraph_evidence.approval.show import visible
from langgraph_evidence.console.context import COOKIE, Visit, Visiting
from langgraph_evidence.console.oidc import NotAccepted, Provider, ProviderDown
from langgraph_evidence.console.sign_ins import SIGN_IN_SECONDS, StaleChallenge, logger
from langgraph_evidence.record.canonical import sha256

router = APIRouter()

CALLBACK = "/sign-in/callback"
ATTEMPT_SECONDS = 900
"""Long enough to find a phone, or to change a password that has run out."""
_ATTEMPT = "evidence_attempt_"
# Browsers and proxies limit the size of cookies, and each attempt has one with its page.
_MAX_ATTEMPTS, _MAX_PAGE = 4, 1_200
_STALE = 400, "This sign-in took too long, was used already, or was begun in another browser."
_DECLINED = 403, "Your company's sign-in was cancelled, or does not let you into this console."
_FAILURES: dict[type[Exception], tuple[int, str]] = {
    StaleChallenge: _STALE,
    ProviderDown: (503, "Your company's sign-in is not answering. Try again in a moment."),
    NotAccepted: (
        400,
        "The answer from your company's sign-in could not be accepted. If it happens again, tell "
        "whoever runs this console: its own log has the cause.",
    ),
}


@router.get("/sign-in/company")
async def begin(visit: Visiting, page: Annotated[str, Query(alias="next")] = "/") -> Response:
    """What the callback needs waits in a cookie, so any process can take the callback."""
    provider, page, verifier = _provider(visit), _own_page(page), secrets.token_urlsafe(48)
    challenge = await run_in_threadpool(visit.console.sign_ins.challenge, ATTEMPT_SECONDS)
    state = webauthn.encode(challenge)
    try:
        address = await provider.address(_callback(visit), state, _nonce(state, verifier), verifier)
    except (ProviderDown, NotAccepted) as error:
        return _failed(visit, page, *_FAILURES[type(error)])
    response = RedirectResponse(address, 303)
    earlier = [name for name in visit.request.cookies if name.startswith(_ATTEMPT)]
    for name in earlier[: 1 - _MAX_ATTEMPTS]:
        if name.isascii() and name.isidentifier():
            _set_attempt(visit, response, name, "")
    _set_attempt(visit, response, _cookie(state), f"{verifier}.{webauthn.encode(page.encode())}")
    return response


@router.get(CALLBACK)
async def finish(visit: Visiting, state: str = "", code: str = "", error: str = "") -> Response:
    provider, sign_ins = _provider(visit), visit.console.sign_ins
    try:
        # Only the browser that was given this state has its cookie.
        verifier, encoded = visit.request.cookies[_cookie(state)].split(".")
        challenge, page = webauthn.decode(state), _own_page(webauthn.decode(encoded).decode())
    except (KeyError, ValueError):
        return _failed(visit, "/", *_STALE)
    response: Response
    try:
        await run_in_threadpool(sign_ins.require_fresh, challenge)
        if error or not code:
            logger.warning("The provider declined a sign-in: %s", visible(error[:100]))
            response = _failed(visit, page, *_DECLINED)
        else:
            nonce = _nonce(state, verifier)
            person = await provider.person(_callback(visit), code, nonce, verifier)
            token = await run_in_threadpool(sign_ins.begin, challenge, person, provider.proof)
            response = RedirectResponse(visit.origin + visit.prefix + page, 303)
            visit.set_cookie(response, COOKIE, token, SIGN_IN_SECONDS)
    except (StaleChallenge, ProviderDown, NotAccepted) as failure:
        response = _failed(visit, page, *_FAILURES[type(failure)])
    _set_attempt(visit, response, _cookie(state), "")
    return response


def _provider(visit: Visit) -> Provider:
    if visit.console.provider is None:
        raise HTTPException(404)
    visit.require_policy()
    return visit.console.provider


def _own_page(page: str) -> str:
    """The page to come back to. With the origin before it, it cannot name another site."""
    if len(page.encode()) > _MAX_PAGE:
        page = page.partition("?")[0]
    usable = page.startswith("/") and not page.startswith(("//", "/sign-in"))
    return page if usable and len(page.encode()) <= _MAX_PAGE else "/"


def _callback(visit: Visit) -> str:
    return visit.origin + visit.url(CALLBACK)


def _nonce(state: str, verifier: str) -> str:
    """It ties the ID token to this attempt and this browser, also where PKCE is not checked."""
    return sha256(ascii(("nonce", state, verifier)))


def _cookie(state: str) -> str:
    """Each attempt has its own, so that two tabs can sign in side by side."""
    return _ATTEMPT + sha256(ascii(state))[:16]


def _set_attempt(visit: Visit, response: Response, name: str, value: str) -> None:
    visit.set_cookie(response, name, value, ATTEMPT_SECONDS, under="/sign-in")


def _failed(visit: Visit, page: str, status: int, why: str) -> Response:
    return visit.page("sign_in.html", status, failure=why, come_back_to=page)
