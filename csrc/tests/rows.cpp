// Kernels that treat each row by itself: norms, copies, routing, sampling and collectives.
#include <algorithm>
#include <numeric>
#include <thread>

#include "harness.h"

namespace {

constexpr Index ROWS = 5;

// The indices of a row, best value first.
Ints ranking(const float* values, Index count) {
  Ints order(count);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return values[a] > values[b]; });
  return order;
}

void check_norms(const Kernels& kernels, Index width) {
  const Floats x = random_floats(ROWS * width), residual = random_floats(ROWS * width);
  const Floats weight = random_floats(width), bias = random_floats(width);
  const double eps = 0x1p-10;
  Floats out(ROWS * width, NAN), sums = out, alone(width);
  kernels.run("add_rms_norm", ROWS, {x, width, residual, width, weight, bias, eps, width, out, sums});
  for (Index row = 0; row < ROWS; ++row) {
    const Index start = row * width;
    double squares = 0;
    for (Index i = start; i < start + width; ++i) {
      expect_near(sums[i], x[i] + residual[i], 0);
      squares += double(sums[i]) * sums[i];
    }
    for (Index i = 0; i < width; ++i) {
      const double scaled = sums[start + i] / std::sqrt(squares / width + eps) * weight[i];
      expect_near(out[start + i], scaled + bias[i],
                  (width + 8) * ROUNDING * (std::abs(scaled) + std::abs(bias[i])));
    }
    kernels.run("rms_norm", 1, {&sums[start], width, weight, bias, eps, width, alone});
    expect_same_bits(alone.data(), &out[start], width);
  }
}

void check_encoder_rows(const Kernels& kernels, Index width) {
  const Floats x = random_floats(ROWS * width), residual = random_floats(ROWS * width);
  const Floats weight = random_floats(width), bias = random_floats(width), shares = random_floats(ROWS);
  const Ints index{1, 0, 1, 1, 0};
  Floats out(ROWS * width, NAN), totals(2 * width), activated = x;
  std::vector<double> sums(2 * width);
  kernels.run("layer_norm", ROWS, {x, width, residual, width, weight, bias, 0.5, width, out});
  kernels.run("gelu_in_place", ROWS, {activated, width, 0, width});
  kernels.run("add_rows", ROWS, {totals, 2, index, x, width, shares, width});
  for (Index row = 0; row < ROWS; ++row) {
    const Index start = row * width;
    double mean = 0, variance = 0;
    for (Index i = start; i < start + width; ++i) mean += double(x[i] + residual[i]) / width;
    for (Index i = start; i < start + width; ++i) variance += std::pow(x[i] + residual[i] - mean, 2) / width;
    for (Index i = start; i < start + width; ++i) {
      const double scaled = (x[i] + residual[i] - mean) / std::sqrt(variance + 0.5) * weight[i - start];
      // Inputs are at most 1, so the mean is at most 2, and the norm's factor less than that.
      expect_near(out[i], scaled + bias[i - start], (width + 8) * ROUNDING * (4 + std::abs(scaled)));
      expect_near(activated[i], x[i] * std::erfc(-x[i] / std::sqrt(2.0)) / 2, 10 * ROUNDING * std::abs(x[i]));
      sums[index[row] * width + i - start] += double(shares[row]) * x[i];
    }
  }
  for (Index i = 0; i < 2 * width; ++i) expect_near(totals[i], sums[i], 2 * ROWS * ROUNDING);
}

void check_elementwise(const Kernels& kernels, Index width) {
  const Floats x = random_floats(ROWS * 2 * width, 20);
  const auto at = [&](Index row, Index i) { return x[row * 2 * width + i % width]; };
  Floats out(ROWS * width, NAN);

  kernels.run("silu_mul", ROWS, {x, 2 * width, width, out});
  for (Index i = 0; i < ROWS * width; ++i) {
    const double gate = at(i / width, i), value = x[(i / width * 2 + 1) * width + i % width];
    const double expected = gate / (1 + std::exp(-gate)) * value;
    // Up to four roundings in the exponential, and three operations after it.
    expect_near(out[i], expected, 7 * ROUNDING * std::abs(expected));
  }

  // The exact GELU, the one with tanh, and the clamped SwiGLU on interleaved rows.
  for (Index function : {0, 1, 2}) {
    const Index interleaved = function == 2;
    kernels.run("act_mul", ROWS, {x, 2 * width, function, 1.5, 7.0, interleaved, width, out});
    for (Index i = 0; i < ROWS * width; ++i) {
      const Index first = interleaved ? 2 * i : i / width * 2 * width + i % width;
      const double gate = interleaved ? std::min(x[first], 7.0f) : x[first];
      const double value = interleaved ? std::clamp(x[first + 1], -7.0f, 7.0f) + 1.0 : x[first + width];
      const double shares[] = {std::erfc(-gate / std::sqrt(2.0)) / 2,
                               (1 + std::tanh(0.7978845608 * (gate + 0.044715 * gate * gate * gate))) / 2,
                               1 / (1 + std::exp(-1.5 * gate))};
      expect_near(out[i], gate * shares[function] * value, 10 * ROUNDING * std::abs(gate * value));
    }
  }

  Floats capped = x;
  kernels.run("soft_cap", ROWS, {capped, 2 * width, 8.0, 2 * width});
  for (Index i = 0; i < ROWS * 2 * width; ++i)
    expect_near(capped[i], 8 * std::tanh(x[i] / 8.0), 10 * ROUNDING * std::abs(capped[i]));

  kernels.run("scale", ROWS, {x, 2 * width, 3.0, width, out});
  for (Index i = 0; i < ROWS * width; ++i) expect_near(out[i], at(i / width, i) * 3, 0);

  const Ints index = random_ints(ROWS, 0, ROWS - 1), chosen{1, 0, 0, 1, 0};
  kernels.run("take_rows", ROWS, {x, 2 * width, ROWS, index, width, out});
  kernels.run("replace_rows", ROWS, {out, width, chosen, x, 2 * width, width});
  for (Index i = 0; i < ROWS * width; ++i) {
    expect_near(out[i], at(chosen[i / width] ? i / width : index[i / width], i), 0);
  }

  const Ints places{3, 0};
  const Floats before = out;
  kernels.run("put_rows", 2, {out, width, ROWS, places, x, 2 * width, width});
  for (Index i = 0; i < ROWS * width; ++i)
    expect_near(out[i], i / width == 3 ? at(0, i) : i / width == 0 ? at(1, i) : before[i], 0);
}

void check_mask(const Kernels& kernels, Index vocab_size) {
  const Index words = ceil_div(vocab_size, 32);
  const Floats before = random_floats(ROWS * vocab_size);
  Ints allowed = random_ints(ROWS * words, 0, 0xffff);
  for (int32_t& word : allowed) word = int32_t(uint32_t(word) * 2654435761u);  // spread over all 32 bits
  Floats logits = before;
  kernels.run("mask_logits", ROWS, {logits, vocab_size, vocab_size, allowed});
  for (Index i = 0; i < ROWS * vocab_size; ++i) {
    const Index row = i / vocab_size, token = i % vocab_size;
    const bool kept = uint32_t(allowed[row * words + token / 32]) >> token % 32 & 1;
    expect(logits[i] == (kept ? before[i] : -INFINITY), "a mask keeps just the allowed tokens");
  }
}

// The table's row 1 has marks and its row 2 biases. Each row of logits has one more recent token.
void check_penalties(const Kernels& kernels, Index vocab_size) {
  const Floats before = random_floats(ROWS * vocab_size), biases = random_floats(vocab_size);
  const Ints marks = random_ints(vocab_size, 0, 11), recent = random_ints(ROWS, 0, vocab_size);
  Floats table(3 * vocab_size), logits = before;
  Ints tokens(vocab_size);
  for (Index i = 0; i < vocab_size; ++i) tokens[i] = i;
  const Floats amounts(marks.begin(), marks.end());
  kernels.run("add_at", vocab_size, {table, 3, vocab_size, Ints(vocab_size, 1), tokens, amounts});
  kernels.run("add_at", vocab_size, {table, 3, vocab_size, Ints(vocab_size, 2), tokens, biases});
  const Ints bias_rows{2, 0, 2, 0, 2}, bans{0, 1, 1, 0, 0}, counts{0, 1, 2, 3, 4};
  const std::vector<double> repetition(ROWS, 1.5), presence(ROWS, 0.3), frequency(ROWS, 0.1);
  kernels.run("penalize", ROWS,
              {logits, vocab_size, vocab_size, table, Ints(ROWS, 1), bias_rows, bans, repetition, presence,
               frequency, recent, Ints(ROWS, 0), counts});
  for (Index i = 0; i < ROWS * vocab_size; ++i) {
    const Index row = i / vocab_size, token = i % vocab_size;
    const Index uses = marks[token] / 4 + std::count(recent.begin(), recent.begin() + row, token);
    float value = before[i] + (bias_rows[row] ? biases[token] : 0);
    if (uses || marks[token] & 1) value = value > 0 ? value / 1.5f : value * 1.5f;
    if (uses) value -= float(0.3 + 0.1 * uses);
    expect(logits[i] == (bans[row] && marks[token] & 2 ? -INFINITY : value), "a penalty is wrong");
  }
}

void check_angles(const Kernels& kernels, Index pairs) {
  const Ints positions = random_ints(2 * ROWS, 0, 9999), axes = random_ints(pairs, 0, 1);
  const Floats frequencies = random_floats(pairs);
  Floats out(ROWS * 2 * pairs, NAN);
  kernels.run("rotary_angles", ROWS, {positions, ROWS, frequencies, axes, 1.0, pairs, out});
  for (Index row = 0; row < ROWS; ++row) {
    for (Index i = 0; i < pairs; ++i) {
      const double angle = positions[axes[i] * ROWS + row] * frequencies[i];
      expect_near(out[row * 2 * pairs + i], std::cos(angle), 2 * ROUNDING);
      expect_near(out[(row * 2 + 1) * pairs + i], std::sin(angle), 2 * ROUNDING);
    }
  }
}

// This rank holds experts 2 to 5 of 8.
void check_experts(const Kernels& kernels, Index width) {
  const Index experts = 8, k = 3, first = 2, held = 4;
  const Floats logits = random_floats(ROWS * experts), results = random_floats(ROWS * k * width);
  Floats weights(ROWS * k), out(ROWS * width, NAN);
  Ints ids(ROWS * k), starts(held + 1), sources(ROWS * k), places(ROWS * k);
  kernels.run("route", ROWS, {logits, experts, experts, k, 0, weights, ids});
  const Floats scales = random_floats(experts);
  Floats scaled(ROWS * k, NAN);
  kernels.run("scale_routing", ROWS, {weights, ids, k, scales, scaled});
  for (Index i = 0; i < ROWS * k; ++i) expect_near(scaled[i], weights[i] * scales[ids[i]], 0);
  kernels.run("sort_choices", ROWS, {ids, k, first, held, starts, sources, places});
  kernels.run("combine_choices", ROWS, {results, places, weights, k, width, out});
  for (Index row = 0; row < ROWS; ++row) {
    const float* scores = &logits[row * experts];
    double total = 0;
    for (Index i = 0; i < experts; ++i) total += std::exp(double(scores[i]));
    std::vector<double> sums(width);
    for (Index choice = row * k; choice < (row + 1) * k; ++choice) {
      const Index own = ids[choice] - first, place = places[choice];
      expect(ids[choice] == ranking(scores, experts)[choice % k], "a wrong expert is chosen");
      // Four roundings in each of the two exponentials with its subtraction, then the sum and the division.
      expect_near(weights[choice], std::exp(double(scores[ids[choice]])) / total, (8 + experts) * ROUNDING);
      expect((own >= 0 && own < held) == (place >= 0), "a choice is on the wrong rank");
      if (place < 0) continue;
      expect(place >= starts[own] && place < starts[own + 1] && sources[place] == row,
             "a choice is misplaced");
      for (Index i = 0; i < width; ++i) sums[i] += double(weights[choice]) * results[place * width + i];
    }
    for (Index i = 0; i < width; ++i) expect_near(out[row * width + i], sums[i], (k + 1) * ROUNDING);
  }
}

void check_pairs(const Kernels& kernels, Index width) {
  const Floats x = random_floats(ROWS * width), y = random_floats(ROWS * (width + 1));
  Floats sums(ROWS * width, NAN), joined(ROWS * (2 * width + 1), NAN);
  kernels.run("add", ROWS, {x, width, y, width + 1, width, sums});
  for (Index i = 0; i < ROWS * width; ++i) expect_near(sums[i], x[i] + y[i + i / width], 0);
  kernels.run("join", ROWS, {x, width, width, y, width + 1, width + 1, joined});
  for (Index row = 0; row < ROWS; ++row) {
    expect_same_bits(&joined[row * (2 * width + 1)], &x[row * width], width);
    expect_same_bits(&joined[row * (2 * width + 1) + width], &y[row * (width + 1)], width + 1);
  }
}

// Sigmoids with a bias and renormalized, or a plain softmax.
void check_routing_in_groups(const Kernels& kernels, bool sigmoid) {
  constexpr Index GROUPS = 5, SIZE = 7, EXPERTS = GROUPS * SIZE, KEPT = 2, K = 6;
  const Floats logits = random_floats(ROWS * EXPERTS), bias = random_floats(EXPERTS);
  Floats weights(ROWS * K, NAN);
  Ints ids(ROWS * K);
  kernels.run("route_in_groups", ROWS,
              {logits, EXPERTS, EXPERTS, K, Index(sigmoid), 2.5, Index(sigmoid), GROUPS, KEPT,
               sigmoid ? bias.data() : nullptr, weights, ids});
  for (Index row = 0; row < ROWS; ++row) {
    std::vector<double> scores(EXPERTS);
    Floats choice_scores(EXPERTS), group_scores(GROUPS);
    for (Index i = 0; i < EXPERTS; ++i) {
      const double odds = std::exp(double(logits[row * EXPERTS + i]));
      scores[i] = sigmoid ? odds / (1 + odds) : odds;
      choice_scores[i] = scores[i] + sigmoid * bias[i];
    }
    for (Index group = 0; group < GROUPS; ++group) {
      const float* own = &choice_scores[group * SIZE];
      group_scores[group] = own[ranking(own, SIZE)[0]] + sigmoid * own[ranking(own, SIZE)[1]];
    }
    const Ints groups = ranking(group_scores.data(), GROUPS);
    for (Index i = KEPT; i < GROUPS; ++i) std::fill_n(&choice_scores[groups[i] * SIZE], SIZE, -INFINITY);
    const Ints best = ranking(choice_scores.data(), EXPERTS);
    double total = 0;
    for (Index i = 0; i < (sigmoid ? K : EXPERTS); ++i) total += scores[best[i]];
    for (Index i = 0; i < K; ++i) {
      expect(ids[row * K + i] == best[i], "a wrong expert is chosen");
      expect_near(weights[row * K + i], 2.5 * scores[best[i]] / total, 2.5 * (8 + EXPERTS) * ROUNDING);
    }
  }
}

// The sampling that src/jumar/ops/sampling.py defines.
int32_t expected_token(const float* logits, Index count, double temperature, Index top_k, double top_p,
                       double min_p, uint64_t key) {
  const auto scramble = [](uint32_t x) {
    x = (x ^ x >> 16) * 0x7feb352d;
    x = (x ^ x >> 15) * 0x846ca68b;
    return x ^ x >> 16;
  };
  Ints order = ranking(logits, count);
  if (temperature == 0) return order[0];
  const auto weight = [&](int32_t token) {
    return std::exp((logits[token] - logits[order[0]]) / temperature);
  };
  if (top_k > 0 && top_k < count) order.resize(top_k);
  while (weight(order.back()) < min_p) order.pop_back();
  double total = 0, mass = 0, best = 0;
  for (int32_t token : order) total += weight(token);
  int32_t winner = 0;
  for (int32_t token : order) {
    const uint32_t noise = scramble(scramble(token + uint32_t(key)) ^ uint32_t(key >> 32)) >> 1;
    const double speed = weight(token) / -std::log1p((noise + 0.5) * -0x1p-31);
    if (speed > best) best = speed, winner = token;
    if ((mass += weight(token)) >= top_p * total) break;
  }
  return winner;
}

void check_sampling(const Kernels& kernels, Index vocab_size) {
  const Floats logits = random_floats(ROWS * vocab_size, 4);
  const Floats temperatures{0, 1, 2, 0.5, 1}, top_ps{1, 1, 1, 0.75, 1}, min_ps{0, 0, 0, 0, 0.25};
  const Ints top_ks{0, 0, 4, 0, 0}, key_words = random_ints(2 * ROWS, 0, 1 << 30);
  std::vector<uint64_t> keys(ROWS);
  std::memcpy(keys.data(), key_words.data(), ROWS * sizeof keys[0]);
  const Index k = std::min<Index>(3, vocab_size);
  Ints tokens(ROWS), ranks(ROWS), top_tokens(ROWS * k);
  Floats logprobs(ROWS), top_logprobs(ROWS * k);
  kernels.run("sample", ROWS,
              {logits, vocab_size, vocab_size, temperatures, top_ks, top_ps, min_ps, keys, tokens});
  kernels.run("score", ROWS,
              {logits, vocab_size, vocab_size, tokens, k, logprobs, ranks, top_tokens, top_logprobs});
  for (Index row = 0; row < ROWS; ++row) {
    const float* scores = &logits[row * vocab_size];
    const Ints order = ranking(scores, vocab_size);
    expect(tokens[row] == expected_token(scores, vocab_size, temperatures[row], top_ks[row], top_ps[row],
                                         min_ps[row], keys[row]),
           "a wrong token is sampled");
    expect(order.at(ranks[row] - 1) == tokens[row], "a rank is wrong");
    double total = 0;
    for (Index i = 0; i < vocab_size; ++i) total += std::exp(double(scores[i]));
    // Four operations with results below 16, an exponential, and a sum over at most 16 lanes.
    const double bound = (4 * 16 + 4 + 16) * ROUNDING;
    expect_near(logprobs[row], scores[tokens[row]] - std::log(total), bound);
    for (Index i = 0; i < k; ++i) {
      expect(top_tokens[row * k + i] == order[i], "a top token is wrong");
      expect_near(top_logprobs[row * k + i], scores[order[i]] - std::log(total), bound);
    }
  }
}

// Each rank is a thread. A buffer holds two rows, so that a collective takes several rounds.
void check_collectives(Index width) {
  constexpr Index RANKS = 3;
  constexpr double TIMEOUT = 60;
  struct alignas(128) Line {
    char bytes[128];
  };
  const Index buffer = 2 * width, size = ROWS * width;
  std::vector<Line> memory(RANKS + ceil_div(2 * RANKS * buffer * sizeof(float), sizeof(Line)));
  const Floats x = random_floats(RANKS * size);
  const auto run_rank = [&](Index rank) {
    const Kernels kernels(1);
    const float* own = &x[rank * size];
    Floats sums(size), all(RANKS * size);
    kernels.run("all_reduce", ROWS, {memory, buffer, rank, RANKS, TIMEOUT, own, width, width, sums});
    for (Index i = 0; i < size; ++i) expect_near(sums[i], x[i] + x[size + i] + x[2 * size + i], 0);
    kernels.run("all_gather", ROWS,
                {memory, buffer, rank, RANKS, TIMEOUT, own, width, width, all, RANKS * width});
    for (Index i = 0; i < RANKS * size; ++i) {
      expect_near(all[(i % size / width * RANKS + i / size) * width + i % width], x[i], 0);
    }
  };
  std::vector<std::thread> ranks;
  for (Index rank = 0; rank < RANKS; ++rank) ranks.emplace_back(run_rank, rank);
  for (std::thread& rank : ranks) rank.join();
}

}  // namespace

void check_rows(const Kernels& kernels) {
  // Around a whole vector, and enough to be shared among threads.
  const Index lanes = kernels.panel / 2;
  for (Index width : {Index(1), lanes - 1, lanes, lanes + 1, Index(2051)}) {
    check_norms(kernels, width);
    check_encoder_rows(kernels, width);
    check_elementwise(kernels, width);
    check_angles(kernels, width);
    check_mask(kernels, width);
    check_penalties(kernels, width);
    check_experts(kernels, width);
    check_sampling(kernels, width);
    check_collectives(width);
    check_pairs(kernels, width);
  }
  for (bool sigmoid : {false, true}) check_routing_in_groups(kernels, sigmoid);
}
