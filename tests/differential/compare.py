"""One program on LangGraph's saver and on ours, each in a process of its own under a watchdog."""

import faulthandler
import gc
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from langgraph_evidence import Policy
from tests.differential.player import Player, Side
from tests.differential.programs import GATED, ORDERED, RACED
from tests.support.backend import TIMEOUT
from tests.support.postgres import fresh_schema
from tests.support.workers import PRELOAD


class Site(NamedTuple):
    server: str | None
    """The URL of a Postgres server."""
    policy: Path
    key: Path
    patience: float = 30
    """A step that takes this many seconds hangs."""


class Played(NamedTuple):
    seen: list
    """What the application saw, as (what, value)."""
    faults: list
    broke_off: str | None
    """The stacks of a hang, or how the process died."""


class NotComparable(Exception):
    """The program does not end on LangGraph's saver."""


def differences(site, saver, steps):
    """How our saver does worse than LangGraph's, or differs from it, in words."""
    theirs = watched(site, saver, steps, ours=False)
    if theirs.broke_off:
        raise NotComparable(theirs.broke_off)
    return list(judge(theirs, watched(site, saver, steps, ours=True)))


def judge(theirs, ours):
    for (what, expected), (_, seen) in zip(theirs.seen, ours.seen, strict=False):
        if seen != expected:
            yield f"{what} differs:\n{_first_difference(expected, seen)}"
            break  # The rest follows from it.
    if ours.broke_off:
        yield ours.broke_off
    yield from (fault for fault in ours.faults if fault not in theirs.faults)


def _first_difference(theirs, ours):
    if isinstance(theirs, list) and isinstance(ours, list) and len(theirs) == len(ours):
        theirs, ours = next(pair for pair in zip(theirs, ours, strict=True) if pair[0] != pair[1])
    return f"  LangGraph's: {theirs}\n  ours:        {ours}"


def watched(site, saver, steps, ours):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*PRELOAD, __name__])
    schema = fresh_schema(site.server) if "postgres" in saver else nullcontext()
    in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None  # No waiting for a disk.
    with tempfile.TemporaryDirectory(dir=in_memory) as directory, schema as url:
        inside, outside = context.Pipe(duplex=False)
        stacks, news = Path(directory, "stacks"), {"seen": [], "fault": []}
        args = site, saver, url or f"{directory}/app.db", steps, ours, outside, stacks
        process = context.Process(target=_play, args=args, daemon=True)
        process.start()
        outside.close()
        try:
            while inside.poll(site.patience if news["seen"] else TIMEOUT):
                kind, item = inside.recv()
                if kind == "end":
                    return Played(*news.values(), item)
                news[kind].append(item)
            os.kill(process.pid, signal.SIGUSR1)
            process.join(TIMEOUT)
            last = news["seen"][-1][0] if news["seen"] else "nothing"
            return Played(*news.values(), f"it hangs after {last}:\n{stacks.read_text()}")
        except EOFError:
            process.join()
            return Played(*news.values(), f"it died with {process.exitcode}:\n{stacks.read_text()}")
        finally:
            process.kill()
            process.join()
            inside.close()


def _play(site, saver, db, steps, ours, outside, stacks):
    logging.disable()
    gc.freeze()  # Collections then skip all that was imported.
    faulthandler.enable(file := stacks.open("w"))
    faulthandler.register(signal.SIGUSR1, file, chain=True)  # Dump the stacks, and die.
    ignored = set()
    sys.unraisablehook = lambda lost: ignored.add(f"a finaliser raised {lost.exc_type.__name__}")
    try:
        with Side(saver, db, Policy.from_file(site.policy) if ours else None) as backend:
            player = Player(backend, site.key, lambda *seen: outside.send(("seen", seen)))
            player.tell("the start", None)
            player.play(steps)
            player.end()
            for fault in [*(_check_record(player) if ours else ()), *ignored]:
                outside.send(("fault", fault))
    except BaseException:
        outside.send(("end", traceback.format_exc()))
    else:
        outside.send(("end", None))


def _check_record(player):
    ledger, names = player.backend.ledger, (*ORDERED, RACED, GATED)
    deadline = time.monotonic() + 5  # A collected stream's last row is written in the background.
    while (unended := _unended(ledger)) and time.monotonic() < deadline:
        time.sleep(0.05)
    yield from (f"a run in {name} has no end row" for name in unended)
    yield from (f"verify: {problem}" for problem in ledger.verify().problems)
    before = {name: player.history(name) for name in names}
    ledger.rebuild()
    yield from (f"rebuild changed {name}" for name in names if player.history(name) != before[name])


def _unended(ledger):
    rows = Counter((row.thread, row.kind) for row in ledger.rows())
    return {name for name, _ in rows if rows[name, "run"] > rows[name, "end"]}
