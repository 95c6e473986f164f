"""JSON documents that wait in a temporary file, so that an export need not keep them in memory."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from langgraph_evidence.record.canonical import Json


class Spool:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    @classmethod
    @contextmanager
    def beside(cls, folder: Path) -> Iterator[Spool]:
        with TemporaryFile(dir=folder.parent) as file:
            yield cls(file)

    def add(self, document: Json) -> int:
        """Returns its place."""
        place = self._file.seek(0, os.SEEK_END)
        self._file.write(f"{json.dumps(document)}\n".encode())
        return place

    def at(self, place: int) -> Json:
        self._file.seek(place)
        return json.loads(self._file.readline())

    def __iter__(self) -> Iterator[Json]:
        self._file.seek(0)
        return map(json.loads, self._file)
