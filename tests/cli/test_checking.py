"""`verify`, `rebuild` and `schema`."""

import sqlite3
from contextlib import closing

from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from tests.support.backend import Backend, sql, thread
from tests.support.cli import run


def test_verify_says_whose_keys_it_trusted(app, keys, policy_file):
    run("sign", app.ask(), "--key", keys.lead, "--reason", "Fine.", "-y", "--db", app.db)
    alone = run("verify", "--db", app.db)
    assert (alone.code, "keys came from the log itself" in alone.out) == (0, True)
    held = run("verify", "t", "--db", app.db, "--policy", policy_file, "--json")
    assert (held.code, held.json["notes"], held.json["counts"]["signatures"]) == (0, [], 1)
    policy_file.write_text(policy_file.read_text().replace(keys.lead.public, keys.stranger.public))
    other = run("verify", "--db", app.db, "--policy", policy_file)
    assert (other.code, "problem: thread 't', row" in other.out) == (1, True)


def test_rebuild_asks_and_then_repairs_what_verify_found(any_app):
    any_app.ask()
    any_app.backend.sql("DELETE FROM checkpoints")
    assert run("rebuild", "--db", any_app.db).code == 2
    assert run("rebuild", "--db", any_app.db, typed="n\n").code == 1
    broken = run("verify", "--db", any_app.db, "--json")
    assert (broken.code, broken.json["problems"][0]["thread"]) == (1, "t")
    assert run("rebuild", "--db", any_app.db, "--yes").out.startswith("OK. Rebuilt 1 thread, ")
    assert run("verify", "--db", any_app.db).code == 0
    assert any_app.backend.get_state(any_app.graph).values["action"] == {"amount": 400}


def test_the_printed_schema_makes_a_log_that_records(db, policy):
    kind = "postgres" if "://" in db else "sqlite"
    script = run("schema", kind).out
    if kind == "sqlite":
        with closing(sqlite3.connect(db)) as connection:
            connection.executescript(script)
    else:
        import psycopg

        with psycopg.connect(db, autocommit=True) as connection:
            connection.execute(script)
    [(log,)] = sql(db, "SELECT log FROM evidence_meta")
    assert log in script
    with Backend(kind, db, policy) as backend:
        backend.invoke(backend.chain(dict, step), {"n": 1})
    assert run("verify", "--db", db, "--json").json["counts"]["threads"] == 1


async def step(state):
    return state


def test_an_encrypted_log_is_read_with_langgraphs_own_variable(sqlite_path, monkeypatch):
    from langgraph_evidence.checkpoint.sqlite import EvidenceSqliteSaver

    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16)
    with (
        closing(sqlite3.connect(sqlite_path, check_same_thread=False)) as connection,
        Backend("sqlite", sqlite_path) as backend,
    ):
        graph = backend.chain(dict, step, saver=EvidenceSqliteSaver(connection, serde=serde))
        graph.invoke({"n": 1}, thread())
    assert "no key was given" in run("verify", "--db", sqlite_path).out
    monkeypatch.setenv("LANGGRAPH_AES_KEY", "k" * 16)
    assert run("verify", "--db", sqlite_path, "--json").json["counts"]["checkpoints"] == 3
    monkeypatch.setenv("LANGGRAPH_AES_KEY", "short")
    assert "cannot use LANGGRAPH_AES_KEY" in run("verify", "--db", sqlite_path).err


def test_a_stray_encryption_key_does_not_lock_a_plain_application_out(app, keys, monkeypatch):
    request = app.ask()
    with monkeypatch.context() as patch:
        patch.setenv("LANGGRAPH_AES_KEY", "k" * 16)
        run("rebuild", "--db", app.db, "--yes")
        run("sign", request, "--key", keys.lead, "--reason", "Fine.", "-y", "--db", app.db)
    assert app.backend.get_state(app.graph).values["action"] == {"amount": 400}
    assert "encrypted" not in run("verify", "--db", app.db).out
