"""Writing an export. Each thread is read in one snapshot, and only one is in memory at a time."""

from __future__ import annotations

import hashlib
import os
import re
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from importlib.resources import files
from pathlib import Path

import orjson

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.roster import Roster
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.export import checking, page, reading
from langgraph_evidence.export.contents import UNTELLABLE, Contents
from langgraph_evidence.export.scope import OTHERS_DATA
from langgraph_evidence.export.scope import Scope as Scope
from langgraph_evidence.export.spool import Spool
from langgraph_evidence.privacy.withhold import StandIn
from langgraph_evidence.record import seal
from langgraph_evidence.record.canonical import Json, parse, sha256
from langgraph_evidence.record.rows import Row, row_body
from langgraph_evidence.record.unproven import Marking
from langgraph_evidence.render.decisions import write_csv
from langgraph_evidence.staging import staged
from langgraph_evidence.store import read, roster, schema, seals, search
from langgraph_evidence.store.ops import Op
from langgraph_evidence.store.session import Session
from langgraph_evidence.verify import standalone as verifier
from langgraph_evidence.verify.report import Report, some

Progress = Callable[[int, int], object]
BATCH = 100  # Threads to a snapshot: few enough that it never stays open for long.
# Rows are matched as text, so that one that cannot be parsed is still exported.
_POLICY = re.compile(r'"policy":"([0-9a-f]{64})"')
_NEEDED = re.compile(r'"kind":"(?:checkpoint|run|model|tool|erased)"|"request":')


def write(
    session: Session,
    out: str | os.PathLike[str],
    scope: Scope,
    redact: bool,
    progress: Progress | None,
) -> Report:
    with staged(out) as draft, ExitStack() as stack:
        started = reading.as_of(session)
        draft.mkdir(mode=0o700)
        writer = _Writer(session, draft, scope, redact, started, stack)
        writer.add_seal()  # Read the seal first, so that every row that it covers is exported.
        writer.scope = reading.inheriting(session, scope := scope.searched(session))
        threads = scope.threads(session)
        every = redact or not scope.whole  # The query for secrets reads the whole table.
        marked = set(threads) if every else session.read(search.threads_with_secrets())
        passes = (
            ([thread for thread in threads if thread in marked], writer.withholder.learn),
            (threads, writer.add_thread),
        )
        done, total = 0, sum(len(part) for part, _ in passes)
        for part, visit in passes:
            for start in range(0, len(part), BATCH):
                session.read(_visit(writer, batch := part[start : start + BATCH], visit))
                done += len(batch)
                if progress:
                    progress(done, total)
        writer.finish(threads, started)
    return writer.report


def _visit(
    writer: _Writer, threads: Sequence[str], visit: Callable[[list[Row], read.Values], object]
) -> Op[None]:
    writer.logged = yield from read.policies()
    yield from writer.read_roster()
    for thread in threads:
        rows = yield from read.all_rows(thread)
        try:
            erasures = (row for row in rows if '"erased"' in row.body)
            visit(rows, (yield from read.all_values(writer.session.cipher, thread, erasures)))
        except (verifier.Fault, *verifier.MALFORMED) as error:
            raise EvidenceError(
                f"thread {thread!r} cannot be exported: {verifier.cause(error)}; run verify"
            ) from error


class _Writer:
    def __init__(
        self, session: Session, folder: Path, scope: Scope, redact: bool, now: str, stack: ExitStack
    ) -> None:
        self.session, self.folder, self.scope, self.redact = session, folder, scope, redact
        self.report = Report()
        self.gates: set[str] = set()
        """The names of all requests in the period, listed or not."""
        self.logged = session.read(read.policies())
        self.policies: dict[str, Json] = {}
        """The policies that the exported rows name."""
        self.withholder = scope.withholder(self._personal_keys() if redact else frozenset())
        self.contents = Contents(lambda: stack.enter_context(Spool.beside(folder)), now)
        self.files = {
            name: stack.enter_context((folder / name).open("w", encoding="utf-8", newline="\n"))
            for name in verifier.FILES
        }
        self.signatures = folder / "signatures"
        self.signatures.mkdir()
        self.seal: seal.Seal | None = None
        self.leaves: list[str] = []
        self.people, self.roster = Roster((), {}, ""), verifier.Roster((), self.policies, "")

    def _personal_keys(self) -> frozenset[str]:
        keys = {key for text in self.logged.values() for key in parse(text)["personal"]}
        keys |= self.session.policy.personal if self.session.policy else set()
        if not keys:
            raise EvidenceError(
                "nothing would be withheld: no policy names a `personal` key; give one that does"
            )
        return frozenset(keys)

    def read_roster(self) -> Op[None]:
        """The verifier's own reading of it says who could have stopped each action."""
        if (now := (yield from roster.now())) is not self.people:
            self.people, lines = now, [row.body for row in (yield from roster.rows())]
            named = now.logged.keys() & self.logged.keys()
            logged = ChainMap({name: parse(self.logged[name]) for name in named}, self.policies)
            self.roster = verifier.Roster(lines, logged, (yield from schema.log_id()))

    def _lines(self, name: str, lines: Iterable[str]) -> None:
        self.files[name].writelines(f"{line}\n" for line in lines)

    def add_seal(self) -> None:
        def newest() -> Op[tuple[seal.Seal | None, list[str]]]:
            return (yield from seals.newest())[1], (yield from seals.newest_leaves())

        self.seal, self.leaves = self.session.read(newest())

    def add_thread(self, rows: list[Row], values: read.Values) -> None:
        name = rows[0].thread
        withheld = reading.stand_ins(values) | self.withholder.stand_ins(rows, values)
        start = f'{{"thread":{verifier.dump(name)},"digest":"'
        self._lines("rows.jsonl", (row.body for row in rows))
        self._lines(
            "values.jsonl",
            (start + _value(digest, values, withheld.get(digest)) for digest in values.bodies),
        )
        for row in rows:
            if (named := _POLICY.search(row.body)) and named[1] not in self.policies:
                self._add_policy(named[1])
        shown = dict(values.bodies) | {digest: each.body for digest, each in withheld.items()}
        counts = self.report.counts
        before = counts["decisions"]
        try:
            stand_ins = set(withheld)
            marking = Marking(shown, values.erased, stand_ins)
            self._add_decisions(rows, verifier.Thread(shown, stand_ins), marking)
            self.contents.add_erasures(rows, marking)
        except UNTELLABLE as error:
            # Export the rows anyway: they are evidence, and checking the folder names the bad one.
            self.contents.fault(name, error)
        sizes = {"rows": len(rows), "values": len(shown)}
        counts.update(sizes | {"threads": 1, "withheld values": len(withheld)})
        counts["archived threads"] += rows[0].seq > 1 and '"kind":"archived"' in rows[0].body
        counts["exposed ids"] += self.withholder.cover(name) != name
        entry = {"n": counts["threads"], "thread": name, "hash": rows[-1].hash, **sizes}
        entry["decisions"] = counts["decisions"] - before
        self._lines("threads.jsonl", [row_body(entry | {"check": sha256(row_body(entry))})])

    def _add_policy(self, digest: str) -> None:
        if digest in self.logged:  # Otherwise the check of the folder says that it is missing.
            self.policies[digest] = parse(self.logged[digest])
            self._lines("policies.jsonl", [self.logged[digest]])

    def _add_decisions(self, rows: list[Row], thread: verifier.Thread, values: Marking) -> None:
        if not any('"kind":"request"' in row.body for row in rows):
            return
        needed = [row for row in rows if _NEEDED.search(row.body)]
        for row in needed:
            thread.add(row.fields)
        for name, content in thread.files():
            (self.signatures / name).write_bytes(content)
        self.report.counts["signatures"] += sum(row.kind == "receipt" for row in needed)
        requests = []
        asked_for = self.scope.chosen is None or rows[0].thread in self.scope.chosen
        for case in thread.within(self.scope.since, self.scope.until) if asked_for else ():
            self.gates.add(name := case[0]["header"]["name"])
            if self.scope.names is None or name in self.scope.names:
                self._lines(
                    "decisions.jsonl",
                    [verifier.dump(thread.decision(case, self.roster.of(case[0])))],
                )
                self.report.counts["decisions"] += 1
                requests.append(case[0]["request"])
        self.contents.add(requests, needed, values)

    def _unmatched_names(self) -> list[str]:
        """A note on each name that no request has. If that is all of them, it is an error."""
        unmatched = [repr(name) for name in self.scope.names or () if name not in self.gates]
        known = some([*map(repr, sorted(self.gates))]) or "none"
        if not unmatched:
            return []
        said = f"named {some(unmatched)}; the names in this selection are: {known}"
        if not (self.report.counts["decisions"] or self.contents.faults):
            raise EvidenceError(f"there is nothing to export: no request is {said}")
        return [f"No request is {said}."]

    def finish(self, threads: list[str], started: str) -> None:
        counts, notes = self.report.counts, self._unmatched_names()
        if self.seal:
            leaves = self.leaves if self.scope.whole else seal.proofs(self.leaves, set(threads))
            self._lines("seal.jsonl", [self.seal.line])
            self._lines("seal.jsonl", leaves)
            for name, content in verifier.seal_files(parse(self.seal.line)):
                (self.signatures / name).write_bytes(content)
        format, log = self.session.read(schema.meta())
        manifest = {
            "v": format,
            "log": log,
            "time": started,
            **self.scope.declared(self.withholder),
            "redacted": self.redact or reading.is_redacted(self.session),
            "threads": counts["threads"],
            "policies": list(self.policies),
        }
        self._lines("manifest.json", [orjson.dumps(manifest, option=orjson.OPT_INDENT_2).decode()])
        self._lines(
            "allowed_signers",
            _signers(self.roster.people(each).versions[-1] for each in self.policies.values()),
        )
        self.files["FORMAT.md"].write(files(__package__).joinpath("FORMAT.md").read_text("utf-8"))
        self.files["verify.py"].write(Path(verifier.__file__).read_text("utf-8"))
        write_csv((each.item for each in self.contents), self.files["decisions.csv"])
        self._write_sums()
        self._write_page(manifest, checking.check(self.folder))
        self._write_sums()
        fingerprint = sha256((self.folder / "SHA256SUMS").read_text())
        notes += [OTHERS_DATA] * ("containing" in manifest)
        if gone := counts["archived threads"]:
            notes.append(f"{gone} thread(s) are archived: their rows are in other folders.")
        notes += _notes(counts, self.seal, fingerprint)
        self.report.notes += [verifier.scope(manifest), *notes]
        self.report.counts = +counts

    def _write_page(self, manifest: Json, found: Report) -> None:
        """The report opens with what the check found, so it is written after that."""
        report, contents = self.report, self.contents
        flagged = {finding.request for finding in found.findings}
        contents.tell(page.TOLD, flagged, self._policy)
        named = {problem.thread for problem in found.problems}
        faults = {fault.thread: fault for fault in contents.faults if fault.thread not in named}
        report.problems, report.findings = [*found.problems, *faults.values()], found.findings
        page.write(self.files["report.html"], contents, manifest, self.seal, report)

    def _policy(self, digest: str) -> Policy:
        return self.people.under(read.parse_policy(self.logged[digest]))

    def _write_sums(self) -> None:
        sums = []
        for name, file in self.files.items():
            file.flush()
            os.fsync(file.fileno())
            with (self.folder / name).open("rb") as written:
                sums.append(f"{hashlib.file_digest(written, 'sha256').hexdigest()}  {name}\n")
        (self.folder / "SHA256SUMS").write_bytes("".join(sums).encode())


def _value(digest: str, values: read.Values, stand_in: StandIn | None) -> str:
    if stand_in is None:
        return f'{digest}","salt":"{values.salts[digest]}","body":{values.bodies[digest]}}}'
    why, body = stand_in
    return f'{digest}","withheld":"{why}","check":"{sha256(digest + why + body)}","body":{body}}}'


def _signers(policies: Iterable[Json]) -> list[str]:
    """The logged SSH keys, for `ssh-keygen -Y verify`. Ids that look like patterns are skipped."""
    lines = {
        f'"{person}" namespaces="{verifier.RECEIPTS}" {key}'
        for policy in policies
        for person, entry in policy["approvers"].items()
        for key in (*entry.get("keys", ()), *(item["key"] for item in entry.get("revoked", ())))
        if not (key.startswith("passkey ") or re.search(r'[*?!,"\\]', person))
    }
    return ["# These keys come from the log itself. Compare them with your own.", *sorted(lines)]


def _notes(counts: Counter[str], carried: seal.Seal | None, fingerprint: str) -> list[str]:
    notes = [] if carried else ["The log has no seal, so the export carries none."]
    if counts["withheld values"]:
        notes.append(f"{counts['withheld values']} value(s) are withheld.")
    if counts["exposed ids"]:
        notes.append(
            f"{counts['exposed ids']} thread id(s) hold personal or secret text. "
            "A thread's id is in every row, and cannot be withheld."
        )
    return [*notes, f"The export's fingerprint, the hash of SHA256SUMS, is {fingerprint}."]
