"""Handing one event to a webhook or an Apprise service. No error or log line shows a secret."""

from __future__ import annotations

import json
import logging
import re
import urllib.error
import urllib.request
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib import import_module
from typing import Any

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.runs.plan import setting
from langgraph_evidence.worker.notice.message import Event, title_and_body

SECONDS = 10.0
"""How long a destination has to answer."""
_URL = re.compile(r"https?://[\w.:\[\]-]+([/?][!-~]*)?", re.ASCII)
_SECRET = re.compile(r"(whsec_)?([A-Za-z0-9+/]{4})+([A-Za-z0-9+/]{2,3}={0,2})?")
# These log URLs and tokens: Apprise in its warnings, and urllib3 at the level DEBUG.
_TALKATIVE = ("apprise", "urllib3.connection", "urllib3.connectionpool", "urllib3.util.retry")
_holding_secret = ContextVar("evidence_holding_secret", default=False)


class NotAccepted(Exception):
    """Its text is ours, and so is safe to log."""


def _extra(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise EvidenceError("this needs the extra langgraph-evidence[notify]") from None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirected POST would arrive as a GET with no event, and look accepted."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


@dataclass(frozen=True)
class Webhook:
    """Posts each event to `url` as JSON, signed with `secret` as Standard Webhooks describes."""

    url: str = field(repr=False)
    secret: str = field(repr=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.url, str) and _URL.fullmatch(self.url)):
            raise EvidenceError(
                "a webhook's url must begin with https:// or http://, and have no space, user or "
                "password"
            )
        if not (isinstance(self.secret, str) and _SECRET.fullmatch(self.secret)):
            raise EvidenceError(
                "a webhook's secret must be base64, with or without whsec_ before it; make one "
                "with `openssl rand -base64 32`"
            )
        _extra("standardwebhooks")

    def __call__(self, event: Event) -> None:
        body, now = json.dumps(event), datetime.now(UTC)
        signer = _extra("standardwebhooks").Webhook(self.secret)
        headers = {
            "content-type": "application/json",
            "user-agent": "langgraph-evidence",
            "webhook-id": event["id"],
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": signer.sign(event["id"], now, body),
        }
        post = urllib.request.Request(self.url, body.encode(), headers)
        try:
            urllib.request.build_opener(_NoRedirects).open(post, timeout=SECONDS).close()
        except urllib.error.HTTPError as error:
            error.close()
            raise NotAccepted(f"it answered with status {error.code}") from None
        except OSError as error:
            cause = type(getattr(error, "reason", error)).__name__
            raise NotAccepted(f"it cannot be reached ({cause})") from None


class Service:
    """One Apprise URL."""

    def __init__(self, url: str) -> None:
        apprise = _extra("apprise")
        if re.search(r"[,\s]\w+://", url):
            raise EvidenceError("it holds several URLs; give each as an item of the list")
        for name in _TALKATIVE:
            logging.getLogger(name).addFilter(_may_log)
        # Otherwise Apprise sends from a pool of its own, which the interpreter waits for at exit.
        asset = apprise.AppriseAsset(async_mode=False, service_timeout=0)
        with setting(_holding_secret, True):
            try:
                service = apprise.Apprise.instantiate(url, asset)
            except Exception:  # Its text may quote the URL.
                service = None
            if service is None:
                raise EvidenceError(
                    "Apprise cannot use this URL; `apprise --dry-run -vv URL` says why. A webhook "
                    "needs a url and a secret"
                )
            # Apprise has one answer for all, so a dead address would have the others told for ever.
            if len(service) > 1:
                raise EvidenceError("it has several recipients; give a URL for each")
            self._apprise = apprise.Apprise(service)
        self.scheme = url.partition(":")[0].lower()

    def __call__(self, event: Event) -> None:
        title, body = title_and_body(event)
        with setting(_holding_secret, True):
            if not self._apprise.notify(title=title, body=body, body_format="text"):
                raise NotAccepted(
                    "Apprise could not deliver it; `apprise -vv -b test URL` says why"
                )


def _may_log(_: logging.LogRecord) -> bool:
    return not _holding_secret.get()
