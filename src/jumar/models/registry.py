"""Which class runs which architecture. Importing this module loads no torch."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.errors import ConfigError, ModelError
from jumar.loading.encoders import encoder_kind
from jumar.loading.task import find_headless
from jumar.logs import log
from jumar.plugins import GENERAL_GROUP, import_object, load_plugins

if TYPE_CHECKING:
    from jumar.models.decoder import CausalLM


class UnknownArchitecture(ModelError):
    """No class is registered for it."""


def _is_class_of(architecture: str, model_type: str | None) -> bool:
    """Whether the names agree as Qwen3MoeForCausalLM and qwen3_moe do."""
    wanted = f"{(model_type or '').removesuffix('_text')}ForCausalLM"
    return architecture.replace("_", "").lower() == wanted.replace("_", "").lower()


class _ModelRegistry:
    def __init__(self) -> None:
        self._models: dict[str, str | type] = {}
        self._plugins_run: set[str] = set()
        self._inside_plugin = False

    def register_model(self, model_arch: str, model_cls: str | type) -> None:
        """Run the architecture that config.json names with a class, or with "module:Class" imported on use."""
        if not isinstance(model_cls, type) and not (isinstance(model_cls, str) and ":" in model_cls):
            raise ConfigError(
                f'Register {model_arch!r} as a class or as "module:Class", not as {model_cls!r}.'
            )
        # Plugins go first, so that the caller's own registration is the one that stays.
        self.run_plugins()
        self._models[model_arch] = model_cls

    def registrations(self) -> dict[str, str | type]:
        """What a child process must register to agree with this one. No plugin is run: it may import torch."""
        return dict(self._models)

    def has_outside_models(self) -> bool:
        """Whether anything but the built-in classes, under their own names, has been registered."""
        return not all(
            isinstance(target, str) and target.startswith(f"{__package__}.") and target.endswith(f":{name}")
            for name, target in self._models.items()
        )

    def get_supported_archs(self) -> list[str]:
        self.run_plugins()
        return sorted(self._models)

    def run_plugins(self) -> None:
        """Call each general plugin once. They call back here to register, which must not start them again."""
        if self._inside_plugin:
            return
        self._inside_plugin = True
        try:
            for name, plugin in load_plugins(GENERAL_GROUP).items():
                if name not in self._plugins_run:
                    plugin()
                    self._plugins_run.add(name)
        finally:
            self._inside_plugin = False

    def classes_of(self, model_type: str | None) -> list[str]:
        """The architectures that a wrapper's language model of that type may run as."""
        return [name for name in self.get_supported_archs() if _is_class_of(name, model_type)]

    def resolve(self, model: ModelConfig) -> "type[CausalLM]":
        from jumar.models.decoder import CausalLM

        supported = self.get_supported_archs()
        headless = find_headless(model)
        # A pooling model runs on the class of the language model that has the same body.
        relatives = [f"{headless.family.removesuffix('Text')}ForCausalLM"] if headless else []
        wrapped = [] if model.needs_probe and not model.tensor_name else self.classes_of(model.text_type)
        fallbacks = (*relatives, *wrapped) if model.pooling else () if headless else wrapped
        if kind := encoder_kind(model.hf):
            fallbacks = (kind.architecture,)
        for architecture in (*model.architectures, *fallbacks):
            if target := self._models.get(architecture):
                found = import_object(target) if isinstance(target, str) else target
                if not (isinstance(found, type) and issubclass(found, CausalLM)):
                    raise ModelError(f"{found!r} must subclass jumar.models.decoder.CausalLM.")
                return found
        named = ", ".join(model.architectures) or "not named in config.json"
        if headless and relatives[0] in supported:
            raise ModelError(
                f"{model.name} ({named}) has no head to generate with. Leave the task out, or set it to "
                f"{headless.task}."
            )
        raise UnknownArchitecture(
            f"The architecture of {model.name} ({named}) is not supported. Jumar runs {', '.join(supported)}; "
            "add another with ModelRegistry.register_model, or try it with model_impl set to transformers."
        )


ModelRegistry = _ModelRegistry()


class ChosenModel(NamedTuple):
    config: ModelConfig
    """With the names of the tensors that the class reads."""
    model_class: "type[CausalLM]"


def choose_model(options: EngineOptions, model: ModelConfig) -> ChosenModel:
    """The registered class, or else one that runs transformers' modules, as `model_impl` allows."""
    if options.model_impl != "transformers":
        model = _unwrapped(options, model)
        try:
            return ChosenModel(model, ModelRegistry.resolve(model))
        except UnknownArchitecture:
            if options.model_impl != "auto" or not model.architectures:
                raise
    return through_transformers(options, model)


def _unwrapped(options: EngineOptions, model: ModelConfig) -> ModelConfig:
    """With `tensor_name` set, if a wrapper proves to be just a language model that has a class."""
    is_registered = not set(model.architectures).isdisjoint(ModelRegistry.get_supported_archs())
    if not model.needs_probe or is_registered or not ModelRegistry.classes_of(model.text_type):
        return model
    from jumar.models.transformers import find_definition
    from jumar.models.transformers.model import flat_names

    return replace(model, tensor_name=flat_names(find_definition(options, model, ""), model.hf))


def through_transformers(options: EngineOptions, model: ModelConfig, cause: str = "") -> ChosenModel:
    """`cause` says why the registered class, if there is one, does not serve."""
    if not model.is_causal:
        raise ModelError(
            f"{model.name} attends in both directions, which Jumar runs only on its own classes and not through "
            "transformers. Leave model_impl out, and choose a built-in architecture (docs/models.md)."
        )
    from jumar.models.transformers import find_definition

    definition = find_definition(options, model, cause)
    from jumar.models.transformers.model import TransformersLM  # now that transformers is known to be there

    name = next(iter(model.architectures), TransformersLM.__name__)
    log.info("%s%s runs as transformers' modules around Jumar's kernels", cause, name)
    # A whole wrapper's tensors are renamed by transformers' rules.
    model = replace(model, tensor_name=str) if definition.wrapper else model
    return ChosenModel(model, type(name, (TransformersLM,), {"definition": definition}))
