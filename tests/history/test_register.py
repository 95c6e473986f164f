"""`log` with no thread: rows of some kinds across all threads, in the order of time."""

import pytest

from langgraph_evidence import EvidenceError, Ledger
from langgraph_evidence.record.canonical import timestamp
from langgraph_evidence.store import session
from tests.support.cli import run
from tests.support.exports import EMAIL, ODD_ID


def test_erasures_and_holds_are_listed_across_threads_oldest_first(any_desk, monkeypatch):
    monkeypatch.setattr(session, "_THREADS_PER_QUERY", 2)
    ledger, db = any_desk.ledger, any_desk.backend.db
    for name in ("a", "b", ODD_ID):
        any_desk.put(name, email=EMAIL)
    ledger.erase(thread="b", personal=True, reason="Asked by post.")
    between = timestamp()
    ledger.hold(ODD_ID, reason="Disputed.")
    ledger.erase(thread="a", personal=True, reason="Asked by phone.")
    ledger.unhold(ODD_ID, reason="Settled.")

    def listed(*kinds, **filters):
        return [(item["thread"], item["kind"]) for item in ledger.log(kinds=kinds, **filters)]

    assert listed("erased") == [("b", "erased"), ("a", "erased")]
    assert listed("Hold, unhold", "erased", since=between) == [
        *((ODD_ID, "hold"), ("a", "erased"), (ODD_ID, "unhold"))
    ]
    assert listed("erased", until=between) == [("b", "erased")]
    assert listed("erased", last=1) == [("a", "erased")]
    erased = ledger.log(kinds=["erased"])
    assert run("log", "--kind", "erased", "--json", "--db", db).json == erased
    assert erased[0]["text"] == ledger.log("b", kinds=["erased"])[0]["text"]
    assert ">thread<" in erased._repr_html_()
    out = run("log", "--kind", "erased", "--db", db).out
    assert out.index("Asked by post.") < out.index("Asked by phone.")
    holds = run("log", "--kind", "hold", "--db", db)
    assert "\\u2028" in holds.out
    assert "may have been lifted" in holds.err
    assert run("log", "--kind", "hold,unhold", "--db", db).err == ""


def test_a_reason_that_was_erased_in_turn_is_marked(desk):
    desk.put("t")
    desk.ledger.hold("t", reason=f"{EMAIL} complained.")
    desk.ledger.unhold("t", reason="Settled.")
    desk.ledger.erase(containing=EMAIL, reason="Asked.")
    [item] = desk.ledger.log(kinds=["hold"])
    assert "(unproven) [erased] complained." in item["text"]


def test_a_register_is_narrowed_to_a_request_or_a_node(filled):
    signed = filled.ledger.log(kinds=["receipt"])
    [own] = filled.ledger.log(kinds=["receipt"], request=signed[0]["request"][:8])
    assert (own, len(signed)) == (signed[0], 4)
    assert filled.ledger.log(kinds=["receipt"], node="tools") == [own]


def test_an_encrypted_register_needs_the_key(desk, monkeypatch):
    pytest.importorskip("Crypto")
    from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

    monkeypatch.delenv("LANGGRAPH_AES_KEY", raising=False)
    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"0123456789abcdef")
    saver = desk.backend.open(desk.backend.policy, serde=serde)
    desk.graph.checkpointer = saver
    desk.put("t")
    saver.ledger.hold("t", reason="Disputed.")
    assert "Disputed." in saver.ledger.log(kinds=["hold"])[0]["text"]
    keyless = Ledger.open(desk.backend.db)
    assert len(keyless.policies()) == 1
    with pytest.raises(EvidenceError, match="encrypted"):
        keyless.log(kinds=["hold"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "name a thread, or the kinds"),
        (["--kind", "erase"], "no kind of row"),
        (["--kind", "hold", "--branch", "1"], "name the thread"),
    ],
)
def test_wrong_use_names_its_cause(filled, options, cause):
    done = run("log", "--db", filled.db, *options)
    assert (done.code, cause in done.err) == (2, True), done.err
