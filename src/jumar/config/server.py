"""The HTTP server's options. Each is declared once, and is a flag of `jumar serve`."""

# `option` returns a dataclass field, not a shared default.
# ruff: noqa: RUF009

import json
import os
import re
from dataclasses import dataclass
from typing import Any, Literal

from jumar.config.declarations import brief, normalize_fields, option
from jumar.config.lora import parse_lora_modules
from jumar.config.sampling import MAX_CHOICES
from jumar.errors import ConfigError

_DAY = 86400


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _names(value: Any) -> Any:
    """vLLM takes such a list as one word of JSON."""
    if not isinstance(value := _as_list(value), list):
        return value
    names: list[Any] = []
    for word in filter(None, value):
        try:
            names += json.loads(word) if str(word).startswith("[") else [word]
        except ValueError:
            raise ConfigError(
                f"the allowed origins, methods or headers are not valid JSON: {brief(word)}"
            ) from None
    return names


def _rooted(value: Any) -> Any:
    return f"/{value.strip('/')}".rstrip("/") if isinstance(value, str) else value


def _keys_or_environment(value: Any) -> Any:
    if value is None and (value := os.environ.get("VLLM_API_KEY")) is not None and not value.strip():
        raise ConfigError("VLLM_API_KEY is empty; give it a value, or unset it to serve without a key")
    return _as_list(value)


@dataclass(frozen=True, repr=False)  # a repr would show the keys
class ServerOptions:
    host: str = option("127.0.0.1", "The address to listen on; 0.0.0.0 opens the server to the network.")
    port: int = option(8000, "The port to listen on; 0 takes a free one.", at_least=0, at_most=65535)
    uds: str | None = option(None, "A Unix socket to listen on, in place of the host and port.")
    root_path: str = option("", "The prefix under which a proxy offers the routes.", prepare=_rooted)
    ssl_certfile: str | None = option(None, "Speak HTTPS, with the certificate chain in this PEM file.")
    ssl_keyfile: str | None = option(None, "The certificate's key, if it is not in the same file.")
    ssl_ca_certs: str | None = option(None, "The authorities that clients' certificates are checked against.")
    ssl_cert_reqs: int = option(
        0, "A client's certificate is 0 not asked for, 1 optional or 2 required.", at_least=0, at_most=2
    )
    ssl_ciphers: str | None = option(None, "The ciphers for TLS 1.2, in OpenSSL's format.")
    allowed_origins: list[str] | None = option(
        None, "The origins whose pages may call the server (CORS), or *; by default none.", prepare=_names
    )
    allowed_methods: list[str] | None = option(None, "Their methods; by default all.", prepare=_names)
    allowed_headers: list[str] | None = option(None, "Their headers; by default all.", prepare=_names)
    allow_credentials: bool = option(False, "Let those pages send cookies and client certificates.")
    served_model_name: list[str] | None = option(
        None, "The names that requests may call the model, if not MODEL.", prepare=_as_list
    )
    lora_modules: list[str] | None = option(
        None, "LoRA adapters as NAME=PATH, which a request's model then chooses.", prepare=_as_list
    )
    api_key: list[str] | None = option(
        None, "Require one of these keys; by default VLLM_API_KEY.", prepare=_keys_or_environment
    )
    chat_template: str | None = option(None, "A Jinja file or text, in place of the model's chat template.")
    default_chat_template_kwargs: dict[str, Any] | None = option(
        None, "Template variables for the requests that do not set them."
    )
    trust_request_chat_template: bool = option(False, "Let a request bring its own chat template.")
    enable_auto_tool_choice: bool = option(
        False, "Has no effect: the model may always decide to call a tool."
    )
    max_body_bytes: int = option(2**24, "The largest request body.", at_least=1)
    max_stored_response_bytes: int = option(
        2**28, "Memory for the responses that previous_response_id can name; 0 stores none.", at_least=0
    )
    max_n: int = option(128, "The largest n.", at_least=1, at_most=MAX_CHOICES)
    max_num_queued_reqs: int = option(
        2048, "Most answers that may be running or waiting; each choice counts.", at_least=1
    )
    read_timeout: float = option(
        60.0, "Seconds that a client gets to send its headers, and again its body.", above=0, at_most=_DAY
    )
    send_timeout: float = option(
        60.0, "Seconds before a client that has stopped reading is dropped.", at_least=1, at_most=_DAY
    )
    shutdown_timeout: float = option(
        30.0, "Seconds that running requests get to finish after SIGTERM.", at_least=0, at_most=_DAY
    )
    enable_request_id_headers: bool = option(True, "Give each response an X-Request-Id.")
    disable_log_stats: bool = option(False, "Log no summary every ten seconds.")
    disable_uvicorn_access_log: bool = option(False, "Log no line for each request.")
    disable_log_requests: bool = option(False, "An older name for disable_uvicorn_access_log.")
    enable_log_requests: bool = option(True, "Log a line for each request, never with its prompt.")
    uvicorn_log_level: Literal["critical", "error", "warning", "info", "debug", "trace"] = option(
        "info", "From warning up, log no line for each request."
    )
    disable_access_log_for_endpoints: str = option(
        "/health,/ping,/metrics", "The routes that are logged only when they fail, separated by commas."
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
        for name in ("ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers"):
            if getattr(self, name) and not self.ssl_certfile:
                raise ConfigError(f"{name} needs ssl_certfile, without which the server speaks plain HTTP")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise ConfigError("ssl_cert_reqs needs ssl_ca_certs, to check clients' certificates against")
        for origin in self.allowed_origins or ():
            if not re.fullmatch(r"\*|null|[a-z][\w+.-]*://[^/*,\s]+", origin):
                raise ConfigError(
                    f"allowed_origins holds {brief(origin)}, which no browser sends; give *, or origins such "
                    "as https://example.com:8443, with no path"
                )

    @property
    def adapter_paths(self) -> dict[str, str]:
        return parse_lora_modules(self.lora_modules or [])

    @property
    def logs_requests(self) -> bool:
        """vLLM has had each of these ways to silence its lines for requests."""
        disabled = (
            self.disable_uvicorn_access_log or self.disable_log_requests or not self.enable_log_requests
        )
        return not disabled and self.uvicorn_log_level in ("info", "debug", "trace")
