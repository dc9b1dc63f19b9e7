"""`--chat-template`, which is a file or the template itself."""

import os
from pathlib import Path

from jinja2 import TemplateSyntaxError

from jumar.config.declarations import brief
from jumar.errors import ConfigError
from jumar.frontend.chat.sandbox import compile_template
from jumar.loading.files import read_text


def read_chat_template(given: str) -> str:
    """The template's text, checked now so that a slip costs no model load."""
    path = os.path.expanduser(given)
    if os.path.exists(path):
        if path.endswith(".json"):
            raise ConfigError(f"--chat-template {path} is JSON; give a file that holds only the Jinja text")
        origin, text = f"--chat-template {path}", read_text(Path(path))
    elif "{{" in given or "{%" in given:
        origin, text = "--chat-template", given
    else:
        raise ConfigError(f"--chat-template {given!r} is neither a file nor Jinja text")
    try:
        compile_template(text)
    except TemplateSyntaxError as error:
        raise ConfigError(f"{origin} is not valid Jinja, at line {error.lineno}: {error.message}") from None
    if "messages" not in text:
        raise ConfigError(f"{origin} never reads `messages`, so it is no chat template: {brief(text)}")
    return text
