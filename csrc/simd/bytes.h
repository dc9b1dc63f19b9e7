// Arithmetic on the bytes of a vector, for weights of a few bits. A build whose Factor is a byte has its
// products already; one whose Factor has 16 bits sums bytes' products in pairs first.
#pragma once

#include "simd/simd.h"

namespace jumar {

using Shorts = int16_t __attribute__((vector_size(4 * LANES)));
using ShortBits = uint16_t __attribute__((vector_size(4 * LANES)));

template <class Vector>
INLINE Vector load_as(const void* from) {
  Vector value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

#ifdef __AVX2__

// LANES narrow integers, one a lane.
template <class Narrow>
INLINE Ints load_narrow(const void* from) {
  __m256i wide[LANES / 8];
  UNROLL for (int i = 0; i < LANES / 8; ++i) {
    const auto* part = reinterpret_cast<const __m128i*>(static_cast<const Narrow*>(from) + 8 * i);
    wide[i] = sizeof(Narrow) == 2        ? _mm256_cvtepu16_epi32(_mm_loadu_si128(part))
              : std::is_signed_v<Narrow> ? _mm256_cvtepi8_epi32(_mm_loadl_epi64(part))
                                         : _mm256_cvtepu8_epi32(_mm_loadl_epi64(part));
  }
  return load_as<Ints>(wide);
}

template <class Operation>
INLINE Bits by_256_bits(Bits a, Bits b, Operation operation) {
  __m256i left[LANES / 8], right[LANES / 8];
  std::memcpy(left, &a, sizeof a);
  std::memcpy(right, &b, sizeof b);
  UNROLL for (int i = 0; i < LANES / 8; ++i) left[i] = operation(left[i], right[i]);
  return load_as<Bits>(left);
}

// The sum of each two neighbouring products. Inputs are -127 to 127. Weights are signed, or else below 128.
template <bool SIGNED>
INLINE ShortBits multiply_byte_pairs(Bits weights, Bits inputs) {
  return (ShortBits)by_256_bits(weights, inputs, [](__m256i w, __m256i x) INLINE_LAMBDA {
    return SIGNED ? _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w))
                  : _mm256_maddubs_epi16(w, x);
  });
}

// Each byte, which is below 16, replaced by that entry of a table. Every 16 bytes of `table` are the table.
INLINE Bits look_up(Bits table, Bits codes) {
  return by_256_bits(table, codes,
                     [](__m256i t, __m256i c) INLINE_LAMBDA { return _mm256_shuffle_epi8(t, c); });
}

// Without this the compiler regroups a tile's sums, and runs out of registers.
template <class Vector>
INLINE void pin(Vector& sum) {
  if constexpr (sizeof sum == sizeof(__m256i)) asm("" : "+x"(sum));
}

#else

template <class Narrow>
INLINE Ints load_narrow(const void* from) {
  typedef Narrow Narrows __attribute__((vector_size(sizeof(Narrow) * LANES)));
  return __builtin_convertvector(load_as<Narrows>(from), Ints);
}

template <bool SIGNED>
INLINE ShortBits multiply_byte_pairs(Bits weights, Bits inputs) {
  const auto low = [](Bits pairs) { return (Shorts)((ShortBits)pairs << 8) >> 8; };
  return (ShortBits)(low(weights) * low(inputs) + ((Shorts)weights >> 8) * ((Shorts)inputs >> 8));
}

INLINE Bits look_up(Bits table, Bits codes) {
#ifdef __ARM_FEATURE_DOTPROD
  return (Bits)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes);
#else
  using Bytes = uint8_t __attribute__((vector_size(4 * LANES)));
  Bytes values = (Bytes)codes;
  for (int i = 0; i < 4 * LANES; ++i) values[i] = ((Bytes)table)[values[i]];
  return (Bits)values;
#endif
}

template <class Vector>
INLINE void pin(Vector&) {}

#endif

}  // namespace jumar
