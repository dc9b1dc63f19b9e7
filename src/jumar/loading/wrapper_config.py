"""Reads the config of a multimodal checkpoint that is not among `WRAPPERS`, through transformers.

transformers knows where each wrapper keeps its language model's settings, and the values that a file leaves out.
It is imported only for a config that has parts.
"""

import copy
import json
from collections.abc import Iterator
from functools import reduce
from importlib import metadata
from operator import getitem
from typing import Any, NamedTuple

from jumar.config.reader import Key
from jumar.errors import ModelError
from jumar.loading.hf_config import Config

OLDEST_TRANSFORMERS = (5, 27)

OUTER_KEYS = frozenset({"model_type", "architectures", "dtype", "eos_token_id", "tie_word_embeddings"})
"""What the wrapper's own config has a say in, although its language model's has the same key."""

_FORMATS = {"quantization_config", "compression_config"}
_OF_THE_CHECKPOINT = (*sorted(_FORMATS), "id2label", "num_labels", "problem_type")
_PARTS = {"text_config", "vision_config", "audio_config"}
_AUTO_CLASSES = "MULTIMODAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ"


class WrapperConfig(NamedTuple):
    whole: Config
    """As transformers would save it, with every default."""
    place: Key
    """The keys that lead to the language model's settings. There are none if those are at the top."""

    @property
    def text(self) -> Config:
        return reduce(getitem, self.place, self.whole)

    def nested(self, file: Config) -> Config:
        """The file in the usual form, with the language model's settings under `text_config`.

        The wrapper's other keys are left out, as a tower's `head_dim` would be taken for the language model's.
        """
        outer = {key: self.whole[key] for key in sorted(OUTER_KEYS) if key in self.whole}
        own = {key: file[key] for key in _OF_THE_CHECKPOINT if file.get(key)}
        return (
            outer | own | {"text_config": {key: value for key, value in self.text.items() if key not in own}}
        )

    def with_text(self, text: Config, may_tie: bool) -> Config:
        """The whole config around other settings. Any level's `tie_word_embeddings` may be the one that counts."""
        levels = [copy.deepcopy(self.whole)]
        for key in self.place:
            levels.append(levels[-1][key])
        levels[-1].clear()
        levels[-1].update(text)
        for level in () if may_tie else levels:
            level["tie_word_embeddings"] = False
        return levels[0]


def missing_transformers() -> str | None:
    """Why the package cannot be used, and the remedy. None if it can."""
    try:
        version = metadata.version("transformers")
    except metadata.PackageNotFoundError:
        problem = "that package is not installed"
    else:
        if tuple(map(int, version.split(".")[:2])) >= OLDEST_TRANSFORMERS:
            return None
        problem = f"version {version} is installed, and {'.'.join(map(str, OLDEST_TRANSFORMERS))} is needed"
    return f"{problem}. Install Jumar's extra with pip install '.[transformers]'"


def has_parts(file: Config) -> bool:
    """Whether it may be a wrapper's. A text model's config has objects too, such as one for its drafts."""
    nested = {key for key, value in file.items() if key.endswith("_config") and isinstance(value, dict)}
    is_text = "ForCausalLM" in str(file.get("architectures"))
    return bool(nested & _PARTS or (not is_text and nested - _FORMATS))


def wrapper_class(kind: str) -> Any:
    """transformers' class that generates text for this `model_type`, if it has one."""
    import transformers
    from transformers.models.auto import modeling_auto

    tables = (getattr(modeling_auto, f"MODEL_FOR_{name}_MAPPING_NAMES") for name in _AUTO_CLASSES)
    return next((getattr(transformers, table[kind]) for table in tables if kind in table), None)


def _places(config: Any, wanted: Any, place: Key = ()) -> Iterator[Key]:
    if config is wanted:
        yield place
    for name in getattr(config, "sub_configs", ()):
        yield from _places(getattr(config, name, None), wanted, (*place, name))


def read_wrapper_config(file: Config, origin: str) -> WrapperConfig | None:
    """None unless transformers is there and knows the file as a wrapper's."""
    kind = file.get("model_type")
    if not isinstance(kind, str) or not has_parts(file) or missing_transformers():
        return None
    try:
        if not (model_class := wrapper_class(kind)):
            return None
        config_class = model_class.config_class
        config = config_class.from_dict(config_class._decode_special_floats(copy.deepcopy(file)))
        text = config.get_text_config()
        whole = json.loads(config.to_json_string(use_diff=False))
    except Exception as error:  # whichever its validation raises
        detail = " ".join(str(error).split())
        raise ModelError(f"transformers cannot read {origin} as a config of {kind}: {detail}") from error
    place = next(_places(config, text), None)
    return None if place is None or not hasattr(text, "vocab_size") else WrapperConfig(whole, place)
