"""What must be known of each kind of encoder before its class is imported: its config's keys, and its heads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from jumar.config.model import ModelConfig
from jumar.config.pooling import HeadNorm, Method, Projection
from jumar.config.reader import ConfigReader
from jumar.errors import ModelError

Head = tuple[Projection, ...]

_OTHER_ENCODERS = ("electra", "longformer", "big_bird", "new", "gte")
_MODERN_ACTIVATIONS = {"gelu": "GELU", "silu": "SiLU"}


def _two_layers(first: str, activation: str, last: str) -> Callable[[ConfigReader, int, bool], Head]:
    def head(config: ConfigReader, labels: int, per_token: bool) -> Head:
        if per_token:
            return (Projection("classifier", labels, True),)
        return Projection(first, config.size("hidden_size"), True, activation), Projection(last, labels, True)

    return head


def _modern_head(config: ConfigReader, labels: int, per_token: bool) -> Head:
    if (name := str(config.get("classifier_activation", "gelu"))) not in _MODERN_ACTIVATIONS:
        raise config.refuse("classifier_activation", " or ".join(_MODERN_ACTIVATIONS))
    norm = HeadNorm("head.norm", config.number("norm_eps", 1e-5), config.flag("norm_bias"))
    shape = config.size("hidden_size"), config.flag("classifier_bias"), _MODERN_ACTIVATIONS[name]
    return Projection("head.dense", *shape, norm=norm), Projection("classifier", labels, True)


@dataclass(frozen=True)
class EncoderKind:
    architecture: str
    """The name under which its class is registered."""
    head: Callable[[ConfigReader, int, bool], Head]
    """A classifier's layers, given the number of labels and whether each token gets one."""
    learns_positions: bool = True
    counts_from_padding: bool = False
    """Whether positions start after `pad_token_id`, as in RoBERTa."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """Its own names for the usual keys of config.json."""
    settings: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """The only values of these keys that its class computes."""


_ABSOLUTE = {"position_embedding_type": ("absolute",)}
_ROBERTA = EncoderKind(
    "BertModel",
    _two_layers("classifier.dense", "Tanh", "classifier.out_proj"),
    counts_from_padding=True,
    settings=_ABSOLUTE,
)
ENCODERS = {
    "bert": EncoderKind(
        "BertModel", _two_layers("bert.pooler.dense", "Tanh", "classifier"), settings=_ABSOLUTE
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "mpnet": replace(_ROBERTA, architecture="MPNetModel", settings={"pad_token_id": (1,)}),
    "distilbert": EncoderKind(
        "DistilBertModel",
        _two_layers("pre_classifier", "ReLU", "classifier"),
        spellings={
            "dim": "hidden_size",
            "n_heads": "num_attention_heads",
            "n_layers": "num_hidden_layers",
            "hidden_dim": "intermediate_size",
            "activation": "hidden_act",
        },
    ),
    "nomic_bert": EncoderKind(
        "NomicBertModel",
        _two_layers("nomic_bert.pooler.dense", "Tanh", "classifier"),
        learns_positions=False,
        spellings={
            "n_embd": "hidden_size",
            "n_head": "num_attention_heads",
            "n_layer": "num_hidden_layers",
            "n_inner": "intermediate_size",
            "layer_norm_epsilon": "layer_norm_eps",
            "max_trained_positions": "max_position_embeddings",
        },
        settings={
            "activation_function": ("swiglu",),
            "rotary_emb_fraction": (1,),
            **dict.fromkeys(("rotary_emb_interleaved", "rotary_emb_scale_base", "moe_every_n_layers"), (0,)),
            **dict.fromkeys(("prenorm", "parallel_block", "use_rms_norm", "causal"), (False,)),
        },
    ),
    "modernbert": EncoderKind("ModernBertModel", _modern_head, learns_positions=False),
}
"""By `model_type`."""


def encoder_kind(hf: Mapping[str, Any]) -> EncoderKind | None:
    kind = ENCODERS.get(str(hf.get("model_type")))
    return None if kind is None or hf.get("is_decoder") else kind


def first_position(config: ConfigReader) -> int:
    """The row of the position embedding that a prompt's first token takes."""
    kind = encoder_kind(config.values)
    return config.size("pad_token_id", 1, least=0) + 1 if kind and kind.counts_from_padding else 0


def classifier_method(config: ConfigReader) -> Method:
    if (name := config.get("classifier_pooling", "cls")) not in ("cls", "mean"):
        raise config.refuse("classifier_pooling", "cls or mean")
    return "CLS" if name == "cls" else "MEAN"


def with_direction(model: ModelConfig, max_model_len: int | None) -> ModelConfig:
    """The config with `is_causal` settled. An encoder's also gets the usual keys, and its true longest context."""
    kind = encoder_kind(model.hf)
    if kind is None:
        return replace(model, is_causal=_is_causal(model))
    stated = {usual: model.hf[own] for own, usual in kind.spellings.items() if own in model.hf}
    config = ConfigReader(stated | model.hf, f"config.json of {model.name}")
    for key, allowed in kind.settings.items():
        if config.get(key, allowed[0]) not in allowed:
            raise replace(config, remedy="Jumar runs no other variant.").refuse(key, repr(allowed[0]))
    longest = model.max_model_len
    if kind.learns_positions or "max_position_embeddings" in stated:
        first = first_position(config)
        longest = config.size("max_position_embeddings", least=first + 1) - first
    if kind.learns_positions and (max_model_len or 0) > longest:
        raise ModelError(
            f"max_model_len={max_model_len} is longer than the {longest} positions for which {model.name} has "
            f"embeddings. Use at most {longest}, and split longer texts."
        )
    return replace(model, hf=config.values, max_model_len=longest, is_causal=False)


def _is_causal(model: ModelConfig) -> bool:
    hf, kind = model.hf, str(model.hf.get("model_type") or "")
    if not hf.get("is_decoder") and (
        kind in _OTHER_ENCODERS
        or any("bert" in name.lower() for name in (kind, *model.architectures))
        or any(name.endswith(("ForMaskedLM", "EncoderModel")) for name in model.architectures)
    ):
        raise ModelError(
            f"{model.name} ({', '.join(model.architectures) or kind}) is an encoder of a kind that Jumar does "
            f"not run. Choose one whose model_type is {', '.join(ENCODERS)}."
        )
    # With Gemma 4's "vision", only the tokens of images look ahead.
    if hf.get("use_bidirectional_attention") in (None, False, "vision"):
        return hf.get("is_causal") is not False
    if model.needs_probe:
        raise ModelError(
            f"{model.name} ({kind}) attends in both directions within a prompt and then generates, which "
            "Jumar's decoders cannot. Choose another model."
        )
    if not kind.startswith("gemma3"):
        raise ModelError(
            f"{model.name} sets use_bidirectional_attention, which Jumar applies only to Gemma 3, as "
            "implementations disagree on its window elsewhere. Choose another model."
        )
    return False
