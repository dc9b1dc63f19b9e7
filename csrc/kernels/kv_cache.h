// One layer's KV cache. Slots are taken in groups of PANEL, and each group has a record for each head:
//
//   keys    [head_dim][PANEL]              a panel whose columns are the slots, for query * keys
//   values  [PANEL][padded v_head_dim]     panel rows side by side, for weights * values
//
// So both products of attention run on the same tile as the linear layers. Blocks need not align with groups.
//
// Within a superblock of SUPERBLOCK_GROUPS groups, each head's records are contiguous. If heads alternated
// group by group, one head's records would be a power of two apart and evict each other from L2. If each
// head had its own region, each would touch a huge page of its own.
#pragma once

#include "kernels/panel.h"

namespace jumar {

constexpr Index SUPERBLOCK_GROUPS = 16;

template <class Storage>
struct KvCache {
  Storage* data;
  Index heads, head_dim, v_head_dim;

  Index value_stride() const { return round_up(v_head_dim, PANEL); }

  // The panel that holds this slot's key, in column slot % PANEL.
  Storage* keys(Index slot, Index head) const {
    const uint64_t group = uint64_t(slot) / PANEL;
    const Index record =
        (group / SUPERBLOCK_GROUPS * heads + head) * SUPERBLOCK_GROUPS + group % SUPERBLOCK_GROUPS;
    return data + record * PANEL * (head_dim + value_stride());
  }

  Storage* value(Index slot, Index head) const {
    return keys(slot, head) + PANEL * head_dim + slot % PANEL * value_stride();
  }
};

}  // namespace jumar
