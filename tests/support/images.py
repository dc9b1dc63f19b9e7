"""Tiny random vision-language checkpoints, and transformers as their oracle."""

import base64
import io
import json
import shutil
from copy import deepcopy
from statistics import fmean

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from jumar import LLM, SamplingParams
from tests.support.checkpoints import DATA, TINY
from tests.support.parity import MEAN_ERROR_IN_FP32, assert_small
from tests.support.recurrent import DELTA, EXPERTS

MARKER = "<|vision_start|><|image_pad|><|vision_end|>"
SPECIAL = {"<|vision_start|>": 259, "<|vision_end|>": 260, "<|image_pad|>": 261, "<|video_pad|>": 262}
PAD = SPECIAL["<|image_pad|>"]
MAX_PIXELS = 28 * 28 * 64

QWEN3_TOWER = {"depth": 3, "hidden_size": 32, "out_hidden_size": 64, "intermediate_size": 48, "num_heads": 2}
QWEN3_TOWER |= {"num_position_embeddings": 49}
TOWERS = {
    "qwen2_vl": {"depth": 2, "embed_dim": 32, "hidden_size": 64, "mlp_ratio": 2, "num_heads": 2},
    # Two ranks cannot split this MLP.
    "qwen2_5_vl": {"depth": 3, "hidden_size": 32, "out_hidden_size": 64, "intermediate_size": 45}
    | {"num_heads": 2, "window_size": 84, "fullatt_block_indexes": [1]},
    "qwen3_vl": QWEN3_TOWER | {"deepstack_visual_indexes": [0, 2]},
    "qwen3_vl_moe": QWEN3_TOWER | {"deepstack_visual_indexes": [1]},
    "qwen3_5": QWEN3_TOWER,
    "qwen3_5_moe": QWEN3_TOWER,
}
LANGUAGE_MODELS = {
    "qwen3_vl": {"num_hidden_layers": 4, "head_dim": 32},
    # The stack of gates and ups is square, so that only the other's shape tells how it lies.
    "qwen3_vl_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "qwen3_5": DELTA | {"head_dim": 64},
    "qwen3_5_moe": DELTA | EXPERTS | {"head_dim": 64, "num_experts": 4},
}
SECTIONS = {"qwen3_5": [3, 3, 2], "qwen3_5_moe": [3, 3, 2], "qwen3_vl": [7, 5, 4], "qwen3_vl_moe": [4, 2, 2]}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}"
    + MARKER
    + "{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# The placeholder's logit is 0, so it is never among the five likeliest. transformers would take it for an image.
SCORED = SamplingParams(seed=0, top_k=5, max_tokens=8, ignore_eos=True, logprobs=3, prompt_logprobs=3)
ANSWERED = SamplingParams(seed=0, top_k=5, max_tokens=8, ignore_eos=True, logprobs=3)


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(image, format="PNG", **settings):
    image.save(file := io.BytesIO(), format, **settings)
    return file.getvalue()


def data_url(content):
    return "data:image/png;base64," + base64.b64encode(content).decode()


def asking(*urls, text="What is it?"):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def prompt(text, *images, **fields):
    return {"prompt": text.replace("#", MARKER), "multi_modal_data": {"image": list(images)}, **fields}


# Windows cut short on both edges, an image that is scaled down beside one scaled up, and text alone.
PROMPTS = [
    prompt("Look: # and tell.", noise(200, 140)),
    prompt("## Which of these, or #", noise(300, 500, 1), noise(9, 3, 2), noise(60, 90, 3)),
    prompt("No image here."),
]


def save_vl(folder, model_type, dtype=torch.float32, tied=False, **changes):
    from transformers import AutoConfig, AutoModelForImageTextToText, Qwen2VLImageProcessorPil

    text = {key: value for key, value in TINY.items() if key != "head_dim"}
    text |= LANGUAGE_MODELS.get(model_type, {}) | changes
    sections = SECTIONS.get(model_type, [2, 3, 3])
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    config = AutoConfig.for_model(
        model_type,
        text_config=text,
        vision_config=deepcopy(TOWERS[model_type]),
        tie_word_embeddings=tied,
        **{
            f"{name}_token_id": 259 + i
            for i, name in enumerate(["vision_start", "vision_end", "image", "video"])
        },
    )
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(config)
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1:
                parameter.normal_(0, 1.2 * parameter[(0, 0) if ".experts." in name else 0].numel() ** -0.5)
            elif name.endswith("A_log"):  # so that a delta rule's heads remember an image
                parameter.copy_(torch.linspace(-6, -1, len(parameter)))
            else:  # a norm that multiplies by 1 + w starts at zero
                parameter.normal_(int(name.endswith("weight") and parameter.any()), 0.3)
        model.lm_head.weight[[PAD, PAD + 1]] = 0
    model.to(dtype).save_pretrained(folder)
    patch = config.vision_config.patch_size
    size = {"shortest_edge": 56 * 56, "longest_edge": MAX_PIXELS}
    Qwen2VLImageProcessorPil(size=size, image_mean=[0.4, 0.5, 0.6], patch_size=patch).save_pretrained(folder)

    tokenizer = json.loads((DATA / "tiny-qwen3-moe" / "tokenizer.json").read_text())
    like = tokenizer["added_tokens"][-1]
    tokenizer["added_tokens"] += [like | {"id": token, "content": text} for text, token in SPECIAL.items()]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    # As on the hub, the tokenizer's own template knows no images.
    settings = json.loads((DATA / "tiny-qwen3-moe" / "tokenizer_config.json").read_text())
    added = settings["added_tokens_decoder"]
    added |= {str(token): added["258"] | {"content": text} for text, token in SPECIAL.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return folder


def generate(folder, prompts=PROMPTS, params=SCORED, **options):
    with LLM(folder, **options) as llm:
        outputs = llm.generate(prompts, params, use_tqdm=False)
        report = llm.graph_report()
    assert (report["verified"], report["fallbacks"], report["steps"]["eager"]) == (True, [], 0)
    return outputs


def copy_with(folder, target, config=None, tensors=None):
    shutil.copytree(folder, target, dirs_exist_ok=True)
    if config:
        (target / "config.json").write_text(
            json.dumps(config(json.loads((folder / "config.json").read_text())))
        )
    if tensors:
        save_file(tensors(load_file(folder / "model.safetensors")), target / "model.safetensors")
    return target


class Oracle:
    def __init__(self, folder, dtype=torch.float32, **overrides):
        from transformers import AutoModelForImageTextToText, AutoTokenizer, Qwen2VLImageProcessorPil

        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype, **overrides)
        self.processor = Qwen2VLImageProcessorPil.from_pretrained(folder)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def inputs(self, given, answer=(), **settings):
        images, text, features = given["multi_modal_data"]["image"], given["prompt"], {}
        if images:
            features = dict(self.processor(images, return_tensors="pt", **settings))
            first, *rest = text.split("<|image_pad|>")
            counts = (features["image_grid_thw"].prod(-1) // 4).tolist()
            text = first + "".join("<|image_pad|>" * n + part for n, part in zip(counts, rest, strict=True))
        ids = torch.tensor([self.tokenizer.encode(text) + list(answer)])
        return features | {"input_ids": ids, "mm_token_type_ids": (ids == PAD).int()}

    @torch.no_grad()
    def logprobs(self, given, answer, **settings):
        inputs = self.inputs(given, answer, **settings)
        self.model.model.rope_deltas = None
        return inputs["input_ids"][0].tolist(), self.model(**inputs).logits[0, :-1].double().log_softmax(-1)

    def errors(self, prompts, outputs, **settings):
        """A list of logprob errors for each answer, and for each prompt that was scored."""
        groups = []
        for given, output in zip(prompts, outputs, strict=True):
            for answer in output.outputs:
                tokens, expected = self.logprobs(given, answer.token_ids, **settings)
                assert output.prompt_token_ids + answer.token_ids == tokens
                known = len(output.prompt_token_ids) - 1
                for rows, tables in (
                    (expected, (output.prompt_logprobs or [])[1:]),
                    (expected[known:], answer.logprobs),
                ):
                    errors = [
                        abs(entry.logprob - row[token].item())
                        for row, table in zip(rows, tables, strict=False)
                        for token, entry in table.items()
                    ]
                    groups += [errors] if errors else []
        return groups

    def mean_error(self, prompts, outputs):
        """The worst group's."""
        return max(map(fmean, self.errors(prompts, outputs)))

    def assert_parity(self, prompts, outputs, bound=MEAN_ERROR_IN_FP32, **settings):
        groups = self.errors(prompts, outputs, **settings)
        print(f"mean logprob error {max(map(fmean, groups)):.2g}")
        for errors in groups:
            assert_small(errors, bound)
