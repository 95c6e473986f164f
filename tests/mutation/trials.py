"""Trying mutants against the tests that reach them, in forks of one pytest session.

Each mutant first meets the few tests that are likeliest to catch it. Those that are left then meet
all the tests in groups. A test that fails is run on halves of the group, down to single mutants,
so a kill is always that of one mutant alone. Mutants that fail a test only together are parted.
"""

import gc
import json
import os
import signal
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol
from coverage import Coverage

from tests.mutation.mutants import prepare

FIRST_TRY = 0.05
"""The processor seconds that a mutant gets on its own, before it joins a group."""
PATIENCE = 120
"""Seconds on the clock after which a test that uses no processor counts as hung."""


class Trials:
    """A pytest plugin. It fills `results` with `[outcome, test]` by the id of each mutant."""

    def __init__(self, mutants, results, save, alone):
        self.mutants, self.results, self.save, self.alone = mutants, results, save, alone
        self.cost, self.failing = {}, []
        # By file and line: the tests that reach it, the same by the next line, and its killers.
        self.reached, self.left = defaultdict(set), defaultdict(lambda: defaultdict(set))
        self.killers = defaultdict(set)

    def pytest_runtestloop(self, session):
        if session.testsfailed or not session.items:
            pytest.exit("the tests could not be collected")
        self.session, self.items = session, {item.nodeid: item for item in session.items}
        self._measure()
        gc.freeze()  # Or each fork would copy the whole heap in its first collection.
        self._control()
        for mutant in self.mutants:
            if mutant.id not in self.results:
                self._record(mutant, self._trial([mutant], self._likeliest(mutant)))
        waiting = [each for each in self.mutants if self._lives(each)]
        while waiting:
            groups = [[each] for each in waiting if each.line in self.alone]
            groups += _groups(each for each in waiting if each.line not in self.alone)
            waiting = [each for group in groups for each in self._try_together(group)]
        return True

    def _lives(self, mutant):
        return self.results[mutant.id][0] == "survived"

    def _record(self, mutant, result):
        self.results[mutant.id] = result
        if result[0] == "killed":
            self.killers[mutant.part.path, mutant.line].add(result[1])
        self.save()

    def _measure(self):
        """Run each test unmutated, to learn its lines and to set up the session's fixtures."""
        paths = {str(mutant.part.path.resolve()): mutant.part.path for mutant in self.mutants}
        coverage = Coverage(data_file=None, include=list(paths), branch=True, config_file=False)
        coverage.start()
        for test in self.items:
            coverage.switch_context(test)
            start, reports = time.process_time(), self._run(test)
            if any(report.failed for report in reports):
                self.failing.append(test)
            elif all(report.passed for report in reports):
                self.cost[test] = time.process_time() - start
        coverage.stop()
        data = coverage.get_data()
        for test in self.cost:
            data.set_query_context(test)
            for name, path in paths.items():
                for line, to in data.arcs(name) or ():
                    self.reached[path, line].add(test)
                    self.left[path, line][to].add(test)

    def _control(self):
        """Installing and forking must not themselves fail a test, or any kill could be theirs."""
        parts = dict.fromkeys(each.part for each in self.mutants)
        install = prepare([], [part for part in parts if part.is_function or part.owner])
        left, costs = list(self.cost), {}
        while (result := self._fork(install, left, costs))[0] != "survived":
            if result[0] != "killed":
                pytest.exit(f"with unchanged code installed, the outcome is {result}")
            self.failing.append(result[1])
            left = left[left.index(result[1]) + 1 :]
        self.cost = costs  # Without the tracer, and without the session's fixtures.

    def _reaching(self, mutant):
        part = mutant.part
        if not part.is_function:  # A constant or a default can be used anywhere.
            return set(self.cost)
        # A line of a statement or of the signature may have no code of its own.
        own = range(mutant.line, mutant.end[0] + 1)
        around = [*own, *range(mutant.line, part.lines.start, -1), *part.lines[1:]]
        reached = (self.reached[part.path, line] for line in around)
        return next(filter(None, reached), set()) & self.cost.keys()

    def _likeliest(self, mutant):
        """Cheap tests that killed nearby, or that leave its line as few others do."""
        path, luck = mutant.part.path, Counter()
        for line in range(mutant.line - 3, mutant.line + 3):
            for few in [self.killers[path, line], *self.left[path, line].values()]:
                for test in few:
                    luck[test] += 1 / len(few) / (1 + abs(line - mutant.line))
        chosen, spent = [], 0
        for test in sorted(self._reaching(mutant), key=lambda t: self.cost[t] / (luck[t] + 1e-3)):
            if spent < FIRST_TRY or len(chosen) < 2:
                chosen.append(test)
                spent += self.cost[test]
        return chosen

    def _try_together(self, group):
        """Returns the mutants that had to leave the group before it met all its tests."""
        reaching = {mutant: self._reaching(mutant) for mutant in group}
        tests, parted = sorted(self.cost, key=self.cost.get), []
        while group := [each for each in group if self._lives(each) and each not in parted]:
            reached = set().union(*map(reaching.get, group))
            tests = [test for test in tests if test in reached]
            outcome, test = self._trial(group, tests)
            if outcome == "survived":
                break
            if test not in tests:
                pytest.exit(f"a group of mutants could not be tried: {test}")
            parted += self._blame([mutant for mutant in group if test in reaching[mutant]], test)
            tests = tests[tests.index(test) + 1 :]
        return parted

    def _blame(self, suspects, test):
        """Records who fails the test alone. Returns those to part from others that they need."""
        middle = len(suspects) // 2
        halves, parted, failed = (suspects[:middle], suspects[middle:]), [], False
        for half in filter(None, halves):
            result = self._trial(half, [test])
            failed |= result[0] != "survived"
            if len(half) == 1:
                self._record(half[0], result)
            elif result[0] != "survived":
                parted += self._blame(half, test)
        return parted if failed else halves[0]

    def _trial(self, mutants, tests):
        try:
            install = prepare(mutants)
        except SyntaxError as error:
            return ["invalid", repr(error)]
        return self._fork(install, tests)

    def _fork(self, install, tests, costs=None):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            notes = Path(directory, "notes")
            if (child := os.fork()) == 0:
                try:
                    self.session.config._tmp_path_factory._basetemp = Path(directory)
                    with notes.open("w") as file:
                        for note in self._in_fork(install, tests):
                            print(json.dumps(note), file=file, flush=True)
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(0)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            *before, (outcome, detail) = map(json.loads, notes.read_text().splitlines())
        if costs is not None:
            costs.update(passed for what, passed in before if what == "passed")
        if outcome == "running":
            outcome = "timeout" if -status in (signal.SIGPROF, signal.SIGALRM) else "crashed"
        return [outcome, detail]

    def _in_fork(self, install, tests):
        try:
            install()
        except Exception as error:  # The module could not even be imported with it.
            yield "invalid", repr(error)
            return
        for test in tests:
            yield "running", test
            # By processor time, so that a busy machine does not turn a survivor into a timeout.
            signal.setitimer(signal.ITIMER_PROF, 1 + 5 * self.cost[test])
            signal.alarm(PATIENCE)
            start = time.process_time()
            if any(report.failed for report in self._run(test)):
                yield "killed", test
                return
            yield "passed", (test, time.process_time() - start + 1e-3)
        yield "survived", None

    def _run(self, test):
        # With the session as the next item, its fixtures stay set up.
        return runtestprotocol(self.items[test], log=False, nextitem=self.session)


def _groups(mutants):
    groups = []
    for mutant in mutants:
        free = (group for group in groups if not any(map(mutant.overlaps, group)))
        if (group := next(free, None)) is None:
            groups.append(group := [])
        group.append(mutant)
    return groups
