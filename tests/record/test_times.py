from datetime import UTC, date, datetime, timedelta, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from langgraph_evidence import EvidenceError
from langgraph_evidence.record import times
from langgraph_evidence.record.canonical import timestamp

NOW = datetime(2026, 3, 31, 12, 30, tzinfo=UTC)


@pytest.mark.parametrize(
    ("typed", "first", "last"),
    [
        ("2026-03-01", "2026-03-01T00:00:00.000000", "2026-03-01T23:59:59.999999"),
        (" 2026/3/1\xa0", "2026-03-01T00:00:00.000000", "2026-03-01T23:59:59.999999"),
        (date(2026, 3, 1), "2026-03-01T00:00:00.000000", "2026-03-01T23:59:59.999999"),
        ("yesterday", "2026-03-30T00:00:00.000000", "2026-03-30T23:59:59.999999"),
        ("2026-03-01 9:05", "2026-03-01T09:05:00.000000", "2026-03-01T09:05:59.999999"),
        ("2026-03-01 09:05:07 UTC", "2026-03-01T09:05:07.000000", "2026-03-01T09:05:07.999999"),
        ("2026-03-01T01:00+02:00", "2026-02-28T23:00:00.000000", "2026-02-28T23:00:59.999999"),
        ("2026-03-01 01:00:00 -0530", "2026-03-01T06:30:00.000000", "2026-03-01T06:30:00.999999"),
        ("2026-03-01t09:05:07.25z", "2026-03-01T09:05:07.250000", "2026-03-01T09:05:07.259999"),
        ("90d", "2025-12-31T12:30:00.000000", None),
        ("2 Weeks ago", "2026-03-17T12:30:00.000000", None),
        ("30m", "2026-03-31T12:00:00.000000", None),
        (timedelta(hours=1), "2026-03-31T11:30:00.000000", None),
        (NOW.astimezone(timezone(timedelta(hours=9))), "2026-03-31T12:30:00.000000", None),
    ],
)
def test_a_time_is_read_as_people_type_it(typed, first, last):
    assert times.parse(typed, now=NOW) == f"{first}Z"
    assert times.parse(typed, now=NOW, end=True) == f"{last or first}Z"


@pytest.mark.parametrize(
    "typed",
    [
        *("", "90", "3M", "6 months", "5ms", "-1d", "999999999w", "9" * 5000 + "d", "01/02/2026"),
        *("2026-02-30", "2026-03-01 25:00", "2026-03-01 09:00 EST", "2026-03-01 9:00 pm"),
        *("2026-03-01-14", "2026-03", "0001-01-01 00:00+05"),
    ],
    ids=lambda typed: typed[:24],
)
def test_what_is_ambiguous_or_no_time_is_refused(typed):
    with pytest.raises(EvidenceError, match="is not a time"):
        times.parse(typed)


def test_a_period_cannot_end_before_it_starts():
    assert times.span("2026-03-01", "2026-03-01")[1] == "2026-03-01T23:59:59.999999Z"
    with pytest.raises(EvidenceError, match="before it starts"):
        times.span("1d", "2d")


@given(st.datetimes(datetime(1000, 1, 1), timezones=st.just(UTC)))
def test_a_printed_time_finds_its_row_again(moment):
    time = timestamp(moment)
    assert times.parse(time) == times.parse(time, end=True) == time
    assert times.parse(times.shown(time)) <= time <= times.parse(times.shown(time), end=True)


@pytest.mark.parametrize(
    ("age", "day", "then"), [("7y", 28, "2021-02-28"), ("1 year ago", 29, "2027-02-28")]
)
def test_years_go_by_the_calendar(age, day, then):
    assert times.parse(age, now=datetime(2028, 2, day, tzinfo=UTC))[:10] == then
