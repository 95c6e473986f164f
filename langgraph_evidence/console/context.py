"""One HTTP request as a page sees it: who asks, under which policy, and how to answer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import Depends, Request
from fastapi.responses import HTMLResponse, Response

from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.webauthn import Site
from langgraph_evidence.console.console import Console
from langgraph_evidence.console.origin import is_loopback
from langgraph_evidence.console.templating import templates
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import Json, sha256, timestamp

COOKIE = "evidence_sign_in"
_PROXIED = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")


class PageError(Exception):
    """Ends a visit with an error page or, for a script, with its message."""

    def __init__(self, status: int, title: str, message: str) -> None:
        self.status, self.title, self.message = status, title, message


class Visit:
    """One HTTP request. It reads the policy once, so that the whole page goes by the same one."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.console: Console = request.app.state.console
        self.origin: str = request.scope["console.origin"]
        self.prefix: str = request.scope["console.prefix"]
        self.policy: Policy | None = None
        self.policy_fault: str | None = None
        self.person: str | None = None
        try:
            self.policy = self.console.policy()
            self.person = self.console.sign_ins.person(request.cookies.get(COOKIE, ""), self.policy)
        except EvidenceError as error:
            self.policy_fault = str(error)
        self.ledger = self.console.ledger.with_policy(self.policy)

    @property
    def needs_sign_in(self) -> bool:
        """A mounted console cannot know where its host listens, so it looks at each visitor."""
        client, headers = self.request.client, self.request.headers
        near = client and is_loopback(client.host) and not any(h in headers for h in _PROXIED)
        return self.console.always_sign_in or not (self.console.origin.local and near)

    @property
    def may_read(self) -> bool:
        return self.person is not None or not self.needs_sign_in

    @property
    def sees_all(self) -> bool:
        return self.console.can_see is None

    def can_see(self, scope: Mapping[str, Json] | None) -> bool:
        """Whether the visitor may see what has this scope. What has none counts as `{}`."""
        if (allows := self.console.can_see) is None:
            return True
        return self.person is not None and bool(allows(self.person, dict(scope or {})))

    def can_see_request(self, case: Case) -> bool:
        return self.can_see(case.header.scope)

    @property
    def site(self) -> Site | None:
        """The policy's passkey settings, if they allow the address that the browser is at."""
        site = self.policy and self.policy.passkeys
        return site if site and self.origin in site.origins else None

    def require_policy(self) -> Policy:
        if self.policy is None:
            raise PageError(
                503,
                "The policy file has a mistake",
                "The policy file cannot be read, so nobody can sign or sign in until it is "
                "repaired. The console's own log says what is wrong.",
            )
        return self.policy

    def name(self, person: str) -> str:
        approver = self.policy and self.policy.approvers.get(person)
        return approver.name if approver else person

    def url(self, path: str, **query: object) -> str:
        given = {key: value for key, value in query.items() if value is not None}
        return self.prefix + path + (f"?{urlencode(given)}" if given else "")

    def stamp(self, *shown: object) -> str:
        """A hash of what a page shows, by which it polls for changes. It changes every minute."""
        policy = self.policy.digest if self.policy else self.policy_fault
        return sha256(ascii((shown, policy, timestamp()[:16])))

    def unchanged(self, stamp: str) -> Response | None:
        """An empty response, if the browser polls and already shows the page with this stamp."""
        return Response(status_code=204) if self.request.headers.get("x-seen") == stamp else None

    def page(self, template: str, status: int = 200, **values: Any) -> HTMLResponse:
        text = templates.get_template(template).render(visit=self, url=self.url, **values)
        return HTMLResponse(text, status)


def _visit(request: Request) -> Visit:
    """FastAPI before 0.123.10 cannot read the annotations of a class that is a dependency."""
    return Visit(request)


Visiting = Annotated[Visit, Depends(_visit)]


def require_reader(visit: Visiting) -> None:
    """Runs before every route that shows or changes the record."""
    if not visit.may_read:
        visit.require_policy()
        raise PageError(401, "Sign in", "You are not signed in. Reload the page to sign in.")
