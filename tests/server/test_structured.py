import re
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from tests.support.server import HELLO


class Pet(BaseModel):
    kind: Literal["cat", "dog"]
    name: str | None = Field(max_length=5)


class Owner(BaseModel):
    age: int = Field(ge=0, le=120)
    pets: list[Pet] = Field(min_length=1, max_length=2)


def test_the_client_parses_a_pydantic_model_whole_and_streamed(server):
    fields = {"model": server.model, "messages": HELLO, "response_format": Owner, "seed": 1, "n": 3}
    owners = [choice.message.parsed for choice in server.client.chat.completions.parse(**fields).choices]
    assert all(isinstance(owner, Owner) for owner in owners) and owners[0] != owners[1]
    with server.client.chat.completions.stream(**fields) as stream:
        assert [choice.message.parsed for choice in stream.get_final_completion().choices] == owners


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": {"type": "json_object"}, "max_tokens": 1}, "{"),
        ({"structured_outputs": {"regex": "[0-9]{3}", "json": None}}, "[0-9]{3}"),
        ({"guided_regex": "[0-9]{3}", "response_format": {"type": "text"}}, "[0-9]{3}"),
        ({"guided_choice": ["yes", "no"], "guided_decoding_backend": "outlines"}, "yes|no"),
        ({"guided_grammar": 'root ::= "a" | "b"'}, "a|b"),
        ({"guided_json": {"const": [1, 2]}, "guided_whitespace_pattern": ""}, r"\[1,2\]"),
        ({"structured_outputs": {"json": {"const": [1]}}, "guided_whitespace_pattern": "_"}, r"\[_?1_?\]"),
        ({"guided_regex": ""}, ""),
        ({"grammar": 'root ::= "a" | "b"'}, "a|b"),
        ({"ebnf": 'root ::= "a" | "b"'}, "a|b"),
        ({"regex": "a/b", "grammar": ""}, "a/b"),
        ({"json_schema": {"const": 12}}, "12"),
        ({"response_format": {"type": "json_object", "schema": {"const": 12}}}, "12"),
        ({"response_format": {"type": "json_object", "value": {"const": 12}}}, "12"),
        ({"response_format": {"type": "json_object", "json_schema": {"schema": {"const": 12}}}}, "12"),
        ({"response_format": {"type": "json_schema", "schema": {"const": 12}}}, "12"),
        ({"response_format": {"type": "json_object", "schema": {}}, "max_tokens": 1}, "{"),
        ({"allowed_token_ids": [65, 66], "bad_words": ["c"], "max_tokens": 9}, "b{9}"),
    ],
)
def test_each_field_binds_both_routes(server, fields, pattern):
    assert re.fullmatch(pattern, server.chat(**fields).choices[0].message.content)
    choices = server.complete(["a", "b"], **fields).choices
    assert [bool(re.fullmatch(pattern, choice.text)) for choice in choices] == [True, True]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}},
            "response_format",
        ),
        ({"response_format": {"type": "text", "schema": {"const": 1}}}, "response_format"),
        ({"response_format": {"type": "json_object", "schema": "a"}}, "response_format"),
        ({"response_format": {"type": "structural_tag", "format": {}}}, "response_format"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_json": ""}, "guided_json"),
        ({"grammar": "root ::= ("}, "grammar"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_json": {"title": "a" * 2**20}}, "guided_json"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
    ],
)
def test_a_bad_constraint_is_a_400_before_any_stream_begins(server, fields, param):
    reply = server.request("/v1/chat/completions", {"messages": HELLO, "stream": True, **fields})
    assert (reply.status, reply.error["param"]) == (400, param)


def test_a_constraint_that_fails_in_mid_answer_is_an_error(server):
    doomed = {"guided_regex": "aaab", "bad_words": ["b"], "n": 2}
    with pytest.raises(openai.BadRequestError, match="after 3 tokens"):
        server.chat(**doomed)
    with pytest.raises(openai.APIError, match="after 3 tokens"):
        list(server.chat(stream=True, **doomed))
    server.wait_until_idle()
    assert server.complete(guided_regex="ok").choices[0].text == "ok"
