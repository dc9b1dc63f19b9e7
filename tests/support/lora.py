"""Adapters that PEFT writes, and PEFT as their oracle."""

import copy
import warnings

import torch

from jumar import LLM, LoRARequest
from tests.support.architectures import PROMPTS, QUICK, SCORED
from tests.support.parity import MEAN_ERROR_IN_FP32, assert_parity, mean_error

LORA = QUICK | {"enable_lora": True}


def save_adapter(folder, base, seed=0, dtype=torch.float32, **settings):
    """Returns its request, and PEFT's model. B is random, and by default every linear layer is changed."""
    from peft import LoraConfig, get_peft_model

    config = {"r": 6, "lora_alpha": 3, "target_modules": "all-linear", "init_lora_weights": False} | settings
    with torch.random.fork_rng(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(seed)
        model = get_peft_model(copy.deepcopy(base), LoraConfig(**config)).eval()
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.data = parameter.data.to(dtype)
        model.save_pretrained(folder, save_embedding_layers=False)
    return LoRARequest(folder.name, seed + 1, folder), model.float()


def linear_layers(base, but=()):
    """For `target_modules`: those of the decoder's layers, less any with these words in their names."""
    return [
        name
        for name, module in base.named_modules()
        if isinstance(module, torch.nn.Linear)
        and ".layers." in name
        and not any(word in name for word in but)
    ]


def beside_the_base(llm, request, prompts=PROMPTS):
    """The prompts' outputs with the adapter, and without it, from one batch."""
    outputs = llm.generate(
        [prompt for prompt in prompts for _ in range(2)],
        SCORED,
        lora_request=[request, None] * len(prompts),
        use_tqdm=False,
    )
    return outputs[::2], outputs[1::2]


def assert_matches_peft(model, base, request, adapted, bound=MEAN_ERROR_IN_FP32, **options):
    with LLM(model, **LORA | options) as llm:
        with_it, without = beside_the_base(llm, request)
        report = llm.graph_report()
    assert (report["mode"], report["verified"], report["steps"]["eager"]) == ("FULL", True, 0)
    assert_parity(adapted, with_it, bound)
    assert_parity(base, without, bound)
    assert mean_error(base, with_it) > max(5 * bound, 0.01), "the adapter changes too little to show anything"


def run_on_device(model, requests, prompts, params, **options):
    """For a simulated device's process."""
    with LLM(model, enable_lora=True, **options) as llm:
        return llm.generate(prompts, params, lora_request=requests, use_tqdm=False), llm.graph_report()
