// Writing the KV cache, and attention through it.
#include <algorithm>

#include "harness.h"

namespace {

struct Layout {
  Index block_size, group, head_dim, v_head_dim, window;
};

constexpr Storage INT8 = Storage(3);  // which only a cache has

// What a cache gives back for these heads.
Floats stored(Floats heads, Index width, Storage storage) {
  for (float* head = heads.data(); head < heads.data() + heads.size(); head += width) {
    float scale = 0;
    for (Index i = 0; i < width; ++i) scale = std::max(scale, std::abs(head[i]) / 127);
    for (Index i = 0; i < width; ++i)
      head[i] = storage == INT8 ? std::nearbyint(head[i] / scale) * scale : rounded(head[i], storage);
  }
  return heads;
}

// One sequence that crosses a span's edge, in blocks that lie in reverse order.
class Sequence : Layout {
 public:
  static constexpr Index LENGTH = 270, HEADS = 2, PAIRS = 5, SUPERBLOCK_GROUPS = 16;
  static constexpr double SCALE = 0.25;

  Sequence(const Kernels& kernels, Layout layout, Storage storage)
      : Layout(layout), kernels_(kernels), storage_(storage), blocks_(ceil_div(LENGTH, block_size)) {
    const Index blocks = blocks_.size(),
                slots = round_up(blocks * block_size, SUPERBLOCK_GROUPS * kernels.panel);
    for (Index i = 0; i < blocks; ++i) blocks_[i] = blocks - 1 - i;
    Ints places(LENGTH);
    for (Index i = 0; i < LENGTH; ++i) places[i] = blocks_[i / block_size] * block_size + i % block_size;
    // All ones is NaN in every float type and scale, so a slot that is used without being written shows.
    const Index width = head_dim + round_up(v_head_dim, kernels.panel);
    cache_.assign(slots * HEADS * (storage == INT8 ? width + 8 : width * bytes_of(storage)), 0xff);

    const Floats angles = random_floats(LENGTH * 2 * PAIRS);
    const Floats queries = random_floats(LENGTH * HEADS * group * head_dim);
    keys_ = random_floats(LENGTH * HEADS * head_dim);
    values_ = random_floats(LENGTH * HEADS * v_head_dim);
    queries_.assign(queries.size(), NAN);
    kernels.run("rotate_and_cache", LENGTH, {queries,       HEADS * group * head_dim,
                                             keys_,         HEADS * head_dim,
                                             values_,       HEADS * v_head_dim,
                                             angles,        PAIRS,
                                             nullptr,       nullptr,
                                             0.0,           nullptr,
                                             nullptr,       0.0,
                                             places,        cache_,
                                             storage,       slots,
                                             HEADS * group, HEADS,
                                             head_dim,      v_head_dim,
                                             queries_});
    expect(queries_ == rotated(queries, angles), "queries are rotated wrongly");
    Floats alone(queries.size(), NAN);
    kernels.run("rotate_query", LENGTH,
                {queries, HEADS * group * head_dim, angles, PAIRS, Floats{}, Floats{}, 0.0, HEADS * group,
                 head_dim, alone});
    expect(alone == queries_, "queries without keys are rotated wrongly");
    keys_ = rotated(keys_, angles);
    keys_ = stored(storage == INT8 ? hadamard(keys_, head_dim, 64) : keys_, head_dim, storage);
    values_ = stored(values_, v_head_dim, storage);

    Floats held(LENGTH * HEADS * (head_dim + v_head_dim), NAN);
    kernels.run("read_slots", 1, {places, LENGTH, cache_, storage, HEADS, head_dim, v_head_dim, held});
    for (Index head = 0; head < LENGTH * HEADS; ++head) {
      const float* key = &held[head * (head_dim + v_head_dim)];
      for (Index i = 0; i < head_dim; ++i) expect_near(key[i], keys_[head * head_dim + i], 0);
      for (Index i = 0; i < v_head_dim; ++i)
        expect_near(key[head_dim + i], values_[head * v_head_dim + i], 0);
    }
  }

  void check() const {
    const Index row_width = HEADS * group * v_head_dim;
    const Floats all = attend(0, LENGTH);
    for (Index position : {0, 1, 31, 32, 100, 255, 256, 269}) {
      for (Index head = 0; head < HEADS * group; ++head) {
        expect_softmax(position, head, &all[position * row_width + head * v_head_dim]);
      }
    }
    for (Index rows = 1; rows <= 13; ++rows) {
      const Index first = 261 - rows;
      expect_same_bits(attend(first, rows).data(), &all[first * row_width], rows * row_width);
    }
    const int32_t read_rows[] = {200, 260, 0}, read_count = 2;
    const Floats some = attend(0, LENGTH, read_rows, &read_count);
    for (Index row : {200, 260}) expect_same_bits(&some[row * row_width], &all[row * row_width], row_width);
    expect_same_bits(some.data(), Floats(row_width).data(), row_width);
  }

 private:
  Floats rotated(Floats heads, const Floats& angles) const {
    for (size_t start = 0; start < heads.size(); start += head_dim) {
      const float* row = &angles[start / (heads.size() / LENGTH) * 2 * PAIRS];
      for (Index i = 0; i < PAIRS; ++i) {
        const float first = heads[start + i], second = heads[start + PAIRS + i];
        heads[start + i] = first * row[i] - second * row[PAIRS + i];
        heads[start + PAIRS + i] = second * row[i] + first * row[PAIRS + i];
      }
    }
    return heads;
  }

  Floats attend(Index first, Index rows, const int32_t* read_rows = nullptr,
                const int32_t* read_count = nullptr) const {
    const Ints starts{0, int32_t(rows)}, lengths{int32_t(first + rows)};
    Floats out(rows * HEADS * group * v_head_dim, NAN);
    kernels_.run("attention", rows,
                 {&queries_[first * HEADS * group * head_dim],
                  starts,
                  lengths,
                  1,
                  blocks_,
                  Index(blocks_.size()),
                  cache_,
                  storage_,
                  block_size,
                  HEADS * group,
                  HEADS,
                  head_dim,
                  v_head_dim,
                  SCALE,
                  0.0,
                  nullptr,
                  nullptr,
                  0,
                  1,
                  window,
                  read_rows,
                  read_count,
                  out});
    return out;
  }

  void expect_softmax(Index position, Index head, const float* actual) const {
    const float* given = &queries_[(position * HEADS * group + head) * head_dim];
    Floats query(given, given + head_dim);
    if (storage_ == INT8) query = hadamard(query, head_dim, 64);
    const Index first = std::max<Index>(0, position + 1 - window);
    std::vector<double> sums(v_head_dim);
    const Storage inputs =
        input_type(kernels_, storage_);  // SCALE is a power of two, and changes no rounding
    double total = 0, largest_magnitude = 0;
    for (Index seen = first; seen <= position; ++seen) {
      const Index record = seen * HEADS + head / group;
      double score = 0, magnitude = 0;
      for (Index k = 0; k < head_dim; ++k) {
        const double term = SCALE * rounded(query[k], inputs) * keys_[record * head_dim + k];
        score += term;
        magnitude += std::abs(term);
      }
      largest_magnitude = std::max(largest_magnitude, magnitude);
      const double weight = std::exp(score);
      total += weight;
      for (Index i = 0; i < v_head_dim; ++i) sums[i] += weight * values_[record * v_head_dim + i];
    }
    // Values are at most 1. Above and below the division, a weight carries its score's error and two
    // subtractions', the roundings of a sum over positions, and a few for exponentials and merging.
    const double roundings = (head_dim + 4) * largest_magnitude + (position + 1 - first) + 8;
    // A weight in bfloat16 is off by at most 2^-8 of itself, which moves the mean by that share of a
    // deviation.
    for (Index i = 0; i < v_head_dim; ++i) {
      const double mean = sums[i] / total, narrow = inputs == BFLOAT16 ? (1 + std::abs(mean)) / 255 : 0;
      expect_near(actual[i], mean, 2 * roundings * ROUNDING + narrow);
    }
  }

  const Kernels& kernels_;
  Storage storage_;
  Ints blocks_;
  Bytes cache_;
  Floats queries_, keys_, values_;
};

// A latent cache must give the bits of an ordinary one that holds the first part of each key as its value.
void check_latent(const Kernels& kernels, Storage storage, Index block_size, Index rank, Index interleaved) {
  constexpr Index LENGTH = Sequence::LENGTH, HEADS = 3, PAIRS = 2;
  const Index width = rank + 2 * PAIRS, count = ceil_div(LENGTH, block_size);
  const Index slots = round_up(count * block_size, Sequence::SUPERBLOCK_GROUPS * kernels.panel);
  Ints blocks(count), places(LENGTH);
  for (Index i = 0; i < count; ++i) blocks[i] = count - 1 - i;
  for (Index i = 0; i < LENGTH; ++i) places[i] = blocks[i / block_size] * block_size + i % block_size;

  const Floats absorbed = random_floats(LENGTH * HEADS * rank), latents = random_floats(LENGTH * rank);
  const Floats query_pairs = random_floats(LENGTH * HEADS * 2 * PAIRS);
  const Floats key_pairs = random_floats(LENGTH * 2 * PAIRS), angles = random_floats(LENGTH * 2 * PAIRS);
  const auto assembled = [&](const Floats& nope, const Floats& rope, Index heads) {
    Floats all(LENGTH * heads * width);
    for (Index head = 0; head < LENGTH * heads; ++head) {
      float* to = std::copy_n(&nope[head * rank], rank, &all[head * width]);
      const float *from = &rope[head * 2 * PAIRS], *row = &angles[head / heads * 2 * PAIRS];
      for (Index i = 0; i < PAIRS; ++i) {
        const float first = from[interleaved ? 2 * i : i], second = from[interleaved ? 2 * i + 1 : PAIRS + i];
        to[i] = first * row[i] - second * row[PAIRS + i];
        to[PAIRS + i] = second * row[i] + first * row[PAIRS + i];
      }
    }
    return all;
  };
  Bytes latent(slots * width * bytes_of(storage), 0xff);
  Floats queries(LENGTH * HEADS * width, NAN), unused(LENGTH * width);
  kernels.run("rotate_and_cache_latent", LENGTH,
              {absorbed, query_pairs, HEADS * 2 * PAIRS, 2 * PAIRS, latents, rank, key_pairs, 2 * PAIRS,
               angles, PAIRS, interleaved, places, latent, storage, slots, HEADS, rank, queries});
  expect(queries == assembled(absorbed, query_pairs, HEADS), "queries are rotated wrongly");

  const Floats keys = assembled(latents, key_pairs, 1);
  Bytes ordinary(slots * (width + round_up(rank, kernels.panel)) * bytes_of(storage), 0xff);
  kernels.run("rotate_and_cache", LENGTH,
              {keys,    width, keys,   width,    keys,    width, angles, 0, nullptr, nullptr, 0.0,   nullptr,
               nullptr, 0.0,   places, ordinary, storage, slots, 1,      1, width,   rank,    unused});
  for (Index rows : {Index(1), Index(20), LENGTH}) {
    const auto attend = [&](const char* kernel, const Bytes& cache) {
      const Ints starts{0, int32_t(rows)}, lengths{int32_t(LENGTH)};
      Floats out(rows * HEADS * rank, NAN);
      kernels.run(kernel, rows,
                  {&queries[(LENGTH - rows) * HEADS * width],
                   starts,
                   lengths,
                   1,
                   blocks,
                   count,
                   cache,
                   storage,
                   block_size,
                   HEADS,
                   1,
                   width,
                   rank,
                   Sequence::SCALE,
                   0.0,
                   nullptr,
                   nullptr,
                   0,
                   1,
                   LENGTH,
                   nullptr,
                   nullptr,
                   out});
      return out;
    };
    expect(attend("attention", ordinary) == attend("latent_attention", latent), "the two caches disagree");
  }
}

}  // namespace

void check_attention(const Kernels& kernels) {
  const Index wide = 4 * kernels.panel + 3;  // the widest tile, and a ragged panel
  for (Storage storage : STORAGES) {
    Sequence(kernels, {16, 1, 32, wide, Sequence::LENGTH}, storage).check();
    Sequence(kernels, {5, 3, 13, 7, 40}, storage).check();
    check_latent(kernels, storage, 16, wide, 1);
    check_latent(kernels, storage, 5, 7, 0);
  }
  Sequence(kernels, {32, 3, 14, 7, 41}, BFLOAT16).check();  // a window that starts inside a paired span
  for (Index head_dim : {64, 32}) Sequence(kernels, {16, 1, head_dim, wide, Sequence::LENGTH}, INT8).check();
  for (Index head_dim : {48, 13}) Sequence(kernels, {5, 3, head_dim, 7, 40}, INT8).check();
}
