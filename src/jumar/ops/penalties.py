"""The reference for biases and penalties, and the table that they are read from.

The table is fp32, with a column for each token. A row holds either a `logit_bias` or one sequence's marks, which
are whole numbers: a token's is the sum of IN_PROMPT, STOP and GENERATED, as they apply. Row 0 is all zeros.
"""

import torch
from torch import Tensor

from jumar.ops.types import GENERATED, IN_PROMPT, STOP, PenaltyInputs
from jumar.steps import HUGE


def penalize(logits: Tensor, table: Tensor, inputs: PenaltyInputs) -> Tensor:
    """Add the bias, apply the repetition penalty, take off the other two, and ban the stop tokens.

    A logit that is not finite stays as it is, so `sample` still finds a broken row.
    """
    marks = table.index_select(0, inputs.mark_rows)
    row_starts = torch.arange(0, marks.numel(), table.shape[1], device=table.device)
    for index in range(inputs.most_recent):
        token = inputs.tokens.index_select(
            0, (inputs.recent_starts + index).clamp(max=len(inputs.tokens) - 1)
        )
        counts = (inputs.recent_counts > index) & (token >= 0) & (token < table.shape[1])
        marks.view(-1).index_add_(0, row_starts + token * counts, counts.float() * GENERATED)
    count = (marks / GENERATED).floor()
    flags = marks - count * GENERATED
    stops = flags >= STOP
    seen = (count > 0) | (flags == IN_PROMPT) | (flags == IN_PROMPT + STOP)

    values, factor = logits + table.index_select(0, inputs.bias_rows), inputs.repetition.float().unsqueeze(-1)
    finite = values.abs() < torch.inf
    scaled = torch.where(values > 0, values / factor, values * factor).clamp(-HUGE, HUGE)
    values = torch.where(seen & (factor != 1) & finite, scaled, values)
    values = (
        values
        - (inputs.presence.unsqueeze(-1) * (count > 0) + inputs.frequency.unsqueeze(-1) * count).float()
    )
    return values.masked_fill(stops & finite & (inputs.bans_stops.unsqueeze(-1) != 0), -torch.inf)
