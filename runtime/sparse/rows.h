#pragma once

#include <cstdint>
#include <span>

#include "messages/table.pb.h"
#include "runtime/sparse/row_math.h"

/// Whole rows, as a shard and a pass's cache both hold them: contiguous in an array of floats.
namespace tugline {

/// The widths of a row, in floats.
struct RowShape {
  /// This includes the optimiser's state and the counters.
  int stored;
  /// What a pull gives and a push takes: `dim`, or for SHOW_CLICK `3 + dim`.
  int visible;
};

/// The visible part comes first in a row.
RowShape row_shape(const pb::TableOptions& options);

/// The options as row_math.h takes them.
RowSettings row_settings(const pb::TableOptions& options);

/// Writes the whole row that a key starts with.
using RowInitializer = void (*)(const RowSettings& settings, int dim, uint64_t key, float* row);
RowInitializer row_initializer(const pb::TableOptions& options);

/// Writes the visible part of row `indices[i]` to row i of `out`.
void read_rows(const pb::TableOptions& options, const float* rows,
               std::span<const uint32_t> indices, float* out);

/// Applies row i of `gradients`, a whole push for its key, to row `indices[i]`. No index repeats.
/// `keys` and `slots` go with `rows`; `slots` may be null.
/// A SHOW_CLICK push is (shows, clicks, the loss's gradient times minus the batch size).
void update_rows(const pb::TableOptions& options, float* rows, const uint64_t* keys,
                 const int32_t* slots, std::span<const uint32_t> indices, const float* gradients);

/// Returns which of `parts` partitions owns a key. Any pattern of keys spreads evenly.
inline uint32_t part_of_key(uint64_t key, uint32_t parts) {
  // MurmurHash3's finaliser.
  key = (key ^ (key >> 33)) * 0xff51afd7ed558ccdULL;
  key = (key ^ (key >> 33)) * 0xc4ceb9fe1a85ec53ULL;
  return static_cast<uint32_t>(((key >> 32) * parts) >> 32);
}

}  // namespace tugline
