"""A SQLite file in a folder that its reader cannot write to, such as an auditor's copy."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from langgraph_evidence import EvidenceError
from langgraph_evidence.store.backends import sqlite_file
from tests.privacy.test_erase_threads import chat

pytestmark = pytest.mark.parametrize("kind", ["sqlite"])
READER = """
import json, os, sys
from langgraph_evidence import EvidenceError, Ledger

def outcome(path):
    try:
        ledger = Ledger.open(path)
    except EvidenceError as error:
        return str(error)
    said = [ledger.verify().ok, [each["thread"] for each in ledger.threads()]]
    for write in (ledger.hold, ledger.erase):
        try:
            write(thread="old", reason="Asked.")
        except EvidenceError as error:
            said.append(str(error).replace(path, "FILE"))
    return said

outcome(sys.argv[1])  # Imports all that is needed, while Python's own files can be read.
if os.getuid() == 0:  # Permissions do not apply to root.
    os.setgroups([]), os.setgid(65534), os.setuid(65534)
print(json.dumps([outcome(path) for path in sys.argv[2:]]))
"""
REFUSED = "cannot write to FILE: the file or its folder is read-only; nothing was changed"


def test_it_is_read_with_all_that_its_wal_holds_and_never_written(backend):
    chat(backend, "old")
    backend.sql("PRAGMA wal_checkpoint(TRUNCATE)")
    chat(backend, "only in the wal")
    copies = [([], 0o444), ([], 0o666), (["-wal"], 0o444), (["-wal"], 0o666)]
    copies += [(["-wal", "-shm"], 0o444), (["-wal"], 0o444)]
    with tempfile.TemporaryDirectory() as home:  # Another user cannot reach pytest's folders.
        files = []
        for number, (beside, mode) in enumerate(copies):
            files.append(file := Path(home, f"{number}.db"))
            for suffix in ("", *beside):  # Not from this process, which would lose its locks.
                subprocess.run([shutil.which("cp"), backend.db + suffix, f"{file}{suffix}"])
                os.chmod(f"{file}{suffix}", mode)
        before = {path: path.read_bytes() for path in Path(home).iterdir()}
        os.chmod(unreadable := f"{files[-1]}-wal", 0)
        os.chmod(home, 0o555)
        said = subprocess.check_output([sys.executable, "-c", READER, backend.db, *files])
        os.chmod(unreadable, 0o444)
        assert {path: path.read_bytes() for path in Path(home).iterdir()} == before
    *read, refused = json.loads(said)
    assert read[:2] == [[True, ["old"], REFUSED, REFUSED]] * 2
    assert read[2:] == [[True, ["old", "only in the wal"], REFUSED, REFUSED]] * 3
    assert "cannot read" in refused


def test_a_file_that_holds_half_a_transaction_is_not_read(backend, tmp_path):
    chat(backend, "old")
    backend.sql(f"VACUUM INTO '{(live := tmp_path / 'live.db')}'")
    with tempfile.TemporaryDirectory() as home, closing(sqlite3.connect(live)) as writer:
        writer.executescript(
            "PRAGMA journal_mode = DELETE; PRAGMA cache_size = 1; BEGIN;"
            "UPDATE checkpoints SET metadata = zeroblob(100000)"
        )
        for suffix in ("", "-journal"):
            os.chmod(shutil.copy(f"{live}{suffix}", home), 0o444)
        os.chmod(home, 0o555)
        command = [sys.executable, "-c", READER, backend.db, Path(home, live.name)]
        [said] = json.loads(subprocess.check_output(command))
    assert "half a transaction" in said


def test_a_read_without_locks_does_not_count_if_the_file_changed_meanwhile(backend, tmp_path):
    backend.sql(f"VACUUM INTO '{(copy := tmp_path / 'copy.db')}'")
    with pytest.raises(EvidenceError, match="changed while it was read"):  # noqa: SIM117
        with sqlite_file._without_locks(copy):
            os.utime(copy, (0, 0))
