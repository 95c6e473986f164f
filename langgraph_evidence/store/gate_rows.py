"""The rows that a gate decides from, found without an index that anyone can edit."""

from __future__ import annotations

from collections.abc import Collection

from langgraph_evidence.record.rows import Row
from langgraph_evidence.store import read
from langgraph_evidence.store.ops import Op, ask

# Inside a JSON string the quotes would be escaped, so these match fields and nothing else.
_INPUT, _ACTOR = '%"given":"input"%', '%"actor":%'
_OF_RUN = '%"run":"{}"%'
_OBJECTION = '%"verdict":"re%'  # reject or request_changes
_FORKS = ('%"forks":%', '%"fork":true%', '%"source":"fork"%')
_EDITING = '%"edits":true%'
_EDITS = (*_FORKS, _EDITING, '%"source":"update"%')
ERASURE = "part of it was erased"
"""Why an erasure withdraws a request."""
WENT_ON = f"""kind IN ('end', 'run', 'deleted') AND (kind = 'deleted' OR body LIKE '{_INPUT}'
    OR body LIKE '%"ended":"finished"%' OR body LIKE '%"ended":"paused"%')"""

RAN_AGAIN = """kind IN ('end', 'run') AND (kind = 'run' OR body LIKE '%"ended":"finished"%')"""


def last_input(
    thread: str, after: int, before: int = read.END, running: str | None = None
) -> Op[int | None]:
    """The number of the last row between two others that began a turn, with new input.

    Input that was never saved begins none, except for the run that is `running` on it.
    """
    condition = "kind = 'run' AND seq > ? AND seq < ? AND body LIKE ? ORDER BY seq DESC LIMIT 1"
    while found := (yield from read.select(thread, condition, after, before, _INPUT)):
        before = found[0].seq
        if found[0].run == running or (yield from _saved_by(found[0])):
            return before
    return None


def _saved_by(run: Row) -> Op[list[Row]]:
    root = "kind = 'checkpoint' AND seq > ? AND node IS NULL AND body LIKE ? ORDER BY seq LIMIT 1"
    return read.select(run.thread, root, run.seq, _OF_RUN.format(run.run))


def run_of(row: Row) -> Op[list[Row]]:
    """The first row of this row's run, if it has one."""
    condition = "kind = 'run' AND seq < ? AND body LIKE ? ORDER BY seq DESC LIMIT 1"
    return read.select(row.thread, condition, row.seq, _OF_RUN.format(row.run))


def from_unsaved_input(row: Row) -> Op[bool]:
    """Whether this row's run began with input, and has saved nothing."""
    for run in (yield from run_of(row)):
        return run.fields.get("given") == "input" and not (yield from _saved_by(run))
    return False


def saved_by_others(thread: str, after: int, runs: Collection[str]) -> Op[list[Row]]:
    """The root checkpoints since this row that none of these runs has saved."""
    others = " AND body NOT LIKE ?" * len(runs)
    condition = f"kind = 'checkpoint' AND seq > ? AND node IS NULL{others}"
    return read.select(thread, condition, after, *map(_OF_RUN.format, runs))


def editing_runs(thread: str, after: int) -> Op[list[Row]]:
    return read.select(thread, "kind = 'run' AND seq > ? AND body LIKE ?", after, _EDITING)


def last_edit(thread: str, after: int) -> Op[int]:
    """The number of the last row since this one that edits or forks the thread, or 0."""
    either = " OR ".join(["body LIKE ?"] * len(_EDITS))
    query = f"SELECT max(seq) FROM {read.BY_KIND} AND kind IN ('run', 'checkpoint') AND seq > ?"
    [(seq,)] = yield from ask(f"{query} AND ({either})", thread, after, *_EDITS)
    return seq or 0


def by_people(thread: str, first: int) -> Op[list[Row]]:
    """From this row on, the runs and checkpoints that name an actor or make a fork."""
    named = " OR ".join(["body LIKE ?"] * (1 + len(_FORKS)))
    condition = f"kind IN ('run', 'checkpoint') AND seq >= ? AND ({named})"
    return read.select(thread, condition, first, _ACTOR, *_FORKS)


def checkpoints(thread: str, after: int, before: int) -> Op[list[Row]]:
    return read.select(thread, "kind = 'checkpoint' AND seq > ? AND seq < ?", after, before)


def _ids(thread: str, condition: str, *params: object) -> Op[list[str]]:
    found = yield from ask(
        f"SELECT seq, request FROM {read.BY_KIND} AND {condition}", thread, *params
    )
    return list(dict.fromkeys(id for _, id in sorted(found) if id))


def last_requests(thread: str, limit: int) -> Op[list[str]]:
    return _ids(thread, f"kind = 'request' ORDER BY seq DESC LIMIT {limit:d}")


def objected_to(thread: str) -> Op[list[str]]:
    """The requests that have a receipt with a rejection or a request for changes."""
    return _ids(thread, "kind = 'receipt' AND body LIKE ?", _OBJECTION)


def objected_and_unsettled(thread: str) -> Op[list[str]]:
    """Such requests that were replaced or withdrawn, or whose task has not finished."""
    unsettled = """(SELECT max(CASE WHEN r.kind IN ('replaced', 'withdrawn') THEN 2
        WHEN r.kind = 'outcome' AND r.body LIKE ? THEN 1 ELSE 0 END)
        FROM evidence_rows r WHERE r.request = evidence_rows.request) <> 1"""
    finished = '%"ended":"finished"%'
    return _ids(thread, f"kind = 'receipt' AND body LIKE ? AND {unsettled}", _OBJECTION, finished)


def withdrawn_by_erasure(thread: str) -> Op[list[str]]:
    return _ids(thread, "kind = 'withdrawn' AND body LIKE ?", f'%"why":"{ERASURE}"%')


def ended_well(thread: str, after: int) -> Op[bool]:
    """Whether this row's run or a later one got to a pause or its end, or the thread began anew."""
    for row in (
        yield from read.select(thread, f"seq > ? AND {WENT_ON} ORDER BY seq LIMIT 20", after)
    ):
        if row.fields.get("ended") != "paused":
            return True
        # The run that asked can write its last row late, when another has long taken over.
        begun = "kind IN ('run', 'pass', 'stopped') AND seq >= ? AND body LIKE ? LIMIT 1"
        if (yield from read.select(thread, begun, after, _OF_RUN.format(row.run))):
            return True
    return False


def ran_again(thread: str, after: int) -> Op[bool]:
    """Whether a run has begun or finished since this row."""
    return bool((yield from read.select(thread, f"{RAN_AGAIN} AND seq > ? LIMIT 1", after)))


def since(thread: str, after: int) -> Op[list[Row]]:
    """The last rows after this one that say where the thread stands, oldest first."""
    condition = "kind IN ('run', 'end', 'checkpoint', 'withdrawn') AND seq > ?"
    found = yield from read.select(thread, f"{condition} ORDER BY seq DESC LIMIT 50", after)
    return sorted(found, key=lambda row: row.seq)


def runs_without_end(thread: str, after: int) -> Op[tuple[int, str]]:
    """How many more runs have begun than ended since this row, and when the last one began."""
    query = f"SELECT kind, count(*), max(time) FROM {read.BY_KIND} AND kind IN ('run', 'end')"
    found = yield from ask(f"{query} AND seq > ? GROUP BY kind", thread, after)
    kinds = {kind: (count, time) for kind, count, time in found}
    (begun, last), (ended, _) = kinds.get("run", (0, "")), kinds.get("end", (0, ""))
    return max(begun - ended, 0), last


def touched(thread: str, after: int) -> Op[bool]:
    """Whether someone has edited, forked or erased the thread since this row."""
    by_hand = "kind = 'erased' OR body LIKE ? OR body LIKE ?"
    query = f"SELECT 1 FROM {read.BY_KIND} AND kind IN ('checkpoint', 'erased') AND seq > ?"
    sources = ('%"source":"update"%', '%"source":"fork"%')
    return bool((yield from ask(f"{query} AND ({by_hand}) LIMIT 1", thread, after, *sources)))


def asked_before(field: str, digest: str, time: str) -> Op[bool]:
    """Whether one of the last requests before then had this digest of a `code` or a `policy`."""
    recent = "SELECT thread_id, seq FROM evidence_requests WHERE time < ? ORDER BY time DESC"
    query = f"SELECT 1 FROM ({recent} LIMIT 2000) q JOIN evidence_rows USING (thread_id, seq)"
    named = f'%"{field}":"{digest}"%'
    return bool((yield from ask(f"{query} WHERE body LIKE ? LIMIT 1", time, named)))
