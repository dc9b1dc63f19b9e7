// x86-64 with AVX2, FMA and F16C.
#pragma once

#include "simd/avx2_floats.h"

namespace jumar {

using Factor = int16_t;  // what integer products multiply
constexpr int WEIGHT_OFFSET = 0;

// 2 * LANES int8 values, as two int16 a lane.
inline Ints load_factors(const void* from) {
  return (Ints)_mm256_cvtepi8_epi16(_mm_loadu_si128(static_cast<const __m128i*>(from)));
}

// Adds each lane's two int16 products, exactly. The int8 form of this instruction saturates.
inline Ints mul_add_factors(Ints a, Ints b, Ints c) {
  c += (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
  asm("" : "+x"(c));  // or the compiler regroups a tile's sums, and runs out of registers
  return c;
}

}  // namespace jumar
