"""Turns a GGUF file's settings into a config.json, and finds each tensor under transformers' name."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from jumar.config.declarations import brief
from jumar.config.quantization import Quantization
from jumar.config.reader import ConfigReader, Watched, noting_reads
from jumar.errors import ModelError
from jumar.loading.gguf.architectures import ARCHITECTURES, PROJECTIONS, Architecture, Config, has_tensor
from jumar.loading.gguf.header import TensorInfo, damaged
from jumar.loading.gguf.model import Contents
from jumar.logs import log
from jumar.quantization.gguf import EXPERT, GGUF

_SETTINGS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.causal": "is_causal",
    "hidden_activation": "hidden_act",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "nextn_predict_layers": "num_nextn_predict_layers",
}
_ROPE = {
    "rope.freq_base": "rope_theta",
    "rope.scale_linear": "factor",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
# Features that are refused unless the architecture reads them, with the value that turns each off.
_OFF = {"attention.temperature_scale": 0, "rope.scaling.attn_factor": 1, "rope.scaling.yarn_ext_factor": 1}
# The tensors' shapes say the same as these, or they only describe.
_REDUNDANT = ("vocab_size", "attention.value_length", "rope.scaling.finetuned", "tensor_data_layout")
_LAST_TOKEN_POOLING = 3
_MAX_EXPERTS = 1 << 18  # of their matrices in all layers, of which the largest models have some 70,000
_MAX_HEAD_DIM = 1 << 16

_MODEL_TENSORS = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
    "rope_freqs.weight": "model.rotary_emb.divisors",
    "rope_factors_short.weight": "model.rotary_emb.divisors",
    "rope_factors_long.weight": "model.rotary_emb.long_divisors",
}
_LAYER_TENSORS = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_gate_inp": "mlp.gate",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in PROJECTIONS},
    **{f"ffn_{part}_exps": f"mlp.experts.{EXPERT}.{part}_proj" for part in PROJECTIONS},
}
_LAYER_TENSOR = re.compile(r"blk\.(\d{1,6})\.(.+)\.(weight|bias|scale)", re.ASCII)


def architecture_of(contents: Contents) -> Architecture:
    name = contents.text("general.architecture")
    if (kind := contents.text("general.type", "model")) != "model":
        raise ModelError(f"{contents.origin} holds no model: its type is {brief(kind)}. Give a model's file.")
    architecture = ARCHITECTURES.get(name)
    has_experts = contents.settings.get(f"{name}.expert_count")
    if architecture and has_experts and "expert_count" not in architecture.settings:
        name += " with experts"  # as Mixtral is "llama"
        architecture = ARCHITECTURES.get(name)
    if architecture is None:
        raise ModelError(
            f"The architecture of {contents.origin} ({brief(name)}) is not supported from GGUF. Jumar reads "
            f"{', '.join(ARCHITECTURES)}; try the model's safetensors release."
        )
    return architecture


def read_config(contents: Contents, quietly: bool = False) -> Config:
    """What the model's config.json would say."""
    architecture, prefix = architecture_of(contents), contents.text("general.architecture") + "."
    own = {k.removeprefix(prefix): v for k, v in contents.settings.values.items() if k.startswith(prefix)}
    with noting_reads() as reads:
        settings = ConfigReader(Watched(own), contents.origin, contents.settings.remedy)
        config: Config = {"hidden_act": "silu"} | _copied(settings, {**_SETTINGS, **architecture.settings})
        config |= _from_tensors(settings, contents) | {"model_type": architecture.model_type}
        rope = _rope(settings, contents)
        config |= architecture.derived(settings, contents)
        config["rope_parameters"] = rope | config.get("rope_parameters", {})
        head_dim = ConfigReader(config, contents.origin, settings.remedy).size(
            "head_dim",
            settings.size("embedding_length") // settings.size("attention.head_count"),
            most=_MAX_HEAD_DIM,
        )
        config["head_dim"] = head_dim
        pooling = own.get("pooling_type")
        config["architectures"] = [architecture.family + ("Model" if pooling else "ForCausalLM")]
        required = _OFF | {"rope.dimension_count": head_dim, "pooling_type": _LAST_TOKEN_POOLING}
        if architecture.partial_rotary:
            rotary_dim = settings.size("rope.dimension_count", head_dim, most=head_dim)
            config["partial_rotary_factor"] = (rotary_dim + 0.5) / head_dim  # the product is rounded down
        applied = set(reads)  # by the architecture
        for key, value in required.items():
            if (key,) not in applied and (settings.get(key) or value) != value:
                raise ModelError(
                    f"{contents.origin} sets {prefix}{key} to {brief(own[key])}, and Jumar runs only {value}. "
                    "Try the model's safetensors release."
                )
    unread = [key for key in own if (key,) not in reads and key not in _REDUNDANT and own[key]]
    if unread and not quietly:
        log.warning("ignoring settings of %s that Jumar does not know: %s", contents.origin, brief(unread))
    return config


def _copied(settings: ConfigReader, names: Mapping[str, str]) -> Config:
    return {name: settings.get(key) for key, name in names.items() if settings.has(key)}


def _from_tensors(settings: ConfigReader, contents: Contents) -> Config:
    """What only the tensors tell. They also bound the counts, which would otherwise size the model unchecked."""
    tensors = contents.tensors
    embedding = tensors.get("token_embd.weight")
    if embedding is None or len(embedding.shape) != 2:
        raise ModelError(
            f"{contents.origin} has no embedding matrix, so it is no whole model. Give a model's file."
        )
    layers = len({match[1] for match in map(_LAYER_TENSOR.fullmatch, tensors) if match})
    blocks, predicting = settings.size("block_count"), settings.size("nextn_predict_layers", 0, least=0)
    # Some files count a prediction layer that they leave out.
    if not 0 < blocks - predicting <= layers <= blocks:
        raise settings.refuse("block_count", f"the {layers} layers that it has tensors for")
    experts = [tensor.shape[0] for name, tensor in tensors.items() if "_exps." in name]
    if sum(experts) > _MAX_EXPERTS or set(experts or [0]) != {settings.size("expert_count", 0, least=0)}:
        raise settings.refuse("expert_count", "the number of experts that it has tensors for")
    types = {tensor.type.name for tensor in tensors.values()}
    only_floats = {frozenset(["F32"]): "float32", frozenset(["F32", "BF16"]): "bfloat16"}
    return {
        "vocab_size": embedding.shape[0],
        "num_hidden_layers": blocks - predicting,
        "num_nextn_predict_layers": layers - (blocks - predicting),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": has_tensor(contents, "attn_output.bias"),
        "mlp_bias": has_tensor(contents, "ffn_down.bias"),
        "dtype": only_floats.get(frozenset(types | {"F32"}), "float16"),
    }


def _rope(settings: ConfigReader, contents: Contents) -> Config:
    rope, method = _copied(settings, _ROPE), settings.get("rope.scaling.type", "linear")
    if method == "none" or (method == "linear" and not rope.get("factor")):
        rope, method = _copied(settings, {"rope.freq_base": "rope_theta"}), "default"
    # DeepSeek's two gains are equal, and stored as one, times 0.1.
    if gain := 10 * settings.number("rope.scaling.yarn_log_multiplier", 0):
        rope |= {"mscale": gain, "mscale_all_dim": gain}
    if "rope_factors_long.weight" in contents.tensors:
        method = "longrope"
        rope |= _copied(settings, _ROPE) | {"attention_factor": settings.get("rope.scaling.attn_factor", 1)}
    if contents.tensors.keys() & {"rope_freqs.weight", "rope_factors_long.weight"}:
        rope["stored_divisors"] = True
    return rope | {"rope_type": method}


class Placed(NamedTuple):
    """Where a tensor is that transformers names. It may be a run of rows of one of the file's."""

    part: int
    """Which file of a split model it is in."""
    info: TensorInfo
    """For experts, the first one's matrix."""
    experts: int = 1
    stride: int = 0
    """The bytes from one expert's matrix to the next one's."""
    interleaved_by: int = 0
    """If its rows were permuted, the head's size."""


def place_tensors(contents: Contents, config: Config) -> dict[str, Placed]:
    """Every tensor by transformers' name, with `EXPERT` for an expert's number. An unknown one is refused."""
    architecture = architecture_of(contents)
    placed: dict[str, Placed] = {}
    modules = {**_LAYER_TENSORS, **architecture.tensors}
    for part, header in enumerate(contents.headers):
        for stored, whole in header.tensors.items():
            misshapen = damaged(header.origin, f"gives {brief(stored)} the shape {whole.shape}")
            matrix, experts = whole, 1
            if "_exps." in stored and not stored.endswith(".scale"):  # which has one number for each
                if len(whole.shape) != (2 if stored.endswith(".bias") else 3) or whole.shape[0] != config.get(
                    architecture.settings.get("expert_count", "")
                ):
                    raise misshapen
                matrix, experts = whole._replace(shape=whole.shape[1:]), whole.shape[0]
            runs = {stored: matrix.shape[0]}
            if not _target(stored, modules):
                sizes = stored, matrix.shape[0], ConfigReader(config, contents.origin)
                runs = architecture.runs(*sizes) or _runs(*sizes)
            if sum(runs.values()) != matrix.shape[0]:
                raise misshapen
            start = matrix.start
            for name, rows in runs.items():
                target = architecture.moved(_target(name, modules) or "", config)
                if not target or target in placed:
                    raise ModelError(
                        f"{header.origin} has the tensor {brief(stored)}, which is no part of "
                        f"{architecture.family} as Jumar runs it. Try the model's safetensors release."
                    )
                info = TensorInfo(matrix.type, (rows, *matrix.shape[1:]), start)
                permuted = architecture.interleaved and (".attn_q." in name or ".attn_k." in name)
                head = config["head_dim"] if permuted else 0
                if head and (head % 2 or rows % head):
                    raise misshapen
                placed[target], start = Placed(part, info, experts, matrix.end - matrix.start, head), info.end
    return placed


def _runs(name: str, rows: int, config: ConfigReader) -> dict[str, int]:
    """The tensors that the converter may have fused into this one, with the rows of each."""
    if ".attn_qkv." in name:
        heads = config.size("num_attention_heads")
        counts = heads, *[config.size("num_key_value_heads", heads)] * 2
        parts = zip("qkv", counts, strict=True)
        return {name.replace("qkv", part): count * config.size("head_dim") for part, count in parts}
    if ".ffn_gate_up_exps." in name:
        return {name.replace("gate_up", part): rows // 2 for part in ("gate", "up")}
    return {name: rows}


def _target(name: str, modules: Mapping[str, str]) -> str | None:
    if not (match := _LAYER_TENSOR.fullmatch(name)):
        return modules.get(name) if name.endswith(".weight") and name in modules else _MODEL_TENSORS.get(name)
    layer, module, kind = match.groups()
    own = modules.get(f"{module}.{kind}") or (module in modules and f"{modules[module]}.{kind}")
    return f"model.layers.{layer}.{own}" if own else None


def read_quantization(contents: Contents, config: Config) -> Quantization:
    """A file of floats is like any float checkpoint, and so may be converted as it loads."""
    placed = place_tensors(contents, config).items()
    types = {name.removesuffix(".weight"): at.info.type.name for name, at in placed if at.info.type.packing}
    return Quantization(GGUF.name, details=types) if types else Quantization()
