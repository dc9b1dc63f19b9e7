"""How a hybrid model's cache memory is divided among full blocks, window blocks and recurrent states."""

from dataclasses import replace

from jumar.steps import Capacity

_LEAST_SNAPSHOTS = 64
_BLOCKS_PER_WINDOW_BLOCK = (
    16  # full blocks take no memory if every layer slides, but the engine still lists them
)


def least_states(capacity: Capacity) -> int:
    return capacity.steps_in_flight + 2


def with_states(capacity: Capacity, affordable: int) -> Capacity:
    """Give each sequence its slots, or lower their number. A quarter is left for snapshots and draft tokens."""
    each, sequences = capacity.steps_in_flight + 1, capacity.max_num_seqs
    wanted = (
        sequences * each + max(_LEAST_SNAPSHOTS, sequences * each // 2) + capacity.max_samples - sequences
    )
    slots = max(least_states(capacity), min(wanted, affordable))
    seated = min(sequences, max(1, slots * 3 // 4 // each))
    samples = capacity.max_samples - sequences + seated
    return replace(capacity, num_states=slots, max_num_seqs=seated, max_samples=samples)


def least_window_blocks(capacity: Capacity) -> int:
    return capacity.window_claim + capacity.window_reserve


def with_window(capacity: Capacity, budget: int, full: int, windowed: int, length_is_asked: bool) -> Capacity:
    """Divide `budget` bytes between two kinds of block, of `full` and `windowed` bytes each.

    Short sequences need as many of one as of the other, so that is the start. Up to half of the budget then goes to
    reaching `max_model_len`, or all that it takes if the user asked for that length.
    """
    least = least_window_blocks(capacity)
    most = capacity.max_num_seqs * capacity.window_claim + capacity.window_reserve
    most += _LEAST_SNAPSHOTS * capacity.window_claim
    one_context = -(-capacity.max_model_len // capacity.block_size)
    share = budget - least * windowed if length_is_asked else min(budget // 2, budget - least * windowed)
    blocks = max(budget // max(1, full + windowed), min(one_context, share // max(1, full)))
    window_blocks = min(most, (budget - blocks * full) // windowed) if windowed else most
    if full:
        blocks = (budget - window_blocks * windowed) // full
    else:
        blocks = max(one_context, _BLOCKS_PER_WINDOW_BLOCK * window_blocks)
    return replace(capacity, num_blocks=blocks, num_window_blocks=window_blocks)
