"""A thread's state at any point, from the log alone: no graph, no class and no reducer.

docs/reference/reading.md gives the shape of the result.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import cast

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.history import lookup
from langgraph_evidence.record import channels, kinds, times
from langgraph_evidence.record.canonical import ERASED, Json
from langgraph_evidence.record.checkpoint import CheckpointView, written_value
from langgraph_evidence.record.decode import MISSING, Exact, Legible
from langgraph_evidence.record.rows import Row
from langgraph_evidence.record.state import Projection
from langgraph_evidence.record.unproven import holds, separate
from langgraph_evidence.store import read, requests, search
from langgraph_evidence.store.cipher import Cipher
from langgraph_evidence.store.ops import Op

Point = int | times.When | None
"""A row's number, a checkpoint's id or the start of it, or a time. None is the last row."""

_Gaps = list[dict[str, Json]]
_NEARBY, _PAGE = 200, 100


def state_at(cipher: Cipher, thread: str, at: Point) -> Op[dict[str, Json]]:
    with lookup.readable(thread):
        return separate((yield from _state_at(cipher, thread, at)))


def _state_at(cipher: Cipher, thread: str, at: Point) -> Op[dict[str, Json]]:
    row, saved, gaps = yield from _checkpoint_at(thread, at)
    state: dict[str, Json] = {"thread": thread, "seq": row.seq, "time": row.time}
    state |= dict.fromkeys(("checkpoint", "config", "values", "input"))
    state |= {"unreduced": {}, "pending": [], "gaps": gaps}
    if saved is None:
        return state
    values = (loaded := (yield from read.values_of(cipher, [saved]))).marking
    view, ns, id = CheckpointView(values, saved.data), saved.ns, saved.checkpoint
    config: dict[str, Json] = {"thread_id": thread, "checkpoint_ns": ns, "checkpoint_id": id}
    if ns and isinstance(parents := view.parents(), dict):
        config[channels.CHECKPOINT_MAP] = {**parents, ns: id}
    state["config"] = {"configurable": config}
    about = {key: getattr(saved, key) for key in ("ns", "seq", "time", "parent", "step", "source")}
    state["checkpoint"] = {"id": id, **about, "next": list(saved.next)}
    rows = yield from search.writes(thread, (yield from _run_start(saved)), row.seq, id)
    state["pending"] = yield from _writes(cipher, rows, ns, [id], None)
    if not isinstance(stored := view.channels(), dict):  # The checkpoint is erased or missing.
        return state | {"values": values.read(stored)}
    state["values"] = {
        name: values.read(node) for name, node in stored.items() if not channels.is_routing(name)
    }
    state["input"] = state["values"].pop(channels.START, None)
    proven = CheckpointView(Legible(loaded.proven, {}), saved.data)  # It follows no remainder.
    if not (holds(state["values"]) or proven.names_its_channels()):
        gaps.append({"what": "unproven_keys", "seq": saved.seq})
    counters, versions = view.delta_counters(), view.versions()
    if deltas := [name for name in counters if name in versions and name not in stored]:
        state["unreduced"] = yield from _unreduced(cipher, saved, deltas, gaps)
    for name in deltas:
        # Leave out a channel that only unproven text names, or it would look like a recorded one.
        if holds(counters[name]) and not _has_content(state["unreduced"][name]):
            del state["unreduced"][name]
            gaps[:] = [gap for gap in gaps if gap.get("channel") != name]
    return state


def _has_content(channel: Json) -> bool:
    seed = channel["seed"]
    return bool(channel["writes"] or (seed and seed["value"] not in (ERASED, MISSING)))


def _row_at(thread: str, at: Point) -> Op[tuple[Row, bool]]:
    """The row at a point, and whether the point names that very row, which a time does not."""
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
        # Fetch more rows than an error would list ids, because a checkpoint can be saved twice.
        rows = yield from search.checkpoints(thread, text, 9)
        found = {row.checkpoint: row for row in rows if isinstance(row, kinds.Checkpoint)}
        if not found and not re.fullmatch(r"[0-9a-f]+|[0-9a-f]{8}-[0-9a-f-]*", text):
            raise EvidenceError(f"{error}. A row's number or a checkpoint's id works too") from None
        return found[lookup.unique(list(found), "checkpoint", text, "`log` lists them")], True
    if (row := (yield from search.row_at(thread, time))) is None:
        raise EvidenceError(f"the log of thread {thread!r} starts after {times.shown(time)}")
    return row, False


def _checkpoint_at(thread: str, at: Point) -> Op[tuple[Row, kinds.Checkpoint | None, _Gaps]]:
    """The row at a point, its checkpoint or else the root graph's last before it, and the gaps."""
    row, is_named = yield from _row_at(thread, at)
    # A time asks where the root graph stood, even if a subgraph happened to write last.
    id = (yield from _checkpoint_id(row)) if is_named else None
    saved = (yield from _nearest_save(row, id)) if id else None
    gaps: _Gaps = []
    if saved is None:
        saved = _last_checkpoint((yield from search.root_checkpoint(thread, row.seq)))
        for deleted in (yield from search.before(thread, "deleted", row.seq + 1, 1)):
            if saved is None or saved.seq < deleted.seq:
                return row, None, [{"what": "deleted", "seq": deleted.seq}]
        if saved is None or id:
            gaps.append({"what": "behind" if saved else "no_checkpoint", "seq": row.seq})
    if saved and saved.unsaved:
        gaps.append({"what": "unsaved", "seq": saved.seq, "steps": saved.unsaved})
    adoptions = yield from search.before(thread, "adopted", row.seq + 1, read.PAGE)
    last = {
        "altered" if each.altered else "adopted": each.seq
        for each in adoptions
        if isinstance(each, kinds.Adopted) and (each.altered or each.takes_over)
    }
    gaps += [{"what": what, "seq": seq} for what, seq in last.items()]
    if saved and (removal := (yield from _removal(saved))):
        gaps.append({"what": "removed", "seq": removal.seq})
    return row, saved, gaps


def _checkpoint_id(row: Row) -> Op[str | None]:
    """The checkpoint that a row belongs to, if it has one."""
    if row.request and (case := (yield from requests.case(row.thread, row.request))):
        return case.of([item for item in case.rows if item.seq <= row.seq]).checkpoints[""]
    return row.checkpoint if isinstance(row, kinds.Stored | kinds.Adopted | kinds.Carried) else None


def _nearest_save(row: Row, id: str) -> Op[kinds.Checkpoint | None]:
    """A checkpoint is usually saved just before its rows, but its saving can trail them.

    An earlier save is preferred, so that saving it again cannot change what an older row shows.
    """
    if isinstance(row, kinds.Checkpoint):
        return row
    upto, since = row.seq + _NEARBY, row.seq - _NEARBY
    near = yield from search.checkpoints(row.thread, id, 2 * _NEARBY, upto, since)
    found = [save for save in near if save.seq <= row.seq] or near[:1]
    for upto in (row.seq, search.END):
        found = found or (yield from search.checkpoints(row.thread, id, 1, upto))
    return _last_checkpoint(found)


def _last_checkpoint(rows: Sequence[Row]) -> kinds.Checkpoint | None:
    return cast(kinds.Checkpoint, rows[-1]) if rows else None


def _removal(saved: kinds.Checkpoint) -> Op[Row | None]:
    """The row that pruned or deleted this checkpoint from LangGraph's tables."""
    for row in (yield from search.after(saved.thread, "pruned", saved.seq, read.PAGE)):
        kept = cast(kinds.Pruned, row).kept
        if not any((ns, id) == (saved.ns, saved.checkpoint) for ns, id, _ in kept):
            return row
    return next(iter((yield from search.after(saved.thread, "deleted", saved.seq, 1))), None)


def _run_start(saved: Row) -> Op[int]:
    """Where to look for a checkpoint's writes: none is older than the run that made it."""
    if saved.run is None:
        return saved.seq
    runs = yield from search.before(saved.thread, "run", saved.seq, _PAGE)
    return next((row.seq for row in runs if row.run == saved.run), 1)


def _writes(
    cipher: Cipher, rows: Sequence[Row], ns: str, checkpoints: list[str], channel: str | None
) -> Op[list[Json]]:
    """The writes to one channel, or else to all of the application's, in LangGraph's order."""
    projection, by_seq = Projection(Exact({}, {})), {row.seq: row for row in rows}
    for row in rows:
        projection.apply(row)
    order = {id: position for position, id in enumerate(checkpoints)}
    found = sorted(
        ((order[key[1]], write.path, *key[2:]), write)
        for key, write in projection.writes.items()
        if key[0] == ns and key[1] in order
        if write.channel == channel or not (channel or channels.is_langgraphs(write.channel))
    )
    values = (yield from read.values_of(cipher, [by_seq[write.seq] for _, write in found])).marking
    return [
        {
            "seq": write.seq,
            "node": by_seq[write.seq].node,
            "channel": write.channel,
            "value": values.read(written_value(values, write.data, write.position)),
        }
        for _, write in found
    ]


def _unreduced(
    cipher: Cipher, saved: kinds.Checkpoint, names: list[str], gaps: _Gaps
) -> Op[dict[str, Json]]:
    """For each `DeltaChannel`, its last snapshot and the writes since.

    This pages back only as far as the snapshots, in any namespace, so it builds no branch tree.
    """
    thread, ns = saved.thread, saved.ns
    seeds: dict[str, Json] = {}
    since: dict[str, list[str]] = {name: [] for name in names}
    oldest, below = saved, saved.seq
    while oldest.parent and len(seeds) < len(names):
        if not (page := (yield from search.before(thread, "checkpoint", below, _PAGE))):
            open_ended = [name for name in names if name not in seeds]
            gaps += [{"what": "incomplete", "seq": oldest.seq, "channel": n} for n in open_ended]
            break
        values, below = (yield from read.values_of(cipher, page)).marking, page[0].seq
        for row in reversed(cast(list[kinds.Checkpoint], page)):
            if (row.ns, row.checkpoint) == (ns, oldest.parent) and len(seeds) < len(names):
                oldest, stored = row, CheckpointView(values, row.data).channels()
                for name in set(names) - seeds.keys():
                    since[name].append(row.checkpoint)
                    if not isinstance(stored, dict) or name in stored:
                        node = stored[name] if isinstance(stored, dict) else stored
                        seeds[name] = {"seq": row.seq, "value": values.read(node)}
    # A step's writes can be saved after the checkpoint that follows them, but not after its run.
    ends = yield from search.after(thread, "end", saved.seq, 1)
    first = yield from _run_start(oldest)
    rows = yield from search.writes(thread, first, ends[0].seq if ends else search.END)
    found = {}
    for name in names:
        writes = yield from _writes(cipher, rows, ns, since[name][::-1], name)
        found[name] = {"seed": seeds.get(name), "writes": writes}
    return found
