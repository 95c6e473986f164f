"""A text that is cut into parts is found, erased and withheld as if it were stored whole."""

import json
import random
import re

import pytest
from pydantic import SecretStr

from langgraph_evidence.privacy.finder import Finder
from langgraph_evidence.privacy.whole_texts import Edits, WholeTexts
from langgraph_evidence.record import encode
from langgraph_evidence.record.cuts import Cutter
from langgraph_evidence.record.decode import Exact
from langgraph_evidence.record.encode import Encoder
from langgraph_evidence.store import scratch
from tests.support import erasing, exports, shapes
from tests.support.backend import thread

FILLER = shapes.prose(1, 5000)
# Each is longer than any part, so it straddles a cut.
NAME = " ".join(f"Byron{n}" for n in range(400))
WORD = "".join(f"q{n}z" for n in range(900))


@pytest.fixture(autouse=True)
def same_cuts(monkeypatch):
    """Or each thread's secret would choose other places."""
    monkeypatch.setattr(encode, "Cutter", lambda _: Cutter(b"k"))


@pytest.fixture
def desk(desk):
    shapes.in_format_2(desk.backend.db)
    return desk


def last_cut(desk):
    """The note, and the place where its last part begins."""
    bodies = dict(desk.backend.sql("SELECT digest, body FROM evidence_values"))
    whole = WholeTexts(bodies, {})
    pieces = [text for _, text in whole.pieces(next(iter(whole.cut)))]
    return "".join(pieces), len("".join(pieces[:-1]))


def notes(desk):
    history = desk.graph.get_state_history(thread())
    return [state.values["note"] for state in history if "note" in state.values]


def once(text):
    return re.sub(r"(\[(erased|withheld)])+", r"\1", text)


def exported(desk, folder, **options):
    assert desk.ledger.verify().ok
    desk.ledger.export(folder, **options)
    assert exports.quickly(folder) == []
    return exports.everything(folder)


def test_text_across_a_cut_is_found_and_erased_in_every_version(any_desk, tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "LARGE", 0)  # As for a thread that is too large for memory.
    shapes.in_format_2((desk := any_desk).backend.db)
    for end in ("", " one", " one two"):
        desk.put("t", note=f"{FILLER} {NAME} {FILLER}{end}")
    desk.ask("t")
    text, cut = last_cut(desk)
    across = text[cut - 30 : cut + 30]
    assert {item["place"]: item["unproven"] for item in desk.ledger.find(across)} == {"state": []}
    assert "byron7" in exported(desk, tmp_path / "before", containing=across)
    result = desk.ledger.erase(containing=NAME, reason="Asked.")
    assert [match.text for match in result.matches] == [NAME]
    assert not result.remaining
    assert erasing.places(desk.backend.db, "Byron") == []
    assert once(notes(desk)[0]) == f"{FILLER} [erased] {FILLER} one two"
    assert "byron" not in exported(desk, tmp_path / "after")
    assert "saw.state.note" in exports.lines(tmp_path / "after", "decisions.jsonl")[0]["unproven"]
    assert {tuple(item["unproven"]) for item in desk.ledger.find(FILLER[:30])} == {("text",)}

    desk.ledger.erase(containing=FILLER[-30:], reason="Asked again.")
    assert FILLER[-30:] not in exported(desk, tmp_path / "again")


def test_a_cut_does_not_end_a_word(desk):
    desk.put("t", note=f"Say {WORD} ends")
    text, cut = last_cut(desk)
    end = text[cut:]  # It begins a part, but not a word.
    assert desk.ledger.find(end)
    assert not desk.ledger.find(end, whole_words=True)
    assert not desk.ledger.erase(containing=text[4:cut], whole_words=True, reason="Asked.").threads
    assert desk.ledger.erase(containing=WORD, whole_words=True, reason="Asked.").threads
    assert once(notes(desk)[0]) == "Say [erased] ends"


@pytest.mark.parametrize("value", [NAME, NAME.split()], ids=["text", "list"])
def test_a_personal_key_in_long_json_is_withheld_and_erased(desk, tmp_path, value):
    desk.put("t", note=json.dumps({"before": FILLER, "email": value, "after": "stays"}))
    desk.ask("t")
    assert "byron" not in exported(desk, tmp_path / "redacted", redact=True)
    [decision] = exports.lines(tmp_path / "redacted", "decisions.jsonl")
    left = {"before": FILLER, "email": "[withheld]", "after": "stays"}
    assert json.loads(once(decision["saw"]["state"]["note"])) == left
    desk.ledger.erase(thread="t", personal=True, reason="Asked.")
    assert erasing.places(desk.backend.db, "Byron") == []
    assert json.loads(once(notes(desk)[0])) == left | {"email": "[erased]"}
    exported(desk, tmp_path / "erased")


@pytest.mark.parametrize("value", [NAME * 2, NAME.split()], ids=["text", "list"])
def test_a_key_that_became_personal_takes_all_of_its_parts(desk, make_policy, tmp_path, value):
    desk.put("t", note={"phone": value, "other": "stays"})
    desk.ledger = type(desk.ledger).open(
        desk.backend.db, policy=make_policy('personal = ["phone"]')
    )
    assert "byron" not in exported(desk, tmp_path / "redacted", redact=True)
    desk.ledger.erase(thread="t", personal=True, reason="Asked.")
    assert "byron" not in exported(desk, tmp_path / "erased")
    assert erasing.places(desk.backend.db, "Byron") == []
    assert notes(desk)[0]["other"] == "stays"


def test_a_long_text_that_quotes_a_secret_or_a_withheld_salt_is_covered(desk, tmp_path):
    salt = desk.ask("t", amount=400, email=exports.EMAIL)["salts"]["/action/email"]
    desk.put("t", note=f"{FILLER} {salt} {FILLER}")
    assert salt not in exported(desk, tmp_path / "redacted", redact=True)
    desk.put("other", token=SecretStr(NAME), note=f"{FILLER} {NAME}")
    assert "byron" not in exported(desk, tmp_path / "plain")


def test_a_long_value_leaves_a_log_in_format_1(any_desk):
    any_desk.put("t", note=[FILLER * 2, NAME.split()])
    assert any_desk.backend.sql("SELECT format FROM evidence_meta") == [(1,)]
    assert erasing.places(any_desk.backend.db, '{"$text"', '{"$cat"') == []


def test_items_of_long_lists_and_maps_are_erased_where_they_stand(desk, tmp_path):
    items = [f"{n} {'Byron' if n % 50 == 7 else 'other'} " * 5 for n in range(300)]
    desk.put("t", note=[items, dict(zip(items, items, strict=True))])
    desk.ask("t")
    desk.ledger.erase(containing="Byron", reason="Asked.")
    left = [item.replace("Byron", "[erased]") for item in items]
    assert notes(desk)[0] == [left, dict(zip(left, left, strict=True))]
    assert "byron" not in exported(desk, tmp_path / "erased")
    [decision] = exports.lines(tmp_path / "erased", "decisions.jsonl")
    assert "saw.state.note[0][7]" in decision["unproven"]
    assert "saw.state.note[0][130]" not in decision["unproven"]


@pytest.mark.parametrize("seed", range(20))
def test_each_version_loses_its_matches_whichever_parts_it_shares(seed):
    draw, coder = random.Random(seed), Encoder(bytes([seed]), frozenset(), 2)
    words = ["Ada", "Byron", "Ada Byron", '"', "e", "[erased]", "\\", "é", "stays", "Ada  Byron"]
    texts = [" ".join(draw.choices(words, k=1200))]
    for _ in range(4):
        at = draw.randrange(len(texts[-1]))
        texts.append(texts[-1][:at] + draw.choice(words) + texts[-1][at:])
    nodes = [json.loads(coder.text(text)) for text in texts]
    bodies, finder = {value.digest: value.body for value in coder.new}, Finder(["Ada Byron"])
    edits = Edits(whole := WholeTexts(bodies, {}), "[erased]")
    for digest, body in whole.items():
        assert edits.spread(digest, json.dumps(finder.replace(json.loads(body))))
    left = {digest: body or '"[erased]"' for digest, body in edits.parts()}
    assert all("[erased]" in body for body in left.values())
    for node, text in zip(nodes, texts, strict=True):
        after = Exact(bodies | left, {}).read(node)
        assert not finder.finds(after)
        assert after.count("stays") == text.count("stays")
