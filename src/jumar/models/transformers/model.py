"""A transformers model as a `CausalLM`."""

import math
from functools import partial
from typing import Any, ClassVar

from torch import Tensor, nn

from jumar.errors import JumarError, ModelError
from jumar.layers import LayerContext, PagedAttention, Rotary
from jumar.layers.moe import Experts
from jumar.loading.model_loader import load_weights
from jumar.loading.weights import Checkpoint
from jumar.models.decoder import CausalLM
from jumar.models.settings import Settings
from jumar.models.transformers.examination import examine
from jumar.models.transformers.origin import Origin, Unsupported
from jumar.models.transformers.replacement import Replacer
from jumar.models.transformers.skeleton import build_skeleton
from jumar.models.transformers.sketch import sketch_parameters
from jumar.models.transformers.stages import run_body, run_head
from jumar.models.transformers.stored_weights import Layout, StoredWeights
from jumar.ops.batch import Batch
from jumar.ops.group import Indivisible

# Keys arrive already rotated, and every back end's way into the cache rotates. So they turn by no angle.
_STANDING_STILL = {"rope_type": "linear", "rope_theta": 1.0, "factor": math.inf}
_OLD_MASK_BUFFERS = r"\.(attn|attention)\.(masked_)?bias$"


class TransformersLM(CausalLM):
    origin: ClassVar[Origin]
    """Set by the subclass that `choose_model_class` makes for each model."""
    shrinkable: ClassVar[dict[str, int]] = {}

    def __init__(self, config: Settings, context: LayerContext) -> None:
        super().__init__(config, context)
        if context.group.size > 1:
            raise Indivisible("a model that runs through transformers is not split among ranks")
        try:
            model = build_skeleton(self.origin, config.hf)
            sketch_parameters(model)
            found = examine(model, self.origin.longest)
            if found.vocab_size != model.config.vocab_size:
                raise Unsupported(f"it has {found.vocab_size} logits for {model.config.vocab_size} tokens")
        except JumarError:
            raise
        except Unsupported as reason:
            raise self.origin.refusal(reason) from None
        except Exception as error:
            detail = f"{type(error).__name__}: {str(error).strip().rstrip('.')}"
            raise self.origin.refusal(
                f"building it and running it row by row failed with {detail}"
            ) from error

        self._layout = Layout.of(model)
        replaced = Replacer(model, context, found.usage).replace()
        for module, call in found.attention.items():
            module.paged_attention = PagedAttention(context, call.spec, call.scale)
        widths = {call.spec.head_dim for call in found.attention.values()}
        self.no_rotation = nn.ModuleDict(
            {str(w): Rotary(context, w, _STANDING_STILL) for w in sorted(widths)}
        )
        self.transformers: Any = model
        self.hidden_size = found.width
        # Those would work on whatever the skipped rows hold, and want all of torch's threads.
        has_own_experts = any(parameter.dim() > 2 for parameter in model.parameters())
        self.keeps_rows_apart = not has_own_experts and found.rearranging.isdisjoint(
            [*replaced, *model.modules()]
        )
        self._output_class = found.output_class
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        self.unused_tensors = (*self.unused_tensors, _OLD_MASK_BUFFERS, *ignored)

    def checkpoint_name(self, path: str) -> str:
        return path.partition(".")[2] if path.startswith("transformers") else path

    def load_checkpoint(self, checkpoint: Checkpoint) -> None:
        experts = {path for path, module in self.transformers.named_modules() if isinstance(module, Experts)}
        weights = StoredWeights(checkpoint, self._layout, experts)
        load_weights(self, self.context, weights, self.checkpoint_name)

    def must_untie(self, checkpoint: Checkpoint) -> bool:
        for first, second in StoredWeights(checkpoint, self._layout, ()).copies:
            if not checkpoint.differ(first, second):
                continue
            if self.config.get("tie_word_embeddings") is False:
                raise ModelError(
                    f"The model's code ties {second} to {first}, but the checkpoint has different values for "
                    "them. Check that the code and the weights belong together."
                )
            return True
        return False

    def embed(self, ids: Tensor) -> Tensor:
        return self.transformers.get_input_embeddings()(ids)

    def forward(self, embeddings: Tensor, batch: Batch) -> Tensor:
        angles = {int(width): rotary(batch.positions) for width, rotary in self.no_rotation.items()}
        attention = partial(self._attend, batch, angles)
        return run_body(self.transformers, embeddings, batch.positions, attention)[0].squeeze(1)

    def _attend(
        self,
        batch: Batch,
        angles: dict[int, Tensor],
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *_: Any,
    ) -> Tensor:
        ops, layer = self.context.ops, module.paged_attention
        q, k, v = (x.flatten(1).to(ops.activation_dtype) for x in (query, key, value))
        q = ops.rotate_and_cache(q, k, v, angles[layer.spec.head_dim], None, None, layer.cache, batch)
        return layer(q, batch).view(len(query), 1, query.shape[1], -1)

    def logits(self, hidden: Tensor) -> Tensor:
        return run_head(self.transformers, hidden, self._output_class)
