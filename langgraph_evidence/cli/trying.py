"""Commands that try a change against the record: of the policy, a prompt or a model."""

from __future__ import annotations

import re
import secrets
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, Any

import typer

from langgraph_evidence.cli import files, options, output
from langgraph_evidence.cli.options import AsJson, Db, argument, flag, open_ledger, optional
from langgraph_evidence.errors import EvidenceError


def backtest(
    policy: Annotated[str, argument("POLICY", "The policy file to try.")],
    since: options.Since = None,
    until: options.Until = None,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Count what a policy would have done with recorded actions.

    Limits are included, and nothing runs. With --since, tool calls that met no gate count too.
    """
    from rich.console import Console

    from langgraph_evidence.approval.policy_lint import OBSERVING

    warnings.filterwarnings("ignore", f".*{re.escape(OBSERVING)}")  # It is ignored here.
    with Console(stderr=True).status("Reading the log"):
        result = open_ledger(db).backtest(policy, since=since, until=until)
    output.show(result, as_json)
    if result["damaged"]:
        raise typer.Exit(1)


def replay(
    thread: Annotated[
        str | None, argument("THREAD", "Its id, or a unique prefix. Left out with --since.")
    ] = None,
    graph: Annotated[str | None, argument("MODULE:GRAPH", "Not needed to inspect.")] = None,
    mode: str | None = optional("NAME", "inspect (the default), checkpoint_resume or fresh_run."),
    at: str | None = optional("POINT", options.POINT),
    same: str | None = optional("WHAT", "Pass on the same decisions, or actions."),
    key: list[str] | None = optional("NAME", "Or pass on this key's value. May be repeated."),
    models: str = optional("HOW", "restored, or fresh to call them.", default="restored"),
    policy: str | None = optional("FILE", "By default, the graph's saver's."),
    doubles: str | None = optional("MODULE:DICT", "Stand-ins for gated functions, by name."),
    app_version: str | None = optional("TEXT", "The application's version now."),
    manifest: str | None = optional("FILE", "By default replay-ID.json. With --since, a folder."),
    plan: bool = flag("--plan", "Write the manifest, and stop."),
    use_async: bool = flag("--async", "The graph is async."),
    db: Db = None,
    as_json: AsJson = False,
    since: options.Since = None,
    until: options.Until = None,
    only: list[str] | None = optional("THREAD", "With --since, this thread. May be repeated."),
) -> None:
    """Replay threads on scratch copies, and compare with the record.

    It takes one THREAD, or with --since all that the graph ran in a period. No gated action runs,
    and no thread is changed. Ungated code does run.
    """
    if same and key:
        raise EvidenceError("choose one criterion: --same or --key")
    path = manifest or f"replay-{secrets.token_hex(4)}{'.json' * (since is None)}"
    given: dict[str, Any] = {"same": key or same, "models": models, "plan": plan}
    if since is not None:
        if graph is not None or at is not None or ":" not in (thread or ":"):
            raise EvidenceError(
                "--since chooses the threads; give MODULE:GRAPH, and no THREAD or --at"
            )
        if mode not in (None, "fresh_run" if thread else "inspect"):
            raise EvidenceError(
                "with --since, the mode is fresh_run with a graph, and inspect without"
            )
        ledger, graph = open_ledger(db), thread
        given |= {"since": since, "until": until, "same": key or same or "decisions"}
        given["threads"] = only or None
    elif thread is None or until is not None or only:
        raise EvidenceError("give a THREAD, or for many a period: --since, and perhaps --until")
    else:
        ledger, thread = options.open_thread(db, thread)
        given |= {"thread": thread, "mode": "inspect" if mode is None else mode, "at": at}
    given |= {"ledger": ledger, "policy": options.read_policy(policy)}
    given["config"] = {"configurable": {"app_version": app_version}}
    given["graph"] = files.load_graph(graph) if graph else None
    given["doubles"] = doubles and files.load_graph(doubles)
    if (_replay_one if since is None else _replay_many)(given, path, use_async, as_json) is False:
        raise typer.Exit(1)


def _replay_one(given: dict[str, Any], path: str, use_async: bool, as_json: bool) -> bool | None:
    from langgraph_evidence.replay.result import sections

    result = _call("replay", use_async, manifest=path, **given)
    output.remark(f"The manifest is in {path}.")
    if as_json:
        lists = {name: getattr(result, name) for name in ("restored", "ran", "discrepancies")}
        output.say_json(vars(result) | {k: [one._asdict() for one in v] for k, v in lists.items()})
    else:
        output.show(result, False, sections)
    passed: bool | None = result.passed
    return passed


def _replay_many(given: dict[str, Any], path: str, use_async: bool, as_json: bool) -> bool | None:
    from langgraph_evidence.replay.many import Replays, sections

    with _progress_bar() as progress:
        result: Replays = _call(
            "replay_many", use_async, manifests=path, progress=progress, **given
        )
    output.remark(f"The manifests are in {path}.")
    if as_json:
        outcomes = [
            one._asdict() | {"notes": [note._asdict() for note in one.notes]}
            for one in result.outcomes
        ]
        output.say_json(vars(result) | {"outcomes": outcomes})
    else:
        output.show(result, False, sections)
    if any("models are restored" in note.detail for one in result.outcomes for note in one.notes):
        output.remark("For a changed prompt or model, add --models fresh. That calls the model.")
    return result.passed


def _call(name: str, use_async: bool, **given: Any) -> Any:
    import asyncio

    from langgraph_evidence import replay as api

    with redirect_stdout(sys.stderr):  # What the application prints is not our result.
        if use_async:
            return asyncio.run(getattr(api, f"a{name}")(**given))
        return getattr(api, name)(**given)


@contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], None]]:
    """On stderr, if that is a terminal."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console, columns = Console(stderr=True), (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Replaying", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
