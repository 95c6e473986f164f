import dataclasses
import datetime
import decimal
import json
import pickle
import struct
import uuid

import ormsgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from pydantic import BaseModel, SecretStr

from langgraph_evidence.record.canonical import canonical, salted
from langgraph_evidence.record.decode import Exact, Legible, MissingValue, references
from langgraph_evidence.record.encode import Encoder, Typed
from langgraph_evidence.record.rows import embed, row_body

serde = JsonPlusSerializer()


@dataclasses.dataclass
class Box:
    item: object


class Login(BaseModel):
    user: str
    password: SecretStr


def encoder(*personal):
    return Encoder(b"k" * 32, frozenset(personal))


def bodies(coder):
    return {value.digest: value.body for value in coder.new}


def encode(coder, data):
    return json.loads(coder.typed(Typed(*serde.dumps_typed(data))))


TAGS = ["$ref", "$map", "$join", "$patch", "$drop", "$edit", "$ext", "$opaque", "email"]
keys = st.sampled_from(TAGS) | st.text(max_size=3) | st.integers(-5, 5) | st.none()
scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(allow_nan=False) | st.sampled_from([float("nan"), float("-nan")]),
    st.text(),
    st.text(max_size=2).map(lambda text: text * 200),
    st.just('{"$ref":"' + "a" * 64 + '"}'),
    st.binary(),
    st.decimals(),
    st.uuids(),
    st.dates(),
)
data = st.recursive(
    scalars,
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.tuples(st.lists(scalars, min_size=1, max_size=3), inner).map(
            lambda p: [*p[0] * 12, p[1]]
        ),
        st.dictionaries(keys | st.tuples(keys), inner, max_size=4),
        inner.map(lambda item: {**dict.fromkeys(map(str, range(40)), "x" * 30), "email": item}),
        inner.map(Box),
    ),
    max_leaves=8,
)


@settings(max_examples=150)
@given(st.lists(data, min_size=1, max_size=3))
def test_the_serializers_bytes_come_back(items):
    coder = encoder("email")
    nodes = [encode(coder, item) for item in items]
    for item, node in zip(items, nodes, strict=True):
        assert Exact(bodies(coder), {}).typed(node) == serde.dumps_typed(item)
        json.dumps(Legible(bodies(coder), {}).read(node), allow_nan=False)
    assert all(salted(value.salt, value.body) == value.digest for value in coder.new)
    assert not any('"$opaque":["msgpack"' in value.body for value in coder.new)


def test_a_nan_with_a_payload_comes_back():
    [nan], coder = struct.unpack(">d", bytes.fromhex("7ff8000000000001")), encoder()
    node = encode(coder, [nan])
    assert Exact(bodies(coder), {}).typed(node) == serde.dumps_typed([nan])


@given(st.sampled_from(["msgpack", "pickle", "json", "bytes", "null", "other"]), st.binary())
def test_any_bytes_under_any_type_come_back(kind, blob):
    coder = encoder()
    node = json.loads(coder.typed(Typed(kind, blob)))
    assert Exact(bodies(coder), {}).typed(node) == (kind, blob)


item = st.sampled_from([1, True, 1.0, "a" * 300, "b" * 300, "c" * 100, {"a": 1, "b": 2}])


@given(st.lists(st.tuples(st.integers(0, 30), st.lists(item, max_size=12)), max_size=8))
def test_a_warm_encoder_agrees_with_a_fresh_one(edits):
    warm, items = encoder(), []
    for keep, added in edits:
        items = items[:keep] + added
        assert encode(warm, items) == encode(encoder(), items)
        assert Exact(bodies(warm), {}).typed(encode(warm, items)) == serde.dumps_typed(items)


small = st.dictionaries(st.sampled_from("abc"), st.integers(0, 1) | st.just({"$drop": 1}))
documents = st.dictionaries(st.sampled_from(["x", "y", "channel_values"]), small | st.none())


@settings(max_examples=200)
@given(st.lists(documents, max_size=6))
def test_patched_checkpoints_keep_their_keys_in_order(versions):
    coder = encoder()
    for version in versions:
        typed = Typed(*serde.dumps_typed(version))
        node = json.loads(coder.revise("", {"checkpoint": coder.checkpoint(typed)}))
        reader = Exact(bodies(coder), {})
        assert reader.typed(reader.top(node)["checkpoint"]) == typed


def test_what_json_would_hold_in_another_way_comes_back():
    deep = []
    for _ in range(200):
        deep = [deep]
    float32, doubled_key = b"\xca\x3f\x80\x00\x00", b"\x82\xa1a\x01\xa1a\x02"
    nans = (b"\xcb\xff\xf8" + bytes(6), b"\x91\xcb\x7f\xf8" + bytes(5) + b"\x01")
    for blob in (serde.dumps_typed(deep)[1], float32, doubled_key, *nans):
        coder = encoder()
        node = json.loads(coder.typed(Typed("msgpack", blob)))
        assert Exact(bodies(coder), {}).typed(node) == ("msgpack", blob)


def test_reading_never_unpickles(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    coder = encoder()
    node = json.loads(coder.typed(Typed("pickle", pickle.dumps(Trap()))))
    assert Legible(bodies(coder), {}).read(node)["$opaque"][0] == "pickle"
    assert Exact(bodies(coder), {}).typed(node).type == "pickle"
    assert not (tmp_path / "sprung").exists()


def test_objects_read_as_their_fields():
    coder = encoder()
    node = encode(
        coder,
        {
            "price": decimal.Decimal("1.10"),
            "day": datetime.date(2026, 1, 2),
            "id": uuid.UUID(int=1),
            "login": Login(user="u", password="hunter2"),
            "box": Box({2: "two"}),
        },
    )
    assert Legible(bodies(coder), {}).read(node) == {
        "price": "1.10",
        "day": "2026-01-02",
        "id": uuid.UUID(int=1).hex,
        "login": {"user": "u", "password": "[secret]"},
        "box": {"item": {"2": "two"}},
    }


def test_personal_fields_and_secrets_are_values_of_their_own():
    coder = encoder("email")
    node = encode(coder, [Box({"email": "a@b.example", "n": 1}), SecretStr("hunter2")])
    apart = [digest for digest, body in bodies(coder).items() if "@" in body or "hunter" in body]
    assert sorted(bodies(coder)[digest] for digest in apart) == ['"a@b.example"', '"hunter2"']
    left = {digest: body for digest, body in bodies(coder).items() if digest not in apart}
    erased = Legible(left, dict.fromkeys(apart)).read(node)
    assert erased[0] == {"item": {"email": "[erased]", "n": 1}}
    assert Legible(left, {}).read(node)[0]["item"]["email"] == "[missing]"
    with pytest.raises(MissingValue):
        Exact(left, {}).typed(node)


def test_a_message_is_stored_once_wherever_it_stands():
    coder, message = encoder(), AIMessage("x" * 1000, id="1")
    chat = [HumanMessage(str(n), id=str(n)) for n in range(20)]
    for place in ([message], [*chat, message], {"prompt": [message, *chat]}, "x" * 1000):
        encode(coder, place)
    assert sum("x" * 1000 in value.body for value in coder.new) == 1


def test_a_long_chain_reads_without_recursion():
    coder, items = encoder(), [f"{n:0200}" for n in range(5000)]
    node = encode(coder, items)
    assert ormsgpack.unpackb(Exact(bodies(coder), {}).typed(node).data) == items


def test_equal_content_has_unrelated_digests_in_other_threads():
    other = Encoder(b"o" * 32, frozenset())
    assert encode(encoder(), "x" * 300) != encode(other, "x" * 300)


def test_text_that_looks_like_a_reference_is_none():
    fake = {"$ref": "a" * 64}
    assert references(json.dumps(encode(encoder(), fake), separators=(",", ":"))) == []
    assert references(encoder().text(json.dumps(fake, separators=(",", ":")))) == []


@given(st.text(), st.integers(-(2**53) + 1, 2**53 - 1), st.floats(-1e15, 1e15), st.text())
def test_a_row_is_in_rfc_8785_form(text, number, real, key):
    inner = {key: real, "\uffff": 1, "\U0001f600": 2}
    body = row_body({"thread": text, "seq": number, "header": embed(inner), "node": None})
    assert body == canonical({"thread": text, "seq": number, "header": inner})
