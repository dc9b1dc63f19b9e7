"""config.json in transformers 5's spelling, whichever spelling the file and the user's overrides have."""

import copy
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from jumar.config.reader import Key, holds_settings
from jumar.errors import ConfigError, ModelError

Config = dict[str, Any]
Overrides = Mapping[str, Any] | Callable[[Any], Any]

_RESPELLED = ("dtype", "torch_dtype", "rope_parameters", "rope_scaling", "rope_theta")
# transformers 5 keeps these among the rotary parameters, but they are not part of a scaling method.
_ROPE_BASE = ("rope_theta", "partial_rotary_factor", "full_attention", "sliding_attention")


def normalize(config: Mapping[str, Any], origin: str) -> Config:
    """The config in transformers 5's spelling. `origin` names it in errors."""
    config = dict(config)
    # In a file, transformers lets the new spelling win over the old.
    if config.get("dtype"):
        config.pop("torch_dtype", None)
    rope = config.get("rope_parameters")
    if isinstance(rope, Mapping) and rope.get("rope_theta") is not None:
        config.pop("rope_theta", None)
    if config.get("rope_scaling") is None:
        config.pop("rope_scaling", None)
    return _merge({}, config, origin)


def apply_overrides(config: Config, overrides: Overrides) -> Config:
    if isinstance(overrides, Mapping):
        return _merge(config, overrides, "hf_overrides")
    if not callable(overrides):
        raise ConfigError(f"hf_overrides must be a dict or a function, not {overrides!r}.")
    view = _ConfigView.of(config)
    returned = overrides(view)
    if not isinstance(returned, _ConfigView | None):
        raise ConfigError(f"The hf_overrides function must return the config it was given, not {returned!r}.")
    return _merge(config, (returned or view).changes_from(_ConfigView.of(config)), "hf_overrides")


def changed_keys(before: Mapping[str, Any], after: Mapping[str, Any], place: Key = ()) -> Iterator[Key]:
    for name, value in after.items():
        key = (*place, name)
        if name in before and before[name] == value:
            continue
        if not holds_settings(key, value):
            yield key
        elif isinstance(before.get(name), Mapping):
            yield from changed_keys(before[name], value, key)
        else:  # but for what `normalize` adds
            yield from changed_keys(normalize({}, "hf_overrides"), value, key)


def _is_subconfig(key: str, value: Any) -> bool:
    """Whether this entry is a config of its own. vLLM merges those, and replaces other dicts."""
    return isinstance(value, Mapping) and (key == "text_config" or "model_type" in value)


def _merge(config: Config, changes: Mapping[str, Any], origin: str) -> Config:
    merged = {"dtype": None, **config}
    for key, value in changes.items():
        if isinstance(value, Mapping) and _is_subconfig(key, config.get(key)):
            merged[key] = _merge(config[key], value, origin)
        elif _is_subconfig(key, value):
            merged[key] = normalize(value, origin)
        elif key not in _RESPELLED:
            merged[key] = copy.deepcopy(value)

    for key in ("torch_dtype", "dtype"):
        if key in changes:
            # Overrides may hold a torch.dtype.
            merged["dtype"] = None if changes[key] is None else str(changes[key]).removeprefix("torch.")

    rope = config.get("rope_parameters", {"rope_type": "default"})
    for key in ("rope_parameters", "rope_scaling"):
        if key in changes:
            rope = _merge_rope(rope, changes[key], f"{key} in {origin}")
    if changes.get("rope_theta") is not None:
        rope = {**rope, "rope_theta": changes["rope_theta"]}
    merged["rope_parameters"] = rope
    return merged


def _merge_rope(rope: Config, changes: Any, origin: str) -> Config:
    """Naming a method, or None, replaces the scaling; other changes adjust it. The base frequency stays."""
    if changes is None:
        changes = {"rope_type": "default"}
    if not isinstance(changes, Mapping):
        raise ModelError(f"{origin} must be an object or null, not {changes!r}.")
    given = {key: copy.deepcopy(value) for key, value in changes.items() if value is not None}
    old_spelling = given.pop("type", None)
    if method := given.get("rope_type", old_spelling):
        method = "longrope" if method == "su" else method  # its first name
        return {key: rope[key] for key in _ROPE_BASE if key in rope} | given | {"rope_type": method}
    if "factor" in given and rope["rope_type"] == "default":
        raise ModelError(f'{origin} has a factor but no method. Add one, such as "rope_type": "yarn".')
    return rope | given


class _ConfigView(SimpleNamespace):
    """What an `hf_overrides` function works on: attributes in both spellings, as on a transformers config."""

    @classmethod
    def of(cls, config: Config) -> "_ConfigView":
        view = cls()
        for key, value in config.items():
            setattr(view, key, cls.of(value) if _is_subconfig(key, value) else copy.deepcopy(value))
        rope = config["rope_parameters"]
        scaling = {key: copy.deepcopy(value) for key, value in rope.items() if key not in _ROPE_BASE}
        view.torch_dtype = config["dtype"]
        view.rope_theta = rope.get("rope_theta")
        view.rope_scaling = None if rope["rope_type"] == "default" else scaling
        return view

    def update(self, changes: Mapping[str, Any]) -> None:
        vars(self).update(changes)

    def get_text_config(self) -> "_ConfigView":
        return getattr(self, "text_config", self)

    def changes_from(self, original: "_ConfigView") -> Config:
        """The attributes that differ from the original's; a deleted one counts as None."""
        changes: Config = dict.fromkeys(vars(original).keys() - vars(self).keys())
        for key, value in vars(self).items():
            before = getattr(original, key, None)
            if isinstance(value, _ConfigView):
                changes[key] = value.changes_from(before or _ConfigView())
            elif value != before:
                changes[key] = value
        return changes
