"""Speculation on the simulated accelerator, where steps overlap and graphs can fail."""

from dataclasses import replace

import pytest
import torch

import jumar
from jumar import LLM
from jumar.models.llama import LlamaForCausalLM
from tests.support import ascend
from tests.support.checkpoints import save_tiny
from tests.support.engine import core_of
from tests.support.speculation import EDITED, PLAIN, answers, draft_model, ngram, stats, whimsical_drafts

SMALL = {"compilation_config": {"cudagraph_capture_sizes": [8]}, "dtype": "float32"}
CRAMPED = {"block_size": 4, "num_gpu_blocks_override": 19, "max_num_batched_tokens": 24}


def tokens(llm, settings):
    params = [replace(own, max_tokens=min(own.max_tokens, 14)) for own in settings]
    return [[choice.token_ids for choice in choices] for _, choices in answers(llm, params)]


@pytest.mark.parametrize("proposer", [pytest.param("ngram", marks=pytest.mark.heavy), "twin"])
def test_overlapped_steps(device_process, tiny_model, proposer):
    config, settings = (ngram(), EDITED) if proposer == "ngram" else (draft_model(tiny_model), PLAIN)

    def body():
        with whimsical_drafts(), LLM(tiny_model, speculative_config=config, **SMALL, **CRAMPED) as llm:
            core, depths = core_of(llm), set()
            collect = core.executor.collect
            core.executor.collect = lambda: depths.add(len(core.in_flight)) or collect()
            return tokens(llm, settings), stats(llm), depths

    outcome, seen, depths = device_process.call(body, device={"asynchronous": True, "queues_operators": True})
    with LLM(tiny_model, device="cpu", **SMALL) as llm:
        assert outcome == tokens(llm, settings)
    assert depths == {0, 1} and seen.preemptions and sum(seen.drafts.accepted) > 10
    assert (sum(seen.drafts.accepted) == seen.drafts.tokens) == (proposer == "twin")


class Peek(torch.nn.Module):
    def forward(self, hidden):
        return hidden * (hidden.numel() > hidden.isinf().sum().item())


class Peeking(LlamaForCausalLM):
    def __init__(self, config, context):
        super().__init__(config, context)
        self.peek = Peek()

    def forward(self, embeddings, batch):
        return self.peek(super().forward(embeddings, batch))


def test_a_hazard_in_the_draft_model_becomes_an_eager_piece(device_process, tiny_model, tmp_path):
    draft = save_tiny(tmp_path, "llama")
    (draft / "config.json").write_text(
        (draft / "config.json").read_text().replace("LlamaForCausalLM", "Peeking")
    )

    def body():
        jumar.ModelRegistry.register_model("Peeking", Peeking)
        with LLM(tiny_model, speculative_config=draft_model(draft), **SMALL) as llm:
            return llm.graph_report()

    report = device_process.call(body)
    assert report["pieces"] == ["draft.peek"] and not report["fallbacks"]
    assert report["verified"] and report["draft"]["verified"]


@pytest.mark.heavy
@pytest.mark.parametrize("mode", ["FULL_AND_PIECEWISE", "FULL_DECODE_ONLY"])
def test_a_draft_model_on_the_stand_in_for_an_npu(npu_host, tmp_path, mode):
    model = save_tiny(tmp_path, dtype=torch.bfloat16, head_dim=128)

    def body():
        options = ascend.SMALL | ascend.graphs(mode, (4, 16)) | {"speculative_config": draft_model(model)}
        with whimsical_drafts(), LLM(model, **options) as llm:
            llm.generate([[7], [8] * 120], replace(PLAIN[0], max_tokens=20), use_tqdm=False)
            return stats(llm).drafts, llm.graph_report()

    drafts, report = npu_host.call(body)
    assert sum(drafts.accepted) > 0.7 * drafts.tokens > 10  # the two round differently in 16 bits
    assert (report["mode"], report["draft"]["mode"], report["draft"]["verified"]) == (mode, mode, True)
    assert report["draft"]["steps"]["replayed"]
