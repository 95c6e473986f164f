"""The templates' environment. Whatever is put into a page is escaped, and nothing is invisible."""

from __future__ import annotations

import json
import re
from datetime import UTC, datetime

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from langgraph_evidence.approval import show
from langgraph_evidence.approval.case import Case
from langgraph_evidence.history.queues import Shown
from langgraph_evidence.record.canonical import Json, later
from langgraph_evidence.record.unproven import MARK, marked, plain
from langgraph_evidence.render import statuses, terms, warnings
from langgraph_evidence.render.blocks import Fields, literal, signed_fields
from langgraph_evidence.render.decisions import brief

_UNUSUAL = re.compile(r"[^ -~\n\t]")
_ESCAPE = re.compile(r"(\\u[0-9a-f]{4}|\\.)")
_LONG_NUMBER = re.compile(r"(-?)([1-9][0-9]{3,})(\.[0-9]+)?")
_TIME = r"[0-9]{4}-[0-9]{2}-[0-9]{2}[ T][0-9]{2}:[0-9]{2}:[0-9]{2}(?: UTC|\.[0-9]{6}Z)"
_TIME_OR_QUOTE = re.compile(rf'({_TIME})|"(?:[^"\\]|\\.)*"')
_OWN_TIMES = ("asked", "called", "signed", "filed", "expires", "saved", "when")
"""The labels under which `render` gives a time. Under any other, it may be a user's text."""
_QUOTED_REASON = re.compile(r'(?<= Reason: ")(.*)(?="$)')
_JSON_ESCAPES = re.compile(r"(?:\\u[0-9a-f]{4}|\\[\\bfnrt])+")
_TESTS = {"eq": "", "ne": "not ", "in": "one of ", "lt": "under ", "gt": "over "}
_TESTS |= {"lte": "at most ", "gte": "at least ", "not_in": "none of ", "glob": "like "}
_FLAG = Markup('<span class="unproven">{}</span> ').format(MARK.strip())
_UNITS = (("day", 86400), ("hour", 3600), ("minute", 60), ("second", 1))


def span(seconds: float) -> str:
    """`3 hours`: in the largest unit that there are two of, rounded down."""
    unit, size = next((pair for pair in _UNITS if seconds >= 2 * pair[1]), _UNITS[-1])
    number = max(int(seconds // size), 0)
    return show.count(number, unit) if number else "under a second"


def _distance(time: str) -> str:
    seconds = abs((datetime.fromisoformat(time) - datetime.now(UTC)).total_seconds())
    return span(seconds) if seconds >= 120 else "a minute" if seconds >= 60 else "under a minute"


def _day(time: str) -> str:
    try:
        return f"{datetime.fromisoformat(time):%d %b %Y}".lstrip("0")
    except ValueError:  # A damaged row, on the page that has to say so.
        return time


def _moment(time: str) -> Markup:
    return Markup('<time datetime="{}">{}, {} UTC</time>').format(time, _day(time), time[11:16])


def _conditions(when: Json) -> str:
    """`amount is over 0, and amount is at most 50`."""
    return ", and ".join(
        f"{path} is {'given' if operand else 'not given'}"
        if test == "exists"
        else f"{path} is {_TESTS.get(test, test)}{literal(operand)}"
        for path, tests in when.items()
        for test, operand in tests.items()
    )


def _flagged(text: object) -> Markup:
    """The same text, with the mark of unproven text made to stand out."""
    return _FLAG.join(str(_made_visible(str(text))).split(MARK))


def _prose(text: object) -> Markup:
    """As `_flagged`, for what a person wrote in their own language, such as a reason."""
    return _FLAG.join(show.readable(str(text)).split(MARK))


def _prose_again(text: str) -> Markup:
    """As `_prose`, for a text that `render` has put through `show.visible`."""
    return _prose(_JSON_ESCAPES.sub(lambda found: json.loads(f'"{found[0]}"'), text))


def _timed(text: object) -> Markup:
    """As `_flagged`, with each time that is not in quotes made a `<time>` element."""
    text, parts, start = str(text), [], 0
    for found in (found for found in _TIME_OR_QUOTE.finditer(text) if found[1]):
        instant = found[1].replace(" UTC", "Z").replace(" ", "T")
        element = Markup('<time datetime="{}" data-show="exact">{}</time>')
        parts += [_flagged(text[start : found.start()]), element.format(instant, found[1])]
        start = found.end()
    return Markup().join([*parts, _flagged(text[start:])])


def _row_text(text: str) -> Markup:
    """A row in the words of `render.rows`: its times are the reader's, and its reason is prose."""
    before, *rest = _QUOTED_REASON.split(text, maxsplit=1)
    if not rest:
        return _timed(before)
    return _timed(before) + Markup("<bdi>{}</bdi>").format(_prose_again(rest[0])) + rest[1]


def _field_text(text: str, label: str, block: Fields) -> Markup:
    """A text in a block of `render`. Whatever was recorded stays exactly as it is."""
    if label == "reason" and block.items[0][0] == "verdict":
        return Markup("<bdi>{}</bdi>").format(_prose_again(text))
    if re.match(_TIME, label):
        return _row_text(text)
    if label in _OWN_TIMES or re.fullmatch(rf'[^"\n]*\), from {_TIME}(; [a-z ,]*)?', text):
        return _timed(text)
    return _flagged(text)


def _marked(value: str) -> Markup:
    """A value from `signed_fields`, with the same text, but its quotes faint and escapes marked."""
    if value.startswith(MARK):
        return _flagged(MARK) + _marked(value.removeprefix(MARK))
    if long := _LONG_NUMBER.fullmatch(value):  # Group the thousands by spacing alone.
        sign, whole, fraction = long.groups("")
        first, *groups = f"{int(whole):,}".split(",")
        rest = Markup().join(map(Markup('<span class="thousands">{}</span>').format, groups))
        return sign + first + rest + fraction
    if not value.startswith('"'):
        return escape(value)
    parts = _ESCAPE.split(value[1:-1])
    for index in range(1, len(parts), 2):
        kind = {"n": "break", '"': "faint", "\\": "faint"}.get(parts[index][1], "unseen")
        parts[index] = Markup('<span class="{}">{}</span>').format(kind, parts[index])
    return Markup('<span class="faint">"</span>{}<span class="faint">"</span>').format(
        Markup().join(parts)
    )


def _badge(case: Case) -> statuses.Badge:
    return statuses.badge(case.status, case.band, case.verdict, case.deadline.time)


def warnings_of(item: Shown) -> list[warnings.ApproverWarning]:
    return warnings.about(item.request, edited=item.case.loose and item.case.status == "waiting")


def _made_visible(value: object) -> object:
    if isinstance(value, str) and not isinstance(value, Markup):
        return _UNUSUAL.sub(lambda found: show.visible(found[0]), value)
    return value


templates = Environment(
    loader=PackageLoader("langgraph_evidence.console"),
    autoescape=True,
    finalize=_made_visible,
    undefined=StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.globals.update(statuses=statuses)
templates.filters.update(
    span=span,
    count_of=show.count,
    distance=_distance,
    day=_day,
    moment=_moment,
    conditions=_conditions,
    marked=_marked,
    visible=show.visible,
    flagged=_flagged,
    prose=_prose,
    timed=_timed,
    row_text=_row_text,
    field_text=_field_text,
    plain=plain,
    later=later,
    roles_now=terms.roles_now,
    needed=terms.needed,
    on_expiry=terms.on_expiry,
    badge=_badge,
    brief=lambda item: brief(marked(item)["action"]),
    warnings=warnings_of,
    fields=signed_fields,
    number="{:,}".format,
    sentence=lambda text: text[:1].upper() + text[1:] + ("" if text.endswith(".") else "."),
)
