"""How callers name LoRA adapters: in a request, and in the server's `--lora-modules`."""

import json
import os
from dataclasses import dataclass

from jumar.config.declarations import brief
from jumar.errors import ConfigError, RequestError

_MODULE_KEYS = {"name", "path", "base_model_name"}


@dataclass(unsafe_hash=True)
class LoRARequest:
    """The adapter that answers a request. Its path says which it is; the name and the id are only labels."""

    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    """A folder that PEFT has saved, or a hub id."""
    base_model_name: str | None = None
    load_inplace: bool = False
    """Read it again although it is in memory. A folder whose files have changed is read again anyway."""

    def __post_init__(self) -> None:
        if not isinstance(self.lora_path, str | os.PathLike) or not self.lora_path:
            raise RequestError(
                f"lora_path must be an adapter's folder or hub id, got {brief(self.lora_path)}", "lora_path"
            )
        self.lora_path = os.fspath(self.lora_path)

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return self.lora_path


def parse_lora_modules(words: list[str]) -> dict[str, str]:
    """Paths by name. A word is NAME=PATH, or a JSON object with a name and a path."""
    paths: dict[str, str] = {}
    for word in words:
        try:
            given = json.loads(word) if word.startswith("{") else {}
        except (ValueError, RecursionError):
            given = {"name": None}
        name, path = (given.get("name"), given.get("path")) if given else word.partition("=")[::2]
        if given.keys() - _MODULE_KEYS or not all(isinstance(text, str) and text for text in (name, path)):
            raise ConfigError(
                f'lora_modules takes NAME=PATH or {{"name": NAME, "path": PATH}}, got {brief(word)}'
            )
        if name in paths:
            raise ConfigError(f"lora_modules has the name {brief(name)} twice; give each adapter its own")
        paths[str(name)] = str(path)
    return paths
