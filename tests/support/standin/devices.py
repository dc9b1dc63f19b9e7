"""The part of `torch.npu` that names devices and counts their memory."""

from types import SimpleNamespace

import torch

from tests.support.standin.runtime import failure, runtime


def init():
    runtime.initialize()


def is_initialized():
    return runtime.initialized


def is_available():
    return device_count() > 0


def device_count():
    return len(runtime.visible_devices())


def _index(device):
    index = torch.device(device).index if isinstance(device, str | torch.device) else device
    index = runtime.current_device if index is None else index
    if not 0 <= index < device_count():
        raise failure(107001, "aclrtSetDevice", "Invalid device id.")
    return index


def set_device(device):
    runtime.current_device = _index(device)
    runtime.initialize()


def current_device():
    runtime.initialize()
    return runtime.current_device


def get_device_name(device_name=None):
    _index(device_name)
    return runtime.chip.name


def get_device_properties(device_name=None):
    runtime.initialize()
    return SimpleNamespace(name=get_device_name(device_name), total_memory=runtime.settings.memory)


def get_soc_version():
    runtime.initialize()
    return runtime.chip.soc_version


def is_bf16_supported(including_emulation=False):
    runtime.initialize()
    return not runtime.is_310p


def set_compile_mode(jit_compile=False):
    runtime.jit_compile = jit_compile


def synchronize(device=None):
    runtime.initialize()
    runtime.synchronize()


def mem_get_info(device=None):
    _index(device)
    runtime.initialize()
    return runtime.settings.memory - runtime.ledger.used, runtime.settings.memory


def memory_allocated(device=None):
    return runtime.ledger.used


def max_memory_allocated(device=None):
    return runtime.ledger.peak


def reset_peak_memory_stats(device=None):
    runtime.ledger.peak = runtime.ledger.used


def empty_cache():
    runtime.synchronize("emptying the allocator's cache")


def manual_seed_all(seed):
    """Random operators run on the host, whose generator the caller seeds too."""


memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated
