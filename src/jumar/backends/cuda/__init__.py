"""The CUDA back end: Triton kernels and cuBLAS, replayed from CUDA graphs."""

VISIBILITY_VARIABLE = "CUDA_VISIBLE_DEVICES"
DRIVER_HINT = "/dev/nvidiactl", VISIBILITY_VARIABLE


def plugin() -> str | None:
    import torch

    # `device_count` asks NVML and honours CUDA_VISIBLE_DEVICES. `is_available` would initialize the driver.
    present = torch.version.cuda and torch.cuda.device_count()
    return "jumar.backends.cuda.backend:CudaBackend" if present else None
