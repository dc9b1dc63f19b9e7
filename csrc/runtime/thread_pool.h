// The thread pool that runs kernels, and its scratch memory.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "simd/simd.h"

namespace jumar {

// The caller runs a kernel's serial parts and shares its loops with persistent workers. Each thread starts on
// its own consecutive share of a loop, so it meets the same rows in kernel after kernel, and they need not
// cross between caches. Then it steals from the others. Tasks are claimed one by one and there is no barrier,
// so a worker that is asleep or descheduled holds nobody up.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  Index size() const { return Index(shares_.size()); }

  // Calls body(task, thread) for each task below `tasks`, and returns when all are done. It must not throw.
  template <class Body>
  void parallel_for(Index tasks, const Body& body) {
    if (tasks == 1 || size() == 1) {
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

  // Fusion. A row-wise kernel ends with this in place of for_rows, where body(row) writes that row of `out`
  // and holds its own copies of the arguments. A product that follows takes the work over, and converts each
  // row while it is in the first-level cache. Anything else waits for `finish_deferred`.
  void defer_rows(Index rows, Index row_width, const float* out, Index out_stride,
                  std::function<void(Index)> body) {
    deferred_ = {rows, row_width, out, out_stride, std::move(body)};
  }

  // The deferred body, if it writes just these rows. The caller must then call it once for each.
  std::function<void(Index)> take_deferred(Index rows, const float* x, Index x_stride) {
    if (rows != deferred_.rows || x != deferred_.out || x_stride != deferred_.out_stride) return nullptr;
    return std::exchange(deferred_, {}).body;
  }

  void finish_deferred() {
    if (!deferred_.rows) return;
    const Deferred work = std::exchange(deferred_, {});
    for_rows(work.rows, work.row_width, work.body);
  }

  // Uninitialized, aligned to a cache line, and valid until the next call. Not for use inside a loop.
  float* scratch(Index floats);

 private:
  struct Loop {
    Index tasks;
    const void* body;
    void (*call)(const void* body, Index task, Index thread);
  };

  struct Share {
    alignas(CACHE_LINE) std::atomic<Index> unclaimed{0};
  };

  struct Deferred {
    Index rows, row_width;
    const float* out;
    Index out_stride;
    std::function<void(Index)> body;
  };

  Index share_start(Index thread) const { return ceil_div(thread * loop_.tasks, size()); }
  void run_loop(Loop loop);
  void claim_tasks(Index thread);
  void work(Index thread);
  void stop();

  std::vector<Share> shares_;
  alignas(CACHE_LINE) Loop loop_{};  // read only by a thread that holds one of its tasks
  alignas(CACHE_LINE) std::atomic<Index> unfinished_{0};
  alignas(CACHE_LINE) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex sleep_mutex_;
  std::condition_variable wake_;
  std::vector<std::thread> workers_;
  alignas(CACHE_LINE) Deferred deferred_{};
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
