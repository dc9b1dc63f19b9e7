"""Whether a model generates, embeds, classifies or rewards, and how: from its small files and the options."""

import posixpath
from dataclasses import replace
from typing import Any, NamedTuple

from jumar.config.declarations import brief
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
from jumar.loading.files import read_json, read_json_list, refuse_lfs_pointer
from jumar.loading.hub import ModelSource

_METHODS: dict[str, Method] = {
    "lasttoken": "LAST",
    "cls": "CLS",
    "mean": "MEAN",
    "weightedmean": "WEIGHTED_MEAN",
    "max": "MAX",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
_POOLED = "sentence_embedding"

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


class _SentenceModule(NamedTuple):
    kind: str
    folder: str


class SentenceModules:
    """What sentence-transformers' modules.json puts after the model: Pooling, any Dense layers, Normalize.

    The modules' own files are fetched only when they are asked about.
    """

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        path = source.file("modules.json")
        self._modules = [self._module(entry) for entry in read_json_list(path)] if path else []

    @property
    def pools(self) -> bool:
        return any(module.kind == "Pooling" for module in self._modules)

    @property
    def normalizes(self) -> bool:
        return self._modules[-1].kind == "Normalize"

    def method(self) -> Method:
        pooling, *_ = self._after_the_model()
        config = self._config(pooling)
        # Older files have a switch for each mode, such as pooling_mode_mean_tokens.
        switched = [
            key.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
            for key, value in config.items()
            if key.startswith("pooling_mode_") and value
        ]
        modes = config.get("pooling_mode") or switched or "mean"
        mode = modes[0] if isinstance(modes, list) and len(modes) == 1 else modes
        if not isinstance(mode, str) or mode not in _METHODS:
            raise self._unsupported(
                f"pools by {brief(mode)}", f"one of {', '.join(_METHODS)}, which pooler_config can choose"
            )
        return _METHODS[mode]

    def head(self, size: int, with_weights: bool) -> tuple[Projection, ...]:
        head = []
        for module in self._after_the_model()[1:]:
            head.append(self._dense(module, size, with_weights))
            size = head[-1].out_features
        return tuple(head)

    def template_variables(self) -> dict[str, Any] | None:
        """None unless sentence-transformers sends this model's texts through the chat template."""
        path = self._source.file("sentence_bert_config.json")
        config = read_json(path) if path else {}
        modalities, processing = config.get("modality_config"), config.get("processing_kwargs")
        if not (isinstance(modalities, dict) and "message" in modalities):
            return None
        variables = processing.get("chat_template") if isinstance(processing, dict) else None
        return variables if isinstance(variables, dict) else {}

    def _after_the_model(self) -> list[_SentenceModule]:
        """Pooling, then the Dense layers."""
        modules = self._modules[: -1 if self.normalizes else None]
        kinds = [module.kind for module in modules]
        if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense"} or modules[0].folder:
            raise self._unsupported(
                f"has the modules {brief([module.kind for module in self._modules])}",
                "a Transformer in the top folder, Pooling, any Dense layers, and Normalize last",
            )
        return modules[1:]

    def _dense(self, module: _SentenceModule, size: int, with_weights: bool) -> Projection:
        config, where = self._config(module), f"a Dense layer ({module.folder})"
        activation = str(config.get("activation_function", "torch.nn.Tanh"))
        name = activation.rpartition(".")[2]
        if not activation.startswith("torch.nn.") or name not in _ACTIVATIONS:
            raise self._unsupported(f"has {where} with {brief(activation)}", ", ".join(_ACTIVATIONS))
        ends = [config.get(key) or _POOLED for key in ("module_input_name", "module_output_name")]
        if config.get("use_residual") or ends != [_POOLED, _POOLED]:
            raise self._unsupported(f"has {where} with a residual or other inputs", "plain ones")
        sizes = ConfigReader(
            config, f"{self._source.name}/{module.folder}/config.json", "Download the model again."
        )
        if config.get("in_features") != size:
            raise ModelError(
                f"{self._source.name} has {where} whose config.json must give in_features as {size}. {sizes.remedy}"
            )
        outputs = sizes.size("out_features")
        file, filename = None, posixpath.join(module.folder, "model.safetensors")
        if with_weights:
            if (file := self._source.file(filename)) is None:
                raise self._source.lacks(
                    filename, "Save the model again with a current sentence-transformers."
                )
            refuse_lfs_pointer(file)
        return Projection("linear", outputs, bool(config.get("bias", True)), name, file)

    def _module(self, entry: Any) -> _SentenceModule:
        kind, folder = (entry.get("type"), entry.get("path")) if isinstance(entry, dict) else (None, None)
        if not (isinstance(kind, str) and isinstance(folder, str)) or (
            folder.startswith("/") or ".." in folder.split("/")
        ):
            raise ModelError(
                f"modules.json of {self._source.name} must give each module a type, and a path inside the "
                f"model, but has {brief(entry)}."
            )
        is_standard = kind.startswith("sentence_transformers.")
        folder = posixpath.normpath(folder)
        return _SentenceModule(
            kind.rpartition(".")[2] if is_standard else kind, "" if folder == "." else folder
        )

    def _config(self, module: _SentenceModule) -> dict[str, Any]:
        filename = posixpath.join(module.folder, "config.json")
        if (path := self._source.file(filename)) is None:
            raise self._source.lacks(filename, "Its modules.json names that folder; copy it too.")
        return read_json(path)

    def _unsupported(self, what: str, supported: str) -> ModelError:
        return ModelError(f"By its modules.json, {self._source.name} {what}. Jumar runs {supported}.")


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
                raise ConfigError(f"The task {task} generates no tokens, so leave speculative_config out.")
            config = PoolerConfig.from_keywords(keywords)
            if config.task and task not in PER_TOKEN_TASKS.get(config.task, (config.task,)):
                raise ConfigError(
                    f"pooler_config asks for {config.task}, but the model's task is {task}. Set task."
                )
            pooling = _pooling(model, task, headless, modules, config, options.load_format != "dummy")
            pooling = replace(pooling, default_task=config.task)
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
    hf, size = model.hf, ConfigReader(model.hf).size("hidden_size")
    ending, method = headless.ending if headless else "", _named_method(task, config)
    if task == "embed":
        head = modules.head(size, with_weights) if modules.pools else ()
        defaults = PoolingSpec(
            method or (modules.method() if modules.pools else "LAST"),
            normalize=not modules.pools or modules.normalizes,
        )
        size = head[-1].out_features if head else size
        variables = modules.template_variables() if modules.pools else None
        return Pooling(
            task, head, size, defaults, allowed_dimensions=_matryoshka(model), template_variables=variables
        )

    head = _scoring_head(model, task, ending, size)
    size = head[-1].out_features if head else size
    if task == "reward":
        by_steps = ending == "ForProcessRewardModel"
        method = method or ("STEP" if by_steps else "ALL")
        tag = _QWEN_STEP_TAG if by_steps and method == "STEP" and model.vocab_size > _QWEN_STEP_TAG else None
        return Pooling(task, head, size, PoolingSpec(method, tag, probabilities=by_steps))
    names, pad = hf.get("id2label"), hf.get("pad_token_id")
    names = {str(index): str(name) for index, name in names.items()} if isinstance(names, dict) else {}
    return Pooling(
        task,
        head,
        size,
        PoolingSpec(method or "LAST", probabilities=True),
        labels=tuple(names.get(str(index), f"LABEL_{index}") for index in range(size)),
        pad_token_id=pad if type(pad) is int else None,
    )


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
