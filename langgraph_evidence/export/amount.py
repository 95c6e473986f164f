"""The amount that a report shows for an action."""

from __future__ import annotations

import re

from langgraph_evidence.approval.show import label, visible
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.unproven import MARK, holds, plain
from langgraph_evidence.render.blocks import literal, walk

_AMOUNT = re.compile(r"(?i:amount)|^(?i:total|sum|price)$")


def amount_of(action: Json) -> str:
    """The field `amount`, with any `currency`. Else the fields named like one, by their names.

    An amount in a list is only a part of the whole, so it is not taken.
    """
    if isinstance(action, dict) and "amount" in action:
        parts = [action[key] for key in ("amount", "currency") if key in action]
        bare = (visible(p) if isinstance(p, str) else literal(p) for p in plain(parts))
        return MARK * holds(parts) + " ".join(bare)
    return " ".join(
        f"{label(path)}={literal(leaf)}"
        for path, leaf in walk(action, ())
        if all(isinstance(step, str) for step in path) and any(map(_AMOUNT.search, map(str, path)))
    )
