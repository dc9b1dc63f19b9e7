import random

import torch

from jumar.backends.cpu.memory import Arena


def test_live_blocks_never_overlap_and_dead_ones_are_reused():
    arena, chance, live = Arena(), random.Random(0), {}
    highest = peak = 0
    base = arena.empty([1], torch.uint8).data_ptr()
    for value in range(2000):
        if len(live) > 20 or (live and chance.random() < 0.4):
            expected = chance.choice(list(live))
            assert live.pop(expected).eq(expected).all()
        else:
            # Only a view is kept, which must hold the whole block.
            live[value] = arena.empty([chance.randint(2, 3000)], torch.int32).fill_(value)[1:]
            highest = max(highest, live[value].data_ptr() + live[value].nbytes - base)
            peak = max(peak, sum(tensor.nbytes for tensor in live.values()))
    assert highest < 2 * peak


def test_an_alias_shares_memory_without_holding_it():
    arena = Arena()
    tensor = arena.empty([4, 8], torch.float32).zero_()
    alias, address = arena.alias(tensor[1:].T), tensor.data_ptr()
    tensor[1, 2] = 5
    assert alias[2, 0] == 5
    del tensor
    assert arena.empty([4], torch.float32).data_ptr() == address
