"""A script: oidc-provider-mock on loopback. It prints its port, and misbehaves as a file says."""

import base64
import json
import re
import sys
from pathlib import Path

import flask
import oidc_provider_mock
from joserfc import jwk, jwt
from werkzeug.serving import make_server

FAULTS = Path(sys.argv[1])
app = oidc_provider_mock.app(require_client_registration=True, require_nonce=True)


@app.after_request
def altered(response):
    faults = json.loads(FAULTS.read_text())
    if faults["down"]:
        return flask.Response("Down.", 503)
    if not response.is_json:
        # Its pages link to a stylesheet on the internet, which no test may fetch.
        response.set_data(re.sub(rb"<link[^>]*>", b"", response.get_data()))
        return response
    body = changed(response.json, faults["changes"].get(flask.request.path, {}))
    if "id_token" in body:
        FAULTS.with_name("verifier").write_text(flask.request.form.get("code_verifier", ""))
        body["id_token"] = signed_again(body["id_token"], faults["claims"], faults["signer"])
    response.set_data(json.dumps(body))
    return response


def signed_again(text, claims, signer):
    if signer == "nobody":
        header = base64.urlsafe_b64encode(b'{"alg":"none"}').decode().rstrip("=")
        return f"{header}.{text.split('.')[1]}."
    if signer == "provider" and not claims:
        return text
    own = jwk.RSAKey.import_key(flask.g.oidc_provider_mock_storage.jwk.as_dict(is_private=True))
    token, key = jwt.decode(text, own), own if signer == "provider" else jwk.RSAKey.generate_key()
    return jwt.encode(token.header, changed(token.claims, claims), key)


def changed(document, changes):
    return {key: value for key, value in (document | changes).items() if value is not None}


server = make_server("127.0.0.1", 0, app, threaded=True)
print(server.port, flush=True)
server.serve_forever()
