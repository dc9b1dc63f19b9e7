"""torch's own operators: what the stand-in's table refuses, and that no feature of the back end meets it."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from jumar import SamplingParams
from jumar.config.structured import StructuredOutputsParams
from jumar.ops import sampling
from jumar.ops.backend import find_backend
from jumar.ops.dispatch import DispatchMode
from jumar.ops.group import Group
from jumar.ops.operators import Operators
from jumar.ops.types import SamplingInputs
from jumar.worker.masks import LATE
from jumar.worker.sampler import Sampler
from tests.support import images, recurrent
from tests.support.ascend import DTYPES, FromHost, assert_served_by, graphs, run_engine
from tests.support.checkpoints import save_tiny
from tests.support.counting import CASES, W8A8
from tests.support.speculation import whimsical_drafts

CHIPS = ["a2", "310p"]
REFERENCE = Operators(torch.device("cpu"))

# A call on floats x [4, 4] and int32 n [4], and the objection of an A2 and of a 310P.
CALLS = {
    "absent": (lambda x, n: x.nan_to_num(), None, "absent"),
    "absent, in place": (lambda x, n: n.index_fill_(0, n.long(), 1), None, "absent"),
    "unlisted": (lambda x, n: x.erfinv(), "not listed", "not listed"),
    "a shift": (lambda x, n: n >> 1, "AI Core", "AI Core"),
    "a shift that broadcasts": (lambda x, n: n[:, None] >> n, "shape", "shape"),
    "a dtype": (lambda x, n: n.long() ^ n, None, "AI Core"),
    "a composite": (lambda x, n: F.pad(n.long(), [0, 1]), "AI Core", "AI Core"),
    "a cast": (lambda x, n: x.long(), None, "casts f32 to i64"),
    "an operand's cast": (lambda x, n: x * n.long(), None, "casts i64 to f32"),
    "a shape": (lambda x, n: x[:2].scatter_add(1, n[:2, None].long(), x[:2]), None, "control CPU"),
}


def _objections():
    x, n, found = torch.ones(4, 4).npu(), torch.zeros(4, dtype=torch.int32).npu(), {}
    for name, (call, *_) in CALLS.items():
        try:
            call(x, n)
        except AssertionError as error:
            found[name] = str(error)
    return found


@pytest.mark.parametrize("chip", CHIPS)
def test_the_table_refuses_what_the_chip_does(npu_host, chip):
    expected = {name: words for name, (_, *both) in CALLS.items() if (words := both[chip == "310p"])}
    found = npu_host.call(_objections, npu={"chip": chip})
    assert found.keys() == expected.keys()
    assert all(words in found[name] for name, words in expected.items()), found


def test_an_operand_from_the_host_is_refused_only_under_capture(npu_host):
    def body():
        x, least = torch.ones(4).npu(), torch.tensor(2.0)
        assert torch.maximum(x, least).tolist() == [2] * 4
        with pytest.raises(AssertionError, match="unsafe"), torch.npu.graph(torch.npu.NPUGraph()):
            torch.maximum(x, least)

    npu_host.call(body)


class RefuseOverflow(DispatchMode):
    def dispatch(self, op, args, kwargs):
        result = op(*args, **kwargs)
        if op in (torch.ops.aten.mul.Tensor, torch.ops.aten.add.Tensor) and result.dtype == torch.int32:
            assert torch.equal(result.long(), op(args[0].long(), args[1]))
        return result


def test_the_noise_is_the_references_and_nothing_overflows():
    from jumar.backends.ascend.sampling import exponential_noise

    edges = torch.tensor([0, -1, 2**31 - 1, -(2**31), 0xFFFF, -70000])
    keys = torch.randint(-(2**31), 2**31, (8, 2), generator=torch.Generator().manual_seed(0))
    keys = torch.cat([keys, torch.stack([edges, edges.flip(0)], 1)]).int()
    with RefuseOverflow():
        noise = exponential_noise(keys, 151_936)
    assert torch.equal(noise, sampling.exponential_noise(keys, 151_936))


def _sample_and_score(dtype):
    torch.manual_seed(0)
    ops, logits = FromHost(dtype), (3 * torch.randn(8, 151_936)).to(dtype)
    ways = torch.tensor([(0, 0, 1, 0), (1, 0, 1, 0), (2, 50, 0.9, 0), (1.5, 0, 1, 0.01)] * 2).T
    inputs = SamplingInputs(ways[0], ways[1].int(), *ways[2:], torch.randint(-(2**31), 2**31, (8, 2)).int())
    tokens = REFERENCE.sample(logits, inputs)
    assert torch.equal(ops.sample(logits, inputs), tokens)
    for found, expected in zip(*(each.score(logits, tokens, 300) for each in (ops, REFERENCE)), strict=True):
        assert torch.equal(found.to(expected.dtype), expected)


@pytest.mark.parametrize("chip", CHIPS)
def test_sampling_and_scores_at_a_real_vocabulary(npu_host, chip):
    """Some operators leave the AI Core only for long rows."""
    npu_host.call(_sample_and_score, DTYPES[chip], npu={"chip": chip})


def test_a_310p_marks_late_masks(npu_host):
    def body():
        backend, tokens = find_backend()(), torch.arange(3).int().npu()
        sampler = Sampler(backend.operators(torch.float16), backend.transfers(), None, Group())
        sampler.settle(SimpleNamespace(tokens=tokens), [1])
        return tokens.tolist()

    assert npu_host.call(body, npu={"chip": "310p"}) == [0, LATE, 2]


@pytest.mark.parametrize(
    ("chip", "ranks"),
    [("310p", 1), *(pytest.param(chip, 2, marks=pytest.mark.heavy) for chip in CHIPS)],
)
def test_requests_that_sample_penalize_and_mask(npu_host, chip, ranks):
    """The model counts, so it is sure of each token unless something stops it."""
    prompt, text = CASES[0]["prompt_token_ids"], CASES[0]["text"][:6]
    letters = StructuredOutputsParams(regex="[a-c]{6}")
    params = [
        SamplingParams(max_tokens=6, temperature=0.1, top_p=0.9, seed=0, logprobs=2),
        SamplingParams(max_tokens=6, temperature=50, seed=0, ignore_eos=True),
        SamplingParams(max_tokens=6, temperature=0, repetition_penalty=1e6, min_tokens=6),
        SamplingParams(max_tokens=6, temperature=1, seed=0, structured_outputs=letters),
    ]
    options = {"tensor_parallel_size": ranks, **graphs(sizes=(4, 64))}
    outcome = npu_host.call(run_engine, W8A8, [prompt] * 4, params, npu={"chip": chip}, **options)
    assert_served_by(outcome.report, "FULL_AND_PIECEWISE")
    cool, hot, penalized, masked = (output.outputs[0] for output in outcome.outputs)
    assert cool.text == text != hot.text
    assert len(set(penalized.token_ids) - set(prompt)) == 6
    assert len(masked.text) == 6 and set(masked.text) <= set("abc")


def _speculate(folder, **config):
    ways = {"presence_penalty": 1, "bad_words": ["ab"], "logit_bias": {5: 2}, "prompt_logprobs": 2}
    params = SamplingParams(seed=0, max_tokens=8, min_tokens=8, **ways)
    options = graphs(sizes=(4, 64)) | {"speculative_config": config | {"num_speculative_tokens": 3}}
    with whimsical_drafts():
        return run_engine(folder, [[7], [8, 9] * 10], params, **options)


@pytest.mark.heavy
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("method", ["draft_model", "mtp"])
def test_drafts_beside_penalties(npu_host, tmp_path, chip, method):
    save = recurrent.save_with_head if method == "mtp" else save_tiny
    save(tmp_path, dtype=torch.bfloat16, head_dim=128)
    model = None if method == "mtp" else str(tmp_path)
    outcome = npu_host.call(_speculate, tmp_path, npu={"chip": chip}, method=method, model=model)
    assert outcome.report["draft"]["steps"]["replayed"] and not outcome.report["fallbacks"]
    assert [len(output.outputs[0].token_ids) for output in outcome.outputs] == [8, 8]


@pytest.mark.heavy
@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl"])
def test_a_vision_tower_on_a_310p(npu_host, tmp_path, model_type):
    images.save_vl(tmp_path, model_type, torch.bfloat16)
    outcome = npu_host.call(run_engine, tmp_path, images.PROMPTS[:2], images.SCORED, npu={"chip": "310p"})
    assert_served_by(outcome.report, outcome.report["mode"])
    assert [output.outputs[0].finish_reason for output in outcome.outputs] == ["length"] * 2
