import json
import operator
import random
from pathlib import Path
from typing import Annotated, Literal, TypedDict

import pytest
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command

from langgraph_evidence import EvidenceError, Policy
from langgraph_evidence.contract import Contract, assert_contract
from langgraph_evidence.contract.check import check
from langgraph_evidence.contract.draft import draft
from langgraph_evidence.contract.shape import shape_of
from langgraph_evidence.history.handoff import Handoff
from langgraph_evidence.history.paths import Paths
from tests.support.keys import RULES
from tests.support.refunds import CONTRACT, TEXT


class State(TypedDict, total=False):
    amount: int
    ran: Annotated[list, operator.add]


def build(*edges, defer=(), **bodies):
    """`a>b` is an edge, `a+b>c` a join, and `a>b|c` a choice."""
    builder, named = StateGraph(State), {"S": START, "E": END}
    names = [n for edge in edges for n in edge.translate(str.maketrans(">+|", "   ")).split()]
    for name in dict.fromkeys([*names, *bodies]):
        if name not in named:
            builder.add_node(name, bodies.get(name, lambda state: {}), defer=name in defer)
    for edge in edges:
        sources, targets = edge.split(">")
        targets = [named.get(target, target) for target in targets.split("|")]
        source = sources.split("+") if "+" in sources else named.get(sources, sources)
        if len(targets) > 1:
            builder.add_conditional_edges(source, lambda state: END, targets)
        else:
            builder.add_edge(source, targets[0])
    return builder


def quote_then_pay(builder, things='["amount"]'):
    text = draft(builder).replace("requires = []\nproduces = []\n", "")
    text = text.replace("[nodes.quote]", f"[nodes.quote]\nproduces = {things}")
    return Contract.from_text(text.replace("[nodes.pay]", f"[nodes.pay]\nrequires = {things}"))


@pytest.mark.parametrize(
    ("edges", "way"),
    [
        ("S>quote quote>pay", None),
        ("S>a a>quote|pay quote>pay", "START > a > pay"),
        ("S>quote quote>pay pay>quote|E", None),
        ("S>pay pay>quote|E quote>pay", "START > pay"),
        ("S>a S>b b>quote a+quote>pay", None),
        ("S>a S>b b>quote a>pay quote>pay", "START > a > pay"),
        ("S>a S>quote a>pay quote>pay", None),
        ("S>a S>quote a>pay S>pay", "START > pay"),
        ("S>a|quote a>pay quote>pay", "START > a > pay"),
    ],
)
def test_a_path_that_lacks_a_requirement_is_named(edges, way):
    builder = build(*edges.split())
    found = check(builder.compile(), quote_then_pay(builder), None)
    expected = [f"pay can run before quote has produced amount ({way})"] if way else []
    assert (found.problems, found.unknown) == (expected, [])


def test_a_deferred_node_waits_for_the_longer_branch():
    builder = build("S>a", "S>b", "b>quote", "a>pay", "quote>pay", defer=["pay"])
    assert_contract(builder, quote_then_pay(builder))


def test_an_artifact_is_required_like_a_key():
    builder = build("S>quote|pay", "quote>pay")
    with pytest.raises(AssertionError, match="before quote has produced the artifact offer"):
        assert_contract(builder, quote_then_pay(builder, '{ artifact = ["offer"] }'))


@pytest.mark.parametrize("seed", range(10))
def test_what_is_assured_has_run_in_real_runs(seed):
    dice, names, seen = random.Random(seed), list("abcdef"), []

    def body(name):
        def node(state):
            seen.append((name, set(state["ran"])))
            return {"ran": [name]}

        return node

    builder = build("S>a", "S>b", defer=dice.sample(names, 1), **{n: body(n) for n in names})
    for position, name in enumerate(names[:-1]):
        for _ in range(dice.randint(1, 2)):
            builder.add_edge(name, dice.choice(names[position + 1 :]))
        if dice.random() < 0.4:
            ends = [*dice.sample(names, 2), END]
            choose = lambda state, ends=ends: dice.choice(ends) if len(state["ran"]) < 9 else END  # noqa: E731
            builder.add_conditional_edges(name, choose, ends)
    builder.add_edge(dice.sample(names[:4], 2), dice.choice(names[4:]))
    graph = builder.compile()
    before = Paths(shape_of(graph), Contract.from_text(draft(graph))).before
    for _ in range(3):
        graph.invoke({"ran": []})
    assert len(seen) > 6
    for name, ran in seen:
        assert before[name] - {START} <= ran


def test_edges_are_compared_both_ways():
    contract = Contract.from_text(draft(build("S>a", "S>b", "a+b>c", "c>d", "d>E")))
    assert check(build("S>a", "S>b", "a>c", "b>c", "c>x"), contract, None).problems == [
        "x can run unchecked: the contract has no such node",
        "d can never run: the graph has no such node",
        "x can run after c, which the contract does not allow",
        "c does not wait for a and b, though the contract says it does",
    ]
    assert check(build("S>a", "a>b", "a+b>c", "c>d"), contract, None).problems == [
        "the contract says b can run at the start, and the graph has no such edge",
        "b can run after a, which the contract does not allow",
    ]


def _onward():
    return Command(goto="pay")


def undeclared(state):
    return _onward()


def declared(state) -> Command[Literal["pay"]]:
    return _onward()


def test_what_the_graph_does_not_declare_is_unknown_and_no_pass():
    contract = quote_then_pay(build("S>quote", "quote>pay"))
    assert_contract(build("S>quote", "pay>E", quote=declared), contract)
    unmapped = build("S>quote", "pay>E").add_conditional_edges("quote", lambda state: "pay")
    jumping = build("S>quote", "quote>pay", quote=undeclared)
    for builder, why in [
        (unmapped, "no path map"),
        (jumping, "goto"),
        (build("S>quote", "pay>E"), "no edge"),
    ]:
        with pytest.raises(AssertionError, match=f"unknown: what runs after quote: .*{why}"):
            assert_contract(builder, contract)
        assert_contract(builder, contract, allow_unknown=True)


def test_a_key_that_the_state_lacks_is_found():
    builder = build("S>quote", "quote>pay")
    with pytest.raises(AssertionError, match=r"amuont, which would be dropped.*mean 'amount'"):
        assert_contract(builder, quote_then_pay(builder, '["amuont"]'))


def rule(name, band, when="", action="refund"):
    roles = 'roles = ["finance"]' if band in ("halt", "review") else ""
    when = when and f"when = {{ amount = {{ {when} }} }}"
    return f'[[rules]]\nname = "{name}"\naction = "{action}"\nband = "{band}"\n{roles}\n{when}\n'


SMALL, HALT = rule("small", "act", "lte = 50"), rule("large", "halt")


@pytest.mark.parametrize(
    ("rules", "excepted", "says"),
    [
        (HALT, [], None),
        (HALT + rule("rest", "act", action="*"), [], None),
        (rule("rest", "act", action="*"), [], "rule 'rest' puts 'refund' in the act band, with no"),
        (rule("all", "review", action="re*") + HALT, ["all"], "review band, with no condition"),
        (SMALL + HALT, [], "pay can act unsigned: rule 'small' .* for example, amount is"),
        (SMALL + HALT, ["small"], None),
        (SMALL + rule("large", "halt", "gt = 50"), ["small"], None),
        (SMALL + rule("large", "halt", "gt = 60"), ["small"], "no rule applies .* amount is 60,"),
        (rule("first", "halt", "lt = 90") + SMALL + HALT, [], None),
        (SMALL, ["small"], "no halt rule applies .* was an approval rule deleted"),
        (rule("never", "deny") + HALT, [], "no halt rule applies"),
        ("", [], "no halt rule applies"),
        (HALT, ["small"], "excepts rule 'small'"),
        (
            RULES.replace('"large-refund"\naction = "refund"', '"x"\naction = "x"'),
            ["small-refund"],
            "no rule applies",
        ),
    ],
)
def test_the_policy_must_keep_a_gate_in_its_band(keys, rules, excepted, says):
    contract = Contract.from_text(
        f'start = ["pay"]\n[nodes.pay]\ngate = "refund"\nexcept_rules = {excepted}'
    )
    policy = Policy.from_text(keys.policy_text(rules))
    if says is None:
        assert check(build("S>pay"), contract, policy).lines() == []
    else:
        with pytest.raises(AssertionError, match=says):
            assert_contract(build("S>pay"), contract, policy=policy)


HUGE = rule("huge", "halt", "gte = 10000") + "quorum = 2\n"


@pytest.mark.parametrize(
    ("rules", "declared", "says"),
    [
        (HUGE + HALT, 'roles = ["finance", "legal"]\nquorum = { huge = 2 }', None),
        (HALT, "quorum = { huge = 2 }", "without the quorum of 2 in rule 'huge'"),
        (HALT + HUGE, "quorum = { huge = 2 }", "without the quorum of 2 in rule 'huge'"),
        (HUGE + HALT, "quorum = { huge = 3 }", "rule 'huge' has a quorum of 2, not 3"),
        (HUGE + HALT, "quorum = 2", "rule 'large' has a quorum of 1, not 2"),
        (SMALL + HALT + "quorum = 2", 'quorum = 2\nexcept_rules = ["small"]', None),
        (HALT, 'roles = ["legal"]', "rule 'large' lets the role 'finance' sign"),
    ],
)
def test_the_policy_must_keep_the_declared_signers(keys, rules, declared, says):
    contract = Contract.from_text(f'start = ["pay"]\n[nodes.pay]\ngate = "refund"\n{declared}')
    lines = check(build("S>pay"), contract, Policy.from_text(keys.policy_text(rules))).lines()
    assert [says in line for line in lines] == ([True] if says else [])


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ('["check"]', '["chek"]', "nodes.quote.next #1: there is no node 'chek'; did you mean"),
        ('["check"]', '"check"', "nodes.quote.next: must be a list"),
        ("produces", "produce", "nodes.quote.produce: unknown key; did you mean 'produces'"),
        ('"halt"', '"deny"', "nodes.pay.band: 'deny' cannot be declared"),
        ('gate = "refund"', "", "nodes.pay.gate: is missing"),
        ('band = "halt"', "quorum = true", "nodes.pay.quorum: must be a whole number"),
        ('band = "halt"', "quorum = { a = 0 }", "nodes.pay.quorum.a: must be a whole number"),
        ('band = "halt"', "roles = []", "nodes.pay.roles: is empty"),
        ('label = "Quote"', "quorum = 2", "nodes.quote.gate: is missing"),
        ('start = ["quote"]', "", "start: must list"),
        ('label = "Quote"', 'input = ["a"]', "belongs at the top"),
        ('label = "Quote"', 'joins = [["check"]]', "'check' lacks 'quote'"),
        ('["price"]', '{ disk = ["x"] }', "requires.disk: unknown key"),
    ],
)
def test_a_mistake_names_its_file_and_place(tmp_path, old, new, says):
    (path := tmp_path / "flow.toml").write_text(TEXT.replace(old, new), "utf-8")
    with pytest.raises(EvidenceError, match=f"flow.toml: .*{says}"):
        Contract.from_file(path)


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    (path := tmp_path / "flow.toml").write_text(TEXT, "utf-8-sig", newline="\r\n")
    assert Contract.from_file(path) == CONTRACT


@pytest.mark.parametrize("model", [Contract, Handoff])
def test_the_published_schemas_are_the_models(model):
    path = Path(__file__).parents[2] / "docs" / "schemas" / f"{model.__name__.lower()}.json"
    published = json.loads(path.read_text("utf-8"))
    del published["$schema"]
    assert published == model.model_json_schema()
