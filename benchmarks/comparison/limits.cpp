// The machine's limits as one line of JSON: limits THREADS
// Bandwidth is in bytes a second, and the peaks in operations a second, where a multiply-add counts as two.

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#else
#error "The peaks need AVX2, or NEON with dot products."
#endif

#if defined(__AVX512VNNI__)
constexpr size_t kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr size_t kVectorBytes = 32;
#else
constexpr size_t kVectorBytes = 16;
#endif

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));

constexpr size_t kBufferBytes = size_t{1} << 30;  // far beyond any cache
constexpr size_t kHugePageBytes = size_t{2} << 20;
constexpr size_t kLineBytes = 64;
constexpr size_t kStreams = 4;  // one stream alone does not keep a core's prefetchers busy
constexpr int kSums = 12;       // enough to hide the latency, and few enough for AVX2's 16 registers
constexpr long kRounds = 10'000'000;
constexpr int kTries = 5;

// Makes the compiler hold a value in a register and forget what it is, so that no work is folded or dropped.
template <class Vector>
inline void opaque(Vector& value) {
#if defined(__AVX2__)
  asm volatile("" : "+v"(value));
#else
  asm volatile("" : "+w"(value));
#endif
}

inline Floats multiply_add(Floats sum, Floats a, Floats b) { return sum + a * b; }

// Adds four products of bytes to each 32-bit sum, by the fastest instructions that there are.
inline Ints multiply_add(Ints sum, Ints a, Ints b) {
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
#elif defined(__AVXVNNI__)
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(a), __m256i(b)));
#elif defined(__AVX2__)
  return sum + Ints(_mm256_madd_epi16(_mm256_maddubs_epi16(__m256i(a), __m256i(b)), _mm256_set1_epi16(1)));
#else
  return Ints(vdotq_s32(int32x4_t(sum), int8x16_t(a), int8x16_t(b)));
#endif
}

// Lanes that each hold two bfloat16 values, where the processor multiplies those.
#if defined(__AVX512BF16__)
using Pairs = uint32_t __attribute__((vector_size(kVectorBytes)));
inline Pairs multiply_add(Pairs sum, Pairs a, Pairs b) {
  return Pairs(_mm512_dpbf16_ps(__m512(sum), __m512bh(a), __m512bh(b)));
}
#endif

// A limit is the best that the machine does, so the shortest try counts.
template <class Work>
double best_seconds(int threads, Work work) {
  double best = 1e9;
  for (int attempt = 0; attempt < kTries; ++attempt) {
    const auto started = std::chrono::steady_clock::now();
    std::vector<std::thread> pool;
    for (int index = 0; index < threads; ++index) pool.emplace_back(work, index);
    for (auto& thread : pool) thread.join();
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count());
  }
  return best;
}

template <class Vector>
double peak(int threads, size_t products_per_vector) {
  const double seconds = best_seconds(threads, [](int) {
    Vector sums[kSums] = {}, a = Vector{} + 1, b = Vector{} + 1;
    opaque(b);
    for (long round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
      for (Vector& sum : sums) {
        opaque(a);
        Vector next = multiply_add(sum, a, b);
        opaque(next);
        sum = next;
      }
    }
  });
  return 2.0 * products_per_vector * kSums * kRounds * threads / seconds;
}

double bandwidth(int threads) {
  char* buffer = static_cast<char*>(std::aligned_alloc(kHugePageBytes, kBufferBytes));
  if (!buffer) {
    std::perror("cannot allocate the buffer");
    std::exit(1);
  }
  madvise(buffer, kBufferBytes, MADV_HUGEPAGE);
  std::memset(buffer, 1, kBufferBytes);
  const size_t stream_bytes = kBufferBytes / (threads * kStreams) / kLineBytes * kLineBytes;
  const double seconds = best_seconds(threads, [=](int thread) {
    const char* first = buffer + thread * kStreams * stream_bytes;
    Ints sum = {};
    for (size_t line = 0; line < stream_bytes; line += kLineBytes)
      for (size_t stream = 0; stream < kStreams; ++stream)
        for (size_t offset = 0; offset < kLineBytes; offset += kVectorBytes)
          sum ^= *reinterpret_cast<const Ints*>(first + stream * stream_bytes + line + offset);
    opaque(sum);
  });
  std::free(buffer);
  return stream_bytes * kStreams * threads / seconds;
}

int main(int argc, char** argv) {
  const int threads = argc == 2 ? std::atoi(argv[1]) : 0;
  if (threads < 1) {
    std::fputs("usage: limits THREADS\n", stderr);
    return 2;
  }
  const double fp32 = peak<Floats>(threads, kVectorBytes / sizeof(float));
  double bf16 = fp32;
#if defined(__AVX512BF16__)
  bf16 = std::max(fp32, peak<Pairs>(threads, kVectorBytes / 2));
#endif
  std::printf("{\"bandwidth\": %.4g, \"bf16 peak\": %.4g, \"int8 peak\": %.4g}\n", bandwidth(threads), bf16,
              peak<Ints>(threads, kVectorBytes));
}
