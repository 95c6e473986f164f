import shutil
import sys
from types import SimpleNamespace

import pytest

from langgraph_evidence.ledger.export import verify as verifier
from tests.support.backend import Backend
from tests.support.exports import Desk
from tests.support.records import Record


@pytest.fixture
def desk(sqlite_path, policy, keys):
    with Backend("sqlite", sqlite_path, policy) as backend:
        yield Desk(backend, keys)


@pytest.fixture
def any_desk(db, policy, keys):
    with Backend("postgres" if "://" in db else "sqlite", db, policy) as backend:
        yield Desk(backend, keys)


@pytest.fixture(scope="session")
def filled(tmp_path_factory, policy, keys):
    """A sealed log and its export, both only to be read."""
    home = tmp_path_factory.mktemp("filled")
    with Backend("sqlite", str(home / "app.db"), policy) as backend:
        ledger = Desk(backend, keys).fill().ledger
        ledger.seal(keys.stranger, home / "seal")
        ledger.export(home / "export")
        yield SimpleNamespace(
            ledger=ledger, db=backend.db, seal=home / "seal", export=home / "export"
        )


@pytest.fixture
def folder(filled, tmp_path):
    """A copy of that export."""
    return shutil.copytree(filled.export, tmp_path / "copy")


@pytest.fixture
def record(desk, keys, tmp_path):
    return Record(desk.backend, keys, tmp_path)


@pytest.fixture
def main(monkeypatch, capsys):
    def main(*arguments):
        monkeypatch.setattr(sys, "argv", ["verify.py", *map(str, arguments)])
        try:
            code = verifier.main()
        except SystemExit as stopped:
            code = stopped.code
        return code, "".join(capsys.readouterr())

    return main
