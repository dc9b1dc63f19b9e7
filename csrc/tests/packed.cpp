// Packed matrices: writing them, looking their rows up, and multiplying by them.
#include <algorithm>

#include "harness.h"

namespace {

constexpr Index SCALES_FLOAT32 = 0, SCALES_FLOAT16 = 1, SCALES_BFLOAT16 = 2, SCALES_INT8 = 3;
enum Values { INTEGERS, TABLE, FP8 };
enum Offsets { NONE, ZEROS, MINIMUMS };

struct Packing {
  Index bits, group_size, block_size, zero, scale_type, values, offsets, table[16] = {};
};

// Small integers, which every type holds exactly. Those for fp16 must be above zero.
struct Table {
  Ints values;
  Bytes bytes;

  Table(Index count, Index type, int32_t least, int32_t most) : values(random_ints(count, least, most)) {
    for (int32_t value : values) {
      const float wide = value;
      uint32_t bits;
      std::memcpy(&bits, &wide, sizeof bits);
      const uint32_t forms[] = {bits, (bits - (112u << 23)) >> 13, bits >> 16, uint32_t(value)};
      const int size = type == SCALES_FLOAT32 ? 4 : type == SCALES_INT8 ? 1 : 2;
      for (int i = 0; i < size; ++i) bytes.push_back(forms[type] >> 8 * i);
    }
  }
};

double value_of(const Packing& packing, int code) {
  if (packing.values != FP8) return packing.values == TABLE ? packing.table[code] : code - packing.zero;
  const int exponent = code >> 3 & 15, mantissa = code & 7;
  return (code & 128 ? -1 : 1) * std::ldexp(exponent ? 8 + mantissa : 2 * mantissa, exponent - 10);
}

void check(const Kernels& kernels, const Packing& packing, Index depth) {
  const Index columns = 2 * kernels.panel + 3, groups = depth / packing.group_size;
  const Index blocks = packing.block_size ? depth / packing.block_size : 0;
  const bool integer = packing.scale_type == SCALES_INT8, minimums = packing.offsets == MINIMUMS;
  const Index outer = integer ? SCALES_FLOAT16 : SCALES_FLOAT32;
  const Table scales(columns * groups, packing.scale_type, integer ? -128 : 1, 127);
  const Table offsets(packing.offsets ? columns * groups : 0, minimums ? packing.scale_type : SCALES_INT8, 1,
                      63);
  const Table block_scales(columns * blocks, outer, 1, 3),
      block_offsets(minimums * columns * blocks, outer, 1, 3);
  // The first two columns and rows make the largest integer sums. FP8 has none, and a float sum of equal
  // terms rounds the same way at every step, where the bound below is for roundings that are independent.
  Ints codes = random_ints(columns * depth, 0, (1 << packing.bits) - 1);
  for (Index i = 0; packing.values != FP8 && i < 2 * depth; ++i)
    codes[i] = i < depth ? 0 : (1 << packing.bits) - 1;
  for (int32_t& code : codes) code -= packing.values == FP8 && code % 128 == 127;  // which is NaN

  std::vector<double> weights;
  double largest = 0;
  for (Index i = 0; i < columns * depth; ++i) {
    const Index g = i / packing.group_size, b = blocks ? i / packing.block_size : 0;
    const double scale = scales.values[g] * (blocks ? block_scales.values[b] : 1);
    const double minimum = minimums ? offsets.values[g] * (blocks ? block_offsets.values[b] : 1) : 0;
    weights.push_back(
        (value_of(packing, codes[i]) - (packing.offsets == ZEROS ? offsets.values[g] : 0)) * scale - minimum);
    largest = std::max(largest, std::abs(weights.back()));
  }

  // Two planes where a file would have two, in runs of 16 bytes or of one.
  const Index low_bits = packing.bits == 3 ? 2 : packing.bits == 8 || packing.bits == 2 ? packing.bits : 4;
  const Index high_bits = packing.bits - low_bits, run = depth % 64 ? 1 : 16;
  const auto plane = [&](Index bits, Index shift, Index run) {
    Bytes bytes(columns * depth * bits / 8);
    for (Index i = 0; bits && i < columns * depth; ++i) {
      bytes[i / (run * 8 / bits) * run + i % run] |= (codes[i] >> shift & ((1 << bits) - 1))
                                                     << i / run * bits % 8;
    }
    return bytes;
  };
  const Bytes low = plane(low_bits, 0, run), high = plane(high_bits, low_bits, 1);
  const Index low_bytes = depth * low_bits / 8, high_bytes = depth * high_bits / 8;
  Index panel_bytes = 0;
  kernels.run("packed_panel_bytes", 1, {&packing, depth, &panel_bytes});
  Bytes matrix(3 * panel_bytes);
  kernels.run("pack_codes", columns,
              {&packing,
               depth,
               matrix,
               0,
               low,
               low_bytes,
               0,
               low_bytes,
               low_bits,
               run,
               high,
               high_bytes,
               0,
               high_bytes,
               high_bits,
               1,
               scales.bytes,
               offsets.bytes,
               block_scales.bytes,
               block_offsets.bytes});

  const Ints ids = {4, 5, 6, int32_t(columns + 4), int32_t(columns + 5)};
  Floats found(ids.size() * depth, NAN);
  kernels.run("embed_packed", ids.size(), {ids, &packing, matrix, Ints{}, 5, columns, depth, found});
  for (Index i = 0; i < Index(found.size()); ++i) {
    const Index column = ids[i / depth] - 5;
    expect_near(found[i], column >= 0 && column < columns ? weights[column * depth + i % depth] : 0, 0);
  }

  // Every row reaches the largest level, so no input rounds.
  constexpr Index ROWS = 27, PEAK = 32639;
  const Ints levels = random_ints(ROWS * depth, -PEAK, PEAK);
  Floats x(levels.begin(), levels.end()), whole(ROWS * columns, NAN);
  for (Index i = 0; i < ROWS * depth; ++i)
    x[i] = i < depth ? -PEAK : i < 2 * depth || i % depth == i / depth ? PEAK : x[i];
  const Floats bias = random_floats(columns, 1e6);
  const auto multiply = [&](Index rows, Floats& out) {
    kernels.run("linear_packed", rows,
                {x, depth, Ints{}, 1, Ints{}, matrix, bias, columns, depth, out, columns, &packing, Ints{}});
  };
  multiply(ROWS, whole);
  for (Index i = 0; i < ROWS * columns; ++i) {
    double sum = bias[i % columns];
    for (Index k = 0; k < depth; ++k) sum += x[i / columns * depth + k] * weights[i % columns * depth + k];
    expect_near(whole[i], sum, 2 * std::sqrt(depth) * ROUNDING * (depth * PEAK * largest + 1e6));
  }
  for (Index rows = 1; rows <= 13; ++rows) {
    Floats out(rows * columns, NAN);
    multiply(rows, out);
    expect_same_bits(out.data(), whole.data(), rows * columns);
  }
}

}  // namespace

void check_packed(const Kernels& kernels) {
  check(kernels, {4, 32, 256, 0, SCALES_INT8, INTEGERS, MINIMUMS}, 4352);
  check(kernels, {5, 32, 128, 0, SCALES_INT8, INTEGERS, MINIMUMS}, 384);
  check(kernels, {6, 16, 256, 32, SCALES_INT8, INTEGERS, NONE}, 256);
  check(kernels, {3, 16, 64, 4, SCALES_INT8, INTEGERS, NONE}, 320);
  check(kernels, {2, 16, 256, 0, SCALES_INT8, INTEGERS, MINIMUMS}, 256);
  check(kernels, {4, 128, 0, 0, SCALES_BFLOAT16, INTEGERS, ZEROS}, 384);
  check(kernels, {5, 16, 0, 16, SCALES_FLOAT16, INTEGERS, NONE}, 48);
  check(kernels, {8, 528, 0, 0, SCALES_FLOAT32, INTEGERS, ZEROS}, 528);
  check(kernels, {5, 32, 0, 16, SCALES_FLOAT16, INTEGERS, NONE}, 288);
  check(kernels, {8, 32, 0, 128, SCALES_FLOAT16, INTEGERS, NONE}, 96);
  check(kernels, {8, 16, 0, 0, SCALES_FLOAT32, INTEGERS, ZEROS}, 48);
  check(kernels, {8, 272, 0, 0, SCALES_FLOAT32, FP8, NONE}, 272);
  check(
      kernels,
      {4, 16, 304, 0, SCALES_FLOAT16, TABLE, NONE, {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}},
      304);
  check(
      kernels,
      {4, 32, 0, 0, SCALES_FLOAT16, TABLE, NONE, {-128, -90, -7, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 20, 99, 127}},
      64);
}
