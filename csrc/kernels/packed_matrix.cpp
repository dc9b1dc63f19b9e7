// Writing packed matrices, and looking up their rows.
#include <vector>

#include "kernels/packing.h"
#include "runtime/kernel.h"

namespace jumar {
namespace {

void packed_panel_bytes(ThreadPool&, Index, const Packing* packing, Index depth, Index* out) {
  *out = PackedLayout(*packing, depth).panel_bytes;
}
KERNEL(packed_panel_bytes);

// A `Plane` of Python's: a row is blocks of `block_bytes`, and each `run` bytes hold 8 / bits runs of codes.
struct Plane {
  const uint8_t* data;
  Index row_stride, block_stride, block_bytes, bits, run;

  // Sets the bits from `shift` up in a row's codes, which have a byte each.
  void read(Index row, Index depth, int shift, uint8_t* codes) const {
    with_constant<4>(__builtin_ctzll(bits) + 1, [&](auto log) {
      constexpr int BITS = 1 << (log - 1);
      const uint8_t* from = data + row * row_stride;
      const Index block = block_bytes * 8 / BITS;
      for (Index k = 0; k < depth; k += block, from += block_stride) read_block<BITS>(from, shift, codes + k);
    });
  }

 private:
  template <int BITS>
  INLINE void read_block(const uint8_t* __restrict from, int shift, uint8_t* __restrict codes) const {
    constexpr int FIELDS = 8 / BITS;
    constexpr uint64_t MASK = ((1u << BITS) - 1) * 0x0101010101010101u;
    const Index bytes = block_bytes, length = run;
    if (length % 16 == 0) {
      using Pair = uint64_t __attribute__((vector_size(16)));
      for (Index first = 0; first < bytes; first += length) {
        for (Index i = 0; i < length; i += 16) {
          const Pair fields = load_as<Pair>(from + first + i);
          UNROLL for (int field = 0; field < FIELDS; ++field) {
            uint8_t* to = codes + first * FIELDS + field * length + i;
            const Pair value = load_as<Pair>(to) | (fields >> field * BITS & MASK) << shift;
            std::memcpy(to, &value, sizeof value);
          }
        }
      }
    } else if (length == 1 && BITS == 1) {
      for (Index i = 0; i < bytes; ++i) {
        // The product puts a copy in every byte, the mask keeps bit j of byte j, and the sum carries it up.
        const uint64_t bits = ((from[i] * MASK & 0x8040201008040201) + 0x7f * MASK) >> 7 & MASK;
        const uint64_t value = load_as<uint64_t>(codes + 8 * i) | bits << shift;
        std::memcpy(codes + 8 * i, &value, sizeof value);
      }
    } else if (length == 1 && shift == 0) {
      for (Index i = 0; i < bytes; ++i) {
        UNROLL for (int field = 0; field < FIELDS; ++field) {
          codes[i * FIELDS + field] = from[i] >> field * BITS & uint8_t(MASK);
        }
      }
    } else {
      for (Index k = 0; k < bytes * FIELDS; ++k) {
        const uint8_t byte = from[k / (length * FIELDS) * length + k % length];
        codes[k] |= (byte >> k / length % FIELDS * BITS & uint8_t(MASK)) << shift;
      }
    }
  }
};

void write_codes(const Packing& packing, const uint8_t* codes, Index depth, Index lane, uint8_t* slab) {
  if (packing.values == Values::FP8) {
    for (Index k = 0; k < depth; k += 2) std::memcpy(slab + k * PANEL + 2 * lane, codes + k, 2);
    return;
  }
  with_codes(packing, [&](auto kind) INLINE_LAMBDA {
    constexpr int BITS = kind.BITS;
    for (Index k = 0; k < depth; k += CHUNK, slab += BITS * WORD_ROW) {
      uint32_t steps[CHUNK_STEPS], words[BITS] = {};
      std::memcpy(steps, codes + k, sizeof steps);
      Codes<BITS>::write(steps, words);
      UNROLL for (int i = 0; i < BITS; ++i) std::memcpy(slab + i * WORD_ROW + 4 * lane, words + i, 4);
    }
  });
}

// The four tables are dense, with a row for each of `rows`. There may be no high plane.
void pack_codes(ThreadPool& pool, Index rows, const Packing* packing, Index depth, uint8_t* matrix,
                Index first_row, const uint8_t* low, Index low_row, Index low_block, Index low_bytes,
                Index low_bits, Index low_run, const uint8_t* high, Index high_row, Index high_block,
                Index high_bytes, Index high_bits, Index high_run, const uint8_t* scales,
                const uint8_t* offsets, const uint8_t* block_scales, const uint8_t* block_offsets) {
  const PackedLayout layout(*packing, depth);
  const Plane low_plane{low, low_row, low_block, low_bytes, low_bits, low_run};
  const Plane high_plane{high, high_row, high_block, high_bytes, high_bits, high_run};
  const uint8_t* sources[] = {scales, offsets, block_scales, block_offsets};
  // Which entry of a source's row each entry of a panel's tables is. Padding takes the last.
  std::vector<Index> entries[4];
  for (int i = 0; i < 4; ++i) {
    const Table& table = layout.full.tables[i];
    for (Index k = 0; table.span && k < layout.slabs * SLAB; k += table.span) {
      entries[i].push_back(std::min(k, depth - 1) / table.source_span);
    }
  }
  const Index stride = round_up(depth, CACHE_LINE), first_panel = first_row / PANEL;
  auto* buffers = reinterpret_cast<uint8_t*>(pool.scratch(pool.size() * stride / sizeof(float)));
  pool.for_rows(
      ceil_div(first_row + rows, PANEL) - first_panel, PANEL * depth, [&](Index task, Index thread) {
        const Index panel = first_panel + task, end = std::min(first_row + rows, (panel + 1) * PANEL);
        uint8_t* codes = buffers + thread * stride;
        for (Index column = std::max(first_row, panel * PANEL); column < end; ++column) {
          const Index row = column - first_row, lane = column % PANEL;
          std::memset(codes, 0, stride);
          low_plane.read(row, depth, 0, codes);
          if (high) high_plane.read(row, depth, int(low_bits), codes);
          uint8_t* first_slab = matrix + panel * layout.panel_bytes;
          for (Index s = 0; s < layout.slabs; ++s) {
            write_codes(*packing, codes + s * SLAB, layout.slab(s).depth, lane,
                        first_slab + s * layout.full.bytes);
          }
          for (int i = 0; i < 4; ++i) {
            const Table& table = layout.full.tables[i];
            if (!table.span) continue;
            with_constant<3>(__builtin_ctzll(size_of(table.type)) + 1, [&](auto log) {
              constexpr Index SIZE = 1 << (log - 1);
              const uint8_t* from = sources[i] + row * (depth / table.source_span) * SIZE;
              const Index *entry = entries[i].data(), span = table.span;
              for (Index s = 0; s < layout.slabs; ++s) {
                const Slab& slab = layout.slab(s);
                uint8_t* to = first_slab + s * layout.full.bytes + slab.tables[i].start + lane * SIZE;
                for (Index k = 0, end = slab.depth; k < end; k += span, to += PANEL * SIZE) {
                  std::memcpy(to, from + *entry++ * SIZE, SIZE);
                }
              }
            });
          }
        }
      });
}
KERNEL(pack_codes);

// Like `embed`. With `order`, depth k of the matrix is value order[k] of a row.
void embed_packed(ThreadPool& pool, Index rows, const int32_t* ids, const Packing* packing,
                  const uint8_t* matrix, const int32_t* order, Index first_id, Index columns, Index depth,
                  float* out) {
  const PackedLayout layout(*packing, depth);
  const Decoder decoder(*packing);
  const int shift = layout.full.tables[Slab::SCALES].shift;
  pool.for_rows(rows, depth, [&](Index row) {
    const Index column = ids[row] - first_id, lane = column % PANEL;
    float* to = out + row * depth;
    if (column < 0 || column >= columns) return void(std::fill_n(to, depth, 0));
    const auto pick = [&](const PanelRow& all) {
      return lane < LANES ? all.low[lane] : all.high[lane - LANES];
    };
    for (Index s = 0; s < layout.slabs; ++s) {
      const uint8_t* slab = matrix + column / PANEL * layout.panel_bytes + s * layout.full.bytes;
      GroupScales groups[SLAB / LEAST_GROUP];
      decoder.scales(layout.slab(s), slab, groups);
      float values[SLAB];
      const Index count = std::min(SLAB, depth - s * SLAB);
      if (packing->values == Values::FP8) {
        for (Index k = 0; k < count; ++k) values[k] = pick(read_fp8(slab, k)) * FP8_SCALE;
      } else {
        with_codes(*packing, [&](auto kind) {
          using Byte = std::conditional_t<SIGNED_BYTES, int8_t, uint8_t>;
          for (Index k = 0; k < count; k += 4) {
            const uint8_t* chunk = slab + k / CHUNK * kind.BITS * WORD_ROW + lane / LANES * sizeof(Bits);
            const uint32_t word = kind.bytes(chunk, k % CHUNK / 4, decoder.table)[lane % LANES];
            for (int i = 0; i < 4; ++i) values[k + i] = Byte(word >> 8 * i) - decoder.zero;
          }
        });
      }
      for (Index k = 0, at = s * SLAB; k < count; ++k, ++at) {
        const GroupScales& group = groups[k >> shift];
        const float offset = packing->offsets == Offsets::NONE ? 0 : pick(group.offset);
        to[order ? order[at] : at] = values[k] * pick(group.scale) + offset;
      }
    }
  });
}
KERNEL(embed_packed);

}  // namespace
}  // namespace jumar
