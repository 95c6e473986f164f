import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from langgraph_evidence import EvidenceError, Policy
from langgraph_evidence.record.canonical import RepeatedKey, parse
from langgraph_evidence.record.decode import Exact, Legible
from langgraph_evidence.record.rows import Row

A, B = "a" * 64, "b" * 64
documents = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**53), 2**53)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@given(documents, st.booleans(), st.sampled_from([(",", ":"), (", ", ": ")]))
def test_json_parses_however_it_is_spelt(document, escaped, separators):
    assert parse(json.dumps(document, ensure_ascii=escaped, separators=separators)) == document


@pytest.mark.parametrize(
    "text",
    [
        '{"a":1,"a":2}',
        '{"a":1,"a":1}',
        r'{"a":1,"\u0061":2}',
        '[{"b":{"a":1,"c":1e-07,"a":2}}]',
        "[" * 300 + '{"a":1,"a":2}' + "]" * 300,
    ],
    ids=["differing", "equal", "escaped", "nested", "deep"],
)
def test_a_repeated_key_is_refused(text):
    with pytest.raises(RepeatedKey):
        parse(text)


def test_rows_values_and_policies_name_the_repeated_key(policy):
    with pytest.raises(EvidenceError, match=r"row 3 of thread 't'.*same key twice"):
        Row("t", 3, '{"kind":"hold","kind":"pass","time":"","v":1}').fields  # noqa: B018
    for reader in (Exact, Legible):
        with pytest.raises(EvidenceError, match=r"value a{12}.*same key twice"):
            reader({A: '{"n":"[erased]","n":60}'}, {}).read({"$ref": A})
    with pytest.raises(EvidenceError, match="same key twice"):
        Policy.from_document('{"rules":[],' + policy.document[1:])


@pytest.mark.parametrize("body", [{"$ref": A}, {"$join": [{"$ref": A}, ["[erased]"]]}])
def test_a_remainder_that_names_what_it_replaces_is_an_error(body):
    with pytest.raises(EvidenceError, match="in a circle"):
        Legible({B: json.dumps(body)}, {A: B}).read({"$join": [{"$ref": A}, []]})
