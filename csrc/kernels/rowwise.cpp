// Operators that treat each row by itself.
#include "kernels/activations.h"
#include "kernels/norm.h"
#include "runtime/kernel.h"

namespace jumar {
namespace {

void rms_norm(ThreadPool& pool, Index rows, const float* x, Index x_stride, const float* weight,
              const float* bias, double eps, Index width, float* out) {
  pool.defer_rows(rows, width, out, width, [=](Index row) {
    normalize(x + row * x_stride, weight, bias, eps, width, out + row * width);
  });
}
KERNEL(rms_norm);

void add_rms_norm(ThreadPool& pool, Index rows, const float* x, Index x_stride, const float* residual,
                  Index residual_stride, const float* weight, const float* bias, double eps, Index width,
                  float* out, float* sums) {
  pool.defer_rows(rows, width, out, width, [=](Index row) {
    const float *a = x + row * x_stride, *b = residual + row * residual_stride;
    float* sum = sums + row * width;
    for_vectors(width,
                [&](Index i, Index n) INLINE_LAMBDA { store(sum + i, load(a + i, n) + load(b + i, n), n); });
    normalize(sum, weight, bias, eps, width, out + row * width);
  });
}
KERNEL(add_rms_norm);

// `residual` and `bias` may be null. The variance is taken about the mean, which a large mean would swamp.
void layer_norm(ThreadPool& pool, Index rows, const float* x, Index x_stride, const float* residual,
                Index residual_stride, const float* weight, const float* bias, double eps, Index width,
                float* out) {
  pool.defer_rows(rows, width, out, width, [=](Index row) {
    float* own = out + row * width;
    Vec total = splat(0);
    for_vectors(width, [&](Index i, Index n) INLINE_LAMBDA {
      Vec value = load(x + row * x_stride + i, n);
      if (residual) value += load(residual + row * residual_stride + i, n);
      store(own + i, value, n);
      total += value;
    });
    const float mean = sum_lanes(total) / width;
    for_vectors(width, [&](Index i, Index n) INLINE_LAMBDA { store(own + i, load(own + i, n) - mean, n); });
    normalize(own, weight, bias, eps, width, own);
  });
}
KERNEL(layer_norm);

void gelu_in_place(ThreadPool& pool, Index rows, float* x, Index x_stride, Index by_tanh, Index width) {
  pool.defer_rows(rows, width, x, x_stride, [=](Index row) {
    float* own = x + row * x_stride;
    for_vectors(width, [&](Index i, Index n) INLINE_LAMBDA {
      store(own + i, by_tanh ? gelu_tanh(load(own + i, n)) : gelu(load(own + i, n)), n);
    });
  });
}
KERNEL(gelu_in_place);

// Each row of x is `width` gates, then `width` values.
void silu_mul(ThreadPool& pool, Index rows, const float* x, Index x_stride, Index width, float* out) {
  pool.defer_rows(rows, 2 * width, out, width, [=](Index row) {
    const float* gates = x + row * x_stride;
    for_vectors(width, [&](Index i, Index n) INLINE_LAMBDA {
      const Vec gate = load(gates + i, n);
      store(out + row * width + i, gate / (1.0f + exp(-gate)) * load(gates + width + i, n), n);
    });
  });
}
KERNEL(silu_mul);

enum Function : Index { GELU, GELU_TANH, CLAMPED_SWIGLU };  // _FUNCTION_CODES in Python

// The same for the other activations. If `interleaved`, each gate is followed by its value.
void act_mul(ThreadPool& pool, Index rows, const float* x, Index x_stride, Index function, double alpha,
             double limit, Index interleaved, Index width, float* out) {
  pool.defer_rows(rows, 4 * width, out, width, [=](Index row) {
    const Vec most = splat(float(limit));
    const float* from = x + row * x_stride;
    for_vectors(width, [&](Index i, Index n) INLINE_LAMBDA {
      Vec gate = splat(0), value = splat(0);
      if (interleaved) {
        for (Index j = 0; j < n; ++j) gate[j] = from[2 * (i + j)], value[j] = from[2 * (i + j) + 1];
      } else {
        gate = load(from + i, n), value = load(from + width + i, n);
      }
      if (function == CLAMPED_SWIGLU) {
        gate = gate > most ? most : gate;
        gate = gate / (1.0f + exp(-float(alpha) * gate));
        value = (value > most ? most : value < -most ? -most : value) + 1.0f;
      } else {
        gate = function == GELU ? gelu(gate) : gelu_tanh(gate);
      }
      store(out + row * width + i, gate * value, n);
    });
  });
}
KERNEL(act_mul);

void soft_cap(ThreadPool& pool, Index rows, float* x, Index x_stride, double cap, Index width) {
  constexpr Index PIECE = 16384;  // so that threads share one row of logits
  const Index pieces = ceil_div(width, PIECE);
  pool.for_rows(rows * pieces, 4 * std::min(width, PIECE), [&](Index task) {
    const Index first = task % pieces * PIECE;
    float* own = x + task / pieces * x_stride + first;
    for_vectors(std::min(PIECE, width - first), [&](Index i, Index n) INLINE_LAMBDA {
      store(own + i, soft_capped(load(own + i, n), float(cap)), n);
    });
  });
}
KERNEL(soft_cap);

void scale_routing(ThreadPool& pool, Index rows, const float* weights, const int32_t* experts, Index top_k,
                   const float* scales, float* out) {
  pool.for_rows(rows, top_k, [&](Index row) {
    for (Index i = row * top_k; i < (row + 1) * top_k; ++i) out[i] = weights[i] * scales[experts[i]];
  });
}
KERNEL(scale_routing);

void scale(ThreadPool& pool, Index rows, const float* x, Index x_stride, double factor, Index width,
           float* out) {
  pool.for_rows(rows, width, [&](Index row) {
    for (Index i = 0; i < width; ++i) out[row * width + i] = x[row * x_stride + i] * float(factor);
  });
}
KERNEL(scale);

void add(ThreadPool& pool, Index rows, const float* x, Index x_stride, const float* y, Index y_stride,
         Index width, float* out) {
  pool.for_rows(rows, width, [&](Index row) {
    for (Index i = 0; i < width; ++i) out[row * width + i] = x[row * x_stride + i] + y[row * y_stride + i];
  });
}
KERNEL(add);

void join(ThreadPool& pool, Index rows, const float* x, Index x_stride, Index x_width, const float* y,
          Index y_stride, Index y_width, float* out) {
  pool.for_rows(rows, x_width + y_width, [&](Index row) {
    float* rest = std::copy_n(x + row * x_stride, x_width, out + row * (x_width + y_width));
    std::copy_n(y + row * y_stride, y_width, rest);
  });
}
KERNEL(join);

void take_rows(ThreadPool& pool, Index rows, const float* x, Index x_stride, Index x_rows,
               const int32_t* index, Index width, float* out) {
  pool.for_rows(rows, width, [&](Index row) {
    std::copy_n(x + std::clamp<Index>(index[row], 0, x_rows - 1) * x_stride, width, out + row * width);
  });
}
KERNEL(take_rows);

// The inverse of take_rows. No row may be named twice.
void put_rows(ThreadPool& pool, Index rows, float* x, Index x_stride, Index x_rows, const int32_t* index,
              const float* values, Index value_stride, Index width) {
  pool.for_rows(rows, width, [&](Index row) {
    std::copy_n(values + row * value_stride, width,
                x + std::clamp<Index>(index[row], 0, x_rows - 1) * x_stride);
  });
}
KERNEL(put_rows);

// On one thread, as the order of the rows is the order of each sum.
void add_rows(ThreadPool&, Index rows, float* totals, Index total_rows, const int32_t* index, const float* x,
              Index x_stride, const float* weights, Index width) {
  for (Index row = 0; row < rows; ++row) {
    float* total = totals + std::clamp<Index>(index[row], 0, total_rows - 1) * width;
    for_vectors(width, [&](Index i, Index n) INLINE_LAMBDA {
      store(total + i, mul_add(load(x + row * x_stride + i, n), splat(weights[row]), load(total + i, n)), n);
    });
  }
}
KERNEL(add_rows);

void replace_rows(ThreadPool& pool, Index rows, float* x, Index x_stride, const int32_t* chosen,
                  const float* replacements, Index replacement_stride, Index width) {
  pool.for_rows(rows, width, [&](Index row) {
    if (chosen[row]) std::copy_n(replacements + row * replacement_stride, width, x + row * x_stride);
  });
}
KERNEL(replace_rows);

// positions is [axes, rows], and pair i reads axis axes[i]. Each row of out is cosines, then sines.
void rotary_angles(ThreadPool& pool, Index rows, const int32_t* positions, Index axis_stride,
                   const float* frequencies, const int32_t* axes, double scale, Index pairs, float* out) {
  pool.for_rows(rows, 16 * pairs, [&](Index row) {
    for (Index i = 0; i < pairs; ++i) {
      const float angle = float(positions[axes[i] * axis_stride + row]) * frequencies[i];
      out[row * 2 * pairs + i] = std::cos(angle) * float(scale);
      out[row * 2 * pairs + pairs + i] = std::sin(angle) * float(scale);
    }
  });
}
KERNEL(rotary_angles);

}  // namespace
}  // namespace jumar
