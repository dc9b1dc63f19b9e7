"""The errors that Jumar raises on purpose. Each message names the cause and the remedy."""


class JumarError(Exception):
    """Base of every deliberate error; the command line prints these without a traceback."""


class ConfigError(JumarError, ValueError):
    """An engine option is wrong, or the options do not fit the model or the machine."""


class ModelError(JumarError, ValueError):
    """The model cannot be found, read or run."""


class MissingFeature(ModelError):
    """A native model lacks one of the config's settings, which transformers may have."""


class RequestError(JumarError, ValueError):
    """One request is wrong. The engine and all other requests are unharmed."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class GraphError(JumarError, RuntimeError):
    """A graph could not be captured, disagreed with eager execution, or no longer fits its inputs."""


class EngineError(JumarError, RuntimeError):
    """The engine is closed, or one of its processes died or stopped answering."""


class StallError(EngineError):
    """A worker or a rank stopped answering. Unlike a crash, that casts no doubt on the requests that were running."""


class NonFiniteError(EngineError):
    """The model computed NaN or infinity for one request. The engine and all other requests are unharmed."""
