"""Writing a file or folder so that it appears whole or not at all, and overwrites nothing."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from langgraph_evidence.errors import EvidenceError


def free(out: str | os.PathLike[str]) -> Path:
    """The path, provided that nothing has it yet."""
    if os.path.lexists(target := Path(os.path.expanduser(out)).absolute()):
        raise EvidenceError(f"{target} exists already, and nothing is overwritten; give a new name")
    return target


@contextmanager
def staged(out: str | os.PathLike[str], parents: bool = True) -> Iterator[Path]:
    """A temporary path to fill. It moves to `out` if the block ends without an error."""
    target = free(out)
    try:
        if parents:
            target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".evidence-", target.parent) as temporary:
            yield (draft := Path(temporary, "draft"))
            if draft.is_file():  # Claim the name first, as a move would overwrite any file.
                target.touch(exist_ok=False)
            draft.replace(target)
    except OSError as error:
        free(target)  # Someone else may have taken it meanwhile.
        raise EvidenceError(f"cannot write {target}: {error.strerror}") from error
