// Attention through the paged cache, causal or both ways, with one formula for prefill and decode.
//
// It is an online softmax over spans: a context is cut at fixed positions, each span has its own softmax, and
// spans are merged in order. A masked position gets exactly zero weight. That gives batch invariance: neither
// the other queries of a tile nor the thread that takes a span can change a bit of the result.
//
// An MLA (latent) cache stores no values, as they are the first part of its keys.
//
// An int8 cache's levels are multiplied as they are. Its scales go onto the scores and the softmax's weights.
#include "kernels/hadamard.h"
#include "kernels/kv_cache.h"
#include "kernels/paired_span.h"
#include "kernels/softmax.h"
#include "kernels/tile.h"
#include "runtime/kernel.h"

namespace jumar {
namespace {

constexpr Index SPAN = 256;                   // a span's keys and values stay in L2, a tile's scores in L1
constexpr Index SCORE_STRIDE = SPAN + PANEL;  // a whole panel row is stored even at a span's last position
constexpr Index TASK_ROWS = 8 * TILE_ROWS;    // queries that reuse a span before it leaves the cache
constexpr Index TASKS_PER_THREAD = 4;
constexpr Index PAIRING_TILES = 6;  // the fewest that repay a PairedSpan
constexpr Index PAIRED_TASK_ROWS = 24 * TILE_ROWS;

// Consecutive positions in consecutive slots of one panel.
struct Run {
  Index position, slot, count;
};

// Some consecutive tokens of one sequence, and the positions that this task attends over.
struct Task {
  const int32_t* blocks;
  Index first_token, first_position, tokens, length;  // `length` is the whole sequence's
  Range context;
  Index partials;  // where its result waits to be merged, in rows; -1 if the task sees the whole context
};

template <class Storage>
struct Attention {
  KvCache<const Storage> cache;
  const float* queries;  // [tokens][heads * group][head_dim]
  float* out;
  float scale, soft_cap;  // 0 for no cap
  const float* sinks;     // [heads * group], or null
  const float* bias;      // [heads * group][2 * reach + 1], or null
  Index reach, group, block_size, window, v_head_dim;
  bool causal;

  using Cached = CacheOf<Storage>;
  static constexpr Index DEPTHS = Cached::DEPTHS;
  static constexpr bool SCALED = IS_SCALED<Storage>;
  static constexpr Index SCORE_ROWS = TILE_ROWS + SCALED;  // the values' scales follow a tile's scores

  Index query_words() const { return ceil_div(cache.head_dim, DEPTHS); }
  bool latent() const { return cache.v_head_dim == 0; }
  Index value_stride() const { return round_up(v_head_dim, PANEL); }

  // A task's rows are its tokens times the query heads that share one KV head.
  Index row_in_batch(const Task& task, Index head, Index row) const {
    return ((task.first_token + row / group) * cache.heads + head) * group + row % group;
  }

  Index position_of(const Task& task, Index row) const {
    return task.first_position + uint32_t(row) / uint32_t(group);
  }

  Range visible(const Task& task, Index first_row, Index rows) const {
    return {std::max<Index>(0, position_of(task, first_row) + 1 - window),
            std::min(task.length, position_of(task, first_row + rows - 1) + (causal ? 1 : window))};
  }

  Index partial_stride() const { return Partial::stride(value_stride()); }
  Partial partial(float* rows, Index row) const { return Partial{rows, value_stride()} + row; }

  Index find_runs(const Task& task, Range positions, Run* runs) const {
    Index count = 0;
    for (Index position = positions.begin, length; position < positions.end; position += length) {
      const Index offset = uint32_t(position) % uint32_t(block_size);
      const Index slot = task.blocks[uint32_t(position) / uint32_t(block_size)] * block_size + offset;
      length = std::min({positions.end - position, block_size - offset, PANEL - slot % PANEL});
      if (count && slot % PANEL && slot == runs[count - 1].slot + runs[count - 1].count) {
        runs[count - 1].count += length;
      } else {
        runs[count++] = {position, slot, length};
      }
    }
    return count;
  }

  // Decoding is memory-bound, so loads must never pause: `score` prefetches this span's values, and `weigh`
  // prefetches the keys of the span that the thread takes next.
  struct Upcoming {
    const Storage* keys[SPAN / PANEL];
    Index count = 0;
  };

  Upcoming upcoming(const Task& task, Index head, Index end_head, Index start) const {
    Range positions = task.context.clip({start + SPAN, start + 2 * SPAN});
    if (positions.size() <= 0) {
      if (++head == end_head) return {};
      positions = task.context.clip({0, task.context.begin / SPAN * SPAN + SPAN});
    }
    Run runs[SPAN];
    Upcoming next;
    next.count = std::min(find_runs(task, positions, runs), SPAN / PANEL);
    for (Index i = 0; i < next.count; ++i) next.keys[i] = cache.keys(runs[i].slot, head);
    return next;
  }

  // Neighbouring runs that share a panel share its product, as blocks may be narrower than a panel. Runs are
  // stored in order, so each overwrites the spare lanes of the one before.
  template <int ROWS>
  __attribute__((noinline)) void score(const float* tile_queries, Index head, const Run* runs, Index count,
                                       float* scores) const {
    constexpr int PANELS = tile_panels(ROWS);
    for (Index next = 0; next < count;) {
      const Cached* panels[PANELS];
      Index edges[PANELS + 1] = {next};  // of each panel's runs
      UNROLL for (int p = 0; p < PANELS; ++p) {
        const uint64_t slot = runs[std::min(next, count - 1)].slot;
        panels[p] = reinterpret_cast<const Cached*>(cache.keys(slot, head));
        while (next < count && uint64_t(runs[next].slot) / PANEL == slot / PANEL) ++next;
        edges[p + 1] = next;
      }
      Tile<ROWS, PANELS> tile;
      tile.clear();
      const Index values = cache.head_dim * PANEL;  // a record's values follow its keys
      const Index steps = cache.head_dim / DEPTHS;
      tile.accumulate(tile_queries, 1, ROWS, panels, DEPTHS * PANEL, steps, [&](Index k) INLINE_LAMBDA {
        UNROLL for (const Cached* panel : panels) {
          UNROLL for (int i = 0; i < DEPTHS; ++i) prefetch_to_l2(panel + values + (k * DEPTHS + i) * PANEL);
        }
      });
      if (cache.head_dim % DEPTHS) {  // the last row is its own partner, and meets a zero as that
        UNROLL for (const Cached*& panel : panels) panel += values - PANEL;
        tile.accumulate(tile_queries + steps * ROWS, 1, ROWS, panels, 0, 1, [](Index) {});
      }
      float sums[(PANELS * ROWS + 1) * PANEL];  // a run's spare lanes are read from the row after its own
      if constexpr (PANELS == 1 && !SCALED) {
        if (const Run& run = runs[edges[0]]; run.count == PANEL && next == edges[0] + 1) {
          tile.for_each([&](int row, int, PanelRow& sum) INLINE_LAMBDA {
            store_floats(scores + row * SCORE_STRIDE + run.position % SPAN, sum);
          });
          continue;
        }
      }
      store_floats(sums + PANELS * ROWS * PANEL, PanelRow{splat(0), splat(0)});
      tile.for_each([&](int row, int p, PanelRow& sum) INLINE_LAMBDA {
        if constexpr (SCALED) {
          const PanelRow scales = load_floats(cache.key_scales(panels[p]));
          sum = {sum.low * scales.low, sum.high * scales.high};
        }
        store_floats(sums + (p * ROWS + row) * PANEL, sum);
      });
      for (int p = 0; p < PANELS; ++p) {
        for (const Run* run = runs + edges[p]; run < runs + edges[p + 1]; ++run) {
          const float* from = sums + p * ROWS * PANEL + run->slot % PANEL;
          float* to = scores + run->position % SPAN;
          UNROLL for (int row = 0; row < ROWS; ++row)
              store_floats(to + row * SCORE_STRIDE, load_floats(from + row * PANEL));
          if constexpr (SCALED)
            store_floats(to + ROWS * SCORE_STRIDE,
                         load_floats(cache.value_scales(panels[p]) + run->slot % PANEL));
        }
      }
    }
  }

  // Transposes one span of a latent cache's keys into values, [panel][SPAN][PANEL], for all of a task's rows.
  __attribute__((noinline)) void unpack_values(const Task& task, Index head, Range positions,
                                               Storage* unpacked) const {
    using Raw = std::conditional_t<sizeof(Storage) == 2, uint16_t, uint32_t>;
    Run runs[SPAN];
    const Index count = find_runs(task, positions, runs);
    for (const Run* run = runs; run < runs + count; ++run) {
      const Storage* keys = cache.keys(run->slot, head);
      for (Index column = 0; column < v_head_dim; column += PANEL) {
        Raw by_depth[PANEL][PANEL], by_slot[PANEL][PANEL];
        for (Index k = 0; k < PANEL; ++k) {
          std::memcpy(by_depth[Storage::place(k)], keys + std::min(column + k, v_head_dim - 1) * PANEL,
                      sizeof by_depth[0]);
        }
        _Pragma("GCC unroll 1") for (Index k = 0; k < PANEL; ++k) {  // as a loop, it is vectorized
          UNROLL for (Index lane = 0; lane < PANEL; ++lane) by_slot[lane][k] = by_depth[k][lane];
        }
        for (Index i = 0; i < run->count; ++i) {
          std::memcpy(unpacked + column * SPAN + (run->position % SPAN + i) * PANEL,
                      by_slot[Storage::place(run->slot % PANEL + i)], sizeof by_slot[0]);
        }
      }
    }
  }

  template <int ROWS, int PANELS>
  __attribute__((noinline)) void weigh(const float* weights, Index head, const Run* runs, Index count,
                                       const Storage* unpacked, Index column, const Upcoming& upcoming,
                                       float* partials) const {
    const Index stride = unpacked ? PANEL : value_stride(), spread = unpacked ? SPAN : 1;
    Tile<ROWS, PANELS> tile;
    tile.clear();
    const auto values_of = [&](const Run& run) {
      return unpacked ? unpacked + run.position % SPAN * PANEL : cache.value(run.slot, head);
    };
    // `steps` steps from `position` on, whose rows of values are `gap` apart.
    const auto add = [&](Index position, const Storage* values, Index gap, Index steps, auto prefetch)
                         INLINE_LAMBDA {
                           const Cached* panels[PANELS];
                           UNROLL for (int p = 0; p < PANELS; ++p) panels[p] =
                               reinterpret_cast<const Cached*>(values) + (column + p * PANEL) * spread;
                           tile.accumulate(weights + position % SPAN / DEPTHS, SCORE_STRIDE, 1, panels,
                                           DEPTHS * gap, steps, prefetch);
                         };
    for (Index i = 0; i < count; ++i) {
      // A pair is an even position and the next, wherever they lie. A row whose partner is outside the runs
      // stands in for it, as the partner's weight is zero.
      const Storage* values = values_of(runs[i]);
      const Index skipped = runs[i].position % DEPTHS, first = runs[i].position + skipped;
      const Index steps = (runs[i].count - skipped) / DEPTHS;
      if (skipped && i == 0) add(first - 1, values, 0, 1, [](Index) {});
      const Storage* ahead =
          (i < upcoming.count ? upcoming.keys[i] : cache.keys(runs[i].slot, head)) + column * PANEL;
      if constexpr (SCALED) {
        for (Index byte = CACHE_LINE; column == 0 && byte <= cache.SCALE_BYTES; byte += CACHE_LINE)
          prefetch_to_l2(ahead - byte);
      }
      add(first, values + skipped * stride, stride, steps, [&](Index k) INLINE_LAMBDA {
        constexpr Index LINE = std::max<Index>(PANEL, CACHE_LINE / sizeof(Storage));
        UNROLL for (int p = 0; p < DEPTHS * PANELS; ++p)
            prefetch_to_l2(ahead + k * DEPTHS * PANELS * PANEL + p * LINE);
      });
      if ((runs[i].count - skipped) % DEPTHS) {
        const Storage* last = values + (runs[i].count - 1) * stride;
        add(first + steps * DEPTHS, last, i + 1 < count ? values_of(runs[i + 1]) - last : 0, 1, [](Index) {});
      }
    }
    tile.for_each([&](int row, int p, PanelRow& sum) INLINE_LAMBDA {
      store_floats(partials + row * partial_stride() + column + p * PANEL, sum);
    });
  }

  bool can_pair() const {
    return DEPTHS == 2 && !latent() && cache.head_dim % 2 == 0 && block_size % LANES == 0;
  }

  Index unpacked_floats() const {
    return latent()     ? SPAN * value_stride()
           : can_pair() ? PairedSpan<SPAN>::floats(cache.head_dim, value_stride())
                        : 0;
  }

  Index scratch_floats(Index rows) const {
    return unpacked_floats() + round_up(SCORE_ROWS * SCORE_STRIDE + TILE_ROWS * partial_stride() +
                                            rows * cache.head_dim + TILE_ROWS * query_stride() + PANEL,
                                        CACHE_LINE);
  }

  Index query_stride() const { return round_up(cache.head_dim, PANEL); }

  // Scales the task's queries, and lays them out as tiles take their inputs. A tile's rows wait after them.
  void pack_queries(const Task& task, Index head, RowTiles tiles, float* packed) const {
    constexpr Index ROWS_AHEAD = 8;
    float* buffers = packed + round_up(tiles.rows * query_words(), LANES);
    for (Index tile = 0; tile < tiles.count; ++tile) {
      const Index first = tiles.start(tile), height = tiles.height(tile);
      const float* rows[TILE_ROWS];
      for (Index row = first; row < first + height; ++row) {
        const Index own = row_in_batch(task, head, row);
        const Index later = row_in_batch(task, head, std::min(row + ROWS_AHEAD, tiles.rows - 1));
        float* words = buffers + (row - first) * query_stride();
        for_vectors(cache.head_dim, [&](Index k, Index n) INLINE_LAMBDA {
          prefetch_to_l1(queries + later * cache.head_dim + k);
          prefetch_to_l2(out + own * v_head_dim + k);
          store(words + k, load(queries + own * cache.head_dim + k, n) * scale);
        });
        if constexpr (SCALED) hadamard_head(words, cache.head_dim);
        if constexpr (DEPTHS == 2) round_inputs<Cached>(words, cache.head_dim, words);
        rows[row - first] = words;
      }
      interleave(rows, height, query_words(), packed + first * query_words());
    }
  }

  // Replaces the scores of a tile's rows over the span at `start` by their weights.
  __attribute__((noinline)) void normalize_scores(const Task& task, Index head, Range rows, Index start,
                                                  Range covered, float* scores, float* partials) const {
    const auto in_span = [&](Range range) { return Range{range.begin - start, range.end - start}; };
    for (Index row = rows.begin; row < rows.end; ++row) {
      float* own = scores + (row - rows.begin) * SCORE_STRIDE;
      const Range seen = in_span(visible(task, row, 1).clip(covered));
      if (bias) {
        const float* centre = bias + (head * group + row % group) * (2 * reach + 1) + reach;
        bias_scores(own, seen, position_of(task, row) - start, centre, reach);
      }
      if (soft_cap != 0) cap_scores(own, seen, soft_cap);
      softmax<DEPTHS>(own, seen, in_span(covered), partial(partials, row - rows.begin));
      if constexpr (SCALED) scale_weights(own, scores + rows.size() * SCORE_STRIDE, seen);
    }
  }

  // What `attend` does with the span at `start`, through a PairedSpan.
  void attend_paired(const Task& task, Index head, Index start, const Upcoming& next, const float* scaled,
                     float* scratch, float* partials) const {
    float* scores = scratch + unpacked_floats();
    float* span_partials = scores + SCORE_ROWS * SCORE_STRIDE;
    const RowTiles tiles(task.tokens * group);
    const PairedSpan<SPAN> span(cache, scratch);
    span.fill(task.blocks, block_size, head, task.context.clip({start, start + SPAN}));
    for (Index tile = 0; tile < tiles.count; ++tile) {
      const Index first = tiles.start(tile), height = tiles.height(tile);
      const Range covered = visible(task, first, height).clip({start, start + SPAN});
      const Range own{covered.begin - start, covered.end - start};
      if (covered.size() <= 0) continue;
      const Storage* ahead = tile < next.count ? next.keys[tile] : reinterpret_cast<const Storage*>(scratch);
      with_constant<TILE_ROWS>(height, [&](auto rows) {
        span.template score<rows>(scaled + first * query_words(), own, scores, SCORE_STRIDE, ahead);
        normalize_scores(task, head, {first, first + rows}, start, covered, scores, span_partials);
        span.template weigh<rows>(scores, SCORE_STRIDE, own, partial(span_partials, 0));
      });
      merge(partial(partials, first), partial(span_partials, 0), height);
    }
  }

  // Leaves the softmax over task.context, for each of the task's rows, in `partials`.
  void attend(const Task& task, Index head, Index end_head, float* scratch, float* partials) const {
    Storage* unpacked = latent() ? reinterpret_cast<Storage*>(scratch) : nullptr;
    float* scores = scratch + unpacked_floats();
    float* span_partials = scores + SCORE_ROWS * SCORE_STRIDE;
    float* scaled = span_partials + TILE_ROWS * partial_stride();  // [tile][query_words][the tile's height]
    const RowTiles tiles(task.tokens * group);
    pack_queries(task, head, tiles, scaled);
    for (Index row = 0; row < tiles.rows; ++row) partial(partials, row).clear();
    for (Index start = task.context.begin / SPAN * SPAN; start < task.context.end; start += SPAN) {
      const Upcoming next = upcoming(task, head, end_head, start);
      if constexpr (!SCALED) {
        if (unpacked) unpack_values(task, head, task.context.clip({start, start + SPAN}), unpacked);
      }
      if constexpr (DEPTHS == 2) {
        if (tiles.count >= PAIRING_TILES && can_pair()) {
          attend_paired(task, head, start, next, scaled, scratch, partials);
          continue;
        }
      }
      for (Index tile = 0; tile < tiles.count; ++tile) {
        const Index first = tiles.start(tile), height = tiles.height(tile);
        const Range covered = visible(task, first, height).clip({start, start + SPAN});
        if (covered.size() <= 0) continue;
        Run runs[SPAN];
        const Index count = find_runs(task, covered, runs);
        with_constant<TILE_ROWS>(height, [&](auto rows) {
          score<rows>(scaled + first * query_words(), head, runs, count, scores);
          normalize_scores(task, head, {first, first + rows}, start, covered, scores, span_partials);
          constexpr int PANELS = tile_panels(rows);
          Index column = 0;
          for (; column + PANELS * PANEL <= value_stride(); column += PANELS * PANEL) {
            weigh<rows, PANELS>(scores, head, runs, count, unpacked, column, next, span_partials);
          }
          for (; column < value_stride(); column += PANEL) {
            weigh<rows, 1>(scores, head, runs, count, unpacked, column, next, span_partials);
          }
        });
        merge(partial(partials, first), partial(span_partials, 0), height);
      }
    }
  }

  void finish(const Task& task, Index head, float* partials) const {
    for (Index row = 0; row < task.tokens * group; ++row) {
      const Partial result = partial(partials, row);
      if (sinks) result.weight() += exp(splat(sinks[head * group + row % group] - result.peak()))[0];
      float* to = out + row_in_batch(task, head, row) * v_head_dim;
      for_vectors(v_head_dim, [&](Index i, Index n) INLINE_LAMBDA {
        store(to + i, load(result.values + i) / result.weight(), n);
      });
    }
  }

  // Split-KV: with too few tasks to keep the pool busy, as when one stream decodes, each span becomes a task.
  static std::vector<Task> split_into_spans(const std::vector<Task>& tasks, Index rows_per_token,
                                            Index& rows) {
    std::vector<Task> pieces;
    for (const Task& task : tasks) {
      if (task.context.begin / SPAN == (task.context.end - 1) / SPAN) {
        pieces.push_back(task);
        continue;
      }
      for (Index start = task.context.begin / SPAN * SPAN; start < task.context.end; start += SPAN) {
        pieces.push_back(task);
        pieces.back().context = task.context.clip({start, start + SPAN});
        pieces.back().partials = rows;
        rows += task.tokens * rows_per_token;
      }
    }
    return pieces;
  }

  // Of a step with `tokens` in all. More rows share the pairing of a span, as long as each thread has tasks.
  Index task_tokens(const ThreadPool& pool, Index tokens) const {
    const Index fair = tokens * group * cache.heads / (2 * TASKS_PER_THREAD * pool.size());
    return std::max<Index>(1, std::clamp(fair, TASK_ROWS, can_pair() ? PAIRED_TASK_ROWS : TASK_ROWS) / group);
  }

  void run(ThreadPool& pool, std::vector<Task> tasks, Index most_tokens) const {
    const Index heads = cache.heads, most_rows = most_tokens * group;
    Index waiting_rows = 0;
    if (pool.size() > 1 && Index(tasks.size()) * heads < TASKS_PER_THREAD * pool.size()) {
      tasks = split_into_spans(tasks, group * heads, waiting_rows);
    }
    const Index thread_floats = scratch_floats(most_rows) + most_rows * partial_stride();
    float* scratch = pool.scratch(pool.size() * thread_floats + waiting_rows * partial_stride());
    const auto waiting = [&](const Task& task, Index head) {
      return scratch + pool.size() * thread_floats +
             (task.partials + head * task.tokens * group) * partial_stride();
    };
    const Index shares = std::min(heads, ceil_div(4 * TASKS_PER_THREAD * pool.size(), tasks.size()));
    pool.parallel_for(tasks.size() * shares, [&](Index index, Index thread) {
      const Task& task = tasks[index / shares];
      const Index share = index % shares, end_head = (share + 1) * heads / shares;
      float* own = scratch + thread * thread_floats;
      for (Index head = share * heads / shares; head < end_head; ++head) {
        float* partials = task.partials >= 0 ? waiting(task, head) : own + scratch_floats(most_rows);
        attend(task, head, end_head, own, partials);
        if (task.partials < 0) finish(task, head, partials);
      }
    });
    for (size_t first = 0, end; first < tasks.size(); first = end) {
      const Task& task = tasks[first];
      for (end = first + 1; end < tasks.size() && tasks[end].first_token == task.first_token;) ++end;
      for (Index head = 0; task.partials >= 0 && head < heads; ++head) {
        for (size_t later = first + 1; later < end; ++later)
          merge(partial(waiting(task, head), 0), partial(waiting(tasks[later], head), 0),
                task.tokens * group);
        finish(task, head, waiting(task, head));
      }
    }
  }
};

// Removes the tasks of which no row is read, and zeroes their rows.
void drop_unread(std::vector<Task>& tasks, Index rows, const int32_t* read_rows, Index count, float* out,
                 Index width) {
  std::vector<char> is_read(rows);
  for (Index i = 0; i < count; ++i) is_read[std::clamp<Index>(read_rows[i], 0, rows - 1)] = true;
  std::vector<Task> kept;
  for (const Task& task : tasks) {
    if (std::count(&is_read[task.first_token], is_read.data() + task.first_token + task.tokens, true)) {
      kept.push_back(task);
    } else {
      std::fill_n(out + task.first_token * width, task.tokens * width, 0.0f);
    }
  }
  tasks = std::move(kept);
}

// Sequence s has rows query_starts[s] to query_starts[s + 1], the last of its lengths[s] positions.
// Rows past the last sequence are padding, and come out as zeros. So may all but the first *read_count of
// `read_rows`, if those are given.
template <bool LATENT>
void paged_attention(ThreadPool& pool, Index rows, const float* queries, const int32_t* query_starts,
                     const int32_t* lengths, Index sequences, const int32_t* block_tables, Index table_stride,
                     const void* cache_data, Index storage, Index block_size, Index query_heads, Index heads,
                     Index head_dim, Index v_head_dim, double scale, double soft_cap, const float* sinks,
                     const float* bias, Index reach, Index causal, Index window, const int32_t* read_rows,
                     const int32_t* read_count, float* out) {
  const auto run = [&](auto type) {
    using Storage = decltype(type);
    const Attention<Storage> attention{
        {static_cast<const Storage*>(cache_data), heads, head_dim, LATENT ? 0 : v_head_dim},
        queries,
        out,
        float(scale),
        float(soft_cap),
        sinks,
        bias,
        reach,
        query_heads / heads,
        block_size,
        window,
        v_head_dim,
        causal != 0};
    const Index task_tokens = attention.task_tokens(pool, rows);
    std::vector<Task> tasks;
    Index live = 0;
    for (Index s = 0; s < sequences && live < rows; ++s) {
      const Index end = std::min<Index>(rows, query_starts[s + 1]);
      for (; live < end; live += tasks.back().tokens) {
        const Index position = lengths[s] - (query_starts[s + 1] - live),
                    tokens = std::min(task_tokens, end - live);
        tasks.push_back({block_tables + s * table_stride, live, position, tokens, lengths[s], {}, -1});
        tasks.back().context = attention.visible(tasks.back(), 0, tokens * attention.group);
      }
    }
    const Index width = query_heads * v_head_dim;
    std::fill(out + live * width, out + rows * width, 0.0f);
    if (read_rows && *read_count < live) drop_unread(tasks, live, read_rows, *read_count, out, width);
    if (!tasks.empty()) attention.run(pool, std::move(tasks), task_tokens);
  };
  LATENT ? with_storage(storage, run) : with_cache_storage(storage, run);
}

constexpr auto attention = paged_attention<false>, latent_attention = paged_attention<true>;
KERNEL(attention);
KERNEL(latent_attention);

}  // namespace
}  // namespace jumar
