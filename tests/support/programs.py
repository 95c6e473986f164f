"""Programs and files that some tests need. A test whose program is missing skips and says why."""

import os
import shutil
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]

required = False
"""Set by `pytest --require-programs`: a missing program then fails the test."""


def need(name):
    """The path of a program, also where Debian keeps it off the PATH, or .ci/run put it."""
    servers = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda p: -float(p.parent.name))
    places = [os.environ.get("PATH", os.defpath), *map(str, servers), "/usr/sbin"]
    places.append(str(REPOSITORY / ".venv" / name / "bin"))
    if found := shutil.which(name, path=os.pathsep.join(places)):
        return found
    missing(f"{name} is not installed")


def missing(why):
    """Skip, or fail under `--require-programs`."""
    if required:
        pytest.fail(f"{why}, and --require-programs was given", pytrace=False)
    pytest.skip(why)


def vectors(name):
    """A file or directory of public test vectors, kept outside the repository."""
    path = REPOSITORY.parent / "shared" / "vectors" / name
    if not path.exists():
        pytest.skip(f"the public vectors ../shared/vectors/{name} are not on this machine")
    return path
