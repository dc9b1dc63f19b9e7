"""One key learns nothing of what another has sent."""

import pytest

from jumar import SamplingParams
from tests.support.engine import engine_of

KEYS = "first-key", "second-key"


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_keys_share_no_prefix_whatever_their_salts(guarded, path):
    text = f"{path} " * 9
    body = {"messages": [{"role": "user", "content": text}]} if "chat" in path else {"prompt": text}

    def is_cached(key, salt):
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
        reply = guarded.request(path, body | {"max_tokens": 1, "cache_salt": salt}, headers).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    callers = [(key, salt) for key in KEYS for salt in (None, "a", "0:", "1:", "1:a", *KEYS)]
    assert not any(is_cached(*caller) for caller in callers)
    assert all(is_cached(*caller) for caller in callers)


def test_salts_share_no_compiled_grammar(offline):
    inputs = engine_of(offline).inputs
    plain = inputs.encode("a")
    first, second = plain.salted("a"), plain.salted("b")

    def compiled(prompt, **constraint):
        return (
            inputs.check(prompt, SamplingParams(structured_outputs=constraint)).constraint.settled().grammar
        )

    for constraint in ({"regex": "a"}, {"json_object": True}, {"grammar": 'root ::= "a"'}):
        assert len({compiled(prompt, **constraint) for prompt in (plain, first, second, first)}) == 3
    salted = compiled(first, grammar='start: "a"')
    assert compiled(plain, grammar=salted) != salted
