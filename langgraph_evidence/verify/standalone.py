"""Checks an export of a LangGraph decision log. FORMAT.md explains every file and field.

    python verify.py [FOLDER] [--keys FILE]... [--seal FILE]... [--seal-key FILE] [--strict]

It needs Python 3.11 and, for signatures, `cryptography`. It writes nothing and uses no network.
A *problem* is a contradiction in the record. A *finding* is consistent, but a person should look.
It exits with 1 on a problem, or with --strict on a finding; with 2 on wrong use; otherwise with 0.

1. Each file has the hash that SHA256SUMS lists, and each thread the lines that threads.jsonl lists.
2. Each row holds the hash of the row before it, and says nothing that the earlier rows rule out.
3. Each value has the hash that names it. One that is absent was erased, or is marked as withheld.
   What stands in its place shows a mark, and poses as no other field.
4. Each request's fields give its digest, and the logged policy gives its action its rule.
5. Each receipt is signed for that digest, by an approver with the role, who did not ask for it.
   A receipt that corrects the action changes only what the rule makes editable.
6. Each action that had to wait had its quorum, in time, and used it once. No limit was exceeded.
7. decisions.jsonl and signatures/ say what the rows say.
8. Each seal is signed. The rows that it covers are still there, and no other row is older than it.

Read parts A and C first. They decide whether an action was approved, and call on the others.

    A. Chains, values and approvals     steps 2 to 7
    B. The folder as a whole            step 1, the rows against the seals, and the notes
    C. Rules and findings               step 4, and what your own policies would have done
    D. What a row may claim             steps 2 and 3: order, erasures, and the fields of a request
    E. Signatures                       which key signed: OpenSSH's and WebAuthn's formats
    F. Seals                            step 8
    G. Policies and keys                reads the logged policies, and the files given as --keys
    H. Reading values                   puts content together, and decisions.jsonl for step 7
    I. Limits                           step 6: recounts them across the threads
    J. Enrolments                       step 5: who has joined or left, by the admins' signatures
    K. The command line
"""

import sys

if __name__ == "__main__" and not sys.flags.safe_path:
    del sys.path[0]  # A file in the export must not pose as one of the modules below.

import argparse
import base64
import hashlib
import json
import operator
import os
import re
import tomllib
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal, localcontext
from fnmatch import fnmatchcase
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from itertools import accumulate, chain, pairwise, product
from pathlib import Path
from typing import Any

Json = Any
STREAMS = ("threads.jsonl", "rows.jsonl", "values.jsonl", "decisions.jsonl")
FILES = [*STREAMS, "policies.jsonl", "seal.jsonl", "manifest.json", "allowed_signers"]
FILES += ["report.html", "FORMAT.md", "verify.py", "decisions.csv"]  # Older exports lack the last.
RECEIPTS, SEALS = "langgraph-evidence-receipt", "langgraph-evidence-seal"
ERASED, WITHHELD = "[erased]", "[withheld]"
SECTIONS = ("action", "context", "alternatives", "asked_by", "history")
TWICE = "a long list or text has the same part twice"
TAGS, LISTS = ("$ref", "$personal", "$secret"), ("$join", "$cat")
# RFC 8785's spaces and escapes. Rows are searched as text, so none may have another spelling.
SPELLING = re.compile(r'(?:[^"\s]++|"(?:[^"\\]++|\\["\\bfnrt]|\\u00(?:0[0-7bef]|1[0-9a-f]))*+")*+')
REFERENCE = re.compile(r'\{"\$(?:ref|personal|secret)":"([0-9a-f]{64})"\}')
VALUE = re.compile(r'"digest":"(.{64})",(?:"salt":"(.{32})"|"withheld":"(\w+)","check":"(.{64})")')
MARK = re.compile(r"\[(erased|withheld)]")
WORD = re.compile(r"[A-Za-z_][A-Za-z0-9_-]*")
TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z", re.ASCII)
MALFORMED = (LookupError, TypeError, ValueError, AttributeError, RecursionError, OverflowError)
dump = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
canonical = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), sort_keys=True).encode


class Fault(Exception):
    """A check failed."""


class WrongUse(Exception):
    """The arguments or the installation are wrong, so nothing could be checked."""


def need(condition: object, otherwise: str) -> None:
    if not condition:
        raise Fault(otherwise)


def unique(pairs: list[tuple[str, Json]]) -> Json:
    if len(found := dict(pairs)) < len(pairs):
        raise Fault("it repeats a key, and so can be read in two ways")
    return found


STRICT = json.JSONDecoder(object_pairs_hook=unique, parse_constant=int)  # So NaN is refused too.
parse, parse_start = STRICT.decode, STRICT.raw_decode


def references(text: str, parsed: Json) -> list[str]:
    """The checks find references in the text, and readers follow those in the parsed JSON."""
    found = REFERENCE.findall(text)
    plain = found == REFERENCE.findall(dump(parsed))
    need(plain, "it spells a reference in another way than a log does")
    return found


def later(time: str, seconds: int) -> str:
    moment = datetime.fromisoformat(time).astimezone(UTC) + timedelta(seconds=seconds)
    return moment.isoformat(timespec="microseconds").replace("+00:00", "Z")


def sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def digest_of(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(parts)).digest()


def cause(error: Exception) -> str:
    return str(error) if isinstance(error, Fault) else "it does not have the recorded form"


# A. Chains, values and approvals.


@dataclass
class Signer:
    key: str
    flags: int = 5  # 1: the user was present. 4: and verified. A key file reports neither.
    site: tuple[bytes, str] | None = None  # A passkey's relying party, hashed, and origin.


def holds_key(policy: Json, person: str, signer: Signer, time: str) -> bool:
    """Whether `policy` lets `person` sign in this way at this time."""
    entry, site = policy.get("approvers", {}).get(person, {}), policy.get("passkeys", {})
    if signer.site:
        origins = [re.sub(r"(:443)?/?$", "", o.lower(), count=1) for o in site.get("origins", ())]
        party = digest_of(site.get("relying_party", "").lower().encode())
        if signer.site[0] != party or signer.site[1] not in origins:
            return False
    flags = 1 if entry.get("touch_only") and not signer.site else 5
    key, periods = signer.key, entry.get("periods", ())
    listed = key in (*entry.get("keys", ()), *entry.get("passkeys", ()))
    listed |= any(key == each and start <= time <= end for each, start, end in periods)
    listed |= any(key == item["key"] for item in entry.get("revoked", ()))
    return listed and time < revoked_at(policy, key) and signer.flags & flags == flags


def revoked_at(policy: Json, key: str) -> str:
    """When `policy` stops trusting this key. "~" sorts after every time, and so means never."""
    people = policy["approvers"].values()
    ends = [item["at"] for one in people for item in one.get("revoked", ()) if item["key"] == key]
    periods = [end for one in people for each, _, end in one.get("periods", ()) if each == key]
    return "" if key in policy.get("ended", ()) else str(min([*ends, max(periods, default="~")]))


def trusted(yours: Sequence[Json], person: str, signer: Signer, time: str) -> bool:
    """One of your files must give this person the key, and none may have revoked it."""
    in_time = all(time < revoked_at(policy, signer.key) for policy in yours)
    return in_time and any(holds_key(policy, person, signer, time) for policy in yours)


class Check:
    """Each of its `problems` is a thread, a row's seq and a message."""

    manifest: Json
    policies: dict[str, Json]  # The logged ones, by digest.
    keys: Sequence[Json]  # The auditor's own policies.
    roster: "Roster"
    read: dict[str, int]  # The number of lines read so far, by file.
    seq: int | None  # With `thread`, `file` and `line`: where the check stands.
    file: str
    line: int

    def check_thread(self, entry: Json) -> None:
        """`entry` is the thread's line in threads.jsonl. The first fault ends its check."""
        self.thread, order = entry["thread"], Order()
        self.counts["threads"] += 1
        values_before, rows_before = self.read["values.jsonl"], self.read["rows.jsonl"]
        thread, wanted = self.check_values(entry)
        headers, times = self.check_rows(entry, thread, order, wanted)
        for digest, (self.file, self.line, self.seq) in wanted.items():  # Step 3.
            lost = f"value {digest[:12]} is missing from values.jsonl: neither erased nor withheld"
            need(digest in thread.erased, lost)
        self.file = ""
        for self.seq, fault in order.faults(thread):
            raise Fault(fault)
        self.audit.admitted_damage(self.thread, order)
        self.file, self.seq = "values.jsonl", None
        for self.line, digest in enumerate(thread.bodies, values_before + 1):
            if digest in thread.withheld:
                need(thread.shows_mark(digest), "a withheld value poses as a whole one")
        self.file, requests = "rows.jsonl", Requests(thread, order, self.audit)
        signed: dict[str, list[tuple[Json, Signer]]] = {name: [] for name in thread.cases}
        clock = self.clock(times)
        for row in sorted(chain(*thread.cases.values()), key=lambda row: row["seq"]):
            self.seq, self.line = row["seq"], rows_before + row["seq"]
            name, now = row["request"], clock[row["seq"] - 1]
            typed = (type(row[key]) is TYPES[key] for key in TYPES.keys() & row.keys())
            need(all(typed), "it does not have the recorded form")
            self.audit.go_by(row, now)
            if row["kind"] == "request":  # Step 4.
                self.check_request(row, headers[row["seq"]])
                requests.open(row, headers[row["seq"]], now)
            else:  # Steps 5 and 6.
                self.check_answer(row, requests.cases[name], signed[name], now)
                requests.follow(row, signed[name], now)
        requests.finish(signed, clock)
        self.file, self.seq, count = "", None, 0  # Step 7.
        self.check_files(thread.files())
        asked_for = self.chosen is None or self.thread in self.chosen
        for rows in (
            thread.within(self.manifest["since"], self.manifest["until"]) if asked_for else ()
        ):
            if self.names and (name := rows[0]["header"]["name"]) not in self.names:
                self.unlisted[name] += 1
                continue
            self.seq, count = rows[0]["seq"], count + 1
            need(count <= entry["decisions"], "decisions.jsonl lacks this request")
            self.check_decision(thread, rows, self.next_line("decisions.jsonl"))
        need(count == entry["decisions"], "decisions.jsonl has a request that the rows lack")
        self.counts["decisions"] += count

    def check_rows(self, entry: Json, thread: "Thread", order: "Order", wanted: Json) -> Json:
        """Returns the text of each request's header, and each row's time. Adds to `wanted`."""
        headers, hashes, times = {}, {}, []
        sealed = {seal.heads[self.thread][0] for seal in self.seals if self.thread in seal.heads}
        previous, place = "0" * 64, (self.manifest["log"], self.thread)
        for seq in range(1, entry["rows"] + 1):  # Step 2.
            self.seq = seq
            row, end = parse_start(line := self.next_line("rows.jsonl"))
            at = (row["seq"], end, (row["log"], row["thread"]))
            if at != (seq, len(line), place) or row["v"] not in (1, self.manifest["v"]):
                raise Fault("the row that belongs here is missing, or was moved or changed")
            if row["prev"] != previous:
                raise Fault("this row or the one before it was changed: they do not link")
            previous = sha256(line)
            need(SPELLING.fullmatch(line), "it is spaced or escaped in another way than a log is")
            order.check(row, named := REFERENCE.findall(line))
            thread.add(row)
            times.append(row["time"])
            need("policy" not in row or row["policy"] in self.policies, "its policy is missing")
            for digest in named:
                if digest not in thread.bodies:
                    wanted.setdefault(digest, (self.file, self.line, seq))
            if seq in sealed:
                hashes[seq] = previous
            if row["kind"] == "request":  # The header's own bytes, so that no number is rewritten.
                start = line.index('"header":{"created":') + len('"header":')
                headers[seq] = line[start : parse_start(line, start)[1]]
        need(previous == entry["hash"], "the thread's last row was changed")
        self.counts.update({"rows": entry["rows"], "erased values": len(thread.erased)})
        self.check_sealed(hashes, times)  # Step 8.
        return headers, times

    def check_values(self, entry: Json) -> tuple["Thread", Json]:  # Step 3.
        """The thread's values, and where each absent one is referred to."""
        thread, start = Thread({}, set()), f'{{"thread":{dump(self.thread)},'
        last, first = "", self.read["values.jsonl"] + 1
        for _ in range(entry["values"]):
            line = self.next_line("values.jsonl")
            if not (line.startswith(start) and (found := VALUE.match(line, len(start)))):
                raise Fault("a value of this thread is missing here or above, or was changed")
            (digest, salt, why, check), rest = found.groups(), line[found.end() :]
            body = thread.bodies[digest] = rest[8:-1]
            hashed = sha256(salt + body) if salt else sha256(digest + why + body)
            if hashed != (check or digest) or rest[:8] != ',"body":' or rest[-1] != "}":
                raise Fault("the value was changed")
            if digest <= last:
                raise Fault("the value stands twice, or was moved")
            references(body, parse(body))
            if why:
                thread.withheld.add(digest)
            last = digest
        self.counts["values"] += entry["values"]
        self.counts["withheld values"] += len(thread.withheld)
        return thread, {
            digest: ("values.jsonl", number, None)
            for number, body in enumerate(thread.bodies.values(), first)
            for digest in REFERENCE.findall(body)
            if digest not in thread.bodies
        }

    def check_request(self, request: Json, header_text: str) -> None:  # Step 4.
        header = request["header"]
        digest = request_digest(header_text, request["fields"])
        same = digest == request["digest"] and dump(parse(header_text)) == dump(header)
        need(same, "the request's fields do not give its digest")
        place = [request[key] for key in ("log", "thread", "prev")]
        signed_for = [header[key] for key in ("log", "thread", "head")]
        need(signed_for == place, "the request was made for another thread or another history")

    def check_answer(self, row: Json, case: "Case", signed: list[Json], now: str) -> None:
        """Steps 5 and 6. `signed` has the request's receipts so far, each with its signer."""
        header, rule, kind = case.row["header"], case.row["header"]["rule"], row["kind"]

        def approver(receipt: Json, signer: Signer) -> str | None:
            """Whose signature this is under the row's policy, if it counts there."""
            policy = self.audit.logged[row["policy"]]
            for person, entry in policy["approvers"].items():
                # A gate refuses a revoked key whatever the date, so ask about the latest time.
                if holds_key(policy, person, signer, "9999-99"):
                    has_role = any(may_sign(entry, r, case, receipt, row) for r in case.rules)
                    has_role = has_role or not rule["roles"]
                    return person if has_role and person not in case.askers else None
            return None

        def tally(as_filed: bool) -> tuple[str | None, list[str]]:
            """Without `as_filed`, a key counts for its holder now, as in the first release."""
            valid: dict[str, Json] = {}
            for person, receipt in ((approver(*each), each[0]) for each in signed):
                if person and (person == receipt["approver"] or not as_filed):
                    if (verdict := receipt["statement"]["verdict"]) != "approve":
                        return verdict, [person]
                    valid.setdefault(person, receipt)
            enough = has_quorums(case, valid, self.audit.logged[row["policy"]], row)
            return "approve" if enough else None, [*valid]

        if kind in ("receipt", "decision", "pass"):
            case.counted = [tally(as_filed=True), tally(as_filed=False)]
        if kind == "receipt":  # Step 5.
            said, person = row["statement"], row["approver"]
            signer = receipt_signer(row["signature"], canonical(said))
            if "fields" in row:  # A correction, for which no earlier receipt counts.
                case.correct(row["fields"])
                signed.clear()
            wanted = header["id"], case.digest, row["reason"]
            got = said["request"], said["digest"], {"$ref": said["reason"]}
            need(got == wanted, "what was signed is not this request with this reason")
            entitled = person and approver(row, signer) == person  # A policy can list the id "".
            need(entitled, f"{person} could not sign this with this key")
            yours = not self.keys or trusted(self.audit.yours, person, signer, now)
            need(yours, f"your keys do not let {person} sign with this key at that time")
            signed.append((row, signer))
            case.signed = tally(as_filed=True)[0]
            self.audit.compare_people(self.audit.logged[row["policy"]])
            today = (self.roster.people(each).versions[-1] for each in self.keys)
            self.counts["revoked keys"] += any(revoked_at(p, signer.key) != "~" for p in today)
        elif kind == "decision":  # A rejection that was valid when it was filed stays valid.
            recorded = row["verdict"], row["approvers"]
            backed = recorded in case.noes or recorded in case.counted
            need(backed, "the signatures do not come to this decision")
        elif kind == "pass":  # Step 6.
            allowed = rule["band"] != "deny" and not (case.kinds["stopped"] or case.cancelled)
            need(allowed, "an action passed that was denied or rejected")
            need(row["attempt"] == case.kinds["pass"] + 1, "the attempts are not numbered in order")
            if rule["band"] == "halt":
                in_time = row["time"] < case.deadline[0] and not case.closed
                need(in_time, "an action passed on a request that was closed or expired")
                self.audit.late(row, case, now)
                need(row.get("idempotent") or row["attempt"] == 1, "one signature was used twice")
                if case.counted[0][0] != "approve":
                    enough = case.counted[1][0] == "approve"
                    need(enough, "an action passed without the signatures that its rule asks for")
                    self.audit.find("moved_key", self.thread, row["request"], MOVED)

    def check_decision(self, thread: "Thread", rows: list[Json], line: str) -> None:  # Step 7.
        decision = thread.decision(rows, self.roster.of(rows[0]))
        if line != dump(decision):
            self.check_older_form(thread, rows, line, decision)

    # B. The folder as a whole. The check starts here.

    def __init__(
        self, folder: Path, keys: Sequence[Json], seals: Sequence[str], seal_key: str | None
    ) -> None:
        self.folder, self.keys, self.seals = folder, keys, list[Seal]()
        self.problems: list[tuple[str, int | None, str]] = []
        self.notes, self.counts, self.signature_files = list[str](), Counter[str](), set[str]()
        self.thread, self.seq, self.file, self.line = "", None, "", 0
        self.audit, self.unlisted = Audit(keys, self.counts, self.sealed_changes), Counter[str]()
        if not any((folder / name).is_file() for name in ("SHA256SUMS", "manifest.json")):
            raise WrongUse(f"{folder} is not an export: it has no manifest.json")
        for path in seals:
            with self.reporting():
                self.seals.append(Seal(path, seal_key))
        self.own = len(self.seals)
        changed = self.changed_files()
        with self.reporting(), ExitStack() as stack:
            self.read_manifest(seal_key)
            self.roster = self.audit.roster = self.read_roster()
            self.streams = {n: stack.enter_context((folder / n).open("rb")) for n in STREAMS}
            self.read = dict.fromkeys(STREAMS, 0)
            self.check_threads(intact=not changed.intersection(STREAMS))
            # An export that has all that a seal covers was not begun before it.
            began = max([self.manifest["time"], *(seal.says["time"] for seal in self.seals)])
            self.problems += self.audit.recount.finish(self.manifest, began, self.problems)
            self.add_notes()
        for name in sorted(changed):
            self.problems.append(("", None, f"{name} is missing, or differs from SHA256SUMS"))
        self.problems = [*dict.fromkeys(self.problems)]  # Your seal can be the export's too.

    @contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except (Fault, OSError, *MALFORMED) as error:
            place = f"{self.file} line {self.line}: " if self.file else ""
            why = f"cannot read {error.filename}" if isinstance(error, OSError) else cause(error)
            self.problems.append((self.thread, self.seq, place + why))
        self.thread, self.file, self.seq = "", "", None

    def changed_files(self) -> set[str]:  # Step 1.
        lines, sums = {}, self.folder / "SHA256SUMS"
        for name in FILES:
            if (self.folder / name).is_file():
                with (self.folder / name).open("rb") as file:
                    lines[name] = f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {name}\n"
        listed = sums.read_bytes().decode("latin-1") if sums.is_file() else ""
        self.fingerprint = sha256(listed)
        due = FILES if FILES[-1] in lines or FILES[-1] in listed else FILES[:-1]
        changed = {name for name in due if name not in lines or lines[name] not in listed}
        return changed or (set() if listed == "".join(lines.values()) else {"SHA256SUMS"})

    def read_manifest(self, seal_key: str | None) -> None:
        self.file, self.line = "manifest.json", 1
        self.manifest = parse((self.folder / self.file).read_bytes().decode())
        need(
            self.manifest["v"] in (1, 2),
            "the export is in a format that this program does not know",
        )
        self.audit.redacted = self.manifest["redacted"]
        ends = (self.manifest["since"], self.manifest["until"])  # They are compared as text.
        need(all(end is None or TIME.fullmatch(end) for end in ends), "its period is malformed")
        self.names = self.manifest.get("names", [])  # The gates that it lists, if not all.
        need(type(self.names) is list, "its names are malformed")
        self.notes.append(scope(self.manifest))
        self.file, self.policies = "policies.jsonl", {}
        lines = (self.folder / self.file).read_bytes().splitlines()
        for self.line, line in enumerate(lines, 1):
            digest = sha256(line.decode())
            need(digest == self.manifest["policies"][self.line - 1], "it was changed")
            self.policies[digest] = usable(parse(line.decode()))
        self.audit.recount.prepare([*self.policies.values(), *self.keys])
        self.line = len(self.policies) + 1
        need(len(self.policies) == len(self.manifest["policies"]), "the line is missing")
        self.file = ""
        if (self.folder / "seal.jsonl").stat().st_size:
            try:
                self.seals.append(Seal(self.folder / "seal.jsonl", seal_key))
            except WrongUse as error:
                if "seal.jsonl" not in str(error):
                    raise
                raise Fault("seal.jsonl line 1: it is not a seal") from None
            self.check_files(seal_files(self.seals[-1].first))
        need(self.seals or not seal_key, "there is no seal by your sealing key")
        for seal in self.seals:
            need(seal.says["log"] == self.manifest["log"], f"{seal.name} is of another log")
        self.problems += [("", None, message) for message in broken_series(self.seals)]
        for old, new in pairwise(sorted(self.seals[: self.own], key=lambda s: s.says["number"])):
            if (count := new.says["number"] - old.says["number"] - 1) > 0:
                message = f"{count:,} seal(s) are missing between {old.name} and {new.name}"
                self.audit.find("seal_gap", None, None, message)

    def read_roster(self) -> "Roster":
        """Ahead of its thread's own check, because every other thread can rely on it."""
        lines, mark = [], f'"thread":"{ROSTER}"'.encode()
        with (self.folder / "rows.jsonl").open("rb") as file:
            for line in (line for line in file if mark in line):
                with suppress(Fault, *MALFORMED):
                    if parse(text := line[:-1].decode())["thread"] == ROSTER:
                        lines.append(text)
        return Roster(lines, self.policies, self.manifest["log"])

    def next_line(self, name: str) -> str:
        self.file = name
        self.line = self.read[name] = self.read[name] + 1
        if not (line := self.streams[name].readline()).endswith(b"}\n"):
            raise Fault("the line is missing, or its ending was changed")
        return line[:-1].decode()

    def check_threads(self, intact: bool) -> None:
        seen, last, chosen = set[str](), None, self.manifest["chosen"]
        self.chosen = None if chosen is None else set(chosen)
        for _ in range(self.manifest["threads"]):
            entry = parse(self.next_line("threads.jsonl"))
            need(entry.pop("check") == sha256(canonical(entry)), "the line was changed")
            need(entry["n"] == self.line, f"the line of thread number {self.line} is missing")
            need(last is None or last < entry["thread"], "the thread is out of order")
            asked_for = self.chosen is None or entry["thread"] in self.chosen
            need(asked_for or entry["thread"] == ROSTER, "it was not asked for")
            ends = {name: self.read[name] + entry[name[:-6]] for name in STREAMS[1:]}
            found, last = len(self.problems), entry["thread"]
            with self.reporting():
                if not (entry["rows"] == 1 and self.check_archived(entry)):
                    self.check_thread(entry)
            if self.seals:
                seen.add(entry["thread"])
            if len(self.problems) > found and not intact:
                self.notes.append("The threads after the first changed line were not checked.")
                return
            for name, end in ends.items():
                for _ in range(end - self.read[name]):
                    self.next_line(name)
        for name, stream in self.streams.items():
            self.file, self.line = name, self.read[name] + 1
            need(not stream.read(1), "the line is one more than the export lists")
        self.file = ""
        for path in () if self.problems else self.folder.glob("signatures/[!.]*"):
            need(path.name in self.signature_files, f"signatures/{path.name} belongs to no row")
        self.check_absent(seen)

    def check_archived(self, entry: Json) -> bool:
        """Whether the thread is a lone `archived` row. The rows before it are in another folder."""
        start = (stream := self.streams["rows.jsonl"]).tell()
        is_archived = b'"kind":"archived"' in stream.readline()
        stream.seek(start)
        if not is_archived:
            return False
        self.thread = entry["thread"]
        row = parse(line := self.next_line("rows.jsonl"))
        self.seq = seq = row["seq"]
        times = (row["time"], row["first"], row["last"], *(time for _, time in row["passes"]))
        place = (row["kind"], row["log"], row["thread"], row["v"])
        sound = place == ("archived", self.manifest["log"], self.thread, self.manifest["v"])
        sound &= row["v"] > 1 and seq > 1 and len(row) == 11 and all(map(TIME.fullmatch, times))
        sound &= all(re.fullmatch("[0-9a-f]{64}", row[key]) for key in ("archive", "prev"))
        sound &= all(type(name) is str for name, _ in row["passes"])
        need(self.thread != ROSTER, "this thread is never archived")
        need(sound and not entry["values"] + entry["decisions"], "it is no archived thread's row")
        need(sha256(line) == entry["hash"], "the thread's last row was changed")
        self.counts.update({"threads": 1, "rows": 1, "archived threads": 1})
        for name, time in row["passes"]:
            for measure, unknown in self.audit.recount.unknown.items():
                unknown += [time] * fnmatchcase(name, measure[0])
        for number, seal in enumerate(self.seals):
            sealed, expected, _ = seal.heads.get(self.thread, (0, "", ""))
            if sealed:  # Only the archive can be compared with a seal of a still earlier row.
                hashes = {seq: entry["hash"], seq - 1: row["prev"]}
                self.compare(seal, self.thread, seq, hashes.get(sealed, expected))
                seal.rows -= min(sealed, seq - 1) * (hashes.get(sealed, expected) == expected)
            if sealed and number < self.own:
                self.audit.find("archive_unchecked", None, None, ARCHIVED)
            if sealed < seq and row["time"] < seal.earliest and (sealed or seal.whole):
                raise Fault(f"{seal.name} does not cover it: it was written later than its date")
        return True

    def check_older_form(self, thread: "Thread", rows: Json, line: str, decision: Json) -> None:
        # The first release wrote no `unproven`. Whatever its form leaves out is said here instead.
        older = thread.decision(rows, self.roster.of(rows[0]), first_release=True)
        need(line == dump(older), "the rows say otherwise")
        place = f"decisions.jsonl line {self.line} is in an older form"
        if paths := decision["unproven"]:
            self.notes.append(f"{place}, which does not mark as unproven: {', '.join(paths)}.")
        if parts := [part for part in older if older[part] != decision[part]]:
            self.notes.append(f"{place}. Today's reading differs under: {', '.join(parts)}.")
        # Any exporter can choose that form, so it must not pass in silence where it misleads.
        bare = only_marks(decision, self.policies[rows[0]["policy"]]["personal"])
        if parts or (paths and not (bare and thread.proves_keys(rows[0]))):
            message = f"{place}, which shows as recorded what the rows do not prove"
            self.audit.find("older_form", self.thread, rows[0]["request"], message)

    def check_files(self, files: Iterator[tuple[str, bytes]]) -> None:
        for name, content in files:
            same = (self.folder / "signatures" / name).read_bytes() == content
            need(same, f"signatures/{name} was changed")
            self.signature_files.add(name)

    def check_sealed(self, hashes: dict[int, str], times: list[str]) -> None:  # Step 8.
        for number, seal in enumerate(self.seals):
            if head := seal.heads.get(self.thread):
                self.compare(seal, self.thread, len(times), hashes.get(head[0]))
            elif number < self.own and not seal.whole:
                continue  # Your partial seal cannot show that it lacks a thread. The export's must.
            uncovered = range(head[0] if head else 0, len(times))
            if seq := next((at + 1 for at in uncovered if times[at] < seal.earliest), None):
                late = f"it is dated {times[seq - 1]}, but {seal.name} does not cover it"
                self.problems.append((self.thread, seq, f"{late}: it was written later"))

    def sealed_changes(self, row: Json) -> int:
        """The last row of the thread ROSTER that a seal of yours shows to be older than `row`."""
        older = (
            seal.heads.get(ROSTER, (0,))[0]
            for seal in self.seals[: self.own]
            if row["seq"] > seal.heads.get(row["thread"], (0,))[0]
            if seal.whole or row["thread"] in seal.heads
        )
        return max(older, default=0)

    def clock(self, times: list[str]) -> list[str]:
        """For each row, the latest time of any row or seal of yours so far: none can be earlier."""
        floors = [*times, ""]
        for seal in self.seals[: self.own]:
            if self.thread in seal.heads or seal.whole:
                after = min(seal.heads.get(self.thread, (0,))[0], len(times))
                floors[after] = max(floors[after], later(seal.says["time"], 0))
        return list(accumulate(floors, max))

    def compare(self, seal: "Seal", thread: str, length: int, hashed: str | None) -> None:
        if fault := seal.compare(thread, length, hashed):
            newer = seal.heads[thread][2] > self.manifest["time"]
            hint = " (the export claims to be older than that row: ask for a new one)"
            self.problems.append((thread, None, fault + hint * newer))

    def check_absent(self, seen: set[str]) -> None:  # Step 8.
        chosen, since, until = self.chosen, self.manifest["since"], self.manifest["until"]
        for number, seal in enumerate(self.seals):
            if number < self.own:
                enough = chosen is not None and chosen <= seal.heads.keys()
            else:
                enough = (chosen, since, until) != (None,) * 3
            if not (seal.whole or enough):
                self.problems.append(("", None, f"{seal.name} lacks the leaves of some threads"))
            for thread, (_, _, time) in seal.heads.items():
                due = (since or "") <= time <= (until or "~") and (
                    chosen is None or thread in chosen
                )
                if (due or thread == ROSTER) and thread not in seen:
                    self.compare(seal, thread, 0, None)
        for seal in self.distinct_seals():
            if (held := len(seen & seal.heads.keys())) < seal.says["threads"]:
                part = f"the export holds {held:,} of the {seal.says['threads']:,} threads"
                absent = some([*map(repr, sorted(seal.heads.keys() - seen))])
                message = f"{part} of {seal.name}" + (absent and f", and not {absent}")
                self.audit.find("partial_export", None, None, message)

    def distinct_seals(self) -> list["Seal"]:
        """Yours, and the export's unless you hold it too."""
        texts = [seal.text for seal in self.seals]
        return [seal for at, seal in enumerate(self.seals) if texts.index(seal.text) == at]

    def add_notes(self) -> None:
        notes, counts = self.notes, self.counts
        if self.unlisted:
            gates = some([f"{n:,} for {name!r}" for name, n in sorted(self.unlisted.items())])
            notes.append(
                f"{self.unlisted.total():,} request(s) are in the rows and were checked, but the "
                f"export leaves them out of its lists and its report: {gates}."
            )
        if not self.keys:
            notes.append("You gave no keys: the approvers' keys came from the export itself.")
        if not self.own:
            notes.append(
                "You gave no seal: whoever made this export could have left out the newest rows of "
                "a thread, or whole threads."
            )
        for seal in self.distinct_seals():
            source = "" if seal in self.seals[: self.own] else " It came with the export."
            if "timestamp" in seal.first:
                source += " Its timestamp is not checked here; FORMAT.md says how."
            notes.append(seal.note(counts["rows"]) + source)
        notes += self.audit.notes()
        notes.append(f"The export's fingerprint, the hash of SHA256SUMS, is {self.fingerprint}.")


def scope(manifest: Json) -> str:
    chosen, ends = manifest["chosen"], (("from", "since"), ("up to", "until"))
    threads = (
        "all threads" if chosen is None else f"only the thread(s) {some([*map(repr, chosen)])}"
    )
    period = " ".join(f"{word} {manifest[key]}" for word, key in ends if manifest[key])
    period = f"with a row {period}" if period else "of any time"
    withheld = "less personal fields and secrets" if manifest["redacted"] else "less secrets"
    withheld = "with secrets in the clear" if manifest.get("in_clear") else withheld
    if "containing" in manifest:
        threads += f", chosen for holding {manifest['containing']!r}"
        threads += " as whole words" if manifest["whole_words"] else ""
    names = some([*map(repr, manifest.get("names", ()))])
    listed = names and f" It lists only the requests for {names}."
    return f"The export's scope, in its own word: {threads}, {period}, {withheld}.{listed}"


def some(names: Sequence[str], most: int = 20) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


# C. Rules and findings.

NOTES = {
    "erased values": "{} value(s) were erased, each listed by an erasure row.",
    "erased requests": "{} request(s) were erased with their whole thread: what they asked for, "
    "and so whether that met their rule's conditions, is no longer known.",
    "archived threads": "{} thread(s) are archived: their rows are in other folders, unchecked.",
    "withheld values": "{} value(s) are withheld. What stands in for them is the exporter's word.",
    "unknown askers": "For {} signature(s), who asked is erased or withheld: it may be the signer.",
    "revoked keys": "{} signature(s) are by a key that you have revoked. That they are older than "
    "that is the log's word, unless a seal from before the revocation covers them.",
    "other rules": "{} request(s) were made under a rule that your policy does not have.",
    "other people": "{} request(s) or signature(s) are under a policy whose approvers, their names "
    "or their roles are not those of yours. Go by a signer's id.",
    "totals in part": "For {} pass(es), a limit's total could be recounted only in part: earlier "
    "actions are erased, withheld or archived, or are in threads that were not checked.",
    "repeated passes": "{} time(s) an approved action, declared safe to repeat, passed again.",
}
BANDS = ("act", "review", "halt", "deny")  # From the loosest to the strictest.
NO_RULE: Json = {"name": None, "action": None, "when": {}, "band": "deny"}
NO_RULE |= {"roles": [], "quorum": 1, "expires": None}
ORDERINGS = {"lt": operator.lt, "lte": operator.le, "gt": operator.gt, "gte": operator.ge}
OPERATORS = ("eq", "ne", "in", "not_in", "glob", "exists", *ORDERINGS)
UNKNOWN, NO_LIST, NO_ITEM = object(), object(), object()
OVERREACH = "its correction changes what its rule does not let an approver change"
LATE = "its approval is dated in time, but a signature or an earlier row is dated after it expired"
# Of the rows about a request. Python takes 1 and true for the same key.
TYPES: dict[str, type] = dict.fromkeys(
    ("key", "run", "call", "task", "place", "ns", "checkpoint"), str
)
TYPES |= {"attempt": int, "nth": int, "people": int, "roster": int, "checkpoints": dict}
ARCHIVED = "threads in your seal are said to be archived; ask for their folders, and check those"
UNCHECKED = "its correction changes a field that is not shown, and does not seem to be editable"
BORROWED = (
    "it has the idempotency key of a request for another action, so a limit takes it for a retry"
)
AHEAD = "its pass is counted well after its own time, which changes the order in which limits fill"
MISDATED = "its request is dated before an earlier row or after its pass, which moves its deadlines"
EARLY = "its pass or a receipt is dated before a signature that it rests on"
SET_ASIDE = "a person said no, and another row sets that decision aside"
MOVED = "it counts a key for someone who got that key after it had signed"


class Audit:
    """What the check of a whole log gathers, besides its problems."""

    roster: "Roster"

    def __init__(
        self, yours: Sequence[Json], counts: Counter[str], sealed_changes: Callable[[Json], int]
    ) -> None:
        self.files, self.counts, self.sealed_changes = yours, counts, sealed_changes
        self.redacted = False
        self.yours, self.logged = yours, dict[str, Json]()  # Both as the current row knew them.
        self.findings: dict[tuple[str, str | None, str | None, str], None] = {}  # An ordered set.
        self.thread_of: dict[str, str] = {}  # The thread of each request so far.
        self.unevaluated: list[str] = []
        self.runless: list[str] = []
        self.recount = Recount(self)

    @property
    def policies(self) -> list[Json]:
        return [policy for policy in self.yours if policy["rules"]]

    def go_by(self, row: Json, now: str) -> None:
        if "policy" in row:
            last, logged = row.get("roster", 0), self.roster.logged[row["policy"]]
            people = self.roster.people(logged)
            need(
                not last or any(one["seq"] == last for one in people.changes[::-1]), UNKNOWN_CHANGE
            )
            # In the thread of the changes themselves, the rows' order says what came first.
            last = row["seq"] - 1 if (row["thread"], row["kind"]) == (ROSTER, "receipt") else last
            known = last, now, self.sealed_changes(row)
            self.logged[row["policy"]] = people.as_of(*known)
            self.yours = [self.roster.people(p, self.files).as_of(*known) for p in self.files]

    def compare_people(self, logged: Json) -> None:
        """Readers take names and roles from the logged policy, and no signature covers those."""
        theirs, *yours = (
            {id: (one.get("name", id), {*one.get("roles", ())}) for id, one in people.items()}
            for people in (policy["approvers"] for policy in (logged, *self.policies))
        )
        self.counts["other people"] += bool(yours) and theirs not in yours

    def has_key(self, policy: Json, person: str, signer: Signer, now: str) -> bool:
        """A key that another of your policies has enrolled gets no role from this one.

        Nor does one that it lists, unless this one gives that person no keys at all.
        """
        entry = policy["approvers"].get(person, {})
        has_keys = any(map(entry.get, ("keys", "passkeys", "revoked")))
        own = [policy, *(one for one in self.files if not (has_keys and one["rules"]))]
        return trusted(self.yours, person, signer, now) and trusted(own, person, signer, now)

    def approvals(self, policy: Json, receipts: Iterable[Json], now: str) -> Iterable[Json]:
        """One for each key."""
        found = {}
        for receipt, signer in receipts:
            known = self.has_key(policy, person := receipt["approver"], signer, now)
            if known and receipt["statement"]["verdict"] == "approve":
                found[signer.key] = person, receipt
        return found.values()

    def late(self, row: Json, case: "Case", now: str) -> None:
        """`row` is a pass, and `now` the latest time of any row up to it."""
        signed = max((statement["time"] for statement, _ in case.filed), default="")
        created, name = case.row["header"]["created"], case.row["header"]["name"]
        yours = [r for p in self.policies for r in p["rules"] if fnmatchcase(name, r["action"])]
        escalates = any(rule.get("escalate") for rule in (*case.rules, *yours))
        expires = case.deadline[0] != "~" or any(rule["expires"] for rule in yours)
        if (escalates and case.opened > later(created, SKEW)) or (
            expires and created > later(row["time"], SKEW)
        ):
            self.find("misdated_request", row["thread"], row["request"], MISDATED)
        self.dated_back(row, case, signed, now)

    def dated_back(self, row: Json, case: "Case", signed: str, now: str) -> None:
        """`row` is a pass or an approval, and `signed` the latest time that a signer gave."""
        expires = case.due(row).strip("~")
        if expires and max(now, signed) > later(expires, SKEW):
            self.find("late_approval", row["thread"], row["request"], LATE)
        elif signed > later(row["time"], SKEW):
            self.find("late_approval", row["thread"], row["request"], EARLY)

    def admitted_damage(self, thread: str | None, order: "Order") -> None:
        for seq, (code, text) in order.damage:
            self.find(code, thread, None, f"thread {thread!r} {text.format(seq)}")

    def find(self, code: str, thread: str | None, request: str | None, message: str) -> None:
        self.findings[code, thread, request, message] = None

    def notes(self) -> Iterator[str]:
        if self.yours and not self.policies:
            yield "You gave keys but no rules: the rules and roles came from the log itself."
        yield from (text.format(n) for name, text in NOTES.items() if (n := self.counts[name]))
        if self.runless:
            yield (
                "Steps were saved outside any recorded run, so who ran them and their model and "
                f"tool calls are not on record, in thread(s) {some([*map(repr, self.runless)])}."
            )
        if self.unevaluated:
            yield (
                f"For {len(self.unevaluated):,} request(s), a rule's condition could not be "
                f"evaluated, as its field is not disclosed: {some(self.unevaluated)}."
            )


@dataclass
class Case:
    """A request, and what has followed it so far."""

    row: Json
    header_text: str
    digest: str  # This and the next three follow its corrections.
    tags: list[Json]  # The references to its fields.
    fields: list["Field"]
    rules: list[Json]  # Each needs its quorum.
    opened: str  # The latest time of any row up to its own.
    proposed: "Case | None" = None  # As it opened, if it was corrected.
    action: Json = None  # Its proven fields alone, as `tree` gives them.
    whole: bool = False  # Whether those are all.
    leaves: dict[Json, Json] = field(default_factory=dict)  # The same fields by path.
    askers: list[Json] = field(default_factory=list)
    all_askers: bool = False
    kinds: Counter[object] = field(default_factory=Counter)  # Also by kind and attempt.
    noes: list[tuple[str, list[str]]] = field(default_factory=list)  # Each verdict and who gave it.
    decided: str | None = None  # The verdict that stands.
    after_no: str | None = None  # The rejected request that this one replaces, even indirectly.
    deciders: Json = None  # Those whom the last decision names.
    counted: Json = None  # What the receipts before a row come to: as filed, and by key holder.
    signed: str | None = None  # What they come to with the last receipt, under its policy.
    filed: list[Json] = field(default_factory=list)  # Each receipt's statement and signature.
    answered: int = 0  # The row of its last receipt.
    closed: str | None = None  # The kind of the last row that closed it.
    repeatable: bool = False  # Its first pass declared it safe to repeat.
    erased: bool = False  # One of its fields was erased.
    cancelled: bool = False
    held_by: "Case | None" = None  # The earlier request whose stricter rule it has.
    was_due: str = ""  # When it expired before its last correction.
    logged_rules: Json = None  # Those among which the logged policy's limits chose.

    def read(self, tags: list[Json], thread: "Thread", personal: Sequence[str]) -> None:
        self.tags, self.fields = tags, [*map(thread.field, tags)]
        check_fields(self.fields, personal)
        proven = [each for each in self.fields if each.state == "proven"]
        self.action = tree((each.path, each.leaf) for each in proven).get("action", UNKNOWN)
        self.leaves = {each.path: spelt(each.leaf) for each in proven if each.path[0] == "action"}
        self.whole, (self.askers, self.all_askers) = len(proven) == len(tags), askers(self.fields)
        self.erased |= any(d in thread.erased for tag in tags for d in tag.values())

    def correct(self, tags: list[Json]) -> None:
        """The corrected request's header names the digest that it had before."""
        self.was_due = self.deadline[0]
        self.proposed, self.rules = self.proposed or replace(self), self.rules[:1]
        self.digest = request_digest(f'{{"corrects":"{self.digest}",{self.header_text[1:]}', tags)

    @property
    def traits(self) -> dict[Json, Json]:
        """What is proven of the proposed action. No two attempts at one action differ in any."""
        asked = self.proposed or self
        paths = {"paths": {*asked.leaves}} if asked.whole else {}
        own = (one for one in asked.fields if one.state == "proven" and one.path[0] == "action")
        exactly = {each.path: (kind_of(each.leaf), each.leaf) for each in own}
        return {**exactly, **paths, "name": self.row["header"]["name"]}

    @property
    def deadline(self) -> tuple[str, bool]:
        """When it expires, and whether that denies the action. A correction's rule can be first."""
        header = self.row["header"]
        ends = [header["expires"] or "~"]
        ends += [later(header["created"], r["expires"]) for r in self.rules[1:] if r["expires"]]
        return min(ends), self.rules[ends.index(min(ends))].get("on_expiry") == "deny"

    def due(self, row: Json) -> str:
        """The deadline that a row had to meet. A correction does not set its own."""
        return self.was_due if row["kind"] == "receipt" and "fields" in row else self.deadline[0]

    @property
    def forms(self) -> list["Case"]:
        return [self, *filter(None, [self.proposed])]

    @property
    def used(self) -> bool:
        return bool(self.kinds["pass"] or self.kinds["stopped"])


class Requests:
    """One thread's requests, row by row: all about them that takes no signature to check."""

    def __init__(self, thread: "Thread", order: "Order", audit: Audit) -> None:
        self.thread, self.order, self.audit, self.policies = thread, order, audit, audit.logged
        audit.runless += order.runless
        self.cases: dict[str, Case] = {}
        self.objected: dict[str, list[Case]] = {}  # Those rejected or corrected, by gate.
        self.by_key: dict[str, Json] = {}  # What is proven of the action with each key.
        self.rejected: dict[str, list[Case]] = {}  # Those with a rejection, by the gate's name.
        self.replaced: dict[str, set[str]] = {}  # The requests that each is said to replace.

    def find(self, code: str, case: Case, message: str) -> None:
        self.audit.find(code, case.row["thread"], case.row["request"], message)

    def finish(self, signed: Json, clock: list[str]) -> None:
        """Readers count the receipts themselves, so leaving out a `decision` row hides nothing."""
        for name, case in self.cases.items():
            rule, receipts = case.row["header"]["rule"], signed[name]
            if case.noes and case.decided == "approve":
                self.find("reopened_rejection", case, SET_ASIDE)
            if rule["band"] != "review" or case.decided or case.noes or not receipts:
                continue
            self.audit.go_by(receipts[-1][0], now := clock[case.answered - 1])
            yours = self.audit.yours
            people = {r["approver"] for r, by in receipts if trusted(yours, r["approver"], by, now)}
            if case.signed == "approve" or len(people) >= rule["quorum"]:
                self.ask_your_policies(receipts[-1][0] | {"kind": "decision"}, case, receipts, now)

    def check_id_and_times(self, row: Json) -> None:
        first = self.audit.thread_of.setdefault(row["request"], row["thread"])
        need(first == row["thread"], f"the request's id is also used in thread {first!r}")
        header, time, span = row["header"], row["time"], row["header"]["rule"]["expires"]
        dated = later(time, -SKEW) <= header["created"] <= later(time, SKEW)
        dated = dated and later(header["created"], 0) == header["created"]  # No offset from UTC.
        need(dated, "the request is not dated as its row is")
        need((end := header["expires"]) is None or later(end, 0) == end, "its expiry is malformed")
        in_time = not span or (header["expires"] or "~") <= later(header["created"], span)
        need(in_time, "the request expires later than its rule allows")

    def open(self, row: Json, header_text: str, now: str) -> None:  # Step 4.
        self.check_id_and_times(row)
        rule, logged = terms(row["header"]["rule"]), self.policies[row["policy"]]
        case = Case(row, header_text, row["digest"], [], [], [rule], now)
        case.read(row["fields"], self.thread, logged["personal"])
        enrols = row["thread"] == ROSTER and rule["name"] == "[enrolment]"
        if enrols or "change" in row:
            as_signed = enrols and "enrolment" in logged and shows_its_change(row)
            need(as_signed, "its change of approvers is not the one that is signed")
        if "replaces" in row:
            need(row["replaces"] in self.cases, "it replaces no request of the thread")
            old = self.cases[row["replaces"]]
            case.after_no = row["replaces"] if old.noes else old.after_no
        linked = self.replaced.pop(row["request"], set()) <= {row.get("replaces")}
        need(linked, "it does not name the request that it is said to replace")
        self.cases[row["request"]] = case
        possible, unknown = matches(logged, case)
        case.logged_rules = possible
        # After a rejection, or an attempt of unknown outcome, a gate keeps a stricter earlier rule.
        held = any(covers(rule, other) and not covers(other, rule) for other in possible)
        if held and rule["band"] == "halt":
            case.held_by = next(self.holders(case), None)
        denial = ("act", "deny") if logged.get("observe") else ("deny", None)
        denies = (rule["band"], rule.get("observed")) == denial
        right = rule in possible or case.held_by or (unknown and denies)
        right = right and (row["header"]["rule"].get("why") is None or denies)
        need(right, "the logged policy does not give this action the recorded rule")
        self.audit.compare_people(logged)
        if self.audit.policies:
            yours = [NO_RULE, *chain(*map(all_rules, self.audit.policies))]
            if row["header"]["rule"].get("why"):  # Any rule denies what it cannot judge.
                yours = [*map(denying, yours)]
            self.audit.counts["other rules"] += rule not in (*yours, *map(observed, yours))
        if rule["band"] in ("act", "review"):  # The rule itself lets the action through.
            self.ask_your_policies(row, case, (), row["time"])
        if row["seq"] < self.order.emptied:
            self.audit.counts["erased requests"] += 1
        elif "change" not in row:
            self.report_undisclosed(case, logged, unknown)

    def check_correction(self, row: Json, case: Case) -> None:  # Step 5.
        rule, tags, before = case.rules[0], case.tags, case.fields
        waits = rule.get("editable") and not (case.decided or case.noes)
        need(waits and row["statement"]["verdict"] == "approve", "it takes no correction")
        opening, logged = self.policies[case.row["policy"]], self.policies[row["policy"]]
        case.read(row["fields"], self.thread, opening["personal"])
        need(len(tags) == len(case.tags) and tags != case.tags, OVERREACH)
        for at in (at for at, tag in enumerate(tags) if tag != case.tags[at]):
            old, new = before[at], case.fields[at]
            shown = [each for each in (old, new) if each.state == "proven"]
            same = len({(each.path, kind_of(each.leaf)) for each in shown}) < 2
            allowed = all(kind_of(each.leaf) and is_editable(rule, each.path) for each in shown)
            need(old.personal == new.personal and same and allowed, OVERREACH)
            hidden = not shown and row["seq"] > self.order.emptied
            if hidden and not (old.path == new.path and is_editable(rule, old.path, False)):
                self.find("unchecked_correction", case, UNCHECKED)
        self.objected.setdefault(case.row["header"]["name"], []).append(case)
        case.rules += [terms(row["also"])] if "also" in row else []
        possible, unknown = matches(logged, case)
        further = ([] if outlasts(rule, r) else [r] for r in possible if r["band"] != "deny")
        need(case.rules[1:] in further, "the logged policy asks for more for the corrected action")
        if row["seq"] > self.order.emptied:
            self.report_undisclosed(case, opening, unknown)

    def holders(self, case: Case) -> Iterator[Case]:
        """The rejected requests, and the signed ones that it replaces, whose rule it has.

        Each is in the form that got that rule: as proposed, or as corrected.
        """
        # An erasure withdraws a corrected request, so that nothing replaces it.
        row, objected = case.row, self.objected.get(case.row["header"]["name"], ())
        earlier = [each for each in objected if each.noes or each.closed]
        while old := self.cases.get(row.get("replaces")):
            row = old.row
            earlier += [old] * bool(old.kinds["pass"] or old.proposed)
        for old in earlier:
            forms = [(old.rules[0], old)]
            for also in old.rules[1:] if old.noes else ():
                corrected = replace(old, proposed=None, held_by=None)
                forms.append((terms(also | {"editable": None}), corrected))
            for rule, form in forms:
                if case.rules[0] in (rule, terms(rule | {"escalate": None})):
                    yield form

    def report_undisclosed(self, case: Case, logged: Json, unknown: set[str]) -> None:
        yours, fields = self.audit.policies, case.fields
        unknown = unknown.union(*(matches(policy, case)[1] for policy in yours))
        if unknown:
            place = f"request {case.row['request']} of thread {case.row['thread']!r}"
            place += f" ({', '.join(sorted(unknown))})"
            self.audit.unevaluated += [place] * (place not in self.audit.unevaluated[-1:])
        # A forged policy could call the amount personal, so yours must name the same keys.
        agreed = not yours or {*logged["personal"]} <= {k for p in yours for k in p["personal"]}
        states, section = Counter[str](), ""
        for at, each in enumerate(fields):
            section = each.path[0] if each.state == "proven" else section
            # The askers and the history are about people, and may be erased. But an erased field's
            # path is unproven, so a proven field before it must show that the action has ended.
            of_people = section in SECTIONS[2:] and each.path and each.path[0] in SECTIONS[3:]
            of_people = of_people and at >= case.row.get("people", 0)
            states[each.state] += not (of_people or (each.personal and agreed))
        # No signature covers the mark that a field is personal, so also see what the rules needed.
        if not (states["erased"] or states["withheld"] or case.whole):
            state = "erased" if any(each.state == "erased" for each in fields) else "withheld"
            states[state] = lacking(yours or [logged], case)
        if states["erased"]:
            message = f"{states['erased']} signed field(s) that are not personal were erased"
            self.find("erased_field", case, message)
        redacts = self.audit.redacted and any(policy["personal"] for policy in yours or [logged])
        if not redacts and any(each.state == "withheld" for each in fields):
            message = "a signed field is withheld, though only secrets were to be left out"
            self.find("withheld_field", case, message)
        elif states["withheld"] and unknown:
            message = "a signed field that is not personal is withheld, and a rule may turn on it"
            self.find("withheld_field", case, message)

    def follow(self, row: Json, receipts: Sequence[Json], now: str) -> None:
        """`receipts` are the request's so far, with their signers. `now` is the latest time yet."""
        case, kind, attempt = self.cases[row["request"]], row["kind"], row.get("attempt")
        band, kinds = case.row["header"]["rule"]["band"], case.kinds
        need(kind in OF_A_CHANGE or "change" not in case.row, "no gate takes this request")
        if "change" in case.row and kind in ("cancelled", "withdrawn"):
            need(not case.filed, "it calls off a change of approvers that was answered")
        if kind == "pass":
            known = self.by_key.setdefault(case.row["key"], {})
            if sum(known.setdefault(name, trait) != trait for name, trait in case.traits.items()):
                self.find("borrowed_key", case, BORROWED)
            if row.get("counted", "") > later(row["time"], SKEW):
                self.find("limit_total", case, AHEAD)
        if kind == "receipt":
            need(band in ("halt", "review"), "a rule decided the request, not a person")
            need(
                is_receipt(row["statement"], row["signature"]), "it does not have the recorded form"
            )
            need("fields" in row or "also" not in row, "it does not have the recorded form")
            if "fields" in row:
                self.check_correction(row, case)
            self.check_role(case, row, receipts[-1][1], now)
            self.audit.counts["signatures"] += 1
            self.audit.counts["unknown askers"] += not case.all_askers
            if (verdict := row["statement"]["verdict"]) == "approve":
                self.audit.dated_back(row, case, row["statement"]["time"], now)
            else:
                case.noes.append((verdict, [row["approver"]]))
                self.objected.setdefault(case.row["header"]["name"], []).append(case)
                if case.row["seq"] > self.order.emptied:
                    self.rejected.setdefault(case.row["header"]["name"], []).append(case)
        elif kind == "decision":
            need(not case.decided, "the request has a decision already")
            need(not kinds["stopped"], "it decides a request that its gate has answered")
            case.deciders = row["approvers"]
            if (row["verdict"], case.deciders) not in (*case.noes, case.counted[0]):
                self.find("moved_key", case, MOVED)
            if (band, row["verdict"]) == ("review", "approve"):  # No pass weighs these receipts.
                self.ask_your_policies(row, case, receipts, now)
        elif kind in ("carried", "bound"):
            moved = {"ns", "checkpoint"} if kind == "carried" else {"task", "checkpoints"}
            placed = moved <= row.keys() and "" in row.get("checkpoints", [""])
            need(placed, "it does not have the recorded form")
        elif kind == "reopened":
            need(case.decided, "it reopens a request that was not decided")
            need(not case.used, "it reopens a request that its gate has answered")
        elif kind == "stopped":
            verdicts = ["deny"] if band == "deny" else [verdict for verdict, _ in case.noes]
            verdicts = verdicts or unsigned_verdicts(case, row["time"])
            need(row["verdict"] in verdicts, "no rule and no signature stopped the action so")
        elif kind == "cancelled":
            waits = band == "halt" and not (case.used or case.closed or case.noes or case.cancelled)
            need(waits, "it cancels a request at which no gate waits for an answer")
            case.cancelled = True
        elif kind in ("result", "outcome") and kinds["pass", attempt]:
            need(not kinds[kind, attempt], f"the attempt has another {kind} already")
            if kind == "result" and kinds["finished", attempt]:
                self.find(
                    "late_result", case, "its result was recorded after its step had finished"
                )
            kinds["finished", attempt] += kind == "outcome" and row.get("ended") == "finished"
        elif kind in ("result", "outcome"):  # A task whose action was rejected also ends.
            was_rejected = (kind, attempt) == ("outcome", 1) and kinds["stopped"] and band != "deny"
            need(was_rejected, f"no pass stands behind this {kind}")
        elif kind == "pass":
            self.audit.counts["repeated passes"] += band == "halt" and attempt > 1
            if rejected := self.overridden(case):
                message = f"the action was let through after a person said no to request {rejected}"
                self.find("passed_after_rejection", case, message)
            ways = self.ask_your_policies(row, case, receipts, now)
            self.audit.recount.add(row, case, self.thread, self.policies[row["policy"]], ways)
            if would := case.rules[0].get("observed"):
                message = f"was let through by observe, where its rule says {would}"
                self.find("observed", case, f"{case.row['header']['name']!r} {message}")
        self.check_sequence(row, case)
        kinds.update([kind, (kind, attempt)])

    def check_sequence(self, row: Json, case: Case) -> None:
        """Whether a gate can write this row next, whatever the signatures behind it."""
        kind, kinds, band = row["kind"], case.kinds, case.row["header"]["rule"]["band"]
        # A review takes receipts after its pass, until it is decided or withdrawn.
        reviewing = band == "review" and not case.decided and case.closed != "withdrawn"
        if case.closed and not case.used:
            harmless = ("refused", "carried", "bound", "notified")
            need(kind in harmless, "the request was closed before this row")
        if case.cancelled:
            signing = ("receipt", "decision", "reopened")
            need(kind not in signing, "the request was cancelled before this row")
        if kind == "receipt":
            receipt = row["statement"], row["signature"]
            need(receipt not in case.filed, "the receipt was filed already")
            case.filed.append(receipt)
            case.answered = row["seq"]
            undecided = not all(verdict for verdict, _ in case.counted)
            done = case.used or (case.decided and "change" in case.row)
            takes = undecided and (reviewing or not done)
            need(takes, "the request was decided before this receipt")
            in_time = receipt[0]["verdict"] != "approve" or row["time"] < case.due(row)
            need(in_time, "an approval was filed after the request expired")
        elif kind in ("decision", "reopened"):  # Only a finding: the first release wrote these.
            need(band in ("halt", "review"), "a rule decided the request")
            said_no = case.noes and row.get("verdict") == "approve"
            if said_no or (kind == "reopened" and case.decided != "approve"):
                self.find("reopened_rejection", case, SET_ASIDE)
            case.decided = row["verdict"] if kind == "decision" else None
        elif kind == "pass" and band == "halt" and not kinds["pass"]:
            decided = case.decided == "approve" and ("approve", case.deciders) in case.counted
            need(decided, "no decision names the signatures on which the action passed")
            case.repeatable = bool(row.get("idempotent"))
        elif kind == "pass" and band == "halt":
            if kinds["returned", kinds["pass"]] or not case.repeatable:
                message = (
                    "one approval let the action through again, though it had returned or was not "
                    "declared safe to repeat at first"
                )
                self.find("repeated_pass", case, message)
        elif kind == "stopped":
            need(not kinds["stopped"], "the request was stopped already")
            # The first release could pass after a rejection. That pass gets a finding of its own.
            decided = row["verdict"] in ("deny", "expired", "cancelled", case.decided)
            need(decided or (band == "halt" and case.used), "no decision stands behind this stop")
        elif kind == "result" and "returned" in row:
            need("error" not in row, "the action both returned and failed")
            kinds["returned", row["attempt"]] += not row.get("lossy")
        elif kind == "withdrawn":
            waits = not case.used or (reviewing and case.erased)
            need(waits, "it withdraws a request at which no gate waits")
            case.closed = kind
        elif kind == "replaced":
            case.closed = kind
            self.replaced.setdefault(row["by"], set()).add(row["request"])

    def check_role(self, case: Case, receipt: Json, signer: Signer, now: str) -> None:
        """Checks every signer's role. `ask_your_policies` sees only approvals that were used."""
        recorded, person = case.row["header"]["rule"], receipt["approver"]
        for policy in self.audit.policies:
            # Whoever wrote the log chose the recorded rule, so prefer the roles that yours names.
            # Where your rule names none for this band, the recorded roles count.
            rules = [rule for form in case.forms for rule in matches(policy, form)[0]]
            rules += kept(case, self.audit.policies)
            rules = [rule for rule in rules if rule["band"] in ("halt", recorded["band"])]
            named, entry = [r for r in rules if r["roles"]], policy["approvers"].get(person, {})
            named = named or [recorded]
            if "change" in case.row:  # Only an [enrolment] of yours says who is an admin.
                named = all_rules(policy)[: "enrolment" in policy]
            has_key = self.audit.has_key(policy, person, signer, now)
            if has_key and any(may_sign(entry, rule, case, receipt) for rule in named):
                return
        if self.audit.policies:
            message = "signed, and no policy of yours gives them a role for this action"
            self.find("outside_policy", case, f"{person} {message}")

    def overridden(self, case: Case) -> str | None:
        """The rejected request that this pass goes against, with a caveat if it is unsure."""
        if case.noes:
            return str(case.row["request"])
        signed = case.row["header"]["rule"]["band"] == "halt"
        for old in self.rejected.get(case.row["header"]["name"], ()):
            if signed and not self.outranks(old, case.row):
                continue
            for form in old.forms:
                if form.whole and case.whole:
                    if form.leaves == case.leaves:
                        return str(old.row["request"])
                elif all(form.leaves.get(path, leaf) == leaf for path, leaf in case.leaves.items()):
                    return f"{old.row['request']}, which is the same in all that is disclosed"
        return None if signed else case.after_no

    def outranks(self, no: Case, request: Json) -> bool:
        """People can sign anew for what was rejected, so only a later no outranks their approval:
        one for the same call, or one that came after another run took the thread to a later step.
        """
        if no.answered < request["seq"]:
            return False
        at = {"": None} | request["checkpoints"]
        one, other = (  # An edit changes the ids in a task's name.
            (re.sub(":[^|]*", "", row["task"]), row["place"], row.get("nth", 0))
            for row in (no.row, request)
        )
        return one == other or any(
            at.get(step.get("ns", ""), step["checkpoint"]) != step["checkpoint"]
            for step in self.order.steps
            if request["seq"] < step["seq"] < no.answered and step.get("run") != request.get("run")
        )

    def ask_your_policies(self, row: Json, case: Case, receipts: Sequence[Json], now: str) -> Json:
        """Whether one of them would have let the action through at this row, on these receipts.

        Returns for each the rules that its limits choose from, each with that answer.
        """
        header, recorded, ways = case.row["header"], case.rules[0], []
        time, waited = row["time"], recorded["band"] == "halt" and not case.proposed
        if row["kind"] == "pass":  # Whatever its date, it came after the signatures and the rows.
            last = max([now, *(statement["time"] for statement, _ in case.filed)])
            time = max(time, later(last, -SKEW))

        def needs_review(policy: Json) -> bool:
            """A gate asks for none besides if it waits under another rule: an earlier request's, a
            corrected action's, or the next one because a limit was full."""
            halting = [rule for rule in matches(policy, case)[0] if rule["band"] == "halt"]
            held = any(lets_through(r, policy) for r in halting + kept(case, self.audit.policies))
            return row["kind"] == "decision" or (waited and not held)

        def lets_through(rule: Json, policy: Json) -> bool:
            if rule["band"] != "halt" and not (rule["band"] == "review" and needs_review(policy)):
                return bool(BANDS.index(rule["band"]) <= min(BANDS.index(recorded["band"]), 1))
            entries, yeses = policy["approvers"], self.audit.approvals(policy, receipts, now)
            people = {who for who, r in yeses if may_sign(entries.get(who, {}), rule, case, r)}
            enough = len(people) >= rule["quorum"]
            end = later(header["created"], rule["expires"]) if rule["expires"] else "~"
            return bool(enough and time < end)

        for policy in self.audit.policies:
            possible, unknown = matches(policy, case)
            ways.append([(rule, lets_through(rule, policy)) for rule in possible])
            if unknown:  # Where erasure leaves several rules possible, the recorded may settle it.
                own = [allows for rule, allows in ways[-1] if rule in case.rules]
                ways[-1] = [(NO_RULE, all(own or [allows for _, allows in ways[-1]]))]
            offered = correctable(case, policy, self.audit.policies) if case.proposed else ()
            if case.proposed and not any(lets_through(rule, policy) for rule in offered):
                ways[-1] = [(NO_RULE, False)]
        if ways and not any(allows for way in ways for _, allows in way):
            self.find("outside_policy", case, outside(case))
        return ways


def kept(case: Case, yours: Sequence[Json]) -> list[Json]:
    """Your halt rules for whichever request holds this one to its rule, whatever today's says.

    That is an earlier request, or this one once it is corrected.
    """
    first = case
    while first.held_by:
        first = first.held_by
    first = first.forms[-1]
    shown, holder_shown = (any(f.state == "proven" for f in one.fields) for one in (case, first))
    if first is case or (shown and not holder_shown):  # An erased one could have had any rule.
        return []
    return [rule for each in yours for rule in matches(each, first)[0] if rule["band"] == "halt"]


def correctable(case: Case, policy: Json, yours: Sequence[Json]) -> list[Json]:
    """The policy's rules for the action as proposed that let an approver change what was changed.

    A request that is held has its holder's rule, which can be from an earlier policy.
    """
    rules, unknown = matches(policy, proposed := case.forms[-1])
    held = []
    for today, old in product(rules, kept(case, yours)):
        rule = old if covers(old, today) else terms(old | {"escalate": None})
        held += [rule] * (covers(rule, today) and not covers(today, rule))
    changed = [
        (each.path, each.state == "proven")
        for at, tag in enumerate(proposed.tags)
        for each in (form.fields[at] for form in case.forms)
        if tag != case.tags[at] and each.path
    ]

    def allows(rule: Json) -> bool:
        editable = rule["band"] == "halt" and rule.get("editable")
        return bool(editable) and all(is_editable(rule, *each) for each in changed)

    # If it depends on which rule the limits chose, the gate must have chosen among the same rules.
    if not (unknown or all(map(allows, rules)) or rules == case.logged_rules):
        rules, held = [], [rule for rule in held if case.held_by or len(rules) == 1]
    return [*filter(allows, rules + held)]


def outside(case: Case) -> str:
    return (
        f"{case.row['header']['name']!r} was let through under rule {case.rules[0]['name']!r} of "
        f"policy {case.row['policy'][:12]}; no policy of yours is shown to allow it as it was"
    )


def request_digest(header_text: str, tags: Sequence[Json]) -> str:
    fields = sorted(digest for tag in tags for digest in tag.values())
    return sha256(header_text.replace('"head":', f'"fields":{dump(fields)},"head":', 1))


def has_quorums(case: Case, approvals: dict[str, Json], policy: Json, row: Json) -> bool:
    """`approvals` has a receipt for each person. One person can count for both rules."""
    for rule in case.rules:
        signed = ((policy["approvers"][person], one) for person, one in approvals.items())
        able = [not rule["roles"] or may_sign(who, rule, case, one, row) for who, one in signed]
        if sum(able) < rule["quorum"]:
            return False
    return True


def is_editable(rule: Json, path: tuple[Json, ...], whole: bool = True) -> bool:
    """A withheld path is not `whole`: it ends at its personal key."""

    def names(key: str, step: Json) -> bool:
        if type(step) is int:
            return key == "*" or bool(re.fullmatch("[0-9]{1,9}", key) and int(key) == step)
        return bool(key == step != "*")

    patterns = (["action", *dotted.split(".")] for dotted in rule["editable"])
    patterns = (keys if whole else keys[: max(len(path), 2)] for keys in patterns)
    return any(len(keys) <= len(path) and all(map(names, keys, path)) for keys in patterns)


def kind_of(leaf: Json) -> str | None:
    return {str: "text", int: "number", float: "number", bool: "boolean"}.get(type(leaf))


def is_receipt(said: Json, signature: Json) -> bool:
    """Whether they have just the parts that FORMAT.md lists."""
    of_passkey = {"key", "authenticator_data", "client_data_json", "signature"}
    parts = {"sshsig": {"armored"}, "webauthn": of_passkey}[signature["format"]]
    named = said.keys() == {"v", "request", "digest", "verdict", "time", "reason"}
    verdict = said["verdict"] in ("approve", "reject", "request_changes")
    plain = named and dump(said["v"]) == "1" and verdict and TIME.fullmatch(said["time"])
    return bool(plain) and signature.keys() == {"format", *parts}


def may_sign(person: Json, rule: Json, case: Case, receipt: Json, *counting: Json) -> bool:
    """Whether they had a role for this receipt. `counting` are later rows that rely on it."""
    roles = {*rule["roles"]}
    if more := rule.get("escalate"):
        start = later(case.row["header"]["created"], more["after"])
        filed = min(row["time"] for row in (receipt, *counting))
        if filed >= start and receipt["statement"]["time"] >= later(start, -SKEW):
            roles.update(more["roles"])
    return not roles.isdisjoint(person.get("roles", ()))


def spelt(leaf: Json) -> Decimal | str:
    """So that 17, 17.0 and "17.00" are equal."""
    return dump(leaf) if (exact := number(leaf)) is None else exact


def unsigned_verdicts(case: Case, time: str) -> list[str]:
    """How a request that needs signatures can end without them at this time."""
    header = case.row["header"]
    if case.kinds["pass"] or header["rule"]["band"] != "halt":
        return []
    end, denies = case.deadline
    expired = denies and time >= end and not case.closed
    return ["cancelled"] if case.cancelled else ["expired"] * expired


def terms(rule: Json) -> Json:
    found = {key: rule[key] for key in NO_RULE} | {"roles": sorted({*rule["roles"]})}
    if more := rule.get("escalate"):
        found["escalate"] = {"after": more["after"], "roles": sorted({*more["roles"]})}
    found |= {key: rule[key] for key in ("limits", "editable", "observed") if rule.get(key)}
    return found | ({"on_expiry": "deny"} if rule.get("on_expiry") == "deny" else {})


def denying(rule: Json) -> Json:
    """A rule as it is recorded when it cannot judge the action."""
    return terms(rule | {"band": "deny", "limits": (), "editable": ()})


def observed(rule: Json) -> Json:
    """A rule as it is recorded under `observe`."""
    unset = dict.fromkeys(("expires", "on_expiry", "escalate", "editable"))
    overridden = {"band": "act", "observed": rule["band"]}
    return rule if rule["band"] == "act" else terms(rule | unset | overridden)


def outlasts(rule: Json, other: Json) -> bool:
    """Like `covers`, and it also allows no more time."""
    soon = (rule["expires"] or float("inf")) <= (other["expires"] or float("inf"))
    return covers(rule, other) and (soon or rule["band"] != other["band"])


def covers(rule: Json, other: Json) -> bool:
    """Whether this rule asks for at least the signatures that the other asks for."""
    if rule["band"] != other["band"]:
        return BANDS.index(rule["band"]) > BANDS.index(other["band"])
    if more := rule.get("escalate"):
        theirs = other.get("escalate", more | {"roles": ()})
        as_late = theirs["roles"] if theirs["after"] <= more["after"] else ()
        if not {*more["roles"]} <= {*other["roles"], *as_late}:
            return False
    return bool(rule["quorum"] >= other["quorum"] and {*rule["roles"]} <= {*other["roles"]})


def matches(policy: Json, case: Case) -> tuple[list[Json], set[str]]:
    """The rules that can have been the first to match, and the fields that leave that open."""
    possible, unknown = list[Json](), set[str]()
    for rule in all_rules(policy):
        if not fnmatchcase(case.row["header"]["name"], rule["action"]):
            continue
        when = rule["when"]
        values = {path: look_up(case, path) for path in when}
        hidden = {path for path in when if UNKNOWN in values[path]}
        outcomes = outcomes_of(when, values, {"exists"})  # These are tried first.
        outcomes = outcomes or outcomes_of(when, values, {*OPERATORS})
        sure = not any("exists" in when[path] for path in hidden) if outcomes else not hidden
        for limit in () if outcomes else rule.get("limits", ()):
            for path in filter(None, (*limit["per"], limit["sum"])):
                [value] = look_up(case, path)
                if value is UNKNOWN:
                    hidden.add(path)
                elif number(value) is None if path == limit["sum"] else not kind_of(value):
                    outcomes.add(None)
        if outcomes != {False}:  # A rule that meets a value which it cannot judge denies.
            possible.append(denying(rule) if outcomes else rule)
            if sure and "limits" not in possible[-1]:
                break
        unknown |= hidden
    else:
        possible.append(NO_RULE)
    enrols = "enrolment" in policy and possible[0]["name"] == "[enrolment]"
    return [*map(observed, possible)] if policy.get("observe") and not enrols else possible, unknown


def outcomes_of(when: Json, values: Json, tests: set[str]) -> set[bool | None]:
    """Has False if one of these conditions is not met, and None if one cannot judge its value."""
    found: set[bool | None] = set()
    for path, own in when.items():
        for test in tests.intersection(own):
            known = [value for value in values[path] if value is not UNKNOWN]
            found.update(holds(value, test, own[test]) for value in known)
    return found - {True}


def lacking(policies: Sequence[Json], case: Case) -> int:
    """How many fields, unproven and not personal, the action must have had to get its rule.

    A condition on an absent field denies. If none of the policies can have given that rule, every
    condition counts that could not be evaluated.
    """
    rule, name, counts = case.rules[0], case.row["header"]["name"], []
    giving = [policy for policy in policies if rule in matches(policy, case)[0]]
    for policy in () if "deny" in (rule["band"], rule.get("observed")) else giving or policies:
        names, unknown = [each["name"] for each in policy["rules"]], matches(policy, case)[1]
        tried = policy["rules"][: names.index(rule["name"]) + 1 if giving else None]
        needed = {
            path
            for each in tried
            if fnmatchcase(name, each["action"])
            if not any("exists" in tests for tests in each["when"].values())
            for path in unknown.intersection(each["when"])
            if all(value is UNKNOWN for value in look_up(case, path))
        }
        counts.append(sum({*policy["personal"]}.isdisjoint(path.split(".")) for path in needed))
    return min(counts, default=0)


def look_up(case: Case, path: str) -> list[Json]:
    """The proven leaf at this path or, with `*` in it, that of each item. None if it is absent."""
    absent: Json = (None,) if case.whole else UNKNOWN

    def step(node: Json, key: str) -> list[Json]:
        is_list = type(node) is dict and type(next(iter(node))) is int
        if node is UNKNOWN or node is NO_LIST or node is NO_ITEM:
            return [node]
        if key == "*" and node != (None,):
            return [*node.values()] if is_list else [NO_ITEM] if node == ([],) else [NO_LIST]
        if type(node) is not dict:
            return [(None,)]
        return [node.get(int(key) if is_list and re.fullmatch("[0-9]{1,9}", key) else key, absent)]

    nodes, keys = [case.action], path.split(".")
    for key in keys:
        nodes = [inner for node in nodes for inner in step(node, key)]
    more = [UNKNOWN] * ("*" in keys and not case.whole)  # The list may have had more items.
    return [node[0] if type(node) is tuple else node for node in nodes] + more


def holds(value: Json, test: str, operand: Json) -> bool | None:
    """Whether a condition holds. None if it cannot judge this value."""

    def compare(option: Json, how: Json) -> bool | None:
        if (left := number(value)) is not None and (right := number(option)) is not None:
            return bool(how(left, right))
        alike = how is operator.eq and type(value) is type(option) and type(value) in (str, bool)
        return value == option if alike else None

    if value is NO_ITEM:  # An empty list meets no condition.
        return False
    if test == "exists":
        return None if value is NO_LIST else (value is not None) == operand
    if test == "glob":
        return fnmatchcase(value, operand) if type(value) is str else None
    options = operand if test in ("in", "not_in") else [operand]
    answers = {compare(option, ORDERINGS.get(test, operator.eq)) for option in options}
    return None if answers == {None} else (True in answers) != (test in ("ne", "not_in"))


def number(value: object) -> Decimal | None:
    """A number as a person reads it. "50.00" is one too, but "007" and "12e4" are ids."""
    digits = type(value) is str and re.fullmatch(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?", value)
    return Decimal(str(value)) if digits or type(value) in (int, float) else None


# D. What a row may claim.

OF_TASKS = {"write", "error", "pause", "answer"}
OF_THREADS = OF_TASKS | {"run", "end", "checkpoint", "adopted", "deleted", "pruned", "model"}
OF_THREADS |= {"tool", "erased", "hold", "unhold", "refused"}
OF_REQUESTS = {"request", "receipt", "decision", "reopened", "pass", "stopped", "result"}
OF_REQUESTS |= {"outcome", "replaced", "withdrawn", "carried", "bound", "refused"}
READOPTED = ("unrecorded_steps", "went on without the log before row {}")
OF_REQUESTS |= {"cancelled", "notified"}
# By the field with which a row reports damage: the code of the finding, and its words.
DAMAGE = {
    "altered": ("altered_state", "went on from state that the log does not have, at row {}"),
    "rolled_back": ("rolled_back", "had lost its newest checkpoints before row {}"),
    "unverified": (
        "erased_unverified",
        "did not verify before the erasure in row {}, which may have removed what was wrong",
    ),
}


class Order:
    """Steps 2 and 3, for one thread: `check` each row in turn, and then ask for the `faults`."""

    def __init__(self) -> None:
        self.held, self.runs, self.requests = False, set[str](), set[str]()
        self.runless: set[str] = set()  # The thread, if it has a step that no recorded run took.
        self.awaited: dict[str, int] = {}  # The requests that a `replaced` row says will follow.
        self.listed: dict[str, int] = {}  # The row that erased each value.
        self.live = set[str]()  # The values in use, except the reasons for holds and erasures.
        self.steps: list[Json] = []  # The checkpoints after a request, except for edits.
        self.damage: list[tuple[int, tuple[str, str]]] = []  # What rows themselves report.
        self.has_state = False
        self.emptied = 0  # The last row that erased the whole thread.

    def check(self, row: Json, references: Sequence[str]) -> None:
        kind = row["kind"]
        need(None not in row.values(), "one of its fields is null")  # A writer leaves it out.
        known = kind in (OF_REQUESTS if "request" in row else OF_THREADS)
        need(known and ("writes" in row) == (kind in OF_TASKS), "it is of no kind that a log has")
        need(
            TIME.fullmatch(row["time"]) and datetime.fromisoformat(row["time"]),
            "its time is malformed",
        )
        self.damage += [(row["seq"], DAMAGE[field]) for field in DAMAGE if field in row]
        if self.has_state and kind == "adopted" and not (row.get("altered") or row.get("trimmed")):
            self.damage.append((row["seq"], READOPTED))
        self.has_state |= kind == "checkpoint"
        if kind == "erased":
            self.erase(row)
        elif kind in ("hold", "unhold"):
            need(self.held or kind == "hold", "it lifts a legal hold that was not set")
            self.held = kind == "hold"
        else:
            self.live.update(references)
        if kind == "checkpoint" and self.requests and row.get("source") != "update":
            self.steps.append(row)
        if kind == "run":
            need(row["run"] not in self.runs, "the run's id is used twice")
            self.runs.add(row["run"])
        elif kind == "replaced":
            self.awaited[row["by"]] = row["seq"]
        elif kind == "checkpoint" and row.get("source") == "loop":
            self.runless |= set() if "run" in row or "adopted" in row else {row["thread"]}
        elif kind == "request":
            need(row["request"] not in self.requests, "the request's id is used twice")
            need(row["request"] == row["header"]["id"], "its header is that of another request")
            self.requests.add(row["request"])
            self.awaited.pop(row["request"], None)
        if kind == "request" or (kind == "receipt" and "fields" in row):
            named = {digest for tag in row["fields"] for digest in tag.values()}
            need(named <= {*references}, "a field is no reference")
        if kind == "pass" and "counted" in row:
            in_order = TIME.fullmatch(row["counted"]) and row["counted"] > row["time"]
            need(in_order, "the time from which it counts toward limits is malformed")
        if "request" in row:
            need(row["request"] in self.requests, "it is about a request that the thread lacks")

    def erase(self, row: Json) -> None:
        need(not self.held, "values were erased under a legal hold")
        for old, new in row["values"]:
            need(old not in self.listed, f"value {old[:12]} is erased twice")
            need(new is None or REFERENCE.fullmatch(dump(new)), "a remainder is no reference")
            self.listed[old] = row["seq"]
            if new and old in self.live:
                self.live.add(new["$ref"])
            self.live.discard(old)
        if not self.live:
            self.emptied = row["seq"]

    def faults(self, thread: "Thread") -> Iterator[tuple[int | None, str]]:
        for seq in self.awaited.values():
            yield seq, "the request that it names as the replacement does not follow"
        for old, seq in self.listed.items():
            if old in thread.bodies:
                yield seq, f"value {old[:12]} is listed as erased, but is still there"
        if self.listed or thread.withheld:  # Hashes allow no circle, but what replaces them does.
            edges = {digest: REFERENCE.findall(body) for digest, body in thread.bodies.items()}
            try:
                TopologicalSorter(edges | {o: [n] for o, n in thread.erased.items() if n}).prepare()
            except CycleError as error:
                rows = [self.listed[name] for name in error.args[1] if name in self.listed]
                yield max(rows, default=None), "values refer to each other in a circle"
        for old, seq in self.listed.items():
            if (left := thread.erased[old] or "") in thread.bodies and not thread.shows_mark(left):
                yield seq, f"value {left[:12]} replaces another, but marks no gap"
        if digest := thread.repeats_a_part():
            yield None, f"value {digest[:12]} cannot be read: {TWICE}"


@dataclass
class Field:
    """One field of a request. If it is not `proven`, its path and leaf could be forged."""

    state: str  # "proven", "erased", "withheld" or "missing".
    personal: bool
    path: tuple[Json, ...] = ()  # Empty if nothing of it is left.
    leaf: Json = None
    stand_in: bool = False


def check_fields(fields: Sequence[Field], personal: Sequence[str]) -> None:
    """A request's row lists its fields in the order in which they stood, one for each leaf.

    So what is left of one must fit between its neighbours: it cannot cover them, or move past them.
    """
    posing = "a field is out of its place, or stands in the place of another field"
    before: tuple[Json, ...] = (-1,)
    seen, gone, shape = set[Json](), 0, dict[Json, type]()
    for at, each in enumerate(fields):
        if not each.path:
            gone += 1
            continue
        need(each.leaf in ([], {}) or type(each.leaf) not in (list, dict), "a field is not a leaf")
        section, *keys = each.path
        valid = (type(key) is str or (type(key) is int and 0 <= key < len(fields)) for key in keys)
        need(section in SECTIONS and all(valid), posing)
        need(each.personal or not each.stand_in or {*keys}.isdisjoint(personal), posing)
        if at and each.stand_in and fields[at - 1].stand_in and each.path == fields[at - 1].path:
            continue  # All that stood under one personal key.
        if marks := [n for n, key in enumerate(keys) if MARK.search(str(key))]:
            if each.state == "proven":  # In a proven key, a mark hides nothing.
                need(each.path not in shape, posing)
                for end, key in enumerate([*each.path, None]):
                    need(shape.setdefault(each.path[:end], type(key)) is type(key), posing)
            keys[marks[0] :] = [f"{ERASED}{at}"]  # Covered keys may look alike, and yet differ.
        elif each.state == "erased" and not each.stand_in:
            need(each.personal == any(key in personal for key in keys), posing)
        path = (SECTIONS.index(section), *keys)
        fork = next((n for n, (a, b) in enumerate(zip(path, before, strict=False)) if a != b), None)
        if fork is None or type(path[fork]) is not type(before[fork]):
            raise Fault(posing)
        for depth, key in enumerate(path[fork:], fork):
            if type(key) is int:  # Sections and items follow each other, but for those gone.
                need(0 < key - (before[depth] if depth == fork else -1) <= 1 + gone, posing)
            need(path[: depth + 1] not in seen, posing)
            seen.add(path[: depth + 1])
        before, gone = path, 0
    need(before[0] + gone >= len(SECTIONS) - 1, posing)


def askers(fields: Sequence[Field]) -> tuple[list[Json], bool]:
    """Who certainly asked for the action or edited it, and whether those are certainly all."""
    paths = [each.path if each.state == "proven" else () for each in fields]
    places = [at for at, path in enumerate(paths) if path[:1] == ("asked_by",)]
    names = [fields[at].leaf for at in places]
    starts = bool(places) and paths[places[0]][1:] in ((), (0,))
    whole = starts and all(paths[places[0] : places[-1] + 2])  # The history follows them.
    return names, whole and ERASED not in dump(names)


def tree(leaves: Iterable[tuple[Json, Json]]) -> Json:
    """Objects within objects, keyed by the steps of these paths. Each leaf stands in a tuple."""
    root: Json = {}
    for path, leaf in leaves:
        parent = root
        for key in path[:-1]:
            parent = parent.setdefault(key, {}) if type(parent) is dict else None
        if type(parent) is dict:
            parent.setdefault(path[-1], (leaf,))
    return root


# E. Signatures: PROTOCOL.sshsig and PROTOCOL.u2f of OpenSSH, and WebAuthn Level 3, section 7.2.


def ssh_strings(data: bytes, count: int) -> list[bytes]:
    """`count` strings, each after its length, and then the rest."""
    parts = []
    for _ in range(count):
        end = 4 + int.from_bytes(data[:4])
        parts.append(data[4:end])
        data = data[end:]
    return [*parts, data]


def public_key(key: str) -> Any:
    try:
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives import serialization
    except ImportError:
        raise WrongUse("checking signatures needs `pip install cryptography`") from None
    try:
        if key.startswith("passkey "):
            return serialization.load_der_public_key(from_base64url(key.split()[2]))
        return serialization.load_ssh_public_key(key.encode())
    except UnsupportedAlgorithm:
        raise Fault("the signature does not match what was signed") from None


def identities(key: str) -> list[object]:
    """Two keys that share one of these are the same key. What is no key has none."""
    with suppress(Fault, *MALFORMED):
        public = public_key(key)
        from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

        plain = public.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
        return [plain, *key.split()[1:2] * key.startswith("passkey ")]
    return []


def check_signature(key: str, signature: bytes, data: bytes, rsa_sha512: bool = False) -> None:
    public = public_key(key)
    from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa, utils

    try:
        if isinstance(public, rsa.RSAPublicKey):
            need(public.key_size >= 2048, "the RSA key is too short")
            algorithm = hashes.SHA512() if rsa_sha512 else hashes.SHA256()
            public.verify(signature, data, padding.PKCS1v15(), algorithm)
        elif isinstance(public, ec.EllipticCurvePublicKey):
            if "ecdsa" in key.split()[0]:
                r, s, _ = map(int.from_bytes, ssh_strings(signature, 2))
                signature = utils.encode_dss_signature(r, s)
            by_size = {256: hashes.SHA256(), 384: hashes.SHA384(), 521: hashes.SHA512()}
            public.verify(signature, data, ec.ECDSA(by_size[public.key_size]))
        else:
            public.verify(signature, data)
    except (InvalidSignature, UnsupportedAlgorithm):
        raise Fault("the signature does not match what was signed") from None


def ssh_signer(armored: str, message: str, namespace: str) -> Signer:
    blob = base64.b64decode("".join(armored.split("-----")[2].split()), validate=True)
    key, purpose, reserved, hash_name, signature, rest = ssh_strings(blob[10:], 5)
    need(blob[:10] == b"SSHSIG\0\0\0\1" and not (reserved or rest), "it is not an SSH signature")
    need(purpose == namespace.encode(), "the signature was made for another purpose")
    hashed = {b"sha256": hashlib.sha256, b"sha512": hashlib.sha512}[hash_name](message.encode())
    parts = purpose, b"", hash_name, hashed.digest()
    data = b"SSHSIG" + b"".join(len(part).to_bytes(4) + part for part in parts)
    kind, (algorithm, raw, tail) = ssh_strings(key, 1)[0].decode(), ssh_strings(signature, 2)
    signer = Signer(f"{kind} {base64.b64encode(key).decode()}")
    if kind.startswith("sk-"):  # A security key also signs its application, flags and counter.
        application = ssh_strings(key, 4 if "ecdsa" in kind else 3)[-2]
        data, signer.flags = digest_of(application) + tail + digest_of(data), tail[0]
    check_signature(signer.key, raw, data, algorithm == b"rsa-sha2-512")
    return signer


def from_base64url(text: str) -> bytes:
    return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)


def receipt_signer(signature: Json, statement: str) -> Signer:
    if signature["format"] == "sshsig":
        return ssh_signer(signature["armored"], statement, RECEIPTS)
    data = from_base64url(signature["authenticator_data"])
    raw = from_base64url(signature["client_data_json"])
    client, challenge = parse(raw.decode()), digest_of(statement.encode())
    need(signature["key"].startswith("passkey "), "the key is no passkey")
    need(client["type"] == "webauthn.get", "the passkey made no assertion")
    need(from_base64url(client["challenge"]) == challenge, "the passkey signed something else")
    need(not (client.get("crossOrigin") or client.get("topOrigin")), "it was signed in a frame")
    need(data[32] & 0x18 != 0x10, "the passkey's backup flags contradict each other")
    check_signature(signature["key"], from_base64url(signature["signature"]), data + digest_of(raw))
    return Signer(without_comment(signature["key"]), data[32], (data[:32], client["origin"]))


# F. Seals: RFC 6962, section 2.1.

SKEW = 300  # The seconds by which a writer's clock may lag behind the sealer's.


def merkle_root(level: list[bytes]) -> bytes:
    while len(level) > 1:
        pairs = [level[start : start + 2] for start in range(0, len(level), 2)]
        level = [digest_of(b"\1", *pair) if len(pair) == 2 else pair[0] for pair in pairs]
    return level[0] if level else digest_of()


def proven_root(node: bytes, index: int, size: int, proof: list[bytes]) -> bytes:
    need(0 <= index < size, "the leaf lies outside the tree")
    while size > 1:
        if index ^ 1 < size:
            sibling, *proof = proof
            node = digest_of(b"\1", *((sibling, node) if index & 1 else (node, sibling)))
        index, size = index // 2, (size + 1) // 2
    need(not proof, "the proof is too long")
    return node


class Seal:
    """Step 8, as far as the seal alone can tell. `heads`: each thread's seq, hash and time."""

    def __init__(self, path: str | Path, key_file: str | Path | None) -> None:
        lines, self.heads = read_text(path).strip().split("\n"), dict[str, tuple[int, str, str]]()
        if '"evidence_seal"' not in lines[0]:
            raise WrongUse(f"{path} is not a seal; give the file that `seal --out` wrote")
        trusted = None if key_file is None else re.findall(r"\S+ AAAA\S+", read_text(key_file))
        if trusted == []:
            raise WrongUse(f"{key_file} holds no public key; give the sealing key's .pub file")
        number, leaves = 1, []
        try:
            self.first = parse(lines[0])
            self.says, self.text = self.first["statement"], canonical(self.first["statement"])
            key = ssh_signer(self.first["signature"], self.text, SEALS).key
            need(trusted is None or key in trusted, "it was not signed by your sealing key")
            need(self.says["v"] == 1, "it is in a newer format")
            root, size = bytes.fromhex(self.says["root"]), self.says["threads"]
            for number, line in enumerate(lines[1:], 2):  # noqa: B007
                leaf = parse(line)
                index, proof = leaf.pop("index", None), leaf.pop("proof", None)
                node = digest_of(b"\0", canonical(leaf).encode())
                need(leaf["thread"] not in self.heads, "the thread stands twice")
                self.heads[leaf["thread"]] = leaf["seq"], leaf["hash"], leaf["time"]
                if proof is None:
                    leaves.append(node)
                else:
                    found = proven_root(node, index, size, [*map(bytes.fromhex, proof)])
                    need(found == root, "the proof does not lead to the signed root")
            number, self.whole = 1, len(self.heads) == size
            if leaves:
                need(merkle_root(leaves) == root, "its leaves do not give the signed root")
            mark = base64.b64encode(digest_of(base64.b64decode(key.split()[1]))).decode()
            self.name = f"seal {self.says['number']:d} of {self.says['time']}"
            self.earliest = later(self.says["time"], -SKEW)  # For a row that it does not cover.
        except (Fault, *MALFORMED) as error:
            raise Fault(f"{path} line {number}: {cause(error)}") from None
        self.signed_by, self.rows, self.differs = f"SHA256:{mark.rstrip('=')}", 0, False

    def compare(self, thread: str, length: int, hashed: str | None) -> str | None:
        """What is wrong with a thread of `length` rows, whose sealed row now has this hash."""
        seq, expected, _ = self.heads[thread]
        self.differs |= length > 0 and hashed != expected
        if length == 0:
            return f"the thread has vanished; {self.name} has {seq} rows of it"
        if length < seq:
            return f"its tail was cut: it ends at row {length}, and {self.name} has row {seq}"
        if hashed != expected:
            return f"it was rewritten: row {seq} is not the one in {self.name}"
        self.rows += seq
        return None

    def note(self, rows: int) -> str:
        return (
            f"Of these rows, {self.rows:,} are covered by {self.name}, signed by {self.signed_by}. "
            f"{rows - self.rows:,} are newer than it{' or differ from it' * self.differs}."
        )


def seal_files(first: Json) -> Iterator[tuple[str, bytes]]:
    """What signatures/ holds for the seal with this first line."""
    yield "seal.json", canonical(first["statement"]).encode()
    yield "seal.json.sig", first["signature"].encode()
    if "timestamp" in first:
        yield "seal.json.tsr", base64.b64decode(first["timestamp"])


def broken_series(seals: Sequence[Seal]) -> Iterator[str]:
    for old, new in pairwise(sorted(seals, key=lambda seal: seal.says["number"])):
        step = new.says["number"] - old.says["number"]
        named = {0: sha256(new.text), 1: new.says["previous"]}.get(step, sha256(old.text))
        if named != sha256(old.text):
            yield f"{new.name} does not follow {old.name}: the series of seals has forked"


# G. Policies and keys: a logged policy, your policy file, or OpenSSH's allowed_signers.


def without_comment(key: str) -> str:
    """A public key without its comment."""
    kind, data, *rest = key.split()
    return " ".join([kind, data, *rest[: kind == "passkey"]])


def read_text(path: str | Path) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise WrongUse(f"cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise WrongUse(f"cannot read {path}: it is not UTF-8 text") from None


def read_keys(path: str | Path) -> Json:
    """As a policy. In allowed_signers, the principals are the approvers' ids."""
    text, people = read_text(path), dict[str, Json]()
    try:
        if re.search(r"^\s*(\[|approvers\s*[.=])", text, re.M):
            return usable(tomllib.loads(text))
        for line in filter(None, map(str.strip, re.sub(r"(?m)^\s*#.*", "", text).split("\n"))):
            found = re.match(r'("[^"]*"|\S+)\s+(\S+\s+)??((?:ssh|ecdsa|sk)-\S+\s+\S+)', line)
            if not found:
                raise ValueError("a line does not read APPROVER [OPTIONS] KEY_TYPE KEY")
            options = dict(re.findall(r'([a-z-]+)(?:="([^"]*)")?', (found[2] or "").lower()))
            spaces = options.get("namespaces", "*").split(",")
            hits = {s[0] != "!" for s in spaces if fnmatchcase(RECEIPTS, s.removeprefix("!"))}
            if hits == {True} and "cert-authority" not in options:
                start, end = options.get("valid-after"), options.get("valid-before")
                period = without_comment(found[3]), ssh_time(start, ""), ssh_time(end, "~")
                for person in found[1].strip('"').split(","):
                    people.setdefault(person, {"periods": []})["periods"].append(period)
    except (Fault, ValueError) as error:  # A slip in this file must not be blamed on the export.
        raise WrongUse(f"{path} is no policy and no allowed_signers file: {error}") from None
    return {"approvers": people, "rules": []}


def usable(policy: Json) -> Json:
    """With keys, times and rules in the form that a request records them in."""
    try:
        people = {
            person: entry
            | {kind: [*map(without_comment, entry.get(kind, []))] for kind in ("keys", "passkeys")}
            | {"revoked": [*map(revocation, entry.get("revoked", []))]}
            for person, entry in policy.get("approvers", {}).items()
        }
        roles = [role for entry in people.values() for role in entry.get("roles", ())]
        if "enrolment" in policy:
            lists = [policy["enrolment"][key] for key in ("roles", "grants")]
            need(all(type(each) is list for each in lists), "a type is amiss")
            roles += lists[1]
        rules = [with_defaults(rule, roles) for rule in policy.get("rules", ())]
        need(type(policy.get("observe", False)) is bool, "a type is amiss")
        return {"personal": []} | policy | {"approvers": people, "rules": rules, "ended": ()}
    except (Fault, *MALFORMED):
        raise Fault("a rule is incomplete, or an approver's keys are malformed") from None


def revocation(item: Json) -> Json:
    need(datetime.fromisoformat(str(item["at"])).tzinfo, "the time has no zone")
    return {"key": without_comment(item["key"]), "at": later(str(item["at"]), 0)}


def with_defaults(rule: Json, all_roles: list[str]) -> Json:
    known = {*NO_RULE, "remind", "escalate", "on_expiry", "limits", "editable"}
    need({"name", "action", "band"} <= rule.keys() <= known, "a key is amiss")
    whole = NO_RULE | {"roles": all_roles if rule["band"] == "review" else []} | rule
    need(type(whole["quorum"]) is int and whole["quorum"] > 0, "the quorum is malformed")
    need(rule["band"] in (BANDS if whole["roles"] else ("act", "deny")), "nobody could sign")
    need(type(whole["roles"]) is list and type(rule["action"]) is str, "a type is amiss")
    when: Json = {}
    for path, test, operand in conditions(whole["when"], ()):
        need(path and test in OPERATORS, "the condition is unknown")
        when.setdefault(path, {})[test] = operand
    if more := rule.get("escalate"):
        need(type(more["roles"]) is list, "a type is amiss")
        whole["escalate"] = more | {"after": seconds(more["after"])}
    whole["limits"] = [*map(limit_of, rule.get("limits", ()))]
    need(type(rule.get("editable", [])) is list, "a type is amiss")
    whole["editable"] = sorted({*rule.get("editable", ())})
    return terms(whole | {"when": when, "expires": seconds(rule.get("expires", "0s")) or None})


def limit_of(limit: Json) -> Json:
    per, summed = limit.get("per", []), limit.get("sum")
    need(limit.keys() <= {"per", "sum", "max", "window"} and type(per) is list, "a key is amiss")
    paths = (path.split(".") for path in (*per, summed or ""))
    need(number(limit["max"]) and not any("*" in keys for keys in paths), "a limit is malformed")
    window = seconds(limit.get("window", "0s")) or None
    return {"max": limit["max"], "per": sorted({*per}), "sum": summed, "window": window}


def seconds(duration: str) -> int:
    units, duration = (
        {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800},
        duration.replace(" ", ""),
    )
    need(re.fullmatch(r"(\d+[smhdw])+", duration), "it is no duration")
    return sum(int(n) * units[unit] for n, unit in re.findall(r"(\d+)(\D)", duration))


def conditions(table: Json, path: tuple[str, ...]) -> Iterator[tuple[str, str, Json]]:
    """TOML reads `a.b = {...}` as nested tables and `"a.b" = {...}` as one key. Both are a path."""
    for key, item in table.items():
        if type(item) is dict:
            yield from conditions(item, (*path, key))
        else:
            yield ".".join(path), key, item


def ssh_time(text: str | None, otherwise: str) -> str:
    """Without a Z it is local time, as for `ssh-keygen`."""
    if not text:
        return otherwise
    moment = datetime.strptime(text.rstrip("z").ljust(14, "0"), "%Y%m%d%H%M%S")
    return later(moment.isoformat() + "Z" * text.endswith("z"), 0)


# H. Reading values. The exporter writes decisions.jsonl with this code.

REACH = 3000  # How many rows are searched, back from a request, for the reply that led to it.


def tag_of(node: Json) -> str | None:
    key = next(iter(node)) if type(node) is dict and len(node) == 1 else ""
    return key if key.startswith("$") else None


@dataclass
class Unproven:
    """What was reached through a remainder or a stand-in. No hash ties it to the record."""

    value: Json


def each_leaf(node: Json, change: Callable[[Json, str], Json], path: str = "") -> Json:
    """A copy. `change` also gets each leaf's path, such as `.saw.model.system[0]["a key"]`."""
    if type(node) is list and node:
        return [each_leaf(item, change, f"{path}[{at}]") for at, item in enumerate(node)]
    if type(node) is dict and node:
        steps = (f".{key}" if WORD.fullmatch(str(key)) else f"[{json.dumps(key)}]" for key in node)
        return {k: each_leaf(node[k], change, path + s) for k, s in zip(node, steps, strict=True)}
    return change(node, path)


def unproven(node: Json) -> Json:
    return each_leaf(node, lambda leaf, _: Unproven(leaf))


def plain(leaf: Json) -> Json:
    return leaf.value if type(leaf) is Unproven else leaf


def members(node: Json) -> Json:
    """An unproven object or array as an ordinary one whose members are unproven."""
    if type(node) is Unproven and type(node.value) is dict and not tag_of(node.value):
        return {key: Unproven(item) for key, item in node.value.items()}
    is_list = type(node) is Unproven and type(node.value) is list
    return [*map(Unproven, node.value)] if is_list else node


def visit(part: Json, seen: set[str]) -> None:
    if (tag := tag_of(part)) in TAGS:
        need(part[tag] not in seen, f"{TWICE}, or values refer to each other in a circle")
        seen.add(part[tag])


@dataclass
class Thread:
    bodies: dict[str, str]
    withheld: set[str]
    erased: dict[str, str | None] = field(default_factory=dict)
    cases: dict[str, list[Json]] = field(default_factory=dict)  # The rows about each request.
    index: dict[object, Json] = field(default_factory=dict)  # Runs, states, tool calls and trails.
    opened: dict[tuple[str, bool], Json] = field(default_factory=dict)
    trail: Json = None  # The runs, replies and calls that led here: the last, and the rest.
    root: str | None = None  # The root graph's newest checkpoint.

    def add(self, row: Json) -> None:
        kind, index = row["kind"], self.index
        if kind == "checkpoint":
            index.setdefault(("state", row.get("ns", ""), row["checkpoint"]), []).append(row)
            if "ns" not in row and row["checkpoint"] != self.root:
                if self.root and row.get("parent") != self.root:
                    self.trail = self.fork(row.get("parent"), row.get("run"))
                self.root, index["trail", row["checkpoint"]] = row["checkpoint"], self.trail
                index["saved", row.get("run")] = True
            elif "ns" in row and ("fork" in row or row.get("source") == "fork"):
                self.trail = row, self.trail
        elif kind == "run":
            index["run", row["run"]], self.trail = row, (row, self.trail)
        elif kind == "model" and "reply" in row:
            self.trail = row, self.trail
        elif kind == "tool":
            index.setdefault(("tool", row.get("call"), row.get("task")), []).append(row)
            self.trail = row, self.trail
        elif kind == "erased":
            self.erased.update({old: new and new["$ref"] for old, new in row["values"]})
        elif kind == "request":
            need(re.fullmatch("[0-9a-f]{32}", row["request"]), "the request's id is malformed")
            self.cases[row["request"]], index["trail", row["request"]] = [row], self.trail
            self.trail, start = (row, self.trail), index.get(("run", row["run"]), {}).get("forks")
            if start and ("saved", row["run"]) not in index:  # The fork is not saved yet.
                self.fork(start, row["run"])
        elif "request" in row:
            self.cases[row["request"]].append(row)

    def fork(self, checkpoint: str | None, run: str | None) -> Json:
        """The trail to an earlier checkpoint, and then only what the forking run did itself."""
        own, trail, branch = [], self.trail, self.index.get(("trail", checkpoint))
        while trail and trail is not branch and trail[0].get("run") == run:
            own.append(trail[0])
            trail = trail[1]
        for row in reversed(own):
            if row["kind"] == "request":
                self.index["forked trail", row["request"]] = branch
            branch = row, branch
        return branch

    def left_of(self, digest: str) -> str | None:
        """The value that is read in the place of this one: itself, or what erasures left of it."""
        left: str | None = digest
        for _ in range(len(self.erased) + 1):
            if left is None or left in self.bodies or left not in self.erased:
                return left
            left = self.erased[left]
        raise Fault("values refer to each other in a circle")

    def top(self, node: Json, mark: bool = False) -> Json:
        """The outermost level of a node, with the references inside it left as they are."""
        if type(node) is Unproven:
            return Unproven(self.top(node.value))
        if (tag := tag_of(node)) == "$patch":
            return edit(self.top(node[tag][0], mark), node[tag][1])
        if tag not in ("$ref", "$personal"):
            return "[secret]" if tag == "$secret" else node
        if (left := self.left_of(node[tag])) not in self.bodies:
            return ERASED if left is None else "[missing]"
        if mark and (left != node[tag] or left in self.withheld):
            return Unproven(self.top(node))
        if (left, mark) not in self.opened:
            self.opened[left, mark] = self.top(parse(self.bodies[left]), mark)
        return self.opened[left, mark]

    def field(self, reference: Json) -> Field:
        ((tag, digest),) = reference.items()
        need(tag in ("$ref", "$personal"), "a field is no reference")
        left = self.left_of(digest)
        state = "erased" if left != digest else "withheld" if left in self.withheld else "proven"
        if left not in self.bodies:
            return Field(state if left is None else "missing", tag == "$personal")
        body = parse(self.bodies[left])
        pair = type(body) is list and len(body) == 2 and type(body[0]) is list and body[0]
        need(pair, "a field holds something besides its path and leaf, such as another field")
        path, leaf = body
        return Field(state, tag == "$personal", tuple(path), leaf, left in self.withheld)

    def shows_mark(self, digest: str) -> bool:
        """Whether a reader of this remainder or stand-in sees a mark that is part of it."""
        mark = WITHHELD if digest in self.withheld else ERASED

        def marked(node: Json) -> bool:
            if (tag := tag_of(node)) is None:
                parts = [*node, *node.values()] if type(node) is dict else node
                return any(map(marked, parts)) if type(parts) is list else mark in str(node)
            inner = node[tag]
            if tag == "$patch":  # Only checkpoints have patches. A dropped key is not shown.
                shown = self.top(node)
                drops = re.search(re.escape(mark) + r'[^"]*":\{"\$drop":1}', dump(inner[1]))
                return marked(shown) or bool(drops and {"checkpoint", "metadata"} <= {*shown})
            if tag == "$ext" and inner[0] <= 5:  # Of an object, only its fields are shown.
                plain = type(inner[1]) is list and len(inner[1]) >= 3 and inner[0] != 1
                return marked(inner[1][2]) if plain else mark in dump(self.read(node, mark=False))
            if tag in ("$bytes", "$opaque"):  # Where a length must stay, stars fill the gap.
                data = base64.b64decode(inner if tag == "$bytes" else inner[1])
                return mark.encode() in data or (tag == "$opaque" and b"*" in data)
            if tag == "$text":
                return any(type(piece) is str and mark in piece for piece in inner)
            if tag == "$cat":
                return type(inner) is list and marked(inner)
            if tag == "$join":
                return marked(inner[0]) or (type(inner[1]) is list and marked(inner[1]))
            return tag not in TAGS and marked(inner[1] if tag == "$ext" else inner)

        try:
            return marked(parse(self.bodies[digest]))
        except MALFORMED:
            return False

    def repeats_a_part(self) -> str | None:
        """A list or text that has a part twice. A few such values could fill any memory."""
        parts = {}
        for digest, body in self.bodies.items():
            if body.startswith(('{"$cat":[', '{"$text":[')) and (
                tag := tag_of(node := parse(body))
            ):
                inner = (part for part in node[tag] if tag_of(part) in TAGS)
                parts[digest] = [str(*part.values()) for part in inner]
        wholes = sorted(digest for digest in parts if parts[digest])
        with suppress(Fault):  # A circle is reported as one.
            for old in self.erased if wholes else ():
                parts[old] = parts.get(self.left_of(old) or "", [])
        for digest in wholes:
            seen, level, count = set[str](), parts[digest], 0
            while level:
                seen.update(level)
                if len(seen) < (count := count + len(level)):
                    return digest
                level = [part for each in level for part in parts.get(each, ())]
        return None

    def items(self, node: Json, mark: bool) -> list[Json]:
        """The items of a list that is cut into parts, unread."""
        runs, todo, seen = [], [node], set[str]()
        while todo:
            visit(part := todo.pop(), seen)
            if type(part := self.top(part, mark)) is Unproven and tag_of(part.value) in LISTS:
                part = Unproven(self.items(part.value, mark=False))
            if (tag := tag_of(part := members(part))) == "$join":
                before, added = part[tag]
                todo.append(before)
                runs.append(added)
            elif tag == "$cat" and type(part[tag]) is list:
                todo += part[tag]
            else:
                runs.append(part if type(part) is list else [ERASED if tag == "$cat" else part])
        return [item for run in reversed(runs) for item in run]

    def text(self, node: Json, mark: bool) -> Json:
        """A text that is cut into parts. If one of them is unproven, the whole text is."""
        texts, todo, seen, doubted = [], [node], set[str](), False
        while todo:
            visit(piece := todo.pop(), seen)
            if tag_of(piece) == "$ref":
                digest, left = piece["$ref"], self.left_of(piece["$ref"])
                doubted |= left in self.bodies and (left != digest or left in self.withheld)
                gone = ERASED if left is None else "[missing]"
                piece = parse(self.bodies[left]) if left and left in self.bodies else gone
            if tag_of(piece) == "$text" and type(piece["$text"]) is list:
                todo += piece["$text"]
            else:
                texts.append(piece if type(piece) is str else ERASED)
        text = "".join(reversed(texts))
        return Unproven(text) if mark and doubted else text

    def read(self, node: Json, mark: bool = True) -> Json:
        """Plain JSON, in which an object is its fields. With `mark`, leaves can be Unproven."""
        if tag_of(node := self.top(node, mark)) == "$text":
            return self.text(node, mark)
        if tag_of(node) in LISTS:
            node = self.items(node, mark)
        if type(node) is Unproven:
            return unproven(self.read(node.value, mark=False))
        if type(node) is list:
            return [self.read(item, mark) for item in node]
        if (tag := tag_of(node)) == "$ext":
            code, parts = node[tag][0], self.read(node[tag][1], mark)
            if code > 5 or type(parts) is not list or len(parts) < 3:
                return parts
            return {"class": parts[1], "args": parts[2]} if code == 1 else parts[2]
        if tag == "$map":
            pairs = self.read(node[tag], mark)
            named = type(pairs) is list and all(type(pair) is list for pair in pairs)
            if named and all(type(plain(key)) is str for key, _ in pairs):
                found = {
                    plain(k): unproven(each_leaf(v, lambda leaf, _: plain(leaf)))
                    if wholly(k)
                    else v
                    for k, v in pairs
                }
                return found if len(found) == len(pairs) else pairs
            return pairs
        return {k: self.read(v, mark) for k, v in node.items()} if type(node) is dict else node

    def sections(self, fields: Sequence[Field]) -> tuple[Json, dict[str, int]]:
        """A request from its fields, and how many are gone. Nothing unproven hides a proven one."""
        disclosed = [each.path for each in fields if each.path and each.state != "withheld"]
        proven = {each.path for each in fields if each.state == "proven"}
        taken = {"withheld": starts(disclosed), "erased": starts(proven)}

        def hides(each: Field) -> bool:
            return each.path in taken.get(each.state, ()) or bool(starts([each.path[:-1]]) & proven)

        fields = [Field(each.state, each.personal) if hides(each) else each for each in fields]
        root = tree(
            (each.path, each.leaf if each.state == "proven" else unproven(each.leaf))
            for each in fields
            if each.path
        )
        lost = (each.state for each in fields if each.state == "withheld" or not each.path)
        gone = Counter(f"[{state}]" for state in lost)
        absent = (" or ".join(sorted(gone)),)
        return {name: grow(root.get(name, absent)) for name in SECTIONS}, dict(gone)

    def saved_for(self, request: Json, first_release: bool = False) -> Json:
        place = max(request["checkpoints"].items(), key=lambda item: len(item[0]))
        saved = self.index.get(("state", *place), [])
        # A checkpoint can be saved again, but a later row must not change what a request saw.
        before = [row for row in saved if row["seq"] < request["seq"] or first_release]
        return (before or saved[:1])[-1]["data"] if saved else None

    @cached_property
    def proven(self) -> "Thread":
        """A reader that follows no remainder and no stand-in."""
        return Thread({d: body for d, body in self.bodies.items() if d not in self.withheld}, set())

    def proves_keys(self, request: Json) -> bool:
        """Whether nothing unproven can have dropped a key from the state that a request saw."""
        top = self.proven.top
        if (stored := self.saved_for(request)) is None or type(self.top(stored)) is not dict:
            return True  # The state is shown as a mark.
        if (
            type(data := top(stored)) is not dict
            or type(inner := top(data["checkpoint"])) is not dict
        ):
            return False
        return (
            type(top(inner.get("channel_values", {}))) is type(top(data.get("blobs", {}))) is dict
        )

    def state(self, request: Json, first_release: bool) -> Json:
        def opened(node: Json) -> Json:
            return members(self.top(node, mark=True))

        if (stored := self.saved_for(request, first_release)) is None:
            return "[unrecorded]"
        if type(data := opened(stored)) is not dict:
            return self.read(stored)
        checkpoint, blobs = opened(data["checkpoint"]), opened(data.get("blobs", {}))
        if type(checkpoint) is not dict or "channel_values" not in checkpoint:
            return self.read(data["checkpoint"])
        channels = members(checkpoint["channel_values"])
        channels = channels | {name: members(blob)[1] for name, blob in blobs.items()}
        metadata = opened(data["metadata"])
        deltas = metadata.get("counters_since_delta_snapshot", {}) if type(metadata) is dict else {}
        for name, count in opened(deltas).items():
            channels.setdefault(
                name, Unproven("[unreduced]") if type(count) is Unproven else "[unreduced]"
            )
        own = sorted(name for name in channels if not name.startswith(("branch:", "join:", "__pr")))
        return {name: self.read(channels[name]) for name in own}

    def event(self, row: Json) -> Json:
        """A row with its values in place, less what only ties it into the chain."""
        links = ("v", "log", "thread", "prev")
        return row and {key: self.read(item) for key, item in row.items() if key not in links}

    def replies(self, rows: list[Json], first_release: bool) -> tuple[str, list[Json], bool]:
        """The link; the replies that can have led to a request; and whether its call's id repeats.

        They are those that hold the id or, if the request has none, the turn's last.
        """
        trail, call = self.index["trail", rows[0]["request"]], rows[0].get("call")
        if not first_release:
            trail = self.index.get(("forked trail", rows[0]["request"]), trail)
        found, held, replied, superseded = list[Json](), 0, set[str](), set[str]()
        earlier_turn = off = uncaptured = repeats = forked = False
        for _ in range(REACH):
            if trail is None or (earlier_turn and (uncaptured or not call)):
                break
            row, trail = trail
            if row["kind"] == "run":
                off |= row.get("capture") is False
                uncaptured |= off and not earlier_turn
                earlier_turn |= row["given"] == "input"
            elif row["kind"] == "checkpoint":  # A subgraph forked: the later reply may be dead.
                forked = True
            elif row["kind"] == "model" and not call and not uncaptured:
                return "inferred", [row], False
            elif row["kind"] == "model" and (times := row.get("tool_calls", []).count(call)):
                if first_release:
                    return "recorded", [row], False
                # A run without capture can have had a reply of its own with this id.
                held, repeats = held + times, repeats or (off and not found)
                if (node := row.get("task", "").rpartition(":")[0]) not in superseded:
                    replied.add(node)
                    found.insert(0, row)
            elif call and row.get("call") == call and not first_release:  # The id was put to use.
                if earlier_turn:
                    break
                superseded |= set() if forked else replied
                repeats |= row["kind"] == "tool" and row.get("task") not in tasks_of(rows)
        graph = rows[0]["task"][: rows[0]["task"].rfind("|") + 1]
        found = [row for row in found if row.get("task", "").startswith(graph)] or found
        link = "recorded" if found else "capture_off" if uncaptured else "none"
        return link, found, repeats or held > 1

    def proposals(self, model: Json, call: str) -> list[Json]:
        others = self.read(model.get("others"))
        replies = [self.read(model["reply"]), *(others if type(others) is list else ())]
        listed = (reply.get("tool_calls") for reply in replies if type(reply) is dict)
        calls = [one for each in listed if type(each) is list for one in each]
        found = [one for one in calls if type(one) is dict and one.get("id") == call]
        return found + [{}] * (len(found) < model["tool_calls"].count(call))  # One is unproven.

    def calls(self, rows: list[Json], action: Json, first_release: bool) -> tuple[Json, Json]:
        """The model call that proposed a request, and the tool calls that it let run."""
        name, call = rows[0]["header"]["name"], rows[0].get("call")
        link, replies, repeats = self.replies(rows, first_release)
        models = replies
        if repeats:
            proposed = [(row, one) for row in replies for one in self.proposals(row, call)]
            models = matching(proposed, name, action)
        saw = {"link": link, "model": self.event(models[0]) if len(models) == 1 else None}
        if ambiguous := replies and len(models) != 1:
            saw |= {"link": "ambiguous", "candidates": [row["seq"] for row in replies]}
        passes = [row for row in rows if row["kind"] == "pass"]
        tools = [
            tool
            for task in tasks_of(rows)
            for tool in self.index.get(("tool", call, task), ())
            if call
            and any(p["seq"] < tool["seq"] and p.get("run") == tool.get("run") for p in passes)
        ]
        tools.sort(key=lambda tool: tool["seq"])
        twice = len(models) == 1 and models[0].get("tool_calls", []).count(call) > 1
        if not first_release and (ambiguous or twice or len(tools) > len(passes)):
            tools = matching([(tool, self.event(tool)) for tool in tools], name, action)
            if len(tools) > len(passes):
                return saw, {"tools": [], "candidates": [tool["seq"] for tool in tools]}
        return saw, {"tools": [*map(self.event, tools)]}

    def within(self, since: str | None, until: str | None) -> Iterator[list[Json]]:
        for rows in self.cases.values():
            if any((since or "") <= row["time"] <= (until or "~") for row in rows):
                yield rows

    def decision(self, rows: list[Json], policy: Json, first_release: bool = False) -> Json:
        request, header, rule = rows[0], rows[0]["header"], rows[0]["header"]["rule"]
        fields, call = [*map(self.field, request["fields"])], request.get("call")
        (shown, gone), (asked, all_askers) = self.sections(fields), askers(fields)
        saw, tools = self.calls(rows, ERASED if gone else shown["action"], first_release)
        correction, rules, digest = dict[str, Json](), [rule], request["digest"]
        for row in (row for row in rows if row["kind"] == "receipt" and "fields" in row):
            correction.setdefault("before_correction", shown["action"])
            shown, gone = self.sections([*map(self.field, row["fields"])])
            header, digest = header | {"corrects": digest}, row["statement"]["digest"]
            rules[1:] = [row["also"]] if "also" in row else []
        if first_release:
            listed = shown["asked_by"]
            all_askers = type(listed) is list and not MARK.search(dump([*map(plain, listed)]))

        def events(*kinds: str) -> list[Json]:
            return [self.event(row) for row in rows if row["kind"] in kinds]

        lasts = ("decision", "reopened"), ("stopped",), ("replaced", "withdrawn"), ("cancelled",)
        decision, stopped, closed, cancelled = ([None, *events(*kinds)][-1] for kinds in lasts)
        decision = decision if decision and decision["kind"] == "decision" else None
        by_rule, passes = {"act": "approve", "deny": "deny"}.get(rule["band"]), events("pass")
        status = closed["kind"] if closed else "decided" if decision or cancelled else "waiting"
        verdict = "cancelled" if cancelled else decision["verdict"] if decision else by_rule
        notified, done = events("notified"), "change" in request and (decision or cancelled)
        to_review = rule["band"] == "review" and not decision and status != "withdrawn"
        ends = {(end["kind"], end["attempt"]): end for end in events("result", "outcome")}
        people = [
            {"id": person, "name": entry["name"], "roles": entry["roles"]}
            | {"barred": person in asked or (False if all_askers else None)}
            | ({"from": later(header["created"], wait)} if wait else {})
            for person, entry in policy["approvers"].items()
            if (wait := seconds_until_able(entry, rules)) is not None
        ]
        signers = [
            {key: row[key] for key in ("seq", "time", "approver")}
            | {"verdict": row["statement"]["verdict"], "reason": self.read(row["reason"])}
            | {"signed": row["statement"]["time"]}
            | ({"corrected": True} if "fields" in row else {})
            for row in rows
            if row["kind"] == "receipt"
        ]
        attempts = [
            {"attempt": each["attempt"], "pass": each}
            | {kind: ends.get((kind, each["attempt"])) for kind in ("result", "outcome")}
            for each in passes
        ]
        told = {
            **{key: request.get(key) for key in ("request", "thread", "seq", "time", "node")},
            "name": header["name"],
            "status": "review" if to_review else "used" if passes or stopped or done else status,
            "verdict": "expired" if stopped and stopped["verdict"] == "expired" else verdict,
            "run": self.event(self.index.get(("run", request["run"]))),
            "saw": saw | {"state": self.state(request, first_release)},
            "chose": {key: shown[key] for key in ("action", "alternatives")}
            | {"tool_call": call}
            | correction,
            "rule": rule
            | {"policy": request["policy"]}
            | ({"also": rules[1]} if rules[1:] else {}),
            "could_stop": {"people": people, "shown": header | shown, "undisclosed": gone}
            | ({"told": notified} if notified else {}),
            "answered": {"signers": signers, "decision": decision}
            | ({"cancelled": cancelled} if cancelled else {})
            | {kind: events(kind) for kind in ("refused", "reopened")},
            "happened": {"attempts": attempts, **tools}
            | {"stopped": stopped, "closed": closed, "replaces": request.get("replaces")},
        }
        paths = []

        def unwrap(leaf: Json, path: str) -> Json:
            if type(leaf) is Unproven:
                paths.append(path.removeprefix("."))
            return plain(leaf)

        if self.erased or self.withheld:
            told = each_leaf(told, unwrap)
            shown_in_doubt = any(path.startswith("saw.state") for path in paths)
            paths += [] if shown_in_doubt or self.proves_keys(request) else ["saw.state"]
        return told if first_release else told | {"unproven": paths}

    def files(self) -> Iterator[tuple[str, bytes]]:
        """What signatures/ holds for this thread."""
        for row in (row for row in chain(*self.cases.values()) if row["kind"] == "receipt"):
            name = f"{row['request']}-{row['seq']:d}.json"
            yield name, canonical(row["statement"]).encode()
            if armored := row["signature"].get("armored"):
                yield f"{name}.sig", armored.encode()
            else:
                yield f"{name}.webauthn", canonical(row["signature"]).encode()


def seconds_until_able(person: Json, rules: Sequence[Json]) -> int | None:
    """How long a request must have waited for this person to sign it. None if they never may."""
    stages = [*rules, *(rule["escalate"] for rule in rules if rule.get("escalate"))]
    own = (each.get("after", 0) for each in stages if {*each["roles"]} & {*person["roles"]})
    return min(own, default=None)


def only_marks(decision: Json, personal: Sequence[str]) -> bool:
    """Whether each unproven leaf is a bare mark, under a personal key and beside a proven leaf.

    Any other key above it could be forged text too.
    """
    leaves: dict[str, Json] = {}
    each_leaf(decision, lambda leaf, path: leaves.setdefault(path[1:], leaf))
    proven = leaves.keys() - {*decision["unproven"]}
    for path in decision["unproven"]:
        parent, _, key = path.rpartition(".")
        bare = MARK.fullmatch(str(leaves.get(path))) and WORD.fullmatch(key) and key in personal
        if not (bare and any(each.startswith(f"{parent}.") for each in proven)):
            return False
    return True


def starts(paths: Iterable[Json]) -> set[Json]:
    return {path[:end] for path in paths for end in range(len(path) + 1)}


def wholly(node: Json) -> bool:
    """Whether every leaf is unproven."""
    if type(node) in (dict, list) and node:
        return all(map(wholly, node.values() if type(node) is dict else node))
    return type(node) is Unproven


def tasks_of(rows: list[Json]) -> set[str]:
    return {row["task"] for row in rows if "task" in row}


def matching(calls: list[tuple[Json, Json]], name: str, action: Json) -> list[Json]:
    """The rows whose call can be this action. A gate's name need not be that of its tool."""
    named = any(call.get("name") == name for _, call in calls)
    fitting = [
        (row, call)
        for row, call in calls
        if not (
            call
            and (differ(call.get("args"), action) or (named and differ(call.get("name"), name)))
        )
    ]
    # What is not proven fits anything, so it must not be the reason why only one call is left.
    compared = [
        action,
        *([call.get("name"), call.get("args")] if call else ERASED for _, call in fitting),
    ]
    unsure = ERASED in dump(each_leaf(compared, lambda leaf, _: ERASED if wholly(leaf) else leaf))
    return list({row["seq"]: row for row, _ in (calls if unsure else fitting)}.values())


def differ(one: Json, other: Json) -> bool:
    """In a key that both have. What is not proven differs from nothing, and so chooses nothing."""
    for side in (one, other):
        unsure = any(map(wholly, side)) if type(side) is list else wholly(side)
        if unsure or side in (ERASED, "[missing]", "[secret]"):
            return False
    one = one["$int"] if tag_of(one) == "$int" else one  # An action has a large one as its digits.
    if type(one) is type(other) is dict:
        return any(differ(one[key], other[key]) for key in one.keys() & other.keys())
    if type(one) is type(other) is list:
        return len(one) != len(other) or any(map(differ, one, other))
    return one != other and str(one) != str(other)  # Validation makes 5 of "5".


def edit(base: Json, changes: Json) -> Json:
    if type(base := members(base)) is not dict:
        return base
    result = dict(base)
    for key, change in changes.items():
        if (tag := tag_of(change)) == "$drop":
            result.pop(key, None)
        else:
            result[key] = edit(base.get(key), change[tag]) if tag == "$edit" else change
    return result


def grow(node: Json) -> Json:
    """From nested paths, whose leaves stand in tuples, to JSON."""
    if type(node) is tuple:
        return node[0]
    if all(type(key) is int for key in node):
        need(max(node) < 10**7, "a field's path is out of range")
        items = {index: grow(item) for index, item in node.items()}
        gap = Unproven(ERASED) if wholly(items) else ERASED  # Or its key would look proven.
        return [items.get(index, gap) for index in range(max(node) + 1)]
    return {key: grow(item) for key, item in node.items()}


# I. Limits. What is not disclosed cannot be counted, so a recount is never above the true total.

EXACT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)
OVER = "an action passed under a rule that its limits, or an earlier rule's, did not give it"
LOW = "it records a lower total for a limit than the earlier passes come to"
HIGH = "its pass records a higher total for a limit than the log shows, so passes may be missing"


def limits_of(rule: Json) -> list[tuple[Json, Json]]:
    """Each limit with its measure: which gates it counts, by which key, and what it adds up."""
    limits = rule.get("limits", ())
    return [(limit, (rule["action"], (*limit["per"],), limit["sum"])) for limit in limits]


def share_of(case: Case, measure: Json) -> tuple[Json, Decimal] | None:
    """The key that an action counts toward, and its amount. 17 and "17" are one key."""
    _, per, summed = measure
    parts = [look_up(case, path)[0] for path in per]
    amount = number(look_up(case, summed)[0]) if summed else Decimal(1)
    if amount is None or not all(map(kind_of, parts)):
        return None
    return (*map(spelt, parts),), max(amount, Decimal(0))


@dataclass(slots=True)
class Pass:
    counted: str  # Passes that share a key took place in the order of these times.
    thread: str
    seq: int
    time: str
    request: str
    own: Json  # The same for each attempt at one action, which counts once.
    shares: Json  # By measure.
    logged: Json  # The rules that the limits choose from, each with whether it allows this pass.
    recorded: Json  # By rule, the totals that the gate saw. None if they are not disclosed.
    yours: Json  # Like `logged`, for each of your policies whose answer depends on its limits.
    if_outside: str
    by_rule: Json  # The rule that let it through, if no person did, with its disclosed limits.

    def allows(self, way: Json, totals: Json) -> bool:
        for rule, allows in way:
            limits = zip(limits_of(rule), totals.get(rule["name"], ()), strict=False)
            room = (
                (number(limit["max"]) or 0) - total - self.shares[measure][1]
                for (limit, measure), total in limits
            )
            if all(left >= 0 for left in room):
                return bool(allows)
        return False


class Running:
    """One key's passes, and for each window where it began last time and what it held."""

    def __init__(self) -> None:
        self.times, self.amounts = list[str](), list[Decimal]()
        self.places, self.windows = dict[Json, int](), dict[Json, tuple[int, Decimal]]()

    def total(self, window: int | None, since: str, own: Json) -> Decimal:
        old, total = self.windows.get(window, (len(self.times), Decimal(0)))
        start, place = bisect_right(self.times, since), self.places.get(own, -1)
        total += sum(self.amounts[start:old]) - sum(self.amounts[old:start])
        self.windows[window] = start, total
        return total - self.amounts[place] if place >= start else total

    def add(self, time: str, amount: Decimal, own: Json) -> None:
        place, self.places[own] = self.places.get(own, -1), len(self.times)
        for window, (start, total) in self.windows.items():
            self.windows[window] = start, total if place >= start else total + amount
        if place >= 0:
            self.amounts[place] = Decimal(0)
        self.times.append(time)
        self.amounts.append(amount)


class Recount:
    def __init__(self, audit: Audit) -> None:
        self.audit, self.passes = audit, list[Pass]()
        self.unknown: dict[Json, list[str]] = {}  # By measure, when undisclosed actions passed.
        self.keys: dict[Json, Running] = {}

    def prepare(self, policies: Sequence[Json]) -> None:
        rules = (rule for policy in policies for rule in policy["rules"])
        self.unknown = {measure: [] for rule in rules for _, measure in limits_of(rule)}

    def add(self, row: Json, case: Case, thread: Thread, policy: Json, yours: Json) -> None:
        name, counted, shares = case.row["header"]["name"], row.get("counted", row["time"]), {}
        for measure in (each for each in self.unknown if fnmatchcase(name, each[0])):
            if share := share_of(case, measure):
                shares[measure] = share
            elif not case.whole:
                self.unknown[measure].append(counted)
        if not shares:
            return
        rules, unknown = matches(policy, case)
        rules = [] if unknown or "limits" not in rules[0] else rules
        signed = [own for own in case.rules if own["band"] == "halt"]
        logged = [
            (r, r == case.rules[0] or (r["band"] != "deny" and any(covers(s, r) for s in signed)))
            for r in rules
        ]
        yours = [way for way in yours if any(allows for _, allows in way)]
        yours = [] if any(all(allows for _, allows in way) for way in yours) else yours
        place = counted, row["thread"], row["seq"], row["time"], row["request"]
        own, recorded = (row["thread"], case.row["key"]), rules and totals_in(row, rules, thread)
        rule, if_outside = case.rules[0], outside(case) if yours else ""
        limits = [limit for limit, measure in limits_of(rule) if measure in shares]
        allows = limits and rule["band"] != "halt" and "observed" not in rule
        by_rule = [(rule | {"limits": limits}, True)] if allows else []
        self.passes.append(Pass(*place, own, shares, logged, recorded, yours, if_outside, by_rule))

    def seen(self, one: Pass, way: Json) -> Json:
        def total(limit: Json, measure: Json) -> Decimal:
            key, amount = one.shares[measure]
            running = self.keys.setdefault((measure, key), Running())
            return running.total(limit["window"], window_start(limit, one), (one.own, amount))

        return {rule["name"]: [total(*each) for each in limits_of(rule)] for rule, _ in way}

    def finish(self, manifest: Json, began: str, problems: Json) -> list[Json]:
        scope = (manifest[key] for key in ("chosen", "since", "until"))
        whole = not problems and all(part is None for part in scope)
        found: dict[str, Json] = {thread: None for thread, _, _ in problems}
        for times in self.unknown.values():
            times.sort()
        with localcontext(EXACT):
            for one in sorted(self.passes, key=lambda one: (one.counted, one.thread, one.seq)):
                if one.yours and not any(one.allows(way, self.seen(one, way)) for way in one.yours):
                    self.audit.find("outside_policy", one.thread, one.request, one.if_outside)
                if one.recorded and (fault := self.compare(one, whole, began)):
                    found.setdefault(one.thread, (one.thread, one.seq, fault))
                # This needs neither the recorded totals nor the fields of conditions.
                if one.by_rule and not one.allows(one.by_rule, self.seen(one, one.by_rule)):
                    found.setdefault(one.thread, (one.thread, one.seq, OVER))
                for measure, (key, amount) in one.shares.items():
                    running = self.keys.setdefault((measure, key), Running())
                    running.add(one.counted, amount, (one.own, amount))
        return [*filter(None, found.values())]

    def compare(self, one: Pass, whole: bool, began: str) -> str | None:
        seen, low, all_known = self.seen(one, one.logged), False, whole
        for rule, _ in one.logged:
            for at, (limit, measure) in enumerate(limits_of(rule)):
                said, recount = one.recorded[rule["name"]][at], seen[rule["name"]][at]
                times = self.unknown[measure]
                start = bisect_right(times, window_start(limit, one))
                known = whole and start >= bisect_left(times, one.counted)
                low, all_known = low or said < recount, all_known and known
                # A pass made during the export can have seen one in a thread written before it.
                if said > recount and known and one.counted < began:
                    self.audit.find("limit_total", one.thread, one.request, HIGH)
        self.audit.counts["totals in part"] += not all_known
        return OVER if not one.allows(one.logged, one.recorded) else LOW if low else None


def window_start(limit: Json, one: Pass) -> str:
    return later(one.time, -limit["window"]) if limit["window"] else ""


def totals_in(row: Json, rules: Sequence[Json], thread: Thread) -> Json:
    """None if one of them is not disclosed."""
    sizes, found = {rule["name"]: len(rule["limits"]) for rule in rules if "limits" in rule}, {}
    need(
        row.get("totals", {}).keys() == sizes.keys(), "it does not record the totals of its limits"
    )
    for name, reference in row["totals"].items():
        if (digest := reference["$ref"]) not in thread.bodies or digest in thread.withheld:
            return None
        texts = parse(thread.bodies[digest])
        found[name] = [*map(number, texts)]
        sound = type(texts) is list and None not in found[name] and len(texts) == sizes[name]
        need(sound, "its totals are malformed")
    return found


# J. Enrolments.

ROSTER, ENROL, REVOKE = "~approvers", "approvers:enrol", "approvers:revoke"
OF_A_CHANGE = ("receipt", "decision", "refused", "cancelled", "withdrawn", "notified")
UNKNOWN_CHANGE = f"it relies on an enrolment or revocation that thread {ROSTER!r} does not prove"
WISHES = {
    ENROL: {"approver": str, "name": str, "roles": list, "key": str},
    REVOKE: {"approver": str, "keys": list, "leaves": bool},
}


def all_rules(policy: Json) -> list[Json]:
    """The rule of the requests to enrol or revoke comes before the policy's own."""
    if "enrolment" not in policy:
        return list(policy["rules"])
    first = {"name": "[enrolment]", "action": "approvers:*", "band": "halt"}
    return [terms(NO_RULE | first | {"roles": policy["enrolment"]["roles"]}), *policy["rules"]]


def shows_its_change(row: Json) -> bool:
    """Whether a request's `change` is exactly what an admin who signs its digest is shown."""
    header, wish = row["header"], row.get("change")
    if type(wish) is not dict or WISHES.get(header["name"]) != {k: type(wish[k]) for k in wish}:
        return False
    leaves: list[Json] = [(["context"], None), (["alternatives"], []), (["history"], [])]
    leaves += [(["asked_by", 0], wish["approver"]) if "key" in wish else (["asked_by"], [])]
    for key, part in wish.items():
        items = [*enumerate(part)] if type(part) is list else []
        if not all(type(item) is str for _, item in items):
            return False
        leaves += [(["action", key, at], item) for at, item in items] or [(["action", key], part)]
    tags = [{"$ref": sha256(header["id"] + dump(leaf))} for leaf in leaves]
    placed = (header["thread"], header["id"]) == (ROSTER, row["request"])
    return placed and request_digest(canonical(header), tags) == row["digest"]


def keys_of(entry: Json) -> set[str]:
    listed = {*entry.get("keys", ()), *entry.get("passkeys", ())}
    listed |= {key for key, _, _ in entry.get("periods", ())}
    return listed - {item["key"] for item in entry.get("revoked", ())}


def signer_of(receipt: Json) -> Signer:
    """With no key if the signature fails: what takes away counts all the same."""
    with suppress(Fault, *MALFORMED):
        return receipt_signer(receipt["signature"], canonical(receipt["statement"]))
    return Signer("")


class Roster:
    """`lines` are the rows of the thread ROSTER. One that is damaged counts for nothing."""

    def __init__(self, lines: Iterable[str], logged: Json, log: str) -> None:
        self.logged, self.approvals, self.known = logged, list[Json](), dict[Json, People]()
        self.barred = set[str]()  # The digests of the requests that can add no key.
        asked, now, linked, head = dict[Json, Json](), "", 0, "0" * 64
        for seq, line in enumerate(lines, 1):
            with suppress(Fault, *MALFORMED):
                row = parse(line)
                if (linked + 1, row["seq"], row["prev"]) == (seq, seq, head):
                    linked, head = seq, sha256(line)
                now = max(now, row["time"]) if row["kind"] in ("request", "receipt") else now
                if row["kind"] == "request" and row["header"]["log"] == log:
                    if (name := (row["request"], row["digest"])) in asked:
                        continue
                    if shows_its_change(row):
                        asked[name] = row
                        if (linked, row["header"]["head"]) != (seq, row["prev"]):
                            self.barred.add(row["digest"])
                elif row["kind"] == "receipt" and is_receipt(row["statement"], row["signature"]):
                    opened = asked[row["statement"]["request"], row["statement"]["digest"]]
                    if row["statement"]["verdict"] != "approve":
                        self.barred.add(opened["digest"])
                    else:
                        self.approvals.append((opened, row, signer_of(row), now))

    def people(self, policy: Json, others: Sequence[Json] = ()) -> "People":
        """`others` are trusted beside `policy`."""
        if id(policy) not in self.known:
            people = self.known[id(policy)] = People(policy, others, self.barred)
            changes = "enrolment" in policy or not policy["rules"]
            for opened, row, *more in self.approvals if changes else ():
                people.follow(self.logged.get(str(row.get("policy"))), opened, row, *more)
        return self.known[id(policy)]

    def of(self, row: Json) -> Json:
        """The policy that a row names, with the approvers whom the row knew."""
        return self.people(self.logged[row["policy"]]).as_of(row.get("roster", 0), None)


def only_keys(policy: Json) -> bool:
    return not (policy["rules"] or "enrolment" in policy)


class People:
    """One policy's approvers after each change that counts. FORMAT.md says which do."""

    def __init__(self, policy: Json, others: Sequence[Json], barred: set[str]) -> None:
        self.file, self.others, self.barred, self.versions = policy, others, barred, [policy]
        self.changes: list[Json] = []  # The receipts. Each gives the next of `versions`.
        self.answered, self.gone = set[str](), set[str]()
        self.left, self.enrolled = dict[str, int](), dict[str, int]()
        self.keys = defaultdict[str, set[str]](set)  # Enrolled roles end with the last of these.
        self.approved: Json = {}  # By person: every approved enrolment, after its seq.

    @cached_property
    def owners(self) -> Json:
        """By a key's identity: its person and its line, or None if it is revoked."""
        found: Json = {}
        for person, entry in self.file["approvers"].items():
            owned = [(key, (person, key)) for key in keys_of(entry)]
            for key, owner in [*owned, *((item["key"], None) for item in entry.get("revoked", ()))]:
                found |= dict.fromkeys(identities(key), owner)
        return found

    def as_of(self, roster: int, now: str | None, sealed: int = 0) -> Json:
        """`roster` is a row's own word. Given a time, it counts only where the clocks allow it."""
        if count := len(self.changes):
            surely, perhaps = (later(now, -SKEW), later(now, SKEW)) if now else ("", "~")
            for row in reversed(self.changes):
                known = row["seq"] <= roster and row["time"] <= perhaps
                if known or row["time"] < surely or row["seq"] <= sealed:
                    break
                count -= 1
        return self.versions[count]

    def basis(self, person: str, then: Json) -> Json:
        """The policy whose [enrolment] applies. A file of keys has none of its own."""
        if "enrolment" in self.file:
            return self.file
        files = [self.file, *self.others]
        return then if all(only_keys(p) and person not in p["approvers"] for p in files) else None

    def follow(self, then: Json, opened: Json, row: Json, signer: Signer, now: str) -> None:
        """`then` is the policy that `row` names."""

        def by_admin(terms: Json, keys: Sequence[Json], others: Sequence[Json]) -> bool:
            roles = {*terms.get("enrolment", {}).get("roles", ())}
            admins = (
                who for who, one in terms["approvers"].items() if roles & {*one.get("roles", ())}
            )
            in_time = all(now < revoked_at(policy, signer.key) for policy in others)
            return in_time and any(holds_key(p, who, signer, now) for who in admins for p in keys)

        wish, last, changed = opened["change"], self.versions[-1], None
        if "key" not in wish:
            changed = self.revoke(wish, row)
            last = last | {"ended": {*self.gone}}
        elif opened["digest"] not in self.answered:
            self.approved.setdefault(wish["approver"], []).append((opened["seq"], wish))
            basis = self.basis(wish["approver"], then)
            keys = [self.file, *filter(only_keys, self.others)]
            filed = signer.key not in self.gone and (not then or by_admin(then, [then], ()))
            if basis and filed and by_admin(basis, keys, self.others):
                self.answered.add(opened["digest"])
                if opened["digest"] not in self.barred:
                    changed = self.enrol(wish, basis, opened["seq"])
            if changed and "passkeys" in basis and wish["key"].startswith("passkey "):
                last = {"passkeys": basis["passkeys"]} | last
            changed = changed or self.narrow(wish["approver"])
        if changed is not None:
            self.versions.append(last | {"approvers": last["approvers"] | changed})
            self.changes.append(row)

    def narrow(self, person: str) -> Json:
        if not self.keys[person]:
            return None
        old = self.versions[-1]["approvers"][person]
        roles = self.left_of(person, {*old["roles"]}, self.enrolled[person])
        return None if roles == old["roles"] else {person: old | {"roles": roles}}

    def left_of(self, person: str, roles: set[str], asked: int) -> list[str]:
        newer = (wish["roles"] for seq, wish in self.approved.get(person, ()) if seq > asked)
        own = self.file["approvers"].get(person, {}).get("roles", ())
        return sorted(roles.intersection(*newer).union(own))

    def enrol(self, wish: Json, basis: Json, asked: int) -> Json:
        person, key, grants = wish["approver"], wish["key"], {*basis["enrolment"]["grants"]}
        listed, other = (policy["approvers"].get(person, {}) for policy in (self.file, basis))
        own, names = {*listed.get("roles", ())}, identities(key)
        free = names and all(
            self.owners.get(name, (person, key)) == (person, key) for name in names
        )
        free = free and key == without_comment(key)
        if asked < self.left.get(person, 0) or not (
            free and {*own, *other.get("roles", ())} <= grants
        ):
            return None
        old = self.versions[-1]["approvers"].get(person, {})
        kind = "passkeys" if key.startswith("passkey ") else "keys"
        new = old | {kind: sorted({*old.get(kind, ()), key})}
        if asked > self.enrolled.get(person, 0) or not self.keys[person]:
            new["roles"] = self.left_of(person, grants & {*wish["roles"]}, asked)
            self.enrolled[person] = asked
            new["name"] = listed.get("name", person) if listed else wish["name"]
        self.owners.update(dict.fromkeys(names, (person, key)))
        self.keys[person].add(key)
        return {person: new}

    def revoke(self, wish: Json, row: Json) -> Json:
        person, gone, changed = wish["approver"], {*wish["keys"]}, {}
        people = self.versions[-1]["approvers"]
        if wish["leaves"]:
            self.left[person] = row["seq"]
            gone |= {enrolled["key"] for _, enrolled in self.approved.get(person, ())}
        self.gone |= gone
        self.owners.update({name: None for key in gone for name in identities(key)})
        for who, old in people.items():
            if lost := gone & keys_of(old):
                ended = [{"key": key, "at": row["time"]} for key in sorted(lost)]
                changed[who] = old | {"revoked": [*old.get("revoked", ()), *ended]}
                self.keys[who] -= gone
                if not self.keys[who]:
                    listed = self.file["approvers"].get(who, {}) if keys_of(changed[who]) else {}
                    changed[who]["roles"] = listed.get("roles", [])
        return changed


# K. The command line.


def main() -> int:
    parser = argparse.ArgumentParser(description="Check an export of a LangGraph decision log.")
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).parent)
    files: Json = {"action": "append", "default": [], "metavar": "FILE"}
    parser.add_argument("--keys", "--policy", help="a policy or allowed_signers of yours", **files)
    parser.add_argument("--seal", help="a seal that you hold", **files)
    parser.add_argument("--seal-key", help="the public key that must have signed each seal")
    parser.add_argument("--strict", action="store_true", help="also fail on a finding")
    args = parser.parse_args()
    try:
        check = Check(args.folder, [*map(read_keys, args.keys)], args.seal, args.seal_key)
    except WrongUse as error:
        parser.exit(2, f"error: {error}\n")
    nouns, findings = ("threads", "rows", "values", "decisions", "signatures"), check.audit.findings
    counts = ", ".join(f"{noun}: {check.counts[noun]:,}" for noun in nouns)
    failed = bool(check.problems or (args.strict and findings))
    verdict = "FAILED" if failed else "OK"
    verdict += f", with {len(findings):,} finding(s)" if findings else ""
    lines = [f"{verdict}. Checked {counts}."]
    for thread, seq, message in check.problems:
        place = f"thread {thread!r}{f', row {seq}' if seq else ''}: " if thread or seq else ""
        lines.append(f"problem: {place}{message}")
    for code, name, request, message in findings:
        place = f"thread {name!r}, request {request}: " if request else ""
        lines.append(f"finding: {place}{message} ({code})")
    try:
        for line in lines + [f"note: {note}" for note in check.notes]:
            print("".join(c if " " <= c <= "~" else ascii(c)[1:-1] for c in line), flush=True)
    except BrokenPipeError:  # The reader has left, as `head` does. The exit code still tells.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
