"""What the GGUF files of Qwen3.5, Qwen3-Next and LFM2 say, beyond settings and tensors that are only renamed."""

import re
from typing import Any

from jumar.config.reader import ConfigReader
from jumar.loading.gguf.header import Array
from jumar.loading.gguf.model import Contents

Config = dict[str, Any]

DELTA_NET_TENSORS = {
    "ssm_in": "in_proj_qkvz",
    "ssm_qkv": "in_proj_qkv",
    "attn_gate": "in_proj_z",
    "ssm_ba": "in_proj_ba",
    "ssm_beta": "in_proj_b",
    "ssm_alpha": "in_proj_a",
    "ssm_conv1d": "conv1d",
    "ssm_a.weight": "A_log",
    "ssm_dt.bias": "dt_bias",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}
"""`ssm_qkv` is our name for the `attn_qkv` of a delta net, which unlike attention's is not split."""


def _layer_types(settings: ConfigReader, contents: Contents, tensor: str, kind: str) -> list[str]:
    layers = range(settings.size("block_count") - settings.size("nextn_predict_layers", 0, least=0))
    return [kind if f"blk.{layer}.{tensor}" in contents.tensors else "full_attention" for layer in layers]


def delta_nets(settings: ConfigReader, contents: Contents) -> Config:
    # The tensors tell the layers' types, and on text M-RoPE is plain RoPE. So these count as read.
    for key in ("full_attention_interval", "attention.recurrent_layers", "rope.dimension_sections"):
        settings.get(key)
    return {
        "layer_types": _layer_types(settings, contents, "ssm_a", "linear_attention"),
        "linear_value_head_dim": settings.size("ssm.inner_size") // settings.size("ssm.time_step_rank"),
        "linear_fused_qkvz": any(".ssm_in." in name for name in contents.tensors),
        "linear_tiled_heads": contents.text("general.architecture") != "qwen3next",
        "mtp_num_hidden_layers": int(any(".nextn." in name for name in contents.tensors)),
    }


def delta_net_runs(name: str, rows: int, config: ConfigReader) -> dict[str, int]:
    if name.endswith(".ssm_a"):
        return {f"{name}.weight": rows}
    if ".ssm_beta_alpha." in name:
        return {name.replace("beta_alpha", part): rows // 2 for part in ("beta", "alpha")}
    if ".attn_qkv_gate." in name:
        gates = min(rows, config.size("linear_num_value_heads") * config.size("linear_value_head_dim"))
        return {name.replace("attn_qkv_gate", "ssm_qkv"): rows - gates, name.replace("qkv_", ""): gates}
    if not (match := re.match(r"blk\.(\d{1,6})\.attn_qkv\.", name)):
        return {}
    if config.get("layer_types")[int(match[1]) :][:1] == ["linear_attention"]:
        return {name.replace("attn", "ssm"): rows}
    counts = 2 * config.size("num_attention_heads"), *[config.size("num_key_value_heads")] * 2
    return {
        name.replace("qkv", part): n * config.size("head_dim") for part, n in zip("qkv", counts, strict=True)
    }


def into_mtp(name: str, config: Config) -> str:
    own = name.removeprefix(f"model.layers.{config['num_hidden_layers']}.")
    return name if own == name else own if own.startswith("mtp.") else f"mtp.layers.0.{own}"


def lfm2(settings: ConfigReader, contents: Contents) -> Config:
    heads = settings.get("attention.head_count_kv")  # a count for each layer, 0 where it is a convolution
    return {
        "layer_types": _layer_types(settings, contents, "shortconv.conv.weight", "conv"),
        "num_key_value_heads": max(heads.items(), default=None) if isinstance(heads, Array) else heads,
        "norm_eps": settings.get("attention.layer_norm_rms_epsilon"),
        "block_auto_adjust_ff_dim": False,
    }
