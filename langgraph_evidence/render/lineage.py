"""`why` in words: a section for each version or, for a list of messages, a conversation."""

from __future__ import annotations

from collections.abc import Iterator

from langgraph_evidence.approval.show import listed, visible
from langgraph_evidence.record import times
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.unproven import marked
from langgraph_evidence.render import conversation
from langgraph_evidence.render.blocks import Fields, Section, legend, literal, nonempty

_REASONS = {"unrecorded": "unknown, as what led to it is not on record"}


def sections(found: dict[str, Json]) -> list[Section]:
    """`found` is what `Ledger.why` returned."""
    found = marked(found)
    told = conversation.sections(found) if conversation.is_one(found) else _versions(found)
    stale = [item["text"] for item in found["stale"] or ()]
    return nonempty(*told, Section("Stale", stale), Section("Unproven", legend(found)))


def _versions(found: Json) -> Iterator[Section]:
    for version in found["versions"]:
        status = version["status"]
        if after := version["superseded_by"]:
            status += f" {'by' if status == 'superseded' else 'for'} version {after}"
        form = "value" if version["form"] == "whole" else version["form"]
        parts = [version["value"]] if form == "value" else version["value"]
        items = [(form, literal(part)) for part in parts]
        items += [("why", _REASONS.get(version["reason"], version["reason"].replace("_", " ")))]
        if version["nodes"]:
            items += [("step", visible(listed(version["nodes"])))]
        if version["actor"] or version["reason"] == "manual_update":
            items += [("who", visible(str(version["actor"] or "not recorded")))]
        if version["words"] is not None:
            items += [("in their words", literal(version["words"]))]
        items += [("when", f"{times.shown(version['time'])}, row {version['seq']}")]
        heading = f"{visible(found['key'])}, version {version['number']}: {status}"
        yield Section(heading, [Fields(items)])
