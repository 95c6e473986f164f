"""Release 0.1.0 itself, from git's history: an upgrade from it, and a rollback to it."""

import json
import os
import subprocess
import sys
from functools import partial

import pytest

from langgraph_evidence import ReceiptRefused
from tests.format_1 import worker
from tests.format_1.app import build
from tests.support.backend import Backend, sql, thread
from tests.support.matrix import one_case_on_other_savers
from tests.support.programs import REPOSITORY, need

RELEASE = "a686b66"
SURFACE = "tests/public_surface.txt"


class OldError(Exception):
    """What the old release raised."""


class OldWorker:
    """A `worker.Worker` in a process that runs the old release."""

    def __init__(self, process):
        self._process = process

    def __getattr__(self, name):
        return partial(self._call, name)

    def _call(self, *call):
        print(json.dumps(call), file=self._process.stdin, flush=True)
        answer = json.loads(self._process.stdout.readline())
        if "error" in answer:
            raise OldError(answer["error"])
        return answer["result"]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    home = tmp_path_factory.mktemp("release")
    command = [need("git"), "archive", RELEASE, "langgraph_evidence", "tests"]
    archive = subprocess.run(command, cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy of the repository lacks commit {RELEASE}")
    subprocess.run([need("tar"), "x"], cwd=home, input=archive.stdout, check=True)
    return home


@pytest.fixture(scope="module")
def old_process(release):
    command, environment = [sys.executable, worker.__file__], {"PYTHONPATH": str(release)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=release, env=os.environ | environment, **pipes) as process:
        assert OldWorker(process).code().startswith(str(release))
        yield process


@pytest.fixture
def old(old_process, db):
    yield (started := OldWorker(old_process))
    started.stop()


@pytest.fixture
def new(db):
    yield (started := worker.Worker())
    started.stop()


@pytest.fixture
def settings(db, policy_file):
    return "postgres" if "://" in db else "sqlite", db, str(policy_file)


def hand_over(first, second, settings, keys):
    """`first` begins a log and leaves requests in every state. `second` must pay each once."""
    lead, deputy = str(keys.lead.path), str(keys.deputy.path)
    first.start(*settings)
    for name, amount in {"paid": 100, "waits": 200, "signed": 300, "half": 20_000}.items():
        first.ask(name, {"amount": amount})
    first.ask("in the post", {"amount": 400})
    first.ask("batch", {"amounts": [501, 502, 503]})
    first.resume("refund", used := first.sign(100, lead))
    first.resume("pay", first.sign(501, lead))
    first.submit(first.sign(300, lead))
    first.submit(first.sign(20_000, lead))
    in_the_post, waiting = first.sign(400, lead), first.waiting()
    assert (first.paid(), len(waiting)) == ([100, 501], 5)

    second.start(*settings)
    assert second.waiting() == waiting
    second.resume_ready()
    assert (second.paid(), second.waiting()) == ([300], waiting)
    second.resume("refund", in_the_post)
    second.resume("refund", second.sign(200, lead))
    second.resume("refund", second.sign(20_000, deputy))
    second.resume("pay", second.sign(503, lead))
    second.resume("pay", second.sign(502, lead))
    for each in (first, second):  # The first has kept running, as in a rolling deployment.
        each.resume_ready()
        for receipt in (used, in_the_post):
            with pytest.raises((ReceiptRefused, OldError), match="already"):
                each.resume("refund", receipt)
        assert (each.waiting(), each.problems()) == ([], [])
    assert (first.paid(), second.paid()) == ([100, 501], [200, 300, 400, 502, 503, 20_000])
    assert sql(settings[1], "SELECT format FROM evidence_meta") == [(1,)]


def test_after_an_upgrade_each_request_that_waited_is_paid_once(old, new, settings, keys):
    hand_over(old, new, settings, keys)


def test_after_a_rollback_each_request_that_waited_is_paid_once(old, new, settings, keys):
    hand_over(new, old, settings, keys)


def cancel(backend):
    [payload] = backend.ledger.pending("other")
    backend.ledger.cancel(payload["request"]["id"], actor="clerk", reason="Ordered twice.")


def keep_history_in_the_log(backend):
    build(backend.open(backend.policy, history="log"), []).invoke({"amount": 1}, thread("finished"))


@one_case_on_other_savers
@pytest.mark.parametrize("use_format_2", [cancel, keep_history_in_the_log])
def test_in_format_2_the_old_release_refuses_and_changes_nothing(
    old, new, settings, keys, db, policy, use_format_2
):
    def content():
        writes = ["checkpoint_writes", "checkpoint_blobs"] if "://" in db else ["writes"]
        ours = (f"evidence_{name}" for name in ("meta", "rows", "values", "requests", "threads"))
        tables = ["checkpoints", *writes, *ours]
        return [sorted(map(repr, sql(db, f"SELECT * FROM {table}"))) for table in tables]

    lead = str(keys.lead.path)
    old.start(*settings)
    old.ask("finished", {"amount": 10})
    old.ask("waits", {"amount": 200})
    old.ask("signed", {"amount": 300})
    old.submit(old.sign(300, lead))
    old.ask("other", {"amount": 400})
    receipt = old.sign(200, lead)
    with Backend(settings[0], db, policy) as backend:
        use_format_2(backend)

    before = content()
    for call in (
        partial(old.ask, "finished", {"amount": 20}),
        partial(old.ask, "new", {"amount": 20}),
        partial(old.submit, receipt),
        partial(old.resume, "refund", receipt),
        old.resume_ready,
        partial(old.edit, "waits"),
        partial(old.delete, "waits"),
        partial(old.erase, "waits"),
    ):
        with pytest.raises(OldError, match="format 2"):
            call()
    assert old.paid() == [10]
    with pytest.raises(OldError, match="format 2"):
        old.start(*settings)
    assert content() == before

    new.start(*settings)
    new.resume("refund", receipt)
    new.resume_ready()
    assert (new.paid(), new.problems()) == ([200, 300], [])


def test_its_public_surface_has_only_been_added_to(release):
    def entries(home):
        """By name, the parameters of a function or the arguments and flags of a command."""
        for line in (home / SURFACE).read_text(encoding="utf-8").splitlines():
            if line.endswith(")"):
                name, _, parameters = line[:-1].partition("(")
                yield name, parameters.split(", ") if parameters else []
            elif " --" in line:
                yield line.split()[0], line.replace("|", " ").split()[1:]
            else:
                yield line, []

    def positional(parts):
        named = (n for n, part in enumerate(parts) if part.startswith(("*", "--")))
        return [part.partition("=")[0] for part in parts[: next(named, None)]]

    today = list(entries(REPOSITORY))

    def still_works(before, now):
        # A parameter may gain a default, and a new one needs one.
        kept = all(part in now or any(p.startswith(f"{part}=") for p in now) for part in before)
        added = all(part in before or "=" in part or part[0] in "*-" for part in now)
        return kept and added and positional(now)[: len(positional(before))] == positional(before)

    broken = [
        name
        for name, before in entries(release)
        if not any(name == same and still_works(before, now) for same, now in today)
    ]
    assert broken == []
