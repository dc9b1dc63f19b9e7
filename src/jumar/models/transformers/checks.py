"""Checks, before any weights are fetched, that running a model row by row gives what transformers gives.

With fake weights, the model makes three passes over a few tokens: as transformers runs a sequence, as a step runs
its rows, and again beside a row at the last position. Attention's inputs and the logits must agree in all of them,
and attention must ask for nothing that our operator lacks. No architecture is known by name here.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import DYNAMIC_LAYER_TYPE_MAPPING, DynamicLayer

from jumar.graphs.findings import intercept
from jumar.models.transformers import Unsupported
from jumar.models.transformers.forward import IMPLEMENTATION, attend, body_name, call_with, run_body, run_head
from jumar.ops.dispatch import tensors_in
from jumar.ops.operators import softmax_weights
from jumar.ops.types import AttentionSpec, CacheSpec

_TOLERANCE = 1e-4

WITH_MASKS = "jumar_with_masks"

# transformers' eager attention goes by the mask, and ignores `sliding_window`.
_HARMLESS = {"dropout", "scaling", "sliding_window", "is_causal", "position_ids", "position_embeddings"}
_APPLIED = {"softcap", "s_aux"}
_FEATURES = {
    "sinks": "sinks under a name other than s_aux",
    "alibi": "ALiBi",
    "position_bias": "a bias by position",
}

MaskRule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""transformers' form of a mask: whether (sequence, head, query position, key position) is allowed."""

_rule_of_mask: ContextVar[dict[Tensor, MaskRule]] = ContextVar("rule_of_mask")

_TOKENS = 5
_LARGE = 2**24
_MATMULS = torch.bmm, torch.matmul, Tensor.bmm, Tensor.matmul, Tensor.__matmul__


class UnallocatedWeights(TorchFunctionMode):
    """Makes the large tensors that become parameters without memory. One stack of experts may exceed the host's."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.empty, torch.zeros, torch.randn):
            empty = func(*args, **kwargs | {"device": "meta"})
            # A table that the model fills itself, such as one of positions, has at most two axes.
            if empty.numel() > _LARGE and (func is torch.empty or empty.dim() > 2):
                return empty
        return func(*args, **kwargs)


def from_config(model_class: Any, config: Any) -> Any:
    """transformers' own model, under `empty_parameters`."""
    with torch.random.fork_rng(devices=[]), UnallocatedWeights():
        model = model_class._from_config(
            config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
    return model.eval()


def probe_tokens(config: Any) -> Tensor:
    """A few ids of text. One is from the vocabulary's end, which some wrappers look up in another table."""
    size = config.get_text_config().vocab_size
    marks = [value for key, value in vars(config).items() if key.endswith(("_token_id", "_token_index"))]
    ids = [(index * 7 + 11) % size for index in range(_TOKENS)]
    ids.insert(2, next(token for token in reversed(range(size)) if token not in marks))
    return torch.tensor(ids)


def fake_parameters(model: nn.Module) -> None:
    """Give a model of any size random weights in almost no memory, keeping their ties.

    Every axis gets a stride of 1, so a matrix takes the memory of a row and a column.
    """
    generator = torch.Generator().manual_seed(0)
    made: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for name, empty in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if empty not in made:
                values = torch.rand(sum(empty.shape) + 1, generator=generator)
                values = values + 0.25 if empty.dim() < 2 else (values - 0.5) * 3 * empty.shape[-1] ** -0.5
                strided = values.to(empty.dtype).as_strided(empty.shape, [1] * empty.dim())
                made[empty] = nn.Parameter(strided, requires_grad=False)
            module._parameters[name] = made[empty]  # setattr would make it empty again


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Linear, with each output depending on every input, in the time of one row of the matrix."""
    *stack, outputs, inputs = weight.shape
    edges = weight[..., 0], weight[..., 0, :], weight[..., -1]
    first_column, first_row, last_column = (edge.unsqueeze(-2) if stack else edge for edge in edges)
    own = x.tile(-(-outputs // inputs))[..., :outputs] * first_column
    out = own.addcmul_((x * first_row).sum(-1, keepdim=True), last_column, value=0.5).mul_(inputs**0.5)
    return out if bias is None else out + bias


def _is_fake(matrix: Tensor) -> bool:
    return matrix.stride()[-2:] == (1, 1) and min(matrix.shape[-2:]) > 1


class FakeProducts(TorchFunctionMode):
    """Replaces matrix products with a cheap stand-in, so that a model with fake weights runs at once."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and not kwargs.keys() - {"bias"}:
            return _product(*args, **kwargs)
        if func is torch.addmm and not kwargs:
            return _product(args[1], args[2].T, args[0])
        if func in _MATMULS and not kwargs and args[0].dim() > 1 and _is_fake(args[1]):
            return _product(args[0], args[1].mT)
        if func is F.embedding and kwargs.get("max_norm") is None:
            return args[1][args[0]]  # torch's own would first make the table dense
        return func(*args, **kwargs)


def random_input(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def all_close(first: Iterable[Tensor], second: Iterable[Tensor]) -> bool:
    """Whether each pair differs only by rounding. NaN is unlike anything."""
    pairs = ((a * 1.0, b * 1.0) for a, b in zip(first, second, strict=True))  # indices and masks too
    return all(
        a.shape == b.shape and (not a.numel() or bool((a - b).abs().max() <= _TOLERANCE * a.abs().max()))
        for a, b in pairs
    )


class _MoreText(TorchFunctionMode):
    """A wrapper's rule may look up each token's modality. Those beyond the probe's are taken to be as its last."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and type(args[1]) is tuple and all(map(torch.is_tensor, args[1])):
            table, indices = args
            return table[tuple(index.clamp(max=table.shape[axis] - 1) for axis, index in enumerate(indices))]
        return func(*args, **(kwargs or {}))


def _allowed(rule: MaskRule, queries: Tensor, keys: int) -> Tensor:
    first = torch.tensor(0)
    with _MoreText():
        return rule(first, first, queries.unsqueeze(1), torch.arange(keys)).expand(len(queries), keys)


def _additive(rule: MaskRule, length: int) -> Tensor:
    hidden = ~_allowed(rule, torch.arange(length), length)
    return torch.zeros(1, 1, length, length).masked_fill(hidden, torch.finfo(torch.float32).min)


def _make_mask(q_length: int, mask_function: MaskRule, **_: Any) -> Tensor:
    mask = _additive(mask_function, q_length)
    _rule_of_mask.get()[mask] = mask_function
    return mask


AttentionInterface.register(WITH_MASKS, attend)
AttentionMaskInterface.register(WITH_MASKS, _make_mask)


def _window(rule: MaskRule, max_len: int) -> int | None:
    window = int(_allowed(rule, torch.tensor([max_len - 1]), max_len).sum())
    queries = torch.tensor([0, 1, window - 1, window, max_len // 2, max_len - 2, max_len - 1])
    queries = queries.clamp(0, max_len - 1)
    for query in queries.unsqueeze(1):  # one at a time, as a context may have millions of positions
        expected = torch.zeros(1, max_len, dtype=torch.bool)
        expected[:, max(0, int(query) + 1 - window) : int(query) + 1] = True
        if not torch.equal(_allowed(rule, query, max_len), expected):
            raise Unsupported(
                "its attention mask is neither causal nor a causal sliding window. If it attends in chunks, "
                "lower max_model_len to less than one chunk"
            )
    return window if window < max_len else None


def _plain_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, softmax: AttentionSpec
) -> Tensor:
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    return (
        (softmax_weights(query @ key.mT * softmax.scale, mask < 0, softmax) @ value)
        .transpose(1, 2)
        .contiguous()
    )


class AttentionCall(NamedTuple):
    spec: CacheSpec
    scale: float
    soft_cap: float | None
    inputs: list[Tensor]
    """Query, key and value, each [rows, heads, head_dim]."""
    output: Tensor


def as_rows(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1)


class AttentionCalls:
    """An `Attend` for one ordinary pass over one sequence, under the implementation `WITH_MASKS`."""

    def __init__(self, max_len: int) -> None:
        self.by_module: dict[nn.Module, AttentionCall] = {}
        self._longest = max_len
        self._rules: dict[Tensor, MaskRule] = {}
        self._windows: dict[MaskRule, int | None] = {}

    def __enter__(self) -> "AttentionCalls":
        self._token = _rule_of_mask.set(self._rules)
        return self

    def __exit__(self, *_: object) -> None:
        _rule_of_mask.reset(self._token)

    def __call__(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        name, length = type(module).__name__, query.shape[2]
        for option, given in options.items():
            if option not in _HARMLESS | _APPLIED and given is not None and given is not False:
                feature = _FEATURES.get(option, f"the option {option}")
                raise Unsupported(f"{name} uses {feature}, which Jumar's attention lacks")
        if module in self.by_module:
            raise Unsupported(f"{name} attends more than once in a step")
        rule = self._rules.get(mask) if isinstance(mask, Tensor) else None
        if rule is None or not torch.equal(mask, _additive(rule, length)):
            raise Unsupported(f"{name} has a mask of its own making, as ALiBi and sparse attention do")
        if key.shape[:3] != value.shape[:3] or key.shape[2] != length:
            raise Unsupported(f"{name} does not have one key and one value for each token")
        if rule not in self._windows:
            self._windows[rule] = _window(rule, self._longest)

        scale = float(options.get("scaling") or query.shape[-1] ** -0.5)
        cap, sinks = options.get("softcap") or None, options.get("s_aux")
        if sinks is not None and not (isinstance(sinks, nn.Parameter) and sinks.shape == query.shape[1:2]):
            raise Unsupported(f"{name} has sinks that are not one stored number for each head")
        softmax = AttentionSpec(scale, cap, sinks)
        output = _plain_attention(query, key, value, mask, softmax)
        # A model's own formula may read more from its module than it passes as options.
        if own := getattr(sys.modules[type(module).__module__], "eager_attention_forward", None):
            for sharp in (query, query * 30):
                expected = own(module, sharp, key, value, mask, **options)[0]
                if not all_close([expected], [_plain_attention(sharp, key, value, mask, softmax)]):
                    raise Unsupported(f"{name} computes something other than softmax attention")
        plain, window = not cap and sinks is None, self._windows[rule]
        spec = CacheSpec(
            key.shape[1],
            key.shape[-1],
            value.shape[-1],
            window,
            frees_blocks=bool(window),
            plain_softmax=plain,
        )
        inputs = [as_rows(x).clone() for x in (query, key, value)]
        self.by_module[module] = AttentionCall(spec, scale, cap, inputs, output[0].clone())
        return output


@dataclass
class ModuleUsage:
    """How the model uses its modules, which decides the ones that can be replaced."""

    callers: dict[nn.Module, set[nn.Module | None]] = field(default_factory=lambda: defaultdict(set))
    signatures: dict[nn.Module, set[tuple[Any, ...]]] = field(default_factory=lambda: defaultdict(set))
    """For each call: how many arguments go by position, then the names of the others."""
    exposed: set[nn.Module] = field(default_factory=set)
    """Modules whose parameters are read from outside them."""


@dataclass(frozen=True)
class CheckedModel:
    attention: dict[nn.Module, AttentionCall]
    usage: ModuleUsage
    hidden_size: int
    vocab_size: int
    output_class: type
    needs_ids: bool
    """Whether the whole body must run on token ids, as its decoder on their embeddings gives something else."""
    rearranging: set[nn.Module]
    """Modules whose results are not the step's rows in order, such as an expert that gets only its own."""


def _kept(result: Tensor) -> Tensor:
    """Of one that has more entries than a pass has rows, only the length counts. All experts' may be large."""
    return result.clone() if len(result) <= _TOKENS + 1 else result.new_empty(len(result), 0)


class _UsageRecorder(TorchFunctionMode):
    def __init__(self, model: nn.Module, max_len: int) -> None:
        super().__init__()
        self.usage = ModuleUsage()
        self.results: dict[nn.Module, list[Tensor]] | None = None
        """What each module returned, in a pass over rows."""
        self.output_classes: dict[nn.Module, type] = {}
        self._longest = max_len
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
        try:
            result = forward(*args, **kwargs)
        finally:
            self._stack.pop()
        self.output_classes[module] = type(result)
        if self.results is not None:
            self.results[module] += [_kept(tensor) for tensor in tensors_in(result) if tensor.dim()]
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
    body: nn.Module,
    head: Callable[[Any], Tensor],
    calls: dict[nn.Module, AttentionCall],
    logits: Tensor,
    tokens: Tensor,
    positions: Tensor,
) -> Any:
    """The body's output, if a pass by rows matches the sequence's.

    Attention replays its results, so roundings do not add up.
    """
    agreements = []

    def attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, _: Any) -> Tensor:
        call = calls[module]
        inputs = [as_rows(x)[:_TOKENS] for x in (query, key, value)]
        is_by_rows = query.shape[0] == len(tokens) and query.shape[2] == 1 and mask is None
        agreements.append(is_by_rows and all_close(call.inputs, inputs))
        return call.output[torch.arange(len(tokens)) % _TOKENS].unsqueeze(1)

    output = run_body(body, tokens, positions, attention)
    agrees = len(agreements) == len(calls) and all(agreements)
    return output if agrees and all_close([logits], [head(output)[:_TOKENS]]) else None


def _require_plain_caches(config: Any) -> None:
    """A cache of the model's own making may forget tokens as it generates, which no single pass shows."""
    for kind in getattr(config, "layer_types", None) or ():
        if DYNAMIC_LAYER_TYPE_MAPPING.get(kind, DynamicLayer).__module__ != DynamicLayer.__module__:
            raise Unsupported(f"its {kind} layers keep a KV cache of their own kind")


@torch.no_grad()
def check_model(model: Any, max_len: int, whole: Any, decoder: nn.Module) -> CheckedModel:
    """Raises `Unsupported` if the check fails. `model` has fake parameters, and is left set to our attention.

    `whole` is what transformers would call: the model itself, or a wrapper around it. `decoder` is its body,
    or the language model inside that.
    """
    _require_plain_caches(whole.config.get_text_config())
    max_len = max(max_len, _TOKENS + 1)
    ids = probe_tokens(whole.config)
    positions = torch.tensor([*range(_TOKENS), max_len - 1])
    recorder = _UsageRecorder(model, max_len)
    with FakeProducts(), recorder, intercept(recorder.modules, recorder.follow):
        whole.config._attn_implementation = WITH_MASKS
        with AttentionCalls(max_len) as calls:
            logits = call_with(calls, whole, input_ids=ids[None, :_TOKENS]).logits[0]
        if not calls.by_module:
            raise Unsupported(
                "none of its layers goes through transformers' attention interface, so they are recurrent or "
                "have attention code of their own"
            )
        if not logits.isfinite().all():
            raise Unsupported("it gives no finite logits on made-up weights, so it cannot be checked")

        whole.config._attn_implementation = IMPLEMENTATION
        body = getattr(model, body_name(model))
        output_class = recorder.output_classes.get(body)

        def head(output: Any) -> Tensor:
            return run_head(model, output[0].squeeze(1), output_class or type(output))

        by_rows, output = partial(_agrees_by_rows, decoder, head, calls.by_module, logits), None
        with suppress(Exception):  # a decoder may insist on what only the ids can give
            tokens, fewer = model.get_input_embeddings()(ids), recorder.collect_results()
            output = by_rows(tokens[:_TOKENS], positions[:_TOKENS])
        if needs_ids := output is None:
            by_rows = partial(_agrees_by_rows, body, head, calls.by_module, logits)
            tokens, fewer = ids, recorder.collect_results()
            output = by_rows(tokens[:_TOKENS], positions[:_TOKENS])
        if output is None:
            raise Unsupported(
                "outside attention, a token's result depends on more than its embedding and position_ids, as "
                "with recurrent, convolutional or linear-attention layers"
            )
        more = recorder.collect_results()
        if by_rows(tokens, positions) is None:
            raise Unsupported(
                f"the results of early tokens change once another reaches position {max_len - 1}, as with rotary "
                "tables that follow the length. Lower max_model_len to the length that it was trained on"
            )
    rearranging = {
        module
        for module in fewer.keys() | more.keys()
        if [len(result) for result in more[module]] != [len(ids)] * len(fewer[module])
        or not all_close(fewer[module], [result[:_TOKENS] for result in more[module]])
    }
    hidden_size = output[0].shape[-1]
    return CheckedModel(
        calls.by_module,
        recorder.usage,
        hidden_size,
        logits.shape[-1],
        output_class or type(output),
        needs_ids,
        rearranging,
    )
