"""Encoded documents whose top levels are left open, and the `$patch` from one to the next."""

from __future__ import annotations

from typing import TypeAlias

import orjson

Tree: TypeAlias = "str | dict[str, Tree]"
"""Encoded text, with the top levels of an object left open so that two can be compared."""


def render(tree: Tree) -> str:
    if isinstance(tree, str):
        return tree
    return f"{{{','.join(f'{_quoted(key)}:{render(part)}' for key, part in tree.items())}}}"


def changes_between(old: Tree | None, new: Tree) -> str | None:
    """What turns `old` into `new`, or None if a patch cannot keep the order of the keys."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return None
    if [key for key in old if key in new] + [key for key in new if key not in old] != list(new):
        return None
    changes = [f'{_quoted(key)}:{{"$drop":1}}' for key in old if key not in new]
    for key, part in new.items():
        if part != old.get(key) or (isinstance(part, dict) and _reordered(old[key], part)):
            inner = changes_between(old.get(key), part)
            text = render(part) if inner is None else f'{{"$edit":{inner}}}'
            changes.append(f"{_quoted(key)}:{text}")
    return f"{{{','.join(changes)}}}"


def _reordered(old: Tree, new: Tree) -> bool:
    """Whether two equal trees differ in the order of their keys."""
    if isinstance(old, str) or isinstance(new, str):
        return False
    return list(old) != list(new) or any(_reordered(old[key], new[key]) for key in new)


def _quoted(key: str) -> str:
    return orjson.dumps(key).decode()
