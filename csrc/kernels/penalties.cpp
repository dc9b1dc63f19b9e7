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

// In place. Without a bias only marked logits are read, which in a large vocabulary are few.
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
    const auto marks_at = [&](Index i, Index n) INLINE_LAMBDA {
      Ints marks = __builtin_convertvector(load(own_marks + i, n), Ints);
      for (const int32_t* token = recent; token < recent_end; ++token) {
        marks += (lanes + int32_t(i) == *token) & GENERATED;
      }
      return marks;
    };
    const auto edit = [&](Index i, Index n) INLINE_LAMBDA {
      const Ints marks = marks_at(i, n);
      Vec value = load(scores + i, n) + (biased ? load(biases + i, n) : splat(0));
      const Ints finite = (value > -INF) & (value < INF);
      if (repetition != 1) {
        Vec scaled = value > 0 ? value / repetition : value * repetition;
        scaled = scaled < HUGE_LOGIT ? max(scaled, splat(-HUGE_LOGIT)) : splat(HUGE_LOGIT);
        value = ((marks & (IN_PROMPT | -GENERATED)) != 0) & finite ? scaled : value;
      }
      if (presence != 0 || frequency != 0) {
        const Doubles amount = presence + frequency * __builtin_convertvector(marks / GENERATED, Doubles);
        value = marks >= GENERATED ? value - __builtin_convertvector(amount, Vec) : value;
      }
      store(scores + i, ((marks & banned) != 0) & finite ? splat(-INF) : value, n);
    };
    if (biased) return for_vectors(vocab_size, edit);
    // The marked vectors are listed first, as a branch on each would often be mispredicted.
    constexpr Index BLOCK = 256 * LANES;
    for (Index first = 0; first < vocab_size; first += BLOCK) {
      Index marked[BLOCK / LANES], count = 0;
      for_vectors(std::min(BLOCK, vocab_size - first), [&](Index i, Index n) INLINE_LAMBDA {
        marked[count] = first + i;
        count += any_lane(marks_at(first + i, n));
      });
      for (Index j = 0; j < count; ++j) edit(marked[j], std::min<Index>(LANES, vocab_size - marked[j]));
    }
  });
}
KERNEL(penalize);

}  // namespace
}  // namespace jumar
