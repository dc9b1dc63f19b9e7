"""The definition of routing by a `RoutingRule`. Every shape is fixed, and nothing is read on the host."""

import torch
from torch import Tensor

from jumar.ops.types import Routing, RoutingRule


def route_in_groups(logits: Tensor, rule: RoutingRule) -> Routing:
    wide = logits.float().nan_to_num()  # padding rows must choose experts that exist
    scores = wide.sigmoid() if rule.sigmoid else wide.softmax(-1)
    merits = scores if rule.bias is None else scores + rule.bias
    if rule.topk_groups < rule.num_groups:
        grouped = merits.unflatten(-1, (rule.num_groups, -1))
        counted = 1 if rule.bias is None else min(2, grouped.shape[-1])
        group_merits = grouped.topk(counted).values.sum(-1)
        kept = torch.zeros_like(group_merits).scatter(-1, group_merits.topk(rule.topk_groups).indices, 1.0)
        merits = grouped.masked_fill(kept.unsqueeze(-1) == 0, -torch.inf).flatten(-2)
    experts = merits.topk(rule.top_k).indices
    weights = scores.gather(-1, experts)
    if rule.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)  # all sigmoids may underflow
    return Routing(weights * rule.scale, experts.int())
