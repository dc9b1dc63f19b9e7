// The Hadamard rotation of int8 matrices and their inputs, and of an int8 KV cache's keys and their queries.
// It gives the bits of src/jumar/ops/int8.py.
#pragma once

#include <cmath>

#include "simd/simd.h"

namespace jumar {

// Transforms each block of `width` values. Blocks are the largest that divide it, from SIZE down to 16, which
// is as many lanes as a vector may have. `to` may be `from`.
template <Index SIZE = 256>
void hadamard(const float* from, Index width, float* to) {
  if constexpr (SIZE > 16) {
    if (width % SIZE) return hadamard<SIZE / 2>(from, width, to);
  }
  constexpr int VECTORS = SIZE / LANES;
  const float norm = std::sqrt(1.0f / SIZE);
  for (Index start = 0; start < width; start += SIZE) {
    Vec block[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; ++v) {
      Vec values = load(from + start + v * LANES);
      UNROLL for (int stage = 0; stage < __builtin_ctz(LANES); ++stage) {  // butterflies within a vector
        Vec partners{}, signs{};
        UNROLL for (int i = 0; i < LANES; ++i) {
          partners[i] = values[i ^ 1 << stage];
          signs[i] = i >> stage & 1 ? -1 : 1;
        }
        values = mul_add(values, signs, partners);
      }
      block[v] = values;
    }
    UNROLL for (int stage = 0; stage < __builtin_ctz(VECTORS); ++stage) {
      UNROLL for (int v = 0; v < VECTORS; ++v) {
        if (v >> stage & 1) continue;
        const Vec a = block[v], b = block[v | 1 << stage];
        block[v] = a + b;
        block[v | 1 << stage] = a - b;
      }
    }
    UNROLL for (int v = 0; v < VECTORS; ++v) store(to + start + v * LANES, block[v] * norm);
  }
}

inline void hadamard_head(float* head, Index width) {
  if (width % 16 == 0) hadamard<64>(head, width, head);
}

}  // namespace jumar
