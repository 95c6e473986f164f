"""The differential test and the fault harness, with `history="log"`."""

import os
import subprocess
import sys

import pytest

from tests.support.backend import HISTORY
from tests.support.programs import REPOSITORY


@pytest.mark.parametrize(
    "command",
    ["tests.differential --programs 1 --seed 2", "tests.faults sqlite --faults 8 --seed 1"],
)
def test_the_long_checks_pass_in_this_mode(command):
    run = [sys.executable, "-m", *command.split()]
    env = os.environ | {HISTORY: "log"}
    done = subprocess.run(run, cwd=REPOSITORY, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
