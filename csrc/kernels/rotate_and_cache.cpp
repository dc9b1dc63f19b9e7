// Normalizes and rotates queries and keys, and writes keys and values to the cache.
#include "kernels/hadamard.h"
#include "kernels/kv_cache.h"
#include "kernels/norm.h"
#include "runtime/kernel.h"

namespace jumar {
namespace {

struct HeadTransform {
  const float *weight, *bias;  // the norm's, if there is one
  float eps;
  Index width, pairs;  // values i and i + pairs rotate together; those past 2 * pairs are unchanged

  void apply(const float* head, const float* angles, float* out) const {
    if (weight) {
      normalize(head, weight, bias, eps, width, out);
    } else {
      for_vectors(width, [&](Index i, Index n) INLINE_LAMBDA { store(out + i, load(head + i, n), n); });
    }
    for_vectors(pairs, [&](Index i, Index n) INLINE_LAMBDA {
      const Vec cos = load(angles + i, n), sin = load(angles + pairs + i, n);
      const Vec first = load(out + i, n), second = load(out + pairs + i, n);
      store(out + i, first * cos - second * sin, n);
      store(out + pairs + i, second * cos + first * sin, n);
    });
  }

  void apply_to_heads(const float* row, Index heads, const float* angles, float* out) const {
    for (Index head = 0; head < heads; ++head) apply(row + head * width, angles, out + head * width);
  }
};

// An infinity in the cache would reach the rows that give it no weight, as 0 * inf. Only fp16 is narrow
// enough for a working model to overflow it. NaN stays NaN.
template <class Storage>
INLINE PanelRow saturated(PanelRow row) {
  if constexpr (!std::is_same_v<Storage, Float16>) return row;
  const auto clamp = [](Vec x) {
    constexpr float MOST = 65504;
    return x > MOST ? splat(MOST) : x < -MOST ? splat(-MOST) : x;
  };
  return {clamp(row.low), clamp(row.high)};
}

template <class Storage>
void write_slot(const KvCache<Storage>& cache, Index slot, Index head, const float* key, const float* value) {
  Storage* column = cache.keys(slot, head) + Storage::place(slot % PANEL);
  for (Index i = 0; i < cache.head_dim; i += PANEL) {
    Storage narrowed[PANEL];
    Storage::write(narrowed, saturated<Storage>(load_floats(key + i, cache.head_dim - i)));
    if (i + PANEL <= cache.head_dim) {
      UNROLL for (Index j = 0; j < PANEL; ++j) column[(i + j) * PANEL] = narrowed[Storage::place(j)];
    } else {
      for (Index j = 0; i + j < cache.head_dim; ++j) column[(i + j) * PANEL] = narrowed[Storage::place(j)];
    }
  }
  for (Index i = 0; i < cache.v_head_dim; i += PANEL) {
    Storage::write(cache.value(slot, head) + i,
                   saturated<Storage>(load_floats(value + i, cache.v_head_dim - i)));
  }
}

// Divides a head by the scale that takes its peak to 127, and returns that.
float to_levels(const float* head, Index width, float* levels) {
  const float scale = largest_magnitude(head, width) / 127, divisor = scale > 0 ? scale : 1;
  for_vectors(width,
              [&](Index i, Index n) INLINE_LAMBDA { store(levels + i, load(head + i, n) / divisor, n); });
  return scale;
}

// Overwrites the key, and v_head_dim floats after it.
void write_scaled_slot(const KvCache<Int8Level>& cache, Index slot, Index head, float* key,
                       const float* value) {
  Int8Level* keys = cache.keys(slot, head);
  float* value_levels = key + cache.head_dim;
  hadamard_head(key, cache.head_dim);
  cache.key_scales(keys)[slot % PANEL] = to_levels(key, cache.head_dim, key);
  cache.value_scales(keys)[slot % PANEL] = to_levels(value, cache.v_head_dim, value_levels);
  write_slot(cache, slot, head, key, value_levels);
}

INLINE void prefetch(const float* values, Index count) {
  for (Index i = 0; i < count; i += CACHE_LINE / sizeof(float)) __builtin_prefetch(values + i);
}

// A row whose slot is outside the cache, as padding's is, writes nothing.
void rotate_and_cache(ThreadPool& pool, Index rows, const float* queries, Index query_stride,
                      const float* keys, Index key_stride, const float* values, Index value_stride,
                      const float* angles, Index pairs, const float* query_weight, const float* query_bias,
                      double query_eps, const float* key_weight, const float* key_bias, double key_eps,
                      const int32_t* slots, void* cache_data, Index storage, Index cache_slots,
                      Index query_heads, Index heads, Index head_dim, Index v_head_dim, float* out) {
  constexpr Index TASK_ROWS = 2 * PANEL;  // neighbouring slots share cache lines, so one thread takes them
  constexpr Index ROWS_AHEAD = 4;
  const HeadTransform query_transform{query_weight, query_bias, float(query_eps), head_dim, pairs};
  const HeadTransform key_transform{key_weight, key_bias, float(key_eps), head_dim, pairs};
  const Index scratch_floats = round_up(head_dim + v_head_dim, CACHE_LINE);
  float* scratch = pool.scratch(pool.size() * scratch_floats);
  with_cache_storage(storage, [&](auto type) {
    using Storage = decltype(type);
    const KvCache<Storage> cache{static_cast<Storage*>(cache_data), heads, head_dim, v_head_dim};
    pool.parallel_for(ceil_div(rows, TASK_ROWS) * heads, [&](Index task, Index thread) {
      const Index head = task % heads, first = task / heads * TASK_ROWS,
                  end = std::min(rows, first + TASK_ROWS);
      // The tasks of these rows share their queries by row, which reads them as one stream.
      const auto edge = [&](Index index) { return first + index * (end - first) / heads; };
      for (Index row = edge(head); row < edge(head + 1); ++row)
        query_transform.apply_to_heads(queries + row * query_stride, query_heads, angles + row * 2 * pairs,
                                       out + row * query_heads * head_dim);
      float* key = scratch + thread * scratch_floats;
      for (Index row = first; row < end; ++row) {
        // A head's rows lie pages apart, where the processor does not look ahead by itself.
        if (const Index later = row + ROWS_AHEAD; later < end) {
          prefetch(keys + later * key_stride + head * head_dim, head_dim);
          prefetch(values + later * value_stride + head * v_head_dim, v_head_dim);
          prefetch(angles + later * 2 * pairs, 2 * pairs);
        }
        const float* row_angles = angles + row * 2 * pairs;
        if (slots[row] < 0 || slots[row] >= cache_slots) continue;
        key_transform.apply(keys + row * key_stride + head * head_dim, row_angles, key);
        const float* value = values + row * value_stride + head * v_head_dim;
        if constexpr (IS_SCALED<Storage>) {
          write_scaled_slot(cache, slots[row], head, key, value);
        } else {
          write_slot(cache, slots[row], head, key, value);
        }
      }
    });
  });
}
KERNEL(rotate_and_cache);

// For a layer that reads another's cache.
void rotate_query(ThreadPool& pool, Index rows, const float* queries, Index stride, const float* angles,
                  Index pairs, const float* weight, const float* bias, double eps, Index heads,
                  Index head_dim, float* out) {
  const HeadTransform transform{weight, bias, float(eps), head_dim, pairs};
  pool.for_rows(rows, heads * head_dim, [&](Index row) {
    transform.apply_to_heads(queries + row * stride, heads, angles + row * 2 * pairs,
                             out + row * heads * head_dim);
  });
}
KERNEL(rotate_query);

// For MLA, where a query's head and the one key are each `rank` nope values and then 2 * pairs rope values.
// Interleaved pairs come out as the others do: all first values, then all second ones.
void rotate_and_cache_latent(ThreadPool& pool, Index rows, const float* absorbed, const float* query_pairs,
                             Index query_stride, Index head_stride, const float* latents, Index latent_stride,
                             const float* key_pairs, Index key_stride, const float* angles, Index pairs,
                             Index interleaved, const int32_t* slots, void* cache_data, Index storage,
                             Index cache_slots, Index heads, Index rank, float* out) {
  const Index width = rank + 2 * pairs, scratch_floats = round_up(width, CACHE_LINE);
  const Index step = interleaved ? 2 : 1, partner = interleaved ? 1 : pairs;
  float* scratch = pool.scratch(pool.size() * scratch_floats);
  pool.for_rows(rows, heads * width, [&](Index row, Index thread) {
    const float *cos = angles + row * 2 * pairs, *sin = cos + pairs;
    const auto assemble = [&](const float* nope, const float* rope, float* to) {
      to = std::copy_n(nope, rank, to);
      for (Index i = 0; i < pairs; ++i) {
        const float first = rope[i * step], second = rope[i * step + partner];
        to[i] = first * cos[i] - second * sin[i];
        to[pairs + i] = second * cos[i] + first * sin[i];
      }
    };
    for (Index head = 0; head < heads; ++head) {
      assemble(absorbed + (row * heads + head) * rank, query_pairs + row * query_stride + head * head_stride,
               out + (row * heads + head) * width);
    }
    if (slots[row] < 0 || slots[row] >= cache_slots) return;
    float* key = scratch + thread * scratch_floats;
    assemble(latents + row * latent_stride, key_pairs + row * key_stride, key);
    with_storage(storage, [&](auto type) {
      using Storage = decltype(type);
      write_slot(KvCache<Storage>{static_cast<Storage*>(cache_data), 1, width, 0}, slots[row], 0, key, key);
    });
  });
}
KERNEL(rotate_and_cache_latent);

// What verification compares: for each slot and head, the key as it is stored and then the value.
void read_slots(ThreadPool& pool, Index, const int32_t* slots, Index count, const void* cache_data,
                Index storage, Index heads, Index head_dim, Index v_head_dim, float* out) {
  with_cache_storage(storage, [&](auto type) {
    using Storage = decltype(type);
    const KvCache<const Storage> cache{static_cast<const Storage*>(cache_data), heads, head_dim, v_head_dim};
    pool.for_rows(count * heads, head_dim + v_head_dim, [&](Index row) {
      const Index slot = slots[row / heads], head = row % heads;
      float* to = out + row * (head_dim + v_head_dim);
      for (Index i = 0; i < head_dim; i += PANEL) {
        Storage gathered[PANEL] = {};
        const Storage* column = cache.keys(slot, head) + i * PANEL + Storage::place(slot % PANEL);
        for (Index j = 0; j < std::min(PANEL, head_dim - i); ++j)
          gathered[Storage::place(j)] = column[j * PANEL];
        store_floats(to + i, Storage::read(gathered), head_dim - i);
      }
      for (Index i = 0; i < v_head_dim; i += PANEL) {
        store_floats(to + head_dim + i, Storage::read(cache.value(slot, head) + i), v_head_dim - i);
      }
      if constexpr (IS_SCALED<Storage>) {
        const Storage* keys = cache.keys(slot, head);
        for (Index i = 0; i < head_dim + v_head_dim; ++i)
          to[i] *= (i < head_dim ? cache.key_scales(keys) : cache.value_scales(keys))[slot % PANEL];
      }
    });
  });
}
KERNEL(read_slots);

}  // namespace
}  // namespace jumar
