// Writing a weight matrix [columns, depth] into panels, and reading single columns back for embeddings.
#include "kernels/hadamard.h"
#include "kernels/panel.h"
#include "runtime/kernel.h"

namespace jumar {
namespace {

// `source` holds `count` of the matrix's columns, from `first` on, already in its storage type.
void pack_matrix(ThreadPool& pool, Index count, const void* source, Index source_stride, void* matrix,
                 Index storage, Index first, Index depth) {
  constexpr Index STRIP = 128;  // a strip of the panel stays in L1 while its columns are filled one by one
  with_storage(storage, [&](auto type) {
    using Storage = decltype(type);
    pool.parallel_for(ceil_div(first + count, PANEL) - first / PANEL, [&](Index task, Index) {
      const Index panel = first / PANEL + task;
      const Index begin = std::max(first, panel * PANEL), end = std::min(first + count, (panel + 1) * PANEL);
      for (Index strip = 0; strip < depth; strip += STRIP) {
        const Index strip_end = std::min(depth, strip + STRIP);
        for (Index column = begin; column < end; ++column) {
          const Storage* from = static_cast<const Storage*>(source) + (column - first) * source_stride;
          if constexpr (IS_PAIRED<Storage>) {
            auto* to =
                static_cast<BFloat16Pair*>(matrix) + panel * ceil_div(depth, 2) * PANEL + column % PANEL;
            for (Index k = strip / 2; k < strip_end / 2; ++k)
              std::memcpy(to[k * PANEL].bits, from + 2 * k, sizeof *to);
            if (strip_end % 2) to[depth / 2 * PANEL] = {{}, {from[depth - 1].bits, 0}};
          } else {
            Storage* to =
                static_cast<Storage*>(matrix) + panel * depth * PANEL + Storage::place(column % PANEL);
            _Pragma("GCC unroll 8") for (Index k = strip; k < strip_end; ++k) to[k * PANEL] = from[k];
          }
        }
      }
    });
  });
}
KERNEL(pack_matrix);

// The matrix holds ids `first` to first + columns - 1. Any other id gives zeros.
void embed(ThreadPool& pool, Index rows, const int32_t* ids, const void* matrix, Index storage, Index first,
           Index columns, Index depth, float* out) {
  with_storage(storage, [&](auto type) {
    using Storage = decltype(type);
    pool.for_rows(rows, depth, [&](Index row) {
      const Index column = ids[row] - first;
      float* to = out + row * depth;
      if (column < 0 || column >= columns) return void(std::fill_n(to, depth, 0.0f));
      if constexpr (IS_PAIRED<Storage>) {
        const auto* pairs = static_cast<const BFloat16Pair*>(matrix) +
                            column / PANEL * ceil_div(depth, 2) * PANEL + column % PANEL;
        for (Index k = 0; k < depth; ++k) {
          const uint32_t bits = uint32_t(pairs[k / 2 * PANEL].bits[k % 2]) << 16;
          std::memcpy(to + k, &bits, sizeof bits);
        }
        return;
      }
      const Storage* panel = static_cast<const Storage*>(matrix) + column / PANEL * depth * PANEL;
      const Storage* own = panel + Storage::place(column % PANEL);
      for (Index k = 0; k < depth; k += PANEL) {  // gathered into a panel row, which is widened at once
        Storage values[PANEL];
        UNROLL for (Index i = 0; i < PANEL; ++i) {
          values[Storage::place(i)] = own[std::min(k + i, depth - 1) * PANEL];
        }
        store_floats(to + k, Storage::read(values), depth - k);
      }
    });
  });
}
KERNEL(embed);

void embed_int8(ThreadPool& pool, Index rows, const int32_t* ids, const Int8Word* matrix, const float* scales,
                Index rotated, Index first, Index columns, Index depth, float* out) {
  pool.for_rows(rows, depth, [&](Index row) {
    const Index column = ids[row] - first;
    float* to = out + row * depth;
    if (column < 0 || column >= columns) return void(std::fill_n(to, depth, 0.0f));
    const Int8Word* words = matrix + column / PANEL * ceil_div(depth, INT8_DEPTHS) * PANEL + column % PANEL;
    for (Index k = 0; k < depth; ++k)
      to[k] = words[k / INT8_DEPTHS * PANEL].values[k % INT8_DEPTHS] * scales[column];
    if (rotated) hadamard(to, depth, to);
  });
}
KERNEL(embed_int8);

// `count` values as they lie in a checkpoint, which is not as they lie in a panel.
template <class Storage>
INLINE Vec load_plain(const Storage* from, Index count) {
  using HalfWords = uint16_t __attribute__((vector_size(2 * LANES)));
  if constexpr (std::is_same_v<Storage, Float32>) return load(&from->value, count);
  HalfWords halves{};
  std::memcpy(&halves, from, count * sizeof(uint16_t));
  if constexpr (std::is_same_v<Storage, Float16>) return load_half(&halves);
  return (Vec)(__builtin_convertvector(halves, Bits) << 16);
}

// Each row, after the Hadamard transform if it is to be `rotated`, becomes round(value / scale), with the
// scale that takes its largest magnitude to 127.
void quantize_rows(ThreadPool& pool, Index rows, const void* source, Index stride, Index storage, Index depth,
                   Index rotated, int8_t* out, float* scales) {
  const Index thread_floats = round_up(depth, CACHE_LINE);
  float* scratch = pool.scratch(pool.size() * thread_floats);
  with_storage(storage, [&](auto type) {
    using Storage = decltype(type);
    pool.for_rows(rows, depth, [&](Index row, Index thread) {
      const Storage* from = static_cast<const Storage*>(source) + row * stride;
      float* __restrict values = scratch + thread * thread_floats;
      int8_t* __restrict to = out + row * depth;
      const Index count = depth;
      for_vectors(count, [&](Index i, Index n) INLINE_LAMBDA { store(values + i, load_plain(from + i, n)); });
      if (rotated) hadamard(values, count, values);
      scales[row] = largest_magnitude(values, count) / 127;
      const float scale = scales[row] > 0 ? scales[row] : 1;
      for (Index i = 0; i < count; ++i) {
        const float shifted = values[i] / scale + ROUNDER;
        int32_t bits;
        std::memcpy(&bits, &shifted, sizeof bits);
        to[i] = int8_t(bits);
      }
    });
  });
}
KERNEL(quantize_rows);

}  // namespace
}  // namespace jumar
