"""Building a model without its weights, measuring it, and filling it."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from jumar.errors import ModelError
from jumar.layers import Layer, LayerContext, Weights
from jumar.loading.files import is_gguf
from jumar.loading.multimodal import flat_name
from jumar.loading.weights import Checkpoint


def open_checkpoint(files: Iterable[Path], tensor_name: Callable[[str], str] = flat_name) -> Checkpoint:
    paths = list(files)
    if paths and is_gguf(paths[0]):
        from jumar.loading.gguf.checkpoint import GGUFCheckpoint

        return GGUFCheckpoint(paths)
    return Checkpoint(paths, tensor_name)


@contextmanager
def empty_parameters() -> Iterator[None]:
    """Inside, plain torch modules get parameters without memory, as our own layers have none yet."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


def weight_bytes(model: nn.Module, context: LayerContext, rename: Callable[[str], str] = str) -> int:
    plain = sum(parameter.numel() for parameter in model.parameters()) * context.ops.activation_dtype.itemsize
    layers = ((path, module) for path, module in model.named_modules() if isinstance(module, Layer))
    return plain + sum(layer.weight_bytes(rename(path)) for path, layer in layers)


def load_weights(
    model: nn.Module, context: LayerContext, weights: Weights, rename: Callable[[str], str] = str
) -> None:
    """Fill a model's layers and plain parameters. `rename` turns a module's path into its name in the checkpoint."""
    loaded: dict[nn.Parameter, nn.Parameter] = {}  # so that tied parameters stay tied
    for own_path, module in model.named_modules():
        path = rename(own_path)
        if isinstance(module, Layer):
            module.load(weights, path)
        prefix = f"{path}." if path else ""
        for name, empty in list(module.named_parameters(recurse=False)):
            if empty not in loaded:
                values = context.vector(weights.read(prefix + name, tuple(empty.shape)))
                loaded[empty] = nn.Parameter(values, requires_grad=False)
            setattr(module, name, loaded[empty])
        for name, buffer in list(module.named_buffers(recurse=False)):
            if weights.has(prefix + name):
                buffer = weights.read(prefix + name, tuple(buffer.shape)).to(buffer.dtype)
            setattr(module, name, buffer.to(context.ops.device))


def refuse_unread_tensors(checkpoint: Checkpoint, harmless: Sequence[str]) -> None:
    """Refuse tensors that no layer asked for, which usually mean that the model would run and be wrong."""
    unread = [name for name in checkpoint.unread() if not any(re.search(p, name) for p in harmless)]
    if unread:
        more = f" and {len(unread) - 3} more" if len(unread) > 3 else ""
        raise ModelError(
            f"The checkpoint has unexpected tensors: {', '.join(unread[:3])}{more}. "
            "Check that config.json and the weights belong together."
        )
