import json
from collections import deque, namedtuple
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum, IntEnum
from pathlib import PurePosixPath
from uuid import UUID

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from pydantic import BaseModel, Field, RootModel, SecretStr, field_serializer

from langgraph_evidence import GateError
from langgraph_evidence.approval.action import plain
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
    assert json.dumps(plain(value)) == text


def test_the_result_shares_nothing_with_its_source():
    shared = [1]
    copy = plain({"a": shared, "b": shared})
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
        plain({"items": [value]})
    assert str(raised.value).startswith(f"action.items[0]{said}")
    assert "hunter2" not in str(raised.value)


def test_context_may_hold_erased_data():
    assert plain([ERASED], "context") == [ERASED]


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
    assert plain(most) == most
    with pytest.raises(GateError, match=said):
        plain(more)


def test_a_cycle_is_named():
    value = {"a": []}
    value["a"].append(value)
    with pytest.raises(GateError, match=r"context\.a\[0\] contains itself"):
        plain(value, "context")


def through_a_checkpoint(value):
    serde = JsonPlusSerializer()
    return serde.loads_typed(serde.dumps_typed(value))


def test_messages_can_be_context():
    call = {"name": "refund", "args": {"amount": 40}, "id": "1"}
    messages = [HumanMessage("Refund me."), AIMessage("", tool_calls=[call])]
    human, model = shown = plain(messages, "context")
    assert (human["content"], model["tool_calls"][0]["args"]) == ("Refund me.", {"amount": 40})
    assert plain(through_a_checkpoint(messages), "context") == shown


SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-SAFE_INTEGER, SAFE_INTEGER),
    st.floats(-1e15, 1e15),
    st.text("aé\0\U0001f600", max_size=3),
    st.decimals(-1000, 1000, places=2),
    st.datetimes(timezones=st.sampled_from([None, UTC])),
    st.uuids(),
)
VALUES = st.recursive(
    SCALARS | st.sets(SCALARS, max_size=3),
    lambda inner: st.tuples(inner, inner) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=6,
)


@given(VALUES)
def test_the_signed_form_survives_a_checkpoint_and_json(value):
    text = canonical(plain(value))
    assert canonical(plain(through_a_checkpoint(value))) == text
    assert canonical(plain(json.loads(text))) == text
