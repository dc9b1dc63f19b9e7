// The functions of activations and soft caps, a vector at a time.
#pragma once

#include "simd/simd.h"

namespace jumar {

INLINE Vec magnitude(Vec x) { return (Vec)((Bits)x & 0x7fffffff); }

// cap * tanh(x / cap). The exponential form cancels near 0, so there it is Lambert's continued fraction.
INLINE Vec soft_capped(Vec x, float cap) {
  const Vec y = x * (1 / cap), square = y * y, decay = exp(-2.0f * magnitude(y));
  const Vec above = y * (135135.0f + square * (17325.0f + square * (378.0f + square)));
  const Vec below = 135135.0f + square * (62370.0f + square * (3150.0f + square * 28.0f));
  const auto near = square < 1.0f;
  return (near ? above : y < 0.0f ? decay - 1.0f : 1.0f - decay) / (near ? below : 1.0f + decay) * cap;
}

INLINE Vec gelu_tanh(Vec x) {
  return x / (1.0f + exp(-1.59576912f * x * (1.0f + 0.044715f * x * x)));  // (1 + tanh(y)) / 2 = sigmoid(2y)
}

// The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, which is off by less
// than 7.5e-8.
INLINE Vec gelu(Vec x) {
  const Vec t = 1.0f / (1.0f + 0.2316419f * magnitude(x));
  Vec series = splat(1.330274429f);
  for (float term : {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f})
    series = mul_add(series, t, splat(term));
  const Vec tail = 0.39894228f * exp(-0.5f * x * x) * series * t;
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

}  // namespace jumar
