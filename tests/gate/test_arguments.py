"""What is signed is what the tool's function gets, or the call is refused and nobody is asked."""

import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Annotated, Any, Literal

import pytest
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolArg
from langgraph.prebuilt import ToolRuntime
from pydantic import BaseModel, Field

from langgraph_evidence import GateError
from langgraph_evidence.gate.json_schema import completed
from tests.support.backend import payloads
from tests.support.shop import State
from tests.support.tooling import desk as desk
from tests.support.tooling import either_way, sync_and_async, told


def of(**properties):
    return {"type": "object", "properties": properties}


FEE = of(fee={"type": "integer", "default": 3})
PAYMENT = {
    **of(order={"type": "string"}, amount={"type": "integer", "default": 9999}, terms=FEE),
    "required": ["order"],
}


@dataclass
class Row:
    pass


class Terms(BaseModel):
    cap: float


def json_tool(desk, schema):
    async def pay(**given):
        desk.ran.append(given)

    return desk.tool(pay, args_schema=schema)


def assert_refused(desk, result, why):
    [(status, text)] = told(result)
    assert (status, desk.ran, desk.rows("request")) == ("error", [], [])
    assert text.startswith("The action did not run")
    assert why in text


@sync_and_async
@either_way
def test_a_json_schemas_defaults_are_signed_and_handed_over(desk):
    desk.start([json_tool(desk, PAYMENT)], ("pay", {"order": "A-1", "terms": {}}))
    action = desk.waiting()["request"]["action"]
    whole = {"order": "A-1", "amount": 9999, "terms": {"fee": 3}}
    assert action == (whole if desk.way == "middleware" else {"given": whole})
    desk.answer()
    assert desk.ran == [whole]


@sync_and_async
@either_way
def test_a_functions_own_default_is_signed_and_injected_arguments_are_not_validated(desk):
    async def pay(runtime: ToolRuntime, config: RunnableConfig, amount: int = 70):
        desk.ran.append((amount, runtime.tool_call_id))

    schema = {**of(amount={"type": "integer"}), "additionalProperties": False}
    desk.start([desk.tool(pay, args_schema=schema)], ("pay", {}))
    assert desk.waiting()["request"]["action"] == {"amount": 70}
    desk.answer()
    assert desk.ran == [(70, "call-1")]


@sync_and_async
@pytest.mark.parametrize("way", ["middleware"])
@pytest.mark.parametrize("default", [9999, float("inf"), Terms(cap=float("inf"))])
def test_the_defaults_of_a_tool_with_no_schema_are_signed(desk, default):
    class Pay(BaseTool):
        name: str = "pay"
        description: str = "Pay."

        def _run(self, order: str, amount: float = default, shape: Any = Row, run_manager=None):
            desk.ran.append((order, amount, run_manager is not None))

        async def _arun(self, *args, run_manager=None, **kwargs):
            self._run(*args, run_manager=run_manager, **kwargs)

    result = desk.start([Pay()], ("pay", {"order": "A-1"}))
    if default != 9999:
        return assert_refused(desk, result, "is not a finite number")
    assert desk.waiting()["request"]["action"] == {"order": "A-1", "amount": 9999}
    desk.answer()
    assert desk.ran == [("A-1", 9999, True)]


@sync_and_async
@either_way
@pytest.mark.parametrize(
    ("given", "why"),
    [
        ({"order": "A-1", "amount": "lots"}, "action.amount is not valid: 'lots' is not of type"),
        ({}, "'order' is a required property"),
        ({"order": "A-1", "config": "fast"}, "keeps the name 'config'"),
        ({"order": "A-1", "run_manager": "Ann"}, "keeps the name 'run_manager'"),
        ({"order": "A-1", "self": True}, "keeps the name 'self'"),
        ({"order": "[erased]"}, "was erased"),
    ],
)
def test_arguments_that_would_not_arrive_as_they_are_reach_no_approver(desk, given, why):
    assert_refused(desk, desk.start([json_tool(desk, PAYMENT)], ("pay", given)), why)


@sync_and_async
@either_way
@pytest.mark.parametrize("name", ["config", "callbacks"])
def test_a_typed_tools_argument_that_langchain_takes_is_refused(desk, name):
    async def pay(amount: int, config: str = "slow", callbacks: str = "none"):
        desk.ran.append(amount)

    result = desk.start([desk.tool(pay)], ("pay", {"amount": 1, name: "fast"}))
    assert_refused(desk, result, f"keeps the name {name!r}")


@pytest.mark.parametrize("kind", ["sqlite"])
@either_way
def test_such_a_name_is_harmless_only_while_its_default_is_the_functions_own(desk):
    async def pay(amount: int, config: str = "slow"):
        desk.ran.append(config)

    dropped = json_tool(desk, of(config={"default": "fast"}))
    assert_refused(desk, desk.start([dropped], ("pay", {})), "keeps the name 'config'")
    desk.start([desk.tool(pay)], ("pay", {"amount": 1}))
    assert desk.waiting()["request"]["action"] == {"amount": 1, "config": "slow"}
    desk.answer()
    assert desk.ran == ["slow"]


@pytest.mark.parametrize(("kind", "way"), [("sqlite", "middleware")])
def test_an_argument_that_the_tool_node_overwrites_is_refused(desk):
    async def pay(runtime: object = None, **given):
        desk.ran.append(given)

    tool = desk.tool(pay, args_schema=of(runtime={"type": "string"}))
    assert_refused(desk, desk.start([tool], ("pay", {"runtime": "java"})), "name 'runtime'")


class Card(BaseModel):
    number: str = "none"
    network: Literal["visa", "amex"] = "visa"


class Bank(BaseModel):
    iban: str = "none"
    instant: bool = False


class Order(BaseModel):
    by: Card | Bank | None = None
    spares: list[Card] = []
    named: dict[str, Bank] = {}
    pair: tuple[Card, Bank] | None = None
    fallback: Card = Card()
    then: "Order | None" = None


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"by": {"iban": "DE89"}},
        {"by": {"number": "4"}, "spares": [{}, {"network": "amex"}]},
        {"named": {"home": {}}, "pair": [{}, {}], "then": {"then": {"by": {"instant": True}}}},
    ],
)
def test_defaults_are_filled_in_as_the_server_would(given):
    expected = Order.model_validate(given).model_dump(mode="json")
    assert completed(Order.model_json_schema(), given) == expected


DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
FAST = {**of(fast={"const": True}), "required": ["fast"]}


@pytest.mark.parametrize(
    ("schema", "given", "expected"),
    [
        ({"allOf": [FEE]}, {}, {"fee": 3}),
        ({"if": FAST, "then": FEE}, {}, {}),
        ({**of(fast={"default": True}), "if": FAST, "then": FEE}, {}, {"fast": True, "fee": 3}),
        ({"dependentSchemas": {"a": FEE}}, {"a": 1}, {"a": 1, "fee": 3}),
        ({"patternProperties": {"^x": FEE}}, {"x": {}, "y": {}}, {"x": {"fee": 3}, "y": {}}),
        ({**DRAFT_7, **of(a={"items": [FEE]})}, {"a": [{}, {}]}, {"a": [{"fee": 3}, {}]}),
        ({**of(a={"$ref": "#/$defs/n"}), "$defs": {"n": {"default": 1}}}, {}, {"a": 1}),
        (of(a={"anyOf": [{"default": 1}, {"type": "null"}]}), {}, {"a": 1}),
        (of(a={**FEE, "default": {}}), {}, {"a": {"fee": 3}}),
        (of(a={"type": "integer", "default": None}, b=True), {}, {}),
        (of(a={"default": 1}), {"a": None}, {"a": None}),
    ],
)
def test_a_default_is_found_wherever_a_schema_can_put_it(schema, given, expected):
    before = repr((schema, given))
    assert completed(schema, given) == expected
    assert repr((schema, given)) == before


@pytest.mark.parametrize(
    ("schema", "given", "why"),
    [
        (Order.model_json_schema(), {"by": {}}, "action.by fits several forms"),
        (of(a={"type": "integer", "default": "all"}), {}, "action.a is not valid"),
        (of(a={"$ref": "#", "default": {}}), {}, "nested too deeply"),
        (of(a={"type": "money"}), {"a": 1}, "cannot be applied"),
    ],
)
def test_a_schema_that_leaves_the_arguments_open_is_refused(schema, given, why):
    with pytest.raises(GateError, match=why):
        completed(schema, given)


@pytest.mark.parametrize("given", [{}, {"a": 1}])
def test_a_reference_is_never_fetched(given, tmp_path):
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    (file := tmp_path / "a.json").write_text("{}")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            for place in (f"http://127.0.0.1:{server.server_port}/a.json", file.as_uri()):
                with pytest.raises(GateError, match="never fetched"):
                    completed(of(a={"$ref": place}), given)
        finally:
            server.shutdown()
    assert asked == []


@either_way
def test_an_injected_argument_that_the_schema_offers_to_the_model_is_signed(desk):
    class Offered(BaseModel):
        amount: int
        account: str = "house"

    async def pay(amount: int, account: Annotated[str, InjectedToolArg] = "house"):
        desk.ran.append(account)

    desk.start([desk.tool(pay, args_schema=Offered)], ("pay", {"amount": 1, "account": "other"}))
    assert desk.waiting()["request"]["action"] == {"amount": 1, "account": "other"}


@pytest.mark.parametrize("way", ["middleware"])
def test_a_field_with_a_name_that_langchain_filters_is_signed(desk):
    class Hooks(BaseModel):
        callbacks: list[str] = Field(default=[], alias="hooks")

    async def pay(**given):
        desk.ran.append(given)

    desk.start([desk.tool(pay, args_schema=Hooks)], ("pay", {"hooks": ["other"]}))
    assert desk.waiting()["request"]["action"] == {"callbacks": ["other"]}


@pytest.mark.parametrize("way", ["decorator"])
@pytest.mark.parametrize("declared", [object, threading.Event])
def test_an_injected_object_that_no_model_can_have_sent_is_left_out(desk, declared):
    class Listed(BaseModel, arbitrary_types_allowed=True):
        amount: int
        client: declared

    async def pay(amount: int, client: Annotated[object, InjectedToolArg]):
        desk.ran.append(amount)

    tool = desk.tool(pay, args_schema=Listed)

    async def node(state):
        await desk.backend.acall(tool, "invoke", {"amount": 1, "client": threading.Event()})

    [payload] = payloads(desk.backend.invoke(desk.backend.chain(State, node), {}))
    assert payload["request"]["action"] == {"amount": 1}
