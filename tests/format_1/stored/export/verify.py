"""Checks an export of a LangGraph decision log. FORMAT.md explains every file and field.

    python verify.py [FOLDER] [--keys FILE] [--seal FILE]... [--seal-key FILE]

It needs Python 3.11 and, for signatures, `cryptography`. It writes nothing and uses no network.
It exits with 0 if all holds, 1 if anything does not, and 2 on wrong use. Its steps:

1. Each file has the hash that SHA256SUMS lists, and each thread the lines that threads.jsonl lists.
2. Each row holds the hash of the row before it.
3. Each value has the hash that names it. One that is absent was erased, or is marked as withheld.
   What an erasure left of a value marks its gap, and hides no field that is still proven.
4. Each request's fields give its digest, and its rule is one of the logged policy's.
5. Each receipt is signed for that digest, by an approver with the role, who did not ask for it.
6. Each action that had to wait had its quorum, in time, and used it once.
7. decisions.jsonl and signatures/ say what the rows say.
8. Each seal is signed, and the rows that it covers are still there.

Read part A first. Its 200 lines decide whether an action was approved, and call on the others.

    A. Chains, values and approvals     steps 2 to 7
    B. The folder as a whole            step 1, threads that a seal misses, and the notes
    C. Signatures                       which key signed: OpenSSH's and WebAuthn's formats
    D. Seals                            step 8
    E. Your keys                        reads the file that you give as --keys
    F. Reading values                   puts content together, and decisions.jsonl for step 7
    G. The command line
"""

import sys

if __name__ == "__main__" and not sys.flags.safe_path:
    del sys.path[0]  # A file in the export must not pose as one of the modules below.

import argparse
import base64
import hashlib
import json
import os
import re
import tomllib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import reduce
from itertools import pairwise
from pathlib import Path
from typing import Any

Json = Any
STREAMS = ("threads.jsonl", "rows.jsonl", "values.jsonl", "decisions.jsonl")
FILES = [*STREAMS, "policies.jsonl", "seal.jsonl", "manifest.json", "allowed_signers"]
FILES += ["report.html", "FORMAT.md", "verify.py"]
RECEIPTS, SEALS = "langgraph-evidence-receipt", "langgraph-evidence-seal"
ERASED, WITHHELD = "[erased]", "[withheld]"
SECTIONS = ("action", "context", "alternatives", "asked_by", "history")
TAGS = ("$ref", "$personal", "$secret")
REFERENCE = re.compile(r'\{"\$(?:ref|personal|secret)":"([0-9a-f]{64})"\}')
VALUE = re.compile(r'"digest":"(.{64})",(?:"salt":"(.{32})"|"withheld":"(\w+)","check":"(.{64})")')
GAP = re.compile(r'\[erased\]|\{"\$(bytes|opaque)":')
MALFORMED = (LookupError, TypeError, ValueError, AttributeError, RecursionError)
parse, parse_start = json.JSONDecoder().decode, json.JSONDecoder().raw_decode
dump = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
canonical = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), sort_keys=True).encode


class Fault(Exception):
    """Something does not hold."""


class WrongUse(Exception):
    """Nothing could be checked."""


def need(condition: object, otherwise: str) -> None:
    if not condition:
        raise Fault(otherwise)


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
    key, now = signer.key, datetime.fromisoformat(time)
    if signer.site:
        origins = [re.sub(r"(:443)?/?$", "", o.lower(), count=1) for o in site.get("origins", ())]
        party = digest_of(site.get("relying_party", "").lower().encode())
        if signer.site[0] != party or signer.site[1] not in origins:
            return False
    flags = 1 if entry.get("touch_only") and not signer.site else 5
    ends = [str(item["at"]) for item in entry.get("revoked", ()) if bare(item["key"]) == key]
    listed = key in map(bare, [*entry.get("keys", ()), *entry.get("passkeys", ())])
    listed |= any(key == k and a <= now <= b for k, a, b in entry.get("periods", ()))
    valid = all(now < datetime.fromisoformat(end) for end in ends) if ends else listed
    return valid and signer.flags & flags == flags


def asked(person: str, shown: Json) -> bool | None:
    """Whether this person asked for the action or edited it. None if that is no longer known."""
    if type(askers := shown["asked_by"]) is not list:
        return None
    return person in askers or (None if re.search(r"\[(erased|withheld)]", dump(askers)) else False)


def terms(rule: Json) -> Json:
    limits = set(rule.get("roles", ())), rule.get("quorum", 1), rule.get("when", {})
    return rule["name"], rule["action"], rule["band"], limits


def has_rule(policy: Json, rule: Json) -> bool:
    return terms(rule) in map(terms, policy["rules"])


def check_remainders(proven: list[Json], left: list[Json]) -> None:
    """Of a request's fields, each `[path, value]`, those `left` by an erasure are not signed."""

    def steps(path: Json) -> Iterator[tuple[Json, type]]:
        """Each start of a path, and whether an object, an array or the field stands there."""
        return ((tuple(path[:end]), type(key)) for end, key in enumerate([*path, None]))

    taken = {step for leaf in proven if left for step in steps(leaf[0])}
    shape = {start: kind for start, kind in taken if ERASED not in dump(start)}
    for leaf in (leaf for leaf in left if type(leaf) is list):
        fits = all(shape.get(start, kind) is kind for start, kind in steps(leaf[0]))
        fits &= tuple(leaf[0]) not in shape and ERASED in dump(leaf[:2])
        need(fits, "an erasure put another field in the place of one that was signed")


class Check:
    """`keys` is the auditor's own policy. Each problem is a thread, a row's seq and a message."""

    manifest: Json
    policies: dict[str, Json]  # By digest.
    read: dict[str, int]  # The number of lines read so far, by file.
    seq: int | None  # With `thread`, `file` and `line`: where the check stands.
    file: str
    line: int

    def check_thread(self, entry: Json) -> None:
        """`entry` is the thread's line in threads.jsonl. The first fault ends its check."""
        self.thread = entry["thread"]
        self.counts["threads"] += 1
        thread, wanted = self.check_values(entry)
        first, headers, hashes = self.read["rows.jsonl"], {}, {}
        sealed = {seal.heads[self.thread][0] for seal in self.seals if self.thread in seal.heads}
        previous, place = "0" * 64, (1, self.manifest["log"], self.thread)
        for seq in range(1, entry["rows"] + 1):  # Step 2.
            self.seq = seq
            row, end = parse_start(line := self.next_line("rows.jsonl"))
            if (row["seq"], end, (row["v"], row["log"], row["thread"])) != (seq, len(line), place):
                raise Fault("the row that belongs here is missing, or was moved or changed")
            if row["prev"] != previous:
                raise Fault("this row or the one before it was changed: they do not link")
            previous = sha256(line)
            thread.add(row)
            for digest in REFERENCE.findall(line):
                if digest not in thread.bodies:
                    wanted.setdefault(digest, (self.file, self.line, seq))
            if seq in sealed:
                hashes[seq] = previous
            if row["kind"] == "request":  # The header's own bytes, so that no number is rewritten.
                start = line.index('"header":{"created":') + len('"header":')
                headers[seq] = line[start : parse_start(line, start)[1]]
        need(previous == entry["hash"], "the thread's last row was changed")
        self.counts.update({"rows": entry["rows"], "erased values": len(thread.erased)})
        for seal in self.seals:  # Step 8.
            if head := seal.heads.get(self.thread):
                self.compare(seal, self.thread, entry["rows"], hashes.get(head[0]))
        for digest, (self.file, self.line, self.seq) in wanted.items():  # Step 3.
            lost = f"value {digest[:12]} is missing from values.jsonl: neither erased nor withheld"
            need(digest in thread.erased, lost)
        self.file, self.seq = "", None
        for left in sorted((thread.bodies.keys() - thread.withheld) & {*thread.erased.values()}):
            marked = GAP.search(thread.bodies[left])
            need(marked, f"value {left[:12]} replaces another, but marks no gap")
        self.file = "rows.jsonl"
        for rows in thread.cases.values():
            self.seq, self.line = rows[0]["seq"], first + rows[0]["seq"]
            shown = thread.sections(rows[0])[0]
            self.check_request(thread, rows[0], headers[rows[0]["seq"]])
            self.check_answers(rows, shown, first)
        self.file, self.seq, count = "", None, 0  # Step 7.
        self.check_files(thread.files())
        for rows in thread.within(self.manifest["since"], self.manifest["until"]):
            self.seq, count = rows[0]["seq"], count + 1
            decision = thread.decision(rows, self.policies)
            need(count <= entry["decisions"], "decisions.jsonl lacks this request")
            need(self.next_line("decisions.jsonl") == dump(decision), "the rows say otherwise")
        need(count == entry["decisions"], "decisions.jsonl has a request that the rows lack")
        self.counts["decisions"] += count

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
            if why:
                need(WITHHELD in body, "a withheld value poses as a whole one")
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

    def check_request(self, thread: "Thread", request: Json, header_text: str) -> None:  # Step 4.
        header, rule = request["header"], request["header"]["rule"]
        fields = sorted(digest for tag in request["fields"] for digest in tag.values())
        digest = sha256(header_text.replace('"head":', f'"fields":{dump(fields)},"head":', 1))
        need(digest == request["digest"], "the request's fields do not give its digest")
        place = [request[key] for key in ("request", "log", "thread", "prev")]
        signed_for = [header[key] for key in ("id", "log", "thread", "head")]
        need(signed_for == place, "the request was made for another thread or another history")
        leaves = {name: thread.top({"$ref": name}) for name in fields}  # Step 3.
        proven = [leaves[n] for n in fields if n in thread.bodies and n not in thread.withheld]
        check_remainders(proven, [leaves[name] for name in fields if thread.remains(name)])
        if rule["band"] != "deny":
            need(has_rule(self.policies[request["policy"]], rule), "its rule is not the policy's")
            if self.keys and "rules" in self.keys:
                self.counts["other rules"] += not has_rule(self.keys, rule)

    def check_answers(self, rows: list[Json], shown: Json, offset: int) -> None:  # Steps 5 and 6.
        """`rows` are a request and all that followed it. `shown` is the request's content."""
        header, rule, kinds = rows[0]["header"], rows[0]["header"]["rule"], Counter[str]()
        signed: list[tuple[str, str, Signer]] = []

        def counts(person: str, signer: Signer, row: Json) -> bool:
            policy, roles = self.policies[row["policy"]], set(rule["roles"])
            if asked(person, shown) or not holds_key(policy, person, signer, row["time"]):
                return False
            return not roles or not roles.isdisjoint(policy["approvers"][person]["roles"])

        def tally(row: Json) -> tuple[str | None, list[str]]:
            valid = [(who, verdict) for who, verdict, signer in signed if counts(who, signer, row)]
            for person, verdict in valid:
                if verdict != "approve":
                    return verdict, [person]
            people = list(dict(valid))
            return "approve" if len(people) >= max(rule["quorum"], 1) else None, people

        for row in rows[1:]:
            self.seq, self.line, kind = row["seq"], offset + row["seq"], row["kind"]
            if kind == "receipt":  # Step 5.
                said, person = row["statement"], row["approver"]
                signer = receipt_signer(row["signature"], canonical(said))
                wanted = header["id"], rows[0]["digest"], row["reason"]["$ref"]
                got = said["request"], said["digest"], said["reason"]
                need(got == wanted, "what was signed is not this request with this reason")
                need(counts(person, signer, row), f"{person} could not sign this with this key")
                trusted = self.keys is None or holds_key(self.keys, person, signer, row["time"])
                need(trusted, f"your keys do not let {person} sign with this key at that time")
                signed.append((person, said["verdict"], signer))
                self.counts["signatures"] += 1
                self.counts["unknown askers"] += asked(person, shown) is None
            elif kind == "decision":
                recorded = row["verdict"], row["approvers"]
                need(tally(row) == recorded, "the signatures do not come to this decision")
            elif kind == "pass":  # Step 6.
                allowed = rule["band"] != "deny" and not kinds["stopped"]
                need(allowed, "an action passed that was denied or rejected")
                need(row["attempt"] == kinds["pass"] + 1, "the attempts are not numbered in order")
                if rule["band"] not in ("act", "review"):
                    late = row["time"] >= (header["expires"] or "~")
                    closed = late or kinds["replaced"] or kinds["withdrawn"]
                    need(not closed, "an action passed on a request that was closed or expired")
                    need(row.get("idempotent") or not kinds["pass"], "one signature was used twice")
                    enough = tally(row)[0] == "approve"
                    need(enough, "an action passed without the signatures that its rule asks for")
                    self.counts["repeated passes"] += bool(kinds["pass"])
            kinds[kind] += 1

    # B. The folder as a whole. The check starts here.

    def __init__(
        self, folder: Path, keys: Json, seals: Sequence[str], seal_key: str | None
    ) -> None:
        self.folder, self.keys, self.seals = folder, keys, list[Seal]()
        self.problems: list[tuple[str, int | None, str]] = []
        self.notes, self.counts, self.signature_files = list[str](), Counter[str](), set[str]()
        self.thread, self.seq, self.file, self.line = "", None, "", 0
        if not any((folder / name).is_file() for name in ("SHA256SUMS", "manifest.json")):
            raise WrongUse(f"{folder} is not an export: it has no manifest.json")
        for path in seals:
            with self.reporting():
                self.seals.append(Seal(path, seal_key))
        self.own = len(self.seals)
        changed = self.changed_files()
        with self.reporting(), ExitStack() as stack:
            self.read_manifest(seal_key)
            self.streams = {n: stack.enter_context((folder / n).open("rb")) for n in STREAMS}
            self.read = dict.fromkeys(STREAMS, 0)
            self.check_threads(intact=not changed.intersection(STREAMS))
            self.add_notes()
        for name in sorted(changed):
            self.problems.append(("", None, f"{name} is missing, or differs from SHA256SUMS"))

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
        changed = {name for name in FILES if name not in lines or lines[name] not in listed}
        return changed or (set() if listed == "".join(lines.values()) else {"SHA256SUMS"})

    def read_manifest(self, seal_key: str | None) -> None:
        self.file, self.line = "manifest.json", 1
        self.manifest = json.loads((self.folder / self.file).read_bytes())
        need(self.manifest["v"] == 1, "the export is in a format that this program does not know")
        self.file, self.policies = "policies.jsonl", {}
        lines = (self.folder / self.file).read_bytes().splitlines()
        for self.line, line in enumerate(lines, 1):
            digest = sha256(line.decode())
            need(digest == self.manifest["policies"][self.line - 1], "it was changed")
            self.policies[digest] = json.loads(line)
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

    def next_line(self, name: str) -> str:
        self.file = name
        self.line = self.read[name] = self.read[name] + 1
        if not (line := self.streams[name].readline()).endswith(b"}\n"):
            raise Fault("the line is missing, or its ending was changed")
        return line[:-1].decode()

    def check_threads(self, intact: bool) -> None:
        seen, last = set[str](), None
        for _ in range(self.manifest["threads"]):
            entry = parse(self.next_line("threads.jsonl"))
            need(entry.pop("check") == sha256(canonical(entry)), "the line was changed")
            need(entry["n"] == self.line, f"the line of thread number {self.line} is missing")
            need(last is None or last < entry["thread"], "the thread is out of order")
            ends = {name: self.read[name] + entry[name[:-6]] for name in STREAMS[1:]}
            found, last = len(self.problems), entry["thread"]
            with self.reporting():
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

    def check_files(self, files: Iterator[tuple[str, bytes]]) -> None:
        for name, content in files:
            same = (self.folder / "signatures" / name).read_bytes() == content
            need(same, f"signatures/{name} was changed")
            self.signature_files.add(name)

    def compare(self, seal: "Seal", thread: str, length: int, hashed: str | None) -> None:
        if fault := seal.compare(thread, length, hashed):
            newer = seal.heads[thread][2] > self.manifest["time"]
            hint = " (the export claims to be older than that row: ask for a new one)"
            self.problems.append((thread, None, fault + hint * newer))

    def check_absent(self, seen: set[str]) -> None:  # Step 8.
        chosen, since, until = (self.manifest[key] for key in ("chosen", "since", "until"))
        chosen = None if chosen is None else set(chosen)
        for number, seal in enumerate(self.seals):
            if number < self.own:
                enough = chosen is not None and chosen <= seal.heads.keys()
            else:
                enough = (chosen, since, until) != (None,) * 3
            if not (seal.whole or enough):
                self.problems.append(("", None, f"{seal.name} lacks the leaves of some threads"))
            for thread, (_, _, time) in seal.heads.items():
                due = (since or "") <= time <= (until or "~")
                if due and (chosen is None or thread in chosen) and thread not in seen:
                    self.compare(seal, thread, 0, None)

    def add_notes(self) -> None:
        notes, counts, manifest = self.notes, self.counts, self.manifest
        if (manifest["chosen"], manifest["since"], manifest["until"]) != (None,) * 3:
            notes.append("This is part of the log: manifest.json says which threads and times.")
        if self.keys is None:
            notes.append("You gave no keys: the approvers' keys came from the export itself.")
        if not self.own:
            notes.append(
                "You gave no seal: whoever made this export could have left out the newest rows of "
                "a thread, or whole threads."
            )
        for number, seal in enumerate(self.seals):
            source = "" if number < self.own else " It came with the export."
            if "timestamp" in seal.first:
                source += " Its timestamp is not checked here; FORMAT.md says how."
            if number < self.own or all(seal.text != own.text for own in self.seals[: self.own]):
                notes.append(seal.note(counts["rows"]) + source)
        notes += [text.format(counts[name]) for name, text in NOTES.items() if counts[name]]
        notes.append(f"The export's fingerprint, the hash of SHA256SUMS, is {self.fingerprint}.")


NOTES = {
    "erased values": "{} value(s) were erased, each listed by an erasure row.",
    "withheld values": "{} value(s) are withheld. What stands in for them is the exporter's word.",
    "unknown askers": "For {} signature(s), who asked is erased or withheld: it may be the signer.",
    "other rules": "{} request(s) were made under a rule that your policy does not have.",
    "repeated passes": "{} time(s) an approved action, declared safe to repeat, passed again.",
}


# C. Signatures: PROTOCOL.sshsig and PROTOCOL.u2f of OpenSSH, and WebAuthn Level 3, section 7.2.


def unwire(data: bytes, count: int) -> list[bytes]:
    """`count` strings, each after its length, and then the rest."""
    parts = []
    for _ in range(count):
        end = 4 + int.from_bytes(data[:4])
        parts.append(data[4:end])
        data = data[end:]
    return [*parts, data]


def check_signature(key: str, signature: bytes, data: bytes, rsa_sha512: bool = False) -> None:
    try:
        from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa, utils
    except ImportError:
        raise WrongUse("checking signatures needs `pip install cryptography`") from None
    try:
        public: Any
        if key.startswith("passkey "):
            public = serialization.load_der_public_key(from_url(key.split()[2]))
        else:
            public = serialization.load_ssh_public_key(key.encode())
        if isinstance(public, rsa.RSAPublicKey):
            need(public.key_size >= 2048, "the RSA key is too short")
            algorithm = hashes.SHA512() if rsa_sha512 else hashes.SHA256()
            public.verify(signature, data, padding.PKCS1v15(), algorithm)
        elif isinstance(public, ec.EllipticCurvePublicKey):
            if "ecdsa" in key.split()[0]:
                r, s, _ = map(int.from_bytes, unwire(signature, 2))
                signature = utils.encode_dss_signature(r, s)
            by_size = {256: hashes.SHA256(), 384: hashes.SHA384(), 521: hashes.SHA512()}
            public.verify(signature, data, ec.ECDSA(by_size[public.key_size]))
        else:
            public.verify(signature, data)
    except (InvalidSignature, UnsupportedAlgorithm):
        raise Fault("the signature does not match what was signed") from None


def ssh_signer(armored: str, message: str, namespace: str) -> Signer:
    blob = base64.b64decode("".join(armored.split("-----")[2].split()), validate=True)
    key, purpose, reserved, hash_name, signature, rest = unwire(blob[10:], 5)
    need(blob[:10] == b"SSHSIG\0\0\0\1" and not (reserved or rest), "it is not an SSH signature")
    need(purpose == namespace.encode(), "the signature was made for another purpose")
    hashed = {b"sha256": hashlib.sha256, b"sha512": hashlib.sha512}[hash_name](message.encode())
    parts = purpose, b"", hash_name, hashed.digest()
    data = b"SSHSIG" + b"".join(len(part).to_bytes(4) + part for part in parts)
    kind, (algorithm, raw, tail) = unwire(key, 1)[0].decode(), unwire(signature, 2)
    signer = Signer(f"{kind} {base64.b64encode(key).decode()}")
    if kind.startswith("sk-"):  # A security key also signs its application, flags and counter.
        application = unwire(key, 4 if "ecdsa" in kind else 3)[-2]
        data, signer.flags = digest_of(application) + tail + digest_of(data), tail[0]
    check_signature(signer.key, raw, data, algorithm == b"rsa-sha2-512")
    return signer


def from_url(text: str) -> bytes:
    return base64.urlsafe_b64decode(text + "==")


def receipt_signer(signature: Json, statement: str) -> Signer:
    if signature["format"] == "sshsig":
        return ssh_signer(signature["armored"], statement, RECEIPTS)
    data, raw = from_url(signature["authenticator_data"]), from_url(signature["client_data_json"])
    client, challenge = json.loads(raw), digest_of(statement.encode())
    need(signature["key"].startswith("passkey "), "the key is no passkey")
    need(client["type"] == "webauthn.get", "the passkey made no assertion")
    need(from_url(client["challenge"]) == challenge, "the passkey signed something else")
    need(not (client.get("crossOrigin") or client.get("topOrigin")), "it was signed in a frame")
    check_signature(signature["key"], from_url(signature["signature"]), data + digest_of(raw))
    return Signer(signature["key"], data[32], (data[:32], client["origin"]))


# D. Seals: RFC 6962, section 2.1.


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


# E. Your keys: a policy file, or OpenSSH's allowed_signers.


def bare(key: str) -> str:
    """A public key without its comment."""
    return " ".join(key.split()[: 3 if key.split()[0] == "passkey" else 2])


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
            return usable({"approvers": {}, "rules": []} | tomllib.loads(text))
        for line in filter(None, map(str.strip, re.sub(r"(?m)^\s*#.*", "", text).split("\n"))):
            found = re.match(r'("[^"]*"|\S+)\s+(\S+\s+)??((?:ssh|ecdsa|sk)-\S+\s+\S+)', line)
            if not found:
                raise ValueError("a line does not read APPROVER [OPTIONS] KEY_TYPE KEY")
            options = dict(re.findall(r'([a-z-]+)(?:="([^"]*)")?', (found[2] or "").lower()))
            spaces = options.get("namespaces", "*").split(",")
            hits = {s[0] != "!" for s in spaces if fnmatchcase(RECEIPTS, s.removeprefix("!"))}
            if hits == {True} and "cert-authority" not in options:
                start, end = options.get("valid-after"), options.get("valid-before")
                period = bare(found[3]), ssh_time(start or "19700102"), ssh_time(end or "29990101")
                for person in found[1].strip('"').split(","):
                    people.setdefault(person, {"periods": []})["periods"].append(period)
    except ValueError as error:
        raise WrongUse(f"{path} is no policy and no allowed_signers file: {error}") from None
    return {"approvers": people}


def usable(policy: Json) -> Json:
    """A slip in the auditor's file must not be blamed on the export."""
    try:
        for rule in policy["rules"]:
            terms(rule)
        for entry in policy["approvers"].values():
            ended = entry.get("revoked", [])
            keys = entry.get("keys", []) + entry.get("passkeys", []) + [e["key"] for e in ended]
            need(all(" " in bare(key) for key in keys), "")
            need(all(datetime.fromisoformat(str(e["at"])).tzinfo for e in ended), "")
    except (Fault, *MALFORMED):
        raise ValueError("a rule is incomplete, or an approver's keys are malformed") from None
    return policy


def ssh_time(text: str) -> datetime:
    moment = datetime.strptime(text.rstrip("z").ljust(14, "0"), "%Y%m%d%H%M%S")
    return moment.replace(tzinfo=UTC) if text.endswith("z") else moment.astimezone()


# F. Reading values. The exporter writes decisions.jsonl with this code.


def tag_of(node: Json) -> str | None:
    key = next(iter(node)) if type(node) is dict and len(node) == 1 else ""
    return key if key.startswith("$") else None


@dataclass
class Thread:
    bodies: dict[str, str]
    withheld: set[str]
    erased: dict[str, str | None] = field(default_factory=dict)
    cases: dict[str, list[Json]] = field(default_factory=dict)  # The rows about each request.
    index: dict[object, Json] = field(default_factory=dict)  # Runs, states, tool calls and trails.
    opened: dict[str, Json] = field(default_factory=dict)
    trail: Json = None  # The runs and replies that led here: the last, and the trail before it.
    root: str | None = None  # The root graph's newest checkpoint.

    def add(self, row: Json) -> None:
        kind, index = row["kind"], self.index
        if kind == "checkpoint":
            index["state", row.get("ns", ""), row["checkpoint"]] = row["data"]
            if "ns" not in row and row["checkpoint"] != self.root:
                if self.root and row.get("parent") != self.root:
                    self.fork(index.get(("trail", row.get("parent"))), row.get("run"))
                self.root, index["trail", row["checkpoint"]] = row["checkpoint"], self.trail
        elif kind == "run":
            index["run", row["run"]], self.trail = row, (row, self.trail)
        elif kind == "model" and "reply" in row:
            self.trail = row, self.trail
        elif kind == "tool":
            index.setdefault(("tool", row.get("call"), row.get("task")), []).append(row)
        elif kind == "erased":
            self.erased.update({old: new and new["$ref"] for old, new in row["values"]})
        elif kind == "request":
            need(row["request"] not in self.cases, "the request's id is used twice")
            need(re.fullmatch("[0-9a-f]{32}", row["request"]), "the request's id is malformed")
            self.cases[row["request"]], index["trail", row["request"]] = [row], self.trail
        elif "request" in row:
            need(row["request"] in self.cases, "it is about a request that the thread lacks")
            self.cases[row["request"]].append(row)

    def fork(self, before: Json, run: str | None) -> None:
        """Go back to an earlier trail. Only what the forking run did itself stays."""
        own, trail = [], self.trail
        while trail and trail is not before and trail[0].get("run") == run:
            own.append(trail[0])
            trail = trail[1]
        self.trail = reduce(lambda rest, row: (row, rest), reversed(own), before)

    def top(self, node: Json) -> Json:
        """The outermost level of a node, with the references inside it left as they are."""
        for _ in range(len(self.bodies) + len(self.erased) + 2):
            if (tag := tag_of(node)) == "$patch":
                return edit(self.top(node[tag][0]), node[tag][1])
            if tag not in TAGS:
                return node
            if tag == "$secret":
                return "[secret]"
            if (digest := node[tag]) in self.bodies:
                if digest not in self.opened:
                    self.opened[digest] = self.top(parse(self.bodies[digest]))
                return self.opened[digest]
            if not self.erased.get(digest):
                return ERASED if digest in self.erased else "[missing]"
            node = {"$ref": self.erased[digest]}
        raise Fault("values refer to each other in a circle")

    def remains(self, digest: str) -> bool:
        """Whether this value was erased, and what was left of it is disclosed."""
        left: str | None = digest
        for _ in self.erased:
            if left is None or left in self.bodies:
                break
            left = self.erased.get(left)
        return left != digest and left in self.bodies and left not in self.withheld

    def read(self, node: Json) -> Json:
        """Plain JSON. An object becomes its fields."""
        links: list[Json] = []
        while tag_of(node := self.top(node)) == "$join":
            need(len(links) <= len(self.bodies), "values refer to each other in a circle")
            node, added = node["$join"]
            links.append(added)
        if links:
            links.append(node if type(node) is list else [node])
            node = [item for link in reversed(links) for item in link]
        if type(node) is list:
            return [self.read(item) for item in node]
        if (tag := tag_of(node)) == "$ext":
            code, parts = node[tag][0], self.read(node[tag][1])
            if code > 5 or type(parts) is not list or len(parts) < 3:
                return parts
            return {"class": parts[1], "args": parts[2]} if code == 1 else parts[2]
        if tag == "$map":
            pairs = self.read(node[tag])
            named = all(type(pair) is list and type(pair[0]) is str for pair in pairs)
            return dict(pairs) if named and len(dict(pairs)) == len(pairs) else pairs
        return {k: self.read(item) for k, item in node.items()} if type(node) is dict else node

    def sections(self, request: Json) -> tuple[Json, dict[str, int]]:
        """A request from its fields, and how many are gone. No stand-in hides a proven field."""
        root: Json = {}
        digests = [digest for tag in request["fields"] for digest in tag.values()]
        leaves = [(self.top({"$ref": digest}), digest in self.withheld) for digest in digests]
        proven = {tuple(leaf[0]) for leaf, hidden in leaves if type(leaf) is list and not hidden}
        above = {path[:end] for path in proven for end in range(len(path) + 1)}
        for leaf, hidden in leaves:
            if type(leaf) is not list or (hidden and tuple(leaf[0]) in above):
                continue
            parent = root
            for key in leaf[0][:-1]:
                parent = parent.setdefault(key, {}) if type(parent) is dict else None
            if type(parent) is dict:
                parent.setdefault(leaf[0][-1], (leaf[1],))
        gone = Counter(WITHHELD if h else str(x) for x, h in leaves if h or type(x) is not list)
        absent = (" or ".join(sorted(gone)),)
        return {name: grow(root.get(name, absent)) for name in SECTIONS}, dict(gone)

    def state(self, request: Json) -> Json:
        place = max(request["checkpoints"].items(), key=lambda item: len(item[0]))
        if type(data := self.top(self.index.get(("state", *place), "[unrecorded]"))) is not dict:
            return data
        checkpoint, blobs = self.top(data["checkpoint"]), self.top(data.get("blobs", {}))
        if type(checkpoint) is not dict or "channel_values" not in checkpoint:
            return self.read(checkpoint)
        channels = checkpoint["channel_values"] | {name: blob[1] for name, blob in blobs.items()}
        metadata = self.read(data["metadata"])
        deltas = metadata.get("counters_since_delta_snapshot", ()) if type(metadata) is dict else ()
        channels |= {name: "[unreduced]" for name in deltas if name not in channels}
        own = sorted(name for name in channels if not name.startswith(("branch:", "join:", "__pr")))
        return {name: self.read(channels[name]) for name in own}

    def event(self, row: Json) -> Json:
        """A row with its values in place, less what only ties it into the chain."""
        links = ("v", "log", "thread", "prev")
        return row and {key: self.read(item) for key, item in row.items() if key not in links}

    def model_call(self, request: Json) -> tuple[str, Json]:
        """The reply that holds the request's tool call or, if it has none, the turn's last."""
        trail, call = self.index["trail", request["request"]], request.get("call")
        earlier_turn = uncaptured = False
        for _ in range(1000):
            if trail is None or (earlier_turn and (uncaptured or not call)):
                break
            row, trail = trail
            if row["kind"] == "run":
                uncaptured |= row.get("capture") is False and not earlier_turn
                earlier_turn |= row["given"] == "input"
            elif call in row.get("tool_calls", ()) if call else not uncaptured:
                return "recorded" if call else "inferred", row
        return "capture_off" if uncaptured else "none", None

    def within(self, since: str | None, until: str | None) -> Iterator[list[Json]]:
        for rows in self.cases.values():
            if any((since or "") <= row["time"] <= (until or "~") for row in rows):
                yield rows

    def decision(self, rows: list[Json], policies: Json) -> Json:
        request, header = rows[0], rows[0]["header"]
        (shown, gone), (link, model) = self.sections(request), self.model_call(request)
        rule, model, call = header["rule"], self.event(model), request.get("call")

        def events(*kinds: str) -> list[Json]:
            return [self.event(row) for row in rows if row["kind"] in kinds]

        lasts = ("decision", "reopened"), ("stopped",), ("replaced", "withdrawn")
        decision, stopped, closed = ([None, *events(*kinds)][-1] for kinds in lasts)
        decision = decision if decision and decision["kind"] == "decision" else None
        by_rule, passes = {"act": "approve", "deny": "deny"}.get(rule["band"]), events("pass")
        status = closed["kind"] if closed else "decided" if decision else "waiting"
        to_review = rule["band"] == "review" and not decision and status != "withdrawn"
        ends = {(end["kind"], end["attempt"]): end for end in events("result", "outcome")}
        tasks = {row["task"] for row in rows if "task" in row and call}
        tools = {
            tool["seq"]: self.event(tool)
            for task in tasks
            for tool in self.index.get(("tool", call, task), ())
            if any(p["seq"] < tool["seq"] and p.get("run") == tool.get("run") for p in passes)
        }
        people = [
            {"id": person, "name": entry["name"], "roles": entry["roles"]}
            | {"barred": asked(person, shown)}
            for person, entry in policies[request["policy"]]["approvers"].items()
            if set(entry["roles"]) & set(rule["roles"])
        ]
        signers = [
            {key: row[key] for key in ("seq", "time", "approver")}
            | {"verdict": row["statement"]["verdict"], "reason": self.read(row["reason"])}
            | {"signed": row["statement"]["time"]}
            for row in rows
            if row["kind"] == "receipt"
        ]
        attempts = [
            {"attempt": each["attempt"], "pass": each}
            | {kind: ends.get((kind, each["attempt"])) for kind in ("result", "outcome")}
            for each in passes
        ]
        return {
            **{key: request.get(key) for key in ("request", "thread", "seq", "time", "node")},
            "name": header["name"],
            "status": "review" if to_review else "used" if passes or stopped else status,
            "verdict": decision["verdict"] if decision else by_rule,
            "run": self.event(self.index.get(("run", request["run"]))),
            "saw": {"link": link, "model": model, "state": self.state(request)},
            "chose": {key: shown[key] for key in ("action", "alternatives")} | {"tool_call": call},
            "rule": rule | {"policy": request["policy"]},
            "could_stop": {"people": people, "shown": header | shown, "undisclosed": gone},
            "answered": {"signers": signers, "decision": decision}
            | {kind: events(kind) for kind in ("refused", "reopened")},
            "happened": {"attempts": attempts, "tools": [tools[seq] for seq in sorted(tools)]}
            | {"stopped": stopped, "closed": closed, "replaces": request.get("replaces")},
        }

    def files(self) -> Iterator[tuple[str, bytes]]:
        """What signatures/ holds for this thread."""
        for row in (row for rows in self.cases.values() for row in rows if "statement" in row):
            name = f"{row['request']}-{row['seq']:d}.json"
            yield name, canonical(row["statement"]).encode()
            if armored := row["signature"].get("armored"):
                yield f"{name}.sig", armored.encode()
            else:
                yield f"{name}.webauthn", canonical(row["signature"]).encode()


def edit(base: Json, changes: Json) -> Json:
    if type(base) is not dict:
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
        return [grow(node.get(index, (ERASED,))) for index in range(max(node) + 1)]
    return {key: grow(item) for key, item in node.items()}


# G. The command line.


def main() -> int:
    parser = argparse.ArgumentParser(description="Check an export of a LangGraph decision log.")
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).parent)
    parser.add_argument("--keys", "--policy", help="your own policy file or allowed_signers")
    parser.add_argument("--seal", action="append", default=[], help="a seal that you hold")
    parser.add_argument("--seal-key", help="the public key that must have signed each seal")
    args = parser.parse_args()
    try:
        keys = None if args.keys is None else read_keys(args.keys)
        check = Check(args.folder, keys, args.seal, args.seal_key)
    except WrongUse as error:
        parser.exit(2, f"error: {error}\n")
    nouns = ("threads", "rows", "values", "decisions", "signatures")
    counts = ", ".join(f"{noun}: {check.counts[noun]:,}" for noun in nouns)
    lines = [f"{'FAILED' if check.problems else 'OK'}. Checked {counts}."]
    for thread, seq, message in check.problems:
        place = f"thread {thread!r}{f', row {seq}' if seq else ''}: " if thread or seq else ""
        lines.append(f"problem: {place}{message}")
    try:
        for line in lines + [f"note: {note}" for note in check.notes]:
            print("".join(c if " " <= c <= "~" else ascii(c)[1:-1] for c in line), flush=True)
    except BrokenPipeError:  # The reader has left, as `head` does. The exit code still tells.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 1 if check.problems else 0


if __name__ == "__main__":
    sys.exit(main())
