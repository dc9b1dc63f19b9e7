// out = x * matrix^T + bias, with fp32 activations and the matrix in panels.
#include "kernels/tile.h"
#include "runtime/kernel.h"

namespace jumar {
namespace {

constexpr Index BLOCK_TILES = 16;           // tiles that reuse a panel before it leaves the cache
constexpr Index BLOCK_FLOATS = 48 * 1024;   // inputs in use at a time: under half of a 512 KiB L2
constexpr Index TASK_PANELS = 16;           // panels that reuse those inputs
constexpr Index TASKS_PER_THREAD = 4;       // evens out threads that run at different speeds
constexpr Index STREAM_AHEAD_BYTES = 1024;  // about memory latency times one stream's bandwidth

template <class Storage>
struct Product {
  const float* x;  // [tile][depth][the tile's height]
  const Storage* matrix;
  const float* bias;
  float* out;
  RowTiles tiles;
  Index columns, depth;

  const Storage* panel_at(Index panel, Index k) const { return matrix + (panel * depth + k) * PANEL; }

  // Depths `begin` to `end` of one tile. Between depth blocks the sums rest in `out`, which rounds nothing.
  template <int ROWS, int PANELS, class Prefetch>
  INLINE void run_tile(Index row, Index first_panel, Index panel_gap, Index begin, Index end,
                       Prefetch prefetch) const {
    const Storage* panels[PANELS];
    UNROLL for (int p = 0; p < PANELS; ++p) panels[p] = panel_at(first_panel + p * panel_gap, begin);
    // Sums go through this buffer so that ragged edges cannot push the tile out of its registers.
    Tile<ROWS, PANELS> resting;
    const auto column_of = [&](int p) { return (first_panel + p * panel_gap) * PANEL; };
    resting.for_each([&](int r, int p, PanelRow& sum) INLINE_LAMBDA {
      const Index column = column_of(p);
      const float* from = begin ? out + (row + r) * columns : bias;
      sum = from ? load_floats(from + column, columns - column) : PanelRow{};
    });
    multiply(resting, x + row * depth + begin * ROWS, panels, end - begin, prefetch);
    resting.for_each([&](int r, int p, PanelRow& sum) INLINE_LAMBDA {
      store_floats(out + (row + r) * columns + column_of(p), sum, columns - column_of(p));
    });
  }

  template <int ROWS, int PANELS, class Prefetch>
  __attribute__((noinline)) static void multiply(Tile<ROWS, PANELS>& resting, const float* x,
                                                 const Storage* const (&panels)[PANELS], Index depth,
                                                 Prefetch prefetch) {
    Tile<ROWS, PANELS> tile;
    tile.for_each([&](int r, int p, PanelRow& sum) INLINE_LAMBDA { sum = resting.sums[r][p]; });
    tile.accumulate(x, 1, ROWS, panels, PANEL, depth, [&](Index k) INLINE_LAMBDA { prefetch(panels, k); });
    tile.for_each([&](int r, int p, PanelRow& sum) INLINE_LAMBDA { resting.sums[r][p] = sum; });
  }

  // One tile of rows: bound by memory, which serves several far-apart streams faster than one.
  template <int ROWS>
  void stream(Index first_panel, Index end_panel) const {
    constexpr int STREAMS = tile_panels(ROWS);
    const auto prefetch = [](const auto& panels, Index k) INLINE_LAMBDA {
      UNROLL for (const Storage* panel : panels) {
        prefetch_to_l1(panel + k * PANEL + STREAM_AHEAD_BYTES / sizeof(Storage));
      }
    };
    const Index length = (end_panel - first_panel) / STREAMS;
    for (Index i = 0; i < length; ++i)
      run_tile<ROWS, STREAMS>(0, first_panel + i, length, 0, depth, prefetch);
    for (Index panel = first_panel + length * STREAMS; panel < end_panel; ++panel) {
      run_tile<ROWS, 1>(0, panel, 0, 0, depth, prefetch);
    }
  }

  // Several tiles: bound by arithmetic. While they share one panel, each fetches its part of the next.
  void block(Index first_tile, Index end_tile, Index first_panel, Index end_panel) const {
    const Index count = end_tile - first_tile;
    const Index depth_blocks = ceil_div(count * TILE_ROWS * depth, BLOCK_FLOATS);
    const Index block_depth = round_up(ceil_div(depth, depth_blocks), 16);
    const Index ahead_step = ceil_div(PANEL * sizeof(Storage), count);
    for (Index begin = 0; begin < depth; begin += block_depth) {
      const Index end = std::min(depth, begin + block_depth);
      for (Index panel = first_panel; panel < end_panel; ++panel) {
        const Storage* next = panel + 1 < end_panel ? panel_at(panel + 1, begin) : panel_at(first_panel, end);
        for (Index i = 0; i < count; ++i) {
          const char* ahead = reinterpret_cast<const char*>(next) + i * (end - begin) * ahead_step;
          const auto prefetch = [=](const auto&, Index k)
                                    INLINE_LAMBDA { prefetch_to_l2(ahead + k * ahead_step); };
          with_constant<TILE_ROWS>(tiles.height(first_tile + i), [&](auto height) {
            run_tile<height, 1>(tiles.start(first_tile + i), panel, 0, begin, end, prefetch);
          });
        }
      }
    }
  }
};

// Interleaves each tile's rows, so that the inner loop reads its inputs as one stream.
const float* interleave(Team& team, const RowTiles& tiles, const float* x, Index x_stride, Index depth) {
  if (tiles.rows == 1) return x;
  float* packed = team.scratch(tiles.rows * depth);
  team.for_rows(tiles.count, TILE_ROWS * depth, [&](Index tile) {
    const float* __restrict from = x + tiles.start(tile) * x_stride;
    float* __restrict to = packed + tiles.start(tile) * depth;
    with_constant<TILE_ROWS>(tiles.height(tile), [&](auto height) {
      for (Index k = 0; k < depth; ++k) {
        for (int row = 0; row < height; ++row) to[k * height + row] = from[row * x_stride + k];
      }
    });
  });
  return packed;
}

void linear(Team& team, Index rows, const float* x, Index x_stride, const void* matrix, Index storage,
            const float* bias, Index columns, Index depth, float* out) {
  const RowTiles tiles(rows);
  const float* packed = interleave(team, tiles, x, x_stride, depth);
  const Index panels = ceil_div(columns, PANEL);
  const Index wanted_tasks = team.size() * TASKS_PER_THREAD;
  with_storage(storage, [&](auto type) {
    using Storage = decltype(type);
    const Product<Storage> product{packed, static_cast<const Storage*>(matrix), bias, out, tiles, columns,
                                   depth};
    if (tiles.count == 1) {
      const Index streams = tile_panels(rows), groups = ceil_div(panels, streams);
      const Index tasks = std::min(groups, std::max(wanted_tasks, panels / 64));
      team.parallel_for(tasks, [&](Index task, Index) {
        const auto edge = [&](Index i) { return std::min(panels, i * groups / tasks * streams); };
        with_constant<TILE_ROWS>(
            rows, [&](auto height) { product.template stream<height>(edge(task), edge(task + 1)); });
      });
      return;
    }
    const Index blocks = ceil_div(tiles.count, BLOCK_TILES);
    const Index least_strips = std::max(ceil_div(panels, TASK_PANELS), ceil_div(wanted_tasks, blocks));
    const Index strips = std::min(panels, round_up(least_strips, team.size()));
    team.parallel_for(blocks * strips, [&](Index task, Index) {
      const Index block = task / strips, strip = task % strips;
      product.block(block * tiles.count / blocks, (block + 1) * tiles.count / blocks, strip * panels / strips,
                    (strip + 1) * panels / strips);
    });
  });
}
KERNEL(linear);

}  // namespace
}  // namespace jumar
