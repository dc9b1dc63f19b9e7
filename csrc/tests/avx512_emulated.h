// simd/avx512.h on a CPU with AVX2, its intrinsics replaced by SIMDe's.
#pragma once

#include <immintrin.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/loadu.h>
#include <simde/x86/avx512/set1.h>

// SIMDe 0.7 lacks the conversions, so they go lane by lane, those of half precision through F16C.
namespace emulated {

using Floats = float __attribute__((vector_size(64)));

inline Floats widen(unsigned mask, __m256i halves) {
  Floats all;
  for (int i = 0; i < 16; ++i) all[i] = mask >> i & 1 ? _cvtsh_ss(((__v16hu)halves)[i]) : 0;
  return all;
}

inline __v16si widen_bytes(unsigned mask, __m128i bytes) {
  __v16si all;
  for (int i = 0; i < 16; ++i) all[i] = mask >> i & 1 ? ((__v16qs)bytes)[i] : 0;
  return all;
}

template <int ROUNDING>
__m256i narrow(unsigned mask, Floats all) {
  __v16hu halves;
  for (int i = 0; i < 16; ++i) halves[i] = mask >> i & 1 ? _cvtss_sh(all[i], ROUNDING) : 0;
  return (__m256i)halves;
}

}  // namespace emulated

#undef _mm512_maskz_cvtps_ph  // a macro without optimization
#define _mm512_maskz_cvtps_ph(mask, value, rounding) emulated::narrow<rounding>(mask, value)
#define _mm512_maskz_cvtph_ps emulated::widen
#define _mm512_maskz_cvtepi8_epi32 emulated::widen_bytes
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32
#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_loadu_si512 simde_mm512_loadu_si512
#define _mm512_set1_ps simde_mm512_set1_ps

#include "simd/avx512.h"
