// The bytes of a vector, for weights of a few bits.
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

// Each byte, which is below 16, replaced by that entry of a table. Every 16 bytes of `table` are the table.
INLINE Bits look_up(Bits table, Bits codes) {
#if defined(__AVX512BW__)
  return (Bits)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes);
#elif defined(__AVX2__)
  __m256i parts[LANES / 8];  // two where AVX-512 is emulated
  std::memcpy(parts, &codes, sizeof codes);
  UNROLL for (__m256i& part : parts) part = _mm256_shuffle_epi8(load_as<__m256i>(&table), part);
  return load_as<Bits>(parts);
#elif defined(__ARM_FEATURE_DOTPROD)
  return (Bits)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes);
#else
  using Bytes = uint8_t __attribute__((vector_size(4 * LANES)));
  Bytes values = (Bytes)codes;
  for (int i = 0; i < 4 * LANES; ++i) values[i] = ((Bytes)table)[values[i]];
  return (Bits)values;
#endif
}

// Keeps a value in a register. GCC would read it from memory at each use, and loads then limit a tile.
INLINE void pin([[maybe_unused]] Vec& value) {
#ifdef __AVX2__
  if constexpr (sizeof value == sizeof(__m256)) asm volatile("" : "+x"(value));
#endif
}

}  // namespace jumar
