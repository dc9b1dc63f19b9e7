// The tile's product with packed weights, and the inputs that it takes.
//
// As in tile.h, lanes are output columns and a tile's shape changes no sum's order. Inputs are int8, with a
// scale for each span of depths. A group's products are summed exactly, and then scaled.
#pragma once

#include "kernels/packing.h"
#include "kernels/tile.h"

namespace jumar {

// Whether a lane's integer sum is two of 16 bits until its group ends.
constexpr bool SUMS_IN_PAIRS = sizeof(Factor) == 2;

// How a group is summed. Sums of 16 bits hold 8 steps of codes up to 15, and when they start from minus the
// centre times the inputs, 8 steps of 5 bits or 4 steps of 6. On the way they may wrap.
enum class Sums { PLAIN, CENTRED, WIDE, FP8 };

// A small integer, in the form that `add_scaled` takes.
INLINE Ints factor(Ints value) {
  return SUMS_IN_PAIRS ? (Ints)((Bits)value << 16 | ((Bits)value & 0xffff)) : value;
}

INLINE PanelRow factors(PanelRow values) {
  return {(Vec)factor((Ints)values.low), (Vec)factor((Ints)values.high)};
}

INLINE Ints add_scaled(Vec sum, Ints by, Ints total) {
  return SUMS_IN_PAIRS ? mul_add_factors((Ints)sum, by, total) : total + (Ints)sum * by;
}

// With INTEGER_SCALES, groups' sums are scaled and added as integers, and become floats once a span.
template <int GROUP_DEPTH, Sums KIND, bool INTEGER = false>
struct Method {
  static constexpr Sums SUMS = KIND;
  static constexpr bool INTEGER_SCALES = INTEGER;
  static constexpr int GROUP = GROUP_DEPTH, SPAN = INTEGER ? IntegerScales::SPAN : GROUP,
                       GROUPS = SPAN / GROUP;
  static constexpr int STEPS = SUMS == Sums::FP8 ? GROUP : GROUP / 4;
  static constexpr bool STARTS = SUMS == Sums::CENTRED || (SUMS == Sums::WIDE && WEIGHT_OFFSET);
  // A group of a row's inputs is a word for each step, then these. A span's scale is its first group's.
  static constexpr int SCALE = STEPS, TOTAL = STEPS + 1, START = STEPS + 2;
  static constexpr int WORDS = SUMS == Sums::FP8 ? STEPS : START + STARTS;
  static constexpr int SPAN_WORDS = GROUPS * WORDS;

  // A few spans with outliers make most of the error. So where a scale is over OUTLIER times its row's mean,
  // what rounding left is quantized too, and multiplied in a second pass. Such a span's scale is negative.
  // Every span has room for that remainder, after the row; adding one of zeros changes no sum. With integer
  // scales a row has too few spans for this to pay.
  static constexpr bool REFINES = SUMS != Sums::FP8 && !INTEGER;
  static constexpr float OUTLIER = 3;

  static void quantize_row(const float* x, Index depth, int centre, float* words) {
    const Index spans = depth / SPAN;
    float total = 0;
    for (Index s = 0; s < spans; ++s) {
      quantize(x + s * SPAN, centre, words + s * SPAN_WORDS);
      if (REFINES) total += words[s * SPAN_WORDS + SCALE];
    }
    if constexpr (REFINES) {
      float* remainders = words + spans * SPAN_WORDS;
      std::fill_n(remainders, spans * SPAN_WORDS, 0);
      for (Index s = 0; s < spans; ++s, x += SPAN, words += SPAN_WORDS, remainders += SPAN_WORDS) {
        if (!(words[SCALE] > OUTLIER * total / spans)) continue;
        float values[SPAN];
        for (int k = 0; k < SPAN; ++k) values[k] = -x[k];
        quantize(values, centre, words);
        const float scale = words[SCALE] = -words[SCALE];
        words[TOTAL] = -words[TOTAL];
        for (int k = 0; k < SPAN; ++k)
          values[k] = x[k] - load_as<int8_t>(reinterpret_cast<char*>(words) + k) * scale;
        quantize(values, centre, remainders);
      }
    }
  }

  // One span. Integers have no NaN, so the scale carries it.
  static INLINE void quantize(const float* __restrict x, int centre, float* __restrict words) {
    if constexpr (SUMS == Sums::FP8) {
      for (int k = 0; k < SPAN; ++k) words[k] = x[k] * FP8_SCALE;
    } else {
      int32_t most = 0;
      _Pragma("GCC unroll 1") for (int k = 0; k < SPAN; ++k) {
        most = std::max(most, load_as<int32_t>(x + k) & 0x7fffffff);
      }
      const float peak = load_as<float>(&most), scale = peak / 127, inverse = peak > 1e-30f ? 127 / peak : 0;
      int8_t levels[SPAN];
      for (int k = 0; k < SPAN; ++k) {
        const float rounded = x[k] * inverse + ROUNDER;
        levels[k] = int8_t(load_as<int32_t>(&rounded));
      }
      for (int g = 0; g < GROUPS; ++g, words += WORDS) {
        std::memcpy(words, levels + g * GROUP, GROUP);
        // With 128 added to each level, the two pairs of each word are summed side by side.
        uint32_t pairs = 0;
        _Pragma("GCC unroll 1") for (int step = 0; step < STEPS; ++step) {
          const uint32_t word = load_as<uint32_t>(levels + g * GROUP + 4 * step) ^ 128 * EACH_BYTE;
          pairs += (word & 0x00ff00ff) + (word >> 8 & 0x00ff00ff);
        }
        const int low = int(pairs & 0xffff) - 64 * GROUP, high = int(pairs >> 16) - 64 * GROUP;
        const int less = SUMS == Sums::WIDE ? -WEIGHT_OFFSET : -centre;
        const uint32_t start =
            SUMS_IN_PAIRS ? uint16_t(less * low) | uint32_t(less * high) << 16 : less * (low + high);
        words[SCALE] = scale;
        words[TOTAL] = float(low + high) * scale;
        if (STARTS) std::memcpy(words + START, &start, sizeof start);
      }
    }
  }

  static INLINE Vec add_product(Vec input, Vec weights, Vec sum) {
    if constexpr (SUMS == Sums::FP8) {
      return mul_add(input, weights, sum);
    } else if constexpr (!SUMS_IN_PAIRS) {
      // Narrow codes are unsigned already, so the build's offset is undone.
      const Bits bytes = (Bits)weights ^ (SUMS == Sums::WIDE ? 0 : WEIGHT_OFFSET * EACH_BYTE);
      return (Vec)mul_add_factors((Ints)input, (Ints)bytes, (Ints)sum);
    } else {
      ShortBits pairs = multiply_byte_pairs<SUMS == Sums::WIDE>((Bits)weights, (Bits)input);
      if (SUMS == Sums::WIDE) return (Vec)mul_add_factors((Ints)pairs, factor(Ints{} + 1), (Ints)sum);
      pairs += (ShortBits)sum;
      pin(pairs);
      return (Vec)pairs;
    }
  }

  // A group's sum in 32 bits.
  static INLINE Ints whole(Vec sum) {
    return SUMS_IN_PAIRS && SUMS != Sums::WIDE ? add_scaled(sum, factor(Ints{} + 1), Ints{}) : (Ints)sum;
  }
};

// Memory serves several far-apart streams faster than one, if their requests alternate.
constexpr Index STREAMS = 4;

// What a tile reads of a panel, and what it prefetches meanwhile.
struct PackedPanel {
  const Unpacker& unpacker;
  int shift = 0;         // from the method's groups to the scales' own, which may be longer
  Index remainders = 0;  // where those of a row's inputs begin
  const uint8_t* codes = nullptr;

  const Slab* slab = nullptr;           // read directly: the one that begins at `codes`
  const GroupScales* groups = nullptr;  // unpacked; integer scales are `factors`
  const PanelRow* blocks = nullptr;     // unpacked, with integer scales: one for each span

  const uint8_t* ahead = nullptr;
  Index ahead_step = 0;  // for each group
  Index stream_gap = 0;  // between STREAMS places that are prefetched; 0 if there is only `ahead`
};

// Adds `depth` depths to `totals`. DIRECT_BITS are those of codes that are read where they lie, or else 0.
// No structure or closure is `const` here, as GCC would keep it in memory and copy it there in pieces.
template <class Method, int DIRECT_BITS, int ROWS>
__attribute__((noinline)) void multiply_packed(PanelRow* __restrict totals, const float* __restrict x,
                                               const PackedPanel& panel, Index depth) {
  constexpr bool DIRECT = DIRECT_BITS > 0, INTEGER = Method::INTEGER_SCALES, FP8 = Method::SUMS == Sums::FP8;
  constexpr int GROUP = Method::GROUP, GROUPS = Method::GROUPS, WORDS = Method::WORDS,
                BITS = DIRECT ? DIRECT_BITS : 8;
  static_assert(GROUP == CHUNK || BITS % 2 == 0, "a group must be whole words");
  const uint8_t *codes = panel.codes, *ahead = panel.ahead;
  const Index ahead_step = panel.ahead_step, stream_gap = panel.stream_gap;
  const int shift = panel.shift;
  const bool has_offsets = Method::SUMS == Sums::PLAIN || (!FP8 && panel.unpacker.has_offsets);
  Tile<ROWS, 1> sums;

  auto sum_group = [&](const float* inputs) INLINE_LAMBDA {
    if (DIRECT || stream_gap) {
      constexpr Index MOST_BYTES = GROUP * PANEL * (BITS + 1) / 8;  // with a bit a weight for scales
      UNROLL for (Index i = 0; i < MOST_BYTES / STREAMS; i += CACHE_LINE) {
        UNROLL for (Index s = 0; s < STREAMS; ++s) prefetch_to_l1(ahead + s * stream_gap + i);
      }
    } else {
      prefetch_to_l2(ahead);
      _Pragma("GCC unroll 1") for (Index i = CACHE_LINE; i < ahead_step; i += CACHE_LINE)
          prefetch_to_l2(ahead + i);
    }
    sums.for_each([&](int row, int, PanelRow& sum) INLINE_LAMBDA {
      const Vec start = splat(Method::STARTS ? inputs[Method::START * ROWS + row] : 0);
      sum = {start, start};
    });
    UNROLL for (int step = 0; step < Method::STEPS; ++step) {
      auto read = [&](Index half) INLINE_LAMBDA {
        return (Vec)Codes<BITS>::read(
            step, [&](int word) INLINE_LAMBDA { return load_as<Bits>(codes + word * WORD_ROW + half); });
      };
      PanelRow weights = FP8 ? read_fp8(codes, step) : PanelRow{read(0), read(sizeof(Vec))};
      sums.for_each([&](int row, int, PanelRow& sum) INLINE_LAMBDA {
        const Vec input = splat(inputs[step * ROWS + row]);
        sum = {Method::add_product(input, weights.low, sum.low),
               Method::add_product(input, weights.high, sum.high)};
      });
    }
  };
  auto next_group = [&]() INLINE_LAMBDA {
    codes += GROUP * PANEL * BITS / 8, ahead += ahead_step, x += WORDS * ROWS;
  };

  // Adds a span to the totals, given its sums as floats. `inputs` are those of its first group.
  auto add_span = [&](const float* inputs, auto sum_of, const PanelRow& scale, auto offset_of) INLINE_LAMBDA {
    sums.for_each([&](int row, int, PanelRow& total) INLINE_LAMBDA {
      PanelRow sum = sum_of(row), by = FP8 ? scale : scale * inputs[Method::SCALE * ROWS + row];
      total = {mul_add(sum.low, by.low, totals[row].low), mul_add(sum.high, by.high, totals[row].high)};
    });
    if (has_offsets) {
      UNROLL for (int g = 0; g < GROUPS; ++g) {
        PanelRow offset = offset_of(g);
        sums.for_each([&](int row, int, PanelRow& total) INLINE_LAMBDA {
          const Vec sum = splat(inputs[(g * WORDS + Method::TOTAL) * ROWS + row]);
          total = {mul_add(sum, offset.low, total.low), mul_add(sum, offset.high, total.high)};
        });
      }
    }
    sums.for_each([&](int row, int, PanelRow& total) INLINE_LAMBDA { assign(totals[row], total); });
    if (ROWS > 2) asm volatile("" ::: "memory");  // the registers hold only one set of sums
  };
  auto floats = [](Ints low, Ints high) INLINE_LAMBDA {
    return PanelRow{__builtin_convertvector(low, Vec), __builtin_convertvector(high, Vec)};
  };

  auto integer_span = [&](auto factors_of, const PanelRow& block, auto offset_of) INLINE_LAMBDA {
    const float* inputs = x;
    Ints exact[ROWS][2];
    UNROLL for (auto& row : exact) row[0] = row[1] = Ints{};
    _Pragma("GCC unroll 1") for (int g = 0; g < GROUPS; ++g) {
      sum_group(x);
      next_group();
      PanelRow by = factors_of(g);
      sums.for_each([&](int row, int, PanelRow& sum) INLINE_LAMBDA {
        exact[row][0] = add_scaled(sum.low, (Ints)by.low, exact[row][0]);
        exact[row][1] = add_scaled(sum.high, (Ints)by.high, exact[row][1]);
      });
      if (ROWS > 2) asm("" : "+m"(exact));
    }
    add_span(
        inputs, [&](int row) INLINE_LAMBDA { return floats(exact[row][0], exact[row][1]); }, block,
        offset_of);
  };

  // One pass over the group, and another over its remainders if any row has one.
  auto float_group = [&](const GroupScales& group) INLINE_LAMBDA {
    uint64_t signs = Method::REFINES && ROWS % 2 ? load_as<uint32_t>(x + Method::SCALE * ROWS) : 0;
    UNROLL for (int row = ROWS % 2; row < ROWS * Method::REFINES; row += 2) {
      signs |= load_as<uint64_t>(x + Method::SCALE * ROWS + row);
    }
    for (const float* inputs = x;; inputs += panel.remainders * ROWS, signs = 0) {
      if (Method::REFINES) asm("" : "+r"(signs));  // or the compiler makes a second copy of the pass
      sum_group(inputs);
      auto sum_of = [&](int row) INLINE_LAMBDA {
        PanelRow sum = sums.sums[row][0];
        return FP8 ? sum : floats(Method::whole(sum.low), Method::whole(sum.high));
      };
      add_span(inputs, sum_of, group.scale, [&](int) INLINE_LAMBDA { return group.offset; });
      if (__builtin_expect(!(signs & 0x8000000080000000), 1)) break;
    }
    next_group();
  };

  const Index spans = depth / Method::SPAN;
  if constexpr (INTEGER && DIRECT) {
    IntegerScales own(panel.unpacker, *panel.slab, panel.codes);
    if (Method::SUMS == Sums::PLAIN) own.has_minimums = true, own.zero = 0;  // so, but now as constants
    for (Index span = 0; span < spans; ++span) {
      auto offset = own.offsets(span);
      integer_span([&](int g) INLINE_LAMBDA { return factors(own.scale(span * GROUPS + g)); },
                   own.block(span), [&](int g) INLINE_LAMBDA { return offset(span * GROUPS + g); });
    }
  } else if constexpr (INTEGER) {
    const GroupScales* own = panel.groups;
    for (Index span = 0; span < spans; ++span, own += GROUPS) {
      integer_span([&](int g) INLINE_LAMBDA { return PanelRow{own[g].scale.low, own[g].scale.high}; },
                   panel.blocks[span],
                   [&](int g) INLINE_LAMBDA { return PanelRow{own[g].offset.low, own[g].offset.high}; });
    }
  } else if constexpr (DIRECT) {
    for (Index span = 0; span < spans;) {
      GroupScales own = float_scales(panel.unpacker, *panel.slab, panel.codes, span >> shift);
      do float_group(own);
      while (++span & ((1 << shift) - 1) && span < spans);
    }
  } else {
    for (Index span = 0; span < spans; ++span) float_group(panel.groups[span >> shift]);
  }
}

}  // namespace jumar
