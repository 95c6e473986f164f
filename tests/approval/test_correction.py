"""What a correction may change, and the objects that the code then gets."""

from collections import Counter, deque, namedtuple
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from io import StringIO
from itertools import chain

import pytest
from pydantic import AliasChoices, BaseModel, Field, PositiveInt, RootModel, SecretStr, TypeAdapter

from langgraph_evidence import EvidenceError, ReceiptRefused
from langgraph_evidence.approval import correction, rebuilding
from langgraph_evidence.approval.action import to_json, with_signed_text
from langgraph_evidence.approval.receipt import Change, Edit
from langgraph_evidence.approval.rule import Match
from tests.approval.paper import Paper

EDITABLE = ("amount", "rate", "price", "note", "rush", "gift", "items.*.n", "to", "order")
RULE = Match(name="r", band="halt", editable=EDITABLE)
ACTION = {"amount": 400, "rate": 1.5, "price": "9.90", "note": "hi", "rush": False, "gift": None}
ACTION |= {"iban": "DE1", "id": 7}
ACTION |= {"items": [{"n": 1, "sku": "a"}], "to": {"city": "Ulm", "a.b": 1, "a": {"b": 2}}}


@pytest.fixture(scope="module")
def asked(keys):
    return Paper(keys, rule=RULE, **ACTION).request


def refusal(function, *arguments):
    with pytest.raises(ReceiptRefused) as caught:
        function(*arguments)
    assert isinstance(caught.value.message, str)
    return caught.value.code


def edit(request, path, value):
    return Edit(digest=request.digest, changes=[Change(path=path, value=value, salt="5" * 32)])


@pytest.mark.parametrize(
    ("wanted", "changed"),
    [
        ({"amount": 300, "rush": True, "note": "hi"}, {"amount": 300, "rush": True}),
        ({"price": 5, "rate": 2, "note": "5"}, {"price": "5", "rate": 2, "note": "5"}),
        ({"price": 5.5}, {"price": "5.5"}),
        ({"price": Decimal("5.50")}, {"price": "5.50"}),
        ({"items.0.n": 2}, {"items": [{"n": 2, "sku": "a"}]}),
        ({"to.city": "Bonn"}, {"to": ACTION["to"] | {"city": "Bonn"}}),
    ],
)
def test_a_correction_changes_the_named_fields_and_their_salts_alone(asked, wanted, changed):
    new = correction.corrected(asked, correction.edit_of(asked, wanted))
    assert new.sections == {**asked.sections, "action": ACTION | changed}
    assert new.header == asked.header.model_copy(update={"corrects": asked.digest})
    assert len({*new.salts.values()} - {*asked.salts.values()}) == len(changed)
    assert new.digest != asked.digest
    assert correction.overreach(asked, new) is None


@pytest.mark.parametrize(
    "wanted",
    [
        *({"iban": "DE2"}, {"items.0.sku": "b"}, {"gift": "yes"}, {"gift": None, "amount": 1}),
        *({"added": 1}, {"to": "Bonn"}, {"to.a.b": 3}, {}, {"amount": 400.0}),
        *({"amount": value} for value in ("300", True, None, [300], float("nan"))),
        *({"note": 5}, {"price": True}, {"rush": 1}, {"note": "x" * 100_001}),
    ],
)
def test_an_approver_cannot_ask_for_any_other_change(asked, wanted):
    assert refusal(correction.edit_of, asked, wanted) == "not_editable"


def test_an_edit_is_a_mapping(asked):
    with pytest.raises(EvidenceError, match="must map paths to values"):
        correction.edit_of(asked, [("amount", 300)])


def test_a_receipt_cannot_bring_any_other_change(asked):
    amounts = [(["amount"], value) for value in ("300", 400, 2**53)]
    for path, value in [(["iban"], "DE2"), (["to", "added"], 1), (["rate"], 1e300), *amounts]:
        assert refusal(correction.corrected, asked, edit(asked, path, value)) == "not_editable"


def test_a_correction_is_for_the_whole_request_as_the_approver_found_it(asked):
    less = edit(asked, ["amount"], 300)
    once = correction.corrected(asked, less)
    assert refusal(correction.corrected, once, less) == "action_changed"
    assert refusal(correction.corrected, replace(asked, salts={}), less) == "not_editable"


def test_a_whole_number_stays_one(asked):
    def change(name, value):
        return asked, whole, edit(asked, [name], value).changes

    whole = correction.whole_numbers(asked)
    names = [correction.name_of(asked.leaves[at].path[1:]) for at in whole]
    assert names == ["amount", "items.0.n", "to.a.b", "to.a.b"]
    assert refusal(correction.check_whole, *change("amount", 300.5)) == "not_editable"
    for name, value in [("amount", 301), ("amount", 301.0), ("rate", 2.5)]:
        correction.check_whole(*change(name, value))


def test_a_path_that_is_cut_short_may_lead_to_an_editable_field():
    inside, above = [("items", 0, "n"), ("items", 0, "n", "beneath")], [("items", 0), ("items",)]
    for path in (*inside, *above, ("items", "*", "n"), ("iban",), ()):
        assert correction.is_editable(RULE, path) == (path in inside)
        assert correction.is_editable(RULE, path, whole=False) == (path in inside + above)


def test_a_filed_correction_that_goes_further_is_found_out(asked):
    actions = {"amount": 300, "iban": "DE2"}, {"amount": "300"}, {"added": 1}
    for sections in [*({"action": ACTION | each} for each in actions), {"context": {"order": "B"}}]:
        assert correction.overreach(asked, replace(asked, sections=asked.sections | sections))


def test_only_a_rule_that_asks_for_more_is_a_further_rule():
    two = RULE.model_copy(update={"quorum": 2})
    assert (correction.further_rule(RULE, two), correction.further_rule(two, RULE)) == (two, None)


Size, Point = Enum("Size", {"S": "s", "L": "l"}), namedtuple("Point", "x y")


class Line(BaseModel, extra="allow"):
    n: int = Field(1, gt=0, alias="count")
    sku: str = Field("a", validation_alias=AliasChoices("article"))
    note: str = ""


@dataclass(frozen=True)
class Parcel:
    kilos: int
    heavy: bool = field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "heavy", self.kilos > 20)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (Decimal("9.90"), Decimal("5.00")),
        ([date(2030, 1, 1), time(9), timedelta(1)], [date(2030, 1, 2), time(10), timedelta(2)]),
        ({1: Size.S, "set": {1}}, {1: Size.L, "set": {1}}),
        ((1.5, deque([True])), (2.0, deque([False]))),
        (Point(1, 2), Point(1, 3)),
        (RootModel[list[Decimal]](["1"]), RootModel[list[Decimal]](["2"])),
        (Line(article="b", more=1), Line(count=2, article="b", more=2)),
        (Parcel(1), Parcel(2)),
    ],
)
def test_the_code_gets_the_corrected_values_with_the_same_types(old, new):
    made = rebuilding.with_corrections(old, to_json(old), signed := to_json(new))
    assert repr(made) == repr(new)
    assert getattr(made, "model_fields_set", None) == getattr(new, "model_fields_set", None)
    rebuilding.check_signed(made, signed)


def test_a_named_tuple_that_lost_its_names_is_corrected_by_position():
    assert rebuilding.with_corrections([1, 2], {"x": 1, "y": 2}, {"x": 1, "y": 3}) == [1, 3]


@pytest.mark.parametrize(
    ("old", "signed", "said"),
    [
        ({1}, [2], "a member of a set"),
        (Decimal(1), "much", "is no Decimal"),
        (Size.S, "xl", "is no Size"),
        (Line(), {"n": 0, "sku": "a", "note": ""}, "greater than 0"),
        (Parcel(1), {"kilos": 30, "heavy": False}, "^heavy would not arrive"),
    ],
)
def test_a_value_that_its_class_refuses_or_alters_does_not_run(old, signed, said):
    with pytest.raises(ValueError, match=said):
        rebuilding.check_signed(rebuilding.with_corrections(old, to_json(old), signed), signed)


@pytest.mark.parametrize(("given", "validated"), [("a", "A"), (5, 6), ("5", "five"), (1, True)])
def test_a_validator_may_change_a_numbers_type_but_no_value(given, validated):
    rebuilding.check_kept({"a": 5, "b": given}, {"a": Decimal("5.0"), "b": given, "default": 1})
    rebuilding.check_kept([given], iter([given]))
    with pytest.raises(ValueError, match=r"^b would not arrive"):
        rebuilding.check_kept({"b": given}, {"b": validated})


@pytest.mark.parametrize("kind", [list, tuple, iter])
def test_a_part_that_has_no_json_form_hides_no_change_beside_it(kind):
    def check(*made):
        rebuilding.check_kept({7: [{"n": 1, "ref": "r"}, "b", 2]}, {7: kind(made), "more": b""})

    first = {"n": 1, "ref": SecretStr("r")}
    check(first, b"b", 2)
    for made, name in [([first | {"n": 5}, b"b", 2], "7.0.n"), ([first, b"b"], "7.2")]:
        with pytest.raises(ValueError, match=f"^{name} would not arrive"):
            check(*made)


class Login(BaseModel):
    token: SecretStr
    note: str = Field("", exclude=True)


@pytest.mark.parametrize(
    ("given", "made"),
    [
        ("a.txt", StringIO("Its first line.")),
        ("a,b", [b"a"]),
        (5, {"token": b"5"}),
        ({"token": "t"}, Login(token="t")),
        ([1], SecretStr("1")),
    ],
)
def test_what_a_validator_makes_that_cannot_be_compared_is_no_change(given, made):
    assert rebuilding.check_kept(given, made) is None


def test_each_item_of_an_iterable_is_checked():
    rebuilding.check_kept({1, 8}, iter([8, 1]))
    rebuilding.check_kept([1], chain([1], map(float, ["never read"])))
    with pytest.raises(ValueError, match=r"^0, 1 would not arrive"):
        rebuilding.check_kept([1, 8], iter([8, 1]))
    with pytest.raises(ValueError, match="greater than 0"):
        rebuilding.check_kept([1, -5], TypeAdapter(Iterable[PositiveInt]).validate_python([1, -5]))


def test_a_mapping_that_is_put_back_in_its_signed_order_keeps_its_class():
    mended = with_signed_text(Counter(b=1, a=2), {"a": 2, "b": 1})
    assert (type(mended), [*mended]) == (Counter, ["a", "b"])


@pytest.mark.parametrize(
    "check", [rebuilding.check_kept, lambda a, b: rebuilding.check_signed(b, a)]
)
@pytest.mark.parametrize(("given", "validated"), [([1, 0], [1]), ({"a": 1, "1": 2}, {"a": 1})])
def test_a_validator_that_drops_a_part_has_changed_the_value(check, given, validated):
    with pytest.raises(ValueError, match=r"^1 would not arrive as it was signed"):
        check(given, validated)
