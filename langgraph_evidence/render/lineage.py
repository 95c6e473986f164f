"""The versions of a state key, in words."""

from __future__ import annotations

from langgraph_evidence.approval.show import listed, visible
from langgraph_evidence.record import times
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.unproven import marked
from langgraph_evidence.render.blocks import Fields, Section, legend, literal, nonempty

REASONS = {
    "new_input": "new input",
    "computed": "computed",
    "recomputed": "recomputed",
    "rework": "rework",
    "manual_update": "manual update",
    "fork": "fork",
    "unrecorded": "unknown, as the steps that led to it were not saved",
}


def sections(found: dict[str, Json]) -> list[Section]:
    found, result = marked(found), []
    for version in found["versions"]:
        status = version["status"]
        if after := version["superseded_by"]:
            status += f" {'by' if status == 'superseded' else 'for'} version {after}"
        label = "value" if version["form"] == "whole" else version["form"]
        parts = [version["value"]] if label == "value" else version["value"]
        items = [(label, literal(part)) for part in parts]
        items += [("why", REASONS[version["reason"]])]
        if version["nodes"]:
            items += [("step", visible(listed(version["nodes"])))]
        if version["actor"] or version["reason"] == "manual_update":
            items += [("who", visible(str(version["actor"] or "not recorded")))]
        if version["words"] is not None:
            items += [("in their words", literal(version["words"]))]
        items += [("when", f"{times.shown(version['time'])}, row {version['seq']}")]
        heading = f"{visible(found['key'])}, version {version['number']}: {status}"
        result.append(Section(heading, [Fields(items)]))
    stale = [item["text"] for item in found["stale"] or ()]
    return nonempty(*result, Section("Stale", stale), Section("Unproven", legend(found)))
