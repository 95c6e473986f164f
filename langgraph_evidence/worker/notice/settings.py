"""Destinations for the command line. They hold secrets, so no error quotes the text."""

from __future__ import annotations

import os
import re
import tomllib
from typing import Any

from langgraph_evidence.approval.policy_file import read_text
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.worker.notice.destinations import Notify, destinations, listed, naming
from langgraph_evidence.worker.notice.lookout import logger
from langgraph_evidence.worker.notice.senders import Webhook

VARIABLE = "LANGGRAPH_EVIDENCE_NOTIFY"


def load(path: str | None) -> Notify | None:
    """What `notify=` takes, from a TOML file or else from `VARIABLE`. None if there is nothing."""
    if path is None:
        source, text = VARIABLE, os.environ.get(VARIABLE, "").strip()
    elif "://" in (source := os.fspath(path)):
        raise EvidenceError(f"give the path of a file of destinations, or put them in {VARIABLE}")
    else:
        text = read_text(source, "file of destinations")
    notify: dict[str, list[Any]] = {}
    for role, given in _parse(text, source).items():
        for number, item in enumerate(listed(given), 1):
            with naming(source, role, number):
                notify.setdefault(role, []).append(_item(item))
    if not destinations(notify, source) and (path or text):
        logger.warning("%s names no destination, so nobody will be told", source)
    return notify or None


def _parse(text: str, source: str) -> Any:
    try:
        # One line is easier to put in a variable.
        return tomllib.loads(f"_={text}")["_"] if text.startswith("{") else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        line = re.search(r"\(at (line \d+), column \d+\)$", str(error))
        raise EvidenceError(
            f"{source}: not valid TOML at {line[1] if line else 'its end'}; write each role once, "
            'as in finance = ["slack://..."], with straight quotes and plain spaces'
        ) from None


def _item(item: object) -> object:
    if isinstance(item, dict) and item.keys() == {"url", "secret"}:
        return Webhook(**item)
    if not isinstance(item, str):
        raise EvidenceError(
            'it must be an Apprise URL in quotes, or { url = "...", secret = "..." }, and the file '
            "has no [headings]"
        )
    return item
