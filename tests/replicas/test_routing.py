import random
from collections import Counter

import pytest

from jumar.replicas.request_table import Router
from tests.support.fake_worker import capacity, request

BOTH = [0, 1]


def router_of(replicas=2, by_prefix=True, tokens=2**16):
    router = Router(by_prefix)
    for replica in range(replicas):
        router.join(replica, capacity(block_size=16, num_blocks=tokens // 16))
    return router


def text(seed, length=200):
    return random.Random(seed).choices(range(1000), k=length)


def visit(router, prompt, cache_keys=(), among=BOTH):
    """Where a request goes that ends before the next one comes."""
    asked = request(0, prompt, cache_keys=cache_keys)
    router.release(asked, replica := router.assign(asked, among))
    return replica


@pytest.mark.parametrize("shared", [0, 16, 100, 200])
@pytest.mark.parametrize("warm", [False, True])
def test_a_burst_splits_evenly_whatever_it_shares(shared, warm):
    router, opening = router_of(), text("shared", shared)
    if warm:
        visit(router, opening + text("earlier", 200 - shared))
    burst = [request(number, opening + text(number, 200 - shared)) for number in range(16)]
    assert Counter(router.assign(asked, BOTH) for asked in burst) == {0: 8, 1: 8}


def test_each_conversation_stays_with_its_replica_and_new_ones_take_turns():
    router = router_of()
    conversations = [text("template", 20) + text(number) for number in range(5)]
    homes = [visit(router, prompt) for prompt in conversations]
    assert homes == [0, 1, 0, 1, 0]
    for number in (4, 2, 3, 0, 1, 1):
        conversations[number] += text("turn", 50)
        assert visit(router, conversations[number]) == homes[number]


@pytest.mark.parametrize("span", [(0, 200), (5, 20)], ids=["salt", "image"])
def test_equal_tokens_under_another_key_attract_nothing(span):
    router, ours, theirs = router_of(), ((*span, b"ours"),), ((*span, b"theirs"),)
    assert [visit(router, text(0), keys) for keys in (ours, theirs, theirs, ours)] == [0, 1, 1, 0]


def test_without_a_prefix_cache_only_load_counts():
    router = router_of(by_prefix=False)
    assert [visit(router, text(0)) for _ in range(4)] == [0, 1, 0, 1]


def test_of_equally_many_sequences_the_fewer_tokens_win():
    router = router_of()
    assert [router.assign(request(n, text(n, length)), BOTH) for n, length in enumerate([5000, 10, 10])][
        2
    ] == 1


def rejoin(router):
    router.leave(0)
    router.join(0, capacity(num_blocks=1000))


def crowd_out(router):
    for number in range(1, 6):
        visit(router, text(number), among=[0])


@pytest.mark.parametrize(
    ("event", "then"), [(lambda _: None, 0), (Router.forget_prefixes, 1), (rejoin, 1), (crowd_out, 1)]
)
def test_a_prefix_is_forgotten_when_the_cache_must_have_lost_it(event, then):
    router = router_of(tokens=800)
    assert visit(router, text(0)) == 0
    event(router)
    router.assign(request(1, [1]), [0])  # so that nothing but the prefix speaks for it
    assert visit(router, text(0)) == then


@pytest.mark.parametrize("replicas", [2, 3, 4])
@pytest.mark.parametrize("ending", [0.2, 0.5])
def test_no_prefix_lets_a_replica_run_far_ahead(replicas, ending):
    rng, router, everyone, placed = random.Random(0), router_of(replicas), range(replicas), []
    for number in range(300):
        while placed and rng.random() < ending:
            router.release(*placed.pop(rng.randrange(len(placed))))
        loads = Counter(replica for _, replica in placed)
        asked = request(number, text(number // 10, rng.choice([1, 17, 100, 300])))
        placed.append((asked, chosen := router.assign(asked, everyone)))
        least = min(loads[replica] for replica in everyone)
        assert loads[chosen] < least + 2 + least / 4
