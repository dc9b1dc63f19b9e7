"""Whether a model generates, embeds, classifies or rewards, and how: from its small files and the options."""

from dataclasses import replace
from typing import Any, NamedTuple

from jumar.config.declarations import brief
from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.config.pooling import (
    PER_TOKEN,
    Method,
    PoolerConfig,
    Pooling,
    PoolingSpec,
    PoolingTask,
    Projection,
)
from jumar.errors import ConfigError, ModelError, RequestError
from jumar.loading.hub import ModelSource
from jumar.loading.sentence_modules import SentenceModules

_TASKS_BY_ENDING: dict[str, PoolingTask] = {
    "ForSequenceClassification": "classify",
    "ForTokenClassification": "reward",
    "ForProcessRewardModel": "reward",
    "ForRewardModel": "reward",
    "Model": "embed",
}
_ENCODER_TYPES = ("electra", "mpnet", "longformer", "big_bird", "new", "gte")
_QWEN_STEP_TAG = 151651  # <extra_0>, which Qwen's process reward models are trained to find after each step
_MOST_LABELS = 2**20


class Headless(NamedTuple):
    """An architecture that is a language model's body, with another head or none."""

    family: str
    ending: str

    @property
    def task(self) -> PoolingTask:
        return _TASKS_BY_ENDING[self.ending]


def find_headless(model: ModelConfig) -> Headless | None:
    kind = str(model.hf.get("model_type") or "").replace("_", "")
    for name in model.architectures:
        for ending in _TASKS_BY_ENDING:
            family = name.removesuffix(ending)
            # Names such as GPT2LMHeadModel end in Model too.
            if family != name and (ending != "Model" or kind in ("", family.lower())):
                return Headless(family, ending)
    return None


def with_task(model: ModelConfig, source: ModelSource, options: EngineOptions) -> ModelConfig:
    _refuse_encoder(model)
    task = _named_task(options)
    keywords = {**(options.override_pooler_config or {}), **(options.pooler_config or {})}
    if task != "generate":
        headless, modules = find_headless(model), SentenceModules(source)
        if task is None and headless:
            task = headless.task
        elif task is None and (modules.pools or options.runner == "pooling"):
            task = "embed"
        if task is not None:
            if options.speculation:
                raise ConfigError(f"The task {task} draws no tokens, so leave speculative_config out.")
            config = PoolerConfig.from_keywords(keywords)
            pooling = _pooling(model, task, headless, modules, config, options.load_format != "dummy")
            return replace(model, pooling=_configured(pooling, config, model.vocab_size))
    if keywords:
        raise ConfigError(
            "pooler_config is set, but the task is generate. Set task to embed, classify or reward."
        )
    return model


def _refuse_encoder(model: ModelConfig) -> None:
    hf, kind = model.hf, str(model.hf.get("model_type") or "")
    # With Gemma 4's "vision", only the tokens of images look ahead.
    if hf.get("is_causal") is False or hf.get("use_bidirectional_attention") not in (None, False, "vision"):
        what = "is set to attend in both directions, as an encoder-only model does"
    elif not hf.get("is_decoder") and (
        kind in _ENCODER_TYPES
        or any("bert" in name.lower() for name in (kind, *model.architectures))
        or any(name.endswith(("ForMaskedLM", "EncoderModel")) for name in model.architectures)
    ):
        what = "is an encoder-only model"
    else:
        return
    raise ModelError(
        f"{model.name} ({', '.join(model.architectures) or kind}) {what}. Jumar runs decoders only: choose a "
        "model built on one, such as Qwen/Qwen3-Embedding-0.6B."
    )


def _named_task(options: EngineOptions) -> Any:
    """The task that the options agree on, or None if they leave it to the checkpoint."""
    task, runner, convert = options.task, options.runner, options.convert
    named = {task, runner, convert} - {"auto", "none", "pooling"}
    if len(named) > 1 or (runner == "pooling" and "generate" in named):
        raise ConfigError(
            f"task={task}, runner={runner} and convert={convert} contradict each other. Give only task."
        )
    return named.pop() if named else None


def _pooling(
    model: ModelConfig,
    task: PoolingTask,
    headless: Headless | None,
    modules: SentenceModules,
    config: PoolerConfig,
    with_weights: bool,
) -> Pooling:
    hf, width = model.hf, _size(model, "hidden_size", 2**31 - 1)
    ending, method = headless.ending if headless else "", _named_method(task, config)
    if task == "embed":
        head = modules.head(width, with_weights) if modules.pools else ()
        defaults = PoolingSpec(
            method or (modules.method() if modules.pools else "LAST"),
            normalize=not modules.pools or modules.normalizes,
        )
        width = head[-1].width if head else width
        variables = modules.template_variables() if modules.pools else None
        return Pooling(
            task, head, width, defaults, allowed_dimensions=_matryoshka(model), template_variables=variables
        )

    head = _scoring_head(model, task, ending, width)
    width = head[-1].width if head else width
    if task == "reward":
        by_steps = ending == "ForProcessRewardModel"
        method = method or ("STEP" if by_steps else "ALL")
        tag = _QWEN_STEP_TAG if by_steps and method == "STEP" and model.vocab_size > _QWEN_STEP_TAG else None
        return Pooling(task, head, width, PoolingSpec(method, tag, probabilities=by_steps))
    names, pad = hf.get("id2label"), hf.get("pad_token_id")
    names = {str(index): str(name) for index, name in names.items()} if isinstance(names, dict) else {}
    return Pooling(
        task,
        head,
        width,
        PoolingSpec(method or "LAST", probabilities=True),
        labels=tuple(names.get(str(index), f"LABEL_{index}") for index in range(width)),
        pad_token_id=pad if type(pad) is int else None,
    )


def _named_method(task: PoolingTask, config: PoolerConfig) -> Method | None:
    method = (config.tok_pooling_type if task == "reward" else config.seq_pooling_type) or config.pooling_type
    if method in PER_TOKEN and task == "classify":
        raise ConfigError(
            f"pooler_config: {method} gives a value per token, which a classification is not. Use task=reward."
        )
    return method


def _scoring_head(model: ModelConfig, task: PoolingTask, ending: str, width: int) -> tuple[Projection, ...]:
    if ending.endswith("RewardModel"):
        scores = 2 if ending == "ForProcessRewardModel" else 1
        return Projection("score.0", width, True, "ReLU"), Projection("score.2", scores, True)
    names = model.hf.get("id2label")
    if not ending.endswith("Classification"):
        if task == "reward":
            return ()
        if not (names or model.hf.get("num_labels")):
            raise ModelError(
                f"{model.name} ({', '.join(model.architectures)}) has no classification head. Choose a "
                "checkpoint of a ...ForSequenceClassification architecture, or another task."
            )
    labels = len(names) if names and isinstance(names, dict) else _size(model, "num_labels", _MOST_LABELS, 2)
    has_bias = ending == "ForTokenClassification" and model.hf.get("token_classification_bias", True)
    return (Projection("score", labels, bool(has_bias)),)


def _size(model: ModelConfig, key: str, most: int, default: int | None = None) -> int:
    value = model.hf.get(key, default)
    if type(value) is not int or not 0 < value <= most:
        raise ModelError(f"{key} in config.json must be a whole number from 1 to {most}, not {brief(value)}.")
    return value


def _matryoshka(model: ModelConfig) -> tuple[int, ...] | None:
    sizes, is_matryoshka = model.hf.get("matryoshka_dimensions"), model.hf.get("is_matryoshka")
    if not sizes:
        return () if is_matryoshka is False else None
    if not isinstance(sizes, list | tuple) or any(type(size) is not int for size in sizes):
        raise ModelError(f"matryoshka_dimensions in config.json must be a list of sizes, not {brief(sizes)}.")
    return tuple(sizes)


def _configured(pooling: Pooling, config: PoolerConfig, vocab_size: int) -> Pooling:
    try:
        return replace(pooling, defaults=pooling.spec(config, pooling.defaults, vocab_size))
    except RequestError as error:
        raise ConfigError(f"pooler_config: {error}") from None
