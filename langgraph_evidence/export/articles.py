"""One request's part of a report. What a model was given is printed once, and then referred to."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from itertools import accumulate

from langgraph_evidence.record.canonical import Json, sha256
from langgraph_evidence.render import explanation
from langgraph_evidence.render.blocks import Block, Fields, Section
from langgraph_evidence.render.display import block, section

_WORTH_A_LINK = 120  # A shorter text takes no more room than a reference to it.


def link(request: str) -> str:
    return f'<a href="#r{escape(request)}">{escape(request[:8])}</a>'


class Articles:
    """Each article that it makes must go into the report, as later ones refer to it."""

    def __init__(self) -> None:
        self._printed: dict[str, str] = {}
        """By the digest of a list of instructions, messages or tools: the request that has it."""

    def html(self, explained: Json, more: Sequence[Section]) -> str:
        request = explained["request"]
        first, saw, *rest = *explanation.sections(explained), *more
        parts = [section("h2", *first), section("h3", saw.heading, saw.blocks[:2])]
        parts += [self._once(request, given) for given in saw.blocks[2:]]
        parts += [section("h3", *each) for each in rest]
        return f'<article id="r{escape(request)}">{"".join(parts)}</article>\n'

    def _once(self, request: str, given: Block) -> str:
        """A prompt repeats the one before and adds to it, so the start of a list counts too."""
        if not isinstance(given, Fields):
            return block(given)
        items = given.items
        starts = [
            *accumulate(items, lambda so_far, item: sha256(ascii((so_far, item))), initial="")
        ]
        known = max(n for n, start in enumerate(starts) if not n or start in self._printed)
        self._printed.setdefault(starts[-1], request)
        if sum(len(text) for _, text in items[:known]) < _WORTH_A_LINK:
            return block(given)
        source = link(self._printed[starts[known]])
        if known == len(items):
            return f"<p>They read as in request {source}.</p>\n"
        earlier = f"<p>They read as in request {source}, and then go on:</p>\n"
        return earlier + block(Fields(items[known:]))
