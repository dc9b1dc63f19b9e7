// x86-64 with AVX2 and AVX-VNNI: Alder Lake and later client processors.
#pragma once

#include "simd/avx2_floats.h"

namespace jumar {

using Factor = int8_t;              // what integer products multiply
constexpr int WEIGHT_OFFSET = 128;  // vpdpbusd takes one side unsigned

// 4 * LANES int8 values, four a lane.
inline Ints load_factors(const void* from) {
  return (Ints)_mm256_loadu_si256(static_cast<const __m256i*>(from));
}

// Adds each lane's four products of a and b + WEIGHT_OFFSET, exactly.
inline Ints mul_add_factors(Ints a, Ints b, Ints c) {
  c = (Ints)_mm256_dpbusd_avx_epi32((__m256i)c, (__m256i)((Bits)b ^ 0x80808080), (__m256i)a);
  asm("" : "+x"(c));  // or the compiler moves a tile's sums about, and runs out of registers
  return c;
}

}  // namespace jumar
