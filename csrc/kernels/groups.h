// Splits matrix products among threads. A dense layer is one group of rows; a mixture of experts has a
// group for each expert, with a matrix of its own that is read only if the group has rows.
#pragma once

#include <vector>

#include "kernels/tile.h"
#include "runtime/thread_pool.h"

namespace jumar {

struct Group {
  Index matrix, first_row;
  RowTiles tiles;
};

class Groups {
 public:
  // Group g has output rows starts[g] to starts[g + 1], and output row r reads input row sources[r].
  // Without `starts`, all rows are one group, in order.
  Groups(Index rows, const int32_t* starts, Index count, const int32_t* sources, Index tile_rows = TILE_ROWS)
      : sources_(sources) {
    const auto add = [&](Index matrix, Index first_row, Index height) {
      groups_.push_back({matrix, first_row, RowTiles(height)});
      groups_.back().tiles.count = ceil_div(height, tile_rows);
    };
    if (!starts) add(0, 0, rows);
    for (Index g = 0; starts && g < count; ++g) {
      if (starts[g + 1] > starts[g]) add(g, starts[g], starts[g + 1] - starts[g]);
    }
  }

  // Interleaves each tile's rows in `packed`, so that the inner loop reads its inputs as one stream.
  // fetch(group, output row, input row, buffer) returns a row's `depth` words. If it has to make them,
  // `buffer` numbers a place that no other row is using, of TILE_ROWS for each thread.
  // The rows that it reads are those of `x`, which may be deferred.
  template <class Fetch>
  void pack_inputs(ThreadPool& pool, const float* x, Index x_stride, Index depth, float* packed,
                   Fetch fetch) const {
    std::vector<std::pair<const Group*, Index>> tiles;
    Index rows = 0;
    for (const Group& group : groups_) {
      rows += group.tiles.rows;
      for (Index tile = 0; tile < group.tiles.count; ++tile) tiles.emplace_back(&group, tile);
    }
    // With fewer tiles than threads, the rows are better shared one by one.
    const bool fuses = !sources_ && Index(tiles.size()) >= pool.size();
    const auto write_row = fuses ? pool.take_deferred(rows, x, x_stride) : nullptr;
    pool.finish_deferred();
    if (tiles.empty()) return;
    pool.for_rows(tiles.size(), rows * depth / tiles.size(), [&](Index index, Index thread) {
      const auto [group, tile] = tiles[index];
      const Index first = group->first_row + group->tiles.start(tile), height = group->tiles.height(tile);
      const float* from[TILE_ROWS];
      for (Index r = 0; r < height; ++r) {
        if (write_row) write_row(first + r);
        from[r] =
            fetch(*group, first + r, sources_ ? sources_[first + r] : first + r, thread * TILE_ROWS + r);
      }
      interleave(from, height, depth, packed + first * depth);
    });
  }

  static Index buffer_stride(Index depth) { return round_up(depth, CACHE_LINE); }

  // Calls body(group, first tile, end tile, first panel, end panel, thread) until all outputs are covered.
  // Up to `block_tiles` tiles reuse a panel before it leaves the cache.
  template <class Body>
  void for_tasks(ThreadPool& pool, Index columns, Body body, Index block_tiles = 8) const {
    constexpr Index BLOCK_PANELS = 16;     // panels that reuse a block's inputs
    constexpr Index STREAM_PANELS = 64;    // long enough for the prefetchers to get going
    constexpr Index TASKS_PER_THREAD = 8;  // evens out threads that run at different speeds
    struct Task {
      const Group* group;
      Index first_tile, end_tile, first_panel, end_panel;
    };
    std::vector<Task> tasks;
    const Index panels = ceil_div(columns, PANEL);
    for (const Group& group : groups_) {
      const Index tiles = group.tiles.count, blocks = ceil_div(tiles, block_tiles);
      const Index unit = tiles == 1 ? tile_panels(group.tiles.rows) : 1, units = ceil_div(panels, unit);
      const Index fair = ceil_div(pool.size() * TASKS_PER_THREAD, blocks * groups_.size());
      const Index least = std::max(fair, ceil_div(panels, tiles == 1 ? STREAM_PANELS : BLOCK_PANELS));
      const Index strips = std::min(units, round_up(least, pool.size()));
      const auto edge = [&](Index strip) { return std::min(panels, strip * units / strips * unit); };
      for (Index block = 0; block < blocks; ++block) {
        for (Index strip = 0; strip < strips; ++strip) {
          tasks.push_back(
              {&group, block * tiles / blocks, (block + 1) * tiles / blocks, edge(strip), edge(strip + 1)});
        }
      }
    }
    pool.parallel_for(tasks.size(), [&](Index index, Index thread) {
      const Task& task = tasks[index];
      body(*task.group, task.first_tile, task.end_tile, task.first_panel, task.end_panel, thread);
    });
  }

 private:
  std::vector<Group> groups_;
  const int32_t* sources_;
};

struct Inputs {
  const float* first;
  Index by_row, by_matrix;
  const float* of(const Group& group, Index row) const {
    return first + (row * by_row + group.matrix * by_matrix);
  }
};

// The inputs of a product with float weights, in the pool's scratch memory.
template <class Storage>
const float* pack_floats(ThreadPool& pool, const Groups& groups, Index rows, Inputs inputs, Index depth) {
  constexpr bool ROUNDS = Storage::DEPTHS > 1;
  const Index words = ceil_div(depth, Storage::DEPTHS), stride = ROUNDS ? Groups::buffer_stride(words) : 0;
  float* buffers = pool.scratch(pool.size() * TILE_ROWS * stride + rows * words);
  float* packed = buffers + pool.size() * TILE_ROWS * stride;
  groups.pack_inputs(
      pool, inputs.first, inputs.by_row, words, packed,
      [&](const Group& group, Index, Index source, [[maybe_unused]] Index buffer) -> const float* {
        const float* values = inputs.of(group, source);
        if constexpr (ROUNDS) {
          round_inputs<Storage>(values, depth, buffers + buffer * stride);
          return buffers + buffer * stride;
        }
        return values;
      });
  return packed;
}

}  // namespace jumar
