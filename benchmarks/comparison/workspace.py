"""The peers' environment and every engine's model files. Each is made once, when it is first needed."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import cached_property
from importlib.metadata import distributions
from pathlib import Path

from comparison.shapes import BENCHMARKS, Shape
from jumar.loading.hub import ModelSource

DEFAULT_FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jumar"
_OPENVINO_PACKAGES = ("openvino-genai", "optimum-intel", "nncf", "torch==2.13.0")
# The exporter imports torchvision if it is present, and fails unless that was built for the same torch.
_UNWANTED_PACKAGES = ("openvino-telemetry", "torchvision")


class Unavailable(Exception):
    """Why an engine cannot run a model."""


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class Workspace:
    def __init__(self, folder: Path = DEFAULT_FOLDER, conversion_seconds: float | None = None) -> None:
        self.folder = folder.resolve()
        self._venv = self.folder / "peers"
        self._conversion_seconds = conversion_seconds

    @cached_property
    def llama_cpp_python(self) -> Path:
        """An interpreter that has llama.cpp."""
        if not self._has("llama_cpp"):
            say(f"building llama.cpp for this CPU in {self._venv}, which takes about ten minutes")
            # A cached or published wheel may have been built for a lesser CPU.
            from_source = ("--no-cache-dir", "--no-binary", "llama-cpp-python")
            self._pip("install", *from_source, "llama-cpp-python", CMAKE_ARGS="-DGGML_NATIVE=ON")
        return self._python

    @cached_property
    def openvino_python(self) -> Path:
        """An interpreter that has OpenVINO GenAI and its exporter."""
        if not all(map(self._has, ("openvino_genai", "optimum", "nncf"))):
            say(f"installing OpenVINO in {self._venv}")
            self._pip("install", *_OPENVINO_PACKAGES)
        if any(self._has(name.replace("-", "_")) for name in _UNWANTED_PACKAGES):
            self._pip("uninstall", "--yes", *_UNWANTED_PACKAGES)
        return self._python

    def peer_versions(self) -> dict[str, str]:
        paths = [str(path) for path in self._venv.glob("lib/python*/site-packages")]
        peers = ("llama-cpp-python", "openvino-genai")
        return {name: found.version for name in peers for found in distributions(name=name, path=paths)}

    def checkpoint(self, shape: Shape) -> Path:
        """A folder of safetensors, which Jumar runs and the peers' files are converted from."""
        digest = hashlib.sha256(shape.config_path.read_bytes()).hexdigest()[:8]
        folder = self.folder / "shapes" / f"{shape.name}-{digest}"
        weights = folder / "model.safetensors"
        if not weights.exists():
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(shape.config_path, folder)
            if shape.repository:
                (downloaded,) = ModelSource(shape.repository, shape.revision).weight_files()
                weights.unlink(missing_ok=True)  # a link to a download that has since been deleted
                weights.symlink_to(downloaded)
            else:
                script = BENCHMARKS / "converters" / "random_weights.py"
                self._make(weights, lambda draft: [sys.executable, script, shape.config_path, draft])
        return folder

    def gguf(self, shape: Shape, storage: str) -> Path:
        source, script = self.checkpoint(shape), BENCHMARKS / "converters" / "to_gguf.py"
        return self._make(
            source / f"{storage}.gguf", lambda draft: [self._gguf_python, script, source, storage, draft]
        )

    def gguf_q4_k_m(self, shape: Shape) -> Path:
        """By llama.cpp's own quantizer. Jumar and llama.cpp both run this file."""

        def command(draft: Path) -> list:
            if not (program := shutil.which("llama-quantize")):
                raise Unavailable("llama-quantize is not on PATH; conda-forge's llama.cpp has it")
            return [program, self.gguf(shape, "f16"), draft, "Q4_K_M"]

        return self._make(self.checkpoint(shape) / "q4_k_m.gguf", command)

    def gguf_to_serve(self, shape: Shape, tokenizer: Path) -> Path:
        """An F16 file with its tokenizer."""
        source, script = self.checkpoint(shape), BENCHMARKS / "converters" / "to_gguf.py"
        return self._make(
            source / "served.gguf", lambda draft: [self._gguf_python, script, source, "f16", draft, tokenizer]
        )

    def openvino_fp16(self, shape: Shape) -> Path:
        source = self.checkpoint(shape)
        export = ("-m", "optimum.commands.optimum_cli", "export", "openvino", "--disable-convert-tokenizer")
        options = ("--model", source, "--task", "text-generation-with-past", "--weight-format", "fp16")
        return self._make(
            source / "openvino-fp16", lambda draft: [self.openvino_python, *export, *options, draft]
        )

    def openvino_compressed(self, shape: Shape, bits: int) -> Path:
        script = BENCHMARKS / "converters" / "openvino_compress.py"
        return self._make(
            self.checkpoint(shape) / f"openvino-int{bits}",
            lambda draft: [self.openvino_python, script, self.openvino_fp16(shape), str(bits), draft],
        )

    def _make(self, target: Path, command_for: Callable[[Path], list]) -> Path:
        """A failure is remembered in TARGET.failed, as it may take minutes to meet again."""
        draft, failure, lock = (Path(f"{target}.{suffix}") for suffix in ("draft", "failed", "lock"))
        with lock.open("w") as held:
            fcntl.flock(held, fcntl.LOCK_EX)  # another run may be writing the same draft
            if not (target.exists() or failure.exists()):
                say(f"writing {target}")
                if reason := self._convert(command_for(draft)):
                    failure.write_text(reason)
                else:
                    draft.rename(target)
        if not target.exists():
            say(f"to try that conversion again, delete {failure}")
            raise Unavailable(failure.read_text())
        return target

    def _convert(self, command: list) -> str | None:
        """What went wrong, if anything."""
        offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        try:
            subprocess.run(
                command,
                env=offline,
                capture_output=True,
                text=True,
                check=True,
                timeout=self._conversion_seconds,
            )
        except subprocess.TimeoutExpired as error:
            return f"converting the model took over {error.timeout:.0f} s"
        except subprocess.CalledProcessError as error:
            say(error.stderr)
            last_words = error.stderr.strip().rpartition("\n")[2] or f"exit status {error.returncode}"
            return f"converting the model failed: {last_words}"
        return None

    @cached_property
    def _python(self) -> Path:
        python = self._venv / "bin" / "python"
        if not python.exists():
            subprocess.run([sys.executable, "-m", "venv", self._venv], check=True)
        return python

    @cached_property
    def _gguf_python(self) -> Path:
        if not self._has("gguf"):
            self._pip("install", "gguf")
        return self._python

    def _has(self, module: str) -> bool:
        return any(self._venv.glob(f"lib/python*/site-packages/{module}"))

    def _pip(self, *arguments: str, **environment: str) -> None:
        command = [self._python, "-m", "pip", *arguments]
        subprocess.run(command, env=os.environ | environment, stdout=sys.stderr, check=True)
