// Biases and penalties, from a table with a column for each token. See src/jumar/ops/types.py.
#include "runtime/kernel.h"

namespace jumar {
namespace {

constexpr int32_t IN_PROMPT = 1, STOP = 2, GENERATED = 4;
constexpr float HUGE_LOGIT = 1e30f;

using Doubles = double __attribute__((vector_size(sizeof(double) * LANES)));

void add_at(ThreadPool&, Index count, float* table, Index height, Index width, const int32_t* rows,
            const int32_t* columns, const float* amounts) {
  for (Index i = 0; i < count; ++i) {
    if (rows[i] < 0 || rows[i] >= height || columns[i] < 0 || columns[i] >= width) {
      throw Failure("add_at was given a place outside its table.");
    }
    table[rows[i] * width + columns[i]] += amounts[i];
  }
}
KERNEL(add_at);

// In place. Logits that nothing applies to are not even read, and in a large vocabulary that is most of them.
void penalize(ThreadPool& pool, Index rows, float* logits, Index stride, Index vocab_size, const float* table,
              const int32_t* mark_rows, const int32_t* bias_rows, const int32_t* bans_stops,
              const double* repetitions, const double* presences, const double* frequencies,
              const int32_t* tokens, const int32_t* recent_starts, const int32_t* recent_counts) {
  pool.for_rows(rows, vocab_size, [&](Index row) {
    float* scores = logits + row * stride;
    const float *own_marks = table + mark_rows[row] * vocab_size,
                *biases = table + bias_rows[row] * vocab_size;
    const int32_t *recent = tokens + recent_starts[row], *recent_end = recent + recent_counts[row];
    const int32_t banned = bans_stops[row] ? STOP : 0;
    const bool biased = bias_rows[row];
    const float repetition = repetitions[row];
    const double presence = presences[row], frequency = frequencies[row];
    const Ints lanes = (Ints)lane_numbers();
    for_vectors(vocab_size, [&](Index i, Index n) INLINE_LAMBDA {
      Ints marks = __builtin_convertvector(load(own_marks + i, n), Ints);
      for (const int32_t* token = recent; token < recent_end; ++token) {
        marks += (lanes + int32_t(i) == *token) & GENERATED;
      }
      const Vec bias = biased ? load(biases + i, n) : splat(0);
      if (!any_lane(marks | (Ints)bias)) return;
      Vec value = load(scores + i, n) + bias;
      if (repetition != 1) {
        Vec scaled = value > 0 ? value / repetition : value * repetition;
        scaled = scaled < HUGE_LOGIT ? max(scaled, splat(-HUGE_LOGIT)) : splat(HUGE_LOGIT);
        value = ((marks & (IN_PROMPT | -GENERATED)) != 0) & (value > -INF) ? scaled : value;
      }
      if (presence != 0 || frequency != 0) {
        const Doubles amount = presence + frequency * __builtin_convertvector(marks / GENERATED, Doubles);
        value = marks >= GENERATED ? value - __builtin_convertvector(amount, Vec) : value;
      }
      store(scores + i, (marks & banned) != 0 ? splat(-INF) : value, n);
    });
  });
}
KERNEL(penalize);

}  // namespace
}  // namespace jumar
