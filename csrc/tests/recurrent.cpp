// The recurrent kernels. One sequence runs whole, and then its end runs again from a slot, beside another.
#include <algorithm>

#include "harness.h"

namespace {

using Doubles = std::vector<double>;

constexpr Index ROWS = 6, CUT = 2, SLOTS = 2;
const Ints WHOLE{0, ROWS}, FROM_ZEROS{-1}, WRITE_AT_CUT{-1, 1, -1, -1, -1, -1};
const Ints PARTS{0, CUT, ROWS, ROWS}, FROM_CUT{-1, 1, -1}, WRITE_AT_END{-1, -1, -1, -1, -1, 0};

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

void check_small(const Kernels& kernels, Index width) {
  const Floats x = random_floats(ROWS * width), y = random_floats(ROWS * width, 9);
  Floats out(ROWS * width, NAN);
  kernels.run("mul", ROWS, {x, width, y, width, width, 0, width, out});
  for (Index i = 0; i < ROWS * width; ++i) expect_near(out[i], x[i] * y[i], 0);
  kernels.run("mul", ROWS, {x, width, y, 1, 1, 1, width, out});
  for (Index i = 0; i < ROWS * width; ++i) {
    const double expected = x[i] * sigmoid(y[i / width]);
    expect_near(out[i], expected, 7 * ROUNDING * std::abs(expected));
  }
  const Ints index = random_ints(width, 0, width - 1);
  kernels.run("take_columns", ROWS, {x, width, width, index, width, out});
  for (Index i = 0; i < ROWS * width; ++i) expect_near(out[i], x[i - i % width + index[i % width]], 0);
}

void check_conv(const Kernels& kernels, Index taps, Index width) {
  const Floats x = random_floats(ROWS * width), weight = random_floats(taps * width);
  const Floats bias = random_floats(width);
  Floats state(SLOTS * (taps - 1) * width, NAN), out(ROWS * width, NAN), again = out;
  const auto run = [&](const Ints& starts, const Ints& reads, const Ints& writes, Floats& to) {
    kernels.run("causal_conv", ROWS,
                {x, width, starts, Index(reads.size()), reads, writes, state, SLOTS, weight, bias, 1, taps,
                 width, to});
  };
  run(WHOLE, FROM_ZEROS, WRITE_AT_CUT, out);
  for (Index i = 0; i < ROWS * width; ++i) {
    double sum = bias[i % width];
    for (Index back = 0; back < taps && back * width <= i; ++back) {
      sum += double(x[i - back * width]) * weight[(taps - 1 - back) * width + i % width];
    }
    expect_near(out[i], sum * sigmoid(sum), (taps + 9) * (taps + 1) * ROUNDING);
  }
  run(PARTS, FROM_CUT, WRITE_AT_END, again);
  expect_same_bits(again.data(), out.data(), ROWS * width);
}

// Two value heads share one key head.
void check_delta_rule(const Kernels& kernels, Index key_dim, Index value_dim) {
  const Index heads = 2, width = heads * value_dim, stride = 2 * key_dim + width;
  const Floats qkv = random_floats(ROWS * stride), z = random_floats(ROWS * width);
  const Floats ba = random_floats(ROWS * 2 * heads), dt_bias = random_floats(heads);
  const Floats weight = random_floats(value_dim), rates{-0.1f, -2.0f};
  const Ints key_heads{0, 0};
  const float* no_bias = nullptr;
  const double eps = 1, l2_eps = 1e-6;  // so that the norm enlarges no error
  Floats memory(SLOTS * width * key_dim + 16, NAN), out(ROWS * width, NAN), again = out;
  // On a cache line, as only then is a slot written with streaming stores.
  const float* state = memory.data() + (-reinterpret_cast<uintptr_t>(memory.data()) % 64) / sizeof(float);
  const auto run = [&](const Ints& starts, const Ints& reads, const Ints& writes, Floats& to) {
    kernels.run("delta_rule", ROWS,
                {qkv,     stride, z,      width, ba,        2 * heads, starts,    Index(reads.size()),
                 reads,   writes, state,  SLOTS, key_heads, rates,     dt_bias,   weight,
                 no_bias, eps,    l2_eps, 1,     heads,     key_dim,   value_dim, to});
  };
  run(WHOLE, FROM_ZEROS, WRITE_AT_CUT, out);

  const auto unit = [&](const float* values) {
    Doubles scaled(values, values + key_dim);
    double squares = l2_eps;
    for (double value : scaled) squares += value * value;
    for (double& value : scaled) value /= std::sqrt(squares);
    return scaled;
  };
  for (Index head = 0; head < heads; ++head) {
    std::vector<Doubles> columns(value_dim, Doubles(key_dim));
    for (Index row = 0; row < ROWS; ++row) {
      const Doubles query = unit(&qkv[row * stride]), key = unit(&qkv[row * stride + key_dim]);
      const float* b = &ba[row * 2 * heads + head];
      const double decay = std::exp(rates[head] * std::log1p(std::exp(double(b[heads]) + dt_bias[head])));
      Doubles results(value_dim);
      double squares = 0;
      for (Index j = 0; j < value_dim; ++j) {
        double delta = qkv[row * stride + 2 * key_dim + head * value_dim + j];
        for (Index i = 0; i < key_dim; ++i) delta -= (columns[j][i] *= decay) * key[i];
        for (Index i = 0; i < key_dim; ++i) {
          results[j] += (columns[j][i] += key[i] * delta * sigmoid(*b)) * query[i] / std::sqrt(key_dim);
        }
        squares += results[j] * results[j];
      }
      for (Index j = 0; j < value_dim; ++j) {
        const Index at = row * width + head * value_dim + j;
        const double gain = weight[j] * z[at] * sigmoid(z[at]) / std::sqrt(squares / value_dim + eps);
        expect_near(out[at], results[j] * gain, 2 * ROWS * (key_dim + 8) * ROUNDING / std::sqrt(key_dim));
      }
    }
  }
  run(PARTS, FROM_CUT, WRITE_AT_END, again);
  expect_same_bits(again.data(), out.data(), ROWS * width);
}

}  // namespace

void check_recurrent(const Kernels& kernels) {
  check_small(kernels, 45);
  check_conv(kernels, 4, 45);
  check_conv(kernels, 2, 1100);
  check_delta_rule(kernels, 10, 13);
  check_delta_rule(kernels, 16, 72);
}
