"""Runs the examples of a Markdown page, as a reader who types them in order would.

The `python` blocks of a page share one namespace, and may use `await` at the top level. They run in
an empty directory that holds a `policy.toml` (the tests' own, see `tests/conftest.py`). HOME is
temporary, and `~/.ssh/id_ed25519` is finance-lead's key. A page whose code names `DATABASE_URL`
finds an empty Postgres schema in that environment variable.

A `toml` block is a policy if its info string or its first line names `policy.toml`. It is parsed,
and is `policy.toml` for the blocks after it. Each `ssh-ed25519 AAAA...` in it becomes a real key:
the first is the one in `~/.ssh`. Any other `toml` block must at least be TOML.

A comment on the line before a block changes how it is taken:

    <!-- test: skip -->      not run; a reason may follow the word. Python must still compile
    <!-- test: output -->    the block is what the `python` block before it prints

A page that says `<!-- continues: gates.md -->` runs after the first `python` block of that page.

The pages in docs/start/ are typed into a shell instead: see `walk`.
"""

import ast
import asyncio
import inspect
import io
import itertools
import os
import pty
import re
import shutil
import subprocess
import sys
import textwrap
import tomllib
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from langgraph_evidence import Policy
from tests.support.keys import Key
from tests.support.programs import REPOSITORY

_BLOCK = re.compile(
    r"^(?: *<!-- test: (?P<mark>\w+)[^\n]*-->\n+)?"
    r"(?P<fence> *`{3,})(?P<info>[^\n]*)\n(?P<text>.*?)^(?P=fence)$",
    re.MULTILINE | re.DOTALL,
)
_PLACEHOLDER = re.compile(r"(?<![\w-])ssh-ed25519 AAAA\w*(\.\.\.|…)")
_CONTINUES = re.compile(r"<!-- continues: (\S+) -->")
_REQUEST_ID = re.compile(r"\b[0-9a-f]{32}\b")
_QUESTION = re.compile(r"^(Verdict \(.*\): |Reason: |.* \[y/N\] )(.*)\n", re.MULTILINE)


@dataclass(frozen=True)
class Block:
    info: str
    text: str
    mark: str | None
    line: int

    @property
    def language(self):
        return self.info.partition(" ")[0]

    @property
    def is_policy(self):
        return "policy.toml" in self.info + self.text.partition("\n")[0]


def blocks(page):
    text = page.read_text(encoding="utf-8")
    return [
        Block(
            found["info"].strip(),
            textwrap.dedent(found["text"]),
            found["mark"],
            text.count("\n", 0, found.start("text")),
        )
        for found in _BLOCK.finditer(text)
    ]


def row_kinds():
    """Every kind of row in the tables of docs/format.md."""
    text = (REPOSITORY / "docs" / "format.md").read_text(encoding="utf-8")
    tables = "".join(re.findall(r"^\| Kind \|.*\n((?:\|.*\n)+)", text, re.MULTILINE))
    first_cells = "".join(re.findall(r"^\|([^|]*)", tables, re.MULTILINE))
    return re.findall(r"`(\w+)`", first_cells)


def run(page, namespace, keys):
    """Run a page in the current directory, with the current HOME."""
    ssh = Path.home() / ".ssh"
    ssh.mkdir()
    shutil.copy(keys.lead.path, ssh / "id_ed25519")
    shutil.copy(f"{keys.lead.path}.pub", ssh / "id_ed25519.pub")
    Path("policy.toml").write_text(keys.policy_text(), encoding="utf-8")

    printed = None
    with asyncio.Runner() as runner:
        for name in _CONTINUES.findall(page.read_text(encoding="utf-8")):
            other = page.with_name(name)
            first = next(block for block in blocks(other) if block.language == "python")
            _execute(_compile(first, other), namespace, runner)
        for block in blocks(page):
            where = f"{page.name}:{block.line}"
            assert block.mark in (None, "skip", "output"), f"{where}: unknown mark {block.mark}"
            if block.mark == "output":
                assert printed == block.text, f"{where}: the example printed\n{printed}"
            elif block.language == "python":
                code = _compile(block, page)
                printed = None if block.mark else _execute(code, namespace, runner)
            elif block.language == "toml" and not block.mark:
                tomllib.loads(block.text)
                if block.is_policy:
                    _install_policy(block.text, keys, ssh)


def _compile(block, page):
    # Padded, so that a traceback points at the page's own lines.
    return compile("\n" * block.line + block.text, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


def _execute(code, namespace, runner):
    with redirect_stdout(io.StringIO()) as output:
        result = eval(code, namespace)
        if inspect.iscoroutine(result):
            runner.run(result)
    return output.getvalue()


def _install_policy(text, keys, directory):
    others = (Key.create(directory / f"other-{number}") for number in itertools.count())
    supply = itertools.chain([keys.lead], others)
    text = _PLACEHOLDER.sub(lambda found: next(supply).public, text)
    Path("policy.toml").write_text(text, encoding="utf-8")
    Policy.from_file("policy.toml")


def walk(page, directory):
    """Follow a start page in an empty directory, as its reader would.

    A block such as `python agent.py` is saved under that name. In a `console` block, each `$` line
    runs at a terminal, and must succeed and print the lines below it. There, `...` stands for any
    text, and what follows one of `sign`'s questions is typed. A request's id stands for the real
    one, also where a later command gives its first eight characters.
    """
    real_ids = {}
    for block in blocks(page):
        if block.mark == "skip":
            continue
        if block.language != "console":
            _, name = block.info.split()
            (directory / name).write_text(block.text, encoding="utf-8")
            continue
        for step in re.split(r"(?m)^\$ ", block.text)[1:]:
            for sample, real in real_ids.items():
                step = step.replace(sample, real).replace(sample[:8], real[:8])
            command, _, shown = step.partition("\n")
            answers = [answer for _, answer in _QUESTION.findall(shown)]
            printed = _type(command, answers, directory)
            expected = _QUESTION.sub(r"\1", shown)
            new_ids = [id for id in _REQUEST_ID.findall(expected) if id not in real_ids.values()]
            real_ids.update(zip(new_ids, _REQUEST_ID.findall(printed), strict=False))
            for sample, real in real_ids.items():
                expected = expected.replace(sample, real)
            parts = [re.escape(" ".join(part.split())) for part in expected.split("...")]
            assert re.fullmatch(".*".join(parts), " ".join(printed.split())), (
                f"{page.name}:{block.line}: `{command}` printed\n{printed}"
            )


def _type(command, answers, directory):
    """What a command prints. Any question beyond `answers`, such as a passphrase, gets Enter."""
    programs = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {"PATH": programs, "HOME": str(directory), "PYTHONPATH": str(REPOSITORY)}
    keyboard, terminal = pty.openpty()
    try:
        os.write(keyboard, "\n".join([*answers, "", "", ""]).encode())
        done = subprocess.run(
            command,
            shell=True,
            cwd=directory,
            env=environment,
            stdin=terminal,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=120,
            start_new_session=True,  # Or ssh-keygen would ask on the terminal that runs the tests.
        )
    finally:
        os.close(keyboard)
        os.close(terminal)
    assert done.returncode == 0, f"`{command}` failed:\n{done.stdout}"
    return done.stdout
