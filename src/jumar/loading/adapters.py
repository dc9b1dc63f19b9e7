"""Reads a LoRA adapter that PEFT has saved, and checks it against the model. It imports no torch."""

import hashlib
import math
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from jumar.config.declarations import brief
from jumar.config.reader import ConfigReader
from jumar.errors import ModelError
from jumar.loading.files import read_json, refuse_lfs_pointer
from jumar.loading.hub import open_repository
from jumar.loading.multimodal import flat_name
from jumar.loading.safetensors import StoredTensor, damaged, read_header
from jumar.steps import Adapter, AdapterTarget

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_TENSOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<factor>[AB])\.weight")
_BODY = re.compile(r"^(model|bert|roberta|mpnet|distilbert)\.")
_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}

_APPLIED = "peft_type r lora_alpha use_rslora rank_pattern alpha_pattern bias init_lora_weights"
_HARMLESS = (
    # Labels
    "auto_mapping base_model_name_or_path peft_version revision task_type",
    # Which layers it has, which its tensors say too
    "target_modules exclude_modules layers_pattern layers_to_transform fan_in_fan_out ensure_weight_tying",
    # How it was trained
    "inference_mode lora_dropout megatron_core qalora_group_size runtime_config",
    "astra_config corda_config eva_config loftq_config lora_ga_config",
)
_KNOWN = {name for names in (_APPLIED, *_HARMLESS) for name in names.split()}
# The other initializations, such as PiSSA, also change the base model's weights.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_MERGE = "Merge it into the model with PEFT's merge_and_unload."


def target_name(module: str) -> str:
    """One name for a layer, whether it was trained under a head, in the bare body or in a multimodal wrapper."""
    return _BODY.sub("", flat_name(module))


class AdapterFiles:
    """An adapter in a folder or on a hub. Opening it checks its settings, and fetches no weights."""

    def __init__(self, path: str, max_rank: int, download_dir: str | None = None) -> None:
        self._name = f"The adapter {path}"
        self._max_rank = max_rank
        try:
            self._repository = open_repository(path, None, download_dir)
        except ModelError:
            raise ModelError(f"There is no adapter {brief(path)}. Give its folder or its hub id.") from None
        file = self._fetch(CONFIG, "Give a folder that PEFT's save_pretrained has written.")
        self._config = ConfigReader(read_json(file), f"{CONFIG} of {path}", remedy="")
        self._check_settings()

    def read(self, targets: dict[str, AdapterTarget]) -> Adapter:
        """Every tensor must belong to one of the targets."""
        file = self._fetch(WEIGHTS, "Save it again with safe_serialization=True.")
        refuse_lfs_pointer(file)
        pairs: dict[str, dict[str, StoredTensor]] = {}
        for name, stored in sorted(read_header(file).items()):
            if not (match := _TENSOR.fullmatch(name)):
                raise ModelError(
                    f"{self._name} has the tensor {name!r}, which is not the lora_A or lora_B of a linear "
                    f"layer. {_MERGE}"
                )
            pairs.setdefault(match["module"], {})[match["factor"]] = stored
        if not pairs:
            raise ModelError(f"{self._name} has no tensors. Save it again.")
        factors, digest = {}, hashlib.sha256()
        for module, pair in pairs.items():
            if (name := target_name(module)) in factors:
                raise ModelError(f"{self._name} has {name} under two names. Save it again.")
            a, b = factors[name] = self._read_pair(module, pair, targets.get(name))
            for part in (f"{name} {a.shape} {b.shape}".encode(), a.data, b.data):
                digest.update(part)
        return Adapter(digest.digest(), factors)

    def _fetch(self, filename: str, remedy: str) -> Path:
        if not (file := self._repository.fetch(filename)):
            raise ModelError(f"{self._name} has no {filename}. {self._repository.listing_error or remedy}")
        return file

    def _check_settings(self) -> None:
        config = self._config
        lacking = [key for key, value in config.values.items() if value and key not in _KNOWN]
        if config.get("peft_type", "LORA") != "LORA":
            lacking = ["peft_type"]
        if config.get("bias", "none") != "none":
            lacking.append("bias")
        if config.get("init_lora_weights", True) not in _PLAIN_INITIALIZATIONS:
            lacking.append("init_lora_weights")
        if lacking:
            settings = ", ".join(f"{key}={brief(config.values[key])}" for key in lacking)
            raise ModelError(f"{self._name} sets {settings}, which Jumar does not support. {_MERGE}")
        ranks = self._patterns("rank_pattern", ConfigReader.size)
        alphas = self._patterns("alpha_pattern", ConfigReader.number)
        self._rank_of = partial(_first_match, ranks, config.size("r", 8))
        self._alpha_of = partial(_first_match, alphas, config.number("lora_alpha", 8))
        if not ranks:  # patterns may leave `r` to no layer
            self._check_rank(config.size("r", 8))

    def _patterns(self, key: str, read: Callable[[ConfigReader, str], float]) -> dict[re.Pattern[str], float]:
        given = self._config.get(key, {})
        if not isinstance(given, dict):
            raise self._config.refuse(key, "an object")
        values = ConfigReader(given, f"{key} in {self._config.origin}", remedy="")
        try:
            return {re.compile(rf"(.*\.)?({pattern})"): read(values, pattern) for pattern in given}
        except re.error:
            raise self._config.refuse(key, "an object whose keys are regular expressions") from None

    def _check_rank(self, rank: int) -> None:
        if rank > self._max_rank:
            raise ModelError(
                f"{self._name} has rank {rank}, but max_lora_rank is {self._max_rank}. Raise max_lora_rank."
            )

    def _read_pair(
        self, module: str, pair: dict[str, StoredTensor], target: AdapterTarget | None
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        if target is None:
            raise ModelError(
                f"{self._name} changes {module}, which is not among the model's layers that take adapters: "
                "embeddings, heads, routed experts and vision towers take none. Check that it was "
                f"trained on this model. If so: {_MERGE}"
            )
        self._check_rank(rank := int(self._rank_of(module)))
        for factor, shape in {"A": (rank, target.in_features), "B": (target.out_features, rank)}.items():
            if (found := pair[factor].shape if factor in pair else "missing") != shape:
                raise ModelError(
                    f"{self._name} does not fit the model: {module}.lora_{factor} should have the shape "
                    f"{shape}, but is {found}. Check that it was trained on this model."
                )
        scale = self._alpha_of(module) / (math.sqrt(rank) if self._config.flag("use_rslora") else rank)
        with np.errstate(over="ignore", invalid="ignore"):
            a, b = (_read_floats(f"{module}.lora_{factor}", pair[factor]) for factor in "AB")
            b = b * np.float32(scale)
        if not all(np.abs(values).max() <= target.largest for values in (a, b)):
            raise ModelError(
                f"{self._name} has values in {module} that are NaN, infinite or above {target.largest:g}. "
                "Train it again, or if they are finite set lora_dtype to bfloat16."
            )
        return a, b


def _first_match(patterns: dict[re.Pattern[str], float], default: float, module: str) -> float:
    return next((value for pattern, value in patterns.items() if pattern.fullmatch(module)), default)


def _read_floats(name: str, stored: StoredTensor) -> NDArray[np.float32]:
    if stored.dtype not in _FLOATS:
        raise ModelError(f"{name} in {stored.path} is stored as {stored.dtype}. Save the adapter as floats.")
    dtype, count = np.dtype(_FLOATS[stored.dtype]), math.prod(stored.shape)
    try:
        values = np.fromfile(stored.path, dtype, count, offset=stored.start)
    except OSError as error:
        raise ModelError(f"Cannot read {stored.path}: {error.strerror}.") from error
    if not values.nbytes == stored.end - stored.start == count * dtype.itemsize:
        raise damaged(stored.path, f"gives a wrong size for {name!r}")
    if stored.dtype == "BF16":
        values = (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32, copy=False).reshape(stored.shape)
