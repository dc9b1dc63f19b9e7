// Streaming (non-temporal) stores, for results that would leave the caches before they are read. An ordinary
// store first reads the line that it overwrites.
#pragma once

#include "simd/simd.h"

namespace jumar {

// `to` is aligned to a vector.
INLINE void stream(float* to, Vec value) {
#if defined(__AVX512F__)
  _mm512_stream_ps(to, value);
#elif defined(__AVX2__)
  __m256 parts[LANES / 8];
  std::memcpy(parts, &value, sizeof value);
  UNROLL for (int i = 0; i < LANES / 8; ++i) _mm256_stream_ps(to + 8 * i, parts[i]);
#else
  store(to, value);
#endif
}

// Must come between a thread's streaming stores and its word to another that they are done.
INLINE void finish_streaming() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

}  // namespace jumar
