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
from functools import cache, partial
from unittest import mock

import typer

from langgraph_evidence import cli

_parser = cache(partial(typer.main.get_command, cli._app()))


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
    words = [os.fspath(arg) if isinstance(arg, os.PathLike) else str(arg) for arg in args]
    # Building the parser takes longer than most commands do, so all runs share one.
    with (
        mock.patch("typer.main.get_command", return_value=_parser()),
        mock.patch("sys.stdin", given),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        code = cli.main(words)
    # A fault of ours also exits with 2, and must not pass for a clean refusal.
    assert "LANGGRAPH_EVIDENCE_DEBUG" not in err.getvalue(), err.getvalue()
    return Done(code, out.getvalue(), err.getvalue())
