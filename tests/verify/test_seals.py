import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from langgraph_evidence import EvidenceError
from langgraph_evidence.approval.receipt import NAMESPACE
from langgraph_evidence.record.canonical import canonical
from langgraph_evidence.signing import sign_bytes
from langgraph_evidence.store import read
from tests.support.backend import Backend
from tests.support.cli import run
from tests.support.exports import ODD_ID, Desk, check, lines
from tests.support.graphs import drop_triggers, stock_tables
from tests.support.programs import need

both = pytest.mark.parametrize("kind", ["sqlite", "postgres"])
one = pytest.mark.parametrize("kind", ["sqlite"])


@pytest.fixture
def desk(backend, keys):
    desk = Desk(backend, keys)
    for name in ("a", "b", ODD_ID):
        desk.put(name, note=name)
    return desk


def forget(backend, name):
    """Remove a thread so well that the database alone shows nothing."""
    for table in (*stock_tables(backend), "evidence_rows", "evidence_values", "evidence_threads"):
        backend.sql(f"DELETE FROM {table} WHERE thread_id = '{name}'")


def found(report):
    return [(problem.thread, problem.message) for problem in report.problems]


@both
def test_a_seal_says_how_much_is_newer(desk, keys, tmp_path, monkeypatch):
    monkeypatch.setattr(read, "PAGE", 2)
    db, seal, sealed = desk.backend.db, tmp_path / "seal", len(list(desk.ledger.rows()))
    assert (
        run("seal", "--db", db, "--key", keys.stranger, "--out", seal, "--json").json["threads"]
        == 3
    )
    desk.put("a", note="more")
    desk.put("new", note="more")
    done = run("verify", "--db", db, "--seal", seal, "--seal-key", f"{keys.stranger.path}.pub")
    assert done.code == 0
    assert f"{sealed} are covered by seal 1" in done.out
    assert f"{len(list(desk.ledger.rows())) - sealed} are newer" in done.out


@both
def test_a_seal_exposes_what_no_chain_can(desk, keys, tmp_path):
    desk.put("cut", note=1)
    desk.ledger.seal(keys.stranger, seal := tmp_path / "seal")
    drop_triggers(desk.backend)
    desk.backend.sql("DELETE FROM evidence_rows WHERE thread_id = 'cut' AND kind = 'end'")
    for name in "ab":
        forget(desk.backend, name)
    for _ in range(2):
        desk.put("b", note="another story")
    assert desk.ledger.verify().ok
    told = dict(found(desk.ledger.verify(seal=seal)))
    assert list(told) == ["a", "b", "cut"]
    for name, word in zip(told, ("vanished", "rewritten", "tail was cut"), strict=True):
        assert word in told[name]
        assert found(desk.ledger.verify(name, seal=seal)) == [(name, told[name])]
    assert desk.ledger.verify(ODD_ID, seal=seal).ok


@both
def test_seals_and_exports_hold_while_writers_write(desk, keys, tmp_path):
    stop = threading.Event()

    def write(name):
        with Backend(desk.backend.kind, desk.backend.db, setup=False) as backend:
            writer = Desk(backend, keys)
            while writer.put(name, note="on") and not stop.wait(0.005):
                pass

    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(write, name) for name in "ab"]
        try:
            for number in range(4):
                desk.ledger.seal(keys.stranger, tmp_path / f"seal{number}")
                desk.ledger.export(tmp_path / f"export{number}")
        finally:
            stop.set()
    assert [writer.result() for writer in writers] == [None, None]
    assert desk.ledger.verify(seal=sorted(tmp_path.glob("seal*"))).ok
    assert all(check(tmp_path / f"export{n}", "--seal", tmp_path / "seal0")["ok"] for n in range(4))


@one
def test_each_seal_names_the_one_before(desk, keys, tmp_path):
    first, second = (desk.ledger.seal(keys.stranger, tmp_path / name) for name in "12")
    assert (first["previous"], second["previous"]) == (None, first["digest"])
    assert first["root"] != second["root"]
    desk.backend.sql("DELETE FROM evidence_seals")
    for name in "34":
        desk.ledger.seal(keys.stranger, tmp_path / name)
    for pair, ok in (("21", True), ("11", True), ("13", False), ("14", False)):
        assert desk.ledger.verify(seal=[tmp_path / name for name in pair]).ok == ok


@one
def test_a_changed_seal_fails_and_a_resaved_one_holds(desk, keys, tmp_path):
    desk.ledger.seal(keys.stranger, seal := tmp_path / "seal")
    first, *leaves = lines(tmp_path, "seal")
    as_receipt = sign_bytes(canonical(first["statement"]).encode(), keys.stranger, NAMESPACE)

    def verify(*documents, **options):
        seal.write_text("\ufeff" + "".join(f"{json.dumps(d)}\r\n" for d in documents) + "\r\n")
        return " ".join(message for _, message in found(desk.ledger.verify(seal=seal, **options)))

    assert verify(first, *leaves) == ""
    assert "signed root" in verify(first, *leaves[1:])
    assert "signed root" in verify(first, leaves[0] | {"seq": 1}, *leaves[1:])
    assert "lacks the leaves" in verify(first)
    assert "does not match" in verify(first | {"statement": first["statement"] | {"number": 9}})
    assert "not made for the namespace" in verify(first | {"signature": as_receipt}, *leaves)
    assert "your sealing key" in verify(first, *leaves, seal_key=f"{keys.lead.path}.pub")
    desk.backend.sql(f"UPDATE evidence_meta SET log = '{'0' * 32}'")
    assert "another log" in verify(first, *leaves)


@one
def test_a_seal_that_fails_leaves_nothing_and_overwrites_nothing(desk, keys, tmp_path):
    (out := tmp_path / "seals").mkdir()
    (out / "taken").write_text("mine")
    with pytest.raises(EvidenceError, match="exists already"):
        desk.ledger.seal(keys.stranger, out / "taken")
    with pytest.raises(EvidenceError, match="cannot sign"):
        desk.ledger.seal(tmp_path / "no key", out / "new")
    assert [path.read_text() for path in out.iterdir()] == ["mine"]
    assert desk.ledger.seal(keys.stranger, out / "new")["number"] == 1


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
[req]
distinguished_name = none
[none]
"""


@pytest.fixture
def authority(tmp_path):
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
    openssl(
        f"{new} -subj /CN=tsa -keyout tsa.key -out tsa.pem -CA root.pem -CAkey root.key {usage}"
    )

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            query = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path != "/replay":
                (tmp_path / "query").write_bytes(b"" if self.path == "/refuse" else query)
            reply = openssl("ts -reply -config tsa.cnf -queryfile query")
            self.send_response(503 if self.path == "/down" else 200)
            self.end_headers()
            self.wfile.write(b"<html>" if self.path == "/page" else reply)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", openssl
        server.shutdown()


@one
def test_a_timestamp_is_fetched_and_checked(desk, keys, authority, tmp_path, monkeypatch):
    (url, openssl), seal = authority, tmp_path / "seal"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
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


@both
def test_a_log_that_does_not_extend_its_last_seal_is_not_sealed(desk, keys, tmp_path):
    desk.put("cut", note=1)
    desk.ledger.seal(keys.stranger, tmp_path / "1")
    desk.put(ODD_ID, note="more")
    desk.ledger.seal(keys.stranger, tmp_path / "2")
    drop_triggers(desk.backend)
    desk.backend.sql("DELETE FROM evidence_rows WHERE thread_id = 'cut' AND kind = 'end'")
    for name in "ab":
        forget(desk.backend, name)
    desk.put("b", note="b")
    done = run("seal", "--db", desk.backend.db, "--key", keys.stranger, "--out", tmp_path / "3")
    assert (done.code, (tmp_path / "3").exists()) == (1, False)
    lost = "seal 2: thread 'a' is gone, thread 'b' was rewritten, thread 'cut' was cut."
    assert lost in done.err
    desk.backend.sql("UPDATE evidence_seals SET leaves = ''")
    with pytest.raises(EvidenceError, match="copy of that seal was changed"):
        desk.ledger.seal(keys.stranger, tmp_path / "3")


@both
def test_a_thread_that_is_dated_before_a_seal_that_lacks_it_is_named(desk, keys, tmp_path):
    desk.ledger.seal(keys.stranger, seal := tmp_path / "seal")

    def backdated(txn):
        yield from ()
        txn.now = "2001-01-01T00:00:00.000000Z"
        txn.append("end")

    desk.ledger._session.write("late", backdated)
    [(name, message)] = found(desk.ledger.verify(seal=seal))
    assert (name, message.startswith("it is dated 2001")) == ("late", True)
    assert desk.ledger.verify("a", seal=seal).ok
