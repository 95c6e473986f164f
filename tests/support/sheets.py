"""One thread, written row by row in memory and really signed, to put before both verifiers.

It takes no graph and no database, so a case costs milliseconds. Row n is written at minute n.
"""

import json
import tomllib
from collections import Counter
from functools import cache
from typing import NamedTuple

from langgraph_evidence import EvidenceError, Policy
from langgraph_evidence.approval.receipt import NAMESPACE
from langgraph_evidence.approval.request import Header, walk
from langgraph_evidence.record.canonical import canonical, new_id, salted, sha256
from langgraph_evidence.record.decode import references
from langgraph_evidence.record.rows import Row
from langgraph_evidence.signing import sign_bytes
from langgraph_evidence.store.read import Values
from langgraph_evidence.verify import standalone as verifier
from langgraph_evidence.verify.approvals import Approvals
from langgraph_evidence.verify.limits import Recount
from langgraph_evidence.verify.order import OrderCheck
from langgraph_evidence.verify.policies import Policies
from tests.support.exports import resum

LOG, GONE = "1" * 32, object()
PEOPLE = {"deputy": "finance-deputy", "support": "support-lead"}
_policy = cache(Policy.from_text)


def at(minute):
    return f"2030-01-01T10:{minute:02}:00.000000Z"


class Said(NamedTuple):
    problems: list
    """The row's seq and the message of each."""
    findings: list
    counts: Counter
    unevaluated: list


class Sheet:
    """A row is about the last request. Each method that changes the sheet returns it."""

    def __init__(self, keys):
        self.keys, self.rows, self.requests, self.policies = keys, [], [], {}
        self.values, self.stand_ins = Values(), {}
        self.under()

    def text(self, *edits):
        """The usual policy, with each `(old, new)` replaced. A text alone gives other rules."""
        rules = [edit for edit in edits if isinstance(edit, str)]
        text = self.keys.policy_text(*rules)
        for old, new in (edit for edit in edits if edit not in rules):
            old, new = (self._with_keys(each) for each in (old, new))
            assert old in text
            text = text.replace(old, new)
        return text

    def _with_keys(self, text):
        for name, key in vars(self.keys).items():
            text = text.replace(f"<{name}>", key.public)
        return text

    def under(self, *edits):
        """The next rows name this policy."""
        self.policy = _policy(self.text(*edits))
        self.policies[self.policy.digest] = self.policy
        return self

    def value(self, content):
        digest = salted(salt := new_id(), body := canonical(content))
        self.values.salts[digest], self.values.bodies[digest] = salt, body
        return {"$ref": digest}

    @property
    def head(self):
        return self.rows[-1].hash if self.rows else "0" * 64

    def add(self, kind, **fields):
        seq = len(self.rows) + 1
        row = {"v": 1, "log": LOG, "thread": "t", "seq": seq, "prev": self.head, "time": at(seq)}
        self.rows.append(Row("t", seq, canonical(row | {"kind": kind} | fields)))
        return self

    def note(self, kind, **fields):
        about = {"request": self.requests[-1]["request"], "policy": self.policy.digest}
        return self.add(kind, **about | fields)

    def ask(self, amount=400, name="refund", *, rule=None, by=(), more=(), header=(), **changes):
        """`rule` is an amount, for the rule of that, or a `Match`. `replaces` is an index."""
        action, id = {"amount": amount, **dict(more)}, f"{len(self.requests):032}"
        if rule is None or isinstance(rule, int):
            rule = self.policy.match(name, action | {"amount": rule or amount})
        sections = {"action": action, "context": changes.pop("context", None), "alternatives": []}
        sections |= {"asked_by": list(by), "history": changes.pop("history", [])}
        personal = self.policy.personal | {*changes.pop("personal", ())}
        fields = [
            {"$personal" if personal & {*path} else "$ref": self.value([list(path), leaf])["$ref"]}
            for path, leaf in walk(sections)
        ]
        facts = {"id": id, "log": LOG, "thread": "t", "head": self.head, "name": name, "rule": rule}
        created = changes.get("time", at(len(self.rows) + 1))
        expires = rule.expires and verifier.later(created, rule.expires)
        made = Header(**facts | {"created": created, "expires": expires} | dict(header))
        row = {"request": id, "header": made.model_dump(mode="json"), "fields": fields}
        row |= {"digest": made.digest(digest for tag in fields for digest in tag.values())}
        row |= {"run": "r", "checkpoints": {"": "c"}, "task": "act:0", "place": "act", "key": id}
        if "replaces" in changes:
            changes["replaces"] = f"{changes['replaces']:032}"
        self.requests.append(row | changes)
        return self.note("request", **row | changes)

    def sign(self, key="lead", verdict="approve", says=(), **changes):
        request, reason = self.requests[-1], self.value("Seen.")
        said = {"v": 1, "request": request["request"], "digest": request["digest"], "time": at(0)}
        said |= {"verdict": verdict, "reason": reason["$ref"]} | dict(says)
        row = {"approver": PEOPLE.get(key, "finance-lead"), "statement": said, "reason": reason}
        if isinstance(key, str):
            armored = sign_bytes(canonical(said).encode(), getattr(self.keys, key), NAMESPACE)
            row["signature"] = {"format": "sshsig", "armored": armored}
        else:
            row["signature"] = key.signature(canonical(said).encode())
        return self.note("receipt", **row | changes)

    def no(self, key="lead"):
        return self.sign(key, "reject")

    def decide(self, *keys, verdict="approve"):
        approvers = [PEOPLE.get(key, "finance-lead") for key in keys]
        return self.note("decision", verdict=verdict, approvers=approvers)

    def passes(self, attempt=1, **fields):
        return self.note("pass", attempt=attempt, **fields)

    def stop(self, verdict="reject"):
        return self.note("stopped", verdict=verdict)

    def _field(self, key):
        """The last request's first field that is still there and has this key in its path."""
        for digest in references(canonical(self.requests[-1]["fields"])):
            path, _ = json.loads(self.values.bodies.get(digest, "[[],0]"))
            if key in path and digest not in self.stand_ins:
                return digest, path
        raise KeyError(key)

    def erase(self, key, leaf="[erased]", path=None):
        digest, own = self._field(key)
        return self._erase({digest: None if leaf is GONE else self.value([path or own, leaf])})

    def erase_all(self):
        return self._erase(dict.fromkeys(self.values.bodies))

    def _erase(self, remainders):
        for digest, left in remainders.items():
            del self.values.bodies[digest]
            self.values.erased[digest] = left and left["$ref"]
        return self.add("erased", values=[*map(list, remainders.items())])

    def withhold(self, key, leaf="[withheld]"):
        digest, path = self._field(key)
        self.stand_ins[digest] = canonical([path, leaf])
        return self

    def thread(self):
        """As the export's verifier reads it."""
        thread = verifier.Thread(self.values.bodies | self.stand_ins, {*self.stand_ins})
        for row in self.rows:
            thread.add(json.loads(row.body))
        return thread

    def decisions(self, **options):
        thread, policies = self.thread(), self.policies.items()
        logged = {name: verifier.usable(json.loads(each.document)) for name, each in policies}
        cases = thread.cases.values()
        return [thread.decision(rows, logged[rows[0]["policy"]], **options) for rows in cases]

    def _value_line(self, digest):
        start, body = f'{{"thread":"t","digest":"{digest}",', self.stand_ins.get(digest)
        if body is None:
            salt, body = self.values.salts[digest], self.values.bodies[digest]
            return f'{start}"salt":"{salt}","body":{body}}}'
        check = sha256(f"{digest}personal{body}")
        return f'{start}"withheld":"personal","check":"{check}","body":{body}}}'

    def export(self, folder):
        try:
            decisions, files = self.decisions(), dict(self.thread().files())
        except (verifier.Fault, *verifier.MALFORMED):
            decisions, files = [], {}
        texts = {
            "rows": [row.body for row in self.rows],
            "values": [*map(self._value_line, sorted(self.values.bodies))],
            "decisions": [*map(verifier.dump, decisions)],
        }
        entry = {"n": 1, "thread": "t", "hash": self.head} | {k: len(v) for k, v in texts.items()}
        texts["threads"] = [canonical(entry | {"check": sha256(canonical(entry))})]
        texts["policies"] = [policy.document for policy in self.policies.values()]
        manifest = {"v": 1, "log": LOG, "time": at(59), "threads": 1, "policies": [*self.policies]}
        manifest |= dict.fromkeys(("chosen", "since", "until")) | {"redacted": bool(self.stand_ins)}
        content = dict.fromkeys(verifier.FILES, "") | {"manifest.json": canonical(manifest)}
        content |= {f"{k}.jsonl": "".join(f"{line}\n" for line in v) for k, v in texts.items()}
        (folder / "signatures").mkdir(exist_ok=True)
        for name, text in content.items():
            (folder / name).write_bytes(text.encode())
        for name, data in files.items():
            (folder / "signatures" / name).write_bytes(data)
        resum(folder)
        return folder

    def by_export(self, folder, *yours):
        """Each of `yours` is the edits that give one of the auditor's policies."""
        keys = [verifier.usable(tomllib.loads(self.text(*edits))) for edits in yours]
        done = verifier.Check(self.export(folder), keys, (), None)
        problems = [problem[1:] for problem in done.problems]
        return Said(problems, [*done.audit.findings], +done.counts, done.audit.unevaluated)

    def by_package(self, *yours):
        order, latest, counts, problems = OrderCheck(), {}, Counter(), []
        for row in self.rows:
            order.check(row, references(row.body))
            latest[row] = order.now
        trusted = [_policy(self.text(*edits)) for edits in yours]
        done = Approvals(
            self.values, order, Policies(self.policies, trusted, ()), counts, Recount()
        )
        try:
            for row in (row for row in self.rows if row.request):
                done.check(row, latest[row])
        except EvidenceError as error:
            problems.append((row.seq, str(error)))
        findings = [tuple(vars(each).values()) for each in dict.fromkeys(done.findings)]
        return Said(problems, findings, +counts, done.unevaluated)
