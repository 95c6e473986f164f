"""Whatever a walker does to content, it reaches all of it, and the structure around it survives."""

import orjson
import ormsgpack
from hypothesis import given, settings
from hypothesis import strategies as st

from langgraph_evidence.privacy.walker import Walker
from langgraph_evidence.record.decode import REFERENCES, Exact
from langgraph_evidence.record.encode import Encoder, Typed, pack


class Shouting(Walker):
    keys = frozenset({"EMAIL"})
    mark = "gone"

    def key(self, key):
        return key.upper()

    def scalar(self, value):
        return value.upper() if isinstance(value, str) else value

    def personal(self, node):
        return "personal"

    def tagged(self, tag, inner, role):
        return {tag: inner if tag in (*REFERENCES, "$drop") else self.walk(inner, role)}


def packed(item, change=str, personal=None):
    """A tuple stands for an object. `change` and `personal` say what a walk should make of it."""
    if isinstance(item, tuple):
        return ormsgpack.Ext(0, pack(["module", "class", packed(item[0], change, personal)]))
    if isinstance(item, list):
        return [packed(part, change, personal) for part in item]
    if isinstance(item, dict):
        return {
            change(key): (key == "EMAIL" and personal) or packed(part, change, personal)
            for key, part in item.items()
        }
    return change(item) if isinstance(item, str) else item


def checkpoint(item, *walk):
    envelope = {"id": "id", "channel_versions": {"state": "one"}}
    return Typed("msgpack", pack(envelope | {"channel_values": {"state": packed(item, *walk)}}))


data = st.recursive(
    st.none() | st.integers(0, 9) | st.sampled_from(["a", "$ref", "x" * 200]),
    lambda inner: (
        st.lists(inner, max_size=10)
        | st.tuples(inner)
        | st.dictionaries(st.sampled_from(["$map", "$ext", "k", "EMAIL"]), inner)
    ),
    max_leaves=20,
)


@settings(max_examples=60)
@given(st.lists(data, min_size=2, max_size=3))
def test_the_content_of_each_checkpoint_changes_and_nothing_else_does(states):
    encoder, walker = Encoder(b"secret", frozenset()), Shouting()
    documents = ({"checkpoint": encoder.checkpoint(checkpoint(state))} for state in states)
    roots = [orjson.loads(encoder.revise("", document)) for document in documents]
    bodies = {}
    for digest, _, body in encoder.new:
        walk = walker.checkpoint if {"$ref": digest} in roots else walker.walk
        bodies[digest] = orjson.dumps(walk(orjson.loads(body))).decode()
    values = Exact(bodies, {})
    for root, state in zip(roots, states, strict=True):
        walked = values.typed(values.top(root)["checkpoint"])
        assert walked == checkpoint(state, str.upper, "personal")
