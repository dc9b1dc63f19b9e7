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

// A storage type reads and writes whole panel rows; `place` says where in a row a column's value lies.

struct Float32 {
  float value;
  static constexpr Index place(Index column) { return column; }
  static INLINE PanelRow read(const Float32* from) { return load_floats(&from->value); }
  static INLINE void write(Float32* to, PanelRow row) { store_floats(&to->value, row); }
};

struct Float16 {
  uint16_t bits;
  static constexpr Index place(Index column) { return column; }
  static INLINE PanelRow read(const Float16* from) { return {load_half(from), load_half(from + LANES)}; }
  static INLINE void write(Float16* to, PanelRow row) {
    store_half(to, row.low);
    store_half(to + LANES, row.high);
  }
};

// Columns c and c + LANES share a 32-bit word, so widening takes one shift and one mask, and no shuffle.
struct BFloat16 {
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

// Two consecutive depths of an int8 matrix. Its inputs are pairs of int16 and its sums are int32, both
// carried as the bits of floats, so that tiles and buffers serve integer products unchanged.
struct Int8Pair {
  int8_t values[2];
  static INLINE PanelRow read(const Int8Pair* from) {
    return {(Vec)load_int8_pairs(from), (Vec)load_int8_pairs(from + LANES)};
  }
};

template <class Storage>
constexpr bool IS_INTEGER = std::is_same_v<Storage, Int8Pair>;

template <class Storage>
INLINE Vec add_product(Vec input, Vec weights, Vec sum) {
  if constexpr (IS_INTEGER<Storage>) return (Vec)mul_add_pairs((Ints)input, (Ints)weights, (Ints)sum);
  return mul_add(input, weights, sum);
}

// Calls body with a value of the float storage type that `code` stands for (STORAGE_CODES in Python).
template <class Body>
INLINE void with_storage(Index code, Body body) {
  if (code == 0) return body(Float32{});
  if (code == 1) return body(Float16{});
  return body(BFloat16{});
}

}  // namespace jumar
