"""`demo`."""

from __future__ import annotations

import itertools
import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from langgraph_evidence.cli import files, output, serve

DB, POLICY, KEY = "demo.db", "policy.toml", "demo-key"


def command(
    directory: Annotated[
        str, typer.Option("--dir", metavar="DIR", help="Where to leave the demo's files.")
    ] = ".",
    console: Annotated[
        bool, typer.Option("--serve", help="Then open the web console, with a worker behind it.")
    ] = False,
    port: serve.Port = 8000,
) -> None:
    """Run a refund graph through its gate, offline, and leave a log to explore.

    It writes demo.db, policy.toml and a throwaway key. If one of those names is taken, it uses a
    new subdirectory: no file is ever overwritten.
    """
    from langgraph_evidence.approval.policy import Policy
    from langgraph_evidence.demo import graph, tour
    from langgraph_evidence.signing import new_key

    if console:  # Before any file is written: the extra can be missing, and the port taken.
        from langgraph_evidence.demo import serve as demo_serve

        listener = serve.listen("127.0.0.1", port)
    home = _free_directory(Path(directory).expanduser())
    private, public = new_key()
    files.create(home / KEY, private, 0o600)
    files.create(home / POLICY, graph.policy_text(public))
    output.say("A refund graph: up to 50 is paid by rule, and more needs a signature.", "")
    waiting = tour.tell(home / DB, Policy.from_file(home / POLICY), home / KEY)
    if console:
        with listener:
            return demo_serve.run(home / DB, home / POLICY, home / KEY, listener)

    db, policy, key = (shlex.quote(str(home / name)) for name in (DB, POLICY, KEY))
    output.say(
        "",
        f"Left for you: {db}, {policy} and {key}.",
        "That key is a throwaway. A real approver's key never sits beside the application.",
        "",
        "One more refund waits for your signature. Try:",
        f"  langgraph-evidence pending --db {db}",
        f"  langgraph-evidence sign {waiting[:8]} --key {key} --db {db}",
        f"  langgraph-evidence log order-2 --db {db}",
        f"  langgraph-evidence verify --db {db} --policy {policy}",
    )


def _free_directory(wanted: Path) -> Path:
    """Even the files of an earlier demo may hold someone's work by now."""
    wanted.mkdir(parents=True, exist_ok=True)
    taken = [name for name in (DB, f"{DB}-wal", POLICY, KEY) if os.path.lexists(wanted / name)]
    if not taken:
        return wanted
    homes = (wanted / f"demo-{number}" for number in itertools.count(2))
    home = next(each for each in homes if not os.path.lexists(each))
    home.mkdir()
    output.say(f"{wanted / taken[0]} exists and is left as it is. This run uses {home}.", "")
    return home
