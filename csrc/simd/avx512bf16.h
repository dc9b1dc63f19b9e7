// AVX-512 with the BF16 extension: Zen 4 and later. Both instructions take subnormals for zeros.
#pragma once

#include "simd/avx512.h"

#define JUMAR_BFLOAT16_PRODUCTS

namespace jumar {

// Adds each lane's two bfloat16 products.
inline Vec mul_add_pairs(Vec a, Vec b, Vec c) {
#ifdef __AVX512BF16__  // in place, as in mul_add
  asm("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
#else
  return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
#endif
}

// 2 * LANES consecutive values as bfloat16, rounded to nearest even.
inline Vec round_to_pairs(Vec first, Vec second) { return (Vec)_mm512_cvtne2ps_pbh(second, first); }

}  // namespace jumar
