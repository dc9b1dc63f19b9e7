// The tile's scale groups, on a storage type of 4-bit weights that is compiled into the driver itself.
#include "harness.h"
#include "kernels/product.h"

namespace jumar {
namespace {

constexpr Index GROUP = 32;

// weight = level * scale + offset. A panel row is the levels, two steps to a byte, then PANEL scales and
// PANEL offsets. A group of inputs is their levels, then their scale and the sum of their values.
struct Int4Group : IntegerArithmetic {
  uint8_t bytes[GROUP / 2 + 2 * sizeof(float)];
  static constexpr Index GROUP_STEPS = GROUP / DEPTHS, INPUT_WORDS = GROUP_STEPS + 2;
  static constexpr Index SCALES = PANEL * GROUP / 2 / sizeof(float);

  static PanelRow read(const Int4Group* from, int step) {
    const PanelRow both = Int8Word::read(reinterpret_cast<const Int8Word*>(from) + step / 2 * PANEL);
    constexpr uint32_t NIBBLES = DEPTHS == 4 ? 0x0f0f0f0f : 0x000f000f;
    return {(Vec)((Bits)both.low >> step % 2 * 4 & NIBBLES),
            (Vec)((Bits)both.high >> step % 2 * 4 & NIBBLES)};
  }

  static PanelRow add_group(PanelRow total, PanelRow sums, const Int4Group* from, const float* input,
                            Index gap) {
    const auto add = [&](Vec before, Vec sum, const float* scales) {
      return before + __builtin_convertvector((Ints)sum, Vec) * load(scales) * input[0] +
             load(scales + PANEL) * input[gap];
    };
    const float* scales = reinterpret_cast<const float*>(from) + SCALES;
    return {add(total.low, sums.low, scales), add(total.high, sums.high, scales + LANES)};
  }
};

// All values are small integers, so no sum rounds.
void check(Index rows, Index columns, Index groups) {
  constexpr Index DEPTHS = Int4Group::DEPTHS, WORDS = Int4Group::INPUT_WORDS;
  const Index depth = groups * GROUP, panels = ceil_div(columns, PANEL);
  const ::Ints levels = random_ints(columns * depth, 0, 15), inputs = random_ints(rows * depth, -9, 9);
  const ::Ints scales = random_ints(columns * groups, 1, 3), offsets = random_ints(columns * groups, -9, 0);
  const ::Ints input_scales = random_ints(rows * groups, 1, 3);

  Floats matrix(panels * groups * PANEL * sizeof(Int4Group) / sizeof(float));
  for (Index i = 0; i < columns * depth; ++i) {
    const Index column = i / depth % PANEL, step = i % GROUP / DEPTHS;
    float* row = &matrix[(i / depth / PANEL * groups + i % depth / GROUP) * (Int4Group::SCALES + 2 * PANEL)];
    reinterpret_cast<uint8_t*>(row)[(step / 2 * PANEL + column) * DEPTHS + i % DEPTHS] |= levels[i]
                                                                                          << step % 2 * 4;
    row[Int4Group::SCALES + column] = scales[i / GROUP];
    row[Int4Group::SCALES + PANEL + column] = offsets[i / GROUP];
  }

  const RowTiles tiles(rows);
  Floats packed(rows * groups * WORDS), out(rows * columns, NAN);
  for (Index tile = 0; tile < tiles.count; ++tile) {
    const Index first = tiles.start(tile), height = tiles.height(tile);
    for (Index i = first * depth; i < (first + height) * depth; ++i) {
      float* words = &packed[(first * groups + i % depth / GROUP * height) * WORDS + i / depth - first];
      const Factor level = inputs[i];
      std::memcpy(reinterpret_cast<Factor*>(words + i % GROUP / DEPTHS * height) + i % DEPTHS, &level,
                  sizeof level);
      words[(WORDS - 2) * height] = input_scales[i / GROUP];
      words[(WORDS - 1) * height] += inputs[i] * input_scales[i / GROUP];
    }
  }

  const auto* stored = reinterpret_cast<const Int4Group*>(matrix.data());
  Product<Int4Group>{packed.data(), stored, nullptr, out.data(), tiles, columns, columns, groups, {}}.run(
      0, tiles.count, 0, panels);
  for (Index i = 0; i < rows * columns; ++i) {
    Index sum = 0;
    for (Index k = 0; k < depth; ++k) {
      const Index x = i / columns * depth + k, w = i % columns * depth + k;
      sum += inputs[x] * input_scales[x / GROUP] * (levels[w] * scales[w / GROUP] + offsets[w / GROUP]);
    }
    expect_near(out[i], sum, 0);
  }
}

}  // namespace
}  // namespace jumar

void check_scale_groups() {
  for (Index rows = 1; rows <= 13; ++rows) jumar::check(rows, 5 * jumar::PANEL + 1, 3);
  jumar::check(70, 3, 50);  // in several depth blocks
}
