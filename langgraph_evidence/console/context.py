"""One HTTP request as a page sees it: who asks, under which policy, and how to answer."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Annotated, Any
from urllib.parse import quote, urlencode

from fastapi import Depends, Request
from fastapi.responses import HTMLResponse, Response

from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.webauthn import Site
from langgraph_evidence.console import host_sign_in
from langgraph_evidence.console.console import Console, logger
from langgraph_evidence.console.origin import is_loopback
from langgraph_evidence.console.sign_ins import Unavailable
from langgraph_evidence.console.templating import templates
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import Json, sha256, timestamp

COOKIE = "evidence_sign_in"
_ANSWER = "console.authenticated"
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
        try:
            self.policy = self.console.policy()
        except EvidenceError as error:
            self.policy_fault = str(error)
        knows_people = self._add_enrolled()
        self.ledger = self.console.ledger.with_policy(self.policy)
        self.identity = self._identify() if knows_people else host_sign_in.Answer(failed=True)
        self.person: str | None = self.identity.person
        self._seen: dict[str, bool] = {}
        self._can_see_failed = False

    def _add_enrolled(self) -> bool:
        try:
            self.policy = self.policy and self.console.ledger.with_enrolled(self.policy)
        except Exception:  # Error pages need a visit too.
            logger.exception("the enrolments cannot be read, so nobody was let in")
            return False
        return True

    def _identify(self) -> host_sign_in.Answer:
        console = self.console
        if self.policy is None:
            return host_sign_in.Answer()
        if console.authenticate is not None:
            answer: host_sign_in.Answer = self.request.scope[_ANSWER]
            return answer
        token = self.request.cookies.get(COOKIE, "")
        if not (token or self.needs_sign_in):
            return host_sign_in.Answer()
        provider = console.provider.proof if console.provider else None
        try:
            return host_sign_in.Answer(console.sign_ins.person(token, self.policy, provider))
        except Unavailable:
            return host_sign_in.Answer(failed=True)

    @property
    def can_sign_out(self) -> bool:
        """The host application's sign-in is not the console's to end."""
        return self.person is not None and self.console.authenticate is None

    @property
    def here(self) -> str:
        """This page's path below the prefix, with its query."""
        scope = self.request.scope
        path, query = quote(scope["path"].removeprefix(self.prefix)), scope["query_string"]
        return f"{path}?{query.decode('latin-1')}" if query else path

    def set_cookie(
        self, response: Response, name: str, value: str, seconds: int, under: str = ""
    ) -> None:
        """An empty value removes the cookie."""
        response.set_cookie(
            name,
            value,
            max_age=seconds if value else 0,
            path=self.prefix + under or "/",
            secure=self.console.origin.scheme == "https",
            httponly=True,
            samesite="lax",  # A link in a chat message opens its request without another sign-in.
        )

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
        if self.person is None:
            return False
        asked = dict(scope or {})
        if (key := repr(asked)) not in self._seen:
            try:
                self._seen[key] = _plain(allows(self.person, asked))
            except Exception:
                # An error page would tell the visitor that something hidden is there.
                self._seen[key] = False
                if not self._can_see_failed:
                    logger.exception("can_see failed, so what it was asked about is hidden")
                self._can_see_failed = True
        return self._seen[key]

    def can_see_request(self, case: Case) -> bool:
        """An enrolment belongs to no tenant, and every admin must be able to answer it."""
        if case.changes_approvers and self.policy and (terms := self.policy.enrolment):
            me = self.policy.approvers.get(self.person or "")
            if me and not {*me.roles}.isdisjoint(terms.roles):
                return True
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
        policy = (self.policy.digest, self.policy.roster) if self.policy else self.policy_fault
        return sha256(ascii((shown, policy, timestamp()[:16])))

    def unchanged(self, stamp: str) -> Response | None:
        """An empty response, if the browser polls and already shows the page with this stamp."""
        return Response(status_code=204) if self.request.headers.get("x-seen") == stamp else None

    def page(self, template: str, status: int = 200, **values: Any) -> HTMLResponse:
        text = templates.get_template(template).render(visit=self, url=self.url, **values)
        return HTMLResponse(text, status)


def _plain(answer: object) -> bool:
    if inspect.isawaitable(answer):  # It would count as true, whatever it came to.
        if inspect.iscoroutine(answer):
            answer.close()
        raise TypeError("can_see must return a bool, not something to await")
    return bool(answer)


async def authenticate(request: Request) -> None:
    """Runs before a `Visit` is made, because the host's function may be async."""
    host = request.app.state.console.authenticate
    if host is not None and _ANSWER not in request.scope:
        request.scope[_ANSWER] = await host_sign_in.ask(host, request)


def _visit(request: Request, _: Annotated[None, Depends(authenticate)]) -> Visit:
    """FastAPI before 0.123.10 cannot read the annotations of a class that is a dependency."""
    return Visit(request)


Visiting = Annotated[Visit, Depends(_visit)]


def require_reader(visit: Visiting) -> None:
    """Runs before every route that shows or changes the record."""
    if not visit.may_read:
        visit.require_policy()
        if visit.identity.failed:
            raise Unavailable
        raise PageError(401, "Sign in", "You are not signed in. Reload the page to sign in.")
