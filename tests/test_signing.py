import base64
import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import pexpect
import pytest
from cryptography.hazmat.primitives import serialization as codec
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from langgraph_evidence import EvidenceError, sign, signing
from langgraph_evidence.approval import sshsig
from langgraph_evidence.approval.receipt import NAMESPACE, Receipt
from langgraph_evidence.signing import sign_bytes
from tests.approval.samples import a_payload, enrolling
from tests.support.authenticators import SecurityKey, to_sign, wire
from tests.support.programs import REPOSITORY, need

MAKERS = {
    "ed25519": ed25519.Ed25519PrivateKey.generate,
    "p256": lambda: ec.generate_private_key(ec.SECP256R1()),
    "p384": lambda: ec.generate_private_key(ec.SECP384R1()),
    "p521": lambda: ec.generate_private_key(ec.SECP521R1()),
    "rsa": lambda: rsa.generate_private_key(65537, 2048),
}


@pytest.fixture(autouse=True)
def no_agent(monkeypatch):
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)


@pytest.fixture
def agent_socket(monkeypatch):
    with TemporaryDirectory() as directory:  # Short: a socket's path has about 100 bytes.
        monkeypatch.setenv("SSH_AUTH_SOCK", f"{directory}/agent")
        yield f"{directory}/agent"


def write_key(directory, private=None, passphrase=None):
    private, path = private or MAKERS["ed25519"](), directory / "my key; $HOME"
    protection = codec.NoEncryption()
    if passphrase:
        protection = (
            codec.PrivateFormat.OpenSSH.encryption_builder().kdf_rounds(1).build(passphrase)
        )
    path.touch(0o600)
    path.write_bytes(
        private.private_bytes(codec.Encoding.PEM, codec.PrivateFormat.OpenSSH, protection)
    )
    line = private.public_key().public_bytes(codec.Encoding.OpenSSH, codec.PublicFormat.OpenSSH)
    Path(f"{path}.pub").write_bytes(line)
    return path, line.decode()


def signer(receipt, line):
    policy = enrolling(line)
    return policy.holder(Receipt.parse(json.dumps(receipt)).check(policy))


def run(program, *arguments, message=b""):
    command = [need(program), *map(str, arguments)]
    return subprocess.run(command, input=message, capture_output=True, timeout=30)


def openssh_accepts(directory, line, text, message):
    (directory / "allowed").write_text(f"lead {line}\n")
    (directory / "sig").write_text(text)
    options = ["-f", directory / "allowed", "-I", "lead", "-n", NAMESPACE, "-s", directory / "sig"]
    return run("ssh-keygen", "-Y", "verify", *options, message=message).returncode == 0


def test_a_key_file_signs_with_no_openssh_installed(tmp_path, monkeypatch):
    path, line = write_key(tmp_path)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("HOME", str(tmp_path))
    payload = a_payload()
    receipt = sign(SimpleNamespace(value=payload), f"~/{path.name}", verdict="reject", reason="Nö.")
    statement = receipt["statement"]
    assert signer(receipt, line) == "lead"
    assert (statement["request"], statement["digest"]) == (
        payload["request"]["id"],
        payload["digest"],
    )
    assert (statement["verdict"], receipt["reason"]["text"]) == ("reject", "Nö.")
    with pytest.raises(EvidenceError, match="ssh-keygen, which is not on PATH"):
        sign(payload, f"{path}.pub", reason="Fine.")


@pytest.mark.parametrize("algorithm", MAKERS)
def test_openssh_accepts_our_signatures_and_we_accept_its(tmp_path, algorithm):
    path, line = write_key(tmp_path, MAKERS[algorithm]())
    receipt = Receipt.parse(sign(a_payload(), path, reason="Fine."))
    message = receipt.statement.text.encode()
    assert receipt.check(enrolling(line)) == line
    assert openssh_accepts(tmp_path, line, receipt.signature.armored, message)
    assert not openssh_accepts(tmp_path, line, receipt.signature.armored, message + b" ")
    for digest in "sha256", "sha512":
        options = ["-n", "other", "-f", path, "-O", f"hashalg={digest}"]
        theirs = run("ssh-keygen", "-Y", "sign", *options, message=message).stdout.decode()
        assert sshsig.verify(theirs, message, "other") == line


def test_ecdsa_integers_of_every_length_survive(tmp_path):
    path, line = write_key(tmp_path, MAKERS["p521"]())
    assert {sshsig.verify(sign_bytes(b"m", path, "n"), b"m", "n") for _ in range(20)} == {line}


def test_a_pub_path_signs_through_a_real_agent(tmp_path, agent_socket):
    path = tmp_path / "key"
    run("ssh-keygen", "-t", "ed25519", "-N", "", "-C", "finance lead", "-f", path)
    line = Path(f"{path}.pub").read_text()
    assert signer(sign(a_payload(), path, reason="Fine."), line) == "lead"
    command = [need("ssh-agent"), "-D", "-a", agent_socket]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as agent:
        try:
            agent.stdout.readline()  # Printed once it listens.
            private = path.read_bytes()
            path.unlink()
            with pytest.raises(EvidenceError, match="load the key with `ssh-add`"):
                sign(a_payload(), f"{path}.pub", reason="Fine.")
            assert run("ssh-add", "-", message=private).returncode == 0
            assert signer(sign(a_payload(), f"{path}.pub", reason="Fine."), line) == "lead"
        finally:
            agent.terminate()


def write_handle(directory, token):
    """The file that `ssh-keygen -t ed25519-sk -O verify-required` would write for this token."""
    path = directory / "id_sk"
    secret = bytes(8) + token.blob + b"\5" + wire(b"handle", b"", b"")
    secret += bytes(range(1, 1 + -len(secret) % 8))
    body = (
        b"openssh-key-v1\0" + wire(b"none", b"none", b"") + b"\0\0\0\1" + wire(token.blob, secret)
    )
    path.touch(0o600)
    path.write_text(
        f"-----BEGIN OPENSSH PRIVATE KEY-----\n{base64.encodebytes(body).decode()}"
        "-----END OPENSSH PRIVATE KEY-----\n"
    )
    return path


def act_as_agent(server, token):
    """List one key (message 11) and sign with it (13), for one client."""
    with server.accept()[0] as client, client.makefile("rb") as stream:
        while size := stream.read(4):
            message = stream.read(int.from_bytes(size))
            if message[0] == 11:
                client.sendall(wire(b"\x0c\0\0\0\1" + wire(token.blob, b"")))
            else:
                data = message[1 + len(wire(token.blob)) + 4 : -4]
                client.sendall(wire(b"\x0e" + wire(token.ssh_signature(data))))


@pytest.mark.parametrize("algorithm", ["ed25519", "ecdsa"])
def test_a_security_key_signs_through_ssh_keygen(tmp_path, agent_socket, algorithm):
    need("ssh-keygen")
    path = write_handle(tmp_path, token := SecurityKey(algorithm))
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(agent_socket)
        server.listen()
        threading.Thread(target=act_as_agent, args=(server, token), daemon=True).start()
        receipt = sign(a_payload(), path, reason="Fine.")
    assert signer(receipt, token.public) == "lead"
    message = Receipt.parse(receipt).statement.text.encode()
    assert openssh_accepts(tmp_path, token.public, receipt["signature"]["armored"], message)


@pytest.mark.parametrize("redirection", ["", "</dev/null", "2>/dev/null"])
def test_a_pin_is_asked_for_on_the_terminal_of_a_desktop(tmp_path, redirection):
    need("ssh-keygen")
    path = write_handle(tmp_path, token := SecurityKey())
    # In the place of OpenSSH's program that talks to the device: version 5, a signature (1).
    signature = token.ssh_signature(to_sign(b"m", "n"))
    (tmp_path / "answer").write_bytes(wire(b"\5\0\0\0\1" + wire(signature)))
    (device := tmp_path / "device").write_text("#!/bin/sh\ncat answer; cat >asked\n")
    device.chmod(0o700)
    desktop = {"DISPLAY": ":0", "SSH_ASKPASS": "false", "SSH_SK_HELPER": str(device)}
    program = (
        "from langgraph_evidence.signing import sign_bytes;"
        f"print(sign_bytes(b'm', '{path.name}', 'n'))"
    )
    with pexpect.spawn(
        "sh",
        ["-c", f'"$0" -c "$1" >signature {redirection}', sys.executable, program],
        cwd=tmp_path,
        env=desktop | {"PATH": os.environ["PATH"], "PYTHONPATH": str(REPOSITORY)},
    ) as terminal:
        terminal.expect("Enter PIN")
        terminal.sendline("271828")
        assert b"271828" not in terminal.read()
    assert wire(b"271828") in (tmp_path / "asked").read_bytes()
    assert sshsig.verify((tmp_path / "signature").read_text(), b"m", "n") == token.public


def test_a_passphrase_is_asked_for_only_on_a_terminal(tmp_path, monkeypatch):
    path, line = write_key(tmp_path, passphrase="sésame".encode())
    typed = iter(["wrong", "", "sésame"])
    monkeypatch.setattr("getpass.getpass", lambda prompt: next(typed))
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(isatty=lambda: False))
    with pytest.raises(EvidenceError, match="has a passphrase, and there is no terminal"):
        sign(a_payload(), path, reason="Fine.")
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(isatty=lambda: True))
    for _ in range(2):
        with pytest.raises(EvidenceError, match="wrong passphrase"):
            sign(a_payload(), path, reason="Fine.")
    key = signing.Key(path)  # As `sign` with several ids uses it. The passphrase is typed once.
    for request in (signing.signable(a_payload()) for _ in range(2)):
        assert signer(signing.receipt_for(request, key, "approve", "Fine."), line) == "lead"


def test_a_payload_whose_fields_were_changed_is_not_signed(keys):
    payload = a_payload()
    payload["request"]["action"]["amount"] = 4
    with pytest.raises(EvidenceError, match="do not match its digest"):
        sign(payload, keys.lead, reason="Fine.")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        *(({"reason": text}, "give a reason") for text in (" \n", None, "\ud800", "x" * 10_001)),
        ({"verdict": "yes"}, "approve, reject, request_changes"),
        ({"payload": True}, "not an approval request"),
        ({"key": "/no/such/key"}, "cannot sign with /no/such/key: No such file"),
        ({"key": os.devnull}, "not a supported public key"),
    ],
)
def test_a_wrong_argument_is_named(keys, change, said):
    with pytest.raises(EvidenceError, match=said):
        sign(**{"payload": a_payload(), "key": keys.lead, "reason": "Fine."} | change)


def test_an_unusable_key_is_named_and_never_echoed(tmp_path):
    path, _ = write_key(tmp_path, rsa.generate_private_key(65537, 1024))
    text = path.read_text()
    with pytest.raises(EvidenceError, match="has 1024 bits"):
        sign_bytes(b"m", path, "n")
    with pytest.raises(
        EvidenceError, match=r"^give the path of the key's file, not the key itself$"
    ):
        sign_bytes(b"m", text, "n")
    for content, said in (text[:300], "damaged"), (text.replace("OPENSSH", "RSA"), "convert it"):
        path.write_text(content)
        with pytest.raises(EvidenceError, match=said):
            sign_bytes(b"m", path, "n")
