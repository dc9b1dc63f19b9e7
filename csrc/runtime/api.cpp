// The C interface that Python loads with ctypes.
#include <cstdio>
#include <string_view>

#include "kernels/panel.h"
#include "runtime/kernel.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

using namespace jumar;

namespace {

// A tape is launches laid end to end, each followed by its kernel's arguments.
struct Launch {
  const Kernel* kernel;
  const int32_t* live;  // if given, the kernel covers *live * rows rows, read anew at each replay
  Index rows;
};

}  // namespace

// Whether this CPU and operating system can run the named build. Ask the portable build.
EXPORT int jumar_can_run(const char* build) {
  const std::string_view name = build;
#if defined(__x86_64__)
  if (name == "avx2") return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#endif
  return name == "portable";
}

EXPORT Index jumar_panel_width() { return PANEL; }

EXPORT const Kernel* jumar_find_kernel(const char* name) {
  const Kernel* kernel = all_kernels;
  while (kernel && std::string_view(kernel->name) != name) kernel = kernel->next;
  return kernel;
}

EXPORT const char* jumar_kernel_signature(const Kernel* kernel) { return kernel->signature; }

EXPORT Team* jumar_start_team(int threads) {
  try {
    return new Team(threads);
  } catch (const std::exception&) {
    return nullptr;
  }
}

EXPORT void jumar_stop_team(Team* team) { delete team; }

// Runs a tape. Returns null, or what went wrong; the text lasts until this thread's next call.
EXPORT const char* jumar_run(Team* team, const Word* tape, Index bytes) {
  thread_local char message[256];
  for (const Word* end = tape + bytes / sizeof(Word); tape < end;) {
    Launch launch;
    std::memcpy(&launch, tape, sizeof launch);
    tape += sizeof launch / sizeof(Word);
    const Index rows = launch.live ? *launch.live * launch.rows : launch.rows;
    try {
      if (rows > 0) launch.kernel->run(*team, rows, tape);
    } catch (const std::bad_alloc&) {
      std::snprintf(message, sizeof message, "The %s kernel ran out of memory. Lower max_num_batched_tokens.",
                    launch.kernel->name);
      return message;
    } catch (const Failure& failure) {
      std::snprintf(message, sizeof message, "%s", failure.what());
      return message;
    }
    tape += launch.kernel->arguments;
  }
  return nullptr;
}
