// Any CPU: 128-bit vectors in the compiler's own vector extension.
#pragma once

#include <cstdint>
#include <cstring>

namespace jumar {

constexpr int LANES = 4;
constexpr int TILE_ROWS = 6;  // 12 sums in 16 registers
constexpr int L2_BYTES = 512 << 10;

using Vec = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Bits = uint32_t __attribute__((vector_size(4 * LANES)));
using HalfBits = uint16_t __attribute__((vector_size(2 * LANES)));

inline Vec splat(float x) { return Vec{x, x, x, x}; }
inline Vec mul_add(Vec a, Vec b, Vec c) { return a * b + c; }

using Factor = int16_t;  // what integer products multiply
constexpr int WEIGHT_OFFSET = 0;

// 2 * LANES int8 values, as two int16 a lane.
inline Ints load_factors(const void* from) {
  int8_t __attribute__((vector_size(2 * LANES))) bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  using Shorts = int16_t __attribute__((vector_size(4 * LANES)));
  return (Ints) __builtin_convertvector(bytes, Shorts);
}

// Adds each lane's two int16 products, exactly.
inline Ints mul_add_factors(Ints a, Ints b, Ints c) {
  const auto low = [](Ints pairs) { return (Ints)((Bits)pairs << 16) >> 16; };
  return c + low(a) * low(b) + (a >> 16) * (b >> 16);
}

// LANES int8 values, one a lane.
inline Ints load_bytes(const void* from) {
  const int8_t* bytes = static_cast<const int8_t*>(from);
  return Ints{bytes[0], bytes[1], bytes[2], bytes[3]};
}

inline Vec load_half(const void* from) {
  HalfBits halves;
  std::memcpy(&halves, from, sizeof halves);
  const Bits bits = __builtin_convertvector(halves, Bits);
  const Bits magnitude = bits & 0x7fff;
  // Moved into place, exponent and mantissa read as a float that is 2^112 too small.
  const Vec normal = (Vec)(magnitude << 13) * 0x1p112f;
  // Subnormals are built by subtraction, as arithmetic on subnormal floats is slow on many CPUs.
  const Vec subnormal = (Vec)(magnitude | 0x3f000000) - 0.5f;
  const Bits finite = (Bits)(magnitude < 0x400 ? subnormal : normal);
  return (Vec)((magnitude >= 0x7c00 ? finite | 0x7f800000 : finite) | (bits & 0x8000) << 16);
}

inline void store_half(void* to, Vec value) {
  const Bits magnitude = (Bits)value & 0x7fffffff;
  const Bits normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Adding one half leaves the value, rounded to a multiple of 2^-24, in the low bits.
  const Bits subnormal = (Bits)((Vec)magnitude + 0.5f) & 0x7ff;
  Bits bits = magnitude < (113u << 23) ? subnormal : normal;
  bits = magnitude >= (143u << 23) ? Bits{} + 0x7c00 : bits;
  bits = magnitude > 0x7f800000 ? Bits{} + 0x7e00 : bits;
  const HalfBits halves = __builtin_convertvector(bits | ((Bits)value >> 16 & 0x8000), HalfBits);
  std::memcpy(to, &halves, sizeof halves);
}

}  // namespace jumar
