"""A contract: a graph's edges, and what each node requires, produces and must ask for, as data.

It is here because lineage and the grid read it without a graph. Users import it from `contract`.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt

from langgraph_evidence.approval import policy_file
from langgraph_evidence.approval.policy_place import Place, quote, suggest
from langgraph_evidence.approval.rule import Match, Rule
from langgraph_evidence.record.channels import END, START

MAX_NODES = 500
Band = Literal["act", "review", "halt"]
"""From the weakest to the strongest."""
Source = Literal["state", "store", "artifact"]
Thing = tuple[Source, str]


class FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)


class Things(FrozenModel):
    """Names, by where they are kept."""

    state: tuple[str, ...] = ()
    store: tuple[str, ...] = ()
    artifact: tuple[str, ...] = ()

    def each(self) -> list[Thing]:
        return [(source, name) for source in get_args(Source) for name in getattr(self, source)]


Listed = Annotated[
    Things,
    BeforeValidator(
        lambda given: {"state": given} if isinstance(given, list) else given,
        json_schema_input_type=Things | list[str],
    ),
]


class Terms(FrozenModel):
    """What a gate must ask for."""

    band: Band = "halt"
    """The weakest band that the gate may be in."""
    except_rules: tuple[str, ...] = ()
    """Conditional rules of the policy that may put the gate in a weaker band."""
    roles: tuple[str, ...] = ()
    """If given, the only roles that a rule may ask to sign."""
    quorum: PositiveInt | dict[str, PositiveInt] = 1
    """The fewest signatures that any rule may ask for or, by name, that these rules must."""

    def weaker(self, band: str) -> bool:
        """Whether `band` lets through more than the declared band does."""
        return band in get_args(Band)[: get_args(Band).index(self.band)]

    def asks(self, rule: Rule | Match) -> bool:
        """Whether the rule puts the action before people, in the declared band or above."""
        return rule.band in ("review", "halt") and not self.weaker(rule.band)

    def lacks(self, rule: Rule | Match) -> Iterator[str]:
        """How a rule that asks people falls short of the declared roles and quorum."""
        if not self.asks(rule):
            return
        name = rule.name or ""
        least = self.quorum.get(name, 1) if isinstance(self.quorum, dict) else self.quorum
        if rule.quorum < least:
            yield f"rule {quote(name)} has a quorum of {rule.quorum}, not {least}"
        for role in sorted(set(rule.roles) - set(self.roles or rule.roles)):
            yield f"rule {quote(name)} lets the role {quote(role)} sign"


class ToolGate(Terms):
    """A gate that some of a node's tools must meet."""

    label: str | None = None
    """The heading of its tool in the grid."""
    tools: tuple[str, ...] = ()
    """The tools that it guards. By default, the one with the gate's name."""


class Node(Terms):
    """One node of the root graph."""

    label: str | None = None
    """Its heading in the grid."""
    next: tuple[str, ...] = (END,)
    """The nodes that may run after it, and END if the graph may end there."""
    joins: tuple[tuple[str, ...], ...] = ()
    """Each is a group of nodes that must all finish before this one starts."""
    requires: Listed = Things()
    """What it needs. A plain list names state keys."""
    produces: Listed = Things()
    """What it always leaves behind, unless its gate stops it."""
    gate: str | None = None
    """The name of the gate that guards its irreversible action."""
    gates: dict[str, ToolGate] = {}
    """For a node that runs a model's tool calls: the gates of its tools, by name."""

    def each_gate(self) -> dict[str, Terms]:
        return {self.gate: self} if self.gate else dict(self.gates)


class Contract(FrozenModel):
    """What a graph may do. Made by `from_file` or `from_text`, which raise `EvidenceError`."""

    graph: str | None = None
    """The compiled graph's name. If given, threads of other graphs are left out."""
    start: tuple[str, ...] = Field(min_length=1)
    """The nodes that may run first."""
    input: Listed = Things()
    """What is there before the first node runs."""
    nodes: dict[str, Node]
    """In the order of the grid's columns."""

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Contract:
        source = os.fspath(path)
        text = policy_file.read_text(source, "contract")
        return _contract(policy_file.parse_toml(text, source, "contract"))

    @classmethod
    def from_text(cls, text: str) -> Contract:
        return _contract(policy_file.parse_toml(text, "contract", "contract"))


Given = Contract | str | os.PathLike[str]


def given(contract: Given) -> Contract:
    return contract if isinstance(contract, Contract) else Contract.from_file(contract)


def _contract(top: Place) -> Contract:
    top.table(*Contract.model_fields)
    table = top["nodes"]
    if not 0 < len(names := table.table()) <= MAX_NODES:
        table.fail(f"needs a [nodes.NAME] table for each node, from 1 to {MAX_NODES}")
    for name in names:
        if Place(name, top.source, table[name].path).word() in (START, END):
            table[name].fail("is not a node; use `start` at the top of the file, and END in `next`")
    if not (start := _targets(top["start"], names)):
        top["start"].fail(f'must list the nodes that may run first, such as ["{names[0]}"]')
    nodes = {name: _node(table[name], names) for name in names}
    for name, node in nodes.items():
        for source in {source for group in node.joins for source in group}:
            if name not in (nodes[source].next if source in nodes else ()):
                table[name]["joins"].fail(f"{quote(source)} lacks {quote(name)} in its `next`")
    return Contract(
        graph=_word(top["graph"]), start=start, input=_things(top["input"]), nodes=nodes
    )


def _node(entry: Place, names: Collection[str]) -> Node:
    for key in set(entry.table()) & Contract.model_fields.keys():
        entry[key].fail("belongs at the top of the file, above the first [table]")
    entry.table(*Node.model_fields)
    for key in Terms.model_fields:
        if entry["gate"].value is None and entry[key].value is not None:
            if entry["gates"].value is not None:
                entry[key].fail("belongs in the table of one of the node's `gates`")
            entry["gate"].fail(f"is missing; `{key}` needs the name of its gate")
    if isinstance(entry["gate"].value, list) or isinstance(entry["gates"].value, list | str):
        entry.fail(f"for several gates, give each a table: [{entry.path}.gates.NAME]")
    gates = {name: _tool_gate(name, entry["gates"][name]) for name in entry["gates"].table()}
    if gates and entry["gate"].value is not None:
        entry["gate"].fail("cannot stand beside `gates`; give it a table there")
    groups = [_targets(group, names, '[["a", "b"]]') for group in entry["joins"].items()]
    return Node(
        label=_label(entry),
        next=_targets(entry["next"], names) or (END,),
        joins=tuple(filter(None, groups)),
        requires=_things(entry["requires"]),
        produces=_things(entry["produces"]),
        gate=_word(entry["gate"]),
        gates=gates,
        **_terms(entry),
    )


def _tool_gate(name: str, entry: Place) -> ToolGate:
    entry.table(*ToolGate.model_fields)
    Place(name, entry.source, entry.path).word()
    if entry["tools"].value == []:
        entry["tools"].fail("is empty; leave it out for the tool with the gate's name")
    return ToolGate(label=_label(entry), tools=entry["tools"].words() or (name,), **_terms(entry))


def _terms(entry: Place) -> dict[str, Any]:
    if (band := _word(entry["band"]) or "halt") not in get_args(Band):
        entry["band"].fail(f"{quote(band)} cannot be declared; {suggest(band, get_args(Band))}")
    if entry["roles"].value == []:
        entry["roles"].fail("is empty; list who may sign, or leave it out to allow any role")
    return {
        "band": band,
        "except_rules": entry["except_rules"].words(),
        "roles": entry["roles"].words(),
        "quorum": _quorum(entry["quorum"]),
    }


def _label(entry: Place) -> str | None:
    return None if entry["label"].value is None else entry["label"].text()


def _quorum(place: Place) -> int | dict[str, int]:
    if isinstance(place.value, dict):
        return {name: _count(place[name]) for name in place.table()}
    return 1 if place.value is None else _count(place)


def _count(place: Place) -> int:
    if type(place.value) is not int or place.value < 1:
        place.fail("must be a whole number from 1 up, without quotes")
    return place.value


def _word(place: Place) -> str | None:
    return None if place.value is None else place.word()


def _targets(place: Place, names: Collection[str], example: str = '["..."]') -> tuple[str, ...]:
    found = set()
    for item in place.items(example):
        if (name := item.word()) not in names and name not in ("END", END):
            item.fail(f"there is no node {quote(name)}; {suggest(name, [*names, 'END'])}")
        found.add(name if name in names else END)
    return tuple(sorted(found))


def _things(place: Place) -> Things:
    if not isinstance(place.value, dict):
        return Things(state=place.words())
    return Things(**{source: place[source].words() for source in place.table(*get_args(Source))})
