"""How images are scaled and cut for the models whose vision tower Jumar has."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from jumar.config.images import ImageSettings, MediaRules, PixelRange, image_limit
from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.config.reader import ConfigReader
from jumar.errors import ConfigError, ModelError
from jumar.loading.files import read_json
from jumar.loading.hf_config import Config
from jumar.loading.hub import ModelSource

_MARKER = "<|vision_start|><|image_pad|><|vision_end|>"

# transformers' defaults, for what the files leave out.
_PIXELS = PixelRange(56 * 56, 28 * 28 * 1280)
_MEAN = 0.48145466, 0.4578275, 0.40821073
_DEVIATION = 0.26862954, 0.26130258, 0.27577711
_BICUBIC = 3


class _Family(NamedTuple):
    """What a family's models have where their files do not say."""

    image_token_id: int
    patch_size: int
    processor: Config
    """For a checkpoint with no processor's file at all: that of the published models."""


_QWEN2 = _Family(151655, 14, {})
_QWEN3 = _Family(151655, 16, {"min_pixels": 2**16, "max_pixels": 2**24, "image_mean": 0.5, "image_std": 0.5})
_QWEN3_5 = _QWEN3._replace(image_token_id=248056)
_FAMILIES = {
    "qwen2_5_vl": _QWEN2,
    "qwen2_vl": _QWEN2,
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_vl": _QWEN3,
    "qwen3_vl_moe": _QWEN3,
}


def takes_images(model: ModelConfig) -> bool:
    return str(model.hf.get("model_type")) in _FAMILIES and not model.is_alone


def with_images(model: ModelConfig, source: ModelSource, options: EngineOptions) -> ModelConfig:
    """The config with `images` filled in. With a limit of no images it stays one for text, and no tower is loaded."""
    MediaRules(options.allowed_media_domains, options.allowed_local_media_path)  # a slip costs no model load
    if not (image_limit(options.limit_mm_per_prompt) and takes_images(model)):
        return model
    config, family = ConfigReader(model.hf), _FAMILIES[model.hf["model_type"]]
    processor = _processor_config(source, family)
    if not isinstance(model.hf.get("vision_config") or {}, dict):
        raise config.refuse("vision_config", "an object")
    vision = ConfigReader(model.hf.get("vision_config") or {})
    patch, merge = vision.size("patch_size", family.patch_size), vision.size("spatial_merge_size", 2)

    sizes = {key: processor.get(key) for key in ("min_pixels", "max_pixels", "size")}
    pixels = _PIXELS.changed(sizes, processor.origin, ModelError)
    pixels = pixels.changed(options.mm_processor_kwargs or {}, "mm_processor_kwargs", ConfigError)
    gain, offset = _normalization(processor)
    settings = ImageSettings(
        token_id=config.size("image_token_id", family.image_token_id),
        video_token_id=config.size("video_token_id", family.image_token_id + 1),
        marker=_MARKER,
        patch_size=patch,
        merge_size=merge,
        pixels=pixels,
        resample=processor.size("resample", _BICUBIC, least=0, most=5),
        gain=gain,
        offset=offset,
        most_tokens=min(pixels.most_tokens(patch * merge), options.max_model_len or model.max_model_len),
    )
    return replace(model, images=settings)


def _processor_config(source: ModelSource, family: _Family) -> ConfigReader:
    """The image processor's settings, which transformers 5 nests in the whole processor's file."""
    path = source.file("processor_config.json")
    settings = read_json(path).get("image_processor") if path else None
    if not isinstance(settings, dict):
        path = source.file("preprocessor_config.json")
        settings = read_json(path) if path else family.processor
    return ConfigReader(settings, str(path), "Correct it.")


def _normalization(processor: ConfigReader) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's gain and offset, which rescale and normalize in one."""

    def by_channel(key: str, switch: str, default: Any, neutral: float) -> list[float]:
        value = neutral if processor.get(switch) is False else processor.get(key) or default
        values = list(value) if isinstance(value, list | tuple) else [value] * 3
        is_sound = len(values) == 3 and all(isinstance(v, int | float) and math.isfinite(v) for v in values)
        if not is_sound or (neutral and 0 in values):
            raise processor.refuse(key, "a number or one for each channel")
        return values

    scales = by_channel("rescale_factor", "do_rescale", 1 / 255, 1)
    means = by_channel("image_mean", "do_normalize", _MEAN, 0)
    deviations = by_channel("image_std", "do_normalize", _DEVIATION, 1)
    return (
        tuple(scale / deviation for scale, deviation in zip(scales, deviations, strict=True)),
        tuple(-mean / deviation for mean, deviation in zip(means, deviations, strict=True)),
    )
