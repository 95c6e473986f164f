"""How a command ends: a line that names the cause and an exit code, never a traceback."""

from __future__ import annotations

import io
import os
import re
import sys
import warnings
from collections.abc import Callable

import typer

from langgraph_evidence.cli import output
from langgraph_evidence.errors import EvidenceError, ReceiptRefused

# A password or a key can be typed as any argument, and so reach any message. These patterns would
# rather hide too much than too little.
_SECRETS = (
    (re.compile(r"(PRIVATE KEY-----).*", re.S), r"\1***"),
    (re.compile(r"(postgres[\w+]*:/+[^:/\s]*:).*@", re.I | re.S), r"\1***@"),
    (re.compile(r"(?<=\w:)[^\s/]\S{0,200}@"), "***@"),
    (re.compile(r"(password\s*=).*", re.I | re.S), r"\1***"),
)


def exit_code_of(run: Callable[[], None]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _tell("warning", str(message))
            try:
                run()
            finally:
                sys.stdout.flush()
    except typer.Exit as done:
        return done.exit_code
    except (KeyboardInterrupt, typer.Abort):
        output.remark("", "interrupted")
        return 130
    except BrokenPipeError:
        # The reader has left. Python would complain once more when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except ReceiptRefused as refusal:
        _tell("refused", str(refusal))
        return 1
    except Exception as error:
        if os.environ.get("LANGGRAPH_EVIDENCE_DEBUG"):
            raise
        _tell("error", _cause(error))
        if context := getattr(error, "ctx", None):
            output.remark(f"See `{context.command_path} --help`.")
        return 2
    return 0


def _cause(error: Exception) -> str:
    if isinstance(error, typer.TyperException):
        return error.format_message()
    if isinstance(error, EvidenceError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if type(error).__module__.partition(".")[0] in ("sqlite3", "psycopg"):
        return f"the database says: {error}"
    return (
        f"unexpected {type(error).__name__}: {error}; "
        "set LANGGRAPH_EVIDENCE_DEBUG=1 to see where it arose"
    )


def _tell(label: str, message: str) -> None:
    for pattern, replacement in _SECRETS:
        message = pattern.sub(replacement, message)
    # Postgres and libpq write their messages over several lines.
    output.remark(f"{label}: " + " ".join(line.strip() for line in message.split("\n")))
