"""One backend for each database. None needs its driver's package until it opens a database."""

from langgraph_evidence.store.backend import Backend
from langgraph_evidence.store.backends.postgres import POSTGRES
from langgraph_evidence.store.backends.sqlite import SQLITE

BACKENDS: dict[str, Backend] = {backend.name: backend for backend in (POSTGRES, SQLITE)}
