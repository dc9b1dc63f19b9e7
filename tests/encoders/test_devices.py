"""Encoders on the simulated accelerator, on the stand-in for an NPU, and through interpreted Triton kernels."""

import pytest
import torch

from jumar import LLM
from jumar.backends.cpu.backend import CpuBackend
from tests.support.ascend import graphs
from tests.support.encoders import pair_logits, save_encoder, without_padding
from tests.support.pooling import PROMPTS, assert_all_near, assert_near, hidden_states, pooled

TOKENS = without_padding(PROMPTS[1:])


def test_pairs_on_an_asynchronous_device(device_process, cross_encoder):
    documents = ["the jumar grips the rope.", "rope", "jumars " * 9] * 2

    def body():
        sizes = {"max_num_batched_tokens": 64, "compilation_config": {"cudagraph_capture_sizes": [64]}}
        with LLM(cross_encoder, dtype="float32", **sizes) as llm:
            return [
                own.outputs.score for own in llm.score("what?", documents, use_tqdm=False)
            ], llm.graph_report()

    got, report = device_process.call(body, device={"asynchronous": True, "queues_operators": True})
    assert_near(got, pair_logits(cross_encoder, "what?", documents).sigmoid())
    assert report["verified"] and report["steps"]["eager"] == 0


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["bert", "mpnet", "modernbert"])
@pytest.mark.parametrize(("chip", "dtype"), [("a2", torch.bfloat16), ("310p", torch.float16)])
def test_in_16_bits_on_the_stand_in_for_an_npu(npu_host, tmp_path, kind, chip, dtype):
    """Held to twice the mean error of transformers in the same type."""
    from transformers import AutoModel

    save_encoder(tmp_path, kind)

    def run():
        pooling = {"pooling_type": "MEAN", "normalize": False}
        options = {
            "dtype": str(dtype).removeprefix("torch."),
            "max_num_batched_tokens": 128,
            "num_gpu_blocks_override": 12,
        }
        with LLM(tmp_path, pooler_config=pooling, **options, **graphs(sizes=[128])) as llm:
            return [values.tolist() for values in pooled(llm, TOKENS)], llm.graph_report()

    got, report = npu_host.call(run, npu={"chip": chip})
    with torch.no_grad():
        exact, narrow = (
            torch.stack([model(torch.tensor([p])).last_hidden_state[0].mean(0).float() for p in TOKENS])
            for model in (AutoModel.from_pretrained(tmp_path, dtype=own) for own in (torch.float32, dtype))
        )
    assert (torch.tensor(got) - exact).abs().mean() < 2 * (narrow - exact).abs().mean()
    assert report["verified"]


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["bert", "mpnet", "nomic_bert", "modernbert"])
def test_among_the_triton_kernels(tmp_path, kind, monkeypatch):
    pytest.importorskip("triton")
    from tests.support.triton_interpreter import interpreted_operators

    monkeypatch.setattr(CpuBackend, "operators", lambda self, dtype: interpreted_operators(dtype))
    with LLM(save_encoder(tmp_path, kind), task="reward", enforce_eager=True) as llm:
        assert_all_near(pooled(llm, TOKENS), [hidden_states(tmp_path, prompt) for prompt in TOKENS])
