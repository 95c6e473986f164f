"""Prints each direct dependency, those of the users' extras included, pinned to its floor.

With `--check`, it fails unless exactly those versions are installed.
"""

import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = [needs for name, needs in project["optional-dependencies"].items() if name != "dev"]
for need in (Requirement(line) for lines in (project["dependencies"], *extras) for line in lines):
    if need.name == project["name"]:  # One extra includes another.
        continue
    floors = [bound.version for bound in need.specifier if bound.operator == ">="]
    if not floors:
        sys.exit(f"{need} has no floor")
    need.specifier = SpecifierSet(f"=={floors[0]}")
    if "--check" not in sys.argv:
        print(need)
    elif version(need.name) not in need.specifier:
        sys.exit(f"{need.name} {version(need.name)} is installed, but its floor is {floors[0]}")
