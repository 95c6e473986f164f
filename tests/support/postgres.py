"""A throwaway Postgres cluster on loopback, and a fresh schema on any server."""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from tests.support.programs import need

SETTINGS = """
listen_addresses = '127.0.0.1'
unix_socket_directories = ''
fsync = off
full_page_writes = off
autovacuum = off
jit = off
shared_buffers = 32MB
"""
# Waits for a line, or for the end of its input, which comes when the cluster's owner is killed.
CLEAN_UP = 'read line; "$0" stop --wait --mode immediate -D "$1/data"; rm -r "$1"'


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Cluster:
    """`with Cluster() as cluster:` serves `cluster.url`, and leaves nothing, even if killed.

    Keyword arguments are server settings, such as `max_connections=20`.
    """

    def __init__(self, **settings):
        self.initdb, self.pg_ctl = need("initdb"), need("pg_ctl")
        self.settings = settings
        self.port = free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        # The server refuses to run as root.
        self.user = "postgres" if os.geteuid() == 0 else None

    def __enter__(self):
        # Not under pytest's tmp_path, which only its owner may enter.
        self.directory = Path(tempfile.mkdtemp(prefix="evidence-postgres-"))
        self.data = self.directory / "data"
        self.log = self.directory / "log"
        if self.user:
            shutil.chown(self.directory, self.user)
        self._cleaner = subprocess.Popen(
            ["sh", "-c", CLEAN_UP, self.pg_ctl, self.directory],
            user=self.user,
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # So that it outlives a signal to the whole process group.
        )
        try:
            self._run(self.initdb, "-Upostgres", "-Atrust", "-EUTF8", "--locale=C", "--no-sync")
            extra = {"port": self.port, **self.settings}
            with (self.data / "postgresql.conf").open("a") as file:
                file.write(SETTINGS + "".join(f"{key} = '{extra[key]}'\n" for key in extra))
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        self._cleaner.communicate(b"\n", timeout=120)
        assert not self.directory.exists(), f"{self.directory} could not be removed"

    def start(self):
        self._run(self.pg_ctl, "start", "--wait", "--log", self.log)

    def stop(self, mode="immediate"):
        """`immediate` is a crash, with recovery at the next start; `fast` is a clean stop."""
        self._run(self.pg_ctl, "stop", "--wait", "--mode", mode)

    def restart(self, mode="immediate"):
        self.stop(mode)
        self.start()

    def _run(self, *command):
        done = subprocess.run(
            [*command, "-D", self.data],
            user=self.user,
            cwd=self.directory,
            capture_output=True,
            text=True,
            timeout=120,
        )
        if done.returncode:
            log = self.log.read_text()[-2000:] if self.log.exists() else ""
            raise RuntimeError(f"{command[0]} failed:\n{done.stdout}{done.stderr}{log}")


@contextmanager
def fresh_schema(server):
    """A URL whose `search_path` is a new, empty schema. Far cheaper than a new database."""
    name = f"test_{uuid.uuid4().hex}"
    execute(server, f"CREATE SCHEMA {name}")
    try:
        yield in_schema(server, name)
    finally:
        execute(server, f"SET lock_timeout = '20s'; DROP SCHEMA {name} CASCADE")


def in_schema(server, name):
    return f"{server}{'&' if '?' in server else '?'}options={quote(f'-csearch_path={name}')}"


def execute(url, statement, parameters=None):
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, parameters)
        return cursor.fetchall() if cursor.description else []
