"""Mutation testing: `python -m tests.mutation guard`. docs/checking.md has the method."""

import argparse
import json
import time
from collections import Counter
from pathlib import Path

import pytest

from tests.mutation.mutants import mutants_of
from tests.mutation.targets import PACKAGE, QUICK, TARGETS
from tests.mutation.trials import Trials

parser = argparse.ArgumentParser(prog="python -m tests.mutation", description=__doc__)
parser.add_argument("target", choices=TARGETS)
parser.add_argument("--again", action="store_true", help="try only what the last run left alive")
parser.add_argument("--tests", nargs="+", help="other tests than the target's own")
parser.add_argument("-k", default=QUICK, help="which of the tests, as pytest takes it")
options = parser.parse_args()

target, stored = TARGETS[options.target], Path("mutants", f"{options.target}.json")
mutants = [each for name in target.files.split() for each in mutants_of(Path(PACKAGE, name))]
earlier = json.loads(stored.read_text()) if options.again and stored.exists() else {}
results = {id: result for id, result in earlier.items() if result[0] != "survived"}
saved = [0.0]


def save(every=5):
    """Often enough that `--again` goes on where an interrupted run stopped."""
    if time.monotonic() - saved[0] >= every:
        stored.parent.mkdir(exist_ok=True)
        stored.write_text(json.dumps(results))
        saved[0] = time.monotonic()


tests = options.tests or [f"tests/{name}" for name in target.tests.split()]
plugins = ["-p", "no:cacheprovider", "-p", "no:xdist", "-p", "no:logging"]
arguments = [*tests, "-k", options.k, "-qq", "--tb=native", "--capture=sys", *plugins]
trials = Trials(mutants, results, save)
if status := pytest.main(arguments, [trials]):
    raise SystemExit(status)
save(every=0)

for mutant in mutants:
    outcome, _ = results[mutant.id]
    if outcome != "killed":
        print(outcome, mutant.id, f"{mutant.part.path.name}:{mutant.line}", mutant.change())
counts = Counter(results[mutant.id][0] for mutant in mutants)
killed, total = counts.pop("killed", 0), len(mutants) - counts["invalid"]
print(
    f"{options.target}: {killed}/{total} killed", *(f"{n} {o}" for o, n in counts.items()), sep=", "
)
if trials.failing:
    raise SystemExit("left out, as they fail without a mutant:\n" + "\n".join(trials.failing))
