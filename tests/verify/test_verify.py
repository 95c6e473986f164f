import json
from typing import TypedDict

import pytest

from langgraph_evidence import EvidenceError, Ledger, Policy, sign
from langgraph_evidence.approval.case import Entry
from langgraph_evidence.record.canonical import canonical, sha256
from tests.support.backend import payloads, thread
from tests.support.graphs import chat_graph, drop_triggers, stock_content

pytestmark = pytest.mark.parametrize("kind", ["sqlite", "postgres"])


class Order(TypedDict, total=False):
    amount: int
    lines: list
    paid: bool


@pytest.fixture
def paid(backend, keys):
    """A signed refund, paid, in a database whose triggers are gone. Gives the rows."""

    async def refund(state):
        return {"paid": bool(await backend.gate({"amount": state["amount"]}))}

    graph = backend.chain(Order, refund)
    given = {"amount": 400, "lines": ["x" * 300]}
    [payload] = payloads(backend.invoke(graph, given, thread(actor="clerk"), durability="sync"))
    backend.resume(graph, sign(payload, keys.lead, reason="Fine."), durability="sync")
    drop_triggers(backend)
    assert backend.ledger.verify().problems == []
    return list(backend.ledger.rows("t"))


def quoted(text):
    return "'" + text.replace("'", "''") + "'"


def only_problem(ledger):
    [problem] = ledger.verify().problems
    return problem.seq, problem.message


def rewrite(backend, rows, change):
    """Replace the thread by a well-formed chain of `change(fields of each row)`."""
    backend.sql("DELETE FROM evidence_rows")
    prev, lines = "0" * 64, []
    for seq, fields in enumerate(change([json.loads(row.body) for row in rows]), 1):
        body = canonical({**fields, "seq": seq, "prev": prev})
        columns = [fields.get(name) for name in ("kind", "time", "node", "request")]
        texts = ["NULL" if text is None else quoted(text) for text in (*columns, body)]
        lines.append(f"('t', {seq}, {', '.join(texts)})")
        prev = sha256(body)
    backend.sql(f"INSERT INTO evidence_rows VALUES {', '.join(lines)}")


def test_a_changed_row_is_named(backend, paid):
    for row in paid[:-1]:
        where = f"WHERE seq = {row.seq}"
        for body in (row.body.replace('"v":1', '"v":1,"x":1'), row.body[:-5], "[]"):
            backend.sql(f"UPDATE evidence_rows SET body = {quoted(body)} {where}")
            assert only_problem(backend.ledger)[0] == row.seq
        backend.sql(f"UPDATE evidence_rows SET body = {quoted(row.body)} {where}")
    backend.sql("UPDATE evidence_rows SET kind = 'other' WHERE seq = 3")
    assert only_problem(backend.ledger) == (
        3,
        "its kind, time, node or request column differs from its body",
    )


def test_a_removed_row_is_named(backend, paid):
    backend.sql("DELETE FROM evidence_rows WHERE seq = 4")
    assert only_problem(backend.ledger) == (4, "row 4 is missing; the next one is 5")
    backend.sql("DELETE FROM evidence_rows")
    assert only_problem(backend.ledger) == (1, "every row of the thread is missing")


def test_a_cut_tail_shows_against_the_stock_tables(backend, paid):
    backend.sql(f"DELETE FROM evidence_rows WHERE seq >= {paid[-2].seq}")
    assert "the log has not" in only_problem(backend.ledger)[1]


def test_a_changed_or_missing_value_is_named_with_its_first_row(backend, paid):
    request = next(row.seq for row in paid if row.kind == "request")
    amount = """'[["action","amount"],400]'"""
    backend.sql(
        f"UPDATE evidence_values SET body = replace(body, '400', '40') WHERE body = {amount}"
    )
    seq, message = only_problem(backend.ledger)
    assert (seq, message.endswith("was changed")) == (request, True)
    backend.sql(f"""DELETE FROM evidence_values WHERE body = '"{"x" * 300}"'""")
    seq, message = only_problem(backend.ledger)
    assert (seq, message.endswith("is missing, and no erasure lists it")) == (2, True)


def test_edits_to_the_stock_tables_are_found_and_undone(backend, paid):
    good = stock_content(backend)
    writes = "checkpoint_writes" if backend.is_postgres else "writes"
    edits = [
        "UPDATE checkpoints SET parent_checkpoint_id = 'x'",
        "UPDATE checkpoints SET metadata = '{}'",
        "UPDATE checkpoints SET checkpoint = (SELECT checkpoint FROM checkpoints LIMIT 1)",
        "UPDATE checkpoints SET checkpoint_id = 'z' || checkpoint_id",
        "DELETE FROM checkpoints",
        f"UPDATE {writes} SET channel = 'amount' WHERE channel = 'paid'",
        f"UPDATE {writes} SET type = 'null'",
        f"DELETE FROM {writes} WHERE channel = 'paid'",
    ]
    if backend.is_postgres:
        edits += [
            "UPDATE checkpoints "
            "SET checkpoint = jsonb_set(checkpoint, '{channel_values,paid}', '1')",
            "UPDATE checkpoint_blobs SET blob = '\\x90'",
            "DELETE FROM checkpoint_blobs WHERE channel = 'lines'",
            "INSERT INTO checkpoint_blobs SELECT DISTINCT 't', '', 'paid', checkpoint->"
            "'channel_versions'->>'paid', 'msgpack', '\\xc2'::bytea FROM checkpoints "
            "WHERE checkpoint->'channel_versions'->>'paid' IS NOT NULL",
        ]
    for edit in [*edits, "UPDATE evidence_requests SET status = 'waiting'"]:
        backend.sql(edit)
        assert not backend.ledger.verify(), edit
        assert backend.ledger.rebuild().ok
        assert stock_content(backend) == good, edit
        assert backend.ledger.verify().ok


def test_a_broken_log_is_not_used_to_rebuild(backend, paid):
    good = stock_content(backend)
    backend.sql("DELETE FROM evidence_rows WHERE seq = 4")
    assert "not rebuilt" in backend.ledger.rebuild().problems[0].message
    assert stock_content(backend) == good


def test_a_damaged_secret_keeps_no_other_thread_from_being_rebuilt(backend, paid):
    backend.invoke(chat_graph(backend.saver), {"messages": ["hello"]}, thread("u"))
    backend.sql("UPDATE evidence_threads SET secret = 'zz' WHERE thread_id = 't'")
    report = backend.ledger.rebuild()
    assert (report.counts["threads"], [p.thread for p in report.problems]) == (1, ["t"])
    assert "secret" in report.problems[0].message


def without(*kinds):
    return lambda rows: [row for row in rows if row["kind"] not in kinds]


def edited(kind, change):
    return lambda rows: [{**row, **change(row)} if row["kind"] == kind else row for row in rows]


def paid_twice(rows):
    return [*rows, {**next(row for row in rows if row["kind"] == "pass"), "attempt": 2}]


FORGERIES = [
    (without("receipt", "decision"), "without the signatures"),
    (without("receipt"), "do not come to this decision"),
    (without("run"), "another history"),
    (paid_twice, "used twice"),
    (edited("receipt", lambda row: {"approver": "finance-deputy"}), "is not finance-deputy's"),
    (
        edited("receipt", lambda row: {"statement": {**row["statement"], "verdict": "reject"}}),
        "bad_signature",
    ),
    (edited("request", lambda row: {"fields": row["fields"][1:]}), "do not give its digest"),
]


def test_a_rewritten_chain_cannot_forge_an_approval(backend, paid):
    for change, message in FORGERIES:
        rewrite(backend, paid, change)
        assert message in only_problem(backend.ledger)[1]
    rewrite(backend, paid, list)
    assert backend.ledger.verify().ok


def test_only_the_given_policys_keys_are_trusted(backend, paid, keys):
    assert "came from the log itself" in Ledger.open(backend.db).verify().notes[0]
    report = Ledger.open(backend.db, backend.policy).verify()
    assert (report.ok, report.notes) == (True, [])
    other = Policy.from_text(keys.policy_text().replace(keys.lead.public, keys.stranger.public))
    seq, message = only_problem(Ledger.open(backend.db, other))
    assert seq == next(row.seq for row in paid if row.kind == "receipt")
    assert "does not give this key to finance-lead" in message


def test_a_changed_policy_is_found(backend, paid):
    backend.sql("UPDATE evidence_policies SET body = replace(body, 'finance', 'anyone')")
    assert "was changed" in only_problem(backend.ledger)[1]


def test_a_mistyped_thread_or_path_is_an_error_and_creates_nothing(backend, paid, tmp_path):
    with pytest.raises(EvidenceError, match="no thread 'tt'"):
        backend.ledger.verify("tt")
    with pytest.raises(EvidenceError, match="no database"):
        Ledger.open(tmp_path / "typo.db")
    assert not (tmp_path / "typo.db").exists()


def test_an_edit_of_any_derived_column_is_found_and_undone(backend, paid):
    edits = [
        f"UPDATE evidence_requests SET {column} = '1'"
        for column in (*Entry._fields, "fingerprint")
        if column != "thread_id"
    ]
    edits += ["UPDATE evidence_threads SET askers = NULL", "DELETE FROM evidence_requests"]
    for edit in edits:
        backend.sql(edit)
        assert "differs from the rows; run rebuild" in only_problem(backend.ledger)[1], edit
        assert backend.ledger.rebuild().ok
        assert backend.ledger.verify().ok, edit
    backend.sql("UPDATE evidence_requests SET thread_id = 'u'")
    assert [problem.thread for problem in backend.ledger.verify().problems] == ["t", "u"]
