"""Gemma 4: wider heads in its full layers, and optionally shared KV, experts and per-layer embeddings."""

import re
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from jumar.config.reader import ConfigReader
from jumar.layers import (
    Embedding,
    GatedMLP,
    Layer,
    LayerContext,
    Linear,
    PagedAttention,
    RMSNorm,
    Rotary,
    SparseMLP,
    Weights,
)
from jumar.layers.shared_cache import SharedCache
from jumar.models.decoder import FULL, Decoder, DecoderConfig
from jumar.models.gemma2 import GemmaLayer
from jumar.models.gemma3 import Gemma3ForCausalLM
from jumar.ops.batch import Batch
from jumar.ops.group import Share
from jumar.ops.types import CacheSpec, Norm
from jumar.quantization.shards import require_finite

_HEAD_KEYS = ("head_dim", "num_key_value_heads")
_GLOBAL_ROPE = {"rope_theta": 1e6, "rope_type": "proportional", "partial_rotary_factor": 0.25}


class UnweightedNorm(RMSNorm):
    def load(self, weights: Weights, name: str) -> None:
        self.norm = Norm(self.context.vector(torch.ones(self.hidden_size)), None, self.eps)


class Gemma4Attention(nn.Module):
    """Its values are normalized too. With `attention_k_eq_v`, a full layer's come from the keys' projection."""

    def __init__(self, model: "Gemma4ForCausalLM", index: int) -> None:
        super().__init__()
        context, config, (head_dim, num_kv_heads) = model.context, model.config, model.heads(index)
        self.ops, bias = context.ops, config.flag("attention_bias")
        queries = context.group.share(model.num_heads, "attention heads", head_dim)
        keys = context.group.share(num_kv_heads, "KV heads", head_dim, replicate=True)
        parts: dict[str, int | Share] = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        if config.flag("attention_k_eq_v") and model.kinds[index] == FULL:
            del parts["v_proj"]
        self.qkv_proj = Linear(context, model.hidden_size, parts, bias)
        self.q_norm, self.k_norm = (RMSNorm(context, head_dim, model.eps) for _ in "qk")
        self.v_norm = UnweightedNorm(context, head_dim, model.eps)
        window = model.window(index)
        spec = CacheSpec(len(keys.own) // head_dim, head_dim, head_dim, window, frees_blocks=bool(window))
        self.attn = PagedAttention(context, spec, scale=1.0)
        self.o_proj = Linear(context, queries, model.hidden_size, bias)

    def forward(self, x: Tensor, angles: Tensor, batch: Batch) -> Tensor:
        parts = self.qkv_proj(x).split_with_sizes(self.qkv_proj.output_sizes, -1)
        value = self.ops.scale(parts[-1], 1.0)  # a copy, in which the heads are evenly spaced
        value = self.v_norm(value.unflatten(1, (-1, self.v_norm.hidden_size)))[0].flatten(1)
        norms, batch = (self.q_norm.norm, self.k_norm.norm), batch.for_cache(self.attn.spec)
        query = self.ops.rotate_and_cache(parts[0], parts[1], value, angles, *norms, self.attn.cache, batch)
        return self.o_proj(self.attn(query, batch))


class SharedKVAttention(nn.Module):
    """Has only queries, with which it attends over an earlier layer's cache."""

    def __init__(self, model: "Gemma4ForCausalLM", owner: PagedAttention) -> None:
        super().__init__()
        context, bias, head_dim = model.context, model.config.flag("attention_bias"), owner.spec.head_dim
        queries = context.group.share(model.num_heads, "attention heads", head_dim)
        self.ops = context.ops
        self.q_proj = Linear(context, model.hidden_size, queries, bias)
        self.q_norm = RMSNorm(context, head_dim, model.eps)
        self.borrowed = SharedCache(owner)
        self.o_proj = Linear(context, queries, model.hidden_size, bias)

    def forward(self, x: Tensor, angles: Tensor, batch: Batch) -> Tensor:
        query = self.ops.rotate_query(self.q_proj(x), angles, self.q_norm.norm, self.q_norm.hidden_size)
        return self.o_proj(self.borrowed(query, batch))


class RouterNorm(RMSNorm):
    """The norm before the router's projection. It also loads the router's scale for each expert."""

    def __init__(self, context: LayerContext, hidden_size: int, eps: float, num_experts: int) -> None:
        super().__init__(context, hidden_size, eps)
        self.num_experts = num_experts

    def load(self, weights: Weights, name: str) -> None:
        weight = weights.read(f"{name}.scale", (self.hidden_size,)).float() * self.hidden_size**-0.5
        self.norm = Norm(self.context.vector(weight), None, self.eps)
        scales = weights.read(f"{name}.per_expert_scale", (self.num_experts,))
        self.expert_scales = scales.float().to(self.ops.device)


class Gemma4Experts(SparseMLP):
    """They run beside the dense MLP, with norms of their own."""

    def __init__(self, model: "Gemma4ForCausalLM") -> None:
        config, (count, top_k) = model.config, model.config.experts("top_k_experts")
        sizes = model.hidden_size, config.size("moe_intermediate_size"), count, top_k
        super().__init__(model.context, *sizes, renormalize=True, activation=model.activation)
        self.router = RouterNorm(model.context, model.hidden_size, model.eps, count)
        self.pre_feedforward_layernorm_2 = model.build_norm()
        self.post_feedforward_layernorm_2 = model.build_norm()

    def forward(self, x: Tensor) -> Tensor:
        routing = self.ops.route(self.gate(self.router(x)[0]), self.top_k, self.renormalize)
        routing = self.ops.scale_routing(routing, self.router.expert_scales)
        out = self.experts(self.pre_feedforward_layernorm_2(x)[0], routing)
        return self.post_feedforward_layernorm_2(out)[0]


class LayerScalar(Layer):
    def weight_bytes(self, name: str) -> int:
        return 0

    def load(self, weights: Weights, name: str) -> None:
        value = weights.read(name, (1,)) if weights.has(name) else torch.ones(1)
        require_finite(name, value)
        self.value = float(value)

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.scale(x, self.value)


class Gemma4Layer(GemmaLayer):
    def __init__(self, model: "Gemma4ForCausalLM", index: int) -> None:
        super().__init__(model, index)
        context, hidden_size = model.context, model.hidden_size
        self.ops, self.activation = context.ops, model.activation
        self.layer_scalar = LayerScalar(context)
        self.moe = Gemma4Experts(model) if model.config.flag("enable_moe_block") else None
        if self.moe:
            self.post_feedforward_layernorm_1 = model.build_norm()
        if size := model.per_layer_size:
            self.per_layer_input_gate = Linear(context, hidden_size, size)
            self.per_layer_projection = Linear(context, size, hidden_size)
            self.post_per_layer_input_norm = model.build_norm()

    def feed_forward(self, x: Tensor, unnormed: Tensor, batch: Batch) -> Tensor:
        x = self.run_mlp(x, batch)
        return self.ops.add(self.post_feedforward_layernorm_1(x)[0], self.moe(unnormed)) if self.moe else x

    def forward(
        self, x: Tensor, residual: Tensor | None, angles: Any, batch: Batch, own_input: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        x, total = super().forward(x, residual, angles, batch)
        if own_input is not None:
            total = self.ops.add(x, total)
            x = self.ops.act_mul(self.ops.join(self.per_layer_input_gate(total), own_input), self.activation)
            x = self.post_per_layer_input_norm(self.per_layer_projection(x))[0]
        return self.layer_scalar(x), self.layer_scalar(total)


class PerLayerDecoder(Decoder):
    """Gives each layer an input of its own, made of a second embedding and a projection of the first."""

    def __init__(self, model: "Gemma4ForCausalLM") -> None:
        plain, context, self.size = model.model, model.context, model.per_layer_size
        super().__init__(plain.embed_tokens, plain.rotary_emb, list(plain.layers), plain.norm)
        self.ops, width = context.ops, len(self.layers) * self.size
        vocab_size = model.config.size("vocab_size_per_layer_input", least=model.config.size("vocab_size"))
        self.embed_tokens_per_layer = Embedding(context, vocab_size, width)
        self.per_layer_model_projection = Linear(context, model.hidden_size, width)
        self.per_layer_projection_norm = RMSNorm(context, self.size, model.eps)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        ops, angles, residual = self.ops, self.rotary_emb(batch.positions), None
        projected = ops.scale(self.per_layer_model_projection(x), x.shape[1] ** -0.5)
        projected = self.per_layer_projection_norm(projected.unflatten(1, (-1, self.size)))[0].flatten(1)
        embedded = ops.scale(self.embed_tokens_per_layer(batch.tokens), self.size**0.5)
        inputs = ops.scale(ops.add(projected, embedded), 2**-0.5).split(self.size, 1)
        for index, layer in self.layers.named_children():  # a miniature keeps only some
            x, residual = layer(x, residual, angles, batch, inputs[int(index)])
        return self.norm(x, residual)[0]


class Gemma4ForCausalLM(Gemma3ForCausalLM):
    norms_add_one = False
    defaults: ClassVar[dict[str, Any]] = Gemma3ForCausalLM.defaults | {
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262144,
    }
    shrinkable: ClassVar[dict[str, int]] = Gemma3ForCausalLM.shrinkable | {"vocab_size_per_layer_input": 2048}

    def __init__(self, config: DecoderConfig, context: LayerContext) -> None:
        config, layers = config.with_defaults(self.defaults), config.size("num_hidden_layers")
        self.per_layer_size = config.size("hidden_size_per_layer_input", 0, least=0)
        self.first_shared = layers - config.size("num_kv_shared_layers", 0, least=0, most=layers - 1)
        self._owners: dict[str, PagedAttention] = {}  # the last of each kind that has a cache
        super().__init__(config, context)
        if self.per_layer_size:
            self.model = PerLayerDecoder(self)
            self.pipeline_obstacle = "gives each layer an input that is made from the embeddings"
        # Checkpoints have these also where nothing reads them.
        sharing = "|".join(map(str, range(self.first_shared, layers)))
        self.unused_tensors = (*self.unused_tensors, rf"layers\.({sharing})\.self_attn\.[kv]_(proj|norm)\.")

    def checkpoint_name(self, path: str) -> str:
        return super().checkpoint_name(re.sub(r"\.moe\b", "", path.replace(".moe.gate", ".router.proj")))

    def layer_kinds(self, config: DecoderConfig) -> list[str]:
        return [*config.attention_kinds(period=6)[:-1], FULL]

    def heads(self, index: int) -> tuple[int, int]:
        """A layer's head_dim and number of KV heads."""
        config, head_dim, count = self.config, self.head_dim, self.num_kv_heads
        if config.has("per_layer_config"):
            own = ConfigReader(self._layer_settings(index), f"per_layer_config of {config.origin}")
            head_dim, count = own.size("head_dim", head_dim), own.size("num_key_value_heads", count)
        elif self.kinds[index] == FULL:
            head_dim = config.size("global_head_dim", 512)
            count = (
                config.size("num_global_key_value_heads", count) if config.flag("attention_k_eq_v") else count
            )
        if self.num_heads % count:
            raise config.refuse("num_attention_heads", f"a multiple of the {count} KV heads of layer {index}")
        return head_dim, count

    def _layer_settings(self, index: int) -> dict[str, Any]:
        table = self.config.get("per_layer_config")
        if not isinstance(table, dict) or not all(
            str(layer).isdecimal() and isinstance(own, dict) and own.keys() <= set(_HEAD_KEYS)
            for layer, own in table.items()
        ):
            raise self.config.refuse(
                "per_layer_config", f"{' and '.join(_HEAD_KEYS)} by the number of a layer"
            )
        return next((own for layer, own in table.items() if int(layer) == index), {})

    def build_rotary_of(self, kind: str) -> Rotary:
        heads, *others = {self.heads(index) for index, own in enumerate(self.kinds) if own == kind}
        if others:
            raise self.config.refuse("per_layer_config", f"the same for every layer of {kind}")
        is_stated = kind != FULL or FULL in self.config.values["rope_parameters"]
        defaults = {"rope_theta": 1e4} if is_stated else _GLOBAL_ROPE
        return Rotary(self.context, heads[0], self.config.rope_of(kind, defaults))

    def build_layer(self, index: int) -> nn.Module:
        return Gemma4Layer(self, index)

    def build_attention(self, index: int, **features: Any) -> nn.Module:
        kind = self.kinds[index]
        if index < self.first_shared:
            attention = Gemma4Attention(self, index)
            self._owners[kind] = attention.attn
            return attention
        if kind not in self._owners:
            raise self.config.refuse("num_kv_shared_layers", f"so few that a layer of {kind} keeps its cache")
        return SharedKVAttention(self, self._owners[kind])

    def build_mlp(self, index: int, **features: Any) -> nn.Module:
        is_wide = self.config.flag("use_double_wide_mlp") and index >= self.first_shared
        size = self.config.size("intermediate_size") * (1 + is_wide)
        return GatedMLP(self.context, self.hidden_size, size, activation=self.activation)
