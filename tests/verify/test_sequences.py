"""Each kind of gate row, appended to each state of a request, before both verifiers."""

import copy

import pytest

from tests.support.sheets import Sheet

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def count(sheet, kind):
    return sum(row.kind == kind for row in sheet.rows)


def end(sheet, kind, **fields):
    return sheet.note(kind, attempt=max(count(sheet, "pass"), 1), **fields)


def replace(sheet, **link):
    successor = f"{len(sheet.requests):032}"
    sheet.note("replaced", by=successor).ask(**link).requests.reverse()
    return sheet


def copy_receipt(sheet):
    for row in [row for row in sheet.rows if row.kind == "receipt"][-1:]:
        parts = "approver", "statement", "signature", "reason"
        return sheet.note("receipt", **{part: row.fields[part] for part in parts})
    return sheet.sign("stranger")


ROWS = {
    "yes": lambda s: s.sign(),
    "yes2": lambda s: s.sign("deputy"),
    "late_yes": lambda s: s.sign("deputy", time="2031-01-01T00:00:00.000000Z"),
    "copy": copy_receipt,
    "no": lambda s: s.no("deputy"),
    "approved": lambda s: s.decide("lead"),
    "rejected": lambda s: s.decide("deputy", verdict="reject"),
    "reopened": lambda s: s.note("reopened"),
    "pass": lambda s: s.passes(count(s, "pass") + 1),
    "safe_pass": lambda s: s.passes(count(s, "pass") + 1, idempotent=True),
    "stopped": lambda s: s.stop(),
    "denied": lambda s: s.stop("deny"),
    "returned": lambda s: end(s, "result", returned=s.value("Paid.")),
    "failed": lambda s: end(s, "result", error=s.value("Down.")),
    "both": lambda s: end(s, "result", returned=s.value("Paid."), error=s.value("Down.")),
    "outcome": lambda s: end(s, "outcome", ended="finished"),
    "stray_outcome": lambda s: s.note("outcome", attempt=9, ended="finished"),
    "replaced": lambda s: replace(s, replaces=0),
    "unlinked": replace,
    "withdrawn": lambda s: s.note("withdrawn"),
    "refused": lambda s: s.note("refused"),
    "carried": lambda s: s.note("carried", ns="", checkpoint="d"),
    "bound": lambda s: s.note("bound", task="act:1", checkpoints={"": "d"}),
}
ANYWHERE = "refused carried bound"
"""They say nothing of who approved what, or of whether it ran."""
ENDS, PASSES = "returned failed outcome", "pass safe_pass"

# The band and the rows so far, and each row that may follow with no problem and no finding.
GRAMMAR = {
    "act pass": f"{PASSES} {ENDS} replaced",
    "act pass failed outcome": f"{PASSES} replaced",
    "act pass returned outcome": f"{PASSES} replaced",
    "deny denied": "replaced",
    "review pass": f"yes yes2 no {PASSES} {ENDS} replaced",
    "review pass yes approved": f"{PASSES} {ENDS} replaced",
    "review pass no rejected": f"stopped {ENDS} replaced",
    "review pass no rejected stopped": f"{ENDS} replaced",
    "halt": "yes yes2 no replaced withdrawn",
    "halt withdrawn": "",
    "halt replaced": "",
    "pair yes": "yes yes2 no replaced withdrawn",
    "halt yes approved": f"reopened {PASSES} replaced withdrawn",
    "halt yes approved reopened": "approved replaced withdrawn",
    "halt yes approved withdrawn": "",
    "halt yes approved reopened withdrawn": "",
    "halt yes approved pass": f"{ENDS} replaced",
    "halt yes approved pass returned outcome": "replaced",
    "halt yes approved safe_pass": f"safe_pass {ENDS} replaced",
    "halt yes approved safe_pass failed outcome": "safe_pass replaced",
    "halt yes approved safe_pass returned outcome": "replaced",
    "halt no rejected": "stopped replaced withdrawn",
    "halt no rejected withdrawn": "",
    "halt no rejected stopped": "outcome replaced",
    # A gate writes the decision together with the receipt that brings it about.
    "halt yes": "approved replaced withdrawn",
    "halt no": "rejected replaced withdrawn",
    "review pass no": f"rejected {ENDS} replaced",
}
BANDS = {
    "act": 'band = "act"',
    "deny": 'band = "deny"',
    "review": 'band = "review"\nexpires = "1h"',
    "halt": 'band = "halt"\nroles = ["finance"]\nexpires = "1h"',
    "pair": 'band = "halt"\nroles = ["finance"]\nexpires = "1h"\nquorum = 2',
}


def branch(sheet):
    other = copy.copy(sheet)
    other.rows, other.requests = [*sheet.rows], [*sheet.requests]
    other.values = type(sheet.values)(dict(sheet.values.bodies), dict(sheet.values.salts))
    return other


@pytest.mark.parametrize("state", GRAMMAR)
def test_only_what_a_gate_can_write_next_passes_in_silence(keys, tmp_path, state):
    band, *steps = state.split()
    sheet = Sheet(keys).under(f'[[rules]]\nname = "r"\naction = "*"\n{BANDS[band]}\n').ask()
    for step in steps:
        ROWS[step](sheet)
    silent = set()
    for name, append in ROWS.items():
        append(longer := branch(sheet))
        package, export = longer.by_package(), longer.by_export(tmp_path)
        for file in (tmp_path / "signatures").iterdir():
            file.unlink()
        assert [seq for seq, _ in package.problems] == [seq for seq, _ in export.problems], name
        assert package.findings == export.findings, name
        if not (package.problems or package.findings):
            silent.add(name)
    expected = {*GRAMMAR[state].split(), *ANYWHERE.split()}
    assert silent == expected, f"wrongly: {sorted(silent - expected)}, {sorted(expected - silent)}"
