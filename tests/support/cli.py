"""Runs a command in this process.

    done = run("verify", "--db", db, "--json")
    assert (done.code, done.json["ok"]) == (0, True)

`stdin` is piped input. `typed` is what a person enters at a terminal, one answer a line.
"""

import io
import json
import os
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest import mock

from langgraph_evidence.cli import main


@dataclass(frozen=True)
class Done:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def run(*args, stdin="", typed=None):
    given = io.TextIOWrapper(io.BytesIO((stdin if typed is None else typed).encode()), "utf-8")
    given.isatty = lambda: typed is not None
    out, err = io.StringIO(), io.StringIO()
    with mock.patch("sys.stdin", given), redirect_stdout(out), redirect_stderr(err):
        code = main([os.fspath(arg) if isinstance(arg, os.PathLike) else str(arg) for arg in args])
    # A fault of ours also exits with 2, and must not pass for a clean refusal.
    assert "LANGGRAPH_EVIDENCE_DEBUG" not in err.getvalue(), err.getvalue()
    return Done(code, out.getvalue(), err.getvalue())
