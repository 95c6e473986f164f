"""Fixtures for every test.

keys            `.lead`, `.lead_spare` (both finance-lead), `.deputy` (finance-deputy), `.support`
                (support-lead), `.stranger` (not enrolled). Each is path-like, with `.path` and
                `.public`. `keys.policy_text(rules)` is a policy that enrols them.
policy          a `Policy`, and `policy_file` its path. `refund` acts up to 50, halts for finance
                above, and needs two people from 10,000; `pay*` halts; `notify` is for review.
make_policy     `make_policy(text)` -> `Policy`.
db              runs the test twice: on a SQLite path and on a Postgres URL, both empty, both `str`.
                `sqlite_path` and `postgres_url` (a fresh schema) give just one of them.
postgres_server the URL of this worker's server: LANGGRAPH_EVIDENCE_TEST_POSTGRES, or a throwaway
                cluster. To stop or restart a server, make your own `support.postgres.Cluster`.
backend         runs the test on each of the four savers, set up, with `policy`. To choose:
                `@pytest.mark.parametrize("kind", ["sqlite"])`. To set the mode of every run:
                `@pytest.mark.parametrize("durability", ["sync", "async", "exit"])`.
                With `history` as "log", all content is read from the log, however small.
                On Postgres its tables are an earlier test's, emptied (`support/schemas.py`).
shop            a `support.shop.Shop` on `backend`, whose log must verify when the test ends.
desk            a `support.exports.Desk` on SQLite; `any_desk` on both databases.
filled          a sealed log and its export, only to be read. `folder` is a copy of that export.
record          a `support.records.Record`: rows that a test writes and signs itself.

A test of `backend` is a plain function, and its nodes are `async def` (see `support/backend.py`):

    def test_a_signed_refund_is_paid(backend, keys):
        async def refund(state):
            decision = await backend.gate({"amount": state["amount"]})
            return {"paid": decision.approved}

        graph = backend.chain(State, refund)     # or builder.add_node(backend.node(refund))
        [payload] = payloads(backend.invoke(graph, {"amount": 400}, thread("t")))
        assert backend.resume(graph, sign(payload, keys.lead, reason="Fine."))["paid"]
        assert backend.ledger.verify().ok

`backend.call(graph, "stream", ...)` calls any method or its async twin, `backend.open(policy)`
gives another saver on `backend.db`, and `backend.sql(text)` goes behind the saver's back.

`support.programs.need("ssh-keygen")` gives a program's path or skips; with `--require-programs`
it fails instead. `support.programs.vectors("rfc8785")` finds public vectors or skips.
"""

import gc
import itertools
import os
import shutil
import tempfile
from contextlib import ExitStack
from datetime import datetime, timedelta
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from langgraph_evidence.record import canonical, pointers
from langgraph_evidence.store import lease
from tests.support import late_saves, matrix, programs
from tests.support.backend import HISTORY, SAVERS, Backend
from tests.support.enrolment import Team
from tests.support.exports import Desk
from tests.support.keys import Keys
from tests.support.postgres import Cluster, fresh_schema
from tests.support.records import Record
from tests.support.schemas import Schemas
from tests.support.shop import Effects, Shop

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# A developer's own settings must not send test runs anywhere, or point them at real data.
os.environ["LANGSMITH_TRACING"] = os.environ["LANGSMITH_TRACING_V2"] = "false"
os.environ.pop("LANGGRAPH_EVIDENCE_DB", None)
# Or each process that a test starts would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

GIVEN_SERVER = os.environ.get("LANGGRAPH_EVIDENCE_TEST_POSTGRES")


def pytest_addoption(parser):
    parser.addoption("--all-modes", action="store_true", help="every test on all its savers")
    parser.addoption("--late-saves", action="store_true", help="delay some saves at random")
    parser.addoption(
        "--require-programs",
        action="store_true",
        help="fail, instead of skipping, a test whose program is not installed",
    )


def pytest_configure(config):
    programs.required = config.getoption("--require-programs")
    if config.getoption("--late-saves"):
        late_saves.install()
    for mark in (matrix.all_modes_only, matrix.one_case_on_other_savers):
        config.addinivalue_line("markers", f"{mark.name}: see tests/support/matrix.py")
    if config.getoption("dist", None) == "load":  # Not in addopts: tests/mutation has no xdist.
        config.option.dist = "worksteal"
    # No test cuts the power, so none need wait for a disk. TMPDIR chooses another place.
    if "TMPDIR" not in os.environ and _is_roomy("/dev/shm"):
        tempfile.tempdir = "/dev/shm"


def _is_roomy(place):
    if not os.access(place, os.W_OK):
        return False
    disk = os.statvfs(place)
    return disk.f_bavail * disk.f_frsize > 4 * 2**30 and not disk.f_flag & os.ST_NOEXEC


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported stays to the end. Each full collection would spend half a second on it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all-modes"):
        items[:] = matrix.usual(items)


@pytest.fixture(scope="session")
def keys(tmp_path_factory):
    return Keys(tmp_path_factory.mktemp("keys"))


@pytest.fixture(scope="session")
def make_policy(tmp_path_factory):
    from langgraph_evidence import Policy

    directory, numbers = tmp_path_factory.mktemp("policies"), itertools.count()

    def make(text):
        path = directory / f"policy-{next(numbers)}.toml"
        path.write_text(text, encoding="utf-8")
        return Policy.from_file(path)

    return make


@pytest.fixture(scope="session")
def policy(keys, make_policy):
    return make_policy(keys.policy_text())


@pytest.fixture
def policy_file(keys, tmp_path):
    path = tmp_path / "policy.toml"
    path.write_text(keys.policy_text(), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def postgres_server():
    with ExitStack() as stack:
        yield GIVEN_SERVER or stack.enter_context(Cluster()).url


@pytest.fixture(scope="session")
def _schemas(postgres_server):
    with Schemas(postgres_server) as schemas:
        yield schemas


@pytest.fixture
def _postgres_log(_schemas):
    with _schemas.borrow() as url:
        yield url


@pytest.fixture
def postgres_url(postgres_server):
    with fresh_schema(postgres_server) as url:
        yield url


@pytest.fixture
def sqlite_path(tmp_path):
    return str(tmp_path / "app.db")


@pytest.fixture(params=["sqlite", "postgres"])
def db(request):
    return request.getfixturevalue("postgres_url" if request.param == "postgres" else "sqlite_path")


@pytest.fixture(params=SAVERS)
def kind(request):
    return request.param


@pytest.fixture
def durability():
    return None


@pytest.fixture
def history():
    return None


@pytest.fixture
def backend(request, kind, policy, durability, history, monkeypatch):
    if history:
        monkeypatch.setenv(HISTORY, history)
        monkeypatch.setattr(pointers, "LARGE", 0)
    # On a developer's own server we may not be the superuser that `Schemas` needs.
    on_postgres = "postgres_url" if GIVEN_SERVER else "_postgres_log"
    db = request.getfixturevalue(on_postgres if kind.endswith("postgres") else "sqlite_path")
    is_set_up = kind.endswith("postgres") and not GIVEN_SERVER
    with Backend(kind, db, policy, durability, setup=not is_set_up) as opened:
        yield opened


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
def shop(backend, keys, tmp_path):
    held = set(lease._held)
    yield (shop := Shop(backend, keys, Effects(tmp_path / "effects")))
    if shop.policy_changed:  # The last policy alone would disown the keys of the earlier ones.
        backend.saver.policy = None
    kept = {token for token, one in lease._held.copy().items() if one._abandoned is None}
    assert kept <= held, "a run ended, and its lease is still being renewed"
    report = backend.ledger.verify()
    assert report.ok, report.problems


@pytest.fixture
def damaged_shop(backend, keys, tmp_path):
    """For a test that tampers with the log, which must then fail to verify."""
    yield Shop(backend, keys, Effects(tmp_path / "effects"))
    assert not backend.ledger.verify().ok


@pytest.fixture
def team(shop, tmp_path):
    return Team(shop, tmp_path)


@pytest.fixture
def let_pass(monkeypatch):
    """`let_pass(hours=2)` sets the package's clock ahead."""

    def shift(**span):
        class Later(datetime):
            @classmethod
            def now(cls, tz=None):
                return datetime.now(tz) + timedelta(**span)

        monkeypatch.setattr(canonical, "datetime", Later)

    return shift
