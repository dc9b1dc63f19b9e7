"""Starts one replica's workers, and hands them the engine's plans."""

from jumar.executor.startup import prepare_replicas, start_executor, torch_imported  # noqa: F401
