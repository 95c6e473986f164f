"""`check`."""

from __future__ import annotations

from typing import Annotated

import typer

from langgraph_evidence.cli import files, graphs, output, reading
from langgraph_evidence.cli.options import AsJson, Db, db_was_typed, open_ledger, read_policy
from langgraph_evidence.errors import EvidenceError


def command(
    context: typer.Context,
    contract: Annotated[str, typer.Option("--contract", metavar="FILE", help="The contract.")],
    graph: Annotated[
        str | None,
        typer.Argument(metavar="MODULE:GRAPH", help="The graph. Its module is imported."),
    ] = None,
    policy: Annotated[
        str | None, typer.Option(metavar="FILE", help="By default, that of the graph's saver.")
    ] = None,
    db: Db = None,
    write: Annotated[bool, typer.Option("--write", help="Draft FILE from the graph.")] = False,
    handoffs: Annotated[
        str | None, typer.Option(metavar="THREAD", help="Print its finished tasks as JSON instead.")
    ] = None,
    allow_unknown: Annotated[
        bool, typer.Option("--allow-unknown", help="Do not fail on what cannot be known.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Hold a graph and its policy, or the runs in --db, against a contract. No node runs."""
    from langgraph_evidence.contract import Contract, check, draft, recorded
    from langgraph_evidence.contract.findings import Findings

    if graph and not db_was_typed(context):
        db = None  # A database that is only in the environment is not part of a graph's check.
    if write:
        if graph is None or db or handoffs is not None:
            raise EvidenceError("--write drafts from a graph; give MODULE:GRAPH, and no database")
        files.create(contract, draft.draft(graphs.load(graph)))
        return output.note(
            f"Wrote {contract}. Add what each node requires and produces, and gates."
        )
    declared, found, checked = Contract.from_file(contract), Findings(), []
    if handoffs is not None:
        ledger = open_ledger(db)
        return output.say_json(ledger.handoffs(reading.thread_of(ledger, handoffs), declared))
    if graph is None and not db:
        raise EvidenceError("give MODULE:GRAPH to check a graph, or --db to check recorded runs")
    if graph is not None:
        found = check.check(graphs.load(graph), declared, read_policy(policy))
        checked.append(output.count(len(declared.nodes), "node"))
    elif policy is not None:
        check.check_gates(declared, read_policy(policy), found)
    if db:
        threads = recorded.check(open_ledger(db)._session, declared, found)
        checked.append(output.count(threads, "thread"))
    ok = found.ok(allow_unknown)
    if as_json:
        output.say_json({"ok": ok, "problems": found.problems, "unknown": found.unknown})
    else:
        problems = output.count(len(found.problems), "problem")
        tally = f"{problems}, {len(found.unknown):,} unknown" if found.lines() else "it holds"
        output.say(*found.lines(), f"Checked {' and '.join(checked)} against {contract}: {tally}.")
    if not ok:
        raise typer.Exit(1)
