"""What every HTTP request passes before it reaches a page, and every response carries."""

from __future__ import annotations

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from langgraph_evidence.approval.receipt import MAX_TEXT
from langgraph_evidence.console.origin import Origin

HEALTH = "/healthz"
MAX_BODY = MAX_TEXT
MAX_QUERY = 8_192
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",  # Erased values must not live on in a cache.
}


class _Refused(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.response = PlainTextResponse(message, status)


class SecurityMiddleware:
    """Wraps the whole application, so that even a crash is answered with the headers."""

    def __init__(self, app: ASGIApp, origin: Origin) -> None:
        self.app, self.origin = app, origin

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        prefix = scope.get("root_path", "")
        # A load balancer asks under any host name. The answer never varies, so it tells nothing.
        if scope["path"].removeprefix(prefix) == HEALTH and scope["method"] in ("GET", "HEAD"):
            return await PlainTextResponse("ok")(scope, receive, send_with_headers)

        try:
            at = self._check(scope)
            body = [] if scope["method"] in ("GET", "HEAD") else [await _body(receive)]
        except _Refused as refused:
            return await refused.response(scope, receive, send_with_headers)

        async def replay() -> Message:
            return body.pop() if body else await receive()

        known = {"console.origin": at, "console.prefix": prefix}
        await self.app({**scope, **known}, replay, send_with_headers)

    def _check(self, scope: Scope) -> str:
        """Refuse a request that is unsafe, or return the origin that the browser is at."""
        headers = Headers(scope=scope)
        # Against DNS rebinding: a stranger's host name that points here must not read the record.
        if (at := self.origin.of_host(headers.get("host", ""))) is None:
            raise _Refused(421, f"This console answers only at {self.origin}.")
        if len(scope["query_string"]) > MAX_QUERY:
            raise _Refused(414, f"A query has at most {MAX_QUERY:,} characters.")
        if b"%00" in scope["query_string"] or "\0" in scope["path"]:
            raise _Refused(400, "An address cannot hold a NUL character.")
        if scope["method"] not in ("GET", "HEAD"):
            # No other site can set Origin, and no form can send JSON.
            if headers.get("origin") != at:
                raise _Refused(403, "Only the console's own pages may send this.")
            if headers.get("content-type", "").partition(";")[0] != "application/json":
                raise _Refused(415, "Send application/json.")
        return at


async def _body(receive: Receive) -> Message:
    body = bytearray()
    while True:
        message = await receive()
        body += message.get("body", b"")
        if len(body) > MAX_BODY:
            raise _Refused(413, f"A body has at most {MAX_BODY:,} bytes.")
        if not message.get("more_body"):
            return {**message, "body": bytes(body)}
