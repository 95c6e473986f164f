"""Taking the record out of an export's folder, which is untrusted input.

Only its rows, values, policies and seal are taken, and only if they have their hashes and are all
that the folder lists. Whether the signatures and the seal hold is for the verifier to say.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import NEWEST_FORMAT, Json, parse, sha256
from langgraph_evidence.record.encode import Value
from langgraph_evidence.record.rows import NewerFormat, Row, broken_link
from langgraph_evidence.record.seal import Seal
from langgraph_evidence.requests import index
from langgraph_evidence.store import read
from langgraph_evidence.store.loaded import UNSTORABLE, WITHHELD_AS, Tables
from langgraph_evidence.verify import archived
from langgraph_evidence.verify import standalone as verifier
from langgraph_evidence.verify.standalone import need

_RECORD = ("threads.jsonl", "rows.jsonl", "values.jsonl", "policies.jsonl", "seal.jsonl")
_TYPES = {"v": int, "log": str, "threads": int, "redacted": bool}
_FAULTS = (verifier.Fault, EvidenceError, *verifier.MALFORMED, *UNSTORABLE)


class Export:
    def __init__(self, folder: Path) -> None:
        if not any((folder / name).is_file() for name in ("SHA256SUMS", "manifest.json")):
            raise EvidenceError(
                f"{folder} is a folder, but not an export: it has no manifest.json. Name a "
                "database, or the folder that holds report.html"
            )
        self.folder = folder

    @cached_property
    def manifest(self) -> Mapping[str, Json]:
        with _reading(self.folder) as files:
            said: dict[str, Json] = parse(files.whole("manifest.json"))
            if type(said["v"]) is int and said["v"] > NEWEST_FORMAT:
                raise NewerFormat(said["v"])
            ends = (end for end in (said["since"], said["until"]) if end is not None)
            need(all(map(verifier.TIME.fullmatch, (said["time"], *ends))), "a time is malformed")
            for key, kind in _TYPES.items():
                need(type(said[key]) is kind, f"its field {key!r} is malformed")
            for texts in ([] if said["chosen"] is None else said["chosen"], said.get("names", [])):
                need(type(texts) is list and {*map(type, texts)} <= {str}, "a list is malformed")
            if "containing" in said:
                search = type(said["containing"]), type(said["whole_words"])
                need(search == (str, bool), "its search is malformed")
            files.finish()
        return said

    def load(self, tables: Tables) -> None:
        said = self.manifest
        tables.name(said["v"], said["log"])
        with _reading(self.folder) as files:
            digests = []
            for text in files.rest("policies.jsonl"):
                digests.append(sha256(text))
                tables.add_policy(text)
            need(digests == said["policies"], "these are not the policies that the manifest lists")
            for _ in range(said["threads"]):
                self._load_thread(files, parse(files.next("threads.jsonl")), tables)
            for first in (lines := [*files.rest("seal.jsonl")])[:1]:
                number = parse(Seal.parse(first).statement)["number"]
                need(all(type(parse(leaf)["thread"]) is str for leaf in lines[1:]), "it is no seal")
                tables.add_seal(number, first, lines[1:])
            for name in _RECORD:
                need(next(files.rest(name), None) is None, "it is one more than the export lists")
            files.finish()

    def _load_thread(self, files: _Files, entry: Json, tables: Tables) -> None:
        thread, rows, values, hashed = (entry[key] for key in ("thread", "rows", "values", "hash"))
        types = [type(each) for each in (thread, rows, values)]
        need(types == [str, int, int] and rows > 0, "a type is amiss")
        last, newest, about_requests = None, "", []
        for seq in range(1, rows + 1):
            row = Row(thread, seq, files.next("rows.jsonl"))
            if rows == 1 and type(row) is kinds.Archived:
                row = kinds.Archived(thread, row.fields["seq"], row.body)
                archived.check_form(row, self.manifest["log"], self.manifest["v"])
            elif broken := broken_link(row, last, self.manifest["log"], self.manifest["v"]):
                raise verifier.Fault(f"row {broken[0]} of thread {thread[:80]!r}: {broken[1]}")
            tables.add_row(last := row)
            about_requests += [row] if row.request else []
            if isinstance(row, kinds.Deleted):
                newest = ""
            elif isinstance(row, kinds.Checkpoint) and not row.ns:
                newest = max(newest, row.checkpoint)
        need(last and last.hash == hashed, "the thread's last row was changed")
        files.place = f"rows.jsonl, among the requests of thread {thread[:80]!r}"
        tables.add_thread(thread, newest, index.cases(about_requests).values())
        start = f'{{"thread":{verifier.dump(thread)},'
        lines = (files.next("values.jsonl") for _ in range(values))
        tables.add_values(thread, (_value(line, start) for line in lines))


def _value(line: str, start: str) -> Value:
    if not (line.startswith(start) and (found := verifier.VALUE.match(line, len(start)))):
        raise verifier.Fault("a value is missing here or above, or was changed")
    (digest, salt, why, check), rest = found.groups(), line[found.end() :]
    value = Value(digest, salt or why, rest[8:-1])
    stands_in = why in WITHHELD_AS and sha256(digest + why + value.body) == check
    intact = rest[:8] == ',"body":' and rest[-1] == "}"
    need(intact and (read.is_sound(value) if salt else stands_in), "the value was changed")
    return value


class _Files:
    """Reads files side by side, each once, and knows the `place` that it read last."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.place, self._folder, self._stack = "", folder, stack
        self._lines: dict[str, Iterator[tuple[int, bytes]]] = {}
        self._hashes: dict[str, Any] = {}

    def _open(self, name: str) -> Iterator[bytes]:
        self.place, path = name, self._folder / name
        need(path.is_file(), "the file is missing")  # A pipe or a device would never end.
        return self._stack.enter_context(path.open("rb"))

    def whole(self, name: str) -> str:
        self._hashes[name] = hashlib.sha256(data := b"".join(self._open(name)))
        return data.decode()

    def rest(self, name: str) -> Iterator[str]:
        if name not in self._lines:
            self._lines[name], self._hashes[name] = enumerate(self._open(name), 1), hashlib.sha256()
        self.place = name
        for number, line in self._lines[name]:
            self.place = f"{name} line {number}"
            self._hashes[name].update(line)
            plain = line.endswith(b"\n") and not line.endswith(b"\r\n")
            need(plain, "its ending was changed, as when a file is cut short or saved by an editor")
            yield line[:-1].decode()

    def next(self, name: str) -> str:
        if (line := next(self.rest(name), None)) is None:
            raise verifier.Fault("it has fewer lines than the export lists")
        return line

    def finish(self) -> None:
        """Compares what was read with SHA256SUMS. Other files may be gone or changed."""
        listed = set(self._open("SHA256SUMS"))
        for name, hashed in self._hashes.items():
            self.place, line = name, f"{hashed.hexdigest()}  {name}\n"
            need(line.encode() in listed, "it differs from SHA256SUMS")


@contextmanager
def _reading(folder: Path) -> Iterator[_Files]:
    """Turns whatever is wrong with the files into one error that names the place."""
    with ExitStack() as stack:
        files = _Files(folder, stack)
        try:
            yield files
        except NewerFormat:
            raise
        except OSError as error:
            raise EvidenceError(f"cannot read {folder / files.place}: {error.strerror}") from error
        except _FAULTS as error:
            why = "it stands twice, or is malformed" if isinstance(error, UNSTORABLE) else None
            raise EvidenceError(
                f"the export in {folder} is damaged, so it is not read: {files.place}: "
                f"{why or verifier.cause(error)}. Get a fresh copy, or see `verify --export`"
            ) from error
