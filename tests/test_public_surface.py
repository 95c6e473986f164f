"""Everything in `public_surface.txt` keeps working in every later release.

Add a line when you add to the surface. Change one only so that every existing call still works.
"""

import dataclasses
import inspect
from importlib import import_module
from pathlib import Path

import typer

from langgraph_evidence import cli
from langgraph_evidence.console import app

MODULES = [
    "langgraph_evidence",
    "langgraph_evidence.checkpoint.sqlite",
    "langgraph_evidence.checkpoint.postgres",
    "langgraph_evidence.console",
    "langgraph_evidence.contract",
    "langgraph_evidence.middleware",
    "langgraph_evidence.replay",
    "langgraph_evidence.testing",
    "langgraph_evidence.worker",
]
# Made by the library, never by users.
RETURNED = ("Decision", "Ledger", "Policy", "Contract", "Replay", "Replays")
# The other members of these classes are for the rest of the package.
ONLY = {
    "Policy": ("from_file", "from_text", "match", "explain", "warnings"),
    "Contract": ("from_file", "from_text"),
}


def call(name, function):
    signature = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    prefix = "async " * inspect.iscoroutinefunction(function)
    return f"{prefix}{name}{inspect.Signature(parameters)}"


def members(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("langgraph_evidence")]
    if issubclass(kind, Exception):
        yield f"{name} is an {kind.__base__.__name__}"
    elif kind.__name__ not in RETURNED:
        yield call(name, kind)
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    found = {member for base in ours for member in vars(base)} | {field.name for field in fields}
    for member in sorted(ONLY.get(kind.__name__, found)):
        if not member.startswith("_") and member not in ("state_schema", "model_config"):
            value = getattr(kind, member, None)
            is_method = inspect.isfunction(value) or inspect.ismethod(value)
            yield call(f"{name}.{member}", value) if is_method else f"{name}.{member}"


def surface():
    for path in MODULES:
        module = import_module(path)
        yield f"# {path}"
        for name in module.__all__:
            value = getattr(module, name)
            yield from members(name, value) if inspect.isclass(value) else [call(name, value)]
    yield "# commands"
    for name, command in sorted(typer.main.get_command(cli._app()).commands.items()):
        words = ("|".join([*given.opts, *given.secondary_opts]) for given in command.params)
        yield " ".join([name, *words])
    yield "# pages"
    routes = [route for page in app.RECORD_PAGES + app.OPEN_PAGES for route in page.router.routes]
    yield from sorted(f"{' '.join(sorted(route.methods))} {route.path}" for route in routes)


def test_the_public_surface_is_the_pinned_one():
    pinned = Path(__file__).with_name("public_surface.txt").read_text(encoding="utf-8")
    assert list(surface()) == pinned.splitlines()
