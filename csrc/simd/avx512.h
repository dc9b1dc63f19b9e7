// x86-64 with AVX-512 F, BW, VL and VNNI: Cascade Lake and later.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace jumar {

constexpr int LANES = 16;
constexpr int TILE_ROWS = 12;  // 24 sums in 32 registers
constexpr int L2_BYTES = 1 << 20;

using Vec = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Bits = uint32_t __attribute__((vector_size(4 * LANES)));

inline Vec splat(float x) { return _mm512_set1_ps(x); }

inline Vec mul_add(Vec a, Vec b, Vec c) {
#ifdef __AVX512F__  // the form that adds in place, or GCC moves a tile's sums about and spills some
  asm("vfmadd231ps %1, %2, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
#else  // under emulation
  return _mm512_fmadd_ps(a, b, c);
#endif
}

using Factor = int8_t;              // what integer products multiply
constexpr int WEIGHT_OFFSET = 128;  // vpdpbusd takes one side unsigned

// 4 * LANES int8 values, four a lane.
inline Ints load_factors(const void* from) { return (Ints)_mm512_loadu_si512(from); }

// Adds each lane's four products of a and b + WEIGHT_OFFSET, exactly.
inline Ints mul_add_factors(Ints a, Ints b, Ints c) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)c, (__m512i)((Bits)b ^ 0x80808080), (__m512i)a);
}

// The forms without a mask compile to the same instructions, but draw false warnings from GCC 12.
constexpr uint16_t ALL_LANES = 0xffff;

// LANES int8 values, one a lane.
inline Ints load_bytes(const void* from) {
  return (Ints)_mm512_maskz_cvtepi8_epi32(ALL_LANES, _mm_loadu_si128(static_cast<const __m128i*>(from)));
}

inline Vec load_half(const void* from) {
  return _mm512_maskz_cvtph_ps(ALL_LANES, _mm256_loadu_si256(static_cast<const __m256i*>(from)));
}

inline void store_half(void* to, Vec value) {
  _mm256_storeu_si256(static_cast<__m256i*>(to),
                      _mm512_maskz_cvtps_ph(ALL_LANES, value, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace jumar
