// LoRA: adds B * A * x to each row of a linear layer's output, with the A and B of that row's slot.
//
// A fused layer has several parts, each with a run of the output's columns and its own A and B. In a slot
// each part has room for `most_rank`, and packs the rank that it has at the front of that room, in the order
// of reading:
//   A as [rank / RANK_STEP][panels of depth][RANK_STEP] panel rows, then B as [panels of columns][rank] panel
//   rows.
// Each sum is one chain of multiply-adds whatever the tile's height, so a row does not depend on its
// neighbours.
#include <vector>

#include "kernels/panel.h"
#include "runtime/kernel.h"

namespace jumar {
namespace {

constexpr int RANK_STEP = 4;                        // ranks are padded to this with zeros
constexpr int HEIGHT = std::max(1, TILE_ROWS / 3);  // a row takes RANK_STEP sums and a panel row of inputs
constexpr Index TASK_ROWS = 8 * HEIGHT;             // these find a part's weights in the cache
constexpr Index BYTES_AHEAD = 4096;

template <class Storage>
INLINE PanelRow read_on(const Storage*& weights) {
  UNROLL for (Index i = 0; i < Index(PANEL * sizeof(Storage)); i += CACHE_LINE) {
    __builtin_prefetch(reinterpret_cast<const char*>(weights) + BYTES_AHEAD + i, 0, 2);
  }
  weights += PANEL;
  return Storage::read(weights - PANEL);
}

// Halves are added until one lane is left, which takes a fraction of the time of adding lane after lane.
INLINE float fold_lanes(Vec value) {
  float lanes[LANES];
  std::memcpy(lanes, &value, sizeof value);
  UNROLL for (int half = LANES / 2; half; half /= 2) {
    UNROLL for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  }
  return lanes[0];
}

// shrunk[r][row] = A[r] . x[row]. Returns the end of A.
template <int ROWS, class Storage>
const Storage* shrink(const float* const* x, Index depth, const Storage* a, Index rank, float* shrunk) {
  for (Index first = 0; first < rank; first += RANK_STEP) {
    Vec sums[RANK_STEP][ROWS] = {};
    const auto step = [&](Index k, Index count) INLINE_LAMBDA {
      PanelRow inputs[ROWS];
      UNROLL for (int row = 0; row < ROWS; ++row) inputs[row] = load_floats(x[row] + k, count);
      UNROLL for (int r = 0; r < RANK_STEP; ++r) {
        const PanelRow weights = read_on(a);
        UNROLL for (int row = 0; row < ROWS; ++row) {
          Vec& sum = sums[r][row];
          sum = mul_add(inputs[row].high, weights.high, mul_add(inputs[row].low, weights.low, sum));
        }
      }
    };
    Index k = 0;
    for (; k + PANEL <= depth; k += PANEL) step(k, PANEL);
    if (k < depth) step(k, depth - k);
    UNROLL for (int r = 0; r < RANK_STEP; ++r) {
      UNROLL for (int row = 0; row < ROWS; ++row) shrunk[(first + r) * ROWS + row] = fold_lanes(sums[r][row]);
    }
  }
  return a;
}

// out[row] += B * shrunk[.][row]
template <int ROWS, class Storage>
void expand(const float* shrunk, Index rank, const Storage* b, Index columns, float* const* out) {
  const auto panel = [&](Index column, Index count) INLINE_LAMBDA {
    PanelRow sums[ROWS] = {};
    UNROLL for (int row = 0; row < ROWS; ++row) {
      __builtin_prefetch(out[row] + column + 4 * PANEL, 1);
      __builtin_prefetch(out[row] + column + 4 * PANEL + LANES, 1);
    }
    for (Index first = 0; first < rank; first += RANK_STEP) {
      UNROLL for (int r = 0; r < RANK_STEP; ++r) {
        const PanelRow weights = read_on(b);
        UNROLL for (int row = 0; row < ROWS; ++row) {
          const Vec input = splat(shrunk[(first + r) * ROWS + row]);
          sums[row] = {mul_add(input, weights.low, sums[row].low),
                       mul_add(input, weights.high, sums[row].high)};
        }
      }
    }
    UNROLL for (int row = 0; row < ROWS; ++row) {
      const PanelRow base = load_floats(out[row] + column, count);
      store_floats(out[row] + column, {base.low + sums[row].low, base.high + sums[row].high}, count);
    }
  };
  Index column = 0;
  for (; column + PANEL <= columns; column += PANEL) panel(column, PANEL);
  if (column < columns) panel(column, columns - column);
}

// Writes one part of a slot from A [rank][depth] and B [columns][rank], and notes its padded rank.
void pack_low_rank(ThreadPool&, Index, const float* a, const float* b, Index rank, Index depth, Index columns,
                   void* weights, Index storage, int32_t* stored_rank) {
  const Index padded = round_up(rank, RANK_STEP);
  with_storage(storage, [&](auto type) {
    auto* to = static_cast<decltype(type)*>(weights);
    const auto write = [&](const float* from, Index r, Index r_stride, Index count, Index stride) {
      float values[PANEL] = {};
      for (Index i = 0; r < rank && i < std::min(count, PANEL); ++i)
        values[i] = from[r * r_stride + i * stride];
      type.write(to, load_floats(values));
      to += PANEL;
    };
    for (Index first = 0; first < padded; first += RANK_STEP) {
      for (Index k = 0; k < depth; k += PANEL) {
        for (Index r = first; r < first + RANK_STEP; ++r) write(a + k, r, depth, depth - k, 1);
      }
    }
    for (Index column = 0; column < columns; column += PANEL) {
      for (Index r = 0; r < padded; ++r) write(b + column * rank, r, 1, columns - column, rank);
    }
  });
  *stored_rank = int32_t(padded);
}
KERNEL(pack_low_rank);

// Some rows of one slot, by one part.
struct Task {
  const int32_t* rows;
  Index count, rank, offset, first_column, columns;
};

// `ranks` is [slot_count][parts], and part p has widths[p] columns. A row whose slot is -1 stays as it is.
void add_low_rank(ThreadPool& pool, Index rows, const float* x, Index x_stride, Index depth,
                  const int32_t* slots, const void* weights, Index storage, Index slot_count, Index most_rank,
                  const int32_t* ranks, const int32_t* widths, Index parts, float* out, Index out_stride) {
  std::vector<int32_t> order;
  order.reserve(rows);  // tasks point into it
  std::vector<Task> tasks;
  for (Index slot = 0, offset = 0; slot < slot_count; ++slot) {
    const Index begin = order.size();
    for (Index row = 0; row < rows; ++row) {
      if (slots[row] == slot) order.push_back(int32_t(row));
    }
    for (Index part = 0, column = 0; part < parts; column += widths[part++]) {
      const Index rank = ranks[slot * parts + part], end = order.size();
      for (Index first = begin; rank && first < end; first += TASK_ROWS) {
        tasks.push_back(
            {&order[first], std::min(TASK_ROWS, end - first), rank, offset, column, widths[part]});
      }
      offset += most_rank * (round_up(depth, PANEL) + round_up(widths[part], PANEL));
    }
  }
  const Index room = round_up(most_rank * HEIGHT, CACHE_LINE);
  float* scratch = pool.scratch(pool.size() * room);
  with_storage(storage, [&](auto type) {
    pool.parallel_for(tasks.size(), [&](Index index, Index thread) {
      const Task& task = tasks[index];
      const auto* a = static_cast<const decltype(type)*>(weights) + task.offset;
      float* shrunk = scratch + thread * room;
      for (Index first = 0; first < task.count; first += HEIGHT) {
        with_constant<HEIGHT>(task.count - first, [&](auto ROWS) {
          const float* inputs[HEIGHT];
          float* outputs[HEIGHT];
          for (int row = 0; row < ROWS; ++row) {
            inputs[row] = x + task.rows[first + row] * x_stride;
            outputs[row] = out + task.rows[first + row] * out_stride + task.first_column;
          }
          expand<ROWS>(shrunk, task.rank, shrink<ROWS>(inputs, depth, a, task.rank, shrunk), task.columns,
                       outputs);
        });
      }
    });
  });
}
KERNEL(add_low_rank);

}  // namespace
}  // namespace jumar
