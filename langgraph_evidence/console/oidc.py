"""Signing in at a company's OpenID Connect provider: the code flow with PKCE, through Authlib.

Authlib checks the ID token's signature, nonce and times. Before 1.10 it leaves the audience, the
issuer that discovery names and the subject of the user's info to its caller, so those are checked
here. The state is checked in `pages/company.py`.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from langgraph_evidence.approval.show import visible
from langgraph_evidence.console.origin import is_loopback
from langgraph_evidence.console.sign_ins import logger
from langgraph_evidence.errors import EvidenceError

TIMEOUT_SECONDS = 10
MAX_ID = 255
_ALGORITHMS = "id_token_signing_alg_values_supported"
_ENDPOINTS = ("authorization_endpoint", "token_endpoint", "jwks_uri", "userinfo_endpoint")


@dataclass(frozen=True)
class OIDC:
    """An OpenID Connect provider, and the client that the console is registered as there.

    `claim` names the claim that is the person's id, as the policy and `can_see` know them.
    """

    issuer: str
    client_id: str
    client_secret: str = field(repr=False)
    claim: str = "sub"

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not (isinstance(value, str) and value.strip()):
                raise EvidenceError(f"company sign-in needs {name}, as text that is not empty")
        if not _is_private(self.issuer) or any(c in self.issuer for c in "?#@ "):
            raise EvidenceError(
                "the issuer must be an https URL with no query, such as https://login.example.com; "
                "http will do only on localhost"
            )


class ProviderDown(Exception):
    """The provider did not answer, or answered with an error of its own."""


class NotAccepted(Exception):
    """The provider's answer signs nobody in. The console's log has the cause."""


class Provider:
    """It keeps nothing between sign-ins, so it follows a change of keys or addresses at once."""

    def __init__(self, settings: OIDC) -> None:
        try:
            import httpx2
            from authlib.integrations.starlette_client import OAuth
        except ImportError as error:
            raise EvidenceError(
                f"company sign-in needs {error.name}; install the extra langgraph-evidence[sso]"
            ) from error
        self.settings, self._registry, self._http_error = settings, OAuth, httpx2.HTTPError
        self._tls = httpx2.create_ssl_context()  # Once, as it reads every certificate authority.
        self.proof = f"oidc {settings.issuer} {settings.client_id} {settings.claim}"
        """Kept with each sign-in, which ends if the console is given other settings."""

    async def address(self, callback: str, state: str, nonce: str, verifier: str) -> str:
        """Where to send the browser."""
        with self._explained():
            client = await self._client()
            made = await client.create_authorization_url(
                callback, state=state, nonce=nonce, code_verifier=verifier
            )
            return str(made["url"])

    async def person(self, callback: str, code: str, nonce: str, verifier: str) -> str:
        """The id of the person for whom the provider gave this code."""
        with self._explained():
            client, claim = await self._client(), self.settings.claim
            token = await client.fetch_access_token(callback, code=code, code_verifier=verifier)
            if "id_token" not in token:
                raise ValueError("the provider sent no ID token")
            expected = {"iss": client.server_metadata["issuer"], "aud": self.settings.client_id}
            checks = {name: {"values": [value]} for name, value in expected.items()}
            claims = await client.parse_id_token(token, nonce, claims_options=checks)
            # Authlib's allowance for clocks that differ would also accept a token that has ended.
            if claims["exp"] <= time.time():
                raise ValueError("the ID token has expired")
            wanted = {claim, "email_verified"} if claim == "email" else {claim}
            if not wanted <= claims.keys() and "userinfo_endpoint" in client.server_metadata:
                subject, claims = claims["sub"], await client.userinfo(token=token)
                if claims.get("sub") != subject:
                    raise ValueError("the user's info is about someone else than the ID token")
            return _id(claims, claim)

    async def _client(self) -> Any:
        issuer = self.settings.issuer
        scope = {"sub": "openid", "email": "openid email"}.get(self.settings.claim)
        client = self._registry().register(
            "company",
            client_id=self.settings.client_id,
            client_secret=self.settings.client_secret,
            server_metadata_url=f"{issuer.rstrip('/')}/.well-known/openid-configuration",
            client_kwargs={
                "scope": scope or "openid email profile",
                "code_challenge_method": "S256",
                "verify": self._tls,
                "timeout": TIMEOUT_SECONDS,
                "trust_env": issuer.startswith("https:"),  # No proxy may see a secret in the clear.
            },
        )
        metadata = await client.load_server_metadata()
        if (named := metadata["issuer"]).rstrip("/") != issuer.rstrip("/"):
            raise ValueError(f"the provider calls itself {named}; give that as the issuer")
        # OpenID Connect lets a provider list "none", which would accept a token with no signature.
        listed = metadata.get(_ALGORITHMS) or ()
        metadata[_ALGORITHMS] = [each for each in listed if each != "none"] or ["RS256"]
        for name in _ENDPOINTS:
            if name in metadata and not _is_private(metadata[name]):
                raise ValueError(f"the provider's {name} does not use https")
        methods = metadata.get("token_endpoint_auth_methods_supported", ())
        if "client_secret_post" in methods and "client_secret_basic" not in methods:
            client.client_kwargs["token_endpoint_auth_method"] = "client_secret_post"
        return client

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = visible(f"{type(error).__name__}: {error}")
            logger.error("A sign-in at %s failed: %s", self.settings.issuer, cause)
            raise (ProviderDown if isinstance(error, self._http_error) else NotAccepted) from error


def _id(claims: dict[str, Any], claim: str) -> str:
    person = claims.get(claim)
    if not (isinstance(person, str) and 0 < len(person) <= MAX_ID and person.isprintable()):
        raise ValueError(f"the claim {claim} is missing, or is not a short, printable text")
    # At many providers, anyone can type someone else's address into their own profile.
    if claim == "email" and claims.get("email_verified") not in (True, "true"):
        raise ValueError("the provider does not say that the email is verified; use another claim")
    return person


def _is_private(url: str) -> bool:
    """Whether nobody on the way can read what is sent to this URL."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    host = parts.hostname or ""
    return bool(host) and (
        parts.scheme == "https" or (parts.scheme == "http" and is_loopback(host))
    )
