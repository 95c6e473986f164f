"""One thread's record, to append to as a compromised application could, and to check both ways."""

import itertools
import json
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from langgraph_evidence import Ledger, Policy, sign
from langgraph_evidence.approval.case import Case
from langgraph_evidence.approval.request import Header, walk
from langgraph_evidence.export import checking
from langgraph_evidence.record.canonical import canonical, new_id, salted, timestamp
from langgraph_evidence.requests.fields import load_request
from tests.support.exports import Desk
from tests.support.graphs import drop_triggers


def from_now(**span):
    return timestamp(datetime.now(UTC) + timedelta(**span))


def quoted(text):
    return "NULL" if text is None else "'" + text.replace("'", "''") + "'"


class Verdicts(NamedTuple):
    """The reports of `Ledger.verify` and of the export's verifier."""

    database: object
    export: object

    def problems(self):
        """Each verifier's only problem, or None."""
        assert all(len(report.problems) <= 1 for report in self), self
        return [next((problem.message for problem in report.problems), None) for report in self]

    def findings(self):
        """What both find, in a record that has no problem."""
        assert self.problems() == [None, None], self.problems()
        assert self.database.findings == self.export.findings
        return [(finding.code, finding.request) for finding in self.export.findings]

    def noted(self, text):
        """Whether both have a note with this text."""
        [answer] = {any(text in note for note in report.notes) for report in self}
        return answer


class Record(Desk):
    """Thread "t" of a SQLite log. A row is about the last request, unless it is told otherwise."""

    def __init__(self, backend, keys, directory):
        super().__init__(backend, keys)
        self.directory, self._numbers = directory, itertools.count()
        drop_triggers(backend)

    def path(self):
        return self.directory / f"file-{next(self._numbers)}"

    def rows(self, kind=None):
        return [row for row in self.ledger.rows("t") if kind in (None, row.kind)]

    @property
    def last(self):
        return self.rows("request")[-1].request

    def value(self, body, salt=None):
        """Store this JSON text, and return the reference to it."""
        digest = salted(salt := salt or new_id(), body)
        self.backend.sql(
            f"INSERT INTO evidence_values VALUES ('t', '{digest}', '{salt}', {quoted(body)})"
        )
        return {"$ref": digest}

    def logged(self, policy=None):
        policy = Policy.from_text(policy) if policy else self.backend.policy
        line = f"'{policy.digest}', {quoted(policy.document)}"
        self.backend.sql(f"INSERT INTO evidence_policies VALUES ({line}) ON CONFLICT DO NOTHING")
        return policy.digest

    def append(self, kind, retype=str, **fields):
        """`retype` changes the row's text before it is stored."""
        head = self.rows()[-1]
        row = {key: head.fields[key] for key in ("v", "log", "thread")}
        row |= {"seq": head.seq + 1, "prev": head.hash, "time": timestamp(), "kind": kind} | fields
        body = retype(canonical({key: item for key, item in row.items() if item is not None}))
        texts = [*(row.get(key) for key in ("kind", "time", "node", "request")), body]
        line = f"'t', {row['seq']}, {', '.join(map(quoted, texts))}"
        self.backend.sql(f"INSERT INTO evidence_rows VALUES ({line})")
        return self

    def note(self, kind, under=None, **fields):
        """`under` is the text of the policy that the row names."""
        return self.append(kind, **{"request": self.last, "policy": self.logged(under)} | fields)

    def request(self, action, name="refund", *, rule=None, under=None, header=(), **changes):
        """A request as a gate writes it. `rule` can also be an action, for the rule of that."""
        if not any(self.ledger.rows("t")):
            self.put("t")
        policy, head = Policy.from_text(under) if under else self.backend.policy, self.rows()[-1]
        rule = policy.match(name, rule or action) if isinstance(rule or {}, dict) else rule
        sections = {"action": action, "context": None, "alternatives": []}
        sections |= {"asked_by": changes.pop("asked_by", []), "history": []}
        fields = [
            {"$personal" if policy.personal & {*path} else "$ref": digest}
            for path, leaf in changes.pop("leaves", list)(walk(sections))
            for digest in self.value(canonical([list(path), leaf])).values()
        ]
        request = changes.pop("request", None) or new_id()
        expires = rule.expires and from_now(seconds=rule.expires)
        facts = {"id": request, "log": head.fields["log"], "thread": "t", "head": head.hash}
        facts |= {"name": name, "rule": rule, "created": timestamp(), "expires": expires}
        made = Header(**facts | dict(header))
        row = {"request": request, "header": made.model_dump(mode="json"), "fields": fields}
        row |= {"digest": made.digest(digest for tag in fields for digest in tag.values())}
        row |= {"policy": self.logged(under), "key": new_id(), "run": "0" * 16, "nth": 0}
        row |= {"checkpoints": {"": "0"}, "task": "act:0", "place": "act"}
        return self.append("request", **row | changes)

    def signed(self, key, approver="finance-lead", verdict="approve", under=None, **changes):
        """A receipt row, whether or not a gate would have admitted it."""
        payload = self.ledger._session.read(self._payload(self.rows("request")[-1]))
        receipt = sign(payload, key, verdict=verdict, reason="Seen.")
        reason = self.value(json.dumps(receipt["reason"]["text"]), receipt["reason"]["salt"])
        parts = {part: receipt[part] for part in ("statement", "signature")}
        return self.note(
            "receipt", under, approver=approver, **parts | {"reason": reason} | changes
        )

    def approved(self, approver="finance-lead", under=None):
        return self.note("decision", under, verdict="approve", approvers=[approver])

    def _payload(self, opened):
        request = yield from load_request(self.ledger._session.cipher, Case.of([opened]))
        payload = {"type": "gated_approval", "request": request.document()}
        return payload | {"salts": dict(request.salts), "digest": request.digest}

    def find(self, start):
        """The digest of the one value whose body starts so."""
        query = f"SELECT digest FROM evidence_values WHERE instr(body, {quoted(start)}) = 1"
        [(digest,)] = self.backend.sql(query)
        return digest

    def erase(self, start, left=None, *, delete=True):
        """Erase that value, or the one with this digest. `left` is its remainder's JSON text."""
        digest = start if len(start) == 64 else self.find(start)
        if delete:
            self.backend.sql(f"DELETE FROM evidence_values WHERE digest = '{digest}'")
        values = [[digest, left and self.value(left)]]
        return self.append("erased", values=values, reason=self.value('"Asked."'), scope="text")

    def seal(self):
        self.ledger.seal(self.keys.stranger, path := self.path())
        return path

    def verdicts(self, *policies, seals=(), **exporting):
        """With the auditor's policies, as text. The derived tables are brought in line first."""
        files = [self.path() for _ in policies]
        for file, text in zip(files, policies, strict=True):
            file.write_text(text, encoding="utf-8")
        self.ledger.rebuild()
        self.ledger.export(out := self.path(), **exporting)
        self.folder = out
        database = Ledger.open(self.backend.db).verify(seal=seals, policies=files)
        return Verdicts(database, checking.check(out, files, seals, None, None))
