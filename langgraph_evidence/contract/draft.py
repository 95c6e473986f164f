"""A first contract for a graph: its edges, and comments where a person has to fill in the rest."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any

from langgraph_evidence.contract.shape import shape_of
from langgraph_evidence.record.channels import END, START, is_internal

_GATE = """\
# For a node whose action cannot be undone, add:
#   gate = "NAME"
#   band = "halt"
"""


def draft(graph: Any) -> str:
    shape = shape_of(graph)
    targets, end = shape.targets(), END if "END" in shape.next else "END"

    def array(names: Iterable[str]) -> str:
        return json.dumps(sorted(end if n == END else n for n in names), ensure_ascii=False)

    def targets_line(key: str, name: str) -> str:
        if name not in shape.uncertain:
            return f"{key} = {array(targets[name] or [END])}"
        guess = targets[name] or ([END] if name != START else targets.keys() - {START})
        return f"{key} = {array(guess)}  # Unknown: {shape.uncertain[name]}."

    keys = array(key for key in shape.keys if not is_internal(key))
    lines = [f"# State keys: {keys}", _GATE, targets_line("start", START), "input = []"]
    for name in list(targets)[1:]:
        lines += ["", f"[nodes.{_key(name)}]", targets_line("next", name)]
        if groups := sorted(array(group) for group, node in shape.joins if node == name):
            lines.append(f"joins = [{', '.join(groups)}]")
        lines += ["requires = []", "produces = []"]
        if tools := shape.tools.get(name):
            lines.append("# Uncomment the line of each tool whose action cannot be undone:")
            lines += [f'# gates.{_key(tool)} = {{ band = "halt" }}' for tool in tools]
    return "\n".join(lines) + "\n"


def _key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.A) else json.dumps(name, ensure_ascii=False)
