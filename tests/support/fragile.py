"""A plugin's model that ends its process on one token, and that cannot be built while a certain file exists."""

import os
from pathlib import Path

FATAL = 271
FLAGS = "--enforce-eager", "--hf-overrides", '{"architectures": ["Fragile"]}'


def register():
    from jumar import ModelError, ModelRegistry
    from jumar.models.qwen3 import Qwen3ForCausalLM

    class Fragile(Qwen3ForCausalLM):
        def __init__(self, *args):
            if os.path.exists(os.environ["FRAGILE_OBSTACLE"]):
                raise ModelError("There is an obstacle.")
            super().__init__(*args)

        def embed(self, ids):
            if (ids == FATAL).any():
                os._exit(7)
            return super().embed(ids)

    ModelRegistry.register_model("Fragile", Fragile)


def install(folder):
    """The environment in which a new process finds the plugin."""
    info = folder / "fragile-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: fragile\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[jumar.general_plugins]\nfragile = {__name__}:register\n")
    path = os.pathsep.join(map(str, [folder, Path(__file__).parents[2]]))
    return {"PYTHONPATH": path, "FRAGILE_OBSTACLE": str(folder / "obstacle")}
