"""Databases that stand for what users have stored, in `tests/format_N/stored`."""

import re
import shutil
import sqlite3
import subprocess
from contextlib import closing

from tests.support import postgres
from tests.support.programs import need


def create(out, server, schema):
    """An empty database of each kind, to fill and then to `keep`."""
    postgres.execute(server, f"CREATE SCHEMA {schema}")
    return {
        "sqlite": str(out / "sqlite.db"),
        "postgres": f"{server}?options=-csearch_path%3D{schema}",
    }


def keep(out, server, schema):
    with closing(sqlite3.connect(out / "sqlite.db")) as conn:
        conn.execute("VACUUM")
    options = [f"--schema={schema}", "--inserts", "--no-owner", "--no-privileges"]
    dump = subprocess.check_output([need("pg_dump"), *options, server], text=True)
    (out / "postgres.sql").write_text(re.sub(r"(?m)^\\(un)?restrict .*\n", "", dump))


def restore(request, folder):
    """A copy of the database of the kind `request.param`."""
    if request.param == "sqlite":
        return str(shutil.copy(folder / "sqlite.db", request.getfixturevalue("tmp_path")))
    db, stored_as = request.getfixturevalue("postgres_url"), folder.parent.name
    [(schema,)] = postgres.execute(db, "SELECT current_schema()")
    dump = (folder / "postgres.sql").read_text(encoding="utf-8")
    postgres.execute(db, dump.replace(f"CREATE SCHEMA {stored_as};", "").replace(stored_as, schema))
    return db
