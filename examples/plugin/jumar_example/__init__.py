"""The two entry points. Every Jumar process calls them, so they name their classes without importing them."""

import os

from jumar import ModelRegistry


def register_models() -> None:
    ModelRegistry.register_model("ArceeForCausalLM", "jumar_example.arcee:ArceeForCausalLM")


def find_device() -> str | None:
    """None means that the device is absent. One that is present is preferred to the CPU."""
    return "jumar_example.backend:PlainTorchBackend" if os.environ.get("PLAIN_TORCH") else None
