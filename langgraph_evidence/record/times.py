"""Times as people type them, read the same way by every command and method."""

from __future__ import annotations

import re
from datetime import UTC, date, datetime, timedelta
from uuid import UUID

from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import timestamp

When = str | date | timedelta
"""Text, a date, a datetime, or an age."""

_UNITS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
_UNITS |= {"d": 86_400, "day": 86_400, "w": 604_800, "week": 604_800}
# No capital M, which some would take for months.
_AGE = re.compile(rf"(\d{{1,9}}) ?(?!M\b)(?i:({'|'.join(_UNITS)})(?:(?<=\w\w\w)s)?(?: ago)?)")
_DATE = re.compile(
    r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)"
    r"(?:[T ](\d\d?):(\d\d)(?::(\d\d)(?:[.,](\d{1,9}))?)?)? ?"
    r"(?:Z|UTC|(?(4)([+-]\d\d(?::?\d\d)?)))?",
    re.IGNORECASE,
)
_FORMS = "write it like 2026-03-31, 2026-03-31 14:05, 2026-03-31T14:05+02:00, or an age like 90d"


def parse(when: When, *, end: bool = False, now: datetime | None = None) -> str:
    """The moment as a row's timestamp, so that it compares with one as text.

    Text without a zone is UTC, like every time that is printed. A naive `datetime` is local, as
    everywhere in Python. An age (`1y`, `90d`, `30m`, `2 weeks ago`) counts back from `now`.
    A day, minute or second stands for its first instant, and with `end` for its last.
    """
    now = now or datetime.now(UTC)
    try:
        if isinstance(when, datetime):
            return timestamp(when)
        if isinstance(when, timedelta):
            return timestamp(now - when)
        return timestamp(_read(" ".join(str(when).split()), end, now))
    except (ValueError, OverflowError) as error:
        raise EvidenceError(f"{str(when)[:60]!r} is not a time: {error}") from None


def span(since: When | None, until: When | None) -> tuple[str | None, str | None]:
    """Both ends of a period, each included."""
    first = None if since is None else parse(since)
    last = None if until is None else parse(until, end=True)
    if first and last and first > last:
        raise EvidenceError(f"the period ends ({shown(last)}) before it starts ({shown(first)})")
    return first, last


def shown(time: str) -> str:
    """A row's timestamp for people, in a form that `parse` reads back."""
    return f"{time[:10]} {time[11:19]} UTC"


def _read(text: str, end: bool, now: datetime) -> datetime:
    if text.lower() == "now":
        return now
    if text.lower() in ("today", "yesterday"):
        text = str(now.astimezone(UTC).date() - timedelta(days=text.lower() != "today"))
    if years := re.fullmatch(r"(\d{1,4}) ?(?:y|years?)(?: ago)?", text, re.IGNORECASE):
        # By the calendar, or a duty to keep records for seven years would end two days early.
        leap_day = (now.month, now.day) == (2, 29)
        return now.replace(year=now.year - int(years[1]), day=now.day - leap_day)
    if age := _AGE.fullmatch(text):
        return now - timedelta(seconds=int(age[1]) * _UNITS[age[2].lower()])
    if not (found := _DATE.fullmatch(text)):
        either = re.match(r"\d\d?[-/.]\d\d?[-/.]\d\d", text)
        raise ValueError(f"the year must come first; {_FORMS}" if either else _FORMS)
    *parts, fraction, offset = found.groups()
    rest = (23, 59, 59) if end else (0, 0, 0)
    year, month, day, hour, minute, second = (
        int(part or default) for part, default in zip(parts, (0, 0, 0, *rest), strict=True)
    )
    micro = int((fraction or "")[:6].ljust(6, "9" if end else "0"))
    zone = datetime.fromisoformat(f"2000-01-01T00:00{offset or 'Z'}").tzinfo
    return datetime(year, month, day, hour, minute, second, micro, zone)


def of_checkpoint(id: str) -> str | None:
    """LangGraph's ids are UUIDs of version 6, which count steps of 100 ns from 1582."""
    if (parsed := UUID(id)).version != 6:
        return None
    steps = (parsed.int >> 80 << 12) | (parsed.int >> 64 & 0xFFF)
    return timestamp(datetime(1582, 10, 15, tzinfo=UTC) + timedelta(microseconds=steps // 10))
