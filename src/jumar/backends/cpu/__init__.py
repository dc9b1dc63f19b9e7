"""The CPU back end: our own C++ kernels, replayed from a tape."""


def plugin() -> str:
    return "jumar.backends.cpu.backend:CpuBackend"
