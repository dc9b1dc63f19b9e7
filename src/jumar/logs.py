"""The `jumar` logger: a few plain lines on stderr, unless the application has set up logging itself."""

import logging
import os
import sys
from contextlib import suppress


class _FallbackHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if logging.getLogger().handlers:
            return
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        with suppress(OSError):  # a full disk or a closed pipe must not fail the request that is being logged
            print(f"jumar: {level}{self.format(record)}\n", end="", file=sys.stderr, flush=True)


def _level() -> int:
    name = os.environ.get("JUMAR_LOGGING_LEVEL") or os.environ.get("VLLM_LOGGING_LEVEL") or "INFO"
    level = logging.getLevelName(name.upper())
    return level if isinstance(level, int) else logging.INFO


log = logging.getLogger("jumar")
log.addHandler(_FallbackHandler())
log.setLevel(_level())


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if abs(count) >= 2**30 else f"{count / 2**20:.1f} MiB"
