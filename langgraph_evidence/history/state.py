"""A thread's state at any point, from the log alone: no graph, no class and no reducer.

docs/reading.md gives the shape of the result.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import lookup
from langgraph_evidence.history.stored import COUNTERS, channels_of, part_of
from langgraph_evidence.record import times
from langgraph_evidence.record.canonical import ERASED, Json
from langgraph_evidence.record.decode import MISSING, Exact
from langgraph_evidence.record.rows import Row
from langgraph_evidence.record.state import Projection
from langgraph_evidence.record.unproven import holds, separate
from langgraph_evidence.store import read, requests, search
from langgraph_evidence.store.cipher import Cipher
from langgraph_evidence.store.ops import Op

Point = int | times.When | None
"""A row's number, a checkpoint's id or the start of it, or a time. None is the last row."""

# LangGraph's own channels, as they stand in a stored checkpoint.
_ROUTING = ("branch:to:", "join:", "__pregel_", "__no_writes__")
_INPUT = "__start__"
_NEARBY, _PAGE = 200, 100


class _Place(NamedTuple):
    row: Row
    checkpoint: Row | None
    gaps: list[dict[str, Json]]


def state_at(cipher: Cipher, thread: str, at: Point) -> Op[dict[str, Json]]:
    with lookup.readable(thread):
        return separate((yield from _state_at(cipher, thread, at)))


def _state_at(cipher: Cipher, thread: str, at: Point) -> Op[dict[str, Json]]:
    row, saved, gaps = yield from _place(thread, at)
    state: dict[str, Json] = {"thread": thread, "seq": row.seq, "time": row.time}
    state |= dict.fromkeys(("checkpoint", "config", "values", "input"))
    state |= {"unreduced": {}, "pending": [], "gaps": gaps}
    if saved is None:
        return state
    fields, values = saved.fields, (yield from read.values_of(cipher, [saved])).marking
    ns, id = fields.get("ns", ""), fields["checkpoint"]
    config = {"thread_id": thread, "checkpoint_ns": ns, "checkpoint_id": id}
    state["config"] = {"configurable": config}
    state["checkpoint"] = {
        "id": id,
        "ns": ns,
        "seq": saved.seq,
        "time": saved.time,
        **{key: fields.get(key) for key in ("parent", "step", "source")},
        "next": fields.get("next", []),
    }
    metadata, channels = part_of(values, fields["data"], "metadata"), channels_of(values, saved)
    if ns and isinstance(parents := values.read(part_of(values, metadata, "parents")), dict):
        config["checkpoint_map"] = {**parents, ns: id}
    start = yield from _run_start(saved)
    made = yield from search.writes(thread, start, row.seq, id)
    state["pending"] = yield from _writes(cipher, made, ns, [id], None)
    if not isinstance(channels, dict):  # Erased, or written by a serializer that is not legible.
        return state | {"values": values.read(channels)}
    state["values"] = {
        name: values.read(node) for name, node in channels.items() if not name.startswith(_ROUTING)
    }
    state["input"] = state["values"].pop(_INPUT, None)
    counted = values.read(part_of(values, metadata, COUNTERS))
    versions = values.read(part_of(values, fields["data"], "checkpoint", "channel_versions"))
    if isinstance(counted, dict) and isinstance(versions, dict):
        deltas = [name for name in counted if name in versions and name not in channels]
        if deltas:
            state["unreduced"] = yield from _unreduced(cipher, saved, deltas, gaps)
        # A name that nothing but unproven text vouches for would be shown as a recorded one.
        for name in deltas:
            if holds(counted[name]) and not _has_content(state["unreduced"][name]):
                del state["unreduced"][name]
                gaps[:] = [gap for gap in gaps if gap.get("channel") != name]
    return state


def _has_content(channel: Json) -> bool:
    seed = channel["seed"]
    return bool(channel["writes"] or (seed and seed["value"] not in (ERASED, MISSING)))


def _row(thread: str, at: Point) -> Op[tuple[Row, bool]]:
    """The row at a point, and whether it was named itself and not by a time."""
    yield from search.existing(thread)
    last = yield from search.row_at(thread)
    assert last is not None
    if at is None:
        return last, False
    text = str(at).strip().lower()
    if re.fullmatch(r"-?[0-9]{1,18}", text):
        if (row := (yield from read.row(thread, int(text)))) is None:
            raise EvidenceError(f"thread {thread!r} has rows 1 to {last.seq}, and no row {text}")
        return row, True
    try:
        time = times.parse(at, end=True)  # type: ignore[arg-type]
    except EvidenceError as error:
        # More than are listed: a checkpoint can be saved twice.
        found = {
            r.fields["checkpoint"]: r for r in (yield from search.checkpoints(thread, text, 9))
        }
        if not found and not re.fullmatch(r"[0-9a-f]+|[0-9a-f]{8}-[0-9a-f-]*", text):
            raise EvidenceError(f"{error}. A row's number or a checkpoint's id works too") from None
        return found[lookup.only(list(found), "checkpoint", text, "`log` lists them")], True
    if (row := (yield from search.row_at(thread, time))) is None:
        raise EvidenceError(f"the log of thread {thread!r} starts after {times.shown(time)}")
    return row, False


def _place(thread: str, at: Point) -> Op[_Place]:
    """The checkpoint that a row belongs to or, failing that, the root graph's last before it."""
    row, itself = yield from _row(thread, at)
    saved, named = row if row.kind == "checkpoint" else None, row.fields.get("checkpoint")
    if not itself:  # A time asks where the thread stood, whoever happened to write last.
        saved = named = None
    elif row.request and (case := (yield from requests.case(thread, row.request))):
        named = case.of([item for item in case.rows if item.seq <= row.seq]).checkpoints[""]
    if named and not saved:
        # Usually just before the row. But a checkpoint can be saved after rows that follow it.
        # One that is saved again later must not change what an earlier row shows.
        near = yield from search.checkpoints(
            thread, named, 2 * _NEARBY, row.seq + _NEARBY, row.seq - _NEARBY
        )
        saved = _last([one for one in near if one.seq <= row.seq] or near[:1])
        for upto in (row.seq, search.END):
            saved = saved or _last((yield from search.checkpoints(thread, named, 1, upto)))
    gaps: list[dict[str, Json]] = []
    if saved is None:
        saved = _last((yield from search.root_checkpoint(thread, row.seq)))
        deleted = _last((yield from search.before(thread, "deleted", row.seq + 1, 1)))
        if deleted and (saved is None or saved.seq < deleted.seq):
            return _Place(row, None, [{"what": "deleted", "seq": deleted.seq}])
        if saved is None or named:
            gaps.append({"what": "behind" if saved else "no_checkpoint", "seq": row.seq})
    if saved and "unsaved" in saved.fields:
        gaps.append({"what": "unsaved", "seq": saved.seq, "steps": saved.fields["unsaved"]})
    for adopted in (yield from search.before(thread, "adopted", row.seq + 1, 1)):
        gaps.append({"what": "adopted", "seq": adopted.seq})
    if saved and (removal := (yield from _removal(saved))):
        gaps.append({"what": "removed", "seq": removal.seq})
    return _Place(row, saved, gaps)


def _last(rows: list[Row]) -> Row | None:
    return rows[-1] if rows else None


def _removal(saved: Row) -> Op[Row | None]:
    key = [saved.fields.get("ns", ""), saved.fields["checkpoint"]]
    for row in (yield from search.after(saved.thread, "pruned", saved.seq, read.PAGE)):
        if key not in (kept[:2] for kept in row.fields["kept"]):
            return row
    return _last((yield from search.after(saved.thread, "deleted", saved.seq, 1)))


def _run_start(saved: Row) -> Op[int]:
    """No write on a checkpoint is older than the run that made the checkpoint."""
    runs = yield from search.before(saved.thread, "run", saved.seq, _PAGE)
    if "run" not in saved.fields:
        return saved.seq
    return next((row.seq for row in runs if row.fields["run"] == saved.fields["run"]), 1)


def _writes(
    cipher: Cipher, rows: list[Row], ns: str, checkpoints: list[str], channel: str | None
) -> Op[list[Json]]:
    """In the order in which LangGraph applies them. Without a channel, all but its own."""
    projection, by_seq = Projection(Exact({}, {})), {row.seq: row for row in rows}
    for row in rows:
        projection.apply(row)
    order = {id: position for position, id in enumerate(checkpoints)}
    found = sorted(
        ((order[key[1]], write.path, *key[2:]), write)
        for key, write in projection.writes.items()
        if key[0] == ns and key[1] in order
        if (
            write.channel == channel if channel else not write.channel.startswith(("__", *_ROUTING))
        )
    )
    values = (yield from read.values_of(cipher, [by_seq[write.seq] for _, write in found])).marking
    return [
        {
            "seq": write.seq,
            "node": by_seq[write.seq].node,
            "channel": write.channel,
            "value": values.read(data[write.position] if isinstance(data, list) else data),
        }
        for _, write in found
        for data in [values.top(write.data)]
    ]


def _unreduced(
    cipher: Cipher, saved: Row, names: list[str], gaps: list[dict[str, Json]]
) -> Op[dict[str, Json]]:
    """Walk up the parents to each channel's last stored value, and gather the writes since."""
    thread, ns = saved.thread, saved.fields.get("ns", "")
    seeds: dict[str, Json] = {}
    since: dict[str, list[str]] = {name: [] for name in names}
    oldest, below = saved, saved.seq
    while "parent" in oldest.fields and len(seeds) < len(names):
        if not (page := (yield from search.before(thread, "checkpoint", below, _PAGE))):
            open_ended = [name for name in names if name not in seeds]
            gaps += [{"what": "incomplete", "seq": oldest.seq, "channel": n} for n in open_ended]
            break
        values, below = (yield from read.values_of(cipher, page)).marking, page[0].seq
        for row in reversed(page):
            key = (row.fields.get("ns", ""), row.fields["checkpoint"])
            if key == (ns, oldest.fields.get("parent")) and len(seeds) < len(names):
                oldest, channels = row, channels_of(values, row)
                for name in set(names) - seeds.keys():
                    since[name].append(key[1])
                    if not isinstance(channels, dict) or name in channels:
                        node = channels[name] if isinstance(channels, dict) else channels
                        seeds[name] = {"seq": row.seq, "value": values.read(node)}
    # A step's writes can be saved after the checkpoint that follows them, but not after its run.
    end = _last((yield from search.after(thread, "end", saved.seq, 1)))
    first = yield from _run_start(oldest)
    rows = yield from search.writes(thread, first, end.seq if end else search.END)
    found = {}
    for name in names:
        writes = yield from _writes(cipher, rows, ns, since[name][::-1], name)
        found[name] = {"seed": seeds.get(name), "writes": writes}
    return found
