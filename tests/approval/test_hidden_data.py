"""Nothing that a guarded function can read off its arguments is hidden from the approver."""

import threading
from dataclasses import InitVar, dataclass
from datetime import timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property
from pathlib import PurePosixPath

import pytest
from pydantic import BaseModel, PrivateAttr, RootModel, SecretStr

from langgraph_evidence import GateError
from langgraph_evidence.approval.action import to_json
from langgraph_evidence.approval.classes import classes_in, swapped


@dataclass
class Order:
    order: str

    @cached_property
    def label(self):
        return self.order.lower()


@dataclass
class Stored(Order):
    amount: InitVar[int]

    def __post_init__(self, amount):
        self.amount = amount


class Slotted(Order):
    __slots__ = ("amount",)

    def __init__(self, order, amount):
        self.order, self.amount = order, amount


class Private(BaseModel):
    order: str
    _amount: int = 0
    _seen: list = PrivateAttr(default_factory=list)


@pytest.mark.parametrize("kind", [Stored, Slotted])
def test_an_attribute_that_is_no_field_is_signed(kind):
    assert to_json(kind("A-1", 40)) == {"order": "A-1", "amount": 40}


@pytest.mark.skipif(
    not hasattr(PrivateAttr(), "default_factory_takes_validated_data"),
    reason="this pydantic gives a private attribute's factory no data",
)
def test_a_private_default_may_be_made_from_the_fields():
    class Derived(BaseModel):
        amount: int
        _cents: int = PrivateAttr(default_factory=lambda data: data["amount"] * 100)

    value = Derived(amount=4)
    assert to_json(value) == {"amount": 4}
    value._cents = 50_000
    with pytest.raises(GateError, match=r"_cents.* is private"):
        to_json(value)


@pytest.mark.parametrize("kind", [Order, Private])
def test_data_in_a_private_attribute_is_refused(kind):
    value = kind(order="A-1")
    assert to_json(value) == {"order": "A-1"}
    value._amount = 50_000
    with pytest.raises(GateError, match=r"_amount.* is private"):
        to_json(value)


def test_a_cache_and_a_lock_are_no_part_of_an_action():
    value = Order("A-1")
    value._lock = value.lock = threading.Lock()
    assert value.label == "a-1"
    assert to_json(value) == {"order": "A-1"}


def test_the_class_of_a_key_counts():
    one, other = (classes_in({Enum(name, ["MAIN"]).MAIN: 400}) for name in ("In", "Out"))
    assert swapped(one, other) == "class In became Out"


@pytest.mark.parametrize("forged", [7, {"Order": 7}, {"Order": [[]]}])
def test_classes_that_cannot_be_read_count_as_changed(forged):
    assert "cannot be read" in swapped(forged, {})


class Amounts(RootModel[list[int]]):
    _cap: int | None = 100


@pytest.mark.parametrize(
    ("value", "name", "data"),
    [
        (Order("A-1"), "body", b"pay 50000"),
        (Order("A-1"), "_body", b"pay 50000"),
        (Order("A-1"), "account", SecretStr("DE02")),
        (Amounts([1]), "_cap", 50_000),
        (Amounts([1]), "_cap", None),
    ],
)
def test_data_that_cannot_be_shown_is_refused_wherever_an_object_keeps_it(value, name, data):
    to_json(value)
    setattr(value, name, data)
    with pytest.raises(GateError, match=name):
        to_json(value)


@pytest.mark.parametrize("members", [{}, {"__slots__": ("currency",)}])
@pytest.mark.parametrize(
    ("base", "content"),
    [(Decimal, "5"), (list, [5]), (dict, {}), (str, "a"), (timedelta, 1), (PurePosixPath, "a")],
)
def test_an_attribute_on_a_built_in_type_is_refused(base, content, members):
    value = type("Tagged", (base,), members)(content)
    assert to_json(value) == to_json(base(content))
    value.currency = "GBP"
    with pytest.raises(GateError, match="currency"):
        to_json(value)


def test_a_dataclass_that_is_a_list_too_is_refused():
    with pytest.raises(GateError, match="at once"):
        to_json(dataclass(type("Batch", (list,), {}))())
