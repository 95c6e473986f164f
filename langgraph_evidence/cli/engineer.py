"""Commands for whoever builds the application: setting up, checking, and looking at state."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from langgraph_evidence.approval.show import count
from langgraph_evidence.cli import files, options, output
from langgraph_evidence.cli.options import AsJson, Db, argument, flag, open_ledger, option, optional
from langgraph_evidence.cli.trying import backtest, replay
from langgraph_evidence.cli.worker import worker
from langgraph_evidence.errors import EvidenceError


def demo(
    directory: str = typer.Option(
        ".", "--dir", metavar="DIR", help="Where to leave the demo's files."
    ),
    console: bool = flag("--serve", "Then open the web console, with a worker behind it."),
    port: options.Port = 8000,
) -> None:
    """Run a refund graph through its gate, and leave a log to explore.

    It works offline, and writes demo.db, policy.toml and a throwaway key. If one of those names is
    taken, it uses a new subdirectory. With --serve, it reopens an earlier demo that it finds there.
    """
    from langgraph_evidence.demo import tour

    try:
        tour.run(Path(directory).expanduser(), port if console else None, output.say, output.remark)
    except tour.DemoFailed as failed:
        output.remark(*failed.args)
        raise typer.Exit(1) from None


def init(
    file: Annotated[
        str | None, argument("KEY.pub", "An OpenSSH public key, or - for stdin.")
    ] = None,
    key: str | None = optional("KEY.pub", "The same, as an option."),
    approver: str = optional("ID", "The key holder's id in the log.", default="first-approver"),
    out: str = optional("FILE", "A new file.", default="policy.toml"),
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
    policy: str | None = optional("FILE", "By default, that of the graph's saver."),
    db: Db = None,
    write: bool = flag("--write", "Draft FILE from the graph."),
    handoffs: str | None = optional("THREAD", "Print its finished tasks as JSON instead."),
    allow_unknown: bool = flag("--allow-unknown", "Do not fail on what cannot be known."),
    as_json: AsJson = False,
) -> None:
    """Check a graph, or recorded runs, against a contract.

    It checks the graph with its policy, or the runs in --db. No node runs.
    """
    from langgraph_evidence.contract import Contract, draft, recorded
    from langgraph_evidence.contract.check import check as check_graph
    from langgraph_evidence.contract.check import check_gates
    from langgraph_evidence.contract.findings import Findings

    if graph and not options.db_was_typed(context):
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
        ledger, thread = options.open_thread(db, handoffs)
        return output.say_json(ledger.handoffs(thread, declared))
    if graph is None and not db:
        raise EvidenceError("give MODULE:GRAPH to check a graph, or --db to check recorded runs")
    if graph is not None:
        found = check_graph(files.load_graph(graph), declared, options.read_policy(policy))
        checked.append(count(len(declared.nodes), "node"))
    elif policy is not None:
        check_gates(declared, options.read_policy(policy), found)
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


def state(
    thread: options.Thread, at: options.At = None, db: Db = None, as_json: AsJson = False
) -> None:
    """Print a thread's state at any point, from the log alone."""
    ledger, thread = options.open_thread(db, thread)
    output.show(ledger.state_at(thread, at), as_json)


def diff(
    thread: options.Thread,
    before: Annotated[str, argument("BEFORE", options.POINT)],
    after: Annotated[str | None, argument("AFTER", "The same. By default, the end.")] = None,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Print what changed in a thread's state between two points."""
    ledger, thread = options.open_thread(db, thread)
    output.show(ledger.diff(thread, before, after), as_json)


def why(
    thread: options.Thread,
    key: Annotated[str, argument("KEY", "A key of the graph's state.")],
    contract: str | None = optional("FILE", "Also report what is stale."),
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """List the versions of a state key: who or what set each, and why."""
    ledger, thread = options.open_thread(db, thread)
    output.show(ledger.why(thread, key, contract=contract), as_json)


def config(
    thread: options.Thread, at: options.At = None, db: Db = None, as_json: AsJson = False
) -> None:
    """Print the config that LangGraph needs for a point in a thread.

    It is what `graph.get_state` or a fork takes, and is always JSON.
    """
    from langgraph_evidence.render import results

    ledger, thread = options.open_thread(db, thread)
    found = ledger.state_at(thread, at)
    if found["config"] is None:
        raise EvidenceError(" ".join(results.gaps(found)))
    output.remark(*results.gaps(found))
    output.say_json(found["config"])


def cost(
    prices: Annotated[str, option("FILE", "Your prices, per million tokens.")],
    thread: options.AnyThread = None,
    since: options.Since = None,
    until: options.Until = None,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Add up recorded tokens and their cost, by model.

    An unlisted model's cost is unknown.
    """
    ledger, thread = options.open_thread(db, thread)
    output.show(ledger.cost(prices, thread, since=since, until=until), as_json)


COMMANDS = (demo, init, worker, check, backtest, replay, state, diff, why, config, cost)
