// Linear layers with packed weights, dense or by expert.
//
// A few rows read the commonest kinds of codes where they lie. Otherwise part of a panel is unpacked into the
// first-level cache, once for all of a task's tiles. Both ways give the same bits.
#include "kernels/groups.h"
#include "kernels/packed_tile.h"
#include "runtime/kernel.h"

namespace jumar {
namespace {

using Multiply = void (*)(PanelRow* totals, const float* x, const PackedPanel& panel, Index depth);

constexpr int DIRECT_ROWS = 4;
constexpr Index BLOCK_DEPTH = 16384 / PANEL / SLAB * SLAB;  // unpacked, half of a first-level cache
constexpr Index BLOCK_ROWS = 132;                           // that share the cost of unpacking
constexpr Index LINES_AHEAD = 4;  // a stream is prefetched a slab and this much ahead

// One `Method`, as plain values and functions, so that the code around the tiles is compiled once.
struct Kernels {
  Sums sums;
  bool integer_scales, refines;
  Index group, words;
  void (*quantize)(const float* x, Index depth, int centre, float* words);
  Multiply unpacked[TILE_ROWS], direct[DIRECT_ROWS] = {};

  Index row_words(Index depth) const { return depth / group * words * (1 + refines); }

  // Codes of these widths are also read directly.
  template <class Method, int... DIRECT_BITS>
  static Kernels of(const Packing& packing) {
    Kernels all{Method::SUMS,
                Method::INTEGER_SCALES,
                Method::REFINES,
                Method::GROUP,
                Method::WORDS,
                Method::quantize_row,
                {}};
    fill<Method, 0>(all.unpacked, std::make_integer_sequence<int, TILE_ROWS>{});
    if (packing.values != Values::TABLE) {
      ((packing.bits == DIRECT_BITS
            ? fill<Method, DIRECT_BITS>(all.direct, std::make_integer_sequence<int, DIRECT_ROWS>{})
            : void()),
       ...);
    }
    return all;
  }

  template <class Method, int BITS, int... LESS>
  static void fill(Multiply* by_height, std::integer_sequence<int, LESS...>) {
    ((by_height[LESS] = multiply_packed<Method, BITS, LESS + 1>), ...);
  }
};

Kernels choose(const Packing& packing, const Slab& slab, Index depth) {
  const Index group = slab.tables[Slab::SCALES].span;
  const bool long_groups = group >= CHUNK && depth % CHUNK == 0;
  if (packing.values == Values::FP8) return Kernels::of<Method<16, Sums::FP8>, 8>(packing);
  if (Unpacker(packing, true).wide) {
    return long_groups ? Kernels::of<Method<32, Sums::WIDE>, 8>(packing)
                       : Kernels::of<Method<16, Sums::WIDE>>(packing);
  }
  if (packing.scale_type == Number::INT8 && packing.block_size &&
      packing.block_size % IntegerScales::SPAN == 0 && packing.values == Values::INTEGERS &&
      packing.offsets != Offsets::ZEROS) {
    if (group == 16) return Kernels::of<Method<16, Sums::CENTRED, true>, 6>(packing);
    if (group == 32 && packing.bits <= 4 && packing.offsets == Offsets::MINIMUMS && !packing.zero)
      return Kernels::of<Method<32, Sums::PLAIN, true>, 4>(packing);
    if (group == 32 && packing.bits <= 5) return Kernels::of<Method<32, Sums::CENTRED, true>, 5>(packing);
  }
  return long_groups && packing.bits <= 5 ? Kernels::of<Method<32, Sums::CENTRED>, 4, 5>(packing)
                                          : Kernels::of<Method<16, Sums::CENTRED>>(packing);
}

// Some slabs of a panel, as a tile reads them.
struct Unpacked {
  alignas(CACHE_LINE) uint8_t codes[BLOCK_DEPTH * PANEL];
  GroupScales groups[BLOCK_DEPTH / 16];
  PanelRow blocks[BLOCK_DEPTH / IntegerScales::SPAN];
};

struct PackedProduct {
  const Kernels& kernels;
  const PackedLayout& layout;
  const Unpacker& unpacker;
  const float* x;  // [tile][group][word][the tile's height]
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
    for (Index begin = 0; begin < layout.slabs; begin += BLOCK_DEPTH / SLAB) {
      const Index end = std::min(layout.slabs, begin + BLOCK_DEPTH / SLAB);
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

  int scale_shift() const { return layout.full.tables[Slab::SCALES].shift; }
  int group_shift() const { return __builtin_ctzll(kernels.group); }

  PackedPanel view(Unpacked& unpacked) const {
    PackedPanel panel{unpacker};
    panel.shift = scale_shift() - group_shift();
    panel.ahead_step = layout.full.bytes * kernels.group / SLAB;
    panel.remainders = (depth >> group_shift()) * kernels.words;
    panel.codes = unpacked.codes, panel.groups = unpacked.groups, panel.blocks = unpacked.blocks;
    return panel;
  }

  // Unpacks a slab to the place of slab `place`.
  void unpack(const Slab& slab, const uint8_t* from, Unpacked& to, Index place) const {
    unpacker.codes(from, slab.depth, to.codes + place * SLAB * PANEL);
    const int shift = scale_shift();
    GroupScales* __restrict groups = to.groups + (place * SLAB >> shift);
    if (!kernels.integer_scales) {
      for (Index g = 0; g << shift < slab.depth; ++g) {
        GroupScales own = float_scales(unpacker, slab, from, g);
        assign(groups[g].scale, own.scale), assign(groups[g].offset, own.offset);
      }
      return;
    }
    constexpr Index SPAN = IntegerScales::SPAN;
    IntegerScales own(unpacker, slab, from);
    const bool has_offsets = unpacker.has_offsets;
    for (Index span = 0, g = 0, spans = slab.depth / SPAN; span < spans; ++span) {
      assign(to.blocks[place * (SLAB / SPAN) + span], own.block(span));
      for (auto offset = own.offsets(span); g << shift < (span + 1) * SPAN; ++g) {
        assign(groups[g].scale, factors(own.scale(g)));
        if (has_offsets) assign(groups[g].offset, offset(g));
      }
    }
  }

  // Between depth blocks the sums wait in `out`, unrounded.
  INLINE void load_totals(PanelRow* totals, Index row, Index height, Index panel, bool resume) const {
    const Index column = panel * PANEL;
    for (Index r = 0; r < height; ++r) {
      const float* from = resume ? out + (row + r) * out_stride : bias;
      assign(totals[r], from ? load_floats(from + column, columns - column) : PanelRow{});
      prefetch_to_l2(out + (row + r) * out_stride + column + PANEL);
    }
  }

  INLINE void store_totals(const PanelRow* totals, Index row, Index height, Index panel) const {
    const Index column = panel * PANEL;
    for (Index r = 0; r < height; ++r) {
      store_floats(out + (row + r) * out_stride + column, {totals[r].low, totals[r].high}, columns - column);
    }
  }

  // One tile of rows, which is memory-bound: `streams` runs of `length` panels take turns, a slab at a time.
  // While one is multiplied, all are prefetched.
  void stream(Index first_panel, Index streams, Index length) const {
    const Index height = tiles.rows, slab_words = (SLAB >> group_shift()) * kernels.words * height;
    const Multiply direct = height <= DIRECT_ROWS ? kernels.direct[height - 1] : nullptr;
    const Multiply multiply = direct ? direct : kernels.unpacked[height - 1];
    const Index distance = layout.full.bytes + LINES_AHEAD * CACHE_LINE;
    Unpacked unpacked;
    PackedPanel weights = view(unpacked);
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
          if (direct) {
            weights.codes = from, weights.slab = &slab;
          } else {
            unpack(slab, from, unpacked, 0);
          }
          weights.ahead = slab_at(panel, s) + distance + i * slab.bytes / STREAMS;
          multiply(totals[i], x + s * slab_words, weights, std::min(SLAB, depth - s * SLAB));
        }
      }
      for (Index i = 0; i < streams; ++i) store_totals(totals[i], 0, height, panel + i * length);
    }
  }

  // Several tiles share slabs `begin` to `end` of a panel, and each prefetches its part of the next.
  void block(Index first_tile, Index end_tile, Index panel, Index begin, Index end,
             const uint8_t* next) const {
    Unpacked unpacked;
    for (Index s = begin; s < end; ++s) unpack(layout.slab(s), slab_at(panel, s), unpacked, s - begin);
    const Index own_depth = std::min(depth, end * SLAB) - begin * SLAB;
    const Index row_words = kernels.row_words(depth);
    const Index words_before = (begin * SLAB >> group_shift()) * kernels.words;
    PackedPanel weights = view(unpacked);
    weights.ahead = next;
    weights.ahead_step = ceil_div(weights.ahead_step, end_tile - first_tile);
    for (Index tile = first_tile, row = tiles.start(tile); tile < end_tile; ++tile) {
      const Index height = tiles.start(tile + 1) - row;
      PanelRow totals[TILE_ROWS];
      load_totals(totals, row, height, panel, begin > 0);
      kernels.unpacked[height - 1](totals, x + row * row_words + words_before * height, weights, own_depth);
      store_totals(totals, row, height, panel);
      weights.ahead += (own_depth >> group_shift()) * weights.ahead_step;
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
  const Groups groups(rows, starts, count, sources);
  const PackedLayout layout(*packing, depth);
  const Kernels kernels = choose(*packing, layout.full, depth);
  const Unpacker unpacker(*packing, kernels.sums != Sums::PLAIN);
  const Index words = kernels.row_words(depth);
  const Index stride = Groups::buffer_stride(words + (orders ? depth : 0));
  float* buffers = pool.scratch(pool.size() * TILE_ROWS * stride + rows * words);
  float* packed = buffers + pool.size() * TILE_ROWS * stride;
  groups.pack_inputs(pool, words, packed, [&](const Group& group, Index, Index source, Index buffer_index) {
    float* buffer = buffers + buffer_index * stride;
    const float* values = x + source * x_stride;
    for (Index k = 0; orders && k < depth; ++k) buffer[words + k] = values[orders[group.matrix * depth + k]];
    kernels.quantize(orders ? buffer + words : values, depth, unpacker.centre, buffer);
    return buffer;
  });
  groups.for_tasks(
      pool, columns,
      [&](const Group& group, Index first_tile, Index end_tile, Index first_panel, Index end_panel, Index) {
        const PackedProduct product{kernels,
                                    layout,
                                    unpacker,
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
      BLOCK_ROWS / TILE_ROWS);
}
KERNEL(linear_packed);

}  // namespace
}  // namespace jumar
