"""Scrubbing values and then reading them gives what scrubbing the data would have given."""

import orjson
from hypothesis import given
from hypothesis import strategies as st

from langgraph_evidence.privacy.finder import Finder
from langgraph_evidence.privacy.scrub import Scrubber
from langgraph_evidence.privacy.walker import Role, Use
from langgraph_evidence.record.decode import Exact
from langgraph_evidence.record.encode import Encoder

texts = st.lists(st.sampled_from(["ref", "$", "a", '"', "x" * 200]), max_size=3).map("".join)
data = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2**63) | texts | texts.map(str.encode),
    lambda inner: (
        st.lists(inner, max_size=12)
        | st.dictionaries(st.sampled_from(["$join", "$map", "k", 1]), inner)
    ),
)


def without(item):
    if isinstance(item, list):
        return [without(part) for part in item]
    if isinstance(item, dict):
        return {key: without(part) for key, part in item.items()}
    if isinstance(item, bytes):
        return item.replace(b"ref", b"[erased]")
    return item.replace("ref", "[erased]") if isinstance(item, str) else item


@given(data)
def test_only_the_text_changes_even_if_it_spells_a_tag(item):
    encoder = Encoder(b"secret", frozenset())
    root = orjson.loads(encoder.store(encoder.text(item)))
    bodies = {value.digest: value.body for value in encoder.new}
    scrubber = Scrubber(bodies, {}, frozenset())
    scrubber.survey([(root["$ref"], Use(Role.DATA))])
    scrubber.finder = Finder(["ref"])
    left = {digest: body for digest in bodies if (body := scrubber.remainder(digest))}
    assert Exact(left, dict.fromkeys(bodies)).read(root) == without(item)
