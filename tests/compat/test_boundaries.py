"""What we know of LangGraph has one owner each: its private names, its channels and its tables."""

import ast
import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest

import langgraph_evidence
from langgraph_evidence import compat
from langgraph_evidence.record import channels

ROOT = Path(langgraph_evidence.__file__).parent
TREES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text(encoding="utf-8"))
    for path in sorted(ROOT.rglob("*.py"))
}
THEIR_MODULE = re.compile(r"(langgraph|langchain)(?!_evidence)\w*(\.|$)")
PRIVATE = re.compile(r"_[a-zA-Z]\w*")
# Those of named tuples, aiosqlite and psycopg_pool.
OTHER_LIBRARIES = {"_asdict", "_fields", "_make", "_replace", "_conn", "_execute", "_connect"}
# Private, though no underscore says so.
UNMARKED_IMPORTS = {"var_child_runnable_config", "langgraph_api"}
UNMARKED_ATTRIBUTES = {"waiting_edges", "error_handler_node", "get_null_resume", "tools_by_name"}
KEYS = re.compile(
    r"__pregel_(?!tasks|pull|push)\w+|ls_(model_name|provider)"
    r"|langgraph_(node|path|step|triggers|checkpoint_ns|auth_user)"
)
CHANNELS = {value for name, value in vars(channels).items() if name.isupper() and name[0] != "_"}
CHANNELS = {name for name in CHANNELS if isinstance(name, str)}


def texts(tree):
    """The string literals, other than docstrings."""
    prose = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in prose:
            yield node.value


def defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and on_self(node):
            yield node.attr


def on_self(attribute):
    return ast.unparse(attribute.value) in ("self", "cls")


def touched(tree):
    """The names of attributes on objects other than `self`, also those given to `getattr`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not on_self(node):
            yield node.attr
        elif isinstance(node, ast.Call) and re.fullmatch(
            r"(get|set|has)attr|object.__setattr__", ast.unparse(node.func)
        ):
            yield from texts(node.args[1])


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            home = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (home + alias.name for alias in node.names)


IN_COMPAT = {*touched(TREES["compat.py"]), *texts(TREES["compat.py"])}
OURS = {name for tree in TREES.values() for name in defined(tree)} | OTHER_LIBRARIES
# A name that compat.py uses is theirs, even if one of our classes has a member of that name too.
OURS_ALONE = OURS - IN_COMPAT


def private_names(tree):
    for name in filter(THEIR_MODULE.match, imported(tree)):
        if any(part[0] == "_" or part in UNMARKED_IMPORTS for part in name.split(".")):
            yield name
    for name in touched(tree):
        if name in UNMARKED_ATTRIBUTES or (PRIVATE.fullmatch(name) and name not in OURS_ALONE):
            yield name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and on_self(node) and PRIVATE.fullmatch(node.attr):
            yield from {node.attr} - OURS  # It is inherited from one of their classes.
    yield from filter(KEYS.fullmatch, texts(tree))


def channel_names(tree):
    for text in texts(tree):
        if any(name in text for name in CHANNELS) or text in ("branch:", "__pregel_"):
            yield text


def overridden(module):
    """The private members of their classes that this module's classes define again."""
    for cls in vars(module).values():
        if inspect.isclass(cls) and cls.__module__ == module.__name__:
            theirs = [base for base in cls.__mro__ if THEIR_MODULE.match(base.__module__)]
            for name, member in vars(cls).items():
                is_method = PRIVATE.fullmatch(name) and inspect.isroutine(member)
                if is_method and any(name in vars(base) for base in theirs):
                    yield f"{cls.__name__}.{name}"


def found_outside(find, *homes):
    found = {file: sorted(set(find(tree))) for file, tree in TREES.items() if file not in homes}
    return {file: names for file, names in found.items() if names}


def test_only_compat_uses_private_names():
    assert found_outside(private_names, "compat.py") == {}


def test_only_compat_overrides_private_methods():
    files = [file for file, tree in TREES.items() if any(map(THEIR_MODULE.match, imported(tree)))]
    names = [file.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for file in files]
    modules = [import_module(f"langgraph_evidence.{name}") for name in names]
    assert [name for module in modules if module is not compat for name in overridden(module)] == []


def test_only_channels_spells_stored_channel_names():
    assert found_outside(channel_names, "record/channels.py", "verify/standalone.py") == {}


def test_only_the_log_opens_the_tables_of_langgraph():
    def opened(tree):
        called = (ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call))
        return (name for name in called if name.endswith("LangGraphTables"))

    assert list(found_outside(opened)) == ["store/log.py"]


@pytest.mark.parametrize(
    ("find", "source"),
    [
        (private_names, "from langgraph._internal import _constants"),
        (private_names, "from langchain_core.tools.base import _format_output"),
        (private_names, "import langgraph.pregel._loop"),
        (private_names, "tool._run()"),
        (private_names, "getattr(model, '_llm_type')"),
        (private_names, "self._dump_blobs()"),
        (private_names, "config['configurable']['__pregel_read']"),
        (private_names, "metadata['langgraph_node']"),
        (channel_names, "name.startswith('branch:to:')"),
        (channel_names, "f'join:{sources}'"),
        (channel_names, "values['__start__']"),
    ],
)
def test_the_search_finds_what_it_is_for(find, source):
    assert list(find(ast.parse(source)))


def test_the_search_finds_an_overridden_method():
    class Saver(import_module("langgraph.checkpoint.postgres").PostgresSaver):
        def _cursor(self): ...

    module = type(compat)(__name__)
    module.Saver = Saver
    assert list(overridden(module)) == ["Saver._cursor"]
