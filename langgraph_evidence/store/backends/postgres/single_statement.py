"""A whole transaction as one statement, to cost what a write of LangGraph's saver costs.

The statement takes the thread's lock and writes on the assumption that the thread still ends in the
row that this process wrote last. If it does not, a constraint fails and nothing is written.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache

from langgraph_evidence.record.canonical import NEWEST_FORMAT
from langgraph_evidence.store.ops import Sql

MAX_ROWS = 40  # Each number of rows makes another prepared statement, so keep them few.
_GROUP = re.compile(r"\((?:%s, ?)+%s\)")
# The first new row's number. It is null if our last row is gone, as after a failover, or if the
# lock is taken. If another writer has added a row, it breaks the primary key.
_NEXT = f"""(SELECT seq + 1 FROM evidence_rows, pg_try_advisory_xact_lock(%s::bigint) AS locked
    WHERE locked AND thread_id = %s AND seq = %s AND body = %s
    AND (SELECT format FROM evidence_meta) <= {NEWEST_FORMAT})"""


@lru_cache(256)
def _text(shape: tuple[tuple[str, bool, int], ...]) -> str:
    parts = []
    for text, native, count in shape:
        text = (text if native else text.replace("?", "%s")).strip().rstrip(";")
        group = _GROUP.search(text)
        assert group is not None
        parts.append(text.replace(group[0], ",".join([group[0]] * count), 1))
    *others, rows = parts
    named = ", ".join(f"s{number} AS ({part})" for number, part in enumerate(others))
    return f"{f'WITH {named} ' if named else ''}{rows.replace('%s,%s', f'%s,{_NEXT}', 1)}"


def as_one_statement(inserts: Sequence[Sql], lock_key: int, last_row: str) -> Sql | None:
    if not all(sql.many for sql in inserts) or sum(len(sql.params) for sql in inserts) > MAX_ROWS:
        return None
    *others, rows = inserts
    params = [item for sql in others for each in sql.params for item in each]
    thread, seq, *rest = (item for each in rows.params for item in each)
    text = _text(tuple((sql.text, sql.native, len(sql.params)) for sql in inserts))
    params += [thread, lock_key, thread, seq - 1, last_row, *rest]
    return Sql(text, params, native=True, alone=True)
