"""A SQLite file whose indexes were altered or dropped, while its tables were left alone."""

import sqlite3
from contextlib import closing

import pytest

from langgraph_evidence import EvidenceError, Ledger
from langgraph_evidence.store import schema

pytestmark = pytest.mark.parametrize("kind", ["sqlite"])
INDEX = "evidence_rows_request"


def alter(shop, script):
    with closing(sqlite3.connect(shop.backend.db)) as conn:
        conn.executescript(script)


@pytest.mark.parametrize(
    ("columns", "rows"),
    [
        ("request, body", "replace(body, '\"reject\"', '\"approve\"') FROM evidence_rows"),
        ("request", "body FROM evidence_rows WHERE kind != 'receipt'"),
    ],
    ids=["with other bodies", "without a row"],
)
def test_an_index_that_differs_from_its_table_is_a_problem(damaged_shop, columns, rows):
    shop, graph = damaged_shop, damaged_shop.refund_graph()
    shop.backend.resume(graph, shop.sign(shop.ask(graph), verdict="reject"))
    assert shop.ledger.verify().problems == []
    alter(
        shop,
        f"""CREATE TABLE x (thread_id, seq, request, body, PRIMARY KEY (thread_id, seq))
            WITHOUT ROWID;
        INSERT INTO x SELECT thread_id, seq, request, {rows};
        DROP INDEX {INDEX};
        CREATE INDEX {INDEX} ON x ({columns});
        PRAGMA writable_schema = ON;
        UPDATE sqlite_master SET tbl_name = 'evidence_rows',
            sql = replace(sql, 'ON x', 'ON evidence_rows') WHERE name = '{INDEX}';
        UPDATE sqlite_master SET type = 'TABLE' WHERE name = 'evidence_rows';
        CREATE TABLE pragma_integrity_check (integrity_check)""",
    )
    [problem] = Ledger.open(shop.backend.db).verify().problems
    assert problem.message.startswith("the database file is damaged")
    assert INDEX in problem.message


def test_a_thread_whose_id_is_a_number_does_not_escape(damaged_shop):
    damaged_shop.ask(damaged_shop.refund_graph())
    alter(
        damaged_shop,
        """PRAGMA writable_schema = ON;
        UPDATE sqlite_master SET sql = replace(sql, 'thread_id TEXT', 'thread_id INTEGER')
            WHERE name = 'evidence_rows'""",
    )
    alter(damaged_shop, "INSERT INTO evidence_rows VALUES (7, 1, 'pass', '', NULL, NULL, '{}')")
    assert "is not defined as" in str(Ledger.open(damaged_shop.backend.db).verify().problems)
    alter(
        damaged_shop,
        """PRAGMA writable_schema = ON;
        UPDATE sqlite_master SET sql = replace(sql, 'thread_id INTEGER', 'thread_id TEXT')""",
    )
    assert "is damaged" in str(Ledger.open(damaged_shop.backend.db).verify().problems)


@pytest.mark.parametrize(
    "script",
    [
        "UPDATE sqlite_master SET name = name || char(0) WHERE name = 'evidence_rows'",
        "UPDATE sqlite_master SET sql = replace(sql, 'seal TEXT NOT ', 'seal TEXT\xa0NOT\xa0')",
        f"DROP INDEX {INDEX}; CREATE INDEX {INDEX} ON evidence_rows (request, body COLLATE NOCASE)",
    ],
)
def test_a_part_that_is_defined_otherwise_is_a_problem(damaged_shop, script):
    alter(damaged_shop, f"PRAGMA writable_schema = ON; {script}")
    assert "is not defined as" in str(Ledger.open(damaged_shop.backend.db).verify().problems)
    damaged_shop.backend.saver.conn.execute("PRAGMA writable_schema = RESET")


def test_a_dump_that_was_restored_with_other_line_ends_verifies(shop, tmp_path):
    shop.ask(shop.refund_graph())
    with closing(sqlite3.connect(tmp_path / "copy.db")) as copy:
        for statement in shop.backend.saver.conn.iterdump():
            is_ddl = statement.startswith("CREATE")
            copy.execute(statement.replace("\n", "\r\n") if is_ddl else statement)
    assert Ledger.open(tmp_path / "copy.db").verify().ok


def test_a_log_without_its_copies_of_the_seals_still_verifies(shop):
    shop.ask(shop.refund_graph())
    alter(shop, "DROP TABLE evidence_seals")
    assert Ledger.open(shop.backend.db).verify().ok


def test_a_dropped_index_stops_a_gate_until_it_is_created_as_the_error_says(shop):
    graph = shop.refund_graph()
    alter(shop, "DROP INDEX evidence_rows_kind")
    with pytest.raises(EvidenceError, match=r"no such index: evidence_rows_kind; .* schema sqlite"):
        shop.ask(graph)
    alter(shop, *(each for each in schema.statements("sqlite") if "evidence_rows_kind" in each))
    shop.approve(graph, shop.ask(graph))
    assert len(shop.paid) == 1
