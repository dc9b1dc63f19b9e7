// Collectives between the ranks of one host, through shared memory and without leaving the tape.
//
// The memory holds a Mailbox for each rank, then two buffers for each. In a round, every rank fills a buffer,
// announces the round, and reads all buffers once all have announced. Double buffering saves a second
// barrier: a buffer is refilled only after all have announced the next round, and so are done reading it.
#include <chrono>
#include <string>

#include "runtime/kernel.h"

namespace jumar {
namespace {

struct alignas(2 * CACHE_LINE) Mailbox {
  std::atomic<Index> round;
  Index shapes[2][3];  // what each buffer's collective is, for the others to compare with their own
};

class Exchange {
 public:
  Exchange(void* memory, Index buffer_floats, Index rank, Index ranks, double timeout)
      : boxes_(static_cast<Mailbox*>(memory)),
        buffer_floats_(buffer_floats),
        rank_(rank),
        ranks_(ranks),
        timeout_(timeout) {}

  // Shares all rows, a buffer's worth at a time, and calls use(row, its address in rank 0's buffer).
  template <class Use>
  void run(ThreadPool& pool, Index kind, Index rows, const float* x, Index stride, Index width, Use use) {
    if (width > buffer_floats_) throw Failure("A row is too wide for the ranks' shared memory.");
    for (Index first = 0; first < rows; first += buffer_floats_ / width) {
      const Index count = std::min(rows - first, buffer_floats_ / width);
      const Index round = boxes_[rank_].round.load(std::memory_order_relaxed) + 1;
      float* buffers = reinterpret_cast<float*>(boxes_ + ranks_) + round % 2 * ranks_ * buffer_floats_;
      pool.for_rows(count, width, [&](Index row) {
        std::copy_n(x + (first + row) * stride, width, buffers + rank_ * buffer_floats_ + row * width);
      });
      barrier(round, {kind, rows, width});
      pool.for_rows(count, ranks_ * width, [&](Index row) { use(first + row, buffers + row * width); });
    }
  }

 private:
  void barrier(Index round, const Index (&shape)[3]) {
    std::copy_n(shape, 3, boxes_[rank_].shapes[round % 2]);
    boxes_[rank_].round.store(round, std::memory_order_release);
    for (Index other = 0; other < ranks_; ++other) {
      wait_for(other, round);
      if (!std::equal(shape, shape + 3, boxes_[other].shapes[round % 2])) {
        throw Failure(
            "Ranks " + std::to_string(rank_) + " and " + std::to_string(other) +
            " disagree about a collective. Every rank must make the same calls, with the same shapes.");
      }
    }
  }

  void wait_for(Index other, Index round) const {
    using Clock = std::chrono::steady_clock;
    constexpr std::chrono::milliseconds SLEEP_AFTER{20};  // longer than a rank lags by chance
    const Clock::time_point start = Clock::now();
    for (Backoff backoff; boxes_[other].round.load(std::memory_order_acquire) < round; backoff.wait()) {
      if (!backoff.yielding()) continue;
      const std::chrono::duration<double> waited = Clock::now() - start;
      if (waited.count() > timeout_) {
        throw Failure("Rank " + std::to_string(other) + " hangs: the others have waited " +
                      std::to_string(Index(timeout_)) + " s for it in a collective.");
      }
      if (waited > SLEEP_AFTER) std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }

  Mailbox* boxes_;
  Index buffer_floats_, rank_, ranks_;
  double timeout_;
};

// Every rank adds in rank order, and so gets the same bits.
void all_reduce(ThreadPool& pool, Index rows, void* memory, Index buffer_floats, Index rank, Index ranks,
                double timeout, const float* x, Index stride, Index width, float* out) {
  Exchange(memory, buffer_floats, rank, ranks, timeout)
      .run(pool, 0, rows, x, stride, width, [&](Index row, const float* parts) {
        for_vectors(width, [&](Index i, Index n) INLINE_LAMBDA {
          Vec sum = load(parts + i, n);
          for (Index other = 1; other < ranks; ++other) sum += load(parts + other * buffer_floats + i, n);
          store(out + row * width + i, sum, n);
        });
      });
}
KERNEL(all_reduce);

// The ranks' rows side by side, cut off at out_width.
void all_gather(ThreadPool& pool, Index rows, void* memory, Index buffer_floats, Index rank, Index ranks,
                double timeout, const float* x, Index stride, Index width, float* out, Index out_width) {
  Exchange(memory, buffer_floats, rank, ranks, timeout)
      .run(pool, 1, rows, x, stride, width, [&](Index row, const float* parts) {
        for (Index other = 0; other * width < out_width; ++other) {
          std::copy_n(parts + other * buffer_floats, std::min(width, out_width - other * width),
                      out + row * out_width + other * width);
        }
      });
}
KERNEL(all_gather);

}  // namespace
}  // namespace jumar
