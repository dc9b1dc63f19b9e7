// One layer's KV cache. Slots are taken in groups of PANEL, and each group has a record for each head:
//
//   keys    [head_dim][PANEL]              a panel whose columns are the slots, for query * keys
//   values  [PANEL][padded v_head_dim]     panel rows side by side, for weights * values
//
// So both products of attention run on the same tile as the linear layers. Blocks need not align with groups.
// A record of an int8 cache begins with two rows of PANEL floats: the scales of its values, then of its keys.
//
// Within a superblock of SUPERBLOCK_GROUPS groups, each head's records are contiguous. If heads alternated
// group by group, one head's records would be a power of two apart and evict each other from L2. If each
// head had its own region, each would touch a huge page of its own.
#pragma once

#include "kernels/panel.h"

namespace jumar {

constexpr Index SUPERBLOCK_GROUPS = 16;

// A level of an int8 cache, which is multiplied as a float. Keys are stored after `hadamard_head`, which
// spreads their outlier channels, and queries are rotated to match.
struct Int8Level : FloatArithmetic {
  int8_t value;
  static constexpr Index place(Index column) { return column; }
  static INLINE PanelRow read(const Int8Level* from) {
    return {__builtin_convertvector(load_bytes(from), Vec),
            __builtin_convertvector(load_bytes(from + LANES), Vec)};
  }

  // To the nearest level. NaN becomes zero, and is carried by the scale.
  static INLINE void write(Int8Level* to, PanelRow row) {
    for (const Vec x : {row.low, row.high}) {
      const Vec clamped = x > 127.0f ? splat(127) : x < -127.0f ? splat(-127) : x == x ? x : splat(0);
      const Bits levels = (Bits)(clamped + ROUNDER);
      for (int i = 0; i < LANES; ++i) to++->value = int8_t(levels[i]);
    }
  }
};

template <class Storage>
constexpr bool IS_SCALED = std::is_same_v<const Storage, const Int8Level>;

// Like with_storage, for a cache that is not latent (_CACHE_CODES in Python).
template <class Body>
INLINE void with_cache_storage(Index code, Body body) {
  if (code == 3) return body(Int8Level{});
  with_storage(code, body);
}

template <class Storage>
struct KvCache {
  static constexpr Index SCALE_BYTES = IS_SCALED<Storage> ? 2 * PANEL * sizeof(float) : 0;  // of a record
  using Scale = std::conditional_t<std::is_const_v<Storage>, const float, float>;

  Storage* data;
  Index heads, head_dim, v_head_dim;

  Index value_stride() const { return round_up(v_head_dim, PANEL); }

  // The panel that holds this slot's key, in column slot % PANEL.
  Storage* keys(Index slot, Index head) const {
    const uint64_t group = uint64_t(slot) / PANEL;
    const Index record =
        (group / SUPERBLOCK_GROUPS * heads + head) * SUPERBLOCK_GROUPS + group % SUPERBLOCK_GROUPS;
    return data + record * (SCALE_BYTES + PANEL * (head_dim + value_stride())) + SCALE_BYTES;
  }

  Storage* value(Index slot, Index head) const {
    return keys(slot, head) + PANEL * head_dim + slot % PANEL * value_stride();
  }

  // The scales in the record that has this panel of keys, by slot % PANEL.
  static Scale* key_scales(Storage* keys) { return reinterpret_cast<Scale*>(keys) - PANEL; }
  static Scale* value_scales(Storage* keys) { return key_scales(keys) - PANEL; }
};

}  // namespace jumar
