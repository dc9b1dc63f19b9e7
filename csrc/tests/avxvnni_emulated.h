// simd/avxvnni.h on a CPU with AVX2, its one newer intrinsic replaced by SIMDe's of the same meaning.
#pragma once

#include <immintrin.h>
#include <simde/x86/avx512/dpbusd.h>

#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32

#include "simd/avxvnni.h"
