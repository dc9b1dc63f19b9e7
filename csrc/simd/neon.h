// 64-bit Arm with the dot product extension: Kunpeng 920, Graviton 2, Apple M1 and later.
#pragma once

#include <arm_neon.h>

#include <cstdint>
#include <cstring>

namespace jumar {

constexpr int LANES = 4;
constexpr int TILE_ROWS = 8;  // 16 sums fill four units of latency four
constexpr int L2_BYTES = 512 << 10;

using Vec = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Bits = uint32_t __attribute__((vector_size(4 * LANES)));

inline Vec splat(float x) { return vdupq_n_f32(x); }
inline Vec mul_add(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }

using Factor = int8_t;  // what integer products multiply
constexpr int WEIGHT_OFFSET = 0;

// 4 * LANES int8 values, four a lane.
inline Ints load_factors(const void* from) { return (Ints)vld1q_s8(static_cast<const int8_t*>(from)); }

// Adds each lane's four int8 products, exactly.
inline Ints mul_add_factors(Ints a, Ints b, Ints c) { return vdotq_s32(c, (int8x16_t)b, (int8x16_t)a); }

// LANES int8 values, one a lane.
inline Ints load_bytes(const void* from) {
  uint32_t bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  return (Ints)vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(bytes))));
}

inline Vec load_half(const void* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(static_cast<const uint16_t*>(from))));
}

inline void store_half(void* to, Vec value) {
  vst1_u16(static_cast<uint16_t*>(to), vreinterpret_u16_f16(vcvt_f16_f32(value)));
}

}  // namespace jumar
