"""Long lists, maps and texts: the log grows with what is new, and gives the same bytes back."""

import json
import random
from functools import cache

import ormsgpack
import pytest
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langgraph_evidence.record.decode import Exact, Legible, references
from langgraph_evidence.record.encode import Encoder, Typed, pack
from tests.support import shapes
from tests.support.shapes import message

serde = JsonPlusSerializer()
ROWS = 4500
"""A turn that changes nothing takes 5 kB of a log. This much of that is not encoded here."""


def encoder(format=2, secret=b"k" * 32):
    return Encoder(secret, frozenset({"email"}), format)


def bodies(coder):
    return {value.digest: value.body for value in coder.new}


def size(coder):
    return sum(len(value.body) + 96 for value in coder.new)


def checkpoint(**channels):
    return Typed("msgpack", pack({"v": 4, "channel_values": channels, "seen": {"a": {"b": "1"}}}))


@cache
def packed_message(seed):
    return ormsgpack.unpackb(serde.dumps_typed(message(seed))[1], ext_hook=ormsgpack.Ext)


def sizes(shape, format, turns, monkeypatch):
    """The log's size after each turn. The state is also a model's prompt."""
    monkeypatch.setattr(shapes, "message", packed_message)
    coder, held, found = encoder(format), None, [0]
    for turn in range(turns):
        held = shape(held, turn)
        coder.revise("", {"checkpoint": coder.checkpoint(checkpoint(held=held))})
        coder.store(coder.typed(Typed("msgpack", pack(held))))
        found.append(found[-1] + size(coder) + ROWS)
        coder.new.clear()
    return found


def repeating_text(old, turn):
    return (old or "") + "x" * 1000


@pytest.mark.parametrize(
    "shape",
    [shapes.summarising, shapes.early_key, shapes.growing_text, shapes.edited_text, repeating_text],
)
def test_ten_times_the_turns_make_at_most_twelve_times_the_log(shape, monkeypatch):
    found = sizes(shape, 2, 200, monkeypatch)
    assert found[200] <= 12 * found[20]


@pytest.mark.parametrize(("format", "most"), [(1, 75_000), (2, 12_000)])
def test_a_sliding_window_costs_the_same_at_each_turn(format, most, monkeypatch):
    found = sizes(shapes.window, format, 51, monkeypatch)
    assert found[51] - found[1] <= 12 * (found[6] - found[1]) <= 12 * 5 * most


def changed(held, draw):
    at, end = sorted(draw.randrange(len(held) + 1) for _ in "ab")
    at, end = draw.choice([(at, end), (at, at), (0, 1), (len(held), len(held))])
    count = draw.choice([0, 1, 3, 128, 400])
    if type(held) is str:
        return held[:at] + "".join(draw.choices('ab é\n"\\字🙂', k=count * 20)) + held[end:]
    kinds = [1, True, 1.0, -0.0, 1e-7, float("inf"), "a" * 300, {"email": "e"}, [0.5] * 128, "\n"]
    kinds = draw.choice([kinds, [draw.random(), 1e300], [0], [*range(999)]])
    return held[:at] + draw.choices(kinds, k=count) + held[end:]


@pytest.mark.parametrize("format", [1, 2])
@pytest.mark.parametrize("form", [str, list, dict])
def test_every_version_comes_back_and_is_the_same_for_a_new_worker(form, format):
    draw, warm, held = random.Random(1), encoder(format), "" if form is str else []
    for _ in range(25):
        held = changed(held, draw)
        value = {f"k{n}": item for n, item in enumerate(held)} if form is dict else held
        typed = checkpoint(held=value, nested={"in": value})
        tree = warm.checkpoint(typed)
        assert tree == encoder(format).checkpoint(typed)
        assert warm.typed(Typed("msgpack", pack(value))) == tree["channel_values"]["held"]
        reader = Exact(bodies(warm), {})
        node = json.loads(warm.revise("", {"checkpoint": tree}))
        reader.bodies.update(bodies(warm))
        assert reader.typed(reader.top(node)["checkpoint"]) == typed
    stored = "".join(bodies(warm).values())
    assert "$opaque" not in stored
    assert ("$cat" in stored or "$text" in stored) == (format == 2)


@pytest.mark.parametrize("held", ["x" * 50_000, [0] * 50_000], ids=["text", "list"])
def test_equal_parts_come_back(held):
    node = json.loads((coder := encoder()).text(held))
    assert Exact(bodies(coder), {}).read(node) == held


LONG = [f"{n:0300}" for n in range(20)]


@pytest.mark.parametrize(
    "packed",
    [
        pack(LONG) + b"\x01",
        pack(LONG)[:-1],
        b"\xdd\x00\x00\x00\x14" + pack(LONG)[3:],
        b"\xdc\x00\x15" + pack(LONG)[3:] + b"\xca\x3f\x80\x00\x00",
        b"\xdc\x00\x13" + pack(LONG)[3:],
    ],
    ids=["more", "less", "long header", "short float", "wrong count"],
)
def test_other_bytes_that_begin_like_known_ones_come_back(packed):
    twice = b"\x82" + (pack("held") + pack(LONG)) * 2
    for channels in (b"\x81" + pack("held") + packed, twice):
        coder = encoder()
        coder.checkpoint(checkpoint(held=LONG))
        whole = Typed("msgpack", b"\x81" + pack("channel_values") + channels)
        texts = {
            whole: coder.checkpoint(whole),
            ("msgpack", packed): coder.typed(Typed("msgpack", packed)),
        }
        for typed, text in texts.items():
            assert Exact(bodies(coder), {}).typed(json.loads(text)) == typed


def test_a_change_in_place_is_seen():
    coder, state = encoder(), {"list": [{"n": text} for text in LONG], "map": {"a": "x" * 3000}}
    state["files"] = {f"file {n}": "x" * 300 for n in range(40)}
    coder.checkpoint(checkpoint(**state))
    state["list"][7]["n"], state["map"]["a"] = "changed", "x" * 2999 + "y"
    state["files"]["file 9"] = "x" * 299 + "y"
    channels = coder.checkpoint(checkpoint(**state))["channel_values"]
    reader = Legible(bodies(coder), {})
    assert {name: reader.read(json.loads(text)) for name, text in channels.items()} == state


def test_a_long_personal_channel_is_one_value():
    coder = encoder()
    node = json.loads(coder.checkpoint(checkpoint(email=LONG))["channel_values"]["email"])
    assert json.loads(bodies(coder)[node["$personal"]]) == LONG


def test_where_a_text_is_cut_depends_on_the_secret():
    first, second = encoder(), encoder(secret=b"o" * 32)
    for coder in (first, second):
        coder.text(shapes.prose(1, 9000))
    assert first.new[0].body != second.new[0].body


def test_a_long_list_is_few_references_deep():
    coder = encoder()
    level, depth = references(coder.text([f"{n:0200}" for n in range(2400)])), 0
    stored = bodies(coder)
    while level := [inner for digest in level for inner in references(stored[digest])]:
        depth += 1
    assert depth <= 8


def test_what_is_remembered_stays_in_proportion():
    coder = encoder()
    for n in range(25):
        coder.typed(Typed("msgpack", pack([n, *[b"x" * 30_000] * 9])))
    assert 270_000 < coder.weight < 3_500_000


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: [{"inner": inner, "pad": "x" * 200}, *["y" * 150] * 9],
        lambda inner: [inner, *["y" * 150] * 9],
        lambda inner: ormsgpack.Ext(2, pack(["m", "C", {"inner": inner, "pad": "x" * 200}])),
    ],
    ids=["items", "lists", "objects"],
)
def test_a_value_that_grows_deeper_at_each_step_is_kept_opaque_at_the_same_depth(wrap, monkeypatch):
    """Or it would come to be too deep for any reader."""
    monkeypatch.setattr("langgraph_evidence.record.encode.MAX_DEPTH", 6)
    warm, held = encoder(), None
    for _ in range(10):
        typed = Typed("msgpack", pack(held := wrap(held)))
        assert warm.typed(typed) == encoder().typed(typed)
    assert warm.new[-1].body.startswith('{"$opaque"')


def test_an_object_that_only_begins_like_a_reference_stays_out_of_the_row():
    coder = encoder()
    body = coder.text({"$ref": "#/people", "to": "ada@example.com".ljust(48)})
    assert len(body) == len(reference := coder.store(body))
    assert references(reference) == [*bodies(coder)] != []
