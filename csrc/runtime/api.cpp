// The C interface that Python loads with ctypes.
#include <chrono>
#include <cstdio>
#include <string_view>

#include "kernels/kv_cache.h"
#include "runtime/kernel.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))

using namespace jumar;

namespace {

// A tape is launches laid end to end, each followed by its kernel's arguments.
struct Launch {
  const Kernel* kernel;
  const int32_t* live;  // if given, the kernel covers *live * rows rows, read anew at each replay
  Index rows;
};

Launch launch_at(const Word* tape) {
  Launch launch;
  std::memcpy(&launch, tape, sizeof launch);
  return launch;
}

bool profiling = false;

template <class Work>
void timed(const Kernel& kernel, Work work) {
  if (!profiling) return work();
  const auto start = std::chrono::steady_clock::now();
  work();
  kernel.seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

// Whether this CPU and operating system can run the named build to advantage. Ask the portable build.
EXPORT int jumar_can_run(const char* build) {
  const std::string_view name = build;
#if defined(__x86_64__)
  // The builtin reports a feature only if the operating system saves its registers. Old compilers have no
  // name for F16C or VNNI, which add no registers, so those come straight from the CPU.
  const auto reports = [](unsigned leaf, unsigned bit) {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(leaf, 0, &eax, &ebx, &ecx, &edx) && (ecx & bit);
  };
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && reports(1, bit_F16C);
  if (name == "avx2") return avx2;
  const auto reports_in_subleaf = [](unsigned bit) {
    unsigned subleaves, eax, other;  // an older CPU has no subleaf 1
    return __get_cpuid_count(7, 0, &subleaves, &other, &other, &other) && subleaves >= 1 &&
           __get_cpuid_count(7, 1, &eax, &other, &other, &other) && (eax & bit);
  };
  constexpr unsigned AVX_VNNI = 1 << 4, AVX512_BF16 = 1 << 5, AVX512_VNNI = 1 << 11;
  if (name == "avxvnni") return avx2 && reports_in_subleaf(AVX_VNNI);
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512vl") && reports(7, AVX512_VNNI);
  if (name == "avx512") return avx512;
  // Intel's vdpbf16ps is slower than its fp32 multiply-adds.
  if (name == "avx512bf16") return avx512 && reports_in_subleaf(AVX512_BF16) && __builtin_cpu_is("amd");
#elif defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long DOT_PRODUCT = 1 << 20;  // HWCAP_ASIMDDP, which old C libraries lack
  if (name == "neon") return (getauxval(AT_HWCAP) & DOT_PRODUCT) != 0;
#elif defined(__aarch64__) && defined(__APPLE__)
  if (name == "neon") return true;  // every Arm Mac has dot products
#endif
  return name == "portable";
}

EXPORT Index jumar_panel_width() { return PANEL; }

EXPORT Index jumar_int8_depths() { return INT8_DEPTHS; }

EXPORT Index jumar_bfloat16_depths() { return MatrixOf<BFloat16>::DEPTHS; }

EXPORT Index jumar_superblock_groups() { return SUPERBLOCK_GROUPS; }

EXPORT const Kernel* jumar_find_kernel(const char* name) {
  const Kernel* kernel = all_kernels;
  while (kernel && std::string_view(kernel->name) != name) kernel = kernel->next;
  return kernel;
}

EXPORT const char* jumar_kernel_signature(const Kernel* kernel) { return kernel->signature; }

EXPORT ThreadPool* jumar_start_pool(int threads) {
  try {
    return new ThreadPool(threads);
  } catch (const std::exception&) {
    return nullptr;
  }
}

EXPORT void jumar_stop_pool(ThreadPool* pool) { delete pool; }

// Reports each kernel's time since the last call, and says whether to go on measuring.
EXPORT void jumar_profile(int keep_measuring, void (*report)(const char* name, double seconds)) {
  for (const Kernel* kernel = all_kernels; kernel; kernel = kernel->next) {
    if (kernel->seconds > 0) report(kernel->name, std::exchange(kernel->seconds, 0));
  }
  profiling = keep_measuring;
}

// Runs a tape. Returns null, or what went wrong; the text lasts until this thread's next call.
EXPORT const char* jumar_run(ThreadPool* pool, const Word* tape, Index bytes) {
  thread_local char message[256];
  for (const Word* end = tape + bytes / sizeof(Word); tape < end;) {
    const Launch launch = launch_at(tape);
    tape += sizeof launch / sizeof(Word);
    const Index rows = launch.live ? *launch.live * launch.rows : launch.rows;
    try {
      if (rows > 0) timed(*launch.kernel, [&] { launch.kernel->run(*pool, rows, tape); });
    } catch (const std::bad_alloc&) {
      pool->finish_deferred();
      std::snprintf(message, sizeof message, "The %s kernel ran out of memory. Lower max_num_batched_tokens.",
                    launch.kernel->name);
      return message;
    } catch (const Failure& failure) {
      pool->finish_deferred();
      std::snprintf(message, sizeof message, "%s", failure.what());
      return message;
    }
    tape += launch.kernel->arguments;
    if (tape == end || !launch_at(tape).kernel->fuses)
      timed(*launch.kernel, [&] { pool->finish_deferred(); });
  }
  return nullptr;
}
