"""Checking lists and texts that are cut into parts: none has the same part twice.

Readers refuse one that does, because a few such values could stand for more than any memory holds.
"""

from __future__ import annotations

from langgraph_evidence.record.decode import REFERENCES, TWICE, parse_value, tag_of
from langgraph_evidence.record.state import NewMap
from langgraph_evidence.store.read import Values
from langgraph_evidence.verify.report import Broken


def check(values: Values, new_map: NewMap) -> None:
    parts = new_map()
    for digest, body in values.bodies.items():
        if body.startswith(('{"$cat":[', '{"$text":[')):
            node = parse_value(digest, body)
            inner = node[tag] if (tag := tag_of(node)) else ()
            if named := [str(*part.values()) for part in inner if tag_of(part) in REFERENCES]:
                parts[digest] = named
    wholes = sorted(parts)
    for old, new in values.erased.items() if wholes else ():
        if (left := new and values.exact.left_of(old)) and left in parts:
            parts[old] = parts[left]
    for digest in wholes:
        seen, level, count = set[str](), parts[digest], 0
        while level:
            seen.update(level)
            if len(seen) < (count := count + len(level)):
                raise Broken(None, f"value {digest[:12]} cannot be read: {TWICE}")
            level = [part for each in level for part in parts.get(each, ())]
