"""The export's verifier against a folder whose sums were all written anew after a change."""

import re

import pytest

from langgraph_evidence.verify import standalone as verifier
from tests.format_1.test_stored import STORED
from tests.support.exports import checked, lines, quickly, redeclare, relist, rewrite

DECISIONS, NOUNS = "decisions.jsonl", ("threads", "rows", "values", "decisions")
PAST, FUTURE = "2001-01-01T00:00:00.000000Z", "2999-01-01T00:00:00.000000Z"


def test_the_first_releases_export_is_read_as_it_was_written():
    found = checked(STORED / "export")
    assert (found.problems, found.counts["decisions"]) == ([], len(lines(found.folder, DECISIONS)))
    assert not found.audit.findings


def test_an_honest_export_has_no_problem_and_no_finding(filled, keys, policy_file):
    yours = [verifier.read_keys(policy_file)]
    found = verifier.Check(filled.export, yours, [filled.seal], f"{keys.stranger.path}.pub")
    assert (found.problems, found.audit.findings) == ([], {})
    assert +found.counts == {
        **{name: len(lines(filled.export, f"{name}.jsonl")) for name in NOUNS},
        "signatures": 4,
        "withheld values": sum("withheld" in each for each in lines(filled.export, "values.jsonl")),
    }
    _, seal, withheld, fingerprint = found.notes
    assert f"{found.counts['rows']} are covered by seal 1 of " in seal
    assert seal.endswith(" 0 are newer than it.")
    assert "are withheld" in withheld
    assert verifier.sha256((filled.export / "SHA256SUMS").read_text()) in fingerprint


def replacing(name, at, old, new):
    def change(texts):
        texts[at], count = re.subn(old, new, texts[at], count=1)
        assert count

    return lambda folder: rewrite(folder, name, change)


def without_a_decision(folder):
    rewrite(folder, DECISIONS, list.pop)
    relist(folder, -1, decisions=0)


def with_a_decision_twice(folder):
    rewrite(folder, DECISIONS, lambda texts: texts.append(texts[-1]))
    relist(folder, -1, decisions=2)


def with_a_value_twice(folder):
    rewrite(folder, "values.jsonl", lambda texts: texts.append(texts[-1]))
    relist(folder, -1, values=lines(folder, "threads.jsonl")[-1]["values"] + 1)


def without_a_value(folder):
    """One that a row names. The values are in random order, and no row names the list of askers."""
    *_, digest = verifier.REFERENCE.findall((folder / "rows.jsonl").read_text("utf-8"))
    at = [value["digest"] for value in lines(folder, "values.jsonl")].index(digest)
    rewrite(folder, "values.jsonl", lambda texts: texts.pop(at))
    relist(folder, -1, values=lines(folder, "threads.jsonl")[-1]["values"] - 1)


def with_a_receipt_changed(folder):
    min(folder.glob("signatures/[0-9a-f]*.json")).write_text("{}")


def unlist(folder, name):
    sums = folder / "SHA256SUMS"
    sums.write_text(re.sub(f".*  {name}\n", "", sums.read_text()))


def without_the_last_files(folder):
    for name in ("verify.py", "decisions.csv"):
        (folder / name).unlink()
        unlist(folder, name)


CHANGES = {
    "a newer format": (lambda f: redeclare(f, v=3), "does not know"),
    "a year as a period": (lambda f: redeclare(f, since="2001"), "period is malformed"),
    "a later start": (lambda f: redeclare(f, since=FUTURE), "that the rows lack"),
    "an earlier end": (lambda f: redeclare(f, until=PAST), "that the rows lack"),
    "another log": (lambda f: redeclare(f, log="0" * 32), "is of another log"),
    "a policy fewer": (
        lambda f: rewrite(f, "policies.jsonl", list.pop),
        "line 1: the line is miss",
    ),
    "a looser policy": (replacing("policies.jsonl", 0, "50", "99"), "line 1: it was changed"),
    "a thread fewer": (lambda f: redeclare(f, threads=6), "line 7: the line is one more"),
    "a thread not asked for": (lambda f: redeclare(f, chosen=["chat"]), "not asked for"),
    "a thread twice": (lambda f: relist(f, -1, thread="small"), "out of order"),
    "a thread's line": (replacing("threads.jsonl", 0, '"rows":', '"rows":1'), "line was changed"),
    "another last row": (lambda f: relist(f, -1, hash="0" * 64), "last row was changed"),
    "a row's text": (replacing("rows.jsonl", 0, '"time":"2', '"time":"3'), "do not link"),
    "a row's spaces": (replacing("rows.jsonl", 0, '"seq":1', '"seq": 1'), "spaced or escaped"),
    "a row's seq": (replacing("rows.jsonl", 0, '"seq":1', '"seq":2'), "was moved or changed"),
    "a row's format": (replacing("rows.jsonl", 0, '"v":1', '"v":2'), "was moved or changed"),
    "two rows on a line": (replacing("rows.jsonl", 0, "$", "{}"), "was moved or changed"),
    "a line's ending": (replacing("rows.jsonl", 0, "$", "\r"), "ending was changed"),
    "a value's thread": (replacing("values.jsonl", -1, "waiting", "writing"), "missing here"),
    "a value's body": (replacing("values.jsonl", -1, '"body":', '"body": '), "value was changed"),
    "a body's name": (replacing("values.jsonl", -1, '"body":', '"copy":'), "value was changed"),
    "a value twice": (with_a_value_twice, "stands twice"),
    "a value fewer": (without_a_value, "neither erased nor withheld"),
    "a decision's status": (replacing(DECISIONS, -1, '"status":"w', '"status":"'), "say otherwise"),
    "a decision fewer": (without_a_decision, "lacks this request"),
    "a decision twice": (with_a_decision_twice, "that the rows lack"),
    "a statement's file": (with_a_receipt_changed, ".json was changed"),
    "the seal's file": (lambda f: (f / "signatures/seal.json").write_text("{}"), "was changed"),
    "a stray file": (lambda f: (f / "signatures/more").touch(), "belongs to no row"),
    "no seal in seal.jsonl": (replacing("seal.jsonl", 0, "evidence_seal", "x"), "is not a seal"),
    "a sum more": (
        lambda f: (f / "SHA256SUMS").write_text((f / "SHA256SUMS").read_text() * 2),
        "SHA256SUMS is missing, or differs",
    ),
    "a table's cell": (lambda f: (f / "decisions.csv").write_text("1"), "decisions.csv is missing"),
    "no table": (lambda f: (f / "decisions.csv").unlink(), "decisions.csv is missing"),
    "no sum for the table": (lambda f: unlist(f, "decisions.csv"), "decisions.csv is missing"),
    "no program, as if it were older": (without_the_last_files, "verify.py is missing"),
    "no sums": (lambda f: (f / "SHA256SUMS").unlink(), "FORMAT.md is missing, or differs"),
    "no manifest": (lambda f: (f / "manifest.json").unlink(), "cannot read"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_each_part_of_the_folder_is_held_against_the_others(folder, name):
    change, message = CHANGES[name]
    change(folder)
    assert message in quickly(folder)[0]


def test_a_problem_names_its_place_and_hides_none_in_a_later_thread(folder):
    for at in (0, -1):
        replacing(DECISIONS, at, '"name":"', '"name":"other ')(folder)
    first, *_, last = decisions = lines(folder, DECISIONS)
    assert checked(folder).problems == [
        (each["thread"], each["seq"], f"decisions.jsonl line {line}: the rows say otherwise")
        for each, line in ((first, 1), (last, len(decisions)))
    ]


def empty(folder, **scope):
    for name in verifier.STREAMS:
        (folder / name).write_text("")
    for path in folder.glob("signatures/[0-9a-f]*"):
        path.unlink()
    redeclare(folder, threads=0, **scope)


@pytest.mark.parametrize(
    ("scope", "missed"),
    [
        ({}, True),
        ({"since": PAST, "until": FUTURE}, True),
        ({"since": FUTURE}, False),
        ({"until": PAST}, False),
        ({"chosen": ["small"]}, True),
        ({"chosen": ["unheard of"]}, False),
    ],
)
def test_a_sealed_thread_is_missed_if_the_export_claims_to_hold_it(filled, folder, scope, missed):
    empty(folder, **scope)
    found = checked(folder, filled.seal)
    assert {"vanished" in text for _, _, text in found.problems} == ({True} if missed else set())
    assert [code for code, *_ in found.audit.findings] == ["partial_export"]


def test_a_sealed_thread_is_missed_up_to_both_ends_of_the_period(folder):
    [time] = [leaf["time"] for leaf in lines(folder, "seal.jsonl") if leaf.get("thread") == "small"]
    empty(folder, since=time, until=time)
    assert "small" in [thread for thread, _, _ in checked(folder).problems]


def test_part_of_a_seal_is_enough_only_for_an_export_of_that_part(filled, tmp_path):
    def lacking(folder, *seals):
        return sum("lacks the leaves" in text for _, _, text in checked(folder, *seals).problems)

    filled.ledger.export(part := tmp_path / "part", threads="small")
    (held := tmp_path / "held").write_bytes((part / "seal.jsonl").read_bytes())
    assert (lacking(part, held), lacking(filled.export, held)) == (0, 1)
    redeclare(part, chosen=["huge", "small"])
    assert lacking(part, held) == 1
    redeclare(part, chosen=None)
    assert lacking(part) == 1


def test_the_script_exits_with_0_1_or_2(main, filled, folder, keys, tmp_path):
    code, out = main(folder, "--strict", "--seal", filled.seal)
    assert (code, out.split(". ")[0]) == (0, "OK")
    code, out = main(folder, "--seal-key", f"{keys.lead.path}.pub")
    assert (code, out.split(". ")[0]) == (1, "FAILED")
    assert "not signed by your sealing key" in out
    (tmp_path / "nobody").touch()
    code, out = main(folder, "--keys", tmp_path / "nobody")
    assert code == 1
    assert re.search(r"(?m)^problem: thread '\.\./.*\\xe9.*', row \d+: .* your keys do not", out)
    assert out.isascii()
    for wrong in ([tmp_path], [folder, "--seal-key", keys.lead], [folder, "--seal", keys.lead]):
        code, out = main(*wrong)
        assert (code, out[:6]) == (2, "error:")
