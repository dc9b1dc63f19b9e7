"""How each engine is started, and with which of its settings."""

import json
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from comparison.environment import as_installed
from comparison.shapes import BENCHMARKS, Shape
from comparison.workloads import START_UP
from comparison.workspace import Workspace
from jumar.cli.bench import BenchProcess

JUMAR = "Jumar"


@dataclass(frozen=True)
class Launch:
    python: Path | str
    driver: str
    settings: Mapping[str, Any]
    environment: Mapping[str, str] | None = None
    cache: Path | None = None
    """Where a first start saves what it made, if the engine does that."""

    def start(self) -> BenchProcess:
        script = BENCHMARKS / "drivers" / self.driver
        return BenchProcess([self.python, script, json.dumps(self.settings, default=str)], self.environment)

    def first_start(self) -> float:
        """Seconds to the first token with nothing saved. Whatever it saves is on disk when this returns."""
        if self.cache and self.cache.exists():
            shutil.rmtree(self.cache)
        with self.start() as runner:
            return runner.start_seconds

    def read_model_files(self) -> None:
        """Bring them into the page cache, so that start-up does not time the disk."""
        model = self.settings["model"]
        for path in [model] if model.is_file() else [*model.glob("*.safetensors"), *model.glob("*.bin")]:
            with path.open("rb") as file:
                while file.read(2**22):
                    pass


@dataclass(frozen=True)
class Engine:
    workspace: Workspace
    threads: int

    name: ClassVar[str]
    variants: ClassVar[tuple[str, ...]] = ("default",)

    def best_variant(self, workload: str) -> str:
        """The one expected to win. Only `--trial` shows whether it does."""
        return self.variants[0]

    def launch(self, shape: Shape, bits: int, variant: str) -> Launch:
        """Installs the engine and makes its model file first, if need be."""
        raise NotImplementedError


class Jumar(Engine):
    name = JUMAR

    def launch(self, shape: Shape, bits: int, variant: str) -> Launch:
        model = self.workspace.gguf_q4_k_m(shape) if bits == 4 else self.workspace.checkpoint(shape)
        options = {"model": model, "quantization": "int8" if bits == 8 else None}
        cache = self.workspace.folder / "benchmark-cache"
        environment = as_installed(cache) | {"JUMAR_NUM_THREADS": str(self.threads)}
        return Launch(sys.executable, "jumar_driver.py", options, environment, cache)


class LlamaCpp(Engine):
    name = "llama.cpp"
    variants = ("flash attention", "plain attention")

    def best_variant(self, workload: str) -> str:
        return "plain attention" if workload == "decode" else "flash attention"

    def launch(self, shape: Shape, bits: int, variant: str) -> Launch:
        files = self.workspace
        settings = {
            "model": files.gguf_q4_k_m(shape)
            if bits == 4
            else files.gguf(shape, "q8_0" if bits == 8 else "f16"),
            "threads": self.threads,
            "flash_attention": variant == "flash attention",
        }
        return Launch(self.workspace.llama_cpp_python, "llama_cpp_driver.py", settings)


class OpenVino(Engine):
    name = "OpenVINO"
    variants = ("continuous batching", "stateful")

    def best_variant(self, workload: str) -> str:
        return "stateful" if workload == START_UP else "continuous batching"

    def launch(self, shape: Shape, bits: int, variant: str) -> Launch:
        files = self.workspace
        settings = {
            "model": files.openvino_fp16(shape) if bits == 16 else files.openvino_compressed(shape, bits),
            "threads": self.threads,
            "continuous_batching": variant == "continuous batching",
        }
        return Launch(self.workspace.openvino_python, "openvino_driver.py", settings)


ENGINES = {engine.name.lower(): engine for engine in (Jumar, LlamaCpp, OpenVino)}


def make_engines(names: list[str], workspace: Workspace, threads: int) -> list[Engine]:
    return [ENGINES[name](workspace, threads) for name in names]
