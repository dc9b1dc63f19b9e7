// The thread pool that runs kernels, and its scratch memory.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "simd/simd.h"

namespace jumar {

// The caller runs a kernel's serial parts and shares its loops with persistent workers. Tasks are claimed
// one by one and there is no barrier, so a worker that is asleep or descheduled holds nobody up.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  Index size() const { return Index(workers_.size()) + 1; }

  // Calls body(task, thread) for each task below `tasks`, and returns when all are done. It must not throw.
  template <class Body>
  void parallel_for(Index tasks, const Body& body) {
    if (tasks == 1 || workers_.empty()) {
      for (Index task = 0; task < tasks; ++task) body(task, 0);
    } else if (tasks > 1) {
      run_loop({tasks, &body, [](const void* erased, Index task, Index thread) {
                  (*static_cast<const Body*>(erased))(task, thread);
                }});
    }
  }

  // Calls body(row) or body(row, thread) for each row, in tasks large enough to be worth sharing.
  template <class Body>
  void for_rows(Index rows, Index row_width, const Body& body) {
    constexpr Index TASK_VALUES = 8192;
    const Index step = ceil_div(TASK_VALUES, std::max<Index>(row_width, 1));
    parallel_for(ceil_div(rows, step), [&](Index task, [[maybe_unused]] Index thread) {
      for (Index row = task * step; row < std::min(rows, (task + 1) * step); ++row) {
        if constexpr (std::is_invocable_v<Body, Index>) {
          body(row);
        } else {
          body(row, thread);
        }
      }
    });
  }

  // Uninitialized, aligned to a cache line, and valid until the next call. Not for use inside a loop.
  float* scratch(Index floats);

 private:
  struct Loop {
    Index tasks;
    const void* body;
    void (*call)(const void* body, Index task, Index thread);
  };

  void run_loop(Loop loop);
  void claim_tasks(Index thread);
  void work(Index thread);
  void stop();

  Loop loop_{};  // read only by a thread that holds one of its tasks
  alignas(CACHE_LINE) std::atomic<Index> unclaimed_{0};
  alignas(CACHE_LINE) std::atomic<Index> unfinished_{0};
  alignas(CACHE_LINE) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex sleep_mutex_;
  std::condition_variable wake_;
  std::vector<std::thread> workers_;
  void* scratch_ = nullptr;
  Index scratch_floats_ = 0;
};

// A spin-wait that pauses at first, and then yields to whatever else wants this core.
class Backoff {
 public:
  void wait();
  bool yielding() const { return spins_ >= BUSY_SPINS; }

 private:
  static constexpr int BUSY_SPINS = 512;  // some microseconds: the usual gap between two loops
  int spins_ = 0;
};

}  // namespace jumar
