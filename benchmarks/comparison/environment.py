"""The environment variables under which Jumar's start is timed."""

from pathlib import Path


def as_installed(cache: Path) -> dict[str, str]:
    """A start-up cache of its own, and bytecode, which pip has given the peers."""
    return {
        "JUMAR_CACHE_DIR": str(cache),
        "JUMAR_CACHE_GIB": "",
        "JUMAR_LOGGING_LEVEL": "WARNING",
        "PYTHONDONTWRITEBYTECODE": "",
    }
