"""A forger's tools. The forger owns the database and has every key but the sealing key.

A careful forger hashes the chain anew, rebuilds the index and LangGraph's tables, and removes the
log's copy of the seal. A careless one changes the one thing. Each method returns the forger.
"""

import json
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from langgraph_evidence import EvidenceError, Ledger, Policy
from langgraph_evidence.approval.receipt import NAMESPACE, Reason, Statement
from langgraph_evidence.approval.request import Header, Request
from langgraph_evidence.record.canonical import canonical, new_id, salted, sha256, timestamp
from langgraph_evidence.signing import sign_bytes
from tests.forgeries.honest import ASKER, EMAIL

LIE, FALSE_AMOUNT = "I saw the goods myself", 61.75
"""What a forger puts in the place of sealed content. No hash or time contains either."""


_OF_A_THREAD = ("evidence_values", "evidence_requests", "checkpoint", "writes")


def days(number):
    return timestamp(datetime.now(UTC) + timedelta(days=number))


class Forger:
    def __init__(self, stage, careful=True):
        self.stage, self.keys, self.careful = stage, stage.keys, careful
        self.policy = stage.policy
        self.bodies = self._bodies("t")
        self._before = list(self.bodies)

    def _bodies(self, thread):
        query = "SELECT body FROM evidence_rows WHERE thread_id = ? ORDER BY seq"
        return [body for (body,) in self.stage.sql(query, thread)]

    def sql(self, statement, *parameters):
        self.stage.sql(statement, *parameters)
        return self

    def set(self, column, value, where="TRUE"):
        """`column` is `table.name`, and `value` is SQL."""
        table, name = column.split(".")
        return self.sql(f"UPDATE {table} SET {name} = {value} WHERE {where}")

    def finish(self):
        """Write the rows, and cover the tracks."""
        if self.bodies == self._before:
            return
        self.sql("DELETE FROM evidence_rows WHERE thread_id = 't'")
        for body in self.bodies:
            columns = map(json.loads(body).get, ("seq", "kind", "time", "node", "request"))
            self.sql("INSERT INTO evidence_rows VALUES ('t', ?, ?, ?, ?, ?, ?)", *columns, body)
        if self.careful:
            self.sql("DELETE FROM evidence_seals")
            with suppress(EvidenceError):
                Ledger.open(self.stage.db).rebuild()

    # Rows. Where a thread has several of a kind, `nth` chooses: by default the last.

    def _place(self, kind, nth=-1):
        return [n for n, body in enumerate(self.bodies) if json.loads(body)["kind"] == kind][nth]

    def row(self, kind, nth=-1):
        return json.loads(self.bodies[self._place(kind, nth)])

    def _put(self, place, row):
        present = {key: value for key, value in row.items() if value is not None}
        self.bodies[place : place + 1] = [canonical(present)]
        return self._rechain(place + 1)

    def _rechain(self, start):
        if not self.careful or start == len(self.bodies):
            return self
        row = json.loads(self.bodies[start])
        row.update(seq=start + 1, prev=sha256(self.bodies[start - 1]) if start else "0" * 64)
        if row["kind"] == "request":
            row["header"]["head"] = row["prev"]
            row["digest"] = _digest(row)
        return self._put(start, row)

    def append(self, kind, **fields):
        last = json.loads(self.bodies[-1])
        place = {"thread": "t", "seq": last["seq"] + 1, "prev": sha256(self.bodies[-1])}
        row = {"v": 1, "log": last["log"], **place, "time": timestamp(), "kind": kind}
        return self._put(len(self.bodies), row | fields)

    def note(self, kind, **fields):
        """Append a row about the last request."""
        about = {key: self.row("request")[key] for key in ("request", "node", "run")}
        if kind in ("receipt", "decision", "pass"):
            about["policy"] = self.policy.digest
        return self.append(kind, **about | fields)

    def repeat(self, of, nth=-1, **changes):
        """Append a copy of a row."""
        return self.append(**_content(self.row(of, nth)) | changes)

    def change(self, of, nth=-1, **changes):
        return self._put(self._place(of, nth), self.row(of, nth) | changes)

    def retype(self, kind, old, new):
        """Change a row as text."""
        place = self._place(kind)
        assert old in self.bodies[place]
        self.bodies[place] = self.bodies[place].replace(old, new, 1)
        return self._rechain(place + 1)

    def drop(self, *kinds, nth=-1):
        for kind in kinds:
            del self.bodies[(place := self._place(kind, nth))]
            self._rechain(place)
        return self

    def cut(self, kind):
        """Drop a row and all that follow it."""
        del self.bodies[self._place(kind) :]
        return self

    def archive(self, **changes):
        """Append an `archived` row, for which there is no folder."""
        times = {"first": self.row("run", 0)["time"], "last": json.loads(self.bodies[-1])["time"]}
        self.set("evidence_meta.format", 2)
        return self.append("archived", v=2, archive="0" * 64, **{"passes": []} | times | changes)

    def destroy(self, *spared):
        """Remove all of the thread but its last row and these tables."""
        del self.bodies[:-1]
        for table in self.stage.tables:
            if table not in spared and table.startswith(_OF_A_THREAD):
                self.sql(f"DELETE FROM {table} WHERE thread_id = 't'")
        return self

    def vanish(self, thread):
        """Remove every trace of a thread."""
        shared = {f"evidence_{name}" for name in ("meta", "policies", "measures", "totals")}
        for table in set(self.stage.tables) - shared:
            only = "TRUE" if table == "evidence_seals" else f"thread_id = '{thread}'"
            self.sql(f"DELETE FROM {table} WHERE {only}")
        return self

    # Requests and receipts.

    def under(self, old, new):
        """Log a policy with this change, and write the next rows under it."""
        assert old in self.stage.policy_text
        self.policy = Policy.from_text(self.stage.policy_text.replace(old, new, 1))
        insert = "INSERT INTO evidence_policies VALUES (?, ?)"
        return self.sql(insert, self.policy.digest, self.policy.document)

    def request(self, amount=4000, *, rule_for=None, asker=ASKER, header=(), **changes):
        """Append a request where the last one stands, under the rule for `rule_for` or its own."""
        action, row = {"amount": amount, "email": EMAIL}, _content(self.row("request"))
        rule = self.policy.match("refund", action | {"amount": rule_for or amount})
        id = changes.get("request", new_id())
        new = {"id": id, "rule": rule, "head": sha256(self.bodies[-1]), "created": timestamp()}
        sections = {"context": None, "alternatives": [], "asked_by": [asker], "history": []}
        made = Request.new(
            Header(**row["header"] | new | dict(header)), {"action": action, **sections}
        )
        row["fields"] = [
            {"$personal" if "email" in leaf.path else "$ref": self._store(leaf.body, leaf.salt)}
            for leaf in made.leaves
        ]
        row.update(request=id, header=made.header.model_dump(mode="json"), digest=made.digest)
        return self.append(**row | {"policy": self.policy.digest, "key": new_id()} | changes)

    def field(self, key, value):
        """Give the last request's action a field. The amount, which stands first, is replaced."""
        fields = self.row("request")["fields"]
        fields[: key == "amount"] = [self.value([["action", key], value])]
        return self.change("request", fields=fields)

    def terms(self, **changes):
        """Change the last request's rule, and its digest to fit. `None` drops a setting."""
        header = self.row("request")["header"]
        return self.change("request", header=header | {"rule": self.rule(**changes)}).redigest()

    def rule(self, amount=None, **changes):
        """The last request's rule, or the policy's for this amount, with changes."""
        rule = self.row("request")["header"]["rule"]
        if amount:
            rule = self.policy.match("refund", {"amount": amount, "email": EMAIL})
            rule = rule.model_dump(mode="json")
        return {k: v for k, v in (rule | changes).items() if v is not None or k not in changes}

    def redigest(self):
        return self.change("request", digest=_digest(self.row("request")))

    def receipt(self, key, approver, verdict="approve", signs=(), purpose=NAMESPACE, **fields):
        """Append a true signature of the last request, or of what `signs` puts in its place."""
        request, reason = self.row("request"), Reason.new("Fine by me.")
        said = {"request": request["request"], "digest": request["digest"], "verdict": verdict}
        said |= {"time": fields.get("time", timestamp()), "reason": reason.digest}
        statement = Statement(**said | dict(signs))
        armored = sign_bytes(statement.text.encode(), key, purpose)
        return self.note(
            "receipt",
            approver=approver,
            statement=statement.model_dump(),
            signature={"format": "sshsig", "armored": armored},
            reason={"$ref": self._store(canonical(reason.text), reason.salt)},
            **fields,
        )

    def fields_with(self, name, value):
        """The last request's fields, with another amount or email."""
        fields, tag = self.row("request")["fields"], "$personal" if name == "email" else "$ref"
        fields[name == "email"] = {tag: self.value([["action", name], value])["$ref"]}
        return fields

    def correct(self, value, name="amount", by=None, **more):
        """Append a true signature of the last request with one field corrected."""
        row, fields = self.row("request"), self.fields_with(name, value)
        header = row["header"] | {"corrects": row["digest"]}
        signs = {"digest": _digest({"header": header, "fields": fields})}
        by = by or (self.keys.lead, "finance-lead")
        return self.upgraded().receipt(*by, signs=signs, **{"fields": fields} | more)

    def totals(self, total):
        """What a pass records of the limit on small refunds."""
        return {"small-refund": self.value([str(total)])}

    def upgraded(self):
        return self.set("evidence_meta.format", 2)

    def cancel(self):
        fields = {"actor": self.value("clerk"), "reason": self.value("Not needed.")}
        return self.upgraded().note("cancelled", v=2, **fields)

    def notify(self):
        told = {"event": new_id(), "type": "waiting", "role": "finance", "destination": "webhook"}
        return self.upgraded().note("notified", v=2, **told)

    def escalated(self, after):
        """Append a request under a policy that escalates to support after so long."""
        more = f'escalate = {{ after = "{after}", roles = ["support"] }}'
        self.upgraded().under('name = "large-refund"', f'name = "large-refund"\n{more}')
        return self.note("withdrawn").request()

    def decide(self, *approvers, verdict="approve", **fields):
        return self.note("decision", verdict=verdict, approvers=list(approvers), **fields)

    def pay(self, attempt=1, **fields):
        """Append a pass and its result."""
        self.note("pass", attempt=attempt, **fields)
        return self.note("result", attempt=attempt, returned=self.value("Paid."), **fields)

    def displace(self):
        """Put the first request where the last one stands."""
        first, last = self.row("request", 0)["request"], self.row("request")
        self.note("withdrawn", why="new input")
        self.note("carried", request=first, ns="", checkpoint=last["checkpoints"][""])
        return self.note("bound", request=first, task=last["task"], checkpoints=last["checkpoints"])

    def borrow(self, *kinds, **changes):
        """Append these rows of the thread "other", and bring its values along."""
        self.sql(
            "INSERT INTO evidence_values SELECT 't', digest, salt, body FROM evidence_values "
            "WHERE thread_id = 'other' ON CONFLICT DO NOTHING"
        )
        for row in map(json.loads, self._bodies("other")):
            if row["kind"] in kinds:
                self.append(**_content(row) | changes)
        return self

    # Values. They are chosen by a text that they hold.

    def _store(self, body, salt=None):
        digest = salted(salt := salt or new_id(), body)
        self.sql("INSERT INTO evidence_values VALUES ('t', ?, ?, ?)", digest, salt, body)
        return digest

    def _holding(self, text):
        every = self.stage.sql("SELECT digest, body FROM evidence_values WHERE thread_id = 't'")
        found = {digest: body for digest, body in every if text in body}
        assert found, f"no value holds {text}"
        return found

    def value(self, content):
        """Store a value, and return the reference to it."""
        return self.raw_value(json.dumps(content, separators=(",", ":")))

    def raw_value(self, body):
        return {"$ref": self._store(body)}

    def altered(self, reference, old, new):
        """The reference to a copy of a value, in which `new` stands for `old` at any depth."""
        every = self._holding("")

        def copy(digest):
            body = every[digest].replace(old, new)
            for inner in [inner for inner in every if inner in body]:
                body = body.replace(inner, copy(inner))
            return digest if body == every[digest] else self._store(body)

        digest = copy(reference["$ref"])
        assert digest != reference["$ref"], f"the value does not hold {old}"
        return {"$ref": digest}

    def overwrite(self, text, new):
        """Change values where they stand, under their old digests."""
        for digest, body in self._holding(text).items():
            update = "UPDATE evidence_values SET body = ? WHERE digest = ?"
            self.sql(update, body.replace(text, new), digest)
        return self

    def remove(self, text):
        for digest in self._holding(text):
            self.sql("DELETE FROM evidence_values WHERE digest = ?", digest)
        return self

    def erase(self, text, *, leaving=None, reading=None, delete=True):
        """Append an erasure that leaves the body `leaving`, or `reading` in the place of `text`."""
        found = self._holding(text)
        if delete:
            self.remove(text)
        pairs = []
        for digest, body in sorted(found.items()):
            left = leaving if reading is None else body.replace(text, reading)
            pairs.append([digest, left and self.raw_value(left)])
        return self.append("erased", scope="text", values=pairs, reason=self.value("Asked to."))


def _content(row):
    """A row without its place in a chain."""
    return {key: row[key] for key in row if key not in ("thread", "seq", "prev", "time")}


def _digest(request):
    fields = sorted(digest for tag in request["fields"] for digest in tag.values())
    return sha256(canonical(request["header"] | {"fields": fields}))
