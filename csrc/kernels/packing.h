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

  INLINE const uint8_t* row(const uint8_t* slab, Index index) const {
    return slab + start + index * PANEL * size_of(type);
  }

  INLINE PanelRow read(const uint8_t* slab, Index index) const {
    const uint8_t* from = row(slab, index);
    const auto half = [&](Index lane) INLINE_LAMBDA {
      if (type == Number::FLOAT16) return load_half(from + 2 * lane);
      if (type == Number::FLOAT32) return load_as<Vec>(from + 4 * lane);
      if (type == Number::BFLOAT16) return (Vec)((Bits)load_narrow<uint16_t>(from + 2 * lane) << 16);
      return __builtin_convertvector(
          type == Number::INT8 ? load_narrow<int8_t>(from + lane) : load_narrow<uint8_t>(from + lane), Vec);
    };
    return {half(0), half(LANES)};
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

// A column's chunk is BITS words. Each byte of a word has fields of several steps, so that one shift and one
// mask give four depths.
template <int BITS>
struct Codes {
  static constexpr int LOW = BITS == 3 ? 2 : BITS == 5 ? 4 : BITS, HIGH = BITS - LOW;
  static constexpr uint32_t mask(int bits) { return ((1u << bits) - 1) * EACH_BYTE; }

  template <class Load>
  static INLINE Bits read(int step, Load word) {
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

template <class Body>
INLINE void with_bits(Index bits, Body body) {
  if (bits == 8) return body(std::integral_constant<int, 8>{});
  with_constant<5>(bits - 1, [&](auto less) INLINE_LAMBDA { body(std::integral_constant<int, less + 1>{}); });
}

// Integers of eight bits are stored less 128, as signed bytes. FP8 lies two depths to a column's 16 bits, and
// is read as fp16 with a narrower exponent, which makes it FP8_SCALE too small.
constexpr float FP8_SCALE = 256;

INLINE PanelRow read_fp8(const uint8_t* codes, Index k) {
  const ShortBits pair = load_as<ShortBits>(codes + k / 2 * 2 * PANEL);
  const ShortBits halves = (ShortBits)((Shorts)(k % 2 ? pair : pair << 8) >> 1) & 0xbf80;
  return {load_half(&halves), load_half(reinterpret_cast<const char*>(&halves) + 2 * LANES)};
}

// Makes a slab's parts ready for a tile, as weight = (code - centre) * scale - offset, where a code is a
// byte. Wide codes, which are signed, have no centre.
struct Unpacker {
  const Packing& packing;
  bool wide, has_offsets;
  int centre;
  int zero;  // the code that stands for 0, less the centre
  Bits table{};

  // Centring halves the products, so that twice as many fit a 16-bit sum.
  Unpacker(const Packing& packing, bool centred) : packing(packing), wide(packing.bits == 8) {
    const bool is_table = packing.values == Values::TABLE;
    for (Index value : packing.table) wide |= is_table && (value < -16 || value > 15);
    const int middle = is_table ? 16 : 1 << (packing.bits - 1);
    centre = wide || !centred ? 0 : middle;
    zero = packing.values != Values::INTEGERS ? 0 : packing.zero - (wide ? middle : centre);
    has_offsets = packing.offsets != Offsets::NONE || zero != 0;
    for (int i = 0; i < 4 * LANES; ++i)
      table[i / 4] |= uint32_t(uint8_t(packing.table[i % 16] + centre)) << i % 4 * 8;
  }

  // [depth / 4][PANEL] words
  void codes(const uint8_t* from, Index depth, uint8_t* to) const {
    const auto unpack = [&](auto bits, auto value_of) INLINE_LAMBDA {
      constexpr int BITS = bits;
      for (Index k = 0; k < depth; k += CHUNK, from += BITS * WORD_ROW, to += CHUNK_STEPS * WORD_ROW) {
        UNROLL for (Index half = 0; half < WORD_ROW; half += sizeof(Bits)) {
          Bits words[BITS];
          UNROLL for (int i = 0; i < BITS; ++i) words[i] = load_as<Bits>(from + i * WORD_ROW + half);
          UNROLL for (int step = 0; step < CHUNK_STEPS; ++step) {
            const Bits bytes =
                value_of(Codes<BITS>::read(step, [&](int i) INLINE_LAMBDA { return words[i]; }));
            std::memcpy(to + step * WORD_ROW + half, &bytes, sizeof bytes);
          }
        }
      }
    };
    if (packing.values == Values::TABLE) {
      return unpack(std::integral_constant<int, 4>{},
                    [entries = table](Bits codes) INLINE_LAMBDA { return look_up(entries, codes); });
    }
    with_bits(packing.bits, [&](auto bits) INLINE_LAMBDA { unpack(bits, [](Bits codes) { return codes; }); });
  }
};

INLINE PanelRow operator*(PanelRow a, PanelRow b) { return {a.low * b.low, a.high * b.high}; }
INLINE PanelRow operator*(PanelRow a, float b) { return {a.low * b, a.high * b}; }
INLINE PanelRow operator-(PanelRow a, PanelRow b) { return {a.low - b.low, a.high - b.high}; }

// GCC copies a structure in halves of vectors, and a load of a whole one then waits for both.
INLINE void assign(PanelRow& to, PanelRow from) { to.low = from.low, to.high = from.high; }

// A group's scale, and its offset with the sign turned.
struct GroupScales {
  PanelRow scale, offset;
};

// Of group `g` of the slab at `from`, as floats.
INLINE GroupScales float_scales(const Unpacker& unpacker, const Slab& slab, const uint8_t* from, Index g) {
  const auto scaled = [&](int inner, int outer) INLINE_LAMBDA {
    const Table &groups = slab.tables[inner], &blocks = slab.tables[outer];
    PanelRow own = groups.read(from, g);
    return blocks.span ? own * blocks.read(from, g << groups.shift >> blocks.shift) : own;
  };
  PanelRow scale = scaled(Slab::SCALES, Slab::BLOCK_SCALES);
  if (!unpacker.has_offsets) return {scale, PanelRow{}};
  PanelRow own = slab.tables[Slab::OFFSETS].span ? scaled(Slab::OFFSETS, Slab::BLOCK_OFFSETS) : PanelRow{};
  return {scale, scale * -unpacker.zero - (unpacker.packing.offsets == Offsets::ZEROS ? own * scale : own)};
}

// The scales of a slab where a group's are int8 and a block's fp16. Products take them a span at a time.
struct IntegerScales {
  static constexpr Index SPAN = 128;
  const uint8_t *scales, *minimums;
  const Float16 *blocks, *block_minimums;
  int block_shift;
  bool has_minimums;
  int zero;

  INLINE IntegerScales(const Unpacker& unpacker, const Slab& slab, const uint8_t* from)
      : scales(from + slab.tables[Slab::SCALES].start),
        minimums(from + slab.tables[Slab::OFFSETS].start),
        blocks(reinterpret_cast<const Float16*>(from + slab.tables[Slab::BLOCK_SCALES].start)),
        block_minimums(reinterpret_cast<const Float16*>(from + slab.tables[Slab::BLOCK_OFFSETS].start)),
        block_shift(slab.tables[Slab::BLOCK_SCALES].span > SPAN),
        has_minimums(slab.tables[Slab::OFFSETS].span),
        zero(unpacker.zero) {}

  INLINE PanelRow block(Index span) const { return Float16::read(blocks + (span >> block_shift) * PANEL); }

  // Each lane is an integer.
  INLINE PanelRow scale(Index g) const {
    return {(Vec)load_narrow<int8_t>(scales + g * PANEL),
            (Vec)load_narrow<int8_t>(scales + g * PANEL + LANES)};
  }

  // Returns a function that gives the offset of a group of the span, with the sign turned.
  INLINE auto offsets(Index span) const {
    PanelRow by_minimum =
        has_minimums ? Float16::read(block_minimums + (span >> block_shift) * PANEL) * -1 : PanelRow{};
    PanelRow by_scale = block(span) * zero;
    return [this, by_minimum, by_scale](Index g) INLINE_LAMBDA {
      const auto floats = [&](const uint8_t* table) INLINE_LAMBDA {
        return PanelRow{__builtin_convertvector(load_narrow<int8_t>(table + g * PANEL), Vec),
                        __builtin_convertvector(load_narrow<int8_t>(table + g * PANEL + LANES), Vec)};
      };
      PanelRow own = has_minimums ? floats(minimums) * by_minimum : PanelRow{};
      return zero ? own - floats(scales) * by_scale : own;
    };
  }
};

}  // namespace jumar
