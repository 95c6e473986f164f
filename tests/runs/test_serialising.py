"""Our quicker way to serialise gives LangGraph's own bytes."""

import collections
import datetime
import enum
import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core import messages as m
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from pydantic import BaseModel, SecretStr

from langgraph_evidence.runs import serialising


class Point(BaseModel):
    x: int = 1


class Own(m.AIMessage):
    def model_dump(self, **options):
        return {"content": "its own"} if self.name else super().model_dump(**options)


ODD = [
    Point(),
    SecretStr("s"),
    {1, 2},
    (1, "a"),
    enum.StrEnum("Colour", "red").red,
    datetime.date(2027, 1, 1),
    collections.OrderedDict(b=1, a=2),
    collections.namedtuple("Pair", "a b")(1, 2),
    "half \ud83d",
]
DATA = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63)
    | st.floats()
    | st.text(max_size=5)
    | st.binary(max_size=3)
    | st.sampled_from(ODD),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3)
    ),
    max_leaves=4,
)
USAGE = {"total_tokens": 3, "input_tokens": 1, "output_tokens": 2, "more": {"cached": 1}}


@given(DATA)
def test_messages_get_the_bytes_that_langgraph_gives_them(data):
    call = {"id": "c", "name": "pay", "args": {"a": data}}
    later = m.AIMessage("", tool_calls=[call])
    later.tool_calls[0]["added"] = data
    content = [
        m.HumanMessage("Hi", id="1"),
        m.HumanMessage([{"type": "text", "text": "Hi", "more": data}], extra_field=data),
        m.SystemMessage("Be brief.", additional_kwargs={"a": data}),
        m.AIMessage("Plain"),
        m.AIMessage("", tool_calls=[call], usage_metadata=USAGE, response_metadata={"a": data}),
        later,
        m.AIMessageChunk("Part", tool_call_chunks=[{"name": "pay", "args": "{", "id": "c"}]),
        m.ToolMessage("Done", tool_call_id="c", artifact=data),
        m.RemoveMessage("1"),
        Own("Hi"),
        Own("Hi", name="named"),
    ]
    serde = JsonPlusSerializer()
    assert serialising.dumps(serde, content) == serde.dumps_typed(content)
    assert m.AIMessage in serialising._envelopes, "nothing took the quicker way"


def test_what_msgpack_cannot_hold_is_left_to_the_serializer():
    content = [m.AIMessage("Hi"), m.AIMessage("Hi", additional_kwargs={"a": range(3)})]
    pickling = JsonPlusSerializer(pickle_fallback=True)
    assert pickling.loads_typed(serialising.dumps(pickling, content)) == content
    with pytest.raises(TypeError, match="serializable"):
        serialising.dumps(JsonPlusSerializer(), content)


def test_a_patch_to_langgraphs_serializer_is_not_passed_over(monkeypatch):
    patched = functools.wraps(JsonPlusSerializer.dumps_typed)(lambda *_: ("mine", b""))
    monkeypatch.setattr(JsonPlusSerializer, "dumps_typed", patched)
    assert serialising.dumps(JsonPlusSerializer(), [m.AIMessage("Hi")]) == ("mine", b"")
