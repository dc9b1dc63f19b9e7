"""From a `LoRARequest` to an adapter's weights, which then travel with each of its sequences."""

import os
import threading
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

from jumar.config.lora import LoRARequest
from jumar.config.options import EngineOptions
from jumar.errors import ModelError, RequestError
from jumar.forks import after_fork
from jumar.loading.adapters import CONFIG, WEIGHTS, AdapterFiles
from jumar.steps import Adapter, AdapterTarget

_Stamps = list[tuple[int, int, int]]


def open_adapter(path: str, options: EngineOptions) -> AdapterFiles:
    return AdapterFiles(path, options.max_lora_rank, options.download_dir)


class AdapterStore:
    """Reads adapters, and keeps the `max_cpu_loras` that requests have named last. Any thread may call it."""

    def __init__(self, options: EngineOptions, targets: dict[str, AdapterTarget]) -> None:
        self._options = options
        self._targets = targets
        self._kept: OrderedDict[tuple[str, str], tuple[_Stamps, Adapter]] = OrderedDict()  # in LRU order
        self._new_lock()
        after_fork(self, AdapterStore._new_lock)

    def read(self, path: str) -> Adapter:
        """The adapter as it is now. Raises `ModelError`."""
        return open_adapter(path, self._options).read(self._targets)

    def get(self, request: LoRARequest) -> Adapter:
        """The adapter from memory, unless its files have changed. They may be deleted after its first use."""
        folder = Path(os.path.expanduser(request.lora_path)).absolute()
        key, stamps = (request.lora_path, str(folder)), _stamps(folder)
        with self._lock:
            known, adapter = self._kept.get(key, ([], None))
            if adapter is None or request.load_inplace or stamps not in (known, []):
                try:
                    self._kept[key] = stamps, (adapter := self.read(request.lora_path))
                except ModelError as error:
                    raise RequestError(str(error), "lora_request") from None
            self._kept.move_to_end(key)
            if len(self._kept) > self._options.host_loras:
                self._kept.popitem(last=False)
            return adapter

    def _new_lock(self) -> None:
        self._lock = threading.Lock()


def _stamps(folder: Path) -> _Stamps:
    """What changes when an adapter is saved again. Empty for a hub id, or if the files are gone."""
    with suppress(OSError, ValueError):
        found = [(folder / name).stat() for name in (CONFIG, WEIGHTS)]
        return [(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in found]
    return []
