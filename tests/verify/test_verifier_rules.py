"""The export's verifier on its own: conditions, a request's fields, and the order of rows."""

import itertools
from types import SimpleNamespace

import pytest

from langgraph_evidence.approval import conditions
from langgraph_evidence.approval import rule as gate
from langgraph_evidence.verify import standalone as verifier
from langgraph_evidence.verify.standalone import ERASED, UNKNOWN, Fault, Field, Order, Thread

VALUES = [0, 50, 50.5, -1, "50", "50.50", "-1", "007", "5e1", "a", "", True, False]


def test_every_condition_holds_as_it_does_at_the_gate():
    tests = conditions.OPERATORS
    for value, test, operand in itertools.product([*VALUES, None, []], tests, VALUES):
        operand = [operand, "a"] if test in conditions.LISTS else operand
        operand = {"glob": f"{operand}*", "exists": bool(operand)}.get(test, operand)
        assert verifier.holds(value, test, operand) is conditions.satisfies(value, test, operand)


def test_a_halt_rule_covers_what_it_covers_at_the_gate():
    terms = itertools.product([("a",), ("a", "b")], [1, 2], [None, 1, 2])
    halts = [gate.Match(name="r", band="halt", roles=r, quorum=q, expires=e) for r, q, e in terms]
    for after, roles in itertools.product([1, 2], [("b",), ("a", "b"), ("c",)]):
        more = {"after": after, "roles": roles}
        halts.append(gate.Match(name="r", band="halt", roles=("a",), escalate=more))
    others = [gate.Match(name="r", band=band) for band in ("act", "review", "deny")]
    for one, other in itertools.product(halts, halts + others):
        expected = one.covers(other, timed=False)  # A held request keeps its own expiry.
        assert verifier.covers(one.model_dump(), other.model_dump()) is expected


def case(action, whole):
    proven = verifier.tree((("action", *path), leaf) for path, leaf in action.items())
    row = {"header": {"name": "refund"}}
    return SimpleNamespace(row=row, action=proven.get("action", UNKNOWN), whole=whole)


@pytest.mark.parametrize(
    ("path", "whole", "partial"),
    [
        ("a", 1, 1),
        ("list.01", 3, 3),
        ("keyed.0", 4, 4),
        ("a.b", None, None),
        ("b", None, UNKNOWN),
        ("b.c", None, UNKNOWN),
        ("list.x", None, UNKNOWN),
    ],
)
def test_a_field_is_certainly_absent_only_if_nothing_could_hide_it(path, whole, partial):
    action = {("a",): 1, ("list", 0): 2, ("list", 1): 3, ("keyed", "0"): 4, ("a", "b", "c"): 5}
    assert verifier.look_up(case(action, True), path) == [whole]
    assert verifier.look_up(case(action, False), path) == [partial]


def test_every_rule_that_an_undisclosed_field_leaves_open_is_possible():
    def possible(*whens):
        rules = [
            {"name": n, "action": "ref*", "band": "act", "when": w} for n, w in enumerate(whens)
        ]
        rules = [verifier.NO_RULE | rule for rule in rules]
        policy = {"rules": [rules[0] | {"action": "other"}, *rules]}
        found, unknown = verifier.matches(policy, case({("a",): 1}, False))
        return [(rule["name"], rule["band"]) for rule in found], "".join(sorted(unknown))

    yes, no, unfit = ({"a": {"eq": operand}} for operand in (1, 2, "text"))
    b, c = {"b": {"eq": 1}}, {"c": {"eq": 1}}
    assert possible(no, yes, b) == ([(1, "act")], "")
    assert possible(b | yes, c | no) == ([(0, "act"), (None, "deny")], "bc")
    assert possible(b, unfit, yes) == ([(0, "act"), (1, "deny")], "b")


def field(text):
    """`action.a.0` is proven. `?` before it: a remainder; `~`: a stand-in; `!`: personal."""
    signs, name = text[: -len(bare)] if (bare := text.lstrip("?~!")) else text, bare
    path = tuple(int(key) if key.lstrip("-").isdigit() else key for key in name.split(".") if key)
    state = "erased" if "?" in signs else "withheld" if "~" in signs else "proven"
    return Field(state, "!" in signs, path, name, "~" in signs)


REST = " context alternatives asked_by history"


@pytest.mark.parametrize(
    ("listed", "fits"),
    [
        ("action.a.0 action.a.1 action.b.0.c" + REST, True),
        ("action.0 ? ? action.3" + REST, True),
        ("action.0 ? action.3" + REST, False),
        ("? action.0 action.2" + REST, False),
        ("? action.a.1" + REST, True),
        ("action.a.1" + REST, False),
        ("action.0.0 action.1.1" + REST, False),
        ("? action.1 action.0" + REST, False),
        ("? action.-1" + REST, False),
        ("action.a action.b action.a" + REST, False),
        ("action.a.x action.b action.a.y" + REST, False),
        ("action.a action.a.b" + REST, False),
        ("action.0 action.a" + REST, False),
        ("action action" + REST, False),
        ("?" + REST, True),
        (REST, False),
        ("action context alternatives asked_by ?", True),
        ("action context alternatives ?", False),
        ("action context other alternatives asked_by history", False),
        ("?!action.email.0 ?action.b" + REST, True),
        ("?action.email" + REST, False),
        ("?!action.b" + REST, False),
        ("?~!action.b !action.c" + REST, True),
        ("~action.a ~action.a" + REST, True),
        ("~!action.email ~!action.email" + REST, True),
        ("~!action.email ~action.email" + REST, False),
        ("~action.a ~action.a action.2" + REST, False),
        ("~action.a ~action.5" + REST, False),
        ("~action.a action.a" + REST, False),
        ("action.a ~action.a" + REST, False),
        ("?!action.[erased].3 ?action.[erased].3 ~action.[withheld] ~action.b" + REST, True),
        ("action.[withheld] action.[withheld]" + REST, False),
        ("action.[withheld] action.[withheld].a" + REST, False),
        ("action.[withheld].0 action.[withheld].a" + REST, False),
        ("action.[withheld].a action.[withheld].b" + REST, True),
        ("?action.[erased].5" + REST, False),
        ("?action.1.[erased]" + REST, False),
    ],
)
def test_fields_follow_each_other_as_the_leaves_of_one_document_do(listed, fits):
    fields = [*map(field, listed.split())]
    if fits:
        assert verifier.check_fields(fields, ["email"]) is None
    else:
        with pytest.raises(Fault, match="out of its place"):
            verifier.check_fields(fields, ["email"])


@pytest.mark.parametrize(
    ("listed", "known", "certain"),
    [
        ("? action asked_by.0 asked_by.1 history ?", 2, True),
        ("asked_by history", 1, True),
        ("? asked_by.1 history", 1, False),
        ("asked_by.0 ?asked_by.1 asked_by.2 history", 2, False),
        ("asked_by.0 asked_by.1 ? history", 2, False),
        ("asked_by.0 asked_by.[erased] history", 2, False),
        ("~asked_by.0 history", 0, False),
    ],
)
def test_the_askers_are_all_known_only_if_no_gap_touches_them(listed, known, certain):
    names, whole = verifier.askers([*map(field, listed.split())])
    assert (len(names), whole) == (known, certain)


A, B, C = (letter * 64 for letter in "abc")


def ordered(*rows):
    order, thread = Order(), Thread({}, set())
    for seq, row in enumerate(rows, 1):
        row = {"seq": seq, "thread": "t", "time": "2030-01-01T00:00:00.000000Z", **row}
        order.check(row, verifier.REFERENCE.findall(verifier.dump(row)))
        if row["kind"] == "erased":
            thread.add(row)
    return order, thread


def erasing(old, new=None):
    return {
        "kind": "erased",
        "values": [[old, new and {"$ref": new}]],
        "reason": {"$ref": "f" * 64},
    }


def test_each_kind_of_row_is_about_a_request_or_about_the_thread():
    tasks = ["write", "error", "pause", "answer"]
    others = ["end", "adopted", "deleted", "pruned", "model", "tool", "refused", "hold", "unhold"]
    request = {"kind": "request", "request": "r", "header": {"id": "r"}, "fields": []}
    follow = "receipt decision reopened pass stopped result outcome withdrawn carried bound refused"
    order, _ = ordered(
        *({"kind": kind, "writes": []} for kind in tasks),
        *({"kind": kind} for kind in others),
        request,
        *({"kind": kind, "request": "r"} for kind in follow.split()),
    )
    assert (order.requests, order.held) == ({"r"}, False)
    for kind in tasks:
        with pytest.raises(Fault, match="no kind"):
            ordered({"kind": kind})


@pytest.mark.parametrize(
    ("fields", "runless"),
    [({}, {"t"}), ({"run": "r"}, set()), ({"adopted": 1}, set()), ({"source": "update"}, set())],
)
def test_a_step_needs_a_run_unless_it_was_adopted(fields, runless):
    order, _ = ordered({"kind": "checkpoint", "source": "loop", **fields}, {"kind": "end"})
    assert order.runless == runless


def test_a_thread_is_emptied_when_no_value_or_remainder_of_its_own_is_left():
    rows = [{"kind": "end", "data": {"$ref": A}}, {"kind": "hold", "reason": {"$ref": C}}]
    rows += [{"kind": "unhold", "reason": {"$ref": C}}]
    assert ordered(*rows)[0].emptied == ordered(*rows, erasing(A, B))[0].emptied == 0
    assert ordered(*rows, erasing(A, B), erasing(B))[0].emptied == 5
    assert ordered(*rows, erasing(C, B), erasing(A))[0].emptied == 5


def test_an_erasure_names_each_value_once_and_a_reference_as_its_remainder():
    with pytest.raises(Fault, match="erased twice"):
        ordered(erasing(A), erasing(A))
    with pytest.raises(Fault, match="no reference"):
        ordered(erasing(A, "text"))


def test_what_an_erasure_lists_is_gone_and_its_remainder_is_marked_and_leads_nowhere_back():
    def faults(*rows, withheld=(), **bodies):
        order, thread = ordered(*rows)
        thread.bodies |= {name * 64: verifier.dump(body) for name, body in bodies.items()}
        thread.withheld.update(withheld)
        return [(seq, text.split()[-1]) for seq, text in order.faults(thread)]

    assert faults(erasing(A, B), erasing(C), b=ERASED) == []
    assert faults(erasing(A), a=1) == [(1, "there")]
    assert faults(erasing(A, B), b=1) == [(1, "gap")]
    assert faults(erasing(A, B), erasing(B, C), c=[ERASED, {"$ref": A}]) == [(2, "circle")]
    assert faults(withheld=[A], a={"$ref": A}) == [(None, "circle")]
