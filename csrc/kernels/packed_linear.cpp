// Linear layers with packed weights, dense or by expert.
//
// One or two rows read the codes where they lie. Otherwise part of a panel is unpacked into the
// first-level cache, once for all of a task's tiles. Both ways give the same bits.
#include "kernels/groups.h"
#include "kernels/packed_tile.h"
#include "runtime/kernel.h"

namespace jumar {
namespace {

using Multiply = void (*)(PanelRow* totals, const float* x, const PackedPanel& panel, Index depth);

constexpr int DIRECT_ROWS = 2;
constexpr Index BLOCK_STEPS = L2_BYTES / 8 / sizeof(PanelRow);  // unpacked at a time
constexpr Index BLOCK_ROWS = 60;                                // that share the cost of unpacking
constexpr Index LINES_AHEAD = 12;  // a stream is prefetched a slab and this much ahead

// A packing's arithmetic, as plain values and functions, so that the code around the tiles is compiled once.
struct Kernels {
  Index tile_rows, step_depths, parts, head;
  int group_shift;
  float (*prepare)(const float* x, Index depth, Index group, int zero, float* words);
  void (*unpack)(const uint8_t* from, Index depth, const Bits& table, PanelRow* to);
  Multiply unpacked[TILE_ROWS] = {}, direct[DIRECT_ROWS] = {};

  Kernels(const Packing& packing, const Slab& slab, Index depth)
      : group_shift(slab.tables[Slab::SCALES].shift) {
    if (packing.values == Values::FP8) {
      choose<Fp8Sums, Codes<8>>(depth);
    } else {
      with_codes(packing, [&](auto codes) { choose<ExactSums, decltype(codes)>(depth); });
    }
  }

  Index group() const { return Index(1) << group_shift; }

  // Of the inputs of one row's first `depth` depths. The row's scale follows them all.
  Index words(Index depth) const { return ceil_div(depth, group()) * head + depth / step_depths * parts; }

 private:
  template <class Sums, class Codes>
  void choose(Index depth) {
    using Source = InPlace<Sums, Codes>;
    constexpr int ROWS = TILE_ROWS / Sums::PARTS;
    tile_rows = ROWS, step_depths = Sums::DEPTHS, parts = Sums::PARTS, head = Sums::HEAD;
    prepare = Sums::prepare, unpack = Source::unpack;
    fill<Unpacked<Sums>>(unpacked, std::make_integer_sequence<int, ROWS>{});
    if (group() % Source::DEPTH == 0 && depth % Source::DEPTH == 0) {
      fill<Source>(direct, std::make_integer_sequence<int, DIRECT_ROWS>{});
    }
  }

  template <class Source, int... LESS>
  static void fill(Multiply* by_height, std::integer_sequence<int, LESS...>) {
    ((by_height[LESS] = multiply_packed<Source, LESS + 1>), ...);
  }
};

// Some slabs of a panel, as a tile reads them.
struct Block {
  alignas(CACHE_LINE) PanelRow weights[BLOCK_STEPS];
  GroupScales scales[BLOCK_STEPS * INT8_DEPTHS / LEAST_GROUP];
};

struct PackedProduct {
  const Kernels& kernels;
  const PackedLayout& layout;
  const Decoder& decoder;
  const float* x;  // [tile][word][the tile's height]
  const uint8_t* matrix;
  const float* bias;
  float* out;
  RowTiles tiles;
  Index columns, out_stride, depth;

  void run(Index first_tile, Index end_tile, Index first_panel, Index end_panel) const {
    if (tiles.count == 1) {
      const Index length = (end_panel - first_panel) / STREAMS, rest = first_panel + length * STREAMS;
      stream(first_panel, STREAMS, length);
      return stream(rest, 1, end_panel - rest);
    }
    const Index block_slabs = BLOCK_STEPS * kernels.step_depths / SLAB;
    for (Index begin = 0; begin < layout.slabs; begin += block_slabs) {
      const Index end = std::min(layout.slabs, begin + block_slabs);
      for (Index panel = first_panel; panel < end_panel; ++panel) {
        const uint8_t* next = panel + 1 < end_panel ? slab_at(panel + 1, begin)
                              : end < layout.slabs  ? slab_at(first_panel, end)
                                                    : slab_at(end_panel, 0);
        block(first_tile, end_tile, panel, begin, end, next);
      }
    }
  }

 private:
  const uint8_t* slab_at(Index panel, Index slab) const {
    return matrix + panel * layout.panel_bytes + slab * layout.full.bytes;
  }

  PackedPanel view(const Block& block) const {
    const auto* weights = reinterpret_cast<const uint8_t*>(block.weights);
    return {decoder, kernels.group(), weights, block.scales, nullptr, layout.full.bytes * LEAST_GROUP / SLAB,
            0};
  }

  // Between depth blocks the totals wait in `out`, unscaled.
  INLINE void load_totals(PanelRow* totals, Index row, Index height, Index panel, bool resume) const {
    const Index column = panel * PANEL;
    for (Index r = 0; r < height; ++r) {
      const float* from = out + (row + r) * out_stride + column;
      assign(totals[r], resume ? load_floats(from, columns - column) : PanelRow{});
      prefetch_to_l2(from + PANEL);
    }
  }

  // The rows' `scales` are given once the totals are complete.
  INLINE void store_totals(const PanelRow* totals, Index row, Index height, Index panel,
                           const float* scales) const {
    const Index column = panel * PANEL;
    PanelRow shift = scales && bias ? load_floats(bias + column, columns - column) : PanelRow{};
    for (Index r = 0; r < height; ++r) {
      PanelRow total{totals[r].low, totals[r].high};
      if (scales) total = {total.low * scales[r] + shift.low, total.high * scales[r] + shift.high};
      store_floats(out + (row + r) * out_stride + column, total, columns - column);
    }
  }

  // One tile of rows, which is memory-bound: `streams` runs of `length` panels take turns, a slab at a time.
  // While one is multiplied, all are prefetched.
  void stream(Index first_panel, Index streams, Index length) const {
    const Index height = tiles.rows, slab_words = kernels.words(SLAB) * height;
    const float* row_scales = x + kernels.words(depth) * height;
    const Multiply direct = height <= DIRECT_ROWS ? kernels.direct[height - 1] : nullptr;
    const Multiply multiply = direct ? direct : kernels.unpacked[height - 1];
    const Index distance = layout.full.bytes + LINES_AHEAD * CACHE_LINE;
    Block block;
    PackedPanel weights = view(block);
    weights.stream_gap = streams > 1 ? length * layout.panel_bytes : weights.ahead_step / STREAMS;
    weights.ahead_step /= streams;
    for (Index offset = 0; length && offset < distance; offset += CACHE_LINE) {
      for (Index i = 0; i < streams; ++i) prefetch_to_l1(slab_at(first_panel + i * length, 0) + offset);
    }
    for (Index panel = first_panel; panel < first_panel + length; ++panel) {
      PanelRow totals[STREAMS][TILE_ROWS];
      for (Index i = 0; i < streams; ++i) load_totals(totals[i], 0, height, panel + i * length, false);
      for (Index s = 0; s < layout.slabs; ++s) {
        const Slab& slab = layout.slab(s);
        for (Index i = 0; i < streams; ++i) {
          const uint8_t* from = slab_at(panel + i * length, s);
          decoder.scales(slab, from, block.scales);
          if (direct) {
            weights.weights = from;
          } else {
            kernels.unpack(from, slab.depth, decoder.table, block.weights);
          }
          weights.ahead = slab_at(panel, s) + distance + i * slab.bytes / STREAMS;
          multiply(totals[i], x + s * slab_words, weights, std::min(SLAB, depth - s * SLAB));
        }
      }
      for (Index i = 0; i < streams; ++i) store_totals(totals[i], 0, height, panel + i * length, row_scales);
    }
  }

  // Several tiles share slabs `begin` to `end` of a panel, and each prefetches its part of the next.
  void block(Index first_tile, Index end_tile, Index panel, Index begin, Index end,
             const uint8_t* next) const {
    Block block;
    for (Index s = begin, k = 0; s < end; ++s, k += SLAB) {
      const Slab& slab = layout.slab(s);
      kernels.unpack(slab_at(panel, s), slab.depth, decoder.table, block.weights + k / kernels.step_depths);
      decoder.scales(slab, slab_at(panel, s), block.scales + (k >> kernels.group_shift));
    }
    const Index own_depth = std::min(depth, end * SLAB) - begin * SLAB;
    const Index words = kernels.words(depth), words_before = kernels.words(begin * SLAB);
    PackedPanel weights = view(block);
    weights.ahead = next;
    weights.ahead_step = ceil_div(weights.ahead_step, end_tile - first_tile);
    weights.stream_gap = weights.ahead_step / STREAMS;
    for (Index tile = first_tile, row = tiles.start(tile); tile < end_tile; ++tile) {
      const Index height = tiles.start(tile + 1) - row;
      PanelRow totals[TILE_ROWS];
      load_totals(totals, row, height, panel, begin > 0);
      const float* inputs = x + row * (words + 1);
      kernels.unpacked[height - 1](totals, inputs + words_before * height, weights, own_depth);
      store_totals(totals, row, height, panel, end == layout.slabs ? inputs + words * height : nullptr);
      weights.ahead += own_depth / LEAST_GROUP * weights.ahead_step;
      row += height;
    }
  }
};

// The leading arguments are those of `linear`. The matrices' outputs and biases are `columns` of every
// `out_stride`. With `orders`, depth k of a matrix multiplies the input that entry k of its order names.
void linear_packed(ThreadPool& pool, Index rows, const float* x, Index x_stride, const int32_t* starts,
                   Index count, const int32_t* sources, const uint8_t* matrices, const float* biases,
                   Index columns, Index depth, float* out, Index out_stride, const Packing* packing,
                   const int32_t* orders) {
  const PackedLayout layout(*packing, depth);
  const Kernels kernels(*packing, layout.full, depth);
  const Decoder decoder(*packing);
  const Groups groups(rows, starts, count, sources, kernels.tile_rows);
  const Index words = kernels.words(depth) + 1;
  const Index stride = Groups::buffer_stride(words + (orders ? depth : 0));
  float* buffers = pool.scratch(pool.size() * TILE_ROWS * stride + rows * words);
  float* packed = buffers + pool.size() * TILE_ROWS * stride;
  groups.pack_inputs(
      pool, x, x_stride, words, packed, [&](const Group& group, Index, Index source, Index buffer_index) {
        float* buffer = buffers + buffer_index * stride;
        const float* values = x + source * x_stride;
        for (Index k = 0; orders && k < depth; ++k)
          buffer[words + k] = values[orders[group.matrix * depth + k]];
        buffer[words - 1] =
            kernels.prepare(orders ? buffer + words : values, depth, kernels.group(), decoder.zero, buffer);
        return buffer;
      });
  groups.for_tasks(
      pool, columns,
      [&](const Group& group, Index first_tile, Index end_tile, Index first_panel, Index end_panel, Index) {
        const PackedProduct product{kernels,
                                    layout,
                                    decoder,
                                    packed + group.first_row * words,
                                    matrices + group.matrix * ceil_div(columns, PANEL) * layout.panel_bytes,
                                    biases ? biases + group.matrix * out_stride : nullptr,
                                    out + group.first_row * out_stride,
                                    group.tiles,
                                    columns,
                                    out_stride,
                                    depth};
        product.run(first_tile, end_tile, first_panel, end_panel);
      },
      BLOCK_ROWS / kernels.tile_rows);
}
FUSING_KERNEL(linear_packed);

}  // namespace
}  // namespace jumar
