// Attention's online softmax: what is done to a query's scores over one span, and how spans are merged.
#pragma once

#include "kernels/activations.h"
#include "kernels/panel.h"

namespace jumar {

struct Range {
  Index begin, end;
  Range clip(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
  Index size() const { return end - begin; }
};

// A query's online softmax state: `width` unnormalized outputs, then the running maximum and the sum.
struct Partial {
  float* values;
  Index width;

  static constexpr Index stride(Index width) { return width + PANEL; }
  Partial operator+(Index rows) const { return {values + rows * stride(width), width}; }
  float& peak() const { return values[width]; }
  float& weight() const { return values[width + 1]; }

  void clear() const {
    std::fill_n(values, stride(width), 0.0f);
    peak() = -INF;
  }
};

// Adds the states of a later span to those of `rows` consecutive queries.
inline void merge(Partial earlier, Partial later, Index rows) {
  for (Index first = 0; first < rows; first += LANES) {
    const Index count = std::min<Index>(LANES, rows - first);
    float old_scales[LANES] = {}, new_scales[LANES] = {};
    for (Index i = 0; i < count; ++i) {
      const Partial to = earlier + (first + i), from = later + (first + i);
      if (from.weight() == 0) continue;
      const float top = std::max(to.peak(), from.peak());
      old_scales[i] = to.peak() - top, new_scales[i] = from.peak() - top;
      to.peak() = top;
    }
    store(old_scales, exp(load(old_scales)));
    store(new_scales, exp(load(new_scales)));
    for (Index i = 0; i < count; ++i) {
      const Partial to = earlier + (first + i), from = later + (first + i);
      if (from.weight() == 0) continue;
      const float old_scale = old_scales[i], new_scale = new_scales[i];
      for (Index k = 0; k < to.width; k += LANES)
        store(to.values + k,
              mul_add(load(from.values + k), splat(new_scale), load(to.values + k) * old_scale));
      to.weight() = from.weight() * new_scale + to.weight() * old_scale;
    }
  }
}

// Of x <= 0, for a result that is then rounded to bfloat16: within 3e-6 of it, 1 at 0, and 0 below -88.
INLINE Vec coarse_exp(Vec x) {
  constexpr float LOG2_E = 1.44269504f, BIASED = ROUNDER + 127;
  const Vec floored = max(splat(-88), x), shifted = mul_add(floored, splat(LOG2_E), splat(BIASED));
  const Vec rest = mul_add(floored, splat(LOG2_E), BIASED - shifted);
  Vec series = splat(0.00958286f);
  for (float term : {0.05590647f, 0.24024099f, 0.69312419f, 1.0f})
    series = mul_add(series, rest, splat(term));
  return series * (Vec)((Bits)shifted << 23);
}

// Turns scores into weights in place, DEPTHS to a word; `seen` and `covered` count from the span's start.
template <Index DEPTHS>
INLINE void softmax(float* scores, Range seen, Range covered, const Partial& result) {
  constexpr Index STEP = DEPTHS * LANES;
  const Range whole{covered.begin / STEP * STEP, round_up(covered.end, STEP)};
  result.weight() = 0;
  if (seen.size() <= 0)
    return void(std::fill(scores + whole.begin / DEPTHS, scores + whole.end / DEPTHS, 0.0f));
  // By whole vectors, as a load must wait for the narrower stores that it spans.
  const auto mask = [&](Index i) INLINE_LAMBDA {
    const Bits place = lane_numbers() + uint32_t(i - seen.begin);
    store(scores + i, place < uint32_t(seen.size()) ? load(scores + i) : splat(-INF));
  };
  for (Index i = whole.begin; i < seen.begin; i += LANES) mask(i);
  for (Index i = seen.end / LANES * LANES; i < whole.end; i += LANES) mask(i);
  const float peak = largest(scores + whole.begin, whole.size());
  Vec total = splat(0);
  for (Index i = whole.begin; i < whole.end; i += STEP) {
    Vec weights = load(scores + i) - peak;
    if constexpr (DEPTHS == 2) {
      weights = round_to_pairs(coarse_exp(weights), coarse_exp(load(scores + i + LANES) - peak));
      // As rounded, so that they sum to 1.
      total += (Vec)((Bits)weights << 16) + (Vec)((Bits)weights & 0xffff0000);
    } else {
      total += weights = exp(weights);
    }
    store(scores + i / DEPTHS, weights);
  }
  result.peak() = peak;
  result.weight() = sum_lanes(total);
}

// Multiplies the weights of the positions that a query sees by their values' scales.
inline void scale_weights(float* weights, const float* scales, Range seen) {
  for_vectors(std::max<Index>(0, seen.size()), [&](Index i, Index n) INLINE_LAMBDA {
    float* at = weights + seen.begin + i;
    store(at, load(at, n) * load(scales + seen.begin + i, n), n);
  });
}

__attribute__((noinline)) inline void cap_scores(float* scores, Range seen, float cap) {
  // Whole vectors, as the softmax overwrites what lies outside `seen`.
  for (Index i = seen.begin / LANES * LANES; i < seen.end; i += LANES)
    store(scores + i, soft_capped(load(scores + i), cap));
}

// Adds bias[key - query] to each score. Distances beyond `reach` have the entry at that end.
__attribute__((noinline)) inline void bias_scores(float* scores, Range seen, Index query, const float* bias,
                                                  Index reach) {
  const Range near = seen.clip({query - reach, query + reach + 1});
  for (Index i = seen.begin; i < std::min(seen.end, query - reach); ++i) scores[i] += bias[-reach];
  for (Index i = near.begin; i < near.end; ++i) scores[i] += bias[i - query];
  for (Index i = std::max(seen.begin, query + reach + 1); i < seen.end; ++i) scores[i] += bias[reach];
}

}  // namespace jumar
