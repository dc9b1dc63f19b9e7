"""Cutting a step into parts, as a 310P's attention needs a mask for each pair of a row and a position.

Start-up measures a step of short prompts, so it does not see what a long context would take.
"""

from dataclasses import dataclass


@dataclass
class Part:
    """Consecutive rows of consecutive sequences, each of which ends at its last row here."""

    first_row: int
    first_sequence: int
    counts: list[int]
    lengths: list[int]

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + sum(self.counts))

    @property
    def sequences(self) -> slice:
        return slice(self.first_sequence, self.first_sequence + len(self.counts))


def cut(counts: list[int], lengths: list[int], most_pairs: int) -> list[Part]:
    """A part's rows times its longest context stay within `most_pairs`, unless it is one row."""
    if sum(counts) * max(lengths, default=0) <= most_pairs:
        return [Part(0, 0, counts, lengths)]
    parts: list[Part] = []
    row = longest = 0
    for sequence, (count, length) in enumerate(zip(counts, lengths, strict=True)):
        most_rows = max(1, most_pairs // length)
        for start in range(length - count, length, most_rows):
            end = min(start + most_rows, length)
            follows = parts and parts[-1].sequences.stop == sequence
            if not follows or (row + end - start - parts[-1].first_row) * max(longest, end) > most_pairs:
                parts.append(Part(row, sequence, [], []))
                longest = 0
            parts[-1].counts.append(end - start)
            parts[-1].lengths.append(end)
            row, longest = row + end - start, max(longest, end)
    return parts
