"""`serve`."""

from __future__ import annotations

import socket
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from langgraph_evidence.cli import output
from langgraph_evidence.cli.options import Db, open_ledger
from langgraph_evidence.errors import EvidenceError

if TYPE_CHECKING:
    from langgraph_evidence.console.console import Console

Port = Annotated[
    int,
    typer.Option(
        "--port", metavar="N", min=0, max=65535, help="The console's port; 0 takes a free one."
    ),
]


def command(
    policy: Annotated[
        str, typer.Option("--policy", metavar="FILE", help="Who may sign. Changes are picked up.")
    ],
    db: Db = None,
    port: Port = 8000,
    host: Annotated[
        str, typer.Option("--host", metavar="ADDRESS", help="The address to listen on.")
    ] = "127.0.0.1",
    origin: Annotated[
        str | None,
        typer.Option(
            "--origin", metavar="URL", help="Where people open it, if not at http://localhost:N."
        ),
    ] = None,
    contract: Annotated[
        str | None, typer.Option(metavar="FILE", help="Names the stages, and shows what is stale.")
    ] = None,
) -> None:
    """Start the web console, where approvers sign with a passkey.

    On loopback, reading needs no sign-in. With another --host or a public --origin, it needs a
    passkey of someone in the policy.
    """
    from langgraph_evidence.console.console import Console
    from langgraph_evidence.console.origin import Origin, is_loopback
    from langgraph_evidence.history.contract import Contract

    session = open_ledger(db)._session
    with listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        at = Origin.parse(origin or f"http://localhost:{port}")
        console = Console(
            session, policy, at, always_sign_in=not (at.local and is_loopback(address))
        )
        console.contract = None if contract is None else Contract.from_file(contract)
        site = console.policy().passkeys
        who = "people in the policy" if console.always_sign_in else "anyone on this machine"
        output.note(f"The console is at {at}. It can be read by {who}. Ctrl-C stops it.")
        if site is None or str(at) not in site.origins:
            output.note(f"The policy allows no passkeys there yet; start at {at}/enrol.")
        run(console, listener)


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
    import uvicorn

    from langgraph_evidence.console.app import build

    config = uvicorn.Config(build(console), log_level="warning", server_header=False, ws="none")
    with suppress(KeyboardInterrupt):  # The usual way to stop it.
        uvicorn.Server(config).run([listener])
