// One matrix product, out = x * matrix^T + bias, walked in the order that suits the caches.
#pragma once

#include "kernels/tile.h"

namespace jumar {

// What quantizing a row of inputs leaves to be undone.
struct QuantizedRow {
  float scale;
  uint32_t excess;  // what WEIGHT_OFFSET adds to each of the row's sums
};

// How an integer product's sums become floats: (sum + sum_bias - excess) * row's scale * column's scale.
struct Rescaling {
  const int32_t* sum_bias;
  const QuantizedRow* rows;
  const float* column_scales;
};

template <class Storage>
struct Product {
  static constexpr Index BLOCK_FLOATS = L2_BYTES * 3 / 8 / sizeof(float);  // inputs in use at a time
  static constexpr Index BYTES_AHEAD = 2048;     // a thread's prefetch distance: latency times bandwidth
  static constexpr Index LONE_ROWS_AHEAD = 128;  // that of a single stream, in panel rows

  static constexpr bool RESCALES = std::is_integral_v<typename Storage::Sum>;
  static constexpr Index ROW_BYTES = PANEL * sizeof(Storage);

  const float* x;  // [tile][depth][the tile's height]
  const Storage* matrix;
  const float* bias;
  float* out;
  RowTiles tiles;
  Index columns, out_stride, depth;  // depth counts panel rows
  Rescaling rescaling;

  void run(Index first_tile, Index end_tile, Index first_panel, Index end_panel) const {
    if (tiles.count > 1) return block(first_tile, end_tile, first_panel, end_panel);
    with_constant<TILE_ROWS>(tiles.rows,
                             [&](auto height) { this->template stream<height>(first_panel, end_panel); });
  }

 private:
  friend class CompressedProduct;

  const Storage* panel_at(Index panel, Index k) const { return matrix + (panel * depth + k) * PANEL; }

  INLINE PanelRow load_columns(const void* values, Index column) const {
    return values ? load_floats(static_cast<const float*>(values) + column, columns - column) : PanelRow{};
  }

  // One panel's sums in a tile. By value it would be copied with loads that wait for all earlier stores.
  struct Sums {
    PanelRow* first;
    Index stride, row, rows, column;
  };

  __attribute__((noinline)) void start(const Sums& sums, bool resumes) const {
    const PanelRow initial =
        load_columns(RESCALES ? static_cast<const void*>(rescaling.sum_bias) : bias, sums.column);
    const float* own = out + sums.row * out_stride + sums.column;
    for (Index r = 0; r < sums.rows; ++r, own += out_stride) {
      sums.first[r * sums.stride] = resumes ? load_floats(own, columns - sums.column) : initial;
      // A store that misses would hold up the start of the next tile, as would the next panel's load.
      UNROLL for (Index i = 0; i < PANEL; i += CACHE_LINE / sizeof(float))
          prefetch_to_l2(own + resumes * PANEL + i);
    }
  }

  __attribute__((noinline)) void finish(const Sums& sums, bool whole) const {
    const Index count = columns - sums.column, stride = out_stride;
    float* own = out + sums.row * stride + sums.column;
    if (!(RESCALES && whole)) {
      for (Index r = 0; r < sums.rows; ++r)
        store_floats(own + r * stride, sums.first[r * sums.stride], count);
      return;
    }
    const PanelRow scales = load_columns(rescaling.column_scales, sums.column);
    const PanelRow shift = load_columns(bias, sums.column);
    for (Index r = 0; r < sums.rows; ++r) {
      const QuantizedRow input = rescaling.rows[sums.row + r];
      const auto convert = [&](Vec sum) {
        return __builtin_convertvector((Ints)((Bits)sum - (WEIGHT_OFFSET ? input.excess : 0)), Vec) *
               input.scale;
      };
      const PanelRow& sum = sums.first[r * sums.stride];
      store_floats(own + r * stride,
                   {convert(sum.low) * scales.low + shift.low, convert(sum.high) * scales.high + shift.high},
                   count);
    }
  }

  // Depths `begin` to `end` of one tile. Between depth blocks the sums wait in `out`, unrounded.
  template <int ROWS, int PANELS, class Prefetch>
  INLINE void run_tile(Index row, Index first_panel, Index panel_gap, Index begin, Index end,
                       Prefetch prefetch) const {
    // Sums go through this buffer so that ragged edges cannot push the tile out of its registers.
    PanelRow spilled[ROWS * PANELS];
    const auto sums = [&](int p) {
      return Sums{spilled + p, PANELS, row, ROWS, (first_panel + p * panel_gap) * PANEL};
    };
    const Storage* panels[PANELS];
    UNROLL for (int p = 0; p < PANELS; ++p) {
      panels[p] = panel_at(first_panel + p * panel_gap, begin);
      start(sums(p), begin > 0);
    }
    multiply<ROWS>(spilled, x + row * depth + begin * ROWS, panels, end - begin, prefetch);
    UNROLL for (int p = 0; p < PANELS; ++p) finish(sums(p), end == depth);
  }

  template <int ROWS, int PANELS, class Prefetch>
  __attribute__((noinline)) static void multiply(PanelRow* spilled, const float* x,
                                                 const Storage* const (&panels)[PANELS], Index depth,
                                                 Prefetch prefetch) {
    Tile<ROWS, PANELS> tile;
    tile.for_each([&](int r, int p, PanelRow& sum) INLINE_LAMBDA { sum = spilled[r * PANELS + p]; });
    tile.accumulate(x, 1, ROWS, panels, PANEL, depth, [&](Index k) INLINE_LAMBDA { prefetch(panels, k); });
    tile.for_each([&](int r, int p, PanelRow& sum) INLINE_LAMBDA { spilled[r * PANELS + p] = sum; });
  }

  // One tile of rows: memory-bound, and memory serves several far-apart streams faster than one.
  template <int ROWS>
  void stream(Index first_panel, Index end_panel) const {
    constexpr int STREAMS = tile_panels(ROWS);
    constexpr Index DISTANCE = STREAMS > 1 ? BYTES_AHEAD / STREAMS : LONE_ROWS_AHEAD * ROW_BYTES;
    const auto prefetch = [](const auto& panels, Index k) INLINE_LAMBDA {
      UNROLL for (const Storage* panel : panels) {
        const char* ahead = reinterpret_cast<const char*>(panel + k * PANEL) + DISTANCE;
        UNROLL for (Index i = 0; i < ROW_BYTES; i += CACHE_LINE) {
          STREAMS > 1 ? prefetch_to_l1(ahead + i)
                      : prefetch_to_l2(ahead + i);  // a tall tile's inputs need the L1
        }
      }
    };
    const Index length = (end_panel - first_panel) / STREAMS;
    for (Index i = 0; i < length; ++i)
      run_tile<ROWS, STREAMS>(0, first_panel + i, length, 0, depth, prefetch);
    for (Index panel = first_panel + length * STREAMS; panel < end_panel; ++panel) {
      run_tile<ROWS, 1>(0, panel, 0, 0, depth, prefetch);
    }
  }

  // Prefetches `step` bytes for each panel row.
  struct Ahead {
    const char* first;
    Index step;

    INLINE void operator()(const Storage* const (&)[1], Index k) const {
      prefetch_to_l2(first + k * step);
      for (Index line = CACHE_LINE; ROW_BYTES > 2 * CACHE_LINE && line < step; line += CACHE_LINE)
        prefetch_to_l2(first + k * step + line);
    }
  };

  // How many panel rows keep the inputs of `count` tiles within `floats`.
  Index block_depth(Index count, Index floats) const {
    return round_up(ceil_div(depth, ceil_div(count * TILE_ROWS * depth, floats)), 16);
  }

  // Several tiles: compute-bound. While they share one panel, each prefetches its part of the next.
  void block(Index first_tile, Index end_tile, Index first_panel, Index end_panel) const {
    const Index count = end_tile - first_tile, length = block_depth(count, BLOCK_FLOATS);
    const Index ahead_step = ceil_div(ROW_BYTES, count);
    for (Index begin = 0; begin < depth; begin += length) {
      const Index end = std::min(depth, begin + length);
      for (Index panel = first_panel; panel < end_panel; ++panel) {
        const bool last_of_all = panel + 1 == end_panel && end == depth;
        const Storage* next = panel + 1 < end_panel ? panel_at(panel + 1, begin)
                              : last_of_all         ? panel_at(end_panel, 0)
                                                    : panel_at(first_panel, end);
        for (Index i = 0; i < count; ++i) {
          const Ahead prefetch{reinterpret_cast<const char*>(next) + i * (end - begin) * ahead_step,
                               ahead_step};
          with_constant<TILE_ROWS>(tiles.height(first_tile + i), [&](auto height) {
            this->template run_tile<height, 1>(tiles.start(first_tile + i), panel, 0, begin, end, prefetch);
          });
        }
      }
    }
  }
};

}  // namespace jumar
