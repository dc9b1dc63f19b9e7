"""ModelSlim checkpoints of tiny models, each with an oracle: transformers, computing by the format's formulas.

Nothing here uses Jumar.
"""

import json
import shutil
from dataclasses import dataclass

import torch
from safetensors.torch import save_file
from torch import nn

from tests.support.checkpoints import save_tiny

INPUT_SCALE, INPUT_OFFSET = 1 / 32, -7.0


@dataclass(frozen=True)
class Writer:
    description: str
    weights: str
    scales: torch.dtype
    keeps_weight_scale: bool
    """Also in static layers, which do not need it."""
    packs_deq_scale: bool
    norm_modules: bool = False


WRITERS = {
    "v1": Writer("quant_model_description.json", "quant_model_weights", torch.float32, False, False),
    "v1 fp16": Writer("quant_model_description.json", "quant_model_weights", torch.float32, False, True),
    "v0": Writer("quant_model_description.json", "quant_model_weight_w8a8", torch.bfloat16, True, False),
    "older": Writer(
        "quant_model_description_w8a8.json", "quant_model_weight", torch.float16, True, True, True
    ),
}


class Int8Linear(nn.Module):
    def __init__(self, linear, tag, writer, group_size=None):
        super().__init__()
        self.tag, self.slices = tag, 1
        self.bias = None if linear.bias is None else linear.bias.data
        groups = linear.weight.data.unflatten(
            1, (-1, group_size if tag == "W8A16" and group_size else linear.in_features)
        )
        scale = (groups.abs().amax(-1) / 127.5).to(writer.scales)
        offset = torch.randint_like(scale, -9, 9) if tag == "W8A16" else torch.zeros_like(scale)
        levels = (groups / scale[..., None] + offset[..., None]).round().clamp(-128, 127).flatten(1)
        self.stored = {"weight": levels.to(torch.int8)}
        if tag != "W8A8" or writer.keeps_weight_scale:
            self.stored |= {"weight_scale": scale, "weight_offset": offset}
        if tag in ("W8A8", "W8A8_MIX"):
            self.deq_scale = INPUT_SCALE * scale.float().flatten()
            folded = (0 if self.bias is None else self.bias / self.deq_scale) - INPUT_OFFSET * levels.sum(1)
            # An int64 holds the float's bits, and the NPU's own form of it also sets bit 46.
            packed = self.deq_scale.view(torch.int32).long() | (1 << 46) * writer.keeps_weight_scale
            self.stored |= {
                "input_scale": torch.tensor([INPUT_SCALE], dtype=writer.scales),
                "input_offset": torch.tensor([INPUT_OFFSET], dtype=writer.scales),
                "deq_scale": packed if writer.packs_deq_scale else self.deq_scale,
                "quant_bias": folded.round().int(),
            }

    def forward(self, x):
        stored, weight = self.stored, self.stored["weight"].long()
        if self.tag == "W8A8":
            levels = (x / INPUT_SCALE + INPUT_OFFSET).round().clamp(-128, 127).long()
            return (levels @ weight.T + stored["quant_bias"]) * self.deq_scale
        scale, offset = stored["weight_scale"].float(), stored["weight_offset"].float()
        if self.tag == "W8A16":
            groups = weight.unflatten(1, (scale.shape[1], -1))
            y = x @ ((groups - offset[..., None]) * scale[..., None]).flatten(1).T
        else:
            y = 0
            for part, columns in zip(x.chunk(self.slices, -1), weight.chunk(self.slices, -1), strict=True):
                step = part.abs().amax(-1, keepdim=True) / 127
                y = y + ((part / step).round().long() @ columns.T) * step * scale.flatten()
        return y if self.bias is None else y + self.bias


class SeparateExperts(nn.ModuleList):
    """transformers stacks a layer's experts; ModelSlim quantizes each by itself."""

    def __init__(self, stacked):
        super().__init__()
        for gate_up, down in zip(stacked.gate_up_proj, stacked.down_proj, strict=True):
            weights = dict(zip(("gate_proj", "up_proj", "down_proj"), (*gate_up.chunk(2), down), strict=True))
            self.append(
                nn.ModuleDict({name: nn.Linear(*w.T.shape, bias=False) for name, w in weights.items()})
            )
            for name, weight in weights.items():
                self[-1][name].weight.data = weight.clone()

    def forward(self, x, chosen, weights):
        return sum(
            each.down_proj(nn.functional.silu(each.gate_proj(x)) * each.up_proj(x))
            * (weights * (chosen == index)).sum(-1, keepdim=True)
            for index, each in enumerate(self)
        )


def share_among(oracle, ranks, whole_experts=False):
    """Each rank of a dynamic layer that is split by columns finds the step of its own slice."""
    for name, module in oracle.named_modules():
        if name.endswith(("o_proj", "down_proj")):
            module.slices = 1 if whole_experts and ".experts." in name else ranks


@torch.no_grad()
def save_modelslim(folder, model_type, writer, tags, group_size=None, edit=None, **changes):
    """Returns the oracle. A layer's tag is that of the first key of `tags` in its name; by default, FLOAT.

    `edit` may change the tensors and the description before they are written.
    """
    from transformers import AutoModelForCausalLM

    source, writer = save_tiny(folder / "float", model_type, **changes), WRITERS[writer]
    model = AutoModelForCausalLM.from_pretrained(source)
    for name, module in list(model.named_modules()):
        if name.endswith(".experts"):
            model.set_submodule(name, SeparateExperts(module))
    tensors = dict(model.state_dict())
    description = {"version": "1.0.0", "model_quant_type": "W8A8", "kv_cache_type": None, "metadata": {}}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for name, module in list(model.named_modules()):
            tag = next((tag for key, tag in tags.items() if key in name), "FLOAT")
            if isinstance(module, nn.Linear) and tag != "FLOAT":
                model.set_submodule(name, quantized := Int8Linear(module, tag, writer, group_size))
                tensors |= {f"{name}.{suffix}": values for suffix, values in quantized.stored.items()}
                description |= {f"{name}.{suffix}": tag for suffix in quantized.stored}
            elif name.endswith("norm"):
                tensors |= _smooth(name, module, writer, tags)
    description |= {name: "FLOAT" for name in tensors if name not in description}
    if edit:
        edit(tensors, description)
    save_file(
        {name: values.clone() for name, values in tensors.items()}, folder / f"{writer.weights}.safetensors"
    )
    (folder / writer.description).write_text(json.dumps(description))
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(source / name, folder)
    shutil.rmtree(source)
    return model


def _smooth(name, norm, writer, tags):
    """Gives the norm a bias. Older files hold a second pair, for whichever kind of layer does not read it."""
    bias = 0.2 * torch.randn_like(norm.weight)
    norm.register_forward_hook(lambda module, inputs, output: output + bias)
    used = {"weight": norm.weight.data, "bias": bias}
    if not (writer.norm_modules and name.endswith("layernorm")):
        return {f"{name}.{suffix}": values for suffix, values in used.items()}
    unused = {"weight": torch.rand_like(bias), "bias": torch.rand_like(bias)}
    quantized = ("self_attn" if name.endswith("input_layernorm") else "mlp") in tags
    original, smoothed = (unused, used) if quantized else (used, unused)
    return {f"{name}.{suffix}": values for suffix, values in original.items()} | {
        f"{name}.module.{suffix}": values for suffix, values in smoothed.items()
    }
