// The microkernel of every matrix product: linear layers, attention scores and attention values.
//
// Lanes are output columns, so each output is a single chain of multiply-adds in order of depth. The tile's
// shape cannot change that order, which is what makes the products batch-invariant.
#pragma once

#include "kernels/panel.h"

namespace jumar {

// An instruction set's TILE_ROWS take two sums each, and must leave four registers for a panel row, a
// broadcast and the bfloat16 mask. Two multiply-add units of latency four need eight independent sums, so
// short tiles are wider.
constexpr int tile_panels(int rows) { return rows == 1 ? 4 : rows <= TILE_ROWS / 2 ? 2 : 1; }

template <int ROWS, int PANELS>
struct Tile {
  PanelRow sums[ROWS][PANELS];

  template <class Body>
  INLINE void for_each(Body body) {
    UNROLL for (int row = 0; row < ROWS; ++row) {
      UNROLL for (int panel = 0; panel < PANELS; ++panel) body(row, panel, sums[row][panel]);
    }
  }

  INLINE void clear() {
    for_each([](int, int, PanelRow& sum) INLINE_LAMBDA { sum = {splat(0), splat(0)}; });
  }

  // sums[r][p] += x[r * x_row + k * x_step] * (the panel row at panels[p] + k * panel_step), k < depth.
  // prefetch(k) is called once for each cache line of a panel, or each panel row if that is longer.
  template <class Storage, class Prefetch>
  INLINE void accumulate(const float* x, Index x_row, Index x_step, const Storage* const (&panels)[PANELS],
                         Index panel_step, Index depth, Prefetch prefetch) {
    constexpr Index LINE_STEPS = std::max<Index>(1, CACHE_LINE / (PANEL * sizeof(Storage)));
    // Long prompts run on full tiles, where the loop's own instructions count. Elsewhere they are not worth
    // the build's time.
    constexpr Index UNROLL_STEPS = ROWS == TILE_ROWS ? std::max<Index>(LINE_STEPS, 4) : LINE_STEPS;
    const auto step_at = [&](Index k) INLINE_LAMBDA {
      step<Storage>(x + k * x_step, x_row,
                    [&](int p) INLINE_LAMBDA { return read_step(panels[p] + k * panel_step, panel_step); });
    };
    Index k = 0;
    for (; k + UNROLL_STEPS <= depth; k += UNROLL_STEPS) {
      UNROLL for (int i = 0; i < UNROLL_STEPS; ++i) {
        if (i % LINE_STEPS == 0) prefetch(k + i);
        step_at(k + i);
      }
    }
    for (; k < depth; ++k) step_at(k);
  }

  // Two sweeps, as the registers hold only one set of sums. The second finds its weights in the cache. Sums
  // may wrap on the way, which leaves a total that fits int32 exact.
  template <class Prefetch>
  INLINE void accumulate(const float* x, Index x_row, Index x_step, const SplitInt8* const (&panels)[PANELS],
                         Index panel_step, Index depth, Prefetch prefetch) {
    const Int8Word* words[PANELS];
    UNROLL for (int p = 0; p < PANELS; ++p) words[p] = reinterpret_cast<const Int8Word*>(panels[p]);
    Tile before = *this;
    asm volatile("" : "+m"(before));  // in memory, or these sums compete with the sweep's for registers
    clear();
    accumulate(x, x_row, 2 * x_step, words, panel_step, depth / 2, [&](Index k) INLINE_LAMBDA {
      prefetch(2 * k);
      if (PANEL * sizeof(Int8Word) > CACHE_LINE) prefetch(2 * k + 1);
    });
    for_each([&](int row, int panel, PanelRow& sum) INLINE_LAMBDA {
      const PanelRow& start = before.sums[row][panel];
      sum = {(Vec)((Bits)start.low + ((Bits)sum.low << 8)), (Vec)((Bits)start.high + ((Bits)sum.high << 8))};
    });
    accumulate(x + x_step, x_row, 2 * x_step, words, panel_step, depth / 2, [](Index) {});
  }

 private:
  // read(panel) gives that panel's weights for this step.
  template <class Storage, class Read>
  INLINE void step(const float* x, Index x_row, Read read) {
    UNROLL for (int panel = 0; panel < PANELS; ++panel) {
      const PanelRow weights = read(panel);
      UNROLL for (int row = 0; row < ROWS; ++row) {
        const Vec input = splat(x[row * x_row]);
        PanelRow& sum = sums[row][panel];
        sum = {Storage::add_product(input, weights.low, sum.low),
               Storage::add_product(input, weights.high, sum.high)};
      }
    }
  }
};

// Rows cut into the fewest tiles, of nearly equal height: 13 rows make 4 + 4 + 5, not 6 + 6 + 1.
struct RowTiles {
  Index rows, count;
  explicit RowTiles(Index rows) : rows(rows), count(ceil_div(rows, TILE_ROWS)) {}
  Index start(Index tile) const { return tile * rows / count; }
  Index height(Index tile) const { return start(tile + 1) - start(tile); }
};

// A tile's inputs as one stream: to[k * height + row] = rows[row][k].
inline void interleave(const float* const* rows, Index height, Index depth, float* __restrict to) {
  with_constant<TILE_ROWS>(height, [&](auto constant) {
    constexpr int ROWS = constant;
    const float* from[ROWS];
    std::copy_n(rows, ROWS, from);
    Index k = 0;
    if constexpr (LANES / 2 < ROWS && ROWS <= LANES) {
      // Each store runs over into the next one's place, so the last depth is left to the loop below.
      for (; k + LANES < depth; k += LANES) {
        Vec block[LANES];
        UNROLL for (int row = 0; row < LANES; ++row) block[row] = load(from[row < ROWS ? row : 0] + k);
        transpose(block);
        UNROLL for (int i = 0; i < LANES; ++i) store(to + (k + i) * ROWS, block[i]);
      }
    }
    for (; k < depth; ++k) {
      UNROLL for (int row = 0; row < ROWS; ++row) to[k * ROWS + row] = from[row][k];
    }
  });
}

INLINE void prefetch_to_l1(const void* address) { __builtin_prefetch(address, 0, 3); }
INLINE void prefetch_to_l2(const void* address) { __builtin_prefetch(address, 0, 2); }

}  // namespace jumar
