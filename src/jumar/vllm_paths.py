"""vLLM's import paths, such as `jumar.sampling_params`, as modules that are made when they are imported."""

from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_HELPERS = "jumar.vllm_helpers"
PATHS = {
    "jumar.distributed": {_HELPERS: "cleanup_dist_env_and_memory"},
    "jumar.engine.arg_utils": {"jumar": "AsyncEngineArgs EngineArgs"},
    "jumar.engine.async_llm_engine": {"jumar": "AsyncLLMEngine"},
    "jumar.entrypoints.llm": {"jumar": "LLM"},
    "jumar.inputs": {"jumar": "PromptType TextPrompt TokensPrompt"},
    "jumar.logprobs": {"jumar": "Logprob"},
    "jumar.lora.request": {"jumar": "LoRARequest"},
    "jumar.pooling_params": {"jumar": "PoolingParams"},
    "jumar.sampling_params": {
        "jumar": "GuidedDecodingParams RequestOutputKind SamplingParams StructuredOutputsParams"
    },
    "jumar.utils": {_HELPERS: "FlexibleArgumentParser random_uuid"},
    "jumar.utils.argparse_utils": {_HELPERS: "FlexibleArgumentParser"},
    "jumar.utils.print_utils": {_HELPERS: "print_embeddings"},
    "jumar.v1.engine.async_llm": {"jumar": "AsyncLLM"},
    "jumar.version": {"jumar": "__version__"},
}
"""For each path, its names by the module that has them."""


class VllmPaths:
    """A finder and loader for the end of `sys.meta_path`, where it is asked only for modules that have no file."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not any(f"{known}.".startswith(f"{name}.") for known in PATHS):
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """None asks for an ordinary module."""

    def exec_module(self, module: ModuleType) -> None:
        for home, names in PATHS.get(module.__name__, {}).items():
            vars(module).update({name: getattr(import_module(home), name) for name in names.split()})
