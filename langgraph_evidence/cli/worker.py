"""The `worker` command: it opens the application's graphs, and runs a `Worker` for them."""

from __future__ import annotations

import inspect
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Annotated, Any

import typer

from langgraph_evidence.approval.show import count
from langgraph_evidence.cli import files, options, output
from langgraph_evidence.cli.options import Db, argument, flag, optional
from langgraph_evidence.errors import EvidenceError

_GRAPH = "A compiled graph, or a function or context manager that gives one. It may be async."


def worker(
    context: typer.Context,
    graphs: Annotated[list[str] | None, argument("MODULE:GRAPH...", _GRAPH)] = None,
    once: bool = flag("--once", "Do what is due now, and exit."),
    policy: str | None = optional("FILE", "Follow this policy file as it changes."),
    concurrency: int = typer.Option(8, metavar="N", min=1, help="Threads to run side by side."),
    options_for: str | None = optional("MODULE:FUNCTION", "Gives a thread's config and context."),
    notify: str | None = optional("FILE", "Whom to tell about requests."),
    console_url: str | None = optional("URL", "The console that notices link to."),
    server: str | None = optional("URL", "Have this Agent Server do the running."),
    db: Db = None,
) -> None:
    """Resume threads as their requests are decided or expire.

    Any number can run on one database. SIGTERM or Ctrl-C lets the runs that have begun finish.
    With --server, give --db instead of graphs.
    """
    import asyncio

    from langgraph_evidence.worker import notice

    if not (graphs or server):
        raise EvidenceError("name a graph, such as app:graph, or give --server and --db")
    if not server and options.db_was_typed(context):
        raise EvidenceError("--db goes with --server; a graph's saver names its own database")
    sources = {name: files.load_graph(name) for name in graphs or ()}
    settings = {
        "policy_file": policy and os.path.expanduser(policy),
        "options_for": options_for and files.load_function(options_for),
        "notify": notice.load(notify),
        "console_url": console_url,
        "concurrency": concurrency,
        "server": server,
    }
    with _printing():
        asyncio.run(_serve(sources, db, once, settings))


async def _serve(sources: dict[str, Any], db: str | None, once: bool, settings: Any) -> None:
    """All in one task, because what an application opens may have to be closed by the same."""
    import asyncio

    from langgraph_evidence.worker import Worker, signals
    from langgraph_evidence.worker.graphs import is_async, writer_in

    async with AsyncExitStack() as stack:
        graphs = [graph for each in sources.items() for graph in await _open(stack, *each)]
        if settings["server"]:  # The server's own graphs have no saver.
            ledgers = [graph.checkpointer.ledger for graph in graphs if writer_in(graph)]
            graphs = ledgers[:1] or [options.open_ledger(db)]
        serving = Worker(*graphs, **settings)

        def stop() -> None:
            serving.stop()
            # Not `print`, which fails if the signal has interrupted another `print`.
            os.write(2, b"Stopping when the runs that have begun are finished.\n")

        with signals.stopping(stop):
            if not once:
                output.remark(f"Working for {settings['server'] or ', '.join(sources)}.")
            if any(map(is_async, graphs)):
                done = await (serving.arun_once() if once else serving.arun())
            else:
                done = await asyncio.to_thread(serving.run_once if once else serving.run)
    output.remark("Stopped." if done is None else f"Resumed {count(len(done), 'thread')}.")


async def _open(stack: AsyncExitStack, name: str, source: Any) -> list[Any]:
    """The graphs that a function has returned, or yields for as long as `stack` is open."""
    try:
        if inspect.isawaitable(source):
            source = await source
        if inspect.isasyncgen(source):
            source = asynccontextmanager(lambda: source)()
        elif inspect.isgenerator(source):
            source = contextmanager(lambda: source)()
        if hasattr(source, "__aenter__"):
            source = await stack.enter_async_context(source)
        elif hasattr(source, "__enter__"):
            source = stack.enter_context(source)
    except Exception as error:
        raise EvidenceError(f"cannot open {name}: {type(error).__name__}: {error}") from error
    graphs = list(source) if isinstance(source, list | tuple) else [source]
    if not (graphs and all(hasattr(graph, "checkpointer") for graph in graphs)):
        raise EvidenceError(f"{name} gives a {type(source).__name__}, and not a compiled graph")
    return graphs


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from langgraph_evidence.record.canonical import timestamp

        try:
            say = output.say if record.levelno <= logging.INFO else output.remark
            say(f"{timestamp()[:19]}Z {record.getMessage()}")
            sys.stdout.flush()
        except OSError:  # A reader that has left must not fail the thread that is being resumed.
            self.handleError(record)


@contextmanager
def _printing() -> Iterator[None]:
    logger, printer = logging.getLogger("langgraph_evidence.worker"), _Printer()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(printer)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # Or an application that sets up logging would print each line again.
    try:
        yield
    finally:
        logger.removeHandler(printer)
        logger.setLevel(level)
        logger.propagate = propagate
