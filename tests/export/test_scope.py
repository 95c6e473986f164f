import json

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from langgraph_evidence import EvidenceError, Ledger
from tests.support.backend import thread
from tests.support.cli import run
from tests.support.exports import (
    EMAIL,
    SECRET,
    check,
    everything,
    lines,
    problems,
    redeclare,
)
from tests.support.graphs import busy_graph


def threads(folder):
    return [each["thread"] for each in lines(folder, "threads.jsonl")]


def test_a_name_narrows_the_lists_and_the_check_says_what_is_left_out(filled, tmp_path):
    out = tmp_path / "out"
    done = run("export", "--db", filled.db, "--out", out, "--name", "unheard-of", "--name", "pai")
    assert (done.code, "No request is named 'pai'" in done.out) == (0, True)
    assert [each["thread"] for each in lines(out, "decisions.jsonl")] == ["denied"]
    assert len((out / "decisions.csv").read_bytes().splitlines()) == 2
    html = (out / "report.html").read_text("utf-8")
    assert html.count("<article") == 1
    assert "Only the requests for pai and unheard-of are listed" in html
    assert (out / "rows.jsonl").read_bytes() == (filled.export / "rows.jsonl").read_bytes()
    found = check(out, "--seal", filled.seal, "--strict")
    assert (found["ok"], found["counts"]["signatures"]) == (True, 4)
    assert "It lists only the requests for 'pai', 'unheard-of'." in found["notes"][0]
    assert "5 request(s) are in the rows" in found["notes"][1]
    assert "5 for 'refund'" in found["notes"][1]


@pytest.mark.parametrize(
    ("names", "problem"),
    [
        ([], "decisions.jsonl lacks this request"),
        (["unheard-of", "refund"], "decisions.jsonl lacks this request"),
        ("unheard-of", "its names are malformed"),
    ],
)
def test_an_export_cannot_list_less_than_it_declares(filled, tmp_path, names, problem):
    filled.ledger.export(out := tmp_path / "out", names="unheard-of")
    redeclare(out, names=names)
    assert problem in problems(out)[0][1]


def test_a_text_gathers_its_threads_and_warns_of_other_peoples_data(any_desk, tmp_path):
    any_desk.ask("ada", amount=1, email="ada@example.com")
    any_desk.ask("da", amount=2, email="da@example.com", note="Also bo@example.com.")
    any_desk.put("no gate", note="From DA@example.com")
    any_desk.ask("erased", amount=3, email="da@example.com")
    any_desk.ledger.erase(thread="erased", personal=True, reason="Asked.")
    any_desk.ledger.seal(any_desk.keys.stranger, tmp_path / "seal")
    options = "--db", any_desk.backend.db, "--containing", " da@example.com "
    done = run("export", *options, "--whole-words", "--out", out := tmp_path / "words")
    assert (done.code, threads(out)) == (0, ["da", "no gate"])
    for text in (done.out, (out / "report.html").read_text("utf-8").partition("<h2>")[0]):
        assert "it may hold other people" in text
    assert '"thread":"ada"' not in everything(out)
    found = check(out, "--seal", tmp_path / "seal")
    assert "chosen for holding 'da@example.com' as whole words" in found["notes"][0]
    assert (found["ok"], [each["code"] for each in found["findings"]]) == (True, ["partial_export"])
    run("export", *options, "--thread", "ada", "--thread", "erased", "--out", tmp_path / "part")
    assert threads(tmp_path / "part") == ["ada"]


@pytest.mark.parametrize("text", [EMAIL, "KETTLE", "customer@"])
def test_a_redacted_export_does_not_hold_the_text(filled, tmp_path, text):
    out = tmp_path / "out"
    done = run("export", "--db", filled.db, "--out", out, "--containing", text, "--redact")
    assert (done.code, threads(out)) == (0, ["chat"])
    assert text.lower() not in everything(out) + done.out.lower()
    assert "chosen for holding '[withheld]'" in check(out)["notes"][0]


def test_a_secret_that_was_searched_for_stays_secret(filled, tmp_path):
    filled.ledger.export(out := tmp_path / "out", containing=f"Bearer {SECRET}")
    assert json.loads((out / "manifest.json").read_bytes())["containing"] == "Bearer [withheld]"
    assert SECRET not in everything(out)


def test_a_text_is_found_in_an_encrypted_log_only_with_its_key(desk, tmp_path):
    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 32)
    graph = busy_graph(type(desk.backend.saver)(desk.backend.saver.conn, serde=serde))
    for name in ("one", "two"):
        graph.invoke({"items": [f"case {name}"]}, thread(name))
    with pytest.raises(EvidenceError, match="encrypted"):
        Ledger.open(desk.backend.db).export(tmp_path / "out", containing="case two")
    Ledger.open(desk.backend.db, serde=serde).export(tmp_path / "out", containing="case two")
    assert threads(tmp_path / "out") == ["two"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": "Refund"}, "named 'Refund'; the names in this selection are: 'refund', 'unh"),
        ({"names": []}, "at least one gate"),
        ({"containing": "nobody@example.com"}, "no selected thread holds this text"),
        ({"containing": " "}, "a text of 1 to 1,000 characters"),
        ({"containing": 17, "redact": True}, "at least 3 characters"),
        ({"containing": "zo", "redact": True}, "at least 3 characters"),
        ({"whole_words": True}, "need a text to search for"),
    ],
)
def test_a_scope_that_selects_nothing_is_refused(filled, tmp_path, options, message):
    with pytest.raises(EvidenceError, match=message):
        filled.ledger.export(tmp_path / "out", **options)
    assert list(tmp_path.iterdir()) == []
