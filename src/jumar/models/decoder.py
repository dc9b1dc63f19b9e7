"""What a worker expects of a model, and the pre-norm decoder that most architectures are."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, cast

from torch import Tensor, nn

from jumar.config.images import ImageSettings
from jumar.config.reader import ConfigReader, Watched
from jumar.errors import ModelError
from jumar.layers import Attention, Embedding, GatedMLP, LayerContext, OutputHead, RMSNorm, Rotary
from jumar.loading.model_loader import load_weights
from jumar.loading.multimodal import TOWERS, flat_name
from jumar.loading.weights import Checkpoint
from jumar.ops.batch import Batch
from jumar.steps import PlacedImage

_LAYER_TYPES = FULL, SLIDING = "full_attention", "sliding_attention"


class DecoderConfig(ConfigReader):
    """config.json, with the settings that several architectures state in the same way."""

    def rope(self) -> dict[str, Any]:
        """`rope_parameters`, with transformers' defaults."""
        stated = {key: value for key, value in self.values["rope_parameters"].items() if value is not None}
        trained = self.get("original_max_position_embeddings", self.get("max_position_embeddings"))
        defaults = {"rope_theta": self.get("rope_theta", 1e4), "original_max_position_embeddings": trained}
        if stated["rope_type"] == "longrope":
            defaults["max_position_embeddings"] = self.get("max_position_embeddings")
            defaults["is_long"] = self.flag("uses_long_factor")
        return Watched(defaults | stated, ("rope_parameters",))

    def rope_of(self, kind: str, defaults: dict[str, Any]) -> dict[str, Any]:
        """The rotary settings of one kind of layer. Those that name no kind are the full layers'."""
        rope = self.values["rope_parameters"]
        own = rope.get(kind) or {}
        if not isinstance(own, dict):
            raise self.refuse("rope_parameters", f"an object for {kind}")
        trained = self.get("max_position_embeddings")
        merged = {"rope_type": "default", "original_max_position_embeddings": trained} | defaults | dict(own)
        is_scaled = rope["rope_type"] != "default"
        if kind == FULL and (is_scaled or not own):
            flat = {key: value for key, value in rope.items() if is_scaled or key != "rope_type"}
            return Watched(merged | flat, ("rope_parameters",))
        return Watched(merged, ("rope_parameters", kind))

    def with_defaults(self, defaults: dict[str, Any]) -> "DecoderConfig":
        """For the keys that are absent. One that is null stays so."""
        return replace(self, values=defaults | self.values)

    def attention_kinds(self, period: int, first_is_full: bool = False) -> list[str]:
        """`layer_types`, or else a full layer at the end or the start of each `period`, among sliding ones."""
        layers = self.size("num_hidden_layers")
        kinds = self.get("layer_types")
        if kinds is None:
            return [SLIDING if (index + (not first_is_full)) % period else FULL for index in range(layers)]
        if not isinstance(kinds, list) or len(kinds) < layers or any(k not in _LAYER_TYPES for k in kinds):
            raise self.refuse("layer_types", f"a list with {' or '.join(_LAYER_TYPES)} for each layer")
        return kinds[:layers]

    def rotary_dim(self, head_dim: int, default_factor: float = 1.0) -> int:
        """How many of a head's first values rotate, by `partial_rotary_factor`."""
        key, rope = "partial_rotary_factor", ConfigReader(self.values["rope_parameters"])
        stated = rope if rope.has(key) else self
        size = int(head_dim * stated.number(key, default_factor))
        if not 0 < size <= head_dim or size % 2:
            raise stated.refuse(key, f"a share that leaves an even number of a head's {head_dim} values")
        return size

    def window(self, layer: int) -> int | None:
        """The sliding window of a layer, as the Qwen family declares it."""
        if not self.flag("use_sliding_window") or self.values.get("sliding_window", 4096) is None:
            return None
        kinds = self.get("layer_types")
        if kinds is None:
            slides = layer >= self.size("max_window_layers", 28, least=0)
        elif isinstance(kinds, list) and layer < len(kinds) and kinds[layer] in _LAYER_TYPES:
            slides = kinds[layer] == "sliding_attention"
        else:
            raise self.refuse("layer_types", f"a list with {' or '.join(_LAYER_TYPES)} for each layer")
        return self.size("sliding_window", 4096) if slides else None

    def layers_of_type(self, kind: str, default: list[int]) -> list[int]:
        """The layers that `layer_types` gives this kind, in a model whose others are full attention."""
        if not self.has("layer_types"):
            return default
        kinds, count = self.get("layer_types"), self.size("num_hidden_layers")
        if (
            not isinstance(kinds, list)
            or len(kinds) < count
            or any(k not in (kind, "full_attention") for k in kinds)
        ):
            raise self.refuse("layer_types", f"a list with {kind} or full_attention for each layer")
        return [index for index in range(count) if kinds[index] == kind]

    def experts(self, chosen: str = "num_experts_per_tok") -> tuple[int, int]:
        """How many experts a layer has, and how many a token chooses."""
        count = self.size("num_experts" if self.has("num_experts") else "num_local_experts")
        if self.size(chosen) > count:
            raise self.refuse(chosen, f"at most the {count} experts")
        return count, self.size(chosen)


class VisionTower(nn.Module, ABC):
    """Turns an image into one embedding for each of its tokens."""

    images: ImageSettings

    @abstractmethod
    def work_bytes(self) -> int:
        """An upper estimate of what the largest image takes while it runs, its embeddings included."""

    @abstractmethod
    def forward(self, image: PlacedImage) -> Tensor:
        """[tokens, n * hidden_size]: the embeddings, and beside them the features for each deepstack layer."""


class CausalLM(nn.Module, ABC):
    """The base of all models. A step is `embed`, `forward` and `logits`, on all sequences' tokens end to end."""

    hidden_size: int
    position_axes = 1
    token_types = 0
    """How many an encoder tells apart. With any, the second axis of the positions holds each token's type."""
    deepstack_layers = 0
    """How many of the first layers add features from the vision tower to their output. `add_tower` sets it."""
    keeps_rows_apart = False
    """A promise that wherever a module takes or returns as many entries as there are rows, they are the rows, in
    order, and that only attention mixes them. Our operators then skip padding between torch's too."""
    unused_tensors: tuple[str, ...] = (r"\.rotary_emb\.(inv_freq|cos_cached|sin_cached)$",)
    """Patterns of the tensors that a checkpoint may hold although no layer reads them."""
    default_dtype = "float32"
    """What its checkpoints are taken to be stored in if config.json does not say."""
    overflows_float16 = False
    """Whether its hidden states grow too large for float16, which `dtype="auto"` then avoids."""
    pipeline_obstacle = ""
    """What it does that keeps its layers from being divided among stages, if anything."""
    lora_obstacle = ""
    """What it does that keeps its linear layers from telling which adapter a row has, if anything."""
    other_stages: tuple[str, ...] = ()
    """In a pipeline, the paths of the modules that this stage has left to others."""
    shrinkable: ClassVar[dict[str, int]] = {
        "vocab_size": 2048,
        "hidden_size": 256,
        "intermediate_size": 512,
        "moe_intermediate_size": 256,
        "shared_expert_intermediate_size": 256,
    }
    """Sizes in config.json that `jumar check` may lower this far without changing what code runs."""

    def __init__(self, config: DecoderConfig, context: LayerContext) -> None:
        super().__init__()
        self.config = config
        self.context = context

    @classmethod
    def narrowed(cls, config: DecoderConfig, ranks: int) -> dict[str, Any]:
        """The changes to config.json that apply `shrinkable`. Each rank's share stays whole groups of weights."""
        least = {key: math.lcm(size, 32 * ranks) for key, size in cls.shrinkable.items()}
        return {
            key: size
            for key, size in least.items()
            if type(config.get(key)) is int and config.get(key) > size
        }

    def checkpoint_name(self, path: str) -> str:
        """What checkpoints call the module at `path`."""
        return flat_name(path)

    def names_in(self, checkpoint: Checkpoint) -> Callable[[str], str]:
        """`checkpoint_name` for one checkpoint. One saved without its head, as for embedding, has no `model.`."""
        if any(name.startswith("model.") for name in checkpoint.unread()):
            return self.checkpoint_name
        return lambda path: self.checkpoint_name(path).removeprefix("model.")

    def load_checkpoint(self, checkpoint: Checkpoint) -> None:
        load_weights(self, self.context, checkpoint, self.names_in(checkpoint))
        for tower in TOWERS:
            if not hasattr(self, tower):
                checkpoint.discard_under(tower)

    def must_untie(self, checkpoint: Checkpoint) -> bool:
        """Whether config.json ties the output head to the embedding, but the checkpoint has a different one."""
        return False

    def skip_unread_rows(self) -> None:
        """From now on, `forward` need be right only in the batch's `read_rows`."""

    def add_tower(self, images: ImageSettings) -> None:
        """Build the `VisionTower` that embeds images. It is asked for only where prompts may have some."""
        raise ModelError(f"{type(self).__name__} takes no images. Set limit_mm_per_prompt to {{'image': 0}}.")

    @abstractmethod
    def embed(self, ids: Tensor) -> Tensor:
        """[rows] to [rows, hidden_size]. The worker may then replace rows with embeddings of its own."""

    @abstractmethod
    def forward(self, embeddings: Tensor, batch: Batch) -> Tensor: ...

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor: ...


class DecoderLayer(nn.Module):
    skips_unread_rows = False
    """Set on the last layer, after whose attention no row depends on another."""

    def __init__(self, attention: nn.Module, mlp: nn.Module, norms: tuple[RMSNorm, RMSNorm]) -> None:
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm = norms
        self.self_attn = attention
        self.mlp = mlp

    def forward(
        self, x: Tensor, residual: Tensor | None, angles: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """Each block's output is added to the residual by the next norm, which saves a pass over it."""
        x, residual = self.input_layernorm(x, residual)
        x, total = self.post_attention_layernorm(self.self_attn(x, angles, batch), residual)
        return self.run_mlp(x, batch), total

    def run_mlp(self, x: Tensor, batch: Batch) -> Tensor:
        if self.skips_unread_rows and batch.read_rows:
            return self.input_layernorm.ops.on_rows(self.mlp, x, batch.read_rows, x)
        return self.mlp(x)


class Decoder(nn.Module):
    def __init__(self, embedding: Embedding, rotary: Rotary, layers: list[nn.Module], norm: RMSNorm) -> None:
        super().__init__()
        self.embed_tokens = embedding
        self.rotary_emb = rotary
        self.layers = nn.ModuleList(layers)
        self.norm = norm

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.norm(*self.run_layers(x, None, batch))[0]

    def run_layers(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        angles = self.rotary_emb(batch.positions)
        for layer in self.layers:
            x, residual = layer(x, residual, angles, batch)
        return x, cast(Tensor, residual)


class DecoderLM(CausalLM):
    """A pre-norm decoder like Llama. An architecture overrides the `build_` methods in which it differs."""

    defaults: ClassVar[dict[str, Any]] = {}
    """transformers' values for the keys that config.json may omit, where they are not Llama's."""
    default_head_dim: int | None = None
    activation_key = "hidden_act"
    activations: tuple[str, ...] = ("silu", "swish")
    """config.json's names for the activation that `build_mlp` uses."""
    prediction_layer: int | None = None
    """The index at which checkpoints keep a multi-token prediction head."""

    def __init__(self, config: DecoderConfig, context: LayerContext) -> None:
        config = config.with_defaults(self.defaults)
        super().__init__(config, context)
        self.hidden_size = config.size("hidden_size")
        self.num_heads = config.size("num_attention_heads")
        self.num_kv_heads = config.size("num_key_value_heads", self.num_heads)
        self.head_dim = self._head_dim(config)
        self.eps = config.number("rms_norm_eps", 1e-6)
        if self.num_heads % self.num_kv_heads:
            raise config.refuse("num_key_value_heads", f"a divisor of the {self.num_heads} attention heads")
        if config.get(self.activation_key, self.activations[0]) not in self.activations:
            raise config.lacks(self.activation_key, self.activations[0])

        vocab_size, tied = config.size("vocab_size"), config.flag("tie_word_embeddings")
        self.model = Decoder(
            Embedding(context, vocab_size, self.hidden_size, tied_to="lm_head" if tied else None),
            self.build_rotary(),
            [self.build_layer(index) for index in range(config.size("num_hidden_layers"))],
            self.build_norm(),
        )
        self.lm_head = None if tied else OutputHead(context, self.hidden_size, vocab_size)
        if tied:
            self.unused_tensors = (*self.unused_tensors, r"^lm_head\.weight$")

    @classmethod
    def _head_dim(cls, config: DecoderConfig) -> int:
        whole = config.size("hidden_size") // config.size("num_attention_heads")
        return config.size("head_dim", cls.default_head_dim or whole)

    @classmethod
    def narrowed(cls, config: DecoderConfig, ranks: int) -> dict[str, Any]:
        return super().narrowed(config, ranks) | {
            "head_dim": cls._head_dim(config.with_defaults(cls.defaults))
        }

    def build_rotary(self) -> Rotary:
        return Rotary(self.context, self.head_dim, self.config.rope())

    def build_layer(self, index: int) -> nn.Module:
        norms = self.build_norm(), self.build_norm()
        return DecoderLayer(self.build_attention(index), self.build_mlp(index), norms)

    def build_norm(self) -> RMSNorm:
        return RMSNorm(self.context, self.hidden_size, self.eps)

    def build_attention(self, index: int, **features: Any) -> nn.Module:
        return Attention(
            self.context, self.hidden_size, self.num_heads, self.num_kv_heads, self.head_dim, **features
        )

    def build_mlp(self, index: int, **features: Any) -> nn.Module:
        return GatedMLP(self.context, self.hidden_size, self.config.size("intermediate_size"), **features)

    def prediction_name(self, path: str) -> str:
        """What checkpoints call the module at `path` in a `PredictionHead`."""
        own = "shared_head.norm" if path == "norm" else path.removeprefix("block.")
        return f"model.layers.{self.prediction_layer}.{own}"

    def must_untie(self, checkpoint: Checkpoint) -> bool:
        embedding = self.names_in(checkpoint)("model.embed_tokens")
        head, format = "lm_head.weight", self.context.weight_format
        is_packed = format.has_matrix(checkpoint, head) and not checkpoint.has(head)
        return self.config.flag("tie_word_embeddings") and (
            is_packed or checkpoint.differ(f"{embedding}.weight", head)
        )

    def skip_unread_rows(self) -> None:
        *_, last = self.model.layers
        # A subclass's own `forward` may mix rows after the last layer.
        if isinstance(last, DecoderLayer) and type(self).forward is DecoderLM.forward:
            last.skips_unread_rows = True
            if isinstance(last.self_attn, Attention):
                last.self_attn.skips_unread_rows = True

    def embed(self, ids: Tensor) -> Tensor:
        return self.model.embed_tokens(ids)

    def forward(self, embeddings: Tensor, batch: Batch) -> Tensor:
        return self.model(embeddings, batch)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden) if self.lm_head else self.model.embed_tokens.project(hidden)
