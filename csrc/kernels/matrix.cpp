// Writing a weight matrix [columns, depth] into panels, and reading single columns back for embeddings.
#include "kernels/panel.h"
#include "runtime/kernel.h"

namespace jumar {
namespace {

// `source` holds `count` of the matrix's columns, from `first` on, already in its storage type.
void pack_matrix(Team& team, Index count, const void* source, Index source_stride, void* matrix,
                 Index storage, Index first, Index depth) {
  constexpr Index STRIP = 128;  // a strip of the panel stays in L1 while its columns are filled one by one
  with_storage(storage, [&](auto type) {
    using Storage = decltype(type);
    team.parallel_for(ceil_div(first + count, PANEL) - first / PANEL, [&](Index task, Index) {
      const Index panel = first / PANEL + task;
      const Index begin = std::max(first, panel * PANEL), end = std::min(first + count, (panel + 1) * PANEL);
      for (Index strip = 0; strip < depth; strip += STRIP) {
        const Index strip_end = std::min(depth, strip + STRIP);
        for (Index column = begin; column < end; ++column) {
          const Storage* from = static_cast<const Storage*>(source) + (column - first) * source_stride;
          Storage* to =
              static_cast<Storage*>(matrix) + panel * depth * PANEL + Storage::place(column % PANEL);
          _Pragma("GCC unroll 8") for (Index k = strip; k < strip_end; ++k) to[k * PANEL] = from[k];
        }
      }
    });
  });
}
KERNEL(pack_matrix);

// The matrix holds ids `first` to first + columns - 1. Any other id gives zeros.
void embed(Team& team, Index rows, const int32_t* ids, const void* matrix, Index storage, Index first,
           Index columns, Index depth, float* out) {
  with_storage(storage, [&](auto type) {
    using Storage = decltype(type);
    team.for_rows(rows, depth, [&](Index row) {
      const Index column = ids[row] - first;
      float* to = out + row * depth;
      if (column < 0 || column >= columns) return void(std::fill_n(to, depth, 0.0f));
      const Storage* panel = static_cast<const Storage*>(matrix) + column / PANEL * depth * PANEL;
      for (Index k = 0; k < depth; ++k) {
        float values[PANEL];
        store_floats(values, Storage::read(panel + k * PANEL));
        to[k] = values[column % PANEL];
      }
    });
  });
}
KERNEL(embed);

}  // namespace
}  // namespace jumar
