"""Where the console is opened, and who counts as sitting at this machine."""

from __future__ import annotations

import ipaddress
import re
from dataclasses import dataclass

from langgraph_evidence.errors import EvidenceError

_ORIGIN = re.compile(r"(https?)://((?:[a-z0-9-]+\.)*[a-z][a-z0-9-]*)(:[1-9][0-9]{0,4})?/?")
_LOOPBACK_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:[0-9]{1,5})?")
_DEFAULT_PORT = {"http": ":80", "https": ":443"}


@dataclass(frozen=True)
class Origin:
    scheme: str
    name: str
    port: str
    """With its colon, or empty for the scheme's own."""

    @classmethod
    def parse(cls, text: str) -> Origin:
        if not (found := _ORIGIN.fullmatch(text.strip().lower())):
            raise EvidenceError(
                f"the origin {text!r} must be a scheme, a host name and an optional port, such as "
                "https://approvals.example.com; passkeys do not work at an IP address"
            )
        scheme, name, port = found.groups("")
        origin = cls(scheme, name, "" if port == _DEFAULT_PORT[scheme] else port)
        if scheme == "http" and not origin.local:
            raise EvidenceError(
                f"the origin {text!r} must use https; browsers allow passkeys over http only on "
                "localhost"
            )
        return origin

    def __str__(self) -> str:
        return f"{self.scheme}://{self.name}{self.port}"

    @property
    def local(self) -> bool:
        return f".{self.name}".endswith(".localhost")

    def of_host(self, host: str) -> str | None:
        """The origin that a browser with this Host header is at, if the console answers there."""
        host = host.lower().removesuffix(_DEFAULT_PORT[self.scheme])
        if host == self.name + self.port or (self.local and _LOOPBACK_HOST.fullmatch(host)):
            return f"{self.scheme}://{host}"
        return None


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return address == "localhost"
