#pragma once

#include <cmath>

#include "simd/simd.h"

namespace jumar {

// out = x / rms(x) * weight + bias, where bias may be null.
inline void normalize(const float* x, const float* weight, const float* bias, float eps, Index width,
                      float* out) {
  Vec squares = splat(0);
  for_vectors(width, [&](Index i, Index n) INLINE_LAMBDA {
    const Vec value = load(x + i, n);
    squares = mul_add(value, value, squares);
  });
  const float scale = 1 / std::sqrt(sum_lanes(squares) / width + eps);
  for_vectors(width, [&](Index i, Index n) INLINE_LAMBDA {
    const Vec scaled = load(x + i, n) * scale * load(weight + i, n);
    store(out + i, bias ? scaled + load(bias + i, n) : scaled, n);
  });
}

}  // namespace jumar
