import hashlib
import json
from datetime import UTC, datetime, timedelta, timezone

import pytest
import rfc8785
from hypothesis import example, given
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


TEXT = st.text(st.characters(max_codepoint=0x7F) | st.characters(), max_size=6)
DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**54), 2**54) | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


@given(DOCUMENTS)
@example({chr(code): chr(code) for code in reversed(range(128))})
@example(["\u2028\x80\uffff\U0001f600", 2**53 - 1, 1 - 2**53, (True, 1.0)])
@example([2**53])
@example([-(2**53)])
@example(["\ud83d"])
@example({1: 2})
def test_it_writes_and_refuses_just_what_the_reference_implementation_does(document):
    def outcome(write):
        try:
            return write(document)
        except ValueError as error:
            return type(error)

    assert outcome(canonical) == outcome(lambda given: rfc8785.dumps(given).decode())
