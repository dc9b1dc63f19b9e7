"""An NVIDIA GPU as a device."""

import os
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

from jumar.backends.accelerator import AcceleratorBackend
from jumar.backends.cuda import VISIBILITY_VARIABLE
from jumar.backends.cuda.graphs import CudaPool, LateCompilation
from jumar.config.graphs import GraphMode, GraphSupport
from jumar.errors import ConfigError
from jumar.graph_reports import CaptureFailure
from jumar.ops.graph import GraphPool
from jumar.ops.operators import Operators

_DRIVER = Path("/proc/driver/nvidia")
_OLDEST_CAPABILITY = 8, 0  # the first with bf16 and with the int8 products that the kernels use
# cudaErrorStreamCaptureUnsupported and cudaErrorStreamCaptureImplicit, then torch's own refusals.
_REFUSALS = re.compile(
    "operation not permitted when stream is capturing|legacy stream depend on a capturing|during CUDA graph capture"
)
_OUT_OF_MEMORY = re.compile("out of memory|CUBLAS_STATUS_ALLOC_FAILED")
_OLDEST_TRITON = 3, 6


def _require_triton() -> None:
    """An old torch brings an old Triton, whose errors would come from deep inside a kernel's compilation."""
    try:
        found = metadata.version("triton")
    except metadata.PackageNotFoundError:
        found = "none"
    if tuple(map(int, re.findall(r"\d+", found))) < _OLDEST_TRITON:
        oldest = ".".join(map(str, _OLDEST_TRITON))
        raise ConfigError(
            f"Jumar's GPU kernels need Triton {oldest} or later, and {found} is installed. Upgrade torch, which "
            f"brings its own, or run `pip install 'triton>={oldest}'`, or pass device='cpu'."
        )


class CudaBackend(AcceleratorBackend):
    device_type = "cuda"
    collectives = "nccl"
    visibility_variable = VISIBILITY_VARIABLE
    cluster_resource = "GPU"
    cluster_variables = ("NCCL_", "TRITON_")

    @classmethod
    def fingerprint(cls) -> str:
        """From the driver's files, as torch would have to open the GPU to name it."""
        models, version = ["an NVIDIA GPU"], "unknown"
        with suppress(OSError, IndexError):
            version = re.findall(r"\d+\.\d+[.\d]*", (_DRIVER / "version").read_text())[0]
            text = "\n".join(path.read_text() for path in _DRIVER.glob("gpus/*/information"))
            models = sorted(set(re.findall(r"Model:\s*(.*\S)", text))) or models
        visible = os.environ.get(cls.visibility_variable) if len(models) > 1 else None
        details = [f"driver {version}", f"CUDA {torch.version.cuda}", *[f"devices {visible}"] * bool(visible)]
        return f"{' or '.join(models)} ({', '.join(details)})"

    def describe(self) -> str:
        gpu = self.runtime.get_device_properties(self.device)
        return f"cuda ({gpu.name}, sm_{gpu.major}{gpu.minor})"

    def storage_dtype(self, wanted: torch.dtype) -> torch.dtype:
        return torch.bfloat16 if wanted == torch.float32 else wanted

    def operators(self, dtype: torch.dtype) -> Operators:
        gpu = self.runtime.get_device_properties(self.device)
        if (gpu.major, gpu.minor) < _OLDEST_CAPABILITY:
            raise ConfigError(
                f"{gpu.name} has compute capability {gpu.major}.{gpu.minor}, and Jumar's kernels need 8.0 "
                f"(A100, RTX 30) or later. Choose another GPU with {self.visibility_variable}, or pass device='cpu'."
            )
        _require_triton()
        from jumar.backends.cuda.operators import CudaOperators

        return CudaOperators(self.device, dtype)

    def graph_support(self, only_own_operators: bool) -> GraphSupport:
        return GraphSupport(
            attention="any",
            # FULL would give each decode a prompt's attention tile: four times the arithmetic, and fewer splits.
            default_mode=GraphMode.FULL_AND_PIECEWISE,
            # A small batch is bound by reading the weights, so its padding is nearly free; start-up time is not.
            max_default_sizes=12,
            # cuBLAS and NCCL may sum in another order under capture. This is five of bf16's roundings.
            tolerance=0.02,
        )

    def graph_pool(self) -> GraphPool:
        return CudaPool(self.runtime, self.runtime.CUDAGraph)

    def is_out_of_memory(self, error: Exception) -> bool:
        """Only torch's allocator has an exception of its own; the driver, cuBLAS and Triton just say so."""
        said_so = isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error))
        return super().is_out_of_memory(error) or bool(said_so)

    @classmethod
    def recognize(cls, error: Exception) -> CaptureFailure | None:
        reason = str(error).partition("\n")[0]  # the rest is torch's general advice on debugging
        if isinstance(error, LateCompilation) or _REFUSALS.search(reason):
            return CaptureFailure(reason, uncapturable=True)
        return None
