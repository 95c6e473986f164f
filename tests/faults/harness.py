"""Workers make gated payments on one database while faults strike. Then the books are checked.

    python -m tests.faults postgres --faults 1000 --seed 1

The seed fixes the faults and the workers' choices. How processes interleave is up to the machine.
"""

import itertools
import math
import multiprocessing
import random
import resource
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from langgraph_evidence import Policy, ReceiptRefused
from tests.faults import app, judge
from tests.support.backend import Backend
from tests.support.keys import Keys
from tests.support.postgres import Cluster
from tests.support.proxy import Proxy
from tests.support.workers import PRELOAD

WORKERS, OPEN_THREADS, PATIENCE = 4, 5, 120
MIX = {
    "postgres": ["kill"] * 4 + ["cut", "lose_commit", "lose_answer", "lose_answer", "restart"],
    "sqlite": ["kill", "kill", "fill_disk"],
}


@dataclass
class Outcome:
    faults: Counter = field(default_factory=Counter)
    counts: Counter = field(default_factory=Counter)
    refusals: Counter = field(default_factory=Counter)
    errors: Counter = field(default_factory=Counter)
    payments: list = field(default_factory=list)
    signatures: list = field(default_factory=list)
    problems: list = field(default_factory=list)


def run(database, faults, seed, directory, minutes=math.inf):
    with ExitStack() as stack:
        trial = _Trial(database, seed, directory, stack)
        try:
            trial.strike(faults, time.monotonic() + 60 * minutes)
        finally:
            trial.stop()
        trial.check()
        return trial.outcome


class _Trial:
    def __init__(self, database, seed, directory, stack):
        self.database, self.rng, self.outcome = database, random.Random(seed), Outcome()
        keys, policy = Keys(directory), directory / "policy.toml"
        policy.write_text(keys.policy_text(), encoding="utf-8")
        self.policy = Policy.from_file(policy)
        self.db = through = str(directory / "app.db")
        if database == "postgres":
            self.cluster = stack.enter_context(Cluster())
            self.proxy = stack.enter_context(Proxy(self.cluster.url))
            self.db, through = self.cluster.url, self.proxy.url
        with Backend(database, self.db):
            self.setting = app.Setting(through, str(policy), str(keys.lead.path), seed)
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload([*PRELOAD, app.__name__])
        self.slots = self.context.RawArray("i", range(OPEN_THREADS))
        self.threads, self.lives, self.workers = OPEN_THREADS, itertools.count(), {}
        # A short message is one atomic write, so a killed worker leaves no half of one.
        self.inside, self.outside = self.context.Pipe(duplex=False)
        self.listener = threading.Thread(target=self._listen, daemon=True)
        self.listener.start()

    def _listen(self):
        with self.inside, suppress(EOFError):
            while True:
                self._hear(self.inside.recv())

    def _hear(self, news):
        outcome = self.outcome
        match news:
            case app.Payment():
                outcome.payments.append(news)
            case app.Signature():
                outcome.signatures.append(news)
            case ("error", *error):
                outcome.errors[tuple(error)] += 1
                outcome.counts["errors"] += 1
            case ("refused", code):
                outcome.refusals[code] += 1
            case ("step", _):
                outcome.counts["steps"] += 1
            case ("finished", name) if int(name[1:]) in self.slots:
                self.slots[list(self.slots).index(int(name[1:]))] = self.threads
                self.threads += 1

    def _start(self, number):
        args = self.setting, number, next(self.lives), self.slots, self.outside
        worker = self.context.Process(target=app.work, args=args, daemon=True)
        worker.start()
        self.workers[number] = worker

    def _await(self, what, happened):
        deadline = time.monotonic() + PATIENCE
        while not happened():
            if time.monotonic() > deadline:
                raise TimeoutError(f"no {what} in {PATIENCE} s; errors: {self.outcome.errors}")
            time.sleep(0.005)

    def strike(self, faults, deadline):
        for number in range(WORKERS):
            self._start(number)
        self._await("payment", lambda: self.outcome.payments)
        mix = MIX[self.database]
        rounds = (self.rng.sample(mix, len(mix)) for _ in itertools.count())
        for fault in itertools.islice(itertools.chain.from_iterable(rounds), faults):
            if time.monotonic() > deadline:
                return
            self._let_work()
            getattr(self, fault)()
            self.outcome.faults[fault] += 1

    def _let_work(self):
        """So that each fault finds the application running again."""
        goal = self.outcome.counts["steps"] + 3
        self._await("progress", lambda: self.outcome.counts["steps"] >= goal)
        time.sleep(self.rng.uniform(0, 0.05))

    def kill(self):
        number = self.rng.randrange(WORKERS)
        self.workers[number].kill()
        self.workers[number].join()
        self._start(number)

    def cut(self):
        self.proxy.cut()

    def _lose(self, what):
        before = self.proxy.lost
        self.proxy.lose(what, after=self.rng.randrange(4))
        self._await("commit", lambda: self.proxy.lost > before)

    def lose_commit(self):
        self._lose("commit")

    def lose_answer(self):
        self._lose("answer")

    def restart(self):
        self.cluster.restart(self.rng.choice(["immediate", "immediate", "fast"]))

    def fill_disk(self):
        """No worker can write past some point of any file, until writes have failed."""
        size = self.rng.randrange(500_000)
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        failed = self.outcome.counts["errors"]
        for worker in self.workers.values():
            resource.prlimit(worker.pid, resource.RLIMIT_FSIZE, (size, usual[1]))
        self._await("failed write", lambda: self.outcome.counts["errors"] > failed)
        for worker in self.workers.values():
            resource.prlimit(worker.pid, resource.RLIMIT_FSIZE, usual)

    def stop(self):
        for worker in self.workers.values():
            worker.kill()
            worker.join()
        self.outside.close()
        self.listener.join()

    def _finish(self, clerk, name):
        for _ in range(30):
            with suppress(ReceiptRefused):
                if clerk.advance(name):
                    return
        self.outcome.problems.append(f"{name} cannot be finished")

    def check(self):
        outcome, names = self.outcome, [f"t{number}" for number in range(self.threads)]
        with Backend(self.database, self.db, self.policy) as backend:
            clerk = app.Clerk(backend, self.setting, self._hear, self.rng)
            for name in names:
                try:
                    self._finish(clerk, name)
                except Exception as error:
                    outcome.problems.append(f"{name} cannot be finished: {error!r}")
            report, passes = backend.ledger.verify(), set()
            for row in backend.ledger.rows():
                if row.kind == "pass":
                    passes.add((row.thread, row.request, row.fields["attempt"]))
                outcome.counts["in doubt"] += row.fields.get("code") == "in_doubt"
            left = backend.ledger.pending() + backend.ledger.ready()
        outcome.counts.update(report.counts, payments=len(outcome.payments))
        outcome.problems += [
            *map(str, report.problems),
            *(f"request {payload['request']['id']} is still open" for payload in left),
            *judge.payments_and_signatures(outcome.payments, outcome.signatures, passes),
            *judge.nothing_left_out(self.setting.seed, names, outcome.payments),
            *judge.only_expected_errors(outcome.errors),
        ]
