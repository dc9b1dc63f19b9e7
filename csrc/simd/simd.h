// Vector arithmetic for all instruction sets. To add one, write a header like avx2.h and name it in
// CMakeLists.txt; no kernel mentions an instruction set.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include JUMAR_ISA_HEADER

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

namespace jumar {

using Index = int64_t;
using Halves = uint16_t __attribute__((vector_size(2 * LANES)));  // LANES values of 16 bits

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

// Lane i of the result is lane Order::source(i) of a's lanes followed by b's.
template <class Order, class Vector, int... I>
INLINE Vector shuffle(Vector a, Vector b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Order::source(I)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Order::source(I)...});
#endif
}

template <class Order, class Vector>
INLINE Vector shuffle(Vector a, Vector b) {
  return shuffle<Order>(a, b, std::make_integer_sequence<int, sizeof a / sizeof a[0]>{});
}

template <int DISTANCE>
struct Butterfly {
  static constexpr int source(int lane) { return lane ^ DISTANCE; }
};

// Alternates between the lanes of two vectors, from lane FIRST on.
template <int FIRST>
struct Zip {
  static constexpr int source(int lane) { return FIRST + lane / 2 + lane % 2 * LANES; }
};

INLINE void transpose(Vec (&rows)[LANES]) {
  UNROLL for (int stage = 0; stage < __builtin_ctz(LANES); ++stage) {
    Vec zipped[LANES];
    UNROLL for (int i = 0; i < LANES / 2; ++i) {
      zipped[2 * i] = shuffle<Zip<0>>(rows[i], rows[i + LANES / 2]);
      zipped[2 * i + 1] = shuffle<Zip<LANES / 2>>(rows[i], rows[i + LANES / 2]);
    }
    UNROLL for (int i = 0; i < LANES; ++i) rows[i] = zipped[i];
  }
}

// Combines the lanes as a tree, whose steps wait for each other less than a chain's.
template <int DISTANCE = LANES / 2, class Vector, class Combine>
INLINE auto reduce(Vector value, Combine combine) {
  if constexpr (DISTANCE == 0) {
    return +value[0];
  } else {
    return reduce<DISTANCE / 2>(combine(value, shuffle<Butterfly<DISTANCE>>(value, value)), combine);
  }
}

INLINE float sum_lanes(Vec value) {
  return reduce(value, [](Vec a, Vec b) INLINE_LAMBDA { return a + b; });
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
  return reduce(best, [](Vec a, Vec b) INLINE_LAMBDA { return max(a, b); });
}

// NaN if any value is: compared as integers, magnitudes keep their order and NaN is above infinity.
inline float largest_magnitude(const float* values, Index count) {
  Ints best{};
  for_vectors(count, [&](Index i, Index n) INLINE_LAMBDA {
    const Ints magnitude = (Ints)load(values + i, n) & 0x7fffffff;
    best = magnitude > best ? magnitude : best;
  });
  best[0] = reduce(best, [](Ints a, Ints b) INLINE_LAMBDA { return a > b ? a : b; });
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
