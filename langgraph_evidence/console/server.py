"""Serving a console from this process, for `serve` and `demo --serve`."""

from __future__ import annotations

import socket
from contextlib import suppress

import uvicorn

from langgraph_evidence.console.app import build
from langgraph_evidence.console.console import Console
from langgraph_evidence.errors import EvidenceError


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise EvidenceError(
            f"cannot listen on {host}:{port}: {cause}; try another --port"
        ) from None


def run(console: Console, listener: socket.socket) -> None:
    config = uvicorn.Config(build(console), log_level="warning", server_header=False, ws="none")
    with suppress(KeyboardInterrupt):  # The usual way to stop it.
        uvicorn.Server(config).run([listener])
