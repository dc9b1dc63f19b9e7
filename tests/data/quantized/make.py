"""Writes the checkpoints in this folder with each format's own tool, and what transformers makes of them.

Each tool also dequantizes what it wrote. `expected.json` has transformers' logprobs on those weights, in fp32.
The tools pin transformers, so run this in an environment of its own, from the repository's root:

    python -m tests.data.quantized.make [NAME]

The committed files come from llmcompressor 0.15.0, compressed-tensors 0.20.1, auto-round 0.16.1,
nvidia-modelopt 0.49.0 and msmodelslim 26.1.0.
"""

import copy
import json
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.checkpoints import save_tiny
from tests.support.parity import load_oracle, logits_of

VOCABULARY = 64
DENSE = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "tie_word_embeddings": True}
DENSE |= {"intermediate_size": 64, "num_hidden_layers": 1, "attention_bias": True}
MOE = DENSE | {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
WIDE = DENSE | {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "num_key_value_heads": 4}


def layers_with(tensors, suffix):
    return [name.removesuffix(f".{suffix}") for name in tensors if name.endswith(f".{suffix}")]


def samples(source):
    vocabulary = json.loads((source / "config.json").read_text())["vocab_size"]
    return torch.randint(vocabulary, (8, 32))


def llm_compressor(source, out, **recipe):
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model = load_oracle(source)
    oneshot(
        model=model,
        processor=AutoTokenizer.from_pretrained(source),
        recipe=QuantizationModifier(ignore=["lm_head", "re:.*gate$"], **recipe),
        dataset=Dataset.from_dict({"input_ids": samples(source).tolist()}),
        num_calibration_samples=8,
        pipeline="basic",
    )
    weights = {
        name: fake_quantize(
            layer.weight,
            layer.weight_scale,
            layer.weight_zero_point,
            layer.quantization_scheme.weights,
            global_scale=getattr(layer, "weight_global_scale", None),
        )
        for name, layer in model.named_modules()
        if hasattr(layer, "weight_scale")
    }
    model.save_pretrained(out, save_compressed=True)
    return weights


def auto_round(source, out, format, act_order=False, **settings):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    model, tokenizer = load_oracle(source), AutoTokenizer.from_pretrained(source)
    rounder = AutoRound(model, tokenizer, iters=0, disable_opt_rtn=True, device_map="cpu", **settings)
    rounder.quantize_and_save(str(out / "saved"), format=format)
    shutil.copytree(next(out.rglob("config.json")).parent, out, dirs_exist_ok=True)
    tensors, weights = load_file(out / "model.safetensors"), {}
    for name in layers_with(tensors, "qweight"):
        own = settings | settings.get("layer_config", {}).get(name, {})
        stored = {key: tensors[f"{name}.{key}"] for key in ("qweight", "qzeros", "scales")}
        stored["scales"] = stored["scales"].float()
        if format == "auto_awq":
            weights[name] = dequantize_gemm(*stored.values(), 4, own["group_size"]).T
            continue
        inputs, outputs = len(stored["qweight"]) * 32 // own["bits"], stored["scales"].shape[1]
        # The two modules differ in the version of their zero points.
        kind = (qlinear_torch if act_order else qlinear_torch_zp).QuantLinear
        layer = kind(own["bits"], own["group_size"], inputs, outputs, False, g_idx=act_order)
        if act_order:
            # auto-round writes neither gptq_v2 nor desc_act, but reads both. So the same codes get another meaning.
            stored["g_idx"] = tensors[f"{name}.g_idx"] = layer.g_idx[torch.randperm(inputs)]
        layer.load_state_dict(stored, assign=True)
        weights[name] = layer(torch.eye(inputs)).T
    if act_order:
        save_file(tensors, out / "model.safetensors")
        config = json.loads((out / "config.json").read_text())
        config["quantization_config"] |= {"desc_act": True, "checkpoint_format": "gptq_v2"}
        (out / "config.json").write_text(json.dumps(config))
    return weights


def modelopt(source, out, preset, fp8_attention=False):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, NVFP4QTensor

    config = copy.deepcopy(getattr(mtq, preset))
    config["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    if fp8_attention:
        fp8 = {"num_bits": (4, 3), "axis": None}
        config["quant_cfg"] += [{"quantizer_name": "*self_attn*_proj.*t_quantizer", "cfg": fp8}]
        config["quant_cfg"] += [{"quantizer_name": "*output_quantizer", "enable": False}]
    model = mtq.quantize(load_oracle(source), config, lambda model: model(samples(source)))
    export_hf_checkpoint(model, export_dir=out)
    tensors, original, weights = (
        load_file(out / "model.safetensors"),
        load_file(source / "model.safetensors"),
        {},
    )
    for name in layers_with(tensors, "weight_scale"):
        codes, scale = tensors[f"{name}.weight"], tensors[f"{name}.weight_scale"]
        stored = original[f"{name}.weight"].shape, torch.float32, codes
        if (outer := tensors.get(f"{name}.weight_scale_2")) is not None:
            weight = NVFP4QTensor(*stored).dequantize(scale=scale, double_scale=outer, block_sizes={-1: 16})
        elif codes.dtype == torch.uint8:
            weight = MXFP4QTensor(*stored).dequantize(scale=scale.view(-1, 1), block_sizes={-1: 32})
        elif scale.dim() == 4:
            weight = FP8QTensor(*stored).dequantize(scale=scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
        else:
            weight = FP8QTensor(*stored).dequantize(scale=scale.view(-1, 1))
        weights[name] = weight
    return weights


def modelslim(source, out):
    """Its pipeline wants an adapter for each model, so this rounds the experts and calls its saver."""
    from msmodelslim.core.quant_service.modelslim_v1.save.ascendv1 import AscendV1Saver

    tensors, weights = load_file(source / "model.safetensors"), {}
    description = dict.fromkeys(tensors, "FLOAT") | {"version": "1.0.0", "group_size": 0}

    def write_tensor(name, tag, values):
        tensors[name], description[name] = values, tag

    saver = SimpleNamespace(write_tensor=write_tensor, update_quant_type=str)
    for name in [name for name in layers_with(tensors, "weight") if ".experts." in name]:
        weight = tensors[f"{name}.weight"]
        scale = weight.abs().amax(1) / 7.5
        codes = (weight / scale[:, None]).round().clamp(-8, 7)
        AscendV1Saver.on_w4a8_dynamic(
            saver, name, SimpleNamespace(weight=codes, weight_scale=scale, bias=None)
        )
        weights[name] = codes * scale[:, None]
    shutil.copy(source / "config.json", out)
    save_file(tensors, out / "model.safetensors")
    (out / "quant_model_description.json").write_text(json.dumps(description))
    return weights


def groups(**weights_by_target):
    """A recipe of llm-compressor's, in which each key is a part of the names of some layers."""
    found = {key: {"targets": [f"re:.*{key}.*"], "weights": each} for key, each in weights_by_target.items()}
    return partial(llm_compressor, config_groups=found)


def preset(scheme):
    return partial(llm_compressor, scheme=scheme, targets="Linear")


def integers(bits, group_size=None, symmetric=True):
    strategy = "group" if group_size else "channel"
    return {"num_bits": bits, "strategy": strategy, "group_size": group_size, "symmetric": symmetric}


FP8 = {"num_bits": 8, "type": "float"}
GPTQ = partial(auto_round, format="auto_gptq", bits=4, group_size=32)
WIDTHS = {"self_attn.q_proj": 2, "self_attn.k_proj": 3, "self_attn.o_proj": 8, "mlp.up_proj": 16}
RECIPES = {
    "awq": (MOE, partial(auto_round, format="auto_awq", bits=4, group_size=32, sym=False)),
    "gptq": (MOE, partial(GPTQ, sym=False)),
    "gptq-symmetric-widths": (
        DENSE,
        partial(GPTQ, sym=True, layer_config={f"model.layers.0.{k}": {"bits": v} for k, v in WIDTHS.items()}),
    ),
    "gptq-v2-desc-act": (MOE, partial(GPTQ, sym=False, act_order=True)),
    "ct-w4a16": (MOE, groups(_proj=integers(4, 32))),
    "ct-widths": (
        DENSE,
        groups(
            q_proj=integers(3, 32, False),
            k_proj=integers(5, 16),
            v_proj=integers(6, None, False),
            o_proj=integers(8, 32, False),
            gate_proj=integers(2, 16, False),
            up_proj=integers(4, 64, False),
            down_proj=integers(4),
        ),
    ),
    "ct-fp8-tensor": (DENSE, preset("FP8")),
    "ct-fp8-channel-block": (
        MOE,
        groups(
            self_attn=FP8 | {"strategy": "channel"},
            experts=FP8 | {"strategy": "block", "block_structure": [16, 32]},
        ),
    ),
    "ct-nvfp4": (MOE, preset("NVFP4")),
    "ct-mxfp4": (MOE, preset("MXFP4A16")),
    "modelopt-fp8-channel": (DENSE, partial(modelopt, preset="FP8_PER_CHANNEL_PER_TOKEN_CFG")),
    "modelopt-fp8-block": (WIDE, partial(modelopt, preset="FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG")),
    "modelopt-nvfp4": (MOE, partial(modelopt, preset="NVFP4_DEFAULT_CFG")),
    "modelopt-mixed": (MOE, partial(modelopt, preset="W4A16_NVFP4_CFG", fp8_attention=True)),
    "modelopt-mxfp4": (DENSE, partial(modelopt, preset="W4A8_MXFP4_FP8_CFG")),
    "modelslim-w4a8": (MOE, modelslim),
}


@torch.no_grad()
def quantize(source, out, tool):
    """Writes `out`, and returns transformers' model with the weights that it stands for."""
    out.mkdir()
    weights = {f"{name}.weight": values.float().contiguous() for name, values in tool(source, out).items()}
    stored, tensors = load_file(out / "model.safetensors"), load_file(source / "model.safetensors")
    assert weights and set(weights) <= set(tensors)
    # A tool may have rounded the other tensors to 16 bits.
    tensors = {name: weights[name] if name in weights else stored[name].float() for name in tensors}
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def make(folder, shape, tool):
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        source, out = Path(scratch, "source"), Path(scratch, "out")
        save_tiny(source, "qwen3_moe" if "num_experts" in shape else "qwen3", **shape)
        oracle = quantize(source, out, tool)
        folder.mkdir(exist_ok=True)
        shutil.copyfile(out / "model.safetensors", folder / "model.safetensors")
        for name in ("config.json", "hf_quant_config.json", "quant_model_description.json"):
            if (out / name).exists():
                (folder / name).write_text(json.dumps(json.loads((out / name).read_text())) + "\n")
    tokens = torch.randint(VOCABULARY, (100,))
    logprobs = logits_of(oracle, tokens.tolist()).log_softmax(-1)[range(99), tokens[1:]]
    expected = {"prompt_token_ids": tokens.tolist(), "logprobs": logprobs.round(decimals=6).tolist()}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    if len(sys.argv) == 2:
        make(Path(__file__).parent / sys.argv[1], *RECIPES[sys.argv[1]])
    else:  # the tools patch transformers, so each needs a process of its own
        for name in RECIPES:
            subprocess.run([sys.executable, "-m", __spec__.name, name], check=True)
