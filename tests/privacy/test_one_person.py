"""Erasing one person and nobody else: the matches, whole words, what stays, and who did it."""

import os
import re
import subprocess
import sys

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from pydantic import SecretStr

from langgraph_evidence import EvidenceError, Ledger
from langgraph_evidence.history.find import threads_with
from tests.format_1.test_first_release import release  # noqa: F401
from tests.privacy.test_erase import State, both, keep, one
from tests.support.backend import thread
from tests.support.erasing import places
from tests.support.exports import check

DA, ADA = "da@example.com", "ada@example.com"


def store(backend, **threads):
    graph = backend.chain(State, keep)
    for name, data in threads.items():
        backend.invoke(graph, {"data": data}, thread(name))
    return lambda name: backend.get_state(graph, thread(name)).values["data"]


def texts(matches):
    return {match.text: match.threads for match in matches}


@one
def test_the_preview_lists_each_distinct_match_with_its_surroundings_and_count(backend):
    def letter(number, name):  # Long enough to be stored apart, and so once.
        return f"{name} lives at {number} Linden Street, York." + " Regards." * 30

    store(backend, a=letter(3, "A"), b=letter(13, "B"), c=[letter(13, "C"), letter(13, "D")])
    store(backend, held=letter(23, "E"))
    backend.ledger.hold("held", reason="Case 12.")
    how = {"containing": "3 linden street", "reason": "Asked.", "preview": True}
    others, meant = backend.ledger.erase(**how).matches
    assert (others.text, others.count, others.threads) == ("13 Linden Street", 3, ["b", "c"])
    assert [text[:34] for text in others.excerpts] == [letter(13, name)[:34] for name in "BCD"]
    assert (meant.text, meant.count, meant.threads) == ("3 Linden Street", 1, ["a"])
    narrow = backend.ledger.erase(**how, whole_words=True)
    assert (narrow.matches, [each.thread for each in narrow.threads]) == ([meant], ["a"])
    assert (narrow.spared[0], narrow.ok) == (others, True)


@one
def test_the_preview_quotes_no_secret(backend):
    store(backend, t=SecretStr(f"{DA}:hunter2"))
    result = backend.ledger.erase(containing=DA, reason="Asked.", preview=True)
    assert (texts(result.matches), "hunter2" in repr(result)) == ({"[secret]": ["t"]}, False)


@pytest.mark.parametrize("personal", [False, True])
def test_whole_words_spare_a_signed_address_that_only_ends_alike(any_desk, personal):
    any_desk.answer(payload := any_desk.ask("ada", amount=400, email=ADA))
    state = store(any_desk.backend, da=[{"email": DA}, f"{DA}, not {ADA} or {DA}.au"])
    ledger, how = any_desk.ledger, {"containing": DA, "personal": personal, "reason": "Asked."}
    assert texts(ledger.erase(**how, preview=True).matches)[ADA] == ["ada", "da"]

    result = ledger.erase(**how, whole_words=True)

    assert texts(result.matches) == {DA: ["da"]}
    assert texts(result.spared) == {ADA: ["ada", "da"], f"{DA}.au": ["da"]}
    assert state("da") == [{"email": "[erased]"}, f"[erased], not {ADA} or {DA}.au"]
    assert ledger.explain(payload["request"]["id"])["chose"]["action"]["email"] == ADA
    found = [threads_with(ledger._session, text, whole_words=True) for text in (ADA, DA)]
    assert found == [["ada", "da"], []]
    assert ledger.verify().ok


@one
def test_whole_words_alone_do_not_erase_a_whole_thread(backend):
    state = store(backend, t=DA)
    with pytest.raises(EvidenceError, match="give the text as well"):
        backend.ledger.erase(thread="t", whole_words=True, reason="Asked.")
    assert state("t") == DA


@one
def test_an_erasure_says_what_stays(backend):
    store(backend, **{"t": [{"email": "Ann"}, "Ann rang."], "chat-ann": 1})
    erase = backend.ledger.erase
    result = erase(containing="Ann", personal=True, whole_words=True, reason="Asked.")
    assert texts(result.matches)["Ann"] == ["t"]
    assert texts(result.spared) == {"Ann": ["t"], "chat-ann": ["chat-ann"]}
    assert "only in running text" in result.stays[0]
    said = " ".join(erase(containing="rang", reason="Asked.").stays)
    assert ("reworded" in said, "Backups" in said, "Other threads" in said) == (True, True, False)
    said = " ".join(erase(thread="t", reason="Asked.").stays)
    assert ("reworded" in said, "who signed" in said, "Other threads" in said) == (
        False,
        True,
        True,
    )
    assert erase(containing="nobody", reason="Asked.").stays == []


@one
def test_an_erasure_of_personal_fields_says_if_no_key_is_personal(backend):
    backend.invoke(backend.chain(State, keep, saver=backend.open()), {"email": DA})
    result = Ledger.open(backend.db).erase(thread="t", personal=True, reason="Asked.")
    assert "no policy names a personal key" in result.remaining[""][0]


def upkeep(ledger):
    """The kind of each hold and erasure, with the actor that its sentence names."""
    items = ledger.log("t", kinds=["hold", "unhold", "erased"])
    named = ((item["kind"], re.search(r" \(actor: (.*?)\)[.,]", item["text"])) for item in items)
    return [(kind, actor and actor[1]) for kind, actor in named]


@both
def test_who_held_and_who_erased_is_recorded_and_who_erased_outlives_the_thread(backend, tmp_path):
    store(backend, t=f"{DA} and {ADA}")
    ledger = backend.ledger
    ledger.hold("t", reason="Case 12.", actor="counsel")
    assert [hold["actor"] for hold in ledger.holds()] == ["counsel"]
    ledger.unhold("t", reason="Settled.", actor="judge")
    ledger.erase(containing=ADA, reason="Asked.", actor="desk")
    assert upkeep(ledger) == [("hold", "counsel"), ("unhold", "judge"), ("erased", "desk")]
    ledger.erase(thread="t", reason="Closed.")
    gone = [("hold", "[erased]"), ("unhold", "[erased]")]
    assert upkeep(ledger) == [*gone, ("erased", "desk"), ("erased", None)]
    assert ledger.verify().ok
    ledger.export(tmp_path / "out")
    assert check(tmp_path / "out")["ok"]


@one
def test_an_actor_can_be_erased_even_if_they_are_an_approver(backend):
    store(backend, t=f"{DA} rang")
    ledger = backend.ledger
    ledger.erase(containing=DA, reason="Asked.", actor=f"portal for {DA}")
    ledger.erase(containing="rang", reason="Asked.", actor="finance-lead")
    assert "t" not in ledger.erase(containing="finance-lead", reason="Left.").remaining
    assert [actor for _, actor in upkeep(ledger)] == ["portal for [erased]", "[erased]", None]


@one
@pytest.mark.parametrize("actor", [" ", 7, "x" * 1001], ids=["blank", "number", "long"])
def test_a_bad_actor_is_refused(backend, actor):
    store(backend, t=DA)
    for change in (backend.ledger.erase, backend.ledger.hold):
        with pytest.raises(EvidenceError, match="actor must be text"):
            change(thread="t", reason="Asked.", actor=actor)
    assert upkeep(backend.ledger) == []


@one
def test_an_encrypted_log_gains_no_plaintext(backend):
    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16)
    saver = backend.open(backend.policy, serde=serde)
    graph = backend.chain(State, keep, saver=saver)
    backend.invoke(graph, {"data": f'{{"email": "{DA}"}}'})
    result = saver.ledger.erase(containing=DA, personal=True, reason="Asked.", actor="the-desk")
    saver.ledger.hold("t", reason="Case 12.", actor="counsel")
    assert (texts(result.matches), places(backend.db, "the-desk", "counsel")) == ({DA: ["t"]}, [])
    assert backend.get_state(graph).values["data"] == '{"email": "[erased]"}'


OLD_READER = """
import sys
from langgraph_evidence import Ledger
ledger = Ledger.open(sys.argv[1])
print(ledger.verify().problems, [hold["reason"] for hold in ledger.holds()])
ledger.unhold("t", reason="Settled.")
print(ledger.erase(thread="t", reason="Closed.").ok)
"""


@one
def test_the_first_release_reads_rows_that_name_an_actor(release, backend):  # noqa: F811
    store(backend, t=DA)
    backend.ledger.erase(containing=DA, reason="Asked.", actor="desk")
    backend.ledger.hold("t", reason="Case 12.", actor="counsel")
    command = [sys.executable, "-c", OLD_READER, backend.db]
    environment = os.environ | {"PYTHONPATH": str(release)}
    done = subprocess.run(command, cwd=release, env=environment, capture_output=True, text=True)
    assert done.stdout == "[] ['Case 12.']\nTrue\n", done.stderr
    assert backend.ledger.verify().ok


@one
def test_a_copy_of_a_personal_field_that_whole_words_spare_is_listed(backend):
    store(backend, t=[{"email": DA}, f"Saved as receipt-{DA}.pdf"])
    result = backend.ledger.erase(thread="t", personal=True, whole_words=True, reason="Asked.")
    assert texts(result.spared) == {f"receipt-{DA}.pdf": ["t"]}
