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
parser.add_argument(
    "--alone", nargs="+", type=int, metavar="LINE", help="only the survivors there, one at a time"
)
parser.add_argument("--tests", nargs="+", help="other tests than the target's own")
parser.add_argument("-k", default="test", help="only some of the tests, as pytest takes it")
options = parser.parse_args()

target, stored = TARGETS[options.target], Path("mutants", f"{options.target}.json")
mutants = [each for name in target.files.split() for each in mutants_of(Path(PACKAGE, name))]
goes_on = (options.again or options.alone) and stored.exists()
earlier = json.loads(stored.read_text()) if goes_on else {}
chosen = [m for m in mutants if m.id not in earlier or m.line in (options.alone or [m.line])]
retried = {mutant.id for mutant in chosen}
results = {id: old for id, old in earlier.items() if old[0] != "survived" or id not in retried}
saved = [0.0]


def save(every=5):
    """Often enough that `--again` goes on where an interrupted run stopped."""
    if time.monotonic() - saved[0] >= every:
        stored.parent.mkdir(exist_ok=True)
        stored.write_text(json.dumps(results))
        saved[0] = time.monotonic()


tests = options.tests or [f"tests/{name}" for name in target.tests.split()]
plugins = ["-p", "no:cacheprovider", "-p", "no:xdist", "-p", "no:logging"]
some = f"({QUICK}) and ({options.k})"
arguments = [*tests, "-k", some, "-qq", "--tb=native", "--capture=sys", *plugins]
trials = Trials(chosen, results, save, alone=options.alone or ())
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
