// Packing, embeddings and the three kinds of matrix product.
#include <algorithm>

#include "harness.h"

namespace {

struct Shape {
  Index rows, columns, depth;
};

std::vector<Shape> shapes(Index panel) {
  // Several row blocks and depth blocks; many strips; and depths that end inside an int8 word.
  std::vector<Shape> all{{131, 5, 1103}, {1, 70 * panel + 1, 9}, {3, 7, 1}, {2, 7, 2}, {9, panel, 64}};
  // Every tile height, alone and among others, over enough panels for the widest tile and a ragged one.
  for (Index rows = 1; rows <= 25; ++rows) all.push_back({rows, 9 * panel + rows, 20 + rows});
  return all;
}

// Values that the type holds exactly, as its bytes.
Bytes encode(const Floats& values, Storage storage) {
  Bytes bytes(values.size() * bytes_of(storage));
  for (size_t i = 0; i < values.size(); ++i) {
    uint32_t bits;
    std::memcpy(&bits, &values[i], sizeof bits);
    if (storage == BFLOAT16) bits >>= 16;
    if (storage == FLOAT16) {
      const float magnitude = std::abs(values[i]);
      const int exponent = std::max(std::ilogb(magnitude), -14);
      bits = (bits >> 16 & 0x8000) | (((exponent + 14) << 10) + int(std::ldexp(magnitude, 10 - exponent)));
    }
    std::memcpy(&bytes[i * bytes_of(storage)], &bits, bytes_of(storage));
  }
  return bytes;
}

Bytes pack(const Kernels& kernels, const Bytes& source, Storage storage, Index columns, Index depth) {
  const Index padded = round_up(depth, storage == BFLOAT16 ? kernels.bfloat16_depths : 1);
  Bytes matrix(round_up(columns, kernels.panel) * padded * bytes_of(storage), 0xff);
  kernels.run("pack_matrix", columns, {source, depth, matrix, storage, 0, depth});
  return matrix;
}

// A word of int8 depths is packed as a float of its size is.
Bytes pack_int8(const Kernels& kernels, const Ints& weights, Index columns, Index depth) {
  const Storage word = kernels.int8_depths == 2 ? FLOAT16 : FLOAT32;
  const Index padded = round_up(depth, bytes_of(word));
  Bytes source(columns * padded);
  for (Index i = 0; i < columns * depth; ++i) source[i / depth * padded + i % depth] = uint8_t(weights[i]);
  return pack(kernels, source, word, columns, padded / bytes_of(word));
}

// Runs a product on all rows, and again on a few of them alone, which must give the same bits.
template <class... Rest>
Floats multiply(const Kernels& kernels, const char* name, Shape shape, const Floats& x, const Bytes& matrix,
                const Floats& bias, const Rest&... rest) {
  const auto run = [&](Index first, Index rows) {
    Floats out(rows * shape.columns, NAN);
    kernels.run(name, rows,
                {&x[first * shape.depth], shape.depth, nullptr, 1, nullptr, matrix, bias, shape.columns,
                 shape.depth, out, rest...});
    return out;
  };
  const Floats out = run(0, shape.rows);
  for (Index row : {Index(0), shape.rows / 2, shape.rows - 1}) {
    expect_same_bits(run(row, 1).data(), &out[row * shape.columns], shape.columns);
  }
  return out;
}

void expect_product(Shape shape, const Floats& out, const Floats& x, const Floats& weights,
                    const float* bias) {
  const auto [rows, columns, depth] = shape;
  for (Index i = 0; i < rows * columns; ++i) {
    double sum = bias ? bias[i % columns] : 0, magnitude = std::abs(sum);
    for (Index k = 0; k < depth; ++k) {
      const double term = double(x[i / columns * depth + k]) * weights[i % columns * depth + k];
      sum += term;
      magnitude += std::abs(term);
    }
    expect_near(out[i], sum, (depth + 1) * ROUNDING * magnitude);
  }
}

void check_floats(const Kernels& kernels, Shape shape, Storage storage) {
  const auto [rows, columns, depth] = shape;
  const Floats x = random_floats(rows * depth), bias = random_floats(columns);
  Floats weights = random_floats(columns * depth);
  for (float& weight : weights) weight = rounded(weight, storage);
  const Bytes matrix = pack(kernels, encode(weights, storage), storage, columns, depth);
  Floats inputs = x;
  for (float& input : inputs) input = rounded(input, input_type(kernels, storage));
  expect_product(shape, multiply(kernels, "linear", shape, x, matrix, bias, storage), inputs, weights,
                 bias.data());

  const Index first_id = 2;
  const Ints ids = random_ints(rows, 0, columns + 2 * first_id);
  Floats out(rows * depth, NAN);
  kernels.run("embed", rows, {ids, matrix, storage, first_id, columns, depth, out});
  for (Index i = 0; i < rows * depth; ++i) {
    const Index column = ids[i / depth] - first_id;
    expect_near(out[i], column >= 0 && column < columns ? weights[column * depth + i % depth] : 0, 0);
  }
}

// Every result must have the bits of the plain matrix's. One weight in `rarity` is an exception.
void check_compressed(const Kernels& kernels, Shape shape, int rarity) {
  const auto [rows, columns, depth] = shape;
  const Index panels = ceil_div(columns, kernels.panel), padded = panels * kernels.panel;
  const Floats x = random_floats(rows * depth), bias = random_floats(columns);
  Floats weights = random_floats(padded * depth);
  const Ints draws = random_ints(padded * depth, 0, rarity - 1),
             binades = random_ints(padded * depth, 12, 140);
  for (Index i = 0; i < padded * depth; ++i)
    weights[i] = rounded(std::ldexp(weights[i], i / depth % 40 - 20 - (draws[i] ? 0 : binades[i])), BFLOAT16);
  const Bytes plain = pack(kernels, encode(weights, BFLOAT16), BFLOAT16, padded, depth);
  Bytes matrix = plain;
  Index panel_bytes = -1;
  kernels.run("compress_matrix", panels, {matrix, depth, &panel_bytes});
  if (rarity < 10 || depth % 16)
    return expect(panel_bytes == 0 && matrix == plain, "it must be left as it is");
  expect(panel_bytes > 0, "it was not compressed");
  expect(std::all_of(matrix.begin() + panels * panel_bytes, matrix.end(), [](uint8_t byte) { return !byte; }),
         "the rest is not zeros");
  matrix = Bytes(matrix.begin(), matrix.begin() + panels * panel_bytes);
  expect(multiply(kernels, "linear_compressed", shape, x, matrix, bias, panel_bytes) ==
             multiply(kernels, "linear", shape, x, plain, bias, BFLOAT16),
         "it differs from the plain product");

  Ints ids(columns + 2);
  std::iota(ids.begin(), ids.end(), 0);
  Floats out(ids.size() * depth, NAN), expected = out;
  kernels.run("embed", ids.size(), {ids, plain, BFLOAT16, 1, columns, depth, expected});
  kernels.run("embed_compressed", ids.size(), {ids, matrix, panel_bytes, 1, columns, depth, out});
  expect_same_bits(out.data(), expected.data(), out.size());
}

void check_int8_weights(const Kernels& kernels, Shape shape) {
  const auto [rows, columns, depth] = shape;
  const Index spans = depth % 3 ? 1 : 3;
  const Floats x = random_floats(rows * depth), bias = random_floats(columns);
  const Floats scales = random_floats(columns * spans), offsets = random_floats(columns * spans, 8);
  const Ints levels = random_ints(columns * depth, -128, 127);
  Floats weights(columns * depth);
  for (Index i = 0; i < columns * depth; ++i) {
    weights[i] = (levels[i] - offsets[i / (depth / spans)]) * scales[i / (depth / spans)];
  }
  const Bytes matrix = pack_int8(kernels, levels, columns, depth);
  const Floats out = multiply(kernels, "linear_int8_weights", shape, x, matrix, bias, scales, offsets, spans);
  expect_product(shape, out, x, weights, bias.data());
}

// Inputs of up to `most` levels, with a fixed scale or one for each row. No error is allowed.
void check_integers(const Kernels& kernels, Shape shape, int most, bool fixed, bool rotated = false) {
  const auto [rows, columns, depth] = shape;
  const Floats bias = random_floats(columns), scales = random_floats(columns);
  const Ints sum_bias = random_ints(columns, -9999, 9999);
  const float step = 1.0f / 200, offset = 3;  // so that both ends are clamped
  Floats x = random_floats(rows * depth);
  Ints weights = random_ints(columns * depth, -128, 127);
  // The largest sum there can be, which an instruction that saturates gets wrong.
  std::fill_n(x.begin(), depth, -1.0f);
  std::fill_n(weights.begin(), depth, -128);
  const Floats out = multiply(kernels, "linear_int8", shape, x, pack_int8(kernels, weights, columns, depth),
                              bias, scales, fixed ? sum_bias.data() : nullptr, fixed ? &step : nullptr,
                              fixed ? &offset : nullptr, double(most), int(rotated));
  if (rotated) x = hadamard(x, depth, 256);
  for (Index row = 0; row < rows; ++row) {
    float row_step = 0;
    for (Index k = 0; k < depth; ++k) row_step = std::max(row_step, std::abs(x[row * depth + k]) / most);
    Ints levels(depth);
    for (Index k = 0; k < depth; ++k) {
      const float level = fixed ? x[row * depth + k] / step + offset : x[row * depth + k] / row_step;
      levels[k] = std::clamp(int(std::nearbyint(level)), -most - 1, most);
    }
    for (Index column = 0; column < columns; ++column) {
      Index sum = fixed ? sum_bias[column] : 0;
      for (Index k = 0; k < depth; ++k) sum += levels[k] * weights[column * depth + k];
      const float expected = float(sum) * (fixed ? 1 : row_step) * scales[column] + bias[column];
      expect_near(out[row * columns + column], expected, 0);
    }
  }
}

void check_conversion(const Kernels& kernels, Shape shape, Storage storage, bool rotated = false) {
  const auto [rows, columns, depth] = shape;
  Floats weights = random_floats(columns * depth), scales(columns, NAN), out(rows * depth, NAN);
  for (float& weight : weights) weight = rounded(weight, storage);
  std::vector<int8_t> levels(columns * depth);
  kernels.run("quantize_rows", columns,
              {encode(weights, storage), depth, storage, depth, int(rotated), levels, scales});
  if (rotated) weights = hadamard(weights, depth, 256);
  for (Index column = 0; column < columns; ++column) {
    const float* row = &weights[column * depth];
    float largest = 0;
    for (Index k = 0; k < depth; ++k) largest = std::max(largest, std::abs(row[k]));
    expect_near(scales[column], largest / 127, 0);
    for (Index k = 0; k < depth; ++k)
      expect_near(levels[column * depth + k], std::nearbyint(row[k] / scales[column]), 0);
  }

  const Ints ids = random_ints(rows, 0, columns + 1);
  const Bytes matrix = pack_int8(kernels, Ints(levels.begin(), levels.end()), columns, depth);
  kernels.run("embed_int8", rows, {ids, matrix, scales, int(rotated), 1, columns, depth, out});
  Floats expected(rows * depth);
  for (Index i = 0; i < rows * depth; ++i) {
    const Index column = ids[i / depth] - 1;
    if (column >= 0 && column < columns) expected[i] = levels[column * depth + i % depth] * scales[column];
  }
  if (rotated) expected = hadamard(expected, depth, 256);
  for (Index i = 0; i < rows * depth; ++i) expect_near(out[i], expected[i], 0);
}

// Three matrices, of which the second has no rows.
void check_groups(const Kernels& kernels) {
  const Index rows = 14, columns = kernels.panel, depth = 11;
  const Ints starts{0, 3, 3, rows}, sources = random_ints(rows, 0, 4);
  const Floats x = random_floats(5 * depth), weights = random_floats(3 * columns * depth);
  const Bytes matrices = pack(kernels, encode(weights, FLOAT32), FLOAT32, 3 * columns, depth);
  Floats out(rows * columns, NAN);
  kernels.run("linear", rows,
              {x, depth, starts, 3, sources, matrices, nullptr, columns, depth, out, FLOAT32});
  const auto part = [](const Floats& all, Index index, Index size) {
    return Floats(all.begin() + index * size, all.begin() + (index + 1) * size);
  };
  for (Index row = 0; row < rows; ++row) {
    expect_product({1, columns, depth}, part(out, row, columns), part(x, sources[row], depth),
                   part(weights, row < starts[1] ? 0 : 2, columns * depth), nullptr);
  }
}

// Each head's inputs have a gap after them.
void check_heads(const Kernels& kernels, Index rows) {
  const Index heads = 3, columns = kernels.panel + 3, depth = 11, head_stride = depth + 2;
  const Floats x = random_floats(rows * heads * head_stride), biases = random_floats(heads * columns);
  std::vector<Floats> weights;
  Bytes matrices;
  for (Index head = 0; head < heads; ++head) {
    weights.push_back(random_floats(columns * depth));
    const Bytes matrix = pack(kernels, encode(weights.back(), FLOAT32), FLOAT32, columns, depth);
    matrices.insert(matrices.end(), matrix.begin(), matrix.end());
  }
  Floats out(rows * heads * columns, NAN);
  kernels.run("linear_by_head", rows,
              {x, heads * head_stride, head_stride, heads, matrices, biases, columns, depth, out, FLOAT32});
  for (Index i = 0; i < rows * heads; ++i) {
    const float *input = &x[i * head_stride], *result = &out[i * columns];
    expect_product({1, columns, depth}, Floats(result, result + columns), Floats(input, input + depth),
                   weights[i % heads], &biases[i % heads * columns]);
  }
}

}  // namespace

void check_matrices(const Kernels& kernels) {
  for (const Shape& shape : shapes(kernels.panel)) {
    for (Storage storage : STORAGES) check_floats(kernels, shape, storage);
    for (Storage storage : STORAGES) check_conversion(kernels, shape, storage);
    check_int8_weights(kernels, shape);
    check_integers(kernels, shape, 127, true);
    // The last is as many levels as the kernel takes, or as keep every sum within int32.
    for (Index most : {Index(127), Index(128), std::min<Index>(32639, INT32_MAX / 128 / shape.depth)}) {
      check_integers(kernels, shape, most, false);
    }
  }
  for (const Shape& shape :
       {Shape{1, 5 * kernels.panel + 1, 64}, Shape{19, 7, 384}, Shape{3, 2, 512}, Shape{70, 3, 4160}}) {
    for (Storage storage : STORAGES) check_conversion(kernels, shape, storage, true);
    for (int most : {127, 128}) check_integers(kernels, shape, most, false, true);
  }
  if (kernels.bfloat16_depths == 2) {
    for (Index rows = 1; rows <= 25; ++rows)
      check_compressed(kernels, {rows, 2 * kernels.panel + rows, 128 + 16 * rows}, 300);
    // Several blocks of rows, of depths and of panels to move; then many exceptions, too many, and a ragged
    // depth.
    for (const Shape& shape : {Shape{140, 5, 2320}, Shape{3, 40 * kernels.panel, 528}})
      check_compressed(kernels, shape, 300);
    for (int rarity : {100, 4}) check_compressed(kernels, {14, 40, 1040}, rarity);
    check_compressed(kernels, {2, 40, 1032}, 300);
  }
  check_groups(kernels);
  for (Index rows : {1, 19}) check_heads(kernels, rows);
}
