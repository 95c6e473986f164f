"""Whatever the package imports is declared, and not just installed along with something else."""

import ast
import re
import sys
import tomllib
from importlib.metadata import distributions

from tests.support.programs import REPOSITORY


def normal(requirement):
    return re.sub(r"[._]", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def imported():
    """The dotted name of everything that the source imports, also inside functions."""
    for file in (REPOSITORY / "langgraph_evidence").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def providers():
    """The distribution of each installed module. Several of them share the name `langgraph`."""
    found = {}
    for distribution in distributions():
        name = normal(distribution.name)
        for line in (distribution.read_text("RECORD") or "").splitlines():
            if module := re.match(r"([\w/]+?)(/__init__)?\.py,", line):
                found[module[1].replace("/", ".")] = name
    return found


def test_every_package_that_the_source_imports_is_declared():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    extras = [needs for name, needs in project["optional-dependencies"].items() if name != "dev"]
    declared = {normal(each) for needs in (project["dependencies"], *extras) for each in needs}
    provider, used = providers(), set()
    for name in imported():
        if name.partition(".")[0] not in (*sys.stdlib_module_names, "langgraph_evidence"):
            while name not in provider and "." in name:
                name = name.rpartition(".")[0]
            used.add(provider.get(name, name))
    assert {"aiosqlite", "psycopg-pool", "langgraph-checkpoint"} <= used
    assert used - declared == set()
