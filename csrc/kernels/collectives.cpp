// Collectives between the ranks of one host, through shared memory and without leaving the tape.
//
// The memory is a Mailbox a rank, then two trays a rank. In each round every rank fills a tray, announces the
// round, and reads all trays once all have announced. Rounds alternate between the trays: whoever fills one
// again has seen everyone announce the round between, and so finish reading.
#include <chrono>
#include <string>

#include "runtime/kernel.h"

namespace jumar {
namespace {

struct alignas(2 * CACHE_LINE) Mailbox {
  std::atomic<Index> round;
  Index shapes[2][3];  // what each tray's collective is, for the others to compare with their own
};

class Exchange {
 public:
  Exchange(void* memory, Index tray_floats, Index rank, Index ranks, double timeout)
      : boxes_(static_cast<Mailbox*>(memory)),
        tray_floats_(tray_floats),
        rank_(rank),
        ranks_(ranks),
        timeout_(timeout) {}

  // Offers all rows, as many at a time as a tray holds, and calls use(row, that row's place in rank 0's
  // tray).
  template <class Use>
  void run(Team& team, Index kind, Index rows, const float* x, Index stride, Index width, Use use) {
    if (width > tray_floats_) throw Failure("A row is too wide for the ranks' shared memory.");
    for (Index first = 0; first < rows; first += tray_floats_ / width) {
      const Index count = std::min(rows - first, tray_floats_ / width);
      const Index round = boxes_[rank_].round.load(std::memory_order_relaxed) + 1;
      float* trays = reinterpret_cast<float*>(boxes_ + ranks_) + round % 2 * ranks_ * tray_floats_;
      team.for_rows(count, width, [&](Index row) {
        std::copy_n(x + (first + row) * stride, width, trays + rank_ * tray_floats_ + row * width);
      });
      meet(round, {kind, rows, width});
      team.for_rows(count, ranks_ * width, [&](Index row) { use(first + row, trays + row * width); });
    }
  }

 private:
  void meet(Index round, const Index (&shape)[3]) {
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
    constexpr std::chrono::milliseconds NAP_AFTER{20};  // by then the other rank is not merely a step behind
    const Clock::time_point start = Clock::now();
    for (Backoff backoff; boxes_[other].round.load(std::memory_order_acquire) < round; backoff.wait()) {
      if (!backoff.yielding()) continue;
      const std::chrono::duration<double> waited = Clock::now() - start;
      if (waited.count() > timeout_) {
        throw Failure("Rank " + std::to_string(other) + " hangs: the others have waited " +
                      std::to_string(Index(timeout_)) + " s for it in a collective.");
      }
      if (waited > NAP_AFTER) std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }

  Mailbox* boxes_;
  Index tray_floats_, rank_, ranks_;
  double timeout_;
};

// Every rank adds in rank order, and so gets the same bits.
void all_reduce(Team& team, Index rows, void* memory, Index tray_floats, Index rank, Index ranks,
                double timeout, const float* x, Index stride, Index width, float* out) {
  Exchange(memory, tray_floats, rank, ranks, timeout)
      .run(team, 0, rows, x, stride, width, [&](Index row, const float* parts) {
        for_vectors(width, [&](Index i, Index n) INLINE_LAMBDA {
          Vec sum = load(parts + i, n);
          for (Index other = 1; other < ranks; ++other) sum += load(parts + other * tray_floats + i, n);
          store(out + row * width + i, sum, n);
        });
      });
}
KERNEL(all_reduce);

// The ranks' rows side by side, cut off at out_width.
void all_gather(Team& team, Index rows, void* memory, Index tray_floats, Index rank, Index ranks,
                double timeout, const float* x, Index stride, Index width, float* out, Index out_width) {
  Exchange(memory, tray_floats, rank, ranks, timeout)
      .run(team, 1, rows, x, stride, width, [&](Index row, const float* parts) {
        for (Index other = 0; other * width < out_width; ++other) {
          std::copy_n(parts + other * tray_floats, std::min(width, out_width - other * width),
                      out + row * out_width + other * width);
        }
      });
}
KERNEL(all_gather);

}  // namespace
}  // namespace jumar
