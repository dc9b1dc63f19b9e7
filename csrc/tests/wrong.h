// The portable build with one faulty primitive, which the variable FAULT names. Checks must notice each.
#pragma once

#include <cstdlib>
#include <string_view>

#define mul_add right_mul_add
#define mul_add_factors right_mul_add_factors
#define load_half right_load_half
#define store_half right_store_half
#include "simd/portable.h"
#undef mul_add
#undef mul_add_factors
#undef load_half
#undef store_half

namespace jumar {

inline bool faulty(std::string_view primitive) {
  const char* fault = std::getenv("FAULT");
  return fault && fault == primitive;
}

// Cuts an input to bfloat16.
inline Vec mul_add(Vec a, Vec b, Vec c) {
  return right_mul_add(faulty("mul_add") ? (Vec)((Bits)a & 0xffff0000) : a, b, c);
}

// Saturates at 16 bits.
inline Ints mul_add_factors(Ints a, Ints b, Ints c) {
  const Ints products = right_mul_add_factors(a, b, Ints{});
  return c + (faulty("mul_add_factors") ? (products > INT16_MAX ? Ints{} + INT16_MAX : products) : products);
}

// Loses the last lane.
inline Vec load_half(const void* from) {
  Vec value = right_load_half(from);
  if (faulty("load_half")) value[LANES - 1] = 0;
  return value;
}

// Rounds toward zero.
inline void store_half(void* to, Vec value) {
  right_store_half(to, faulty("store_half") ? (Vec)((Bits)value & 0xffffe000) : value);
}

}  // namespace jumar
