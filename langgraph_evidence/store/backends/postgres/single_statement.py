"""A whole Postgres transaction as one statement, which costs what the stock saver's write costs.

The statement takes the thread's lock and writes on the assumption that the thread still ends in the
row that this process wrote last. If it does not, a constraint fails and nothing is written.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache

from langgraph_evidence.record.canonical import FORMAT
from langgraph_evidence.store.ops import Sql

MAX_ROWS = 40  # Each shape is prepared once, so keep them few.
_GROUP = re.compile(r"\((?:%s, ?)+%s\)")
# Null if our last row is gone, as after a failover. A later row breaks the primary key instead.
_NEXT = f"""(SELECT seq + 1 FROM evidence_rows, pg_advisory_xact_lock(%s::bigint)
    WHERE thread_id = %s AND seq = %s AND body = %s
    AND (SELECT format FROM evidence_meta) <= {FORMAT})"""


@lru_cache(256)
def _text(shape: tuple[tuple[str, bool, int], ...]) -> str:
    parts = []
    for text, stock, count in shape:
        text = (text if stock else text.replace("?", "%s")).strip().rstrip(";")
        group = _GROUP.search(text)
        assert group is not None
        parts.append(text.replace(group[0], ",".join([group[0]] * count), 1))
    *others, rows = parts
    named = ", ".join(f"s{number} AS ({part})" for number, part in enumerate(others))
    return f"{f'WITH {named} ' if named else ''}{rows.replace('%s,%s', f'%s,{_NEXT}', 1)}"


def combine(inserts: Sequence[Sql], key: int, last: str) -> Sql | None:
    """`inserts` end with the new rows, which follow the row `last`. None if they do not fit."""
    if not all(sql.many for sql in inserts) or sum(len(sql.params) for sql in inserts) > MAX_ROWS:
        return None
    *others, rows = inserts
    params = [item for sql in others for each in sql.params for item in each]
    thread, seq, *rest = (item for each in rows.params for item in each)
    text = _text(tuple((sql.text, sql.stock, len(sql.params)) for sql in inserts))
    return Sql(text, [*params, thread, key, thread, seq - 1, last, *rest], stock=True)
