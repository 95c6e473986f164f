"""The command that starts the web console."""

from __future__ import annotations

import os
from typing import Annotated

from langgraph_evidence.cli import files, options, output
from langgraph_evidence.cli.options import Db, open_ledger, option, optional
from langgraph_evidence.errors import EvidenceError

OIDC_SECRET = "LANGGRAPH_EVIDENCE_OIDC_SECRET"


def serve(
    policy: Annotated[str, option("FILE", "Who may sign. Changes are picked up.")],
    db: Db = None,
    port: options.Port = 8000,
    host: str = optional("ADDRESS", "The address to listen on.", default="127.0.0.1"),
    origin: str | None = optional("URL", "Where people open it, if not at http://localhost:N."),
    contract: options.ContractFile = None,
    oidc_issuer: str | None = optional("URL", "Sign people in at this OpenID Connect provider."),
    oidc_client_id: str | None = optional("ID", "The console's client id at that provider."),
    oidc_claim: str | None = optional("NAME", "The claim that is a person's id. By default sub."),
    can_see: str | None = optional("MODULE:FUNCTION", "Whether a person may see a scope."),
) -> None:
    """Start the web console, where approvers sign with a passkey.

    On loopback, reading needs no sign-in. With another --host or a public --origin, it needs a
    passkey of someone in the policy. With --oidc-issuer, people sign in there instead, and the
    client's secret is read from LANGGRAPH_EVIDENCE_OIDC_SECRET.
    """
    from langgraph_evidence.console import server
    from langgraph_evidence.console.console import Console
    from langgraph_evidence.console.origin import Origin, is_loopback
    from langgraph_evidence.console.pages.company import CALLBACK
    from langgraph_evidence.history.contract import Contract

    oidc = _oidc(oidc_issuer, oidc_client_id, oidc_claim)
    allows = None if can_see is None else files.load_function(can_see)
    if can_see is not None and not callable(allows):
        raise EvidenceError(f"{can_see} is not a function")
    ledger = open_ledger(db)
    with server.listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        at = Origin.parse(origin or f"http://localhost:{port}")
        is_private = at.local and is_loopback(address)
        console = Console(ledger, policy, at, always_sign_in=not is_private)
        console.contract = None if contract is None else Contract.from_file(contract)
        console.restrict(None, allows, oidc)
        site = console.policy().passkeys
        who = "people in the policy" if console.always_sign_in else "anyone on this machine"
        who = f"anyone whom {oidc['issuer']} signs in" if oidc else who
        who += f", as far as {can_see} allows" if can_see else ""
        output.remark(f"The console is at {at}. It can be read by {who}. Ctrl-C stops it.")
        if oidc:
            output.remark(f"The provider must allow the redirect URI {at}{CALLBACK}")
        if site is None or str(at) not in site.origins:
            output.remark(f"The policy allows no passkeys there yet; start at {at}/enrol.")
        server.run(console, listener)


def _oidc(issuer: str | None, client_id: str | None, claim: str | None) -> dict[str, str] | None:
    if issuer is None:
        if client_id is not None or claim is not None:
            raise EvidenceError("--oidc-client-id and --oidc-claim need --oidc-issuer")
        return None
    if not client_id:
        raise EvidenceError(
            "--oidc-issuer needs --oidc-client-id, the console's id at the provider"
        )
    # No option takes the secret, because other users of a machine can read a command line.
    if not (secret := os.environ.get(OIDC_SECRET, "").strip()):
        raise EvidenceError(f"--oidc-issuer needs the client's secret in {OIDC_SECRET}")
    claim = "sub" if claim is None else claim
    return {"issuer": issuer, "client_id": client_id, "client_secret": secret, "claim": claim}


COMMANDS = (serve,)
