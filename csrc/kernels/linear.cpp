// Linear layers, dense or by expert: with float weights, with int8 weights, and wholly in integers.
// All three take the same leading arguments; `Groups` explains starts, count and sources.
#include "kernels/groups.h"
#include "kernels/product.h"
#include "runtime/kernel.h"

namespace jumar {
namespace {

template <class Value>
const Value* advance(const Value* optional, Index count) {
  return optional ? optional + count : nullptr;
}

void linear(Team& team, Index rows, const float* x, Index x_stride, const int32_t* starts, Index count,
            const int32_t* sources, const void* matrices, const float* biases, Index columns, Index depth,
            float* out, Index storage) {
  const Groups groups(rows, starts, count, sources);
  float* packed = team.scratch(rows * depth);
  groups.pack_inputs(team, depth, packed, packed,
                     [&](const Group&, Index, Index source, float*) { return x + source * x_stride; });
  with_storage(storage, [&](auto type) {
    using Storage = decltype(type);
    groups.for_tasks(
        team, columns,
        [&](const Group& group, Index first_tile, Index end_tile, Index first_panel, Index end_panel, Index) {
          const Product<Storage> product{
              packed + group.first_row * depth,
              static_cast<const Storage*>(matrices) + group.matrix * round_up(columns, PANEL) * depth,
              advance(biases, group.matrix * columns),
              out + group.first_row * columns,
              group.tiles,
              columns,
              columns,
              depth,
              {}};
          product.run(first_tile, end_tile, first_panel, end_panel);
        });
  });
}
KERNEL(linear);

// One panel as floats: (weight - offset) * scale, where both are [columns][spans] and a span is `span` deep.
void expand_panel(const Int8Pair* panel, const float* scales, const float* offsets, Index columns,
                  Index depth, Index span, float* out) {
  const Index spans = depth / span;
  for (Index s = 0; s < spans; ++s) {
    float scale[PANEL] = {}, offset[PANEL] = {};
    for (Index c = 0; c < std::min(columns, PANEL); ++c) {
      scale[c] = scales[c * spans + s];
      offset[c] = offsets ? offsets[c * spans + s] : 0;
    }
    for (Index k = s * span; k < (s + 1) * span; ++k) {
      UNROLL for (Index half = 0; half < PANEL; half += LANES) {
        const Ints pairs = load_int8_pairs(panel + k / 2 * PANEL + half);
        const Vec weights = __builtin_convertvector((k % 2 ? pairs : (Ints)((Bits)pairs << 16)) >> 16, Vec);
        store(out + k * PANEL + half, (weights - load(offset + half)) * load(scale + half));
      }
    }
  }
}

// Float activations. Weights are expanded a panel at a time, in the cache.
void linear_int8_weights(Team& team, Index rows, const float* x, Index x_stride, const int32_t* starts,
                         Index count, const int32_t* sources, const Int8Pair* matrices, const float* biases,
                         Index columns, Index depth, float* out, const float* scales, const float* offsets,
                         Index spans) {
  const Groups groups(rows, starts, count, sources);
  float* expanded = team.scratch((team.size() * PANEL + rows) * depth);
  float* packed = expanded + team.size() * PANEL * depth;
  groups.pack_inputs(team, depth, packed, packed,
                     [&](const Group&, Index, Index source, float*) { return x + source * x_stride; });
  groups.for_tasks(team, columns,
                   [&](const Group& group, Index first_tile, Index end_tile, Index first_panel,
                       Index end_panel, Index thread) {
                     float* own = expanded + thread * PANEL * depth;
                     for (Index column = first_panel * PANEL; column < end_panel * PANEL; column += PANEL) {
                       const Index overall = group.matrix * columns + column;
                       expand_panel(
                           matrices + (group.matrix * round_up(columns, PANEL) + column) * ceil_div(depth, 2),
                           scales + overall * spans, advance(offsets, overall * spans), columns - column,
                           depth, depth / spans, own);
                       const Product<Float32> product{packed + group.first_row * depth,
                                                      reinterpret_cast<const Float32*>(own),
                                                      advance(biases, overall),
                                                      out + group.first_row * columns + column,
                                                      group.tiles,
                                                      columns - column,
                                                      columns,
                                                      depth,
                                                      {}};
                       product.run(first_tile, end_tile, 0, 1);
                     }
                   });
}
KERNEL(linear_int8_weights);

// clamp(round(x / scale + offset)) as int16, with ties to even. Writes whole vectors.
void quantize(const float* x, Index depth, float scale, float offset, float most, void* out) {
  using Shorts = int16_t __attribute__((vector_size(2 * LANES)));
  for_vectors(depth, [&](Index i, Index n) INLINE_LAMBDA {
    const Vec level = max(load(x + i, n) / scale + offset, splat(-most - 1));
    const Shorts values =
        __builtin_convertvector((Ints)((level < most ? level : splat(most)) + ROUNDER), Shorts);
    std::memcpy(static_cast<int16_t*>(out) + i, &values, sizeof values);
  });
}

// Inputs are quantized with the matrix's own scale and offset if it has them, and otherwise row by row, so
// that the largest magnitude becomes `levels`. Sums are exact.
void linear_int8(Team& team, Index rows, const float* x, Index x_stride, const int32_t* starts, Index count,
                 const int32_t* sources, const Int8Pair* matrices, const float* biases, Index columns,
                 Index depth, float* out, const float* scales, const int32_t* sum_biases,
                 const float* input_scales, const float* input_offsets, double levels) {
  const Groups groups(rows, starts, count, sources);
  const Index pairs = ceil_div(depth, 2),
              buffer_floats = team.size() * TILE_ROWS * Groups::buffer_stride(pairs);
  float* buffers = team.scratch(buffer_floats + rows * (pairs + 1));
  float *packed = buffers + buffer_floats, *row_scales = packed + rows * pairs;
  const float most = Index(levels);
  groups.pack_inputs(
      team, pairs, packed, buffers, [&](const Group& group, Index row, Index source, float* buffer) {
        const float* values = x + source * x_stride;
        if (input_scales) {
          row_scales[row] = 1;
          quantize(values, depth, input_scales[group.matrix], input_offsets[group.matrix], most, buffer);
        } else {
          row_scales[row] = largest_magnitude(values, depth) / float(levels);
          quantize(values, depth, row_scales[row] > 0 ? row_scales[row] : 1, 0, most, buffer);
        }
        return buffer;
      });
  groups.for_tasks(
      team, columns,
      [&](const Group& group, Index first_tile, Index end_tile, Index first_panel, Index end_panel, Index) {
        const Index overall = group.matrix * columns;
        const Product<Int8Pair> product{
            packed + group.first_row * pairs,
            matrices + group.matrix * round_up(columns, PANEL) * pairs,
            advance(biases, overall),
            out + group.first_row * columns,
            group.tiles,
            columns,
            columns,
            pairs,
            {advance(sum_biases, overall), row_scales + group.first_row, scales + overall}};
        product.run(first_tile, end_tile, first_panel, end_panel);
      });
}
KERNEL(linear_int8);

}  // namespace
}  // namespace jumar
