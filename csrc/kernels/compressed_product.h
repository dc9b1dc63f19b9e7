// A product with a compressed matrix, whose results are those of the plain one.
//
// A panel is taken a piece at a time. The first tile expands the piece as it multiplies, mostly on units that
// its products leave idle, and the other tiles find the weights in the first-level cache.
#pragma once

#include "kernels/compressed.h"
#include "kernels/product.h"

namespace jumar {

class CompressedProduct {
 public:
  static constexpr Index BLOCK_TILES = 11;  // that share the cost of expanding

  // `product` has no matrix of its own.
  CompressedProduct(const Product<BFloat16Pair>& product, CompressedMatrix matrix)
      : product_(product), matrix_(matrix) {}

  void run(Index first_tile, Index end_tile, Index first_panel, Index end_panel) const {
    Index starts[BLOCK_TILES + 1];
    for (Index i = first_tile; i <= end_tile; ++i) starts[i - first_tile] = product_.tiles.start(i);
    const Index depth = product_.depth,
                block_depth = product_.block_depth(end_tile - first_tile, BLOCK_FLOATS);
    for (Index begin = 0; begin < depth; begin += block_depth) {
      const Index end = std::min(depth, begin + block_depth);
      for (Index panel = first_panel; panel < end_panel; ++panel) {
        const Place next = panel + 1 < end_panel ? Place{panel + 1, begin}
                           : end < depth         ? Place{first_panel, end}
                                                 : Place{end_panel, 0};
        run_panel(starts, end_tile - first_tile, panel, begin, end, next);
      }
    }
  }

 private:
  using Plain = Product<BFloat16Pair>;
  using Ahead = Plain::Ahead;
  static constexpr Index BLOCK_FLOATS = L2_BYTES * 13 / 16 / sizeof(float);  // as weights only pass through
  static constexpr Index PIECE_ROWS = 256;
  static constexpr Index HEAD_BYTES = 4 * CACHE_LINE;  // a panel's bases and its first exceptions

  struct Place {
    Index panel, row;
  };

  // How the first tile expands. Tiles that share a piece are compute-bound, and each prefetches its part of
  // the next piece. A tile alone is memory-bound: it prefetches straight to the first level, where it leaves
  // room by expanding into a ring.
  struct Pace {
    Index row_mask, bytes_ahead;
  };
  static constexpr Pace SHARED{-1, 1536}, ALONE{4 * CHUNK_ROWS - 1, 9216};

  // Rows `begin` to `end` of one panel, for `count` tiles that begin at `starts`.
  void run_panel(const Index* starts, Index count, Index panel, Index begin, Index end, Place next) const {
    alignas(CACHE_LINE) float piece[(PIECE_ROWS + 1) * PANEL];
    PanelRow sums[BLOCK_TILES][TILE_ROWS];
    const Index pieces = ceil_div(end - begin, count == 2 ? PIECE_ROWS / 2 : PIECE_ROWS);
    const Index piece_rows = round_up(ceil_div(end - begin, pieces), CHUNK_ROWS);
    const Index ahead_step = count > 1 ? ceil_div(ROW_CODE_BYTES, count) : 0;
    for (Index i = 0; i < HEAD_BYTES; i += CACHE_LINE) prefetch_to_l2(matrix_.panel(next.panel) + i);
    Expander expander(matrix_, panel, begin);
    for (Index k = begin; k < end; k += piece_rows) {
      const Index rows = std::min(piece_rows, end - k);
      const char* later =
          k + rows < end ? matrix_.codes(panel, k + rows) : matrix_.codes(next.panel, next.row);
      for (Index i = 0; i < count; ++i) {
        const Index row = starts[i], height = starts[i + 1] - row;
        const Plain::Sums own{sums[i], 1, row, height, panel * PANEL};
        const Ahead ahead{later + i * rows * ahead_step, ahead_step};
        if (k == begin) product_.start(own, begin > 0);
        with_constant<TILE_ROWS>(height, [&](auto constant) {
          constexpr int ROWS = constant;
          const float* x = product_.x + row * product_.depth + k * ROWS;
          const BFloat16Pair* const panels[] = {reinterpret_cast<const BFloat16Pair*>(piece)};
          if (i > 0) return Plain::multiply<ROWS>(sums[i], x, panels, rows, ahead);
          expand_and_multiply<ROWS>(sums[i], x, expander, piece, rows, ahead, count > 1 ? SHARED : ALONE);
        });
        if (k + rows == end) product_.finish(own, true);
      }
    }
  }

  // Each chunk is expanded a turn before it is read, so that no load waits for its store.
  template <int ROWS>
  __attribute__((noinline)) static void expand_and_multiply(PanelRow* sums, const float* x, Expander& resumed,
                                                            float* piece, Index rows, const Ahead& ahead,
                                                            const Pace& pace) {
    constexpr Index STEPS = 2, LINES = ceil_div(STEPS * ROW_CODE_BYTES, CACHE_LINE);
    const Index line_step = ceil_div(STEPS * ahead.step, LINES), mask = pace.row_mask,
                near = pace.bytes_ahead;
    const char* far = ahead.first;
    Expander expander = resumed;  // in registers
    Tile<ROWS, 1> tile;
    tile.for_each([&](int r, int, PanelRow& sum) INLINE_LAMBDA { sum = sums[r]; });
    expander.expand(piece);
    for (Index k = 0; k < rows; k += CHUNK_ROWS) {
      const char* soon = expander.codes() + near;
      if (k + CHUNK_ROWS < rows) expander.expand(piece + ((k + CHUNK_ROWS) & mask) * PANEL);
      UNROLL for (Index i = 0; i < CHUNK_ROWS; i += STEPS) {
        UNROLL for (Index line = 0; line < LINES; ++line, far += line_step, soon += CACHE_LINE) {
          prefetch_to_l2(far);
          prefetch_to_l1(soon);
        }
        const BFloat16Pair* const panels[] = {
            reinterpret_cast<const BFloat16Pair*>(piece + ((k & mask) + i) * PANEL)};
        tile.accumulate(x + (k + i) * ROWS, 1, ROWS, panels, PANEL, STEPS, [](Index) {});
      }
    }
    tile.for_each([&](int r, int, PanelRow& sum) INLINE_LAMBDA { sums[r] = sum; });
    resumed = expander;
  }

  const Plain& product_;
  CompressedMatrix matrix_;
};

}  // namespace jumar
