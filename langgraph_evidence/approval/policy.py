"""The policy: who may sign, and which rule applies to an action.

The first matching rule wins, and no match denies. A policy never changes once it is read.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType

from langgraph_evidence.approval import explain, policy_file, policy_lint, policy_rules
from langgraph_evidence.approval.approver import RULE, Approver, Change, Enrolment
from langgraph_evidence.approval.conditions import EVERY_ITEM
from langgraph_evidence.approval.limit import Measure
from langgraph_evidence.approval.policy_place import Place
from langgraph_evidence.approval.rule import NO_MATCH, Match, Rule
from langgraph_evidence.approval.webauthn import Site
from langgraph_evidence.record.canonical import SKEW, Json, canonical, later, sha256


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """Made by `from_file`, `from_text` or `from_document`, which raise `EvidenceError`."""

    personal: frozenset[str]
    approvers: Mapping[str, Approver]
    rules: tuple[Rule, ...]
    passkeys: Site | None
    observe: bool = False
    enrolment: Enrolment | None = None
    _file: Policy | None = None
    _changes: Sequence[Change] = ()

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Policy:
        """Read a TOML file, and emit each of its `warnings`."""
        source = os.fspath(path)
        policy = cls._from_toml(policy_file.read_text(source), source)
        for message in policy.warnings:
            warnings.warn(f"{source}: {message}", stacklevel=2)
        return policy

    @classmethod
    def from_text(cls, text: str) -> Policy:
        return cls._from_toml(text, "policy")

    @classmethod
    def _from_toml(cls, text: str, source: str) -> Policy:
        policy = cls._read(top := policy_file.parse_toml(text, source))
        policy_file.check_revoked_admins(top["approvers"], policy.approvers, policy.enrolment)
        return policy

    @classmethod
    def from_document(cls, text: str) -> Policy:
        """The policy whose `document` this is."""
        return cls._read(policy_file.parse_json(text, "logged policy"))

    @classmethod
    def _read(cls, top: Place) -> Policy:
        top.table(*policy_file.TOP_KEYS)
        approvers = policy_file.approvers(top["approvers"])
        personal = frozenset(top["personal"].words())
        enrolment = policy_file.enrolment(top["enrolment"], approvers)
        grants = enrolment.grants if enrolment else ()
        return cls(
            personal=personal,
            approvers=MappingProxyType(approvers),
            rules=policy_rules.rules(top["rules"], approvers, grants, personal),
            passkeys=policy_file.site(top["passkeys"]),
            observe=top["observe"].flag(),
            enrolment=enrolment,
        )

    @property
    def as_written(self) -> Policy:
        """The file alone, without the people who were enrolled or revoked."""
        return self._file or self

    @property
    def changes(self) -> Sequence[Change]:
        """The signed enrolments and revocations that `approvers` includes."""
        return self._changes

    def changed(self, changes: Sequence[Change]) -> Policy:
        """The file with these changes to its approvers. Its digest stays that of the file."""
        people = dict(self.as_written.approvers)
        for change in changes:
            people.update(change.people)
        approvers = MappingProxyType(people)
        return replace(self, approvers=approvers, _file=self.as_written, _changes=changes)

    @property
    def roster(self) -> int | None:
        """For a row to record: the number of the last change that this policy includes."""
        return self._changes[-1].seq if self._changes else None

    def knows(self, roster: int) -> bool:
        """Whether it includes the change that a row records."""
        return roster == 0 or any(change.seq == roster for change in reversed(self._changes))

    def as_of(self, roster: int, now: str | None = None, sealed: int = 0) -> Policy:
        """With only the changes up to the one that a row records.

        That is the row's own word. Given a time, it counts only where the clocks allow it.
        A seal can show that the changes up to row `sealed` came first, whatever the clocks say.
        """
        if not (count := len(self._changes)):
            return self
        surely, perhaps = (later(now, -SKEW), later(now, SKEW)) if now else ("", "~")
        for change in reversed(self._changes):
            known = change.seq <= roster and change.time <= perhaps
            if known or change.time < surely or change.seq <= sealed:
                break
            count -= 1
        if count not in self._earlier:
            self._earlier[count] = self.changed(self._changes[:count])
        return self._earlier[count]

    @cached_property
    def _earlier(self) -> dict[int, Policy]:
        return {len(self._changes): self}

    @cached_property
    def all_rules(self) -> tuple[Rule, ...]:
        return (self.enrolment.rule, *self.rules) if self.enrolment else self.rules

    @cached_property
    def roles(self) -> frozenset[str]:
        """All that someone has, or can be enrolled for."""
        held = (role for person in self.approvers.values() for role in person.roles)
        return frozenset([*held, *(self.enrolment.grants if self.enrolment else ())])

    def match(self, name: str, action: Json) -> Match:
        """The rule for the gate or tool `name`, given its action as plain JSON.

        It has no database, so it takes every limit to hold.
        """
        return self.candidates(name, action)[0]

    def candidates(self, name: str, action: Json) -> list[Match]:
        """The rules that match, down to one without limits. The first whose limits hold applies."""
        found = []
        for match in filter(None, (rule.match(name, action) for rule in self.all_rules)):
            found.append(self.in_force(match))
            if not match.limits:
                return found
        return [*found, self.in_force(NO_MATCH)]

    def in_force(self, match: Match) -> Match:
        enrols = self.enrolment and match.name == RULE
        return match.only_observed() if self.observe and not enrols else match

    def explain(self, name: str, action: Json) -> list[dict[str, Json]]:
        """Each rule that names the action, or nearly does, with rule, band, matched and why."""
        return list(explain.explain(self.all_rules, name, action))

    @cached_property
    def measures(self) -> frozenset[Measure]:
        """All that its limits count."""
        return frozenset(measure for rule in self.rules for measure in rule.measures)

    def holder(self, key: str, at: str | None = None) -> str | None:
        """The id of the approver who holds `key`, as a signature's check returns it.

        A revoked key counts only for a receipt filed `at` a timestamp before its revocation.
        """
        person, revoked = self._keys.get(key, (None, None))
        return person if revoked is None or (at is not None and at < revoked) else None

    def has_revoked(self, key: str, at: str) -> bool:
        return key in self.ended or (key in self._keys and self.holder(key, at) is None)

    @cached_property
    def ended(self) -> frozenset[str]:
        """The keys that its `changes` revoke."""
        return frozenset[str]().union(*(change.ends for change in self._changes))

    @cached_property
    def _keys(self) -> dict[str, tuple[str, str | None]]:
        found: dict[str, tuple[str, str | None]] = {}
        for person, approver in self.approvers.items():
            found |= dict.fromkeys(approver.all_keys, (person, None))
            found |= {entry.key: (person, entry.at) for entry in approver.revoked}
        return found

    @cached_property
    def touch_only(self) -> frozenset[str]:
        """The keys whose holders need no PIN or biometric on an `sk-` key."""
        return frozenset(
            key for key, (person, _) in self._keys.items() if self.approvers[person].touch_only
        )

    @cached_property
    def warnings(self) -> tuple[str, ...]:
        """What is allowed but cannot be meant, such as a rule that can never match."""
        grants = self.enrolment.grants if self.enrolment else ()
        return (
            *[policy_lint.OBSERVING] * self.observe,
            *policy_lint.dead_rules(self.rules),
            *policy_lint.idle_settings(
                self.rules, self.approvers, self.personal, self.passkeys, grants
            ),
        )

    @cached_property
    def document(self) -> str:
        """The whole policy as canonical JSON, in the file's own shape. Layout leaves no trace."""
        if self._file:
            return self._file.document
        rules = [rule.model_dump(mode="json", exclude_defaults=True) for rule in self.rules]
        for rule in rules:
            spans = [(rule, "expires"), (rule, "remind"), (rule.get("escalate", {}), "after")]
            spans += [(limit, "window") for limit in rule.get("limits", ())]
            for table, key in spans:
                if key in table:
                    table[key] = f"{table[key]}s"
        document: dict[str, Json] = {
            "personal": sorted(self.personal),
            "approvers": {key: one.model_dump(mode="json") for key, one in self.approvers.items()},
            "rules": rules,
        }
        if self.passkeys:
            document["passkeys"] = self.passkeys.model_dump(mode="json")
        if self.observe:
            document["observe"] = True
        if self.enrolment:
            document["enrolment"] = self.enrolment.model_dump(mode="json")
        return canonical(document)

    @cached_property
    def needs_format_2(self) -> bool:
        return (
            self.observe
            or bool(self.enrolment)
            or any(
                (r.remind or r.escalate or r.on_expiry == "deny" or r.limits or r.editable)
                or any(
                    test in ("not_in", "glob", "exists") or EVERY_ITEM in path.split(".")
                    for path, test, _ in r.conditions
                )
                for r in self.rules
            )
        )

    @cached_property
    def digest(self) -> str:
        return self._file.digest if self._file else sha256(self.document)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Policy) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"<Policy {self.digest[:12]}>"

    def __reduce__(self) -> tuple[Callable[[str], Policy], tuple[str]]:
        """A policy can be handed to a worker process."""
        return Policy.from_document, (self.document,)
