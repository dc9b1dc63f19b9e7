"""What a multimodal wrapper does with text alone, found by running it on fake weights.

That shows which of its parts are towers, and whether the rest is just its language model. No wrapper is known by name.
"""

import copy
import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AutoModel, GradientCheckpointingLayer, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from jumar.loading.multimodal import TOWER
from jumar.models.transformers import Unsupported
from jumar.models.transformers.checks import FakeProducts, from_config, probe_tokens
from jumar.models.transformers.forward import body_name
from jumar.models.transformers.weights import is_under
from jumar.ops.dispatch import tensors_in

_TOKEN_TYPES = "token_type_ids", "mm_token_type_ids"
_PLAIN_INPUTS = {"input_ids", "inputs_embeds", "position_ids"}


@contextmanager
def optional_towers() -> Iterator[None]:
    """Inside, a part that needs a missing package, such as timm, is built as an empty module."""
    build = AutoModel.from_config

    def build_or_skip(*args: Any, **kwargs: Any) -> nn.Module:
        try:
            return build(*args, **kwargs)
        except ImportError:
            return nn.Module()

    with patch.object(AutoModel, "from_config", build_or_skip):
        yield


class _Reads(TorchFunctionMode):
    """Notes each tensor that something is computed from. To ask for one's type or device is not to read it."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, torch.dtype | torch.device):
            self.ids |= {id(tensor) for tensor in tensors_in((args, kwargs))}
        return result


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-5, atol=1e-5)


@dataclass(frozen=True)
class FlatNames:
    """From a tensor's name in a wrapper's checkpoint to its name in a checkpoint of the language model alone."""

    renamings: list[Any]
    converters: list[Any]
    """Only to tell where a tower's tensor belongs. Our classes convert the language model's."""
    base: str
    towers: tuple[str, ...]
    ignored: tuple[str, ...]
    prefixes: dict[str, str]
    """The paths of the decoder and the head, and what takes the place of each."""

    def __call__(self, stored: str) -> str:
        converted = rename_source_key(stored, self.renamings, self.converters)[0]
        if is_under(self.towers, converted, self.base):
            return f"{TOWER}.{stored}"
        name = rename_source_key(stored, self.renamings, [])[0]
        for spelling in (name, f"{self.base}.{name}", stored):
            for prefix, flat in self.prefixes.items():
                if spelling.startswith(f"{prefix}."):
                    return flat + spelling.removeprefix(prefix)
        return f"{TOWER}.{stored}" if any(re.search(pattern, name) for pattern in self.ignored) else stored


class TextPart:
    """The modules of a wrapper that text goes through. The wrapper has fake parameters."""

    @torch.no_grad()
    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        self._paths = {module: path for path, module in wrapper.named_modules()}
        text = wrapper.config.get_text_config()
        models: list[Any] = [module for module in self._paths if isinstance(module, PreTrainedModel)]
        # One that also speaks has no `forward`, and keeps the model that writes among its parts.
        around = [m for m in models if m.config.get_text_config() is text and _has_forward(m)]
        self.whole = around[0]
        """The outermost module that turns token ids into logits."""
        self._ids = probe_tokens(self.whole.config)[None]
        self._read: set[int] = set()
        self._inputs: dict[nn.Module, dict[str, Any]] = {}
        """The modules that were called, and for the models among them, their inputs by name."""
        self._logits = self._run()
        self.decoder = next(module for module in reversed(around) if module in self._inputs)
        """The language model without its head."""
        self.lm = next((m for m in reversed(around) if hasattr(m, "lm_head")), self.whole)
        """The module that holds the head, and the body beside it."""
        self._require_causal()
        self.towers = tuple(self._unused(wrapper))
        """The paths of the modules and tensors that text never reaches."""

    def _logits_of(self, model: nn.Module, **inputs: Tensor) -> Tensor:
        with FakeProducts():
            return model(input_ids=self._ids, use_cache=False, **inputs).logits

    def _run(self) -> Tensor:
        def note(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            names = inspect.signature(module.forward).parameters if args else ()
            inputs = dict(zip(names, args, strict=False)) | kwargs
            self._inputs[module] = inputs if isinstance(module, PreTrainedModel) else {}

        hooks = [module.register_forward_pre_hook(note, with_kwargs=True) for module in self._paths]
        try:
            with FakeProducts(), _Reads() as reads:
                logits = self.whole(input_ids=self._ids, use_cache=False).logits
        except Exception as error:
            detail = " ".join(str(error).split()).rstrip(".")
            raise Unsupported(
                f"it fails on text alone in transformers itself ({type(error).__name__}: {detail})"
            ) from error
        for hook in hooks:
            hook.remove()
        self._read = reads.ids
        return logits

    def _require_causal(self) -> None:
        """A processor marks text with zeros, which some models take for a prefix."""
        names = inspect.signature(self.whole.forward).parameters
        marks = {name: torch.zeros_like(self._ids) for name in _TOKEN_TYPES if name in names}
        if marks and not _same(self._logits.nan_to_num(), self._logits_of(self.whole, **marks).nan_to_num()):
            raise Unsupported("it attends in both directions within a prompt, which Jumar's decoders cannot")

    def _unused(self, module: nn.Module) -> Iterator[str]:
        path, parts = self._paths[module], list(module.modules())
        tensors = [*module.parameters(), *module.buffers()]
        is_idle = self._inputs.keys().isdisjoint(parts) and self._read.isdisjoint(map(id, tensors))
        if is_idle and (tensors or type(module) is nn.Module):
            yield path
        # In a layer that runs, an expert may be idle only for these tokens.
        elif not isinstance(module, GradientCheckpointingLayer):
            own = module.named_parameters(path, recurse=False)
            yield from (name for name, parameter in own if id(parameter) not in self._read)
            for child in module.children():
                yield from self._unused(child)

    def drop_towers(self) -> None:
        """A skipped layer stays as an empty shell, as the decoder's code may go by its class."""
        for path in self.towers:
            above, _, name = path.rpartition(".")
            parent = self._wrapper.get_submodule(above)
            if isinstance(part := getattr(parent, name), GradientCheckpointingLayer):
                for members in (part._modules, part._parameters, part._buffers):
                    members.clear()
            else:
                setattr(parent, name, nn.Module() if isinstance(part, nn.Module) else None)

    @torch.no_grad()
    def flat_names(self) -> FlatNames | None:
        """None unless transformers' plain class for the language model computes the same from the same modules."""
        config, head = self.decoder.config, self.lm.get_output_embeddings()
        if not (plain_class := transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)):
            return None
        plain = from_config(plain_class, copy.deepcopy(config))
        body = body_name(plain)
        # A mask of the wrapper's making might differ only beyond these few tokens.
        extras = [value for key, value in self._inputs[self.decoder].items() if key not in _PLAIN_INPUTS]
        if type(getattr(plain, body)) is not type(self.decoder) or tensors_in(extras):
            return None
        if head.state_dict().keys() != plain.lm_head.state_dict().keys():
            return None
        setattr(plain, body, self.decoder)
        plain.lm_head = head
        if not _same(self._logits, self._logits_of(plain)):
            return None

        # Our classes know how the language model's own tensors are stored.
        own = [rule.source_patterns for rule in get_model_conversion_mapping(self.decoder, add_legacy=False)]
        rules = [
            rule for rule in get_model_conversion_mapping(self._wrapper) if rule.source_patterns not in own
        ]
        return FlatNames(
            [rule for rule in rules if isinstance(rule, WeightRenaming)],
            [rule for rule in rules if isinstance(rule, WeightConverter)],
            self._wrapper.base_model_prefix,
            self.towers,
            tuple(self._wrapper._keys_to_ignore_on_load_unexpected or ()),
            {self._paths[head]: "lm_head", self._paths[self.decoder]: body},
        )


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward
