"""The export's verifier on its own: reading values, and the marks that erasure leaves in them."""

import base64

import pytest

from langgraph_evidence.verify import standalone as verifier
from langgraph_evidence.verify.standalone import ERASED, WITHHELD, Fault, Field, Thread, Unproven


def ref(name):
    return {"$ref": name * 64}


def holding(erased=(), withheld="", **bodies):
    """A thread whose values are named by one letter. `erased` pairs each with its remainder."""
    return Thread(
        {name * 64: verifier.dump(body) for name, body in bodies.items()},
        {name * 64 for name in withheld},
        {old * 64: new and new * 64 for old, new in dict(erased).items()},
    )


def ext(code, *parts):
    return {"$ext": [code, list(parts)]}


@pytest.mark.parametrize(
    ("node", "plain"),
    [
        ([ref("a"), {"$personal": "a" * 64}, {"$secret": "a" * 64}], [[1], [1], "[secret]"]),
        ({"gone": ref("e"), "lost": ref("f")}, {"gone": ERASED, "lost": "[missing]"}),
        ({"$ref": "a" * 64, "b": 1}, {"$ref": "a" * 64, "b": 1}),
        ({"$join": [{"$join": [ref("a"), [2]]}, [3, ref("a")]]}, [1, 2, 3, [1]]),
        ({"$join": [ref("e"), [2]]}, [ERASED, 2]),
        ({"$join": [ref("f"), [2]]}, ["[missing]", 2]),
        ({"$cat": [ref("a"), {"$cat": [[2], ref("e")]}, {"$cat": 1}]}, [1, 2, ERASED, ERASED]),
        ({"$text": ["a", {"$text": ["b", ref("e")]}, ref("f")]}, f"ab{ERASED}[missing]"),
        ({"$text": [ref("a"), {"$text": "b"}]}, ERASED * 2),
        ({"$patch": [ref("b"), {"x": {"$drop": 1}, "no": {"$drop": 1}}]}, {"y": {"z": 2}}),
        (
            {"$patch": [ref("b"), {"y": {"$edit": {"w": 3}}, "x": 0}]},
            {"x": 0, "y": {"z": 2, "w": 3}},
        ),
        ({"$patch": [ref("e"), {"x": 0}]}, ERASED),
        (ext(0, "module", "Class", ref("a")), [1]),
        (ext(5, "module", "Class", {"x": 1}, "method"), {"x": 1}),
        (ext(1, "module", "Class", [1]), {"class": "Class", "args": [1]}),
        (ext(6, "a", "b", "c"), ["a", "b", "c"]),
        (ext(0, "a", "b"), ["a", "b"]),
        ({"$ext": [0, ref("e")]}, ERASED),
        ({"$map": [["$x", ref("a")]]}, {"$x": [1]}),
        ({"$map": [["x", 1], ["x", 2]]}, [["x", 1], ["x", 2]]),
        ({"$map": [[1, 2]]}, [[1, 2]]),
        ({"$map": [ref("e")]}, [ERASED]),
        ({"$map": ref("e")}, ERASED),
    ],
)
def test_proven_content_is_put_together(node, plain):
    assert holding({"e": None}, a=[1], b={"x": 1, "y": {"z": 2}}).read(node) == plain


U = Unproven


@pytest.mark.parametrize(
    ("left", "node", "marked", "plain"),
    [
        ({"x": [1, {}]}, ref("a"), {"x": [U(1), U({})]}, {"x": [1, {}]}),
        ([ref("c")], [ref("a"), ref("c")], [[U(7)], 7], [[7], 7]),
        ([1], {"$join": [ref("a"), [2]]}, [U(1), 2], [1, 2]),
        ({"$join": [[0], [ref("c")]]}, {"$join": [ref("a"), [2]]}, [U(0), U(7), 2], [0, 7, 2]),
        ({"x": ref("c")}, {"$patch": [ref("a"), {"y": 2}]}, {"x": U(7), "y": 2}, {"x": 7, "y": 2}),
        ("b", {"$text": ["a", ref("a"), ref("c")]}, U(f"ab{ERASED}"), f"ab{ERASED}"),
        ("b", {"$text": [ref("c"), ref("a")]}, U(f"{ERASED}b"), f"{ERASED}b"),
        (1, {"x": ref("a")}, {"x": U(1)}, {"x": 1}),
        ("key", {"$map": [[ref("a"), 1]]}, {"key": U(1)}, {"key": 1}),
        (1, ext(0, "module", "Class", ref("a")), U(1), 1),
        (
            "key",
            {"$map": [[ref("a"), {"x": ref("a")}]]},
            {"key": {"x": U("key")}},
            {"key": {"x": "key"}},
        ),
    ],
)
def test_all_that_is_reached_through_a_remainder_or_stand_in_is_unproven(left, node, marked, plain):
    for thread in (holding({"a": "d", "d": "b"}, b=left, c=7), holding(withheld="a", a=left, c=7)):
        assert thread.read(node, mark=False) == plain
        assert thread.read(node) == marked


def test_a_value_that_was_read_without_marks_still_gets_them():
    thread = holding({"b": "c"}, a={"$patch": [ref("b"), {}]}, c={"x": 1})
    assert thread.read(ref("a"), mark=False) == {"x": 1}
    assert thread.read(ref("a")) == {"x": U(1)}


def test_a_remainder_within_a_remainder_is_marked_once():
    join = {"$join": [[ref("c")], []]}
    thread = holding({"a": "b", "c": "d"}, b=join, d=1, e=ext(1, "module", ERASED, ref("c")))
    assert thread.read(ref("a")) == thread.read({"$join": [ref("a"), []]}) == [U(1)]
    assert thread.shows_mark("e" * 64)
    assert thread.top(U(ref("d"))) == U(1)
    assert verifier.members(U(join)) == U(join)
    thread = holding({"a": "b", "c": "d"}, b={"$join": [ref("c"), []]}, d=[1])
    assert thread.read({"$join": [ref("a"), []]}) == [U(1)]


def test_a_long_list_is_not_taken_for_a_fault():
    assert holding(a=[1]).read({"$join": [{"$join": [ref("a"), [2]]}, [3]]}) == [1, 2, 3]
    assert verifier.grow({1: (1,)}) == [ERASED, 1]
    assert len(verifier.grow({999: (1,)})) == 1000


def test_values_in_a_circle_are_a_fault_and_no_endless_loop():
    for thread in (holding({"a": "b", "b": "a"}), holding(a={"$join": [ref("a"), []]})):
        with pytest.raises(Fault, match="in a circle"):
            thread.read(ref("a"))


@pytest.mark.parametrize("tag", ["$cat", "$text"])
def test_no_list_or_text_has_a_part_twice(tag):
    def repeats(*inner, erased=()):
        parts = {"a": {tag: [ref("b"), ref("c")]}, "d": {tag: [*map(ref, inner)]}}
        thread = holding(erased, **parts | ({} if erased else {"b": {tag: [ref("d")]}}))
        return thread.repeats_a_part()

    assert (
        repeats("e") is repeats("e", erased={"b": "d"}) is repeats("e", erased={"b": None}) is None
    )
    assert repeats("c") == repeats("c", erased={"b": "d"}) == "a" * 64


def encoded(data):
    return base64.b64encode(data).decode()


CHECKPOINT = {"checkpoint": 1, "metadata": 2}


@pytest.mark.parametrize(
    ("left", "shows"),
    [
        ({"x": ["a", f"b {ERASED}"]}, True),
        ({ERASED: 1}, True),
        (["a", WITHHELD], False),
        ({"$patch": [{"x": 1}, {"y": ERASED}]}, True),
        ({"$patch": [CHECKPOINT, {f"{ERASED} x": {"$drop": 1}}]}, True),
        ({"$patch": [CHECKPOINT, {"e": {"$drop": 1}}]}, False),
        ({"$patch": [{"checkpoint": 1}, {ERASED: {"$drop": 1}}]}, False),
        (ext(0, "module", "Class", ERASED), True),
        (ext(5, ERASED, ERASED, "text"), False),
        (ext(0, "module", "Class", ref("b")), False),
        (ext(1, "module", ERASED, []), True),
        (ext(1, ERASED, "Class", []), False),
        (ext(0, "module", ERASED), True),
        (ext(6, ERASED, "b", "c"), True),
        ({"$ext": [6, "text", ERASED]}, False),
        ({"$ext": ["no code"]}, False),
        ({"$bytes": encoded(ERASED.encode())}, True),
        ({"$bytes": encoded(b"***")}, False),
        ({"$opaque": ["pickle", encoded(b"a*b")]}, True),
        ({"$opaque": [ERASED, encoded(b"ab")]}, False),
        ({"$join": [[ERASED], []]}, True),
        ({"$join": [[], [ERASED]]}, True),
        ({"$join": [[], ["text"]]}, False),
        ({"$join": [[], ERASED]}, False),
        *(({tag: [ref("b"), f"a{ERASED}"]}, True) for tag in ("$text", "$cat")),
        *(({tag: [ref("b"), "text"]}, False) for tag in ("$text", "$cat")),
        ({"$text": [[ERASED]]}, False),
        ({"$cat": ERASED}, False),
        ({"$map": [[1, ERASED]]}, True),
        ([{"$opaque": [ERASED, encoded(b"ab")]}], False),
        ({"key": {"$opaque": [ERASED, encoded(b"ab")]}}, False),
        *(({tag: ERASED}, False) for tag in ("$ref", "$personal", "$secret")),
    ],
)
def test_a_mark_counts_only_where_a_reader_sees_it(left, shows):
    assert holding(a=left, b=ERASED).shows_mark("a" * 64) is shows


def test_a_stand_in_needs_its_own_mark():
    thread = holding(withheld="ab", a=WITHHELD, b=ERASED)
    assert [thread.shows_mark(name * 64) for name in "ab"] == [True, False]


def test_a_field_says_what_is_left_of_it():
    leaf = [["action", 0], 1]
    thread = holding({"b": "a", "c": None, "e": "d"}, "d", a=leaf, d=leaf)
    for tag, personal in (("$ref", False), ("$personal", True)):
        assert [thread.field({tag: name * 64}) for name in "abcdef"] == [
            Field("proven", personal, ("action", 0), 1),
            Field("erased", personal, ("action", 0), 1),
            Field("erased", personal, (), None, False),
            Field("withheld", personal, ("action", 0), 1, True),
            Field("erased", personal, ("action", 0), 1, True),
            Field("missing", personal),
        ]
    with pytest.raises(Fault, match="no reference"):
        thread.field({"$secret": "a" * 64})


@pytest.mark.parametrize(
    "body", ["ab", [[], 1], ["action", 1], [["action"], 1, 2], {"a": 1, "b": 2}]
)
def test_a_field_is_one_path_and_one_leaf(body):
    with pytest.raises(Fault, match="besides its path and leaf"):
        holding(a=body).field(ref("a"))


def test_a_stand_in_hides_no_proven_field():
    fields = [
        Field("withheld", False, ("action",), "above", True),
        Field("withheld", False, ("action", "a"), "beside", True),
        Field("proven", False, ("action", "a"), 1),
        Field("erased", False, ("action", "a", "b"), "below"),
        Field("withheld", True, ("action", "list", 1), WITHHELD, True),
        Field("erased", False),
        Field("erased", False),
        Field("missing", False),
    ]
    shown, gone = holding().sections(fields)
    assert shown["action"] == {"a": 1, "list": [U(ERASED), U(WITHHELD)]}
    assert shown["context"] == f"{ERASED} or [missing] or {WITHHELD}"
    assert gone == {ERASED: 3, WITHHELD: 3, "[missing]": 1}
    with pytest.raises(Fault, match="out of range"):
        verifier.grow({10**7: (1,)})


def test_a_remainder_hides_no_proven_field_beneath_it():
    fields = [
        Field("erased", False, ("action",), "above"),
        Field("proven", False, ("action", "a"), 1),
    ]
    assert holding().sections(fields)[0]["action"] == {"a": 1}


def test_each_leaf_has_a_path_that_names_only_it():
    paths = verifier.each_leaf({"a-b": [[], {"c d": 1}]}, lambda leaf, path: (leaf, path))
    assert paths == {"a-b": [([], ".a-b[0]"), {"c d": (1, '.a-b[1]["c d"]')}]}


@pytest.mark.parametrize(
    ("one", "other", "differs"),
    [
        ({"a": 1, "b": 2}, {"a": 1, "c": 3}, False),
        ({"a": [1]}, {"a": [2]}, True),
        ([1], [1, 2], True),
        (["5", 1.0], [5, 1], False),
        ({"$int": "9007199254740993"}, "9007199254740993", False),
        *((1, unknown, False) for unknown in (U(2), ERASED, "[missing]", "[secret]")),
    ],
)
def test_only_what_is_proven_tells_a_call_from_an_action(one, other, differs):
    assert verifier.differ(one, other) is differs


def test_an_unproven_argument_singles_out_no_call():
    calls = [({"seq": n}, {"name": "pay", "args": {"a": a}}) for n, a in enumerate(([U(1), 1], 3))]
    assert verifier.matching(calls, "pay", {"a": [2]}) == [{"seq": 0}, {"seq": 1}]


def test_a_reference_has_one_spelling():
    text = verifier.dump(ref("a")).replace("$", "\\u0024")
    with pytest.raises(Fault, match="another way"):
        verifier.references(text, verifier.parse(text))
