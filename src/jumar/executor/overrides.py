"""Refusing the keys of `hf_overrides` that nothing reads."""

import torch

from jumar.config.declarations import suggestion
from jumar.config.reads import Key, noting_reads
from jumar.errors import ConfigError
from jumar.ops.group import Group
from jumar.ops.operators import Operators
from jumar.worker.spec import WorkerSpec

_READ_ELSEWHERE = {("dtype",), ("auto_map",)}
# The model reads these under their newer names.
_OLDER_SPELLINGS = {("rope_theta",), ("rope_scaling",), ("torch_dtype",), ("rope_parameters", "type")}


def check_overrides(spec: WorkerSpec) -> None:
    """The layers know what they read, so the way to ask is to lay the model out."""
    known = spec.model.keys_read | _READ_ELSEWHERE
    hf = spec.model.hf
    if (
        ("id2label",) in known
        and isinstance(hf.get("id2label"), dict)
        and len(hf["id2label"]) == hf.get("num_labels")
    ):
        known |= {("num_labels",)}  # the names count, and this agrees with them
    if known.issuperset(spec.model.overridden):
        return
    with noting_reads() as reads:
        spec.build(Operators(torch.device("cpu")), torch.float32, Group(0, 1))
    known |= reads
    if unread := [key for key in spec.model.overridden if key not in known]:
        raise ConfigError(
            f"hf_overrides: nothing reads {', '.join(map('.'.join, unread))} in {spec.model.name} with these "
            f"settings{_remedy(unread[0], known | _OLDER_SPELLINGS)}"
        )


def _remedy(key: Key, known: frozenset[Key]) -> str:
    if elsewhere := sorted(other for other in known if other[-1] == key[-1] and other != key):
        return f"; did you mean {'.'.join(elsewhere[0])}?"
    if key[-1] in ("bos_token_id", "pad_token_id"):  # no misspellings of eos_token_id
        return "; leave that out."
    beside = sorted(other[-1] for other in known if other[:-1] == key[:-1] and other != key)
    return suggestion(key[-1], beside) or "; leave that out."
