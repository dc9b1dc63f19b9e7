// Operators that treat each row by itself.
#include "kernels/norm.h"
#include "runtime/kernel.h"

namespace jumar {
namespace {

void rms_norm(ThreadPool& pool, Index rows, const float* x, Index x_stride, const float* weight,
              const float* bias, double eps, Index width, float* out) {
  pool.for_rows(rows, width, [&](Index row) {
    normalize(x + row * x_stride, weight, bias, eps, width, out + row * width);
  });
}
KERNEL(rms_norm);

void add_rms_norm(ThreadPool& pool, Index rows, const float* x, Index x_stride, const float* residual,
                  Index residual_stride, const float* weight, const float* bias, double eps, Index width,
                  float* out, float* sums) {
  pool.for_rows(rows, width, [&](Index row) {
    const float *a = x + row * x_stride, *b = residual + row * residual_stride;
    float* sum = sums + row * width;
    for_vectors(width,
                [&](Index i, Index n) INLINE_LAMBDA { store(sum + i, load(a + i, n) + load(b + i, n), n); });
    normalize(sum, weight, bias, eps, width, out + row * width);
  });
}
KERNEL(add_rms_norm);

// Each row of x is `width` gates, then `width` values.
void silu_mul(ThreadPool& pool, Index rows, const float* x, Index x_stride, Index width, float* out) {
  pool.for_rows(rows, 2 * width, [&](Index row) {
    const float* gates = x + row * x_stride;
    for_vectors(width, [&](Index i, Index n) INLINE_LAMBDA {
      const Vec gate = load(gates + i, n);
      store(out + row * width + i, gate / (1.0f + exp(-gate)) * load(gates + width + i, n), n);
    });
  });
}
KERNEL(silu_mul);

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
