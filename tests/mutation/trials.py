"""Trying mutants against the tests that reach them, each in a fork of one pytest session."""

import gc
import json
import os
import re
import signal
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from pathlib import Path

import libcst as cst
import pytest
from _pytest.runner import runtestprotocol
from coverage import Coverage

PATIENCE = 120
"""Seconds on the clock after which a test that uses no processor counts as hung."""


class Trials:
    """A pytest plugin. It fills `results` with `[outcome, test]` by the id of each mutant."""

    def __init__(self, mutants, results, seconds, save):
        self.mutants, self.results, self.seconds, self.save = mutants, results, seconds, save
        self.cost, self.reached = {}, defaultdict(set)
        self.left = defaultdict(lambda: defaultdict(set))
        self.kills, self.failing = defaultdict(Counter), []

    def pytest_runtestloop(self, session):
        if session.testsfailed or not session.items:
            pytest.exit("the tests could not be collected")
        self.session = session
        self.items = {item.nodeid: item for item in session.items}
        self._measure()
        gc.freeze()  # Or each fork would copy the whole heap in its first collection.
        self._control()
        for mutant in self.mutants:
            self._learn(mutant)
        for mutant in self.mutants:
            if mutant.id not in self.results:
                tests = self._tests_for(mutant)
                outcome = self._fork(mutant.install, tests) if tests else ["unreached", None]
                self.results[mutant.id] = outcome
                self._learn(mutant)
                self.save()
        return True

    def _run(self, test):
        # With the session as the next item, its fixtures stay set up.
        return runtestprotocol(self.items[test], log=False, nextitem=self.session)

    def _measure(self):
        """Run each test unmutated, to learn its cost and its lines."""
        paths = {str(mutant.part.path.resolve()): mutant.part.path for mutant in self.mutants}
        coverage = Coverage(data_file=None, include=list(paths), branch=True, config_file=False)
        coverage.start()
        for test in self.items:
            coverage.switch_context(test)
            start, reports = time.process_time(), self._run(test)
            if any(report.failed for report in reports):
                self.failing.append(test)
            if all(report.passed for report in reports):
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
        parts = {id(mutant.part): mutant.part for mutant in self.mutants}.values()

        def install():
            for part in parts:
                part.install(part.node)

        left, costs = list(self.cost), {}
        while (trial := self._fork(install, left, costs))[0] != "survived":
            if trial[0] != "killed":
                pytest.exit(f"with unchanged code installed, the outcome is {trial}")
            self.failing.append(trial[1])
            left = left[left.index(trial[1]) + 1 :]
        self.cost = costs  # Without the tracer, and without the session's fixtures.
        for tests in self.reached.values():
            tests.intersection_update(costs)

    def _learn(self, mutant):
        outcome, test = self.results.get(mutant.id, (None, None))
        if outcome == "killed":
            self.kills[mutant.part.path, mutant.line][test] += 1

    def _tests_for(self, mutant):
        """Those that reach its line, the likeliest to catch it first."""
        part, path = mutant.part, mutant.part.path
        lines, near = part.lines, range(mutant.line, part.lines.stop)
        if not isinstance(part.node, cst.FunctionDef):  # A constant can be used anywhere.
            lines = near = _naming(part)
            tests = set(self.cost)
        else:  # A line of a statement or of the signature may have no code of its own.
            around = [*range(mutant.line, lines.start, -1), *near]
            tests = next(filter(None, (self.reached[path, line] for line in around)), set())
        ways = defaultdict(list)
        for test in sorted(tests, key=lambda test: (self.cost[test], test)):
            ways[tuple(line for line in lines if test in self.reached[path, line])].append(test)
        # Take turns among the ways through the function, and among test functions on each way.
        turn, seen = {}, Counter()
        for way, alike in ways.items():
            for test in alike:
                seen[key := (way, test.partition("[")[0])] += 1
                seen[way, seen[key]] += 1
                turn[test] = seen[way, seen[key]] * seen[key]
        luck = Counter()
        for line in lines:
            for test in self.kills[path, line]:
                luck[test] = max(luck[test], 1 / (1 + abs(line - mutant.line)))
        # A test that leaves a line as few others do, say by an error, was probably written for it.
        for line in [mutant.line - 1, *near[:3]]:
            for few in self.left[path, line].values():
                for test in few:
                    luck[test] += 1 / len(few) / (1 + abs(line - mutant.line))
        chosen, spent = [], 0
        for test in sorted(tests, key=lambda t: (self.cost[t] / (luck[t] + 0.2 / turn[t]), t)):
            if spent < self.seconds:
                chosen.append(test)
                spent += self.cost[test]
        return chosen

    def _fork(self, install, tests, costs=None):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            answer = Path(directory, "answer")
            if (child := os.fork()) == 0:
                try:
                    self.session.config._tmp_path_factory._basetemp = Path(directory)
                    answer.write_text(json.dumps(self._try(install, tests)))
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(0)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            if -status in (signal.SIGPROF, signal.SIGALRM):
                return ["timeout", None]
            if not answer.exists():
                return ["error", f"the trial ended with status {status} and no answer"]
            outcome, detail, spent = json.loads(answer.read_text())
        if costs is not None:
            costs.update(spent)
        return [outcome, detail]

    def _try(self, install, tests):
        spent = {}
        try:
            install()
        except Exception as error:  # It does not compile, or the module could not be imported.
            return "invalid", repr(error), spent
        for test in tests:
            # By processor time, so that a busy machine does not turn a survivor into a timeout.
            signal.setitimer(signal.ITIMER_PROF, 2 + 5 * self.cost[test])
            signal.alarm(PATIENCE)
            start = time.process_time()
            if any(report.failed for report in self._run(test)):
                return "killed", test, spent
            spent[test] = time.process_time() - start + 1e-4
        return "survived", None, spent


def _naming(part):
    """The lines of its file that name what this statement assigns, or its class."""
    names = re.findall(r"^\s*(\w+)\s*[:=,]", part.text, re.MULTILINE)[:1]
    names += [part.owner.name.value] if part.owner else []
    pattern = re.compile(rf"\b({'|'.join(names)})\b")
    lines = enumerate(part.module.code.splitlines(), 1)
    return [number for number, line in lines if pattern.search(line)]
