"""What `demo` does: it writes its files, plays the tour, and then advises or opens a console."""

from __future__ import annotations

import itertools
import os
import shlex
from pathlib import Path

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.demo import graph, tour
from langgraph_evidence.demo.tour import Say
from langgraph_evidence.signing import new_key

DB, POLICY, KEY = "demo.db", "policy.toml", "demo-key"


def run(directory: Path, port: int | None, say: Say, remark: Say) -> None:
    """With a `port`, end in a console. `say` prints results, and `remark` prints on stderr."""
    if port is None:
        return _advise(*_play(directory, say), say)
    # Import and listen before any file is written: the extra can be missing, and the port taken.
    from langgraph_evidence.console.server import listen
    from langgraph_evidence.demo import serve

    with listen("127.0.0.1", port) as listener:
        home, _ = _play(directory, say)
        serve.run(home / DB, home / POLICY, home / KEY, listener, remark)


def _play(directory: Path, say: Say) -> tuple[Path, str]:
    """Return where the files are, and the id of the request that is left waiting."""
    home, (private, public) = _free_directory(directory, say), new_key()
    for name, text, mode in ((KEY, private, 0o600), (POLICY, graph.policy_text(public), 0o666)):
        (home / name).touch(mode, exist_ok=False)
        (home / name).write_text(text, "utf-8")
    say("A refund graph: up to 50 is paid by rule, and more needs a signature.", "")
    return home, tour.play(home / DB, Policy.from_file(home / POLICY), home / KEY, say)


def _advise(home: Path, waiting: str, say: Say) -> None:
    db, policy, key = (shlex.quote(str(home / name)) for name in (DB, POLICY, KEY))
    say(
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


def _free_directory(wanted: Path, say: Say) -> Path:
    """A directory with none of the demo's files. An earlier demo's may hold someone's work."""
    wanted.mkdir(parents=True, exist_ok=True)
    taken = [name for name in (DB, f"{DB}-wal", POLICY, KEY) if os.path.lexists(wanted / name)]
    if not taken:
        return wanted
    homes = (wanted / f"demo-{number}" for number in itertools.count(2))
    home = next(each for each in homes if not os.path.lexists(each))
    home.mkdir()
    say(f"{wanted / taken[0]} exists and is left as it is. This run uses {home}.", "")
    return home
