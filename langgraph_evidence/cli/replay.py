"""`replay`."""

from __future__ import annotations

import secrets
import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

from langgraph_evidence.cli import graphs, output, reading
from langgraph_evidence.cli.options import AsJson, Db, open_ledger, option, read_policy
from langgraph_evidence.errors import EvidenceError


def command(
    thread: reading.Thread,
    graph: Annotated[
        str | None, typer.Argument(metavar="MODULE:GRAPH", help="Not needed to inspect.")
    ] = None,
    mode: Annotated[str, option("NAME", "inspect, checkpoint_resume or fresh_run.")] = "inspect",
    at: Annotated[str | None, option("POINT", reading.POINT)] = None,
    same: Annotated[str | None, option("WHAT", "Pass on the same decisions, or actions.")] = None,
    key: Annotated[
        list[str] | None, option("NAME", "Or pass on this key's value. May be repeated.")
    ] = None,
    models: Annotated[str, option("HOW", "restored, or fresh to call them.")] = "restored",
    policy: Annotated[str | None, option("FILE", "By default, the graph's saver's.")] = None,
    doubles: Annotated[
        str | None, option("MODULE:DICT", "Stand-ins for gated functions, by name.")
    ] = None,
    app_version: Annotated[str | None, option("TEXT", "The application's version now.")] = None,
    manifest: Annotated[str | None, option("FILE", "By default, a new replay-ID.json.")] = None,
    plan: Annotated[bool, typer.Option("--plan", help="Write the manifest, and stop.")] = False,
    use_async: Annotated[bool, typer.Option("--async", help="The graph is async.")] = False,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Replay a thread on a scratch copy, and compare it with the record.

    No gated action runs, and the thread is not changed. Ungated code does run.
    """
    import asyncio

    from langgraph_evidence.replay import areplay, replay
    from langgraph_evidence.replay.result import sections

    if same and key:
        raise EvidenceError("choose one criterion: --same or --key")
    ledger, path = open_ledger(db), manifest or f"replay-{secrets.token_hex(4)}.json"
    thread = reading.thread_of(ledger, thread)
    options: dict[str, Any] = {"mode": mode, "at": at, "same": key or same, "models": models}
    options |= {"ledger": ledger, "policy": read_policy(policy), "manifest": path}
    options |= {"config": {"configurable": {"app_version": app_version}}, "plan": plan}
    loaded, options["doubles"] = graph and graphs.load(graph), doubles and graphs.load(doubles)
    with redirect_stdout(sys.stderr):  # What the application prints is not our result.
        if use_async:
            result = asyncio.run(areplay(loaded, thread, **options))
        else:
            result = replay(loaded, thread, **options)
    output.note(f"The manifest is in {path}.")
    if as_json:
        lists = {name: getattr(result, name) for name in ("restored", "ran", "discrepancies")}
        output.say_json(vars(result) | {k: [one._asdict() for one in v] for k, v in lists.items()})
    else:
        reading.show(result, False, sections)
    if result.passed is False:
        raise typer.Exit(1)
