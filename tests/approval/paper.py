"""A request's rows, written directly and really signed, for tests of the guard without a graph."""

from dataclasses import replace
from functools import cache

from langgraph_evidence.approval import exact, guard, ruling
from langgraph_evidence.approval.approver import Approver, Change
from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.receipt import NAMESPACE, Receipt, SshSignature
from langgraph_evidence.approval.request import PAYLOAD_TYPE, Header, Request
from langgraph_evidence.record.canonical import ERASED, canonical, new_id
from langgraph_evidence.record.rows import Row
from langgraph_evidence.signing import sign, sign_bytes

LOG = "1" * 32


def at(minute):
    """Row n is written at minute n."""
    return f"2030-01-01T10:{minute:02}:00.000000Z"


NOW, EXPIRY, LATE = at(20), at(30), at(40)
_read = cache(Policy.from_text)


def policy_with(keys, *edits):
    """The usual policy, with each `(old, new)` of its text replaced."""
    text = keys.policy_text()
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    return _read(text)


def revoking_lead(keys, time):
    entry = f'revoked = [{{ key = "{keys.lead.public}", at = {time} }}]'
    return policy_with(keys, (f'keys = ["{keys.lead.public}", ', f"{entry}\nkeys = ["))


def with_temp(keys):
    """The stranger is enrolled for finance in row 2 of the approvers' thread, and gone in row 4."""
    temp = Approver(name="Temp", roles=("finance",), keys=(keys.stranger.public,))
    steps = {2: temp, 4: Approver(name="Temp")}
    changes = [Change(seq, at(0), "id", "admin", {"temp": one}) for seq, one in steps.items()]
    return policy_with(keys).changed(changes)


class Paper:
    """One request, which expires at `EXPIRY`. Each method that adds a row returns the paper.

    `edits` change its policy. `row` has more for its first row: fields, a `seq` or a `scope`.
    """

    def __init__(
        self, keys, amount=400, name="refund", *, asked_by=(), rule=None, edits=(), row=(), **more
    ):
        self.keys, self.policy, self.rows = keys, policy_with(keys, *edits), []
        row = {"checkpoints": {"": "first"}, **dict(row)}
        self.first, self.proposed = row.pop("seq", 1), None
        self.logged = {self.policy.digest: self.policy}
        action = {"amount": amount, **more}
        self.sections = {"action": action, "context": {"order": "A-1"}, "alternatives": []}
        header = Header(
            id=new_id(),
            log=LOG,
            thread="t",
            name=name,
            rule=rule or self.policy.match(name, action),
            created=at(0),
            expires=EXPIRY,
            head="0" * 64,
            scope=row.pop("scope", None),
        )
        shown, marks = exact.without_types(self.sections)
        self.request = Request.new(header, {**shown, "asked_by": list(asked_by), "history": []})
        self.add(
            "request",
            header=header.model_dump(mode="json"),
            digest=self.request.digest,
            fields=self._fields(),
            marks=marks,
            task="refund:1",
            key="k",
            place="here",
            run="own",
            **row,
        )

    def _fields(self):
        return [{"$value": leaf.digest} for leaf in self.request.leaves]

    def add(self, kind, **fields):
        seq = len(self.rows) + self.first
        row = {"v": 1, "kind": kind, "time": at(seq), "policy": self.policy.digest, **fields}
        self.rows.append(Row("t", seq, canonical(row)))
        return self

    def receipt(self, key="lead", verdict="approve", request=None, clock=None):
        """`clock` is the time by the signer's own clock."""
        request = request or self.request
        payload = {"type": PAYLOAD_TYPE, "request": request.document(), "salts": request.salts}
        key = getattr(self.keys, key)
        receipt = Receipt.parse(sign(payload, key, verdict=verdict, reason="So."))
        if clock is None:
            return receipt
        said = receipt.statement.model_copy(update={"time": clock})
        signature = SshSignature(armored=sign_bytes(said.text.encode(), key, NAMESPACE))
        return receipt.model_copy(update={"statement": said, "signature": signature})

    def file(self, receipt, **fields):
        parts = receipt.model_dump(mode="json", include={"statement", "signature"})
        return self.add("receipt", **{"approver": "finance-lead"} | parts | fields)

    def signed(self, key="lead", verdict="approve", clock=None, **fields):
        approver = self.policy.holder(getattr(self.keys, key).public)
        return self.file(self.receipt(key, verdict, clock=clock), **{"approver": approver} | fields)

    def corrected(self, action, key="lead", also=None, **fields):
        """Files a correction, allowed or not. `also` names the rule that it says it needs too."""
        old, self.proposed = self.request, self.proposed or self.request
        sections = {**old.sections, "action": {**old.sections["action"], **action}}
        self.request = Request.new(old.header.model_copy(update={"corrects": old.digest}), sections)
        rules = {rule.name: rule.as_match().model_dump(mode="json") for rule in self.policy.rules}
        row = {"fields": self._fields(), "also": rules.get(also, also)}
        return self.signed(key, **row | fields)

    def passed(self, ended=None, **result):
        self.add("pass")
        attempt = len(self.case.passes)
        if result:
            self.add("result", attempt=attempt, **result)
        return self.add("outcome", attempt=attempt, ended=ended) if ended else self

    def erase(self, field):
        """As a reader gets the request afterwards."""
        sections = self.request.sections
        sections = {**sections, "action": {**sections["action"], field: ERASED}}
        salts = {path: salt for path, salt in self.request.salts.items() if field not in path}
        self.request = Request(self.request.header, sections, salts)
        return self

    @property
    def case(self):
        return Case.of(self.rows)

    @property
    def facts(self):
        needed = guard.policies_needed(self.case) & self.logged.keys()
        facts = guard.Facts(self.case, self.request, {name: self.logged[name] for name in needed})
        return replace(facts, before_correction=self.proposed) if self.proposed else facts

    def ask(self, action=None, **changes):
        """The call that opened the request, with these fields of its action changed."""
        sections = {**self.sections, "action": {**self.sections["action"], **(action or {})}}
        return replace(ruling.Ask(LOG, "t", self.request.header.name, sections, NOW), **changes)
