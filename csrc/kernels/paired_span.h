// One span of a bfloat16 KV cache, with its rows paired as bfloat16 products take them.
//
// A tile that reads the cache pairs them in registers, on units that its products need. Where many tiles
// share a span, that is done once, here. Each sum has the same terms in the same order, so no bit depends on
// the choice.
#pragma once

#include "kernels/kv_cache.h"
#include "kernels/softmax.h"
#include "kernels/tile.h"

namespace jumar {

template <Index SPAN>
class PairedSpan {
 public:
  // Blocks must be whole vectors of slots, and head_dim even.
  PairedSpan(const KvCache<const BFloat16>& cache, float* room)
      : cache_(cache), steps_(cache.head_dim / 2), keys_(room), values_(room + SPAN * steps_) {}

  static Index floats(Index head_dim, Index value_stride) { return SPAN * (head_dim / 2 + value_stride / 2); }

  // Copies `positions`. A row whose partner is outside them stands in for it, as the partner's weight is
  // zero.
  void fill(const int32_t* blocks, Index block_size, Index head, Range positions) const {
    const auto paired = [](const BFloat16* first, const BFloat16* second) INLINE_LAMBDA {
      return read_step(reinterpret_cast<const BFloat16Rows*>(first), 2 * (second - first));
    };
    for (Index first = positions.begin / LANES * LANES; first < positions.end; first += LANES) {
      const Index slot = blocks[first / block_size] * block_size + first % block_size, place = first % SPAN;
      const BFloat16* from = cache_.keys(slot, head);
      float* to = keys_ + place / PANEL * steps_ * PANEL + place % PANEL;
      for (Index k = 0; k < steps_; ++k, from += 2 * PANEL) {
        const PanelRow row = paired(from, from + PANEL);
        store(to + k * PANEL, slot % PANEL ? row.high : row.low);
      }
      const Range own = positions.clip({first, first + LANES});
      const Index stride = cache_.value_stride();
      const BFloat16* values = cache_.value(slot, head);
      for (Index even = own.begin / 2 * 2; even < own.end; even += 2) {
        const BFloat16* lower = values + (std::max(even, own.begin) - first) * stride;
        const BFloat16* upper = values + (std::min(even + 1, own.end - 1) - first) * stride;
        for (Index column = 0; column < stride; column += PANEL)
          store_floats(values_ + column * SPAN / 2 + even % SPAN / 2 * PANEL,
                       paired(lower + column, upper + column));
      }
    }
  }

  // Whole panels of scores around `covered`, which counts from the span's start. Meanwhile it prefetches one
  // record of the cache.
  template <int ROWS>
  __attribute__((noinline)) void score(const float* queries, Range covered, float* scores, Index stride,
                                       const BFloat16* ahead) const {
    for (Index first = covered.begin / PANEL * PANEL; first < covered.end; first += PANEL) {
      const BFloat16Pair* const panels[] = {reinterpret_cast<const BFloat16Pair*>(keys_ + first * steps_)};
      Tile<ROWS, 1> tile;
      tile.clear();
      tile.accumulate(queries, 1, ROWS, panels, PANEL, steps_, [&](Index) INLINE_LAMBDA {
        prefetch_to_l2(ahead);
        ahead += 4 * PANEL * PANEL / SPAN;
      });
      tile.for_each([&](int row, int, PanelRow& sum)
                        INLINE_LAMBDA { store_floats(scores + row * stride + first, sum); });
    }
  }

  template <int ROWS>
  __attribute__((noinline)) void weigh(const float* weights, Index stride, Range covered,
                                       Partial partials) const {
    const Index first = covered.begin / 2, steps = ceil_div(covered.end, 2) - first;
    for (Index column = 0; column < partials.width; column += PANEL) {
      const BFloat16Pair* const panels[] = {
          reinterpret_cast<const BFloat16Pair*>(values_ + column * SPAN / 2 + first * PANEL)};
      Tile<ROWS, 1> tile;
      tile.clear();
      tile.accumulate(weights + first, stride, 1, panels, PANEL, steps, [](Index) {});
      tile.for_each([&](int row, int, PanelRow& sum)
                        INLINE_LAMBDA { store_floats((partials + row).values + column, sum); });
    }
  }

 private:
  KvCache<const BFloat16> cache_;
  Index steps_;
  float* keys_;    // [SPAN / PANEL][steps][PANEL], by position
  float* values_;  // [value_stride / PANEL][SPAN / 2][PANEL]
};

}  // namespace jumar
