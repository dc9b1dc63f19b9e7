// The tile's product with packed weights, and the inputs that it takes.
//
// As in tile.h, lanes are output columns and a tile's shape changes no sum's order. A group's products are
// summed, then scaled and added to the row's total. The row's own scale is applied last.
#pragma once

#include <utility>

#include "kernels/packing.h"
#include "kernels/tile.h"

namespace jumar {

// An arithmetic writes a row's inputs as words: for each group HEAD words, then PARTS words for each step of
// DEPTHS depths. `prepare` does that, and returns the row's scale.

// Inputs of 16 bits, and exact sums. With 8 bits, even in groups of 16, logprobs are off by 0.06. Where a
// Factor is a byte, an input is 256 * high + low, and each part has its own sums.
struct ExactSums {
  using Sum = Ints;
  static constexpr int DEPTHS = INT8_DEPTHS, PARTS = 2 / sizeof(Factor), HEAD = 2;
  enum { START, TOTAL };  // what takes the codes' zero from a sum, and what an offset multiplies

  // The bytes of four levels of 16 bits, in the order in which steps meet them: the lows and then the highs,
  // or paired as `weights` pairs them.
  struct FactorOrder {
    static constexpr int source(int byte) {
      const int own = byte % 8;
      return byte - own + (PARTS == 2 ? own % 4 * 2 + own / 4 : own / 2 % 2 * 4 + own / 4 * 2 + own % 2);
    }
  };

  static INLINE Halves arrange(Ints levels) {
    using Bytes = uint8_t __attribute__((vector_size(sizeof(Halves))));
    // The low byte is read as signed, so the high one is rounded.
    const Ints words = PARTS == 2 ? levels + (levels & 128) * 2 : levels;
    const Bytes bytes = (Bytes) __builtin_convertvector(words, Halves);
    return (Halves)shuffle<FactorOrder>(bytes, bytes);
  }

  static float prepare(const float* __restrict x, Index depth, Index group, int zero,
                       float* __restrict words) {
    // Integers have no NaN, so the scale carries it.
    const float peak = largest_magnitude(x, depth), inverse = peak > 1e-30f ? MOST_LEVELS / peak : 0;
    for (Index first = 0; first < depth; first += group) {
      float* head = std::exchange(words, words + HEAD);
      Ints totals{};
      for (Index k = first; k < std::min(depth, first + group); k += LEAST_GROUP, words += LEAST_GROUP / 2) {
        UNROLL for (int i = 0; i < LEAST_GROUP; i += LANES) {
          const Ints levels = (Ints)((Bits)(load(x + k + i) * inverse + ROUNDER) << 16) >> 16;
          totals += levels;
          const Halves factors = arrange(levels);
          std::memcpy(words + i / 2, &factors, sizeof factors);
        }
      }
      const int32_t total = reduce(totals, [](Ints a, Ints b) INLINE_LAMBDA { return a + b; });
      const int32_t start = -zero * total;
      std::memcpy(head + START, &start, sizeof start);
      head[TOTAL] = float(total);
    }
    return peak / MOST_LEVELS;
  }

  // A step of a chunk. Factors of 16 bits are a word's even bytes, and then its odd ones.
  template <class Codes>
  static INLINE PanelRow weights(const uint8_t* chunk, int step, Bits table) {
    const auto half = [&](Index lane) INLINE_LAMBDA {
      if (PARTS == 1 && std::is_same_v<Codes, jumar::Codes<4>>) {  // which saves one operation in seven
        const ShortBits word = load_as<ShortBits>(chunk + 4 * lane + step / 4 * WORD_ROW);
        return (Vec)(word >> (step % 2 * 8 + step / 2 % 2 * 4) & 15);
      }
      const Bits bytes = Codes::bytes(chunk + 4 * lane, step * DEPTHS / 4, table);
      if (PARTS == 2) return (Vec)bytes;
      return (Vec)(step % 2 ? (ShortBits)bytes >> 8 : (ShortBits)bytes & 255);
    };
    return {half(0), half(LANES)};
  }

  // The bytes are unsigned already where the build would make them so.
  static INLINE Ints add_product(Vec input, Vec weights, Ints sum) {
    return mul_add_factors((Ints)input, (Ints)((Bits)weights ^ WEIGHT_OFFSET * EACH_BYTE), sum);
  }

  static INLINE Vec join(Ints low, Ints high) {
    return __builtin_convertvector(PARTS == 1 ? low : (Ints)((Bits)low + ((Bits)high << 8)), Vec);
  }
};

struct Fp8Sums {
  using Sum = Vec;
  static constexpr int DEPTHS = 1, PARTS = 1, HEAD = 0;

  static float prepare(const float* x, Index depth, Index, int, float* words) {
    std::copy_n(x, depth, words);
    return FP8_SCALE;
  }

  template <class>
  static INLINE PanelRow weights(const uint8_t* chunk, int step, Bits) {
    return read_fp8(chunk, step);
  }

  static INLINE Vec add_product(Vec input, Vec weights, Vec sum) { return mul_add(input, weights, sum); }
  static INLINE Vec join(Vec sum, Vec) { return sum; }
};

// A tile reads its weights from a source, DEPTH depths in BYTES bytes at a time. This one is a slab's codes.
template <class Sums, class Codes>
struct InPlace {
  using Arithmetic = Sums;
  static constexpr int DEPTH = Codes::BITS % 2 ? CHUNK : LEAST_GROUP, BYTES = DEPTH * PANEL * Codes::BITS / 8;
  static constexpr int STEPS = DEPTH / Sums::DEPTHS;
  static constexpr int AHEAD_BYTES = BYTES + DEPTH * PANEL / 8;  // with a bit a weight for scales

  static INLINE PanelRow read(const uint8_t* from, int step, Bits table) {
    return Sums::template weights<Codes>(from, step, table);
  }

  static void unpack(const uint8_t* from, Index depth, const Bits& entries, PanelRow* __restrict to) {
    const Bits table = entries;
    for (Index k = 0; k < depth; k += DEPTH, from += BYTES, to += STEPS) {
      UNROLL for (int step = 0; step < STEPS; ++step) assign(to[step], read(from, step, table));
    }
  }
};

// What `InPlace::unpack` wrote.
template <class Sums>
struct Unpacked {
  using Arithmetic = Sums;
  static constexpr int DEPTH = LEAST_GROUP, STEPS = DEPTH / Sums::DEPTHS, BYTES = STEPS * sizeof(PanelRow);
  static constexpr int AHEAD_BYTES = DEPTH * PANEL;

  static INLINE PanelRow read(const uint8_t* from, int step, Bits) {
    return Float32::read(reinterpret_cast<const Float32*>(from) + step * PANEL);
  }
};

// Memory serves several far-apart streams faster than one, if their requests alternate.
constexpr Index STREAMS = 4;

// What a tile reads of a panel, and what it prefetches meanwhile.
struct PackedPanel {
  const Decoder& decoder;
  Index group;
  const uint8_t* weights;
  const GroupScales* scales;

  const uint8_t* ahead;
  Index ahead_step;  // for each LEAST_GROUP depths
  Index stream_gap;  // between STREAMS places that are prefetched
};

// Adds `depth` depths to `totals`. No structure or closure is `const` here, as GCC would keep it in memory
// and copy it there in pieces.
template <class Source, int ROWS>
__attribute__((noinline)) void multiply_packed(PanelRow* __restrict totals, const float* __restrict x,
                                               const PackedPanel& panel, Index depth) {
  using Sums = typename Source::Arithmetic;
  using Sum = typename Sums::Sum;
  constexpr int PARTS = Sums::PARTS;
  const uint8_t *from = panel.weights, *ahead = panel.ahead;
  const Index ahead_step = panel.ahead_step * (Source::DEPTH / LEAST_GROUP), stream_gap = panel.stream_gap;
  const Bits table = panel.decoder.table;
  const bool has_offsets = Sums::HEAD > 0 && panel.decoder.packing.offsets != Offsets::NONE;

  const uint8_t* end = from + depth / Source::DEPTH * Source::BYTES;
  const Index group_bytes = panel.group / Source::DEPTH * Source::BYTES;
  for (const GroupScales* scales = panel.scales; from < end; ++scales) {
    const float* head = std::exchange(x, x + Sums::HEAD * ROWS);
    Sum sums[ROWS][PARTS][2];  // not a Tile: carried as floats, GCC keeps two copies of each and spills
    UNROLL for (int i = 0; i < ROWS * PARTS; ++i) {
      const Vec start = splat(Sums::HEAD > 0 && i < ROWS ? head[ExactSums::START * ROWS + i] : 0);
      UNROLL for (Sum& sum : sums[i % ROWS][i / ROWS]) sum = (Sum)start;
    }
    const uint8_t* group_end = from + std::min<Index>(group_bytes, end - from);
    do {
      UNROLL for (Index i = 0; i < Source::AHEAD_BYTES / STREAMS; i += CACHE_LINE) {
        UNROLL for (Index s = 0; s < STREAMS; ++s) prefetch_to_l1(ahead + s * stream_gap + i);
      }
      UNROLL for (int step = 0; step < Source::STEPS; ++step) {
        PanelRow weights = Source::read(from, step, table);
        if (ROWS > 1) pin(weights.low), pin(weights.high);
        UNROLL for (int i = 0; i < ROWS * PARTS; ++i) {
          const Vec input = splat(*x++);
          Sum* own = sums[i % ROWS][i / ROWS];
          own[0] = Sums::add_product(input, weights.low, own[0]);
          own[1] = Sums::add_product(input, weights.high, own[1]);
        }
      }
      from += Source::BYTES, ahead += ahead_step;
      asm("" : "+r"(from));  // or GCC works out the count of turns, which costs more than one or two turns
    } while (from < group_end);

    const auto add_group = [&](bool with_offsets) INLINE_LAMBDA {
      UNROLL for (int row = 0; row < ROWS; ++row) {
        if (ROWS > 2) asm volatile("" ::: "memory");  // the registers have room for one row's totals
        const auto half = [&](int i, Vec scale, const Vec& offset, Vec& total) INLINE_LAMBDA {
          const Vec sum = mul_add(Sums::join(sums[row][0][i], sums[row][PARTS - 1][i]), scale, total);
          total = with_offsets ? mul_add(splat(head[ExactSums::TOTAL * ROWS + row]), offset, sum) : sum;
        };
        half(0, scales->scale.low, scales->offset.low, totals[row].low);
        half(1, scales->scale.high, scales->offset.high, totals[row].high);
      }
    };
    has_offsets ? add_group(true) : add_group(false);
  }
}

}  // namespace jumar
