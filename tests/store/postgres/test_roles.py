"""The roles of docs/reference/production.md, each on a connection of its own to a real server."""

import json
import re
import subprocess
import uuid
from urllib.parse import urlsplit

import psycopg
import pytest

from langgraph_evidence import EvidenceError, Ledger, Policy, ReceiptRefused
from langgraph_evidence.record.canonical import salted, timestamp
from langgraph_evidence.store.backends.postgres import driver
from tests.support import docs
from tests.support.backend import thread
from tests.support.office import client_of
from tests.support.postgres import execute
from tests.support.programs import REPOSITORY, need
from tests.support.shop import EDITABLE, request_id, revoke_lead

RECORD = ("evidence_rows", "evidence_values", "evidence_policies")
FILING = {"receipt", "decision", "reopened", "refused"}
PAGE = {
    block.info: block.text
    for block in docs.blocks(REPOSITORY / "docs" / "reference" / "production.md")
}
START, _, LIMITS = PAGE["sql roles"].partition("-- An approver files receipts")
# What the page gave an approver before it had row security.
UNLIMITED = """
GRANT INSERT ON evidence_rows, evidence_values, evidence_policies TO agent_approver;
GRANT UPDATE ON evidence_requests TO agent_approver;
"""
sync = pytest.mark.parametrize("kind", ["postgres"])
new_and_upgraded = pytest.mark.parametrize(
    "script",
    [PAGE["sql roles"], f"{START}{UNLIMITED}{PAGE['sql upgrade']}--{LIMITS}"],
    ids=["new", "upgraded"],
)


@pytest.fixture
def script():
    return PAGE["sql roles"]


@pytest.fixture
def roles(backend, postgres_server, script):
    """A URL for each role. Roles belong to the server, so each gets a new name."""
    [(name,)], password = backend.sql("SELECT current_schema()"), uuid.uuid4().hex
    # The page leaves the sealing role to auditing.md, which gives its rights in words.
    sealer = """
        CREATE ROLE agent_sealer LOGIN;
        ALTER ROLE agent_sealer SET search_path = agent;
        GRANT USAGE ON SCHEMA agent TO agent_sealer;
        GRANT SELECT ON ALL TABLES IN SCHEMA agent TO agent_sealer;
        GRANT INSERT, UPDATE ON evidence_seals TO agent_sealer;
    """
    backend.sql(re.sub(r"\bagent", name, script + sealer))
    parts, urls = urlsplit(postgres_server), {}
    for role in ("app", "approver", "auditor", "sealer"):
        backend.sql(f"ALTER ROLE {name}_{role} PASSWORD '{password}'")
        netloc = f"{name}_{role}:{password}@{parts.netloc.rpartition('@')[2]}"
        urls[role] = parts._replace(netloc=netloc).geturl()
    yield urls
    everyone = ", ".join(f"{name}_{role}" for role in urls)
    backend.sql(f"DROP OWNED BY {everyone}; DROP ROLE {everyone}")


@pytest.fixture
def sent(monkeypatch):
    """Each statement that the library sends."""
    statements, start = [], driver._start

    def listen(conn, sql):
        statements.append(sql)
        return start(conn, sql)

    monkeypatch.setattr(driver, "_start", listen)
    return statements


def may(url, statement, parameters=None):
    """Whether the server lets this role run the statement. Nothing is kept."""
    with psycopg.connect(url) as conn, conn.transaction(force_rollback=True):
        try:
            conn.execute(statement, parameters)
        except psycopg.errors.InsufficientPrivilege:
            return False
    return True


def test_each_role_can_do_its_work(shop, backend, roles, policy, keys, tmp_path, sent):
    saver = backend.open(policy, db=roles["app"], setup=True)
    graph = shop.refund_graph(saver=saver)
    shop.ask(graph)
    shop.edit(graph, {"note": "edited"}, thread(actor="support-lead"))

    approver = Ledger.open(roles["approver"], policy)
    [payload] = approver.pending()
    with pytest.raises(EvidenceError) as refused:
        approver.submit(shop.sign(payload, keys.stranger))
    assert refused.value.code == "not_authorized"
    approver.submit(shop.sign(payload))
    assert backend.resume_ready(graph)["t"]["status"] == "paid"
    assert any(sql.text.startswith("WITH s0") for sql in sent), "no write took one statement"
    backend.call(saver, "prune", ["t"])
    Ledger.open(roles["sealer"]).seal(keys.stranger, tmp_path / "seal")

    auditor = Ledger.open(roles["auditor"], policy)
    report = auditor.verify(seal=tmp_path / "seal")
    assert report.problems == []
    assert report.counts["signatures"] == 1
    assert report.counts["sealed rows"] == len(list(backend.ledger.rows()))
    assert auditor.explain(payload["request"]["id"])
    auditor.export(tmp_path / "export")
    assert (tmp_path / "export").exists()
    backend.call(saver, "delete_thread", "t")
    assert auditor.verify().ok


@sync
def test_no_role_can_do_more(shop, backend, roles, policy):
    payload = shop.ask(shop.refund_graph())
    for url in roles.values():
        with psycopg.connect(url, autocommit=True) as conn:
            for table in RECORD:
                for statement in (
                    f"UPDATE {table} SET body = ''",
                    f"DELETE FROM {table}",
                    f"TRUNCATE {table}",
                    f"ALTER TABLE {table} DISABLE TRIGGER USER",
                ):
                    with pytest.raises(psycopg.errors.InsufficientPrivilege):
                        conn.execute(statement)
    with pytest.raises(EvidenceError, match="permission denied"):
        Ledger.open(roles["auditor"], policy).submit(shop.sign(payload))
    with pytest.raises(EvidenceError, match="use a role that may"):
        shop.approve(shop.refund_graph(saver=backend.open(policy, db=roles["approver"])), payload)
    assert shop.paid == []
    assert backend.ledger.verify().ok


@sync
@new_and_upgraded
def test_an_approver_can_file_whatever_a_receipt_leads_to(shop, backend, roles, policy_file, keys):
    graph = shop.refund_graph()
    first, second = shop.ask(graph), shop.ask(graph, config=thread("second"))
    backend.invoke(shop.refund_graph(name="notify"), {"amount": 1}, thread("review"))
    before = {row.hash for row in backend.ledger.rows()}

    console = client_of(roles["approver"], policy_file)
    assert console.post("/receipts", json=shop.sign(first)).status_code == 204
    # This policy is new to the log, and under it the first signature no longer counts.
    later = Policy.from_text(revoke_lead(keys.policy_text(), keys))
    approver = Ledger.open(roles["approver"], later)
    with pytest.raises(ReceiptRefused, match="revoked"):
        approver.submit(shop.sign(second))
    approver.submit(shop.sign(first, keys.deputy))
    approver.submit(shop.sign(second, keys.deputy, "reject"))
    approver.submit(shop.sign(*approver.pending("review"), keys.support))

    assert {row.kind for row in backend.ledger.rows() if row.hash not in before} == FILING
    assert backend.ledger.verify().problems == []
    backend.resume_ready(graph)
    assert shop.paid == [1, 400]


@sync
def test_an_approver_can_file_into_an_encrypted_thread(shop, backend, roles, policy):
    pytest.importorskip("Crypto", reason="LangGraph's AES cipher needs pycryptodome")
    from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"0123456789abcdef")
    graph = shop.refund_graph(saver=backend.open(policy, db=roles["app"], serde=serde))
    Ledger.open(roles["approver"], policy, serde).submit(shop.sign(shop.ask(graph)))
    backend.resume_ready(graph)
    assert shop.paid == [400]


@sync
@new_and_upgraded
def test_an_approver_can_add_no_other_row(shop, backend, roles):
    request = request_id(shop.ask(shop.refund_graph()))
    [(seq,)] = backend.sql("SELECT max(seq) + 1 FROM evidence_rows")
    honest = {"thread": "t", "seq": seq, "kind": "refused", "time": "now", "node": "refund"}
    honest["request"] = request

    def adds(body=None, role="approver", **columns):
        row = honest | columns
        insert = "INSERT INTO evidence_rows VALUES (%s, %s, %s, %s, %s, %s, %s)"
        return may(roles[role], insert, [*row.values(), body or json.dumps(row)])

    kinds = [*docs.row_kinds(), "Receipt", "unheard-of"]
    assert {kind for kind in kinds if adds(kind=kind)} == FILING
    assert adds(kind="pass", role="app")
    assert not adds(request=None)
    assert not any(adds(seq=other) for other in (0, -1, seq + 1, 2**62))
    assert not adds(thread="another", seq=1)
    for field in honest:
        assert not adds(json.dumps(honest | {field: "pass"})), field
        assert not adds(json.dumps({key: honest[key] for key in honest if key != field})), field
    inside = json.dumps(honest)[1:-1]
    for twice in ('"kind":"pass"', '"\\u006bind":"pass"', '"request":"another"'):
        assert not adds(f"{{{twice},{inside}}}")
        assert not adds(f"{{{inside},{twice}}}")
    with pytest.raises(EvidenceError, match="row-level security"):
        Ledger.open(roles["approver"]).hold("t", reason="Mine.")


@sync
@new_and_upgraded
def test_an_approver_can_change_only_what_a_decision_changes_in_the_index(backend, roles):
    columns = backend.sql(
        "SELECT table_name, column_name FROM information_schema.columns "
        "WHERE table_schema = current_schema() "
        "AND table_name IN ('evidence_requests', 'evidence_threads')"
    )
    url = roles["approver"]
    allowed = {name for table, name in columns if may(url, f"UPDATE {table} SET {name} = {name}")}
    assert allowed == {"status", "verdict", "approvers", "decided", "expires"}
    for table in ("evidence_requests", "evidence_threads", "evidence_seals"):
        assert not may(url, f"INSERT INTO {table} SELECT * FROM {table}")
        assert not may(url, f"DELETE FROM {table}")


@sync
def test_an_approver_cannot_plant_a_value_under_the_digest_of_another(roles):
    salt = "5" * 32

    def adds(salt_given, body):
        insert = "INSERT INTO evidence_values VALUES ('t', %s, %s, %s)"
        return may(roles["approver"], insert, [salted(salt, '"zoë"'), salt_given, body])

    assert adds(salt, '"zoë"')
    assert not adds(salt, '"someone else"')
    assert not adds(salt + '"z', 'oë"')


@sync
@new_and_upgraded
def test_an_approver_cannot_plant_a_policy_under_the_digest_of_another(roles, policy):
    insert = "INSERT INTO evidence_policies VALUES (%s, %s)"
    assert not may(roles["approver"], insert, [policy.digest, "{}"])
    assert may(roles["approver"], insert, [policy.digest, policy.document])


@sync
def test_row_security_changes_no_query_plan(shop, backend, roles, policy, sent):
    graph = shop.refund_graph(saver=backend.open(policy, db=roles["app"]))
    approver = Ledger.open(roles["approver"], policy)
    payload = shop.ask(graph)
    approver.submit(shop.sign(*approver.pending()))
    backend.resume_ready(graph)
    approver.explain(request_id(payload))
    approver.log("t"), approver.state_at("t"), approver.threads(), approver.verify()
    queries = {
        driver._translated(sql.text): sql.params
        for sql in sent
        if re.match(r"(?s)\s*(SELECT|WITH).* evidence_(rows|values)", sql.text) and not sql.native
    }
    # Enough threads that reading a whole table would be the wrong plan.
    backend.sql(
        """INSERT INTO evidence_rows SELECT n, seq, kind, time, node, md5(request || n), body
            FROM evidence_rows, generate_series(1, 300) n;
        INSERT INTO evidence_values SELECT n, digest, salt, body
            FROM evidence_values, generate_series(1, 300) n;
        ANALYZE evidence_rows, evidence_values"""
    )

    def plans(url):
        with psycopg.connect(url) as conn:
            explained = (conn.execute(f"EXPLAIN (COSTS OFF) {q}", queries[q]) for q in queries)
            return ["\n".join(line for (line,) in plan) for plan in explained]

    unrestricted = plans(backend.db)
    assert sum("Index" in plan for plan in unrestricted) >= 10
    for role, url in roles.items():
        assert execute(url, "SELECT row_security_active('evidence_rows')") == [(True,)]
        assert plans(url) == unrestricted, role


@sync
def test_a_role_that_reads_can_dump_every_row(shop, backend, roles):
    shop.ask(shop.refund_graph())
    command = [need("pg_dump"), "--enable-row-security", "-t", "evidence_rows", roles["auditor"]]
    dump = subprocess.check_output(command, text=True)
    assert dump.count('"prev":') == len(list(backend.ledger.rows())) > 0


@sync
def test_the_roles_suffice_for_limits_and_corrections(shop, backend, roles, monkeypatch):
    monkeypatch.setattr("langgraph_evidence.requests.meter.MANY", 1)
    budget = (EDITABLE[0], EDITABLE[1] + '\nlimits = [{ sum = "amount", max = 500 }]')
    graph = shop.refund_graph(saver=(saver := backend.open(backend.policy, db=roles["app"])))
    backend.invoke(graph, {"amount": 40}, thread("before"))
    saver.policy = Policy.from_text(shop.change_policy(budget))
    approver, payload = Ledger.open(roles["approver"]), shop.ask(graph)
    with pytest.raises(ReceiptRefused, match="40 of 500"):
        approver.submit(shop.sign(payload, edit={"amount": 461}))
    approver.submit(shop.sign(payload, edit={"amount": 460}))
    backend.resume_ready(graph)
    assert (shop.paid, Ledger.open(roles["auditor"]).verify().ok) == ([40, 460], True)
    for table in ("measures", "shares", "totals"):
        assert not may(roles["app"], f"DELETE FROM evidence_{table}")


@sync
@pytest.mark.parametrize("script", [PAGE["sql roles"] + PAGE["sql enrolment"]], ids=["enrolment"])
def test_an_approver_opens_requests_to_enrol_and_no_others(shop, backend, roles, team):
    policy = Policy.from_text(team.text)
    graph = shop.refund_graph(saver=backend.open(policy, db=roles["app"]))
    payload = shop.ask(graph)
    team.ledger = Ledger.open(roles["approver"], policy)
    team.enrol()
    team.ledger.enrol("newcomer", team.other.public)
    shop.approve(graph, payload, team.new)
    team.revoke()
    team.enrol(key=team.other)
    assert (shop.paid, len(shop.rows("withdrawn", "~approvers"))) == ([400], 1)

    def opens(txn):
        yield from ()
        txn.append("request", None, uuid.uuid4().hex)

    with pytest.raises(EvidenceError, match="row-level security"):
        team.ledger._session.write("t", opens)
    for statement in (
        "UPDATE evidence_threads SET secret = '00' WHERE thread_id = 't'",
        "INSERT INTO evidence_threads (thread_id, secret) VALUES ('new', '00')",
        "INSERT INTO evidence_requests SELECT * FROM evidence_requests WHERE thread_id = 't'",
    ):
        assert not may(roles["approver"], statement)


@sync
def test_only_the_owner_archives_and_the_other_roles_go_on(shop, roles, tmp_path):
    shop.backend.invoke(shop.refund_graph(), {"amount": 20})
    out = tmp_path / "archive"
    for url in roles.values():
        with pytest.raises(EvidenceError, match="owns the tables"):
            Ledger.open(url).archive(out, before=timestamp())
    assert not out.exists()
    assert shop.ledger.archive(out, before=timestamp()).threads == ["t"]
    saver = shop.backend.open(shop.backend.policy, db=roles["app"])
    shop.backend.invoke(shop.refund_graph(saver=saver), {"amount": 30}, thread("next"))
    assert shop.paid == [20, 30]
    assert Ledger.open(roles["auditor"]).verify(archives=out).ok
