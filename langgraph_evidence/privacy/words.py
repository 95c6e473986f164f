"""Where a word ends, for a search for whole words.

An e-mail address, a double name and a house number such as 1-3 each count as one word.
"""

from __future__ import annotations

import re
import unicodedata

from langgraph_evidence.privacy.escapes import unescaped

_REACH = 64  # How far beside a match anything is read.
_JOINERS = ".-_@"
_IN_MAILBOX = "+'"  # These join only at the start of an e-mail address.
# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han have no spaces, and Korean joins its particles
# to a name. Nothing shows where a word of these scripts ends.
_UNSPACED = re.compile(
    r"[\u0e00-\u109f\u1100-\u11ff\u1780-\u17ff\u3005-\u9fff\uac00-\ud7ff\uf900-\ufaff"
    r"\uff66-\uff9f\U00020000-\U0003ffff]"
)


def _is_attached(one: str) -> bool:
    """Whether it belongs to the character before: an accent, or the rest of a Korean syllable."""
    return "\u1160" <= one <= "\u11ff" or (one != "" and unicodedata.category(one)[0] == "M")


def _is_letter(one: str) -> bool:
    """Or a digit. Variation selectors, which follow emoji, are marks but belong to no word."""
    is_mark = _is_attached(one) and not "\ufe00" <= one <= "\ufe0f"
    return (one.isalnum() or is_mark) and not _UNSPACED.match(one)


def _run(edge: str, beyond: str, joiners: str) -> int:
    """For how many characters of `beyond` the word that has come as far as `edge` goes on."""
    at = 0
    while _is_letter(edge) or edge in joiners:
        one, after = beyond[at : at + 1], beyond[at + 1 : at + 2]
        if _is_letter(one):
            edge, at = one, at + 1
        elif _is_letter(after) and (one in joiners or (one == "/" and (edge + after).isdigit())):
            edge, at = after, at + 2
        else:
            break
    return at


def widened(text: str, start: int, end: int) -> tuple[str, str, str]:
    """A match without escapes, between the rest of its first word and the rest of its last."""
    before, found, after = (
        unescaped(part)
        for part in (
            text[max(start - _REACH, 0) : start],
            text[start:end],
            text[end : end + _REACH],
        )
    )
    left = _run(found[0], before[::-1], _JOINERS + _IN_MAILBOX * ("@" in found))
    right = _run(found[-1], after, _JOINERS)
    right = right or (found[-1].isalpha() and _is_attached(after[:1]))
    return before[len(before) - left :], found, after[:right]


def is_whole(text: str, start: int, end: int) -> bool:
    before, _, after = widened(text, start, end)
    return not (before or after)
