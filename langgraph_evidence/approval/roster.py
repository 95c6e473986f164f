"""Who has been enrolled or revoked, from the rows of one thread and the admins' keys alone.

Each is asked for in a request, whose row has all that its digest covers.

What takes away counts from its receipt alone, under every policy and whoever signed it: a
revocation, a rejection of an enrolment, and the loss of the roles that an enrolment lacks. Any test
of the signer would give rows or edits of the file a way to undo it. `verify` checks who signed.

An enrolment adds its key, with those of its roles that are in `grants`, only if:

1. an admin signed that digest, with a key that was not revoked by then. That must hold under this
   policy, and under the one that the receipt was filed under;
2. the chain is unbroken up to its request, so the signature also fixes what came before it;
3. nobody has rejected it, and its person has not left since it was asked for;
4. the policy gives its person no role outside `grants`, which the new key would otherwise gain;
5. its key is nobody else's, and was never revoked.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from pydantic import BaseModel, StrictBool

from langgraph_evidence.approval import guard, webauthn
from langgraph_evidence.approval.approver import Approver, Change, Revoked
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.policy_file import identities
from langgraph_evidence.approval.receipt import Signed
from langgraph_evidence.approval.request import Header, Request, pointer, walk
from langgraph_evidence.approval.sshsig import SshKey
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import NEWEST_FORMAT, Json
from langgraph_evidence.record.rows import Row, broken_link

THREAD = "~approvers"
"""It sorts late, so that an export reads it after the threads that rely on it."""
NO_ADMIN = "someone who is not shown to be an admin"
_DAMAGE = (EvidenceError, LookupError, TypeError, ValueError, AttributeError, RecursionError)


class Enrol(BaseModel, frozen=True, extra="forbid"):
    approver: str
    name: str
    roles: tuple[str, ...]
    key: str


class Revoke(BaseModel, frozen=True, extra="forbid"):
    approver: str
    keys: tuple[str, ...]
    leaves: StrictBool
    """Then it also ends every enrolment of this person that was asked for before it."""


NAMES = {Enrol: "approvers:enrol", Revoke: "approvers:revoke"}


@lru_cache(4096)
def parse_key(line: str) -> SshKey | webauthn.Passkey:
    """Raises a ValueError that says why, and never quotes the line."""
    is_passkey = line.split()[:1] == [webauthn.PREFIX]
    return webauthn.Passkey.parse(line) if is_passkey else SshKey.parse(line)


def request_for(header: Header, wish: Enrol | Revoke) -> Request:
    """Nothing in it is secret, so the request's id salts every field."""
    sections: dict[str, Json] = {"action": wish.model_dump(mode="json"), "context": None}
    asked_by = [wish.approver] * isinstance(wish, Enrol)
    sections |= {"alternatives": [], "asked_by": asked_by, "history": []}
    return Request(header, sections, {pointer(path): header.id for path, _ in walk(sections)})


def wish_of(row: kinds.Request) -> Enrol | Revoke | None:
    """What a row asks for, if that is exactly what an admin who signs it is shown."""
    with suppress(*_DAMAGE):
        header = Header.model_validate(row.header)
        kind = Enrol if header.name == NAMES[Enrol] else Revoke
        wish = kind.model_validate(row.change)
        placed = (header.name, header.thread, header.id) == (NAMES[kind], THREAD, row.request)
        if placed and request_for(header, wish).digest == row.digest:
            return wish
    return None


class _Answer(NamedTuple):
    opened: kinds.Request
    wish: Enrol | Revoke
    row: kinds.Receipt
    receipt: Signed
    now: str
    """The latest time of any row up to it, so that backdating gains nothing."""
    in_chain: bool

    @property
    def approves(self) -> bool:
        return self.receipt.statement.verdict == "approve"


class Roster:
    """`rows` are the thread's, in order, and `logged` the policies that they name."""

    def __init__(self, rows: Iterable[Row], logged: Mapping[str, Policy], log: str) -> None:
        self.log, self.logged, self._answers = log, logged, [*_answers(rows, log)]
        self.rejected = {one.opened.digest for one in self._answers if not one.approves}
        """The digests of the requests that have a no."""
        self._known: dict[tuple[Policy, ...], _People] = {}

    def under(self, policy: Policy, others: Sequence[Policy] = ()) -> Policy:
        """The policy with the changes that count under it. `others` are trusted beside it."""
        if not self._answers or (policy.rules and not policy.enrolment):
            return policy.as_written
        return self._people(policy, others).policy

    def fault(self, policy: Policy, wish: Enrol, asked: int) -> str | None:
        """Why signing this would not do what it says. `asked` is the `seq` of its request."""
        people = self._people(policy, ())
        return people.fault(policy.as_written, wish, asked) or people.outdated(wish, asked)

    def enrolled_keys(self, policy: Policy, person: str) -> set[str]:
        """Those of their approved enrolments, even those that only another policy counts."""
        return self._people(policy, ()).enrolled_keys(person)

    def _people(self, policy: Policy, others: Sequence[Policy]) -> _People:
        if (people := self._known.get(key := (policy, *others))) is None:
            people = _People(policy.as_written, others, self.rejected)
            for answer in self._answers:
                if answer.approves:
                    people.follow(answer, self.logged.get(str(answer.row.policy)))
            people.policy = people.policy.changed(people.changes)
            self._known[key] = people
        return people


def _answers(rows: Iterable[Row], log: str) -> Iterator[_Answer]:
    """A row that is damaged counts for nothing. Checking the thread names it."""
    asked: dict[tuple[str, str], tuple[kinds.Request, Enrol | Revoke, bool]] = {}
    now, previous, linked = "", None, True
    for row in rows:
        linked, previous = linked and not broken_link(row, previous, log, NEWEST_FORMAT), row
        with suppress(*_DAMAGE):
            if isinstance(row, kinds.Request | kinds.Receipt):
                now = max(now, row.time)
            if isinstance(row, kinds.Request) and row.header["log"] == log:
                if wish := wish_of(row):
                    in_chain = linked and row.header["head"] == row.prev
                    asked.setdefault((row.request, row.digest), (row, wish, in_chain))
            elif isinstance(row, kinds.Receipt):
                said = (receipt := guard.signed(row)).statement
                opened, wish, in_chain = asked[said.request, said.digest]
                yield _Answer(opened, wish, row, receipt, now, in_chain)


def _is_only_keys(policy: Policy) -> bool:
    return not (policy.rules or policy.enrolment)


class _People:
    """The approvers under one policy, as the answers so far leave them."""

    def __init__(self, policy: Policy, others: Sequence[Policy], rejected: set[str]) -> None:
        self.policy, self.changes, self._others = policy, list[Change](), others
        self._people = dict(policy.approvers)
        self._admins_keys = [policy, *(one for one in others if _is_only_keys(one))]
        self._owners: dict[bytes, tuple[str, str] | None] = {}
        """By a key's identity: its person and its line, or None if it is revoked."""
        self._rejected, self._answered, self._gone = rejected, set[str](), set[str]()
        self._left: dict[str, int] = {}
        self._keys: defaultdict[str, set[str]] = defaultdict(set)
        """Each person's enrolled keys. Their enrolled roles end with the last of these."""
        self._enrolled: dict[str, int] = {}
        """For each person, the last request that set their name and roles."""
        self._approved: dict[str, list[tuple[int, Enrol]]] = {}
        """For each person, every approved enrolment, void or not, after its row's number."""
        for person, approver in policy.approvers.items():
            for line in approver.all_keys:
                self._own(line, (person, line))
            for revoked in approver.revoked:
                self._own(revoked.key, None)

    def _own(self, line: str, owner: tuple[str, str] | None) -> None:
        with suppress(ValueError):
            self._owners.update(dict.fromkeys(identities(parse_key(line)), owner))

    def follow(self, answer: _Answer, then: Policy | None) -> None:
        opened, wish, row, *_ = answer
        filed = then and self._admin(answer, then, [then], ())
        terms = self._terms(wish, then)
        admin = terms and self._admin(answer, terms, self._admins_keys, self._others)
        change = Change(row.seq, row.time, opened.request, admin or filed or NO_ADMIN, {})
        if isinstance(wish, Revoke):
            enrolled = self.enrolled_keys(wish.approver) if wish.leaves else ()
            ends = frozenset([*wish.keys, *enrolled])
            self._add(change._replace(ends=ends), self._revoke(wish, row, ends))
            return
        if opened.digest in self._answered:
            return
        self._approved.setdefault(wish.approver, []).append((opened.seq, wish))
        if signed := admin and (filed or not then):  # Step 1.
            self._answered.add(opened.digest)
        stands = signed and answer.in_chain and opened.digest not in self._rejected
        if stands and terms and not self.fault(terms, wish, opened.seq):
            self._add(change, self._enrol(terms, wish, opened.seq))
        elif narrowed := self._narrow(wish.approver):
            self._add(change._replace(void=True), narrowed)

    def _add(self, change: Change, people: dict[str, Approver]) -> None:
        self._people.update(people)
        self.changes.append(change._replace(people=people))

    def _terms(self, wish: Enrol | Revoke, then: Policy | None) -> Policy | None:
        """The policy whose `[enrolment]` applies. A file of keys has none of its own.

        It takes the log's only if no file has rules, and not for anyone whom a file lists.
        """
        if self.policy.enrolment:
            return self.policy
        files = [self.policy, *self._others]
        unknown = all(_is_only_keys(one) and wish.approver not in one.approvers for one in files)
        return then if unknown else None

    def _admin(
        self, answer: _Answer, terms: Policy, keys: Sequence[Policy], others: Sequence[Policy]
    ) -> str | None:
        with suppress(EvidenceError):
            key = answer.receipt.check(terms)
            person = next(filter(None, (one.holder(key, answer.now) for one in keys)), None)
            entry = terms.approvers.get(person or "")
            is_admin = entry and terms.enrolment and {*entry.roles} & {*terms.enrolment.roles}
            revoked = any(one.as_written.has_revoked(key, answer.now) for one in others)
            if is_admin and key not in self._gone and not revoked:
                return person
        return None

    def fault(self, terms: Policy, wish: Enrol, asked: int) -> str | None:
        person, grants = wish.approver, terms.enrolment.grants if terms.enrolment else ()
        if asked < self._left.get(person, 0):  # Step 3.
            return f"{person} has left since this was asked for; ask again"
        for policy in (terms, self.policy):  # Step 4.
            listed = policy.approvers.get(person)
            if listed and not {*listed.roles} <= {*grants}:
                return f"{person} has a role that is not in grants, so their keys go in the policy"
        try:
            key = parse_key(wish.key)
        except ValueError as error:
            return str(error)
        own = person, key.line
        if key.line != wish.key:
            return "its key is not written as a policy has it"
        if any(self._owners.get(name, own) != own for name in identities(key)):  # Step 5.
            return "this key is revoked, or is someone else's; make a new one"
        return None

    def enrolled_keys(self, person: str) -> set[str]:
        return {wish.key for _, wish in self._approved.get(person, ())}

    def outdated(self, wish: Enrol, asked: int) -> str | None:
        """It would add its key, and leave the roles as a newer request has set them."""
        newer = (one for seq, one in self._approved.get(wish.approver, ()) if seq > asked)
        if any(one.roles != wish.roles for one in newer):
            return f"a newer request has given {wish.approver} other roles; ask again"
        return None

    def _enrol(self, terms: Policy, wish: Enrol, asked: int) -> dict[str, Approver]:
        assert terms.enrolment is not None
        person, key = wish.approver, parse_key(wish.key)
        listed = self.policy.approvers.get(person)
        old = self._people.get(person) or Approver(name=wish.name)
        is_passkey = isinstance(key, webauthn.Passkey)
        kind = "passkeys" if is_passkey else "keys"
        new: dict[str, Json] = {kind: tuple(sorted({*getattr(old, kind), key.line}))}
        # A signature that was held back must not bring back the roles of an older request.
        if asked > self._enrolled.get(person, 0) or not self._keys[person]:
            roles = self._left_of(person, {*wish.roles} & {*terms.enrolment.grants}, asked)
            new |= {"roles": roles, "name": listed.name if listed else wish.name}
            self._enrolled[person] = asked
        if is_passkey and not (self.policy.passkeys or self.policy.enrolment):
            self.policy = replace(self.policy, passkeys=terms.passkeys)
        self._own(key.line, (person, key.line))
        self._keys[person].add(key.line)
        return {person: old.model_copy(update=new)}

    def _narrow(self, person: str) -> dict[str, Approver]:
        if not self._keys[person]:
            return {}
        old = self._people[person]
        roles = self._left_of(person, {*old.roles}, self._enrolled[person])
        return {} if roles == old.roles else {person: old.model_copy(update={"roles": roles})}

    def _left_of(self, person: str, roles: set[str], asked: int) -> tuple[str, ...]:
        """Those of a request's roles that no newer one took away, and those in the file."""
        newer = (wish.roles for seq, wish in self._approved.get(person, ()) if seq > asked)
        listed = self.policy.approvers.get(person)
        return tuple(sorted(roles.intersection(*newer).union(listed.roles if listed else ())))

    def _revoke(self, wish: Revoke, row: kinds.Receipt, gone: Set[str]) -> dict[str, Approver]:
        changed = {}
        if wish.leaves:
            self._left[wish.approver] = row.seq
        for line in gone:
            self._own(line, None)
        self._gone |= gone
        for person, old in self._people.items():
            if lost := sorted(gone & {*old.all_keys}):
                new: dict[str, Json] = {
                    "keys": tuple(key for key in old.keys if key not in gone),
                    "passkeys": tuple(key for key in old.passkeys if key not in gone),
                    "revoked": (*old.revoked, *(Revoked(key=key, at=row.time) for key in lost)),
                }
                self._keys[person] -= gone
                if not self._keys[person]:
                    listed = self.policy.approvers.get(person)
                    new["roles"] = (
                        listed.roles if listed and (new["keys"] or new["passkeys"]) else ()
                    )
                changed[person] = old.model_copy(update=new)
        return changed
