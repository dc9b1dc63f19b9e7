"""Models and checks that the tests of tensor, expert and pipeline parallelism share."""


def on(ranks, whole_experts=False):
    return {"tensor_parallel_size": ranks, "enable_expert_parallel": whole_experts}


QWEN = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 28, "num_hidden_layers": 4}
MULTIPLIERS = {"embedding_multiplier": 12, "residual_multiplier": 0.22, "attention_multiplier": 0.1}
GRANITE_TINY = MULTIPLIERS | {"logits_scaling": 0.6, "num_local_experts": 6, "num_experts_per_tok": 2}


def assert_all_replayed(report):
    assert (report["mode"], report["verified"], report["steps"]["eager"]) == ("FULL", True, 0)
    assert report["hazards"] == report["fallbacks"] == []
