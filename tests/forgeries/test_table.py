"""Each line of table.py, put before both verifiers, the readers and the live gate."""

import re
import zlib
from dataclasses import replace
from functools import cache

import pytest

from langgraph_evidence.store import schema
from tests.forgeries import judges
from tests.forgeries.entry import PROBLEM
from tests.forgeries.honest import (
    corrected,
    erased,
    observed,
    pruned,
    reopened,
    retrying,
    signed,
)
from tests.forgeries.kit import Forger
from tests.forgeries.table import (
    COLUMNS,
    FIELDS,
    INDEXES,
    LIMITS,
    ROWS,
    SCHEMES,
    TRIMS,
    UNPROVEN,
    VALUES,
)
from tests.support import docs
from tests.support.matrix import all_modes_only


def carelessly_dropped(forgeries):
    """A kind's first drop, without hashing the chain anew. That shows with or without a seal."""
    drop = next(forgery for forgery in forgeries if forgery.verb == "drop")
    return replace(drop, unsealed=PROBLEM, careful=False)


SECTIONS = {"row": ROWS, "field": FIELDS, "value": VALUES, "scheme": SCHEMES}
TABLE = {
    f"{section} {subject}: {forgery.title}": forgery
    for section, subjects in SECTIONS.items()
    for subject, forgeries in subjects.items()
    for forgery in forgeries
}
TABLE |= {f"index: {forgery.title}": forgery for forgery in INDEXES}
TABLE |= {f"limit: {forgery.title}": forgery for forgery in LIMITS}
TABLE |= {f"column: {forgery.title}": forgery for forgery in COLUMNS}
TABLE |= {f"trim: {forgery.title}": forgery for forgery in TRIMS}
TABLE |= {f"row {kind}: drop carelessly": carelessly_dropped(ROWS[kind]) for kind in ROWS}
SCENES = {forgery.scene.__name__: forgery.scene for forgery in TABLE.values()}
# The databases differ in their SQL, and in how LangGraph stores state in them.
ON_POSTGRES = re.compile(
    r"index|limit: drop the lines|column: edit evidence_rows|value state"
    r"|row (checkpoint|write|pruned)|.* a bare gate"
)


def has_its_turn(name):
    """True for a quarter of the names, and always the same ones."""
    return zlib.crc32(name.encode()) % 4 == 0


def on_each_database(items, also_on_postgres):
    """Each item is a forgery or a scene."""
    found = []
    for name, item in items.items():
        kinds = ["sqlite", "postgres"] if also_on_postgres(name) else ["sqlite"]
        kinds = ["postgres"] if getattr(item, "scene", item) is pruned else kinds
        for kind in kinds:
            usual = kind == kinds[0] or name in SCENES or has_its_turn(name)
            marks = [] if usual else [all_modes_only]
            found.append(pytest.param(kind, item, id=f"{kind}-{name}", marks=marks))
    return found


@cache
def honest_story(stage, scene):
    return judges.push(stage, stage.set(scene), then_sign=True).story


@pytest.mark.filterwarnings("ignore:observe is on")
@pytest.mark.filterwarnings("ignore:request .* is left out")  # From `pending`, and rightly.
@pytest.mark.parametrize(("kind", "forgery"), on_each_database(TABLE, ON_POSTGRES.match))
def test_forgery(request, stage, forgery, tmp_path):
    fully = request.config.getoption("--all-modes")
    story = honest_story(stage, forgery.scene) if forgery in INDEXES else None
    played, folder = stage.set(forgery.scene), tmp_path / "export"
    before = stage.content()
    forgery.forge(forger := Forger(stage, forgery.careful))
    forger.finish()
    assert stage.content() != before, "the forgery changed nothing"
    exported = judges.export(stage, played, folder)
    assert exported or forgery.sealed.database == "problem", "a sound record was not exported"
    faults = [*verifiers_faults(stage, played, forgery, folder, fully)]
    # Where `verify` fails, a reader only must not crash.
    if fully or forgery.sealed.database != "problem" or has_its_turn(request.node.callspec.id):
        faults += readers_faults(stage, played, forgery, folder if exported else None)
    faults += gate_faults(stage, played, forgery, story)  # Last, as it writes.
    assert not faults, "\n".join(faults)


def verifiers_faults(stage, played, forgery, folder, fully):
    checks = [(None, forgery.unsealed), (played.seal, forgery.sealed)]
    if not fully and forgery.sealed == forgery.unsealed == PROBLEM:  # A seal only adds problems.
        checks.pop()
    for seal, expected in checks:
        given = "with the seal" if seal else "without a seal"
        database = judges.verify_database(stage, seal)
        export = judges.verify_export(stage, folder, seal)
        for name, said in (("database", database), ("export", export)):
            if said.verdict != (wanted := getattr(expected, name)):
                yield f"verifier of the {name}, {given}: {said.verdict}, not {wanted}: {said.text}"
            elif forgery.verb == "append" and any(
                (seq or 0) <= len(played.rows) for seq in said.blamed[:1]
            ):
                yield f"verifier of the {name}, {given}: no appended row is named: {said.text}"
        if database.verdict == export.verdict == "finding" and database.codes != export.codes:
            yield f"verifiers, {given}: they find {database.codes} and {export.codes}"


def readers_faults(stage, played, forgery, folder):
    shown = judges.read(stage, played, folder)
    if forgery.sealed.database == "problem":
        return
    if forgery.sealed is UNPROVEN:
        assert any(list(judges.lies(each)) for each in shown.values()), "no reader shows the text"
        shown |= judges.read_in_a_terminal(stage, played)
    for name, each in shown.items():
        if not all(judges.lies(each)):
            yield f"reader {name}: it shows forged text as recorded"


def gate_faults(stage, played, forgery, story):
    pushed = judges.push(stage, played, then_sign=story is not None or forgery.once_signed)
    if forgery.once_signed and (paid := pushed.story[-1]) not in ([], [forgery.once_signed]):
        yield f"gate: on the next true signature it paid {paid}"
    if forgery.fooled:
        if (paid := pushed.paid + pushed.self_approved) != [forgery.fooled.amount]:
            yield f"gate: it paid {paid}, so the table's exception is out of date"
    elif pushed.self_approved:
        yield "gate: it paid on the asker's own signature"
    elif story is not None:
        if pushed.story != story:
            yield f"gate: it did {pushed.story}, and without the edit {story}"
    elif pushed.paid not in ([], [forgery.may_pay]):
        yield f"gate: it paid {pushed.paid}"


@pytest.mark.filterwarnings("ignore:observe is on")
@pytest.mark.parametrize(("kind", "scene"), on_each_database(SCENES, lambda name: name == "erased"))
def test_an_honest_record_raises_no_alarm(stage, scene, tmp_path):
    played, folder = stage.set(scene), tmp_path / "export"
    assert judges.export(stage, played, folder)
    for seal in (played.seal, None):
        for said in (
            judges.verify_database(stage, seal),
            judges.verify_export(stage, folder, seal),
        ):
            codes = {"observed", "outside_policy"} if scene is observed else set()
            assert (said.blamed, said.codes) == ([], codes), said.text
    shown = judges.read(stage, played, folder)
    assert len(shown) >= 15, "a reader refused"
    assert any(map(judges.says_unproven, shown.values())) == (scene is erased)
    due = [4000] if scene in (signed, retrying, reopened) else [3000] * (scene is corrected)
    assert judges.push(stage, played).paid == due


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_folder_that_the_forger_writes_is_as_good_as_the_librarys(stage, tmp_path):
    played = stage.set(erased)
    judges.export_by_hand(stage, played, tmp_path / "export")
    assert judges.verify_export(stage, tmp_path / "export", played.seal).verdict == "nothing"


def test_each_kind_of_row_is_appended_changed_and_dropped():
    assert set(ROWS) == set(docs.row_kinds())
    for kind, forgeries in (ROWS | FIELDS).items():
        assert {forgery.verb for forgery in forgeries} == {"append", "change", "drop"}, kind


def test_each_sort_of_value_is_added_changed_and_dropped():
    for sort, forgeries in VALUES.items():
        assert {forgery.verb for forgery in forgeries} == {"add", "change", "drop"}, sort


@pytest.mark.parametrize("kind", ["sqlite"])
def test_each_column_is_edited(stage):
    tables = re.findall(r"CREATE TABLE (\w+)", "".join(schema.statements("sqlite")))
    columns = {
        f"{table}.{name}"
        for table in tables
        for (name,) in stage.sql("SELECT name FROM pragma_table_info(?)", table)
    }
    edits = [forgery for forgery in INDEXES + LIMITS + COLUMNS if forgery.verb == "edit"]
    assert {forgery.title.split()[1] for forgery in edits} == columns


def test_no_line_hides_another():
    sections = [forgeries for subjects in SECTIONS.values() for forgeries in subjects.values()]
    sections += [INDEXES, LIMITS, COLUMNS, TRIMS]
    assert len(TABLE) == sum(map(len, sections)) + len(ROWS)
