"""Where a text stands, and the model call that it leads to."""

from __future__ import annotations

from itertools import groupby
from operator import itemgetter

from langgraph_evidence.approval.show import listed, quoted, visible
from langgraph_evidence.history.prices import Prices
from langgraph_evidence.record import times
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.unproven import MARK, marked
from langgraph_evidence.render.blocks import Block, Fields, Section, Table, legend, lines
from langgraph_evidence.render.explanation import message_field, what_it_saw

_PLACES = {
    "thread": "the thread's id",
    "model.system": "a model's instructions",
    "model.messages": "a model's prompt",
    "model.tools": "a model's tools",
    "model.reply": "a model's reply",
    "tool.args": "a tool's arguments",
    "tool.result": "a tool's result",
    "request.fields": "a request",
    "receipt.fields": "a correction",
    "receipt.reason": "a signer's reason",
    "result.returned": "an action's result",
}


def places(items: Json) -> list[Section]:
    """`items` is what `Ledger.find` returned."""
    sections = []
    for thread, group in groupby(items, itemgetter("thread")):
        found = list(group)
        table = Table(("row", "time", "where", "text", "explain"), [*map(_line, found)])
        unproven = next(filter(None, map(legend, found)), [])
        sections.append(Section(f"Thread {visible(thread)}", [table, *unproven]))
    return sections or [Section("No thread holds this text.", [])]


def _line(item: Json) -> list[str]:
    place = _PLACES.get(item["place"], item["place"].replace(".", ": "))
    text = MARK * bool(item["unproven"]) + quoted(item["text"])
    start = [str(item["seq"]), times.shown(item["time"]), visible(place)]
    return [*start, text, visible(item["explain"] or "")]


def model_call(found: Json, prices: Prices | None = None) -> list[Section]:
    """`found` is what `Ledger.explain` returned for a model call."""
    found = marked(found)
    model, run = found["model"], found["run"] or {}
    about = {
        "step": model.get("node"),
        "run by": run.get("actor"),
        "app version": run.get("app_version"),
    }
    facts = Fields([(name, visible(str(text or "not recorded"))) for name, text in about.items()])
    _, *saw = what_it_saw({"link": "recorded", "model": model}, prices)
    replied: list[Block] = [Fields([message_field(model["reply"])])] if "reply" in model else []
    if "error" in model:
        replied += ["The call failed:", Fields([("error", lines(model["error"]))])]
    then = ["The record ties no request to this reply."]
    if requests := found["requests"]:
        then = [visible(f"It led to {listed(f'request {id[:12]}' for id in requests)}.")]
    if found["next"]:
        then.append(f"The thread's next model call is at row {found['next']}.")
    heading = visible(f"Model call at row {found['seq']} of thread {found['thread']}")
    return [
        Section(heading, [*legend(found), facts]),
        Section("What did the model have in front of it?", saw),
        Section("What did it reply?", replied or ["No reply is recorded."]),
        Section("What followed?", then),
    ]
