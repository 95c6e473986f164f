"""Reading a policy. Whatever is unknown or ambiguous is an error that names its place.

No message quotes a key, in case a private one was pasted.
"""

from __future__ import annotations

import json
import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from decimal import Decimal
from functools import partial
from typing import Any, get_args

from langgraph_evidence.approval.approver import Approver, Revoked
from langgraph_evidence.approval.keys import spki
from langgraph_evidence.approval.policy_place import Place, quote, suggest
from langgraph_evidence.approval.rule import (
    OPERATORS,
    ORDERINGS,
    Band,
    Escalation,
    OnExpiry,
    Rule,
    number,
)
from langgraph_evidence.approval.sshsig import SshKey
from langgraph_evidence.approval.webauthn import PREFIX, Passkey, Site
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import SAFE_INTEGER, Json, each_key_once, timestamp

TOP_KEYS = ("personal", "approvers", "passkeys", "rules")
MAX_CHARACTERS = 1_000_000
MAX_RULES = 1_000
MAX_DEPTH = 32
MAX_EXPIRY_DAYS = 3_650

# The armor of PEM and OpenSSH, PuTTY's header, and the start of an OpenSSH key's base64.
_PRIVATE = re.compile(r"BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY|PuTTY-User-Key-File|b3BlbnNzaC1rZXktdjE")
# tomllib takes quadratic time over the parts of one dotted key.
_DEEP_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_DEPTH + 1}}}"""
)
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_TYPESET = re.compile(r"[\xa0\u2018\u2019\u201c\u201d]")
_SECONDS = {"s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}
_DURATION = re.compile(r"([0-9]{1,10}) ?([smhdw]) ?")
_DOMAIN = re.compile(r"([a-z0-9-]+\.)*[a-z][a-z0-9-]*")
_ORIGIN = re.compile(r"(https?)://([a-z0-9.-]+)(:[1-9][0-9]{0,4})?/?")


def read_text(path: str, what: str = "policy") -> str:
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            return file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise EvidenceError(f"{path}: cannot read the {what}: {error.strerror}") from None
    except ValueError:
        raise EvidenceError(f"{path}: the {what} is not UTF-8 text; save it as UTF-8") from None


def parse_toml(text: str, source: str, what: str = "policy") -> Place:
    if len(text) > MAX_CHARACTERS:
        raise EvidenceError(f"{source}: a {what} has at most {MAX_CHARACTERS:,} characters")
    for pattern, problem in (
        (_PRIVATE, "this is a private key; remove it, make a new key, and enrol its .pub line"),
        (_DEEP_KEY, f"a path has more than {MAX_DEPTH} parts"),
        (_SURROGATE, "this is not valid Unicode text"),
    ):
        if found := pattern.search(text):
            line = text.count("\n", 0, found.start()) + 1
            raise EvidenceError(f"{source}: line {line}: {problem}")
    return _parse(tomllib.loads, "TOML", text.removeprefix("\ufeff"), source)


def parse_json(text: str, source: str) -> Place:
    return _parse(partial(json.loads, object_pairs_hook=each_key_once), "JSON", text, source)


def _parse(loads: Callable[..., Any], language: str, text: str, source: str) -> Place:
    try:
        return Place(loads(text, parse_float=Decimal), source)
    except RecursionError:
        raise EvidenceError(f"{source}: nested deeper than {MAX_DEPTH} levels") from None
    except ArithmeticError:
        raise EvidenceError(f"{source}: a number is out of range") from None
    except ValueError as error:
        hint = "; look for a no-break space or a curly quote" if _TYPESET.search(text) else ""
        raise EvidenceError(f"{source}: not valid {language}: {error}{hint}") from None


def approvers(table: Place) -> dict[str, Approver]:
    seen: dict[bytes, tuple[str, str, str]] = {}

    def enrol(person: str, place: Place, kind: type[SshKey | Passkey]) -> str:
        try:
            key = kind.parse(place.text())
        except ValueError as error:
            place.fail(str(error))
        # By the key itself: written another way, it must not count as a second person.
        names = [spki(key.public), *([key.credential_id] if isinstance(key, Passkey) else [])]
        for name in names:
            first = seen.setdefault(name, (person, key.line, place.path))
            if first[:2] != (person, key.line):
                place.fail(f"the same key stands at {first[2]}; a key belongs to one person, once")
        return key.line

    found = {}
    for person in table.table():
        entry = table[person]
        Place(person, entry.source, entry.path).word()
        entry.table(*Approver.model_fields)
        revoked: dict[str, str] = {}
        for item in entry["revoked"].items('[{ key = "...", at = 2026-01-31T12:00:00Z }]'):
            item.table(*Revoked.model_fields)
            kind = Passkey if item["key"].text().split()[0] == PREFIX else SshKey
            line, at = enrol(person, item["key"], kind), _moment(item["at"])
            revoked[line] = min(at, revoked.get(line, at))
        keys = {enrol(person, item, SshKey) for item in entry["keys"].items()}
        passkeys = {enrol(person, item, Passkey) for item in entry["passkeys"].items()}
        if not isinstance(entry["touch_only"].value, bool | None):
            entry["touch_only"].fail("must be true or false, without quotes")
        found[person] = Approver(
            name=person if entry["name"].value is None else entry["name"].text(),
            roles=entry["roles"].words(),
            keys=tuple(sorted(keys - revoked.keys())),
            passkeys=tuple(sorted(passkeys - revoked.keys())),
            revoked=tuple(Revoked(key=key, at=at) for key, at in sorted(revoked.items())),
            touch_only=bool(entry["touch_only"].value),
        )
    return found


def _moment(place: Place) -> str:
    try:
        value = datetime.fromisoformat(place.value) if isinstance(place.value, str) else place.value
        if isinstance(value, datetime) and value.tzinfo is not None:
            return timestamp(value)
    except (ValueError, OverflowError):
        pass
    place.fail("must be a time with its zone, such as 2026-01-31T12:00:00Z")


def site(table: Place) -> Site | None:
    if table.value is None:
        return None
    table.table(*Site.model_fields)
    party = table["relying_party"].word().lower()
    if not _DOMAIN.fullmatch(party):
        table["relying_party"].fail(
            'must be a host name such as "approvals.example.com" or "localhost", '
            "with no scheme or port; browsers refuse an IP address"
        )
    origins = {_origin(item, party) for item in table["origins"].items()}
    if not origins:
        table["origins"].fail(f'must list where the console is opened, as in ["https://{party}"]')
    return Site(relying_party=party, origins=tuple(sorted(origins)))


def _origin(place: Place, party: str) -> str:
    """As a browser writes it: lower case, no slash at the end, no default port."""
    if not (found := _ORIGIN.fullmatch(place.word().lower())):
        place.fail(f'must be a scheme, a host and an optional port, such as "https://{party}"')
    scheme, host, port = found.groups("")
    if not f".{host}".endswith(f".{party}"):
        place.fail(f"must be on the relying party {quote(party)} or a subdomain of it")
    if scheme == "http" and not f".{host}".endswith(".localhost"):
        place.fail("must use https; browsers allow passkeys over http only on localhost")
    default = (scheme, port) in (("https", ":443"), ("http", ":80"))
    return f"{scheme}://{host}{'' if default else port}"


def rules(array: Place, people: Mapping[str, Approver]) -> tuple[Rule, ...]:
    entries = array.items("[[rules]], in double brackets, above each rule")
    if len(entries) > MAX_RULES:
        array.fail(f"a policy has at most {MAX_RULES:,} rules")
    holders: dict[str, set[str]] = {}
    for person, approver in people.items():
        for role in approver.roles:
            holders.setdefault(role, set()).add(person)
    found: dict[str, Rule] = {}
    for entry in entries:
        if isinstance(entry.value, dict) and isinstance(name := entry["name"].value, str):
            entry = Place(entry.value, entry.source, f"{entry.path} ({quote(name)})")
        rule = _rule(entry, holders)
        if found.setdefault(rule.name, rule) is not rule:
            entry["name"].fail("an earlier rule has this name; the record needs to tell them apart")
    return tuple(found.values())


def _rule(entry: Place, holders: Mapping[str, set[str]]) -> Rule:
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
    if quorum > max(signers, 1):
        entry["quorum"].fail(f"{quorum} can never be reached; approvers in these roles: {signers}")
    when: dict[str, dict[str, Json]] = {}
    entry["when"].table()
    for path, test, operand in _conditions(entry["when"], ()):
        if test in when.setdefault(path, {}):
            entry["when"].fail(f"{quote(path)} has '{test}' twice")
        when[path][test] = operand
    signing: dict[str, Any] = {"roles": roles, "quorum": quorum, **_timing(entry, band, holders)}
    return Rule(name=name, action=action, when=when, band=band, **signing)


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
            parts = [Place(part, place.source, place.path) for part in key.split(".")]
            if any(re.search(r"^$|^\*$|[\[\]]", part.value) for part in parts):
                place.fail("a path is keys and positions joined by dots, such as items.0.price")
            yield from _conditions(place, (*path, *(part.word() for part in parts)))
        elif not path:
            place.fail(f"needs an operator, such as {{ eq = ... }}; one of: {', '.join(OPERATORS)}")
        elif key not in OPERATORS:
            place.fail(f"unknown operator; {suggest(key, OPERATORS)}")
        elif key != "in":
            yield ".".join(path), key, _operand(place, key)
        elif options := place.items():
            yield ".".join(path), key, [_operand(option, key) for option in options]
        else:
            place.fail("is empty, so the rule could never match")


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
