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
  template <class Fetch>
  void pack_inputs(ThreadPool& pool, Index depth, float* packed, Fetch fetch) const {
    std::vector<std::pair<const Group*, Index>> tiles;
    Index rows = 0;
    for (const Group& group : groups_) {
      rows += group.tiles.rows;
      for (Index tile = 0; tile < group.tiles.count; ++tile) tiles.emplace_back(&group, tile);
    }
    if (tiles.empty()) return;
    pool.for_rows(tiles.size(), rows * depth / tiles.size(), [&](Index index, Index thread) {
      const auto [group, tile] = tiles[index];
      const Index first = group->first_row + group->tiles.start(tile), height = group->tiles.height(tile);
      const float* from[TILE_ROWS];
      for (Index r = 0; r < height; ++r) {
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
    constexpr Index TASKS_PER_THREAD = 4;  // evens out threads that run at different speeds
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

}  // namespace jumar
