"""Tiny checkpoints of architectures that Jumar has no class for, and an engine that starts quickly on them."""

import random

from jumar import LLM, SamplingParams
from tests.support.checkpoints import save_tiny

EXPERTS = {"num_experts": 4, "num_local_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2}
EXPERTS |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32, "n_group": 1, "topk_group": 1}
WINDOWS = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
LATENT |= {"v_head_dim": 12, "head_dim": None, "num_key_value_heads": 4}

# One token, and prompts that cross blocks, windows and steps.
PROMPTS = [random.Random(length).choices(range(256), k=length) for length in (1, 37, 90)]
SCORED = SamplingParams(seed=0, max_tokens=6, ignore_eos=True, logprobs=3, prompt_logprobs=3)
QUICK = {"max_num_batched_tokens": 48, "compilation_config": {"cudagraph_capture_sizes": [48]}}


def save(folder, model_type, **changes):
    return save_tiny(folder, model_type, **{"pad_token_id": 257} | changes)


def run(model, prompts=PROMPTS, **options):
    with LLM(model, **QUICK | options) as llm:
        return llm.generate(prompts, SCORED, use_tqdm=False), llm.graph_report()
