"""The model's policy: plain data, what it means, its TOML, and every way to change it.

Like the model, it imports nothing of the package.
"""

import json
from dataclasses import dataclass, replace
from math import inf

ROLES = ("finance", "audit")
OWNERS = {"ann-1": "ann", "bob-1": "bob", "cat-1": "cat", "ann-2": "ann", "dan-1": "dan"}
OWNERS |= {"eve-1": "eve", "stranger": None}
PEOPLE = ("ann", "bob", "cat", "dan", "eve")
NEW_KEYS = ("fay-1", "fay-2", "fay-3")
"""Of someone who is in no policy, and can be enrolled."""


@dataclass(frozen=True)
class Limit:
    most: int
    minutes: int | None = None
    alike: bool = False
    """Whether it counts the refunds of each amount. Otherwise it sums up all refunds."""

    def holds(self, amount, others, now):
        """`others` are the other actions that passed, each as its amount and its minute."""
        recent = [each for each, minute in others if minute > now - (self.minutes or inf)]
        return (recent.count(amount) + 1 if self.alike else sum(recent) + amount) <= self.most

    def toml(self):
        what = 'per = ["amount"]' if self.alike else 'sum = "amount"'
        window = f', window = "{self.minutes}m"' if self.minutes else ""
        return f"{{ {what}, max = {self.most}{window} }}"


@dataclass(frozen=True)
class Rule:
    name: str
    up_to: int | None
    band: str
    roles: tuple[str, ...] = ("finance",)
    quorum: int = 1
    minutes: int | None = None
    denies: bool = False
    """On expiry."""
    escalates: int | None = None
    """After how many minutes the role audit may sign too."""
    limits: tuple[Limit, ...] = ()
    editable: bool = False
    observed: str | None = None
    """The band that `observe` has overridden."""

    def as_signed(self):
        """Without the settings that mean nothing in its band."""
        if self.band in ("act", "deny"):
            limits = self.limits if self.band == "act" else ()
            return Rule(self.name, self.up_to, self.band, (), limits=limits)
        in_time = (self.escalates or 0) < (self.minutes or inf)
        denies = self.denies and self.band == "halt" and bool(self.minutes)
        escalates, editable = self.escalates if in_time else None, self.band == "halt"
        return replace(self, denies=denies, escalates=escalates, editable=self.editable & editable)

    def as_observed(self):
        if self.band == "act":
            return self
        terms = self.name, self.up_to, "act", self.roles, self.quorum
        return Rule(*terms, limits=self.limits, observed=self.band)

    def has_room(self, amount, others, now):
        return all(limit.holds(amount, others, now) for limit in self.limits)

    def roles_at(self, age):
        """Who may sign once the request is so many minutes old."""
        return [*self.roles, *["audit"] * (age >= (self.escalates or inf))]

    def toml(self):
        lines = ["[[rules]]", f'name = "{self.name}"', 'action = "refund"', f'band = "{self.band}"']
        if self.up_to:
            lines.append(f"when.amount.lte = {self.up_to}")
        if self.roles:
            lines += [f"roles = {json.dumps(self.roles)}", f"quorum = {self.quorum}"]
        if self.minutes:
            lines.append(f'expires = "{self.minutes}m"')
        if self.denies:
            lines.append('on_expiry = "deny"')
        if self.escalates:
            lines.append(f'escalate = {{ after = "{self.escalates}m", roles = ["audit"] }}')
        if self.limits:
            lines.append(f"limits = [{', '.join(limit.toml() for limit in self.limits)}]")
        if self.editable:
            lines.append('editable = ["amount"]')
        return lines


NO_RULE = Rule(None, None, "deny", ())


@dataclass(frozen=True)
class Roster:
    """What an admin has signed. It is in the log, so it outlasts every change of the policy."""

    enrolled: frozenset[str] = frozenset()
    roles: tuple[str, ...] = ()
    gone: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Policy:
    rules: tuple[Rule, ...] = (
        Rule("small", 50, "act"),
        Rule("large", 1000, "halt", minutes=60),
        Rule("huge", None, "halt", quorum=2),
    )
    removed: frozenset[int] = frozenset()
    holders: frozenset[tuple[str, str]] = frozenset(pair for pair in OWNERS.items() if pair[1])
    revoked: frozenset[str] = frozenset()
    roles: frozenset[tuple[str, str]] = frozenset(
        {(person, "finance") for person in ("ann", "bob", "cat", "dan")}
        | {(person, "audit") for person in ("cat", "dan", "eve")}
    )
    edition: int = 0
    """Names a rule for another gate, so it changes the policy's digest and nothing else."""
    observe: bool = False
    roster: Roster | None = None

    def in_force(self):
        return [r.as_signed() for n, r in enumerate(self.rules) if n not in self.removed]

    def matches(self, amount):
        """The rules that can apply, in their order, down to the first that has no limit."""
        rules = [r for r in (*self.in_force(), NO_RULE) if amount <= (r.up_to or amount)]
        last = next(n for n, rule in enumerate(rules) if not rule.limits)
        return [rule.as_observed() if self.observe else rule for rule in rules[: last + 1]]

    def signer(self, key, rules, age):
        """The person whom this key stands for, if they may sign under one of the rules."""
        roles = [role for rule in rules for role in rule.roles_at(age)]
        if self.roster and key in self.roster.gone:
            return None
        if self.roster and key in self.roster.enrolled:
            return "fay" if {*roles} & {*self.roster.roles} else None
        person = None if key in self.revoked else dict(self.holders).get(key)
        return person if any((person, role) in self.roles for role in roles) else None

    def loads(self):
        """A policy that asks for more people than hold a role is refused as a whole."""
        return all(
            rule.quorum <= len({person for person, role in self.roles if role in rule.roles})
            and {*rule.roles, *["audit"] * bool(rule.escalates)} <= {role for _, role in self.roles}
            for rule in self.in_force()
            if rule.roles
        )

    def toml(self, public_keys):
        lines = ['personal = ["order"]', f"observe = {json.dumps(self.observe)}"]
        for person in PEOPLE:
            held = sorted(key for key, holder in self.holders if holder == person)
            lines += [
                f"[approvers.{person}]",
                f"roles = {json.dumps([role for role in ROLES if (person, role) in self.roles])}",
                f"keys = {json.dumps([public_keys[k] for k in held if k not in self.revoked])}",
            ]
            for key in self.revoked.intersection(held):
                lines += [f"[[approvers.{person}.revoked]]", f'key = "{public_keys[key]}"']
                lines.append("at = 2020-01-01T00:00:00Z")
        if self.roster:
            lines += [
                "[approvers.admin]",
                'roles = ["admin"]',
                f'keys = ["{public_keys["admin"]}"]',
            ]
            lines += ["[enrolment]", 'roles = ["admin"]', f"grants = {json.dumps(ROLES)}"]
        lines += ["[[rules]]", f'name = "other-{self.edition}"', 'action = "x"', 'band = "act"']
        return "\n".join(lines + [line for rule in self.in_force() for line in rule.toml()])

    def changed(self, change, amount, signed):
        """Made a second time, a change that says "or" undoes itself.

        "The rule" is the one that is meant for `amount`. Keys are counted back through those that
        have `signed`, so that a change most often strikes someone who matters.
        """
        at = next(n for n, rule in enumerate(self.rules) if amount <= (rule.up_to or amount))
        keys = [key for key in (*OWNERS, *signed) if OWNERS.get(key)]
        match change:
            case "act limit", limit:
                return self._with_rule(0, up_to=limit)
            case "band" | "quorum" | "roles" | "minutes" | "denies" | "escalates" as setting, value:
                return self._with_rule(at, **{setting: value})
            case "editable" | "limits" as setting, value:
                return self._with_rule(at, **{setting: value})
            case "limits of", position, limits:
                return self._with_rule(position, limits=limits)
            case ("resize the limits",):
                doubled = [replace(each, most=2 * each.most) for each in self.rules[at].limits]
                return self._with_rule(at, limits=tuple(doubled))
            case "band of", position, band:
                return self._with_rule(position, band=band)
            case ("observe or enforce",):
                return replace(self, observe=not self.observe)
            case ("rename the rule",):
                return self._with_rule(at, name=self.rules[at].name + "-2")
            case ("remove or restore the rule",):
                return replace(self, removed=self.removed ^ {at})
            case ("edit another rule",):
                return replace(self, edition=self.edition + 1)
            case "revoke or restore key", ago:
                return replace(self, revoked=self.revoked ^ {back(keys, ago)})
            case "remove or restore key", ago:
                key = back(keys, ago)
                return self._with_holder(key, None if key in dict(self.holders) else OWNERS[key])
            case "give key", ago, further:
                return self._with_holder(back(keys, ago), OWNERS[back(keys, ago + further + 1)])
            case "take or give role", ago, role:
                return replace(self, roles=self.roles ^ {(OWNERS[back(keys, ago)], role)})
        raise NotImplementedError(change)

    def _with_rule(self, position, **settings):
        rules = list(self.rules)
        rules[position] = replace(rules[position], **settings)
        return replace(self, rules=tuple(rules))

    def _with_holder(self, key, person):
        others = {pair for pair in self.holders if pair[0] != key}
        return replace(self, holders=frozenset(others | ({(key, person)} if person else set())))


def back(items, ago):
    return items[-1 - ago % len(items)]
