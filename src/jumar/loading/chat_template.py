"""Finds a model's chat template, where transformers looks for it."""

from typing import Any

from jumar.errors import ModelError
from jumar.frontend.chat.template import ChatTemplate
from jumar.loading.files import read_json, read_text
from jumar.loading.hub import ModelSource

_NAMED_TEMPLATES_FOLDER = "additional_chat_templates"


def load_chat_template(
    source: ModelSource, tokenizer_config: dict[str, Any], special_tokens: dict[str, str]
) -> ChatTemplate | None:
    """Prefers .jinja files, then tokenizer_config.json's entry, then chat_template.json."""
    paths = {
        name.removesuffix(".jinja"): source.file(f"{_NAMED_TEMPLATES_FOLDER}/{name}")
        for name in source.filenames(_NAMED_TEMPLATES_FOLDER)
        if name.endswith(".jinja") and not name.startswith(".")
    }
    paths["default"] = source.file("chat_template.jinja") or paths.get("default")
    templates = {name: read_text(path) for name, path in paths.items() if path}
    # chat_template.json is the image processor's. Beside it, the tokenizer's may be one for text alone.
    if not (templates or {"chat_template.json", "preprocessor_config.json"} <= set(source.filenames())):
        templates = _templates_in(tokenizer_config, f"tokenizer_config.json of {source.name}")
    if not templates and (path := source.file("chat_template.json")):
        templates = _templates_in(read_json(path), str(path))
    if not templates:
        return None
    return ChatTemplate(templates["default"] if list(templates) == ["default"] else templates, special_tokens)


def _templates_in(settings: dict[str, Any], origin: str) -> dict[str, str]:
    entry = settings.get("chat_template") or {}
    if isinstance(entry, str):
        return {"default": entry}
    if isinstance(entry, list) and all(isinstance(item, dict) for item in entry):
        entry = {str(item.get("name")): item.get("template") for item in entry}
    if not isinstance(entry, dict) or not all(isinstance(template, str) for template in entry.values()):
        raise ModelError(f"chat_template in {origin} must be a string, or a list of names and templates.")
    return entry
