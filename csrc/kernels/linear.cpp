// Linear layers, dense or by expert: with float weights, with int8 weights, and wholly in integers.
// All three take the same leading arguments; `Groups` explains starts, count and sources.
#include <cmath>
#include <string>

#include "kernels/groups.h"
#include "kernels/hadamard.h"
#include "kernels/product.h"
#include "runtime/kernel.h"

namespace jumar {
namespace {

template <class Value>
const Value* advance(const Value* optional, Index count) {
  return optional ? optional + count : nullptr;
}

// Where a group's first output goes: below the earlier groups' outputs, or beside them.
struct Outputs {
  float* first;
  Index by_row, by_matrix;
  float* of(const Group& group) const { return first + group.first_row * by_row + group.matrix * by_matrix; }
};

void float_products(ThreadPool& pool, const Groups& groups, Index rows, Inputs inputs, const void* matrices,
                    Index storage, const float* biases, Index columns, Index depth, Index out_stride,
                    Outputs outputs) {
  with_storage(storage, [&](auto type) {
    using Storage = MatrixOf<decltype(type)>;
    const Index words = ceil_div(depth, Storage::DEPTHS);
    const float* packed = pack_floats<Storage>(pool, groups, rows, inputs, depth);
    groups.for_tasks(
        pool, columns,
        [&](const Group& group, Index first_tile, Index end_tile, Index first_panel, Index end_panel, Index) {
          const Product<Storage> product{
              packed + group.first_row * words,
              static_cast<const Storage*>(matrices) + group.matrix * round_up(columns, PANEL) * words,
              advance(biases, group.matrix * columns),
              outputs.of(group),
              group.tiles,
              columns,
              out_stride,
              words,
              {}};
          product.run(first_tile, end_tile, first_panel, end_panel);
        });
  });
}

void linear(ThreadPool& pool, Index rows, const float* x, Index x_stride, const int32_t* starts, Index count,
            const int32_t* sources, const void* matrices, const float* biases, Index columns, Index depth,
            float* out, Index storage) {
  float_products(pool, Groups(rows, starts, count, sources), rows, Inputs{x, x_stride, 0}, matrices, storage,
                 biases, columns, depth, columns, Outputs{out, columns, 0});
}
FUSING_KERNEL(linear);

// Each head of a row by a float matrix of its own. Heads are the groups, and `out` is [rows][heads][columns].
void linear_by_head(ThreadPool& pool, Index rows, const float* x, Index x_stride, Index head_stride,
                    Index heads, const void* matrices, const float* biases, Index columns, Index depth,
                    float* out, Index storage) {
  std::vector<int32_t> starts(heads + 1);
  for (Index head = 0; head <= heads; ++head) starts[head] = int32_t(head * rows);
  const Inputs inputs{x, x_stride, head_stride - rows * x_stride};  // each head starts again at the first row
  float_products(pool, Groups(heads * rows, starts.data(), heads, nullptr), heads * rows, inputs, matrices,
                 storage, biases, columns, depth, heads * columns, Outputs{out, 0, columns});
}
KERNEL(linear_by_head);

// One panel as floats: (weight - offset) * scale, where both are [columns][spans] and a span is `span` deep.
void expand_panel(const Int8Word* panel, const float* scales, const float* offsets, Index columns,
                  Index depth, Index span, float* out) {
  const Index spans = depth / span;
  for (Index s = 0; s < spans; ++s) {
    float scale[PANEL] = {}, offset[PANEL] = {};
    for (Index c = 0; c < std::min(columns, PANEL); ++c) {
      scale[c] = scales[c * spans + s];
      offset[c] = offsets ? offsets[c * spans + s] : 0;
    }
    for (Index k = s * span; k < (s + 1) * span; ++k) {
      const PanelRow weights = Int8Word::widen(panel, k);
      store(out + k * PANEL, (weights.low - load(offset)) * load(scale));
      store(out + k * PANEL + LANES, (weights.high - load(offset + LANES)) * load(scale + LANES));
    }
  }
}

// Float activations. Weights are expanded a panel at a time, in the cache.
void linear_int8_weights(ThreadPool& pool, Index rows, const float* x, Index x_stride, const int32_t* starts,
                         Index count, const int32_t* sources, const Int8Word* matrices, const float* biases,
                         Index columns, Index depth, float* out, const float* scales, const float* offsets,
                         Index spans) {
  const Groups groups(rows, starts, count, sources);
  float* expanded = pool.scratch((pool.size() * PANEL + rows) * depth);
  float* packed = expanded + pool.size() * PANEL * depth;
  groups.pack_inputs(pool, x, x_stride, depth, packed,
                     [&](const Group&, Index, Index source, Index) { return x + source * x_stride; });
  groups.for_tasks(pool, columns,
                   [&](const Group& group, Index first_tile, Index end_tile, Index first_panel,
                       Index end_panel, Index thread) {
                     float* own = expanded + thread * PANEL * depth;
                     for (Index column = first_panel * PANEL; column < end_panel * PANEL; column += PANEL) {
                       const Index overall = group.matrix * columns + column;
                       expand_panel(matrices + (group.matrix * round_up(columns, PANEL) + column) *
                                                   ceil_div(depth, INT8_DEPTHS),
                                    scales + overall * spans, advance(offsets, overall * spans),
                                    columns - column, depth, depth / spans, own);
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
FUSING_KERNEL(linear_int8_weights);

using Factors = Factor __attribute__((vector_size(sizeof(Factor) * LANES)));

// By halves, as GCC narrows to a quarter one lane at a time.
INLINE Factors narrow(Ints levels) {
  return __builtin_convertvector(__builtin_convertvector(levels, Halves), Factors);
}

// clamp(round(x / scale + offset)), with ties to even, as Storage takes its inputs. Writes whole vectors,
// with zeros past `depth`, and returns the sum of the levels.
template <class Storage>
uint32_t quantize(const float* x, Index depth, float scale, float offset, float most, void* out) {
  Bits sums{};
  for_vectors(depth, [&](Index i, Index n) INLINE_LAMBDA {
    const Vec level = max(load(x + i, n) / scale + offset, splat(-most - 1));
    const Bits rounded = (Bits)((level < most ? level : splat(most)) + ROUNDER) - (Bits)splat(ROUNDER);
    const Ints levels = (Ints)(lane_numbers() < uint32_t(n) ? rounded : Bits{});
    const Factors lows = narrow(levels);
    sums += (Bits)levels;
    if constexpr (std::is_same_v<Storage, SplitInt8>) {
      // Rounded, as the low byte is read as signed.
      const Factors highs = narrow((levels + 128) >> 8);
      UNROLL for (Index lane = 0; lane < LANES; lane += INT8_DEPTHS) {
        Factor* words = static_cast<Factor*>(out) + 2 * (i + lane);
        std::memcpy(words, reinterpret_cast<const char*>(&highs) + lane, INT8_DEPTHS);
        std::memcpy(words + INT8_DEPTHS, reinterpret_cast<const char*>(&lows) + lane, INT8_DEPTHS);
      }
    } else {
      std::memcpy(static_cast<Factor*>(out) + i, &lows, sizeof lows);
    }
  });
  return reduce(sums, [](Bits a, Bits b) INLINE_LAMBDA { return a + b; });
}

// Inputs are quantized with the matrix's own scale and offset if it has them, and otherwise row by row, so
// that the largest magnitude becomes `levels`, after the Hadamard transform if the matrix is `rotated`. Sums
// are exact. Integers have no NaN, so the row's scale carries it.
template <class Storage>
void integer_product(ThreadPool& pool, Index rows, const float* x, Index x_stride, const int32_t* starts,
                     Index count, const int32_t* sources, const void* matrices, const float* biases,
                     Index columns, Index depth, float* out, const float* scales, const int32_t* sum_biases,
                     const float* input_scales, const float* input_offsets, double levels, Index rotated) {
  const Groups groups(rows, starts, count, sources);
  const Index words = round_up(depth, INT8_DEPTHS) / sizeof(Storage);  // of one row's inputs
  const Index stride = Groups::buffer_stride(words),
              rotated_stride = rotated ? Groups::buffer_stride(depth) : 0;
  float* rotated_rows =
      pool.scratch(pool.size() * (rotated_stride + TILE_ROWS * stride) + rows * (words + 2));
  float* buffers = rotated_rows + pool.size() * rotated_stride;
  float* packed = buffers + pool.size() * TILE_ROWS * stride;
  auto* quantized = reinterpret_cast<QuantizedRow*>(packed + rows * words);
  const float most = Index(levels);
  groups.pack_inputs(
      pool, x, x_stride, words, packed, [&](const Group& group, Index row, Index source, Index buffer_index) {
        float* buffer = buffers + buffer_index * stride;
        const float* values = x + source * x_stride;
        if (rotated) {
          float* own = rotated_rows + buffer_index / TILE_ROWS * rotated_stride;
          hadamard(values, depth, own);
          values = own;
        }
        const float peak = largest_magnitude(values, depth);
        const float scale = input_scales ? (std::isnan(peak) ? peak : 1) : peak / float(levels);
        const float step = input_scales ? input_scales[group.matrix] : scale > 0 ? scale : 1;
        const float offset = input_scales ? input_offsets[group.matrix] : 0;
        quantized[row] = {scale,
                          WEIGHT_OFFSET * quantize<Storage>(values, depth, step, offset, most, buffer)};
        return buffer;
      });
  groups.for_tasks(
      pool, columns,
      [&](const Group& group, Index first_tile, Index end_tile, Index first_panel, Index end_panel, Index) {
        const Index overall = group.matrix * columns;
        const Product<Storage> product{
            packed + group.first_row * words,
            static_cast<const Storage*>(matrices) + group.matrix * round_up(columns, PANEL) * words,
            advance(biases, overall),
            out + group.first_row * columns,
            group.tiles,
            columns,
            columns,
            words,
            {advance(sum_biases, overall), quantized + group.first_row, scales + overall}};
        product.run(first_tile, end_tile, first_panel, end_panel);
      });
}

void linear_int8(ThreadPool& pool, Index rows, const float* x, Index x_stride, const int32_t* starts,
                 Index count, const int32_t* sources, const void* matrices, const float* biases,
                 Index columns, Index depth, float* out, const float* scales, const int32_t* sum_biases,
                 const float* input_scales, const float* input_offsets, double levels, Index rotated) {
  if (levels > MOST_LEVELS)
    throw Failure("An integer product takes at most " + std::to_string(MOST_LEVELS) + " levels.");
  const auto product = Index(levels) > INT8_MAX ? integer_product<WideInt8> : integer_product<Int8Word>;
  product(pool, rows, x, x_stride, starts, count, sources, matrices, biases, columns, depth, out, scales,
          sum_biases, input_scales, input_offsets, levels, rotated);
}
FUSING_KERNEL(linear_int8);

}  // namespace
}  // namespace jumar
