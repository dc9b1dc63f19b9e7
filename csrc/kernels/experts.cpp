// A mixture of experts, but for its products: routing, sorting the choices by expert, and the weighted sum.
#include <cmath>

#include "runtime/kernel.h"

namespace jumar {
namespace {

// The indices of the k best scores, best first. They are valid and distinct whatever the scores.
void top_k(const float* scores, Index count, Index k, int32_t* best) {
  for (Index index = 0; index < count; ++index) {
    Index place = std::min(index, k);
    for (; place > 0 && scores[index] > scores[best[place - 1]]; --place) {
      if (place < k) best[place] = best[place - 1];
    }
    if (place < k) best[place] = int32_t(index);
  }
}

// The k best experts of each row, with their softmax weights.
void route(ThreadPool& pool, Index rows, const float* logits, Index stride, Index experts, Index k,
           Index renormalize, float* weights, int32_t* ids) {
  pool.for_rows(rows, experts * k, [&](Index row) {
    const float* scores = logits + row * stride;
    int32_t* best = ids + row * k;
    top_k(scores, experts, k, best);
    const auto weight = [&](Index expert) { return std::exp(scores[expert] - scores[best[0]]); };
    float total = 0;
    for (Index i = 0; i < (renormalize ? k : experts); ++i) total += weight(renormalize ? best[i] : i);
    for (Index i = 0; i < k; ++i) weights[row * k + i] = weight(best[i]) / total;
  });
}
KERNEL(route);

// As RoutingRule in src/jumar/ops/types.py describes. `bias` may be null.
void route_in_groups(ThreadPool& pool, Index rows, const float* logits, Index stride, Index experts, Index k,
                     Index renormalize, double scale, Index sigmoid, Index groups, Index topk_groups,
                     const float* bias, float* weights, int32_t* ids) {
  const Index size = experts / groups, scratch_floats = round_up(2 * (experts + groups), CACHE_LINE);
  const Index counted = std::min<Index>(size, bias ? 2 : 1);
  float* scratch = pool.scratch(pool.size() * scratch_floats);
  pool.for_rows(rows, 16 * experts, [&](Index row, Index thread) {
    const float* own = logits + row * stride;
    float *scores = scratch + thread * scratch_floats, *choice_scores = scores + experts;
    float* group_scores = choice_scores + experts;
    int32_t *ranking = reinterpret_cast<int32_t*>(group_scores + groups), *best = ids + row * k;

    const float peak = largest(own, experts);
    float total = 0;
    for (Index i = 0; i < experts; ++i) {
      total += scores[i] = sigmoid ? 1 / (1 + std::exp(-own[i])) : std::exp(own[i] - peak);
    }
    for (Index i = 0; i < experts; ++i) {
      if (!sigmoid) scores[i] /= total;
      choice_scores[i] = bias ? scores[i] + bias[i] : scores[i];
    }

    for (Index group = 0; group < groups; ++group) {
      int32_t leaders[2];
      top_k(choice_scores + group * size, size, counted, leaders);
      group_scores[group] = 0;
      for (Index i = 0; i < counted; ++i) group_scores[group] += choice_scores[group * size + leaders[i]];
    }
    top_k(group_scores, groups, groups, ranking);
    for (Index i = topk_groups; i < groups; ++i) std::fill_n(choice_scores + ranking[i] * size, size, -INF);

    top_k(choice_scores, experts, k, best);
    float top_k_total = 1e-20f;  // all sigmoids may underflow
    for (Index i = 0; i < k; ++i) top_k_total += scores[best[i]];
    for (Index i = 0; i < k; ++i) {
      weights[row * k + i] = scores[best[i]] / (renormalize ? top_k_total : 1) * float(scale);
    }
  });
}
KERNEL(route_in_groups);

// A counting sort of the choices that fall on this rank's experts, `first` to first + count - 1.
// sources[p] is the row behind sorted place p, and places[choice] its inverse, or -1 if it is not ours.
void sort_choices(ThreadPool&, Index rows, const int32_t* ids, Index k, Index first, Index count,
                  int32_t* starts, int32_t* sources, int32_t* places) {
  const auto is_ours = [&](Index choice) { return ids[choice] >= first && ids[choice] < first + count; };
  std::fill_n(starts, count + 1, 0);
  for (Index choice = 0; choice < rows * k; ++choice) {
    places[choice] = is_ours(choice) ? starts[ids[choice] - first + 1]++ : -1;
  }
  for (Index expert = 0; expert < count; ++expert) starts[expert + 1] += starts[expert];
  for (Index choice = 0; choice < rows * k; ++choice) {
    if (is_ours(choice)) sources[places[choice] += starts[ids[choice] - first]] = int32_t(choice / k);
  }
}
KERNEL(sort_choices);

// For batch invariance, it sums in the order of a row's own choices, which no other row can change.
void combine_choices(ThreadPool& pool, Index rows, const float* results, const int32_t* places,
                     const float* weights, Index k, Index width, float* out) {
  pool.for_rows(rows, k * width, [&](Index row) {
    float* sum = out + row * width;
    std::fill_n(sum, width, 0.0f);
    for (Index choice = row * k; choice < (row + 1) * k; ++choice) {
      if (places[choice] < 0) continue;
      const float* result = results + places[choice] * width;
      const Vec weight = splat(weights[choice]);
      for_vectors(width, [&](Index i, Index n) INLINE_LAMBDA {
        store(sum + i, mul_add(load(result + i, n), weight, load(sum + i, n)), n);
      });
    }
  });
}
KERNEL(combine_choices);

}  // namespace
}  // namespace jumar
