import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, SecretStr

from langgraph_evidence.runs.redact import describe, settings, stored

VALUE = "0rdinary-looking-credential"
NAMES = [
    "api_key",
    "apiKey",
    "OPENAI_API_KEY",
    "x-api-key",
    "Authorization",
    "extra_headers",
    "authorization_token",
    "aws_secret_access_key",
    "aws_access_key_id",
    "azure_ad_token",
    "credentials",
    "password",
    "auth",
]


@given(st.sampled_from(NAMES), st.lists(st.sampled_from(["extra_body", "properties", 0])))
def test_a_credential_is_denied_at_any_depth(name, path):
    data, hidden = {name: VALUE, "seed": 7}, []
    for step in path[:20]:
        data = [data] if step == 0 else {step: data}
    text = json.dumps(settings(data, hidden))
    assert VALUE not in text
    assert '"seed": 7' in text
    assert hidden == [VALUE]


def test_ordinary_parameters_and_schemas_are_kept():
    schema = {"properties": {"api_key": {"type": "string"}, "headers": {"type": "object"}}}
    kept = {
        "max_tokens": 5,
        "stop": ["END"],
        "logit_bias": {50256: -100},
        "thinking": {"budget_tokens": 9},
        "keywords": "a",
        "author": "b",
        "base_url": "https://example.com/v1?api-version=2",
        "parameters": schema,
    }
    assert settings(kept, []) == kept


def test_objects_are_named_and_never_printed():
    class Client(BaseModel):
        login: str = VALUE

    class Answer(BaseModel):
        city: str

    found = settings({"client": Client(), "x": SecretStr(VALUE), "format": Answer}, [])
    assert found == {
        "client": "[unrecorded: Client]",
        "x": "[secret]",
        "format": Answer.model_json_schema(),
    }


def test_a_key_is_found_by_its_shape_and_in_a_url():
    data = {"a": "sk-" + "x" * 30, "b": f"https://me:{VALUE}@example.com/?v=1&key={VALUE}"}
    assert settings(data, []) == {
        "a": "[secret]",
        "b": "https://[secret]@example.com/?v=1&key=[secret]",
    }


def test_data_that_contains_itself_is_cut_at_once():
    loop = {"seed": 7}
    loop["a"] = loop["b"] = loop
    assert settings(loop, []) == {"seed": 7, "a": "[unrecorded: dict]", "b": "[unrecorded: dict]"}


@pytest.mark.parametrize(
    "text",
    [
        f"bad key sk-proj-{VALUE}",
        f"sent Bearer {VALUE}",
        f"{{'Authorization': 'Basic {VALUE}'}}",
        f'{{"x-api-key": "{VALUE}"}}',
        f"postgres://app:{VALUE}@example.com/db",
        f"https://example.com/?access_token={VALUE}",
        f"password={VALUE}",
    ],
)
def test_an_errors_text_loses_its_credentials(text):
    error = ValueError(f"refused: {text} (try later)")
    for clean in (describe(error), stored(error)):
        assert VALUE not in clean
        assert ("refused" in clean, "(try later)" in clean) == (True, True)


def test_a_key_from_the_environment_is_known(monkeypatch):
    error = ValueError(f"{VALUE} is no good")
    assert stored(error) is error
    monkeypatch.setenv("SOME_API_KEY", VALUE)
    assert describe(error) == "ValueError: [secret] is no good"
