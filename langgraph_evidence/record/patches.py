"""Encoded documents whose top levels are left open, and the `$patch` from one to the next."""

from __future__ import annotations

from typing import TypeAlias

import orjson

Tree: TypeAlias = "str | dict[str, Tree]"
"""Encoded text, with the top levels of an object left open so that two can be compared."""


def render(tree: Tree) -> str:
    if isinstance(tree, str):
        return tree
    return f"{{{','.join([f'{_quoted(key)}:{render(part)}' for key, part in tree.items()])}}}"


def changes_between(old: Tree | None, new: Tree) -> str | None:
    """What turns `old` into `new`, or None if a patch cannot keep the order of the keys."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return None
    changes = []
    if (keys := list(new)) != list(old):
        if [key for key in old if key in new] + [key for key in new if key not in old] != keys:
            return None
        changes = [f'{_quoted(key)}:{{"$drop":1}}' for key in old if key not in new]
    for key, part in new.items():
        if isinstance(part, str):
            if part != old.get(key):
                changes.append(f"{_quoted(key)}:{part}")
        elif (inner := changes_between(old.get(key), part)) is None:
            changes.append(f"{_quoted(key)}:{render(part)}")
        elif inner != "{}":
            changes.append(f'{_quoted(key)}:{{"$edit":{inner}}}')
    return f"{{{','.join(changes)}}}"


def _quoted(key: str) -> str:
    return orjson.dumps(key).decode()
