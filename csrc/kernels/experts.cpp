// Around a mixture's products: choosing experts, sorting the choices by expert, and summing the results.
#include <cmath>

#include "runtime/kernel.h"

namespace jumar {
namespace {

// The k best experts of each row, best first, with their softmax weights. The ids are valid whatever the
// logits.
void route(Team& team, Index rows, const float* logits, Index stride, Index experts, Index k,
           Index renormalize, float* weights, int32_t* ids) {
  team.for_rows(rows, experts * k, [&](Index row) {
    const float* scores = logits + row * stride;
    int32_t* best = ids + row * k;
    for (Index expert = 0; expert < experts; ++expert) {
      Index place = std::min(expert, k);
      for (; place > 0 && scores[expert] > scores[best[place - 1]]; --place) {
        if (place < k) best[place] = best[place - 1];
      }
      if (place < k) best[place] = int32_t(expert);
    }
    const auto weight = [&](Index expert) { return std::exp(scores[expert] - scores[best[0]]); };
    float total = 0;
    for (Index i = 0; i < (renormalize ? k : experts); ++i) total += weight(renormalize ? best[i] : i);
    for (Index i = 0; i < k; ++i) weights[row * k + i] = weight(best[i]) / total;
  });
}
KERNEL(route);

// A counting sort of the choices that fall on this rank's experts, `first` to first + count - 1.
// sources[p] is the row behind sorted place p, and places[choice] its inverse, or -1 for another rank's
// expert.
void sort_choices(Team&, Index rows, const int32_t* ids, Index k, Index first, Index count, int32_t* starts,
                  int32_t* sources, int32_t* places) {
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

// Sums in the order of a row's own choices, which no other row can change.
void combine_choices(Team& team, Index rows, const float* results, const int32_t* places,
                     const float* weights, Index k, Index width, float* out) {
  team.for_rows(rows, k * width, [&](Index row) {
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
