"""Results that show as sections in Jupyter, and are plain dicts and lists to everything else."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from html import escape
from typing import Any

from langgraph_evidence.ledger.reading.prose import Fields, Section, Table
from langgraph_evidence.record.canonical import Json

Describe = Callable[[Any], list[Section]]
_CELL = "text-align:left;vertical-align:top;white-space:pre-wrap;overflow-wrap:anywhere"


class _Displayed:
    _describe: Describe

    def __init__(self, content: Json, describe: Describe) -> None:
        super().__init__(content)  # type: ignore[call-arg]
        self._describe = describe

    def _repr_html_(self) -> str:
        return html(self._describe(self))


class Document(_Displayed, dict[str, Json]):
    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is a plain dict."""
        return dict, (dict(self),)


class Listing(_Displayed, list[dict[str, Json]]):
    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def html(sections: Iterable[Section]) -> str:
    """Every text is escaped here. The classes keep MathJax from reading amounts as formulas."""
    parts = []
    for section in sections:
        parts.append(f"<h4>{escape(section.heading)}</h4>")
        parts += map(_block, section.blocks)
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _block(block: str | Fields | Table) -> str:
    if isinstance(block, str):
        return f"<p>{escape(block)}</p>"
    if isinstance(block, Table):
        rows = [_cells("th", block.columns), *(_cells("td", row) for row in block.rows)]
    else:
        rows = [_cells("th", [label]) + _cells("td", [text]) for label, text in block.items]
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def _cells(tag: str, texts: Iterable[str]) -> str:
    return "".join(f'<{tag} style="{_CELL}">{escape(text)}</{tag}>' for text in texts)
