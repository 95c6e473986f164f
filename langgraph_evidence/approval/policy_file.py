"""Reading a policy. Whatever is unknown or ambiguous is an error that names its place.

No message quotes a key, in case a private one was pasted.
"""

from __future__ import annotations

import json
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from datetime import datetime
from decimal import Decimal
from functools import partial
from typing import Any

from langgraph_evidence.approval.approver import Approver, Enrolment, Revoked
from langgraph_evidence.approval.keys import spki
from langgraph_evidence.approval.policy_place import Place, quote, suggest
from langgraph_evidence.approval.policy_rules import MAX_DEPTH
from langgraph_evidence.approval.sshsig import SshKey
from langgraph_evidence.approval.webauthn import PREFIX, Passkey, Site
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import SKEW, each_key_once, later, timestamp

TOP_KEYS = ("personal", "observe", "approvers", "enrolment", "passkeys", "rules")
MAX_CHARACTERS = 1_000_000

# The armor of PEM and OpenSSH, PuTTY's header, and the start of an OpenSSH key's base64.
_PRIVATE = re.compile(r"BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY|PuTTY-User-Key-File|b3BlbnNzaC1rZXktdjE")
# tomllib takes quadratic time over the parts of one dotted key.
_DEEP_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_DEPTH + 1}}}"""
)
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_TYPESET = re.compile(r"[\xa0\u2018\u2019\u201c\u201d]")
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
        for name in identities(key):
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
        found[person] = Approver(
            name=person if entry["name"].value is None else entry["name"].text(),
            roles=entry["roles"].words(),
            keys=tuple(sorted(keys - revoked.keys())),
            passkeys=tuple(sorted(passkeys - revoked.keys())),
            revoked=tuple(Revoked(key=key, at=at) for key, at in sorted(revoked.items())),
            touch_only=entry["touch_only"].flag(),
        )
    return found


def identities(key: SshKey | Passkey) -> list[bytes]:
    """Two keys that share one of these are the same key."""
    return [spki(key.public), *([key.credential_id] if isinstance(key, Passkey) else [])]


def enrolment(table: Place, people: Mapping[str, Approver]) -> Enrolment | None:
    if table.value is None:
        return None
    table.table(*Enrolment.model_fields)
    found = Enrolment(roles=table["roles"].words(), grants=table["grants"].words())
    if not found.roles:
        table["roles"].fail('must say whose signature enrols and revokes, as in roles = ["admin"]')
    if not found.grants:
        table["grants"].fail('must list the roles that can be given, as in grants = ["finance"]')
    held = {role for person in people.values() for role in person.roles}
    for role in found.roles:
        if role not in held:
            table["roles"].fail(f"no approver has the role {quote(role)}; {suggest(role, held)}")
        if role in found.grants:
            table["grants"].fail(f"{quote(role)} enrols people, so only this file can give it")
    return found


def check_revoked_admins(
    table: Place, people: Mapping[str, Approver], terms: Enrolment | None
) -> None:
    """Gates count what an admin's key enrolled before `at`, so that time must have passed."""
    for person, approver in people.items():
        is_admin = terms and {*approver.roles} & {*terms.roles}
        if is_admin and any(one.at > later(timestamp(), SKEW) for one in approver.revoked):
            table[person]["revoked"].fail(
                "an admin's key could go on enrolling until `at`; give a time that has passed"
            )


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
