"""An old import path, until its callers have moved."""

from jumar.executor.executor import Executor as Executor
