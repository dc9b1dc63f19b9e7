// The causal convolution, the gated delta rule, and the small operators around them.
// src/jumar/ops/recurrent.py defines the first two. They go token by token, so a result cannot depend on
// where a step begins or ends.
#include "kernels/norm.h"
#include "runtime/kernel.h"
#include "simd/streaming.h"

namespace jumar {
namespace {

INLINE Vec silu(Vec x) { return x / (1.0f + exp(-x)); }

// out = x * y, or x * sigmoid(y). Each row of y has `width` values, or one.
void mul(ThreadPool& pool, Index rows, const float* x, Index x_stride, const float* y, Index y_stride,
         Index y_width, Index sigmoid, Index width, float* out) {
  pool.for_rows(rows, 2 * width, [&](Index row) {
    for_vectors(width, [&](Index i, Index n) INLINE_LAMBDA {
      const Vec value = load(x + row * x_stride + i, n);
      const Vec factor = y_width == 1 ? splat(y[row * y_stride]) : load(y + row * y_stride + i, n);
      store(out + row * width + i, sigmoid ? value / (1.0f + exp(-factor)) : value * factor, n);
    });
  });
}
KERNEL(mul);

void take_columns(ThreadPool& pool, Index rows, const float* x, Index x_stride, Index x_width,
                  const int32_t* index, Index width, float* out) {
  if (std::any_of(index, index + width, [&](int32_t column) { return column < 0 || column >= x_width; })) {
    throw Failure("take_columns was given a column that does not exist.");
  }
  pool.for_rows(rows, width, [&](Index row) {
    for (Index i = 0; i < width; ++i) out[row * width + i] = x[row * x_stride + index[i]];
  });
}
KERNEL(take_columns);

// Returns the number of sequences, without the padding at their end.
Index check_slots(Index rows, const int32_t* starts, Index sequences, const int32_t* reads,
                  const int32_t* writes, Index slots) {
  while (sequences > 0 && starts[sequences - 1] == starts[sequences]) --sequences;
  const auto missing = [&](int32_t slot) { return slot >= slots; };
  if (starts[sequences] > rows || std::any_of(reads, reads + sequences, missing) ||
      std::any_of(writes, writes + starts[sequences], missing)) {
    throw Failure("A batch names a row or a state slot that does not exist.");
  }
  return sequences;
}

// weight is [taps, channels], and a slot of the state [taps - 1, channels].
void causal_conv(ThreadPool& pool, Index rows, const float* x, Index x_stride, const int32_t* starts,
                 Index sequences, const int32_t* reads, const int32_t* writes, float* state, Index slots,
                 const float* weight, const float* bias, Index activates, Index taps, Index channels,
                 float* out) {
  constexpr Index SPAN = 1024;  // channels, whose sums stay in L1 from tap to tap
  static constexpr float ZEROS[SPAN] = {};
  sequences = check_slots(rows, starts, sequences, reads, writes, slots);
  const Index live = starts[sequences], kept = taps - 1, spans = ceil_div(channels, SPAN);
  std::fill(out + live * channels, out + rows * channels, 0.0f);
  pool.for_rows(live * spans, taps * std::min(SPAN, channels), [&](Index task) {
    const Index row = task / spans, first = task % spans * SPAN, width = std::min(SPAN, channels - first);
    const Index sequence = std::upper_bound(starts, starts + sequences, row) - starts - 1;
    float* const sums = out + row * channels + first;
    for (Index tap = 0; tap < taps; ++tap) {
      const Index place = row - starts[sequence] + tap;  // among the stored inputs, followed by the rows
      const float* inputs = place >= kept ? x + (row - kept + tap) * x_stride + first
                            : reads[sequence] < 0
                                ? ZEROS
                                : state + (reads[sequence] * kept + place) * channels + first;
      const float *weights = weight + tap * channels + first, *before = tap    ? sums
                                                                        : bias ? bias + first
                                                                               : ZEROS;
      const bool last = activates && tap == kept;
      for_vectors(width, [&](Index i, Index n) INLINE_LAMBDA {
        const Vec sum = mul_add(load(inputs + i, n), load(weights + i, n), load(before + i, n));
        store(sums + i, last ? silu(sum) : sum, n);
      });
      if (tap && writes[row] >= 0) {
        std::copy_n(inputs, width, state + (writes[row] * kept + tap - 1) * channels + first);
      }
    }
  });
}
KERNEL(causal_conv);

// The columns of a head's matrix S never meet. So it is stored as panels [key_dim, COLUMNS], of which the
// last may be narrower, and a panel stays in L1 for all of a sequence's tokens.
constexpr int COLUMNS = 32, VECTORS = COLUMNS / LANES;

struct Gates {
  float decay, beta;
};

// One token, for one panel.
struct Token {
  const float* key;  // key_dim values, then as many of the query, then their dot product
  const float* value;
  Gates gates;
  float* out;
};

// The first pass reads the old S alone. It gives the token's result, and the delta by which S then changes.
INLINE void recall(const float* panel, Index key_dim, Index width, const Token& token, Vec* delta) {
  Vec by_key[VECTORS] = {}, by_query[VECTORS] = {};
  __builtin_prefetch(token.value);
  __builtin_prefetch(token.value + width - 1);
  for (Index i = 0; i < key_dim; ++i) {
    const Vec key = splat(token.key[i]), query = splat(token.key[key_dim + i]);
    UNROLL for (int v = 0; v < VECTORS; ++v) {
      const Vec entries = load(panel + i * width + v * LANES, width - v * LANES);
      by_key[v] = mul_add(entries, key, by_key[v]);
      by_query[v] = mul_add(entries, query, by_query[v]);
    }
  }
  UNROLL for (int v = 0; v < VECTORS; ++v) {
    const Index count = width - v * LANES;
    delta[v] = (load(token.value + v * LANES, count) - by_key[v] * token.gates.decay) * token.gates.beta;
    store(token.out + v * LANES, by_query[v] * token.gates.decay + delta[v] * token.key[2 * key_dim], count);
  }
}

// The second pass. One that streams to a slot leaves the memory's reads idle, so it prefetches the panel
// `next`.
template <bool STREAMS>
INLINE void update(const float* from, float* to, Index key_dim, Index width, const Token& token,
                   const Vec* delta, const float* next = nullptr) {
  const Vec decay = splat(token.gates.decay);
  const float* const keys = token.key;
  for (Index i = 0; i < key_dim; ++i) {
    const Vec key = splat(keys[i]);
    UNROLL for (int v = 0; v < VECTORS; ++v) {
      const Index at = i * width + v * LANES, count = width - v * LANES;
      const Vec entries = mul_add(key, delta[v], load(from + at, count) * decay);
      if constexpr (STREAMS) {
        if (v * LANES * sizeof(float) % CACHE_LINE == 0) __builtin_prefetch(next + at, 0, 2);
        stream(to + at, entries);
      } else {
        store(to + at, entries, count);
      }
    }
  }
}

// Scales a key to unit length, and a query to 1 / sqrt(key_dim). Lays them out as `Token::key`.
void prepare_key(const float* key, const float* query, Index key_dim, float l2_eps, float* out) {
  Vec keys = splat(0), queries = keys, products = keys;
  for_vectors(key_dim, [&](Index i, Index n) INLINE_LAMBDA {
    const Vec k = load(key + i, n), q = load(query + i, n);
    keys = mul_add(k, k, keys), queries = mul_add(q, q, queries), products = mul_add(k, q, products);
  });
  const float key_scale = 1 / std::sqrt(sum_lanes(keys) + l2_eps);
  const float query_scale = 1 / std::sqrt((sum_lanes(queries) + l2_eps) * key_dim);
  for_vectors(key_dim, [&](Index i, Index n) INLINE_LAMBDA {
    store(out + i, load(key + i, n) * key_scale, n);
    store(out + key_dim + i, load(query + i, n) * query_scale, n);
  });
  out[2 * key_dim] = sum_lanes(products) * key_scale * query_scale;
}

Gates gates_of(float b, float a, float rate) {
  const float g = rate * (std::max(a, 0.0f) + std::log1p(std::exp(-std::abs(a))));
  // What a smaller decay leaves is lost in rounding, and would be subnormal, which some CPUs are slow at.
  return {g < -50 ? 0 : std::exp(g), 1 / (1 + std::exp(-b))};
}

// A row of qkv is [key_head_count, key_dim] twice, then [heads, value_dim]. One of ba is [2, heads].
void delta_rule(ThreadPool& pool, Index rows, const float* qkv, Index qkv_stride, const float* z,
                Index z_stride, const float* ba, Index ba_stride, const int32_t* starts, Index sequences,
                const int32_t* reads, const int32_t* writes, float* state, Index slots,
                const int32_t* key_heads, const float* rate, const float* dt_bias, const float* weight,
                const float* bias, double eps, double l2_eps, Index key_head_count, Index heads,
                Index key_dim, Index value_dim, float* out) {
  sequences = check_slots(rows, starts, sequences, reads, writes, slots);
  if (std::any_of(key_heads, key_heads + heads, [&](int32_t h) { return h < 0 || h >= key_head_count; })) {
    throw Failure("delta_rule was given a key head that does not exist.");
  }
  const Index live = starts[sequences], width = heads * value_dim, slot_floats = width * key_dim;
  std::fill(out + live * width, out + rows * width, 0.0f);

  // Keys and gates are laid out head by head, as the scan reads them.
  const Index panel_floats = key_dim * COLUMNS, key_floats = round_up(2 * key_dim + 1, LANES);
  float* const locals =
      pool.scratch(pool.size() * panel_floats + live * (key_head_count * key_floats + 2 * heads));
  float* const keys = locals + pool.size() * panel_floats;
  float* const gates = keys + live * key_head_count * key_floats;
  pool.for_rows(live, 2 * key_head_count * key_dim, [&](Index row) {
    for (Index head = 0; head < key_head_count; ++head) {
      const float* query = qkv + row * qkv_stride + head * key_dim;
      prepare_key(query + key_head_count * key_dim, query, key_dim, l2_eps,
                  keys + (head * live + row) * key_floats);
    }
    for (Index head = 0; head < heads; ++head) {
      const float* b = ba + row * ba_stride + head;
      const Gates own = gates_of(b[0], b[heads] + dt_bias[head], rate[head]);
      std::memcpy(gates + 2 * (head * live + row), &own, sizeof own);
    }
  });

  // `streams` is a compile-time promise of a whole panel, on a vector's boundary.
  const auto scan = [&](auto streams, Index sequence, Index head, Index column, float* local) {
    const Index own = streams ? COLUMNS : std::min<Index>(COLUMNS, value_dim - column);
    const Index first = head * value_dim + column, end = starts[sequence + 1];
    const float* from = reads[sequence] < 0 ? local : state + reads[sequence] * slot_floats + first * key_dim;
    if (from == local) std::fill_n(local, panel_floats, 0.0f);
    for (Index row = starts[sequence]; row < end; ++row, from = local) {
      const float* own_gates = gates + 2 * (head * live + row);
      const Token token{keys + (key_heads[head] * live + row) * key_floats,
                        qkv + row * qkv_stride + 2 * key_head_count * key_dim + first,
                        {own_gates[0], own_gates[1]},
                        out + row * width + first};
      Vec delta[VECTORS];
      recall(from, key_dim, own, token, delta);
      if (writes[row] >= 0) {
        const bool more = from != local && column + COLUMNS < value_dim;
        update<streams>(from, state + writes[row] * slot_floats + first * key_dim, key_dim, own, token, delta,
                        more ? from + panel_floats : from);
      }
      if (row + 1 < end) update<false>(from, local, key_dim, own, token, delta);
    }
  };
  const bool aligned =
      (reinterpret_cast<uintptr_t>(state) / sizeof(float) | key_dim * value_dim) % LANES == 0;
  // A task is a head, or a panel if that would leave threads idle.
  const Index step = sequences * heads < 4 * pool.size() ? COLUMNS : value_dim,
              parts = ceil_div(value_dim, step);
  pool.parallel_for(sequences * heads * parts, [&](Index task, Index thread) {
    const Index sequence = task / parts / heads, head = task / parts % heads, first = task % parts * step;
    if (starts[sequence] == starts[sequence + 1]) return;
    for (Index column = first; column < first + step; column += COLUMNS) {
      if (aligned && column + COLUMNS <= value_dim) {
        scan(std::true_type{}, sequence, head, column, locals + thread * panel_floats);
      } else {
        scan(std::false_type{}, sequence, head, column, locals + thread * panel_floats);
      }
    }
    finish_streaming();
  });

  pool.for_rows(live, 2 * width, [&](Index row) {
    float* const results = out + row * width;
    for (Index i = 0; i < width; i += value_dim) {
      normalize(results + i, weight, bias, eps, value_dim, results + i);
    }
    for_vectors(width, [&](Index i, Index n) INLINE_LAMBDA {
      store(results + i, load(results + i, n) * silu(load(z + row * z_stride + i, n)), n);
    });
  });
}
KERNEL(delta_rule);

}  // namespace
}  // namespace jumar
