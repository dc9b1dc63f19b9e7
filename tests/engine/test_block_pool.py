import random
import tracemalloc
from collections import Counter

import pytest

from jumar.engine.kv_blocks import BlockPool


def publish_new(pool, *hashes):
    table = [pool.allocate() for _ in hashes]
    for block, block_hash in zip(table, hashes, strict=True):
        pool.publish(block, block_hash)
    return table


def test_a_huge_pool_costs_nothing_up_front():
    tracemalloc.start()
    pool = BlockPool(10_000_000)
    pool.allocate()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100_000
    assert pool.num_free == 9_999_999


def test_blank_blocks_go_first_then_untouched_then_cached():
    pool = BlockPool(3)
    [cached] = publish_new(pool, b"a")
    blank = pool.allocate()
    pool.release([cached, blank])
    assert [pool.allocate(), pool.allocate()] == [blank, 2]
    assert pool.find(b"a") == cached
    assert pool.allocate() == cached
    assert pool.find(b"a") is None


def test_eviction_takes_the_least_recently_used_table_and_its_tail_first():
    pool = BlockPool(4)
    first, second = publish_new(pool, b"a", b"ab"), publish_new(pool, b"c", b"cd")
    pool.release(first)
    pool.release(second)
    pool.share(first)
    pool.release(first)
    assert [pool.allocate() for _ in range(4)] == second[::-1] + first[::-1]


def test_a_shared_block_is_free_only_after_its_last_holder():
    pool = BlockPool(1)
    table = publish_new(pool, b"a")
    pool.share(table)
    pool.release(table)
    assert pool.num_free == 0
    pool.release(table)
    assert pool.num_free == 1


def test_a_recomputed_block_replaces_its_twin_only_if_that_is_idle():
    pool = BlockPool(8)
    original = publish_new(pool, b"a")
    publish_new(pool, b"a")
    assert [pool.find(b"a")] == original
    pool.release(original)
    replacement = publish_new(pool, b"a")
    assert [pool.find(b"a")] == replacement
    assert [pool.allocate()] == original


@pytest.mark.parametrize("seed", range(10))
def test_no_block_is_lost_or_handed_out_twice(seed):
    rng, pool = random.Random(seed), BlockPool(6)
    holders, content = Counter(), {}
    for _ in range(1000):
        block_hash, action = bytes([rng.randrange(8)]), rng.random()
        if action < 0.3 and pool.num_free:
            block = pool.allocate()
            assert block in range(6) and block not in holders
            holders[block], content[block] = 1, block_hash
            if rng.random() < 0.7:
                pool.publish(block, block_hash)
        elif action < 0.5 and (block := pool.find(block_hash)) is not None:
            assert content[block] == block_hash
            pool.share([block])
            holders[block] += 1
        elif action < 0.52:
            pool.unpublish_all()
        elif action > 0.6 and holders:
            block = rng.choice(list(holders))
            pool.release([block])
            holders -= Counter([block])
        assert (pool.num_used, pool.num_free) == (len(holders), 6 - len(holders))
    pool.release(list(holders.elements()))
    assert sorted(pool.allocate() for _ in range(6)) == list(range(6))
