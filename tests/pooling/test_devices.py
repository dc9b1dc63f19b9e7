"""Pooling on the simulated accelerator, and over several ranks."""

import pytest
import torch

from jumar import LLM
from jumar.worker.model_runner import ModelRunner
from tests.support.ascend import SMALL, graphs
from tests.support.checkpoints import DATA, save_tiny
from tests.support.pooling import (
    PROMPTS,
    QUICK,
    assert_all_near,
    hidden_states,
    pooled,
    save_sentence_model,
    scores,
)
from tests.support.sim import device

SHORT = [PROMPTS[2] + PROMPTS[4], PROMPTS[1], PROMPTS[4]]
ON_SIM = {
    "skip_tokenizer_init": True,
    "dtype": "float32",
    "compilation_config": {"cudagraph_capture_sizes": [8]},
}


def test_steps_overlap_and_nothing_waits_for_the_device(device_process, sentence_model, backbone):
    folder, modules = sentence_model

    def body():
        idle, run, driver = [], ModelRunner.run, device.driver
        with LLM(folder, max_num_batched_tokens=8, **ON_SIM) as llm, pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                ModelRunner, "run", lambda *given, **named: idle.append(driver.idle) or run(*given, **named)
            )
            patch.setattr(driver, "synchronize", lambda *cause: 1 / 0)
            return [values.tolist() for values in pooled(llm, SHORT)], idle, llm.graph_report()

    got, idle, report = device_process.call(body, device={"asynchronous": True, "queues_operators": True})
    assert_all_near(got, [modules(hidden_states(backbone, prompt)) for prompt in SHORT])
    assert len(idle) == 4 and not any(idle[1:])
    assert report["verified"] and report["steps"] == {"replayed": 4, "eager": 0}


def test_values_per_token_outlive_the_graphs_buffers_where_memory_is_measured(device_process, tiny_model):
    def body():
        from tests.support.sim.backend import SimBackend

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(SimBackend, "measures_memory", True)
            with LLM(tiny_model, task="reward", max_num_batched_tokens=8, **ON_SIM) as llm:
                return [values.tolist() for values in pooled(llm, SHORT)]

    got = device_process.call(body, device={"asynchronous": True, "attention": "decode"})
    assert_all_near(got, [hidden_states(tiny_model, prompt) for prompt in SHORT])


@pytest.mark.heavy
@pytest.mark.parametrize(("chip", "dtype"), [("a2", torch.bfloat16), ("310p", torch.float16)])
def test_in_16_bits_on_the_stand_in_for_an_npu(npu_host, tmp_path, chip, dtype):
    """Held to twice the mean error of transformers in the same type."""
    from transformers import AutoModel

    body = save_tiny(tmp_path / "body", dtype=torch.bfloat16, head_dim=128)
    modules = save_sentence_model(body, tmp_path / "sentence")

    def run():
        with LLM(tmp_path / "sentence", **SMALL, **graphs()) as llm:
            return [values.tolist() for values in pooled(llm)], llm.graph_report()

    got, report = npu_host.call(run, npu={"chip": chip})
    with torch.no_grad():
        exact, narrow = (
            torch.stack([modules(model(torch.tensor([p])).last_hidden_state[0].float()) for p in PROMPTS])
            for model in (AutoModel.from_pretrained(body, dtype=own) for own in (torch.float32, dtype))
        )
    assert (torch.tensor(got) - exact).abs().mean() < 2 * (narrow - exact).abs().mean()
    assert report["verified"] and report["steps"]["replayed"]


def test_two_ranks(classifier, forked_ranks):
    with LLM(classifier, tensor_parallel_size=2, max_num_batched_tokens=32, **QUICK) as llm:
        assert_all_near(pooled(llm), [scores(classifier, prompt).softmax(-1) for prompt in PROMPTS])
        assert llm.graph_report()["steps"]["eager"] == 0


@pytest.mark.heavy
def test_two_ranks_with_experts_in_w8a8_agree_with_one(forked_ranks):
    def embeddings(**options):
        with LLM(DATA / "tiny-qwen3-moe-w8a8", task="embed", **options) as llm:
            return torch.stack(pooled(llm))

    split = embeddings(tensor_parallel_size=2, enable_expert_parallel=True)
    assert (split * embeddings()).sum(-1).min() > 0.999
