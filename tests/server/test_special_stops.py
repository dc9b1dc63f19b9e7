"""Stop strings that hold a special token, offline and served."""

import pytest

from jumar import SamplingParams

START, END = "<|im_start|>", "<|im_end|>"  # the second is the end-of-sequence token
SCRIPT = {"grammar": f'start: "a" {START} "b" {START} "c"'}  # which END follows
CASES = [
    # stop, min_tokens, then the text before the match with special tokens written out, and the tokens used
    (START, 0, "a", 2),
    (START, 2, f"a{START}b", 4),
    (f"b{START}c", 0, f"a{START}", 5),
    (f"{START}b{START}", 0, "a", 4),
    (END, 0, f"a{START}b{START}c", 6),
    (f"c{END}", 0, f"a{START}b{START}", 6),
]


def answers(server, offline, **fields):
    """Offline, whole and streamed: the text, the stop reason and the number of tokens."""
    fields |= {"structured_outputs": SCRIPT, "max_tokens": 10}
    own = offline.generate("Hello", SamplingParams(**fields), use_tqdm=False)[0].outputs[0]
    whole = server.complete(return_token_ids=True, **fields).choices[0]
    parts = [chunk.choices[0] for chunk in server.complete(stream=True, return_token_ids=True, **fields)]
    return {
        (own.text, own.stop_reason, len(own.token_ids)),
        (whole.text, whole.stop_reason, len(whole.token_ids)),
        ("".join(p.text for p in parts), parts[-1].stop_reason, sum(len(p.token_ids) for p in parts)),
    }


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("include", [True, False])
@pytest.mark.parametrize(("stop", "min_tokens", "before", "count"), CASES)
def test_they_match(server, offline, stop, min_tokens, before, count, include, skip):
    fields = {"min_tokens": min_tokens, "include_stop_str_in_output": include, "skip_special_tokens": skip}
    text = (before.replace(START, "") if skip else before) + stop * include
    assert answers(server, offline, stop=[stop], **fields) == {(text, stop, count)}


def test_a_hidden_token_neither_shows_nor_affects_other_stop_strings(server, offline):
    assert answers(server, offline, stop=[f"{START}x", "im", "<|"]) == {("abc", None, 6)}
    assert answers(server, offline, stop=[f"{START}x", "bc"]) == {("a", "bc", 5)}
