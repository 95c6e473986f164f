import hashlib
import json
from datetime import UTC, datetime, timedelta, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from langgraph_evidence.record.canonical import canonical, salted, timestamp
from tests.support.programs import vectors


@pytest.mark.parametrize("name", ["arrays", "french", "structures", "unicode", "values", "weird"])
def test_the_rfc_8785_vectors_give_their_exact_bytes(name):
    directory = vectors("rfc8785")
    document = json.loads((directory / "input" / f"{name}.json").read_bytes())
    assert canonical(document).encode() == (directory / "output" / f"{name}.json").read_bytes()


def test_keys_sort_by_utf16_and_numbers_read_as_in_javascript():
    document = {"\uffff": 1e-7, "\U0001f600": 40.0, "a": -0.0}
    assert canonical(document) == '{"a":0,"\U0001f600":40,"\uffff":1e-7}'


def test_a_salted_digest_is_sha256_of_salt_then_body():
    assert salted("ab" * 16, '"é"') == hashlib.sha256(b"ab" * 16 + b'"\xc3\xa9"').hexdigest()


def test_a_timestamp_is_utc_with_microseconds():
    moment = datetime(2026, 1, 31, 13, tzinfo=timezone(timedelta(hours=1)))
    assert timestamp(moment) == "2026-01-31T12:00:00.000000Z"


@given(st.lists(st.datetimes(timezones=st.just(UTC)), max_size=4))
def test_timestamps_sort_as_their_times(moments):
    assert sorted(map(timestamp, moments)) == [timestamp(each) for each in sorted(moments)]
