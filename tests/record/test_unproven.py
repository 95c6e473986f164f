import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from langgraph_evidence.record.decode import Legible
from langgraph_evidence.record.unproven import Marking, Unproven, marked, separate
from langgraph_evidence.render.blocks import literal, walk


class Store:
    """Builds values at random. Whatever comes by way of a remainder says `lie`, keys included."""

    def __init__(self, draw):
        self.draw, self.bodies, self.erased = draw, {}, {}

    def pick(self, *options):
        return self.draw(st.sampled_from(options))

    def put(self, node):
        self.bodies[name := f"v{len(self.bodies)}"] = json.dumps(node)
        return name

    def refer(self, make, word, depth):
        if self.pick(True, False):
            return {"$ref": self.put(make(word, depth))}
        name = self.put(make("lie", depth))
        for _ in range(self.pick(1, 2)):  # A remainder can be erased in turn.
            self.erased[gone := f"e{len(self.erased)}"] = name
            name = gone
        return {"$ref": name}

    def any(self, word, depth):
        if not depth:
            return word
        inner = depth - 1
        match self.pick("list", "object", "ref", "map", "ext", "bytes"):
            case "list":
                return self.list(word, inner)
            case "object":
                return self.refer(self.object, word, inner)
            case "map":
                return {"$map": {"$join": [self.refer(self.pairs, word, inner), [[7, word]]]}}
            case "ext":
                return {"$ext": [5, ["module", "Class", {word: self.any(word, inner)}]]}
            case "bytes":
                return {"$bytes": word}
        return self.refer(self.any, word, inner)

    def pairs(self, word, depth):
        return [[word, self.any(word, depth)]]

    def list(self, word, depth):
        items = [self.any(word, depth)]
        return {"$join": [self.refer(self.list, word, depth - 1), items]} if depth else items

    def object(self, word, depth):
        own = {f"{word}{depth}": self.any(word, depth)}
        if depth and self.pick(True, False):
            changes = own | {"inner": {"$edit": {word: word}}, "spare": {"$drop": 1}}
            return {"$patch": [self.refer(self.object, word, depth - 1), changes]}
        return own | {"inner": {"old": word}, "spare": word}


@settings(max_examples=200)
@given(st.data())
def test_exactly_what_comes_through_a_remainder_is_marked(data):
    store = Store(data.draw)
    node = store.any("true", 4)
    found = Marking(store.bodies, store.erased).read(node)
    for path, leaf in walk(found, ()):
        assert isinstance(leaf, Unproven) == ("lie" in str(leaf))
        assert isinstance(leaf, Unproven) or "lie" not in str(path)
    document = separate({"value": found})
    assert json.dumps(document["value"]) == json.dumps(
        Legible(store.bodies, store.erased).read(node)
    )
    assert literal(marked(document)["value"]) == literal(found)


@pytest.mark.parametrize(
    ("remainder", "shown"),
    [
        ({"$patch": ["any text", {"[erased]": 0}]}, '(unproven) "any text"'),
        ({"$ref": "real"}, '(unproven) "recorded"'),
        ({"a lie": {"$ref": "gone"}}, '(unproven) {"a lie": [erased]}'),
        ({"a lie": {}, "b": None}, '(unproven) {"a lie": {}, "b": null}'),
        ([], "(unproven) []"),
        (False, "(unproven) false"),
    ],
)
def test_the_mark_depends_on_the_way_to_a_text_and_not_on_the_text(remainder, shown):
    bodies = {"left": json.dumps(remainder), "real": '"recorded"'}
    values = Marking(bodies, {"old": "left", "gone": None})
    found = values.read([{"$ref": name} for name in ("old", "real", "gone")])
    assert literal(found) == f'[{shown}, "recorded", [erased]]'


def test_no_two_places_have_the_same_path():
    lie = Unproven(1)
    document = separate({"a": {"b": [0, lie], "0": lie, "é\n": lie}, "a.b[1]": 1, "": lie})
    assert document["unproven"] == ["a.b[1]", 'a["0"]', r'a["\u00e9\n"]', '[""]']
    assert type(marked(document)["a.b[1]"]) is int
