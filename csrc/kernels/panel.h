// Panels: the layout of weights and of the KV cache. A panel holds PANEL columns of a matrix, one row of
// PANEL values after another, so that a kernel reads it front to back and widens a row to two vectors.
#pragma once

#include "simd/simd.h"

namespace jumar {

constexpr Index PANEL = 2 * LANES;

struct PanelRow {
  Vec low, high;
};

INLINE PanelRow load_floats(const float* from, Index count = PANEL) {
  return {load(from, count), load(from + LANES, count - LANES)};
}

INLINE void store_floats(float* to, PanelRow row, Index count = PANEL) {
  store(to, row.low, count);
  store(to + LANES, row.high, count - LANES);
}

struct BFloat16;

// The traits of a storage type, which say how the tile multiplies it. A step multiplies one 32-bit word of a
// row's inputs by one word of each column's weights. Words and sums of every type are carried as the bits of
// floats, so that all products share their tiles and buffers.
template <class InputType, class SumType>
struct Arithmetic {
  using Input = InputType;
  using Sum = SumType;
  static constexpr Index DEPTHS = sizeof(float) / sizeof(Input);  // of a step

  static INLINE Vec add_product(Vec input, Vec weights, Vec sum) {
    if constexpr (std::is_integral_v<Sum>) return (Vec)mul_add_factors((Ints)input, (Ints)weights, (Ints)sum);
    if constexpr (std::is_same_v<Input, BFloat16>) return mul_add_pairs(input, weights, sum);
    return mul_add(input, weights, sum);
  }
};

using FloatArithmetic = Arithmetic<float, float>;
using IntegerArithmetic = Arithmetic<Factor, int32_t>;

// A storage type reads and writes whole panel rows; `place` says where in a row a column's value lies.

struct Float32 : FloatArithmetic {
  float value;
  static constexpr Index place(Index column) { return column; }
  static INLINE PanelRow read(const Float32* from) { return load_floats(&from->value); }
  static INLINE void write(Float32* to, PanelRow row) { store_floats(&to->value, row); }
};

struct Float16 : FloatArithmetic {
  uint16_t bits;
  static constexpr Index place(Index column) { return column; }
  static INLINE PanelRow read(const Float16* from) { return {load_half(from), load_half(from + LANES)}; }
  static INLINE void write(Float16* to, PanelRow row) {
    store_half(to, row.low);
    store_half(to + LANES, row.high);
  }
};

// Columns c and c + LANES share a 32-bit word, so widening takes one shift and one mask, and no shuffle.
struct BFloat16 : FloatArithmetic {
  uint16_t bits;
  static constexpr Index place(Index column) { return column % LANES * 2 + column / LANES; }
  static INLINE PanelRow read(const BFloat16* from) {
    Bits words;
    std::memcpy(&words, from, sizeof words);
    return {(Vec)(words << 16), (Vec)(words & 0xffff0000)};
  }
  static INLINE void write(BFloat16* to, PanelRow row) {
    const Bits words = to_nearest_even(row.low) >> 16 | (to_nearest_even(row.high) & 0xffff0000);
    std::memcpy(to, &words, sizeof words);
  }

 private:
  static INLINE Bits to_nearest_even(Vec value) {
    const Bits bits = (Bits)value;
    return value == value ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
  }
};

using PairArithmetic = Arithmetic<BFloat16, float>;

// Two consecutive depths of a matrix, in a build with BFLOAT16_PRODUCTS. An odd depth ends with a zero.
struct BFloat16Pair : PairArithmetic {
  uint16_t bits[2];
  static INLINE PanelRow read(const BFloat16Pair* from) {
    return Float32::read(reinterpret_cast<const Float32*>(from));
  }
};

// A KV cache of BFloat16, as such a build reads it: a step takes two panel rows, and pairs them in registers.
// Stored in pairs, values would be paired by slot, and a result would depend on which blocks it was given.
struct BFloat16Rows : PairArithmetic {
  uint16_t bits;
};

// The weights of the step at `from`, where steps are `panel_step` apart.
template <class Storage>
INLINE PanelRow read_step(const Storage* from, Index panel_step) {
  if constexpr (std::is_same_v<Storage, BFloat16Rows>) {
    Bits first, second;
    std::memcpy(&first, from, sizeof first);
    std::memcpy(&second, from + panel_step / 2, sizeof second);
    return {(Vec)((first & 0xffff) | second << 16), (Vec)(first >> 16 | (second & 0xffff0000))};
  } else {
    return Storage::read(from);
  }
}

// `count` floats as the inputs of PairArithmetic, and then zeros up to a whole vector. `to` may be `from`.
template <class Storage>
void round_inputs(const float* from, Index count, float* to) {
  static_assert(Storage::DEPTHS == 2);
  for (Index i = 0; i < count; i += PANEL) {
    const PanelRow values = load_floats(from + i, count - i);
    store(to + i / 2, round_to_pairs(values.low, values.high));
  }
}

constexpr Index INT8_DEPTHS = IntegerArithmetic::DEPTHS;

// Consecutive depths of an int8 matrix.
struct Int8Word : IntegerArithmetic {
  int8_t values[INT8_DEPTHS];
  static INLINE PanelRow read(const Int8Word* from) {
    return {(Vec)load_factors(from), (Vec)load_factors(from + LANES)};
  }

  // Depth k of a panel, as floats.
  static INLINE PanelRow widen(const Int8Word* panel, Index k) {
    constexpr int BITS = 8 * sizeof(Factor);
    const int above = (INT8_DEPTHS - 1 - k % INT8_DEPTHS) * BITS;
    const auto pick = [&](Vec words) {
      return __builtin_convertvector((Ints)((Bits)words << above) >> (32 - BITS), Vec);
    };
    const PanelRow row = read(panel + k / INT8_DEPTHS * PANEL);
    return {pick(row.low), pick(row.high)};
  }
};

// The same matrix, for inputs that are too wide for a Factor of 8 bits. An input is 256 * high + low, both
// int8, and each word of weights meets two of inputs: the highs, then the lows. This type is half a word, so
// that weights and inputs still advance together; a range of its depths must begin and end on even ones.
struct SplitInt8 : IntegerArithmetic {
  int8_t values[INT8_DEPTHS / 2];
};

// The largest input that splits, and so the limit of every build.
constexpr int MOST_LEVELS = 256 * INT8_MAX + INT8_MAX;

// The storage type for inputs of more than 8 bits.
using WideInt8 = std::conditional_t<sizeof(Factor) == 1, SplitInt8, Int8Word>;

// Calls body with a value of the float storage type that `code` stands for (STORAGE_CODES in Python).
template <class Body>
INLINE void with_storage(Index code, Body body) {
  if (code == 0) return body(Float32{});
  if (code == 1) return body(Float16{});
  return body(BFloat16{});
}

// How a matrix of such values is stored, and how a KV cache of them is read.
template <class Storage>
constexpr bool IS_PAIRED = BFLOAT16_PRODUCTS && std::is_same_v<Storage, BFloat16>;
template <class Storage>
using MatrixOf = std::conditional_t<IS_PAIRED<Storage>, BFloat16Pair, Storage>;
template <class Storage>
using CacheOf = std::conditional_t<IS_PAIRED<Storage>, BFloat16Rows, Storage>;

}  // namespace jumar
