import json
import os
import random
import re
import subprocess
import sys
import sysconfig
import venv
from base64 import b64decode, b64encode
from importlib.util import find_spec
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from langgraph_evidence import sign
from langgraph_evidence.signing import sign_bytes
from langgraph_evidence.verify import standalone as verifier
from tests.support.authenticators import PASSKEYS_TABLE, PRESENT, Passkey, SecurityKey
from tests.support.backend import Backend
from tests.support.cli import run
from tests.support.exports import Desk, check, lines, problems, quickly, resum
from tests.support.graphs import drop_triggers
from tests.support.keys import RULES, Key

DATA = ("rows", "values", "decisions", "threads", "policies")


def changes(old, rng):
    """Each kind of change at the first line, the last, and some between."""
    for at in {0, len(old) - 1, *rng.choices(range(len(old)), k=5)}:
        before, line, after = old[:at], old[at], old[at + 1 :]
        yield at, before + after
        yield at, [*before, line, line, *after]
        if after:
            yield at, [*before, after[0], line, *after[1:]]
        for spot in rng.sample(range(len(line)), 3):
            flipped = line[:spot] + bytes([line[spot] ^ 1 << rng.randrange(8)]) + line[spot + 1 :]
            yield at, [*before, flipped, *after]


@pytest.mark.parametrize("name", DATA)
def test_every_change_to_a_data_file_is_caught_and_located(folder, name):
    path = folder / f"{name}.jsonl"
    old, threads = path.read_bytes().splitlines(keepends=True), lines(folder, "threads.jsonl")
    for at, new in changes(old, random.Random(name)):
        path.write_bytes(b"".join(new))
        *located, last = quickly(folder)
        assert last == f"{path.name} is missing, or differs from SHA256SUMS"
        file, line = re.match(r"(\S+) line (\d+): ", located[0]).groups()
        # A line that is gone from among the values shows at the end of its thread's.
        reach = max(each["values"] for each in threads) if len(new) < len(old) else 1
        assert file == path.name
        assert 0 <= int(line) - (at + 1) <= (reach if name == "values" else 1), located
    resum(folder)
    assert quickly(folder)


def test_a_change_to_any_other_file_is_caught(folder):
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        old = path.read_bytes()
        middle = len(old) // 2
        path.write_bytes(old[:middle] + bytes([old[middle] ^ 1]) + old[middle + 1 :])
        assert any(path.name in problem for problem in quickly(folder))
        path.unlink()
        assert any(path.name in problem for problem in quickly(folder))
        path.write_bytes(old)
    (folder / "signatures" / ".DS_Store").touch()
    assert quickly(folder) == []
    (folder / "signatures" / "extra.json").touch()
    assert quickly(folder) == ["signatures/extra.json belongs to no row"]


@pytest.mark.parametrize("name", ["manifest.json", "threads.jsonl", "seal.jsonl", "policies.jsonl"])
def test_a_repeated_key_is_refused_in_every_file(folder, name):
    old = (folder / name).read_text()
    new = old.replace("{", '{"twice":1,"twice":2,', 1)
    (folder / name).write_text(new)
    if name == "policies.jsonl":
        was, now = (verifier.sha256(text.partition("\n")[0]) for text in (old, new))
        (folder / "manifest.json").write_text(
            (folder / "manifest.json").read_text().replace(was, now)
        )
    resum(folder)
    [problem] = quickly(folder)
    assert problem.endswith(f"{name} line 1: it repeats a key, and so can be read in two ways")


def reentered(folder, change):
    entries = change(lines(folder, "threads.jsonl"))
    for entry in entries:
        del entry["check"]
        entry["check"] = verifier.sha256(verifier.canonical(entry))
    (folder / "threads.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in entries))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"decisions": 0}, "lacks this request"),
        ({"decisions": 2}, "has a request that the rows lack"),
        ({"hash": "0" * 64}, "last row was changed"),
    ],
)
def test_a_thread_must_be_as_it_is_listed(folder, change, message):
    reentered(folder, lambda entries: [entries[0] | change, *entries[1:]])
    assert message in quickly(folder)[0]


def test_a_thread_cannot_be_listed_twice(folder):
    reentered(folder, lambda entries: [entries[0], entries[0] | {"n": 2}])
    assert "out of order" in quickly(folder)[0]


@pytest.mark.parametrize(
    ("change", "message"), [({"v": 3}, "does not know"), ({"log": "0" * 32}, "of another log")]
)
def test_the_manifest_must_be_of_this_format_and_log(folder, change, message):
    manifest = folder / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    assert message in quickly(folder)[0]


@pytest.mark.parametrize(
    "slip",
    [
        'band = "act"\nwhn = { amount = { lt = 5 } }',
        'band = "act"\nwhen = { amount = { below = 5 } }',
        'band = "act"\nwhen = { eq = 5 }',
        'band = "act"\nexpires = "1 day"',
        'band = "allow"\nroles = ["finance"]',
        'band = "halt"',
        'band = "halt"\nroles = "finance"',
        'band = "halt"\nroles = ["finance"]\nquorum = 0',
        'band = "act"\n[approvers.a]\nrevoked = [{ key = "a b", at = 2001-01-01T00:00:00 }]',
    ],
)
def test_a_rule_that_cannot_be_understood_is_not_skipped(tmp_path, slip):
    (path := tmp_path / "mine.toml").write_text(f'[[rules]]\nname = "a"\naction = "*"\n{slip}')
    with pytest.raises(verifier.WrongUse, match="a rule is incomplete"):
        verifier.read_keys(path)


def test_a_signature_in_another_form_is_refused(keys):
    armored = sign_bytes(b"text", keys.lead, "purpose")
    begin, *middle, end = armored.strip().split("\n")
    longer = b64encode(b64decode("".join(middle)) + b"more").decode()
    assert verifier.ssh_signer(armored, "text", "purpose").key == keys.lead.public
    with pytest.raises(verifier.Fault, match="not an SSH signature"):
        verifier.ssh_signer(f"{begin}\n{longer}\n{end}", "text", "purpose")
    with pytest.raises(verifier.Fault, match="no passkey"):
        verifier.receipt_signer(Passkey().signature(b"text") | {"key": keys.lead.public}, "text")
    short = rsa.generate_private_key(65537, 1024).public_key()
    line = short.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()
    with pytest.raises(verifier.Fault, match="too short"):
        verifier.check_signature(line, b"", b"")


def test_a_dropped_thread_is_caught_without_a_seal(folder):
    for name in ("rows", "values", "decisions", "threads"):
        path = folder / f"{name}.jsonl"
        old = path.read_bytes().splitlines(keepends=True)
        path.write_bytes(b"".join(line for line in old if json.loads(line)["thread"] != "huge"))
    resum(folder)
    assert quickly(folder) == ["threads.jsonl line 4: the line of thread number 4 is missing"]


def test_only_a_seal_held_elsewhere_exposes_an_export_of_a_cut_log(desk, keys, tmp_path):
    for name in ("cut", "gone", "kept"):
        desk.ask(name)
    desk.ledger.seal(keys.stranger, seal := tmp_path / "seal")
    drop_triggers(desk.backend)
    desk.backend.sql("DELETE FROM evidence_rows WHERE thread_id = 'cut' AND seq > 3")
    desk.backend.sql("DELETE FROM evidence_rows WHERE thread_id = 'gone'")
    desk.ledger.export(tmp_path / "careless")
    assert [name for name, _ in problems(tmp_path / "careless")] == ["cut", "gone"]
    desk.backend.sql("DELETE FROM evidence_seals")
    desk.ledger.export(out := tmp_path / "out")
    assert check(out)["ok"]
    assert "You gave no seal" in " ".join(check(out)["notes"])
    assert not check(out, "--seal-key", f"{keys.stranger.path}.pub")["ok"]
    [(cut, short), (gone, vanished)] = problems(out, "--seal", seal)
    assert (cut, gone) == ("cut", "gone")
    assert "tail was cut" in short
    assert "vanished" in vanished


@pytest.mark.parametrize(
    ("amount", "signed", "attempt", "message"),
    [
        (400, False, 1, "without the signatures"),
        (20_000, True, 1, "without the signatures"),
        (400, True, 2, "one signature was used twice"),
        (400, True, 1, "not numbered in order"),
    ],
)
def test_a_pass_needs_its_quorum_once(desk, keys, tmp_path, amount, signed, attempt, message):
    payload = desk.ask("t", amount=amount)
    for key in (keys.lead, keys.lead_spare)[: signed + (amount > 400)]:
        desk.answer(payload, key)
    desk.forge("t", "pass", payload["request"]["id"], attempt=attempt)
    desk.ledger.export(tmp_path / "out")
    [(_, found)] = problems(tmp_path / "out")
    assert message in found
    assert message in desk.ledger.verify().problems[0].message


def test_a_forged_receipt_or_decision_is_caught(desk, keys, tmp_path):
    other = sign(desk.ask("other"), keys.lead, reason="Fine.")
    makers = {
        "stranger": lambda payload: sign(payload, keys.stranger, reason="Fine."),
        "wrong role": lambda payload: sign(payload, keys.support, reason="Fine."),
        "moved": lambda _: other,
        "turned": lambda payload: sign(payload, keys.lead, verdict="reject", reason="No."),
    }
    for name, make in makers.items():
        receipt = make(payload := desk.ask(name))
        statement = receipt["statement"] | {"verdict": "approve"}
        reason = {"$ref": statement["reason"]}
        desk.backend.sql(
            f"INSERT INTO evidence_values VALUES ('{name}', '{statement['reason']}', "
            f"'{receipt['reason']['salt']}', '{json.dumps(receipt['reason']['text'])}')"
        )
        person = "support-lead" if name == "wrong role" else "finance-lead"
        fields = {"statement": statement, "signature": receipt["signature"], "reason": reason}
        desk.forge(name, "receipt", payload["request"]["id"], approver=person, **fields)
    request = desk.ask("claimed")["request"]["id"]
    desk.forge("claimed", "decision", request, verdict="approve", approvers=["finance-lead"])
    desk.ledger.export(tmp_path / "out")
    assert {name: found.partition(": ")[2] for name, found in problems(tmp_path / "out")} == {
        "claimed": "the signatures do not come to this decision",
        "moved": "what was signed is not this request with this reason",
        "stranger": "finance-lead could not sign this with this key",
        "turned": "the signature does not match what was signed",
        "wrong role": "support-lead could not sign this with this key",
    }


def test_every_kind_of_key_is_checked(sqlite_path, make_policy, keys, tmp_path):
    private = rsa.generate_private_key(65537, 2048), ec.generate_private_key(ec.SECP384R1())
    files = [Key.create(tmp_path / f"key{n}", key) for n, key in enumerate(private)]
    tokens, passkey = [SecurityKey(), SecurityKey("ecdsa")], Passkey()
    text = f"""{PASSKEYS_TABLE}[approvers.finance-lead]
roles = ["finance"]
keys = {json.dumps([f"{key.public} a comment" for key in files + tokens])}
passkeys = ["{passkey.public}"]
touch_only = true
{RULES[RULES.index("[[rules]]" + chr(10) + 'name = "large') : RULES.rindex("[[rules]]")]}"""
    with Backend("sqlite", sqlite_path, make_policy(text)) as backend:
        desk = Desk(backend, keys)
        for n, key in enumerate(files):
            desk.answer(desk.ask(f"file {n}"), key)
        for name, key in zip(("sk", "sk ecdsa", "passkey"), (*tokens, passkey), strict=True):
            desk.deliver(payload := desk.ask(name), key.sign(payload))
        desk.deliver(payload := desk.ask("touch"), tokens[0].sign(payload, flags=PRESENT))
        desk.ledger.export(out := tmp_path / "out")

    def refused(policy):
        (tmp_path / "mine.toml").write_text(policy)
        return [name for name, _ in problems(out, "--policy", tmp_path / "mine.toml")]

    assert check(out)["counts"]["signatures"] == 6
    assert refused(text) == []
    assert refused(text.replace("touch_only = true", "")) == ["touch"]
    assert refused(text.replace("https://", "https://other.")) == ["passkey"]
    assert refused(text.replace('party = "approvals.', 'party = "')) == ["passkey"]


@pytest.mark.parametrize(
    "fault", [{"challenge": "AAAA"}, {"type": "webauthn.create"}, {"crossOrigin": True}]
)
def test_an_assertion_for_something_else_is_refused(fault):
    assert verifier.receipt_signer(Passkey().signature(b"statement"), "statement").site
    with pytest.raises(verifier.Fault):
        verifier.receipt_signer(Passkey().signature(b"statement", **fault), "statement")


def test_the_auditor_s_own_keys_decide(filled, keys, tmp_path):
    def refused(text):
        (path := tmp_path / "keys").write_bytes(
            b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()
        )
        return [name for name, _ in problems(filled.export, "--policy", path)]

    policy, lead = keys.policy_text(), f"# Ours\n\nfinance-lead {keys.lead.public} laptop\n"
    revoked = (
        f'revoked = [{{ key = "{keys.deputy.public}", at = YEAR-01-01T00:00:00Z }}]\nkeys = ["'
    )
    revoked = policy.replace(f'keys = ["{keys.deputy.public}', revoked + keys.deputy.public)
    assert refused(policy) == refused(revoked.replace("YEAR", "2999")) == []
    assert refused(revoked.replace("YEAR", "2001")) == ["huge"]
    assert refused(policy.replace(keys.deputy.public, keys.stranger.public)) == ["huge"]
    assert refused((filled.export / "allowed_signers").read_text()) == []
    assert refused(f'{lead}finance-deputy valid-after="20010101" {keys.deputy.public}') == []
    for line in (
        "someone",
        'finance-deputy namespaces="git"',
        'finance-deputy valid-before="20010101Z"',
    ):
        assert refused(f"{lead}{line} {keys.deputy.public}") == ["huge"]
    assert len(refused("")) == 3
    (tmp_path / "keys").write_text(policy.replace("lte = 50", "lte = 5"))
    notes = check(filled.export, "--policy", tmp_path / "keys")["notes"]
    assert "1 request(s) were made under a rule that your policy does not have." in notes


def test_the_export_s_seal_must_be_by_your_sealing_key(filled, keys):
    assert problems(filled.export, "--seal-key", f"{keys.stranger.path}.pub") == []
    [(_, message)] = problems(filled.export, "--seal-key", f"{keys.lead.path}.pub")
    assert "not signed by your sealing key" in message


def test_wrong_use_is_not_a_failed_check(filled, keys, tmp_path):
    (slip := tmp_path / "slip.toml").write_text(f'[approvers.lead]\nkeys = "{keys.lead.public}"')
    for options, message in [
        ([filled.export, "--policy", slip], "keys are malformed"),
        ([tmp_path], "is not an export"),
        ([filled.export, "--seal", tmp_path / "absent"], "No such file"),
        ([filled.export, "--seal", filled.export / "rows.jsonl"], "is not a seal"),
        ([filled.export, "--policy", keys.lead], "no allowed_signers"),
        ([filled.export, "--seal-key", keys.lead], "holds no public key"),
        ([filled.export, "--db", filled.db], "no --db"),
    ]:
        done = run("verify", "--export", *options)
        assert (done.code, done.out) == (2, "")
        assert message in done.err


def test_the_command_never_runs_the_folder_s_verifier(folder):
    (folder / "verify.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    resum(folder)
    assert "It was not run" in check(folder)["notes"][-1]
    assert not (folder / "ran").exists()


def test_a_reader_who_leaves_early_changes_nothing(folder):
    def unread():
        reading, writing = os.pipe()
        os.close(reading)
        with open(writing, "wb") as pipe:
            command = [sys.executable, "verify.py"]
            done = subprocess.run(command, cwd=folder, stdout=pipe, stderr=-1, timeout=60)
        return done.returncode, done.stderr

    assert unread() == (0, b"")
    (folder / "report.html").write_text("")
    assert unread() == (1, b"")


def test_the_contents_of_verify_py_name_its_parts():
    text = Path(verifier.__file__).read_text("utf-8")
    listed = re.findall(r"(?m)^    ([A-Z]\. .*?)(?:  |$)", verifier.__doc__)
    assert listed == re.findall(r"(?m)^ *# ([A-Z]\. [^.:]*)", text)
    assert text[text.index("# A. ") : text.index("# B. ")].count("\n") < 240


def test_the_two_verifiers_share_no_code():
    alone = Path(verifier.__file__)
    assert not re.search(r"(?m)^\s*(from|import) langgraph", alone.read_text("utf-8"))
    checks = [path for path in alone.parent.glob("*.py") if path != alone]
    assert checks
    assert [path.name for path in checks if "standalone" in path.read_text("utf-8")] == []


def test_verify_py_needs_only_cryptography_and_agrees(filled, folder, policy_file, tmp_path):
    venv.create(home := tmp_path / "venv", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    for spec in filter(None, map(find_spec, ("cryptography", "_cffi_backend"))):
        source = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
        (packages / source.name).symlink_to(source)

    def python(*args):
        command = [home / "bin" / Path(sys.executable).name, "-E", *map(os.fspath, args)]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)

    def both(*options):
        alone, ours = python("verify.py", *options), run("verify", "--export", folder, *options)
        assert (alone.returncode, alone.stderr) == (ours.code, "")
        assert alone.stdout.splitlines()[1:] == ours.out.splitlines()[1:]
        return alone

    assert "ModuleNotFoundError" in python("-c", "import langgraph_evidence").stderr
    (folder / "tomllib.py").write_text("raise SystemExit('planted')")
    plain = both()
    assert plain.returncode == 0
    assert "You gave no keys" in plain.stdout
    assert "You gave no" not in both("--policy", policy_file, "--seal", filled.seal).stdout
    decisions = folder / "decisions.jsonl"
    decisions.write_bytes(decisions.read_bytes().replace(b'"amount":20000', b'"amount":20'))
    resum(folder)
    changed = both()
    assert changed.returncode == 1
    assert re.search(
        r"thread 'huge', row \d+: decisions.jsonl line 4: the rows say", changed.stdout
    )
