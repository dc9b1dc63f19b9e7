// 64-bit Arm with the dot product extension: Kunpeng 920, Graviton 2, Apple M1 and later.
#pragma once

#include <arm_neon.h>

#include <cstdint>

namespace jumar {

constexpr int LANES = 4;
constexpr int REGISTERS = 32;

using Vec = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Bits = uint32_t __attribute__((vector_size(4 * LANES)));

inline Vec splat(float x) { return vdupq_n_f32(x); }
inline Vec mul_add(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }

// 2 * LANES int8 values, as two int16 a lane.
inline Ints load_int8_pairs(const void* from) {
  return (Ints)vmovl_s8(vld1_s8(static_cast<const int8_t*>(from)));
}

// Adds each lane's two int16 products, exactly.
inline Ints mul_add_pairs(Ints a, Ints b, Ints c) {
  const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
  return c + vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

inline Vec load_half(const void* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(static_cast<const uint16_t*>(from))));
}

inline void store_half(void* to, Vec value) {
  vst1_u16(static_cast<uint16_t*>(to), vreinterpret_u16_f16(vcvt_f16_f32(value)));
}

}  // namespace jumar
