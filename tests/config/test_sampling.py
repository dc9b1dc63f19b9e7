import pickle

import numpy as np
import pytest

from jumar import RequestError, SamplingParams

NAN, INF = float("nan"), float("inf")


def test_defaults_are_vllms():
    params = SamplingParams()
    assert (params.n, params.temperature, params.top_p, params.top_k, params.min_p) == (1, 1.0, 1.0, 0, 0.0)
    assert (params.repetition_penalty, params.presence_penalty, params.frequency_penalty) == (1.0, 0.0, 0.0)
    assert (params.min_tokens, params.max_tokens, params.stop, params.stop_token_ids) == (0, 16, [], [])
    assert params.seed is params.logprobs is params.prompt_logprobs is params.logit_bias is None
    assert params.skip_special_tokens and params.detokenize
    assert not params.ignore_eos and not params.include_stop_str_in_output


@pytest.mark.parametrize(
    ("field", "given", "kept"),
    [
        ("temperature", 0, 0.0),
        ("temperature", 1e-30, 0.01),
        ("temperature", np.float32(0.5), 0.5),
        ("temperature", None, 1.0),
        ("top_k", -1, -1),
        ("top_k", np.int64(5), 5),
        ("max_tokens", None, None),
        ("max_tokens", 100.0, 100),
        ("seed", -1, None),
        ("seed", -7, -7),
        ("ignore_eos", np.True_, True),
        ("stop", "end", ["end"]),
        ("stop", ("a", "b"), ["a", "b"]),
        ("stop_token_ids", np.array([1, 2]), [1, 2]),
        ("logprobs", True, 1),
        ("logprobs", 0, 0),
        ("logit_bias", {"5": -INF, np.int32(6): 250, 7: 1.5}, {5: -100.0, 6: 100.0, 7: 1.5}),
    ],
)
def test_other_spellings_become_plain_values(field, given, kept):
    assert repr(getattr(SamplingParams(**{field: given}), field)) == repr(kept)


@pytest.mark.parametrize(
    ("field", "values"),
    {
        "n": [0, 1.5, "2", True, 16385],
        "temperature": [-0.1, NAN, INF, "1", 10**400],
        "top_p": [0, 1.1, NAN],
        "top_k": [-2, 0.5, NAN, INF],
        "min_p": [-0.1, 1.1],
        "repetition_penalty": [0, INF],
        "presence_penalty": [2.1, NAN],
        "frequency_penalty": [-2.1],
        "seed": [0.5, "1"],
        "stop": ["", [""], [1], b"a", ["a"] * 257, "a" * 1025],
        "stop_token_ids": [5, ["5"], [1.5], "5"],
        "min_tokens": [-1, 17],
        "max_tokens": [0, -1],
        "logprobs": [-2],
        "prompt_logprobs": [-2],
        "logit_bias": [[1], {"x": 1}, {1: NAN}, {1: "2"}],
        "ignore_eos": ["false"],
    }.items(),
)
def test_a_wrong_value_names_its_field(field, values):
    for value in values:
        with pytest.raises(RequestError, match=field) as caught:
            SamplingParams(**{field: value})
        assert caught.value.field == field
        assert len(str(caught.value)) < 200


def test_fields_that_contradict_each_other():
    with pytest.raises(RequestError, match="n must be 1"):
        SamplingParams(n=2, temperature=0)
    with pytest.raises(RequestError, match="detokenize"):
        SamplingParams(stop="a", detokenize=False)
    assert SamplingParams(max_tokens=0, prompt_logprobs=0).max_tokens == 0


def test_copies_are_equal_and_separate():
    params = SamplingParams(stop=["a"], logit_bias={1: 2})
    clone = params.clone()
    assert clone == params == pickle.loads(pickle.dumps(params))
    clone.stop.append("b")
    clone.logit_bias[3] = 4
    assert (params.stop, params.logit_bias) == (["a"], {1: 2})


def test_assigning_to_a_misspelt_field_fails():
    with pytest.raises(AttributeError):
        SamplingParams().max_token = 5
