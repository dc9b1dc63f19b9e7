// LoRA's kernels: two slots of two parts, and rows that have none.
#include "harness.h"

namespace {

constexpr Index ROWS = 45, SLOTS = 2, PARTS = 2, MOST_RANK = 8, DEPTH = 75, COLUMNS = 103;
const Ints WIDTHS{70, 33}, RANKS{8, 0, 3, 5};

Floats random_values(Index count, Storage storage) {
  Floats values = random_floats(count);
  for (float& value : values) value = rounded(value, storage);
  return values;
}

void check_storage(const Kernels& kernels, Storage storage) {
  const Floats x = random_floats(ROWS * DEPTH), base = random_floats(ROWS * COLUMNS);
  const Ints slots = random_ints(ROWS, -1, SLOTS - 1);
  const auto room = [&](Index width) {
    return MOST_RANK * (round_up(DEPTH, kernels.panel) + round_up(width, kernels.panel)) * bytes_of(storage);
  };
  Bytes weights(SLOTS * (room(WIDTHS[0]) + room(WIDTHS[1])), 0xff);
  Ints stored_ranks(SLOTS * PARTS);
  std::vector<double> expected(base.begin(), base.end());
  for (Index i = 0, offset = 0; i < SLOTS * PARTS; offset += room(WIDTHS[i++ % PARTS])) {
    const Index rank = RANKS[i], width = WIDTHS[i % PARTS], first = i % PARTS ? WIDTHS[0] : 0;
    const Floats a = random_values(rank * DEPTH, storage), b = random_values(width * rank, storage);
    kernels.run("pack_low_rank", 1, {a, b, rank, DEPTH, width, &weights[offset], storage, &stored_ranks[i]});
    for (Index row = 0; row < ROWS; ++row) {
      for (Index r = 0; slots[row] == i / PARTS && r < rank; ++r) {
        double shrunk = 0;
        for (Index k = 0; k < DEPTH; ++k) shrunk += double(a[r * DEPTH + k]) * x[row * DEPTH + k];
        for (Index c = 0; c < width; ++c) expected[row * COLUMNS + first + c] += shrunk * b[c * rank + r];
      }
    }
  }
  Floats together = base, alone = base;
  const auto run = [&](Index first, Index count, Floats& out) {
    kernels.run("add_low_rank", count,
                {&x[first * DEPTH], DEPTH, DEPTH, &slots[first], weights, storage, SLOTS, MOST_RANK,
                 stored_ranks, WIDTHS, PARTS, &out[first * COLUMNS], COLUMNS});
  };
  run(0, ROWS, together);
  for (Index row = 0; row < ROWS; ++row) run(row, 1, alone);
  const double bound = (DEPTH + MOST_RANK + 1) * ROUNDING * (DEPTH * MOST_RANK + 1);
  for (Index i = 0; i < ROWS * COLUMNS; ++i) expect_near(together[i], expected[i], bound);
  expect_same_bits(together.data(), alone.data(), ROWS * COLUMNS);
}

}  // namespace

void check_low_rank(const Kernels& kernels) {
  for (Storage storage : STORAGES) check_storage(kernels, storage);
}
