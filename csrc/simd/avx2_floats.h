// The floats of AVX2, FMA and F16C, for the builds that differ only in their integer products.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace jumar {

constexpr int LANES = 8;
constexpr int TILE_ROWS = 6;  // 12 sums in 16 registers
constexpr int L2_BYTES = 512 << 10;

using Vec = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Bits = uint32_t __attribute__((vector_size(4 * LANES)));

inline Vec splat(float x) { return _mm256_set1_ps(x); }

// The form that adds in place. Left to choose, GCC moves a tile's sums about until it runs out of registers.
inline Vec mul_add(Vec a, Vec b, Vec c) {
  asm("vfmadd231ps %1, %2, %0" : "+x"(c) : "x"(a), "x"(b));
  return c;
}

// LANES int8 values, one a lane.
inline Ints load_bytes(const void* from) {
  return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from)));
}

inline Vec load_half(const void* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(from)));
}

inline void store_half(void* to, Vec value) {
  _mm_storeu_si128(static_cast<__m128i*>(to), _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace jumar
