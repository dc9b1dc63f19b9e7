// How packed weights lie in memory. `Packing` in Python defines their values.
//
// A panel is a run of slabs, each SLAB depths of its PANEL columns, and the last perhaps fewer. A slab holds
// its codes, 32 depths at a time, and then its own tables of scales, so that a panel is read as one stream.
#pragma once

#include <numeric>

#include "kernels/panel.h"
#include "simd/bytes.h"

namespace jumar {

constexpr Index SLAB = 256;
constexpr Index LEAST_GROUP = 16;         // every group and every row is a multiple of it
constexpr Index CHUNK = 32;               // depths whose codes fill whole words, whatever their bits
constexpr Index WORD_ROW = PANEL * 4;     // the bytes of one word of each column
constexpr Index CHUNK_STEPS = CHUNK / 4;  // a step is four depths: one word, once each code has a byte
constexpr uint32_t EACH_BYTE = 0x01010101;

enum class Number : Index { FLOAT32, FLOAT16, BFLOAT16, INT8, UINT8 };
enum class Values : Index { INTEGERS, TABLE, FP8 };
enum class Offsets : Index { NONE, ZEROS, MINIMUMS };

constexpr Index size_of(Number type) { return type == Number::FLOAT32 ? 4 : type < Number::INT8 ? 2 : 1; }

// The words that `describe` in backends/cpu/packed.py writes.
struct Packing {
  Index bits, group_size, block_size, zero;
  Number scale_type;
  Values values;
  Offsets offsets;
  Index table[16];
};

// One of a slab's tables: for each `span` depths, a number for each column.
struct Table {
  Number type;
  Index source_span, span;  // 0 if the packing lacks this table
  Index start;              // in the slab
  int shift;                // log2(span)

  // Calls body with a function that reads an entry of this table, in the slab at `slab`, as floats.
  template <class Body>
  INLINE void with_reader(const uint8_t* slab, Body body) const {
    const auto reader = [&](Index size, auto half) INLINE_LAMBDA {
      body([=, from = slab + start](Index index) INLINE_LAMBDA {
        return PanelRow{half(from + index * PANEL * size), half(from + (index * PANEL + LANES) * size)};
      });
    };
    switch (type) {
      case Number::FLOAT32:
        return reader(4, [](const void* from) { return load_as<Vec>(from); });
      case Number::FLOAT16:
        return reader(2, [](const void* from) { return load_half(from); });
      case Number::BFLOAT16:
        return reader(2, [](const void* from) {
          return (Vec)(__builtin_convertvector(load_as<Halves>(from), Bits) << 16);
        });
      case Number::INT8:
        return reader(1, [](const void* from) { return __builtin_convertvector(load_bytes(from), Vec); });
      case Number::UINT8:
        return reader(1,
                      [](const void* from) { return __builtin_convertvector(load_bytes(from) & 255, Vec); });
    }
  }
};

struct Slab {
  enum { SCALES, OFFSETS, BLOCK_SCALES, BLOCK_OFFSETS };
  Index depth;  // in whole chunks
  Table tables[4];
  Index bytes;

  Slab(const Packing& packing, Index row_depth, Index own_depth) : depth(round_up(own_depth, CHUNK)) {
    const bool minimums = packing.offsets == Offsets::MINIMUMS;
    const Number outer = packing.scale_type == Number::INT8 ? Number::FLOAT16 : Number::FLOAT32;
    const Number types[] = {packing.scale_type, minimums ? packing.scale_type : Number::UINT8, outer, outer};
    const Index spans[] = {packing.group_size, packing.offsets == Offsets::NONE ? 0 : packing.group_size,
                           packing.block_size, minimums ? packing.block_size : 0};
    bytes = depth * packing.bits / 8 * PANEL;
    for (int i = 0; i < 4; ++i) {
      // A longer group repeats its scale in each slab, so every span is a power of two.
      const Index span = !spans[i] ? 0 : spans[i] == row_depth ? SLAB : std::gcd(spans[i], SLAB);
      tables[i] = {types[i], spans[i], span, bytes, span ? __builtin_ctzll(span) : 0};
      if (span) bytes += ceil_div(depth, span) * PANEL * size_of(types[i]);
    }
    bytes = round_up(bytes, sizeof(Vec));
  }
};

struct PackedLayout {
  Index slabs;
  Slab full, last;
  Index panel_bytes;

  PackedLayout(const Packing& packing, Index depth)
      : slabs(ceil_div(depth, SLAB)),
        full(packing, depth, SLAB),
        last(packing, depth, depth - (slabs - 1) * SLAB),
        panel_bytes((slabs - 1) * full.bytes + last.bytes) {}

  const Slab& slab(Index index) const { return index + 1 < slabs ? full : last; }
};

// Whether the build multiplies signed bytes of weights. Otherwise they are unsigned.
constexpr bool SIGNED_BYTES = sizeof(Factor) == 1 && !WEIGHT_OFFSET;

// A column's chunk is BITS words. Each byte of a word has fields of several steps, so that one shift and one
// mask give four depths.
template <int WIDTH, bool TABLE = false>
struct Codes {
  static constexpr int BITS = WIDTH, LOW = BITS == 3 ? 2 : BITS == 5 ? 4 : BITS, HIGH = BITS - LOW;
  static constexpr uint32_t mask(int bits) { return ((1u << bits) - 1) * EACH_BYTE; }

  // A step of LANES columns, whose first words are at `chunk`. A byte is a value plus `Decoder::zero`.
  static INLINE Bits bytes(const uint8_t* chunk, int step, Bits table) {
    const Bits codes = read(chunk, step);
    return TABLE ? look_up(table, codes) : SIGNED_BYTES && BITS == 8 ? codes ^ 128 * EACH_BYTE : codes;
  }

  static INLINE Bits read(const uint8_t* chunk, int step) {
    const auto word = [&](int index) INLINE_LAMBDA { return load_as<Bits>(chunk + index * WORD_ROW); };
    if constexpr (BITS == 6) {  // three steps lie low in three words, and the fourth in their top bits
      const int first = step / 4 * 3;
      if (step % 4 < 3) return word(first + step % 4) & mask(6);
      return (word(first) >> 6 & mask(2)) | (word(first + 1) >> 4 & mask(2) << 2) |
             (word(first + 2) >> 2 & mask(2) << 4);
    } else {
      const Bits low = word(step * LOW / 8) >> step * LOW % 8 & mask(LOW);
      if (!HIGH) return low;
      return low | ((step < LOW ? word(LOW) << (LOW - step) : word(LOW) >> (step - LOW)) & EACH_BYTE << LOW);
    }
  }

  static INLINE void write(const uint32_t* steps, uint32_t (&words)[BITS]) {
    UNROLL for (int step = 0; step < CHUNK_STEPS; ++step) {
      if constexpr (BITS == 6) {
        UNROLL for (int i = 0; i < 3; ++i) {
          if (step % 4 == i) words[step / 4 * 3 + i] |= steps[step] & mask(6);
          if (step % 4 == 3) words[step / 4 * 3 + i] |= (steps[step] >> 2 * i & mask(2)) << 6;
        }
      } else {
        words[step * LOW / 8] |= (steps[step] & mask(LOW)) << step * LOW % 8;
        if constexpr (HIGH > 0) words[LOW] |= (steps[step] >> LOW & EACH_BYTE) << step;
      }
    }
  }
};

// Calls body with a value of the packing's `Codes`.
template <class Body>
INLINE void with_codes(const Packing& packing, Body body) {
  if (packing.values == Values::TABLE) return body(Codes<4, true>{});
  if (packing.bits == 8) return body(Codes<8>{});
  with_constant<5>(packing.bits - 1, [&](auto less) INLINE_LAMBDA { body(Codes<less + 1>{}); });
}

// FP8 lies two depths to a column's 16 bits, and is read as fp16 with a narrower exponent, which makes it
// FP8_SCALE too small.
constexpr float FP8_SCALE = 256;

INLINE PanelRow read_fp8(const uint8_t* codes, Index k) {
  const ShortBits pair = load_as<ShortBits>(codes + k / 2 * 2 * PANEL);
  const ShortBits halves = (ShortBits)((Shorts)(k % 2 ? pair : pair << 8) >> 1) & 0xbf80;
  return {load_half(&halves), load_half(reinterpret_cast<const char*>(&halves) + 2 * LANES)};
}

INLINE PanelRow operator*(PanelRow a, PanelRow b) { return {a.low * b.low, a.high * b.high}; }
INLINE PanelRow operator-(PanelRow a) { return {-a.low, -a.high}; }

// GCC copies a structure in halves of vectors, and a load of a whole one then waits for both.
INLINE void assign(PanelRow& to, PanelRow from) { to.low = from.low, to.high = from.high; }

struct GroupScales {
  PanelRow scale, offset;
};

// Reads a packing as weight = (byte - zero) * scale + offset.
struct Decoder {
  const Packing& packing;
  int zero;
  Bits table{};

  explicit Decoder(const Packing& packing) : packing(packing) {
    const bool is_table = packing.values == Values::TABLE;
    zero = (is_table ? 128 : packing.zero) - (SIGNED_BYTES && (is_table || packing.bits == 8) ? 128 : 0);
    for (int i = 0; i < 4 * LANES; ++i)
      table[i / 4] |= uint32_t(uint8_t(packing.table[i % 16] + zero)) << i % 4 * 8;
  }

  // Of each group of the slab at `from`. Offsets are left unwritten if the packing has none.
  void scales(const Slab& slab, const uint8_t* from, GroupScales* __restrict to) const {
    const Table *tables = slab.tables, &blocks = tables[Slab::BLOCK_SCALES];
    const int shift = tables[Slab::SCALES].shift;
    const Index groups = ((slab.depth - 1) >> shift) + 1,
                length = blocks.span ? blocks.span >> shift : groups;
    for (Index block = 0, first = 0; first < groups; ++block, first += length) {
      const auto of_block = [&](const Table& table) INLINE_LAMBDA {
        PanelRow value{splat(1), splat(1)};
        if (table.span) table.with_reader(from, [&](auto read) INLINE_LAMBDA { value = read(block); });
        return value;
      };
      const auto for_groups = [&](const Table& table, auto body) INLINE_LAMBDA {
        table.with_reader(from, [&](auto read) INLINE_LAMBDA {
          for (Index g = first, end = std::min(groups, first + length); g < end; ++g) body(to[g], read(g));
        });
      };
      PanelRow by = of_block(blocks);
      for_groups(tables[Slab::SCALES],
                 [&](GroupScales& group, PanelRow scale) INLINE_LAMBDA { assign(group.scale, scale * by); });
      if (packing.offsets == Offsets::MINIMUMS) {
        by = -of_block(tables[Slab::BLOCK_OFFSETS]);
        for_groups(tables[Slab::OFFSETS], [&](GroupScales& group, PanelRow least)
                                              INLINE_LAMBDA { assign(group.offset, least * by); });
      } else if (packing.offsets == Offsets::ZEROS) {
        for_groups(tables[Slab::OFFSETS], [](GroupScales& group, PanelRow point)
                                              INLINE_LAMBDA { assign(group.offset, -point * group.scale); });
      }
    }
  }
};

}  // namespace jumar
