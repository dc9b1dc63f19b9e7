"""Each tensor type against the gguf package's dequantization."""

import gguf
import numpy as np
import pytest
import torch

from jumar.quantization.gguf import _UNSUPPORTED, TENSOR_TYPES
from tests.support.gguf_files import QUANTIZED


@pytest.mark.parametrize("name", ["F32", "F16", "BF16", *QUANTIZED])
def test_any_bytes_give_the_same_values(name):
    theirs = gguf.GGMLQuantizationType[name]
    ours = TENSOR_TYPES[theirs.value]
    assert (ours.name, ours.block_values, ours.block_bytes) == (name, *gguf.GGML_QUANT_SIZES[theirs])
    data = np.random.default_rng(0).integers(
        0, 256, (256, 768 // ours.block_values * ours.block_bytes), np.uint8
    )
    data[:, 0] = range(256)  # every exponent of MXFP4
    with np.errstate(all="ignore"):
        expected = torch.tensor(gguf.dequantize(data, theirs))
    assert expected.isfinite().float().mean() > 0.9
    torch.testing.assert_close(
        ours.floats(torch.tensor(data)).float(), expected, rtol=0, atol=0, equal_nan=True
    )


def test_the_other_types_are_known_by_name():
    others = {kind.value: kind.name for kind in gguf.GGMLQuantizationType if kind.value not in TENSOR_TYPES}
    assert others.items() <= _UNSUPPORTED.items()
