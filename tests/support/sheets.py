"""A log, written row by row in memory and really signed, to put before both verifiers.

It takes no graph and no database, so a case costs milliseconds. Row n is written at minute n,
unless the sheet is told to `wait`.
"""

import json
import re
import tomllib
from collections import Counter
from functools import cache
from typing import NamedTuple
from unittest.mock import patch

from langgraph_evidence import Policy
from langgraph_evidence.approval.receipt import NAMESPACE
from langgraph_evidence.approval.request import Header, walk
from langgraph_evidence.approval.roster import THREAD, Roster
from langgraph_evidence.record import seal as sealing
from langgraph_evidence.record.canonical import canonical, new_id, salted, sha256
from langgraph_evidence.record.decode import references
from langgraph_evidence.record.rows import Row
from langgraph_evidence.signing import sign_bytes
from langgraph_evidence.store.read import Values
from langgraph_evidence.verify import archived, limits
from langgraph_evidence.verify import standalone as verifier
from langgraph_evidence.verify.approvals import Approvals
from langgraph_evidence.verify.one_thread import blaming
from langgraph_evidence.verify.order import OrderCheck
from langgraph_evidence.verify.policies import Policies
from langgraph_evidence.verify.report import Broken, Problem, Report
from langgraph_evidence.verify.seal_file import SealFile
from tests.support.exports import resum

LOG, GONE = "1" * 32, object()
PEOPLE = {"deputy": "finance-deputy", "support": "support-lead"}
_policy = cache(Policy.from_text)


def at(minute):
    return f"2030-01-01T10:{minute:02}:00.000000Z"


def rule(band, terms="", name="mine", action="*"):
    return f'[[rules]]\nname = "{name}"\naction = "{action}"\nband = "{band}"\n{terms}\n'


class Said(NamedTuple):
    problems: list
    """The row's seq and the message of each."""
    findings: list
    counts: Counter
    unevaluated: list


class Sheet:
    """One thread. A row is about the last request. A method that changes the sheet returns it."""

    def __init__(self, keys, name="t"):
        self.name, self.lag, self.first_id = name, 0, 0
        self.others, self.seals, self.manifest, self.moved = [], [], {}, {}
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

    def beside(self, name, write):
        """Another thread of the log, which `write` fills."""
        self.others.append(other := Sheet(self.keys, name))
        other.policies, other.policy = self.policies, self.policy
        other.first_id = 100 * len(self.others)
        write(other)
        return self

    @property
    def threads(self):
        return sorted((each for each in (self, *self.others) if each.rows), key=lambda s: s.name)

    def wait(self, minute):
        """The next row is written then, and those after it a minute apart."""
        self.lag = minute - len(self.rows) - 1
        return self

    def back(self, index):
        """The next rows are about this request."""
        self.requests.append(self.requests.pop(index))
        return self

    def named(self, name):
        [found] = (each for each in self.policy.all_rules if each.name == name)
        return self.policy.in_force(found.as_match())

    def value(self, content, salt=None):
        digest = salted(salt := salt or new_id(), body := canonical(content))
        self.values.salts[digest], self.values.bodies[digest] = salt, body
        return {"$ref": digest}

    @property
    def head(self):
        return self.rows[-1].hash if self.rows else "0" * 64

    def add(self, kind, **fields):
        seq = len(self.rows) + 1
        row = {"v": 1, "log": LOG, "thread": self.name, "seq": seq, "prev": self.head}
        row |= {"time": at(seq + self.lag), "kind": kind} | fields
        self.rows.append(Row(self.name, row["seq"], canonical(row)))
        return self

    def note(self, kind, **fields):
        about = {"request": self.requests[-1]["request"], "policy": self.policy.digest}
        return self.add(kind, **about | fields)

    def ask(self, amount=400, name="refund", *, rule=None, by=(), more=(), header=(), **changes):
        """`rule` is a name, a `Match`, or an amount for its rule. `replaces` is an index."""
        action = changes.pop("action", changes.get("change", {"amount": amount, **dict(more)}))
        id = f"{self.first_id + len(self.requests):032}"
        if isinstance(rule, str):
            rule = self.named(rule)
        elif rule is None or isinstance(rule, int):
            rule = self.policy.match(name, action | {"amount": rule or amount})
        sections = {"action": action, "context": changes.pop("context", None), "alternatives": []}
        sections |= {"asked_by": list(by), "history": changes.pop("history", [])}
        personal = self.policy.personal | {*changes.pop("personal", ())}
        leaves, salt = dict(walk(sections)), "change" in changes and id
        fields = [self._tag(path, leaf, personal, salt) for path, leaf in leaves.items()]
        facts = {"id": id, "log": LOG, "thread": self.name, "head": self.head}
        facts |= {"name": name, "rule": rule}
        created = changes.get("time", at(len(self.rows) + 1 + self.lag))
        expires = rule.expires and verifier.later(created, rule.expires)
        made = Header(**facts | {"created": created, "expires": expires} | dict(header))
        row = {"request": id, "header": made.model_dump(mode="json"), "fields": fields}
        row |= {"digest": made.digest(digest for tag in fields for digest in tag.values())}
        row |= {"run": "r", "checkpoints": {"": "c"}, "task": "act:0", "place": "act", "key": id}
        if "replaces" in changes:
            changes["replaces"] = f"{changes['replaces']:032}"
        self.requests.append(row | changes | {"paths": [*leaves]})
        return self.note("request", **row | changes)

    def _tag(self, path, leaf, personal, salt=None):
        digest = self.value([list(path), leaf], salt)["$ref"]
        return {"$personal" if {*personal} & {*path} else "$ref": digest}

    def correct(self, leaves, key="lead", *, path=None, personal=None, more=(), **changes):
        """`leaves` are by the last key of their path. `also` can be the name of a rule."""
        request = self.requests[-1]
        personal = self.policy.personal if personal is None else personal
        fields = [
            self._tag(path or own, leaves[own[-1]], personal) if own[-1] in leaves else tag
            for own, tag in zip(request["paths"], request["fields"], strict=True)
        ] + [self.value(each) for each in more]
        header = Header(**request["header"], corrects=request["digest"])
        request |= {"fields": fields, "digest": header.digest(references(canonical(fields)))}
        if isinstance(changes.get("also"), str):
            changes["also"] = self.named(changes["also"]).model_dump(mode="json")
        return self.sign(key, fields=fields, **changes)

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

    def lose(self, reference):
        return self._erase({reference["$ref"]: None})

    def _erase(self, remainders):
        for digest, left in remainders.items():
            del self.values.bodies[digest]
            self.values.erased[digest] = left and left["$ref"]
        return self.add("erased", values=[*map(list, remainders.items())])

    def withhold(self, key, leaf="[withheld]"):
        digest, path = self._field(key)
        self.stand_ins[digest] = canonical([path, leaf])
        return self

    def seal(self, minute, shown=None):
        """The auditor holds a seal of the rows so far, or its part for the threads `shown`."""
        heads = ((each.rows[-1], each.name) for each in self.threads)
        leaves = [
            canonical({"thread": name, "seq": row.seq, "hash": row.hash, "time": row.time})
            for row, name in heads
        ]
        before = self.seals[-1][0] if self.seals else None
        text = sealing.statement(LOG, len(self.seals) + 1, at(minute), leaves, before)
        first = sealing.Seal(text, sign_bytes(text.encode(), self.keys.lead, sealing.NAMESPACE))
        self.seals.append((first, leaves if shown is None else [*sealing.proofs(leaves, shown)]))
        return self

    def archive(self, *passes, **changes):
        """One row takes the place of all. `passes` are each a gate's name and a minute."""
        row = {"v": 2, "archive": "a" * 64, "first": at(1), "last": at(1), "seq": 2}
        row |= {"passes": [[name, at(minute)] for name, minute in passes]}
        self.add("archived", **row | {"seq": max(len(self.rows), 1) + 1} | changes)
        del self.rows[:-1]
        return self

    def declare(self, **manifest):
        self.manifest = manifest
        return self

    def thread(self):
        """As the export's verifier reads it."""
        thread = verifier.Thread(self.values.bodies | self.stand_ins, {*self.stand_ins})
        for row in self.rows:
            thread.add(json.loads(row.body))
        return thread

    @property
    def _changes(self):
        return [row for each in self.threads if each.name == THREAD for row in each.rows]

    def export_roster(self):
        policies = self.policies.items()
        logged = {name: verifier.usable(json.loads(each.document)) for name, each in policies}
        return verifier.Roster([row.body for row in self._changes], logged, LOG)

    def package_roster(self):
        return Roster(self._changes, self.policies, LOG)

    def decisions(self, roster=None, **options):
        thread, roster = self.thread(), roster or self.export_roster()
        cases = thread.cases.values()
        return [thread.decision(rows, roster.of(rows[0]), **options) for rows in cases]

    def _value_line(self, digest):
        start, body = f'{{"thread":"{self.name}","digest":"{digest}",', self.stand_ins.get(digest)
        if body is None:
            salt, body = self.values.salts[digest], self.values.bodies[digest]
            return f'{start}"salt":"{salt}","body":{body}}}'
        check = sha256(f"{digest}personal{body}")
        return f'{start}"withheld":"personal","check":"{check}","body":{body}}}'

    def _exported(self, number, roster, unlisted):
        """The thread's lines by file, and its files in signatures/."""
        try:
            decisions, files = self.decisions(roster), dict(self.thread().files())
        except (verifier.Fault, *verifier.MALFORMED):
            decisions, files = [], {}
        texts = {
            "rows": [row.body for row in self.rows],
            "values": [*map(self._value_line, sorted(self.values.bodies))],
            "decisions": [verifier.dump(one) for one in decisions if one["name"] not in unlisted],
        }
        entry = {"n": number, "thread": self.name, "hash": self.head}
        entry |= {name: len(lines) for name, lines in texts.items()}
        return texts | {"threads": [canonical(entry | {"check": sha256(canonical(entry))})]}, files

    def _unlisted(self, sheet):
        names = {request["header"]["name"] for request in sheet.requests}
        chosen = sheet.name in self.manifest.get("chosen", [sheet.name])
        return names - {*self.manifest.get("names", names)} if chosen else names

    def export(self, folder):
        manifest = {"v": 1 + bool(self.others), "log": LOG, "time": at(59)}
        manifest |= {"threads": len(self.threads), "policies": [*self.policies]}
        manifest |= dict.fromkeys(("chosen", "since", "until")) | {"redacted": bool(self.stand_ins)}
        manifest, roster = manifest | self.manifest, self.export_roster()
        content = dict.fromkeys(verifier.FILES, "") | {"manifest.json": canonical(manifest)}
        content["policies.jsonl"] = "".join(f"{one.document}\n" for one in self.policies.values())
        (folder / "signatures").mkdir(exist_ok=True)
        for number, each in enumerate(self.threads, 1):
            texts, files = each._exported(number, roster, self._unlisted(each))
            for name, lines in texts.items():
                content[f"{name}.jsonl"] += "".join(f"{line}\n" for line in lines)
            for name, data in files.items():
                (folder / "signatures" / name).write_bytes(data)
        for name, text in content.items():
            (folder / name).write_bytes(text.encode())
        resum(folder)
        return folder

    def by_export(self, folder, *yours):
        """Each of `yours` is the edits that give one of the auditor's policies."""
        keys = [verifier.usable(tomllib.loads(self.text(*edits))) for edits in yours]
        seals = [folder / f"{number}.seal" for number in range(len(self.seals))]
        for path, (first, leaves) in zip(seals, self.seals, strict=True):
            path.write_text("\n".join([first.line, *leaves]))
        done = verifier.Check(self.export(folder), keys, seals, None)
        problems = [problem[1:] for problem in done.problems]
        return Said(problems, [*done.audit.findings], +done.counts, done.audit.unevaluated)

    def _check(self, policies, seals, report, recount):
        """What `verify` does with a thread's rows, but for its chain and its values."""
        if (row := self.rows[0]).kind == "archived":
            with blaming(row.seq):
                archived.check_form(row, LOG, 2)
            recount.archived[self.name] = row
            return []
        order, latest = OrderCheck(), {}
        for row in self.rows:
            with blaming(row.seq):
                order.check(row, references(row.body))
            sealed = (seal.time for seal in seals if seal.precedes(self.name, row.seq))
            latest[row] = max([order.now, *sealed])
        report.findings += order.findings
        done = Approvals(self.values, order, policies, report.counts, recount)
        try:
            for row in (row for row in self.rows if row.request):
                with blaming(row.seq):
                    done.check(row, latest[row])
            done.finish()
        finally:
            report.findings += done.findings
        return done.unevaluated

    def by_package(self, *yours):
        people, files = self.package_roster(), [_policy(self.text(*edits)) for edits in yours]
        logged = {name: people.under(each) for name, each in self.policies.items()}
        trusted = [people.under(each, files) for each in files]
        seals = [SealFile(first, [*map(json.loads, leaves)], None) for first, leaves in self.seals]
        measures = {each for policy in (*logged.values(), *files) for each in policy.measures}
        with patch.object(limits, "timestamp", lambda: self.manifest.get("time", at(59))):
            report, unevaluated, whole = Report(), [], limits.Recount(measures)
        for each in self.threads:
            part = limits.Recount(measures)
            try:
                unevaluated += each._check(Policies(logged, trusted, seals), seals, report, part)
            except Broken as broken:
                report.problems.append(Problem(each.name, broken.seq, broken.message))
            whole.absorb(part)
        whole.moved = self.moved
        whole.finish(report, whole_log=not self.manifest.get("chosen"))
        assert {each.thread for each in report.problems} <= {each.name for each in self.threads}
        problems = [(each.seq, each.message) for each in report.problems]
        findings = [tuple(vars(each).values()) for each in report.findings]
        return Said(problems, findings, +report.counts, unevaluated)

    def expect(self, folder, verdict, *yours):
        """Holds both verifiers to the codes of the findings, or to `!` and a problem's pattern.

        Either is about this thread: a finding about its last request, a problem in its last row.
        """
        package, export = both = self.by_package(*yours), self.by_export(folder, *yours)
        if verdict.startswith("!"):
            last = max(row.seq for row in self.rows if row.request)
            for each in both:
                found = [(seq, bool(re.search(verdict[1:], text))) for seq, text in each.problems]
                assert found == [(last, True)], each.problems
            return both
        expected = {(code, self.name, self.requests[-1]["request"]) for code in verdict.split()}
        for each in both:
            assert (each.problems, {found[:3] for found in each.findings}) == ([], expected), each
        assert ({*package.findings}, package.unevaluated) == (
            {*export.findings},
            export.unevaluated,
        )
        return both
