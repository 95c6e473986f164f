"""The history of the policy in words, which claim no more than the rows show."""

from __future__ import annotations

from collections.abc import Iterator

from langgraph_evidence.approval.show import count, label, listed, visible
from langgraph_evidence.record.canonical import Json, canonical
from langgraph_evidence.record.times import shown
from langgraph_evidence.render.blocks import (
    Block,
    Fields,
    Section,
    Table,
    leaves,
    literal,
    table_or,
)

_ONLY_ROWS = (
    "The log shows when the application used a policy, and not when it was deployed or removed."
)
_DAMAGED = "The text of policy {} is missing from the log, or was changed; run verify."
_PERIODS = 3
"""A policy with more periods than this gets one line for all of them."""
_PERIOD_COLUMNS = ("policy", "first used", "last used", "then")
_SETS = ("personal", "roles", "keys", "passkeys", "revoked", "origins", "editable")


def _name(digest: str | None) -> str:
    return visible(digest[:12]) if digest else "no policy"


def listing(items: Json) -> list[Section]:
    if not items:
        return [Section("Policies", ["No row names a policy."])]
    sizes = [
        (_name(item["digest"]), *_size(item), f"{item['requests']:,}", f"{item['signatures']:,}")
        for item in items
    ]
    damaged = [_DAMAGED.format(_name(item["digest"])) for item in items if not item["content"]]
    table = Table(("policy", "rules", "approvers", "requests", "signatures"), sizes)
    return [Section("Policies", [table, *damaged]), _in_force(items)]


def _size(item: Json) -> list[str]:
    content = item["content"]
    return [str(len(content[key])) if content else "?" for key in ("rules", "approvers")]


def _in_force(items: Json) -> Section:
    rows, notes = [], []
    for item in items:
        name, periods = _name(item["digest"]), item["periods"]
        if not periods:
            notes.append(f"Policy {name} was used only for signatures, never by the application.")
        if len(periods) > _PERIODS:
            others = dict.fromkeys(_name(period["then"]) for period in periods[:-1])
            notes.append(
                f"Policy {name} took turns with {listed(others)}, in "
                f"{count(len(periods), 'period')}: probably they were in use at once."
            )
            periods = [periods[-1] | {"first": item["first"]}]
        for period in periods:
            end = period["until"] and f"{_name(period['then'])}, from {_time(period['until'])}"
            line = name, _time(period["first"]), _time(period["last"]), end or "none other since"
            rows.append((period["first"], line))
    table: list[Block] = [Table(_PERIOD_COLUMNS, [line for _, line in sorted(rows)])] * bool(rows)
    return Section("In force", [*table, *notes, _ONLY_ROWS])


def _time(time: str) -> str:
    return visible(shown(time))


def one(found: Json) -> list[Section]:
    policy = found["policy"]
    sections = [Section(f"At {shown(found['at'])}", [*_at(found)])] if found["at"] else []
    if policy is None:
        return sections
    heading, content = f"Policy {visible(policy['digest'])}", policy["content"]
    if content is None:
        return [*sections, Section(heading, [_DAMAGED.format(_name(policy["digest"]))])]
    settings = {key: part for key, part in content.items() if key not in ("approvers", "rules")}
    people = [
        (visible(person), visible(entry["name"]), _items(entry["roles"]), _keys(entry))
        for person, entry in content["approvers"].items()
    ]
    rules = [
        (*(visible(rule[key]) for key in ("name", "action", "band")), _terms(rule))
        for rule in content["rules"]
    ]
    return [
        *sections,
        Section(heading, [Fields([(key, literal(part)) for key, part in settings.items()])]),
        Section("Approvers", [table_or("None.", ("id", "name", "roles", "keys"), people)]),
        Section(
            "Rules: the first that matches applies, and otherwise the action is denied",
            [table_or("None.", ("rule", "action", "band", "terms"), rules)],
        ),
        _in_force([policy]),
    ]


def _at(found: Json) -> Iterator[str]:
    before, after = found["before"], found["after"]
    if before is None:
        yield "The log shows no policy in force: no run had been recorded by then."
    elif before["policy"] is None:
        yield f"The log shows no policy in force: the run of {_time(before['time'])} had none."
    else:
        yield f"The policy last used by then was {_use(before)}."
    if after is None:
        yield "The log has no later use, so it cannot show whether that changed."
    elif before is None or before["policy"] != after["policy"]:
        yield f"Next came {_use(after)}. The log cannot show when in between that was deployed."
    for other in found["others"]:
        yield (
            f"Policy {_name(other)} may have been in use too: it was used both before and after, "
            "or the change falls within the time that you gave."
        )


def _use(use: Json) -> str:
    return f"{_name(use['policy'])}, at {_time(use['time'])}"


def _items(items: Json) -> str:
    return ", ".join(map(visible, items)) or "none"


def _keys(entry: Json) -> str:
    parts = [count(len(entry[f"{noun}s"]), noun) for noun in ("key", "passkey")]
    parts += [f"1 revoked as of {shown(each['at'])}" for each in entry["revoked"]]
    return ", ".join(parts + ["a touch is enough"] * entry["touch_only"])


def _terms(rule: Json) -> str:
    conditions = [
        f"when {visible(path)} {test} {literal(operand)}"
        for path, tests in rule.get("when", {}).items()
        for test, operand in tests.items()
    ]
    rest = (key for key in rule if key not in ("name", "action", "band", "when"))
    return "; ".join([*conditions, *(f"{key} {literal(rule[key])}" for key in rest)])


def diff(found: Json) -> list[Section]:
    sides = [found[side] for side in ("before", "after")]
    old, new = (_name(side["policy"]["digest"]) for side in sides)
    rows = [row for change in found["changes"] for row in _changed(change)]
    notes = [
        f"At {shown(side['at'])}, {listed(map(_name, side['others']))} may have been in use too; "
        "see `policies --at`."
        for side in sides
        if side["others"]
    ]
    table = table_or("Nothing differs.", ("part", "change", "what"), rows)
    return [Section(f"From policy {old} to policy {new}", [table, *dict.fromkeys(notes)])]


def _changed(change: Json) -> list[tuple[str, str, str]]:
    path, old, new = change["path"], change.get("before"), change.get("after")
    if old is None or new is None:
        word, part = ("added", new) if old is None else ("removed", old)
        return [(place, word, text) for place, text in leaves(part, *path) if text != "[]"]
    place = "order of the rules" if path == ["order"] else label(path)
    rows = []
    if path[-1] in _SETS and isinstance(old, list):
        for word, here, there in (("removed", old, new), ("added", new, old)):
            kept = set(map(canonical, there))
            rows += [(place, word, literal(each)) for each in here if canonical(each) not in kept]
    return rows or [(place, "was", literal(old)), (place, "is now", literal(new))]
