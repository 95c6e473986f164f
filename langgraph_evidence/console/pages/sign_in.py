"""Signing in with a passkey of someone in the policy. It lets them read, and approves nothing."""

from __future__ import annotations

from fastapi import APIRouter
from fastapi.responses import Response
from pydantic import BaseModel

from langgraph_evidence.approval import webauthn
from langgraph_evidence.console.context import COOKIE, PageError, Visit, Visiting
from langgraph_evidence.console.sign_ins import SIGN_IN_SECONDS
from langgraph_evidence.errors import EvidenceError

router = APIRouter()


class Assertion(BaseModel):
    """All in base64url."""

    credential: str
    challenge: str
    authenticator_data: str
    client_data_json: str
    signature: str


def _site(visit: Visit) -> webauthn.Site:
    """Only this origin: an assertion made at another of the policy's is not a sign-in here."""
    if visit.console.company_sign_in:
        # Otherwise someone whom the company has shut out could still read with their passkey.
        raise PageError(403, "Sign in", "Sign in with your company account, not with a passkey.")
    visit.require_policy()
    if visit.site is None:
        raise EvidenceError(f"the policy's [passkeys] table does not list {visit.origin}")
    return webauthn.Site(relying_party=visit.site.relying_party, origins=(visit.origin,))


@router.post("/sign-in/challenge")
def challenge(visit: Visiting) -> dict[str, str]:
    party, fresh = _site(visit).relying_party, visit.console.sign_ins.challenge()
    return {"party": party, "challenge": webauthn.encode(fresh)}


@router.post("/sign-in")
def sign_in(visit: Visiting, assertion: Assertion) -> Response:
    site = _site(visit)
    try:
        parts = {name: webauthn.decode(text) for name, text in assertion}
    except ValueError:
        raise EvidenceError("the assertion is not base64url") from None
    credential, asked = parts.pop("credential"), parts.pop("challenge")
    for person, approver in visit.require_policy().approvers.items():
        if line := approver.credentials.get(credential):
            key = webauthn.verify(line, asked, site, **parts)
            return _with_cookie(visit, visit.console.sign_ins.begin(asked, person, key))
    raise EvidenceError("this passkey is not in the policy, or is revoked")


@router.post("/sign-out")
def sign_out(visit: Visiting) -> Response:
    if visit.console.authenticate is not None:
        raise EvidenceError("sign out of the application that you signed in with")
    visit.console.sign_ins.end(visit.request.cookies.get(COOKIE, ""))
    return _with_cookie(visit, "")


def _with_cookie(visit: Visit, token: str) -> Response:
    response = Response(status_code=204)
    visit.set_cookie(response, COOKIE, token, SIGN_IN_SECONDS)
    return response
