"""Shows, before any weights are fetched, that running a model row by row gives what transformers gives.

A sketch of the model makes three passes over a few tokens: as transformers runs a sequence, as a step runs its
rows, and again beside a row at the last position. Attention's inputs and the logits must agree in all of them.
No architecture is known by name here.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from jumar.graphs.findings import intercept
from jumar.models.transformers.attention_calls import WITH_MASKS, AttentionCall, AttentionCalls, as_rows
from jumar.models.transformers.origin import Unsupported
from jumar.models.transformers.sketch import Sketching, alike
from jumar.models.transformers.stages import IMPLEMENTATION, call_with, run_body, run_head
from jumar.ops.dispatch import tensors_in

_TOKENS = 5


@dataclass
class Usage:
    """How the model uses its modules, which decides the ones that can be replaced."""

    callers: dict[nn.Module, set[nn.Module | None]] = field(default_factory=lambda: defaultdict(set))
    signatures: dict[nn.Module, set[tuple[Any, ...]]] = field(default_factory=lambda: defaultdict(set))
    """For each call: how many arguments go by position, then the names of the others."""
    exposed: set[nn.Module] = field(default_factory=set)
    """Modules whose parameters are read from outside them."""


@dataclass(frozen=True)
class Examination:
    attention: dict[nn.Module, AttentionCall]
    usage: Usage
    width: int
    vocab_size: int
    output_class: type
    rearranging: set[nn.Module]
    """Modules whose results are not the step's rows in order, such as an expert that gets only its own."""


class _Observer(TorchFunctionMode):
    def __init__(self, model: nn.Module, longest: int) -> None:
        super().__init__()
        self.usage = Usage()
        self.results: dict[nn.Module, list[Tensor]] | None = None
        """What each module returned, in a pass over rows."""
        self._longest = longest
        self._stack: list[nn.Module | None] = [None]
        self.modules = dict(model.named_modules())
        self._owners: dict[int, set[nn.Module]] = defaultdict(set)
        for module in self.modules.values():
            for parameter in module.parameters(recurse=False):
                self._owners[id(parameter)].add(module)

    def collect_results(self) -> dict[nn.Module, list[Tensor]]:
        self.results = defaultdict(list)
        return self.results

    def follow(self, name: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        module = self.modules[name]
        self.usage.callers[module].add(self._stack[-1])
        self.usage.signatures[module].add((len(args), *kwargs))
        self._stack.append(module)
        result = forward(*args, **kwargs)
        self._stack.pop()
        if self.results is not None:
            self.results[module] += [tensor.clone() for tensor in tensors_in(result) if tensor.dim()]
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for given in (*args, *(kwargs or {}).values()):
            for value in given if isinstance(given, list | tuple) else [given]:
                if (owners := self._owners.get(id(value))) and self._stack[-1] not in owners:
                    self.usage.exposed |= owners
        result = func(*args, **(kwargs or {}))
        if func is torch.arange and self.results is not None and len(result) == 1:
            # Positions counted off the input's length would always be 0. Far off, any use of them shows.
            return result + (self._longest - 1)
        return result


def _agrees_by_rows(
    model: Any, ids: Tensor, positions: Tensor, calls: dict[nn.Module, AttentionCall], logits: Tensor
) -> tuple[bool, Any]:
    """Attention answers as it did for the sequence, so that roundings do not add up over the layers."""
    agreements = []

    def attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, _: Any) -> Tensor:
        call = calls[module]
        inputs = [as_rows(x)[:_TOKENS] for x in (query, key, value)]
        is_by_rows = query.shape[0] == len(ids) and query.shape[2] == 1 and mask is None
        agreements.append(is_by_rows and alike(call.inputs, inputs))
        return call.output[torch.arange(len(ids)) % _TOKENS].unsqueeze(1)

    output = run_body(model, model.get_input_embeddings()(ids), positions, attention)
    found = run_head(model, output[0].squeeze(1), type(output))[:_TOKENS]
    return len(agreements) == len(calls) and all(agreements) and alike([logits], [found]), output


@torch.no_grad()
def examine(model: Any, longest: int) -> Examination:
    """`model` has sketched parameters. It is left set to our attention."""
    longest = max(longest, _TOKENS + 1)
    ids = (torch.arange(_TOKENS + 1) * 7 + 11) % model.config.vocab_size
    positions = torch.tensor([*range(_TOKENS), longest - 1])
    observer = _Observer(model, longest)
    with Sketching(), observer, intercept(observer.modules, observer.follow):
        model.config._attn_implementation = WITH_MASKS
        with AttentionCalls(longest) as calls:
            logits = call_with(calls, model, input_ids=ids[None, :_TOKENS]).logits[0]
        if not calls.by_module:
            raise Unsupported(
                "none of its layers goes through transformers' attention interface, so they are recurrent or "
                "have attention code of their own"
            )
        if not logits.isfinite().all():
            raise Unsupported("it gives no finite logits on made-up weights, so it cannot be checked")

        model.config._attn_implementation = IMPLEMENTATION
        fewer = observer.collect_results()
        agrees, output = _agrees_by_rows(model, ids[:_TOKENS], positions[:_TOKENS], calls.by_module, logits)
        if not agrees:
            raise Unsupported(
                "outside attention, a token's result depends on more than its embedding and position_ids, as "
                "with recurrent, convolutional or linear-attention layers"
            )
        more = observer.collect_results()
        if not _agrees_by_rows(model, ids, positions, calls.by_module, logits)[0]:
            raise Unsupported(
                f"the results of early tokens change once another reaches position {longest - 1}, as with rotary "
                "tables that follow the length. Lower max_model_len to the length that it was trained on"
            )
    rearranging = {
        module
        for module in fewer.keys() | more.keys()
        if [len(result) for result in more[module]] != [len(ids)] * len(fewer[module])
        or not alike(fewer[module], [result[:_TOKENS] for result in more[module]])
    }
    width = output[0].shape[-1]
    return Examination(calls.by_module, observer.usage, width, logits.shape[-1], type(output), rearranging)
