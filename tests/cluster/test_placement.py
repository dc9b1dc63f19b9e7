"""Where ranks go, worked out with no Ray."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jumar.executor.ray.bundles import Demand, Host, describe_shortage, place


def cluster(*sizes):
    """Hosts a, b, c and so on. Each is its total, or that, what is free and perhaps what our replicas hold."""
    pairs = [size if isinstance(size, tuple) else (size, size) for size in sizes]
    return [Host(chr(ord("a") + number), *pair) for number, pair in enumerate(pairs)]


def layout(hosts, demand):
    placements = [place(hosts, demand, replica) for replica in range(demand.replicas)]
    return " ".join("".join(placement.addresses) if placement else "-" for placement in placements)


@pytest.mark.parametrize(
    ("sizes", "tp", "pp", "dp", "expected"),
    [
        ((8, 8), 4, 1, 1, "aaaa"),
        ((2, 4), 4, 1, 1, "bbbb"),
        ((8, 8), 4, 2, 1, "aaaaaaaa"),
        ((4, 4), 4, 2, 1, "aaaabbbb"),
        ((3, 3), 2, 2, 1, "aabb"),
        ((2, 2), 4, 1, 1, "aabb"),
        ((1, 3, 1), 4, 1, 1, "bbba"),
        ((8, 8), 2, 1, 2, "aa bb"),
        ((8, 2), 2, 1, 3, "aa bb aa"),
        ((2, 2, 2, 2), 2, 2, 2, "aabb ccdd"),
        ((4, 1, 1), 2, 1, 2, "aa aa"),
        ((0, 2), 1, 1, 2, "b b"),
        ((2, 1), 4, 1, 1, "-"),
        (((4, 1), 4), 2, 1, 1, "bb"),
        (((4, 1), (4, 1)), 2, 1, 1, "ab"),
        (((4, 1), (4, 0)), 2, 1, 1, "-"),
        (((8, 0), (8, 0), (2, 1), (2, 1)), 1, 1, 2, "c d"),
    ],
)
def test_devices(sizes, tp, pp, dp, expected):
    assert layout(cluster(*sizes), Demand("GPU", tp, pp, dp, 1)) == expected


@pytest.mark.parametrize(
    ("sizes", "tp", "pp", "dp", "addresses", "each"),
    [
        ((16, 16), 1, 1, 1, "a", 16),
        ((16, 16), 2, 1, 1, "aa", 8),  # and not twice the cores, with a network between them
        ((16, 16), 2, 2, 1, "aabb", 8),
        ((16, 16), 1, 1, 4, "a", 8),
        ((2, 2), 4, 1, 1, "aabb", 1),
        (((16, 6),), 2, 1, 1, "aa", 3),
        (((16, 6),), 1, 1, 2, "a", 3),
        (((16, 3, 3),), 1, 1, 2, "a", 3),
        (((16, 16, 8),), 1, 1, 2, "a", 8),
        ((16, (16, 0)), 1, 1, 2, "a", 8),
    ],
)
def test_cpus_are_divided_among_all_ranks(sizes, tp, pp, dp, addresses, each):
    assert place(cluster(*sizes), Demand("CPU", tp, pp, dp, None), 0) == (tuple(addresses), each)


def test_a_restarted_replica_goes_where_there_is_room():
    assert place(cluster((4, 2)), Demand("GPU", 2, 1, 2, 1), 1).addresses == ("a", "a")
    assert place(cluster((2, 2), (2, 0)), Demand("GPU", 2, 1, 2, 1), 1).addresses == ("a", "a")


small = st.integers(1, 4)


free_and_busy = st.lists(st.tuples(st.integers(0, 12), st.integers(0, 8)), min_size=1, max_size=6)


@given(free_and_busy, small, small, small, st.none() | st.integers(1, 2))
def test_replicas_that_start_at_once_never_want_the_same_resources(counts, tp, pp, dp, each):
    hosts = cluster(*((free + busy, free) for free, busy in counts))
    sizes, demand, least = [host.free for host in hosts], Demand("CPU", tp, pp, dp, each), each or 1
    if sum(size // least for size in sizes) < tp * pp * dp:
        return
    placements = [place(hosts, demand, replica) for replica in range(dp)]
    taken = Counter(address for own in placements for address in own.addresses for _ in range(own.each))
    assert all(taken[host.address] <= host.free for host in hosts)
    assert {len(own.addresses) for own in placements} == {tp * pp}
    if sum(size // (least * tp) for size in sizes) >= pp * dp:
        groups = [own.addresses[first : first + tp] for own in placements for first in range(0, tp * pp, tp)]
        assert all(len(set(group)) == 1 for group in groups)


def test_a_shortage_says_what_is_needed_what_there_is_and_what_is_free():
    message = describe_shortage(cluster((4, 1), 2), Demand("GPU", 4, 1, 2, 1), ["c"])
    assert message.startswith(
        "Each of the 2 replicas needs 4 rank(s) with 1 GPU each, but the Ray cluster has 6 GPU, of which 3 free "
        "(a: 1 of 4; b: 2 of 2; c: unreachable)."
    )
