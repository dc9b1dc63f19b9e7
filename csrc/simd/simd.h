// Vector arithmetic for all instruction sets. To add one, write a header like avx2.h and name it in
// CMakeLists.txt; no kernel mentions an instruction set.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include JUMAR_ISA_HEADER

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

namespace jumar {

using Index = int64_t;

constexpr float INF = std::numeric_limits<float>::infinity();
constexpr float ROUNDER = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
constexpr Index CACHE_LINE = 64;

#ifdef JUMAR_BFLOAT16_PRODUCTS
constexpr bool BFLOAT16_PRODUCTS = true;
#else
constexpr bool BFLOAT16_PRODUCTS = false;
Vec mul_add_pairs(Vec a, Vec b, Vec c);  // named only in templates that these builds leave unused
Vec round_to_pairs(Vec first, Vec second);
#endif

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Ragged edges are rare. Inlined into every sum of every tile, they would take most of the build's time.
__attribute__((noinline)) inline Vec load_part(const float* from, Index count, float fill) {
  Vec value = splat(fill);
  for (Index i = 0; i < count; ++i) value[i] = from[i];
  return value;
}

__attribute__((noinline)) inline void store_part(float* to, Vec value, Index count) {
  for (Index i = 0; i < count; ++i) to[i] = value[i];
}

// Lanes past `count` take `fill`, and their memory is not touched.
INLINE Vec load(const float* from, Index count = LANES, float fill = 0) {
  if (__builtin_expect(count < LANES, 0)) return load_part(from, count, fill);
  Vec value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

INLINE void store(float* to, Vec value, Index count = LANES) {
  if (__builtin_expect(count < LANES, 0)) return store_part(to, value, count);
  // Unlike memcpy, this tells the compiler that only floats change.
  typedef Vec Unaligned __attribute__((aligned(sizeof(float))));
  *reinterpret_cast<Unaligned*>(to) = value;
}

// Calls body(offset, count) for whole vectors, then once for what is left.
template <class Body>
INLINE void for_vectors(Index width, Body body) {
  Index i = 0;
  for (; i + LANES <= width; i += LANES) body(i, LANES);
  if (i < width) body(i, width - i);
}

// Calls body with `value`, which is 1 to MOST, as a compile-time constant.
template <int MOST, class Body>
INLINE void with_constant(Index value, Body body) {
  if constexpr (MOST > 1) {
    if (value < MOST) return with_constant<MOST - 1>(value, body);
  }
  body(std::integral_constant<int, MOST>{});
}

INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }

INLINE Bits lane_numbers() {
  Bits numbers;
  for (int i = 0; i < LANES; ++i) numbers[i] = i;
  return numbers;
}

INLINE float sum_lanes(Vec value) {
  float total = 0;
  for (int i = 0; i < LANES; ++i) total += value[i];
  return total;
}

template <class Mask>
INLINE bool any_lane(Mask mask) {
  uint64_t words[sizeof mask / 8], any = 0;
  std::memcpy(words, &mask, sizeof mask);
  for (uint64_t word : words) any |= word;
  return any;
}

// The largest value; NaN is passed over.
inline float largest(const float* values, Index count) {
  Vec best = splat(-INF);
  for_vectors(count, [&](Index i, Index n) INLINE_LAMBDA { best = max(load(values + i, n, -INF), best); });
  float result = -INF;
  for (int i = 0; i < LANES; ++i) result = std::max(result, best[i]);
  return result;
}

// NaN if any value is: compared as integers, magnitudes keep their order and NaN is above infinity.
inline float largest_magnitude(const float* values, Index count) {
  Ints best{};
  for_vectors(count, [&](Index i, Index n) INLINE_LAMBDA {
    const Ints magnitude = (Ints)load(values + i, n) & 0x7fffffff;
    best = magnitude > best ? magnitude : best;
  });
  for (int i = 1; i < LANES; ++i) best[0] = std::max<int32_t>(best[0], best[i]);
  return ((Vec)best)[0];
}

// Within about one unit in the last place; exactly 1 at 0, and exactly 0 below -87.
INLINE Vec exp(Vec x) {
  const Vec capped = x > 88.0f ? splat(88.0f) : x;
  const Vec shifted = mul_add(capped, splat(1.44269504f), splat(ROUNDER));
  const Vec twos = shifted - ROUNDER;
  // ln 2 in two parts, the first short enough for its product to be exact.
  const Vec rest = mul_add(twos, splat(-1.42860682e-6f), mul_add(twos, splat(-0x1.62e4p-1f), capped));
  Vec series = splat(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = mul_add(series, rest, splat(term));
  }
  const Vec power = (Vec)(((Bits)shifted + 127) << 23);
  return x < -87.0f ? splat(0) : series * power;
}

}  // namespace jumar
