"""Writes the checkpoints in this folder with llm-compressor, and the logprobs that its own reader gives.

llm-compressor pins transformers, so run this in an environment of its own, from the repository's root:

    python -m tests.data.llm-compressor.make

The committed files come from llmcompressor 0.15.0 and compressed-tensors 0.20.1.
"""

import json
import shutil
import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.checkpoints import save_tiny

INT8 = {"num_bits": 8, "type": "int"}


def static(weights, symmetric_inputs):
    inputs = INT8 | {"strategy": "tensor", "dynamic": False, "symmetric": symmetric_inputs}
    group = {"targets": ["Linear"], "weights": INT8 | {"strategy": weights}, "input_activations": inputs}
    return {"config_groups": {"group_0": group}, "ignore": ["lm_head"]}


MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "mlp_only_layers": [0]}
RECIPES = {
    "dynamic": (
        "qwen3_moe",
        MOE,
        {"scheme": "W8A8", "targets": "Linear", "ignore": ["lm_head", "re:.*gate$"]},
    ),
    "static": ("qwen2", {}, static("channel", symmetric_inputs=False)),
    "static-by-tensor": ("llama", {"attention_bias": True}, static("tensor", symmetric_inputs=True)),
}


def make(folder, model_type, changes, recipe):
    shape = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 8, "tie_word_embeddings": True}
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as source:
        save_tiny(source, model_type, **shape, **changes)
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        samples = Dataset.from_dict({"input_ids": torch.randint(256, (8, 32)).tolist()})
        oneshot(
            model=model,
            processor=AutoTokenizer.from_pretrained(source),
            recipe=QuantizationModifier(**recipe),
            dataset=samples,
            num_calibration_samples=len(samples),
        )
        model.save_pretrained(Path(source, "out"), save_compressed=True)
        folder.mkdir(exist_ok=True)
        for name in ("config.json", "model.safetensors"):
            shutil.copy(Path(source, "out", name), folder)

    # The model in memory now rounds its weights and inputs with compressed-tensors' own code.
    with torch.no_grad(), (folder / "expected.jsonl").open("w") as file:
        for prompt in torch.randperm(256)[:32, None].tolist() + torch.randint(256, (16, 5)).tolist():
            best = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).topk(3)
            logprobs = {int(token): round(float(value), 6) for value, token in zip(*best, strict=True)}
            print(json.dumps({"prompt_token_ids": prompt, "logprobs": logprobs}), file=file)


if __name__ == "__main__":
    for name, arguments in RECIPES.items():
        make(Path(__file__).parent / name, *arguments)
