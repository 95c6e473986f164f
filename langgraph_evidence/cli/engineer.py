"""Commands for whoever builds the application: setting up, checking, and looking at state."""

from __future__ import annotations

import secrets
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from langgraph_evidence.approval.show import count
from langgraph_evidence.cli import files, output
from langgraph_evidence.cli.options import (
    POINT,
    AnyThread,
    AsJson,
    At,
    Db,
    Port,
    Since,
    Thread,
    Until,
    argument,
    db_was_typed,
    find_thread,
    open_ledger,
    option,
    read_policy,
)
from langgraph_evidence.errors import EvidenceError


def demo(
    directory: Annotated[
        str, typer.Option("--dir", metavar="DIR", help="Where to leave the demo's files.")
    ] = ".",
    console: Annotated[
        bool, typer.Option("--serve", help="Then open the web console, with a worker behind it.")
    ] = False,
    port: Port = 8000,
) -> None:
    """Run a refund graph through its gate, and leave a log to explore.

    It works offline, and writes demo.db, policy.toml and a throwaway key. If one of those names is
    taken, it uses a new subdirectory: no file is ever overwritten.
    """
    from langgraph_evidence.demo import start, tour

    try:
        start.run(
            Path(directory).expanduser(), port if console else None, output.say, output.remark
        )
    except tour.DemoFailed as failed:
        output.remark(*failed.args)
        raise typer.Exit(1) from None


def init(
    file: Annotated[
        str | None, argument("KEY.pub", "An OpenSSH public key, or - for stdin.")
    ] = None,
    key: Annotated[str | None, option("KEY.pub", "The same, as an option.")] = None,
    approver: Annotated[str, option("ID", "The key holder's id in the log.")] = "first-approver",
    out: Annotated[str, option("FILE", "A new file.")] = "policy.toml",
) -> None:
    """Write a starter policy that enrols a public key.

    Under it, every gate waits for that key's signature. No file is ever overwritten.
    """
    from langgraph_evidence.cli import starter

    given = [path for path in (file, key) if path is not None]
    if len(given) != 1:
        raise EvidenceError(
            "give one public key, such as ~/.ssh/id_ed25519.pub; "
            "`ssh-keygen -t ed25519` makes a new one"
        )
    files.create(out, starter.policy_text(approver, given[0]))
    output.say(f"Wrote {out}. Every gate now waits for {approver}; add rules to say otherwise.")


def check(
    context: typer.Context,
    contract: Annotated[str, option("FILE", "The contract.")],
    graph: Annotated[
        str | None, argument("MODULE:GRAPH", "The graph. Its module is imported.")
    ] = None,
    policy: Annotated[str | None, option("FILE", "By default, that of the graph's saver.")] = None,
    db: Db = None,
    write: Annotated[bool, typer.Option("--write", help="Draft FILE from the graph.")] = False,
    handoffs: Annotated[
        str | None, option("THREAD", "Print its finished tasks as JSON instead.")
    ] = None,
    allow_unknown: Annotated[
        bool, typer.Option("--allow-unknown", help="Do not fail on what cannot be known.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Check a graph, or recorded runs, against a contract.

    It checks the graph with its policy, or the runs in --db. No node runs.
    """
    from langgraph_evidence.contract import Contract, draft, recorded
    from langgraph_evidence.contract.check import check as check_graph
    from langgraph_evidence.contract.check import check_gates
    from langgraph_evidence.contract.findings import Findings

    if graph and not db_was_typed(context):
        db = None  # A database that is only in the environment is not part of a graph's check.
    if write:
        if graph is None or db or handoffs is not None:
            raise EvidenceError("--write drafts from a graph; give MODULE:GRAPH, and no database")
        files.create(contract, draft.draft(files.load_graph(graph)))
        return output.remark(
            f"Wrote {contract}. Add what each node requires and produces, and gates."
        )
    declared, found, checked = Contract.from_file(contract), Findings(), []
    if handoffs is not None:
        ledger = open_ledger(db)
        return output.say_json(ledger.handoffs(find_thread(ledger, handoffs), declared))
    if graph is None and not db:
        raise EvidenceError("give MODULE:GRAPH to check a graph, or --db to check recorded runs")
    if graph is not None:
        found = check_graph(files.load_graph(graph), declared, read_policy(policy))
        checked.append(count(len(declared.nodes), "node"))
    elif policy is not None:
        check_gates(declared, read_policy(policy), found)
    if db:
        threads = recorded.check_ledger(open_ledger(db), declared, found)
        checked.append(count(threads, "thread"))
    ok = found.ok(allow_unknown)
    if as_json:
        output.say_json({"ok": ok, "problems": found.problems, "unknown": found.unknown})
    else:
        problems = count(len(found.problems), "problem")
        tally = f"{problems}, {len(found.unknown):,} unknown" if found.lines() else "it holds"
        output.say(*found.lines(), f"Checked {' and '.join(checked)} against {contract}: {tally}.")
    if not ok:
        raise typer.Exit(1)


def replay(
    thread: Thread,
    graph: Annotated[str | None, argument("MODULE:GRAPH", "Not needed to inspect.")] = None,
    mode: Annotated[str, option("NAME", "inspect, checkpoint_resume or fresh_run.")] = "inspect",
    at: Annotated[str | None, option("POINT", POINT)] = None,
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
    """Replay a thread on a scratch copy, and compare with the record.

    No gated action runs, and the thread is not changed. Ungated code does run.
    """
    import asyncio

    from langgraph_evidence.replay import areplay
    from langgraph_evidence.replay import replay as replay_thread
    from langgraph_evidence.replay.result import sections

    if same and key:
        raise EvidenceError("choose one criterion: --same or --key")
    ledger, path = open_ledger(db), manifest or f"replay-{secrets.token_hex(4)}.json"
    thread = find_thread(ledger, thread)
    given: dict[str, Any] = {"mode": mode, "at": at, "same": key or same, "models": models}
    given |= {"ledger": ledger, "policy": read_policy(policy), "manifest": path}
    given |= {"config": {"configurable": {"app_version": app_version}}, "plan": plan}
    loaded = graph and files.load_graph(graph)
    given["doubles"] = doubles and files.load_graph(doubles)
    with redirect_stdout(sys.stderr):  # What the application prints is not our result.
        if use_async:
            result = asyncio.run(areplay(loaded, thread, **given))
        else:
            result = replay_thread(loaded, thread, **given)
    output.remark(f"The manifest is in {path}.")
    if as_json:
        lists = {name: getattr(result, name) for name in ("restored", "ran", "discrepancies")}
        output.say_json(vars(result) | {k: [one._asdict() for one in v] for k, v in lists.items()})
    else:
        output.show(result, False, sections)
    if result.passed is False:
        raise typer.Exit(1)


def state(thread: Thread, at: At = None, db: Db = None, as_json: AsJson = False) -> None:
    """Print a thread's state at any point, from the log alone."""
    ledger = open_ledger(db)
    output.show(ledger.state_at(find_thread(ledger, thread), at), as_json)


def diff(
    thread: Thread,
    before: Annotated[str, argument("BEFORE", POINT)],
    after: Annotated[str | None, argument("AFTER", "The same. By default, the end.")] = None,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Print what changed in a thread's state between two points."""
    ledger = open_ledger(db)
    output.show(ledger.diff(find_thread(ledger, thread), before, after), as_json)


def why(
    thread: Thread,
    key: Annotated[str, argument("KEY", "A key of the graph's state.")],
    contract: Annotated[str | None, option("FILE", "Also report what is stale.")] = None,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """List the versions of a state key: who or what set each, and why."""
    ledger = open_ledger(db)
    output.show(ledger.why(find_thread(ledger, thread), key, contract=contract), as_json)


def config(thread: Thread, at: At = None, db: Db = None, as_json: AsJson = False) -> None:
    """Print the config that LangGraph needs for a point in a thread.

    It is what `graph.get_state` or a fork takes, and is always JSON.
    """
    from langgraph_evidence.render import results

    ledger = open_ledger(db)
    found = ledger.state_at(find_thread(ledger, thread), at)
    if found["config"] is None:
        raise EvidenceError(" ".join(results.gaps(found)))
    output.remark(*results.gaps(found))
    output.say_json(found["config"])


def cost(
    prices: Annotated[str, option("FILE", "Your prices, per million tokens.")],
    thread: AnyThread = None,
    since: Since = None,
    until: Until = None,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Add up recorded tokens and their cost, by model.

    An unlisted model's cost is unknown.
    """
    ledger = open_ledger(db)
    thread = None if thread is None else find_thread(ledger, thread)
    output.show(ledger.cost(prices, thread, since=since, until=until), as_json)


COMMANDS = (demo, init, check, replay, state, diff, why, config, cost)
