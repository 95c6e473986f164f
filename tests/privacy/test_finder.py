import json
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from langgraph_evidence.privacy.finder import Finder

SPELLINGS = [str, str.upper, json.dumps, lambda text: json.dumps(json.dumps(text)), quote]


@given(st.text('xyé日😀"\\/ß\n', min_size=1), st.sampled_from(SPELLINGS), st.text("ç,. 語"))
def test_exactly_the_text_is_replaced_in_any_spelling(middle, spell, around):
    text = f"q{middle}z"
    before, after = spell(f"{around}_{around}").split("_")
    assert Finder([text]).replace(spell(f"{around}{text}{around}")) == f"{before}[erased]{after}"


@given(st.lists(st.text("abr\\n%2", min_size=1), max_size=4), st.text("abAB\\n%2 "))
def test_nothing_is_left_to_find(texts, given):
    left = Finder(texts).replace(given)
    assert not any(text in part.lower() for text in texts for part in left.split("[erased]"))


@pytest.mark.parametrize(
    ("finder", "text", "left"),
    [
        (Finder(words=["Anna"]), r"Savannah, Anna's,\nanna", r"Savannah, [erased]'s,\n[erased]"),
        (Finder(words=["李明"]), "我是李明先生", "我是[erased]先生"),
        (Finder(["nancy"]), r"C:\nancy", r"C:\[erased]"),
        (Finder(["era"]), "[erased] era", "[erased] [erased]"),
        (Finder(["abc", "bcd"]), "abcd", "[erased]"),
        (Finder(["a.*", "[^]"]), "abc a.* [^]", "abc [erased] [erased]"),
        (Finder(), "text", "text"),
    ],
)
def test_what_counts_as_a_find(finder, text, left):
    assert finder.replace(text) == left
