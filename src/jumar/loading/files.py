"""The small text files of a model, read with errors that name the file."""

import json
from pathlib import Path
from typing import Any

from jumar.errors import ModelError

GGUF_MAGIC = b"GGUF"
_LFS_POINTER = b"version https://git-lfs"


def _starts_with(path: Path, start: bytes) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(start)) == start
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error


def is_gguf(path: Path) -> bool:
    """By its contents, as Ollama's files have no suffix."""
    return _starts_with(path, GGUF_MAGIC)


def refuse_lfs_pointer(path: Path) -> None:
    """Refuse the few lines of text that a clone made without Git LFS has in place of a large file."""
    if _starts_with(path, _LFS_POINTER):
        raise ModelError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
        )


def read_text(path: Path) -> str:
    refuse_lfs_pointer(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not UTF-8 text. Save it as UTF-8, or download it again.") from error


def read_json(path: Path) -> dict[str, Any]:
    return _read_json_as(path, dict, "object")


def read_json_list(path: Path) -> list[Any]:
    return _read_json_as(path, list, "list")


def _read_json_as(path: Path, kind: type, name: str) -> Any:
    text = read_text(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}. Correct it, or download it again.") from error
    if not isinstance(content, kind):
        raise ModelError(f"{path} must hold a JSON {name}, not a {type(content).__name__}.")
    return content
