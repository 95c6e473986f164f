import json
from collections import deque, namedtuple
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum, IntEnum
from ipaddress import ip_network
from pathlib import Path, PurePosixPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from pydantic import BaseModel, Field, RootModel, SecretStr, field_serializer

from langgraph_evidence import GateError
from langgraph_evidence.approval import exact
from langgraph_evidence.approval.action import to_json, with_signed_text
from langgraph_evidence.record.canonical import ERASED, SAFE_INTEGER, canonical

Point = namedtuple("Point", "x y")
Currency = Enum("Currency", {"EURO": "EUR"})
Level = IntEnum("Level", "LOW")


@dataclass
class Line:
    price: Decimal
    note: str = field(default="", repr=False)


class Order(BaseModel, extra="allow"):
    iban: str
    lines: list[Line]

    @field_serializer("iban")
    def masked(self, value):
        return "****"


class Hiding(BaseModel):
    payee: str = Field("x", exclude=True)


@pydantic.dataclasses.dataclass
class HidingDataclass:
    payee: str = Field("x", exclude=True)


def nested(levels, width=1):
    value = 1
    for _ in range(levels):
        value = [value] * width
    return value


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (
            Order(iban="DE89", lines=[Line(Decimal("9.90"))], rush=True),
            '{"iban": "DE89", "lines": [{"price": "9.90", "note": ""}], "rush": true}',
        ),
        ([Decimal("1E+3"), -0.0, 2.5, SAFE_INTEGER], '["1000", 0.0, 2.5, 9007199254740991]'),
        (datetime(2026, 1, 31, 12, tzinfo=UTC), '"2026-01-31T12:00:00+00:00"'),
        ((date(2026, 1, 31), timedelta(hours=1)), '["2026-01-31", "PT1H"]'),
        (deque([UUID(int=0), PurePosixPath("/a")]), f'["{UUID(int=0)}", "/a"]'),
        ({10, 9, "b", "a"}, '[9, 10, "a", "b"]'),
        ({Currency.EURO: Level.LOW, 7: Point(1, 2)}, '{"EUR": 1, "7": {"x": 1, "y": 2}}'),
        (RootModel[list[int]]([1]), "[1]"),
        ([2**53, -(2**70)], '["9007199254740992", "-1180591620717411303424"]'),
        ({"\udc00": "cut \ud83d"}, '{"\\ufffd(U+DC00)": "cut \\ufffd(U+D83D)"}'),
    ],
)
def test_python_values_become_json_that_people_can_read(value, text):
    assert json.dumps(to_json(value)) == text


def test_the_result_shares_nothing_with_its_source():
    shared = [1]
    copy = to_json({"a": shared, "b": shared})
    shared.append(2)
    copy["a"].append(3)
    assert copy == {"a": [1, 3], "b": [1]}


@pytest.mark.parametrize(
    ("value", "said"),
    [
        (SecretStr("hunter2"), " is a secret"),
        (Hiding(), ".payee is an excluded field"),
        (HidingDataclass(), ".payee is an excluded field"),
        (b"hunter2", " is bytes"),
        (float("nan"), " is not a finite number"),
        (Decimal("NaN"), " is not a finite decimal"),
        (Decimal("1e999999999"), " is not a finite decimal"),
        (-(10**1000), " has over 1,000 digits"),
        (float(2**53), " is too large"),
        ({1: "a", "1": "b"}, '["1"] stands twice'),
        ({None: 1}, " has a key of type NoneType"),
        (f"to {ERASED}", " holds [erased]"),
        ({ERASED: 1}, " has a key that holds [erased]"),
        (iter([]), " is of type list_iterator"),
        (Line, " is of type type"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_shown_or_signed_is_refused_with_its_path(value, said):
    with pytest.raises(GateError) as raised:
        to_json({"items": [value]})
    assert str(raised.value).startswith(f"action.items[0]{said}")
    assert "hunter2" not in str(raised.value)


def test_context_may_hold_erased_data():
    assert to_json([ERASED], "context") == [ERASED]


@pytest.mark.parametrize(
    ("most", "more", "said"),
    [
        (nested(32), nested(33), "deeper than 32"),
        ([0] * 10_000, [{}] * 10_001, "over 10,000 fields"),
        (nested(2, 100), nested(30, 100), "over 10,000 fields"),
        ("é" * 500_000, {"k": "é" * 500_000}, "over 1,000,000 bytes"),
    ],
    ids=["depth", "leaves", "shared", "size"],
)
def test_limits_are_where_they_are_stated(most, more, said):
    assert to_json(most) == most
    with pytest.raises(GateError, match=said):
        to_json(more)


def test_a_cycle_is_named():
    value = {"a": []}
    value["a"].append(value)
    with pytest.raises(GateError, match=r"context\.a\[0\] contains itself"):
        to_json(value, "context")


def through_a_checkpoint(value):
    serde = JsonPlusSerializer()
    return serde.loads_typed(serde.dumps_typed(value))


def test_messages_can_be_context():
    call = {"name": "refund", "args": {"amount": 40}, "id": "1"}
    messages = [HumanMessage("Refund me."), AIMessage("", tool_calls=[call])]
    human, model = shown = to_json(messages, "context")
    assert (human["content"], model["tool_calls"][0]["args"]) == ("Refund me.", {"amount": 40})
    assert to_json(through_a_checkpoint(messages), "context") == shown


class Box(BaseModel):
    content: Any


@dataclass(frozen=True)
class Frozen:
    content: Any


class Corner(Enum):
    TOP = (0, 1)


ZONES = st.sampled_from([None, UTC, timezone(timedelta(hours=5, minutes=30))])
TEXTS = st.lists(st.sampled_from(["a", "é", "\0", "\U0001f600", "\ud83d", "\ufffd"]), max_size=3)
SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(-1e15, 1e15),
    TEXTS.map("".join),
    st.decimals(-1000, 1000, places=2),
    st.datetimes(timezones=ZONES | st.just(ZoneInfo("Europe/Berlin"))),
    st.dates(),
    st.times(timezones=ZONES),
    st.timedeltas(timedelta(-999), timedelta(999)),
    st.uuids(),
    st.ip_addresses(),
    st.sampled_from([Currency.EURO, Level.LOW, Corner.TOP, Path("/a"), ip_network("10.0.0.0/8")]),
)
KEYS = st.one_of(
    st.sampled_from(["a", "b", Currency.EURO, 2**60]),
    st.integers(0, 3),
    st.uuids(),
    st.dates(),
    st.datetimes(timezones=ZONES),
    st.times(),
)
MEMBERS = st.recursive(
    SCALARS,
    lambda inner: st.tuples(inner, inner) | st.frozensets(inner) | st.builds(Point, inner, inner),
    max_leaves=4,
)
VALUES = st.recursive(
    MEMBERS | st.sets(MEMBERS, max_size=5) | st.sets(st.builds(Frozen, SCALARS), max_size=3),
    lambda inner: st.one_of(
        st.tuples(inner, inner),
        st.lists(inner).map(deque),
        st.dictionaries(KEYS, inner, max_size=2),
        st.builds(Point, inner, inner),
        st.builds(Frozen, inner),
        st.builds(Box, content=inner),
        st.builds(RootModel[Any], inner),
    ),
    max_leaves=4,
)


def sections(value):
    return {"action": to_json(value), "context": None, "alternatives": []}


@settings(max_examples=300)
@given(VALUES, st.sampled_from([True, None]))
def test_the_signed_form_survives_json_and_whatever_a_checkpoint_gives_back(value, classes):
    """With `classes=None` LangGraph rebuilds none of the user's, and gives back their contents."""
    serde = JsonPlusSerializer(allowed_msgpack_modules=classes)
    try:
        saved = serde.dumps_typed(value)
    except TypeError:
        reject()  # No checkpoint holds it.
    stored, marks = json.loads(json.dumps(exact.without_types(signed := sections(value))))
    assert canonical(json.loads(text := canonical(signed))) == canonical(stored) == text
    now = exact.as_signed(stored, marks, sections(serde.loads_typed(saved)))
    assert (canonical(now), exact.retyped(stored, marks, now)) == (text, [])
    assert exact.original(now) == exact.original(signed)
    given = with_signed_text(serde.loads_typed(saved), exact.original(now["action"]))
    assert exact.reads_as(signed["action"], to_json(given))


@given(st.lists(st.sampled_from(["\ud83d", "\ude00", "\ufffd", "(U+D83D)", "?"])), st.integers())
def test_the_original_is_exactly_what_was_given(parts, number):
    value = {(text := "".join(parts)): [text, number * 2**50]}
    assert exact.original(to_json(value)) == value


@pytest.mark.parametrize("left", [[[ERASED, 1]], [ERASED], ERASED])
def test_marks_that_an_erasure_has_left_behind_match_nothing(left):
    stored, marks = exact.without_types(now := sections({(2**60, 1)}))
    assert exact.as_signed({**stored, "action": left}, marks, now) == now
