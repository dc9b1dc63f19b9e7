"""What sentence-transformers' files beside a checkpoint say about its inputs, its pooling and its head."""

import posixpath
from dataclasses import replace
from typing import Any, NamedTuple

from jumar.config.declarations import brief
from jumar.config.pooling import Method, Pooling, Projection
from jumar.config.reader import ConfigReader
from jumar.errors import ModelError
from jumar.loading.files import read_json, read_json_list, refuse_lfs_pointer
from jumar.loading.hub import ModelSource

TEXT_SETTINGS = "sentence_bert_config.json"

_MODEL_SETTINGS = "config_sentence_transformers.json"
_METHODS: dict[str, Method] = {
    "lasttoken": "LAST",
    "cls": "CLS",
    "mean": "MEAN",
    "weightedmean": "WEIGHTED_MEAN",
    "max": "MAX",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
_POOLED = "sentence_embedding"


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

    def max_seq_length(self) -> int | None:
        """The most tokens that sentence-transformers gives the model. Its newer files leave that to the tokenizer's."""
        for filename, key in (TEXT_SETTINGS, "max_seq_length"), ("tokenizer_config.json", "model_max_length"):
            if self._modules and (settings := self._settings(filename)).has(key):
                return int(settings.number(key, positive=True))
        return None

    def with_text_rules(self, pooling: Pooling) -> Pooling:
        """Adds the named prompts, and whether texts go through the chat template."""
        settings = self._settings(_MODEL_SETTINGS)
        prompts, default = settings.get("prompts", {}), settings.get("default_prompt_name")
        if not (isinstance(prompts, dict) and all(isinstance(text, str | None) for text in prompts.values())):
            raise settings.refuse("prompts", "an object of texts")
        if default is not None and default not in list(prompts):
            raise settings.refuse("default_prompt_name", "one of its prompts")
        return replace(
            pooling,
            template_variables=self._template_variables(),
            prompts={name: text or "" for name, text in prompts.items()},
            default_prompt_name=default,
            includes_prompt=bool(self._config(self._after_the_model()[0]).get("include_prompt", True)),
        )

    def gives_raw_scores(self, config: ConfigReader) -> bool:
        """Whether a cross-encoder's scores go through no sigmoid. Three releases say so in three places."""
        nested = config.get("sentence_transformers")
        named = (
            (self._settings(_MODEL_SETTINGS).get("activation_fn") if self._modules else None)
            or (nested.get("activation_fn") if isinstance(nested, dict) else None)
            or config.get("sbert_ce_default_activation_function", "Sigmoid")
        )
        if (name := str(named).rpartition(".")[2]) not in ("Identity", "Sigmoid"):
            raise ModelError(
                f"{self._source.name} passes its scores through {brief(named)}, but Jumar has only Identity and "
                "Sigmoid. Name Identity in its config, and apply that function to the scores yourself."
            )
        return name == "Identity"

    def _settings(self, filename: str) -> ConfigReader:
        path = self._source.file(filename)
        return ConfigReader(read_json(path) if path else {}, f"{self._source.name}/{filename}", "Correct it.")

    def _template_variables(self) -> dict[str, Any] | None:
        """None unless sentence-transformers sends this model's texts through the chat template."""
        config = self._settings(TEXT_SETTINGS)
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
