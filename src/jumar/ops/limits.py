"""What the sizing of a KV cache must know of a device. No torch."""

from typing import ClassVar, NamedTuple


class Memory(NamedTuple):
    total: int
    free: int


class Defaults:
    """The part of a `Backend` that fills in the sizes which the user has left out."""

    default_block_size: ClassVar[int] = 16
    default_max_num_seqs: ClassVar[int] = 256
    default_max_num_batched_tokens: ClassVar[int] = 8192
    default_cache_limit: ClassVar[int | None] = None
    """The most KV memory that this host's ranks take together unless told a size."""
    steps_in_flight: ClassVar[int] = 1
    """With 2, a step is prepared and launched while the one before it runs. That needs `transfers` that queue."""
