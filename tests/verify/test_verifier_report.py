"""The export's verifier on a small folder: what it holds against seals, and all that it says."""

import json
import re

import pytest

from langgraph_evidence.record import seal as sealing
from langgraph_evidence.record.canonical import canonical
from langgraph_evidence.signing import sign_bytes
from langgraph_evidence.verify import standalone as verifier
from tests.support.exports import checked, redeclare, relist, resum, rewrite
from tests.support.sheets import LOG, Sheet, at


@pytest.fixture
def sheet(keys):
    return Sheet(keys)


@pytest.fixture
def seal(keys, tmp_path):
    """Writes a seal over `row` and the `others`. With `only`, it has just those threads' leaves."""

    def seal(row, minute, number=1, others="", only=None, stamp=None):
        other = {"seq": 1, "hash": "h", "time": at(0)}
        leaves = [canonical(other | {"thread": name}) for name in others]
        leaves += [sealing.leaf(row)] if row else []
        text = sealing.statement(LOG, number, at(minute), leaves, None)
        signature = sign_bytes(text.encode(), keys.stranger, sealing.NAMESPACE)
        shown = leaves if only is None else sealing.proofs(leaves, only)
        path = tmp_path / f"seal-{len([*tmp_path.iterdir()])}"
        path.write_text("\n".join([sealing.Seal(text, signature, stamp).line, *shown]))
        return path

    return seal


def carrying(folder, seal):
    (folder / "seal.jsonl").write_bytes(seal.read_bytes())
    for name, data in verifier.seal_files(verifier.Seal(seal, None).first):
        (folder / "signatures" / name).write_bytes(data)
    resum(folder)
    return folder


def blamed(found):
    return [(thread, seq, text.rpartition(": ")[2]) for thread, seq, text in found.problems]


LATER = "it was written later"


@pytest.mark.parametrize(
    ("covered", "minute", "late"), [(1, 7, None), (1, 8, 2), (2, 50, 3), (3, 50, None), (0, 7, 1)]
)
def test_a_row_that_a_seal_lacks_is_no_older_than_it(sheet, seal, tmp_path, covered, minute, late):
    folder = sheet.add("end").add("end").add("end").export(tmp_path)
    held = seal([None, *sheet.rows][covered], minute)
    assert blamed(checked(folder, held)) == [("t", late, LATER)] * bool(late)


def test_a_sealed_row_must_be_the_same(sheet, seal, keys, tmp_path):
    folder, other = sheet.add("end").export(tmp_path), Sheet(keys).add("deleted")
    found = checked(folder, seal(other.rows[0], 1))
    assert "it was rewritten" in found.problems[0][2]
    assert "1 are newer than it or differ from it." in "".join(found.notes)


def test_only_the_exports_own_part_of_a_seal_must_have_each_thread(sheet, seal, tmp_path):
    redeclare(folder := sheet.add("end").export(tmp_path), chosen=["t"])
    part, whole = seal(None, 50, 1, "ab", "a"), seal(None, 50, 3)
    lacks = ("", None, f"seal 1 of {at(50)} lacks the leaves of some threads")
    assert blamed(checked(folder, part)) == [lacks]
    assert blamed(checked(folder, part, whole)) == [("t", 1, LATER), lacks]
    assert blamed(checked(folder, seal(sheet.rows[0], 50, 1, "a", "t"))) == []
    assert blamed(checked(carrying(folder, part))) == [("t", 1, LATER)]


@pytest.mark.parametrize(("numbers", "missing"), [((3, 4), None), ((5, 3), 1), ((3, 6), 2)])
def test_seals_that_are_missing_between_yours_are_found(sheet, seal, tmp_path, numbers, missing):
    folder = sheet.add("end").export(tmp_path)
    found = checked(folder, *(seal(sheet.rows[0], 1, number) for number in numbers))
    gaps = [(*place, text[:9]) for *place, text in found.audit.findings]
    assert gaps == [("seal_gap", None, None, f"{missing} seal(s)")] * bool(missing)


def test_your_sealing_key_must_have_signed_a_seal_and_every_seal(sheet, seal, keys, tmp_path):
    folder, key = sheet.add("end").export(tmp_path), f"{keys.lead.path}.pub"
    none = ("", None, "there is no seal by your sealing key")
    assert checked(folder, seal_key=key).problems == [none]
    held = seal(sheet.rows[0], 1)
    assert "not signed by your sealing key" in checked(folder, held, seal_key=key).problems[0][2]
    with pytest.raises(verifier.WrongUse, match="holds no public key"):
        checked(folder, held, seal_key=held)
    (bad := tmp_path / "bad").write_text(held.read_text().replace('"number":1', '"number":2'))
    assert "does not match" in checked(folder, bad).problems[0][2]


def test_a_thread_has_its_number(sheet, tmp_path):
    relist(folder := sheet.add("end").export(tmp_path), 0, n=2)
    assert "thread number 1 is missing" in checked(folder).problems[0][2]


@pytest.mark.parametrize("body", ['{"a":1,"a":2}', "NaN"])
def test_a_value_that_parsers_disagree_on_is_refused(sheet, tmp_path, body):
    digest = verifier.sha256((salt := "0" * 32) + body)
    sheet.values.salts[digest], sheet.values.bodies[digest] = salt, body
    [(_, text)] = sheet.add("end").by_export(tmp_path).problems
    assert re.fullmatch("values.jsonl line 1: it (repeats a key.*|does not have the rec.*)", text)


def test_json_is_written_as_the_package_writes_it():
    assert verifier.canonical({"b": "é", "a": 1}) == canonical({"b": "é", "a": 1})
    assert verifier.dump({"b": "é", "a": 1}) == '{"b":"é","a":1}'


def test_a_request_id_belongs_to_one_thread(sheet):
    audit, row = verifier.Audit((), None, None), json.loads(sheet.ask().rows[0].body)
    requests = verifier.Requests(sheet.thread(), verifier.Order(), audit)
    requests.check_id_and_times(row)
    with pytest.raises(verifier.Fault, match="also used in thread 't'"):
        requests.check_id_and_times(row | {"thread": "u"})


def test_only_a_problem_in_a_changed_file_ends_the_check_early(sheet, tmp_path):
    def stops():
        return "were not checked" in "".join(checked(tmp_path).notes)

    sheet.add("end").export(tmp_path)
    (tmp_path / "SHA256SUMS").unlink()
    assert not stops()
    sheet.add("unhold").export(tmp_path)
    assert not stops()
    (tmp_path / "SHA256SUMS").unlink()
    assert stops()


@pytest.mark.parametrize(
    ("write", "note", "misleads"),
    [
        (lambda s: s.ask(more={"email": "a"}).erase("email"), "unproven: chose.action.em", False),
        (lambda s: s.ask(more={"email": "a"}).erase("email", "x [erased]"), "unproven: c", True),
        (lambda s: s.ask(more={"waived": "a"}).erase("waived"), "unproven: c", True),
        (
            lambda s: (
                s.add("checkpoint", checkpoint="c", data=1)
                .ask()
                .add("checkpoint", checkpoint="c", data=2)
            ),
            "differs under: saw.",
            True,
        ),
    ],
)
def test_an_older_form_is_a_finding_where_it_misleads(sheet, tmp_path, write, note, misleads):
    [older] = map(verifier.dump, write(sheet).decisions(first_release=True))
    rewrite(sheet.export(tmp_path), "decisions.jsonl", lambda texts: texts.__setitem__(0, older))
    found = checked(tmp_path)
    assert (found.problems, note in "".join(found.notes)) == ([], True)
    findings = [(*place, True) for *place, text in found.audit.findings if "older form" in text]
    assert findings == [("older_form", "t", "0" * 32, True)] * misleads


def test_the_script_says_what_it_lacked(sheet, main, tmp_path, monkeypatch):
    folder = sheet.add("end").export(tmp_path)
    monkeypatch.setattr(verifier, "__file__", str(folder / "verify.py"))
    code, out = main()
    assert code == 0
    assert [line[:70] for line in out.splitlines()[:4]] == [
        "OK. Checked threads: 1, rows: 1, values: 0, decisions: 0, signatures: ",
        "note: The export's scope, in its own word: all threads, of any time, l",
        "note: You gave no keys: the approvers' keys came from the export itsel",
        "note: You gave no seal: whoever made this export could have left out t",
    ]
    assert (len(out.splitlines()), "less secrets." in out) == (5, True)
    (yours := tmp_path / "yours").write_bytes(b"\xef\xbb\xbfapprovers = {}")
    assert "keys but no rules" in main("--policy", yours)[1]


def test_the_script_says_all_that_rests_on_the_logs_word(sheet, seal, main, keys, tmp_path):
    sheet.ask().erase_all().add("checkpoint", checkpoint="x", source="loop")
    sheet.add("checkpoint", checkpoint="y", source="loop", run="r")
    sheet.ask(by="a").sign().decide("lead").passes(idempotent=True)
    sheet.passes(2, idempotent=True).withhold("asked_by")
    folder = sheet.ask().withhold("amount").export(tmp_path)
    carrying(folder, seal(sheet.rows[1], 2, 1, "a", "t", "dHNy"))
    redeclare(folder, chosen=["t"], since=at(0), until=at(59), redacted=True)
    revoked = f'revoked = [{{ key = "<lead>", at = {at(50)} }}]\nkeys = ['
    edits = ('keys = ["<lead>", ', revoked), ("large-refund", "other")
    (yours := tmp_path / "yours").write_text(sheet.text(*edits))
    code, out = main(folder, "--keys", yours)
    expected = [
        r"OK, with 2 finding\(s\)\. Checked threads: 1, rows: 10, values: 11, decisions: 3, "
        r"signatures: 1\.",
        rf"finding: thread 't', request {2:032}: a signed field .* \(withheld_field\)",
        r"finding: the export holds 1 of the 2 threads of seal 1 of \S+ \(partial_export\)",
        f"note: .* only the thread.s. 't', with a row from {at(0)} up to {at(59)}, less personal.*",
        r"note: You gave no seal.*",
        r"note: Of these rows, 2 are covered by .* SHA256:[\w+/]{43}\. 8 are newer than it\. "
        r"It came with the export\. Its timestamp is not checked.*",
        r"note: 5 value\(s\) were erased.*",
        r"note: 1 request\(s\) were erased.*",
        r"note: 2 value\(s\) are withheld.*",
        r"note: For 1 signature\(s\), who asked.*",
        r"note: 1 signature\(s\) are by a key that you have revoked.*",
        r"note: 3 request\(s\) were made under a rule.*",
        r"note: 1 time\(s\) an approved action.*",
        r"note: Steps were saved outside .* thread\(s\) 't'\.",
        rf"note: For 1 request\(s\), .*: request {2:032} of thread 't' \(amount\)\.",
        r"note: The export's fingerprint.* [0-9a-f]{64}\.",
    ]
    assert code == 0, out
    for line, pattern in zip(out.splitlines(), expected, strict=True):
        assert re.fullmatch(pattern, line), out


@pytest.mark.parametrize(
    ("write", "place"),
    [
        (lambda s: s.add("end").add("unhold"), "thread 't', row 2: rows.jsonl line 2: it"),
        (lambda s: s.ask().passes().add("end"), "thread 't', row 2: rows.jsonl line 2: an"),
        (lambda s: s.ask().note("replaced", by="x"), "thread 't', row 2: the request"),
        (lambda s: s.add("end").value({"$ref": "2" * 64}), "thread 't': values.jsonl line 1: v"),
    ],
)
def test_the_script_names_a_problems_place(sheet, main, tmp_path, write, place):
    write(sheet)
    code, out = main(sheet.export(tmp_path))
    assert (code, f"\nproblem: {place}" in out) == (1, True), out


def test_the_script_prints_nothing_that_a_terminal_would_obey(sheet, main, tmp_path):
    folder = sheet.ask().sign(approver="a ~\x1b[2J\x7f\u202e").export(tmp_path)
    assert r"a ~\x1b[2J\x7f\u202e could not sign" in main(folder)[1]


def test_an_export_without_redaction_cannot_quietly_withhold_who_asked(keys, tmp_path, main):
    folder = Sheet(keys).ask(by="lead").sign().withhold("asked_by").export(tmp_path)
    assert main(folder, "--strict")[0] == 0
    (yours := tmp_path / "yours").write_text(Sheet(keys).text(('"email", "iban"', "")))
    assert "only secrets were to be left out" in main(folder, "--keys", yours)[1]
    redeclare(folder, redacted=False)
    code, said = main(folder, "--strict")
    assert (code, "(withheld_field)" in said) == (1, True)


@pytest.mark.parametrize(
    ("write", "problem"),
    [
        (lambda s: s.seal(2).archive(), ""),
        (lambda s: s.archive().seal(9), ""),
        (lambda s: s.seal(2).add("end").archive(), ""),
        (lambda s: s.seal(7).archive(), ""),
        (lambda s: s.seal(8).archive(), "written later"),
        (lambda s: s.seal(2).archive(prev="2" * 64), "rewritten"),
        (lambda s: s.add("end").add("end").seal(3).archive(seq=2), "was cut"),
    ],
)
def test_an_archived_row_continues_what_your_seal_covers(keys, tmp_path, write, problem):
    said = write(Sheet(keys).declare(v=2).add("end")).by_export(tmp_path)
    assert [problem in text for _, text in said.problems] == [True] * bool(problem)
    assert [code for code, *_ in said.findings] == ["archive_unchecked"]


@pytest.mark.parametrize(("minute", "problems"), [(6, 0), (7, 1)])
def test_an_archived_row_that_a_seal_lacks_is_no_older_than_it(keys, tmp_path, minute, problems):
    said = Sheet(keys).declare(v=2).seal(minute).archive().by_export(tmp_path)
    assert (len(said.problems), said.findings) == (problems, [])
    relist(tmp_path, 0, hash="0" * 64)
    assert "last row was changed" in checked(tmp_path).problems[0][2]


@pytest.mark.parametrize(("sealed", "covered"), [(1, 0), (2, 0), (3, 1)])
def test_the_notes_count_only_an_archived_threads_own_row(sheet, seal, tmp_path, sealed, covered):
    rows = [*sheet.declare(v=2).add("end").add("end").rows, *sheet.archive().rows]
    found = checked(carrying(sheet.export(tmp_path), seal(rows[sealed - 1], 3)))
    assert (found.problems, found.audit.findings, found.counts["threads"]) == ([], {}, 1)
    notes = "\n".join(found.notes)
    assert re.search(f"(?m)^Of these rows, {covered} are .* {1 - covered} are newer", notes)
    assert "\n1 thread(s) are archived" in notes


def test_an_archived_thread_hides_no_lines_from_the_check(sheet, tmp_path):
    relist(sheet.declare(v=2).archive().export(tmp_path), 0, values=1, decisions=1)
    for name in ("values.jsonl", "decisions.jsonl"):
        rewrite(tmp_path, name, lambda texts: texts.append("{}"))
    assert blamed(checked(tmp_path)) == [("t", 2, "it is no archived thread's row")]


def test_the_notes_say_what_an_export_leaves_out_of_its_lists(sheet, tmp_path):
    scope = {"names": ["refund"], "containing": "Ada", "whole_words": True, "in_clear": True}
    sheet.ask(name="notify").ask(name="notify").ask().declare(**scope)
    first, second, *_ = checked(sheet.export(tmp_path)).notes
    assert first.endswith(
        "all threads, chosen for holding 'Ada' as whole words, of any time, with secrets in the "
        "clear. It lists only the requests for 'refund'."
    )
    assert re.fullmatch(r"2 request\(s\) are in the rows .*: 2 for 'notify'\.", second)


def test_the_notes_name_each_thread_with_unrecorded_steps_or_say_how_many(sheet, tmp_path):
    for name in range(10, 31):
        sheet.beside(str(name), lambda s: s.add("checkpoint", checkpoint="x", source="loop"))
    assert "'28', '29' and 1 more." in "".join(checked(sheet.export(tmp_path)).notes)
