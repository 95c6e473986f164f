"""Workers make gated payments on one database while faults strike. Then the books are checked.

    python -m tests.faults postgres --faults 1000 --seed 1

The seed fixes the faults and the workers' choices. How processes interleave is up to the machine.
"""

import itertools
import math
import multiprocessing
import os
import random
import re
import resource
import signal
import sqlite3
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from langgraph_evidence import Policy, ReceiptRefused
from tests.faults import app, judge, served, worker
from tests.faults.worker import LEASE_SECONDS, OPEN_THREADS, UPKEEP, WORKERS
from tests.support.backend import Backend, history, sql, thread
from tests.support.erasing import dump
from tests.support.keys import Keys
from tests.support.postgres import Cluster
from tests.support.proxy import Proxy
from tests.support.workers import PRELOAD

PATIENCE = 45
"""Whatever takes longer than this many seconds hangs. It is under a `Backend`'s own limit."""
_ANYWHERE = ["kill"] * 6 + ["stop", "stop", "stall", "delete", "erase_text", "erase_thread"]
MIX = {
    "postgres": [*_ANYWHERE, "prune", "cut", "restart", "lose_commit", *["lose_answer"] * 2],
    "sqlite": [*_ANYWHERE, "fill_disk", "fill_disk"],
}
_PLACES = {"stall": (0, 0.1), "cut": (0.6, 1), "restart": (0.6, 1)}
_HOLDS_LOCK = """SELECT 1 FROM pg_locks JOIN pg_stat_activity USING (pid)
WHERE locktype = 'advisory' AND granted AND application_name = 'worker{}'"""


@dataclass
class Outcome:
    faults: Counter = field(default_factory=Counter)
    counts: Counter = field(default_factory=Counter)
    refusals: Counter = field(default_factory=Counter)
    problems: list = field(default_factory=list)
    rows: list = field(default_factory=list)
    """Those of each thread that a problem names."""


class _Hang(Exception):
    pass


class _Stopped(NamedTuple):
    until: float
    thread: int | None
    """A thread in which another worker must then pay, unless it is finished."""


def run(database, faults, seed, directory, minutes=math.inf, without=(), with_worker=False):
    """One round, on a new database in `directory`."""
    with ExitStack() as stack:
        trial = _Trial(database, seed, directory, stack, with_worker)
        mix = [fault for fault in MIX[database] if fault not in without]
        try:
            trial.strike(mix, faults, time.monotonic() + 60 * minutes)
        except _Hang as hang:
            trial.outcome.problems.append(str(hang))
        finally:
            trial.end()
        trial.check()
        return trial.outcome


class _Trial:
    def __init__(self, database, seed, directory, stack, with_worker):
        self.database, self.rng, self.outcome = database, random.Random(seed), Outcome()
        self.payments, self.signatures, self.errors = [], [], set()
        self.erased, self.removed, self.emptied = set(), set(), set()
        keys, policy = Keys(directory), directory / "policy.toml"
        policy.write_text(app.policy_text(keys), encoding="utf-8")
        self.policy = Policy.from_file(policy)
        self.db = through = str(directory / "app.db")
        if database == "postgres":
            self.cluster = stack.enter_context(Cluster())
            self.proxy = stack.enter_context(Proxy(self.cluster.url))
            self.db, through = self.cluster.url, self.proxy.url
        with Backend(database, self.db):
            self.setting = app.Setting(through, str(policy), str(keys.lead.path), seed, with_worker)
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload([*PRELOAD, worker.__name__, "tests.faults.warm"])
        self.board = self.context.RawValue(worker.Board)
        self.board.open[:] = range(OPEN_THREADS)
        self.threads, self.lives = OPEN_THREADS, itertools.count()
        self.workers, self.stopped, self.last_paid = {}, {}, {}
        # A short message is one atomic write, so a killed worker leaves no half of one.
        self.inside, self.outside = self.context.Pipe(duplex=False)
        self.listener = threading.Thread(target=self._listen, daemon=True)
        self.listener.start()

    def _listen(self):
        with self.inside, suppress(EOFError):
            while True:
                self._hear(self.inside.recv())

    def _hear(self, news):
        counts, slots = self.outcome.counts, self.board.open
        match news:
            case app.Payment():
                self.payments.append(news)
                self.last_paid[news.thread] = time.monotonic()
            case app.Signature():
                self.signatures.append(news)
            case worker.Failure():
                self.errors.add(news)
                counts["errors"] += 1
            case ("erased", note):
                self.erased.add(note)
            case ("removing", name):
                self.removed.add(name)
            case ("emptying", name):
                self.removed.add(name)
                self.emptied.add(name)
            case ("refused", code):
                self.outcome.refusals[code] += 1
            case ("step", _):
                counts["steps"] += 1
            case ("finished", name) if int(name[1:]) in slots:
                slots[list(slots).index(int(name[1:]))] = self.threads
                self.threads += 1

    def _start(self, number):
        self.board.desks[number].since = 0
        args = self.setting, number, next(self.lives), self.board, self.outside
        self.workers[number] = self.context.Process(target=worker.work, args=args, daemon=True)
        self.workers[number].start()

    def _signal(self, number, what):
        if self.workers[number].is_alive():
            os.kill(self.workers[number].pid, what)

    def _kill(self, number):
        (process := self.workers[number]).kill()
        process.join()
        if process.exitcode not in (0, -signal.SIGKILL):
            self.outcome.problems.append(f"worker {number} had died with {process.exitcode}")

    def _await(self, what, happened):
        """Returns what `happened` gives once that is true. Meanwhile, stopped workers go on."""
        deadline = time.monotonic() + PATIENCE
        while not (result := happened()):
            now = time.monotonic()
            for number, stop in list(self.stopped.items()):
                taken_over = self.last_paid.get(f"t{stop.thread}", 0) > stop.until
                if taken_over or (now > stop.until and stop.thread not in self.board.open):
                    self._signal(number, signal.SIGCONT)
                    del self.stopped[number]
            if now > deadline:
                for number in self.workers:
                    self._signal(number, signal.SIGUSR1)  # It prints its stacks.
                    time.sleep(0.2)
                held = {number: f"t{stop.thread}" for number, stop in self.stopped.items()}
                raise _Hang(f"no {what} in {PATIENCE} s; stopped workers: {held}")
            time.sleep(0.01)
        return result

    def strike(self, mix, faults, deadline):
        for number in range(WORKERS):
            self._start(number)
        self._await("payment", lambda: self.payments)
        decks = [sorted(mix, key=self._place) for _ in range(0, faults, len(mix))]
        for fault in itertools.islice(itertools.chain.from_iterable(decks), faults):
            if time.monotonic() > deadline:
                break
            self._let_work()
            self._order(fault) if fault in UPKEEP else getattr(self, fault)()
            self.outcome.faults[fault] += 1
        self._await_stalls()
        self._await("end of upkeep", lambda: not any(desk.order for desk in self.board.desks))
        if self.setting.served:  # So that the last worker finds runs that were cut short.
            return
        self.board.closing = True
        self._await("end of work", lambda: not any(w.is_alive() for w in self.workers.values()))

    def _place(self, fault):
        """Shuffles a deck. A stall comes first, and what must wait for its end comes late."""
        return self.rng.uniform(*_PLACES.get(fault, (0, 1)))

    def _let_work(self):
        """So that each fault finds the application running again."""
        before = self.outcome.counts["steps"]
        self._await("progress", lambda: self.outcome.counts["steps"] > before)
        time.sleep(self.rng.uniform(0, 0.03))

    def _await_stalls(self):
        self._await("way past a stalled worker", lambda: not self.stopped)

    def _victim(self):
        """A worker in the middle of a call. Never in a long one: a kill would hide a hang."""

        def at_work():
            recent, desks = time.monotonic() - LEASE_SECONDS, enumerate(self.board.desks)
            return [n for n, desk in desks if desk.since > recent and n not in self.stopped]

        return self.rng.choice(self._await("worker at work", at_work))

    def _order(self, upkeep):
        """A worker does it to a thread that another is on, and can be struck meanwhile."""
        free = self._await("upkeep", lambda: [desk for desk in self.board.desks if not desk.order])
        self.rng.choice(free).order = upkeep.encode()

    def kill(self):
        self._kill(number := self._victim())
        self._start(number)

    def stop(self):
        """SIGSTOP, for less than a lease lasts."""
        number = self._freeze()
        self.stopped[number] = _Stopped(time.monotonic() + self.rng.uniform(0, 0.1), None)

    def stall(self):
        """SIGSTOP until the lease has lapsed, and another worker has taken the thread over."""
        self._await_stalls()
        number = self._freeze()
        # Nothing can take SQLite's one lock from a stopped process.
        taken = self.board.desks[number].thread if self.database == "postgres" else None
        self.stopped[number] = _Stopped(time.monotonic() + 1.1 * LEASE_SECONDS, taken)

    def _freeze(self):
        """Stop a worker. Every other time, try a few moments to find it inside a transaction."""
        for tries_left in reversed(range(self.rng.choice([1, 6]))):
            self._signal(number := self._victim(), signal.SIGSTOP)
            if (inside := self._holds_lock(number)) or not tries_left:
                self.outcome.counts["stops inside a transaction"] += inside
                return number
            self._signal(number, signal.SIGCONT)
            time.sleep(0.005)

    def _holds_lock(self, number):
        if self.database == "postgres":
            return bool(sql(self.db, _HOLDS_LOCK.format(number)))
        with closing(sqlite3.connect(self.db, timeout=0.03)) as probe:
            try:
                probe.execute("BEGIN IMMEDIATE")
            except sqlite3.OperationalError:
                return True
        return False

    def cut(self):
        self._await_stalls()  # Or this would free the thread, and hide that nothing else does.
        self.proxy.cut()

    def restart(self):
        self._await_stalls()
        self.cluster.restart(self.rng.choice(["immediate", "immediate", "fast"]))

    def _lose(self, what):
        before = self.proxy.lost
        self.proxy.lose(what, after=self.rng.randrange(4))
        self._await("commit", lambda: self.proxy.lost > before)

    def lose_commit(self):
        self._lose("commit")

    def lose_answer(self):
        self._lose("answer")

    def fill_disk(self):
        """No worker can write past some point of any file, until writes have failed."""
        # An erasure empties the WAL, so that the files can stay below any larger limit.
        size = self.rng.randrange(100_000)
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        failed = self.outcome.counts["errors"]
        for process in self.workers.values():
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (size, usual[1]))
        self._await("failed write", lambda: self.outcome.counts["errors"] > failed)
        for process in self.workers.values():
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, usual)

    def end(self):
        for number in self.workers:
            self._kill(number)
        self.outside.close()
        self.listener.join()

    def _finish(self, clerk, name):
        try:
            for _ in range(30):
                with suppress(ReceiptRefused):
                    if clerk.advance(name):
                        return
        except Exception as error:
            yield f"{name} cannot be finished: {error!r}"
        else:
            yield f"{name} cannot be finished"

    def _rebuild(self, backend, names):
        def listed():
            return {name: backend.call(backend.saver, "list", thread(name)) for name in names}

        def written(name):
            """`list` leaves out the writes whose checkpoint was lost in a crash."""
            own, found = session.log.tables(name), []
            yield from own.writes(found.append)
            return (yield from own.filled(found))

        tables, checkpoints, session = dump(self.db), listed(), backend.ledger._session
        if history() == "log":  # A table also holds what its pointers lead to.
            behind = repr([checkpoints, *(session.read(written(name)) for name in names)])
            tables = {name: held + behind.encode() for name, held in tables.items()}
        yield from judge.erased_stays_erased(self.erased, tables)
        yield from map(str, backend.ledger.rebuild().problems)
        yield from judge.rebuild_brings_nothing_back(tables, dump(self.db))
        yield from judge.rebuild_changes_nothing(checkpoints, listed())

    def check(self):
        outcome, names = self.outcome, [f"t{number}" for number in range(self.threads)]
        with Backend(self.database, self.db, self.policy) as backend:
            clerk = app.Clerk(backend, self.setting, self._hear, self.rng)
            if self.setting.served:
                outcome.problems += served.left_alone(clerk, names, outcome.counts)
            for name in names:
                outcome.problems += self._finish(clerk, name)
            report, passes = backend.ledger.verify(), set()
            for row in (rows := list(backend.ledger.rows())):
                if row.kind == "pass":
                    passes.add((row.thread, row.request, row.fields["attempt"]))
                outcome.counts["in doubt"] += row.fields.get("code") == "in_doubt"
                outcome.counts["corrections"] += row.kind == "receipt" and row.corrects
            left = backend.ledger.pending() + backend.ledger.ready()
            outcome.problems += [*map(str, report.problems), *self._rebuild(backend, names)]
        outcome.counts.update(report.counts, payments=len(self.payments))
        outcome.counts["erased texts"] = len(self.erased)
        for payment in (each for each in self.payments if each.gate == app.LIMITED):
            outcome.counts["paid within a limit" if payment.by_rule else "signed over a limit"] += 1
        outcome.problems += [
            *("{thread} still has request {id} open".format(**one["request"]) for one in left),
            *judge.payments_and_signatures(self.payments, self.signatures, passes),
            *judge.within_the_limit(self.payments, self.emptied),
            *judge.nothing_left_out(self.setting.seed, names, self.payments),
            *judge.only_expected_errors(self.errors, self.removed),
        ]
        named = set(re.findall(r"\bt\d+\b", " ".join(outcome.problems)))
        outcome.rows = [row.body for row in rows if row.thread in named]
