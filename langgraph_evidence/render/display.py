"""Results that show as sections in Jupyter, and are plain dicts and lists to everything else."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from html import escape
from typing import Any

from langgraph_evidence.history.lookup import readable
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.render.blocks import Block, Section, Table

Describe = Callable[[Any], list[Section]]
_CELL = ' style="text-align:left;vertical-align:top;white-space:pre-wrap;overflow-wrap:anywhere"'


class _Displayed:
    _describe: Describe

    def __init__(self, content: Json, describe: Describe) -> None:
        super().__init__(content)  # type: ignore[call-arg]
        self._describe = describe

    def _repr_html_(self) -> str:
        return html(sections_of(self))


class Document(_Displayed, dict[str, Json]):
    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is a plain dict."""
        return dict, (dict(self),)


class Listing(_Displayed, list[dict[str, Json]]):
    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def sections_of(result: Any, describe: Describe | None = None) -> list[Section]:
    """A result in words. A `Document` or a `Listing` brings its own `describe`."""
    with readable():
        return (describe or result._describe)(result)


def html(sections: Iterable[Section]) -> str:
    """Sections for a notebook. The classes keep MathJax from reading amounts as formulas."""
    parts = "".join(section("h4", *each, _CELL) for each in sections)
    return f'<div class="tex2jax_ignore mathjax_ignore">{parts}</div>'


# An export's report uses these too. Every text is escaped here. `style` goes into each cell's tag.


def section(tag: str, heading: str, blocks: Iterable[Block], style: str = "") -> str:
    return f"<{tag}>{escape(heading)}</{tag}>\n" + "".join(block(each, style) for each in blocks)


def block(content: Block, style: str = "") -> str:
    if isinstance(content, str):
        return f"<p>{escape(content)}</p>\n"
    if isinstance(content, Table):
        head = f"<thead><tr>{cells('th', content.columns, style)}</tr></thead>"
        rows = "".join(f"<tr>{cells('td', row, style)}</tr>" for row in content.rows)
        return f"<table>{head}{rows}</table>\n"
    rows = "".join(
        f"<tr>{cells('th', [label], style)}{cells('td', [text], style)}</tr>"
        for label, text in content.items
    )
    return f'<table class="fields">{rows}</table>\n'


def cells(tag: str, texts: Iterable[str], style: str = "") -> str:
    return "".join(f"<{tag}{style}>{escape(text)}</{tag}>" for text in texts)
