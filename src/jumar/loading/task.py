"""Whether a model generates, embeds, classifies or rewards, and how: from its small files and the options."""

from dataclasses import replace
from typing import Any, NamedTuple

from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.config.pooling import (
    PER_TOKEN,
    PER_TOKEN_TASKS,
    Method,
    PoolerConfig,
    Pooling,
    PoolingSpec,
    PoolingTask,
    Projection,
)
from jumar.config.reader import ConfigReader
from jumar.errors import ConfigError, ModelError, RequestError
from jumar.loading.encoders import classifier_method, encoder_kind, with_direction
from jumar.loading.hub import ModelSource
from jumar.loading.sentence_transformers import SentenceModules

_TASKS_BY_ENDING: dict[str, PoolingTask] = {
    "ForSequenceClassification": "classify",
    "ForTokenClassification": "reward",
    "ForProcessRewardModel": "reward",
    "ForRewardModel": "reward",
    "Model": "embed",
}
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
    """The config with `pooling` filled in, unless the model is to generate."""
    model, task = with_direction(model, options.max_model_len), _named_task(options)
    if task == "generate" and not model.is_causal:
        raise ConfigError(
            f"{model.name} attends in both directions, so it cannot generate. Leave the task out, or set it to embed."
        )
    keywords = {**(options.override_pooler_config or {}), **(options.pooler_config or {})}
    if task != "generate":
        headless, modules = find_headless(model), SentenceModules(source)
        if task is None and headless:
            task = headless.task
        elif task is None and (modules.pools or options.runner == "pooling" or not model.is_causal):
            task = "embed"
        if task is not None:
            if options.speculation:
                raise ConfigError(f"The task {task} generates no tokens, so leave speculative_config out.")
            config = PoolerConfig.from_keywords(keywords)
            if config.task and task not in PER_TOKEN_TASKS.get(config.task, (config.task,)):
                raise ConfigError(
                    f"pooler_config asks for {config.task}, but the model's task is {task}. Set task."
                )
            pooling = _pooling(model, task, headless, modules, config, options.load_format != "dummy")
            pooling = _with_label_tokens(replace(pooling, default_task=config.task), model, source)
            if not options.max_model_len and (trained := modules.max_seq_length()):
                model = replace(model, max_model_len=min(model.max_model_len, trained))
            return replace(model, pooling=_configured(pooling, config, model.vocab_size))
    if keywords:
        raise ConfigError(
            "pooler_config is set, but the task is generate. Set task to embed, classify or reward."
        )
    return model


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
    hf, size = model.hf, ConfigReader(model.hf).size("hidden_size")
    ending, method = headless.ending if headless else "", _named_method(task, config)
    is_encoder = bool(encoder_kind(hf))
    if task == "embed":
        head = modules.head(size, with_weights) if modules.pools else ()
        defaults = PoolingSpec(
            method or (modules.method() if modules.pools else "CLS" if is_encoder else "LAST"),
            normalize=not modules.pools or modules.normalizes,
        )
        size = head[-1].out_features if head else size
        pooling = Pooling(task, head, size, defaults, allowed_dimensions=_matryoshka(model))
        return modules.with_text_rules(pooling) if modules.pools else pooling
    if task == "classify" and hf.get("classifier_from_token"):
        return Pooling(task, (), 1, PoolingSpec(method or "LAST", probabilities=True), labels=("LABEL_0",))

    head = _scoring_head(model, task, ending, size)
    size = head[-1].out_features if head else size
    if task == "reward":
        by_steps = ending == "ForProcessRewardModel"
        method = method or ("STEP" if by_steps else "ALL")
        tag = _QWEN_STEP_TAG if by_steps and method == "STEP" and model.vocab_size > _QWEN_STEP_TAG else None
        return Pooling(task, head, size, PoolingSpec(method, tag, probabilities=by_steps))
    names, pad = hf.get("id2label"), hf.get("pad_token_id")
    names = {str(index): str(name) for index, name in names.items()} if isinstance(names, dict) else {}
    method = method or (classifier_method(ConfigReader(hf)) if is_encoder else "LAST")
    is_raw = size == 1 and modules.gives_raw_scores(ConfigReader(hf))
    return Pooling(
        task,
        head,
        size,
        PoolingSpec(method, probabilities=not is_raw),
        labels=tuple(names.get(str(index), f"LABEL_{index}") for index in range(size)),
        pad_token_id=pad if type(pad) is int else None,
    )


def _with_label_tokens(pooling: Pooling, model: ModelConfig, source: ModelSource) -> Pooling:
    """Applies vLLM's keys for a reranker that answers with one of two tokens."""
    if pooling.task != "classify":
        return pooling
    config, key = ConfigReader(model.hf), "classifier_from_token"
    pooling = replace(pooling, is_qwen3_reranker=config.flag("is_original_qwen3_reranker"))
    if not (names := config.list_of(key, str, "a list of tokens")):
        return pooling
    from jumar.loading.tokenizer import load_tokenizer

    tokens: list[Any] = list(map(load_tokenizer(source).backend.token_to_id, names))
    if len(tokens) != 2 or None in tokens:
        raise config.refuse(key, 'two tokens of the vocabulary, such as ["no", "yes"]')
    return replace(pooling, label_tokens=(tokens[0], tokens[1]))


def _named_method(task: PoolingTask, config: PoolerConfig) -> Method | None:
    method = (config.tok_pooling_type if task == "reward" else config.seq_pooling_type) or config.pooling_type
    if method in PER_TOKEN and task == "classify":
        raise ConfigError(
            f"pooler_config: {method} gives a value per token, which a classification is not. Use task=reward."
        )
    return method


def _scoring_head(model: ModelConfig, task: PoolingTask, ending: str, size: int) -> tuple[Projection, ...]:
    if ending.endswith("RewardModel"):
        scores = 2 if ending == "ForProcessRewardModel" else 1
        return Projection("score.0", size, True, "ReLU"), Projection("score.2", scores, True)
    names = model.hf.get("id2label")
    if not ending.endswith("Classification"):
        if task == "reward":
            return ()
        if not (names or model.hf.get("num_labels")):
            raise ModelError(
                f"{model.name} ({', '.join(model.architectures)}) has no classification head. Choose a "
                "checkpoint of a ...ForSequenceClassification architecture, or another task."
            )
    if names and isinstance(names, dict):
        labels = len(names)
    else:
        labels = ConfigReader(model.hf).size("num_labels", 2, most=_MOST_LABELS)
    if kind := encoder_kind(model.hf):
        return kind.head(ConfigReader(model.hf), labels, ending == "ForTokenClassification")
    has_bias = ending == "ForTokenClassification" and model.hf.get("token_classification_bias", True)
    return (Projection("score", labels, bool(has_bias)),)


def _matryoshka(model: ModelConfig) -> tuple[int, ...] | None:
    """The sizes that an embedding may be cut to. None allows any."""
    sizes, is_matryoshka = model.hf.get("matryoshka_dimensions"), model.hf.get("is_matryoshka")
    if not sizes:
        return () if is_matryoshka is False else None
    return tuple(ConfigReader(model.hf).list_of("matryoshka_dimensions", int, "a list of sizes"))


def _configured(pooling: Pooling, config: PoolerConfig, vocab_size: int) -> Pooling:
    try:
        return replace(pooling, defaults=pooling.spec(config, pooling.defaults, vocab_size))
    except RequestError as error:
        raise ConfigError(f"pooler_config: {error}") from None
