from hypothesis import given
from hypothesis import strategies as st

from jumar.worker.speculation.ngram import NgramIndex


def matches(tokens, shortest, longest):
    """By a scan: where each of the longest earlier matches of the tokens' end ends."""
    for size in range(longest, shortest - 1, -1):
        if ends := [end for end in range(size, len(tokens)) if tokens[end - size : end] == tokens[-size:]]:
            return ends
    return []


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=3), max_size=5),
    st.integers(1, 3),
    st.integers(0, 3),
)
def test_a_draft_follows_a_longest_match(steps, shortest, spread):
    index, length = NgramIndex(shortest, shortest + spread), 0
    tokens = [token for step in steps for token in step]  # those past `length` must not be seen
    for step in steps:
        length += len(step)
        right = [
            (tokens[end:length] * 4)[:4] for end in matches(tokens[:length], shortest, shortest + spread)
        ]
        assert index.continuation(tokens, length, 4) in (right or [[]])


def test_a_copy_stays_with_its_source_past_a_repeated_phrase():
    text = [1, 2, 3, 4, 5, 6, 7, 3, 4, 8, 9]
    index, tokens = NgramIndex(2, 2), [*text, 1, 2, 3, 4]
    assert index.continuation(tokens, len(text) + 2, 2) == [3, 4]
    assert index.continuation(tokens, len(text) + 4, 2) == [5, 6]


def test_a_step_reads_few_tokens_of_a_long_context():
    class Counted(list):
        reads = 0

        def __getitem__(self, index):
            found = super().__getitem__(index)
            self.reads += len(found) if isinstance(index, slice) else 1
            return found

    tokens = Counted(token for i in range(5000) for token in (i + 2, 0, 1))
    index = NgramIndex(2, 4)
    index.continuation(tokens, len(tokens) - 3, 4)
    tokens.reads = 0
    assert index.continuation(tokens, len(tokens), 4)
    assert tokens.reads < 200
