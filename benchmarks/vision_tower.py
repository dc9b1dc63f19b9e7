"""Qwen2.5-VL's vision tower on one image: its time beside transformers', or its peak memory beside the estimate.

The weights are random and have the real widths. Eight blocks, seven of them windowed, are a quarter of the tower.
"""

import argparse
import resource
import time

import numpy as np
import psutil
import torch

from jumar.config.images import ImageSettings, PixelRange
from jumar.layers import LayerContext
from jumar.loading.model_loader import load_weights
from jumar.loading.weights import DummyWeights
from jumar.models.decoder import DecoderConfig
from jumar.models.qwen2_5_vl import WindowedTower
from jumar.ops.backend import find_backend
from jumar.steps import PlacedImage

OUT_WIDTH = 2048


def our_tower(config, side):
    pixels = PixelRange(1, (28 * side) ** 2)
    images = ImageSettings(0, 0, "", 14, 2, pixels, 3, (1 / 64,) * 3, (-2.0,) * 3, side**2)
    context = LayerContext(find_backend("cpu")().operators(torch.bfloat16), torch.bfloat16)
    tower = WindowedTower(DecoderConfig(config), context, images, OUT_WIDTH)
    load_weights(tower, context, DummyWeights(torch.bfloat16))
    return tower


def their_tower(config, dtype):
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as theirs

    settings = theirs.Qwen2_5_VLVisionConfig(**config, out_hidden_size=OUT_WIDTH)
    with torch.device("meta"):
        tower = theirs.Qwen2_5_VisionTransformerPretrainedModel._from_config(settings, dtype=dtype)
    for tensor in tower.to_empty(device="cpu").eval().parameters():
        tensor.copy_(torch.randn(tensor.shape[-1]) * 0.02)
    tower.rotary_emb = theirs.Qwen2_5_VLVisionRotaryEmbedding(settings)
    return tower


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=16, help="The image's side in tokens, of 28 pixels each.")
    parser.add_argument("--blocks", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--memory", action="store_true", help="Measure memory, not time.")
    args = parser.parse_args()
    side, config = args.side, {"depth": args.blocks, "hidden_size": 1280}
    config["fullatt_block_indexes"] = list(range(args.blocks - 1, -1, -8))
    patches = np.random.default_rng(0).integers(0, 256, (side**2, 4, 3, 196), np.uint8)
    ours, image = our_tower(config, side), PlacedImage(0, side, side, b"", patches)

    if args.memory:
        before = psutil.Process().memory_info().rss
        ours(image)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
        print(f"{side**2} tokens: peak {peak >> 20} MiB, estimate {ours.work_bytes() >> 20} MiB")
        return

    values, grid = torch.randn(4 * side**2, 1176), torch.tensor([[1, 2 * side, 2 * side]])
    narrow, wide = their_tower(config, torch.bfloat16), their_tower(config, torch.float32)
    runs = {
        "Jumar, bf16 weights": lambda: ours(image),
        "transformers, bf16": lambda: narrow(values, grid),
        "transformers, fp32": lambda: wide(values, grid),
    }
    best = dict.fromkeys(runs, float("inf"))
    for _ in range(args.repeats):
        for name, run in runs.items():
            started = time.perf_counter()
            run()
            best[name] = min(best[name], time.perf_counter() - started)
    for name, seconds in best.items():
        print(f"{name}: {seconds:.2f} s")


if __name__ == "__main__":
    main()
