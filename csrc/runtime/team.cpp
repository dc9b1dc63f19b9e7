#include "runtime/team.h"

#include <chrono>
#include <cstdlib>
#include <new>

namespace jumar {

namespace {
// Longer than the Python between two decode steps, so that helpers sleep only when the engine is idle.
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

Team::Team(int threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) helpers_.emplace_back(&Team::help, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

Team::~Team() {
  stop();
  std::free(scratch_);
}

void Team::stop() {
  {
    const std::lock_guard lock(sleep_mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

float* Team::scratch(Index floats) {
  if (floats > scratch_floats_) {
    std::free(scratch_);
    scratch_floats_ = 0;
    scratch_ = std::aligned_alloc(CACHE_LINE, round_up(floats * sizeof(float), CACHE_LINE));
    if (!scratch_) throw std::bad_alloc();
    scratch_floats_ = floats;
  }
  return static_cast<float*>(scratch_);
}

void Team::share(Loop loop) {
  loop_ = loop;
  unfinished_.store(loop.tasks, std::memory_order_relaxed);
  unclaimed_.store(loop.tasks);
  if (sleepers_.load() > 0) {
    const std::lock_guard lock(sleep_mutex_);
    wake_.notify_all();
  }
  claim_tasks(0);
  for (Backoff backoff; unfinished_.load(std::memory_order_acquire) > 0;) backoff.wait();
}

// A latecomer drives the count below zero, which the next loop's store undoes, or claims from that loop.
void Team::claim_tasks(Index thread) {
  Index finished = 0;
  for (Index left; (left = unclaimed_.fetch_sub(1, std::memory_order_acquire)) > 0; ++finished) {
    loop_.call(loop_.body, loop_.tasks - left, thread);
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void Team::help(Index thread) {
  const auto called = [this] { return unclaimed_.load() > 0 || stopping_.load(); };
  while (!stopping_) {
    const auto deadline = std::chrono::steady_clock::now() + SLEEP_AFTER;
    for (Backoff backoff; !called(); backoff.wait()) {
      if (backoff.yielding() && std::chrono::steady_clock::now() > deadline) {
        std::unique_lock lock(sleep_mutex_);
        ++sleepers_;
        wake_.wait(lock, called);
        --sleepers_;
        break;
      }
    }
    claim_tasks(thread);
  }
}

}  // namespace jumar
