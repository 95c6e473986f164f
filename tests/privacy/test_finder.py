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


# A text, the places in which it is a whole word, and those in which it is not.
WORDS = [
    (
        "da@example.com",
        ["_.", "<_>", "mailto:_?x", "'_'", "_'s", "/to/_/1", "a@b.org,_", "see\n_", "写信给_吧"],
        ["a_", "a._", "a-_", "a+_", "o'_", "é_", "_.au", "_-x.org", "_pany"],
    ),
    ("3 Linden Street", ["at _, York", "42,_", "No. _"], ["1_", "1-_", "1/_", "_s"]),
    ("Lindenweg 3", ["_.", "_ York", "_/York"], ["_0", "_a", "_-5", "_/1"]),
    ("Rene", ["_!", "d'_", "_-", "❤️_"], ["_e", "_\u0301", "Ø_", "_ß", "_-Marie", "_@example.com"]),
    ("Иван", ["_,"], ["_ов", "д_"]),
    ("राम", ["_ ने"], ["_ा", "आ_"]),
    ("李明", ["我是_先生"], []),
    ("김철수", ["_님"], ["_\u11a8"]),
    ("@ada", ["cc _"], ["bob_"]),
    ("+49 170 1234", ["tel_."], ["_5"]),
]


@pytest.mark.parametrize("spell", [*SPELLINGS, ascii])
def test_a_whole_word_is_found_only_where_nothing_continues_it(spell):
    for text, whole, longer in WORDS:
        for place in (*whole, *longer):
            given = spell(place.replace("_", text))
            assert Finder.of(text, False).finds(given)
            assert Finder.of(text, True).finds(given) == (place in whole), given
