"""Timestamps from a real authority: `openssl ts`, with two intermediate certificates."""

import runpy
import subprocess
import threading
import time
from base64 import b64encode
from datetime import datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import rfc3161_client
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key

from langgraph_evidence import EvidenceError
from langgraph_evidence.verify import timestamps
from tests.support.docs import blocks
from tests.support.exports import check
from tests.support.programs import need

AUTHORITY = """
[tsa]
default_tsa = ours
[ours]
serial = serial
signer_cert = tsa.pem
signer_key = tsa.key
signer_digest = sha256
default_policy = 1.2.3.4
digests = sha256
certs = chain.pem
[req]
distinguished_name = none
[none]
"""


def send_chain(directory, *names):
    """Have the authority send these certificates after its own."""
    chain = "".join((directory / f"{name}.pem").read_text() for name in names)
    (directory / "chain.pem").write_text(chain)


@pytest.fixture
def authority(tmp_path, monkeypatch):
    """`openssl ts` behind a server on loopback. The path says how it misbehaves."""

    def openssl(words):
        command = [need("openssl"), *words.split()]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True).stdout

    (tmp_path / "tsa.cnf").write_text(AUTHORITY)
    new = "req -config tsa.cnf -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    is_ca = "-addext basicConstraints=CA:true"
    for name in ("root", "other"):
        openssl(f"{new} -subj /CN={name} -keyout {name}.key -out {name}.pem {is_ca}")
    usage = "-addext extendedKeyUsage=critical,timeStamping"
    for name, by, what in (
        ("upper", "root", is_ca),
        ("lower", "upper", is_ca),
        ("tsa", "lower", usage),
    ):
        issuer = f"-CA {by}.pem -CAkey {by}.key"
        openssl(f"{new} -subj /CN={name} -keyout {name}.key -out {name}.pem {issuer} {what}")
    send_chain(tmp_path, "lower", "upper")
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            query = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path != "/replay":
                (tmp_path / "query").write_bytes(b"" if self.path == "/refuse" else query)
            reply = openssl("ts -reply -config tsa.cnf -queryfile query")
            (tmp_path / "reply").write_bytes(reply)
            self.send_response(503 if self.path == "/down" else 200)
            self.end_headers()
            self.wfile.write(b"<html>" if self.path == "/page" else reply)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", openssl
        server.shutdown()


def test_a_timestamp_is_fetched_and_checked(desk, keys, authority, tmp_path):
    (url, openssl), seal = authority, tmp_path / "seal"
    desk.put("a", note="a")
    desk.ledger.seal(keys.stranger, tmp_path / "unstamped")
    desk.ledger.seal(keys.stranger, seal, timestamp=url)
    assert "was not checked" in desk.ledger.verify(seal=seal).notes[-1]
    report = desk.ledger.verify(seal=seal, timestamp_ca=tmp_path / "root.pem")
    assert report.ok
    assert "existed at" in report.notes[-1]
    assert not desk.ledger.verify(seal=seal, timestamp_ca=tmp_path / "other.pem")
    assert not desk.ledger.verify(seal=tmp_path / "unstamped", timestamp_ca=tmp_path / "root.pem")
    desk.ledger.export(tmp_path / "out", threads="a")
    assert check(tmp_path / "out", "--timestamp-ca", tmp_path / "root.pem")["ok"]
    assert not check(tmp_path / "out", "--timestamp-ca", tmp_path / "other.pem")["ok"]
    name = "out/signatures/seal.json"
    assert b"OK" in openssl(f"ts -verify -data {name} -in {name}.tsr -CAfile root.pem")
    for address, message in [
        (f"{url}/replay", "another request"),
        (f"{url}/refuse", "refused"),
        (f"{url}/page", "RFC 3161"),
        (f"{url}/down", "503"),
        (url.removeprefix("http://"), "must start with"),
    ]:
        with pytest.raises(EvidenceError, match=message):
            desk.ledger.seal(keys.stranger, tmp_path / "failed", timestamp=address)
    assert not (tmp_path / "failed").exists()


def certificate(path):
    return x509.load_pem_x509_certificate(path.read_bytes())


@pytest.fixture
def unsorted_reply(authority, tmp_path):
    """The authority's reply for "a seal", and the token that was kept of it."""
    der = {
        name: certificate(tmp_path / f"{name}.pem").public_bytes(Encoding.DER)
        for name in ("lower", "upper")
    }
    send_chain(tmp_path, *sorted(der, key=der.get, reverse=True))
    token = timestamps.fetch(authority[0], "a seal")
    return (tmp_path / "reply").read_bytes(), token


def test_a_chain_out_of_der_order_is_accepted(unsorted_reply, tmp_path):
    reply, token = unsorted_reply
    sent = b64encode(reply).decode()
    assert sent != token
    for each in sent, token:
        assert timestamps.check(each, "a seal", tmp_path / "root.pem")
        assert not timestamps.check(each, "another seal", tmp_path / "root.pem")
        assert not timestamps.check(each, "a seal", tmp_path / "other.pem")


def test_a_reply_that_was_changed_or_cut_is_refused(unsorted_reply, tmp_path):
    reply, token = unsorted_reply
    stamped = timestamps.check(token, "a seal", tmp_path / "root.pem")
    digits = datetime.fromisoformat(stamped).strftime("%Y%m%d%H%M%S").encode()
    signatures = [certificate(tmp_path / f"{n}.pem").signature for n in ("tsa", "lower", "upper")]
    damaged = [reply[:length] for length in range(0, len(reply), 97)]
    for part in digits, *signatures, reply[-16:]:  # The last is the token's own signature.
        damaged.append(reply.replace(part, part[:-1] + bytes([part[-1] ^ 1]), 1))
    for each in damaged:
        assert not timestamps.check(b64encode(each).decode(), "a seal", tmp_path / "root.pem")


def test_an_old_library_that_came_with_another_package_is_not_trusted(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda _: "1.0.2")
    with pytest.raises(EvidenceError, match=r"rfc3161-client 1\.0\.7 or newer, not 1\.0\.2"):
        runpy.run_path(timestamps.__file__)


def expire_root(directory, out, end):
    """Write the root's certificate as it would be if it ran out at `end`, and wait until it has."""
    root = certificate(directory / "root.pem")
    builder = x509.CertificateBuilder(
        root.issuer, root.subject, root.public_key(), root.serial_number
    )
    builder = builder.not_valid_before(root.not_valid_before_utc).not_valid_after(end)
    for extension in root.extensions:
        builder = builder.add_extension(extension.value, extension.critical)
    key = load_pem_private_key((directory / "root.key").read_bytes(), None)
    out.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM))
    time.sleep(max(0, end.timestamp() + 1 - time.time()))


def test_a_timestamp_outlives_its_certificate(desk, keys, authority, tmp_path):
    desk.put("a", note="a")
    desk.ledger.seal(keys.stranger, seal := tmp_path / "seal", timestamp=authority[0])
    desk.ledger.export(tmp_path / "out")
    folder = tmp_path / "out" / "signatures"
    reply = rfc3161_client.decode_timestamp_response((folder / "seal.json.tsr").read_bytes())
    expire_root(tmp_path, folder / "authority.pem", reply.tst_info.gen_time + timedelta(seconds=1))
    assert desk.ledger.verify(seal=seal, timestamp_ca=folder / "authority.pem").ok

    [text] = (one.text for one in blocks(folder.parent / "FORMAT.md") if "openssl ts" in one.text)
    commands = "".join(step for step in text.split("$ ") if "openssl" in step)

    def printed(script):
        done = subprocess.run(script, shell=True, cwd=folder, capture_output=True, text=True)
        return done.stdout + done.stderr

    assert "Verification: OK" in printed(commands)
    assert "certificate has expired" in printed(commands.partition("-attime")[0])
    (folder / "seal.json").write_text("another seal")
    assert "Verification: FAILED" in printed(commands)
