import json
from base64 import b64encode
from urllib.parse import quote
from uuid import UUID

import pytest
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Command
from pydantic import SecretStr

from langgraph_evidence import EvidenceError, Ledger, sign
from langgraph_evidence.record.canonical import sha256
from tests.support.backend import Backend, thread
from tests.support.exports import EMAIL, SECRET, Desk, check, everything, lines, quickly, resum
from tests.support.matrix import one_case_on_other_savers


def test_secrets_are_always_withheld_and_so_is_the_thread_s_own(any_desk, tmp_path):
    any_desk.put("earlier", note=f"401 for {SECRET}")
    any_desk.put("holder", token=SecretStr(SECRET), action={"amount": 1}, gate="refund")
    any_desk.ledger.export(out := tmp_path / "out")
    text = everything(out)
    assert SECRET not in text
    assert "401 for [withheld]" in text
    assert lines(out, "decisions.jsonl")[0]["saw"]["state"]["token"] == "[secret]"
    assert not any(
        key in text for (key,) in any_desk.backend.sql("SELECT secret FROM evidence_threads")
    )
    assert check(out)["ok"]


def test_a_personal_field_is_withheld_wherever_its_text_or_salt_recurs(any_desk, keys, tmp_path):
    payload, receipt = any_desk.chat()
    stray = sign(payload, keys.stranger, reason=f"{EMAIL} asked. {'Really. ' * 30}")
    any_desk.ask("other")
    for answer in (stray, json.dumps(receipt)):
        any_desk.graph.invoke(Command(resume={"wrapped": answer}), thread("other"))
    spelt = [quote(EMAIL), json.dumps(json.dumps(EMAIL)), EMAIL.encode(), {EMAIL: 1}, payload]
    any_desk.put("another", note=[*spelt, *range(20)])
    any_desk.ledger.seal(keys.stranger, tmp_path / "seal")
    any_desk.ledger.export(plain := tmp_path / "plain")
    any_desk.ledger.export(out := tmp_path / "out", redact=True)
    withheld = {value["digest"] for value in lines(out, "values.jsonl") if "withheld" in value}
    salts = {value["salt"] for value in lines(plain, "values.jsonl") if value["digest"] in withheld}
    assert {payload["salts"]["/action/email"], receipt["reason"]["salt"]} <= salts
    before, after = everything(plain), everything(out)
    for trace in ("customer", b64encode(EMAIL.encode()).decode(), stray["reason"]["salt"], *salts):
        assert trace.lower() in before
        assert trace.lower() not in after
    found = check(out, "--seal", tmp_path / "seal")
    assert (found["ok"], found["counts"]["withheld values"]) == (True, len(withheld))
    chat = lines(out, "decisions.jsonl")[0]
    assert chat["chose"]["action"] == {"amount": 400, "email": "[withheld]"}
    assert chat["answered"]["signers"][0]["reason"] == "Rang [withheld] to be sure."
    assert chat["saw"]["model"]["messages"][0]["content"].startswith("I am [withheld]. Refund")
    assert payload["salts"]["/action/amount"] in after


def test_a_short_personal_text_does_not_eat_other_words(any_desk, tmp_path):
    note = "Ann has an announcement; DE is a code."
    any_desk.put("t", email="Ann", note=note, action={"amount": 1, "iban": "DE"}, gate="refund")
    any_desk.ledger.export(tmp_path / "out", redact=True)
    [decision] = lines(tmp_path / "out", "decisions.jsonl")
    assert decision["saw"]["state"] == {
        "action": {"amount": 1, "iban": "[withheld]"},
        "email": "[withheld]",
        "gate": "refund",
        "note": "[withheld] has an announcement; DE is a code.",
    }


def test_a_key_that_became_personal_later_is_withheld_too(db, keys, policy, make_policy, tmp_path):
    early = make_policy(keys.policy_text().partition("\n")[2])
    with Backend("postgres" if "://" in db else "sqlite", db, early) as backend:
        action = {"amount": 1, "iban": {"number": 12345678}}
        Desk(backend, keys).put("t", email=EMAIL, note="no. 12345678", action=action, gate="refund")
        with pytest.raises(EvidenceError, match="no policy names"):
            backend.ledger.export(tmp_path / "out", redact=True)
    Ledger.open(db, policy).export(out := tmp_path / "out", redact=True)
    assert "customer" not in everything(out)
    assert "12345678" not in everything(out)
    assert lines(out, "decisions.jsonl")[0]["saw"]["state"]["email"] == "[withheld]"
    assert check(out)["ok"]


def long_map(size, at):
    pairs = [(f"key {n}", n) for n in range(size)]
    return dict([*pairs[:at], ("email", EMAIL), *pairs[at:]])


ID = UUID("c0ffee00-1234-4321-8888-0123456789ab")
# Each has the writes of one task, and a trace of the personal field among them.
UNMARKED = {
    "a map in one value": ({"note": long_map(40, 20)}, "customer"),
    "the first link of a map": ({"note": long_map(300, 0)}, "customer"),
    "a middle link of a map": ({"note": long_map(300, 150)}, "customer"),
    "the end of a map": ({"note": long_map(300, 300)}, "customer"),
    "a write that no checkpoint holds": ({"email": EMAIL}, "customer"),
    "a field stored apart": ({"note": {"iban": ["ab"] * 400}}, '"ab"'),
    "a truth value": ({"note": {"iban": True}}, '"iban":true'),
    "a fraction that recurs": ({"note": [{"iban": 52.520008}, 52.520008]}, "52.520008"),
    "a number within another": ({"note": [{"iban": 87654321}, 987654321]}, "87654321"),
    "a name of two characters": ({"note": [{"email": "王伟"}, "for 王伟"]}, "王伟"),
    "an id that recurs as text": ({"note": [{"iban": ID}, f"for {ID}"]}, "c0ffee00"),
    "an id that recurs as an object": ({"note": [{"iban": str(ID)}, ID]}, "c0ffee00"),
}


@pytest.mark.parametrize(("writes", "trace"), UNMARKED.values(), ids=UNMARKED)
@one_case_on_other_savers
def test_what_an_erasure_of_personal_fields_reaches_is_withheld(
    db, keys, policy, make_policy, tmp_path, writes, trace
):
    early = make_policy(keys.policy_text().partition("\n")[2])
    with Backend("postgres" if "://" in db else "sqlite", db, early) as backend:
        Desk(backend, keys).ask("t")
        config = thread("t", checkpoint_ns="", checkpoint_id="1")
        backend.saver.put_writes(config, list(writes.items()), "task")
    ledger = Ledger.open(db, policy)
    ledger.export(plain := tmp_path / "plain")
    ledger.export(redacted := tmp_path / "redacted", redact=True)
    ledger.erase(thread="t", personal=True, reason="Asked.")
    ledger.export(erased := tmp_path / "erased")
    values = (out / "values.jsonl" for out in (plain, erased, redacted))
    assert [trace in file.read_text("utf-8").lower() for file in values] == [True, False, False]
    assert check(redacted)["ok"]


@pytest.mark.parametrize(
    ("content", "redact"), [(SecretStr(SECRET), False), ({"email": "x"}, True)]
)
def test_a_pickle_that_may_hold_either_is_withheld_whole(desk, tmp_path, content, redact):
    serde = JsonPlusSerializer(pickle_fallback=True)
    saver = type(desk.backend.saver)(desk.backend.saver.conn, serde=serde)
    config = thread(checkpoint_ns="", checkpoint_id="1")
    saver.put_writes(config, [("note", [content, range(3)])], "task")
    desk.ask("gated")
    desk.ledger.export(out := tmp_path / "out", redact=redact)
    assert desk.backend.sql("SELECT 1 FROM evidence_values WHERE body LIKE '%$opaque%'")
    assert "$opaque" not in everything(out)
    assert check(out)["ok"]


def test_erased_withheld_and_missing_are_told_apart(any_desk, keys, tmp_path):
    action = {"amount": 400, "email": EMAIL, "iban": "DE0012345", "memo": "for 555-0100 DE0012345"}
    any_desk.answer(any_desk.ask("t", **action), reason=f"Wrote to {EMAIL} on 555-0100.")
    any_desk.ledger.seal(keys.stranger, tmp_path / "seal")
    any_desk.ledger.erase(containing="555-0100", reason="Asked to be forgotten.")
    any_desk.ledger.export(out := tmp_path / "out", redact=True)
    [decision] = lines(out, "decisions.jsonl")
    assert decision["chose"]["action"]["memo"] == "for [erased] [withheld]"
    assert decision["answered"]["signers"][0]["reason"] == "Wrote to [withheld] on [erased]."
    assert not any(text in everything(out) for text in ("customer", "de0012345", "555-0100"))
    found = check(out, "--seal", tmp_path / "seal")
    assert found["ok"]
    assert min(found["counts"]["erased values"], found["counts"]["withheld values"]) > 0


@pytest.mark.parametrize("personal", [True, False])
def test_erased_threads_still_export_and_verify(any_desk, tmp_path, personal):
    any_desk.chat()
    any_desk.ask("waiting", amount=400, email=EMAIL)
    any_desk.ledger.erase(before="now", personal=personal, reason="Retention.")
    any_desk.ledger.erase(thread="waiting", personal=personal, reason="Asked.")
    for redact in (True, False):
        any_desk.ledger.export(out := tmp_path / f"out-{redact}", redact=redact)
        assert check(out)["counts"]["signatures"] == check(out)["ok"] == 1
        assert "customer" not in everything(out)
        assert "[erased]" in (out / "decisions.jsonl").read_text()


def test_a_stand_in_cannot_pose_as_proven(filled, folder):
    values = (folder / "values.jsonl").read_text().split("\n")
    [at] = [n for n, line in enumerate(values) if line.endswith('[["action","amount"],20000]}')]
    digest, body = json.loads(values[at])["digest"], '[["action","amount"],20]'
    mark = f'"withheld":"quotes","check":"{sha256(digest + "quotes" + body)}"'
    values[at] = f'{{"thread":"huge","digest":"{digest}",{mark},"body":{body}}}'
    (folder / "values.jsonl").write_text("\n".join(values))
    resum(folder)
    assert quickly(folder) == [f"values.jsonl line {at + 1}: a withheld value poses as a whole one"]


def test_a_thread_id_that_is_personal_is_pointed_out(desk, tmp_path):
    desk.put(EMAIL, email=EMAIL)
    assert "cannot be withheld" in " ".join(desk.ledger.export(tmp_path / "out", redact=True).notes)
