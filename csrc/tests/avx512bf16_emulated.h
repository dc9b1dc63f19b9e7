// simd/avx512bf16.h on a CPU with AVX2. Its two instructions follow the pseudocode of Intel's manual. SIMDe
// 0.7 lacks the conversion, and its product adds a pair in the other order and keeps subnormals.
#pragma once

#include <cstring>

#include "tests/avx512_emulated.h"

namespace emulated {

using Words = uint32_t __attribute__((vector_size(32), aligned(4), may_alias));

inline Words flushed(Words bits) { return (bits & 0x7f800000) == 0 ? bits & 0x80000000 : bits; }

inline Words add_product(Words a, Words b, Words c) {
  return flushed((Words)_mm256_fmadd_ps((__m256)flushed(a), (__m256)flushed(b), (__m256)flushed(c)));
}

// Two fused multiply-adds, the upper halves' first.
__attribute__((noinline)) inline void add_pairs(void* sums, const void* a, const void* b) {
  for (int half = 0; half < 2; ++half) {
    Words& sum = static_cast<Words*>(sums)[half];
    const Words x = static_cast<const Words*>(a)[half], y = static_cast<const Words*>(b)[half];
    sum = add_product(x << 16, y << 16, add_product(x & 0xffff0000, y & 0xffff0000, sum));
  }
}

inline Floats round_to_pairs(Floats upper, Floats lower) {
  uint16_t halves[32];
  for (int i = 0; i < 32; ++i) {
    const float value = i < 16 ? lower[i] : upper[i - 16];
    uint32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    if (!(bits & 0x7f800000)) bits &= 0x80000000;
    halves[i] = (value == value ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) >> 16;
  }
  std::memcpy(&lower, halves, sizeof lower);
  return lower;
}

template <class Pairs>
Floats dot(Floats sums, Pairs a, Pairs b) {
  add_pairs(&sums, &a, &b);
  return sums;
}

}  // namespace emulated

#define _mm512_dpbf16_ps emulated::dot
#define _mm512_cvtne2ps_pbh emulated::round_to_pairs

#include "simd/avx512bf16.h"
