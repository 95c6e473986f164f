import json
from base64 import b64decode

import pytest

from langgraph_evidence.record.merkle import Tree, leaf_hash, root_by_proof
from langgraph_evidence.verify import standalone as verifier
from tests.support.programs import vectors


def test_the_rfc_6962_vectors_pass():
    folder = vectors("rfc6962")
    known = json.loads((folder / "tree8.json").read_text())
    hashes = [leaf_hash(bytes.fromhex(leaf)) for leaf in known["leaves"]]
    assert [each.hex() for each in hashes] == known["leaf_hashes"]
    for size, root in enumerate(known["roots_by_size"]):
        assert Tree(hashes[:size]).root.hex() == verifier.merkle_root(hashes[:size]).hex() == root
    cases = [json.loads(path.read_text()) for path in folder.glob("inclusion/*.json")]
    assert len(cases) == 5
    for case in cases:
        index, size, proof = case["leafIdx"], case["treeSize"], case["proof"] or []
        assert Tree(hashes[:size]).proof(index) == (path := [*map(b64decode, proof)])
        assert verifier.proven_root(hashes[index], index, size, path) == b64decode(case["root"])
        assert root_by_proof(hashes[index], index, size, path) == b64decode(case["root"])


@pytest.mark.parametrize("size", [1, 2, 3, 7, 8, 13, 33])
def test_each_proof_leads_to_the_root_and_no_changed_one_does(size):
    tree = Tree(hashes := [leaf_hash(bytes([n])) for n in range(size)])
    for index, node in enumerate(hashes):
        proof = tree.proof(index)
        assert verifier.proven_root(node, index, size, proof) == tree.root
        assert root_by_proof(node, index, size, proof) == tree.root
        for at in range(len(proof)):
            changed = [*proof[:at], leaf_hash(b"other"), *proof[at + 1 :]]
            assert verifier.proven_root(node, index, size, changed) != tree.root
        with pytest.raises(verifier.Fault):
            verifier.proven_root(node, index, size, [*proof, node])
