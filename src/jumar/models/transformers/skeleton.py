"""transformers' own model for a config, without its weights."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from jumar.config.reads import Watched, holds_settings, is_noting, note_read
from jumar.loading.hf_config import Config, normalize
from jumar.models.transformers.origin import Origin, Unsupported

_PLAIN_OUTPUTS = {"output_attentions": False, "output_hidden_states": False, "output_router_logits": False}


def build_skeleton(origin: Origin, settings: Config) -> Any:
    """`settings` is the config with the user's overrides. Call this under `empty_parameters`."""
    values = _overridden(origin.config, settings)
    if values.get("is_encoder_decoder"):
        raise Unsupported("it is an encoder-decoder")
    config_class, model_class = _classes(origin, values)
    config = config_class.from_dict(config_class._decode_special_floats(values))
    if getattr(config, "is_encoder_decoder", False) or getattr(config, "add_cross_attention", False):
        raise Unsupported("it is an encoder-decoder")
    if config.get_text_config() is not config:
        raise Unsupported("it has parts other than a text decoder")
    config.update({key: value for key, value in _PLAIN_OUTPUTS.items() if getattr(config, key, False)})
    config.return_dict = True
    if is_noting():
        _watch(config, values, _changes(origin.config, settings))
    with torch.random.fork_rng(devices=[]):
        model = model_class._from_config(
            config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
    return model.eval()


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


def _classes(origin: Origin, values: Config) -> tuple[Any, Any]:
    """transformers' classes go before a repository's, which often date from before its attention interface."""
    kind, remote = values.get("model_type"), values.get("auto_map") or {}
    if isinstance(kind, str) and kind in transformers.CONFIG_MAPPING:
        config_class = transformers.CONFIG_MAPPING[kind]
        model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(config_class, None)
        # A pooling model runs on the language model that has the same body.
        any_name = not (origin.architectures and (origin.generates or remote))
        if model_class and (any_name or model_class.__name__ in origin.architectures):
            return config_class, model_class
    if "AutoModelForCausalLM" not in remote:
        raise Unsupported(
            f"transformers {transformers.__version__} has no decoder-only language model of that name "
            f"for the model_type {kind!r}"
        )
    if origin.code_folder is None:
        raise Unsupported(
            "it is defined by Python code in its repository. Read that code, and pass trust_remote_code=True "
            "(--trust-remote-code) to let it run"
        )
    model_class = get_class_from_dynamic_module(remote["AutoModelForCausalLM"], origin.code_folder)
    if "AutoConfig" in remote:
        return get_class_from_dynamic_module(remote["AutoConfig"], origin.code_folder), model_class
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
