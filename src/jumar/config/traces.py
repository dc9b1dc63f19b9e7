"""Where traces go: `otlp_traces_endpoint`, read together with OpenTelemetry's variables."""

import os
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from jumar.config.declarations import brief
from jumar.errors import ConfigError

# For each protocol, the schemes that it takes and an example.
_FORMS = {
    "grpc": (("", "grpc", "http", "https"), "grpc://localhost:4317"),
    "http/protobuf": (("http", "https"), "http://localhost:4318/v1/traces"),
}
_HOST = re.compile(r"([\w.-]+|\[[0-9A-Fa-f:.]+\])(:(?P<port>\d{1,5}))?", re.ASCII)


@dataclass(frozen=True)
class Collector:
    protocol: str
    url: str
    """With the scheme http or https, which says whether to use TLS."""
    host: str
    """With the port. Unlike the rest of a URL it holds no secret, so it may be logged."""


def find_collector(endpoint: str) -> Collector:
    protocol = _variable("PROTOCOL") or "grpc"
    if protocol not in _FORMS:
        raise ConfigError(
            "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL, or else OTEL_EXPORTER_OTLP_PROTOCOL, must be "
            f"{' or '.join(_FORMS)}, got {brief(protocol)}"
        )
    if "@" in endpoint:
        raise ConfigError(
            "otlp_traces_endpoint must not hold credentials; put them in OTEL_EXPORTER_OTLP_TRACES_HEADERS"
        )
    schemes, example = _FORMS[protocol]
    malformed = ConfigError(
        f"otlp_traces_endpoint must be an address such as {example} for the protocol {protocol} "
        f"(OTEL_EXPORTER_OTLP_TRACES_PROTOCOL), got {brief(endpoint)}"
    )
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
    except ValueError:
        raise malformed from None
    host = _HOST.fullmatch(url.netloc)
    if not host or url.scheme not in schemes or re.search(r"\s", endpoint):
        raise malformed
    # A bare word is more likely a slip than a collector at gRPC's default port, 443.
    if not (0 < int(host["port"]) < 2**16 if host["port"] else url.scheme):
        raise malformed
    if url.scheme in ("", "grpc"):
        url = url._replace(scheme="https" if _wants_tls() else "http")
    if protocol != "grpc" and not url.path.strip("/"):
        url = url._replace(path="/v1/traces")
    return Collector(protocol, url.geturl(), url.netloc)


def _wants_tls() -> bool:
    insecure = _variable("INSECURE")
    return insecure.lower() != "true" if insecure else bool(_variable("CERTIFICATE"))


def _variable(name: str) -> str:
    own, shared = (os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}{name}", "") for signal in ("TRACES_", ""))
    return own.strip() or shared.strip()
