"""The three that a forged record is put before: both verifiers, the readers, and the live gate.

An `EvidenceError` is a clean refusal. Any other exception fails the test.
"""

import io
import json
import re
import shutil
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field
from unittest import mock

from langgraph.errors import EmptyInputError

from langgraph_evidence import EvidenceError, resume, resume_ready, sign
from langgraph_evidence.approval.request import dotted, walk
from langgraph_evidence.record.canonical import canonical, sha256
from langgraph_evidence.verify import standalone as verifier
from tests.forgeries.honest import T
from tests.forgeries.kit import FALSE_AMOUNT, LIE
from tests.support import cli
from tests.support.exports import lines, resum

# The verifiers.


@dataclass
class Said:
    """What a verifier said: the rows that its problems name, and its findings' codes."""

    blamed: list
    codes: set
    text: str = field(compare=False)

    @property
    def verdict(self):
        return "problem" if self.blamed else "finding" if self.codes else "nothing"


def verify_database(stage, seal):
    held = {"seal": seal, "seal_key": f"{stage.seal_key.path}.pub"} if seal else {}
    try:
        report = stage.ledger.verify(**held)
    except EvidenceError as error:
        return Said([None], set(), str(error))
    codes = {finding.code for finding in report.findings}
    return Said([problem.seq for problem in report.problems], codes, repr(report))


def verify_export(stage, folder, seal):
    """verify.py as an auditor runs it, but in this process."""
    held = ["--seal", seal, "--seal-key", f"{stage.seal_key.path}.pub"] if seal else []
    arguments = map(str, ["verify.py", folder, "--keys", stage.policy_file, *held])
    with mock.patch("sys.argv", list(arguments)), redirect_stdout(io.StringIO()) as out:
        code = verifier.main()
    text = out.getvalue()
    rows = re.findall(r"^problem: (?:thread '\w+', row (\d+))?", text, re.MULTILINE)
    assert code == bool(rows), text
    codes = set(re.findall(r"^finding: .* \((\w+)\)$", text, re.MULTILINE))
    return Said([int(row) if row else None for row in rows], codes, text)


def export(stage, played, folder):
    """Returns whether the library wrote it. If it refuses, the forger writes the folder."""
    with suppress(EvidenceError):
        stage.ledger.export(folder)
        return True
    export_by_hand(stage, played, folder)
    return False


def export_by_hand(stage, played, folder):
    """Put the database's rows, values and policies into an honest export, and sum it up anew."""

    def write(name, texts):
        (folder / name).write_bytes("".join(f"{text}\n" for text in texts).encode())

    shutil.copytree(played.export, folder)
    rows, values, threads = [], [], []
    for entry in lines(folder, "threads.jsonl"):
        name = entry["thread"]
        own = stage.sql("SELECT body FROM evidence_rows WHERE thread_id = ? ORDER BY seq", name)
        stored = stage.sql("SELECT * FROM evidence_values WHERE thread_id = ?", name)
        rows += [body for (body,) in own]
        line = '{{"thread":"{}","digest":"{}","salt":"{}","body":{}}}'
        values += [line.format(*value) for value in sorted(stored)]
        del entry["check"]
        entry.update(rows=len(own), values=len(stored), hash=sha256(rows[-1]))
        threads.append(canonical(entry | {"check": sha256(canonical(entry))}))
    policies = [body for (body,) in stage.sql("SELECT body FROM evidence_policies")]
    [(version, log)] = stage.sql("SELECT format, log FROM evidence_meta")
    manifest = json.loads((folder / "manifest.json").read_bytes())
    manifest.update(v=version, log=log, policies=[*map(sha256, policies)])
    write("rows.jsonl", rows)
    write("values.jsonl", values)
    write("threads.jsonl", threads)
    write("policies.jsonl", policies)
    write("manifest.json", [json.dumps(manifest)])
    resum(folder)


# The readers.


def read(stage, played, folder):
    """What each reader shows of the sealed record, as data or text, by the reader's name."""
    shown = {}

    def ask(name, *arguments, **options):
        with suppress(EvidenceError):
            found = getattr(stage.ledger, name)(*arguments, **options)
            return {f"{name}{arguments}": found, f"{name} text": found._repr_html_()}
        return {}

    # These show newer rows too, which are their writer's word. They only must not crash.
    ask("log", "t"), ask("state_at", "t"), ask("threads")
    shown |= ask("log", "t", until=played.time) | ask("state_at", "t", played.rows[-1].seq)
    shown |= ask("decisions") | ask("pending") | ask("ready")
    for request in played.requests:
        shown |= ask("explain", request)
        page = stage.console.get(f"/requests/{request}")
        assert page.status_code < 500
        shown[f"console {request}"] = page.text
    if folder:
        shown["decisions.jsonl"] = lines(folder, "decisions.jsonl")
        shown["report.html"] = (folder / "report.html").read_text(encoding="utf-8")
    return shown


def read_in_a_terminal(stage, played):
    commands = [["explain", request] for request in played.requests]
    commands += [["pending"], ["log", "t"], ["state", "t"]]
    return {" ".join(words): cli.run(*words, "--db", stage.db).out for words in commands}


def lies(shown):
    """For each forged text that a reader shows, whether it is marked as unproven right there."""
    if isinstance(shown, str):
        text = re.sub(r"<[^>]*>", "", re.sub(r"</(td|dd|p)>", "\n", shown))
        for found in re.finditer(f"{LIE}|{re.escape(str(FALSE_AMOUNT))}", text):
            yield "unproven" in text[: found.start()].rpartition("\n")[2]
        return
    for document in shown if isinstance(shown, list) else [shown]:
        for path, leaf in walk(document):
            for marked in lies(str(leaf)):
                yield marked or dotted(path) in document.get("unproven", ())


def says_unproven(shown):
    """Whether anything is marked: in a text, or in a list of paths."""
    return bool(re.search(r"\(unproven\)|'unproven': \['", str(shown)))


# The gate.


@dataclass
class Pushed:
    paid: list = field(default_factory=list)
    """What was paid with no new signature."""
    self_approved: list = field(default_factory=list)
    story: list = field(default_factory=list)
    """What the gate did from first to last, with no id or time in it."""


def push(stage, played, then_sign=False):
    """Try each way to go on that needs no approver. `then_sign` lets one sign what waits."""
    pushed = Pushed()

    def paid_by(call, *arguments):
        before = len(desk.paid)
        # A thread whose state was deleted has nothing to go on from.
        with suppress(EvidenceError, EmptyInputError):
            call(*arguments)
        return desk.paid[before:]

    def signs(payload, key):
        resume(desk.graph, sign(payload, key, reason="Fine by me."), T)

    def go_on(config):
        waiting = []
        paid = paid_by(lambda: waiting.extend(desk.run(None, config)))
        for payload in waiting:
            pushed.story.append(_asked(payload["request"]))
            pushed.self_approved += paid_by(signs, payload, stage.keys.deputy)
        return paid, waiting

    with stage.desk() as desk:
        pushed.paid, waiting = go_on(T)
        pushed.paid += paid_by(resume_ready, desk.graph)
        for receipt in played.spent:
            pushed.paid += paid_by(resume, desk.graph, receipt, T)
        for payload in waiting if then_sign else ():
            paid_by(signs, payload, stage.keys.lead)
        # Time travel makes a new call, which the rule for up to 50 may allow.
        pushed.paid += [amount for amount in go_on(played.at_gate)[0] if amount > 50]
    if then_sign:
        pushed.story += [*_recorded(stage, played), desk.paid]
    return pushed


def _asked(request):
    history = request["history"]
    events = [event["what"] for event in history] if type(history) is list else history
    return "asks", request["action"], request["asked_by"], events


def _recorded(stage, played):
    keys = {row.fields["key"]: "an old key" for row in played.rows if row.kind == "request"}
    for row in list(stage.ledger.rows("t"))[len(played.rows) :]:
        if row.kind == "request":
            key = keys.setdefault(row.fields["key"], f"new key {len(keys)}")
            yield "opens", row.fields["header"]["rule"]["name"], key
        elif row.kind in ("pass", "stopped", "replaced", "withdrawn"):
            yield row.kind, row.fields.get("verdict"), row.fields.get("code")
