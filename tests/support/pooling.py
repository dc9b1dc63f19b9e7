"""Tiny pooling checkpoints, and what transformers makes of them."""

import json
import random
import shutil
from functools import cache

import torch
from safetensors.torch import load_file, save_file

PAD = 257
_random = random.Random(0)
# Lengths on both sides of a block.
PROMPTS = [[_random.randrange(250) for _ in range(length)] for length in (150, 1, 16, 65, 7, 64)]
QUICK = {"compilation_config": {"cudagraph_capture_sizes": [32]}, "kv_cache_memory_bytes": 2**20}
DENSE = "2_Dense"


def save_as(source, folder, kind, **changes):
    """The body of the model in `source`, saved by transformers' AutoModel`kind`."""
    import transformers

    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(1)
        model = getattr(transformers, f"AutoModel{kind}").from_pretrained(source, **changes)
        for parameter in model.score.parameters() if kind else ():
            parameter.normal_(0, 0.2)
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(source / name, folder)
    return folder


def linear_weights(name, inputs, outputs):
    generator = torch.Generator().manual_seed(outputs)
    shapes = {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}
    return {name: 0.15 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def save_reward_model(source, folder, architecture, scores):
    """Qwen's reward models: two layers with a ReLU between, and an output head that nothing reads."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    head = linear_weights("score.0", 64, 64) | linear_weights("score.2", 64, scores)
    save_file(load_file(source / "model.safetensors") | head, folder / "model.safetensors")
    change_json(folder / "config.json", architectures=[architecture])
    return lambda x: (
        (x @ head["score.0.weight"].T + head["score.0.bias"]).relu() @ head["score.2.weight"].T
        + head["score.2.bias"]
    )


def sentence_files(pooling, *after, **dense):
    """By name, the JSON files in which sentence-transformers describes these modules."""
    folders = {"Transformer": "", "Pooling": "1_Pooling", "Dense": DENSE}
    modules = [
        {
            "idx": i,
            "name": str(i),
            "path": folders.get(kind, "3"),
            "type": f"sentence_transformers.models.{kind}",
        }
        for i, kind in enumerate(("Transformer", "Pooling", *after))
    ]
    settings = {"in_features": 64, "out_features": 24, "bias": True}
    return {
        "modules.json": modules,
        "1_Pooling/config.json": {"word_embedding_dimension": 64, **pooling},
        f"{DENSE}/config.json": settings
        | {"activation_function": "torch.nn.modules.activation.Tanh"}
        | dense,
    }


def save_sentence_model(source, folder):
    """Mean pooling, a Dense layer and Normalize. Returns what they make of the hidden states."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    switches = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}
    write_json(folder, sentence_files(switches, "Dense", "Normalize"))
    dense = linear_weights("linear", 64, 24)
    save_file(dense, folder / DENSE / "model.safetensors")
    return lambda x: unit((x.mean(0) @ dense["linear.weight"].T + dense["linear.bias"]).tanh())


def write_json(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@cache
def _oracle(folder, kind):
    import transformers

    return getattr(transformers, f"AutoModel{kind}").from_pretrained(folder)


@torch.no_grad()
def hidden_states(folder, tokens):
    return _oracle(folder, "")(torch.tensor([tokens])).last_hidden_state[0]


@torch.no_grad()
def scores(folder, tokens, kind="ForSequenceClassification"):
    return _oracle(folder, kind)(torch.tensor([tokens])).logits[0]


def unit(vectors):
    return torch.nn.functional.normalize(vectors, dim=-1)


def pooled(llm, prompts=PROMPTS, *params, **settings):
    return [output.outputs.data for output in llm.encode(prompts, *params, use_tqdm=False, **settings)]


def assert_near(got, expected):
    torch.testing.assert_close(torch.as_tensor(got), expected, atol=5e-5, rtol=0)


def assert_all_near(got, expected):
    for pair in zip(got, expected, strict=True):
        assert_near(*pair)
