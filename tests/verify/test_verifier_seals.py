"""The export's verifier on its own: what a seal's file must be, and what a series must be."""

import json
from types import SimpleNamespace

import pytest

from langgraph_evidence.record import seal as sealing
from langgraph_evidence.record.canonical import canonical, sha256
from langgraph_evidence.signing import sign_bytes
from langgraph_evidence.verify import standalone as verifier
from langgraph_evidence.verify.standalone import Fault

TIME = "2030-01-01T10:05:00.000000Z"


def leaves(threads):
    return [canonical({"thread": name, "seq": 3, "hash": "h", "time": TIME}) for name in threads]


@pytest.fixture
def read(keys, tmp_path):
    """Signs a seal over `covered`, writes it with the lines `shown`, and reads it."""

    def read(covered, shown=None, signer=keys.stranger, **changes):
        said = json.loads(sealing.statement("log", 1, TIME, covered, None))
        text = canonical(said | changes)
        first = sealing.Seal(text, sign_bytes(text.encode(), signer, sealing.NAMESPACE)).line
        (tmp_path / "seal").write_text("\n".join([first, *(covered if shown is None else shown)]))
        return verifier.Seal(tmp_path / "seal", f"{keys.stranger.path}.pub")

    return read


@pytest.mark.parametrize("threads", ["", "a", "ab", "abc", "abcdef"])
def test_a_seal_is_read_whole_or_by_the_proof_of_each_leaf(read, threads):
    whole = read(covered := leaves(threads))
    assert (whole.heads, whole.whole) == (dict.fromkeys(threads, (3, "h", TIME)), True)
    assert whole.earliest == "2030-01-01T10:00:00.000000Z"
    for name in threads:
        part = read(covered, sealing.proofs(covered, name))
        assert (list(part.heads), part.whole) == ([name], len(threads) == 1)


def test_an_empty_tree_has_the_root_that_the_sealer_gives_it():
    assert verifier.merkle_root([]).hex() == sealing.root([])


def test_a_seal_is_by_your_key_in_this_format_over_these_leaves(read, keys):
    covered = leaves("abc")
    for options, message in [
        ({"signer": keys.lead}, "line 1: it was not signed by your sealing key"),
        ({"v": 2}, "line 1: it is in a newer format"),
        ({"shown": covered[:2]}, "line 1: its leaves do not give"),
        ({"shown": [*covered, covered[0]]}, "line 5: the thread stands twice"),
    ]:
        with pytest.raises(Fault, match=message):
            read(covered, **options)


def test_a_proof_holds_only_for_its_own_leaf_and_place(read):
    [line] = sealing.proofs(covered := leaves("abcd"), "a")
    leaf = json.loads(line)
    for change, message in [
        ({"seq": 2}, "does not lead"),
        ({"index": 1}, "does not lead"),
        ({"index": 4}, "outside the tree"),
        ({"index": -4}, "outside the tree"),
        ({"proof": leaf["proof"] * 2}, "too long"),
    ]:
        with pytest.raises(Fault, match=f"line 2: .*{message}"):
            read(covered, [canonical(leaf | change)])


@pytest.mark.parametrize(
    ("length", "hashed", "fault"),
    [(0, None, "vanished"), (1, None, "was cut"), (2, None, "was cut"), (3, "x", "rewritten")],
)
def test_a_sealed_thread_may_only_grow(read, length, hashed, fault):
    seal = read(leaves("a"))
    assert seal.compare("a", 3, "h") is seal.compare("a", 4, "h") is None
    assert fault in seal.compare("a", length, hashed)
    seal.compare("a", 3, "h")  # A sound thread after it clears nothing.
    assert seal.differs == (length > 0)


@pytest.mark.parametrize(
    ("series", "forks"),
    [
        ([(2, "b", "a"), (1, "a", ""), (1, "a", ""), (3, "c", "b")], 0),
        ([(1, "a", ""), (1, "other", "")], 1),
        ([(2, "b", "other"), (1, "a", "")], 1),
        ([(3, "c", "b"), (1, "a", "")], 0),
    ],
)
def test_each_seal_of_a_series_names_the_one_before(series, forks):
    seals = [
        SimpleNamespace(name=text, text=text, says={"number": number, "previous": sha256(previous)})
        for number, text, previous in series
    ]
    assert len([*verifier.broken_series(seals)]) == forks


def test_signatures_holds_a_seals_statement_signature_and_timestamp():
    first = {"statement": {"v": 1}, "signature": "armored"}
    files = {"seal.json": b'{"v":1}', "seal.json.sig": b"armored"}
    assert dict(verifier.seal_files(first)) == files
    stamped = verifier.seal_files(first | {"timestamp": "dHNy"})
    assert dict(stamped) == files | {"seal.json.tsr": b"tsr"}
