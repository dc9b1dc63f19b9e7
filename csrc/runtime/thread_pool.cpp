#include "runtime/thread_pool.h"

#include <chrono>
#include <cstdlib>
#include <new>

namespace jumar {

namespace {
// Longer than the Python between two decode steps, so that workers sleep only when the engine is idle.
constexpr std::chrono::microseconds SLEEP_AFTER{1000};
}  // namespace

void Backoff::wait() {
  if (yielding()) return std::this_thread::yield();
  ++spins_;
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

ThreadPool::ThreadPool(int threads) : shares_(std::max(threads, 1)) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back(&ThreadPool::work, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() {
  stop();
  std::free(scratch_);
}

void ThreadPool::stop() {
  {
    const std::lock_guard lock(sleep_mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

float* ThreadPool::scratch(Index floats) {
  if (floats > scratch_floats_) {
    std::free(scratch_);
    scratch_floats_ = 0;
    scratch_ = std::aligned_alloc(CACHE_LINE, round_up(floats * sizeof(float), CACHE_LINE));
    if (!scratch_) throw std::bad_alloc();
    scratch_floats_ = floats;
  }
  return static_cast<float*>(scratch_);
}

void ThreadPool::run_loop(Loop loop) {
  loop_ = loop;
  unfinished_.store(loop.tasks, std::memory_order_relaxed);
  for (Index thread = 0; thread < size(); ++thread)
    shares_[thread].unclaimed.store(share_start(thread + 1) - share_start(thread), std::memory_order_release);
  std::atomic_thread_fence(std::memory_order_seq_cst);  // a worker sees its share, or is seen to sleep
  if (sleepers_.load() > 0) {
    const std::lock_guard lock(sleep_mutex_);
    wake_.notify_all();
  }
  claim_tasks(0);
  for (Backoff backoff; unfinished_.load(std::memory_order_acquire) > 0;) backoff.wait();
}

// A late thread either takes the count below zero, which the next loop's store resets, or joins that loop.
void ThreadPool::claim_tasks(Index thread) {
  Index finished = 0;
  for (Index turn = 0; turn < size(); ++turn) {
    const Index owner = (thread + turn) % size();
    std::atomic<Index>& unclaimed = shares_[owner].unclaimed;
    while (unclaimed.load(std::memory_order_relaxed) > 0) {
      const Index left = unclaimed.fetch_sub(1, std::memory_order_acquire);
      if (left <= 0) break;
      loop_.call(loop_.body, share_start(owner + 1) - left, thread);
      ++finished;
    }
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void ThreadPool::work(Index thread) {
  const auto woken = [&] { return shares_[thread].unclaimed.load() > 0 || stopping_.load(); };
  while (!stopping_) {
    const auto deadline = std::chrono::steady_clock::now() + SLEEP_AFTER;
    for (Backoff backoff; !woken(); backoff.wait()) {
      if (backoff.yielding() && std::chrono::steady_clock::now() > deadline) {
        std::unique_lock lock(sleep_mutex_);
        ++sleepers_;
        wake_.wait(lock, woken);
        --sleepers_;
        break;
      }
    }
    claim_tasks(thread);
  }
}

}  // namespace jumar
