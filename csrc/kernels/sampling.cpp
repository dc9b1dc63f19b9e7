// Sampling tokens and reporting logprobs. Neither sorts the vocabulary.
#include <cmath>

#include "runtime/kernel.h"

namespace jumar {
namespace {

constexpr int32_t NO_TOKEN = -1;  // as in src/jumar/ops/sampling.py

struct Candidate {
  float value;
  int32_t token;
};

bool better(Candidate a, Candidate b) {
  return a.value > b.value || (a.value == b.value && a.token < b.token);
}

// Calls body(token) for each value of at least `floor`, which body may raise.
template <class Body>
INLINE void for_at_least(const float* values, Index count, const float& floor, Body body) {
  for_vectors(count, [&](Index i, Index n) INLINE_LAMBDA {
    if (!any_lane(load(values + i, n, -INF) >= floor)) return;
    for (Index token = i; token < i + n; ++token) {
      if (values[token] >= floor) body(int32_t(token));
    }
  });
}

// Leaves the best k in `best`, the worst of them last. Returns fewer than k only where values are NaN.
Index select_best(const float* values, Index count, Index k, Candidate* best) {
  Index held = 0;
  float floor = -INF;
  const auto cut = [&] {
    held = std::min(held, k);
    floor = best[held - 1].value;
  };
  for_at_least(values, count, floor, [&](int32_t token) {
    best[held++] = {values[token], token};
    if (held < 2 * k + 64) return;
    std::nth_element(best, best + k - 1, best + held, better);
    cut();
  });
  if (held == 0) return 0;
  std::nth_element(best, best + std::min(held, k) - 1, best + held, better);
  cut();
  return held;
}

// The least weight in the smallest set of best tokens whose weights reach top_p of the total.
float nucleus_floor(const float* weights, Index count, float floor, float top_p, Candidate* candidates) {
  double total = 0;
  for_vectors(count, [&](Index i, Index n) INLINE_LAMBDA {
    const Vec weight = load(weights + i, n);
    total += sum_lanes(weight >= floor ? weight : splat(0));
  });
  // All tokens below this together weigh less than what the nucleus leaves out.
  floor = std::max(floor, std::min(1.0f, float((1.0 - top_p) * total / count)));
  Candidate *begin = candidates, *end = candidates;
  for_at_least(weights, count, floor, [&](int32_t token) { *end++ = {weights[token], token}; });
  if (begin == end) return floor;
  for (double missing = top_p * total; end - begin > 1;) {
    Candidate* middle = begin + (end - begin) / 2;
    std::nth_element(begin, middle, end, better);
    double mass = 0;
    for (const Candidate* candidate = begin; candidate < middle; ++candidate) mass += candidate->value;
    if (mass >= missing) {
      end = middle;
    } else {
      missing -= mass;
      begin = middle;
    }
  }
  return begin->value;
}

INLINE Bits hash32(Bits x) {
  x = (x ^ x >> 16) * 0x7feb352d;
  x = (x ^ x >> 15) * 0x846ca68b;
  return x ^ x >> 16;
}

// The Gumbel-max trick, in its exponential form: the argmax of weight / Exp(1), with noise hashed from
// (key, token). Similar distributions thus tend to give the same token, so that sampled drafts are accepted.
int32_t gumbel_max(const float* weights, Index count, float floor, uint64_t key) {
  int32_t winner = 0;
  float best = 0;  // weight / exponential
  for_vectors(count, [&](Index i, Index n) INLINE_LAMBDA {
    const Vec weight = load(weights + i, n);
    const Bits noise =
        hash32(hash32(lane_numbers() + uint32_t(i) + uint32_t(key)) ^ uint32_t(key >> 32)) >> 1;
    // The exponential -log(1 - u) is at least u, which rules out nearly every token without a logarithm.
    const Vec uniform = __builtin_convertvector((Ints)noise, Vec) * 0x1p-31f;
    const Ints contender = (weight >= floor) & (weight > uniform * best);
    if (!any_lane(contender)) return;
    for (int lane = 0; lane < n; ++lane) {
      const float ratio = contender[lane] ? weight[lane] / -std::log1p((noise[lane] + 0.5) * -0x1p-31) : 0;
      if (ratio <= best) continue;
      best = ratio;
      winner = int32_t(i + lane);
    }
  });
  return winner;
}

// The largest logit, where NaN counts as infinity.
float peak_of(const float* logits, Index count) {
  Vec best = splat(-INF);
  for_vectors(count, [&](Index i, Index n) INLINE_LAMBDA {
    const Vec values = load(logits + i, n, -INF);
    best = max(values == values ? values : splat(INF), best);
  });
  float lanes[LANES];
  store(lanes, best);
  return *std::max_element(lanes, lanes + LANES);
}

// Tokens that tie at a cut are all kept. A row with NaN, +inf or nothing but -inf gives NO_TOKEN.
void sample(ThreadPool& pool, Index rows, const float* logits, Index stride, Index vocab_size,
            const float* temperatures, const int32_t* top_ks, const float* top_ps, const float* min_ps,
            const uint64_t* keys, int32_t* out) {
  const Index thread_floats = round_up(3 * vocab_size, CACHE_LINE);
  float* scratch = pool.scratch(pool.size() * thread_floats);
  pool.parallel_for(rows, [&](Index row, Index thread) {
    if (temperatures[row] < 0) return void(out[row] = 0);  // not wanted
    const float* scores = logits + row * stride;
    const float peak = peak_of(scores, vocab_size);
    if (!std::isfinite(peak)) return void(out[row] = NO_TOKEN);
    if (temperatures[row] == 0) {
      out[row] = int32_t(std::find(scores, scores + vocab_size, peak) - scores);
      return;
    }
    float* weights = scratch + thread * thread_floats;  // probabilities, scaled so that the largest is 1
    Candidate* candidates = reinterpret_cast<Candidate*>(weights + vocab_size);
    const float inverse_temperature = 1 / temperatures[row];
    for_vectors(vocab_size, [&](Index i, Index n) INLINE_LAMBDA {
      store(weights + i, exp((load(scores + i, n) - peak) * inverse_temperature), n);
    });
    float floor = min_ps[row];
    if (top_ks[row] > 0 && top_ks[row] < vocab_size) {
      const Index held = select_best(scores, vocab_size, top_ks[row], candidates);
      if (held) floor = std::max(floor, weights[candidates[held - 1].token]);
    }
    if (top_ps[row] < 1) floor = nucleus_floor(weights, vocab_size, floor, top_ps[row], candidates);
    out[row] = gumbel_max(weights, vocab_size, floor, keys[row]);
  });
}
KERNEL(sample);

// In place. Token t of a row stays if bit t % 32 of its word t / 32 is set.
void mask_logits(ThreadPool& pool, Index rows, float* logits, Index stride, Index vocab_size,
                 const int32_t* allowed) {
  pool.for_rows(rows, vocab_size, [&](Index row) {
    float* scores = logits + row * stride;
    const int32_t* words = allowed + row * ((vocab_size + 31) / 32);
    for_vectors(vocab_size, [&](Index i, Index n) INLINE_LAMBDA {
      const Bits bits = (Bits{} + (uint32_t(words[i / 32]) >> i % 32)) >> lane_numbers();
      store(scores + i, (bits & 1) != 0 ? load(scores + i, n) : splat(-INF), n);
    });
  });
}
KERNEL(mask_logits);

// The logprob and rank of one given token a row, and the k best tokens with theirs.
void score(ThreadPool& pool, Index rows, const float* logits, Index stride, Index vocab_size,
           const int32_t* tokens, Index k, float* logprobs, int32_t* ranks, int32_t* top_tokens,
           float* top_logprobs) {
  const Index thread_floats = round_up(2 * vocab_size, CACHE_LINE);
  float* scratch = pool.scratch(pool.size() * thread_floats);
  pool.parallel_for(rows, [&](Index row, Index thread) {
    const float* scores = logits + row * stride;
    const float peak = largest(scores, vocab_size);
    const float own = scores[std::clamp<Index>(tokens[row], 0, vocab_size - 1)];
    double total = 0;
    Bits ahead{};
    for_vectors(vocab_size, [&](Index i, Index n) INLINE_LAMBDA {
      const Vec values = load(scores + i, n, -INF);
      total += sum_lanes(exp(values - peak));
      ahead += (Bits)(values > own) & 1;
    });
    const float log_total = std::log(total);
    logprobs[row] = own - peak - log_total;
    ranks[row] = 1;
    for (int lane = 0; lane < LANES; ++lane) ranks[row] += ahead[lane];
    Candidate* best = reinterpret_cast<Candidate*>(scratch + thread * thread_floats);
    const Index held = k ? select_best(scores, vocab_size, k, best) : 0;
    std::sort(best, best + held, better);
    for (Index i = 0; i < k; ++i) {
      top_tokens[row * k + i] = i < held ? best[i].token : 0;
      top_logprobs[row * k + i] = i < held ? best[i].value - peak - log_total : NAN;
    }
  });
}
KERNEL(score);

}  // namespace
}  // namespace jumar
