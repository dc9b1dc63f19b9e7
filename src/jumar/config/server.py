"""The HTTP server's options. Each is declared once, and is a flag of `jumar serve`."""

# `option` returns a dataclass field, not a shared default.
# ruff: noqa: RUF009

import os
from dataclasses import dataclass
from typing import Any

from jumar.config.declarations import normalize_fields, option
from jumar.config.sampling import MAX_CHOICES
from jumar.errors import ConfigError

_DAY = 86400


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _keys_or_environment(value: Any) -> Any:
    if value is None and (value := os.environ.get("VLLM_API_KEY")) is not None and not value.strip():
        raise ConfigError("VLLM_API_KEY is empty; give it a value, or unset it to serve without a key")
    return _as_list(value)


@dataclass(frozen=True, repr=False)  # a repr would show the keys
class ServerOptions:
    host: str = option("127.0.0.1", "The address to listen on; 0.0.0.0 opens the server to the network.")
    port: int = option(8000, "The port to listen on; 0 takes a free one.", at_least=0, at_most=65535)
    served_model_name: list[str] | None = option(
        None, "The names that requests may call the model, if not MODEL.", prepare=_as_list
    )
    api_key: list[str] | None = option(
        None, "Require one of these bearer tokens; by default VLLM_API_KEY.", prepare=_keys_or_environment
    )
    chat_template: str | None = option(None, "A Jinja file or text, in place of the model's chat template.")
    default_chat_template_kwargs: dict[str, Any] | None = option(
        None, "Template variables for the requests that do not set them."
    )
    trust_request_chat_template: bool = option(False, "Let a request bring its own chat template.")
    enable_auto_tool_choice: bool = option(
        False, "Let the model decide whether to call a tool; needs --tool-call-parser."
    )
    max_body_bytes: int = option(2**24, "The largest request body.", at_least=1)
    max_n: int = option(128, "The largest n.", at_least=1, at_most=MAX_CHOICES)
    max_num_queued_reqs: int = option(
        2048, "Most answers that may be running or waiting; each choice counts.", at_least=1
    )
    send_timeout: float = option(
        60.0, "Seconds before a client that has stopped reading is dropped.", at_least=1, at_most=_DAY
    )
    shutdown_timeout: float = option(
        30.0, "Seconds that running requests get to finish after SIGTERM.", at_least=0, at_most=_DAY
    )

    def __post_init__(self) -> None:
        normalize_fields(self, lambda message, _: ConfigError(message))
        # An unset shell variable must not open the server to the network, or leave it without a key.
        if not self.host.strip():
            raise ConfigError("host is empty; give an address, such as 0.0.0.0 for every interface")
        for name in ("api_key", "served_model_name"):
            texts = getattr(self, name)
            if texts is not None and not (texts and all(text.strip() for text in texts)):
                raise ConfigError(f"{name} is empty; give a value, or leave it out")
