// x86-64 with AVX-512 F, BW, VL and VNNI: Cascade Lake, Zen 4 and later.
//
// The BF16 extension is left unused on purpose. Its product, vdpbf16ps, would round activations to 16 bits,
// and they must stay fp32. Its conversion flushes subnormals to zero, which the other builds keep.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace jumar {

constexpr int LANES = 16;
constexpr int REGISTERS = 32;

using Vec = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Bits = uint32_t __attribute__((vector_size(4 * LANES)));

inline Vec splat(float x) { return _mm512_set1_ps(x); }
inline Vec mul_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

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

inline Vec load_half(const void* from) {
  return _mm512_maskz_cvtph_ps(ALL_LANES, _mm256_loadu_si256(static_cast<const __m256i*>(from)));
}

inline void store_half(void* to, Vec value) {
  _mm256_storeu_si256(static_cast<__m256i*>(to),
                      _mm512_maskz_cvtps_ph(ALL_LANES, value, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace jumar
