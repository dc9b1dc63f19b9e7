"""Attention over an earlier layer's KV cache."""

from torch import Tensor, nn

from jumar.layers.attention import PagedAttention
from jumar.ops.batch import Batch


class SharedCache(nn.Module):
    """Calls another layer's `PagedAttention` with its own queries, so it needs no cache or block table itself."""

    owner: PagedAttention

    def __init__(self, owner: PagedAttention) -> None:
        super().__init__()
        owner.is_shared = True
        vars(self)["owner"] = owner  # not as a submodule, which would give it a second name
        self.spec = owner.spec

    def forward(self, query: Tensor, batch: Batch) -> Tensor:
        return self.owner(query, batch)
