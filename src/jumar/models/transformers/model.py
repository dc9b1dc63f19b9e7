"""A transformers model as a `CausalLM`: building it from its config, checking it, and running it."""

import copy
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, ClassVar, cast

import transformers
from torch import Tensor, nn
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from jumar.config.reader import Watched, holds_settings, is_noting, note_read
from jumar.errors import ConfigError, JumarError, ModelError
from jumar.layers import LayerContext, PagedAttention, Rotary
from jumar.layers.moe import Experts
from jumar.loading.hf_config import Config, normalize
from jumar.loading.model_loader import empty_parameters, load_weights
from jumar.loading.multimodal import flat_name
from jumar.loading.weights import Checkpoint
from jumar.loading.wrapper_config import wrapper_class
from jumar.models.decoder import CausalLM, DecoderConfig
from jumar.models.transformers import ModelDefinition, Unsupported
from jumar.models.transformers.checks import check_model, fake_parameters, from_config
from jumar.models.transformers.forward import body_name, run_body, run_head
from jumar.models.transformers.layers import Replacer
from jumar.models.transformers.weights import StoredWeights, WeightLayout
from jumar.models.transformers.wrappers import FlatNames, TextPart, optional_towers
from jumar.ops.batch import Batch
from jumar.ops.group import Indivisible

# Keys arrive already rotated, and every back end's way into the cache rotates. So the angle is zero.
_NO_ROTATION = {"rope_type": "linear", "rope_theta": 1.0, "factor": math.inf}
_OLD_MASK_BUFFERS = r"\.(attn|attention)\.(masked_)?bias$"
_FEWEST_EXPERTS = 4

_PLAIN_OUTPUTS = {"output_attentions": False, "output_hidden_states": False, "output_router_logits": False}


class TransformersLM(CausalLM):
    definition: ClassVar[ModelDefinition]
    """Set by the subclass that `through_transformers` makes for each model."""

    @classmethod
    def narrowed(cls, config: DecoderConfig, ranks: int) -> dict[str, Any]:
        """Many models take a head's size from `hidden_size`, so that shrinks with the number of heads."""
        changes = super().narrowed(config, ranks)
        if "vocab_size" in changes and config.has("pad_token_id"):
            changes["pad_token_id"] = 0
        # A model's own experts may each get every row. Groups of them would have to stay whole.
        if (
            config.has("num_local_experts")
            and config.has("num_experts_per_tok")
            and not config.has("n_group")
        ):
            enough = max(_FEWEST_EXPERTS, config.size("num_experts_per_tok"))
            changes["num_local_experts"] = min(config.size("num_local_experts"), enough)
        if (least := changes.pop("hidden_size", None)) and config.has("num_attention_heads"):
            heads, hidden_size = config.size("num_attention_heads"), config.size("hidden_size")
            parts = math.gcd(heads, config.size("num_key_value_heads", heads), hidden_size)
            cut = max(n for n in range(1, parts + 1) if not parts % n and hidden_size // n >= least)
            sizes = "hidden_size", "num_attention_heads", "num_key_value_heads"
            changes |= {key: config.size(key) // cut for key in sizes if config.has(key)}
        return changes

    def __init__(self, config: DecoderConfig, context: LayerContext) -> None:
        super().__init__(config, context)
        if context.group.size > 1:
            raise Indivisible("a model that runs through transformers is not split among ranks")
        with _refusing(self.definition):
            root = model = whole = _build(self.definition, config.values)
            text = TextPart(root) if self.definition.wrapper else None
            self._layout = WeightLayout.of(root, text.towers if text else ())
            if text:
                text.drop_towers()
                model, whole = text.lm, text.whole
            body = getattr(model, body_name(model))
            decoder = text.decoder if text else body
            found = check_model(model, self.definition.max_len, whole, decoder)
            if found.vocab_size != (tokens := model.config.get_text_config().vocab_size):
                raise Unsupported(f"it has {found.vocab_size} logits for {tokens} tokens")

        if context.weight_format.prequantized:  # only now is it known that floats would do
            raise ConfigError(
                f"{self.definition.cause}{self.definition.name} is quantized in the {context.quantization.format} "
                "format, and runs through transformers, which here takes only floats. Use a float checkpoint, "
                "with quantization='int8' if you wish."
            )

        replaced = Replacer(model, context, found.usage).replace()
        for module, call in found.attention.items():
            module.paged_attention = PagedAttention(context, call.spec, call.scale, call.soft_cap)
        head_dims = {call.spec.head_dim for call in found.attention.values()}
        self.no_rotation = nn.ModuleDict(
            {str(dim): Rotary(context, dim, _NO_ROTATION) for dim in sorted(head_dims)}
        )
        self.transformers: Any = root
        paths = {module: path for path, module in root.named_modules()}
        self._lm_path, self._body_path = paths[model], paths[body if found.needs_ids else decoder]
        self._needs_ids = found.needs_ids
        self.hidden_size = found.hidden_size
        # A model's own experts would work on whatever the skipped rows hold, and want all of torch's threads.
        has_own_experts = any(parameter.dim() > 2 for parameter in model.parameters())
        self.keeps_rows_apart = not has_own_experts and found.rearranging.isdisjoint(
            [*replaced, *model.modules()]
        )
        if not self.keeps_rows_apart:
            self.lora_obstacle = "runs through transformers, whose code for it regroups a batch's rows"
        self._output_class = found.output_class
        ignored = root._keys_to_ignore_on_load_unexpected or ()
        self.unused_tensors = (*self.unused_tensors, _OLD_MASK_BUFFERS, *ignored)

    @property
    def _lm(self) -> Any:
        """The module that holds the body and the head."""
        return self.transformers.get_submodule(self._lm_path)

    def checkpoint_name(self, path: str) -> str:
        return flat_name(_own_name(path)) if self.definition.wrapper else _own_name(path)

    def load_checkpoint(self, checkpoint: Checkpoint) -> None:
        experts = {path for path, module in self.transformers.named_modules() if isinstance(module, Experts)}
        weights = StoredWeights(checkpoint, self._layout, experts)
        load_weights(self, self.context, weights, _own_name)
        if not self.definition.generates:
            weights.discard_under(f"{self._lm_path}.lm_head.".lstrip("."))

    def must_untie(self, checkpoint: Checkpoint) -> bool:
        for first, second in StoredWeights(checkpoint, self._layout, ()).copies:
            if not checkpoint.differ(first, second):
                continue
            if self.config.get("tie_word_embeddings") is False:
                raise ModelError(
                    f"The model's code ties {second} to {first}, but the checkpoint has different values for "
                    "them. Check that the code and the weights belong together."
                )
            return True
        return False

    def embed(self, ids: Tensor) -> Tensor:
        return self._lm.get_input_embeddings()(ids)

    def forward(self, embeddings: Tensor, batch: Batch) -> Tensor:
        angles = {int(dim): rotary(batch.positions) for dim, rotary in self.no_rotation.items()}
        attention = partial(self._attend, batch, angles)
        tokens = cast(Tensor, batch.tokens) if self._needs_ids else embeddings
        body = self.transformers.get_submodule(self._body_path)
        return run_body(body, tokens, batch.positions, attention)[0].squeeze(1)

    def _attend(
        self,
        batch: Batch,
        angles: dict[int, Tensor],
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Any,
        options: dict[str, Any],
    ) -> Tensor:
        ops, layer = self.context.ops, module.paged_attention
        q, k, v = (x.flatten(1).to(ops.activation_dtype) for x in (query, key, value))
        batch = batch.for_cache(layer.spec)
        q = ops.rotate_and_cache(q, k, v, angles[layer.spec.head_dim], None, None, layer.cache, batch)
        sinks = options.get("s_aux")
        return layer(q, batch, None if sinks is None else sinks.float()).view(
            len(query), 1, query.shape[1], -1
        )

    def logits(self, hidden: Tensor) -> Tensor:
        return run_head(self._lm, hidden, self._output_class)


def _own_name(path: str) -> str:
    """What transformers calls the module."""
    return path.partition(".")[2] if path.startswith("transformers") else path


@contextmanager
def _refusing(definition: ModelDefinition) -> Iterator[None]:
    """Whatever goes wrong in transformers' code becomes a refusal of the model."""
    try:
        yield
    except JumarError:
        raise
    except Unsupported as reason:
        raise definition.refusal(reason) from None
    except Exception as error:
        detail = f"{type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}"
        raise definition.refusal(f"building it and running it row by row failed with {detail}") from error


def flat_names(definition: ModelDefinition, settings: Config) -> FlatNames | None:
    """The names of a wrapper's tensors in its language model, if on text it computes just what that does."""
    with _refusing(definition), empty_parameters():
        return TextPart(_build(definition, settings)).flat_names()


def _build(definition: ModelDefinition, settings: Config) -> Any:
    """transformers' own model, with fake parameters. `settings` is the config with the user's overrides."""
    ties = settings.get("tie_word_embeddings")
    settings = {key: value for key, value in settings.items() if key not in definition.wrapper_keys}
    values = _overridden(definition.config, settings)
    if definition.wrapper_keys and not definition.wrapper and ties is not None:
        values["tie_word_embeddings"] = ties
    whole = definition.wrapper.with_text(values, ties is not False) if definition.wrapper else values
    if whole.get("is_encoder_decoder"):
        raise Unsupported("it is an encoder-decoder")
    config_class, model_class = _classes(definition, whole)
    config = config_class.from_dict(config_class._decode_special_floats(copy.deepcopy(whole)))
    text = config.get_text_config()
    for part in (config, text):
        if getattr(part, "is_encoder_decoder", False) or getattr(part, "add_cross_attention", False):
            raise Unsupported("it is an encoder-decoder")
        part.update({key: value for key, value in _PLAIN_OUTPUTS.items() if getattr(part, key, False)})
        part.return_dict = True
    if text is not config and not definition.wrapper:
        raise Unsupported("it has parts other than a text decoder")
    if is_noting():
        _watch(text, values, _changes(definition.config, settings))
    with optional_towers() if definition.wrapper else nullcontext():
        model = from_config(model_class, config)
    fake_parameters(model)
    return model


def _watch(config: Any, values: Config, changed: Iterable[str]) -> None:
    """Note what the config's class has made use of, and from now on what the model reads."""
    made = config.to_dict()
    for name in values.keys() & changed:
        # A class may turn a key into others, and never look at it again.
        others = copy.deepcopy({key: value for key, value in values.items() if key != name})
        try:
            without = config.from_dict(config._decode_special_floats(others)).to_dict()
        except Exception:  # whichever its validation raises
            without = {}
        if without | {name: None} != made | {name: None}:
            note_read(name)
    for name, value in vars(config).items():
        if holds_settings((name,), value):
            vars(config)[name] = Watched(value, (name,))

    original: Any = type(config)

    def read(self: Any, name: str) -> Any:
        note_read(name)
        return original.__getattribute__(self, name)

    # transformers looks classes up by name.
    members = {"__getattribute__": read, "__module__": original.__module__}
    config.__class__ = type(original.__name__, (original,), members)


def _classes(definition: ModelDefinition, values: Config) -> tuple[Any, Any]:
    """The config's class and the model's. transformers' go first, as a repository's are often too old."""
    kind, remote = values.get("model_type"), values.get("auto_map") or {}
    if isinstance(kind, str) and kind in transformers.CONFIG_MAPPING:
        config_class = transformers.CONFIG_MAPPING[kind]
        model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(config_class, None)
        model_class = wrapper_class(kind) if definition.wrapper or not model_class else model_class
        # A pooling model runs on the language model that has the same body.
        any_name = definition.wrapper_keys or not (
            definition.architectures and (definition.generates or remote)
        )
        if model_class and (any_name or model_class.__name__ in definition.architectures):
            return config_class, model_class
    if "AutoModelForCausalLM" not in remote:
        raise Unsupported(
            f"transformers {transformers.__version__} has no decoder-only language model of that name "
            f"for the model_type {kind!r}"
        )
    if definition.code_folder is None:
        raise Unsupported(
            "it is defined by Python code in its repository. Read that code, and pass trust_remote_code=True "
            "(--trust-remote-code) to let it run"
        )
    model_class = get_class_from_dynamic_module(remote["AutoModelForCausalLM"], definition.code_folder)
    if "AutoConfig" in remote:
        return get_class_from_dynamic_module(remote["AutoConfig"], definition.code_folder), model_class
    return model_class.config_class, model_class


def _changes(file: Config, settings: Config) -> Config:
    unchanged = normalize(file, "config.json")
    return {key: value for key, value in settings.items() if (key, value) not in unchanged.items()}


def _overridden(file: Config, settings: Config) -> Config:
    """The file with the user's changes, in the file's own spelling."""
    changes = _changes(file, settings)
    values = copy.deepcopy(file | changes)
    if "rope_parameters" not in changes:
        return values
    rope = values.pop("rope_parameters")
    by_layer_type = {key: value for key, value in rope.items() if isinstance(value, dict)}
    if by_layer_type and rope != by_layer_type | {"rope_type": "default"}:
        raise Unsupported(
            f"its rotary settings are by layer type, so hf_overrides must name {' or '.join(by_layer_type)} "
            "in rope_parameters"
        )
    values.pop("rope_scaling", None)
    values.pop("rope_theta", None)
    if by_layer_type or "rope_parameters" in file:
        return values | {"rope_parameters": by_layer_type or rope}
    base = {"rope_theta": rope.pop("rope_theta")} if "rope_theta" in rope else {}
    return values | base | {"rope_scaling": None if rope == {"rope_type": "default"} else rope}
