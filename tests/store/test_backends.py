"""What holds for every backend."""

import subprocess
import sys

WITHOUT_PSYCOPG = """
import sys
sys.modules["psycopg"] = sys.modules["psycopg_pool"] = None

from langgraph_evidence import EvidenceError
from langgraph_evidence.store import schema
from langgraph_evidence.store.backends import BACKENDS
from langgraph_evidence.store.session import Session

assert all(schema.statements(name) for name in BACKENDS)
try:
    Session.open("postgresql://", None, None)
except EvidenceError as error:
    print(error)
"""


def test_only_opening_postgres_needs_psycopg():
    said = subprocess.check_output([sys.executable, "-c", WITHOUT_PSYCOPG], text=True)
    assert said == "Postgres needs the extra langgraph-evidence[postgres]\n"
