import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from langgraph_evidence.approval.show import visible
from langgraph_evidence.render.blocks import signed_fields


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("Zoë paid 40 € 支払 [b]<i>", "Zoë paid 40 € 支払 [b]<i>"),
        ("40\r\n\x1b[2K\x7f\x9b", r"40\r\n\u001b[2K\u007f\u009b"),
        ("\u202e04\u2066\u200b\ufeff\xad", r"\u202e04\u2066\u200b\ufeff\u00ad"),
        ("\xa0\u2028\u3164\u2800\ufe0f\u034f", r"\u00a0\u2028\u3164\u2800\ufe0f\u034f"),
        ("\U000e0041\U000e0100", r"\udb40\udc41\udb40\udd00"),
        (r"\u202e", r"\\u202e"),
    ],
)
def test_what_cannot_be_seen_is_spelt_out(text, shown):
    assert visible(text) == shown


def test_every_field_is_shown_whole_and_with_its_type():
    value = {"a": "40", "b": 40.0, "c": [None, "null", {}, []], "d": "x" * 100_000}
    assert signed_fields(value, ("action",)) == [
        ("action.a", '"40"'),
        ("action.b", "40"),
        ("action.c[0]", "null"),
        ("action.c[1]", '"null"'),
        ("action.c[2]", "{}"),
        ("action.c[3]", "[]"),
        ("action.d", f'"{"x" * 100_000}"'),
    ]


def test_a_key_cannot_pose_as_nesting():
    value = {"a": {"b": 1}, "a.b": 1, "c": [1], "c[0]": 1, "d": {"0": 1}, "": 1, "\u0430": 1}
    paths = [path for path, _ in signed_fields(value)]
    assert paths == ["a.b", '["a.b"]', "c[0]", '["c[0]"]', 'd["0"]', '[""]', '["\u0430"]']


@given(st.text(st.characters(exclude_categories=["Cs"]) | st.sampled_from('\\"u\n')))
def test_a_shown_value_reads_back_as_exactly_that_value(text):
    [(path, shown)] = signed_fields({text: text})
    assert json.loads(shown) == text
    assert (path + shown).isprintable()
