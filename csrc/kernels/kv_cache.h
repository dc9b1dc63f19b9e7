// One layer's KV cache. Slots are taken in groups of PANEL, and each group has a record for each head:
//
//   keys    [key_width][PANEL]             a panel whose columns are the slots, for query * keys
//   values  [PANEL][padded value_width]    panel rows side by side, for weights * values
//
// So both products of attention run on the same tile as the linear layers. Blocks need not align with groups.
//
// A head's records for SHELF_GROUPS groups lie together. Were the heads interleaved group by group, one
// head's records would be a power of two apart and evict each other from L2; were they wholly apart, each
// head would touch a huge page of its own.
#pragma once

#include "kernels/panel.h"

namespace jumar {

constexpr Index SHELF_GROUPS = 16;

template <class Storage>
struct KvCache {
  Storage* data;
  Index heads, key_width, value_width;

  Index value_stride() const { return round_up(value_width, PANEL); }

  // The panel that holds this slot's key, in column slot % PANEL.
  Storage* keys(Index slot, Index head) const {
    const uint64_t group = uint64_t(slot) / PANEL;
    const Index record = (group / SHELF_GROUPS * heads + head) * SHELF_GROUPS + group % SHELF_GROUPS;
    return data + record * PANEL * (key_width + value_stride());
  }

  Storage* value(Index slot, Index head) const {
    return keys(slot, head) + PANEL * key_width + slot % PANEL * value_stride();
  }
};

}  // namespace jumar
