"""The configs of the models that take images, which are Qwen2-VL and Qwen2.5-VL."""

import math
from dataclasses import replace
from typing import Any

from jumar.config.declarations import brief
from jumar.config.images import ImageSettings, PixelRange, image_limit
from jumar.config.media import MediaRules
from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.errors import ConfigError, ModelError
from jumar.loading.files import read_json
from jumar.loading.hf_config import Config, Overrides, apply_overrides
from jumar.loading.hub import ModelSource

_MARKER = "<|vision_start|><|image_pad|><|vision_end|>"
_OUTER_ONLY = ("model_type", "architectures", "vision_config")

# transformers' defaults, for what the files leave out.
_PIXELS = PixelRange(56 * 56, 28 * 28 * 1280)
_MEAN = 0.48145466, 0.4578275, 0.40821073
_DEVIATION = 0.26862954, 0.26130258, 0.27577711
_BICUBIC = 3


def takes_images(hf: Config) -> bool:
    return hf.get("model_type") in ("qwen2_vl", "qwen2_5_vl")


def flat_config(hf: Config, overrides: Overrides | None) -> Config:
    """The language model's settings at the top level, whether the file and the overrides nest them or not."""
    text = hf["text_config"] if isinstance(hf.get("text_config"), dict) else hf
    # A nested config repeats some of the outer one's keys as null.
    text = {
        key: value
        for key, value in text.items()
        if key not in (*_OUTER_ONLY, "text_config") and (value is not None or key not in hf)
    }
    flat = {"rms_norm_eps": 1e-5} | hf | text
    flat["tie_word_embeddings"] = hf.get("tie_word_embeddings") or text.get("tie_word_embeddings")
    text["dtype"] = flat["dtype"]
    flat = apply_overrides(flat | {"text_config": text}, overrides or {})
    flat |= {key: value for key, value in (flat.pop("text_config") or {}).items() if value != text.get(key)}

    sections = text["rope_parameters"].get("mrope_section", [16, 24, 24])
    rope = {"rope_theta": 1e6, "mrope_section": sections} | flat["rope_parameters"]
    if rope["rope_type"] == "mrope":  # the older name for no scaling
        rope["rope_type"] = "default"
    return flat | {"rope_parameters": rope}


def with_images(model: ModelConfig, source: ModelSource, options: EngineOptions) -> ModelConfig:
    """With a limit of no images, the model is one for text, and its tower is never loaded."""
    MediaRules(options.allowed_media_domains, options.allowed_local_media_path)  # a slip costs no model load
    if not (image_limit(options.limit_mm_per_prompt) and takes_images(model.hf)):
        return model
    origin, processor = _processor_config(source)
    vision = model.hf.get("vision_config") or {}
    if not isinstance(vision, dict):
        raise ModelError(f"vision_config in config.json must be an object, not {brief(vision)}.")
    patch, merge = _whole(vision, "patch_size", 14), _whole(vision, "spatial_merge_size", 2)

    sizes = {key: processor.get(key) for key in ("min_pixels", "max_pixels", "size")}
    pixels = _PIXELS.changed(sizes, lambda problem: ModelError(f"{origin} {problem}.")).changed(
        options.mm_processor_kwargs or {}, lambda problem: ConfigError(f"mm_processor_kwargs {problem}")
    )
    gain, offset = _normalization(processor, origin)
    resample = processor.get("resample", _BICUBIC)
    if resample not in range(6):
        raise ModelError(
            f"resample in {origin} must be one of Pillow's filters, 0 to 5, not {brief(resample)}."
        )
    settings = ImageSettings(
        token_id=_whole(model.hf, "image_token_id", 151655),
        video_token_id=_whole(model.hf, "video_token_id", 151656),
        marker=_MARKER,
        patch_size=patch,
        merge_size=merge,
        pixels=pixels,
        resample=resample,
        gain=gain,
        offset=offset,
        most_tokens=min(pixels.most_tokens(patch * merge), options.max_model_len or model.max_model_len),
    )
    return replace(model, images=settings)


def _processor_config(source: ModelSource) -> tuple[str, Config]:
    """transformers 5 nests the image processor's settings in the whole processor's file."""
    if (path := source.file("processor_config.json")) and isinstance(
        nested := read_json(path).get("image_processor"), dict
    ):
        return str(path), nested
    path = source.file("preprocessor_config.json")
    return str(path), read_json(path) if path else {}


def _whole(config: Config, key: str, default: int) -> int:
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or value < 1:
        raise ModelError(f"{key} in config.json must be a positive whole number, not {brief(value)}.")
    return value


def _normalization(processor: Config, origin: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
    def by_channel(key: str, switch: str, default: Any, neutral: float) -> list[float]:
        value = neutral if processor.get(switch) is False else processor.get(key) or default
        values = list(value) if isinstance(value, list | tuple) else [value] * 3
        is_sound = len(values) == 3 and all(isinstance(v, int | float) and math.isfinite(v) for v in values)
        if not is_sound or (neutral and 0 in values):
            raise ModelError(
                f"{key} in {origin} must be a number or one for each channel, not {brief(value)}."
            )
        return values

    scales = by_channel("rescale_factor", "do_rescale", 1 / 255, 1)
    means = by_channel("image_mean", "do_normalize", _MEAN, 0)
    deviations = by_channel("image_std", "do_normalize", _DEVIATION, 1)
    return (
        tuple(scale / deviation for scale, deviation in zip(scales, deviations, strict=True)),
        tuple(-mean / deviation for mean, deviation in zip(means, deviations, strict=True)),
    )
