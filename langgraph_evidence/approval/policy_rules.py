"""Reading a policy's rules. Whatever is unknown or ambiguous is an error that names its place."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Set
from decimal import Decimal
from typing import Any, get_args

from langgraph_evidence.approval.approver import RULE, Approver
from langgraph_evidence.approval.conditions import EVERY_ITEM, LISTS, OPERATORS, ORDERINGS, number
from langgraph_evidence.approval.limit import Limit
from langgraph_evidence.approval.policy_place import Place, quote, suggest
from langgraph_evidence.approval.rule import Band, Escalation, OnExpiry, Rule
from langgraph_evidence.record.canonical import SAFE_INTEGER, Json

MAX_RULES = 1_000
MAX_DEPTH = 32
MAX_EXPIRY_DAYS = 3_650
MAX_LIMITS = 10
_NEVER = "the rule could never match"
_SECONDS = {"s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}
_DURATION = re.compile(r"([0-9]{1,10}) ?([smhdw]) ?")


def rules(
    array: Place, people: Mapping[str, Approver], grants: Collection[str], personal: Set[str]
) -> tuple[Rule, ...]:
    """Any number of people can be enrolled for the roles in `grants`."""
    entries = array.items("[[rules]], in double brackets, above each rule")
    if len(entries) > MAX_RULES:
        array.fail(f"a policy has at most {MAX_RULES:,} rules")
    holders: dict[str, set[str]] = {role: set() for role in grants}
    for person, approver in people.items():
        for role in approver.roles:
            holders.setdefault(role, set()).add(person)
    found: dict[str, Rule] = {}
    for entry in entries:
        if isinstance(entry.value, dict) and isinstance(name := entry["name"].value, str):
            entry = Place(entry.value, entry.source, f"{entry.path} ({quote(name)})")
        rule = _rule(entry, holders, grants, personal)
        if grants and rule.name == RULE:
            entry["name"].fail("the record gives this name to the rule for enrolments")
        if found.setdefault(rule.name, rule) is not rule:
            entry["name"].fail("an earlier rule has this name; the record needs to tell them apart")
    return tuple(found.values())


def _rule(
    entry: Place, holders: Mapping[str, set[str]], grants: Collection[str], personal: Set[str]
) -> Rule:
    entry.table(*Rule.model_fields)
    name, action = entry["name"].word(), entry["action"].word()
    band: Any = entry["band"].word()
    if band not in get_args(Band):
        entry["band"].fail(f"unknown band {quote(band)}; {suggest(band, get_args(Band))}")
    roles = _roles(entry["roles"], holders)
    if band == "review" and entry["roles"].value is None:
        roles = tuple(sorted(holders))
    if band in ("review", "halt") and not roles:
        entry["roles"].fail(f'a {band} rule must say who signs, such as roles = ["finance"]')
    quorum = 1 if entry["quorum"].value is None else entry["quorum"].value
    if type(quorum) is not int or not 1 <= quorum <= SAFE_INTEGER:
        entry["quorum"].fail("must be a whole number from 1 up, without quotes")
    signers = len({person for role in roles for person in holders[role]})
    if quorum > max(signers, 1) and set(roles).isdisjoint(grants):
        entry["quorum"].fail(f"{quorum} can never be reached; approvers in these roles: {signers}")
    when: dict[str, dict[str, Json]] = {}
    for path, test, operand in _conditions(entry["when"], ()):
        if test in when.setdefault(path, {}):
            entry["when"].fail(f"{quote(path)} has '{test}' twice")
        when[path][test] = operand
    signing: dict[str, Any] = {"roles": roles, "quorum": quorum, **_timing(entry, band, holders)}
    signing["editable"] = _paths(entry["editable"], every_item=True)
    if signing["editable"] and band != "halt":
        entry["editable"].fail("applies only to a halt rule, whose action waits for an approver")
    limits = entry["limits"].items('[{ per = ["customer"], sum = "amount", max = 200 }]')
    if limits and band == "deny":
        entry["limits"].fail("cannot stand on a deny rule; put them on the rule that allows")
    if len(limits) > MAX_LIMITS:
        entry["limits"].fail(f"a rule has at most {MAX_LIMITS} limits")
    read = tuple(_limit(limit, personal) for limit in limits)
    return Rule(name=name, action=action, when=when, band=band, limits=read, **signing)


def _limit(entry: Place, personal: Set[str]) -> Limit:
    entry.table(*Limit.model_fields)
    summed = None if entry["sum"].value is None else _path(entry["sum"], every_item=False)
    if summed and not personal.isdisjoint(summed.split(".")):
        entry["sum"].fail("is personal, but other threads' records would show its totals for good")
    if entry["max"].value is None:
        entry["max"].fail("is missing; say how much may pass, as in max = 200")
    most = _operand(entry["max"], "lte")
    if summed is None and (type(most) is not int or most < 1):
        entry["max"].fail("must be a whole number from 1 up, as a limit without 'sum' is a count")
    if (number(most) or 0) <= 0:
        entry["max"].fail("must be above 0")
    per = _paths(entry["per"], every_item=False)
    return Limit(per=per, sum=summed, max=most, window=_duration(entry["window"]))


def _paths(array: Place, every_item: bool) -> tuple[str, ...]:
    return tuple(sorted({_path(item, every_item) for item in array.items('["amount"]')}))


def _path(place: Place, every_item: bool) -> str:
    parts = _parts(place, place.text())
    if len(parts) > MAX_DEPTH:
        place.fail(f"a path has more than {MAX_DEPTH} parts")
    if EVERY_ITEM in parts and not every_item:
        place.fail("must name one field, so it cannot have * in it")
    return ".".join(parts)


def _parts(place: Place, dotted: str) -> list[str]:
    if any(re.search(r"^$|[\[\]]", part) for part in dotted.split(".")):
        place.fail("a path is keys and positions joined by dots, such as items.0.price")
    return [Place(part, place.source, place.path).word() for part in dotted.split(".")]


def _roles(place: Place, holders: Mapping[str, set[str]]) -> tuple[str, ...]:
    for role in (roles := place.words()):
        if role not in holders:
            place.fail(f"no approver has the role {quote(role)}; {suggest(role, holders)}")
    return roles


def _timing(entry: Place, band: str, holders: Mapping[str, set[str]]) -> dict[str, Any]:
    """What happens while a request waits, and when it has waited too long."""
    expires = _duration(entry["expires"])

    def while_waiting(place: Place) -> int | None:
        if (seconds := _duration(place)) and band not in ("review", "halt"):
            place.fail(f"nobody is asked in the {band} band")
        if seconds and expires and seconds >= expires:
            place.fail("must be shorter than expires, or it would never happen")
        return seconds

    found: dict[str, Any] = {"expires": expires, "remind": while_waiting(entry["remind"])}
    if (escalate := entry["escalate"]).value is not None:
        escalate.table(*Escalation.model_fields)
        after, roles = while_waiting(escalate["after"]), _roles(escalate["roles"], holders)
        if not (after and roles):
            escalate.fail('must say when and to whom, as in { after = "8h", roles = ["director"] }')
        found["escalate"] = Escalation(after=after, roles=roles)
    if (on_expiry := entry["on_expiry"]).value is not None:
        found["on_expiry"] = word = on_expiry.word()
        if word not in get_args(OnExpiry):
            on_expiry.fail(f"unknown choice {quote(word)}; {suggest(word, get_args(OnExpiry))}")
        if not (expires and band == "halt"):
            on_expiry.fail("applies only to a halt rule that has expires")
    return found


def _conditions(table: Place, path: tuple[str, ...]) -> Iterator[tuple[str, str, Json]]:
    """TOML reads `a.b = {...}` as nested tables and `"a.b" = {...}` as one key. Both are a path."""
    if len(path) > MAX_DEPTH:
        table.fail(f"a path has more than {MAX_DEPTH} parts")
    if path and not table.value:
        table.fail("has no condition; write one such as { eq = 1 }")
    for key in table.table():
        place = table[key]
        if isinstance(place.value, dict):
            yield from _conditions(place, (*path, *_parts(place, key)))
        elif not path:
            place.fail(f"needs an operator, such as {{ eq = ... }}; one of: {', '.join(OPERATORS)}")
        elif key not in OPERATORS:
            place.fail(f"unknown operator; {suggest(key, OPERATORS)}")
        elif key in ("exists", "glob"):
            yield ".".join(path), key, place.flag() if key == "exists" else place.text()
        elif key not in LISTS:
            yield ".".join(path), key, _operand(place, key)
        elif options := place.items():
            yield ".".join(path), key, [_operand(option, key) for option in options]
        else:
            place.fail(f"is empty, so {'it tests nothing' if key != 'in' else _NEVER}")


def _operand(place: Place, test: str) -> Json:
    value = place.value
    if isinstance(value, Decimal) or type(value) is int:
        # It is signed as a JSON number, which must read back as what was written.
        finite = isinstance(value, int) or value.is_finite()  # Converting a huge integer is slow.
        fits = finite and -SAFE_INTEGER <= value <= SAFE_INTEGER
        if not fits or number(float(value)) != value:
            place.fail("is not a number that JSON holds exactly; write its digits in quotes")
        return int(value) if value == int(value) else float(value)
    if test in ORDERINGS and number(value) is None:
        place.fail('must be a number, such as 50 or "49.99", with no unit or separator')
    if not isinstance(value, str | bool):
        place.fail("must be a number, text in quotes, true or false")
    return value


def _duration(place: Place) -> int | None:
    if place.value is None:
        return None
    if not isinstance(place.value, str) or _DURATION.sub("", place.value):
        place.fail('must be a duration in s, m, h, d or w, such as "30m", "24h" or "1h30m"')
    seconds = sum(int(count) * _SECONDS[unit] for count, unit in _DURATION.findall(place.value))
    if not 0 < seconds <= MAX_EXPIRY_DAYS * _SECONDS["d"]:
        place.fail(f"must be from one second to {MAX_EXPIRY_DAYS:,} days")
    return seconds
