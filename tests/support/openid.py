"""oidc-provider-mock in a process of its own.

Version 0.3.4 fails under Authlib 1.10, so the extra `dev` holds Authlib below that. The process
ignores PYTHONPATH, through which `.ci/run` gives the console the newest Authlib.
LANGGRAPH_EVIDENCE_TEST_PROVIDER_PYTHON names another interpreter for it.
"""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.support.programs import missing

SOUND = {
    "down": False,
    "changes": {},  # By path: what to put into the JSON that it answers. None removes a key.
    "claims": {},  # The same for the ID token.
    "signer": "provider",  # Who signs the ID token. Or "stranger", or "nobody".
}


@contextmanager
def running(folder):
    python = os.environ.get("LANGGRAPH_EVIDENCE_TEST_PROVIDER_PYTHON", sys.executable)
    (faults := folder / "faults.json").write_text(json.dumps(SOUND))
    line = [python, "-I", Path(__file__).with_name("openid_server.py"), faults]
    with (
        (log := folder / "log").open("w") as errors,
        subprocess.Popen(line, stdout=subprocess.PIPE, stderr=errors, text=True) as process,
    ):
        try:
            port = process.stdout.readline().strip()
            if not port and "ModuleNotFoundError" in log.read_text():
                missing("oidc-provider-mock is not installed")
            assert port, log.read_text()
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
                provider = Provider(http, faults)
                if not provider.works():
                    missing("oidc-provider-mock fails under this Authlib; install the extra dev")
                yield provider
        finally:
            process.kill()


class Provider:
    def __init__(self, http, faults):
        self.http, self._faults, self.issuer = http, faults, str(http.base_url).rstrip("/")

    def works(self):
        asked = {"client_id": self.register("http://localhost")["client_id"], "nonce": "trial"}
        asked |= {"redirect_uri": "http://localhost/sign-in/callback", "response_type": "code"}
        asked["scope"] = "openid"
        answer = self.http.post("/oauth2/authorize", params=asked, data={"sub": "trial"})
        return answer.status_code != 500

    def behave(self, **faults):
        """From now on, with these faults and no others."""
        self._faults.write_text(json.dumps(SOUND | faults))

    @property
    def last_verifier(self):
        return self._faults.with_name("verifier").read_text()

    def register(self, console, method="client_secret_basic", **more):
        """The settings for a console at this address."""
        wanted = {"redirect_uris": [f"{console}/sign-in/callback"]}
        wanted["token_endpoint_auth_method"] = method
        client = self.http.post("/oauth2/clients", json=wanted).json()
        own = {name: client[name] for name in ("client_id", "client_secret")}
        return {"issuer": self.issuer, **own, **more}

    def answer(self, address, **form):
        """Fill in the provider's form at `address`. Returns where it sends the browser."""
        return self.http.post(address, data=form).headers["location"]
