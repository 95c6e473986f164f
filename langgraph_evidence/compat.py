"""Every private name of LangGraph, LangChain and the Agent Server that this package relies on.

Each is checked where it is first needed. If one has moved, the package stops with `Unsupported`:
going on would leave rows out of the record, or a check undone, and nothing would show.
"""

from __future__ import annotations

import copy
import functools
import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from types import CellType, FunctionType
from typing import Any, NamedTuple, TypedDict, cast, get_args, get_type_hints

from langchain_core.runnables import (
    RunnableBinding,
    RunnableConfig,
    RunnablePassthrough,
    RunnableWithFallbacks,
)
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools import BaseTool, StructuredTool, Tool
from langgraph.checkpoint.base import CheckpointMetadata
from langgraph.pregel import Pregel
from langgraph.runtime import Runtime
from langgraph.store.base import BaseStore
from langgraph.types import Command, StreamWriter

from langgraph_evidence.errors import GateError
from langgraph_evidence.record import channels

_PACKAGES = (
    "langgraph",
    "langgraph-prebuilt",
    "langgraph-checkpoint",
    "langgraph-checkpoint-sqlite",
    "langgraph-checkpoint-postgres",
    "langgraph-api",
    "langchain",
    "langchain-core",
)
_RELEASE = tuple(map(int, re.findall(r"\d+", version("langgraph"))[:3]))


class Unsupported(GateError):
    """It is a `GateError` so that, like those, it is never turned into a message for a model."""


def moved(name: str) -> Unsupported:
    """The error for a private name that is missing, or no longer does what it did."""
    installed = []
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            installed.append(f"{package} {version(package)}")
    return Unsupported(
        f"langgraph-evidence {version('langgraph-evidence')} relies on {name}, and has stopped "
        f"because that is missing or has changed in what is installed: {', '.join(installed)}. "
        "Upgrade langgraph-evidence, or go back to the versions that worked"
    )


def _private(owner: object, name: str) -> Any:
    """An attribute of an object, a class, or the module whose dotted name `owner` is."""
    try:
        return getattr(import_module(owner) if isinstance(owner, str) else owner, name)
    except (ImportError, AttributeError) as error:
        home = owner if isinstance(owner, str) else getattr(owner, "__name__", type(owner).__name__)
        raise moved(f"{home}.{name}") from error


def _check_uses(owner: Any, method: str, *names: str) -> None:
    """Check that a method still reads these names. Otherwise overriding them would do nothing."""
    used = inspect.unwrap(_private(owner, method)).__code__.co_names
    for name in names:
        if name not in used:
            raise moved(f"{owner.__name__}.{method}'s use of {name}")


def _cells(function: Any) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


# Names in a config, in a task's metadata and in a stored checkpoint.

RUNTIME = "__pregel_runtime"
TASK_ID = "__pregel_task_id"
DURABILITY = "__pregel_durability"
STRICT_RESUME = "__pregel_strict_resume"
_RESUMING = "__pregel_resuming"
CHECKPOINTER = "__pregel_checkpointer"
REPLAY_STATE = "__pregel_replay_state"
CACHE = "__pregel_cache"
TASK_NS, NODE, _PATH = "langgraph_checkpoint_ns", "langgraph_node", "langgraph_path"
_SEND, _SCRATCHPAD, _CALL = "__pregel_send", "__pregel_scratchpad", "__pregel_call"
_CONSTANTS = "langgraph._internal._constants"
_RUNNABLES = "langgraph._internal._runnable"
_INTERRUPT_ID = re.compile(r"[0-9a-f]{32}")
UNUSED_INTERRUPT_ID = "0" * 32
FALLBACKS_NAME, FALLBACKS_MODULE = RunnableWithFallbacks.__name__, RunnableWithFallbacks.__module__
"""What `with_fallbacks` calls its chain, and the module in which it catches errors."""
running_config = var_child_runnable_config
"""The context variable that holds the config of the code that is running."""

# By LangGraph's name for each: what every run needs, and what only a gate or a replay needs.
RUN_NAMES = {
    "CONFIG_KEY_RUNTIME": RUNTIME,
    "CONFIG_KEY_TASK_ID": TASK_ID,
    "CONFIG_KEY_DURABILITY": DURABILITY,
    "CONFIG_KEY_STRICT_RESUME": STRICT_RESUME,
    "CONFIG_KEY_RESUMING": _RESUMING,
    "NULL_TASK_ID": channels.NULL_TASK,
    "ERROR": channels.ERROR,
    "ERROR_SOURCE_NODE": channels.ERROR_SOURCE,
    "INTERRUPT": channels.INTERRUPT,
    "RESUME": channels.RESUME,
    "TASKS": channels.SENDS,
    "PULL": channels.PULL,
    "PUSH": channels.PUSH,
    "RETURN": channels.RETURN,
    "NO_WRITES": channels.NO_WRITES,
    "ROOT": channels.ROOT,
    "NS_SEP": "|",
    "NS_END": ":",
}
if _RELEASE < (1, 2, 25):  # It spells this name out, so only `check_channels` can check it.
    del RUN_NAMES["ROOT"]
GATE_NAMES = {
    "CONFIG_KEY_SEND": _SEND,
    "CONFIG_KEY_CHECKPOINTER": CHECKPOINTER,
    "CONFIG_KEY_SCRATCHPAD": _SCRATCHPAD,
    "CONFIG_KEY_REPLAY_STATE": REPLAY_STATE,
    "CONFIG_KEY_CALL": _CALL,
    "CONFIG_KEY_CHECKPOINT_MAP": channels.CHECKPOINT_MAP,
}
REPLAY_NAMES = RUN_NAMES | {"CONFIG_KEY_CACHE": CACHE}


def check_names(names: Mapping[str, str] = RUN_NAMES) -> None:
    """Compare our constants with LangGraph's. A renamed key would otherwise just look absent."""
    theirs = getattr(sys.modules.get(_CONSTANTS), "__dict__", {})
    if not names.items() <= theirs.items():
        name = next(name for name in names if theirs.get(name) != names[name])
        raise moved(f"{names[name]!r} ({_CONSTANTS}.{name})")


@functools.cache
def check_channels() -> None:
    """Check the stored names for which LangGraph has no constant, on a graph that is never run."""
    from langgraph.graph import START, StateGraph

    class State(TypedDict):
        value: int

    builder = StateGraph(State)
    for node in "abc":
        builder.add_node(node, RunnablePassthrough())  # LangGraph would read a function's source.
    graph = builder.add_edge(START, "a").add_edge(["a", "b"], "c").compile()
    found = {*graph.channels, *StateGraph(cast(Any, dict)).channels}
    for channel in (channels.START, channels.ROOT, f"{channels.GOTO}a", f"{channels.JOIN}a+b:c"):
        if channel not in found:
            raise moved(f"channel names like {channel!r}")
    if _private("langgraph.pregel._task_status", "CONTROL_WRITES") != channels.CONTROL:
        raise moved("the set of writes that are not a task's output")
    hints = get_type_hints(CheckpointMetadata)
    if channels.DELTA_COUNTERS not in hints or not set(channels.SOURCES) <= set(
        get_args(hints.get("source"))
    ):
        raise moved(f"{channels.DELTA_COUNTERS!r} and the sources in a checkpoint's metadata")


def runtime_of(configurable: Mapping[str, Any]) -> object:
    """None for `get_state`, `update_state` and direct calls of a saver."""
    check_names()
    runtime = configurable.get(RUNTIME)
    if runtime is None and any(
        type(value) is Runtime and str(key).startswith("__") for key, value in configurable.items()
    ):
        raise moved(repr(RUNTIME))
    return runtime


def _callers(*methods: str) -> Iterator[Any]:
    """The objects in whose methods of these names the running code was called, innermost first."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_name in methods:
            yield frame.f_locals.get("self")


def running_graph() -> Any:
    """The graph that is asking a saver for its checkpoint. None if that call left the stack."""
    return next((one for one in _callers("stream", "astream") if isinstance(one, Pregel)), None)


def ignores_input(config: Mapping[str, Any], saved: Any) -> bool:
    """Whether LangGraph will drop this run's input and resume, as when it repeats a `run_id`."""
    run_id = config.get("metadata", {}).get("run_id")
    repeats = "run_id" in saved.metadata and saved.metadata["run_id"] == run_id
    resumes = config["configurable"].get(_RESUMING, repeats)
    return bool(resumes and saved.checkpoint["channel_versions"])


def _unwrapped(node: Any) -> Any:
    """What a node runs, inside any wrappers. Asking those for an attribute can raise."""
    runs = node.bound
    while isinstance(runs, RunnableWithFallbacks | RunnableBinding):
        runs = runs.runnable if isinstance(runs, RunnableWithFallbacks) else runs.bound
    return runs


def tool_names(node: Any) -> Collection[str]:
    return getattr(_unwrapped(node), "tools_by_name", ())


def code_of(node: Any) -> list[str]:
    """The names of a node's functions and, for an agent's model node, its system prompt."""
    found = []
    for function in (getattr(_unwrapped(node), slot, None) for slot in ("func", "afunc")):
        found.append(getattr(function, "__qualname__", ""))
        if prompt := isinstance(function, FunctionType) and _cells(function).get("system_message"):
            with suppress(ValueError):  # The cell is empty.
                found.append(str(getattr(prompt.cell_contents, "content", "")))
    return found


def chain_metadata(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """The metadata of the chain whose start is calling the handler that calls this.

    The `@task`s of one caller share a callback manager, and LangGraph writes the metadata of each
    into it. So what a handler is given can be a sibling's. The task's own config is right.
    """
    frame: Any = sys._getframe(2)
    while frame and frame.f_globals.get("__name__", "").startswith("langchain_core.callbacks."):
        frame = frame.f_back
    if frame and frame.f_globals.get("__name__") == _RUNNABLES:
        return {**given, **(frame.f_locals.get("config", {}).get("metadata") or {})}
    return given


def check_task(config: Mapping[str, Any], around: Iterable[str]) -> None:
    """Check that the callbacks have not taken the task with this config for a sibling.

    `around` has its namespace and those of the tasks around it, whose metadata it may be given.
    """
    if config.get("metadata", {}).get(TASK_NS) not in (None, *around):
        raise moved("the way to tell which task is starting")


def task_of(metadata: Mapping[str, Any]) -> tuple[str, str, tuple[object, ...]]:
    """A task's namespace, node and path."""
    try:
        return metadata[TASK_NS], metadata[NODE], metadata[_PATH]
    except KeyError as error:
        raise moved(f"{error} in a task's metadata") from None


def is_task_call(path: tuple[object, ...]) -> bool:
    """Whether this is the path of a `@task`."""
    return path[-1] is True


def handled_path(path: tuple[object, ...]) -> tuple[object, ...] | None:
    """For the path of an error handler, that of the node which failed."""
    return path[:-2] if path[-2:] == ("node_error_handler", False) else None


def is_resume_map(resume: object) -> bool:
    return isinstance(resume, dict) and all(
        isinstance(key, str) and _INTERRUPT_ID.fullmatch(key) for key in resume
    )


def set_resume(command: Command[Any], resume: object) -> None:
    """LangGraph reads a command's `resume` only after it has loaded the checkpoint.

    Other runs may share the command, so the loop that is loading gets a copy. If a wrapper has
    taken that call off the stack, the command itself is changed.
    """
    for loop in _callers("__enter__", "__aenter__"):
        if getattr(loop, "input", None) is command:
            loop.input = command = copy.copy(command)
            break
    object.__setattr__(command, "resume", resume)  # A command is frozen.


# The Agent Server.

_SERVER = "langgraph_api.utils"
AUTH_USER = "langgraph_auth_user"


def actor(configurable: Mapping[str, Any]) -> str | None:
    """Who is calling. A user whom the Agent Server authenticated outranks what the client says."""
    user = configurable.get(AUTH_USER)
    if _is_served():
        user = user or _server_user()
        who = None if user is None else _private(user, "identity")
    else:
        who = getattr(user, "identity", None)
    who = who or configurable.get("actor")
    return None if who is None else str(who)


def _is_served() -> bool:
    """Whether the Agent Server is serving. Importing its package alone does not load `_SERVER`."""
    if _SERVER not in sys.modules and "langgraph_api" in sys.modules and not find_spec(_SERVER):
        raise moved(_SERVER)
    return _SERVER in sys.modules


def _server_user() -> object:
    """For `update_state` the server puts no user in the config, only in its request's context."""
    context = _private(_SERVER, "get_auth_ctx")()
    user = None if context is None else _private(context, "user")
    return user if user is not None and _private(user, "is_authenticated") else None


# A running task.

_COUNTERS = {kind: f"{kind}_counter" for kind in ("interrupt", "call", "subgraph")}


def in_task(configurable: Mapping[str, Any]) -> bool:
    """Whether this is a task's config. Checks the names that a gate needs, before it acts."""
    check_names(GATE_NAMES)
    needed = (_SCRATCHPAD, _CALL, _SEND, CHECKPOINTER, channels.CHECKPOINT_MAP)
    if _SCRATCHPAD not in configurable and _CALL not in configurable:
        return False
    if missing := [key for key in needed if key not in configurable]:
        raise moved(f"{missing[0]!r} in a task's config")
    for name in ("get_null_resume", "resume", *_COUNTERS.values()):
        _private(configurable[_SCRATCHPAD], name)
    return True


class RunningTask:
    """LangGraph's own object for a running task."""

    def __init__(self, task: Any, loop: Any) -> None:
        self._task, self._writes = task, _private(task, "writes")
        self.name: str = _private(task, "name")
        self.cached = bool(_private(task, "cache_key")) and _private(loop, "cache") is not None

    def keep_out_of_cache(self) -> None:
        object.__setattr__(self._task, "cache_key", None)  # It is frozen.

    def drop_writes(self) -> None:
        """LangGraph saves no output of a task that paused, but would show it to the caller."""
        answers = [write for write in self._writes if write[0] == channels.RESUME]
        self._writes.clear()
        self._writes.extend(answers)


def tasks(configurable: Mapping[str, Any]) -> Iterator[RunningTask]:
    """The task that has this config, and then those that it is nested in, outwards."""
    while _CALL in configurable:
        try:
            call = configurable[_CALL]
            while not isinstance(call, functools.partial):  # A node's timeout wraps it.
                call = inspect.getclosurevars(call).nonlocals["call"]
            task, loop = call.args[0](), call.keywords["schedule_task"].__self__
            if task is None:  # It has ended, and left this code running.
                return
            # A `@task` has its caller's namespace before its own, and shares its caller's loop.
            parts = task.config["configurable"]["checkpoint_ns"].split("|")[-2::-1]
            callers = [loop.tasks.get(part.rpartition(":")[2]) for part in parts]
            configurable = loop.config["configurable"]
        except (AttributeError, LookupError, TypeError) as error:
            raise moved(f"the way from {_CALL!r} to its task") from error
        yield from (RunningTask(one, loop) for one in (task, *callers) if one is not None)


def take_bare_answer(configurable: Mapping[str, Any]) -> object:
    """Use up the value of `Command(resume=value)`, so that no `interrupt()` gets it."""
    return configurable[_SCRATCHPAD].get_null_resume(True)


def keep_answers(configurable: Mapping[str, Any], bare: object = None) -> None:
    """Store with the task the answers that its `interrupt()` calls have yet to be given."""
    answers = configurable[_SCRATCHPAD].resume
    if bare is not None:
        answers.append(bare)
    if answers:
        configurable[_SEND]([(channels.RESUME, answers)])


def pass_over_answers(configurable: Mapping[str, Any], count: int) -> None:
    """Make sure that the task has this many answers. After `update_state` it has none."""
    answers = configurable[_SCRATCHPAD].resume
    answers += [None] * (count - len(answers))
    configurable[_SEND]([(channels.RESUME, answers[:count])])


def counters(configurable: Mapping[str, Any]) -> dict[str, Callable[[], int]]:
    """The counters that number a task's calls of `interrupt()`, of a `@task` and of a subgraph."""
    return {kind: getattr(configurable[_SCRATCHPAD], name) for kind, name in _COUNTERS.items()}


def set_counter(configurable: Mapping[str, Any], kind: str, counter: Callable[[], int]) -> None:
    object.__setattr__(configurable[_SCRATCHPAD], _COUNTERS[kind], counter)  # It is frozen.


# The savers.

_POSTGRES = "langgraph.checkpoint.postgres"
StoredWrite = tuple[str, int, str, tuple[str, bytes], str]


class OwnCursor:
    """Mixed in before one of LangGraph's savers, which then gets its cursors from us."""

    def _cursor(self, *, pipeline: bool = False) -> Any:
        return self._own_cursor()

    def _own_cursor(self) -> Any:
        raise NotImplementedError


class LoadsOnLoop:
    """Mixed in before `AsyncPostgresSaver`, which would wait for a thread of the loop's executor to
    load a checkpoint. Sync gates may have taken them all."""

    async def _load_checkpoint_tuple(self, value: Any) -> Any:
        return _private(_POSTGRES, "PostgresSaver")._load_checkpoint_tuple(self, value)


def msgpack_settings() -> tuple[Any, Any]:
    """The hook and the options with which LangGraph's serializer packs a value.

    They only save time, so one that has moved is None, and no error.
    """
    theirs = vars(import_module("langgraph.checkpoint.serde.jsonplus"))
    return theirs.get("_msgpack_default"), theirs.get("_option")


def check_sqlite_saver() -> None:
    _private(_private("langgraph.checkpoint.sqlite", "SqliteSaver"), "cursor")


def check_postgres_savers() -> None:
    for home, name in ((_POSTGRES, "PostgresSaver"), (f"{_POSTGRES}.aio", "AsyncPostgresSaver")):
        _private(_private(home, name), "_cursor")
        _private(_private(home, name), "_load_checkpoint_tuple")


async def connect_sqlite(conn: Any) -> None:
    await _private("langgraph.checkpoint.sqlite.aio", "_ensure_connected")(conn)


def put_stored_write(saver: Any, thread: str, ns: str, checkpoint: str, write: StoredWrite) -> None:
    """Give an `InMemorySaver` a write that is serialised already."""
    task, index, channel, value, path = write
    _private(saver, "writes")[thread, ns, checkpoint][task, index] = task, channel, value, path


class Pruning:
    """The statements with which LangGraph's Postgres saver prunes."""

    def __init__(self) -> None:
        home = f"{_POSTGRES}.base"
        self.strategies = _private(home, "PRUNE_STRATEGIES")
        self.snapshot = _private(home, "PRUNE_SNAPSHOT_SQL")
        self.keep_latest = _private(home, "_keep_latest")
        self._updates = [_private(home, "PRUNE_PARENTS_SQL")]
        self.refuse_delta_threads = None
        """Only in releases that cannot prune a thread with a `DeltaChannel`."""
        if hasattr(import_module(home), "_delta_checkpoints"):
            self._updates.append(_private(home, "PRUNE_COUNTERS_SQL"))
        else:
            self.refuse_delta_threads = _private(home, "_refuse_delta_threads")

    def check(self, text: str) -> None:
        """A `pruned` row can tell of deletions, new parents and new counters, and nothing else."""
        if text not in self._updates and re.search(r"\b(INSERT|UPDATE|MERGE)\b", text, re.I):
            raise moved(f"the statements of prune ({text.strip()[:60]} cannot be recorded)")


# Tools.

Parsed = tuple[tuple[Any, ...], dict[str, Any]]
"""The positional and the keyword arguments that a tool's function is called with."""

_TOOLS = "langchain_core.tools.base"


def check_tools() -> None:
    """Check the names that a copy of a tool overrides, and those that `wrap_tool_node` wraps."""
    for method, own in (("run", "_run"), ("arun", "_arun")):
        _check_uses(BaseTool, method, own, "_to_args_and_kwargs", "handle_tool_error")
    for name in ("_to_args_and_kwargs", "_filter_injected_args", "_injected_args_keys"):
        _private(BaseTool, name)
    _private(_TOOLS, "_get_runnable_config_param")
    _check_uses(_private(_TOOL_NODE, "ToolNode"), "_func", "get_executor_for_config")
    _check_uses(_private(_TOOL_NODE, "ToolNode"), "_afunc", "_arun_one")


def is_injected(annotation: Any) -> bool:
    """Whether LangChain or LangGraph fills in a parameter of this type, and not the model."""
    origin = getattr(annotation, "__origin__", annotation)
    return (
        annotation
        in (RunnableConfig, RunnableConfig | None, StreamWriter, BaseStore, BaseStore | None)
        or origin is Runtime
        or _private(_TOOLS, "_is_injected_arg_type")(annotation)
    )


def tool_with(tool: BaseTool, **members: object) -> BaseTool:
    """A copy of `tool` with other members. The user's own object never changes."""
    other = copy.copy(tool)
    vars(other).update(members)
    return other


def parsing_with(tool: BaseTool, parse: Callable[[Any, str | None], Parsed]) -> BaseTool:
    """A copy that gets its arguments from `parse`. It calls the original, which may keep state."""
    return tool_with(tool, _to_args_and_kwargs=parse, _run=tool._run, _arun=tool._arun)


def parse_arguments(tool: BaseTool, given: Any, call: str | None) -> Parsed:
    return tool._to_args_and_kwargs(given, call)


def overrides_invoke(tool: BaseTool) -> bool:
    homes = (getattr(tool, name).__module__ for name in ("invoke", "ainvoke", "run", "arun"))
    return not all(home.startswith("langchain_core.tools.") for home in homes)


def function_of(tool: BaseTool, is_async: bool) -> Any:
    """The user's function that a call of the tool ends in."""
    method = _method(tool, is_async)
    if not _passes_on(method):
        return method
    return (is_async and getattr(tool, "coroutine", None)) or getattr(tool, "func", None)


def _method(tool: BaseTool, is_async: bool) -> Any:
    if isinstance(tool, StructuredTool | Tool) and not tool.coroutine:
        is_async = False  # Its `ainvoke` calls `invoke`.
    own = is_async and _private(type(tool), "_arun") is not _private(BaseTool, "_arun")
    return _private(tool, "_arun" if own else "_run")


def _passes_on(method: Any) -> bool:
    """Whether this method of a tool only calls the tool's `func` or `coroutine`."""
    known = (StructuredTool._run, StructuredTool._arun, Tool._run, Tool._arun)
    return getattr(method, "__func__", None) in known


def overwritten_keywords(tool: BaseTool, is_async: bool) -> set[str]:
    """The keywords that LangChain takes for its own between validation and the function."""
    config_of, method = _private(_TOOLS, "_get_runnable_config_param"), _method(tool, is_async)
    names = {"self", config_of(method), *{"run_manager"}.intersection(parameters(method))}
    if _passes_on(method) and (function := function_of(tool, is_async)):
        names |= {config_of(function), *{"callbacks"}.intersection(parameters(function))}
    return names - {None}


def injected_keys(tool: BaseTool) -> frozenset[str]:
    return tool._injected_args_keys


def without_injected(tool: BaseTool, arguments: dict[str, Any]) -> dict[str, Any]:
    return tool._filter_injected_args(arguments)


def parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return {}


def tool_message(result: Any, call: str | None, name: str) -> Any:
    """What LangChain makes of a tool's result."""
    return _private(_TOOLS, "_format_output")(result, None, call, name, "success")


# ToolNode, create_agent and MCP.

_TOOL_NODE = "langgraph.prebuilt.tool_node"
_MCP = "langchain_mcp_adapters.tools"


def wrap_tool_node(executor: Callable[[Any], Any], async_call: Callable[[Any], Any]) -> None:
    """Wrap what gives `ToolNode` its threads, and what runs one of its calls on an event loop.

    What is missing is left for `check_tools`: a graph with no tools does not need it.
    """
    module: Any = import_module(_TOOL_NODE)
    if hasattr(module, "get_executor_for_config") and hasattr(module.ToolNode, "_arun_one"):
        module.get_executor_for_config = executor(module.get_executor_for_config)
        module.ToolNode._arun_one = async_call(module.ToolNode._arun_one)


def tools_of_node(runtime: Any) -> Any:
    """The tools of the `ToolNode` that this `ToolRuntime` is from."""
    return _private(runtime, "tools")


def split_handler(handler: Any) -> tuple[Callable[[Any, Any], Any], Callable[[Any], Any]]:
    """The middleware after ours, as one wrapper, and the step that executes the tool."""
    module, name = getattr(handler, "__module__", None), getattr(handler, "__name__", None)
    if module == _TOOL_NODE:
        return lambda request, execute: execute(request), handler
    is_chain = (module, name) == ("langchain.agents.factory", "call_inner")
    if is_chain and (cells := _cells(handler)).keys() == {"inner", "execute"}:
        return cells["inner"].cell_contents, cells["execute"].cell_contents
    raise Unsupported(
        "EvidenceMiddleware cannot find the step that executes the tool, which did not run. List "
        "it directly in create_agent(middleware=[...]). If it is so listed: "
        f"{moved('the step that executes a tool in create_agent')}"
    )


def mcp_tool(function: Any) -> tuple[str, list[Any]] | None:
    """For the function of a tool from `langchain-mcp-adapters`: its name and its interceptors."""
    if getattr(function, "__globals__", {}).get("__name__") != _MCP:
        return None
    if not {"tool", "tool_interceptors"} <= (cells := _cells(function)).keys():
        raise moved(f"the variables of {_MCP}'s {function.__name__}")
    return cells["tool"].cell_contents.name, cells["tool_interceptors"].cell_contents


def with_interceptors(function: Any, interceptors: list[Any]) -> Any:
    closure = tuple({**_cells(function), "tool_interceptors": CellType(interceptors)}.values())
    return FunctionType(function.__code__, function.__globals__, closure=closure)


# Chat models.

MODEL_HOOK = "BaseChatModel._generate_with_cache and its async twin"


def model_and_provider(about: Mapping[str, Any]) -> tuple[object, object]:
    """Their names, from the keywords of the callback that a model's start makes."""
    metadata, params = about.get("metadata") or {}, about.get("invocation_params") or {}
    model = metadata.get("ls_model_name") or params.get("model") or params.get("model_name")
    return model, metadata.get("ls_provider")


def is_from_cache(reply: object) -> bool:
    return (getattr(reply, "usage_metadata", None) or {}).get("total_cost") == 0


def _chat_model() -> Any:
    return _private("langchain_core.language_models", "BaseChatModel")


def check_replay() -> None:
    check_names(REPLAY_NAMES)
    check_channels()
    _private(_TOOLS, "_format_output")
    for name in ("_generate_with_cache", "_agenerate_with_cache", "_should_stream"):
        _private(_chat_model(), name)


def wrap_chat_models(generate: Any, agenerate: Any, should_stream: Any) -> None:
    wrappers = {"generate": generate, "agenerate": agenerate, "_should_stream": should_stream}
    for name, wrap in wrappers.items():
        original = getattr(_chat_model(), name)
        setattr(_chat_model(), name, functools.wraps(original)(wrap(original)))


def serve_replies(model: Any, serve: Any, aserve: Any, live: Any) -> None:
    """Have this model take its replies from `serve`. If LangChain goes round it, `live` runs."""
    vars(model).update(_generate_with_cache=serve, _agenerate_with_cache=aserve)
    vars(model).update(dict.fromkeys(("_generate", "_agenerate", "_stream", "_astream"), live))


# A graph's builder, for a contract.


class NodeLayout(NamedTuple):
    runnable: Any
    destinations: Collection[str]
    deferred: bool
    error_handler: str | None
    is_error_handler: bool


class GraphLayout(NamedTuple):
    nodes: dict[str, NodeLayout]
    channels: set[str]
    edges: set[tuple[str, str]]
    joins: set[tuple[tuple[str, ...], str]]
    branches: list[tuple[str, Mapping[Any, str] | None]]
    """The source of each conditional edge, and its path map if it has one."""


def layout_of(builder: Any) -> GraphLayout:
    try:
        nodes = {
            name: NodeLayout(
                n.runnable, n.ends or (), n.defer, n.error_handler_node, n.is_error_handler
            )
            for name, n in builder.nodes.items()
        }
        branches = [(at, one.ends) for at, its in builder.branches.items() for one in its.values()]
        return GraphLayout(
            nodes, set(builder.channels), builder.edges, builder.waiting_edges, branches
        )
    except AttributeError as error:
        raise moved(f"{type(error.obj).__name__}.{error.name}") from error


def builder_of(graph: Any) -> Any:
    if isinstance(graph, _private("langgraph.graph.state", "CompiledStateGraph")):
        return _private(graph, "builder")
    return getattr(graph, "builder", None)  # A graph with a binding around it passes this on.


def functions_of(runnable: Any) -> list[Any]:
    """The functions that a node calls, its tools' included."""
    # Other runnables lack these names too, so a renamed one would only look like no function.
    if isinstance(runnable, _private(_TOOL_NODE, "ToolNode")):
        _private(runnable, "tools_by_name")
    if isinstance(runnable, _private(_RUNNABLES, "RunnableCallable")):
        _private(runnable, "func")
        _private(runnable, "afunc")
    owners = (runnable, *getattr(runnable, "tools_by_name", {}).values())
    return [getattr(one, slot, None) for one in owners for slot in ("func", "afunc", "coroutine")]


def names_of_tools(tool_node: Any) -> list[str]:
    return list(_private(tool_node, "tools_by_name"))
